"""The response distributions of a GLM. Each takes the log of its dispersion φ, and ignores it if it has none."""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.models.linear import predictor
from likelihax.models.links import LINKS, Link
from likelihax.support.special import LOG_TAU, excess, gamma_normaliser, log_poisson_peak, log_rising
from likelihax.support.values import FINITE, Allowed, positive_reals, whole_counts


class Response(NamedTuple):
    y: Array
    trials: Any  # 1 but in a binomial
    log_y: Array  # 0 where y is not positive
    constant: Array  # the part of the log-likelihood that has no parameter


class Family:
    default_link: ClassVar[str] = "log"
    allowed: ClassVar[Allowed] = FINITE
    has_dispersion: ClassVar[bool] = True
    low: ClassVar[float] = 0  # the range of the mean
    high: ClassVar[float] = math.inf
    unbounded_remedy: ClassVar[str] = (
        "If the dispersion is flagged, the model fits every row exactly: use fewer columns, or hold it with "
        'constraints={"dispersion": lhx.fixed()}. Otherwise the link cannot reach some means: use the default link.'
    )

    @property
    def means(self) -> Allowed:
        return Allowed(
            lambda mean: (mean >= self.low) & (mean <= self.high) & (abs(mean) < math.inf),
            f"values from {self.low:g} to {self.high:g}",
            f'link="{self.default_link}" keeps it there.',
        )

    def response(self, y: Array, trials: Any) -> Response:
        log_y = jnp.log(jnp.where(y > 0, y, 1))
        return Response(y, trials, log_y, self._constant(y, trials, log_y) + 0 * y)

    def _constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        raise NotImplementedError

    def kernel(self, link: Link, eta: Array, log_dispersion: Array, response: Response) -> Array:
        """Each row's log-likelihood, less its constant."""
        raise NotImplementedError

    def variance(self, mean: Array, dispersion: Any) -> Array:
        """Of one trial."""
        raise NotImplementedError

    def draw(self, key: Array, mean: Array, dispersion: Array, trials: Any) -> Array:
        raise NotImplementedError

    def rough_mean(self, response: Response) -> Array:
        """Each row's own mean, moved off the edge of the range."""
        return response.y

    def rough_dispersion(self, y: Array, mean: Array, shares: Array) -> Array:
        """By moments, and above 0. `shares` are weights that sum to 1."""
        estimate = shares @ ((y - mean) ** 2 / self.variance(mean, 1))
        rounding = shares @ ((jnp.finfo(y.dtype).eps ** 0.75 * mean) ** 2 / self.variance(mean, 1))
        return jnp.where(estimate + rounding == 0, 1, estimate + rounding)

    def deviance(self, link: Link, eta: Array, log_dispersion: Array, response: Response) -> Array:
        """Each row's 2φ·(saturated log-likelihood − log-likelihood), which does not depend on φ."""
        return self._twice_the_gap(link, eta, jnp.zeros_like(log_dispersion), response)

    def _twice_the_gap(self, link: Link, eta: Array, log_dispersion: Array, response: Response) -> Array:
        own_mean = response.y / jnp.maximum(response.trials, 1)
        saturated = self.kernel(LINKS["identity"], own_mean, log_dispersion, response)
        return 2 * (saturated - self.kernel(link, eta, log_dispersion, response))


def _counted(count: Array, log_of: Any, link: Link, eta: Array) -> Array:
    """count·log_of(η), which is 0 with finite derivatives for a count of 0, whatever the log."""
    return count * log_of(jnp.where(count == 0, link.of(jnp.asarray(0.5, eta.dtype)), eta))


class GaussianFamily(Family):
    default_link = "identity"
    low = -math.inf

    def _constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return -LOG_TAU / 2

    def kernel(self, link: Link, eta: Array, log_dispersion: Array, response: Response) -> Array:
        return -(log_dispersion + ((response.y - link.mean(eta)) * jnp.exp(-log_dispersion / 2)) ** 2) / 2

    def variance(self, mean: Array, dispersion: Any) -> Array:
        return dispersion * jnp.ones_like(mean)

    def draw(self, key: Array, mean: Array, dispersion: Array, trials: Any) -> Array:
        return mean + jnp.sqrt(dispersion) * jax.random.normal(key, mean.shape, mean.dtype)


