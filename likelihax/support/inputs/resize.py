"""Cut, join and pad rows on the host, whether they are an array, a sparse matrix or sequences."""

from typing import Any

import numpy as np

from likelihax.support.inputs.sequences import Sequences
from likelihax.support.inputs.sparse import Sparse
from likelihax.support.trees import replaced


def take_rows(rows: Any, keep: np.ndarray) -> Any:
    """The rows that the mask `keep` marks."""
    if isinstance(rows, Sparse):
        kept, shape = keep[rows.rows], (int(keep.sum()), rows.shape[1])
        return Sparse(rows.values[kept], _renumbered(keep, rows.rows[kept]), rows.columns[kept], shape)
    if isinstance(rows, Sequences):
        kept = keep[rows.owners]
        steps, labels = take_rows(rows.steps, kept), take_rows(rows.labels, kept)
        return Sequences(steps, labels, _renumbered(keep, rows.owners[kept]), int(keep.sum()), rows.columns)
    return None if rows is None else rows[keep]


def _renumbered(keep: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The positions that these rows have once only those of the mask are kept."""
    return (np.cumsum(keep) - 1).astype(positions.dtype)[positions]


def join_rows(*parts: Any) -> Any:
    """The rows of all the parts, one after another."""
    first = parts[0]
    if not isinstance(first, Sparse | Sequences):
        return None if first is None else np.concatenate(parts)
    *starts, count = np.cumsum([0, *map(len, parts)]).tolist()

    def joined(field: str, shift: bool = False) -> Any:
        fields = [getattr(part, field) for part in parts]
        return join_rows(*(map(np.add, fields, starts) if shift else fields))

    if isinstance(first, Sparse):
        return Sparse(joined("values"), joined("rows", shift=True), joined("columns"), (count, first.shape[1]))
    return Sequences(joined("steps"), joined("labels"), joined("owners", shift=True), count, first.columns)


def extent(rows: Any) -> tuple[int, ...]:
    """The least that `padded` can pad to: rows, then steps if there are any, then sparse entries."""
    if isinstance(rows, Sequences):
        return len(rows) + 1, *extent(rows.steps)
    return (len(rows), len(rows.values)) if isinstance(rows, Sparse) else (len(rows),)


def padded(rows: Any, count: int, *inner: int) -> Any:
    """The rows, filled up to `count` with harmless ones that are to have weight 0.

    `inner` holds the other sizes, in the order of `extent`. Added steps make one more sequence.
    """
    if isinstance(rows, Sequences):
        steps, labels = padded(rows.steps, *inner), padded(rows.labels, inner[0])
        return replaced(rows, steps=steps, labels=labels, owners=_filled(rows.owners, inner[0], count - 1), count=count)
    if isinstance(rows, Sparse):
        parts = zip((rows.values, rows.rows, rows.columns), (0, count - 1, 0), strict=True)
        values, row_of, columns = (_filled(part, inner[0], filler) for part, filler in parts)
        return Sparse(values, row_of, columns, (count, rows.shape[1]))
    return None if rows is None else _filled(rows, count, rows[-1])


def _filled(array: np.ndarray, length: int, filler: Any) -> np.ndarray:
    """The array, lengthened with copies of `filler`."""
    if length == len(array):
        return array
    return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), filler, array.dtype)])
