"""A symmetric matrix whose `wide` entries meet only themselves and the few others, as a factor's dummies do.

Eliminating that block leaves a small dense matrix. The whole inverse is diag(reciprocals) + through·schur⁻¹·through'.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import Array

from likelihax.support.execution.control import xp
from likelihax.support.numerics.linalg import matmul

T = TypeVar("T")


def probes(wide: np.ndarray, dtype: Any) -> Array:
    """Rows whose products with the matrix show all of it: ones on the wide entries, then each of the others alone."""
    return xp.asarray(np.vstack([wide, np.flatnonzero(~wide)[:, None] == np.arange(len(wide))]), dtype)


def in_blocks(times: Callable[[Array], T], rows: Array, at_once: int) -> list[T]:
    """`times` of each block of `at_once` rows."""
    return [times(rows[start : start + at_once]) for start in range(0, len(rows), at_once)]


class Arrow(NamedTuple):
    """The matrix with its wide block eliminated."""

    diagonal: Array
    reciprocals: Array  # 1/|diagonal| on the wide entries; 0 on the others, and where it has underflowed
    through: Array  # (p, k): each narrow entry's unit move, with the move of the wide ones that is best given it
    schur: Array  # (k, k): the Schur complement, which is the matrix along those moves

    @classmethod
    def of(cls, products: Array, wide: np.ndarray) -> "Arrow":
        """The elimination, from the matrix's products with the rows of `probes`."""
        narrow, border = np.flatnonzero(~wide), products[1:]
        diagonal = xp.put(products[0], narrow, xp.diagonal(border[:, narrow]))
        is_invertible = wide & (xp.abs(diagonal) > np.finfo(diagonal.dtype).tiny ** 0.5)
        reciprocals = xp.where(is_invertible, 1 / xp.where(is_invertible, xp.abs(diagonal), 1), 0)
        through = probes(wide, diagonal.dtype)[1:].T - reciprocals[:, None] * border.T
        schur = matmul(border, through)
        return cls(diagonal, reciprocals, through, (schur + schur.T) / 2)
