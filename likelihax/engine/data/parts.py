"""A log-likelihood in parts: a dict or tuple of terms, each with rows of its own or with none.

To the rest of the engine the parts are one vector of terms, in which a scalar part has a single entry.
"""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.engine.data.members import Batched, unmarked
from likelihax.engine.parameters.layout import path_of
from likelihax.support.execution.control import xp
from likelihax.support.inputs.arrays import is_array_like
from likelihax.support.trees import Tree, is_traced


def joined(terms: Tree) -> Array:
    """What a log-likelihood returned, as one vector."""
    if hasattr(terms, "ndim"):
        return xp.atleast_1d(terms)
    return xp.concatenate(list(map(xp.atleast_1d, jax.tree.leaves(terms))))


class Parts(NamedTuple):
    """The name and the number of terms of each part."""

    names: tuple[str, ...]
    lengths: tuple[int | None, ...]  # None for a scalar: a measurement that belongs to no row

    @classmethod
    def of(cls, terms: Tree) -> "Parts":
        keyed = jax.tree.leaves_with_path(terms)
        return cls(
            tuple(path_of(keys, "") for keys, _ in keyed),
            tuple(leaf.shape[0] if leaf.ndim else None for _, leaf in keyed),
        )

    @property
    def sizes(self) -> list[int]:
        return [1 if length is None else length for length in self.lengths]

    @property
    def spans(self) -> list[slice]:
        """Where each part lies in the joined vector."""
        return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(self.sizes, initial=0))))

    @property
    def are_rows(self) -> np.ndarray:
        """For each term, whether it belongs to a row, and not to a scalar part."""
        return np.repeat([length is not None for length in self.lengths], self.sizes)

    def term_at(self, position: int) -> str:
        """The term at this position of the joined vector, in words for an error message."""
        name, length, span = next(part for part in zip(*self, self.spans, strict=True) if position < part[2].stop)
        return f"The part {name}" if length is None else f"Row {position - span.start} of the part {name}"

    def by_name(self, given: Tree, what: str) -> list[Any]:
        """For each part, what a tree of the same structure holds for it, or None."""
        keyed = jax.tree.leaves_with_path(given, is_leaf=lambda part: isinstance(part, list) or is_array_like(part))
        found = {path_of(keys, ""): leaf for keys, leaf in keyed}
        if not found.keys() <= set(self.names):
            raise ValueError(
                f"loglik returns the parts {', '.join(self.names)}, so {what} must go by part too, in the same "
                "structure. Give None for a part that has none."
            )
        return [found.get(name) for name in self.names]

    def weights(self, given: Tree, dtype: np.dtype) -> Any:
        """A weight for each term, from weights by part, which may be `Batched`. A part without any has ones."""
        by_part = self.by_name(given, "weights")
        batch = next((leaf.array.shape[:1] for leaf in by_part if isinstance(leaf, Batched)), ())
        library = xp if is_traced(unmarked(by_part)) else np
        pieces = []
        for name, length, size, leaf in zip(*self, self.sizes, by_part, strict=True):
            array = np.ones((), dtype) if leaf is None else unmarked(leaf)
            shape = () if length is None else (length,)
            if leaf is not None and array.shape[isinstance(leaf, Batched) :] != shape:
                raise ValueError(
                    f"The weights of the part {name} have shape {array.shape}, but its terms have {shape}."
                )
            pieces.append(library.broadcast_to(array[..., None] if length is None else array, (*batch, size)))
        whole = library.concatenate(pieces, axis=-1)
        return Batched(whole) if batch else whole
