"""The negated Hessian over the random effects, H = I + Σᵢ hᵢ, where each row adds a small matrix at its own effects.

With D the block diagonal of the largest factor and B its ties to the rest, F = D⁻¹B, and the Schur complement
S = (the rest's own part) − B'F is factored densely, bin by bin. B and F are held as one small matrix for each row.
"""

import functools
from typing import Any

import numpy as np
from jax import Array

from likelihax.linalg.by_row import flipped, gathered, identity, inverse_roots, product, summed, times
from likelihax.linalg.effects import Effects
from likelihax.linalg.ties import Ties
from likelihax.support.execution.control import on_the_host, xp
from likelihax.support.numerics.linalg import cholesky, matmul

_LARGEST_UNROLLED, _LARGEST_HALF = 6, 24


def _by_cholesky(bins: Array) -> tuple[Array, Array]:
    """L⁻¹ and the pivots, where each bin is LL'."""
    factor, whiten = cholesky(bins)
    return whiten, xp.diagonal(factor, 0, 1, 2) ** 2


def _by_halves(bins: Any) -> tuple[Any, Any]:
    """The same by NumPy's products. SciPy's LAPACK has threads of its own, which would fight NumPy's for cores."""
    if (half := bins.shape[-1] // 2) <= _LARGEST_HALF:
        return _by_cholesky(bins)
    whiten = np.zeros_like(bins)
    first, pivots = _by_halves(bins[:, :half, :half])
    below = bins[:, half:, :half] @ first.mT
    second, others = _by_halves(bins[:, half:, half:] - below @ below.mT)
    whiten[:, :half, :half], whiten[:, half:, half:], whiten[:, half:, :half] = first, second, -second @ (below @ first)
    return whiten, np.hstack([pivots, others])


_whitening = on_the_host(_by_halves)(_by_cholesky)


class Precision:
    def __init__(self, effects: Effects, rows: Array, ties: Ties | None) -> None:
        """`rows` is (slots, slots, n)."""
        self.effects, self.level = effects, effects.index[effects.first[0]]
        own, across, rest = self._parts(rows)
        roots, pivots = inverse_roots(identity(len(own), rows) + self._by_level(own))
        self.roots = roots  # of the largest factor's block: upper triangular R, with RR' its inverse
        self.inverse, self.pivots, self.ties = product(roots, flipped(roots)), pivots.ravel(), None
        if not effects.bin_size:
            return
        self.ties = ties or Ties(effects)
        self.pulls = product(gathered(self.inverse, self.level), across)
        self.with_pulls = self.ties.products(self.pulls)
        schur = self.ties.binned(rest) - self.with_pulls.gram(across) + xp.eye(effects.bin_size, dtype=rows.dtype)
        if effects.bin_size <= _LARGEST_UNROLLED:
            roots, pivots = inverse_roots(schur.transpose(1, 2, 0))
            self.whiten, pivots = roots.transpose(2, 1, 0), pivots.T
        else:
            self.whiten, pivots = _whitening(schur)
        self.pivots = xp.concatenate([self.pivots, pivots.ravel()])

    def solve(self, target: Array) -> Array:
        effects = self.effects
        own = target[: effects.n_first].reshape(-1, effects.n_levels)
        if self.ties is None:
            return times(self.inverse, own).ravel()
        places = self.ties.places
        rest = target[effects.n_first :]
        rest = rest - summed(times(flipped(self.pulls), gathered(own, self.level)), places, len(rest))
        rest = matmul(matmul(self.whiten, rest.reshape(len(self.whiten), -1, 1)).mT, self.whiten).ravel()
        own = times(self.inverse, own) - self._by_level(times(self.pulls, rest[places]))
        return xp.concatenate([own.ravel(), rest])

    @functools.cached_property
    def covariances(self) -> Array:
        """(slots, slots, n): H⁻¹ at each row's effects."""
        if self.ties is None:
            return gathered(self.inverse, self.level)
        own = self.inverse + self._by_level(product(self._spread_pulls, flipped(self.pulls)))
        return self._joined(own, -self._spread_pulls, self.ties.taken(self._schur_inverse))

    def change_of_covariances(self, rows: Array, is_rough: bool) -> Array:
        """Their derivative, as each row's matrix moves at these rates; roughly, as if it had its effects to itself."""
        own, across, rest = self._parts(rows)
        moved = self._by_level(own)
        change = -product(product(self.inverse, moved), self.inverse)
        if self.ties is None:
            return gathered(change, self.level)
        if is_rough:
            nearby = self._joined(moved, across, self.ties.taken(self.ties.binned(rest)))
            return -product(product(self.covariances, nearby), self.covariances)
        dragged, inverse = product(gathered(moved, self.level), self.pulls), self._schur_inverse
        half = self.with_pulls.gram(across - dragged / 2) - self.ties.binned(rest / 2)
        of_inverse = matmul(matmul(inverse, half + half.mT), inverse)
        of_pulls = product(gathered(self.inverse, self.level), across - dragged)
        of_spread = self.ties.products(of_pulls).times(inverse) + self.with_pulls.times(of_inverse)
        change += self._by_level(
            product(of_spread, flipped(self.pulls)) + product(self._spread_pulls, flipped(of_pulls))
        )
        return self._joined(change, -of_spread, self.ties.taken(of_inverse))

    @functools.cached_property
    def _schur_inverse(self) -> Array:
        return matmul(self.whiten.mT, self.whiten)

    @functools.cached_property
    def _spread_pulls(self) -> Array:
        """FS⁻¹, where F is not 0."""
        return self.with_pulls.times(self._schur_inverse)

    def _by_level(self, values: Array) -> Array:
        return summed(values, self.level, self.effects.n_levels)

    def _parts(self, rows: Array) -> tuple[Array, Any, Any]:
        if not self.effects.bin_size:
            return rows, None, None
        ordered, count = _reordered(rows, [*self.effects.first, *self.effects.rest]), len(self.effects.first)
        return ordered[:count, :count], ordered[:count, count:], ordered[count:, count:]

    def _joined(self, own: Array, across: Array, rest: Array) -> Array:
        halves = [gathered(own, self.level), across], [flipped(across), rest]
        joined = xp.concatenate([xp.concatenate(half, axis=1) for half in halves])
        return _reordered(joined, np.argsort([*self.effects.first, *self.effects.rest]).tolist())


def _reordered(matrices: Array, order: list[int]) -> Array:
    """With their rows and columns in this order."""
    return matrices if order == sorted(order) else matrices[np.array(order)[:, None], np.array(order)]
