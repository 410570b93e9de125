"""The groups of `by=`, as the members of a batch."""

import dataclasses
import hashlib
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from likelihax.engine.results.fit import Fit
from likelihax.frames.design import Rows
from likelihax.frames.encoding import MOST_CELLS
from likelihax.support.arrays import Named
from likelihax.support.frames import Column, Frame, require_finite
from likelihax.support.trees import Tree, replaced


def _distinct(keys: Mapping[str, Column]) -> tuple[list[tuple[Any, ...]], np.ndarray]:
    """The combinations of the keys, in order, and each row's."""
    codes = np.column_stack([column.values for column in keys.values()]).astype(int)
    combinations, owners = np.unique(codes, axis=0, return_inverse=True)
    levels = [column.levels or () for column in keys.values()]
    return [tuple(own[code] for own, code in zip(levels, row, strict=True)) for row in combinations], owners.ravel()


@dataclasses.dataclass(frozen=True)
class Grouping:
    names: tuple[str, ...]
    keys: list[tuple[Any, ...]]

    @classmethod
    def of(cls, keys: Mapping[str, Column]) -> "Grouping":
        return cls(tuple(keys), _distinct(keys)[0])

    @property
    def labels(self) -> list[Any]:
        return [key if len(key) > 1 else key[0] for key in self.keys]

    @property
    def columns(self) -> dict[str, Any]:
        return dict(zip(self.names, zip(*self.keys, strict=True), strict=True))

    def marked(self, result: Fit) -> Fit:
        """With a hash of each member's labels, which stays with it through any indexing, and under `jit`."""

        def text(value: Any) -> str:
            return str(math.floor(value) if isinstance(value, numbers.Real) and value % 1 == 0 else value)

        texts = (repr([text(value) for _, value in sorted(zip(self.names, key, strict=True))]) for key in self.keys)
        hashes = b"".join(hashlib.blake2b(own.encode(), digest_size=8).digest() for own in texts)
        return replaced(result, _group=np.frombuffer(hashes, "<u4").reshape(-1, 2))

    def find(self, frame: Frame) -> np.ndarray:
        keys = {name: frame.categories(name) for name in self.names}
        require_finite(keys, "Each row needs its group: fill them in, or drop those rows.")
        return self._members(keys)

    def _members(self, keys: Mapping[str, Column]) -> np.ndarray:
        present, owners = _distinct(keys)
        members = {key: number for number, key in enumerate(self.keys)}
        if unseen := [key for key in present if key not in members]:
            group = ", ".join(f"{name} = {value!r}" for name, value in zip(self.names, unseen[0], strict=True))
            raise ValueError(f"The fit never saw the group {group}. Drop those rows, or fit again with them.")
        return np.array([members[key] for key in present], int)[owners]

    def pad(self, rows: Rows) -> tuple[Tree, np.ndarray]:
        """What `lhx.pad` would make of the groups, without a loop over them."""
        members = self._members(rows.keys)
        counts = np.bincount(members, minlength=len(self.keys))
        width = sum(np.size(np.asarray(leaf)) for leaf in jax.tree.leaves(rows.data)) // len(members)
        if len(counts) * counts.max() * width > max(MOST_CELLS, 2 * len(members) * width):
            raise ValueError(
                f"Filling {len(counts):,} groups to the {counts.max():,} rows of the largest would pass the limit of "
                f"{MOST_CELLS:,} cells. Fit the large groups apart from the small ones."
            )
        steps = np.arange(counts.max())
        within = np.minimum(steps, counts[:, None] - 1)
        taken = np.argsort(members, kind="stable")[(np.cumsum(counts) - counts)[:, None] + within]

        def take(leaf: Any) -> Any:
            return Named(leaf.values[taken], leaf.columns) if isinstance(leaf, Named) else leaf[taken]

        weights = 1.0 if rows.weights is None else rows.weights[taken]
        return jax.tree.map(take, rows.data), (steps < counts[:, None]) * weights
