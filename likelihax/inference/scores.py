"""What follows from each row's score: its influence on the estimates, and robust standard errors."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine import checks
from likelihax.engine.intervals import standard_errors
from likelihax.engine.objective import Objective
from likelihax.engine.penalties import Lasso
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import Loglik
from likelihax.engine.result import Fit
from likelihax.engine.rows import first_theta
from likelihax.inference.refit import Refit, refit
from likelihax.support.linalg import epsilon, invert
from likelihax.support.trees import Tree, is_traced


def influence(loglik: Loglik, result: Fit, data: Any, *, weights: Any = None, penalty: Any = None) -> Tree:
    """Each row's effect on the estimates, H⁻¹sᵢ ≈ estimate − estimate without that row, as params with a row axis.

    A row of weight above 1 stands for several, and the effect is that of one of them. Flagged entries are NaN.

    >>> model, x = lhx.Gaussian(), [0.0, 2.0, 4.0, 6.0]
    >>> lhx.influence(model, lhx.fit(model, None, x), x).mean.tolist()
    [[-0.75], [-0.25], [0.25], [0.75]]
    """
    problem, compiler, matches = _prepare("influence", loglik, result, data, weights, penalty)
    return problem.plan.layout.unravel(compiler.run(_influence, problem, result, matches))


def sandwich(
    loglik: Loglik, result: Fit, data: Any, clusters: Any = None, *, weights: Any = None, penalty: Any = None
) -> Fit:
    """The fit with errors that hold when the likelihood is wrong: cov = H⁻¹ (Σᵢ wᵢ sᵢsᵢ') H⁻¹, for scores sᵢ.

    `clusters` labels the rows, and the middle becomes Σ_c S_c S_c' with S_c = Σ wᵢsᵢ over cluster c. There is no
    small-sample factor.

    >>> def poisson(p, data):
    ...     x, y = data
    ...     return jax.scipy.stats.poisson.logpmf(y, jnp.exp(p[0] + p[1] * x))
    >>> data = jnp.arange(6.0), [1, 0, 4, 3, 9, 4]
    >>> lhx.sandwich(poisson, lhx.fit(poisson, jnp.zeros(2), data), data).stderr.tolist()
    [0.4951, 0.1467]
    """
    problem, compiler, matches = _prepare("sandwich", loglik, result, data, weights, penalty)
    codes = None if clusters is None else _cluster_codes(clusters, problem)
    cov, stderr = compiler.run(_sandwich, problem, result, matches, codes)
    errors = "lasso" if problem.penalties_of(Lasso) else "sandwich" if clusters is None else "clustered"
    return dataclasses.replace(
        result, cov=cov, _stderr=stderr, _labels=dataclasses.replace(result._labels, errors=errors)
    )


def _prepare(caller: str, loglik: Loglik, result: Fit, data: Any, weights: Any, penalty: Any) -> Refit:
    prepared = refit(caller, loglik, result, data, weights, penalty, stderr=True)
    checks.require_rows(prepared.problem.plan.n_rows, caller)
    if not is_traced(result.status):
        result.check()
    return prepared


def _cluster_codes(clusters: Any, problem: Problem) -> Any:
    """Labels of any kind as codes below the number of rows."""
    n_rows = problem.plan.n_rows
    if np.shape(clusters) != (n_rows,):
        raise ValueError(
            f"clusters has shape {np.shape(clusters)}, but there are {n_rows} rows. Give each row a label."
        )
    if is_traced(clusters):
        return jnp.unique(jnp.asarray(clusters), return_inverse=True, size=n_rows)[1]
    unknown = problem.weights is None or is_traced(problem.weights)
    used = np.ones(n_rows or 0, bool) if unknown else np.asarray(problem.weights) != 0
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
    objective, u = Objective.at(problem.whole(), theta)
    objective = objective.holding_entries(result._on_bound, u)
    inverse = invert(objective.error_information(u))
    effects = objective.scores(u) @ inverse.matrix @ jax.jacfwd(objective.natural)(u).T / objective.total_weight
    sound = matches & result.converged & jnp.all(inverse.pivots > 0) & (inverse.inflation < 1e-2 / epsilon(u))
    for lasso in problem.penalties_of(Lasso):
        sound &= ~lasso.has_effect(objective.site(theta, u))
    return effects, problem.row_weights(), result._flat(result._flagged) | ~sound


def _influence(problem: Problem, result: Fit, matches: Array) -> Array:
    effects, weights, misleads = _effects(problem, result, matches)
    return jnp.where(misleads, jnp.nan, jnp.minimum(weights, 1)[:, None] * effects)


def _sandwich(problem: Problem, result: Fit, matches: Array, codes: Array | None) -> tuple[Array, tuple[Array, ...]]:
    effects, weights, misleads = _effects(problem, result, matches)
    weighted = weights[:, None] * effects
    if codes is not None:
        effects = weighted = jax.ops.segment_sum(weighted, codes, len(codes))
        misleads |= jnp.sum(jax.ops.segment_sum(weights, codes, len(codes)) > 0) < 2
    cov = jnp.where(misleads | misleads[:, None], jnp.nan, weighted.T @ effects)
    return cov, problem.plan.layout.split(standard_errors(jnp.diagonal(cov)))
