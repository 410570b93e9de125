"""The negated Hessian over the random effects, H = I + Σᵢ hᵢ, where each row adds a small matrix at its own effects.

In blocks H = [[D, B], [B', E]], where D belongs to the largest factor and is block diagonal, and E to the others. With
the multipliers F = D⁻¹B, the Schur complement S = E − B'F is factored densely, bin by bin. Then
H⁻¹ = [[D⁻¹ + FS⁻¹F', −FS⁻¹], [−S⁻¹F', S⁻¹]]. B and F are held as one small matrix for each row.
"""

import functools
from typing import Any

import numpy as np
from jax import Array

from likelihax.linalg.by_row import flipped, gathered, identity, inverse_roots, product, summed, times
from likelihax.linalg.cross_block import CrossBlock
from likelihax.linalg.effects import Effects
from likelihax.support.execution.control import with_numpy_body, xp
from likelihax.support.numerics.linalg import cholesky, matmul

_LARGEST_UNROLLED = 6  # bin whose factorisation is written out, with the bins on the last axis
_LARGEST_HALF = 24  # of a bin that `_by_halves` splits no further


def _by_cholesky(bins: Array) -> tuple[Array, Array]:
    """L⁻¹ and the pivots, where each bin is LL'."""
    factor, whiten = cholesky(bins)
    return whiten, xp.diagonal(factor, 0, 1, 2) ** 2


