"""Where a mixed model starts: moments of the response on the link's scale, as if it were Gaussian there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.linalg.by_row import summed
from likelihax.linalg.effects import Effects
from likelihax.models.regression.core import RegressionRows
from likelihax.support.execution.control import count_up, xp
from likelihax.support.numerics.linalg import cholesky, epsilon, matmul
from likelihax.support.trees import Tree

_SWEEPS = 4


class _Moments(NamedTuple):
    variances: Array  # of each slot's effects
    parts: Array  # (slots, n): their best predictions, in each row
    freedom: Array  # that each slot's take from the residuals
    noise: Array


def _orthogonal(effects: Effects, terms: Sequence[slice]) -> tuple[Array, Array]:
    """Columns that are orthonormal within each term, so that a slope in years starts well; and T, with those = Tz."""
    shares, count = effects.weights / xp.sum(effects.weights), len(effects.z)
    within = np.zeros((count, count), bool)
    for term in terms:
        within[term, term] = True
    gram = xp.where(within, matmul(effects.z * shares, effects.z.T), 0)
    squares = xp.diagonal(gram)
    whiten = cholesky(gram + xp.diag(xp.where(squares > 0, squares * epsilon(gram) ** 0.8, 1)))[1]
    return matmul(whiten, effects.z), whiten


def _moments(z: Array, slots: list[int], effects: Effects, residuals: Array, weights: Array) -> _Moments:
    size, total = len(effects.owners), xp.sum(weights)

    def sweep(_: Any, state: _Moments) -> _Moments:
        variances, parts, freedom, noise = state
        for slot in slots:
            index, partial = effects.index[slot], residuals - xp.sum(parts, axis=0) + parts[slot]
            sums, sizes = summed(xp.stack([partial, z[slot]]) * (weights * z[slot]), index, size)
            precisions = 1 / (noise + variances[slot] * sizes) ** 2
            found = xp.sum(precisions * (sums**2 - noise * sizes)) / xp.sum(precisions * sizes**2)
            # At 0 the gradient vanishes, whether or not that is a maximum.
            variance = xp.fmax(found, noise * xp.sum(sizes) / xp.sum(sizes**2) / 4)
            shrunk = variance / (noise + variance * sizes)
            variances, parts = xp.put(variances, slot, variance), xp.put(parts, slot, z[slot] * (shrunk * sums)[index])
            freedom = xp.put(freedom, slot, xp.sum(shrunk * sizes))
        left = weights @ (residuals - xp.sum(parts, axis=0)) ** 2
        return _Moments(variances, parts, freedom, left / xp.maximum(total - xp.sum(freedom), total / 10))

    zeros, spread = xp.zeros(len(z), z.dtype), weights @ residuals**2 / total
    return count_up(_SWEEPS, sweep, _Moments(zeros + spread / 2, xp.zeros_like(z), zeros, spread / 2))


def start(
    model: Any, rows: RegressionRows, effects: Effects, targets: Sequence[int], terms: Sequence[slice]
) -> tuple[Tree, Array]:
    """The fixed part's parameters, and the Cholesky factor of the slots' covariance."""
    weights = effects.weights
    params = model._roughly_refined(model.init(rows, weights), rows, weights)
    residuals = model._rough_residuals(rows, model._parameters(params, rows))
    known, (z, whiten) = xp.isfinite(residuals), _orthogonal(effects, terms)
    # The coarser factors go first, or a nested one would take their variance as well.
    slots = [slot for slot in (*effects.rest, *effects.first) if targets[slot] == 0]
    found = _moments(z, slots, effects, xp.where(known, residuals, 0), weights * known)
    is_found = np.equal(targets, 0) & (found.variances > 0) & (found.variances < np.inf)
    params = model._roughly_refined(params, rows.with_first_offset(xp.nan_to_num(xp.sum(found.parts, axis=0))), weights)
    if model.is_linear and model._dispersions and model._links["sd"] == "log":
        mean, sd = model._coefficients(params)
        level = xp.where(found.noise > 0, xp.log(found.noise) / 2, sd.intercept)
        params = model._params([mean, sd._replace(intercept=level)])
    cov = matmul(whiten.T * xp.where(is_found, found.variances, 0.25), whiten)
    return params, cholesky(cov * (1 + epsilon(cov) ** 0.9 * xp.eye(len(cov), dtype=cov.dtype)))[0]
