"""Solve and certify one fit. Every fit takes the first pass; only those that it leaves pending pay for the second."""

import functools

import jax
import numpy as np
from jax import Array

from likelihax.engine.curvature.matrix_free import equilibrate
from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.status import PENDING, Status, is_converged
from likelihax.engine.verdict.outcome import Outcome, conclude
from likelihax.support.execution.control import each, update_if, xp
from likelihax.support.execution.kernels import kernel


def may_need_second_pass(problem: Problem) -> bool:
    """Whether the first pass can leave this problem pending."""
    plan = problem.plan
    is_proven = plan.hooks.degenerate and not plan.method.iterative
    return plan.hessian and plan.transform.size > 0 and plan.starts is None and not is_proven


def solve(problem: Problem) -> Outcome:
    """The outcome of one fit: the first pass, and the second if that leaves it pending."""
    outcome = first_pass(problem)
    if not may_need_second_pass(problem):
        return outcome
    return update_if(outcome.status == PENDING, functools.partial(second_pass, problem), outcome)


def first_pass(problem: Problem) -> Outcome:
    """The method's search and quick verdict. With several starts, or no free parameter, that is the whole fit."""
    if problem.plan.starts is not None:
        return _best_of_starts(problem, problem.plan.starts)
    if problem.transform.size or not problem.plan.method.iterative:
        return problem.plan.method.first_pass(problem)
    theta = first_theta(problem)
    verdict = Outcome.plain(theta, Status.CONVERGED, 0, 0 * xp.outer(theta, theta))
    return conclude(problem, *Objective.at(problem, theta), verdict)


def second_pass(problem: Problem, first: Outcome) -> Outcome:
    """The method's careful verdict on a fit that the first pass left pending."""
    return problem.plan.method.second_pass(problem, first)


@kernel
def _random_starts(problem: Problem, *, count: int) -> Array:
    """`count` starts: from the model's `init`, or around the given one by its size or one row's standard deviation."""
    keys = jax.random.split(problem.key, count)
    if problem.start is None:
        return each(functools.partial(first_theta, problem), keys)
    objective, u = Objective.at(problem, first_theta(problem))
    spread = xp.minimum(equilibrate(objective, u), xp.where(u == 0, np.inf, 1e3 * xp.abs(u)))
    spread = xp.where(problem.transform.bounded, 1, xp.maximum(spread, xp.abs(u)))
    return each(lambda key: objective.natural(u + spread * xp.asarray(jax.random.normal(key, u.shape, u.dtype))), keys)


def _best_of_starts(problem: Problem, count: int) -> Outcome:
    """The best outcome from the default start and `count` − 1 random ones."""
    single = problem.replanned(starts=None)
    thetas = xp.vstack([first_theta(single), _random_starts(single.on_rows_in_memory(), count=count - 1)])
    outcomes = each(lambda theta: solve(single.starting_at(theta)), thetas)
    best = best_index(outcomes.status, outcomes.objective)
    return jax.tree.map(lambda values: values[best], outcomes)


def best_index(status: Array, objective: Array) -> Array:
    """The index of the converged fit with the highest objective, or of the highest of all if none converged."""
    converged = is_converged(status)
    eligible = (converged | ~xp.any(converged)) & ~xp.isnan(objective)
    return xp.argmax(xp.where(eligible, objective, -np.inf))
