"""Inverses and factorisations of small symmetric matrices."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from likelihax.support.execution.control import count_up, traced_once, with_numpy_body, xp

# Below this size a call to LAPACK costs more than the arithmetic, and cannot share vector lanes across a batch.
_LARGEST_SWEPT = 24
LONGEST_WRITTEN_OUT = 16
LONGEST_SHORT_SUM = 1024


class Inverse(NamedTuple):
    """A symmetric matrix's inverse, and what shows whether to trust it."""

    matrix: Array
    pivots: Array  # The squared diagonal of the Cholesky factor; not all positive unless the input was definite.
    inflation: Array  # The largest variance inflation factor: a condition number that ignores units.


@traced_once
def invert(matrix: Array) -> Inverse:
    """Invert a symmetric matrix after scaling it to a unit diagonal.

    A small indefinite matrix has its pivots made positive, so that a Newton step still climbs. A large one gives NaN.
    """
    diagonal = abs(matrix.diagonal())
    scale = xp.rsqrt(diagonal)
    scaled = matrix * scale * scale[:, None]
    if len(matrix) <= _LARGEST_SWEPT:
        inverse, pivots = _sweep(scaled)
    else:
        factor, whiten = cholesky(scaled)
        inverse, pivots = matmul(whiten.T, whiten), xp.diagonal(factor) ** 2
    return Inverse(inverse * scale * scale[:, None], pivots * diagonal, xp.max(inverse.diagonal()))


