"""The links of a GLM, each with the logs of its mean in a form that keeps their digits in both tails."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from likelihax.support.special import log1mexp


class Link(NamedTuple):
    of: Callable[[Array], Array]  # η, from the mean
    mean: Callable[[Array], Array]
    log_mean: Callable[[Array], Array]
    log_complement: Callable[[Array], Array]  # log(1 − mean)
    low: float = -math.inf  # the range of the mean
    high: float = math.inf


def _log_normal_cdf(eta: Array) -> Array:
    tail = special.log_ndtr(jnp.where(eta > 0, -eta, eta), series_order=6)
    return jnp.where(eta > 0, jnp.log1p(-jnp.exp(tail)), tail)


def _log_gumbel_cdf(eta: Array) -> Array:
    """log(1 − exp(−exp η)). Far below 0 two terms of its series are exact, and from η = 7 on it is 0."""
    far = eta < math.log(jnp.finfo(eta.dtype).eps) / 2
    hazard = jnp.exp(jnp.minimum(eta, 7))
    return jnp.where(far, eta - hazard / 2, log1mexp(-jnp.where(far, 1, hazard)))


LINKS = {
    "identity": Link(lambda mean: mean, lambda eta: eta, jnp.log, lambda eta: jnp.log1p(-eta)),
    "log": Link(jnp.log, jnp.exp, lambda eta: eta, log1mexp, low=0),
    "logit": Link(special.logit, jax.nn.sigmoid, jax.nn.log_sigmoid, lambda eta: jax.nn.log_sigmoid(-eta), 0, 1),
    "probit": Link(special.ndtri, special.ndtr, _log_normal_cdf, lambda eta: _log_normal_cdf(-eta), 0, 1),
    "cloglog": Link(
        lambda mean: jnp.log(-jnp.log1p(-mean)),
        lambda eta: -jnp.expm1(-jnp.exp(eta)),
        _log_gumbel_cdf,
        lambda eta: -jnp.exp(eta),
        0,
        1,
    ),
    "inverse": Link(jnp.reciprocal, jnp.reciprocal, lambda eta: -jnp.log(eta), lambda eta: jnp.log1p(-1 / eta)),
}
