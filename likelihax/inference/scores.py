"""What follows from each row's score: its influence on the estimates, and robust standard errors."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.parameters.penalties import Lasso
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.intervals import standard_errors
from likelihax.engine.run.dispatch import controlled
from likelihax.engine.setup import validation
from likelihax.inference.refit import refit
from likelihax.support.alignment import aligned
from likelihax.support.control import xp
from likelihax.support.linalg import epsilon, invert
from likelihax.support.trees import Tree, is_traced, replaced


def influence(loglik: Loglik, result: Fit, data: Any, *, weights: Any = None, penalty: Any = None) -> Tree:
    """Each row's effect on the estimates, H⁻¹sᵢ ≈ estimate − estimate without that row, as params with a row axis.

    A row of weight above 1 stands for several, and the effect is that of one of them. Flagged entries are NaN.

    >>> model, x = lhx.Gaussian(), [0.0, 2.0, 4.0, 6.0]
    >>> lhx.influence(model, lhx.fit(model, None, x), x).mean.tolist()
    [[-0.75], [-0.25], [0.25], [0.75]]
    """
    problem, matches = _prepare("influence", loglik, result, data, weights, penalty)
    return problem.layout.assemble(controlled(_influence, problem, _unnamed(result), matches))


def sandwich(
    loglik: Loglik, result: Fit, data: Any, clusters: Any = None, *, weights: Any = None, penalty: Any = None
) -> Fit:
    """The fit with errors that hold when the likelihood is wrong: cov = H⁻¹ (Σᵢ wᵢ sᵢsᵢ') H⁻¹, for scores sᵢ.

    `clusters` labels the rows, and the middle becomes Σ_c S_c S_c' with S_c = Σ wᵢsᵢ over cluster c. There is no
    small-sample factor. The terms, or the clusters, must be independent, which those of a partial likelihood are not.
    With the data of a formula's fit, `clusters` may be a column of the whole frame, although rows were dropped.

    >>> def poisson(p, data):
    ...     x, y = data
    ...     return jax.scipy.stats.poisson.logpmf(y, xp.exp(p[0] + p[1] * x))
    >>> data = jnp.arange(6.0), [1, 0, 4, 3, 9, 4]
    >>> lhx.sandwich(poisson, lhx.fit(poisson, jnp.zeros(2), data), data).stderr.tolist()
    [0.4951, 0.1467]
    """
    problem, matches = _prepare("sandwich", loglik, result, data, weights, penalty)
    codes = None if clusters is None else _cluster_codes(aligned(data, clusters, "clusters"), problem)
    cov, stderr = controlled(_sandwich, problem, _unnamed(result), matches, codes)
    errors = "lasso" if problem.penalties_of(Lasso) else "sandwich" if clusters is None else "clustered"
    return dataclasses.replace(
        result, cov=cov, _stderr=stderr, _labels=dataclasses.replace(result._labels, errors=errors)
    )


def _prepare(caller: str, loglik: Loglik, result: Fit, data: Any, weights: Any, penalty: Any) -> tuple[Problem, Array]:
    problem, matches = refit(caller, loglik, result, data, weights, penalty, stderr=True)
    validation.require_rows(problem.rows.count, caller)
    if not is_traced(result.status):
        result.check()
    return problem, matches


def _unnamed(result: Fit) -> Fit:
    return replaced(result, _labels=None)


def _cluster_codes(clusters: Any, problem: Problem) -> Any:
    """Labels of any kind as codes below the number of rows."""
    n_rows = problem.rows.count
    if np.shape(clusters) != (n_rows,):
        raise ValueError(
            f"clusters has shape {np.shape(clusters)}, but there are {n_rows} rows. Give each row a label."
        )
    if is_traced(clusters):
        return xp.unique(xp.asarray(clusters), return_inverse=True, size=n_rows)[1]
    unknown = problem.rows.weights is None or is_traced(problem.rows.weights)
    used = np.ones(n_rows or 0, bool) if unknown else np.asarray(problem.rows.weights) != 0
    seen: dict[Any, int] = {}
    codes = np.zeros(len(used), np.int32)
    for row, (label, counts) in enumerate(zip(np.asarray(clusters, object).tolist(), used.tolist(), strict=True)):
        if counts and (label is None or str(label) in ("<NA>", "NaT") or label != label):
            raise ValueError(f"clusters has a missing label at row {row}. Give that row a cluster, or drop it.")
        codes[row] = seen.setdefault(label, len(seen)) if counts else 0
    if len(seen) < 2:
        raise ValueError("clusters holds a single label, which would make every error 0. There must be at least two.")
    return codes


def _effects(problem: Problem, result: Fit, matches: Array) -> tuple[Array, Array, Array]:
    """dθ/dwᵢ for each row, the weights, and the entries for which that would mislead."""
    theta = first_theta(problem)
    objective, u = Objective.at(problem.with_whole_rows(), theta)
    objective = objective.holding_entries(result._on_bound, u)
    inverse = invert(objective.error_information(u))
    effects = objective.likelihood.scores(u) @ inverse.matrix @ objective.jacobian(u).T / objective.total_weight
    sound = matches & result.converged & xp.all(inverse.pivots > 0) & (inverse.inflation < 1e-2 / epsilon(u))
    sound &= ~objective.is_penalised(u, theta, Lasso)
    return effects, problem.rows.row_weights(), result._flat(result._flagged) | ~sound


def _influence(problem: Problem, result: Fit, matches: Array) -> tuple[Array, ...]:
    effects, weights, misleads = _effects(problem, result, matches)
    return problem.layout.split(xp.where(misleads, np.nan, xp.minimum(weights, 1)[:, None] * effects))


def _sandwich(problem: Problem, result: Fit, matches: Array, codes: Array | None) -> tuple[Array, tuple[Array, ...]]:
    effects, weights, misleads = _effects(problem, result, matches)
    weighted = weights[:, None] * effects
    if codes is not None:
        effects = weighted = xp.segment_sum(weighted, codes, len(codes))
        misleads |= xp.sum(xp.segment_sum(weights, codes, len(codes)) > 0) < 2
    cov = xp.where(misleads | misleads[:, None], np.nan, weighted.T @ effects)
    return cov, problem.layout.split(standard_errors(xp.diagonal(cov)))
