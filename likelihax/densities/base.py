"""The base class of the densities. Each is written for K classes at a time; with K = 1 it is a model of its own."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from likelihax.densities.groups import Groups, merge_statistics, ratio
from likelihax.engine.data.members import with_batch_axis
from likelihax.engine.parameters.constraints import Constraint
from likelihax.engine.parameters.penalties import Penalty, Point
from likelihax.engine.protocol import AxisLabels, ColumnNames
from likelihax.engine.status import Status
from likelihax.support.execution.control import synchronous, xp
from likelihax.support.execution.tracing import call
from likelihax.support.inputs.arrays import (
    as_array_or_sparse,
    as_matrix,
    column_names,
    matrix_shape,
    row_weights,
    with_columns,
)
from likelihax.support.inputs.by_name import reads_rows
from likelihax.support.inputs.sparse import Matrix, Sparse, entrywise, is_sparse
from likelihax.support.inputs.values import FINITE, Allowed
from likelihax.support.trees import Tree, is_array, is_traced, node, replaced, static

WHOLE_ROWS = "whole rows"  # a value of `missing`: each row is either complete or wholly missing


class Natural(NamedTuple):
    """A density as an exponential family: log p(x | k) = coef[k]·T(x) + intercept[k] + a function of x alone."""

    coef: Array
    intercept: Array


@node
class Density:
    """The distribution of a row of data in each of K classes. Parameters and statistics have the class axis first.

    A subclass defines the methods from `log_prob` to `faults`. They get `x` with NaN for a value that is not
    allowed, and with `filler` in each missing cell. `absent` is 1 in those cells, or None without `missing=True`.
    Statistics that are not sums need a method `merged`.

    `lhx.family` is the short way to a density. A subclass adds a closed form, and these names stay in every release:

    >>> import collections
    >>> from likelihax.densities.groups import observed, ratio
    >>> from likelihax.support.trees import node
    >>> @node
    ... class Laplace(Density):
    ...     Params, ranges = collections.namedtuple("Spread", "scale"), {"scale": lhx.positive()}
    ...     def log_prob(self, params, x, absent):
    ...         return -observed(jnp.log(2 * params.scale) + jnp.abs(x[:, None]) / params.scale, absent).sum(axis=-1)
    ...     def summarise(self, x, absent, groups):
    ...         return jnp.broadcast_arrays(groups.sums_outside(absent), groups.sums(jnp.abs(x)))
    ...     def estimate(self, sums):
    ...         return self.Params(ratio(sums[1], sums[0], 1))
    ...     def start(self, sums):
    ...         return self.Params((sums[1] + 1) / (sums[0] + 1))
    ...     def log_total(self, params, sums):
    ...         return -jnp.sum(sums[0] * jnp.log(2 * params.scale) + sums[1] / params.scale)
    ...     def faults(self, params, sums):
    ...         return self.Params(params.scale == 0), self.Params(sums[0] == 0)
    >>> lhx.fit(lhx.NaiveBayes(Laplace()), None, ([1, -3, 4, -8], [0, 0, 1, 1])).params.density.scale.tolist()
    [[2.0], [6.0]]
    """

    _: dataclasses.KW_ONLY
    missing: Any = static(default=False)  # a bool; `sized` makes it WHOLE_ROWS if no row is partly missing
    penalty: Any = None

    Params: ClassVar[Any]  # a named tuple
    ranges: ClassVar[Mapping[str, Constraint]] = {}  # the constraints on its fields
    allowed: ClassVar[Allowed] = FINITE
    filler: ClassVar[float] = 0
    takes_sparse: ClassVar[bool] = False
    independent_rows: ClassVar[bool] = True
    in_numpy = False
    collapse_remedy: ClassVar[str] = ""
    zero_remedy: ClassVar[str] = ""

    def log_prob(self, params: Tree, x: Any, absent: Any) -> Array:
        """(n, K): the log-density of each row under each class."""
        raise NotImplementedError

    def summarise(self, x: Any, absent: Any, groups: Groups) -> Tree:
        """The weighted sufficient statistics of each class."""
        raise NotImplementedError

    def estimate(self, statistics: Tree) -> Tree:
        """The maximum-likelihood parameters of each class, in closed form."""
        raise NotImplementedError

    def start(self, statistics: Tree) -> Tree:
        """Parameters strictly inside the constraints, whatever the data."""
        raise NotImplementedError

    def log_total(self, params: Tree, statistics: Tree) -> Array:
        """The weighted sum over the rows of `log_prob` under their own classes."""
        raise NotImplementedError

    def faults(self, params: Tree, statistics: Tree) -> tuple[Tree, Tree]:
        """Two masks over the entries of `estimate`: those whose spread collapsed to 0, and the unidentified ones."""
        raise NotImplementedError

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        """One row for each label. Only `sample` needs it."""
        raise NotImplementedError(f"{type(self).__name__} defines no draw(), so it cannot be sampled.")

    def natural(self, params: Tree) -> Natural:
        """The natural parameters of each class. Only `twin` needs them."""
        raise NotImplementedError(f"{type(self).__name__} defines no natural(), so it has no twin.")

    def log_total_change(self, params: Tree, statistics: Tree, direction: Tree) -> tuple[Tree, Tree]:
        """The gradient of `log_total`, and its derivative along `direction`. Only a density `in_numpy` needs it."""
        raise NotImplementedError

    # What most densities leave as it is.

    def class_constraints(self, class_index: str) -> Mapping[str, Constraint]:
        """The constraints, by path. `class_index` is ":," where paths need an index for the class axis, else ""."""
        return self.ranges

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        """For each parameter with an entry for each column, the labels of its last axes."""
        return dict.fromkeys(self.Params._fields, (columns,))

    def estimate_beside(self, statistics: Tree, reference: Tree) -> Tree:
        """The closed form, where shrinkage takes its strength and its target from other statistics."""
        return self.estimate(statistics)

    def start_apart(self, statistics: Tree) -> Tree:
        """A start for the components of a mixture, pooled less than `start` so that they stay distinct."""
        return self.start(statistics)

    def embed(self, x: Any, weights: Array) -> Matrix:
        """The rows as points whose distances mean something, for k-means. `x` may hold NaN."""
        if self.takes_sparse:
            return entrywise(lambda counts: xp.sqrt(xp.nan_to_num(counts)), x)
        shares = xp.where(xp.isnan(x), 0, weights[:, None])
        shares = ratio(shares, xp.sum(shares, axis=0), 0)
        centred = xp.nan_to_num(x - xp.sum(shares * xp.nan_to_num(x), axis=0))
        return ratio(centred, xp.sqrt(xp.sum(shares * centred**2, axis=0)), 0)

    @property
    def is_linear(self) -> bool:
        """Whether the T(x) of `natural` is x itself."""
        return True

    def sufficient(self, params: Tree, x: Array) -> Array:
        """(n, m): the sufficient statistic T(x) of each row."""
        return x

    @property
    def insufficient(self) -> str | None:
        """Why the statistics do not determine the likelihood, so that there is no closed form; None if they do."""
        return None

    def n_columns(self, params: Tree) -> int:
        """The number of columns that these parameters describe."""
        return params[0].shape[-1]

    def add_counts(self, statistics: Tree, counts: Tree) -> Tree:
        """The statistics with pseudocounts added. Only a table of probabilities has any use for them."""
        return statistics

    @property
    def shrinkages(self) -> tuple[Any, ...]:
        """The strength of each shrinkage that the density has."""
        return ()

    def shrinkage_penalty(self, params: Tree, statistics: Tree) -> Array:
        """The penalty under which the shrunken closed form is the maximum."""
        return xp.zeros((), jax.tree.leaves(params)[0].dtype)

    def shrinkage_change(self, params: Tree, statistics: Tree, direction: Tree) -> tuple[Tree, Tree]:
        """The gradient of `shrinkage_penalty`, and its derivative along `direction`."""
        zeros = jax.tree.map(xp.zeros_like, params)
        return zeros, zeros

    def sized(self, x: Any, used: Any, params: Tree) -> Self:
        """A copy whose open settings are read from the data, which have a leading batch axis, or from `params`."""
        if self.insufficient and not is_traced(x):
            is_missing = np.isnan(x.values) if is_sparse(x) else np.isnan(x) & used[..., None]
            if not is_missing.any():
                return replaced(self, missing=False)
            if not is_sparse(x) and np.array_equal(is_missing.any(axis=-1), is_missing.all(axis=-1)):
                return replaced(self, missing=WHOLE_ROWS)
        return self

    def values(self, params: Tree = None) -> Allowed:
        """The values that the data may hold."""
        return self.allowed

    def add_class_axis(self, params: Tree) -> Tree:
        """One density's parameters with a leading axis for a single class."""
        return jax.tree.map(lambda leaf: xp.asarray(leaf)[None], params)

    def drop_class_axis(self, params: Tree) -> Tree:
        """The parameters of a single class, without their leading axis."""
        return jax.tree.map(lambda leaf: leaf[0], params)

    # What the models call, with data as they came.

    def allowing_missing(self) -> Self:
        """The same density, with NaN read as a missing value."""
        return replaced(self, missing=True)

    def read(self, X: Any, name: str) -> tuple[Any, ColumnNames]:
        """X as an array or a sparse matrix, and the names of its columns."""
        matrix = as_array_or_sparse(X, name)
        if is_sparse(matrix) and not self.takes_sparse:
            raise ValueError(
                f"{name} is a sparse matrix, and {type(self).__name__} needs a dense one. Convert it with .toarray(), "
                "or use Bernoulli, Multinomial or Poisson, which keep it sparse."
            )
        return matrix, column_names(X)

    def check_values(self, x: Any, name: str, used: Any, columns: tuple[Any, ...] | None, params: Tree = None) -> None:
        """Raise an error that names the first value, in the used rows, that the density does not allow."""
        strict = self.values(params)
        lenient = strict._replace(contains=lambda cells: strict.contains(cells) | (cells != cells))
        hint = " If it is a value that was not observed, give the model missing=True."
        (lenient if self.missing else strict._replace(nan_remedy=hint)).require(x, name, used, columns)

    def _cells(self, x: Matrix, params: Tree = None) -> tuple[Matrix, Matrix | None]:
        """The `x` and `absent` that `log_prob` and `summarise` take, from data in which NaN marks a missing value."""
        checked = self.values(params).or_nan(x)
        if not self.missing:
            return checked, None
        absent = entrywise(lambda cells: xp.isnan(cells).astype(cells.dtype), x)
        return entrywise(lambda cells, is_absent: xp.where(is_absent == 1, self.filler, cells), checked, absent), absent

    def class_log_prob(self, params: Tree, x: Matrix) -> Array:
        """(n, K): `log_prob` of data that may hold missing or disallowed values."""
        return self.log_prob(params, *self._cells(x, params))

    def class_log_odds(self, params: Tree, x: Matrix) -> Array:
        """`class_log_prob` up to a constant in each row, for a posterior."""
        return self.class_log_prob(params, x)

    def class_statistics(self, x: Matrix, groups: Groups) -> Tree:
        """`summarise` of data that may hold missing or disallowed values."""
        if not isinstance(x, Sparse) or self.missing:
            return self.summarise(*self._cells(x), groups)
        # A checked copy of the entries would cost more than the statistics do, so a bad one spoils these instead.
        is_valid = self.values().holds_in(x)
        return jax.tree.map(lambda part: xp.where(is_valid, part, np.nan), self.summarise(x, None, groups))

    def class_sufficient(self, params: Tree, x: Array) -> Array:
        """The sufficient statistics of each row, with NaN for a value that is not allowed."""
        return self.sufficient(params, self.values(params).or_nan(x))

    # The density as a model of unlabelled rows. `engine/protocol.py` describes these hooks.

    @reads_rows
    def __call__(self, params: Tree, data: Any) -> Array:
        """The log-density of each row."""
        x = as_matrix(self.convert(data)[0], "data", params)
        return self.class_log_prob(self.add_class_axis(params), x)[:, 0]

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> Tree:
        """Starting values for the iterative methods. The likelihood has one maximum, so `key` changes nothing.

        >>> lhx.Poisson().init([1, 0, 4, 3]).rate.tolist()
        [2.0]
        """
        data = self.convert(data)[0]
        x = as_matrix(data, "data")
        model = self.bind(with_batch_axis(data), used_rows(weights, len(x)), None)
        return self.drop_class_axis(model.start(model.statistics(x, row_weights(weights, x))))

    @synchronous
    def sample(self, params: Tree, key: Array, n: int, **options: Any) -> Array:
        """`n` rows drawn from the density, as an (n, d) array.

        >>> params = lhx.fit(lhx.Poisson(), None, [1, 0, 4, 3]).params
        >>> lhx.Poisson().sample(params, jax.random.key(0), 5).shape
        (5, 1)
        """
        return self.draw(self.add_class_axis(params), key, xp.zeros(n, int), **options)

    def _simulated(self, params: Tree, data: Tree, key: Array) -> Array:
        """A data set like `data`, drawn under `params`."""
        return self._drawn_like(self.add_class_axis(params), key, xp.zeros(data.shape[0], int), data)

    def _drawn_like(self, params: Tree, key: Array, labels: Array, x: Any) -> Array:
        """A row for each label, with the shape and the missing cells of x, and any totals that are taken as given."""
        if not is_array(x):
            raise ValueError("simulate=True draws dense rows, and these are sparse. Pass X.toarray(), or a function.")
        drawn = self._draw_given(params, key, labels, as_matrix(x, "data")).reshape(x.shape)
        return xp.where(xp.isnan(x), np.nan, drawn)

    def _draw_given(self, params: Tree, key: Array, labels: Array, x: Any) -> Array:
        """`draw`, conditional on whatever of x the density does not model, such as a multinomial's totals."""
        return self.draw(params, key, labels)

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """The constraint on each parameter, by its path."""
        return self.class_constraints("")

    @property
    def own_penalties(self) -> tuple[Penalty, ...]:
        """The penalties that are part of the model, and that its closed form honours."""
        return (Shrinkage(self),) if self.shrinkages else ()

    @property
    def remedies(self) -> Mapping[Status, str]:
        """This model's advice for each `Status`, in place of the general one."""
        return {Status.UNBOUNDED: f"The data have no spread in some direction. {self.collapse_remedy}"}

    def class_view(self, params: Tree, statistics: Tree) -> tuple[Tree, Tree]:
        """The density's parameters and statistics within a model's, with the class axis."""
        return self.add_class_axis(params), statistics

    def convert(self, data: Any) -> tuple[Tree, ColumnNames]:
        """The user's data as arrays, and the names of the columns."""
        return self.read(data, "data")

    def n_rows(self, data: Tree) -> int:
        """The number of rows, from the shapes alone. Raises `ValueError` if they do not fit together."""
        return matrix_shape(data, "data")[0]

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        """The model with any sizes that were left open filled in from the data or the start."""
        return self.sized(with_columns(data, batched=True), used, params)

    def check_data(self, data: Tree, used: Any, columns: ColumnNames) -> None:
        """Raise `ValueError` for a bad value in the rows that are `used`."""
        self.check_values(with_columns(data), "data", used, columns)

    def statistics(self, data: Tree, weights: Array) -> Tree:
        """The weighted sufficient statistics of the rows."""
        x = as_matrix(data, "data", weights)
        return self.class_statistics(x, Groups.of(xp.zeros(len(x), int), weights, 1))

    merge = staticmethod(merge_statistics)

    def closed_form(self, statistics: Tree) -> Tree:
        """The parameters that maximise the likelihood, given its sufficient statistics."""
        return self.drop_class_axis(self.estimate(statistics))

    def total(self, params: Tree, statistics: Tree) -> Array:
        """The summed log-likelihood, from the sufficient statistics alone."""
        return self.log_total(self.add_class_axis(params), statistics)

    def total_change(self, params: Tree, statistics: Tree, direction: Tree) -> tuple[Tree, Tree]:
        """The gradient of `total`, and that gradient's derivative along `direction`."""
        gradient, change = self.log_total_change(
            self.add_class_axis(params), statistics, self.add_class_axis(direction)
        )
        return self.drop_class_axis(gradient), self.drop_class_axis(change)

    def degenerate(self, params: Tree, statistics: Tree) -> tuple[Tree, Tree]:
        """Masks of the entries that have collapsed, and of those that the data do not identify."""
        collapsed, unidentified = self.faults(self.add_class_axis(params), statistics)
        return self.drop_class_axis(collapsed), self.drop_class_axis(unidentified)


