"""The sparse block between the largest factor's effects and the rest, given as (first slots, other slots, n) entries.

Entries at the same place add up. Each of the first effects meets only one bin, so a product with the bins' square
matrices needs only the column within that bin.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from jax import Array

from likelihax.linalg.by_row import summed
from likelihax.linalg.effects import Effects
from likelihax.support.execution.control import is_on_host, xp

_NUMBERS_AT_ONCE = 2**20  # in a dense product with the bins
_MOST_PAIRS = 2**24  # of cells, that are listed
# A dense product does about this many multiplications in the time that a sparse one takes for one.
_DENSE_SPEED = 20


class Products(NamedTuple):
    """The two products that are needed with one such matrix, F."""

    gram: Callable[[Array], Array]  # from B to B'F, in bins
    times: Callable[[Array], Array]  # from bins S, which are symmetric, to FS at F's own entries


class CrossBlock:
    """Where the entries lie, and their products for XLA.

    XLA has no sparse products, so this holds a bin's width of numbers for each entry.
    """

    def __init__(self, effects: Effects) -> None:
        self.size, self.n_first = effects.bin_size, effects.n_first
        self.n_others = len(effects.owners) - self.n_first
        self.places = (
            effects.index[np.array(effects.other_slots)] - self.n_first
        )  # (other slots, n): among the other effects
        self.rows, self.columns = xp.broadcast_arrays(effects.index[np.array(effects.first)][:, None], self.places)
        self._in_bins = self.places[:, None] * self.size + self.places % self.size

    def binned(self, matrices: Array) -> Array:
        """(bins, size, size), from each row's matrix over its other slots."""
        return self._as_bins(summed(matrices, self._in_bins, self.n_others * self.size))

    def taken(self, bins: Array) -> Array:
        """(other slots, other slots, n): the bins' entries at each row's effects."""
        return bins.ravel()[self._in_bins]

    def products(self, entries: Array) -> Products:
        """The products with the matrix that has these entries."""
        size, within = self.size, self.columns % self.size

        def gram(left: Array) -> Array:
            dense = xp.zeros((self.n_first, size), left.dtype).at[self.rows, within].add(entries)
            added = left[..., None] * dense[self.rows]
            return self._as_bins(xp.zeros((self.n_others, size), left.dtype).at[self.columns].add(added))

        def times(bins: Array) -> Array:
            added = entries[..., None] * bins.reshape(-1, size)[self.columns]
            return xp.zeros((self.n_first, size), bins.dtype).at[self.rows].add(added)[self.rows, within]

        return Products(gram, times)

    def _as_bins(self, numbers: Any) -> Array:
        return numbers.reshape(-1, self.size, self.size)


class SparseCrossBlock(CrossBlock):
    """The products for the host, by SciPy or BLAS. A *cell* is a place that has entries.

    The pairs of cells that share a matrix row are listed once, unless they are too many.
    """

    def __init__(self, effects: Effects) -> None:
        super().__init__(effects)
        self._in_table = self.rows.astype(np.int64) * self.n_others + self.columns
        cells, self._cell_of = np.unique(self._in_table, return_inverse=True)
        self._rows, self._columns = np.divmod(cells, self.n_others)
        self._starts = np.searchsorted(self._rows, np.arange(self.n_first + 1))  # of each matrix row's cells
        self._within = self._columns % self.size  # each cell's column within its bin
        self._pairs = None
        counts = np.diff(self._starts)[self._rows]  # each cell's partners
        self._is_dense = self.n_first * self.n_others * self.size <= _DENSE_SPEED * counts.sum()
        if self._is_dense:
            self._in_its_bin = self.rows * self.size + self.columns % self.size
        elif counts.sum() <= _MOST_PAIRS:
            starts = np.append(0, np.cumsum(counts))
            partners = np.arange(starts[-1]) + np.repeat(self._starts[self._rows] - starts[:-1], counts)
            places = np.repeat(self._columns * self.size, counts) + self._within[partners]
            kind = np.int32 if self.n_others * self.size < 2**31 else np.int64
            self._pairs = partners, places.astype(kind), starts.astype(kind)

    def products(self, entries: Array) -> Products:
        if self._is_dense:
            return self._as_tables(entries)
        if self._pairs is None:
            return self._row_by_row(entries)
        partners, places, starts = self._pairs
        shape = len(self._rows), self.n_others * self.size
        pairs = scipy.sparse.csr_array((self._of_cells(entries)[partners], places, starts), shape)
        return Products(
            lambda left: self._as_bins(pairs.T @ self._of_cells(left)),
            lambda bins: (pairs @ bins.ravel())[self._cell_of].reshape(entries.shape),
        )

    def _as_tables(self, entries: Array) -> Products:
        """The products by dense tables and BLAS, for factors that are crossed almost completely."""

        def table(entries: Array) -> Any:
            return summed(entries, self._in_table, self.n_first * self.n_others).reshape(self.n_first, self.n_others)

        whole = table(entries)
        within = whole.reshape(self.n_first, -1, self.size).sum(axis=1)
        return Products(
            lambda left: self._as_bins(table(left).T @ within),
            lambda bins: (whole @ bins.reshape(-1, self.size)).ravel()[self._in_its_bin],
        )

    def _row_by_row(self, entries: Array) -> Products:
        """The products by sparse matrices, where the pairs of cells are too many to list."""

        def matrix(entries: Array, columns: np.ndarray, width: int) -> Any:
            return scipy.sparse.csr_array((self._of_cells(entries), columns, self._starts), (self.n_first, width))

        def gram(left: Array) -> Array:
            found = matrix(left, self._columns, self.n_others).T @ matrix(entries, self._within, self.size)
            return self._as_bins(found.toarray())

        def times(bins: Array) -> Any:
            whole = matrix(entries, self._columns, self.n_others)
            step, found = _NUMBERS_AT_ONCE // self.size, []
            for start in range(0, self.n_first, step):
                cells = slice(self._starts[start], self._starts[min(start + step, self.n_first)])
                dense = whole[start : start + step] @ bins.reshape(-1, self.size)
                found.append(dense[self._rows[cells] - start, self._within[cells]])
            return np.concatenate(found)[self._cell_of].reshape(entries.shape)

        return Products(gram, times)

    def _of_cells(self, entries: Any) -> Any:
        """The sum of the entries in each cell."""
        return summed(entries, self._cell_of.reshape(entries.shape), len(self._rows))


def cross_block_of(effects: Effects) -> CrossBlock | None:
    """The `SparseCrossBlock` that the host keeps while it fits; None under XLA, which makes its own."""
    return SparseCrossBlock(effects) if is_on_host() and effects.bin_size else None
