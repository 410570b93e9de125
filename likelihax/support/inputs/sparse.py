"""A sparse matrix as a pytree, and the few operations that treat dense and sparse matrices alike."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import jax
import numpy as np
import scipy
from jax import Array

from likelihax.support.execution.buffers import aligned_copy, in_native_dtype
from likelihax.support.execution.control import is_on_host, with_numpy_body, xp
from likelihax.support.execution.cores import reduce_on_cores
from likelihax.support.numerics.linalg import matmul
from likelihax.support.trees import Tree, node, static

# Entries are visited in runs whose intermediates hold this many numbers, and so stay in the cache.
_RUN = 2**18
_LANES = 4  # partial sums for each row


@node
class Sparse:
    """The stored entries of an (n, d) matrix, sorted by row, with no position twice. `sparse` makes one."""

    values: Any
    rows: Any
    columns: Any
    shape: tuple[int, int] = static()
    _disjoint: tuple[int, int] | None = static(default=None)  # a range of columns, of which no two share a row

    ndim: ClassVar[int] = 2
    __array_ufunc__: ClassVar[None] = None  # NumPy then leaves `array @ X` to `__rmatmul__`.

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def with_values(self, values: Any) -> "Sparse":
        return dataclasses.replace(self, values=values)

    def fold(self, visit: Callable[[Tree, Array, Array, Array], Tree], state: Tree, width: int = 1) -> Tree:
        """`state = visit(state, values, rows, columns)` for each run of entries, which each make `width` numbers."""
        entries = [xp.asarray(part) for part in (self.values, self.rows, self.columns)]
        length = max(_RUN // width, 1)
        n_runs = 0 if is_on_host() else len(entries[0]) // length

        @jax.checkpoint  # A gradient would otherwise keep a copy of every run.
        def advance(state: Tree, start: Array) -> tuple[Tree, None]:
            return visit(state, *(jax.lax.dynamic_slice_in_dim(part, start, length) for part in entries)), None

        if n_runs:
            state = jax.lax.scan(advance, state, length * xp.arange(n_runs))[0]
        return visit(state, *(part[n_runs * length :] for part in entries))

    def sum_by_row(self, term: Callable[[Array, Array], Array], dtype: Any) -> Array:
        """Each row's sum of `term(values, columns)`. Neighbours take turns between sums, so no addition waits."""
        lanes = _LANES if _LANES * len(self) <= min(len(self.values), 2**31 - 1) else 1

        def visit(sums: Array, values: Array, rows: Array, columns: Array) -> Array:
            return add_at(sums, rows * lanes + xp.arange(len(rows), dtype=rows.dtype) % lanes, term(values, columns))

        return self.fold(visit, xp.zeros(len(self) * lanes, dtype)).reshape(len(self), lanes).sum(axis=1)

    @functools.cached_property
    def _both_ways(self) -> tuple[Any, Any]:
        """SciPy's views of the matrix and of its transpose, which take longer to make than a small product does."""
        return (matrix := in_scipy(self)), matrix.T

    @functools.cached_property
    def by_rows(self) -> Any:
        """SciPy's compressed view of a concrete matrix, which shares its entries."""
        starts = np.searchsorted(self.rows, np.arange(len(self) + 1, dtype=self.rows.dtype)).astype(np.int32)
        return scipy.sparse.csr_array((self.values, self.columns, starts), self.shape)

    def _times(self, dense: Any, transposed: bool) -> Array:
        dense = xp.asarray(dense)
        n_out, n_in = self.shape[::-1] if transposed else self.shape
        if dense.ndim not in (1, 2) or len(dense) != n_in:
            raise ValueError(f"A sparse matrix of shape {self.shape} cannot multiply an array of shape {dense.shape}.")

        dtype = xp.result_type(self.values, dense)
        if is_on_host():
            return self._both_ways[transposed] @ dense
        if dense.ndim == 1 and not transposed:
            return self.sum_by_row(lambda values, columns: values * pick(dense, columns), dtype)

        def visit(product: Array, values: Array, rows: Array, columns: Array) -> Array:
            target, source = (columns, rows) if transposed else (rows, columns)
            terms = xp.expand_dims(values, range(1, dense.ndim)) * pick(dense, source)
            return add_at(product, target, terms)

        zeros = xp.zeros((n_out, *dense.shape[1:]), dtype)
        return self.fold(visit, zeros, width=max(1, dense[:1].size))

    def __matmul__(self, dense: Any) -> Array:
        return self._times(dense, transposed=False)

    def __rmatmul__(self, dense: Any) -> Array:
        return self._times(xp.asarray(dense).T, transposed=True).T


Matrix: TypeAlias = Array | Sparse


