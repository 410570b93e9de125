"""Link functions, each with the logs of its parameter in a form that keeps their digits in both tails."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy
from jax import Array

from likelihax.support.execution.control import with_numpy_body, xp
from likelihax.support.numerics.special import LOG_TAU, log1mexp, logistic_parts, safe_log

GUMBEL_END = 7  # From this η on, exp(−exp η) is 0 in float64.


class Link(NamedTuple):
    """A link between a parameter's value and its linear predictor η. Each function but `of` takes η."""

    of: Callable[[Array], Array]  # η, from the value
    value: Callable[[Array], Array]
    slope: Callable[[Array], Array]  # d value / dη
    log: Callable[[Array], Array]
    log_complement: Callable[[Array], Array]  # log(1 − value)
    low: float = -math.inf  # the range of the value
    high: float = math.inf
    reciprocal: Callable[[Array], Array] | None = None  # if there is a better way than dividing

    def start_for(self, value: Array) -> Array:
        """The η of this value, or of ½ if the link cannot reach it."""
        eta = self.of(value)
        return xp.where(xp.isfinite(eta), eta, self.of(xp.full_like(eta, 0.5)))


class Parameter(NamedTuple):
    """A parameter of a family, held on the scale of a link, so that none of its forms is computed from another."""

    link: Link
    eta: Array

    @property
    def value(self) -> Array:
        return self.link.value(self.eta)

    @property
    def log(self) -> Array:
        return self.link.log(self.eta)

    @property
    def log_complement(self) -> Array:
        return self.link.log_complement(self.eta)

    @property
    def reciprocal(self) -> Array:
        return self.link.reciprocal(self.eta) if self.link.reciprocal else 1 / self.value

    def where_counted(self, count: Array) -> "Parameter":
        """The parameter, but ½ where the count is 0, so that count·log is 0 there with finite derivatives."""
        if self.link is LOGIT:  # Its logs are always finite.
            return self
        return self._replace(eta=xp.where(count == 0, self.link.of(xp.asarray(0.5, self.eta.dtype)), self.eta))


@with_numpy_body(lambda eta: scipy.special.log_ndtr(eta))
def _log_normal_cdf(eta: Array) -> Array:
    tail = jax.scipy.special.log_ndtr(xp.where(eta > 0, -eta, eta), series_order=6)
    return xp.where(eta > 0, xp.log1p(-xp.exp(tail)), tail)


def _log_gumbel_cdf(eta: Array) -> Array:
    """log(1 − exp(−exp η)). Far below 0 two terms of its series are exact, and from `GUMBEL_END` on it is 0."""
    far = eta < math.log(np.finfo(eta.dtype).eps) / 2
    hazard = xp.exp(xp.minimum(eta, GUMBEL_END))
    return xp.where(far, eta - hazard / 2, log1mexp(-xp.where(far, 1, hazard)))


IDENTITY = Link(
    of=lambda value: value,
    value=lambda eta: eta,
    slope=lambda eta: xp.ones_like(eta),
    log=lambda eta: xp.log(eta),
    log_complement=lambda eta: xp.log1p(-eta),
)
LOG = Link(
    of=lambda value: xp.log(value),
    value=lambda eta: xp.exp(eta),
    slope=lambda eta: xp.exp(eta),
    log=lambda eta: eta,
    log_complement=log1mexp,
    low=0,
    reciprocal=lambda eta: xp.exp(-eta),
)
LOGIT = Link(
    of=lambda value: xp.logit(value),
    value=lambda eta: xp.sigmoid(eta),
    slope=lambda eta: logistic_parts(eta)[1],
    log=lambda eta: xp.log_sigmoid(eta),
    log_complement=lambda eta: xp.log_sigmoid(-eta),
    low=0,
    high=1,
)
PROBIT = Link(
    of=lambda value: xp.ndtri(value),
    value=lambda eta: xp.ndtr(eta),
    slope=lambda eta: xp.exp(-(eta**2 + LOG_TAU) / 2),
    log=_log_normal_cdf,
    log_complement=lambda eta: _log_normal_cdf(-eta),
    low=0,
    high=1,
)
CLOGLOG = Link(
    of=lambda value: xp.log(-xp.log1p(-value)),
    value=lambda eta: -xp.expm1(-xp.exp(eta)),
    slope=lambda eta: xp.exp(eta - xp.exp(eta)),
    log=_log_gumbel_cdf,
    log_complement=lambda eta: -xp.exp(eta),
    low=0,
    high=1,
)
INVERSE = Link(
    of=lambda value: 1 / value,
    value=lambda eta: 1 / eta,
    slope=lambda eta: -1 / eta**2,
    log=lambda eta: -xp.log(eta),
    log_complement=lambda eta: xp.log1p(-1 / eta),
    reciprocal=lambda eta: eta,
)
LINKS = {"identity": IDENTITY, "log": LOG, "logit": LOGIT, "probit": PROBIT, "cloglog": CLOGLOG, "inverse": INVERSE}

# The identity link for a density's parameter, which a closed form may put on its bound: its logs are safe there.
UP_TO_THE_EDGE = IDENTITY._replace(log=safe_log, log_complement=lambda eta: safe_log(1 - eta))
