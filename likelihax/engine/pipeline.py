"""Solve and certify one fit. Every fit takes the first pass; only those that it leaves pending pay for the second."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.penalties import Lasso
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import has
from likelihax.engine.solvers.closed_form import closed_form, judge_closed_form
from likelihax.engine.solvers.driver import Method, drive, rounding_tolerance
from likelihax.engine.solvers.gradient import Bfgs, Lbfgs, Optax
from likelihax.engine.solvers.newton import newton
from likelihax.engine.solvers.proximal import Fista, ProximalNewton
from likelihax.engine.status import PENDING, Status, is_converged
from likelihax.engine.verdict.careful import Verdict, careful
from likelihax.engine.verdict.gain import equilibrate
from likelihax.engine.verdict.large import weigh
from likelihax.support.linalg import epsilon
from likelihax.support.trees import update_if

# Newton steps on a copy of another method's answer, to find out what that point is.
_STEPS_TO_JUDGE = 100


class Outcome(NamedTuple):
    theta: Array
    status: Array
    flagged: Array
    on_bound: Array
    cov: Array | None
    steps: Array
    loglik: Array
    objective: Array  # the log-likelihood less the penalties
    n_obs: Array
    penalised: Array


def may_need_second_pass(problem: Problem) -> bool:
    plan = problem.plan
    return plan.hessian and problem.chart.size > 0 and plan.starts is None and not _proves_closed_form(problem)


def solve(problem: Problem) -> Outcome:
    outcome = first_pass(problem)
    if not may_need_second_pass(problem):
        return outcome
    return update_if(outcome.status == PENDING, lambda outcome: second_pass(problem, outcome), outcome)


def first_pass(problem: Problem) -> Outcome:
    if problem.plan.starts is not None:
        return _best_of_starts(problem)
    if problem.plan.method == "closed_form":
        return _solve_in_closed_form(problem)
    theta = problem.first_theta()
    objective, start = Objective.at(problem, theta)
    if not problem.chart.size:
        return _conclude(objective, start, _plain_verdict(theta, Status.CONVERGED, 0, 0 * jnp.outer(theta, theta)))
    if problem.plan.method == "newton":
        end = newton(objective, start, problem.tol, problem.max_steps)
        status = jnp.where(end.accepted, Status.CONVERGED, PENDING)
        cov = objective.covariance(end.u, end.inverse_information)
        # Plain steps across a convex stretch tend to land in a poor basin, so the second pass then starts over.
        keeps = end.accepted | end.concave | (end.steps >= problem.max_steps)
        u, steps = jnp.where(keeps, end.u, start), jnp.where(keeps, end.steps, 0)
        return _conclude(objective, u, _plain_verdict(objective.natural(u), status, steps, cov))
    driven = drive(objective, _method(problem), start, problem.tol, problem.max_steps)
    return _judge_quickly(objective, driven.u, driven.steps, driven.gain)


def second_pass(problem: Problem, first: Outcome) -> Outcome:
    if problem.plan.method != "newton":
        return _judge_carefully(problem, first)
    # The first pass may have taken its steps blindly, so go on from its end only if that beats the start.
    theta = problem.first_theta()
    objective, start = Objective.at(problem, theta)
    advanced = first.objective / objective.total_weight >= objective.value(start)
    objective, start = objective.moved_to(jnp.where(advanced, first.theta, theta))
    steps = jnp.where(advanced | (problem.tol == 0), first.steps, 0)
    verdict = careful(objective, start, problem.max_steps - steps)
    # A climb that stalls on the edge of a support must not be rounded over it on the way back to natural units.
    retreat = verdict.theta + epsilon(theta) ** 0.75 * (theta - verdict.theta)
    theta = jnp.where(verdict.status == Status.STALLED, retreat, verdict.theta)
    return _conclude(*objective.moved_to(theta), verdict._replace(theta=theta, steps=steps + verdict.steps))


def _method(problem: Problem) -> Method:
    if problem.plan.method == "proximal":
        return ProximalNewton() if problem.plan.hessian else Fista()
    if problem.plan.method == "optax":
        return Optax(problem.optimizer)
    return Lbfgs() if problem.plan.method == "lbfgs" else Bfgs()


def _proves_closed_form(problem: Problem) -> bool:
    return problem.plan.method == "closed_form" and has(problem.model, "degenerate")


def _solve_in_closed_form(problem: Problem) -> Outcome:
    objective, _ = Objective.at(problem, jnp.zeros(problem.plan.layout.size, problem.plan.dtype))
    theta = closed_form(objective)
    objective, u = objective.moved_to(theta)
    if _proves_closed_form(problem):
        return _conclude(objective, u, judge_closed_form(objective, theta))
    gain = None if problem.plan.hessian else drive(objective, Lbfgs(), u, problem.tol, jnp.int32(0)).gain
    return _judge_quickly(objective, u, jnp.int32(0), gain)._replace(theta=theta)


def _unfinished(problem: Problem, steps: Array) -> Array:
    return jnp.where(steps >= problem.max_steps, Status.MAX_STEPS, Status.STALLED)


def _falls_short(objective: Objective, u: Array, optimum: Array) -> Array:
    gap = jnp.sum(objective.terms(optimum) - objective.terms(u))
    return ~(gap <= rounding_tolerance(objective.value(u), objective.problem.tol))


def _judge_quickly(objective: Objective, u: Array, steps: Array, gain: Array | None) -> Outcome:
    """The verdict on the point that a method other than Newton's reached."""
    problem, theta = objective.problem, objective.natural(u)
    if not problem.plan.hessian:
        assert gain is not None
        tolerance = rounding_tolerance(objective.value(u), problem.tol)
        runaway, strict = weigh(objective, u, tolerance)
        status = jnp.select(
            [jnp.isnan(gain) & (steps == 0), jnp.any(runaway), ~(gain <= tolerance), strict],
            [Status.NONFINITE, Status.UNBOUNDED, _unfinished(problem, steps), Status.CONVERGED],
            Status.UNCERTIFIED,
        )
        return _conclude(objective, u, _plain_verdict(theta, status, steps, None)._replace(flagged=runaway))
    smooth = objective.on_orthant(u)
    copy = newton(smooth, u, jnp.asarray(epsilon(u), u.dtype), jnp.int32(_STEPS_TO_JUDGE))
    status = jnp.where(_falls_short(smooth, u, copy.u), _unfinished(problem, steps), Status.CONVERGED)
    cov = smooth.covariance(copy.u, copy.inverse_information)
    return _conclude(objective, u, _plain_verdict(theta, jnp.where(copy.accepted, status, PENDING), steps, cov))


