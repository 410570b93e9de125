"""Small vectors and matrices, one for each row or level. That axis comes last, so that the arithmetic runs along it."""

from typing import Any

import numpy as np
from jax import Array

from likelihax.support.execution.control import with_numpy_body, xp
from likelihax.support.numerics.linalg import LONGEST_WRITTEN_OUT


@with_numpy_body(lambda matrices, vectors: np.einsum("...ln,ln->...n", matrices, vectors))
def times(matrices: Array, vectors: Array) -> Array:
    """(..., l, n) times (l, n). A short sum is written out, and fuses with its neighbours."""
    if len(vectors) > LONGEST_WRITTEN_OUT:
        return xp.sum(matrices * vectors, axis=-2)
    return sum(matrices[..., column, :] * vectors[column] for column in range(len(vectors)))  # type: ignore[return-value]


@with_numpy_body(lambda left, right: np.einsum("kln,lmn->kmn", left, right))
def product(left: Array, right: Array) -> Array:
    """(k, l, n) times (l, m, n): a matrix product for each row."""
    return sum(left[:, inner, None] * right[inner] for inner in range(len(right)))  # type: ignore[return-value]


@with_numpy_body(lambda values, index: np.take(values, index, axis=-1))
def gathered(values: Array, index: Any) -> Array:
    """`values[..., index]`. NumPy's indexing would put the rows first in memory, which slows its products."""
    return values[..., index]


def flipped(matrices: Array) -> Array:
    """Each row's matrix, transposed."""
    return matrices.swapaxes(0, 1)


def _summed_in_numpy(values: np.ndarray, index: np.ndarray, size: int) -> np.ndarray:
    flat = values.reshape(-1, index.size)
    sums = np.array([np.bincount(index.ravel(), series, size) for series in flat], values.dtype)
    return sums.reshape(*values.shape[: values.ndim - index.ndim], size)


@with_numpy_body(_summed_in_numpy)
def summed(values: Array, index: Any, size: int) -> Array:
    """(..., size): sums of `values` by `index`, whose shape is that of their last axes."""
    return xp.zeros((*values.shape[: values.ndim - index.ndim], size), values.dtype).at[..., index].add(values)


def identity(size: int, like: Array) -> Array:
    """(size, size, 1): the identity in the dtype of `like`, to broadcast over the rows."""
    return xp.eye(size, dtype=like.dtype)[:, :, None]


def inverse_roots(matrices: Any) -> tuple[Array, Array]:
    """Upper triangular R with RR' each matrix's inverse, and the pivots, whose product is its determinant.

    It is Gram–Schmidt in the matrix's inner product. A negative pivot counts by its size, so a step still climbs.
    """
    roots, pivots = identity(len(matrices), matrices) + xp.zeros_like(matrices), []
    for column, offsets in enumerate(np.arange(len(matrices))[:, None] - np.arange(len(matrices))[:, None, None]):
        overlaps = times(flipped(roots), times(matrices, roots[:, column]))
        pivots.append(overlaps[column])
        cleared = roots - roots[:, column, None] * (overlaps / pivots[-1])
        roots = xp.where(offsets > 0, cleared, xp.where(offsets == 0, roots * xp.rsqrt(xp.abs(pivots[-1])), roots))
    return roots, xp.stack(pivots)
