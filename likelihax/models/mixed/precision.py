"""The negated Hessian over the random effects, H = I + Σᵢ hᵢ, where each row adds a small matrix at its own effects.

With D the block diagonal of the largest factor and B its ties to the rest, F = D⁻¹B, and the Schur complement
S = (the rest's own part) − B'F is factored densely, bin by bin. B and F are held as one small matrix for each row.
"""

import functools
from typing import Any

import numpy as np
from jax import Array

from likelihax.models.mixed.by_row import flipped, identity, inverse_roots, product, summed, times
from likelihax.models.mixed.effects import Effects
from likelihax.models.mixed.ties import ties_of
from likelihax.support.control import xp
from likelihax.support.linalg import cholesky, matmul

_LARGEST_UNROLLED = 6


class Precision:
    def __init__(self, effects: Effects, rows: Array, ties: Any = None) -> None:
        """`rows` is (slots, slots, n). `ties` are those of an earlier one with the same effects."""
        self.effects, self.level = effects, effects.index[effects.first[0]]
        own, across, rest = self._parts(rows)
        roots, pivots = inverse_roots(identity(len(own), rows) + self._by_level(own))
        self.inverse, self.pivots, self.ties = product(roots, flipped(roots)), pivots.ravel(), None
        if not effects.bin_size:
            return
        self.ties = ties or ties_of(effects)
        self.pulls = product(self.inverse[..., self.level], across)
        schur = xp.eye(effects.bin_size, dtype=rows.dtype) + self.ties.binned(rest) - self.ties.gram(across, self.pulls)
        if effects.bin_size <= _LARGEST_UNROLLED:
            roots, pivots = inverse_roots(schur.transpose(1, 2, 0))
            self.whiten, pivots = roots.transpose(2, 1, 0), pivots.T
        else:
            factor, self.whiten = cholesky(schur)
            pivots = xp.diagonal(factor, 0, 1, 2) ** 2
        self.pivots = xp.concatenate([self.pivots, pivots.ravel()])

    def solve(self, target: Array) -> Array:
        effects = self.effects
        own = target[: effects.n_first].reshape(-1, effects.n_levels)
        if self.ties is None:
            return times(self.inverse, own).ravel()
        places = self.ties.places
        rest = target[effects.n_first :]
        rest = rest - summed(times(flipped(self.pulls), own[:, self.level]), places, len(rest))
        rest = matmul(matmul(self.whiten, rest.reshape(len(self.whiten), -1, 1)).mT, self.whiten).ravel()
        own = times(self.inverse, own) - self._by_level(times(self.pulls, rest[places]))
        return xp.concatenate([own.ravel(), rest])

    @functools.cached_property
    def covariances(self) -> Array:
        """(slots, slots, n): H⁻¹ at each row's effects."""
        if self.ties is None:
            return self.inverse[..., self.level]
        own = self.inverse + self._by_level(product(self._spread_pulls, flipped(self.pulls)))
        return self._joined(own, -self._spread_pulls, self.ties.taken(self._schur_inverse))

    def change_of_covariances(self, rows: Array) -> Array:
        """Their derivative, as each row's matrix moves at these rates."""
        own, across, rest = self._parts(rows)
        moved = self._by_level(own)
        change = -product(product(self.inverse, moved), self.inverse)
        if self.ties is None:
            return change[..., self.level]
        dragged, inverse = product(moved[..., self.level], self.pulls), self._schur_inverse
        half = self.ties.gram(across - dragged / 2, self.pulls) - self.ties.binned(rest) / 2
        of_inverse = matmul(matmul(inverse, half + half.mT), inverse)
        of_pulls = product(self.inverse[..., self.level], across - dragged)
        of_spread = self._times_inverse(of_pulls) + self.ties.multiplier(of_inverse)(self.pulls)
        change += self._by_level(
            product(of_spread, flipped(self.pulls)) + product(self._spread_pulls, flipped(of_pulls))
        )
        return self._joined(change, -of_spread, self.ties.taken(of_inverse))

    @functools.cached_property
    def _schur_inverse(self) -> Array:
        return matmul(self.whiten.mT, self.whiten)

    @functools.cached_property
    def _times_inverse(self) -> Any:
        assert self.ties is not None
        return self.ties.multiplier(self._schur_inverse)

    @functools.cached_property
    def _spread_pulls(self) -> Array:
        """FS⁻¹, where F is not 0."""
        return self._times_inverse(self.pulls)

    def _by_level(self, values: Array) -> Array:
        return summed(values, self.level, self.effects.n_levels)

    def _parts(self, rows: Array) -> tuple[Array, Any, Any]:
        if not self.effects.bin_size:
            return rows, None, None
        first, rest = np.array(self.effects.first), np.array(self.effects.rest)
        return rows[first[:, None], first], rows[first[:, None], rest], rows[rest[:, None], rest]

    def _joined(self, own: Array, across: Array, rest: Array) -> Array:
        halves = [own[..., self.level], across], [flipped(across), rest]
        order = np.argsort([*self.effects.first, *self.effects.rest])
        return xp.concatenate([xp.concatenate(half, axis=1) for half in halves])[order[:, None], order]