class BinomialFamily(Family):
    default_link = "logit"
    allowed = whole_counts("whole counts of at least 0", "For proportions, pass y as the pair (successes, trials).")
    has_dispersion = False
    high = 1
    unbounded_remedy = predictor.SEPARATED

    def _constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        if not jnp.ndim(trials):
            return 0
        # log C(n, y), by way of each outcome's peak, so that no terms of the size of log n! cancel.
        peak = log_poisson_peak(y) + log_poisson_peak(trials - y) - log_poisson_peak(trials)
        return peak - self.kernel(LINKS["identity"], y / jnp.maximum(trials, 1), y, Response(y, trials, y, y))

    def kernel(self, link: Link, eta: Array, log_dispersion: Array, response: Response) -> Array:
        failures = response.trials - response.y
        return _counted(response.y, link.log_mean, link, eta) + _counted(failures, link.log_complement, link, eta)

    def variance(self, mean: Array, dispersion: Any) -> Array:
        return mean * (1 - mean)

    def draw(self, key: Array, mean: Array, dispersion: Array, trials: Any) -> Array:
        return jax.random.binomial(key, jnp.asarray(trials, mean.dtype), mean, dtype=mean.dtype)

    def rough_mean(self, response: Response) -> Array:
        return (response.y + 0.5) / (response.trials + 1)


class PoissonFamily(Family):
    allowed = whole_counts(
        "whole counts of at least 0", "For rates, pass the counts, with log(exposure) as the offset."
    )
    has_dispersion = False
    unbounded_remedy = (
        "A group of rows has only zero counts, so the flagged estimates are infinite. "
        "Merge it with another, or add penalty=lhx.ridge(1.0) if any count is above 0."
    )

    def _constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return log_poisson_peak(y)

    def kernel(self, link: Link, eta: Array, log_dispersion: Array, response: Response) -> Array:
        y = response.y
        misfit = _counted(y, lambda eta: excess(link.log_mean(eta) - response.log_y), link, eta)
        return -jnp.where(y == 0, link.mean(eta), misfit)

    def variance(self, mean: Array, dispersion: Any) -> Array:
        return mean

    def draw(self, key: Array, mean: Array, dispersion: Array, trials: Any) -> Array:
        return jax.random.poisson(key, mean)

    def rough_mean(self, response: Response) -> Array:
        return response.y + 0.5


class NegativeBinomialFamily(PoissonFamily):
    has_dispersion = True

    def _constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return log_poisson_peak(y) - y * (log_y - 1)

    def kernel(self, link: Link, eta: Array, log_dispersion: Array, response: Response) -> Array:
        y, dispersion = response.y, jnp.exp(log_dispersion)
        spread = (y + jnp.exp(-log_dispersion)) * jnp.log1p(dispersion * link.mean(eta))
        return log_rising(y, dispersion) + _counted(y, link.log_mean, link, eta) - spread

    def variance(self, mean: Array, dispersion: Any) -> Array:
        return mean + dispersion * mean**2

    def draw(self, key: Array, mean: Array, dispersion: Array, trials: Any) -> Array:
        rate_key, count_key = jax.random.split(key)
        return jax.random.poisson(count_key, GammaFamily().draw(rate_key, mean, dispersion, trials))

    def rough_dispersion(self, y: Array, mean: Array, shares: Array) -> Array:
        estimate = shares @ (((y - mean) ** 2 - y) / mean) / (shares @ mean)
        return jnp.maximum(estimate, 0.05 / (1 + shares @ mean))

    def deviance(self, link: Link, eta: Array, log_dispersion: Array, response: Response) -> Array:
        """Here φ is a shape and no scale, so it stays as it is."""
        return self._twice_the_gap(link, eta, log_dispersion, response)


class GammaFamily(Family):
    allowed = positive_reals("values above 0", "Model the zeros apart, or choose another family.")

    def _constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return -log_y

    def kernel(self, link: Link, eta: Array, log_dispersion: Array, response: Response) -> Array:
        misfit = excess(response.log_y - link.log_mean(eta))
        return gamma_normaliser(-log_dispersion) - misfit * jnp.exp(-log_dispersion)

    def variance(self, mean: Array, dispersion: Any) -> Array:
        return dispersion * mean**2

    def draw(self, key: Array, mean: Array, dispersion: Array, trials: Any) -> Array:
        return mean * dispersion * jax.random.gamma(key, 1 / dispersion, mean.shape, mean.dtype)


class InverseGaussianFamily(Family):
    allowed = GammaFamily.allowed

    def _constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return -(LOG_TAU + 3 * log_y) / 2

    def kernel(self, link: Link, eta: Array, log_dispersion: Array, response: Response) -> Array:
        misfit = (jnp.exp(response.log_y - link.log_mean(eta)) - 1) ** 2 / response.y
        return -(log_dispersion + misfit * jnp.exp(-log_dispersion)) / 2

    def variance(self, mean: Array, dispersion: Any) -> Array:
        return dispersion * mean**3

    def draw(self, key: Array, mean: Array, dispersion: Array, trials: Any) -> Array:
        return jax.random.wald(key, mean * dispersion, dtype=mean.dtype) / dispersion


FAMILIES: dict[str, Family] = {
    "gaussian": GaussianFamily(),
    "binomial": BinomialFamily(),
    "poisson": PoissonFamily(),
    "gamma": GammaFamily(),
    "inverse_gaussian": InverseGaussianFamily(),
    "negative_binomial": NegativeBinomialFamily(),
}