def _eliminate(matrix: Array) -> tuple[Array, Array]:
    """The inverse and the pivots, by symmetric Gauss-Jordan elimination. Any batch axes come last."""
    size = len(matrix)
    positions = xp.expand_dims(xp.arange(size), range(1, matrix.ndim - 1))

    def before(k: Any, matrix: Array, pivots: Array) -> tuple[Array, ...]:
        """The update's factors are carried to the next turn. Within its own, XLA would form them for every entry."""
        row = matrix[k % size]
        column = xp.where(positions == k, -1, row)
        return matrix, xp.where(positions == k, row, pivots), column, column / xp.abs(row[k % size])

    def update(k: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        (matrix, pivots, column, row), others = state, (positions != k).astype(state[0].dtype)
        return before(k + 1, matrix * others[:, None] * others - column[:, None] * row, pivots)

    swept, pivots, *_ = count_up(size, update, before(0, matrix, xp.zeros_like(matrix[0])))
    return -swept, pivots


def _on_the_lanes(_: int, __: Any, matrices: Array) -> tuple[Any, Any]:
    """`_eliminate` under `vmap`, with the batch moved last so that each operation fills the vector lanes."""
    return tuple(jnp.moveaxis(part, -1, 0) for part in _eliminate(jnp.moveaxis(matrices, 0, -1))), (True, True)


_batched_sweep = jax.custom_batching.custom_vmap(_eliminate)
_batched_sweep.def_vmap(_on_the_lanes)
_jax_sweep = jax.custom_jvp(lambda matrix: _batched_sweep(matrix))  # A custom batch has no reverse mode.
_jax_sweep.defjvp(functools.partial(jax.jvp, _eliminate))


@functools.cache
def _border(size: int, dtype: np.dtype) -> np.ndarray:
    return np.kron([[0, 1], [1, np.finfo(dtype).max ** 0.5]], np.eye(size)).astype(dtype)


def _numpy_sweep(matrix: Any) -> tuple[Any, Any]:
    """The inverse and the pivots. For a definite matrix, LAPACK takes a fifth of the time of Python's loop.

    One call does it: with A = LL' and a huge c, the Cholesky factor of [[A, I], [I, cI]] has L above the inverse of L'.
    """
    size = len(matrix)
    bordered = _border(size, matrix.dtype).copy()
    bordered[:size, :size] = matrix
    try:
        factor = np.linalg.cholesky(bordered)
    except np.linalg.LinAlgError:
        return _eliminate(matrix)
    root = factor[size:, :size]
    return np.dot(root, root.T), factor.diagonal()[:size] ** 2


_sweep = with_numpy_body(_numpy_sweep)(_jax_sweep)


def _one_at_a_time(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """`function` of each matrix in a stack, never as one batched LAPACK call.

    jaxlib's batched kernels wait for their thread pool from inside it. As many at once as there are cores deadlock.
    """

    def apply(matrices: Array) -> Any:
        if matrices.ndim > 2:
            return jax.vmap(apply)(matrices)
        return jax.lax.platform_dependent(matrices, cpu=jax.custom_batching.sequential_vmap(function), default=function)

    return apply


def _numpy_cholesky(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """L and L⁻¹ for each matrix; NaN, as in JAX, where `np.linalg.cholesky` would raise."""
    factorise, invert_triangle = scipy.linalg.get_lapack_funcs(("potrf", "trtri"), (matrices,))
    factors, inverses = np.add(matrices, matrices.mT, order="C"), np.empty(matrices.shape, matrices.dtype)
    factors /= 2
    for index in np.ndindex(matrices.shape[:-2]):
        # The upper factor in LAPACK's order is the lower one in NumPy's, so nothing is transposed in memory.
        upper, failed = factorise(factors[index].T, overwrite_a=True)
        factors[index], inverses[index] = (np.nan, np.nan) if failed else (upper.T, invert_triangle(upper)[0].T)
    return factors, inverses


# Both need finite matrices.
eigh = with_numpy_body(lambda m: np.linalg.eigh((m + m.mT) / 2))(_one_at_a_time(lambda m: tuple(jnp.linalg.eigh(m))))
svd = with_numpy_body(functools.partial(np.linalg.svd, full_matrices=False))(
    _one_at_a_time(lambda m: tuple(jnp.linalg.svd(m, full_matrices=False)))
)


@jax.custom_jvp
@_one_at_a_time
def _jax_cholesky(matrix: Array) -> tuple[Array, Array]:
    factor = jnp.linalg.cholesky(matrix)
    return factor, jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True)


@_jax_cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    factor, whiten = _jax_cholesky(*primals)
    size = factor.shape[-1]
    change = functools.reduce(matmul, [whiten, (tangents[0] + tangents[0].mT) / 2, whiten.mT])
    lower = change * (jnp.tri(size, dtype=factor.dtype) - jnp.eye(size, dtype=factor.dtype) / 2)
    return (factor, whiten), (matmul(factor, lower), -matmul(lower, whiten))


# L and L⁻¹, where the matrix is LL'. NaN unless it is positive definite.
cholesky = with_numpy_body(_numpy_cholesky)(_jax_cholesky)


def scaled_eigh(matrix: Array, scale: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of diag(scale)·matrix·diag(scale). The values are NaN unless it is finite."""
    scaled = matrix * scale * scale[:, None]
    values, axes = eigh(xp.nan_to_num(scaled, posinf=0, neginf=0))
    return xp.where(xp.all(xp.isfinite(scaled)), values, np.nan), axes


def inverse_root(matrix: Array) -> Array:
    """R such that RR' is a generalised inverse of a positive semidefinite matrix."""
    diagonal = xp.diagonal(matrix)
    scale = xp.where(diagonal > 0, xp.rsqrt(diagonal), 0)
    values, axes = eigh(xp.nan_to_num(matrix * scale * scale[:, None], posinf=0, neginf=0))
    return scale[:, None] * axes * xp.where(values > 10 * len(matrix) * epsilon(matrix), xp.rsqrt(values), 0)


def epsilon(array: Array) -> float:
    """The machine epsilon of the array's dtype."""
    return _epsilon_of(array.dtype)


@functools.cache
def _epsilon_of(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).eps)


def _across(combine: Any, reduce: Any, matrix: Array) -> Array:
    """The last axis reduced. A short one is written out, which unlike a reduction fuses with its neighbours."""
    if 0 < matrix.shape[-1] <= LONGEST_WRITTEN_OUT:
        return functools.reduce(combine, [matrix[..., column] for column in range(matrix.shape[-1])])
    return reduce(matrix, axis=-1)


def sum_across(matrix: Array) -> Array:
    return _across(xp.add, xp.sum, matrix)


def max_across(matrix: Array) -> Array:
    return _across(xp.maximum, xp.max, matrix)


def total_of(vector: Array) -> Array:
    """The sum. XLA on a CPU moves the arithmetic before a short reduction into a kernel that is ten times as slow."""
    return matmul(vector, xp.ones_like(vector)) if 1 < len(vector) <= LONGEST_SHORT_SUM else xp.sum(vector)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, at full precision on a GPU too."""
    return xp.matmul(a, b)
