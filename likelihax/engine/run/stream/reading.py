"""A caller's chunks as checked rows, and as pieces of a few shapes, since each compiles."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from likelihax.engine.hooks import Inputs
from likelihax.engine.protocol import ColumnNames
from likelihax.engine.setup import validation
from likelihax.engine.setup.arguments import convert_data
from likelihax.support.inputs.alignment import aligned
from likelihax.support.inputs.arrays import as_array, column_names, is_frame
from likelihax.support.inputs.resize import extent, join_rows, padded, take_rows
from likelihax.support.inputs.sequences import Sequences, is_packed
from likelihax.support.trees import Tree, arrays_of, is_array, map_arrays

CHANGED = (
    "chunks() gave other rows in a later pass than in the first. It must start again and give the same chunks at each "
    "call: open the file, or seed the generator, inside it."
)


class HostRows(NamedTuple):
    """Rows of a stream in NumPy, with their weights."""

    data: Tree
    weights: np.ndarray  # one for each term
    has_rows: tuple[bool, ...]  # for each of `leaves`
    scalar: bool  # whether the log-likelihood is a total

    @property
    def leaves(self) -> list[Any]:
        return jax.tree.leaves(self.data, is_leaf=is_packed)

    def mapped(self, function: Callable[..., Any], weights: np.ndarray, *others: Iterable[Any]) -> "HostRows":
        """New rows with these weights: `function` of each leaf that has rows, and of its entry in each of `others`."""
        entries = zip(self.has_rows, self.leaves, *others, strict=True)
        leaves = [function(leaf, *matching) if has_rows else leaf for has_rows, leaf, *matching in entries]
        return self._replace(
            data=jax.tree.unflatten(jax.tree.structure(self.data, is_leaf=is_packed), leaves), weights=weights
        )

    def keeping(self, keep: np.ndarray) -> "HostRows":
        """The rows in the mask `keep`."""
        return self if keep.all() else self.mapped(lambda leaf: take_rows(leaf, keep), self.weights[keep])

    def counted(self) -> "HostRows":
        """The rows whose weight is above 0."""
        return self.keeping(self.weights != 0)

    def require_constants_of(self, first: "HostRows") -> None:
        """Raise unless each leaf has an entry for each row, or else equals that of the `first` chunk."""
        for has_rows, leaf, original in zip(self.has_rows, self.leaves, first.leaves, strict=True):
            if not (len(leaf) == len(self.weights) if has_rows else np.array_equal(leaf, original)):
                raise ValueError(
                    "an entry has no value for each row, and differs from the first chunk's. Repeat it for each."
                )

    def joined(self, *others: "HostRows") -> "HostRows":
        """These rows and then the others', in new arrays."""
        weights = np.concatenate([rows.weights for rows in (self, *others)])
        return self.mapped(join_rows, weights, *(rows.leaves for rows in others))

    @property
    def width(self) -> int:
        """About how many numbers a row holds."""
        return math.ceil(sum(array.size for array in arrays_of(self.data)) / len(self.weights))

    @property
    def is_dense(self) -> bool:
        return not any(map(is_packed, self.leaves))

    def split(self, most: int) -> Iterator["HostRows"]:
        """Nearly equal pieces of at `most` so many rows. Sparse rows and sequences stay as they came."""
        n_rows = len(self.weights)
        size = math.ceil(n_rows / math.ceil(n_rows / most))
        if not self.is_dense:
            yield self
            return
        for start in range(0, n_rows, size):
            yield self.mapped(lambda leaf: leaf[start : start + size], self.weights[start : start + size])


