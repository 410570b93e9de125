"""The linear predictor η = X·coef + intercept, and what follows for any likelihood that depends on it alone."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from likelihax.support.linalg import matmul


class LinearParams(NamedTuple):
    coef: Array
    intercept: Array | None  # None in a model without one


def predictor(params: LinearParams, x: Array) -> Array:
    eta = matmul(x, jnp.asarray(params.coef, x.dtype))
    return eta if params.intercept is None else eta + params.intercept


def chain_rule(params: LinearParams, x: Array, slope: Array, curvature: Array) -> tuple[Array, Array]:
    """The gradient Z'·slope and the information Z'·diag(curvature)·Z, where Z is X with a column of ones."""
    # One product gives everything that involves X. On small fits each call costs more than its arithmetic.
    products = matmul(jnp.vstack([x.T * curvature, curvature, slope]), x)
    square, cross, gradient = products[:-2], products[-2:-1], products[-1]
    if params.intercept is None:
        return gradient, square
    return jnp.append(gradient, jnp.sum(slope)), jnp.block([[square, cross.T], [cross, jnp.sum(curvature)]])


def centre_columns(x: Array) -> tuple[Array, Array]:
    """A column such as the calendar year is nearly the intercept again until it is centred.

    The origin is the median of three rows. It needs no pass over the data, ignores an outlier, keeps a dummy a dummy,
    and makes a constant column exactly 0.
    """
    first, middle, last = x[0], x[len(x) // 2], x[-1]
    origin = stop_gradient(jnp.clip(middle, jnp.minimum(first, last), jnp.maximum(first, last)))
    return x - origin, origin


def shift_intercept(params: LinearParams, origin: Array) -> LinearParams:
    assert params.intercept is not None
    return params._replace(intercept=params.intercept + jnp.sum(params.coef * origin))
