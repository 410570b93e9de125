"""Turn what users have (lists, frames, integers, booleans) into arrays, or say why that cannot be done."""

import dataclasses
import decimal
import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from likelihax.support.execution.buffers import in_native_dtype
from likelihax.support.execution.control import current_host, xp
from likelihax.support.inputs.sparse import Matrix, entrywise, is_scipy_sparse, is_sparse, sparse
from likelihax.support.trees import Tree, is_array, replaced
from likelihax.support.warning import warn


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "to_numpy")


@dataclasses.dataclass(frozen=True, eq=False)
class Named:
    """An array that lends names to its last axis as a frame does, and may have a batch axis."""

    values: np.ndarray
    columns: tuple[str, ...]
    disjoint: tuple[int, int] | None = None  # as in `Sparse`; the values are then a SciPy matrix

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.values, dtype, copy=copy)


def rows_of(tree: Tree, rows: Any) -> Tree:
    """These rows of each array in a tree. A `Named` array keeps its names."""
    return jax.tree.map(lambda x: replaced(x, values=x.values[rows]) if isinstance(x, Named) else x[rows], tree)


def column_names(value: Any) -> tuple[str, ...] | None:
    """The names of the columns of a frame or a pyarrow table, as text; None for an array."""
    names = value.columns if is_frame(value) or isinstance(value, Named) else getattr(value, "column_names", None)
    return None if names is None else tuple(map(str, names))


def as_array(value: Any, name: str) -> Any:
    """A numeric NumPy or JAX array. Missing cells become NaN, and anything else that is no number is an error."""
    array: Any
    if isinstance(value, jax.Array):
        array = value
    elif is_frame(value):
        columns = list(_as_columns(value, name).values())
        array = np.column_stack(columns) if columns else np.empty((len(value), 0))
    elif _is_any_sparse(value):
        raise ValueError(f"{name} is a sparse matrix, and must be dense here. Convert it with .toarray().")
    elif np.ma.is_masked(value):
        array = value.astype(float).filled(np.nan)
    else:
        try:
            array = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            array = jnp.asarray(value)
        except ValueError as error:
            raise ValueError(
                f"{name} has rows of different lengths. Give every row the same length; "
                "to fit data sets of different sizes in a batch, use lhx.pad."
            ) from error
    if array.dtype.kind in "OUST":
        return _from_objects(np.asarray(value, dtype=object), name)
    if array.dtype.kind in "cmM":
        raise ValueError(f"{name} holds {array.dtype} values. Convert them to real numbers.")
    return array if isinstance(array, jax.Array) else in_native_dtype(array)


def owned(tree: Tree) -> Tree:
    """The tree with copies of its NumPy arrays, so that the user's later edits cannot reach it."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def _is_any_sparse(value: Any) -> bool:
    return is_sparse(value) or is_scipy_sparse(value)


def as_array_or_sparse(value: Any, name: str) -> Any:
    """`as_array`, except that a sparse matrix becomes a `Sparse`."""
    if isinstance(value, Named) and value.disjoint:
        return replaced(sparse(value.values), _disjoint=value.disjoint)
    return sparse(value) if _is_any_sparse(value) else as_array(value, name)


def _as_columns(frame: Any, name: str) -> dict[Any, Any]:
    """A frame as a dict of numeric arrays."""
    labels = list(frame.columns)
    if len(set(labels)) < len(labels):
        repeated = next(label for label in labels if labels.count(label) > 1)
        raise ValueError(f"{name} has two columns called {repeated!r}. Rename or drop one.")
    return {label: as_array(frame[label], f"column {label!r} of {name}") for label in labels}


def _from_objects(cells: np.ndarray, name: str) -> np.ndarray:
    """An array of Python objects as floats, with NaN for None and pandas' NA."""
    values = np.empty(cells.shape)
    for index, cell in np.ndenumerate(cells):
        if cell is None or type(cell).__name__ == "NAType":
            values[index] = np.nan
        elif isinstance(cell, numbers.Real | np.bool_ | decimal.Decimal):
            values[index] = float(cell)
        else:
            shown = f"the text {str(cell)!r}" if isinstance(cell, str) else repr(cell)
            raise ValueError(
                f"{name} holds {shown}{position(index)}, and numbers are needed. Convert numbers stored as text; "
                "code labels and categories as 0, 1, ... with np.unique(values, return_inverse=True); "
                "or leave that to a formula, with lhx.fit_frame."
            )
    return values


def position(index: tuple[Any, ...], columns: tuple[Any, ...] | None = None) -> str:
    """' at row 3, column 1', for an error message."""
    if not index:
        return ""
    if len(index) == 1:
        return f" at row {index[0]}"
    column = repr(columns[index[1]]) if columns else ", ".join(map(str, index[1:]))
    return f" at row {index[0]}, column {column}"


