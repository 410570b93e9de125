"""The verdict on a point that a method other than Newton's reached, from Newton steps on a copy of it."""

import numpy as np
from jax import Array

from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.solvers.driver import rounding_tolerance
from likelihax.engine.solvers.newton import Solution, newton
from likelihax.engine.status import PENDING, Status, is_converged
from likelihax.engine.verdict import without_hessian
from likelihax.engine.verdict.careful import careful, entries_at_edge
from likelihax.engine.verdict.outcome import UNKNOWN, Outcome, conclude
from likelihax.support.execution.control import may_hold, select, update_if, xp
from likelihax.support.numerics.linalg import epsilon

STEPS_TO_JUDGE = np.int32(100)


def _unfinished(problem: Problem, steps: Array) -> Array:
    """The status of a fit that stopped short of a maximum."""
    return xp.where(steps >= problem.max_steps, Status.MAX_STEPS, Status.STALLED)


def falls_short(objective: Objective, u: Array, optimum: Array, tol: Array) -> Array:
    """Whether F is lower at `u` than at `optimum` by more than the tolerance."""
    gap = xp.sum(objective.terms(optimum) - objective.terms(u))
    return ~(gap <= rounding_tolerance(objective.value(u), tol))


def quick_verdict(objective: Objective, end: Solution) -> Outcome:
    """What the quick test made of the end of Newton's steps: converged, on a bound, or pending."""
    accepted = end.accepted
    if objective.hooks.redundant:  # The share of a component that repeats another is flat, which rounding can hide.
        accepted = accepted & ~xp.any(without_hessian.find_redundant(objective, end.u))
    theta, status = objective.natural(end.u), xp.where(accepted, Status.CONVERGED.value, PENDING)
    if end.on_bound is None or not may_hold(end.on_bound):
        return Outcome.plain(theta, status, end.steps, objective.covariance(end.u, end.inverse.matrix))
    inside, on_bound = objective.holding(end.on_bound, end.u), objective.entries_of(end.on_bound)
    status = xp.where(accepted & xp.any(on_bound), Status.AT_BOUND, status)
    flagged, cov = entries_at_edge(objective, inside, on_bound, end.u), inside.covariance(end.u, end.inverse.matrix)
    return Outcome(theta, status, flagged, on_bound, cov, end.steps)


def judge_quickly(problem: Problem, objective: Objective, end: Solution) -> Outcome:
    """The first pass's verdict on a method's end: by the quick test on a copy, or else without a Hessian."""
    if not problem.plan.hessian:
        return conclude(problem, objective, end.u, _judge_without_hessian(problem, objective, end))
    smooth = objective.on_orthant(end.u)
    copy = newton(smooth, end.u, xp.asarray(epsilon(end.u), end.u.dtype), STEPS_TO_JUDGE)
    verdict = quick_verdict(smooth, copy)._replace(theta=objective.natural(end.u), steps=end.steps)
    is_short = falls_short(smooth, end.u, copy.u, problem.tol) & (verdict.status != PENDING)
    verdict = verdict._replace(
        status=xp.where(is_short, _unfinished(problem, end.steps), verdict.status),
        flagged=verdict.flagged & ~is_short,
        on_bound=verdict.on_bound & ~is_short,
    )
    return conclude(problem, objective, end.u, verdict)


def _judge_without_hessian(problem: Problem, objective: Objective, end: Solution) -> Outcome:
    """The verdict from the decrement and the model's hooks. Without a proof of concavity it is `UNCERTIFIED`."""
    tolerance = rounding_tolerance(objective.value(end.u), problem.tol)
    settled, strict = end.decrement <= tolerance, without_hessian.is_strictly_concave(objective)
    redundant = without_hessian.find_redundant(objective, end.u)
    runaway = without_hessian.find_runaways(objective, end.u, tolerance)

    def search(_: Array) -> Array:
        start = objective.transform.inside(objective.free(first_theta(problem)))
        return without_hessian.find_joint_runaways(objective, end.u, start, tolerance)

    if not objective.hooks.hidden:  # A hidden class may reach a bound or collapse, but cannot recede.
        runaway = update_if(settled & ~strict & ~xp.any(runaway), search, runaway)
    status = xp.select(
        [xp.isnan(end.decrement) & (end.steps == 0), xp.any(runaway), xp.any(redundant), ~settled, strict],
        [Status.NONFINITE, Status.UNBOUNDED, Status.SINGULAR, _unfinished(problem, end.steps), Status.CONVERGED],
        Status.UNCERTIFIED,
    )
    return Outcome.plain(objective.natural(end.u), status, end.steps, None)._replace(flagged=runaway | redundant)


def judge_carefully(problem: Problem, first: Outcome, finishes: bool = False) -> Outcome:
    """The second pass's verdict on a method's end, by the careful test on a copy.

    With `finishes`, the fit takes the copy's end as its own, if it has that many steps to spare.
    """
    objective, u = Objective.at(problem, first.theta)
    smooth, steps_left = objective.on_orthant(u), problem.max_steps - first.steps
    copy = careful(smooth, u, xp.maximum(finishes * steps_left, STEPS_TO_JUDGE))
    is_short = falls_short(smooth, u, objective.transform.inside(smooth.free(copy.theta)), problem.tol)
    # With its signs frozen, a lasso problem can have a flat or rising direction that the real one lacks.
    fault_is_real = ~xp.any(copy.flagged & objective.entries_of(objective.thresholds() > 0))
    keeps_status = xp.select(
        [copy.status == Status.NONFINITE, (copy.status == Status.UNBOUNDED) | (copy.status == Status.SINGULAR)],
        [True, fault_is_real | ~is_short],
        is_converged(copy.status) & ~is_short,
    )
    status = xp.where(keeps_status, copy.status, Status.MAX_STEPS if finishes else _unfinished(problem, first.steps))
    verdict = copy._replace(
        theta=first.theta, status=status, cov=xp.where(is_short, np.nan, copy.cov), steps=first.steps
    )
    if not finishes:
        verdict = verdict._replace(n_aliased=xp.where(is_short, UNKNOWN, verdict.n_aliased))
        return conclude(problem, objective, u, verdict)
    verdict = select(copy.steps <= steps_left, copy._replace(steps=first.steps + copy.steps), verdict)
    return conclude(problem, *objective.moved_to(verdict.theta), verdict)
