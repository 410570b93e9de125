"""The conditional maximum-entropy model."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.protocol import ColumnNames
from likelihax.engine.status import Status
from likelihax.models.classifier import ClassifierModel, at_labels, draw_labels
from likelihax.models.supervised import require_single
from likelihax.support.inputs.arrays import as_array, cast_data, column_names, row_weights, working_dtype
from likelihax.support.inputs.by_name import reads_rows, remembers_columns
from likelihax.support.inputs.settings import whole_number
from likelihax.support.numerics.linalg import matmul
from likelihax.support.numerics.special import log_normalise
from likelihax.support.trees import Tree, callable_tree, node, static


@remembers_columns
class MaxEntParams(NamedTuple):
    """One coefficient for each feature."""

    coef: Array


class Expectations(NamedTuple):
    """Each feature's mean at the observed labels, and under the model."""

    empirical: Array
    model: Array


class _Contrasts(NamedTuple):
    values: Array  # (n, K, m): each class's features less those of the row's label
    y: Array


@node
class MaxEnt(ClassifierModel):
    """p(y | x) ∝ exp(coef·features(x, y)), for data (X, y) with labels 0 … n_classes − 1.

    `features` is written in `jax.numpy`. It gets one row of X and one label, and returns a vector. Of all conditional
    distributions under which the features have their empirical means, the fitted one has the most entropy.

    Args:
        features: The function `features(x, y)`.
        n_classes: The number of classes.
        penalty: Added to any that `fit` is given.

    >>> model = lhx.MaxEnt(lambda x, y: jnp.array([y == 0]), n_classes=3)
    >>> data = jnp.zeros(4), [0, 0, 1, 1]
    >>> params = lhx.fit(model, None, data).params
    >>> model.predict_proba(params, [0]).tolist(), model.expectations(params, data).model.tolist()
    ([[0.500, 0.250, 0.250]], [0.500])
    """

    features: Callable[[Array, Array], Any]
    n_classes: int = static()
    _: KW_ONLY
    penalty: Any = None

    concave: ClassVar[bool] = True
    remedies: ClassVar[Mapping[Status, str]] = {
        Status.UNBOUNDED: "The flagged features separate the classes. Drop them, or add penalty=lhx.ridge(1.0).",
        Status.SINGULAR: (
            "A combination of the flagged features is the same for every class. "
            "Drop one, such as one class's indicator, or add penalty=lhx.ridge(1.0)."
        ),
    }

    def __post_init__(self) -> None:
        if not callable(self.features):
            raise ValueError(
                f"features must be one function features(x, y) that returns a vector; got {self.features!r}."
            )
        object.__setattr__(self, "features", callable_tree(self.features))
        object.__setattr__(self, "n_classes", whole_number("n_classes", self.n_classes, 1))

    @reads_rows
    def __call__(self, params: MaxEntParams, data: Any) -> Array:
        """log p(y | x) for each row."""
        contrasts = self.prepare(data, params)
        return at_labels(_log_proba(params, contrasts.values), contrasts.y)

    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> MaxEntParams:
        """Zeros. The likelihood is concave, so `key` changes nothing."""
        values = jax.eval_shape(lambda: self.prepare(data, None).values)
        return MaxEntParams(jnp.zeros(values.shape[-1], values.dtype))

    @reads_rows
    def sample(self, params: MaxEntParams, key: Array, X: Any) -> Array:
        """A label drawn for each row of X; −1 where the probability is NaN."""
        return draw_labels(self.predict_log_proba(params, X), key)

    def _simulated(self, params: MaxEntParams, data: Tree, key: Array) -> Tree:
        return data[0], self.sample(params, key, data[0])

    @reads_rows
    def expectations(self, params: MaxEntParams, data: Any, weights: Any = None) -> Expectations:
        """Each feature's mean over the rows: at their own labels, and under p(y | x). Unpenalised fits equate them."""
        (X, y), _ = self.convert(data)
        self.n_rows((X, y))
        table = self._table(self._inputs(params, X), params)
        observed = jax.vmap(at_labels, (2, None), 1)(table, jnp.asarray(y))
        expected = jnp.sum(jnp.exp(_log_proba(params, table))[:, :, None] * table, axis=1)
        return Expectations(_mean_over_rows(observed, weights), _mean_over_rows(expected, weights))

    @reads_rows
    def entropy(self, params: MaxEntParams, X: Any, weights: Any = None) -> Array:
        """The conditional entropy in nats: the mean over the rows of −Σₖ p(k | x) log p(k | x)."""
        return jnp.sum(_mean_over_rows(jax.scipy.special.entr(self.predict_proba(params, X)), weights))

    def prepare(self, data: Any, alongside: Tree) -> _Contrasts:
        """The data with whatever depends on them alone worked out, once."""
        if isinstance(data, _Contrasts):
            return data
        (X, y), _ = self.convert(data)
        self.n_rows((X, y))
        table, y = self._table(X, alongside), jnp.asarray(y)
        return _Contrasts(table - jax.vmap(at_labels, (2, None), 1)(table, y)[:, None], y)

    def derivatives(self, params: MaxEntParams, data: Tree, weights: Array) -> tuple[Array, Array]:
        """The gradient and the negated Hessian of the summed log-likelihood, over the flat parameters."""
        mean, centred, shares = self._moments(params, data, weights)
        return -matmul(weights, mean), matmul(centred.T * shares, centred)

    def curvatures(self, params: MaxEntParams, data: Tree, weights: Array) -> MaxEntParams:
        """The diagonal of the information, which scales the methods that form no Hessian."""
        _, centred, shares = self._moments(params, data, weights)
        return MaxEntParams(matmul(shares, centred**2))

    def rays(self, params: MaxEntParams, data: Tree, weights: Array) -> tuple[Tree, Tree]:
        """Masks of the entries that can go alone to +∞, and to −∞, without lowering any row's likelihood."""
        values = jnp.where(weights[:, None, None] > 0, self.prepare(data, params).values, 0)
        return MaxEntParams(~jnp.any(values > 0, axis=(0, 1))), MaxEntParams(~jnp.any(values < 0, axis=(0, 1)))

    def _moments(self, params: MaxEntParams, data: Tree, weights: Array) -> tuple[Array, Array, Array]:
        """Each row's expected contrast; and for each row and class, the deviation from that and its weight."""
        values = self.prepare(data, params).values
        proba = jnp.exp(_log_proba(params, values))
        mean = jnp.sum(proba[:, :, None] * values, axis=1)
        return mean, jax.lax.collapse(values - mean[:, None], 0, 2), (weights[:, None] * proba).ravel()

    def _table(self, X: Any, alongside: Tree) -> Array:
        """(n, K, m): the features of each row and class. Integers in X are kept, as `features` may index with them."""
        dtype = working_dtype(X, alongside)

        def vector(x: Array, y: Array) -> Array:
            return feature_vector(self.features(x, y), x, dtype)

        of_row = jax.vmap(vector, (None, 0))
        return jax.vmap(of_row, (0, None))(jnp.asarray(cast_data(X, dtype)), jnp.arange(self.n_classes))

    def _scores(self, params: MaxEntParams, x: Any) -> Array:
        return _log_proba(params, self._table(x, params))

    def _read(self, X: Any) -> tuple[Any, ColumnNames]:
        return as_array(X, "X"), column_names(X)

    def _converted(self, params: Tree, x: Any) -> Any:
        return x

    def _n_columns(self, params: Tree) -> int | None:
        require_single(params.coef, 1)
        return None

    def _why_undefined(self) -> str:
        return "The features of that row or the parameters are not finite."


def feature_vector(returned: Any, x: Array, dtype: Any) -> Array:
    """What a user's feature function returned for `x`, as floats."""
    values = jnp.atleast_1d(jnp.asarray(returned)).astype(dtype)
    if values.ndim != 1:
        raise ValueError(f"features must return a vector, but returned shape {values.shape}. Use .ravel().")
    return jnp.where(jnp.all(jnp.isfinite(x)), values, jnp.nan)  # A comparison would hide a NaN.


def _log_proba(params: MaxEntParams, table: Array) -> Array:
    """(n, K): log p(y = k | x), from the (n, K, m) table of features."""
    coef = jnp.asarray(params.coef, table.dtype)
    if coef.shape != table.shape[-1:]:
        raise ValueError(
            f"features returns {table.shape[-1]} values, but coef has shape {coef.shape}. "
            "Pass X with the columns that the model was fitted on."
        )
    return log_normalise(matmul(table, coef))


def _mean_over_rows(values: Array, weights: Any) -> Array:
    """The weighted mean of each column. A row of weight 0 may hold NaN."""
    weights = row_weights(weights, values)
    return matmul(weights, jnp.where(weights[:, None] == 0, 0, values)) / jnp.sum(weights)
