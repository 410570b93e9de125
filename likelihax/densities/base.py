"""What every density shares. A family is written once, for K classes at a time; with K = 1 it is a model of its own."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.constraints import Constraint
from likelihax.engine.penalties import Penalty
from likelihax.engine.protocol import Columns
from likelihax.engine.status import Status
from likelihax.support.arrays import as_array, as_matrix, column_names, matrix_shape
from likelihax.support.linalg import matmul
from likelihax.support.trees import Tree, is_traced
from likelihax.support.values import FINITE, Allowed


class Groups(NamedTuple):
    """Rows assigned to classes."""

    labels: Array  # (n,)
    membership: Array  # (n, K): each row's weight, in its class's column

    @classmethod
    def of(cls, labels: Array, weights: Array, n_classes: int) -> "Groups":
        return cls(labels, jax.nn.one_hot(labels, n_classes, dtype=weights.dtype) * weights[:, None])

    @property
    def counts(self) -> Array:
        return jnp.sum(self.membership, axis=0)

    def sums(self, values: Array) -> Array:
        return matmul(self.membership.T, values)


def ratio(top: Array, bottom: Array, otherwise: Any) -> Array:
    """top / bottom, or `otherwise` for a class with no weight. NaN stays NaN, and derivatives stay finite."""
    return jnp.where(bottom == 0, otherwise, top / jnp.where(bottom == 0, 1, bottom))


def per_class(values: Array, like: Array) -> Array:
    """A vector over the classes, shaped to broadcast against `like`."""
    return jnp.expand_dims(values, range(1, like.ndim))


class Density:
    """A family defines the methods of the first part, in which parameters and statistics have the class axis first."""

    allowed: ClassVar[Allowed] = FINITE
    independent_rows: ClassVar[bool] = True
    collapse_remedy: ClassVar[str] = ""

    def log_prob(self, params: Tree, x: Array) -> Array:
        """(n, K): the log-density of each row under each class."""
        raise NotImplementedError

    def summarise(self, x: Array, groups: Groups) -> Tree:
        """The weighted sufficient statistics of each class."""
        raise NotImplementedError

    def estimate(self, statistics: Tree) -> Tree:
        """The closed form."""
        raise NotImplementedError

    def start(self, statistics: Tree) -> Tree:
        """Parameters strictly inside the constraints, whatever the data."""
        raise NotImplementedError

    def log_total(self, params: Tree, statistics: Tree) -> Array:
        """The weighted sum over the rows of `log_prob` under their own classes."""
        raise NotImplementedError

    def faults(self, params: Tree, statistics: Tree) -> tuple[Tree, Tree]:
        """Masks of the collapsed and of the unidentified entries of `estimate`."""
        raise NotImplementedError

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        """One row for each label."""
        raise NotImplementedError

    def class_constraints(self, class_index: str) -> Mapping[str, Constraint]:
        """`class_index` is ":," where paths need an index for the class axis, and "" where there is none."""
        raise NotImplementedError

    def class_column_axes(self) -> Mapping[str, tuple[int, ...]]:
        """For each leaf, the axes that run over the columns, counted from the end."""
        raise NotImplementedError

    def add_counts(self, statistics: Tree, counts: Tree) -> Tree:
        return statistics

    def class_penalties(self) -> tuple[Penalty, ...]:
        return ()

    def sized(self, x: Any, used: Any, params: Tree) -> "Density":
        """With any size that was left open read from the data, which have a leading batch axis."""
        return self

    def values(self, params: Tree = None) -> Allowed:
        """The values that the data may hold."""
        return self.allowed

    def add_class_axis(self, params: Tree) -> Tree:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], params)

    def drop_class_axis(self, params: Tree) -> Tree:
        return jax.tree.map(lambda leaf: leaf[0], params)

    # The density as a model of unlabelled rows.

    def __call__(self, params: Tree, data: Any) -> Array:
        x = as_matrix(data, "data", params)
        return self.log_prob(self.add_class_axis(params), self.values(params).or_nan(x))[:, 0]

    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> Tree:
        """A start for the iterative methods. The likelihood has one maximum, so `key` changes nothing."""
        x = as_matrix(data, "data")
        model = self.bind(as_array(data, "data")[None], used_rows(weights, len(x)), None)
        return self.drop_class_axis(model.start(model.statistics(x, row_weights(weights, x))))

    def sample(self, params: Tree, key: Array, n: int, **options: Any) -> Array:
        """`n` rows drawn from the density."""
        return self.draw(self.add_class_axis(params), key, jnp.zeros(n, int), **options)

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return self.class_constraints("")

    @property
    def column_axes(self) -> Mapping[str, tuple[int, ...]]:
        return self.class_column_axes()

    @property
    def own_penalties(self) -> tuple[Penalty, ...]:
        return self.class_penalties()

    @property
    def remedies(self) -> Mapping[Status, str]:
        return {Status.UNBOUNDED: f"The data have no spread in some direction. {self.collapse_remedy}"}

    def class_view(self, params: Tree, statistics: Tree) -> tuple[Tree, Tree]:
        """The density's parameters and statistics within a model's, with the class axis."""
        return self.add_class_axis(params), statistics

    def convert(self, data: Any) -> tuple[Tree, Columns]:
        return as_array(data, "data"), column_names(data)

    def n_rows(self, data: Tree) -> int:
        return matrix_shape(data, "data")[0]

    def bind(self, data: Tree, used: Any, params: Tree) -> "Density":
        return self.sized(data if data.ndim == 3 else data[..., None], used, params)

    def check_data(self, data: Tree, used: Any, columns: Columns) -> None:
        self.values().require(data if data.ndim == 2 else data[:, None], "data", used, columns)

    def statistics(self, data: Tree, weights: Array) -> Tree:
        x = self.values().or_nan(as_matrix(data, "data", weights))
        return self.summarise(x, Groups.of(jnp.zeros(len(x), int), weights, 1))

    def closed_form(self, statistics: Tree) -> Tree:
        return self.drop_class_axis(self.estimate(statistics))

    def total(self, params: Tree, statistics: Tree) -> Array:
        return self.log_total(self.add_class_axis(params), statistics)

    def degenerate(self, params: Tree, statistics: Tree) -> tuple[Tree, Tree]:
        collapsed, unidentified = self.faults(self.add_class_axis(params), statistics)
        return self.drop_class_axis(collapsed), self.drop_class_axis(unidentified)


def used_rows(weights: Any, n_rows: int) -> np.ndarray:
    """The mask that `bind` takes, for one data set."""
    return np.ones((1, n_rows), bool) if weights is None or is_traced(weights) else np.asarray(weights)[None] != 0


def row_weights(weights: Any, x: Array) -> Array:
    return jnp.ones(len(x), x.dtype) if weights is None else jnp.asarray(as_array(weights, "weights"), x.dtype)
