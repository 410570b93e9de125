"""What the errors and limits of a fit need to know beyond its Hessian."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from likelihax.engine.data.problem import Plan, Problem
from likelihax.engine.data.rows import Chunk
from likelihax.engine.objective import derived, per_chunk
from likelihax.engine.objective.likelihood import Likelihood
from likelihax.engine.objective.objective import Objective
from likelihax.engine.parameters.constraints import Interval, Simplex
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.status import Pseudo
from likelihax.support.execution.control import each, xp
from likelihax.support.trees import replaced


def why_pseudo(problem: Problem, objective: Objective) -> Any:
    """The `Pseudo` code of this fit."""
    code = Pseudo.MEAN if problem.plan.is_mean else objective.hooks.pseudo
    applies = objective.likelihood.reduce(_count_pseudo) > 0 if objective.hooks.pseudo else np.True_
    return xp.asarray(applies * code.value, np.int32)


def _count_pseudo(likelihood: Likelihood, chunk: Chunk) -> Array:
    return xp.asarray(likelihood.model._is_pseudo(*chunk[:2]), np.int32)


def robust_if_pseudo(problem: Problem, objective: Objective, u: Array, cov: Array, pseudo: Any) -> Array:
    """`cov`, or where the sum is no likelihood the sandwich cov·(Σ w s s')·cov, with s the rows' scores.

    For a quasi-likelihood that is multiplied by n/(n − k), which makes it HC1.
    """
    if not objective.hooks.pseudo:
        return cov
    if problem.plan.wide:  # Its formula makes these errors without a matrix of scores.
        return xp.where(pseudo > 0, np.nan, cov)
    likelihood = objective.likelihood
    natural = transform_of(dataclasses.replace(objective.transform.layout, constraints=()))
    squares = replaced(likelihood, transform=natural).reduce(_score_squares, objective.inner(u))
    varies = xp.diagonal(cov) > 0  # An entry that is fixed, or on its bound, may have an infinite score.
    bread, meat = (xp.where(varies & varies[:, None], matrix, 0) for matrix in (cov, squares))
    bread = bread @ derived.shift_matrix(likelihood, 1)  # The scores are those of the centred columns.
    if objective.hooks.pseudo == Pseudo.QUASI:
        n = objective.total_weight
        k = problem.transform.size + (problem.n_absorbed if objective.hooks.n_absorbed else 0)
        meat = meat * xp.where(n > k, n / (n - xp.asarray(k, n.dtype)), np.nan)
    return xp.where(xp.isnan(cov) | (pseudo == 0), cov, bread @ meat @ bread.T)


def _score_squares(likelihood: Likelihood, chunk: Chunk, theta: Array) -> Array:
    """Σ w s s' over a chunk, with s each row's score."""
    scores = per_chunk.scores_of(likelihood, chunk, theta)
    return (scores.T * chunk.weights) @ scores


def _bounds_to_try(plan: Plan) -> np.ndarray:
    """(2, p): the lower and the upper bounds that the user set. A built-in model's own are never reached."""
    transform = plan.transform
    chosen = transform.where(lambda constraint: isinstance(constraint, Interval | Simplex))
    if chosen.any() and plan.hooks.inputs.declared:
        of_model = transform_of(dataclasses.replace(transform.layout, constraints=plan.hooks.constraints))
        chosen &= np.isinf(of_model.limits[0]) & np.isinf(of_model.limits[1])
    return np.array([chosen & np.isfinite(limits) for limits in transform.limits])


def reachable_bounds(problem: Problem, objective: Objective, u: Array, theta: Array) -> Array | None:
    """(2, p): whether the objective is finite with that entry alone on its lower bound, and on its upper one.

    Such a bound is a value like any other, which a Wald limit may reach and a test may be against. It is None where
    the user set no bound.
    """
    plan, transform, likelihood = problem.plan, problem.transform, objective.likelihood
    if transform.is_identity or not (tried := _bounds_to_try(plan)).any():
        return None
    # A callback has been promised values strictly inside the constraints, and may raise on any other.
    if not plan.stderr or plan.differentiation.calls_python:
        return xp.zeros(tried.shape, bool)
    positions = np.arange(len(theta))
    groups = positions.copy()  # The entries of a simplex share a number.
    for block in transform.blocks:
        if isinstance(block.constraint, Simplex):
            groups[block.entries] = block.entries[:, :1]

    def is_finite(case: tuple[Any, ...]) -> Array:
        entry, group, bound = case
        point = xp.where(positions == entry, bound, theta)
        if (groups != positions).any():  # The others share what is left.
            others = (groups == group) & (positions != entry)
            others_sum = xp.sum(xp.where(others, theta, 0))
            new_sum = xp.where(bound == 0, others_sum + theta[entry], 0)
            point = xp.where(others, theta * new_sum / xp.maximum(others_sum, np.finfo(theta.dtype).tiny), point)
        return xp.isfinite(likelihood.value(likelihood.shift(point, 1)) - objective.smooth_penalty(u, point))

    sides, entries = np.nonzero(tried)
    bounds = np.array(transform.limits, theta.dtype)[sides, entries]
    return xp.put(xp.zeros(tried.shape, bool), (sides, entries), each(is_finite, (entries, groups[entries], bounds)))
