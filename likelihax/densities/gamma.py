"""Columns of positive, skewed values."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.densities.base import Density, Natural
from likelihax.densities.groups import Groups, merge_means, observed, ratio
from likelihax.engine.parameters.constraints import Constraint, positive
from likelihax.support.special import excess, gamma_normaliser
from likelihax.support.trees import Tree, node
from likelihax.support.values import Allowed, positive_reals


class GammaParams(NamedTuple):
    shape: Array
    rate: Array


class LogMoments(NamedTuple):
    seen: Array  # the weight of the observed cells
    mean: Array
    gap: Array  # the log of the mean less the mean of the log: 0 if and only if the column is constant

    def merged(self, other: "LogMoments") -> "LogMoments":
        seen, mean = self.seen + other.seen, merge_means(self.seen, self.mean, other.seen, other.mean)
        one, two = (
            jnp.where(of.seen == 0, 0, of.seen * (of.gap + excess(jnp.log(of.mean / mean)))) for of in (self, other)
        )
        return LogMoments(seen, mean, ratio(one + two, seen, 1))


@node
class Gamma(Density):
    """Independent positive columns: log p(x) = Σⱼ shapeⱼ log rateⱼ − log Γ(shapeⱼ) + (shapeⱼ − 1) log xⱼ − rateⱼ·xⱼ.

    The closed form solves log shape − ψ(shape) = log mean(x) − mean(log x) to rounding.

    >>> params = lhx.fit(lhx.Gamma(), None, [1.0, 2.0, 6.0]).params
    >>> print(f"{params.shape[0]:.4f} {params.shape[0] / params.rate[0]:.4f}")
    2.0004 3.0000
    """

    Params: ClassVar[Any] = GammaParams
    ranges: ClassVar[Mapping[str, Constraint]] = {"shape": positive(), "rate": positive()}
    allowed: ClassVar[Allowed] = positive_reals("values above 0 for Gamma", "Exponential allows zeros.")
    filler: ClassVar[float] = 1
    collapse_remedy: ClassVar[str] = "Drop the constant column, or use Exponential for it."

    def log_prob(self, params: Tree, x: Array, absent: Array | None) -> Array:
        misfit = excess(jnp.log(x[:, None] * (params.rate / params.shape)))
        cells = gamma_normaliser(jnp.log(params.shape)) - params.shape * misfit - jnp.log(x)[:, None]
        return jnp.sum(observed(cells, absent), axis=-1)

    def summarise(self, x: Array, absent: Array | None, groups: Groups) -> LogMoments:
        seen, mean = jnp.broadcast_arrays(*groups.means(x, absent))
        gaps = groups.sums_about(lambda x, mean: excess(jnp.log(x / mean)), x, mean, absent)
        return LogMoments(seen, mean, ratio(gaps, seen, 1))

    def estimate(self, statistics: LogMoments) -> GammaParams:
        constant = statistics.gap == 0
        shape = jnp.where(constant, jnp.inf, _solve_shape(jnp.where(constant, 1, statistics.gap)))
        return GammaParams(shape, shape / statistics.mean)

    def start(self, statistics: LogMoments) -> GammaParams:
        shape = 1 / jnp.where(statistics.gap == 0, 1, 2 * statistics.gap)
        return GammaParams(shape, shape / statistics.mean)

    def log_total(self, params: Tree, statistics: LogMoments) -> Array:
        seen, mean, gap = statistics
        misfit = gap + excess(jnp.log(mean * params.rate / params.shape))
        return jnp.sum(seen * (gamma_normaliser(jnp.log(params.shape)) - params.shape * misfit - jnp.log(mean) + gap))

    def faults(self, params: Tree, statistics: LogMoments) -> tuple[GammaParams, GammaParams]:
        constant, unseen = statistics.gap == 0, statistics.seen == 0
        return GammaParams(constant, constant), GammaParams(unseen, unseen)

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        return jax.random.gamma(key, params.shape[labels], dtype=params.shape.dtype) / params.rate[labels]

    @property
    def is_linear(self) -> bool:
        return False

    def sufficient(self, params: Tree, x: Array) -> Array:
        return jnp.hstack([x, jnp.log(x)])

    def natural(self, params: Tree) -> Natural:
        shape, rate = params
        intercept = jnp.sum(shape * jnp.log(rate) - jax.lax.lgamma(shape), axis=1)
        return Natural(jnp.hstack([-rate, shape]), intercept)


def _solve_shape(gap: Array) -> Array:
    """Newton's method on the logs of both sides, between which the equation is nearly linear."""
    ones = jnp.ones_like(gap)

    def mismatch(log_shape: Array) -> Array:
        return jnp.log(jax.jvp(gamma_normaliser, (log_shape,), (ones,))[1] / gap) - log_shape

    def improve(_: Array, log_shape: Array) -> Array:
        value, slope = jax.jvp(mismatch, (log_shape,), (ones,))
        return log_shape - value / slope

    # The shape lies between 1/(2·gap) and 1/gap.
    return jnp.exp(jax.lax.fori_loop(0, 6, improve, jnp.log(0.7 / gap)))