@dataclasses.dataclass
class Room:
    """The shape that pieces are padded to. It grows by at least a quarter, since each new one compiles."""

    extents: list[np.ndarray] = dataclasses.field(default_factory=list)

    @property
    def count(self) -> int:
        return max(int(room[0]) for room in self.extents)

    def make_for(self, piece: HostRows) -> None:
        """Grow until this piece fits."""
        needed = self._needed(piece)
        pairs = zip(self.extents or needed, needed, strict=True)
        self.extents = [np.where(need > old, np.maximum(need, old + old // 4), old) for old, need in pairs]

    def fill(self, piece: HostRows) -> HostRows:
        """The piece padded to this shape, with rows of weight 0."""
        if any(np.any(need > room) for need, room in zip(self._needed(piece), self.extents, strict=True)):
            raise ValueError(CHANGED)
        count = self.count
        weights = np.pad(piece.weights, (0, count - len(piece.weights)))
        return piece.mapped(lambda leaf, room: padded(leaf, count, *room[1:].tolist()), weights, self.extents)

    def _needed(self, piece: HostRows) -> list[np.ndarray]:
        pairs = zip(piece.has_rows, piece.leaves, strict=True)
        return [np.array(extent(leaf) if has_rows else [0]) for has_rows, leaf in pairs]


@contextlib.contextmanager
def naming_chunk(number: int) -> Iterator[None]:
    """Begin the message of any `ValueError` with the chunk's number."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In chunk {number}: {error}") from None


@dataclasses.dataclass
class ChunkReader:
    """Reads the caller's chunks and weights, and checks that they agree from chunk to chunk and pass to pass."""

    model: Any
    chunks: Callable[[], Iterable[Any]]
    weights: Any
    count_rows: Callable[[Tree], int | None]
    columns: ColumnNames = None
    _kind: Any = None
    _has_rows: tuple[bool, ...] = ()
    _checksum: Any = None

    def read(self) -> Iterator[tuple[int, HostRows]]:
        """One pass: each chunk's number and rows, but for those without weight. It must give what the first did."""
        weight_chunks = iter(self.weights()) if callable(self.weights) else None
        n_rows = checksum = 0
        if (chunks := self.chunks()) is None:
            raise ValueError("chunks() returned None. It must yield the chunks, or return an iterable of them.")
        for number, chunk in enumerate(chunks):
            with naming_chunk(number):
                given = self.weights if weight_chunks is None else next(weight_chunks, ())
                rows = self._checked(chunk, given, None if weight_chunks is not None else n_rows)
            if rows is not None:
                n_rows += len(rows.weights)
                checksum += sum(map(_sum_of_bits, arrays_of(rows[:2])))
                if rows.weights.any():
                    yield number, rows
        if self._checksum not in (None, (n_rows, checksum % 2**64)):
            raise ValueError(CHANGED)
        self._checksum = n_rows, checksum % 2**64
        if weight_chunks is None:
            left_over = self.weights is not None and len(self.weights) != n_rows
        else:
            left_over = next(weight_chunks, None) is not None
        if left_over:
            raise ValueError(f"There are more weights than the stream's {n_rows:,} rows. Give one for each row.")

    def _checked(self, chunk: Any, weights: Any, first_row: int | None) -> HostRows | None:
        """One chunk as rows, or None if it is empty. With a `first_row`, `weights` are those of the whole stream."""
        data, columns = convert_data(self.model, Inputs.of(self.model), chunk)
        data = map_arrays(np.asarray, data)
        leaves, structure = jax.tree.flatten(data, is_leaf=is_packed)
        if any(getattr(leaf, "shape", ())[:1] == (0,) for leaf in leaves):
            return None
        n_rows = self.count_rows(data)
        if weights is None:
            weights = np.ones(n_rows or 1)
        else:
            weights = (
                aligned(chunk, weights, "weights")
                if first_row is None
                else weights[first_row : first_row + (n_rows or 0)]
            )
            weights = np.asarray(as_array(weights, "weights"), float)
            validation.check_weight_shape(weights, n_rows)
            if weights.any():
                validation.check_weight_values(weights)
        # A frame that is the whole chunk is read by name, and one among other things by position.
        headers = [column_names(leaf) for leaf in jax.tree.leaves(chunk) if is_frame(leaf) and leaf is not chunk]
        kind = structure, columns, headers, list(map(_kind_of, leaves))
        if self._kind is None:
            self._kind, self.columns = kind, columns
            self._has_rows = tuple(getattr(leaf, "shape", ())[:1] == (n_rows,) for leaf in leaves)
        if kind != self._kind:
            raise ValueError(
                "it differs from the first in more than its rows. Give all the same columns, in one order."
            )
        return HostRows(data, weights, self._has_rows, n_rows is None)


def _kind_of(leaf: Any) -> Any:
    """What every chunk must have in common in this leaf."""
    if isinstance(leaf, Sequences):
        return _kind_of(leaf.steps), leaf.labels is None
    if is_array(leaf) or is_packed(leaf):
        return is_packed(leaf), leaf.shape[1:]
    return float if isinstance(leaf, float) else leaf


def _sum_of_bits(array: np.ndarray) -> int:
    """A checksum that the order of the rows does not change."""
    return int(np.ravel(array, "K").view(f"u{min(array.itemsize, 4)}").sum(dtype=np.uint64))
