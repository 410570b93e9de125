"""The first pass of a model with hidden variables: EM, and then a method that can finish and be judged."""

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.judging import STEPS_TO_JUDGE, falls_short, judge_quickly
from likelihax.engine.objective import Objective
from likelihax.engine.outcome import Outcome, conclude, plain_verdict
from likelihax.engine.problem import Problem
from likelihax.engine.rows import first_theta
from likelihax.engine.solvers import em
from likelihax.engine.solvers.driver import drive, rounding_tolerance
from likelihax.engine.solvers.gradient import Lbfgs
from likelihax.engine.solvers.newton import newton
from likelihax.engine.status import PENDING, Status
from likelihax.engine.verdict.careful import Verdict, entries_at_edge
from likelihax.engine.verdict.large import find_redundant
from likelihax.support.linalg import epsilon
from likelihax.support.trees import select, update_if


def solve_by_em(problem: Problem) -> Outcome:
    start = first_theta(problem)
    objective, _ = Objective.at(problem, start)
    last, steps = em.ascend(objective, start)
    # Second derivatives would overflow at a rate that EM has taken this near to 0.
    underflows = (problem.chart.limits[0] == 0) & (last.theta < jnp.finfo(start.dtype).tiny ** 0.4)
    objective, u = objective.moved_to(jnp.where(underflows, 0, last.theta))

    rising = em.next_gain(objective, last) > rounding_tolerance(last.value, problem.tol)
    status = jnp.select(
        [~jnp.isfinite(last.value), jnp.any(last.collapsed), rising & (steps >= problem.max_steps)],
        [Status.NONFINITE, Status.UNBOUNDED, Status.MAX_STEPS],
        PENDING,
    )
    cov = jnp.full((len(start), len(start)), jnp.nan, start.dtype) if problem.plan.hessian else None
    verdict = plain_verdict(objective.natural(u), status, steps, cov)._replace(flagged=last.collapsed)
    if problem.plan.hessian:
        vanishing = em.vanishing(objective, last)
        verdict = update_if(status == PENDING, lambda ended: _finish(objective, u, vanishing, ended), verdict)
        return conclude(*objective.moved_to(verdict.theta), verdict)

    def finish_without_a_hessian(_: Outcome) -> Outcome:
        driven = drive(objective, Lbfgs(), u, problem.tol, problem.max_steps - steps)
        return judge_quickly(objective, driven.u, steps + driven.steps, driven.gain)

    return update_if(status == PENDING, finish_without_a_hessian, conclude(objective, u, verdict))


def _finish(objective: Objective, u: Array, vanishing: Array, ended: Verdict) -> Verdict:
    """Newton steps with the vanishing probabilities on their bounds. They stand if every such slope points outward.

    The start probabilities of a single sequence always end on a bound, and this spares them the careful test.
    """
    problem, chart, eps = objective.problem, objective.chart, epsilon(u)
    held, outward = vanishing[chart.owners(objective.anchor)], -chart.inward(u)
    on_edge = chart.inside(jnp.where(held, outward * jnp.inf, u))
    inside = objective.holding(held, on_edge)
    end = newton(inside, on_edge, jnp.maximum(problem.tol, eps), jnp.int32(STEPS_TO_JUDGE))

    pressure = jax.grad(objective.value)(end.u) * outward * jnp.exp(jnp.abs(on_edge)) * objective.total_weight
    sound = end.accepted & end.concave & jnp.all(~held | (pressure > eps**0.25))
    sound &= ~falls_short(objective, end.u, u) & ~jnp.any(find_redundant(objective, end.u))

    on_bound = chart.entries_of(held, objective.anchor)
    finished = Verdict(
        theta=objective.natural(end.u),
        status=jnp.where(jnp.any(held), Status.AT_BOUND, Status.CONVERGED),
        flagged=entries_at_edge(objective, inside, on_bound, end.u),
        on_bound=on_bound,
        cov=inside.covariance(end.u, end.inverse_information),
        steps=ended.steps + end.steps,
    )
    # With no steps to spare, the fit keeps EM's point, and Newton's only says what that is.
    judged = finished._replace(theta=ended.theta, steps=ended.steps)
    judged = select(falls_short(objective, u, end.u), ended._replace(status=jnp.int32(Status.MAX_STEPS)), judged)
    return select(sound, select(finished.steps <= problem.max_steps, finished, judged), ended)
