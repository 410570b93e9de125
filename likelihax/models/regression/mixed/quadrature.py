"""Adaptive Gauss–Hermite quadrature over the effects of one grouping factor, with its derivatives written out.

A level's nodes are u = û + Rx for the rule's points x, where RR' = H⁻¹. With ξ = (1, x) and U = [û, R] that is Uξ, so
the effects and the predictors are linear in ξ, and averages over the nodes are a few moments of it.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from jax import Array

from likelihax.linalg.by_row import flipped, gathered, identity, product, summed
from likelihax.models.regression.mixed.conditional import Rates
from likelihax.models.regression.mixed.laplace import Averages, Laplace, Motion
from likelihax.support.execution.control import each, xp
from likelihax.support.numerics.linalg import matmul

_NUMBERS_AT_ONCE = 2**16  # These stay in the cache.


@functools.cache
def rule(nodes: int, n_effects: int) -> tuple[np.ndarray, np.ndarray]:
    """The points (nodes ** n_effects, n_effects), and the logs of their weights over the normal density's kernel."""
    abscissas, weights = np.polynomial.hermite_e.hermegauss(nodes)
    grid = np.array(list(itertools.product(range(nodes), repeat=n_effects)))
    return abscissas[grid], np.sum(np.log(weights / weights.sum())[grid] + abscissas[grid] ** 2 / 2, axis=1)


def over_nodes(function: Callable[[Array], Any], points: Any, n_rows: int) -> Any:
    """The arrays (..., nodes, m) that `function` gives for `points`, of which it gets a few rows at a time."""
    count = len(points)
    at_once = max(size for size in range(1, count + 1) if count % size == 0 and (size - 1) * n_rows < _NUMBERS_AT_ONCE)
    parts = each(function, points.reshape(-1, at_once, points.shape[1]))
    return [xp.moveaxis(part, 0, -3).reshape(*part.shape[1:-2], count, part.shape[-1]) for part in parts]


