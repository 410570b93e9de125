"""Student's t distribution, with a location and a scale."""

import math
from types import MappingProxyType
from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.densities.family import Family, Jet, Limit, Response
from likelihax.densities.gaussian import GAUSSIAN
from likelihax.support.execution.control import xp
from likelihax.support.numerics.incomplete import Tails, beta_tails
from likelihax.support.numerics.links import Parameter
from likelihax.support.numerics.special import LOG_TAU, gamma_normaliser, gamma_normaliser_derivatives, log1mexp
from likelihax.support.trees import node

_SERIES_BELOW = 1e-6  # the t²·(1 + 1/df) under which a series gives the distribution function


def _log_peak(df: Parameter) -> Array:
    """The log-density at the centre, without the cancellation of two large log Γ."""
    growth, log_half = xp.log1p(df.reciprocal), df.log - math.log(2)
    return (
        ((df.value + 1) * growth - 1 - LOG_TAU) / 2 + gamma_normaliser(log_half) - gamma_normaliser(log_half + growth)
    )


@node
class StudentFamily(Family):
    links = MappingProxyType({"location": "identity", "scale": "log", "df": "log"})
    limits = MappingProxyType({"df": Limit(1, "The degrees of freedom are infinite, so the distribution is Gaussian.")})

    def kernel(self, response: Response, location: Parameter, scale: Parameter, df: Parameter) -> Array:
        t = (response.y - location.value) * scale.reciprocal
        return _log_peak(df) - scale.log - (df.value + 1) / 2 * xp.log1p(t**2 * df.reciprocal)

    def inner_tails(self, response: Response, location: Parameter, scale: Parameter, df: Parameter) -> Tails:
        t = (response.y - location.value) * scale.reciprocal
        # Near the centre a series takes over, since the other form has a kink there that its derivatives would feel.
        central = t**2 * (1 + df.reciprocal) < _SERIES_BELOW
        odds, small = 2 * xp.log(xp.abs(xp.where(central, 1, t))) - df.log, xp.where(central, t, 0)
        log_half = xp.full_like(odds, -math.log(2))
        log_far_tail = (
            log_half + beta_tails(df.log + log_half, log_half, xp.log_sigmoid(-odds), xp.log_sigmoid(odds))[0]
        )
        correction = small**2 * (1 + df.reciprocal) * (1 / 6 - small**2 * (1 + 3 * df.reciprocal) / 40)
        mass = xp.exp(_log_peak(df)) * small * (1 - correction)
        below, above = (xp.where(side * t < 0, log_far_tail, log1mexp(log_far_tail)) for side in (1, -1))
        return xp.where(central, xp.log(0.5 + mass), below), xp.where(central, xp.log(0.5 - mass), above)

    def written_jet(self, response: Response, *parameters: Parameter) -> Jet:
        location, scale, df = parameters
        per_scale, growth, share = scale.reciprocal, xp.log1p(df.reciprocal), xp.sigmoid(df.log)
        t = (response.y - location.value) * per_scale
        damping, misfit = 1 / (1 + t**2 * df.reciprocal), df.value * xp.log1p(t**2 * df.reciprocal) / 2
        weight = (1 + df.reciprocal) * damping  # of the row, in the location's mean
        change = df.reciprocal * damping * (t**2 * weight - 1)  # of that weight, with log df
        low, high = (gamma_normaliser_derivatives(df.log - math.log(2) + step) for step in (0, growth))
        peak_slope = (df.value * growth - 1) / 2 + low[0] - high[0] * share
        peak_second = (df.value * growth - share) / 2 + low[1] - share * (high[1] * share + high[0] * (1 - share))
        with_scale, with_df = 2 * t * weight * damping, -t * change
        return Jet(
            [t * weight * per_scale, t**2 * weight - 1, peak_slope - misfit + t**2 * weight / 2],
            [
                [weight * (2 * damping - 1) * per_scale**2, with_scale * per_scale, with_df * per_scale],
                [with_scale * per_scale, t * with_scale, t * with_df],
                [with_df * per_scale, t * with_df, misfit - peak_second - t**2 * (damping + change) / 2],
            ],
        )

    def mean(self, location: Parameter, scale: Parameter, df: Parameter, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return xp.where(df.value > 1, location.value, np.nan)

    def variance(self, *parameters: Parameter, trials: Any = 1) -> Array:
        _, scale, df = (parameter.value for parameter in parameters)
        return xp.where(df > 2, scale**2 * df / (df - 2), xp.where(df > 1, np.inf, np.nan))

    def sample(self, key: Array, location: Array, scale: Array, df: Array, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return location + scale * jax.random.t(key, df, location.shape, location.dtype)

    def rough_others(self, y: Array, first: Array, shares: Array) -> list[Array]:
        """5 degrees of freedom, and as the scale the mean absolute deviation, which resists outliers."""
        scale = shares @ xp.abs(y - first)
        return [xp.maximum(scale, GAUSSIAN.rough_others(y, first, shares)[0] / 1e3), xp.full_like(scale, 5)]
