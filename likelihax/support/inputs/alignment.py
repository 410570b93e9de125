"""Check that what comes beside a frame has the same pandas index, since rows are then paired by position."""

from typing import Any, NamedTuple

import jax
import numpy as np

from likelihax.support.inputs.arrays import is_array_like


class Origin(NamedTuple):
    """Where in a frame some rows came from."""

    index: Any  # None unless the frame was pandas'
    n_rows: int
    positions: np.ndarray


class FrameRows(np.ndarray):
    """A matrix made of a frame's rows. An array that is made from it has no origin."""

    origin: Origin | None = None

    @classmethod
    def of(cls, matrix: Any, origin: Origin) -> "FrameRows":
        rows = np.asarray(matrix).view(cls)
        rows.origin = origin
        return rows

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _index_of(value: Any) -> Any:
    index = getattr(value, "index", None)
    return index if hasattr(index, "equals") else None


def _tables_in(data: Any) -> list[Any]:
    """The leaves that know which rows they hold: those with a pandas index or an `Origin`."""
    leaves = jax.tree.leaves(data, is_leaf=is_array_like)
    return [leaf for leaf in leaves if _index_of(leaf) is not None or (isinstance(leaf, FrameRows) and leaf.origin)]


def _mismatch(name: str, other: str = "X") -> ValueError:
    return ValueError(
        f"{other} and {name} have different pandas indexes, so their rows may not match. "
        f"Align them with {name}.loc[{other}.index], or pass {name}.to_numpy() to pair them by position."
    )


def aligned(data: Any, values: Any, name: str) -> Any:
    """`values` for the rows of `data`. If those are some of a frame's rows, the values may be for all of them."""
    if not hasattr(values, "__len__") or not getattr(values, "ndim", 1) or not (tables := _tables_in(data)):
        return values
    table, values_index = tables[0], _index_of(values)
    index = _index_of(table)
    if isinstance(table, FrameRows) and table.origin is not None:
        index, n_rows, positions = table.origin
        if len(values) == n_rows != len(positions) and np.ndim(values) == 1:
            if values_index is not None and index is not None and not index.equals(values_index):
                raise _mismatch(name, "frame")
            return np.asarray(values, object if isinstance(values, list) else None)[positions]
        index = None if index is None else index[positions]
    if (
        values_index is not None
        and index is not None
        and len(index) == len(values_index)
        and not index.equals(values_index)
    ):
        raise _mismatch(name)
    return values


def require_one_order(data: Any) -> None:
    """Raise if two tables in a hand-written likelihood's data hold the same rows in different orders."""
    indexes = [index for table in _tables_in(data) if (index := _index_of(table)) is not None]
    for index in indexes[1:]:
        if len(index) == len(indexes[0]) and not index.equals(indexes[0]) and set(index) == set(indexes[0]):
            raise _mismatch("y")
