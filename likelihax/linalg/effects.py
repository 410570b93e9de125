"""Where a regression's random effects lie in one vector, and which of them each row has.

A row has one effect in each *slot*: a column of a random term. The effects of the largest factor come first, and are
independent of each other given the rest. The rest are packed into square bins, so that no two bins share a row.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from jax import Array

from likelihax.support.trees import node, static

MOST_CROSSED = 5000  # effects in one bin, whose matrix is dense
_ONE_BIN_UP_TO = 1.25  # All blocks share a bin if together they are at most this many times the largest.


@node
class Effects:
    """The last entry of a mixed model's data. With `by=`, each array has the batch axis first."""

    z: Array  # (slots, n): the columns
    index: Array  # (slots, n): each row's effects
    weights: Array  # (n,)
    blocks: Array  # (n,): each row's block, which is a set of rows that share no effect with the others
    owners: Array  # (effects,): each effect's block
    sizes: Array  # (blocks,): their summed weights
    first: tuple[int, ...] = static()  # the slots of the largest factor
    n_levels: int = static()  # of that factor
    bin_size: int = static()  # 0 if there is no other factor
    working: Any = None  # (n,): the rows' information, if a restricted likelihood is to hold it fixed

    @property
    def other_slots(self) -> tuple[int, ...]:
        """The slots of the other factors."""
        return tuple(slot for slot in range(self.z.shape[-2]) if slot not in self.first)

    @property
    def n_first(self) -> int:
        """The number of the largest factor's effects."""
        return len(self.first) * self.n_levels


def _numbered(members: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Numbers the distinct pairs (member, code): each row's number; and each pair's member, and rank within that."""
    _, firsts, numbers = np.unique(members * (codes.max() + 1) + codes, return_index=True, return_inverse=True)
    owners = members[firsts]
    return numbers, owners, np.arange(len(owners)) - np.searchsorted(owners, owners)


def _connected(levels: Sequence[np.ndarray]) -> np.ndarray:
    """A number for each row, which is the same for rows that a chain of shared levels joins."""
    if len(levels) == 1:
        return levels[0]
    starts = np.cumsum([0, *(codes.max() + 1 for codes in levels)])
    ends = (
        np.tile(levels[0], len(levels) - 1),
        np.concatenate([codes + start for codes, start in zip(levels, starts, strict=False)][1:]),
    )
    graph = scipy.sparse.coo_array((np.ones(len(ends[0]), bool), ends), (starts[-1], starts[-1]))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1][levels[0]].astype(np.int64)


def _packed(sizes: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, int]:
    """Where each block's effects start, and the size of a bin. A few stray blocks join a large one in its bin."""
    largest, total = int(sizes.max()), int(np.bincount(members, sizes).max())
    bin_size = total if total <= _ONE_BIN_UP_TO * largest else largest
    starts, previous, end = [], -1, 0
    for size, member in zip(sizes.tolist(), members.tolist(), strict=True):
        if member != previous:
            previous, end = member, 0
        # A block that does not fit in what is left of this bin starts the next.
        starts.append(end if end % bin_size + size <= bin_size else end + -end % bin_size)
        end = starts[-1] + size
    return np.array(starts), bin_size


def arrange(
    z: np.ndarray, factors: Sequence[int], codes: dict[str, np.ndarray], weights: np.ndarray, slots: Any = None
) -> Effects:
    """The `Effects` of the columns z, (slots, n), whose grouping factors have these `codes`.

    `factors` has each slot's position among `codes`. For a batch, `slots` is what `Grouping.padded_rows` returns: each
    member's padded rows, and a mask of the real ones.
    """
    taken, real = (np.arange(len(weights))[None], np.ones((1, len(weights)), bool)) if slots is None else slots
    members = np.zeros(len(weights), np.int64)
    members[taken] = np.arange(len(taken))[:, None]
    numbered = [_numbered(members, column) for column in codes.values()]
    widths, counts = np.bincount(factors), [int(ranks.max()) + 1 for _, _, ranks in numbered]
    largest = int(np.argmax(widths * counts))
    blocks, block_members, block_ranks = _numbered(members, _connected([levels for levels, _, _ in numbered]))

    # The largest factor's effects come first, slot after slot.
    first = [slot for slot, factor in enumerate(factors) if factor == largest]
    levels, _, ranks = numbered[largest]
    index = np.zeros(z.shape, np.int64)
    index[first] = ranks[levels] + counts[largest] * np.arange(len(first))[:, None]
    size, bin_size = len(first) * counts[largest], 0

    # The others are numbered within their blocks, and the blocks are packed into bins.
    if other_slots := [slot for slot in range(len(factors)) if slot not in first]:
        places, sizes = {}, np.zeros(len(block_members), np.int64)
        for slot in other_slots:
            levels, owners, ranks = _numbered(blocks, numbered[factors[slot]][0])
            places[slot] = sizes[blocks] + ranks[levels]
            sizes += np.bincount(owners, minlength=len(sizes))
        if sizes.max() > MOST_CROSSED:
            others = " and ".join(name for position, name in enumerate(codes) if position != largest)
            raise ValueError(
                f"Apart from those of {list(codes)[largest]}, {sizes.max():,} random effects of {others} are tied "
                f"together by the rows, and the limit is {MOST_CROSSED:,}. Merge or leave out the rare levels, or drop "
                "a term."
            )
        starts, bin_size = _packed(sizes, block_members)
        index[other_slots] = size + starts[blocks] + np.array([places[slot] for slot in other_slots])
        size += -(-int(np.max(starts + sizes)) // bin_size) * bin_size  # rounded up to whole bins

    owners, totals = np.zeros((len(taken), size), np.int64), np.zeros((len(taken), int(block_ranks.max()) + 1))
    owners[members, index] = block_ranks[blocks]
    totals[block_members, block_ranks] = np.bincount(blocks, weights)
    by_row = (
        z[:, taken].swapaxes(0, 1),
        index[:, taken].swapaxes(0, 1),
        weights[taken] * real,
        block_ranks[blocks][taken],
    )
    arrays: Any = [array if slots is not None else array[0] for array in (*by_row, owners, totals)]
    return Effects(*arrays, first=tuple(first), n_levels=counts[largest], bin_size=bin_size)  # type: ignore[misc]
