"""Wald intervals on a scale where each entry's range is the whole line, so that they stay inside it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array


class Range(NamedTuple):
    """Limits for each entry: logit between two of them, log from one, and the identity with none."""

    low: np.ndarray
    high: np.ndarray

    def to_line(self, x: Array) -> Array:
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        low, high = (np.nan_to_num(limit, posinf=0, neginf=0).astype(x.dtype) for limit in self)
        logs = jnp.log(jnp.where(has_low, x - low, 1)) - jnp.log(jnp.where(has_high, high - x, 1))
        return jnp.where(has_low | has_high, logs, x)

    def from_line(self, t: Array) -> Array:
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        low, high = (np.nan_to_num(limit, posinf=0, neginf=0).astype(t.dtype) for limit in self)
        above, below = jnp.exp(jnp.where(has_low & ~has_high, t, 0)), jnp.exp(jnp.where(has_high & ~has_low, -t, 0))
        between = low + (high - low) * jax.nn.sigmoid(t)
        return jnp.select([has_low & has_high, has_low, has_high], [between, low + above, high - below], t)

    def wald(self, estimate: Array, stderr: Array, level: float) -> tuple[Array, Array]:
        centre, error = jax.jvp(self.to_line, (estimate,), (stderr,))
        half_width = normal_quantile(level) * error
        return self.from_line(centre - half_width), self.from_line(centre + half_width)


def normal_quantile(level: float) -> float:
    """z such that ±z holds `level` of a standard normal."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, such as 0.95; got {level}.")
    return float(scipy.special.ndtri((1 + level) / 2))


def standard_errors(variances: Array) -> Array:
    """Square roots whose derivatives stay finite beside a fixed or flagged entry."""
    return jnp.where(variances > 0, jnp.sqrt(jnp.where(variances > 0, variances, 1)), variances)
