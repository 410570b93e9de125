"""The beta distribution, whose shapes are mean·precision and (1 − mean)·precision."""

from types import MappingProxyType
from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.densities.family import Family, Response
from likelihax.support.control import xp
from likelihax.support.incomplete import Tails, beta_tails, log_beta_front
from likelihax.support.links import Parameter
from likelihax.support.trees import node
from likelihax.support.values import Allowed


def _logs(response: Response, mean: Parameter, precision: Parameter) -> tuple[Array, Array, Array, Array]:
    return mean.log + precision.log, mean.log_complement + precision.log, response.log_y, xp.log1p(-response.y)


@node
class BetaFamily(Family):
    links = MappingProxyType({"mean": "logit", "precision": "log"})
    support = Allowed(
        lambda y: (y > 0) & (y < 1),
        "values strictly between 0 and 1",
        'Divide percentages by 100. For exact zeros use lhx.zero_inflated("beta"), and for counts "binomial".',
    )
    ends = (0, 1)

    def constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return -log_y - xp.log1p(-y)

    def kernel(self, response: Response, mean: Parameter, precision: Parameter) -> Array:
        return log_beta_front(*_logs(response, mean, precision))

    def inner_tails(self, response: Response, mean: Parameter, precision: Parameter) -> Tails:
        return beta_tails(*_logs(response, mean, precision))

    def variance(self, *parameters: Parameter, trials: Any = 1) -> Array:
        mean, precision = parameters
        return xp.exp(mean.log + mean.log_complement) / (1 + precision.value)

    def sample(self, key: Array, mean: Array, precision: Array, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return jax.random.beta(key, mean * precision, (1 - mean) * precision, dtype=mean.dtype)

    def rough_others(self, y: Array, first: Array, shares: Array) -> list[Array]:
        spread = (shares @ (y - first) ** 2) / (shares @ (first * (1 - first)))
        return [xp.maximum(1 / xp.maximum(spread, np.finfo(y.dtype).eps) - 1, 0.5)]
