"""Sparse matrices that tie the largest factor's effects to the rest, given as (first slots, other slots, n) entries.

Entries at the same place add up. Each of the first effects is tied within one bin, so a product with the bins' square
matrices needs only the column within that bin.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from jax import Array

from likelihax.models.mixed.by_row import summed
from likelihax.models.mixed.effects import Effects
from likelihax.support.control import is_on_host, xp

_NUMBERS_AT_ONCE, _MOST_PAIRS = 2**20, 2**24


class Ties:
    """For XLA, which has no sparse products. It holds a bin's width of numbers for each entry."""

    def __init__(self, effects: Effects) -> None:
        self.size, self.n_first = effects.bin_size, effects.n_first
        self.n_rest = len(effects.owners) - self.n_first
        self.places = effects.index[np.array(effects.rest)] - self.n_first
        self.rows, self.columns = xp.broadcast_arrays(effects.index[np.array(effects.first)][:, None], self.places)
        self._cells = self.places[:, None] * self.size + self.places % self.size

    def binned(self, rest: Array) -> Array:
        """(bins, size, size), from each row's matrix over its other slots."""
        return summed(rest, self._cells, self.n_rest * self.size).reshape(-1, self.size, self.size)

    def taken(self, bins: Array) -> Array:
        return bins.ravel()[self._cells]

    def gram(self, left: Array, right: Array) -> Array:
        """left'·right, in bins."""
        dense = summed(right, self.rows * self.size + self.columns % self.size, self.n_first * self.size)
        products = left[..., None] * dense.reshape(-1, self.size)[self.rows]
        return (
            xp.zeros((self.n_rest, self.size), left.dtype)
            .at[self.columns]
            .add(products)
            .reshape(-1, self.size, self.size)
        )

    def multiplier(self, bins: Array) -> Callable[[Array], Array]:
        """From a matrix of ties to its product with these, at its own entries."""

        def multiply(left: Array) -> Array:
            products = left[..., None] * bins.reshape(-1, self.size)[self.columns]
            dense = xp.zeros((self.n_first, self.size), left.dtype).at[self.rows].add(products)
            return dense[self.rows, self.columns % self.size]

        return multiply


class SparseTies(Ties):
    """For the host."""

    def __init__(self, effects: Effects) -> None:
        super().__init__(effects)
        cells, self._cell_of = np.unique(self.rows * self.n_rest + self.columns, return_inverse=True)
        self._rows, self._columns = np.divmod(cells, self.n_rest)
        self._starts = np.searchsorted(self._rows, np.arange(self.n_first + 1))
        self._within = self._columns % self.size

    def _of_cells(self, entries: Any) -> Any:
        return summed(entries, self._cell_of.reshape(entries.shape), len(self._rows))

    def _matrix(self, entries: Any, columns: np.ndarray, width: int) -> Any:
        return scipy.sparse.csr_array((self._of_cells(entries), columns, self._starts), (self.n_first, width))

    def gram(self, left: Array, right: Array) -> Array:
        products = self._matrix(left, self._columns, self.n_rest).T @ self._matrix(right, self._within, self.size)
        return products.toarray().reshape(-1, self.size, self.size)

    def multiplier(self, bins: Array) -> Callable[[Array], Array]:
        if self._pairs is None:
            return functools.partial(self._through_dense_rows, bins.reshape(-1, self.size))
        partners, starts, places = self._pairs
        matrix = scipy.sparse.csr_array((bins.ravel()[places], partners, starts), (len(self._rows),) * 2)
        return lambda left: (matrix @ self._of_cells(left))[self._cell_of].reshape(left.shape)

    @functools.cached_property
    def _pairs(self) -> Any:
        """For each cell, those in its row. They are far fewer than the dense rows' numbers, unless those are full."""
        counts = np.diff(self._starts)[self._rows]
        if counts.sum() > min(_MOST_PAIRS, len(counts) * self.size / 4):
            return None
        starts = np.append(0, np.cumsum(counts))
        partners = np.arange(starts[-1]) + np.repeat(self._starts[self._rows] - starts[:-1], counts)
        places = np.repeat(self._columns * self.size, counts) + self._within[partners]
        return partners.astype(np.int32), starts.astype(np.int32), places

    def _through_dense_rows(self, stacked: Any, left: Any) -> Any:
        matrix, step, found = self._matrix(left, self._columns, self.n_rest), _NUMBERS_AT_ONCE // self.size, []
        for start in range(0, self.n_first, step):
            cells = slice(self._starts[start], self._starts[min(start + step, self.n_first)])
            found.append((matrix[start : start + step] @ stacked)[self._rows[cells] - start, self._within[cells]])
        return np.concatenate(found)[self._cell_of].reshape(left.shape)


def ties_of(effects: Effects) -> Ties:
    return SparseTies(effects) if is_on_host() else Ties(effects)
