"""An ordered label, as the interval between two thresholds in which a latent variable falls."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import numpy as np
from jax import Array

from likelihax.densities.family import Family, Jet, Response
from likelihax.support.execution.control import xp
from likelihax.support.numerics.incomplete import log_between
from likelihax.support.numerics.links import GUMBEL_END, LINKS, Parameter
from likelihax.support.numerics.special import LOG_TAU
from likelihax.support.trees import node, static

# For each link, the log of the latent variable's density, and the slope of that.
LOG_DENSITIES: Mapping[str, Callable[[Array], Array]] = {
    "logit": lambda z: xp.log_sigmoid(z) + xp.log_sigmoid(-z),
    "probit": lambda z: -(z**2 + LOG_TAU) / 2,
    "cloglog": lambda z: z - xp.exp(xp.minimum(z, GUMBEL_END)),
}
LOG_DENSITY_SLOPES: Mapping[str, Callable[[Array], Array]] = {
    "logit": lambda z: -xp.tanh(z / 2),
    "probit": lambda z: -z,
    "cloglog": lambda z: -xp.expm1(xp.minimum(z, GUMBEL_END)),
}


@node
class Cumulative(Family):
    """P(y) = F(upper − location) − F(lower − location). The first label has no lower end, and the last no upper."""

    link: str = static()
    n_classes: int = static()

    links = MappingProxyType(dict.fromkeys(("location", "lower", "upper"), "identity"))
    discrete = True

    def kernel(self, response: Response, location: Parameter, lower: Parameter, upper: Parameter) -> Array:
        link, is_first, is_last = LINKS[self.link], response.y == 0, response.y == self.n_classes - 1
        start, end = lower.eta - location.eta, upper.eta - location.eta
        at_start = xp.where(is_first, -np.inf, link.log(start)), xp.where(is_first, 0, link.log_complement(start))
        at_end = xp.where(is_last, 0, link.log(end)), xp.where(is_last, -np.inf, link.log_complement(end))
        return log_between(at_start, at_end)

    def written_jet(self, response: Response, location: Parameter, lower: Parameter, upper: Parameter) -> Jet:
        log_probability = self.kernel(response, location, lower, upper) + response.constant

        def density_ratios(threshold: Parameter, is_absent: Array) -> tuple[Array, Array]:
            """f/P and f′/P, for the latent density f at this threshold and the row's probability P."""
            cut = threshold.eta - location.eta
            log_density, log_slope = LOG_DENSITIES[self.link](cut), LOG_DENSITY_SLOPES[self.link](cut)
            ratio = xp.exp(xp.where(is_absent, -np.inf, log_density) - log_probability)
            return ratio, ratio * log_slope

        (low, low_rate), (high, high_rate) = (
            density_ratios(lower, response.y == 0),
            density_ratios(upper, response.y == self.n_classes - 1),
        )
        of_lower, of_upper, across = low**2 + low_rate, high**2 - high_rate, -low * high
        # The location moves both ends the other way.
        with_lower, with_upper = low * (high - low) - low_rate, high * (low - high) + high_rate
        return Jet(
            [low - high, -low, high],
            [
                [(high - low) ** 2 + low_rate - high_rate, with_lower, with_upper],
                [with_lower, of_lower, across],
                [with_upper, across, of_upper],
            ],
        )
