"""What REML adds to a mixed model's log-likelihood: −log|X'V⁻¹X/2π|/2, which is free of the fixed effects.

Beyond the linear model it is Cox and Reid's term, with each row's information held at given working weights.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from likelihax.linalg.by_row import gathered, summed, times
from likelihax.linalg.precision import Precision
from likelihax.models.regression.mixed.conditional import Rates
from likelihax.models.regression.mixed.laplace import Laplace
from likelihax.support.execution.control import count_up, each, xp
from likelihax.support.numerics.linalg import cholesky, epsilon, matmul
from likelihax.support.numerics.special import LOG_TAU


def independent_columns(x: Array, weights: Array) -> Array:
    """A mask of those that do not repeat the ones before them. `x` is (columns, n)."""
    gram = matmul(x * weights, x.T)
    floors = epsilon(x) ** 0.7 * xp.diagonal(gram)

    def eliminate(column: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, kept = state
        is_new = rest[column, column] > floors[column]
        share = xp.where(is_new, rest[column] / xp.where(is_new, rest[column, column], 1), 0)
        return rest - share * rest[column][:, None], xp.put(kept, column, is_new)

    return count_up(len(x), eliminate, (gram, xp.zeros(len(x), bool)))[1]


def fitted_by_effects(precision: Precision, loadings: Array, weights: Array, x: Array) -> tuple[Array, Array]:
    """Each of the columns x, (k, n), fitted as a response would be: its modes (k, effects), and what is left of it."""
    effects = precision.effects

    def solve(column: Array) -> Array:
        return precision.solve(summed(loadings * weights * column, effects.index, len(effects.owners)))

    modes = each(solve, x)
    return modes, x - times(gathered(modes, effects.index), loadings)


class Restriction:
    """With U the modes of X's columns and R what is left of them, X'V⁻¹X = R'WR + U'U."""

    def __init__(self, at: Laplace, x: Array, kept: Array, shares: Array) -> None:
        """`x` is (columns, n), of which those `kept` count. `shares` are the blocks' weights."""
        given, effects = at.given, at.given.effects
        self.given, self.shares, self.is_first = given, shares[effects.blocks], np.equal(given.targets, 0)[:, None]
        self.weights, self.loadings, self.precision = at.curvatures[0, 0], given.loadings * self.is_first, at.precision
        if effects.working is not None:
            self.weights, a = effects.working, self.loadings
            self.precision = Precision(effects, effects.working * a * a[:, None], given.ties)
        modes, left = fitted_by_effects(self.precision, self.loadings, self.weights, x * kept[:, None])
        information = matmul(left * self.weights * self.shares, left.T) + matmul(
            modes * shares[effects.owners], modes.T
        )
        factor, whiten = cholesky(information + xp.diag(~kept))
        self.value = xp.sum(kept).astype(x.dtype) * LOG_TAU / 2 - xp.sum(xp.log(xp.diagonal(factor)))
        self.modes, self.left = gathered(matmul(whiten, modes), effects.index), matmul(whiten, left)

    def expansion(self) -> tuple[Rates, Callable[[Rates], Rates]]:
        """As `Laplace` has it. Without working weights, the second predictor is the log of the deviation."""
        given, a, w, U, R = self.given, self.loadings, self.weights, self.modes, self.left
        in_log_sd = ((np.arange(len(given.fixed)) == 1) & (given.effects.working is None))[:, None]

        def paired(left: Array, other: Array, modes: Array) -> tuple[Array, Array]:
            return w * xp.sum(left * other, axis=0), w * xp.sum(left[:, None] * modes, axis=0)

        def as_rates(of_sd: Array, of_loadings: Array) -> Rates:
            return Rates(in_log_sd * of_sd, of_loadings * self.is_first)

        def change(rates: Rates) -> Rates:
            da = rates.loadings * self.is_first
            growth = -2 * xp.sum(in_log_sd * rates.fixed, axis=0)  # of w, in proportion
            direct = times(U, da)
            pulls = w * (da * R[:, None] + a * (growth * R - direct)[:, None])
            dU = gathered(each(lambda pull: self.precision.solve(given.scattered(pull)), pulls), given.effects.index)
            dR = -direct - times(dU, a)
            half = matmul(R * w * self.shares, (growth * R / 2 - direct).T)
            rest = growth * R + dR - matmul(half + half.T, R)
            (one, other), (third, fourth) = paired(rest, R, U), paired(R, dR, dU)
            return as_rates(one + third, other + fourth)

        return as_rates(*paired(R, R, U)), change
