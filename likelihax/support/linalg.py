"""Inverses and factorisations of small symmetric matrices."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# Below this size a call to LAPACK costs more than the arithmetic, and cannot share vector lanes across a batch.
_LARGEST_SWEPT = 24


class Inverse(NamedTuple):
    matrix: Array
    pivots: Array  # The squared diagonal of the Cholesky factor; not all positive unless the input was definite.
    inflation: Array  # The largest variance inflation factor: a condition number that ignores units.


@jax.jit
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
        factor, whiten = cholesky(scaled)
        inverse, pivots = matmul(whiten.T, whiten), jnp.diagonal(factor) ** 2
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


def _one_at_a_time(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """`function` of each matrix in a stack, never as one batched LAPACK call.

    jaxlib's batched kernels wait for their thread pool from inside it. As many at once as there are cores deadlock.
    """

    def apply(matrices: Array) -> Any:
        if matrices.ndim > 2:
            return jax.vmap(apply)(matrices)
        return jax.lax.platform_dependent(matrices, cpu=jax.custom_batching.sequential_vmap(function), default=function)

    return apply


eigh = _one_at_a_time(lambda matrix: tuple(jnp.linalg.eigh(matrix)))
svd = _one_at_a_time(lambda matrix: tuple(jnp.linalg.svd(matrix, full_matrices=False)))


@jax.custom_jvp
@_one_at_a_time
def cholesky(matrix: Array) -> tuple[Array, Array]:
    """L and L⁻¹, where the matrix is LL'. NaN unless it is positive definite."""
    factor = jnp.linalg.cholesky(matrix)
    return factor, jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    factor, whiten = cholesky(*primals)
    size = factor.shape[-1]
    change = functools.reduce(matmul, [whiten, (tangents[0] + tangents[0].mT) / 2, whiten.mT])
    lower = change * (jnp.tri(size, dtype=factor.dtype) - jnp.eye(size, dtype=factor.dtype) / 2)
    return (factor, whiten), (matmul(factor, lower), -matmul(lower, whiten))


def epsilon(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


def across(combine: Any, matrix: Array) -> Array:
    """The last axis reduced. A short one is written out, which unlike a reduction fuses with its neighbours."""
    if 0 < matrix.shape[-1] <= 12:
        return functools.reduce(combine, [matrix[..., column] for column in range(matrix.shape[-1])])
    return combine.reduce(matrix, axis=-1)


def total_of(vector: Array) -> Array:
    """The sum. XLA on a CPU moves the arithmetic before a short reduction into a kernel that is ten times as slow."""
    return matmul(vector, jnp.ones_like(vector)) if 1 < len(vector) <= 1024 else jnp.sum(vector)


def matmul(a: Array, b: Array) -> Array:
    """A GPU multiplies float32 matrices at reduced precision unless asked not to."""
    return jnp.matmul(a, b, precision="highest")
