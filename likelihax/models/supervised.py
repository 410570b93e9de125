"""What every model of data (X, y) shares: reading the pair, and checking new rows against the parameters."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from likelihax.engine.data.devices import device_of, is_remote, mesh_of, platform_of
from likelihax.engine.hooks import is_in_numpy
from likelihax.engine.protocol import ColumnNames
from likelihax.engine.setup.limits import FEW_NUMBERS
from likelihax.engine.status import FitWarning
from likelihax.support.execution.control import current_host, in_jax, in_numpy, is_on_host, narrowed, on_host, xp
from likelihax.support.execution.tracing import call
from likelihax.support.inputs.alignment import aligned
from likelihax.support.inputs.arrays import (
    as_array,
    as_array_or_sparse,
    as_matrix,
    cast_data,
    column_names,
    matrix_shape,
    with_columns,
    working_dtype,
)
from likelihax.support.inputs.precision import require_spread
from likelihax.support.inputs.sparse import Matrix, sparse_parts
from likelihax.support.inputs.values import FINITE
from likelihax.support.trees import Tree, arrays_of, is_traced, map_arrays
from likelihax.support.warning import warn


class Reader:
    """Reads a matrix X. Models without a y share this much."""

    independent_rows: ClassVar[bool] = True

    def _n_columns(self, params: Tree) -> int | None:
        """The number of columns that the parameters were fitted on, or None if they do not say."""
        raise NotImplementedError

    def _read(self, X: Any) -> tuple[Any, ColumnNames]:
        """X as an array or a sparse matrix, and the names of its columns."""
        return as_array_or_sparse(X, "X"), column_names(X)

    def _check_inputs(self, x: Any, used: Any, columns: ColumnNames, params: Tree = None) -> None:
        """Raise for a value in the used rows that the model cannot take."""
        FINITE.require(x, "X", used, columns)

    def _why_undefined(self) -> str:
        """The likely cause of an undefined posterior, for the warning."""
        return "The parameters are not finite; check the fit's status."

    def _checked(self, params: Tree, X: Any) -> Any:
        """New rows as an array. It raises if their columns or their values do not suit the parameters."""
        array, columns = self._read(X)
        given, n_columns = matrix_shape(array, "X")[1], self._n_columns(params)
        if n_columns not in (None, given):
            raise ValueError(
                f"X has shape {array.shape}, but the model was fitted on {n_columns} columns. "
                f"Pass shape (n, {n_columns}); for a single row, X[None]."
            )
        if not is_on_host() and not is_traced((array, params)) and not _is_sound_on_a_gpu(array):
            if working_dtype(array, params) == np.float32:
                require_spread(array, "X", columns)
            concrete, params = map_arrays(np.asarray, (array, params))
            self._check_inputs(with_columns(concrete), True, columns, params)
        return array

    def _inputs(self, params: Tree, X: Any) -> Any:
        """New rows, checked against the parameters and converted."""
        return self._converted(params, self._checked(params, X))

    def _evaluated(self, method: str, params: Tree, *inputs: Tree) -> Tree:
        """The named method's result for the parameters and new rows: from one program, or for a few rows from NumPy."""
        dtype = working_dtype(inputs, params)
        model = jax.tree.map(lambda leaf: np.asarray(leaf, dtype) if isinstance(leaf, float) else leaf, self)
        given = model, params, *cast_data(inputs, dtype)

        def evaluate(model: Any, *arguments: Tree) -> Tree:
            return call(model, method, *arguments)

        return numpy_if_few(evaluate, *given) if is_in_numpy(model) and not sparse_parts(inputs) else evaluate(*given)

    def _predicted(self, method: str, params: Tree, *inputs: Tree, rows: str = "rows") -> Array:
        """The values of a named method that returns them with a mask of undefined rows, of which this warns."""
        values, undefined = self._evaluated(method, params, *inputs)
        warn_where_undefined(undefined, rows, self._why_undefined())
        return values

    def _converted(self, params: Tree, x: Any) -> Any:
        """Checked rows in the form that the model computes with."""
        return as_matrix(x, "X", params)


