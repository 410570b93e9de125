"""Inverses of the small symmetric matrices that Newton's method meets."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# Below this size a call to LAPACK costs more than the arithmetic, and cannot share vector lanes across a batch.
_LARGEST_SWEPT = 24


class Inverse(NamedTuple):
    matrix: Array
    pivots: Array  # The squared diagonal of the Cholesky factor; not all positive unless the input was definite.
    inflation: Array  # The largest variance inflation factor: a condition number that ignores units.


def invert(matrix: Array) -> Inverse:
    """Invert a symmetric matrix after scaling it to a unit diagonal.

    A small indefinite matrix has its pivots made positive, so that a Newton step still climbs. A large one gives NaN.
    """
    diagonal = jnp.abs(jnp.diagonal(matrix))
    scale = jax.lax.rsqrt(diagonal)
    scaled = matrix * scale * scale[:, None]
    if len(matrix) <= _LARGEST_SWEPT:
        inverse, pivots = _sweep(scaled)
    else:
        factor = jnp.linalg.cholesky(scaled)
        inverse = jax.scipy.linalg.cho_solve((factor, True), jnp.eye(len(matrix), dtype=matrix.dtype))
        pivots = jnp.diagonal(factor) ** 2
    return Inverse(inverse * scale * scale[:, None], pivots * diagonal, jnp.max(jnp.diagonal(inverse)))


def _sweep(matrix: Array) -> tuple[Array, Array]:
    """Gauss-Jordan elimination in its symmetric form, one rank-one update for each pivot."""
    positions = jnp.arange(len(matrix))

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, pivots = state
        here, row = positions == k, matrix[k]
        column = jnp.where(here, -1, row)
        swept = jnp.where(here[:, None] | here, 0, matrix) - column[:, None] * (column / jnp.abs(row[k]))
        return swept, jnp.where(here, row, pivots)

    swept, pivots = jax.lax.fori_loop(0, len(matrix), eliminate, (matrix, jnp.zeros_like(matrix[0])))
    return -swept, pivots


def epsilon(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


def matmul(a: Array, b: Array) -> Array:
    """A GPU multiplies float32 matrices at reduced precision unless asked not to."""
    return jnp.matmul(a, b, precision="highest")
