"""The groups of `by=`, as the members of a batch."""

import dataclasses
import functools
import hashlib
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from likelihax.engine.results.fit import Fit
from likelihax.frames.design.design import DesignRows
from likelihax.frames.encoding import MOST_CELLS
from likelihax.support.display.group_labels import GroupLabels
from likelihax.support.inputs.arrays import rows_of
from likelihax.support.inputs.frames import Column, Frame, numbered, require_finite
from likelihax.support.trees import Tree, replaced
from likelihax.support.warning import shown, warn

# The cells of padding that a split must save to pay for another compiled program, or for another call in NumPy.
_CELLS_WORTH_A_PROGRAM, _CELLS_WORTH_A_CALL = 2**21, 2**16


def distinct(keys: Mapping[str, Column]) -> tuple[list[tuple[Any, ...]], np.ndarray]:
    """The distinct combinations of the keys' labels, in order; and each row's position among them."""
    owners = numbered(np.column_stack([column.values for column in keys.values()]).astype(np.int64))
    examples = np.empty(owners.max(initial=-1) + 1, int)
    examples[owners] = np.arange(len(owners))
    labels = ([(column.levels or ())[int(code)] for code in column.values[examples]] for column in keys.values())
    return list(zip(*labels, strict=True)), owners


@dataclasses.dataclass(frozen=True, eq=False)
class Grouping(GroupLabels):
    """The groups' labels in sorted order, which is that of the batch's members."""

    @classmethod
    def of(cls, keys: Mapping[str, Column]) -> "Grouping":
        return cls(tuple(keys), distinct(keys)[0])

    @functools.cached_property
    def positions(self) -> dict[tuple[Any, ...], int]:
        """Each group's member, by its labels."""
        return {key: number for number, key in enumerate(self.keys)}

    def marked(self, result: Fit) -> Fit:
        """The fit with a hash of each member's labels, which stays with it through any indexing, and under `jit`."""

        def text(value: Any) -> str:
            return str(math.floor(value) if isinstance(value, numbers.Real) and value % 1 == 0 else value)

        texts = (repr([text(value) for _, value in sorted(zip(self.names, key, strict=True))]) for key in self.keys)
        hashes = b"".join(hashlib.blake2b(label.encode(), digest_size=8).digest() for label in texts)
        return replaced(result, _group=np.frombuffer(hashes, "<u4").reshape(-1, 2))

    def find(self, frame: Frame) -> np.ndarray:
        """The member that each row of the frame belongs to."""
        keys = {name: frame.categories(name) for name in self.names}
        require_finite(keys, "Each row needs its group: fill them in, or drop those rows.")
        return self.members(keys)

    def members(self, keys: Mapping[str, Column]) -> np.ndarray:
        """The member that each row belongs to, given its columns of `by`. Raises for a group that was never fitted."""
        present, owners = distinct(keys)
        if unseen := [key for key in present if key not in self.positions]:
            raise ValueError(
                f"The fit never saw the group {self.described(unseen[0])}. Drop those rows, or fit again with them."
            )
        return np.array([self.positions[key] for key in present], int)[owners]

    def warn_of_emptied(self, frame: Frame) -> None:
        """Warn if the frame has groups that are not among these, because all of their rows were dropped."""
        keys = {name: frame.categories(name) for name in self.names}
        labelled = np.flatnonzero(~np.isnan([column.values for column in keys.values()]).any(axis=0))
        present = distinct({name: column.take(labelled) for name, column in keys.items()})[0]
        if emptied := [self.described(key) for key in present if key not in self.positions]:
            warn(f"Every row has a missing value in the groups {shown(emptied, form=str)}, so they have no fit.")

    def part(self, chosen: np.ndarray) -> "Grouping":
        """The grouping of the `chosen` members alone."""
        return _Part(self.names, [self.keys[member] for member in chosen], chosen)

    def padded_rows(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two arrays (groups, rows of the largest): the row in each place, and whether it is real and not padding."""
        counts = np.bincount(members, minlength=len(self.keys))
        steps = np.arange(counts.max())
        within = np.minimum(steps, counts[:, None] - 1)
        taken = np.argsort(members, kind="stable")[(np.cumsum(counts) - counts)[:, None] + within]
        return taken, steps < counts[:, None]

    def pad(self, rows: DesignRows) -> tuple[Tree, np.ndarray]:
        """The padded data and weights that `lhx.pad` would make of the groups, without a loop over them."""
        members = self.members(rows.keys)
        counts = np.bincount(members, minlength=len(self.keys))
        width = rows.width
        if len(counts) * counts.max() * width > max(MOST_CELLS, 2 * len(members) * width):
            raise ValueError(
                f"Filling {len(counts):,} groups to the {counts.max():,} rows of the largest would pass the limit of "
                f"{MOST_CELLS:,} cells. Fit the large groups apart from the small ones."
            )
        taken, real = self.padded_rows(members)
        return rows_of(rows.data, taken), real * (1.0 if rows.weights is None else rows.weights[taken])


@dataclasses.dataclass(frozen=True, eq=False)
class _Part(Grouping):
    """Some of a grouping's members, which remember their positions in the whole."""

    chosen: np.ndarray

    def position(self, member: Any) -> int:
        return int(self.chosen[member])


def size_classes(cells: np.ndarray, n_in_turn: int = 0) -> list[np.ndarray]:
    """Sets of groups of like sizes, the largest first.

    Each set is compiled for, so they split only where that saves many cells. Up to `n_in_turn` groups are fitted one
    at a time without compiling, and split off sooner.
    """

    def split(order: np.ndarray) -> list[np.ndarray]:
        saved = (cells[order[0]] - cells[order]) * np.arange(len(order), 0, -1)
        cut = int(np.argmax(saved))
        least = _CELLS_WORTH_A_CALL if cut <= n_in_turn else _CELLS_WORTH_A_PROGRAM
        is_worthwhile = saved[cut] > max(least, cells[order].sum() / 2)
        return [*split(order[:cut]), *split(order[cut:])] if is_worthwhile else [np.sort(order)]

    return split(np.argsort(-cells))
