"""Columns of category codes."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from likelihax.densities.base import Natural
from likelihax.densities.counts import Counts, ProbabilityTable
from likelihax.densities.groups import Groups, observed
from likelihax.engine.parameters.constraints import Constraint, fixed, simplex
from likelihax.engine.protocol import AxisLabels
from likelihax.support.execution.control import xp
from likelihax.support.inputs.settings import whole_number
from likelihax.support.inputs.sparse import Sparse
from likelihax.support.inputs.values import Allowed, codes_below, count_codes
from likelihax.support.numerics.special import safe_log
from likelihax.support.trees import Tree, is_traced, node, replaced, static


@node
class Categorical(ProbabilityTable):
    """Independent columns of codes 0, 1, …: log p(x) = Σⱼ log prob[j, xⱼ].

    `prob` is as wide as the widest column, and holds 0 beyond a column's own range.

    Args:
        n_categories: One number, or one for each column. None reads each column's from its largest code.
        missing: Whether NaN marks a missing value.

    >>> lhx.fit(lhx.Categorical(), None, [[0, 0], [2, 1], [1, 1], [2, 1]]).params.prob.tolist()
    [[0.25, 0.25, 0.5], [0.25, 0.75, 0.0]]
    """

    n_categories: Any = static(default=None)

    def __post_init__(self) -> None:
        if self.n_categories is not None:
            sizes = tuple(whole_number("n_categories", size, 1) for size in np.ravel(self.n_categories).tolist())
            object.__setattr__(self, "n_categories", sizes if np.ndim(self.n_categories) else sizes[0])

    def sized(self, x: Any, used: Any, params: Tree) -> Self:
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
        return replaced(self, n_categories=tuple(sizes.tolist()))

    def values(self, params: Tree = None) -> Allowed:
        sizes = np.asarray(self.n_categories) if self.n_categories is not None else _sizes_in_use(params.prob)
        remedy = (
            "Code each column from 0, and declare categories that training lacks with Categorical(n_categories=...)."
        )
        return codes_below(sizes, "codes from 0 up to that column's number of categories, less 1", remedy)

    def log_prob(self, params: Tree, x: Array, absent: Array | None) -> Array:
        logs = safe_log(params.prob)[:, xp.arange(x.shape[1]), xp.nan_to_num(x).astype(int)]
        return xp.sum(observed(logs.swapaxes(0, 1), absent), axis=-1) + _nan_rows(x)[:, None]

    def summarise(self, x: Array, absent: Array | None, groups: Groups) -> Counts:
        counts = groups.sums(self._one_hot(x, absent)).reshape(-1, x.shape[1], np.max(self.n_categories))
        return Counts(counts + xp.sum(_nan_rows(x)), xp.zeros((), x.dtype))

    def embed(self, x: Array, weights: Array) -> Sparse:
        codes = self.values().or_nan(x)
        return self._one_hot(codes, xp.isnan(codes))

    def _one_hot(self, x: Array, absent: Array | None) -> Sparse:
        """(n, d·width): an indicator for each category of each column, all 0 for a missing cell."""
        rows, columns = xp.indices(x.shape, np.int32)
        width = int(np.max(self.n_categories))
        positions = columns * width + xp.nan_to_num(x).astype(np.int32)
        ones = observed(xp.ones_like(x), absent)
        return Sparse(ones.ravel(), rows.ravel(), positions.ravel(), (len(x), x.shape[1] * width))

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        return jax.random.categorical(key, xp.log(params.prob)[labels])

    def class_constraints(self, class_index: str) -> Mapping[str, Constraint]:
        sizes = self.n_categories if isinstance(self.n_categories, tuple) else ()
        # Slices, because a bare number would first be looked up among the columns' names.
        short = [(j, size) for j, size in enumerate(sizes) if size < max(sizes)]
        padding = {f"prob[{class_index}{j}:{j + 1},{size}:]": fixed() for j, size in short}
        return {"prob": simplex(), **padding}

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        """For each parameter with an entry for each column, the labels of its last axes."""
        return {"prob": (columns, None)}

    def n_columns(self, params: Tree) -> int:
        """The number of columns that these parameters describe."""
        return params.prob.shape[-2]

    @property
    def is_linear(self) -> bool:
        return False

    def sufficient(self, params: Tree, x: Array) -> Array:
        """An indicator for each category but a column's first."""
        columns, codes = self._indicators(params)
        return (x[:, columns] == codes).astype(x.dtype) + _nan_rows(x)[:, None]

    def natural(self, params: Tree) -> Natural:
        columns, codes = self._indicators(params)
        logs = xp.log(params.prob)
        return Natural(logs[:, columns, codes] - logs[:, columns, 0], xp.sum(logs[:, :, 0], axis=1))

    def _indicators(self, params: Tree) -> tuple[np.ndarray, np.ndarray]:
        """The column and the code that each entry of `sufficient` stands for."""
        sizes = np.broadcast_to(self.n_categories, self.n_columns(params))
        columns, codes = np.nonzero(np.arange(1, params.prob.shape[-1]) < sizes[:, None])
        return columns, codes + 1

    def _possible(self, outcomes: Array) -> Any:
        exists = np.arange(outcomes.shape[-1]) < np.reshape(self.n_categories, (-1, 1))
        return xp.broadcast_to(exists, outcomes.shape).astype(outcomes.dtype)


def _sizes_in_use(prob: Any) -> Any:
    """For each column, one more than the last code that has any probability."""
    positions = np.arange(1, prob.shape[-1] + 1)
    return ((prob != 0) * positions).max(axis=(*range(prob.ndim - 2), -1))


def _nan_rows(x: Array) -> Array:
    """NaN for a row that holds one, and otherwise 0. Adding it restores the NaN that indexing by the codes loses."""
    return xp.where(xp.isnan(x).any(axis=1), np.nan, xp.zeros((), x.dtype))
