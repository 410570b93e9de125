"""Stack data sets of different sizes into one batch."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import numpy as np

from likelihax.support.inputs.arrays import as_array, as_data, is_frame
from likelihax.support.inputs.grouped import Grouped
from likelihax.support.inputs.sequences import Sequences
from likelihax.support.inputs.sparse import sparse_parts
from likelihax.support.trees import Tree, is_array, is_traced, map_arrays

T = TypeVar("T")


class Padded(np.ndarray):
    """An array that records which of its entries are padding. Its slices and elementwise functions keep that record."""

    is_filler: np.ndarray | None = None

    @classmethod
    def of(cls, array: np.ndarray, is_filler: Any) -> "Padded":
        """A view of the array, marked by a mask `is_filler` over its leading axes."""
        padded = array.view(cls)
        padded.is_filler = np.broadcast_to(is_filler.T, array.shape[::-1]).T
        return padded

    def __array_finalize__(self, source: Any) -> None:
        mask = getattr(source, "is_filler", None)
        self.is_filler = mask.reshape(self.shape) if mask is not None and mask.size == self.size else None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if self.is_filler is not None and array.shape == self.shape:
            return Padded.of(np.asarray(array), self.is_filler)
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __getitem__(self, index: Any) -> Any:
        part = np.asarray(self)[index]
        return Padded.of(part, self.is_filler[index]) if self.is_filler is not None and np.ndim(part) else part

    def __reduce__(self) -> Any:
        array = np.asarray(self)
        return array.__reduce__() if self.is_filler is None else (Padded.of, (array, self.is_filler))

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def require_weights(data: Any, weights: Any) -> None:
    """Raise if the rows that `pad` added would count."""
    masks = [leaf.is_filler for leaf in jax.tree.leaves(data) if isinstance(leaf, Padded)]
    fillers = [mask for mask in masks if mask is not None and mask.any()]
    if fillers and weights is None:
        raise ValueError(
            "These data come from lhx.pad, and the rows that fill them up would be fitted. Pass its second result as "
            "weights=. If your likelihood leaves those rows out by itself, pass each array as np.asarray(array)."
        )
    if not fillers or isinstance(data, Sequences | Grouped) or isinstance(weights, dict | tuple) or is_traced(weights):
        return
    has_weight = np.asarray(as_array(weights, "weights")) != 0
    if any(mask.shape[: has_weight.ndim] == has_weight.shape and mask[has_weight].any() for mask in fillers):
        raise ValueError(
            "weights is above 0 in rows that lhx.pad added, so they would be fitted. Multiply your weights by its own."
        )


def pad(datasets: Iterable[Any]) -> tuple[Tree, np.ndarray]:
    """`(data, weights)` for `fit_batch`: each set is filled to the longest with its own last row, at weight 0.

    Every array of a set has its rows along the first axis; a single number is stacked as it is. A set may also be
    made by `sequences` or `grouped`. Fitting the data without the weights is an error.

    Args:
        datasets: Data sets of one structure, which differ only in their numbers of rows.

    Returns:
        The data, stacked along a new first axis, and (sets, rows) weights that are 1 for a real row and 0 for padding.

    >>> data, weights = lhx.pad([[1.0, 2.0, 6.0], [4.0, 6.0]])
    >>> data.tolist(), weights.tolist()
    ([[1.0, 2.0, 6.0], [4.0, 6.0, 6.0]], [[1.0, 1.0, 1.0], [1.0, 1.0, 0.0]])
    >>> lhx.fit_batch(lhx.Gaussian(), None, data, weights=weights).params.mean.tolist()
    [[3.0], [5.0]]
    """
    datasets = list(datasets)
    if not datasets:
        raise ValueError("pad needs at least one data set.")
    headers = [[list(leaf.columns) for leaf in jax.tree.leaves(data) if is_frame(leaf)] for data in datasets]
    sets = [as_data(data) for data in datasets]
    if sparse_parts(sets):
        raise ValueError('pad takes dense data. Stack the sparse sets, and pick their rows with over="weights".')
    if all(isinstance(data, Sequences) for data in sets):
        return _pad_sequences(sets)
    if all(isinstance(data, Grouped) for data in sets):
        return _pad_grouped(sets)
    for number, data in enumerate(sets):
        if _structure_of(data) != _structure_of(sets[0]) or headers[number] != headers[0]:
            raise ValueError(
                f"Data set {number} differs from data set 0 in more than its number of rows. "
                "Give every set the same structure, and the same columns in the same order."
            )
    lengths = np.array([_count_rows(data, number) for number, data in enumerate(sets)])
    positions = np.arange(lengths.max())
    is_filler = positions >= lengths[:, None]

    def stack(*leaves: Any) -> Any:
        if not is_array(leaves[0]) and not isinstance(leaves[0], float):
            return leaves[0]
        arrays = map(np.asarray, leaves)
        stacked = np.stack([array[np.minimum(positions, len(array) - 1)] if array.ndim else array for array in arrays])
        return Padded.of(stacked, is_filler) if stacked.ndim > 1 else stacked

    return jax.tree.map(stack, *sets), (~is_filler).astype(float)


def _pad_sequences(sets: list[Sequences]) -> tuple[Sequences, np.ndarray]:
    """`pad` for sequences. The steps that fill each set make one more sequence, at weight 0."""
    if len({data.columns for data in sets}) > 1:
        raise ValueError("These sets of sequences have different columns. Give all the same ones in the same order.")
    (steps, labels, owners), real = pad([(data.steps, data.labels, data.owners) for data in sets])
    counts = np.array([[len(data)] for data in sets])
    count = int(counts.max()) + int(not real.all())
    padded = Sequences(steps, labels, np.where(real, owners, count - 1), count, sets[0].columns)
    return _marked(padded, np.arange(count) < counts)


def _pad_grouped(sets: list[Grouped]) -> tuple[Grouped, np.ndarray]:
    """`pad` for grouped rows, with a weight for each group."""
    (rows, codes), real = pad([(data._rows, data._codes) for data in sets])
    counts = np.array([[data.n_groups] for data in sets])
    return _marked(Grouped(rows, codes, real > 0, int(counts.max())), np.arange(counts.max()) < counts)


def _marked(data: T, is_real: np.ndarray) -> tuple[T, np.ndarray]:
    """The data and the weights, where terms are not the arrays' rows: a set with any added term is marked whole."""
    return map_arrays(lambda leaf: Padded.of(np.asarray(leaf), ~is_real.all(axis=1)), data), is_real.astype(float)


def _structure_of(data: Tree) -> Any:
    """What the data sets must share: their structure, their shapes but for the rows, and their other leaves."""
    leaves, structure = jax.tree.flatten(data)
    return structure, [np.shape(leaf)[1:] if is_array(leaf) or isinstance(leaf, float) else leaf for leaf in leaves]


def _count_rows(data: Tree, number: int) -> int:
    lengths = {len(leaf) for leaf in jax.tree.leaves(data) if is_array(leaf) and leaf.ndim}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"The arrays of data set {number} have {sorted(lengths)} rows. They need the same number, at least 1."
        )
    return lengths.pop()
