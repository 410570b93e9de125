"""Wald intervals on a scale where each entry's range is the whole line, so that they stay inside it."""

from typing import Any, NamedTuple

import numpy as np
import scipy
from jax import Array

from likelihax.support.execution.control import without_compiling, xp


class Range(NamedTuple):
    """Limits for each entry: logit between two of them, log from one, and the identity with none."""

    low: Any
    high: Any

    def _ends(self, like: Array) -> tuple[Array, Array, Array, Array]:
        """Whether each limit is finite, and then each, with 0 for one that is not."""
        has_low, has_high = xp.isfinite(self.low), xp.isfinite(self.high)
        low, high = xp.where(has_low, self.low, 0), xp.where(has_high, self.high, 0)
        return has_low, has_high, low.astype(like.dtype), high.astype(like.dtype)

    def to_line(self, x: Array) -> Array:
        has_low, has_high, low, high = self._ends(x)
        logs = xp.log(xp.where(has_low, x - low, 1)) - xp.log(xp.where(has_high, high - x, 1))
        return xp.where(has_low | has_high, logs, x)

    def slope(self, x: Array) -> Array:
        """Of `to_line`."""
        has_low, has_high, low, high = self._ends(x)
        slopes = has_low / xp.where(has_low, x - low, 1) + has_high / xp.where(has_high, high - x, 1)
        return xp.where(has_low | has_high, slopes, 1)

    def log_slope_change(self, x: Array) -> Array:
        """The derivative of the log of `slope`."""
        has_low, has_high, low, high = self._ends(x)
        return has_high / xp.where(has_high, high - x, 1) - has_low / xp.where(has_low, x - low, 1)

    def from_line(self, t: Array) -> Array:
        has_low, has_high, low, high = self._ends(t)
        above, below = xp.exp(xp.where(has_low & ~has_high, t, 0)), xp.exp(xp.where(has_high & ~has_low, -t, 0))
        between = low + (high - low) * xp.sigmoid(t)
        return xp.select([has_low & has_high, has_low, has_high], [between, low + above, high - below], t)

    def wald(self, estimate: Array, stderr: Array, level: float, df: Any = None) -> tuple[Array, Array]:
        """`df` is that of Student's t, for each fit."""
        cutoff = critical_value(level, df)
        if df is not None:
            cutoff = np.expand_dims(cutoff, tuple(range(np.ndim(df), estimate.ndim))).astype(estimate.dtype)

        def limits(estimate: Array, stderr: Array) -> tuple[Array, Array]:
            centre, half_width = self.to_line(estimate), cutoff * self.slope(estimate) * stderr
            return self.from_line(centre - half_width), self.from_line(centre + half_width)

        return without_compiling(limits, estimate, stderr)


def normal_quantile(level: float) -> float:
    """z such that ±z holds `level` of a standard normal."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, such as 0.95; got {level}.")
    return float(scipy.special.ndtri((1 + level) / 2))


def critical_value(level: float, df: Any) -> Any:
    """The same of Student's t, if there are degrees of freedom."""
    z = normal_quantile(level)
    return z if df is None else scipy.special.stdtrit(np.asarray(df, float), (1 + level) / 2)


def two_sided(z: np.ndarray, df: Any) -> np.ndarray:
    """The p-value of an estimate that is z errors from 0."""
    return 2 * (scipy.special.ndtr(-np.abs(z)) if df is None else scipy.special.stdtr(np.asarray(df), -np.abs(z)))


def standard_errors(variances: Array) -> Array:
    """Square roots whose derivatives stay finite beside a fixed or flagged entry."""
    return xp.where(variances > 0, xp.sqrt(xp.where(variances > 0, variances, 1)), variances)
