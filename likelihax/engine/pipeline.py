"""Solve and certify one fit. Every fit takes the first pass; only those that it leaves pending pay for the second."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.hidden import solve_by_em
from likelihax.engine.judging import judge_carefully, judge_quickly
from likelihax.engine.objective import Objective
from likelihax.engine.outcome import Outcome, conclude, plain_verdict
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import has
from likelihax.engine.rows import first_theta
from likelihax.engine.solvers import subsample
from likelihax.engine.solvers.closed_form import closed_form, judge_closed_form
from likelihax.engine.solvers.driver import Method, drive
from likelihax.engine.solvers.gradient import Bfgs, Lbfgs, Optax
from likelihax.engine.solvers.minibatch import Epochs
from likelihax.engine.solvers.newton import newton
from likelihax.engine.solvers.proximal import Fista, ProximalNewton
from likelihax.engine.status import PENDING, Status, is_converged
from likelihax.engine.verdict.careful import careful
from likelihax.engine.verdict.gain import equilibrate
from likelihax.support.linalg import epsilon
from likelihax.support.trees import update_if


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
    if problem.plan.method == "em" and problem.chart.size:
        return solve_by_em(problem)
    theta = first_theta(problem)
    objective, start = Objective.at(problem, theta)
    if not problem.chart.size:
        return conclude(objective, start, plain_verdict(theta, Status.CONVERGED, 0, 0 * jnp.outer(theta, theta)))
    if problem.plan.method == "newton":
        search = subsample.newton_from_subsample if subsample.is_worthwhile(objective) else newton
        end = search(objective, start, problem.tol, problem.max_steps)
        status = jnp.where(end.accepted, Status.CONVERGED, PENDING)
        cov = objective.covariance(end.u, end.inverse_information)
        # Plain steps across a convex stretch tend to land in a poor basin, so the second pass then starts over.
        keeps = end.accepted | end.concave | (end.steps >= problem.max_steps)
        u, steps = jnp.where(keeps, end.u, start), jnp.where(keeps, end.steps, 0)
        return conclude(objective, u, plain_verdict(objective.natural(u), status, steps, cov))
    driven = drive(objective, _method(problem), start, problem.tol, problem.max_steps)
    return judge_quickly(objective, driven.u, driven.steps, driven.gain)


def second_pass(problem: Problem, first: Outcome) -> Outcome:
    if problem.plan.method != "newton":
        return judge_carefully(problem, first)
    # The first pass may have taken its steps blindly, so go on from its end only if that beats the start.
    theta = first_theta(problem)
    objective, start = Objective.at(problem, theta)
    advanced = first.objective / objective.total_weight >= objective.value(start)
    objective, start = objective.moved_to(jnp.where(advanced, first.theta, theta))
    steps = jnp.where(advanced | (problem.tol == 0), first.steps, 0)
    verdict = careful(objective, start, problem.max_steps - steps)
    # A climb that stalls on the edge of a support must not be rounded over it on the way back to natural units.
    retreat = verdict.theta + epsilon(theta) ** 0.75 * (theta - verdict.theta)
    theta = jnp.where(verdict.status == Status.STALLED, retreat, verdict.theta)
    return conclude(*objective.moved_to(theta), verdict._replace(theta=theta, steps=steps + verdict.steps))


def _method(problem: Problem) -> Method:
    if problem.plan.method == "proximal":
        return ProximalNewton() if problem.plan.hessian else Fista()
    if problem.plan.method == "minibatch":
        return Epochs(problem)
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
        return conclude(objective, u, judge_closed_form(objective, theta))
    gain = None if problem.plan.hessian else drive(objective, Lbfgs(), u, problem.tol, jnp.int32(0)).gain
    return judge_quickly(objective, u, jnp.int32(0), gain)._replace(theta=theta)


def scatter(problem: Problem, key: Array) -> Array:
    """A natural point around the start, about one row's standard deviation or the parameter's own size away."""
    objective, u = Objective.at(problem, first_theta(problem))
    spread = jnp.minimum(equilibrate(objective, u), jnp.where(u == 0, jnp.inf, 1e3 * jnp.abs(u)))
    spread = jnp.where(problem.chart.bounded, 1, jnp.maximum(spread, jnp.abs(u)))
    return objective.natural(u + spread * jax.random.normal(key, u.shape, u.dtype))


def _best_of_starts(problem: Problem) -> Outcome:
    assert problem.plan.starts is not None
    single = problem.replanned(starts=None)
    draw = functools.partial(first_theta if problem.start is None else scatter, single)
    others = jax.lax.map(draw, jax.random.split(problem.key, problem.plan.starts - 1))
    thetas = jnp.vstack([first_theta(single), others])
    outcomes = jax.lax.map(lambda theta: solve(single.starting_at(theta)), thetas)
    best = best_index(outcomes.status, outcomes.objective)
    return jax.tree.map(lambda values: values[best], outcomes)


def best_index(status: Array, objective: Array) -> Array:
    """The converged fit with the highest objective, or the highest of all if none converged."""
    converged = is_converged(status)
    eligible = (converged | ~jnp.any(converged)) & ~jnp.isnan(objective)
    return jnp.argmax(jnp.where(eligible, objective, -jnp.inf))
