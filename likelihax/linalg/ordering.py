"""From the pattern of a sparse symmetric matrix to its narrowest band, and to colours that recover its entries."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from likelihax.linalg.band import WIDEST_WRITTEN_OUT, Band

MOST_NUMBERS = 2**25  # in a factor. A Hessian of the parameters holds some twenty arrays of that size.
# A call to LAPACK takes as long for a narrower block as for one of this width.
_NARROWEST_FOR_LAPACK = 12


class TooDense(ValueError):
    """The factor would hold more than `MOST_NUMBERS`."""

    def __init__(self, size: int, numbers: float) -> None:
        super().__init__(
            f"These {size:,} latent variables are so closely linked that their factor would hold {numbers:,.0f} "
            f"numbers or more, and the limit is {MOST_NUMBERS:,}. Use fewer, or let each term read only a few: take "
            "the states of a process as the variables and not its steps, and index them in place of a dense product."
        )


def graph_of(size: int, rows: np.ndarray, columns: np.ndarray) -> Any:
    """The symmetric adjacency matrix of these pairs."""
    pairs = np.append(rows, columns), np.append(columns, rows)
    return scipy.sparse.csr_array((np.ones(2 * len(rows), bool), pairs), (size, size))


class _Ordering(NamedTuple):
    """An order of the variables, with the bandwidth that it gives, and how many at its end are the border."""

    order: np.ndarray
    bandwidth: int
    border: int

    @property
    def cost(self) -> int:
        """About the square root of a factorisation's work for each variable."""
        return 2 * self.bandwidth + self.border


def _ordered(graph: Any, in_border: np.ndarray) -> _Ordering:
    """This border last, and the others first: as they are, or by reverse Cuthill–McKee if that narrows the band."""
    others = np.flatnonzero(~in_border)
    inner = graph[others][:, others] if in_border.any() else graph
    rows, columns = inner.nonzero()
    order, bandwidth = np.arange(len(others)), np.abs(rows - columns).max(initial=0)
    if bandwidth > 1:
        ranks = np.argsort(reordered := scipy.sparse.csgraph.reverse_cuthill_mckee(inner, symmetric_mode=True))
        if (new_bandwidth := np.abs(ranks[rows] - ranks[columns]).max()) < bandwidth:
            order, bandwidth = reordered, new_bandwidth
    return _Ordering(np.append(others[order], np.flatnonzero(in_border)), int(bandwidth), int(in_border.sum()))


def band_of(size: int, rows: np.ndarray, columns: np.ndarray, groups: Sequence[np.ndarray] = ()) -> Band:
    """The cheapest band and border for these pairs off the diagonal.

    The border may be the variables with the most neighbours, or one of the `groups`, such as a crossed factor's levels.
    """
    graph = graph_of(size, rows, columns)
    degrees, best = np.diff(graph.indptr), _ordered(graph, np.zeros(size, bool))
    borders = [degrees > size >> halvings for halvings in range(1, size.bit_length())]
    borders = list({int(border.sum()): border for border in borders}.values())
    for border in borders + [np.isin(np.arange(size), group) for group in groups if len(group) < best.cost]:
        if 0 < border.sum() < min(best.cost, size):
            best = min(best, _ordered(graph, border), key=lambda ordering: ordering.cost)
    length, width = size - best.border, max(best.bandwidth, 1)
    if width > WIDEST_WRITTEN_OUT:  # The blocks are widened to leave little padding.
        width = -(-length // max(1, length // max(width, _NARROWEST_FOR_LAPACK)))
    if (numbers := length * (2 * width + best.border) + best.border**2) > MOST_NUMBERS:
        raise TooDense(size, numbers)
    return Band.of(rows, columns, np.argsort(best.order), width, best.border)


def colouring(band: Band) -> tuple[np.ndarray, np.ndarray]:
    """A colour for each variable; and for each entry, its index in the flat (colours, size) matrix-vector products.

    No row of the band meets two columns of one colour, so one product with the sum of a colour's unit vectors shows
    each of those columns' entries apart.
    """
    size, length = band.size, band.length
    is_first = band.places[band.rows] < band.places[band.columns]
    early, late = np.where(is_first, band.rows, band.columns), np.where(is_first, band.columns, band.rows)
    inside = band.places[late] < length
    graph = graph_of(size, early[inside], late[inside])
    period = 2 * (band.places[late] - band.places[early])[inside].max(initial=0) + 1
    # In a band that is nearly full, colours that repeat with this period are about as few as greedy ones.
    is_full = period <= 1.5 * (np.diff(graph.indptr).max() + 1)
    colours = band.places % period if is_full else _greedy_colours(graph)
    in_band = band.places < length
    colours = np.where(in_band, colours, colours[in_band].max() + 1 + band.places - length)
    sources = np.append(colours * np.int64(size) + np.arange(size), colours[late] * np.int64(size) + early)
    return colours.astype(np.int32), sources.astype(np.int32)


def _greedy_colours(graph: Any) -> np.ndarray:
    """Each variable takes the first colour that none within two steps of it has."""
    near = scipy.sparse.tril(graph @ graph + graph, -1, "csr")
    starts, neighbours = near.indptr.tolist(), near.indices.tolist()
    bits: list[int] = []  # each variable's colour, as a power of 2
    for start, end in itertools.pairwise(starts):
        taken = 0
        for neighbour in neighbours[start:end]:
            taken |= bits[neighbour]
        bits.append(~taken & (taken + 1))
    return np.array([bit.bit_length() - 1 for bit in bits])
