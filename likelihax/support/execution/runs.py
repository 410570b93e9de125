"""Work on rows in runs whose intermediates stay in the cache, when each row makes many numbers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.support.execution.control import is_on_host
from likelihax.support.execution.platforms import is_on_cpu
from likelihax.support.trees import Tree

_NUMBERS_AT_ONCE = 2**17
_NUMBERS_AT_ONCE_ON_A_GPU = 2**26
_SHORTEST_RUN = 256


def _runs(function: Callable[..., Tree], rows: tuple[Any, ...], width: int) -> list[Tree]:
    """The results for the whole runs, stacked, and then for the rows left over, as a stack of one."""
    numbers = _NUMBERS_AT_ONCE if is_on_cpu() else _NUMBERS_AT_ONCE_ON_A_GPU
    length = max(numbers // max(width, 1), _SHORTEST_RUN)
    whole = (len(rows[0]) - 1) // length * length
    last = jax.tree.map(lambda part: part[None], function(*jax.tree.map(lambda leaf: leaf[whole:], rows)))
    if whole <= 0:
        return [last]

    @jax.checkpoint  # A gradient would otherwise keep the intermediates of every run.
    def of_run(start: Array) -> Tree:
        return function(*jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, length), rows))

    return [jax.lax.map(of_run, jnp.arange(0, whole, length)), last]


def sum_over_runs(function: Callable[..., Tree], rows: tuple[Any, ...], width: int) -> Tree:
    """`function(*rows)`, for one that sums over the rows, and holds `width` numbers for each on the way."""
    if is_on_host():
        return function(*rows)
    return jax.tree.map(lambda *parts: sum(part.sum(axis=0) for part in parts), *_runs(function, rows, width))


def map_over_runs(function: Callable[..., Array], rows: tuple[Any, ...], width: int) -> Array:
    """`function(*rows)`, for one that treats each row alone."""
    if is_on_host():
        return function(*rows)
    return jnp.concatenate([jax.lax.collapse(part, 0, 2) for part in _runs(function, rows, width)])
