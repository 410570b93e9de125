"""The inverse Gaussian distribution, whose variance is φμ³."""

from types import MappingProxyType
from typing import Any

import jax
from jax import Array

from likelihax.densities.family import MeanFamily, Response
from likelihax.densities.gamma import GAMMA
from likelihax.support.execution.control import xp
from likelihax.support.numerics.incomplete import Tails
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.numerics.links import PROBIT, Parameter
from likelihax.support.numerics.special import LOG_TAU, log1mexp
from likelihax.support.trees import node


@node
class InverseGaussianFamily(MeanFamily):
    links = MappingProxyType({"mean": "log", "dispersion": "log"})
    support = GAMMA.support
    rises = False  # It tends to a Lévy distribution.

    def constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return -(LOG_TAU + 3 * log_y) / 2

    def kernel(self, response: Response, mean: Parameter, dispersion: Parameter) -> Array:
        misfit = (xp.exp(response.log_y - mean.log) - 1) ** 2 / response.y
        return -(dispersion.log + misfit * dispersion.reciprocal) / 2

    def inner_tails(self, response: Response, mean: Parameter, dispersion: Parameter) -> Tails:
        ratio, root = response.y * mean.reciprocal, xp.rsqrt(response.y * dispersion.value)
        z, reflected = root * (ratio - 1), PROBIT.log(-root * (ratio + 1)) + 2 * mean.reciprocal * dispersion.reciprocal
        below, above = xp.logaddexp(PROBIT.log(z), reflected), PROBIT.log(-z)
        # Far out the two agree to rounding, and their difference no longer matters beside their size.
        above = above + log1mexp(xp.minimum(reflected - above, -epsilon(above)))
        return xp.where(above < -1, log1mexp(xp.minimum(above, -1)), below), above

    def variance_at(self, mean: Array, dispersion: Any) -> Array:
        return dispersion * mean**3

    def sample(self, key: Array, mean: Array, dispersion: Array, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return jax.random.wald(key, mean * dispersion, dtype=mean.dtype) / dispersion


INVERSE_GAUSSIAN = InverseGaussianFamily()
