"""The gamma distribution."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.densities.base import Natural
from likelihax.densities.elementwise import Elementwise
from likelihax.densities.family import Jet, MeanFamily, Response
from likelihax.densities.groups import Groups, merge_means, ratio
from likelihax.engine.parameters.constraints import Constraint, positive
from likelihax.support.execution.control import xp
from likelihax.support.execution.kernels import elementwise
from likelihax.support.inputs.by_name import remembers_columns
from likelihax.support.inputs.values import Allowed, positive_reals
from likelihax.support.numerics.incomplete import Tails, gamma_tails
from likelihax.support.numerics.links import INVERSE, LOG, Parameter
from likelihax.support.numerics.special import excess, gamma_normaliser, gamma_normaliser_derivatives
from likelihax.support.trees import Tree, node


@node
class GammaFamily(MeanFamily):
    links = MappingProxyType({"mean": "log", "dispersion": "log"})
    support = positive_reals("values above 0", "Model the zeros apart, or choose another family.")

    def constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return -log_y

    def kernel(self, response: Response, mean: Parameter, dispersion: Parameter) -> Array:
        # A ratio keeps the digits that a difference of logs loses, and the log link has the log for nothing.
        log_ratio = response.log_y - mean.log if mean.link is LOG else xp.log(response.y * mean.reciprocal)
        return gamma_normaliser(-dispersion.log) - excess(log_ratio) * dispersion.reciprocal

    def inner_tails(self, response: Response, mean: Parameter, dispersion: Parameter) -> Tails:
        return gamma_tails(-dispersion.log, response.log_y - mean.log - dispersion.log)

    def written_jet(self, response: Response, mean: Parameter, dispersion: Parameter) -> Jet:
        shape, log_ratio = dispersion.reciprocal, response.log_y - mean.eta
        (first, second), misfit = gamma_normaliser_derivatives(-dispersion.eta), shape * excess(log_ratio)
        slope = shape * xp.expm1(log_ratio)
        return Jet([slope, misfit - first], [[shape * xp.exp(log_ratio), slope], [slope, misfit - second]])

    def variance_at(self, mean: Array, dispersion: Any) -> Array:
        return dispersion * mean**2

    def sample(self, key: Array, mean: Array, dispersion: Array, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return mean * dispersion * jax.random.gamma(key, 1 / dispersion, mean.shape, mean.dtype)


GAMMA = GammaFamily()


@remembers_columns
class GammaParams(NamedTuple):
    shape: Array
    rate: Array


class LogMoments(NamedTuple):
    """The sufficient statistics of a gamma distribution, in a form that loses no digits to cancellation."""

    seen: Array  # the weight of the observed cells
    mean: Array
    gap: Array  # the log of the mean less the mean of the log: 0 if and only if the column is constant

    def merged(self, other: "LogMoments") -> "LogMoments":
        seen, mean = self.seen + other.seen, merge_means(self.seen, self.mean, other.seen, other.mean)
        one, two = (
            xp.where(part.seen == 0, 0, part.seen * (part.gap + excess(xp.log(part.mean / mean))))
            for part in (self, other)
        )
        return LogMoments(seen, mean, ratio(one + two, seen, 1))


@node
class Gamma(Elementwise):
    """Independent positive columns: log p(x) = Σⱼ shapeⱼ log rateⱼ − log Γ(shapeⱼ) + (shapeⱼ − 1) log xⱼ − rateⱼ·xⱼ.

    The closed form solves log shape − ψ(shape) = log mean(x) − mean(log x) to rounding.

    >>> params = lhx.fit(lhx.Gamma(), None, [1.0, 2.0, 6.0]).params
    >>> print(f"{params.shape[0]:.4f} {params.shape[0] / params.rate[0]:.4f}")
    2.0004 3.0000
    """

    family = GAMMA
    in_numpy = True
    Params: ClassVar[Any] = GammaParams
    ranges: ClassVar[Mapping[str, Constraint]] = {"shape": positive(), "rate": positive()}
    allowed: ClassVar[Allowed] = positive_reals("values above 0 for Gamma", "Exponential allows zeros.")
    filler: ClassVar[float] = 1
    collapse_remedy: ClassVar[str] = "Drop the constant column, or use Exponential for it."

    def parameters(self, params: Tree) -> tuple[Parameter, ...]:
        return Parameter(INVERSE, params.rate / params.shape), Parameter(INVERSE, params.shape)

    def summarise(self, x: Array, absent: Array | None, groups: Groups) -> LogMoments:
        seen, mean = xp.broadcast_arrays(*groups.means(x, absent))
        gaps = groups.sums_about(lambda x, mean: excess(xp.log(x / mean)), x, mean, absent)
        return LogMoments(seen, mean, ratio(gaps, seen, 1))

    def estimate(self, statistics: LogMoments) -> GammaParams:
        constant = statistics.gap == 0
        shape = xp.where(constant, np.inf, _solve_shape(xp.where(constant, 1, statistics.gap)))
        return GammaParams(shape, shape / statistics.mean)

    def start(self, statistics: LogMoments) -> GammaParams:
        shape = 1 / xp.where(statistics.gap == 0, 1, 2 * statistics.gap)
        return GammaParams(shape, shape / statistics.mean)

    def log_total(self, params: Tree, statistics: LogMoments) -> Array:
        seen, mean, gap = statistics
        misfit = gap + excess(xp.log(mean * params.rate / params.shape))
        return xp.sum(seen * (gamma_normaliser(xp.log(params.shape)) - params.shape * misfit - xp.log(mean) + gap))

    def log_total_change(self, params: Tree, statistics: LogMoments, direction: Tree) -> tuple[Tree, Tree]:
        (seen, mean, gap), (shape, rate) = statistics, params
        slope, second = gamma_normaliser_derivatives(xp.log(shape))
        log_shape_move, log_mean_fall = direction.shape / shape, direction.rate / rate - direction.shape / shape
        gradient = slope / shape - gap + xp.log(mean * rate / shape), shape / rate - mean
        change = (second - slope) / shape * log_shape_move + log_mean_fall, -shape / rate * log_mean_fall
        return GammaParams(*(seen * part for part in gradient)), GammaParams(*(seen * part for part in change))

    def faults(self, params: Tree, statistics: LogMoments) -> tuple[GammaParams, GammaParams]:
        constant, unseen = statistics.gap == 0, statistics.seen == 0
        return GammaParams(constant, constant), GammaParams(unseen, unseen)

    @property
    def is_linear(self) -> bool:
        return False

    def sufficient(self, params: Tree, x: Array) -> Array:
        return xp.hstack([x, xp.log(x)])

    def natural(self, params: Tree) -> Natural:
        shape, rate = params
        intercept = xp.sum(shape * xp.log(rate) - jax.lax.lgamma(shape), axis=1)
        return Natural(xp.hstack([-rate, shape]), intercept)


def _normaliser_slope(log_shape: Array) -> Array:
    return jax.jvp(gamma_normaliser, (log_shape,), (xp.ones_like(log_shape),))[1]


@elementwise
def _solve_shape(gap: Array) -> Array:
    """The shape with log shape − ψ(shape) = gap, by Newton's method on the logs of both sides: nearly linear."""

    def mismatch(log_shape: Array) -> Array:
        return xp.log(_normaliser_slope(log_shape) / gap) - log_shape

    def improve(_: Array, log_shape: Array) -> Array:
        value, slope = jax.jvp(mismatch, (log_shape,), (xp.ones_like(gap),))
        return log_shape - value / slope

    # The shape lies between 1/(2·gap) and 1/gap.
    return xp.exp(jax.lax.fori_loop(0, 6, improve, xp.log(0.7 / gap)))
