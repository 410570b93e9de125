"""Sets of allowed values: an error that names the cell when data are concrete, and NaN when they are traced."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from likelihax.support.execution.control import is_on_host, xp
from likelihax.support.execution.cores import reduce_on_cores
from likelihax.support.inputs.arrays import position
from likelihax.support.inputs.sparse import Sparse, entrywise, is_sparse

MOST_INFERRED_CODES = 10_000
_BLOCK = 2**19  # numbers that are checked at a time


class RowError(ValueError):
    """An error about a bad value. It carries the row, so that a caller can report that in its own numbering."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


def blocks_of(values: np.ndarray) -> list[Any]:
    """Indexes that cut the first axis into blocks that stay in the cache."""
    if values.size <= _BLOCK:
        return [...]
    length = max(1, _BLOCK * len(values) // values.size)
    return [slice(start, start + length) for start in range(0, len(values), length)]


class Allowed(NamedTuple):
    """A set of allowed values, with the words that an error uses for it."""

    contains: Callable[[Any], Any]  # written with operators alone, so that it serves NumPy and JAX
    description: str
    remedy: str
    nan_remedy: str = ""

    def holds_for(self, values: np.ndarray) -> bool:
        """Whether every value is allowed."""

        def holds_in_block(number: int) -> bool:
            return bool(self.contains(values[blocks[number]]).all())

        blocks = blocks_of(values)
        with np.errstate(invalid="ignore"):
            return reduce_on_cores(holds_in_block, operator.and_, len(blocks))

    def holds_in(self, matrix: Sparse) -> Any:
        """Whether every stored entry is allowed, as a flag that may be traced."""
        if is_on_host():
            return self.holds_for(matrix.values)
        return matrix.fold(lambda so_far, values, *_: so_far & xp.all(self.contains(values)), np.True_)

    def require(self, matrix: Any, name: str, used: Any = True, columns: tuple[Any, ...] | None = None) -> None:
        """Raise a `RowError` for the first bad value in the used rows of a NumPy vector, matrix or sparse matrix."""
        values = matrix.values if is_sparse(matrix) else matrix
        if self.holds_for(values):
            return
        with np.errstate(invalid="ignore"):
            bad = np.nonzero(~self.contains(values))
        cells = np.column_stack((matrix.rows[bad], matrix.columns[bad]) if is_sparse(matrix) else bad)
        counted = np.flatnonzero(np.broadcast_to(used, len(matrix))[cells[:, 0]])
        if not counted.size:
            return
        value, where = values[bad][counted[0]], position(tuple(cells[counted[0]]), columns)
        row = int(cells[counted[0], 0])
        if not np.isfinite(value):
            shown, more = ("NaN", self.nan_remedy) if np.isnan(value) else (value, "")
            raise RowError(
                f"{name} holds {shown}{where}. Drop that row or fill it in; in a fit, weight 0 drops it too.{more}", row
            )
        raise RowError(f"{name} holds {value:g}{where}, but must hold {self.description}. {self.remedy}", row)

    def or_nan(self, matrix: Any) -> Any:
        """The matrix, with NaN for each value that is not allowed."""
        return entrywise(lambda values: xp.where(self.contains(values), values, np.nan), matrix)


FINITE = Allowed(lambda x: (jnp if isinstance(x, jax.Array) else np).isfinite(x), "finite numbers", "")


def whole_counts(description: str, remedy: str) -> Allowed:
    return Allowed(lambda x: (x >= 0) & (x < np.inf) & (x.round() == x), description, remedy)


def positive_reals(description: str, remedy: str) -> Allowed:
    return Allowed(lambda x: (x > 0) & (x < np.inf), description, remedy)


def codes_below(count: Any, description: str, remedy: str) -> Allowed:
    return Allowed(lambda x: (x >= 0) & (x < count) & (x.round() == x), description, remedy)


def count_codes(codes: np.ndarray, used: np.ndarray, kind: str, axis: tuple[int, ...] | None = None) -> np.ndarray:
    """One more than the largest valid code in the used rows."""
    with np.errstate(invalid="ignore"):
        largest = np.max(np.where(codes_below(np.inf, "", "").contains(codes) & used, codes, 0), axis=axis, initial=0)
    if np.max(largest, initial=0) >= MOST_INFERRED_CODES:
        raise ValueError(
            f"The largest {kind} is {np.max(largest):.0f}, and at most {MOST_INFERRED_CODES:,} are read from the data. "
            "Code them as 0, 1, ... with np.unique(values, return_inverse=True), or declare how many there are."
        )
    return np.asarray(largest, int) + 1