def _by_halves(bins: Any) -> tuple[Any, Any]:
    """`_by_cholesky`, recursively by NumPy's products. The threads of SciPy's LAPACK would fight NumPy's for cores."""
    if (half := bins.shape[-1] // 2) <= _LARGEST_HALF:
        return _by_cholesky(bins)
    whiten = np.zeros_like(bins)
    first, pivots = _by_halves(bins[:, :half, :half])
    below = bins[:, half:, :half] @ first.mT
    second, later_pivots = _by_halves(bins[:, half:, half:] - below @ below.mT)
    whiten[:, :half, :half], whiten[:, half:, half:] = first, second
    whiten[:, half:, :half] = -second @ (below @ first)
    return whiten, np.hstack([pivots, later_pivots])


_whitening = with_numpy_body(_by_halves)(_by_cholesky)


class Precision:
    """H, factorised. The product of its `pivots` is its determinant."""

    def __init__(self, effects: Effects, rows: Array, cross_block: CrossBlock | None) -> None:
        """`rows` is (slots, slots, n): each row's matrix hᵢ."""
        self.effects, self.level = effects, effects.index[effects.first[0]]
        of_first, across, of_others = self._parts(rows)
        roots, pivots = inverse_roots(identity(len(of_first), rows) + self._by_level(of_first))
        self.roots = roots  # upper triangular R, with RR' = D⁻¹
        self.inverse = product(roots, flipped(roots))  # D⁻¹
        self.pivots, self.cross_block = pivots.ravel(), None
        if not effects.bin_size:
            return
        self.cross_block = cross_block or CrossBlock(effects)
        self.multipliers = product(gathered(self.inverse, self.level), across)  # F
        self.with_multipliers = self.cross_block.products(self.multipliers)
        schur = self.cross_block.binned(of_others) - self.with_multipliers.gram(across)
        schur = schur + xp.eye(effects.bin_size, dtype=rows.dtype)
        if effects.bin_size <= _LARGEST_UNROLLED:
            roots, pivots = inverse_roots(schur.transpose(1, 2, 0))
            self.whiten, pivots = roots.transpose(2, 1, 0), pivots.T
        else:
            self.whiten, pivots = _whitening(schur)
        self.pivots = xp.concatenate([self.pivots, pivots.ravel()])

    def solve(self, target: Array) -> Array:
        """H⁻¹·target, for a vector over all the effects."""
        effects = self.effects
        of_first = target[: effects.n_first].reshape(-1, effects.n_levels)
        if self.cross_block is None:
            return times(self.inverse, of_first).ravel()
        places, of_others = self.cross_block.places, target[effects.n_first :]
        # With the target (b, c), the other factors' part is y = S⁻¹(c − F'b), and the first's is D⁻¹b − Fy.
        eliminated = times(flipped(self.multipliers), gathered(of_first, self.level))
        reduced = of_others - summed(eliminated, places, len(of_others))
        others = matmul(matmul(self.whiten, reduced.reshape(len(self.whiten), -1, 1)).mT, self.whiten).ravel()
        first = times(self.inverse, of_first) - self._by_level(times(self.multipliers, others[places]))
        return xp.concatenate([first.ravel(), others])

    @functools.cached_property
    def covariances(self) -> Array:
        """(slots, slots, n): H⁻¹ at each row's effects."""
        if self.cross_block is None:
            return gathered(self.inverse, self.level)
        of_first = self.inverse + self._by_level(product(self._solved_multipliers, flipped(self.multipliers)))
        return self._joined(of_first, -self._solved_multipliers, self.cross_block.taken(self._schur_inverse))

    def change_of_covariances(self, rows: Array, is_rough: bool) -> Array:
        """The derivative of `covariances`, −H⁻¹·dH·H⁻¹, as each row's matrix moves at the rates `rows`.

        With `is_rough`, each row takes that product over its own effects alone.
        """
        of_first, across, of_others = self._parts(rows)
        dD = self._by_level(of_first)
        change = -product(product(self.inverse, dD), self.inverse)  # of D⁻¹
        if self.cross_block is None:
            return gathered(change, self.level)
        if is_rough:
            dH = self._joined(dD, across, self.cross_block.taken(self.cross_block.binned(of_others)))
            return -product(product(self.covariances, dH), self.covariances)

        # −dS = dB'F + F'dB − F'·dD·F − dE is half + half', and d(S⁻¹) = −S⁻¹·dS·S⁻¹.
        F, S_inverse = self.multipliers, self._schur_inverse
        dD_F = product(gathered(dD, self.level), F)
        half = self.with_multipliers.gram(across - dD_F / 2) - self.cross_block.binned(of_others / 2)
        dS_inverse = matmul(matmul(S_inverse, half + half.mT), S_inverse)

        # dF = D⁻¹(dB − dD·F), and the product rule gives those of G = FS⁻¹ and of GF'.
        dF = product(gathered(self.inverse, self.level), across - dD_F)
        dG = self.cross_block.products(dF).times(S_inverse) + self.with_multipliers.times(dS_inverse)
        change += self._by_level(product(dG, flipped(F)) + product(self._solved_multipliers, flipped(dF)))
        return self._joined(change, -dG, self.cross_block.taken(dS_inverse))

    @functools.cached_property
    def _schur_inverse(self) -> Array:
        return matmul(self.whiten.mT, self.whiten)

    @functools.cached_property
    def _solved_multipliers(self) -> Array:
        """FS⁻¹, where F is not 0."""
        return self.with_multipliers.times(self._schur_inverse)

    def _by_level(self, values: Array) -> Array:
        return summed(values, self.level, self.effects.n_levels)

    def _parts(self, rows: Array) -> tuple[Array, Any, Any]:
        """Each row's matrix, split into its parts of D, B and E."""
        if not self.effects.bin_size:
            return rows, None, None
        ordered, count = _reordered(rows, [*self.effects.first, *self.effects.other_slots]), len(self.effects.first)
        return ordered[:count, :count], ordered[:count, count:], ordered[count:, count:]

    def _joined(self, of_first: Array, across: Array, of_others: Array) -> Array:
        """(slots, slots, n): each row's matrix, from parts like those of `_parts`. `of_first` is by level."""
        halves = [gathered(of_first, self.level), across], [flipped(across), of_others]
        joined = xp.concatenate([xp.concatenate(half, axis=1) for half in halves])
        return _reordered(joined, np.argsort([*self.effects.first, *self.effects.other_slots]).tolist())


def _reordered(matrices: Array, order: list[int]) -> Array:
    """The matrices, with their rows and columns in this order."""
    return matrices if order == sorted(order) else matrices[np.array(order)[:, None], np.array(order)]