def _is_sound_on_a_gpu(array: Any) -> bool:
    """Whether the array is finite and on a GPU. It is then not fetched to be checked, so a bad value gives NaN."""
    return isinstance(array, jax.Array) and platform_of(array) != "cpu" and bool(jax.numpy.isfinite(array).all())


def _is_ready(data: Any) -> bool:
    """Whether this is a NumPy matrix in the host's precision, and a vector as long."""
    if (host := current_host()) is None or type(data) is not tuple or list(map(type, data)) != [np.ndarray] * 2:
        return False
    return data[0].ndim == 2 and data[0].dtype == host.dtype and data[1].shape == data[0].shape[:1]


class Supervised(Reader):
    """A model whose data are the pair (X, y)."""

    def convert(self, data: Any) -> tuple[Tree, ColumnNames]:
        """The user's data as arrays, and the names of the columns."""
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise ValueError(
                f"{type(self).__name__} takes its data as the pair (X, y), as in lhx.fit(model, None, (X, y))."
            )
        X, columns = self._read(data[0])
        return (X, aligned_array(data[0], data[1], "y")), columns

    def n_rows(self, data: Tree) -> int:
        """The number of rows, from the shapes alone. Raises `ValueError` if they do not fit together."""
        return require_one_per_row(data[0], data[1], "y")

    def _split(self, data: Any, alongside: Tree = None) -> tuple[Matrix, Array]:
        """X as a matrix, and y, both in floats."""
        if _is_ready(data):  # Each step of a small fit would spend a fifth on this.
            return data[0], data[1].astype(data[0].dtype)
        (X, y), _ = self.convert(data)
        self.n_rows((X, y))
        x = as_matrix(X, "X", alongside)
        return x, xp.asarray(y).astype(x.dtype)


def numpy_if_few(function: Callable[..., Tree], *trees: Tree, most: float = FEW_NUMBERS) -> Tree:
    """`function(*trees)` as JAX arrays. For a few concrete numbers, NumPy is done long before XLA has compiled."""
    if (
        is_on_host()
        or is_traced(trees)
        or is_remote(trees)
        or mesh_of(trees) is not None
        or sum(array.size for array in arrays_of(trees)) > most
    ):
        return function(*trees)
    with on_host(dtype := working_dtype(trees)):
        result = function(*in_numpy(trees))
    return in_jax(result if dtype == np.float64 else map_arrays(narrowed, result), device_of(trees))


def aligned_array(X: Any, values: Any, name: str) -> Any:
    """Values that go with the rows of X, as an array."""
    return as_array(aligned(X, values, name), name)


def require_one_per_row(X: Any, values: Any, name: str) -> int:
    """The number of rows of X. It raises unless `values` is a vector of that length."""
    n_rows = matrix_shape(X, "X")[0]
    if len(values.shape) != 1:
        raise ValueError(
            f"{name} must have shape (n,), with one value for each row, but has shape {values.shape}. Flatten a column "
            f'with np.ravel({name}); for many responses, use lhx.fit_batch(..., over="data[1]") with one in each row.'
        )
    if values.shape[0] != n_rows:
        raise ValueError(f"X has {n_rows} rows but {name} has {values.shape[0]}. Give one value for each row of X.")
    return n_rows


def warn_where_undefined(undefined: Array, rows: str, why: str) -> None:
    """Warn if a concrete mask marks any of the `rows`, a word such as "sequences", as having no posterior."""
    if not is_on_host() and not is_traced(undefined) and (found := np.flatnonzero(undefined)).size:
        count = f"{found.size} of {len(undefined)} {rows}, first at row {found[0]}"
        warn(f"The posterior is undefined (NaN) for {count}. {why}", FitWarning)


def require_single(leaf: Any, ndim: int) -> None:
    """Raise unless this leaf has the `ndim` axes of a single fit's parameter."""
    if np.ndim(leaf) != ndim:
        raise ValueError(
            "params belongs to a batch of fits. Take one with result[i].params, or map over them with jax.vmap."
        )
