"""The inverse Gaussian distribution, whose variance is φμ³."""

from types import MappingProxyType
from typing import Any

import jax
from jax import Array

from likelihax.densities.family import MeanFamily, Response
from likelihax.densities.gamma import GAMMA
from likelihax.densities.links import Parameter
from likelihax.support.control import xp
from likelihax.support.special import LOG_TAU


class InverseGaussianFamily(MeanFamily):
    links = MappingProxyType({"mean": "log", "dispersion": "log"})
    support = GAMMA.support

    def constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return -(LOG_TAU + 3 * log_y) / 2

    def kernel(self, response: Response, mean: Parameter, dispersion: Parameter) -> Array:
        misfit = (xp.exp(response.log_y - mean.log) - 1) ** 2 / response.y
        return -(dispersion.log + misfit * dispersion.reciprocal) / 2

    def variance(self, mean: Array, dispersion: Any) -> Array:
        return dispersion * mean**3

    def sample(self, key: Array, mean: Array, dispersion: Array) -> Array:
        return jax.random.wald(key, mean * dispersion, dtype=mean.dtype) / dispersion


INVERSE_GAUSSIAN = InverseGaussianFamily()
