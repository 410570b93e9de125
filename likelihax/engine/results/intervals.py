"""Wald intervals and tests, on a scale that keeps the limits inside each entry's range."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy
from jax import Array

from likelihax.engine.parameters.constraints import Linked
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.parameters.transform import transform_of
from likelihax.support.execution.control import on_host, without_compiling, xp
from likelihax.support.trees import is_traced


class Range(NamedTuple):
    """Each entry's bounds, and a map h to the real line: a logit between two, a log from one, or else the identity."""

    low: Any
    high: Any

    def _ends(self, like: Array) -> tuple[Array, Array, Array, Array]:
        """Whether each limit is finite, and then each, with 0 for one that is not."""
        has_low, has_high = xp.isfinite(self.low), xp.isfinite(self.high)
        low, high = xp.where(has_low, self.low, 0), xp.where(has_high, self.high, 0)
        return has_low, has_high, low.astype(like.dtype), high.astype(like.dtype)

    def to_line(self, x: Array) -> Array:
        """h(x)."""
        has_low, has_high, low, high = self._ends(x)
        logs = xp.log(xp.where(has_low, x - low, 1)) - xp.log(xp.where(has_high, high - x, 1))
        return xp.where(has_low | has_high, logs, x)

    def slope(self, x: Array) -> Array:
        """h′(x)."""
        has_low, has_high, low, high = self._ends(x)
        slopes = has_low / xp.where(has_low, x - low, 1) + has_high / xp.where(has_high, high - x, 1)
        return xp.where(has_low | has_high, slopes, 1)

    def log_slope_change(self, x: Array) -> Array:
        """h″(x)/h′(x)."""
        has_low, has_high, low, high = self._ends(x)
        return has_high / xp.where(has_high, high - x, 1) - has_low / xp.where(has_low, x - low, 1)

    def from_line(self, t: Array) -> Array:
        """h⁻¹(t)."""
        has_low, has_high, low, high = self._ends(t)
        above, below = xp.exp(xp.where(has_low & ~has_high, t, 0)), xp.exp(xp.where(has_high & ~has_low, -t, 0))
        between = low + (high - low) * xp.sigmoid(t)
        return xp.select([has_low & has_high, has_low, has_high], [between, low + above, high - below], t)

    def wald(self, estimate: Array, stderr: Array, level: float, df: Any = None) -> tuple[Array, Array]:
        """The limits h⁻¹(h(x) ± z·h′(x)·stderr). With `df`, shaped like `estimate`, z is a quantile of Student's t."""
        cutoff = critical_value(level, df)
        cutoff = cutoff if df is None else cutoff.astype(estimate.dtype)

        def limits(estimate: Array, stderr: Array) -> tuple[Array, Array]:
            centre, half_width = self.to_line(estimate), cutoff * self.slope(estimate) * stderr
            return self.from_line(centre - half_width), self.from_line(centre + half_width)

        return without_compiling(limits, estimate, stderr)


# A `Linked` parameter of these names is held as its log. A test of that against 0 would depend on the units.
_SCALE_NAMES = ("sd", "sigma", "scale", "dispersion", "precision")


class WaldScale(NamedTuple):
    """The scale of a fit's limits and of its tests against 0, which therefore agree.

    It is the log or logit of the distance to those bounds that the likelihood rules out. Limits are cut at the others.
    """

    layout: Layout
    reachable: Any  # (..., 2, p): the bounds at which the likelihood is finite; or None

    def _free(self) -> Range:
        """Each entry's range, without the bounds that a limit may reach."""
        low, high = transform_of(self.layout).limits
        if self.reachable is None:
            return Range(low, high)

        def opened(reachable: Any) -> Range:
            return Range(xp.where(reachable[..., 0, :], -np.inf, low), xp.where(reachable[..., 1, :], np.inf, high))

        if is_traced(self.reachable):
            return opened(self.reachable)
        with on_host(np.float64):
            return opened(np.asarray(self.reachable))

    def limits(self, estimate: Array, stderr: Array, level: float, df: Any) -> tuple[Array, Array]:
        """The Wald limits, cut at the constraints' bounds."""
        low, high = self._free().wald(estimate, stderr, level, df)
        bounds = np.array(transform_of(self.layout).limits, estimate.dtype)
        return without_compiling(lambda low, high: (xp.maximum(low, bounds[0]), xp.minimum(high, bounds[1])), low, high)

    def from_zero(self, estimate: Any) -> tuple[Any, Any]:
        """How far each entry is from 0 on the scale, or NaN if it cannot be 0; and the scale's slope there."""
        free, (low, high) = self._free(), transform_of(self.layout).limits
        scales = [
            path
            for path, constraint in self.layout.constraints
            if isinstance(constraint, Linked) and constraint.side and path.partition(".")[0] in _SCALE_NAMES
        ]
        is_allowed = (low <= 0) & (high >= 0) & ~self.layout.mask(scales, "")

        def of(estimate: Array) -> tuple[Array, Array]:
            distance = free.to_line(estimate) - free.to_line(xp.zeros_like(estimate))
            return xp.where(is_allowed & (free.low < 0) & (free.high > 0), distance, np.nan), free.slope(estimate)

        return without_compiling(of, estimate)


def normal_quantile(level: float) -> float:
    """z such that ±z holds `level` of a standard normal."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, such as 0.95; got {level}.")
    return float(scipy.special.ndtri((1 + level) / 2))


def critical_value(level: float, df: Any) -> Any:
    """The two-sided critical value at `level`: of Student's t with `df` degrees of freedom, or normal without."""
    z = normal_quantile(level)
    if df is None:
        return z
    if np.all(np.asarray(df) == np.inf):
        return np.full(np.shape(df), z)
    distinct, places = np.unique(np.asarray(df, float), return_inverse=True)  # A quantile takes some microseconds.
    return np.where(distinct == np.inf, z, scipy.special.stdtrit(distinct, (1 + level) / 2))[places]


def two_sided(z: np.ndarray, df: Any) -> np.ndarray:
    """The two-sided p-value of an estimate that is z standard errors from 0."""
    z = -np.abs(np.asarray(z, float))
    with on_host(np.float64):
        return above_zero(2 * (scipy.special.ndtr(z) if df is None else scipy.special.stdtr(np.asarray(df), z)))


def above_zero(pvalue: Any) -> Any:
    """The p-value, or the smallest float if it has underflowed. That is an upper bound, where 0 would be false."""
    return xp.maximum(pvalue, np.finfo(pvalue.dtype).tiny)


def pvalue_text(pvalue: Any) -> str:
    """A p-value to three digits, or as an upper bound where it has underflowed."""
    smallest = np.finfo(np.asarray(pvalue).dtype).tiny
    return f"<1e{math.ceil(math.log10(smallest))}" if pvalue <= smallest else f"{pvalue:.3g}"


def standard_errors(variances: Array) -> Array:
    """Square roots whose derivatives stay finite beside a fixed or flagged entry."""
    return xp.where(variances > 0, xp.sqrt(xp.where(variances > 0, variances, 1)), variances)