def matrix_shape(array: Any, name: str) -> tuple[int, int]:
    """(n, d), where a vector counts as one column."""
    if len(array.shape) not in (1, 2):
        raise ValueError(
            f"{name} must have shape (n, d), or (n,) for one column, but has shape {array.shape}. "
            "For many data sets at once, use lhx.fit_batch."
        )
    return array.shape[0], array.shape[1] if len(array.shape) == 2 else 1


def with_columns(array: Any, batched: bool = False) -> Any:
    """The array with an axis for its columns: a vector of rows becomes one column."""
    return array if is_sparse(array) or array.ndim > 1 + batched else array[..., None]


def as_matrix(value: Any, name: str, alongside: Tree = None) -> Matrix:
    """An (n, d) matrix of floats, as wide as its own or as those `alongside` it. A sparse one stays sparse."""
    if (host := current_host()) and type(value) is np.ndarray and value.ndim == 2 and value.dtype == host.dtype:
        return xp.asarray(value)  # A fit has converted it already.
    array = as_array_or_sparse(value, name)
    dtype = working_dtype(array, alongside)
    if is_sparse(array):
        return entrywise(lambda values: xp.asarray(cast_data(values, dtype), dtype), array)
    return xp.asarray(cast_data(array, dtype), dtype).reshape(matrix_shape(array, name))


def is_array_like(value: Any) -> bool:
    """Whether this is one array of data, such as a nested list of numbers, and not a container of several."""
    if isinstance(value, list):
        first: Any = value
        while isinstance(first, list) and first:
            first = first[0]
        return isinstance(first, numbers.Number | np.generic)
    return isinstance(value, numbers.Number | range) or hasattr(value, "__array__") or _is_any_sparse(value)


def as_data(data: Tree) -> Tree:
    """The data of a hand-written likelihood: a frame alone is a dict of columns, and one among others is a matrix."""
    if is_frame(data):
        return _as_columns(data, "data")

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, bool) or not is_array_like(leaf):
            return leaf
        if isinstance(leaf, float):
            return leaf  # It has no precision of its own, and takes that of the fit.
        return as_array_or_sparse(leaf, "data" + jax.tree_util.keystr(path))

    return jax.tree.map_with_path(convert, data, is_leaf=is_array_like)


def working_dtype(*trees: Tree) -> np.dtype:
    """The widest float among the arrays, or JAX's default if there is none."""
    floats = [leaf.dtype for leaf in jax.tree.leaves(trees) if _has_own_precision(leaf)]
    widest = np.float64 if not floats or np.float64 in floats else np.float32
    return jax.dtypes.canonicalize_dtype(widest)


def _has_own_precision(leaf: Any) -> bool:
    """Whether this is an array of floats that is not weakly typed."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating) and not getattr(leaf, "weak_type", False)


def as_floats(value: Any, dtype: np.dtype) -> Any:
    """The value as an array of this dtype. A JAX array stays one, and anything else goes to NumPy."""
    if isinstance(value, jax.Array):
        # On a concrete array this must not be staged by a surrounding jit, or it could not be checked.
        with jax.ensure_compile_time_eval():
            return value if value.dtype == dtype and not value.weak_type else value.astype(dtype)
    with np.errstate(over="ignore"):
        return np.asarray(value, dtype)


def cast_data(data: Tree, dtype: np.dtype) -> Tree:
    """The data with floats in the working dtype. Integers may be indices, so they stay integers, wide ones."""
    integer = jax.dtypes.canonicalize_dtype(np.int64)

    def cast(leaf: Any) -> Any:
        if is_sparse(leaf):
            return entrywise(cast, leaf)
        if isinstance(leaf, float):
            return np.asarray(leaf, dtype)
        if not is_array(leaf):
            return leaf
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            if leaf.dtype == np.float64 and dtype != np.float64:
                _warn_of_rounding()
            return as_floats(leaf, dtype)
        if not jnp.issubdtype(leaf.dtype, jnp.integer) or leaf.dtype == integer:
            return leaf
        if isinstance(leaf, jax.Array):
            return leaf if leaf.dtype == np.uint32 else as_floats(leaf, integer)  # uint32 may be a random key
        if leaf.size and max(-int(leaf.min()), int(leaf.max())) > np.iinfo(integer).max:
            return cast(leaf.astype(np.float64))
        return leaf.astype(integer)

    return jax.tree.map(cast, data, is_leaf=is_sparse)


@functools.cache
def _warn_of_rounding() -> None:
    warn(
        "float64 input was rounded to float32, because JAX's 64-bit mode is off. For full precision, unset the "
        "environment variable JAX_ENABLE_X64, and leave JAX's setting jax_enable_x64 on.",
        UserWarning,
    )


def row_weights(weights: Any, x: Any) -> jax.Array:
    """A user's weights, or ones, in the floats of the matrix `x`."""
    array = xp.ones(len(x), x.dtype) if weights is None else xp.asarray(as_array(weights, "weights"), x.dtype)
    if array.shape != (len(x),):
        raise ValueError(f"weights has shape {array.shape}, but there are {len(x)} rows. Give one weight each.")
    return array
