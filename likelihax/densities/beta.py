"""The beta distribution, whose shapes are mean·precision and (1 − mean)·precision."""

from types import MappingProxyType
from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.densities.family import Family, Jet, Response
from likelihax.support.execution.control import xp
from likelihax.support.inputs.values import Allowed
from likelihax.support.numerics.incomplete import Tails, beta_tails, log_beta_front
from likelihax.support.numerics.links import Parameter
from likelihax.support.numerics.special import excess, gamma_normaliser_derivatives
from likelihax.support.trees import node


def _logs(response: Response, mean: Parameter, precision: Parameter) -> tuple[Array, Array, Array, Array]:
    """The logs of the two shapes a and b, of y, and of 1 − y."""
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

    def written_jet(self, response: Response, *parameters: Parameter) -> Jet:
        mean, precision = parameters
        log_a, log_b, log_y, log_1my = _logs(response, *parameters)
        (a, b), (p, q) = (xp.exp(log_a), xp.exp(log_b)), (mean.value, xp.exp(mean.log_complement))
        log_ratio, log_ratio_1m = log_y - mean.log, log_1my - mean.log_complement
        norm_a, norm_b, norm_sum = map(gamma_normaliser_derivatives, (log_a, log_b, precision.log))
        # Each pair is of a first and a second derivative, in log a, log b or the log of the precision.
        in_a, in_b = [term + a * log_ratio for term in norm_a], [term + b * log_ratio_1m for term in norm_b]
        in_precision = [
            norm_a[i] + norm_b[i] - norm_sum[i] - a * excess(log_ratio) - b * excess(log_ratio_1m) for i in (0, 1)
        ]
        slope, cross = (q * in_a[i] - p * in_b[i] for i in (0, 1))
        curvature = p * q * (in_a[0] + in_b[0]) - q**2 * (in_a[1] - a) - p**2 * (in_b[1] - b)
        return Jet([slope, in_precision[0]], [[curvature, -cross], [-cross, -in_precision[1]]])

    def variance(self, *parameters: Parameter, trials: Any = 1) -> Array:
        mean, precision = parameters
        return xp.exp(mean.log + mean.log_complement) / (1 + precision.value)

    def sample(self, key: Array, mean: Array, precision: Array, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return jax.random.beta(key, mean * precision, (1 - mean) * precision, dtype=mean.dtype)

    def rough_others(self, y: Array, first: Array, shares: Array) -> list[Array]:
        dispersion = (shares @ (y - first) ** 2) / (shares @ (first * (1 - first)))
        return [xp.maximum(1 / xp.maximum(dispersion, np.finfo(y.dtype).eps) - 1, 0.5)]
