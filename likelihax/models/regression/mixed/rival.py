"""A second start for a mixed model whose slopes within and between the levels of a factor differ.

Its likelihood can then have two maxima: one near the pooled slopes with a small variance, where the default start
leads, and one near the slopes within levels, with a variance large enough to take up what those leave unexplained.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.linalg.blocks import solve_with_a_trace_of_ridge
from likelihax.linalg.by_row import gathered, summed
from likelihax.models.regression.mixed.laplace import Laplace
from likelihax.support.execution.control import xp
from likelihax.support.numerics.linalg import matmul

# The levels' means count this little, so that they decide only the columns that do not vary within levels.
_SHARE_BETWEEN = 1e-4
# −log of a quadratic has no second maximum until that has doubled. Both leave room for a quadratic model's error.
_LEAST_GROWTH, _LEAST_GAIN_OVER_LOSS = 1.5, 0.3


class Rival(NamedTuple):
    """A second start, as a change to the fit."""

    promise: Array  # positive if it is worth a try
    step: Array  # in the first predictor's coefficients, with the intercept first
    slot: Array
    variance: Array  # of that slot's effects


def find_rival(laplace: Laplace, x: Array, factor: Array, shares: Array) -> Rival:
    """The most promising rival among the first predictor's slots. `x` is (columns, n); `shares` weigh the blocks."""
    slots = [slot for slot, target in enumerate(laplace.given.targets) if target == 0]
    rivals = jax.tree.map(
        lambda *parts: xp.stack(parts), *(_rival_within(laplace, x, factor, shares, slot) for slot in slots)
    )
    return jax.tree.map(lambda part: part[xp.argmax(rivals.promise)], rivals)


def _rival_within(laplace: Laplace, x: Array, factor: Array, shares: Array, slot: int) -> Rival:
    """The rival that a step of weighted least squares from the fit gives, with this slot's effects unpenalised."""
    effects = laplace.given.effects
    z, level = effects.z[slot], effects.index[slot]
    row_shares, level_shares = shares[effects.blocks], shares[effects.owners]
    weights = xp.maximum(laplace.curvatures[0, 0], 0)
    # The weighted working residuals with this slot's effects put back; and each level's mean of those and of x.
    targets = laplace.slopes[0] + weights * z * matmul(factor[slot], laplace.at_rows)
    sizes, totals = summed(xp.stack([weights * z, targets]) * z, level, len(level_shares))
    per_size = xp.where(sizes > 0, 1 / xp.where(sizes > 0, sizes, 1), 0)
    means, residuals = summed(x * (weights * z), level, len(sizes)) * per_size, totals * per_size

    # Least squares within the levels, with a trace of that between them.
    within = x - z * gathered(means, level)
    gram, moments = matmul(within * (weights * row_shares), within.T), matmul(within, targets * row_shares)
    precisions = level_shares * sizes / (1 + xp.sum(factor[slot] ** 2) * sizes)  # of the levels' mean residuals
    between = means * (_SHARE_BETWEEN * precisions)
    combined = gram + matmul(between, means.T)
    step = solve_with_a_trace_of_ridge(combined, xp.diagonal(combined), moments + matmul(between, residuals))

    # The step gains within the levels, and loses as the spread between them grows.
    n_levels = xp.sum(level_shares * (sizes > 0))
    spread = xp.sum(precisions * (residuals - matmul(step, means)) ** 2)
    growth = spread / xp.maximum(xp.sum(precisions * residuals**2), n_levels)
    gain = matmul(step, moments - matmul(gram, step) / 2)
    loss = n_levels * xp.log(growth) / 2
    promise = xp.where(growth > _LEAST_GROWTH, gain - _LEAST_GAIN_OVER_LOSS * loss, -np.inf)
    return Rival(promise, step, xp.asarray(slot), spread / xp.sum(precisions))
