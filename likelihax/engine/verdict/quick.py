"""The quick test, which costs nothing beyond the Newton steps. It only ever accepts."""

import jax.numpy as jnp
from jax import Array

from likelihax.support.linalg import Inverse, epsilon


def is_strict_maximum(gain: Array, tol: Array, inverse: Inverse, pivots_a_step_ago: Array) -> Array:
    """No gain is left, the information is safely definite, and a full Newton step left its pivots as they were.

    The last part tells a maximum from a slope that flattens out for ever. On the way to infinity the gain vanishes too,
    but each step divides the curvature along it by about e, however small it already is.
    """
    steady = jnp.abs(inverse.pivots - pivots_a_step_ago) < 0.05 * pivots_a_step_ago
    return (gain <= tol) & (inverse.inflation < epsilon(gain) ** -0.5) & jnp.all(steady)
