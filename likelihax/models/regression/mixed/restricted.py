"""What REML adds to a linear mixed model's log-likelihood: −log|X'V⁻¹X/2π|/2, which is free of the fixed effects."""

from collections.abc import Callable
from typing import Any

from jax import Array

from likelihax.linalg.by_row import times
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


class Restriction:
    """Each column of X is fitted by the effects as y is: U are its modes, and R what is left of it."""

    def __init__(self, at: Laplace, x: Array, kept: Array, shares: Array) -> None:
        """`x` is (columns, n), of which those `kept` count. `shares` are the blocks' weights."""
        given, effects = at.given, at.given.effects
        self.at, self.weights, self.shares, x = at, at.curvatures[0, 0], shares[effects.blocks], x * kept[:, None]
        modes = each(lambda column: at.precision.solve(given.scattered(given.loadings * self.weights * column)), x)
        left = x - times(modes[:, effects.index], given.loadings)
        information = matmul(left * self.weights * self.shares, left.T) + matmul(
            modes * shares[effects.owners], modes.T
        )
        factor, whiten = cholesky(information + xp.diag(~kept))
        self.value = xp.sum(kept).astype(x.dtype) * LOG_TAU / 2 - xp.sum(xp.log(xp.diagonal(factor)))
        self.modes, self.left = matmul(whiten, modes)[:, effects.index], matmul(whiten, left)

    def expansion(self) -> tuple[Rates, Callable[[Rates], Rates]]:
        """As `Laplace` has it. The second predictor is the log of the deviation."""
        at, w, U, R = self.at, self.weights, self.modes, self.left
        given, a = at.given, at.given.loadings

        def paired(left: Array, other: Array, modes: Array) -> tuple[Array, Array]:
            return w * xp.sum(left * other, axis=0), w * xp.sum(left[:, None] * modes, axis=0)

        def as_rates(of_sd: Array, of_loadings: Array) -> Rates:
            return Rates(xp.stack([xp.zeros_like(of_sd), of_sd]), of_loadings)

        def change(rates: Rates) -> Rates:
            da, growth = rates.loadings, -2 * rates.fixed[1]  # of w, in proportion
            direct = times(U, da)
            pulls = w * (da * R[:, None] + a * (growth * R - direct)[:, None])
            dU = each(lambda pull: at.precision.solve(given.scattered(pull)), pulls)[:, given.effects.index]
            dR = -direct - times(dU, a)
            half = matmul(R * w * self.shares, (growth * R / 2 - direct).T)
            rest = growth * R + dR - matmul(half + half.T, R)
            (one, other), (third, fourth) = paired(rest, R, U), paired(R, dR, dU)
            return as_rates(one + third, other + fourth)

        return as_rates(*paired(R, R, U)), change
