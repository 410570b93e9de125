"""A Gaussian Markov random field: a normal distribution with a sparse precision matrix."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from likelihax.linalg.band import Band, log_determinant
from likelihax.linalg.ordering import band_of
from likelihax.support.execution.control import each
from likelihax.support.numerics.linalg import matmul

_MOST_ASYMMETRY = 1e-10  # as a share of the largest entry


def gmrf_logpdf(u: Any, weights: Any, matrices: Sequence[Any]) -> Array:
    """log N(u; 0, Q⁻¹) = (log det Q − u'Qu − n·log 2π)/2, for the precision Q = Σ weightsᵢ·matricesᵢ.

    It is NaN unless Q is positive definite, so add a multiple of the identity to a graph's Laplacian.

    Args:
        u: The n values of the field, in any shape; or (..., n) for independent fields, with a result for each.
        weights: A number for each matrix. These and `u` may be differentiated.
        matrices: Fixed symmetric (n, n) matrices, SciPy's sparse ones or NumPy's. Close over them: they are no data.

    >>> import scipy.sparse
    >>> neighbours = scipy.sparse.diags([-1.0, -1.0], [-1, 1], (3, 3))
    >>> print(f"{lhx.gmrf_logpdf([1, 0, 1], [2.0, 1.0], [scipy.sparse.identity(3), neighbours]):.4f}")
    -4.0637
    """
    matrices, field, weights = _checked(matrices), jnp.asarray(u), jnp.atleast_1d(jnp.asarray(weights))
    size = matrices[0].shape[0]
    if weights.shape != (len(matrices),):
        raise ValueError(
            f"weights has shape {weights.shape}. Give one number for each of the {len(matrices)} matrices."
        )
    if field.size != size and field.shape[-1:] != (size,):
        raise ValueError(f"u has shape {field.shape}, but the matrices are {size} × {size}. Give it {size} values.")
    rows, columns = scipy.sparse.tril(sum(map(abs, matrices)), -1).nonzero()
    band, diagonal = band_of(size, rows, columns), np.arange(size)
    places = np.append(diagonal, rows), np.append(diagonal, columns)
    dtype = jnp.result_type(field, weights, 1.0)
    parts, weights = jnp.asarray(np.stack([matrix[places] for matrix in matrices]), dtype), weights.astype(dtype)
    entries = matmul(weights, parts)
    if field.size == size:
        squares = band.quadratic(entries, field.ravel())
    else:
        fields = field.reshape(-1, size)
        squares = each(lambda one: band.quadratic(entries, one), fields, len(fields)).reshape(field.shape[:-1])
    return (_jitted_log_determinant(band, parts, weights) - size * math.log(2 * math.pi) - squares) / 2


@jax.custom_jvp
def _log_determinant(band: Band, parts: Array, weights: Array) -> Array:
    """log det Q, where each row of `parts` holds one matrix's entries on the band's pattern."""
    return log_determinant(band, matmul(weights, parts))


@_log_determinant.defjvp
def _log_determinant_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    value, slopes = _with_slopes(*primals)
    return value, jnp.sum(slopes * tangents[2])


_jitted_log_determinant = jax.jit(_log_determinant)  # A fit traces the user's function anew at each call.


def _value_and_slopes(band: Band, parts: Array, weights: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda weights: log_determinant(band, matmul(weights, parts)))(weights)


_with_slopes = jax.custom_jvp(_value_and_slopes)


@_with_slopes.defjvp
def _with_slopes_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """The Hessian in the k weights takes k − 1 passes, however many parameters they depend on.

    Scaling all weights adds a constant, so Hessian·weights = −slopes, which gives the row of the largest term.
    """
    *fixed, weights = primals
    (value, slopes), hessian_times = jax.linearize(functools.partial(_value_and_slopes, *fixed), weights)
    axes = jnp.roll(jnp.eye(len(weights), dtype=weights.dtype), -jnp.argmax(jnp.abs(weights * slopes)), axis=0)
    other_rows = jax.lax.map(lambda axis: hessian_times(axis)[1], axes[1:])
    rolled_weights = matmul(axes, weights)
    hessian = matmul(
        axes.T, jnp.vstack([-(slopes + matmul(rolled_weights[1:], other_rows)) / rolled_weights[0], other_rows])
    )
    return (value, slopes), (jnp.sum(slopes * tangents[2]), matmul(hessian, tangents[2]))


def _checked(matrices: Any) -> list[Any]:
    """The matrices in SciPy's CSR form, once they are known to be square, symmetric and of one size."""
    given = matrices if isinstance(matrices, list | tuple) else [matrices]
    if not given or not all(scipy.sparse.issparse(matrix) or isinstance(matrix, np.ndarray | list) for matrix in given):
        raise ValueError(
            "matrices must be a list of SciPy sparse matrices or NumPy arrays. Their pattern must be known before the "
            "fit, so let the likelihood close over them, and keep them out of the data."
        )
    found = [scipy.sparse.csr_array(matrix, dtype=float) for matrix in given]
    for number, matrix in enumerate(found):
        if matrix.shape != (found[0].shape[0],) * 2:
            raise ValueError(f"matrices[{number}] has shape {matrix.shape}. All must be square, and of one size.")
        if not abs(matrix - matrix.T).max() <= _MOST_ASYMMETRY * abs(matrix).max():
            raise ValueError(f"matrices[{number}] is not symmetric, or not finite. Give both triangles, as in A + A.T.")
    return found
