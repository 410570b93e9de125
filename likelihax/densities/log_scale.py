"""The Weibull, log-logistic and lognormal distributions, in which log y has a location and a spread."""

import math
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
from jax import Array

from likelihax.densities.family import Family, Response
from likelihax.support.execution.control import xp
from likelihax.support.inputs.values import positive_reals
from likelihax.support.numerics.incomplete import Tails
from likelihax.support.numerics.links import CLOGLOG, LOGIT, PROBIT, Link, Parameter
from likelihax.support.numerics.special import LOG_TAU
from likelihax.support.trees import node


class LogScaleFamily(Family):
    """A family in which z = k·log(y/scale) has the distribution function of the link `standard`.

    k is the second parameter if `power` is 1, and its reciprocal if `power` is −1.
    """

    links = MappingProxyType({"scale": "log", "shape": "log"})
    support = positive_reals("values above 0", "A time of 0 is best given as an interval, with lhx.between.")
    ends = (0, math.inf)
    standard: ClassVar[Link]
    standard_sd: ClassVar[float]
    power: ClassVar[int] = 1

    def standard_log_density(self, z: Array) -> Array:
        raise NotImplementedError

    def standard_moment(self, power: Array) -> Array:
        """The mean of exp(power·z)."""
        raise NotImplementedError

    def mean(self, *parameters: Parameter, trials: Any = 1) -> Array:
        return parameters[0].value * self.standard_moment(1 / self._steepness(parameters[1]))

    def variance(self, *parameters: Parameter, trials: Any = 1) -> Array:
        first, second = (self.standard_moment(order / self._steepness(parameters[1])) for order in (1, 2))
        return parameters[0].value ** 2 * xp.where(second == np.inf, second, second - first**2)

    def _steepness(self, spread: Parameter) -> Array:
        """k, from the second parameter."""
        return spread.value if self.power == 1 else spread.reciprocal

    def constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return -log_y

    def kernel(self, response: Response, scale: Parameter, spread: Parameter) -> Array:
        z = self._steepness(spread) * (response.log_y - scale.log)
        return self.power * spread.log + self.standard_log_density(z)

    def inner_tails(self, response: Response, scale: Parameter, spread: Parameter) -> Tails:
        z = self._steepness(spread) * (response.log_y - scale.log)
        return self.standard.log(z), self.standard.log_complement(z)

    def quantile(self, q: Array, scale: Parameter, spread: Parameter, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return scale.value * xp.exp(self.standard.of(q) / self._steepness(spread))

    def start(self, y: Array, shares: Array) -> list[Array]:
        scale = xp.exp(shares @ xp.log(y))
        return [scale, *self.rough_others(y, scale, shares)]

    def rough_others(self, y: Array, first: Array, shares: Array) -> list[Array]:
        sd = xp.sqrt(shares @ xp.log(y / first) ** 2)
        return [(self.standard_sd / xp.where(sd > np.finfo(y.dtype).eps ** 0.5, sd, 1)) ** self.power]


@node
class WeibullFamily(LogScaleFamily):
    standard, standard_sd = CLOGLOG, math.pi / 6**0.5

    def standard_log_density(self, z: Array) -> Array:
        return z - xp.exp(z)

    def standard_moment(self, power: Array) -> Array:
        return xp.exp(xp.gammaln(1 + power))


@node
class LogLogisticFamily(LogScaleFamily):
    standard, standard_sd = LOGIT, math.pi / 3**0.5

    def standard_log_density(self, z: Array) -> Array:
        return 2 * xp.log_sigmoid(z) - z

    def standard_moment(self, power: Array) -> Array:
        return xp.where(power >= 1, np.inf, 1 / xp.sinc(power))


@node
class LognormalFamily(LogScaleFamily):
    links = MappingProxyType({"median": "log", "sigma": "log"})
    standard, standard_sd, power = PROBIT, 1.0, -1

    def standard_log_density(self, z: Array) -> Array:
        return -(z**2 + LOG_TAU) / 2

    def standard_moment(self, power: Array) -> Array:
        return xp.exp(power**2 / 2)