@with_numpy_body(lambda array, index: array[index])
def pick(array: Array, index: Any) -> Array:
    """`array[index]` for positions that are known to be valid, which saves the checks."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@with_numpy_body(lambda array, index, terms: array + xp.segment_sum(terms, index, len(array)))
def add_at(array: Array, index: Any, terms: Array) -> Array:
    """The array with `terms` added at positions that are known to be valid."""
    return array.at[index].add(terms.astype(array.dtype), mode="promise_in_bounds", wrap_negative_indices=False)


def sparse(X: Any) -> Sparse:
    """A SciPy sparse matrix as a pytree, to pass through `jit`. It has `shape`, `X @ dense` and `dense @ X`.

    `fit` and the predictions convert SciPy matrices themselves. Entries stored twice are added, as SciPy does.

    >>> import scipy.sparse
    >>> X = lhx.sparse(scipy.sparse.csr_array([[0.0, 2.0], [1.0, 0.0]]))
    >>> jax.jit(lambda X: X @ jnp.array([10.0, 1.0]))(X).tolist()
    [2.0, 10.0]
    """
    if isinstance(X, Sparse):
        return X
    if not is_scipy_sparse(X) or X.ndim != 2:
        raise ValueError(f"sparse takes a SciPy sparse matrix with two axes, such as csr_array(X); got {X!r:.60}.")
    if max(*X.shape, X.nnz) >= 2**31:
        raise ValueError(f"A sparse matrix needs under 2³¹ rows, columns and entries; got {X!r:.100}. Split it.")
    if X.dtype.kind == "c":
        raise ValueError(f"The sparse matrix holds {X.dtype} values. Convert them to real numbers.")
    compressed = X.tocsr()
    if not compressed.has_canonical_format:
        compressed = compressed.copy()
        compressed.sum_duplicates()
    rows = np.repeat(np.arange(X.shape[0], dtype=np.int32), np.diff(compressed.indptr))
    values = in_native_dtype(compressed.data)
    floats = values.dtype if values.dtype.kind == "f" else jax.dtypes.canonicalize_dtype(float)
    parts = aligned_copy(values, floats), aligned_copy(rows, np.int32), aligned_copy(compressed.indices, np.int32)
    return Sparse(*parts, (int(X.shape[0]), int(X.shape[1])))


def in_scipy(x: Matrix) -> Any:
    """A concrete matrix as SciPy's `coo_array`."""
    if not isinstance(x, Sparse):
        return scipy.sparse.coo_array(x)
    return scipy.sparse.coo_array((np.asarray(x.values), (np.asarray(x.rows), np.asarray(x.columns))), x.shape)


def with_column(x: Matrix, column: Array) -> Matrix:
    """The matrix with one more column at the end. A sparse one is then unsorted, and good for products alone."""
    if not isinstance(x, Sparse):
        return xp.column_stack([x, column])
    added = column, xp.arange(len(x), dtype=np.int32), xp.full(len(x), x.shape[1], np.int32)
    values, rows, columns = map(xp.concatenate, zip((x.values, x.rows, x.columns), added, strict=True))
    return Sparse(values, rows, columns, (len(x), x.shape[1] + 1))


def is_sparse(value: Any) -> bool:
    return isinstance(value, Sparse)


def is_scipy_sparse(value: Any) -> bool:
    """Whether this is a SciPy sparse matrix. Dense data never pay for importing SciPy's module."""
    return hasattr(value, "tocsr") and scipy.sparse.issparse(value)


def sparse_parts(tree: Tree) -> list[Sparse]:
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=is_sparse) if is_sparse(leaf)]


def entrywise(function: Callable[..., Any], *matrices: Any) -> Any:
    """`function` of the entries of matrices that store the same positions. It must take zeros to zero."""
    if is_sparse(matrices[0]):
        return matrices[0].with_values(function(*(matrix.values for matrix in matrices)))
    return function(*matrices)


def rows_kept(rows: Any, keep: Array) -> Any:
    """The rows, with those not kept replaced by a kept one, or emptied if sparse. A mask would leave 0·NaN."""
    if isinstance(rows, Sparse):
        return rows.with_values(xp.where(pick(xp.asarray(keep), rows.rows), rows.values, 0))
    return xp.where(xp.expand_dims(keep, range(1, rows.ndim)), rows, xp.asarray(rows)[xp.argmax(keep)])


def scale_rows(x: Matrix, factors: Array) -> Matrix:
    return x.with_values(x.values * pick(factors, x.rows)) if isinstance(x, Sparse) else x * factors[:, None]


def product(x: Matrix, dense: Array) -> Array:
    return x @ dense if isinstance(x, Sparse) else matmul(x, dense)


def column_sums(weights: Array, x: Matrix) -> Array:
    return weights @ x if isinstance(x, Sparse) else matmul(weights, x)


def weighted_total(weights: Array, x: Matrix, function: Callable[[Array], Array]) -> Array:
    """Σᵢⱼ weightsᵢ·function(xᵢⱼ), for a function that takes 0 to 0."""
    if not isinstance(x, Sparse):
        return xp.sum(weights[:, None] * function(x))
    if is_on_host():
        return weights @ row_sums(x, function)
    zero = xp.zeros((), x.dtype)
    return x.fold(lambda total, values, rows, _: total + xp.sum(pick(weights, rows) * function(values)), zero)


def row_sums(x: Matrix, function: Callable[[Array], Array] = lambda values: values) -> Array:
    """Σⱼ function(xᵢⱼ), for a function that takes 0 to 0."""
    if not isinstance(x, Sparse):
        return xp.sum(function(x), axis=1)
    if is_on_host():
        return _row_sums_in_numpy(x, function)
    return x.sum_by_row(lambda values, _: function(values), x.dtype)


def _row_sums_in_numpy(x: Sparse, function: Callable[[Array], Array]) -> Any:
    """`row_sums`, in runs of whole rows that the cores share."""
    starts, sums = x.by_rows.indptr, np.zeros(len(x), x.dtype)
    filled = np.flatnonzero(np.diff(starts))
    runs = np.array_split(filled, min(len(filled), 1 + len(x.values) // _RUN)) if len(filled) else []

    def add_up(number: int) -> None:
        firsts = starts[rows := runs[number]]
        sums[rows] = np.add.reduceat(function(x.values[firsts[0] : starts[rows[-1] + 1]]), firsts - firsts[0])

    if runs:
        reduce_on_cores(add_up, lambda *_: None, len(runs))
    return sums
