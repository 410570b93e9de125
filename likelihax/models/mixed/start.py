"""Where a mixed model starts: moments of the response on the link's scale, as if it were Gaussian there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.models.linear.regression import Params, Regression, RegressionRows
from likelihax.models.mixed.by_row import summed
from likelihax.models.mixed.effects import Effects
from likelihax.support.execution.control import count_up, xp
from likelihax.support.numerics.linalg import cholesky, epsilon, matmul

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
    regression: Regression, rows: RegressionRows, effects: Effects, targets: Sequence[int], terms: Sequence[slice]
) -> tuple[Params, Array]:
    """The fixed effects, and the Cholesky factor of the slots' covariance."""
    weights, name = effects.weights, next(iter(regression._links))

    def refined(params: Params, rows: RegressionRows) -> Params:
        return params if regression.refine is None else regression.refine(params, rows, weights)

    params = refined(regression.init(rows, weights), rows)
    link, eta = regression._parameters(params, rows.x, rows.offsets)[0]
    residuals = link.of(regression.family.rough_first(rows.response)) - eta
    known, (z, whiten) = xp.isfinite(residuals), _orthogonal(effects, terms)
    # The coarser factors go first, or a nested one would take their variance as well.
    slots = [slot for slot in (*effects.rest, *effects.first) if targets[slot] == 0]
    found = _moments(z, slots, effects, xp.where(known, residuals, 0), weights * known)
    is_found = np.equal(targets, 0) & (found.variances > 0) & (found.variances < np.inf)
    offsets = {**rows.offsets, name: rows.offsets.get(name, 0) + xp.nan_to_num(xp.sum(found.parts, axis=0))}
    params = refined(params, rows._replace(offsets=offsets))
    if regression.is_linear and regression._dispersions and regression._links["sd"] == "log":
        sd = xp.where(found.noise > 0, xp.log(found.noise) / 2, params["sd"].intercept)
        params["sd"] = params["sd"]._replace(intercept=sd)
    cov = matmul(whiten.T * xp.where(is_found, found.variances, 0.25), whiten)
    return params, cholesky(cov * (1 + epsilon(cov) ** 0.9 * xp.eye(len(cov), dtype=cov.dtype)))[0]