def _judge_carefully(problem: Problem, first: Outcome) -> Outcome:
    objective, u = Objective.at(problem, first.theta)
    smooth = objective.on_orthant(u)
    copy = careful(smooth, u, jnp.int32(_STEPS_TO_JUDGE))
    short = _falls_short(smooth, u, objective.chart.inside(smooth.free(copy.theta)))
    # With its signs frozen, a lasso problem can have a ray that the real one lacks.
    ray_is_real = ~jnp.any(copy.flagged & objective.chart.entries_of(objective.thresholds() > 0, objective.anchor))
    stands = jnp.select(
        [copy.status == Status.NONFINITE, copy.status == Status.UNBOUNDED, copy.status == Status.SINGULAR],
        [True, ray_is_real | ~short, ray_is_real | ~short],
        is_converged(copy.status) & ~short,
    )
    status = jnp.where(stands, copy.status, _unfinished(problem, first.steps))
    assert copy.cov is not None
    verdict = Verdict(
        first.theta, status, copy.flagged, copy.on_bound, jnp.where(short, jnp.nan, copy.cov), first.steps
    )
    return _conclude(objective, u, verdict)


def _plain_verdict(theta: Array, status: Array | int, steps: Array | int, cov: Array | None) -> Verdict:
    nowhere = jnp.zeros(theta.shape, bool)
    return Verdict(theta, jnp.asarray(status), nowhere, nowhere, cov, jnp.asarray(steps))


