"""The verdict on a point that a method other than Newton's reached, from Newton steps on a copy of it."""

import jax.numpy as jnp
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.outcome import Outcome, conclude, plain_verdict
from likelihax.engine.problem import Problem
from likelihax.engine.solvers.driver import rounding_tolerance
from likelihax.engine.solvers.newton import newton
from likelihax.engine.status import PENDING, Status, is_converged
from likelihax.engine.verdict.careful import Verdict, careful
from likelihax.engine.verdict.large import weigh
from likelihax.support.linalg import epsilon
from likelihax.support.trees import select

STEPS_TO_JUDGE = 100


def _unfinished(problem: Problem, steps: Array) -> Array:
    return jnp.where(steps >= problem.max_steps, Status.MAX_STEPS, Status.STALLED)


def falls_short(objective: Objective, u: Array, optimum: Array) -> Array:
    gap = jnp.sum(objective.terms(optimum) - objective.terms(u))
    return ~(gap <= rounding_tolerance(objective.value(u), objective.problem.tol))


def judge_quickly(objective: Objective, u: Array, steps: Array, gain: Array | None) -> Outcome:
    problem, theta = objective.problem, objective.natural(u)
    if not problem.plan.hessian:
        assert gain is not None
        tolerance = rounding_tolerance(objective.value(u), problem.tol)
        runaway, redundant, strict = weigh(objective, u, tolerance)
        status = jnp.select(
            [jnp.isnan(gain) & (steps == 0), jnp.any(runaway), jnp.any(redundant), ~(gain <= tolerance), strict],
            [Status.NONFINITE, Status.UNBOUNDED, Status.SINGULAR, _unfinished(problem, steps), Status.CONVERGED],
            Status.UNCERTIFIED,
        )
        return conclude(objective, u, plain_verdict(theta, status, steps, None)._replace(flagged=runaway | redundant))
    smooth = objective.on_orthant(u)
    copy = newton(smooth, u, jnp.asarray(epsilon(u), u.dtype), jnp.int32(STEPS_TO_JUDGE))
    status = jnp.where(falls_short(smooth, u, copy.u), _unfinished(problem, steps), Status.CONVERGED)
    cov = smooth.covariance(copy.u, copy.inverse_information)
    return conclude(objective, u, plain_verdict(theta, jnp.where(copy.accepted, status, PENDING), steps, cov))


def judge_carefully(problem: Problem, first: Outcome) -> Outcome:
    objective, u = Objective.at(problem, first.theta)
    smooth = objective.on_orthant(u)
    finishes, spare = problem.plan.method == "em", problem.max_steps - first.steps
    copy = careful(smooth, u, jnp.maximum(finishes * spare, STEPS_TO_JUDGE))
    short = falls_short(smooth, u, objective.chart.inside(smooth.free(copy.theta)))
    # With its signs frozen, a lasso problem can have a ray that the real one lacks.
    ray_is_real = ~jnp.any(copy.flagged & objective.chart.entries_of(objective.thresholds() > 0, objective.anchor))
    stands = jnp.select(
        [copy.status == Status.NONFINITE, copy.status == Status.UNBOUNDED, copy.status == Status.SINGULAR],
        [True, ray_is_real | ~short, ray_is_real | ~short],
        is_converged(copy.status) & ~short,
    )
    status = jnp.where(stands, copy.status, Status.MAX_STEPS if finishes else _unfinished(problem, first.steps))
    assert copy.cov is not None
    verdict = Verdict(
        first.theta, status, copy.flagged, copy.on_bound, jnp.where(short, jnp.nan, copy.cov), first.steps
    )
    if not finishes:
        return conclude(objective, u, verdict)
    # EM leaves the end of its climb to these steps, if it has that many to spare.
    verdict = select(copy.steps <= spare, copy._replace(steps=first.steps + copy.steps), verdict)
    return conclude(*objective.moved_to(verdict.theta), verdict)
