"""What every classifier shares: its data (X, y), and the way from class scores to decisions."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.protocol import Columns
from likelihax.engine.status import FitWarning
from likelihax.support.arrays import as_array, as_matrix, column_names, matrix_shape, warn
from likelihax.support.linalg import matmul
from likelihax.support.trees import Tree, is_traced
from likelihax.support.values import FINITE, Allowed, codes_below

RECODE = "Recode the labels with np.unique(y, return_inverse=True)[1]."


def labels_below(n_classes: int) -> Allowed:
    return codes_below(
        n_classes, "the labels 0 and 1" if n_classes == 2 else f"labels from 0 to {n_classes - 1}", RECODE
    )


class Classifier:
    independent_rows: ClassVar[bool] = True

    def _scores(self, params: Tree, x: Array) -> Array:
        """(n, K): log p(y | x), up to a constant in each row."""
        raise NotImplementedError

    def _n_columns(self, params: Tree) -> int:
        raise NotImplementedError

    def _values(self, params: Tree = None) -> Allowed:
        """What X may hold."""
        return FINITE

    def _why_undefined(self) -> str:
        return "The parameters are not finite; check the fit's status."

    def convert(self, data: Any) -> tuple[Tree, Columns]:
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise ValueError(f"{type(self).__name__} takes its data as the pair (X, y).")
        X, y = data
        rows = getattr(X, "index", None), getattr(y, "index", None)
        if all(hasattr(index, "equals") for index in rows) and len(X) == len(y) and not X.index.equals(y.index):
            raise ValueError(
                "X and y have different pandas indexes, so their rows may not match. "
                "Align them with y.loc[X.index], or pass y.to_numpy() to pair them by position."
            )
        return (as_array(X, "X"), as_array(y, "y")), column_names(X)

    def n_rows(self, data: Tree) -> int:
        X, y = data
        n_rows = matrix_shape(X, "X")[0]
        if len(y.shape) != 1:
            raise ValueError(
                f"y must have shape (n,), with one label for each row, but has shape {y.shape}. Flatten a column with "
                'np.ravel(y); for many responses, use lhx.fit_batch(..., over="data[1]") with one response in each row.'
            )
        if y.shape[0] != n_rows:
            raise ValueError(f"X has {n_rows} rows but y has {y.shape[0]}. Give one label for each row of X.")
        return n_rows

    def _split(self, data: Any, alongside: Tree = None) -> tuple[Array, Array]:
        """X as a matrix, and y, both in floats."""
        (X, y), _ = self.convert(data)
        self.n_rows((X, y))
        x = as_matrix(X, "X", alongside)
        return x, jnp.asarray(y).astype(x.dtype)

    def _inputs(self, params: Tree, X: Any) -> Array:
        """New rows, checked against the parameters."""
        array = as_array(X, "X")
        n_columns = self._n_columns(params)
        if matrix_shape(array, "X")[1] != n_columns:
            raise ValueError(
                f"X has shape {array.shape}, but the model was fitted on {n_columns} columns. "
                f"Pass shape (n, {n_columns}); for a single row, X[None]."
            )
        if not is_traced((array, params)):
            values = self._values(jax.tree.map(np.asarray, params))
            values.require(np.asarray(array).reshape(len(array), n_columns), "X", columns=column_names(X))
        return self._values(params).or_nan(as_matrix(array, "X", params))

    def predict_log_proba(self, params: Tree, X: Any) -> Array:
        """(n, K): log p(y = k | x). A row that has no defined posterior is NaN, with a warning."""
        log_proba = jax.nn.log_softmax(self._scores(params, self._inputs(params, X)), axis=1)
        if not is_traced(log_proba) and (rows := np.flatnonzero(np.isnan(log_proba).any(axis=1))).size:
            count = f"{rows.size} of {len(log_proba)} rows, first at row {rows[0]}"
            warn(f"The posterior is undefined (NaN) for {count}. {self._why_undefined()}", FitWarning)
        return log_proba

    def predict_proba(self, params: Tree, X: Any) -> Array:
        """(n, K): p(y = k | x)."""
        return jnp.exp(self.predict_log_proba(params, X))

    def predict(self, params: Tree, X: Any, loss: Any = None) -> Array:
        """The class c with the least expected loss Σₖ p(k | x)·loss[k, c]; by default the most probable one.

        A row that has no defined posterior gets −1.
        """
        merit = self.predict_log_proba(params, X)
        if loss is not None:
            loss, n_classes = as_array(loss, "loss"), merit.shape[1]
            if loss.shape != (n_classes, n_classes):
                raise ValueError(f"loss[true, chosen] must have shape {(n_classes, n_classes)}, but has {loss.shape}.")
            if not is_traced(loss) and not np.isfinite(loss).all():
                raise ValueError("loss must be finite. To forbid a decision, give it a very large loss.")
            merit = -matmul(jnp.exp(merit), jnp.asarray(loss, merit.dtype))
        return jnp.where(jnp.isnan(merit).any(axis=1), -1, jnp.argmax(merit, axis=1))


def require_single(leaf: Any, ndim: int) -> None:
    if np.ndim(leaf) != ndim:
        raise ValueError(
            "params belongs to a batch of fits. Take one with result[i].params, or map over them with jax.vmap."
        )
