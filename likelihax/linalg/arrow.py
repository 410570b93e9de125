"""A symmetric matrix whose `wide` entries meet only themselves and the few others, as a factor's dummies do.

Eliminating that block leaves a small dense matrix. The whole inverse is diag(own) + through·schur⁻¹·through'.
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
    return [times(rows[start : start + at_once]) for start in range(0, len(rows), at_once)]


class Arrow(NamedTuple):
    diagonal: Array
    own: Array  # 1/|diagonal| on the wide entries; 0 on the others, and where it has underflowed
    through: Array  # (p, k): each narrow entry's unit move, with the wide ones' best answer to it
    schur: Array  # (k, k): the matrix along those

    @classmethod
    def of(cls, products: Array, wide: np.ndarray) -> "Arrow":
        """From the products with `probes`."""
        narrow, border = np.flatnonzero(~wide), products[1:]
        diagonal = xp.put(products[0], narrow, xp.diagonal(border[:, narrow]))
        counts = wide & (xp.abs(diagonal) > np.finfo(diagonal.dtype).tiny ** 0.5)
        own = xp.where(counts, 1 / xp.where(counts, xp.abs(diagonal), 1), 0)
        through = probes(wide, diagonal.dtype)[1:].T - own[:, None] * border.T
        schur = matmul(border, through)
        return cls(diagonal, own, through, (schur + schur.T) / 2)
