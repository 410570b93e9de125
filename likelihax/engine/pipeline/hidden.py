"""The first pass of a model with hidden variables: EM, and then a method that can finish and be judged."""

import functools

import numpy as np
from jax import Array

from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.pipeline.judging import STEPS_TO_JUDGE, falls_short, judge_quickly, quick_verdict
from likelihax.engine.solvers import em
from likelihax.engine.solvers.driver import drive, rounding_tolerance
from likelihax.engine.solvers.first_order import Lbfgs
from likelihax.engine.solvers.newton import newton
from likelihax.engine.status import PENDING, Status
from likelihax.engine.verdict.outcome import Outcome, conclude
from likelihax.support.execution.control import is_wholly_in_numpy, select, update_if, xp
from likelihax.support.numerics.linalg import epsilon


def solve_by_em(problem: Problem) -> Outcome:
    """The outcome of EM, finished by Newton's method or, without a Hessian, by L-BFGS."""
    start = first_theta(problem)
    objective, _ = Objective.at(problem, start)
    last, steps = em.ascend(objective, start, problem.tol, problem.max_steps)
    # Second derivatives would overflow at a rate that EM has taken this near to 0.
    underflows = (problem.transform.limits[0] == 0) & (last.theta < np.finfo(start.dtype).tiny ** 0.4)
    objective, u = objective.moved_to(xp.where(underflows, 0, last.theta))

    rising = em.next_increase(objective, last) > rounding_tolerance(last.value, problem.tol)
    status = xp.select(
        [~xp.isfinite(last.value), xp.any(last.collapsed), rising & (steps >= problem.max_steps)],
        [Status.NONFINITE, Status.UNBOUNDED, Status.MAX_STEPS],
        PENDING,
    )
    cov = xp.full((len(start), len(start)), np.nan, start.dtype) if problem.plan.hessian else None
    verdict = Outcome.plain(objective.natural(u), status, steps, cov)._replace(flagged=last.collapsed)
    if problem.plan.hessian:
        vanishing = em.vanishing(objective, last)
        if is_wholly_in_numpy() and status == PENDING:
            verdict = _finish_by_differences(problem, objective, u, vanishing, verdict)
        finish = functools.partial(_finish, problem, objective, u, vanishing)
        verdict = update_if(verdict.status == PENDING, finish, verdict)
        return conclude(problem, *objective.moved_to(verdict.theta), verdict)

    def finish_without_a_hessian(_: Outcome) -> Outcome:
        end = drive(objective, Lbfgs(), u, problem.tol, problem.max_steps - steps)
        return judge_quickly(problem, objective, end._replace(steps=steps + end.steps))

    return update_if(status == PENDING, finish_without_a_hessian, conclude(problem, objective, u, verdict))


def _finish_by_differences(
    problem: Problem, objective: Objective, u: Array, vanishing: Array, ended: Outcome
) -> Outcome:
    """`_finish` by differences of the E step's gradient; or `ended`, if a mean dwarfs its standard deviation."""
    finished = _finish(problem, objective.by_differences(), u, vanishing, ended)
    deviations = xp.sqrt(xp.diagonal(finished.cov) * objective.total_weight)
    is_resolved = (deviations > epsilon(u) ** 0.35 * xp.abs(finished.theta)) | problem.transform.probabilities
    return finished if xp.all(is_resolved | problem.transform.fixed) else ended


def _finish(problem: Problem, objective: Objective, u: Array, vanishing: Array, ended: Outcome) -> Outcome:
    """The verdict after Newton steps with vanishing probabilities held; or `ended`, unless their slopes point out.

    The start probabilities of a single sequence always end on a bound, and this spares them the careful test.
    """
    transform, eps = objective.transform, epsilon(u)
    held, outward = vanishing[objective.owners], -transform.inward(u)
    on_edge = transform.inside(xp.where(held, outward * np.inf, u))
    inside = objective.holding(held, on_edge)
    end = newton(inside, on_edge, xp.maximum(problem.tol, eps), STEPS_TO_JUDGE)

    outward_slopes = objective.gradient(end.u)[1] * outward * xp.exp(xp.abs(on_edge)) * objective.total_weight
    end = end._replace(steps=ended.steps + end.steps, on_bound=None if end.on_bound is None else held | end.on_bound)
    finished = quick_verdict(objective, end)
    sound = (finished.status != PENDING) & end.is_sound & xp.all(~held | (outward_slopes > eps**0.25))
    sound &= ~falls_short(objective, end.u, u, problem.tol)
    # With no steps to spare, the fit keeps EM's point, and Newton's only says what that is.
    judged = finished._replace(theta=ended.theta, steps=ended.steps)
    out_of_steps = ended._replace(status=np.int32(Status.MAX_STEPS))
    judged = select(falls_short(objective, u, end.u, problem.tol), out_of_steps, judged)
    return select(sound, select(finished.steps <= problem.max_steps, finished, judged), ended)
