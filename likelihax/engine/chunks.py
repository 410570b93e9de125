"""Independent rows in memory, a chunk at a time, so that intermediates stay the size of a chunk.

Sharded rows are viewed as equal lanes, one for each device. A lane is summed where it lies, and only its sums move.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.feed import Chunk
from likelihax.engine.problem import Problem
from likelihax.support.borrowed import borrow, is_borrowed
from likelihax.support.sparse import rows_kept
from likelihax.support.trees import Tree, add, blank, split_arrays


def borrowing(problem: Problem) -> Problem:
    """The problem with its tall NumPy arrays left where they are, for a concrete fit on a CPU."""
    size = problem.plan.chunk_size
    if size is None or problem.stream is not None or problem.plan.lanes > 1:
        return problem
    return dataclasses.replace(problem, data=problem.map_rows(lambda leaf: borrow(leaf, size), problem.data))


def count_chunks(problem: Problem) -> int:
    assert problem.plan.n_rows and problem.plan.chunk_size
    return math.ceil(problem.plan.n_rows / problem.plan.lanes / problem.plan.chunk_size)


def _in_each_lane(problem: Problem, function: Callable[[Problem], Tree]) -> Tree:
    """The results for each lane's own problem, stacked."""
    lanes, n_rows = problem.plan.lanes, problem.plan.n_rows
    assert n_rows
    if lanes == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(problem))
    lane = problem.replanned(n_rows=n_rows // lanes, lanes=1)
    arrays, rebuild = split_arrays((problem.data, problem.weights))
    axes = [0 if problem.plan.has_rows(array) else None for array in arrays]

    def of_lane(*arrays: Array) -> Tree:
        data, weights = rebuild(list(arrays))
        return function(dataclasses.replace(lane, data=data, weights=weights))

    return jax.vmap(of_lane, axes)(*problem.map_rows(lambda leaf: leaf.reshape(lanes, -1, *leaf.shape[1:]), arrays))


def take(problem: Problem, positions: Array) -> tuple[Tree, Array]:
    """These rows of the data, and their weights."""
    data = problem.map_rows(
        lambda leaf: leaf.take(positions) if is_borrowed(leaf) else jnp.asarray(leaf)[positions], problem.data
    )
    given = None if problem.weights is None else jnp.asarray(problem.weights)[positions]
    return data, problem.on_rows(data, given, len(positions)).row_weights()


def _replace_removed(problem: Problem, data: Tree, weights: Array, filler: Tree) -> Tree:
    """With the filler's first row wherever the weight is 0. Masking the terms is not enough: 0·NaN is NaN."""
    if problem.weights is None:
        return data

    def replace(whole: Any, rows: Any, spare: Any) -> Any:
        if not problem.plan.has_rows(whole):
            return rows
        return jnp.where(jnp.expand_dims(weights != 0, range(1, rows.ndim)), rows, spare[0])

    return jax.tree.map(replace, problem.data, data, filler, is_leaf=is_borrowed)


def reduce_chunks(
    problem: Problem, function: Callable[[Chunk], Tree], merge: Callable[[Tree, Tree], Tree], filler: Tree
) -> Tree:
    """The merged results for every chunk. Merging with zeros must change nothing."""

    def of_lane(lane: Problem) -> Tree:
        n_rows, size = lane.plan.n_rows, lane.plan.chunk_size
        assert n_rows and size

        @jax.checkpoint  # A derivative would otherwise keep the intermediates of every chunk.
        def of_chunk(number: Array) -> Tree:
            # The last chunk overlaps the one before it, at weight 0, so that one shape serves all.
            start = jnp.minimum(number * size, n_rows - size)

            def cut(leaf: Any) -> Array:
                return leaf.rows(start, size) if is_borrowed(leaf) else jax.lax.dynamic_slice_in_dim(leaf, start, size)

            given = None if lane.weights is None else cut(lane.weights)
            weights = lane.on_rows(None, given, size).row_weights()
            data = _replace_removed(lane, lane.map_rows(cut, lane.data), weights, filler)
            return function(Chunk(data, jnp.where(start + jnp.arange(size) >= number * size, weights, 0), number))

        first = jnp.zeros((), int)
        zeros = blank(lambda: of_chunk(first))
        return jax.lax.fori_loop(0, count_chunks(lane), lambda at, total: merge(total, of_chunk(first + at)), zeros)

    stacked = _in_each_lane(problem, of_lane)
    if merge is add:
        return jax.tree.map(lambda leaf: jnp.sum(leaf, axis=0), stacked)
    first, others = (jax.tree.map(lambda leaf: leaf[part], stacked) for part in (0, slice(1, None)))
    if problem.plan.lanes == 1:
        return first
    return jax.lax.scan(lambda total, lane: (merge(total, lane), None), first, others)[0]


def subsample(problem: Problem) -> tuple[Tree, Array]:
    """Rows from all over the data, and their weights; all of them if they are few. Each is a row that counts."""
    size = problem.plan.sample_size // problem.plan.lanes

    def positions_in(lane: Problem) -> Array:
        """One of the rows j, j + size, j + 2·size, … for each j, picked by a hash that prefers a weight above 0."""
        n_rows = lane.plan.n_rows
        assert n_rows
        depth = math.ceil(n_rows / size)
        rows = size * jnp.arange(depth, dtype=jnp.uint32)[:, None] + jnp.arange(size, dtype=jnp.uint32)
        mixed = rows * jnp.uint32(0x9E3779B1)
        merit = ((mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B) >> 2) + 1
        if lane.weights is not None:
            merit |= jnp.pad(lane.weights != 0, (0, rows.size - n_rows)).reshape(rows.shape).astype(jnp.uint32) << 31
        return size * jnp.argmax(jnp.where(rows < n_rows, merit, 0), axis=0) + jnp.arange(size)

    def rows_of(lane: Problem) -> tuple[list[Array], Array]:
        data, weights = take(lane, positions_in(lane))
        pairs = zip(jax.tree.leaves(lane.data, is_leaf=is_borrowed), jax.tree.leaves(data), strict=True)
        return [rows for whole, rows in pairs if lane.plan.has_rows(whole)], weights

    leaves, weights = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), _in_each_lane(problem, rows_of))
    if problem.weights is not None:
        leaves = [rows_kept(rows, weights != 0) for rows in leaves]
    supply = iter(leaves)
    return problem.map_rows(lambda _: next(supply), problem.data), weights
