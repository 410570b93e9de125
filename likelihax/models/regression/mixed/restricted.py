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
    """A mask of the columns that are no combination of those before them. `x` is (columns, n)."""
    gram = matmul(x * weights, x.T)
    floors = epsilon(x) ** 0.7 * xp.diagonal(gram)

    def eliminate(column: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        schur, kept = state
        is_new = schur[column, column] > floors[column]
        multipliers = xp.where(is_new, schur[column] / xp.where(is_new, schur[column, column], 1), 0)
        return schur - multipliers * schur[column][:, None], xp.put(kept, column, is_new)

    return count_up(len(x), eliminate, (gram, xp.zeros(len(x), bool)))[1]


def fitted_by_effects(precision: Precision, loadings: Array, weights: Array, x: Array) -> tuple[Array, Array]:
    """The columns x, (k, n), each fitted as a response would be: their modes (k, effects) and residuals (k, n)."""
    effects = precision.effects

    def refined(_: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        modes, residuals = state
        pulls = summed(loadings * weights * residuals[:, None], effects.index, len(effects.owners))
        steps = each(precision.solve, pulls - modes)
        return modes + steps, residuals - times(gathered(steps, effects.index), loadings)

    # Where the effects explain a column almost wholly, what is left is mostly rounding. A second step clears that.
    return count_up(2, refined, (xp.zeros((len(x), len(effects.owners)), x.dtype), x))


class Restriction:
    """REML's term. With U the modes of X's columns and R their residuals, X'V⁻¹X = R'WR + U'U."""

    def __init__(self, laplace: Laplace, x: Array, kept: Array, shares: Array) -> None:
        """`x` is (columns, n), of which those `kept` count. `shares` are the blocks' weights."""
        given, effects = laplace.given, laplace.given.effects
        self.given, self.shares = given, shares[effects.blocks]
        self.is_first = np.equal(given.targets, 0)[:, None]  # the slots of the first predictor, which alone count
        self.weights, self.precision = laplace.curvatures[0, 0], laplace.precision
        self.loadings = given.loadings * self.is_first
        if effects.working is not None:
            self.weights, a = effects.working, self.loadings
            self.precision = Precision(effects, effects.working * a * a[:, None], given.cross_block)

        modes, residuals = fitted_by_effects(self.precision, self.loadings, self.weights, x * kept[:, None])
        of_rows = matmul(residuals * self.weights * self.shares, residuals.T)  # R'WR
        of_effects = matmul(modes * shares[effects.owners], modes.T)  # U'U
        factor, whiten = cholesky(of_rows + of_effects + xp.diag(~kept))
        self.value = xp.sum(kept).astype(x.dtype) * LOG_TAU / 2 - xp.sum(xp.log(xp.diagonal(factor)))
        # The derivatives take U and R in the basis where X'V⁻¹X is I, and so need no inverse.
        self.modes = gathered(matmul(whiten, modes), effects.index)
        self.residuals = matmul(whiten, residuals)

    def expansion(self) -> tuple[Rates, Callable[[Rates], Rates]]:
        """As `Laplace.expansion`. Without working weights, the second predictor is log σ, and w is a multiple of σ⁻².

        A row's gradient is w·R'R in log σ, and w·R'U in its loadings.
        """
        given, a, w = self.given, self.loadings, self.weights
        U, R = self.modes, self.residuals
        in_log_sd = ((np.arange(len(given.fixed)) == 1) & (given.effects.working is None))[:, None]

        def paired(left: Array, other: Array, modes: Array) -> tuple[Array, Array]:
            """w·left'other and w·left'modes in each row, summed over X's columns."""
            return w * xp.sum(left * other, axis=0), w * xp.sum(left[:, None] * modes, axis=0)

        def as_rates(of_sd: Array, of_loadings: Array) -> Rates:
            return Rates(in_log_sd * of_sd, of_loadings * self.is_first)

        def change(rates: Rates) -> Rates:
            da = rates.loadings * self.is_first
            d_log_w = -2 * xp.sum(in_log_sd * rates.fixed, axis=0)

            # U solves HU = Σ a·w·X, and R = X − a'U.
            direct = times(U, da)  # −dR at a fixed U
            targets = w * (da * R[:, None] + a * (d_log_w * R - direct)[:, None])
            d_modes = each(lambda target: self.precision.solve(given.scattered(target)), targets)
            dU = gathered(d_modes, given.effects.index)
            dR = -direct - times(dU, a)

            # X'V⁻¹X changes by half + half'. The product rule counts that, and w's change, with the left factor.
            half = matmul(R * w * self.shares, (d_log_w * R / 2 - direct).T)
            d_left = d_log_w * R + dR - matmul(half + half.T, R)
            sd_by_left, loadings_by_left = paired(d_left, R, U)
            sd_by_right, loadings_by_right = paired(R, dR, dU)
            return as_rates(sd_by_left + sd_by_right, loadings_by_left + loadings_by_right)

        return as_rates(*paired(R, R, U)), change
