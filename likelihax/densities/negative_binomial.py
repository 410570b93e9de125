"""The negative binomial distribution: a Poisson whose mean is drawn from a gamma, with variance μ + φμ²."""

from types import MappingProxyType
from typing import Any

import jax
from jax import Array

from likelihax.densities.family import Jet, Limit, MeanFamily, Response
from likelihax.densities.gamma import GAMMA
from likelihax.densities.poisson import POISSON
from likelihax.support.execution.control import xp
from likelihax.support.numerics.incomplete import Tails, beta_tails
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.numerics.links import Parameter
from likelihax.support.numerics.special import log_poisson_peak, log_rising, log_rising_derivatives
from likelihax.support.trees import node


@node
class NegativeBinomialFamily(MeanFamily):
    links = MappingProxyType({"mean": "log", "dispersion": "log"})
    support = POISSON.support
    discrete = True
    limits = MappingProxyType({"dispersion": Limit(-1, "There is no overdispersion, so the counts are Poisson.")})

    def constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return log_poisson_peak(y) - y * (log_y - 1)

    def kernel(self, response: Response, mean: Parameter, dispersion: Parameter) -> Array:
        y, phi = response.y, dispersion.value
        log_normaliser = (y + dispersion.reciprocal) * xp.log1p(phi * mean.value)
        return log_rising(y, phi) + y * mean.where_counted(y).log - log_normaliser

    def written_jet(self, response: Response, *parameters: Parameter) -> Jet:
        y, mean, phi = response.y, *(parameter.value for parameter in parameters)
        damping = 1 / (1 + phi * mean)
        damped = mean * damping  # below both μ and 1/φ
        slope, share = (y - mean) * damping, phi * damped
        first, second = log_rising_derivatives(y, phi)
        # Near the Poisson bound these two cancel, and a mixed model takes differences of what is left.
        overdispersion = phi * mean
        series = mean * overdispersion * (1 / 2 - overdispersion * (2 / 3 - overdispersion * 3 / 4))
        difference = xp.where(
            overdispersion < epsilon(overdispersion) ** 0.25, series, xp.log1p(overdispersion) / phi - damped
        )
        log_curvature = difference - (mean - y) * damping * share - second
        curvature, cross = damped * (1 + phi * y) * damping, slope * share
        return Jet([slope, first + difference - y * share], [[curvature, cross], [cross, log_curvature]])

    def inner_tails(self, response: Response, mean: Parameter, dispersion: Parameter) -> Tails:
        odds = mean.log + dispersion.log
        return beta_tails(-dispersion.log, xp.log1p(response.y), xp.log_sigmoid(-odds), xp.log_sigmoid(odds))

    def variance_at(self, mean: Array, dispersion: Any) -> Array:
        return mean + dispersion * mean**2

    def sample(self, key: Array, mean: Array, dispersion: Array, *, trials: Any = 1) -> Array:  # type: ignore[override]
        rate_key, count_key = jax.random.split(key)
        return POISSON.sample(count_key, GAMMA.sample(rate_key, mean, dispersion))

    def rough_first(self, response: Response) -> Array:
        return POISSON.rough_first(response)

    def rough_dispersion(self, y: Array, mean: Array, shares: Array) -> Array:
        estimate = shares @ (((y - mean) ** 2 - y) / mean) / (shares @ mean)
        return xp.maximum(estimate, 0.05 / (1 + shares @ mean))

    def deviance(self, response: Response, mean: Parameter, *others: Parameter) -> Array:
        """Each row's deviance at the fitted φ, which here shapes the distribution and does not merely scale it."""
        return self.scaled_deviance(response, mean, *others)


NEGATIVE_BINOMIAL = NegativeBinomialFamily()
