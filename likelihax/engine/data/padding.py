"""Stack data sets of different sizes into one batch."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from likelihax.support.inputs.arrays import as_data, is_frame
from likelihax.support.inputs.grouped import Grouped
from likelihax.support.inputs.sequences import Sequences
from likelihax.support.inputs.sparse import sparse_parts
from likelihax.support.trees import Tree, is_array


def pad(datasets: Iterable[Any]) -> tuple[Tree, np.ndarray]:
    """`(data, weights)` for `fit_batch`: each set is filled to the longest with its own last row, at weight 0.

    Every array of a set has its rows along the first axis; a single number is stacked as it is. A set may also be
    made by `sequences` or `grouped`.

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
        if _form(data) != _form(sets[0]) or headers[number] != headers[0]:
            raise ValueError(
                f"Data set {number} differs from data set 0 in more than its number of rows. "
                "Give every set the same structure, and the same columns in the same order."
            )
    lengths = np.array([_count_rows(data, number) for number, data in enumerate(sets)])
    positions = np.arange(lengths.max())

    def stack(*leaves: Any) -> Any:
        if not is_array(leaves[0]) and not isinstance(leaves[0], float):
            return leaves[0]
        arrays = map(np.asarray, leaves)
        return np.stack([array[np.minimum(positions, len(array) - 1)] if array.ndim else array for array in arrays])

    return jax.tree.map(stack, *sets), (positions < lengths[:, None]).astype(float)


def _pad_sequences(sets: list[Sequences]) -> tuple[Sequences, np.ndarray]:
    """The steps that fill each set make one more sequence, at weight 0."""
    if len({data.columns for data in sets}) > 1:
        raise ValueError("These sets of sequences have different columns. Give all the same ones in the same order.")
    (steps, labels, owners), real = pad([(data.steps, data.labels, data.owners) for data in sets])
    counts = np.array([[len(data)] for data in sets])
    count = int(counts.max()) + int(not real.all())
    padded = Sequences(steps, labels, np.where(real, owners, count - 1), count, sets[0].columns)
    return padded, (np.arange(count) < counts).astype(float)


def _pad_grouped(sets: list[Grouped]) -> tuple[Grouped, np.ndarray]:
    """The weights are those of the groups."""
    (rows, codes), real = pad([(data._rows, data._codes) for data in sets])
    counts = np.array([[data.n_groups] for data in sets])
    return Grouped(rows, codes, real > 0, int(counts.max())), (np.arange(counts.max()) < counts).astype(float)


def _form(data: Tree) -> Any:
    leaves, structure = jax.tree.flatten(data)
    return structure, [np.shape(leaf)[1:] if is_array(leaf) or isinstance(leaf, float) else leaf for leaf in leaves]


def _count_rows(data: Tree, number: int) -> int:
    lengths = {len(leaf) for leaf in jax.tree.leaves(data) if is_array(leaf) and leaf.ndim}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"The arrays of data set {number} have {sorted(lengths)} rows. They need the same number, at least 1."
        )
    return lengths.pop()
