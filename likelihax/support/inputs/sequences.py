"""Sequences of different lengths, packed end to end so that none is padded."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from likelihax.support.execution.control import xp
from likelihax.support.inputs.arrays import as_array, as_array_or_sparse, column_names, is_frame, owned
from likelihax.support.inputs.sparse import Sparse, is_scipy_sparse, is_sparse, pick, rows_kept
from likelihax.support.trees import is_traced, node, replaced, static

# Steps are summed in runs of this many first. One running sum over a million steps would lose three digits.
_RUN = 1024


@node
class Sequences:
    """A pytree whose rows are sequences. `sequences` makes one; `data[i]` is a sequence, or with labels a pair."""

    steps: Any  # every step of every sequence, along the first axis
    labels: Any  # one for each step, or None
    owners: Any  # the sequence of each step, in ascending order
    count: int = static()
    columns: tuple[str, ...] | None = static(default=None)

    @property
    def shape(self) -> tuple[int]:
        """The number of sequences, as the shape of their one axis."""
        return (self.count,)

    @property
    def lengths(self) -> Any:
        """The number of steps in each sequence."""
        return xp.segment_sum(xp.ones_like(self.owners), self.owners, self.count)

    @property
    def firsts(self) -> Array:
        """Whether each step begins a sequence."""
        return xp.diff(xp.asarray(self.owners), prepend=-1) != 0

    def per_step(self, values: Any) -> Any:
        """One value for each sequence, repeated over its steps."""
        return pick(xp.asarray(values), self.owners) if is_traced((values, self.owners)) else values[self.owners]

    def totals(self, values: Array) -> Array:
        """The sum over each sequence of one value for each step."""
        if self.count == 1:
            return xp.sum(values)[None]
        runs, n_runs = self.owners + xp.arange(len(values)) // _RUN, self.count + len(values) // _RUN
        owners = xp.put(xp.zeros(n_runs, self.owners.dtype), runs, self.owners)
        return xp.segment_sum(xp.segment_sum(values, runs, n_runs), owners, self.count)

    def holding(self, steps: Any, labels: Any = None) -> "Sequences":
        """Other values in sequences of the same lengths."""
        return Sequences(steps, labels, self.owners, self.count)

    def keeping(self, keep: Array) -> "Sequences":
        """The same sequences, with harmless steps in each one that the mask `keep` leaves out."""
        kept = self.per_step(keep)
        labels = None if self.labels is None else rows_kept(self.labels, kept)
        return replaced(self, steps=rows_kept(self.steps, kept), labels=labels)

    def select(self, names: tuple[str, ...]) -> "Sequences":
        """The same sequences with only these columns, in this order."""
        assert self.columns is not None
        positions = np.array([self.columns.index(name) for name in names])
        return replaced(self, steps=self.steps[..., positions], columns=names)

    def tolist(self) -> list[Any]:
        """The sequences as nested lists."""
        return jax.tree.map(lambda part: part.tolist(), list(self))

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self.count))

    def __getitem__(self, index: int | slice) -> Any:
        if is_traced(self.owners) or self.owners.ndim != 1:
            raise TypeError("Traced or batched sequences cannot be split. Use .steps, which holds them end to end.")
        if isinstance(index, slice):
            return [self[position] for position in range(self.count)[index]]
        position = range(self.count)[index]
        span = slice(*np.searchsorted(np.asarray(self.owners), [position, position + 1]))

        def cut(values: Any) -> Any:
            if isinstance(values, Sparse):
                return scipy.sparse.csr_array((values.values, (values.rows, values.columns)), values.shape)[span]
            return values[span] if is_traced(values) else np.asarray(values)[span]

        return cut(self.steps) if self.labels is None else (cut(self.steps), cut(self.labels))


def is_packed(value: Any) -> bool:
    """Whether this is a node whose rows do not lie along the first axis of its arrays."""
    return isinstance(value, Sparse | Sequences)


def sequences(inputs: Any, labels: Any = None, *, lengths: Any = None) -> Sequences:
    """Ragged data for `HMM` and `CRF`, in which a row is a whole sequence. Time and memory follow the total length.

    Args:
        inputs: A list with an array, a frame or a sparse matrix for each sequence, steps along its first axis.
        labels: A list with an array for each sequence, which holds each step's state.
        lengths: The number of steps in each sequence, if `inputs` and `labels` are already joined end to end.

    >>> data = lhx.sequences([[0, 1, 0], [1]])
    >>> len(data), data.lengths.tolist(), data[0].tolist()
    (2, [3, 1], [0, 1, 0])
    """
    if lengths is None:
        steps, sizes, columns = _join(inputs, "inputs")
    else:
        steps, sizes, columns = as_array_or_sparse(inputs, "inputs"), as_lengths(lengths), column_names(inputs)
        if steps.shape[:1] != (sizes.sum(),):
            raise ValueError(f"lengths sums to {sizes.sum()}, but inputs has shape {steps.shape}. They must agree.")
    if not sizes.any():
        raise ValueError("There are no steps in these sequences. Pass at least one.")
    if labels is not None:
        labels, label_sizes, _ = _join(labels, "labels") if lengths is None else (as_array(labels, "labels"), sizes, 0)
        if len(label_sizes) != len(sizes):
            raise ValueError(f"There are {len(sizes)} sequences of inputs but {len(label_sizes)} of labels.")
        if (unequal := np.flatnonzero(label_sizes != sizes)).size:
            row = unequal[0]
            raise ValueError(
                f"Sequence {row} has {sizes[row]} steps but {label_sizes[row]} labels. Give each step one."
            )
        if labels.shape != steps.shape[:1]:
            raise ValueError(f"labels needs one number for each of {len(steps)} steps, but has shape {labels.shape}.")
    steps, labels = owned((steps, labels))
    return Sequences(steps, labels, np.repeat(np.arange(len(sizes)), sizes), len(sizes), columns)


def as_lengths(lengths: Any) -> np.ndarray:
    sizes = np.atleast_1d(lengths)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or (sizes < 0).any():
        raise ValueError(f"lengths must be whole numbers of at least 0, one for each sequence; got {lengths!r:.60}.")
    return sizes.astype(int)


def _join(parts: Any, name: str) -> tuple[Any, np.ndarray, tuple[str, ...] | None]:
    """The sequences end to end, their lengths, and the names of their columns."""
    not_a_list = f"{name} must be a list with one array for each sequence. For a single sequence x, pass [x]."
    if is_frame(parts) or is_scipy_sparse(parts) or is_sparse(parts) or not hasattr(parts, "__iter__"):
        raise ValueError(not_a_list)
    if getattr(parts, "ndim", 0) > 1 and parts.dtype != object:
        whole = as_array(parts, name)
        return whole.reshape(-1, *whole.shape[2:]), np.full(len(whole), whole.shape[1]), None
    parts = list(parts)
    arrays = [
        part if is_scipy_sparse(part) else as_array(part, f"Sequence {row} of {name}") for row, part in enumerate(parts)
    ]
    if not all(array.ndim for array in arrays):
        raise ValueError(not_a_list)
    sizes = np.array([array.shape[0] for array in arrays], int)
    nonempty = np.flatnonzero(sizes)
    if not nonempty.size:
        return np.zeros(0), sizes, None
    layouts = [(arrays[row].shape[1:], column_names(parts[row])) for row in nonempty]
    if differing := [row for row, layout in zip(nonempty, layouts, strict=True) if layout != layouts[0]]:
        raise ValueError(
            f"Sequence {differing[0]} of {name} has other columns than sequence {nonempty[0]}. "
            "Give every sequence the same columns in the same order."
        )
    arrays = [arrays[row] for row in nonempty]
    if any(map(is_scipy_sparse, arrays)):
        return as_array_or_sparse(scipy.sparse.vstack(arrays), name), sizes, None
    return (jnp if is_traced(arrays) else np).concatenate(arrays), sizes, layouts[0][1]
