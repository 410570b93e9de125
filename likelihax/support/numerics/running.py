"""Running sums that decay or restart: yᵢ = carryᵢ·yᵢ₋₁ + termsᵢ along the last axis, and its transpose.

A difference of two cumulative sums would do the same, but would lose a small sum that follows a large one.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from likelihax.support.execution.control import with_numpy_body, xp


def _by_substitution(carry: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """`running_sum` in NumPy, where LAPACK solves the recurrence as a bidiagonal system."""
    if not terms.size:
        return terms
    band = np.zeros((2, len(carry)), terms.dtype, "F")
    band[1, :-1] = -carry[1:]
    solve = scipy.linalg.get_lapack_funcs("tbtrs", (band,))
    return solve(band, np.atleast_2d(terms).T, uplo="L", diag="U")[0].T.reshape(terms.shape)


@with_numpy_body(_by_substitution)
def running_sum(carry: Array, terms: Array) -> Array:
    """yᵢ = carryᵢ·yᵢ₋₁ + termsᵢ along the last axis: a sequential scan on a CPU, and a parallel one elsewhere."""

    def in_turn(carry: Array, terms: Array) -> Array:
        def add(total: Array, given: Any) -> tuple[Array, Array]:
            return (given[0] * total + given[1],) * 2

        return jax.lax.scan(add, jnp.zeros_like(terms[..., 0]), (carry, terms.T))[1].T

    def in_pairs(carry: Array, terms: Array) -> Array:
        pair = jnp.broadcast_to(carry, terms.shape), terms
        return jax.lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), pair, axis=terms.ndim - 1)[1]

    return jax.lax.platform_dependent(carry, terms, cpu=in_turn, default=in_pairs)


def remaining_sum(carry: Array, terms: Array) -> Array:
    """yᵢ = carryᵢ₊₁·yᵢ₊₁ + termsᵢ along the last axis: the transpose of `running_sum`."""
    return running_sum(xp.roll(carry[::-1], 1), terms[..., ::-1])[..., ::-1]


@with_numpy_body(lambda values: np.maximum.accumulate(values, axis=-1))
def running_max(values: Array) -> Array:
    return jax.lax.cummax(values, axis=values.ndim - 1)