def _conclude(objective: Objective, u: Array, verdict: Verdict) -> Outcome:
    """Measure the point, and blank every standard error that would mislead."""
    problem, theta, status = objective.problem, verdict.theta, verdict.status
    if problem.plan.method == "closed_form":
        loglik, penalty = objective.loglik_at(theta), objective.penalty(u, theta)
        collapsed = status == Status.UNBOUNDED
        loglik, penalty = jnp.where(collapsed, jnp.inf, loglik), jnp.where(collapsed, 0, penalty)
    else:
        loglik, penalty = objective.loglik(u), objective.penalty(u)
    site = objective.site(theta, u)
    penalty += objective.kinks(u)

    broken = ~jnp.isfinite(loglik - penalty) & (status != Status.UNBOUNDED) | ~(objective.total_weight > 0)
    status = jnp.where(broken & (status != PENDING), Status.NONFINITE, status)
    flagged = jnp.where(status == Status.NONFINITE, True, verdict.flagged) & ~problem.chart.fixed

    cov = None
    if problem.plan.stderr:
        assert verdict.cov is not None
        misleads = (
            flagged
            | (status >= Status.MAX_STEPS)
            | _any(lasso.has_effect(site) for lasso in problem.penalties_of(Lasso))
        )
        variances = jnp.diagonal(verdict.cov)
        misleads |= ~problem.chart.fixed & ((variances == 0) | jnp.isinf(variances))  # beyond the range of the floats
        cov = jnp.where(misleads | misleads[:, None], jnp.nan, verdict.cov)
    return Outcome(
        theta=theta,
        status=status.astype(jnp.int32),
        flagged=flagged,
        on_bound=verdict.on_bound,
        cov=cov,
        steps=verdict.steps.astype(jnp.int32),
        loglik=loglik,
        objective=loglik - penalty,
        n_obs=count_observations(objective),
        penalised=_any(penalty.has_effect(site) for penalty in problem.penalties),
    )


def _any(flags: Iterable[Array]) -> Array:
    return jnp.any(jnp.array([False, *flags]))


def count_observations(objective: Objective) -> Array:
    model, total = objective.problem.model, objective.total_weight
    if has(model, "n_obs"):
        return jnp.asarray(model.n_obs(objective.data, objective.weights), total.dtype)
    return total if objective.problem.plan.n_rows is not None else jnp.full_like(total, jnp.nan)


def scatter(problem: Problem, key: Array) -> Array:
    """A natural point around the start, about one row's standard deviation or the parameter's own size away."""
    objective, u = Objective.at(problem, problem.first_theta())
    spread = jnp.minimum(equilibrate(objective, u), jnp.where(u == 0, jnp.inf, 1e3 * jnp.abs(u)))
    spread = jnp.where(problem.chart.bounded, 1, jnp.maximum(spread, jnp.abs(u)))
    return objective.natural(u + spread * jax.random.normal(key, u.shape, u.dtype))


def _best_of_starts(problem: Problem) -> Outcome:
    assert problem.plan.starts is not None
    single = problem.replanned(starts=None)
    draw = single.first_theta if problem.start is None else lambda key: scatter(single, key)
    others = jax.lax.map(draw, jax.random.split(problem.key, problem.plan.starts - 1))
    thetas = jnp.vstack([single.first_theta(), others])
    outcomes = jax.lax.map(lambda theta: solve(single.starting_at(theta)), thetas)
    best = best_index(outcomes.status, outcomes.objective)
    return jax.tree.map(lambda values: values[best], outcomes)


def best_index(status: Array, objective: Array) -> Array:
    """The converged fit with the highest objective, or the highest of all if none converged."""
    converged = is_converged(status)
    eligible = (converged | ~jnp.any(converged)) & ~jnp.isnan(objective)
    return jnp.argmax(jnp.where(eligible, objective, -jnp.inf))