@dataclasses.dataclass(frozen=True)
class Shrinkage(Penalty):
    """A density's `shrinkage_penalty`, as a penalty for the engine."""

    density: Density

    def value(self, point: Point) -> Array:
        return call(self.density, "shrinkage_penalty", *point.model.class_view(point.params, point.statistics))

    def products(self, point: Point, directions: Array) -> tuple[Array, Array]:
        layout, zeros = point.transform.layout, xp.zeros_like(point.theta)
        if self.is_zero:
            return zeros, 0 * directions

        def density_part(tree: Tree) -> Tree:
            return point.model.class_view(tree, point.statistics)[0]

        params, statistics = point.model.class_view(point.params, point.statistics)
        positions = density_part(layout.unravel(np.arange(layout.size)))  # in the flat parameters

        def change(direction: Tree) -> tuple[Tree, Tree]:
            derivatives = self.density.shrinkage_change(params, statistics, density_part(direction))
            return tuple(xp.put(zeros, layout.ravel(positions), layout.ravel(part)) for part in derivatives)

        return layout.products_of(change, point.theta)(directions)

    @property
    def is_zero(self) -> Any:
        return sum(self.density.shrinkages) == 0

    def has_effect(self, point: Point) -> Any:
        return xp.logical_not(self.is_zero)


def used_rows(weights: Any, n_rows: int) -> np.ndarray:
    """(1, n): whether each row has any weight. This is the mask that `bind` takes, for one data set."""
    return np.ones((1, n_rows), bool) if weights is None or is_traced(weights) else np.asarray(weights)[None] != 0
