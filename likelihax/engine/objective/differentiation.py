"""First and second derivatives of a function that JAX may be able to differentiate only once, or in one mode."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.data.problem import Differentiation
from likelihax.support.execution.control import each, loop, select, xp
from likelihax.support.numerics.linalg import epsilon

ValueAndGradient = Callable[[Array], tuple[Array, Array]]
_MOST_STEP_SIZES = 6


class Derivatives(NamedTuple):
    value: Array
    gradient: Array
    information: Array  # the negated Hessian


def value_and_gradient(function: Callable[[Array], Array], modes: Differentiation) -> ValueAndGradient:
    if modes.reverse:
        return jax.value_and_grad(function)
    return lambda u: jax.jacfwd(lambda v: (function(v),) * 2, has_aux=True)(u)[::-1]


def second_derivatives(both: ValueAndGradient, u: Array, directions: Array | None, at_once: int) -> Derivatives:
    """The value, the gradient, and the information times each row of `directions`, by linearising `both`."""
    (value, gradient), push = jax.linearize(both, u)
    directions = jnp.eye(len(u), dtype=u.dtype) if directions is None else directions
    return Derivatives(value, gradient, -each(push, directions, at_once)[1])


def with_gradient(value: Callable[[Array], Array], both: ValueAndGradient) -> Callable[[Array], Array]:
    """`value` with its derivative taken from `both`, for a library that will differentiate it."""
    function = jax.custom_jvp(lambda u: jnp.asarray(value(xp.asarray(u))))

    @function.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        found, gradient = map(jnp.asarray, both(xp.asarray(primals[0])))
        return found, gradient @ tangents[0]

    return function


class _Difference(NamedTuple):
    product: Array  # the best so far
    error: Array  # its relative error, before the extrapolation
    step: Array  # the next to try
    tries: Any


def by_differences(both: ValueAndGradient, u: Array, direction: Array, bounded: np.ndarray) -> Array:
    """The information times `direction`, from central differences of the gradient over two steps, extrapolated.

    The function is a log-likelihood per unit of weight, so the right step is a small share of 1/√curvature, whatever
    the units. The first guess assumes units of about 1, and stands if the two differences agree.
    """
    share = epsilon(u) ** 0.2
    longest = 1 / xp.max(xp.where(bounded, xp.abs(direction), 0))  # a factor of e in a log coordinate

    def attempt(last: _Difference) -> _Difference:
        multiples = xp.asarray([-1, 1, -2, 2], u.dtype)
        slopes = each(lambda multiple: both(u + multiple * last.step * direction)[1], multiples)
        near, far = (slopes[0] - slopes[1]) / (2 * last.step), (slopes[2] - slopes[3]) / (4 * last.step)
        curvature = xp.abs(near @ direction)
        error = xp.abs((far - near) @ direction) / curvature
        ideal = xp.minimum(share * xp.rsqrt(curvature), share * longest)
        # Where the step was already right for the curvature, it is the higher derivatives that need a shorter one.
        factor = xp.clip(ideal / last.step, 1e-4, 1e4)
        factor = xp.where(xp.isnan(factor), 1e-4, xp.where((factor > 0.1) & (factor < 10), 0.05, factor))
        best = select((error < last.error) | (last.tries == 0), ((4 * near - far) / 3, error), last[:2])
        return _Difference(best[0], xp.fmin(best[1], np.inf), last.step * factor, last.tries + 1)

    first = share / xp.max(xp.abs(direction) / xp.where(bounded, 1, xp.maximum(xp.abs(u), 1)))
    start = _Difference(0 * u, xp.asarray(np.inf, u.dtype), first, np.int32(0))

    def is_inaccurate(last: _Difference) -> Array:
        return (last.error > 10 * share**2) & (last.tries < _MOST_STEP_SIZES) & xp.isfinite(last.step)

    return loop(is_inaccurate, attempt, start).product
