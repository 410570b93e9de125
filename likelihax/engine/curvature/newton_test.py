"""The quick test for a strict maximum, which costs nothing beyond the Newton steps. It accepts, or cannot tell."""

import numpy as np
from jax import Array

from likelihax.support.execution.control import xp
from likelihax.support.numerics.linalg import Inverse, epsilon

_QUADRATIC_FALL = 100  # A step that divides the decrement by this much shows quadratic convergence.


def is_strict_maximum(decrement: Array, last_decrement: Array, steady: Array) -> Array:
    """Whether a point where the Newton decrement, g'H⁻¹g/2, has vanished is a maximum.

    The last full step must have left the information's pivots `steady`. On the way to infinity the decrement vanishes
    too, but each step divides the curvature along it by about e, however small it already is. The decrement must also
    have fallen as fast as it does only if the Hessian is right, which it is not where a derivative has underflowed.
    """
    quadratic = decrement <= xp.maximum(last_decrement / _QUADRATIC_FALL, epsilon(decrement) ** 1.5)
    return quadratic & xp.all(steady)


def is_safely_definite(inverse: Inverse, sharpest: Array, bounded: np.ndarray, exact: bool) -> Array:
    """Whether the information is positive definite by more than rounding, which is larger unless it is `exact`.

    Scaling to a unit diagonal would hide a flat ridge. So each pivot is also measured against its largest earlier size,
    `sharpest`, and for a log or logit coordinate, which has no units, against 1.
    """
    eps = epsilon(sharpest)
    flattened = xp.any(inverse.pivots < eps**0.75 * xp.maximum(sharpest, bounded))
    return (inverse.inflation < eps ** (-0.5 if exact else -0.25)) & ~flattened


def is_faint(curvatures: Array, bounded: np.ndarray) -> Array:
    """The log or logit coordinates so flat that a formula which cancels towards its bound may be mostly noise.

    Its curvature then falls and its rounding grows until they meet near √ε, where Newton's steps find false maxima.
    """
    return bounded & (xp.abs(curvatures) < epsilon(curvatures) ** (1 / 3))