class Quadrature:
    """The integral by `nodes` nodes for each effect, around the mode of `centre` and in the scale of its curvature."""

    def __init__(self, centre: Laplace, nodes: int) -> None:
        given, roots = centre.given, centre.precision.roots
        points, log_weights = (part.astype(roots.dtype) for part in rule(nodes, len(roots)))
        self.centre, self.given, self.level = centre, given, given.effects.index[0]
        self.xi = cast(Array, np.column_stack([np.ones_like(log_weights), points]))
        self.U = self._frame(centre.mode, roots)
        self.U_rows = gathered(self.U, self.level)
        self.nodes = matmul(self.xi, self.U)  # u = Uξ: (effects, nodes, levels)
        self.B = given.collected(given.loadings[:, None] * self.U_rows)  # η = fixed + Bξ
        # (nodes, levels): the log of each node's part of the sum, ℓ(u) − |u|²/2 + log weight.
        (logliks,) = self._over_nodes(lambda parameters: (self._by_level(given.logs(parameters)),))
        self.heights = logliks - xp.sum(self.nodes**2, axis=0) / 2 + log_weights[:, None]

    def terms(self) -> Array:
        """(blocks,): log Σ exp(heights) − log|H|/2, summed over each block's levels; NaN without a strict mode."""
        effects = self.given.effects
        volumes = -xp.sum(xp.log(self.centre.precision.pivots).reshape(-1, effects.n_levels), axis=0) / 2
        integrals = xp.logsumexp(self.heights, axis=0) + volumes
        return summed(integrals, effects.owners[: effects.n_levels], len(effects.sizes))

    def expansion(self) -> tuple[Rates, Callable[[Rates], Rates]]:
        """As `Laplace.expansion`. It allows for the nodes' moving with the mode and the curvature."""
        return self.centre.expansion(*self._averages())

    def _averages(self) -> tuple[Averages, Callable[[Motion], Averages]]:
        """The `Averages` over the nodes, and the function that gives their derivatives."""
        given, xi, R = self.given, self.xi, self.centre.precision.roots
        U, U_rows = self.U, self.U_rows
        a, size = given.loadings[:, None], xi.shape[1]
        pairs = (xi[:, :, None] * xi[:, None]).reshape(len(xi), -1).T  # ξξ' at each node
        shares = xp.softmax(self.heights, axis=0)  # each node's posterior weight, over which E averages
        row_shares = gathered(shares, self.level)
        # A node that is too far out to count may have overflowed.
        slopes, curvatures = (xp.where(row_shares > 0, part, 0) for part in self._over_nodes(given.jet))

        def second_moments(weighted: Array) -> Array:
            """Σ ξξ' over the nodes, with these weights."""
            return matmul(pairs, weighted).reshape(*weighted.shape[:-2], size, size, -1)

        def at_slots(predictors: Array) -> Array:
            return given.at_slots(given.of_varying(predictors))

        S = matmul(xi.T, row_shares * slopes)  # E[sξ]
        Xi = second_moments(shares)  # E[ξξ']
        W = second_moments(row_shares * curvatures)  # E[Wξξ']
        G = self._by_level(a * at_slots(S)) - product(U, Xi)  # E[gξ'], for the gradient g = Σ a·s − u in the effects
        # The integral's slope in H is −RMR'/2. M is I for one node, and tends to 0 as the rule becomes exact.
        M = identity(len(R), R) + _mirrored(product(flipped(R), G[:, 1:]))
        averages = Averages(
            slopes=S[:, 0],
            moments=xp.sum(U_rows * at_slots(S), axis=1),
            effects=product(U, Xi)[:, 0].ravel(),
            covariances=gathered(product(product(R, M), flipped(R)), self.level),
        )

        # A name that starts with d is the derivative of the one without.
        def change(motion: Motion) -> Averages:
            # The nodes move: dR = −RΦ(R'·dH·R), where Φ keeps the upper triangle and half of the diagonal.
            da = motion.rates.loadings[:, None]
            whitened = product(flipped(R), product(self._by_level(motion.dh), R))
            dR = -product(R, whitened * (_upper(R) - identity(len(R), R) / 2))
            dU = self._frame(motion.d_mode, dR)
            dU_rows = gathered(dU, self.level)
            dB = given.into_all(given.collected(da * U_rows + a * dU_rows))
            dB = dB + motion.rates.fixed[:, None] * (np.arange(size) == 0)[:, None]

            # So do their heights, by Σ s·dη − u·du, and with those their shares.
            d_heights = self._by_level(xp.sum(slopes * matmul(xi, dB), axis=0))
            d_heights = d_heights - xp.sum(self.nodes * matmul(xi, dU), axis=0)
            d_shares = shares * (d_heights - xp.sum(shares * d_heights, axis=0))

            # The product rule, on S, E[uξ'], G, M and RMR'.
            dS = matmul(xi.T, gathered(d_shares, self.level) * slopes) - xp.sum(W * dB[:, None], axis=(1, 3))
            d_means = product(dU, Xi) + product(U, second_moments(d_shares))
            dG = self._by_level(da * at_slots(S) + a * at_slots(dS)) - d_means
            dM = _mirrored(product(flipped(dR), G[:, 1:]) + product(flipped(R), dG[:, 1:]))
            half = product(product(dR, M) + product(R, dM) / 2, flipped(R))
            return Averages(
                slopes=dS[:, 0],
                moments=xp.sum(dU_rows * at_slots(S) + U_rows * at_slots(dS), axis=1),
                effects=d_means[:, 0].ravel(),
                covariances=gathered(half + flipped(half), self.level),
            )

        return averages, change

    def _frame(self, mode: Array, roots: Array) -> Array:
        """U = [û, R], with shape (effects, 1 + effects, levels)."""
        return xp.concatenate([mode.reshape(len(roots), 1, -1), roots], axis=1)

    def _over_nodes(self, function: Callable[..., Any]) -> Any:
        """`function` of the family's parameters in each row, at every node."""
        given = self.given
        return over_nodes(lambda xi: function(given.moved(given.fixed, matmul(xi, self.B))), self.xi, len(self.level))

    def _by_level(self, values: Array) -> Array:
        return summed(values, self.level, self.given.effects.n_levels)


def _upper(like: Array) -> np.ndarray:
    """A mask of the upper triangle, with the diagonal, for matrices whose last axis is the levels."""
    return np.tri(len(like), dtype=bool).T[:, :, None]


def _mirrored(matrices: Array) -> Array:
    """The symmetric matrices that have these upper triangles."""
    return xp.where(_upper(matrices), matrices, flipped(matrices))
