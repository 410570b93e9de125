"""A few rows that stand for data which cannot be held in one place, where a model's `bind` reads its sizes.

They keep the distinct values of a vector, the largest value of each column, and whether rows are wholly or partly NaN.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from likelihax.engine.data.devices import on_mesh
from likelihax.engine.data.members import Batched, unmarked
from likelihax.support.inputs.sequences import Sequences, is_packed
from likelihax.support.inputs.sparse import Sparse
from likelihax.support.inputs.values import MOST_INFERRED_CODES
from likelihax.support.trees import Tree, is_array, replaced


def _of_matrix(values: Any, used: Any, xp: Any) -> Any:
    """The column maxima, and copies of them with NaN where rows have it. `used` masks the leading axes: the rows."""
    rows, cells = tuple(range(used.ndim)), tuple(range(used.ndim, values.ndim))
    used, is_nan = xp.expand_dims(used, cells), xp.isnan(values)
    largest = xp.max(xp.where(used & ~is_nan, values, 0), axis=rows)
    if not xp.issubdtype(values.dtype, xp.floating):
        return largest[None]
    all_nan = xp.all(is_nan, axis=cells, keepdims=True)
    partly_nan = xp.any(used & is_nan & ~all_nan, axis=rows)
    # Any two columns differ in some bit, so each group of columns with a NaN shows one beside a value.
    columns = np.arange(largest.size).reshape(largest.shape)
    halves = [(columns >> bit) % 2 == side for bit in range(largest.size.bit_length()) for side in (0, 1)]
    masks = [False, xp.any(used & all_nan), *(partly_nan & half for half in halves)]
    return xp.stack([xp.where(mask, xp.nan, largest) for mask in masks])


def extremes_of(data: Tree) -> Tree:
    """The extremes of rows on the host, all of which count."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Sequences):
            steps = of_leaf(leaf.steps)
            return replaced(leaf, steps=steps, labels=of_leaf(leaf.labels), owners=np.zeros(1, int), count=1)
        if isinstance(leaf, Sparse):
            corner = np.zeros(1, np.int32)
            return Sparse(np.max(leaf.values, initial=0, keepdims=True), corner, corner, (1, leaf.shape[1]))
        if not is_array(leaf) or not leaf.ndim:
            return leaf
        return np.unique(leaf)[-MOST_INFERRED_CODES - 2 :] if leaf.ndim == 1 else _of_matrix(leaf, np.ones(1, bool), np)

    return jax.tree.map(of_leaf, data, is_leaf=is_packed)


def widened(extremes: Tree, data: Tree) -> Tree:
    """The extremes of earlier rows, or None, extended by those of `data`."""
    if extremes is None:
        return extremes_of(data)
    both = extremes, extremes_of(data)
    return extremes_of(jax.tree.map(lambda a, b: np.concatenate([a, b]) if np.ndim(a) else a, *both))


def extremes_of_shards(data: Tree, weights: Any, n_rows: int | None) -> Tree:
    """The extremes of rows on several devices, the same in every process. Leaves may be `Batched`."""

    def of_leaf(leaf: Any) -> Any:
        if not is_array(unmarked(leaf)):
            return leaf
        batched = isinstance(leaf, Batched)
        if unmarked(leaf).shape[batched:][:1] != (n_rows,):
            return leaf
        given = [unmarked(leaf), np.ones(1) if weights is None else unmarked(weights)]
        extremes = np.asarray(_on_devices(given, batched))
        return extremes if extremes.ndim > 1 else np.unique(extremes)

    return jax.tree.map(of_leaf, data)


@functools.partial(jax.jit, static_argnums=1)
def _on_devices(given: list[Any], batched: bool) -> Any:
    """The extremes of one array, given with its weights, computed where it lies."""

    def of_array(given: list[Any]) -> Any:
        values, used = given[0] if batched else given[0][None], jnp.atleast_2d(given[1] != 0)
        used = used if batched else jnp.any(used, axis=0, keepdims=True)
        if values.ndim > 2:
            return _of_matrix(values, used, jnp)
        # A sort would gather the vector, so it is read as codes, with −1 for "unknown" and for whatever is no code.
        codes = jnp.arange(-1, MOST_INFERRED_CODES + 1)
        slots = jnp.where(used, jnp.clip(jnp.nan_to_num(values * 1, nan=-1), -1, MOST_INFERRED_CODES) + 1, len(codes))
        seen = jnp.zeros(len(codes), jnp.int32).at[slots.astype(int)].add(1, mode="drop") > 0
        distinct = jnp.where(seen, codes, codes[jnp.argmax(seen)])
        if not jnp.issubdtype(values.dtype, jnp.floating):
            return distinct
        return jnp.append(distinct, jnp.where(jnp.any(used & jnp.isnan(values)), jnp.nan, distinct[0]))

    return on_mesh(of_array, given)
