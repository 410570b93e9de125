"""Columns of a Cholesky factor, whose signs mean nothing, and whose bound at 0 is an ordinary maximum in them."""

import numpy as np
from jax import Array

from likelihax.engine.parameters.transform import Transform
from likelihax.engine.status import Status
from likelihax.support.execution.control import xp
from likelihax.support.numerics.linalg import epsilon


def unfolded(transform: Transform, theta: Array, cov: Array | None, status: Array) -> tuple[Array, Array | None, Array]:
    """θ and its covariance with each column's diagonal entry positive; and the entries that are as good as 0."""
    leaders, columns = transform.folds
    flips = xp.any(columns & (theta[leaders] < 0)[:, None], axis=0)
    signs = xp.where(flips, -1, xp.ones_like(theta))
    if cov is None:
        return signs * theta, None, xp.zeros(len(theta), bool)
    # At 0 such an entry would lose less than √ε of log-likelihood.
    is_idle = theta**2 <= epsilon(theta) ** 0.5 * xp.diagonal(cov)
    is_at_top = (status >= Status.CONVERGED.value) & (status <= Status.SINGULAR.value)
    vanished = xp.any(columns & xp.all(is_idle | ~columns, axis=1)[:, None], axis=0)
    vanished = is_at_top & (vanished | (is_idle & np.isin(np.arange(len(theta)), leaders)))
    return signs * theta, cov * signs * signs[:, None], vanished
