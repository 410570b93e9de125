"""The information about the levels of crossed factors, D'WD for their dummies D, without forming it.

The largest factor's block is diagonal, and is eliminated. The others are solved by conjugate gradients, at a pass over
the rows for each iteration. D'WD is singular wherever the factors share a sum, and any solution then gives the same Dα.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from jax import Array

from likelihax.linalg.blocks import Codes
from likelihax.support.execution.control import loop, on_host, xp
from likelihax.support.numerics.linalg import epsilon, matmul

# Levels that are linked in a long chain need an iteration each, and rounding adds as many again.
_SPARE_ITERATIONS, _MOST_ITERATIONS = 200, 20_000
_RANK_TOLERANCE = 1e-5  # for the singular values of null vectors, which conjugate gradients find only so exactly


def times(factors: Sequence[Codes], effects: Array) -> Array:
    """Dα: each row's sum of its levels' effects, which are those of one factor after another."""
    starts = itertools.accumulate((factor.width for factor in factors), initial=0)
    first, *others = (factor @ effects[start:] for factor, start in zip(factors, starts, strict=False))
    return sum(others, first)


def totals(factors: Sequence[Codes], values: Array) -> Array:
    """D'v: the sum of the values in each level, for one factor after another."""
    return xp.concatenate([values @ factor for factor in factors])


class _Iterate(NamedTuple):
    """The state of conjugate gradients."""

    solution: Array
    residual: Array
    direction: Array
    size: Array  # of the residual, squared and preconditioned
    count: Any


class Crossed:
    """Solves with D'WD. `factors` has the largest first. A level that has no weight gets the effect 0."""

    def __init__(self, factors: Sequence[Codes], weights: Any) -> None:
        self.first, *self.others = factors
        self.weights = weights
        sizes = totals(factors, weights)
        has_weight = xp.abs(sizes) > np.finfo(sizes.dtype).tiny ** 0.5
        reciprocals = xp.where(has_weight, 1 / xp.where(has_weight, sizes, 1), 0)
        # The inverse of the diagonal: exact for the first factor's block, and a preconditioner for the others.
        self.per_first, self.per_others = xp.split(reciprocals, [self.first.width])

    def solve(self, target: Array, scale: Any = 0, slack: float = 0) -> Array:
        """An α with D'WDα = target; NaN if none is found. The squared residual may keep a share `slack` of itself.

        `scale` is the size, in those units, of the terms whose rounding the target carries.
        """
        of_first, of_others = xp.split(target, [self.first.width])
        alone = self.per_first * of_first  # the first factor's effects, if the others' were 0
        if not self.others:
            return alone
        rounding = epsilon(target) ** 1.4 * (scale + xp.abs(matmul(alone, of_first)))
        reduced = of_others - totals(self.others, self.weights * (self.first @ alone))
        others = self._solve_schur(reduced, rounding, slack)
        first = alone - self.per_first * (self.weights * times(self.others, others) @ self.first)
        return xp.concatenate([first, others])

    def effects_of(self, pulls: Any, slack: float = 0) -> Array:
        """An α with D'WDα = D'·pulls, where `pulls` has a number for each row."""
        scale = matmul(xp.abs(self.per_first), pulls**2 @ self.first) if self.others else 0
        return self.solve(totals([self.first, *self.others], pulls), scale, slack)

    def fitted(self, pulls: Array) -> Array:
        """Dα for the α of `effects_of`. With the pulls Wv, that is the part of v that the factors explain."""
        return times([self.first, *self.others], self.effects_of(pulls))

    def _solve_schur(self, target: Array, rounding: Array, slack: float) -> Array:
        """The other factors' effects, by conjugate gradients on the Schur complement; NaN if those do not converge."""
        per_others = xp.abs(self.per_others)
        size = matmul(target, per_others * target)
        enough = xp.maximum(rounding, max(slack, epsilon(target) ** 1.4) * size)
        most = min(_SPARE_ITERATIONS + 2 * len(target), _MOST_ITERATIONS)

        def advance(old: _Iterate) -> _Iterate:
            # The Schur complement's product: the direction at the rows, less its means within the first factor.
            pulls = self.weights * times(self.others, old.direction)
            means = self.per_first * (pulls @ self.first)
            product = totals(self.others, pulls - self.weights * (self.first @ means))
            curvature = matmul(old.direction, product)
            length = xp.where(curvature > 0, old.size / curvature, np.nan)
            residual = old.residual - length * product
            size = matmul(residual, per_others * residual)
            direction = per_others * residual + size / old.size * old.direction
            return _Iterate(old.solution + length * old.direction, residual, direction, size, old.count + 1)

        start = _Iterate(xp.zeros_like(target), target, per_others * target, size, np.int32(0))
        end = loop(lambda state: (state.size > enough) & (state.count < most), advance, start)
        return xp.where(end.size <= enough, end.solution, np.nan)


def null_vectors(factors: Sequence[Codes], count: int, seed: int = 0) -> np.ndarray:
    """(count, levels): random effects that change no row. A sum of effects is determined where these add up to 0."""
    points = np.random.default_rng(seed).normal(size=(count, sum(factor.width for factor in factors)))
    with on_host(float):
        information = Crossed(factors, np.ones(factors[0].shape[0]))
        return np.array([point - information.effects_of(times(factors, point)) for point in points])


def rank(codes: Sequence[np.ndarray]) -> int:
    """The rank of the dummies of factors with these codes, the largest first."""
    factors: list[Codes] = []
    for column in codes:
        is_used = np.bincount(column) > 0
        factor = Codes((np.cumsum(is_used) - 1)[column], int(is_used.sum()))
        if not any(_is_coarser(factor, finer) for finer in factors):
            factors.append(factor)
    width = sum(factor.width for factor in factors)
    if len(factors) == 1:
        return width
    # Two factors share one sum for each set of levels that the rows connect.
    one, other, *later = factors
    links, size = (one.levels, one.width + other.levels), one.width + other.width
    graph = scipy.sparse.coo_array((np.ones(len(one.levels), bool), links), (size, size))
    n_shared = scipy.sparse.csgraph.connected_components(graph, directed=False)[0]
    # What else is shared involves a later factor, and random null vectors span it once two of them add nothing.
    probes, n_others = np.empty((0, width - size)), 0
    while later and n_others > len(probes) - 2:
        n_new = max(len(later) + 2, len(probes) // 2)
        probes = np.vstack([probes, null_vectors(factors, n_new, seed=len(probes))[:, size:]])
        n_others = np.linalg.matrix_rank(np.nan_to_num(probes), _RANK_TOLERANCE)
    return int(width - n_shared - n_others)


def _is_coarser(factor: Codes, finer: Codes) -> bool:
    """Whether each of the finer factor's levels lies within one of this one's."""
    parents = np.zeros(finer.width, int)
    parents[finer.levels] = factor.levels
    return np.array_equal(parents[finer.levels], factor.levels)
