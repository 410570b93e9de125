"""k-means++, which gives hidden classes their start."""

import math
from typing import Any

import numpy as np
from jax import Array

from likelihax.densities.groups import Groups, ratio
from likelihax.support.execution.control import count_up, xp
from likelihax.support.execution.draws import uniforms
from likelihax.support.inputs.sparse import Matrix, column_sums, product, row_sums

_ROUNDS = 10  # of Lloyd's algorithm


def cluster(points: Matrix, weights: Array, n_clusters: int, key: Array | None) -> Array:
    """A label for each point. Without a key the seed is fixed, and the clusters are ordered by the first coordinate."""
    squares = row_sums(points, xp.square)

    def distances(centres: Array) -> Array:
        """(n, K): the squared distance from each point to each centre."""
        return xp.maximum(squares[:, None] - 2 * product(points, centres.T) + xp.sum(centres**2, axis=1), 0)

    def add_centre(number: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """The best of a few points, drawn in proportion to their squared distance from the centres so far."""
        nearest, centres = state
        odds = xp.cumsum(weights * xp.where(xp.isinf(nearest), 1, nearest + np.finfo(nearest.dtype).eps))
        drawn = xp.searchsorted(odds, odds[-1] * (1 - draws[number]))
        candidates = column_sums((drawn[:, None] == xp.arange(len(weights))).astype(weights.dtype), points)
        outcomes = xp.minimum(nearest[:, None], distances(candidates))
        best = xp.argmin(weights @ outcomes)
        return outcomes[:, best], xp.put(centres, number, candidates[best])

    def recentre(_: Array, centres: Array) -> Array:
        groups = Groups.of(xp.argmin(distances(centres), axis=1), weights, n_clusters)
        return ratio(groups.sums(points), groups.counts[:, None], centres)

    draws = uniforms(key, (n_clusters, 2 + int(math.log(n_clusters))), weights.dtype)
    no_centres = xp.full_like(squares, np.inf), xp.zeros((n_clusters, points.shape[1]), weights.dtype)
    centres = count_up(n_clusters, add_centre, no_centres)[1]
    centres = count_up(_ROUNDS, recentre, centres)
    if key is None:
        centres = centres[xp.argsort(centres[:, 0], stable=True)]
    return xp.argmin(distances(centres), axis=1)
