"""The two families whose one parameter is a rate, and whose statistics are a weight and a sum."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.densities.base import Density, Natural
from likelihax.densities.counts import count_logs, product_outside, total_logs
from likelihax.densities.groups import Groups, ratio
from likelihax.engine.parameters.constraints import Constraint, positive
from likelihax.support.sparse import Matrix, Sparse, column_sums, entrywise, product, row_sums, weighted_total
from likelihax.support.special import log_factorial
from likelihax.support.trees import Tree, node
from likelihax.support.values import Allowed, whole_counts


class RateParams(NamedTuple):
    rate: Array


class Exposure(NamedTuple):
    """The log-likelihood is Σ (events·log rate − time·rate) + constant."""

    events: Array
    time: Array
    constant: Array


class _Rate(Density):
    Params: ClassVar[Any] = RateParams
    ranges: ClassVar[Mapping[str, Constraint]] = {"rate": positive()}
    takes_sparse: ClassVar[bool] = True

    def estimate(self, statistics: Exposure) -> RateParams:
        events, time, _ = statistics
        return RateParams(ratio(events, time, jnp.where(events > 0, jnp.inf, jnp.ones_like(events))))

    def start(self, statistics: Exposure) -> RateParams:
        """Halfway to the rate over all classes."""
        events, time = (part + jnp.mean(part, axis=0) for part in statistics[:2])
        return RateParams(jnp.where(events == 0, 1, ratio(events, time, 1)))

    def log_total(self, params: Tree, statistics: Exposure) -> Array:
        events, time, constant = statistics
        return total_logs(events, params.rate) - jnp.sum(time * params.rate) + constant

    def faults(self, params: Tree, statistics: Exposure) -> tuple[RateParams, RateParams]:
        events, time, _ = statistics
        return RateParams((time == 0) & (events > 0)), RateParams((time == 0) & (events == 0))


@node
class Poisson(_Rate):
    """Independent columns of counts: log p(x) = Σⱼ xⱼ log rateⱼ − rateⱼ − log xⱼ!.

    >>> lhx.fit(lhx.Poisson(), None, [1, 0, 4, 3]).params.rate.tolist()
    [2.0]
    """

    allowed: ClassVar[Allowed] = whole_counts(
        "whole counts of at least 0 for Poisson", "For real values, use Gamma or Gaussian."
    )
    zero_remedy: ClassVar[str] = (
        'Give the rates a floor, as in constraints={"density.rate": lhx.interval(0.01, math.inf)}, or use Multinomial.'
    )

    def log_prob(self, params: Tree, x: Matrix, absent: Matrix | None) -> Array:
        expected = product_outside(absent, params.rate.T)
        return count_logs(x, params.rate) - expected - row_sums(x, log_factorial)[:, None]

    def summarise(self, x: Matrix, absent: Matrix | None, groups: Groups) -> Exposure:
        events, time = jnp.broadcast_arrays(groups.sums(x), groups.sums_outside(absent))
        return Exposure(events, time, -weighted_total(groups.weights, x, log_factorial))

    def natural(self, params: Tree) -> Natural:
        return Natural(jnp.log(params.rate), -jnp.sum(params.rate, axis=1))

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        return jax.random.poisson(key, params.rate[labels])


@node
class Exponential(_Rate):
    """Independent columns of waiting times: log p(x) = Σⱼ log rateⱼ − rateⱼ·xⱼ.

    >>> lhx.fit(lhx.Exponential(), None, [1.0, 3.0]).params.rate.tolist()
    [0.5]
    """

    allowed: ClassVar[Allowed] = Allowed(
        lambda x: (x >= 0) & (x < np.inf), "values of at least 0 for Exponential", "For any real values, use Gaussian."
    )
    collapse_remedy: ClassVar[str] = "Drop the column that holds only zeros, or use Poisson for it."

    def log_prob(self, params: Tree, x: Matrix, absent: Matrix | None) -> Array:
        return product_outside(absent, jnp.log(params.rate).T) - product(x, params.rate.T)

    def summarise(self, x: Matrix, absent: Matrix | None, groups: Groups) -> Exposure:
        events, time = jnp.broadcast_arrays(groups.sums_outside(absent), groups.sums(x))
        return Exposure(events, time, jnp.zeros((), x.dtype))

    def embed(self, x: Matrix, weights: Array) -> Matrix:
        """Each column in its own unit."""
        roots = super().embed(x, weights)
        factors = ratio(jnp.sum(weights), column_sums(weights, roots), 0)
        return entrywise(
            lambda cells: cells * (factors[roots.columns] if isinstance(roots, Sparse) else factors), roots
        )

    def natural(self, params: Tree) -> Natural:
        return Natural(-params.rate, jnp.sum(jnp.log(params.rate), axis=1))

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        rate = params.rate[labels]
        return jax.random.exponential(key, rate.shape, rate.dtype) / rate
