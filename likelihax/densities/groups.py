"""Weighted sums of rows by class, from which every family makes its statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.support.execution.control import is_on_host, xp
from likelihax.support.execution.cores import count_cores, workers
from likelihax.support.execution.runs import sum_over_runs
from likelihax.support.inputs.sparse import Matrix, Sparse, add_at, pick
from likelihax.support.numerics.linalg import matmul
from likelihax.support.trees import Tree

_ENTRIES_WORTH_A_PRODUCT = 2**16  # for each class


def ratio(top: Array, bottom: Array, otherwise: Any) -> Array:
    """top / bottom, or `otherwise` for a class with no weight. NaN stays NaN, and derivatives stay finite."""
    return xp.where(bottom == 0, otherwise, top / xp.where(bottom == 0, 1, bottom))


class Groups(NamedTuple):
    """Rows assigned to classes. `absent`, where a method takes it, is 1 for a cell not observed; None if all were."""

    membership: Array  # (n, K): each row's weight in each class
    labels: Array | None = None  # (n,); None if rows are shared between classes

    @classmethod
    def of(cls, labels: Array, weights: Array, n_classes: int) -> "Groups":
        """Each row wholly in the class of its label."""
        return cls(((xp.arange(n_classes)[:, None] == labels) * weights).T, labels)  # NumPy wants the long axis last.

    @property
    def counts(self) -> Array:
        """(K,): the total weight of each class."""
        return xp.sum(self.membership, axis=0)

    @property
    def weights(self) -> Array:
        """(n,): the weight of each row."""
        if self.labels is None:
            return xp.sum(self.membership, axis=1)
        return xp.take_along_axis(self.membership, self.labels[:, None], axis=1)[:, 0]

    def sums(self, values: Matrix) -> Array:
        """(K, d): the weighted sum of each column in each class."""
        if not isinstance(values, Sparse):
            return matmul(self.membership.T, values)
        n_classes, n_columns = self.membership.shape[1], values.shape[1]
        if self.labels is None or n_classes * n_columns > np.iinfo(np.int32).max:
            return self.membership.T @ values
        if is_on_host() and len(values.values) > _ENTRIES_WORTH_A_PRODUCT * n_classes:
            return self._sums_class_by_class(values.by_rows)
        starts, weights = self.labels.astype(np.int32) * n_columns, self.weights

        def visit(table: Array, entries: Array, rows: Array, columns: Array) -> Array:
            return add_at(table, pick(starts, rows) + columns, entries * pick(weights, rows))

        return values.fold(visit, xp.zeros(n_classes * n_columns, weights.dtype)).reshape(n_classes, n_columns)

    def _sums_class_by_class(self, matrix: Any) -> Any:
        """`sums` of a SciPy matrix. One class's sums stay in the cache, where the whole table would not."""

        def of_class(weights: np.ndarray) -> np.ndarray:
            rows = np.flatnonzero(weights)
            return weights[rows] @ matrix[rows]

        with workers(count_cores()) as pool:
            return np.stack(pool.map(of_class, self.membership.T))

    def sums_outside(self, mask: Matrix | None) -> Array:
        """The weight of each class's cells where the mask is 0. It is exactly 0 if there are none."""
        if mask is None:
            return self.counts[:, None]
        if not isinstance(mask, Sparse):
            return self.sums(1 - mask)
        present = self._replace(membership=(self.membership != 0).astype(mask.dtype))
        filled = present.sums(mask) == present.counts[:, None]
        return xp.where(filled, 0, xp.maximum(self.counts[:, None] - self.sums(mask), 0))

    def sums_about(
        self, function: Callable[[Array, Array], Array], x: Array, centres: Array, absent: Array | None
    ) -> Array:
        """(K, d): the sums of function(x, its class's centre) over the observed cells."""
        if self.labels is not None:
            return self.sums(observed(function(x, centres[self.labels]), absent))

        def of_run(x: Array, absent: Array | None, membership: Array) -> Array:
            cells = membership[:, :, None] * observed(function(x[:, None], centres), absent)
            return matmul(xp.ones(len(x), x.dtype), cells.reshape(len(x), -1)).reshape(centres.shape)

        return sum_over_runs(of_run, (x, absent, self.membership), centres.size)

    def _heaviest_rows(self) -> Array:
        """The first row with the greatest weight in each class. On a CPU two scatters beat `argmax` several times."""
        n_rows, n_classes = self.membership.shape
        if self.labels is None or is_on_host():
            return xp.argmax(self.membership, axis=0)
        weights = xp.stop_gradient(self.weights)
        heaviest = weights == jax.ops.segment_max(weights, self.labels, n_classes)[self.labels]
        firsts = xp.full(n_classes, n_rows).at[self.labels].min(xp.where(heaviest, xp.arange(n_rows), n_rows))
        return firsts % n_rows

    def means(self, x: Array, absent: Array | None) -> tuple[Array, Array]:
        """The weight of the observed cells, and their means.

        Measured from an origin within its own class, a constant column is exact and a large offset costs no digits.
        """
        seen = self.sums_outside(absent)
        origin = x[self._heaviest_rows()] if absent is None else ratio(self.sums(observed(x, absent)), seen, 1)
        origin = xp.stop_gradient(origin)
        return seen, origin + ratio(self.sums_about(xp.subtract, x, origin, absent), seen, 0)


def observed(values: Array, absent: Array | None) -> Array:
    """The values, with 0 in the cells that were not observed. Axes for the classes lie between rows and columns."""
    return values if absent is None else xp.where(xp.expand_dims(absent, range(1, values.ndim - 1)) == 1, 0, values)


def merge_statistics(one: Tree, other: Tree) -> Tree:
    """The statistics of two sets of rows together. They are sums, and add, unless their type has a method `merged`."""

    def merges_itself(value: Any) -> bool:
        return hasattr(value, "merged")

    return jax.tree.map(lambda a, b: a.merged(b) if merges_itself(a) else a + b, one, other, is_leaf=merges_itself)


def merge_means(weight: Array, mean: Array, other_weight: Array, other_mean: Array) -> Array:
    """The weighted mean of two means. It is exact if they are equal, or if one has no weight."""
    return xp.where(weight == 0, other_mean, mean + ratio(other_weight, weight + other_weight, 0) * (other_mean - mean))


def weighted_quantiles(values: Array, weights: Array, count: int = 32) -> Array:
    """`count` quantiles, from the middle of each of that many equal parts of the weight."""
    order = xp.argsort(xp.stop_gradient(values))
    totals = xp.cumsum(xp.stop_gradient(weights)[order])
    levels = (xp.arange(count, dtype=totals.dtype) + 0.5) / count
    return xp.stop_gradient(values)[order[xp.searchsorted(totals, levels * totals[-1])]]
