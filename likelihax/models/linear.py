"""The linear predictor η = X·coef + intercept, and what follows for any likelihood that depends on it alone."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from likelihax.support.linalg import matmul


class LinearParams(NamedTuple):
    coef: Array
    intercept: Array | None  # None in a model without one


def predictor(params: LinearParams, x: Array) -> Array:
    eta = matmul(x, jnp.asarray(params.coef, x.dtype))
    return eta if params.intercept is None else eta + params.intercept


def chain_rule(params: LinearParams, x: Array, slope: Array, curvature: Array) -> tuple[Array, Array]:
    """The gradient Z'·slope and the information Z'·diag(curvature)·Z, where Z is X with a column of ones."""
    design = x.T if params.intercept is None else jnp.vstack([x.T, jnp.ones(len(x), x.dtype)])
    return matmul(design, slope), matmul(design * curvature, design.T)


def centre_columns(x: Array, weights: Array) -> tuple[Array, Array]:
    """A column such as the calendar year is nearly the intercept again until it is centred."""
    # Measured from a row, a constant column becomes exactly 0, not a rounding error that would need a huge coefficient.
    origin = x[0] + matmul(weights, x - x[0]) / jnp.sum(weights)
    return x - origin, origin


def shift_intercept(params: LinearParams, origin: Array) -> LinearParams:
    return params._replace(intercept=params.intercept + jnp.sum(params.coef * origin))
