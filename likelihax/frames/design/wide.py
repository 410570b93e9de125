"""A formula's matrix with a factor of so many levels that its dummies stay codes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from likelihax.engine.setup.limits import MOST_BESIDE_A_FACTOR
from likelihax.frames.encoding import MOST_CELLS
from likelihax.support.inputs.arrays import Named
from likelihax.support.trees import Tree

MOST_LEVELS = 100_000


class Entries(NamedTuple):
    """A block of columns in sparse form, with the same number of entries in each row."""

    places: np.ndarray  # (n or 1, m): each entry's column
    values: np.ndarray  # (n, m)
    columns: tuple[str, ...]

    def times(self, other: "Entries") -> "Entries":
        """The interaction: each of its columns times each of the other's, with its own running fastest."""
        places = len(self.columns) * other.places[:, :, None] + self.places[:, None]
        values = other.values[:, :, None] * self.values[:, None]
        names = tuple(f"{one}:{two}" for two in other.columns for one in self.columns)
        count = values.shape[1] * values.shape[2]
        return Entries(places.reshape(len(places), count), values.reshape(len(values), count), names)

    def dense(self) -> np.ndarray:
        """The block as a table. A missing category is NaN in each of its dummies."""
        if self.values.shape[1] == len(self.columns) and np.all(self.places == np.arange(len(self.columns))):
            return self.values
        table = np.zeros((len(self.values), len(self.columns)))
        np.put_along_axis(table, np.broadcast_to(self.places, self.values.shape), self.values, axis=1)
        table[np.isnan(self.values).any(axis=1)] = np.nan
        return table


@dataclasses.dataclass(frozen=True, eq=False)
class Wide(Named):
    """A named matrix whose values are a SciPy sparse array. It becomes dense only if there is room."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not self.has_room:
            raise ValueError(
                f"This needs the dummies as a table of {self.values.shape[0]:,} rows by {len(self.columns):,} columns, "
                f"and the limit is {MOST_CELLS:,} cells. Use a random effect for the factor, or merge its rare levels."
            )
        return np.asarray(self.values.toarray(), dtype)  # type: ignore[attr-defined]

    @property
    def has_room(self) -> bool:
        return self.values.shape[0] * len(self.columns) <= MOST_CELLS

    @classmethod
    def of(cls, blocks: Sequence[Entries], widest: int) -> "Wide":
        """The blocks side by side, with the columns of block number `widest` marked as the factor to eliminate."""
        starts = np.cumsum([0, *(len(block.columns) for block in blocks)])
        values = np.hstack([block.values for block in blocks])
        places = np.hstack(
            [
                np.broadcast_to(block.places + start, block.values.shape)
                for block, start in zip(blocks, starts, strict=False)
            ]
        )
        ends, shape = values.shape[1] * np.arange(len(values) + 1), (len(values), starts[-1])
        matrix = scipy.sparse.csr_array((values.ravel(), places.ravel(), ends), shape)
        matrix.eliminate_zeros()
        names = tuple(name for block in blocks for name in block.columns)
        return cls(matrix, names, (int(starts[widest]), int(starts[widest + 1])))


def widest_of(widths: Sequence[int], per_row: Sequence[int]) -> int | None:
    """The block to eliminate: the widest with one entry in each row. None if too many columns would remain."""
    disjoint = [width * (count == 1) for width, count in zip(widths, per_row, strict=True)]
    return int(np.argmax(disjoint)) if sum(widths) - max(disjoint) <= min(max(disjoint), MOST_BESIDE_A_FACTOR) else None


def require_few_levels(count: int, term: str) -> None:
    if count > MOST_LEVELS:
        raise ValueError(
            f"{term} would make {count:,} columns, and the limit is {MOST_LEVELS:,}. "
            "Leave out any identifier, merge the rare categories, or use a random effect."
        )


def expanded(data: Tree, only_with_room: bool = False) -> Tree:
    """The data with each `Wide` matrix as a dense table. With `only_with_room`, one that is too large stays sparse."""

    def table(leaf: Any) -> Any:
        stays = not isinstance(leaf, Wide) or (only_with_room and not leaf.has_room)
        return leaf if stays else Named(np.asarray(leaf), leaf.columns)

    return jax.tree.map(table, data)
