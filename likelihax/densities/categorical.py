"""Columns of category codes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.densities.base import Groups
from likelihax.densities.counts import Counts, Table
from likelihax.engine.constraints import Constraint, fixed, simplex
from likelihax.support.arrays import whole_number
from likelihax.support.trees import Tree, is_traced, node, static
from likelihax.support.values import Allowed, codes_below, count_codes


@node
class Categorical(Table):
    """Independent columns of codes 0, 1, …: log p(x) = Σⱼ log prob[j, xⱼ].

    `n_categories` is one number, or one for each column; None reads each column's from its largest code. `prob` is as
    wide as the widest column, and holds 0 beyond a column's own range.

    >>> lhx.fit(lhx.Categorical(), None, [[0, 0], [2, 1], [1, 1], [2, 1]]).params.prob.tolist()
    [[0.25, 0.25, 0.5], [0.25, 0.75, 0.0]]
    """

    n_categories: Any = static(default=None)
    penalty: Any = None

    def __post_init__(self) -> None:
        if self.n_categories is not None:
            sizes = tuple(whole_number("n_categories", size, 1) for size in np.ravel(self.n_categories).tolist())
            object.__setattr__(self, "n_categories", sizes if np.ndim(self.n_categories) else sizes[0])

    def sized(self, x: Any, used: Any, params: Tree) -> "Categorical":
        if self.n_categories is not None:
            if np.shape(self.n_categories) not in ((), x.shape[-1:]):
                raise ValueError(
                    f"n_categories has {len(self.n_categories)} entries for {x.shape[-1]} columns. Give one each."
                )
            return self
        prob = getattr(params, "prob", None)
        if isinstance(prob, np.ndarray | jax.Array) and not is_traced(prob) and prob.ndim > 1:
            sizes = _sizes_in_use(np.asarray(prob))
        elif not is_traced(x):
            sizes = count_codes(x, used[..., None], "category", axis=(0, 1))
        else:
            raise ValueError("The categories cannot be read from traced data. Pass Categorical(n_categories=...).")
        return dataclasses.replace(self, n_categories=tuple(sizes.tolist()))

    def values(self, params: Tree = None) -> Allowed:
        sizes = np.asarray(self.n_categories) if self.n_categories is not None else _sizes_in_use(params.prob)
        remedy = (
            "Code each column from 0, and declare categories that training lacks with Categorical(n_categories=...)."
        )
        return codes_below(sizes, "codes from 0 up to that column's number of categories, less 1", remedy)

    def log_prob(self, params: Tree, x: Array) -> Array:
        codes = jnp.nan_to_num(x).astype(int)
        chosen = params.prob[:, jnp.arange(x.shape[1]), codes]
        logs = jnp.where(chosen == 0, -jnp.inf, jnp.log(jnp.where(chosen == 0, 1, chosen)))
        return jnp.sum(logs, axis=-1).T + _nan_rows(x)[:, None]

    def summarise(self, x: Array, groups: Groups) -> Counts:
        codes = jnp.arange(np.max(self.n_categories), dtype=x.dtype)
        counts = jax.lax.map(lambda code: groups.sums((x == code).astype(x.dtype)), codes)
        return Counts(jnp.moveaxis(counts, 0, -1) + jnp.sum(_nan_rows(x)), jnp.zeros((), x.dtype))

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        return jax.random.categorical(key, jnp.log(params.prob)[labels])

    def class_constraints(self, class_index: str) -> Mapping[str, Constraint]:
        sizes = self.n_categories if isinstance(self.n_categories, tuple) else ()
        padding = {f"prob[{class_index}{j},{size}:]": fixed() for j, size in enumerate(sizes) if size < max(sizes)}
        return {"prob": simplex(), **padding}

    def class_column_axes(self) -> Mapping[str, tuple[int, ...]]:
        return {"prob": (-2,)}

    def _possible(self, outcomes: Array) -> Any:
        exists = np.arange(outcomes.shape[-1]) < np.reshape(self.n_categories, (-1, 1))
        return jnp.broadcast_to(exists, outcomes.shape).astype(outcomes.dtype)


def _sizes_in_use(prob: Any) -> Any:
    """For each column, one more than the last code that has any probability."""
    positions = np.arange(1, prob.shape[-1] + 1)
    return ((prob != 0) * positions).max(axis=(*range(prob.ndim - 2), -1))


def _nan_rows(x: Array) -> Array:
    """NaN for a row that holds one, and otherwise 0. Indexing would have hidden it."""
    return jnp.where(jnp.isnan(x).any(axis=1), jnp.nan, jnp.zeros((), x.dtype))
