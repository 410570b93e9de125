"""Where a mixed model starts: moments of the response on the link's scale, as if it were Gaussian there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.linalg.by_row import summed
from likelihax.linalg.effects import Effects
from likelihax.models.regression.data import RegressionRows
from likelihax.support.execution.control import count_up, xp
from likelihax.support.numerics.linalg import cholesky, epsilon, matmul
from likelihax.support.trees import Tree

_SWEEPS = 4
_DEFAULT_VARIANCE = 0.25  # of a slot for which the moments give none


class _Moments(NamedTuple):
    """Moment estimates of the variance components."""

    variances: Array  # of each slot's effects
    parts: Array  # (slots, n): their best predictions, in each row
    freedom: Array  # the degrees of freedom that each slot's effects take from the residuals
    noise: Array  # the residual variance


def _orthogonal(effects: Effects, terms: Sequence[slice]) -> tuple[Array, Array]:
    """Columns Tz that are orthonormal within each term, so that a slope in years starts well; and the matrix T."""
    shares, count = effects.weights / xp.sum(effects.weights), len(effects.z)
    within = np.zeros((count, count), bool)
    for term in terms:
        within[term, term] = True
    gram = xp.where(within, matmul(effects.z * shares, effects.z.T), 0)
    squares = xp.diagonal(gram)
    whiten = cholesky(gram + xp.diag(xp.where(squares > 0, squares * epsilon(gram) ** 0.8, 1)))[1]
    return matmul(whiten, effects.z), whiten


def _moments(z: Array, slots: list[int], effects: Effects, residuals: Array, weights: Array) -> _Moments:
    """The variance components, by backfitting: each of `slots` in turn is fitted to what the others leave."""
    size, total = len(effects.owners), xp.sum(weights)

    def sweep(_: Any, state: _Moments) -> _Moments:
        variances, parts, freedom, noise = state
        for slot in slots:
            index, partial = effects.index[slot], residuals - xp.sum(parts, axis=0) + parts[slot]
            sums, sizes = summed(xp.stack([partial, z[slot]]) * (weights * z[slot]), index, size)
            precisions = 1 / (noise + variances[slot] * sizes) ** 2
            by_moments = xp.sum(precisions * (sums**2 - noise * sizes)) / xp.sum(precisions * sizes**2)
            # The floor keeps off 0, where the gradient vanishes whether or not that is a maximum.
            variance = xp.fmax(by_moments, noise * xp.sum(sizes) / xp.sum(sizes**2) / 4)
            shrinkage = variance / (noise + variance * sizes)
            variances, parts = (
                xp.put(variances, slot, variance),
                xp.put(parts, slot, z[slot] * (shrinkage * sums)[index]),
            )
            freedom = xp.put(freedom, slot, xp.sum(shrinkage * sizes))
        squares = weights @ (residuals - xp.sum(parts, axis=0)) ** 2
        return _Moments(variances, parts, freedom, squares / xp.maximum(total - xp.sum(freedom), total / 10))

    zeros, spread = xp.zeros(len(z), z.dtype), weights @ residuals**2 / total
    return count_up(_SWEEPS, sweep, _Moments(zeros + spread / 2, xp.zeros_like(z), zeros, spread / 2))


def start(
    model: Any, rows: RegressionRows, effects: Effects, targets: Sequence[int], terms: Sequence[slice]
) -> tuple[Tree, Array]:
    """The fixed part's parameters, and the Cholesky factor of the slots' covariance."""
    weights = effects.weights
    params = model._roughly_refined(model.init(rows, weights), rows, weights)
    residuals = model._rough_residuals(rows, model._parameters(params, rows))
    known = xp.isfinite(residuals)
    z, whiten = _orthogonal(effects, terms)
    # The coarser factors go first, or a nested one would take their variance as well.
    slots = [slot for slot in (*effects.other_slots, *effects.first) if targets[slot] == 0]
    moments = _moments(z, slots, effects, xp.where(known, residuals, 0), weights * known)
    is_found = np.equal(targets, 0) & (moments.variances > 0) & (moments.variances < np.inf)
    # The fixed part again, given the predicted effects.
    with_effects = rows.with_first_offset(xp.nan_to_num(xp.sum(moments.parts, axis=0)))
    params = model._roughly_refined(params, with_effects, weights)
    if model.is_linear and model._dispersions and model._links["sd"] == "log":
        mean, sd = model._coefficients(params)
        log_sd = xp.where(moments.noise > 0, xp.log(moments.noise) / 2, sd.intercept)
        params = model._params([mean, sd._replace(intercept=log_sd)])
    cov = matmul(whiten.T * xp.where(is_found, moments.variances, _DEFAULT_VARIANCE), whiten)
    return params, cholesky(cov * (1 + epsilon(cov) ** 0.9 * xp.eye(len(cov), dtype=cov.dtype)))[0]
