"""k-means++, which gives hidden classes their start."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.densities.groups import Groups, ratio
from likelihax.support.sparse import Matrix, column_sums, product, row_sums

_ROUNDS = 10


def cluster(points: Matrix, weights: Array, n_clusters: int, key: Array | None) -> Array:
    """A label for each point. Without a key the seed is fixed, and the clusters are ordered by the first coordinate."""
    squares = row_sums(points, jnp.square)

    def distances(centres: Array) -> Array:
        return jnp.maximum(squares[:, None] - 2 * product(points, centres.T) + jnp.sum(centres**2, axis=1), 0)

    def add_centre(nearest: Array, key: Array) -> tuple[Array, Array]:
        """The best of a few points, drawn in proportion to their squared distance from the centres so far."""
        odds = weights * jnp.where(jnp.isinf(nearest), 1, nearest + jnp.finfo(nearest.dtype).eps)
        drawn = jax.random.choice(key, len(weights), (2 + int(math.log(n_clusters)),), p=odds / jnp.sum(odds))
        candidates = column_sums(jax.nn.one_hot(drawn, len(weights), dtype=weights.dtype), points)
        outcomes = jnp.minimum(nearest[:, None], distances(candidates))
        best = jnp.argmin(weights @ outcomes)
        return outcomes[:, best], candidates[best]

    def recentre(_: Array, centres: Array) -> Array:
        groups = Groups.of(jnp.argmin(distances(centres), axis=1), weights, n_clusters)
        return ratio(groups.sums(points), groups.counts[:, None], centres)

    keys = jax.random.split(jax.random.key(0) if key is None else key, n_clusters)
    centres = jax.lax.scan(add_centre, jnp.full_like(squares, jnp.inf), keys)[1]
    centres = jax.lax.fori_loop(0, _ROUNDS, recentre, centres)
    return jnp.argmin(distances(centres[jnp.argsort(centres[:, 0])] if key is None else centres), axis=1)
