"""A family: a distribution of one number, written once, elementwise. Regressions and densities are both built on it."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from likelihax.densities.links import IDENTITY, LOG, Link, Parameter
from likelihax.support.control import xp
from likelihax.support.values import FINITE, Allowed


class Response(NamedTuple):
    """What depends on y alone, so that a fit works it out once."""

    y: Array
    trials: Any  # 1 but in a binomial
    log_y: Array  # 0 where y is not positive
    constant: Any  # the part of the log-density that has no parameter


class RowDerivatives(NamedTuple):
    """Of each row's log-likelihood: its slopes in η and in log φ, and its curvatures, which are positive at a peak."""

    slope: Array
    curvature: Array
    log_slope: Any = None
    log_curvature: Any = None
    cross_curvature: Any = None


class Family:
    """`kernel` is all that it must have. Parameters come in the order of `links`, and broadcast against y."""

    links: Mapping[str, str]  # each parameter's default
    support: Allowed = FINITE

    def kernel(self, response: Response, *parameters: Any) -> Array:
        """The log-density, less its constant."""
        raise NotImplementedError

    def constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return 0

    def sample(self, key: Array, *values: Any) -> Array:
        raise NotImplementedError

    def response(self, y: Array, trials: Any = 1) -> Response:
        log_y = xp.log(xp.where(y > 0, y, 1))
        return Response(y, trials, log_y, self.constant(y, trials, log_y))

    def log_density(self, y: Array, *parameters: Parameter) -> Array:
        response = self.response(y)
        return self.kernel(response, *parameters) + response.constant


class MeanFamily(Family):
    """What a GLM needs: the first parameter is the mean, and the variance follows from it and a dispersion φ."""

    low: ClassVar[float] = 0  # the range of the mean
    high: ClassVar[float] = math.inf

    def variance(self, mean: Array, dispersion: Any) -> Array:
        """Of one trial."""
        raise NotImplementedError

    def derivatives(self, response: Response, eta: Array, log_dispersion: Array) -> RowDerivatives | None:
        """Under the default link, if they are written out. Automatic ones take a while to compile."""
        return None

    @property
    def has_dispersion(self) -> bool:
        return len(self.links) > 1

    @property
    def means(self) -> Allowed:
        return Allowed(
            lambda mean: (mean >= self.low) & (mean <= self.high) & (abs(mean) < math.inf),
            f"values from {self.low:g} to {self.high:g}",
            f'link="{self.links["mean"]}" keeps it there.',
        )

    def parameters(self, link: Link, eta: Array, log_dispersion: Array) -> tuple[Parameter, ...]:
        """The family's own, from a GLM's."""
        return (Parameter(link, eta), Parameter(LOG, log_dispersion))[: len(self.links)]

    def rough_mean(self, response: Response) -> Array:
        """Each row's own mean, moved off the edge of the range."""
        return response.y

    def rough_dispersion(self, y: Array, mean: Array, shares: Array) -> Array:
        """By moments, and above 0. `shares` are weights that sum to 1."""
        estimate = shares @ ((y - mean) ** 2 / self.variance(mean, 1))
        rounding = shares @ ((np.finfo(y.dtype).eps ** 0.75 * mean) ** 2 / self.variance(mean, 1))
        return xp.where(estimate + rounding == 0, 1, estimate + rounding)

    def deviance(self, response: Response, mean: Parameter, *others: Parameter) -> Array:
        """Each row's 2φ·(saturated log-likelihood − log-likelihood), which does not depend on φ."""
        return self._twice_the_gap(response, mean, *(Parameter(LOG, xp.zeros_like(other.eta)) for other in others))

    def _twice_the_gap(self, response: Response, mean: Parameter, *others: Parameter) -> Array:
        own_mean = Parameter(IDENTITY, response.y / xp.maximum(response.trials, 1))
        return 2 * (self.kernel(response, own_mean, *others) - self.kernel(response, mean, *others))
