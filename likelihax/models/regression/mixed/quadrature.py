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
    line, shares = np.polynomial.hermite_e.hermegauss(nodes)
    grid = np.array(list(itertools.product(range(nodes), repeat=n_effects)))
    return line[grid], np.sum(np.log(shares / shares.sum())[grid] + line[grid] ** 2 / 2, axis=1)


def over_nodes(function: Callable[[Array], Any], points: Any, n_rows: int) -> Any:
    """Arrays (..., nodes, m), from `function` of a few rows of `points` at a time."""
    count = len(points)
    at_once = max(size for size in range(1, count + 1) if count % size == 0 and (size - 1) * n_rows < _NUMBERS_AT_ONCE)
    parts = each(function, points.reshape(-1, at_once, points.shape[1]))
    return [xp.moveaxis(part, 0, -3).reshape(*part.shape[1:-2], count, part.shape[-1]) for part in parts]


class Quadrature:
    """Around the mode that `centre` found, and in the scale of the curvature there."""

    def __init__(self, centre: Laplace, nodes: int) -> None:
        given, roots = centre.given, centre.precision.roots
        points, logs = (part.astype(roots.dtype) for part in rule(nodes, len(roots)))
        self.centre, self.given, self.level = centre, given, given.effects.index[0]
        self.xi = cast(Array, np.column_stack([np.ones_like(logs), points]))
        self.U = self._frame(centre.mode, roots)
        self.U_rows, self.nodes = gathered(self.U, self.level), matmul(self.xi, self.U)
        self.B = given.collected(given.loadings[:, None] * self.U_rows)
        (heights,) = self._over_nodes(lambda parameters: (self._by_level(given.logs(parameters)),))
        self.heights = heights - xp.sum(self.nodes**2, axis=0) / 2 + logs[:, None]

    def terms(self) -> Array:
        """One for each block; NaN where there is no strict mode."""
        effects = self.given.effects
        volumes = -xp.sum(xp.log(self.centre.precision.pivots).reshape(-1, effects.n_levels), axis=0) / 2
        integrals = xp.logsumexp(self.heights, axis=0) + volumes
        return summed(integrals, effects.owners[: effects.n_levels], len(effects.sizes))

    def expansion(self) -> tuple[Rates, Callable[[Rates], Rates]]:
        """As `Laplace` has it. The nodes move with the mode and the curvature, and this allows for that."""
        return self.centre.expansion(*self._averages())

    def _averages(self) -> tuple[Averages, Callable[[Motion], Averages]]:
        given, xi, U, U_rows, R = self.given, self.xi, self.U, self.U_rows, self.centre.precision.roots
        a, size = given.loadings[:, None], xi.shape[1]
        pairs = (xi[:, :, None] * xi[:, None]).reshape(len(xi), -1).T
        shares = xp.softmax(self.heights, axis=0)
        row_shares = gathered(shares, self.level)
        # A node that is too far out to count may have overflowed.
        slopes, curvatures = (xp.where(row_shares > 0, part, 0) for part in self._over_nodes(given.jet))

        def second_moments(weighted: Array) -> Array:
            """Σ ξξ' over the nodes, with these weights."""
            return matmul(pairs, weighted).reshape(*weighted.shape[:-2], size, size, -1)

        def at_slots(predictors: Array) -> Array:
            return given.at_slots(given.of_varying(predictors))

        # S = E[sξ], Xi = E[ξξ'], and G = E[gξ'] for the gradient g in the effects.
        S, Xi, W = matmul(xi.T, row_shares * slopes), second_moments(shares), second_moments(row_shares * curvatures)
        G = self._by_level(a * at_slots(S)) - product(U, Xi)
        # The integral's slope in H is −RMR'/2. M is I for one node, and tends to 0 as the rule becomes exact.
        M = identity(len(R), R) + _mirrored(product(flipped(R), G[:, 1:]))
        averages = Averages(
            S[:, 0],
            xp.sum(U_rows * at_slots(S), axis=1),
            product(U, Xi)[:, 0].ravel(),
            gathered(product(product(R, M), flipped(R)), self.level),
        )

        # A name that starts with d is the derivative of the one without.
        def change(motion: Motion) -> Averages:
            da, whitened = motion.rates.loadings[:, None], product(flipped(R), product(self._by_level(motion.dh), R))
            dR = -product(R, whitened * (_upper(R) - identity(len(R), R) / 2))
            dU = self._frame(motion.d_mode, dR)
            dU_rows = gathered(dU, self.level)
            dB = given.into_all(given.collected(da * U_rows + a * dU_rows))
            dB = dB + motion.rates.fixed[:, None] * (np.arange(size) == 0)[:, None]
            d_heights = self._by_level(xp.sum(slopes * matmul(xi, dB), axis=0))
            d_heights = d_heights - xp.sum(self.nodes * matmul(xi, dU), axis=0)
            d_shares = shares * (d_heights - xp.sum(shares * d_heights, axis=0))
            dS = matmul(xi.T, gathered(d_shares, self.level) * slopes) - xp.sum(W * dB[:, None], axis=(1, 3))
            d_means = product(dU, Xi) + product(U, second_moments(d_shares))
            dG = self._by_level(da * at_slots(S) + a * at_slots(dS)) - d_means
            dM = _mirrored(product(flipped(dR), G[:, 1:]) + product(flipped(R), dG[:, 1:]))
            half = product(product(dR, M) + product(R, dM) / 2, flipped(R))
            return Averages(
                dS[:, 0],
                xp.sum(dU_rows * at_slots(S) + U_rows * at_slots(dS), axis=1),
                d_means[:, 0].ravel(),
                gathered(half + flipped(half), self.level),
            )

        return averages, change

    def _frame(self, mode: Array, roots: Array) -> Array:
        """U: (effects, 1 + effects, levels)"""
        return xp.concatenate([mode.reshape(len(roots), 1, -1), roots], axis=1)

    def _over_nodes(self, function: Callable[..., Any]) -> Any:
        """`function` of the family's parameters in each row, at every node."""
        given = self.given
        return over_nodes(lambda xi: function(given.moved(given.fixed, matmul(xi, self.B))), self.xi, len(self.level))

    def _by_level(self, values: Array) -> Array:
        return summed(values, self.level, self.given.effects.n_levels)


def _upper(like: Array) -> np.ndarray:
    return np.tri(len(like), dtype=bool).T[:, :, None]


def _mirrored(matrices: Array) -> Array:
    """The symmetric ones that have these upper triangles."""
    return xp.where(_upper(matrices), matrices, flipped(matrices))
