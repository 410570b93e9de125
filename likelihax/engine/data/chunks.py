"""Independent rows in memory, a chunk at a time, so that intermediates stay the size of a chunk.

A shard is summed on the device where it lies, and only its sums move.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.data.rows import Chunk, Rows
from likelihax.support.execution.borrowed import borrow, is_borrowed
from likelihax.support.execution.control import is_on_host, may_hold, with_numpy_body, xp
from likelihax.support.execution.cores import reduce_on_cores
from likelihax.support.inputs.sparse import rows_kept
from likelihax.support.numerics.special import scrambled
from likelihax.support.trees import Tree, blank, replaced, split_arrays


def borrowing(rows: Rows) -> Rows:
    """The rows with their tall NumPy arrays read in place and not copied, for a concrete fit on a CPU."""
    size = rows.chunk_size
    if size is None or rows.stream is not None or rows.n_shards > 1:
        return rows
    return replaced(rows, data=rows.map(lambda leaf: borrow(leaf, size), rows.data))


def _in_each_shard(rows: Rows, function: Callable[[Rows], Tree]) -> Tree:
    """`function` of each shard's rows, stacked along a leading axis."""
    if rows.n_shards == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(rows))
    assert rows.count
    arrays, rebuild = split_arrays(replaced(rows, count=rows.count // rows.n_shards, n_shards=1))
    axes = [0 if rows.has_rows(array) else None for array in arrays]
    shards = rows.map(lambda leaf: leaf.reshape(rows.n_shards, -1, *leaf.shape[1:]), arrays)
    return jax.vmap(lambda *arrays: function(rebuild(list(arrays))), axes)(*shards)


def take(rows: Rows, positions: Array) -> tuple[Tree, Array]:
    """These rows of the data, and their weights."""
    data = rows.map(lambda leaf: leaf.take(positions) if is_borrowed(leaf) else xp.asarray(leaf)[positions], rows.data)
    given = None if rows.weights is None else xp.asarray(rows.weights)[positions]
    return data, rows.with_data(data, given, len(positions)).row_weights()


@with_numpy_body(lambda array, start, count: array[start : start + count])
def _slice(array: Any, start: Any, count: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(array, start, count)


def _replace_removed(rows: Rows, data: Tree, weights: Array, filler: Tree) -> Tree:
    """`data`, with the filler's first row wherever the weight is 0. Masking the terms is not enough: 0·NaN is NaN."""
    if rows.weights is None or not may_hold(weights == 0):
        return data

    def replace(whole: Any, part: Any, filler_leaf: Any) -> Any:
        if not rows.has_rows(whole):
            return part
        return xp.where(xp.expand_dims(weights != 0, range(1, part.ndim)), part, filler_leaf[0])

    return jax.tree.map(replace, rows.data, data, filler, is_leaf=is_borrowed)


def reduce_chunks(
    rows: Rows,
    function: Callable[[Chunk], Tree],
    merge: Callable[[Tree, Tree], Tree] | None,
    filler: Tree,
    span: Any = None,
) -> Tree:
    """`function` of every chunk, or of a `span` of their numbers, combined by `merge` or else added.

    Merging with zeros must change nothing. The first row of `filler` stands in for any row of weight 0.
    """
    combine = merge or (lambda one, other: jax.tree.map(xp.add, one, other))

    def of_chunk(shard: Rows, number: Any) -> Tree:
        count, size = shard.count, shard.chunk_size
        assert count and size
        # The last chunk overlaps the one before it, at weight 0, so that one shape serves all.
        start = xp.minimum(number * size, count - size)

        def cut(leaf: Any) -> Array:
            return leaf.rows(start, size) if is_borrowed(leaf) else _slice(leaf, start, size)

        weights = shard.with_data(None, None if shard.weights is None else cut(shard.weights), size).row_weights()
        data = _replace_removed(shard, shard.map(cut, shard.data), weights, filler)
        if is_on_host() and shard.weights is None and start == number * size:
            return function(Chunk(data, weights, None, number))
        weights = xp.where(start + xp.arange(size) >= number * size, weights, 0)
        return function(Chunk(data, weights, weights != 0, number))

    if is_on_host():
        return reduce_on_cores(functools.partial(of_chunk, rows), combine, rows.n_chunks)

    def of_shard(shard: Rows) -> Tree:
        # A derivative would otherwise keep the intermediates of every chunk.
        of_number, first = jax.checkpoint(functools.partial(of_chunk, shard)), jnp.zeros((), int)
        zeros = blank(lambda: of_number(first))
        low, high = (0, shard.n_chunks) if span is None else span
        return jax.lax.fori_loop(low, high, lambda step, total: combine(total, of_number(first + step)), zeros)

    stacked = _in_each_shard(rows, of_shard)
    if merge is None or rows.n_shards == 1:
        return jax.tree.map(lambda leaf: jnp.sum(leaf, axis=0, dtype=leaf.dtype), stacked)
    first, others = (jax.tree.map(lambda leaf: leaf[part], stacked) for part in (0, slice(1, None)))
    return jax.lax.scan(lambda total, shard: (merge(total, shard), None), first, others)[0]


def subsample(rows: Rows) -> Rows:
    """Rows that can be held at once: all if they are not chunked, and else a sample from all over the data."""
    if rows.chunk_size is None or rows.stream is not None:
        return rows.whole()
    size = rows.sample_size // rows.n_shards

    def positions_in(shard: Rows) -> Array:
        """One of the rows j, j + size, j + 2·size, … for each j, picked by a hash that prefers a weight above 0."""
        assert shard.count
        if shard.weights is None:
            firsts = xp.arange(size)
            hashes = (scrambled(firsts.astype(np.uint32)) >> 8).astype(firsts.dtype)
            n_candidates = (shard.count - 1 - firsts) // size + 1
            return firsts + size * (hashes % n_candidates)
        depth = math.ceil(shard.count / size)
        grid = size * xp.arange(depth, dtype=np.uint32)[:, None] + xp.arange(size, dtype=np.uint32)
        has_weight = xp.pad(shard.weights != 0, (0, grid.size - shard.count))
        priority = ((scrambled(grid) >> 2) + 1) | has_weight.reshape(grid.shape).astype(np.uint32) << 31
        return size * xp.argmax(xp.where(grid < shard.count, priority, 0), axis=0) + xp.arange(size)

    def drawn_from(shard: Rows) -> tuple[list[Array], Array]:
        data, weights = take(shard, positions_in(shard))
        pairs = zip(jax.tree.leaves(shard.data, is_leaf=is_borrowed), jax.tree.leaves(data), strict=True)
        return [part for whole, part in pairs if shard.has_rows(whole)], weights

    leaves, weights = jax.tree.map(
        lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:]), _in_each_shard(rows, drawn_from)
    )
    if rows.weights is not None:
        leaves = [rows_kept(leaf, weights != 0) for leaf in leaves]
    supply = iter(leaves)
    return rows.with_data(rows.map(lambda _: next(supply), rows.data), weights, len(weights))
