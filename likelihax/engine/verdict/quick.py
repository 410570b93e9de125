"""The quick test, which costs nothing beyond the Newton steps. It only ever accepts."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.support.linalg import Inverse, epsilon

# How far a pivot may move in a step, and how far it may lie from that of a subsample whose steps converged.
STEADY = 0.05
STEADY_BESIDE_A_SAMPLE = 0.25


def is_strict_maximum(gain: Array, tol: Array, inverse: Inverse, gain_a_step_ago: Array, steady: Array) -> Array:
    """No gain is left, the information is safely definite, and a full Newton step left its pivots `steady`.

    The last part tells a maximum from a slope that flattens out for ever. On the way to infinity the gain vanishes too,
    but each step divides the curvature along it by about e, however small it already is. The gain must also
    have fallen as fast as it does only if the Hessian is right, which it is not where a derivative has underflowed.
    """
    quadratic = gain <= jnp.maximum(gain_a_step_ago / 100, epsilon(gain) ** 1.5)
    return (gain <= tol) & quadratic & (inverse.inflation < epsilon(gain) ** -0.5) & jnp.all(steady)


def has_flattened(inverse: Inverse, sharpest: Array, bounded: np.ndarray) -> Array:
    """Whether a curvature may be mere rounding, as on a flat ridge. Scaling to a unit diagonal would hide that.

    It is measured against its own earlier size, and for a log or logit coordinate, which has no units, against 1.
    """
    return jnp.any(inverse.pivots < epsilon(sharpest) ** 0.75 * jnp.maximum(sharpest, bounded))


def is_faint(curvatures: Array, bounded: np.ndarray) -> Array:
    """The log or logit coordinates so flat that a formula which cancels towards its bound may be mostly noise.

    Its curvature then falls and its rounding grows until they meet near √ε, where Newton's steps find false maxima.
    """
    return bounded & (jnp.abs(curvatures) < epsilon(curvatures) ** (1 / 3))
