"""Evaluate independent rows a chunk at a time, so that intermediates stay the size of a chunk."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.problem import Problem
from likelihax.support.trees import Tree


def _by_chunk(problem: Problem, function: Callable[[Tree], Any], data: Tree) -> list[Any]:
    """The results for the whole chunks, stacked, and then for the rows left over, as a stack of one."""
    n_rows, size = problem.plan.n_rows, problem.plan.chunk_size
    assert n_rows and size

    def stack(first: int, count: int, length: int) -> Any:
        # Rematerialised, or a gradient would keep the intermediates of every chunk.
        @jax.checkpoint
        def one(start: Array) -> Any:
            return function(problem.map_rows(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, length), data))

        return jax.lax.map(one, first + size * jnp.arange(count))

    whole, left = divmod(n_rows, size)
    return [stack(0, whole, size), *([stack(whole * size, 1, left)] if left else [])]


def concatenate_chunks(problem: Problem, function: Callable[[Tree], Array], data: Tree) -> Array:
    if problem.plan.chunk_size is None:
        return function(data)
    return jnp.concatenate([part.ravel() for part in _by_chunk(problem, function, data)])


def sum_chunks(problem: Problem, function: Callable[[Tree], Tree], data: Tree) -> Tree:
    if problem.plan.chunk_size is None:
        return function(data)
    return jax.tree.map(lambda *parts: sum(part.sum(axis=0) for part in parts), *_by_chunk(problem, function, data))
