"""The exponential distribution."""

from types import MappingProxyType
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from likelihax.densities.base import Natural
from likelihax.densities.counts import product_outside
from likelihax.densities.family import Family, Response
from likelihax.densities.groups import Groups, ratio
from likelihax.densities.rates import Exposure, Rate
from likelihax.support.execution.control import xp
from likelihax.support.inputs.sparse import Matrix, Sparse, column_sums, entrywise, product
from likelihax.support.inputs.values import Allowed
from likelihax.support.numerics.incomplete import Tails
from likelihax.support.numerics.links import INVERSE, Parameter
from likelihax.support.numerics.special import log1mexp
from likelihax.support.trees import Tree, node


@node
class ExponentialFamily(Family):
    links = MappingProxyType({"mean": "log"})
    ends = (0, np.inf)
    support = Allowed(
        lambda x: (x >= 0) & (x < np.inf), "values of at least 0 for Exponential", "For any real values, use Gaussian."
    )

    def kernel(self, response: Response, mean: Parameter) -> Array:
        return -mean.log - response.y * mean.reciprocal

    def inner_tails(self, response: Response, mean: Parameter) -> Tails:
        hazard = response.y * mean.reciprocal
        return log1mexp(-hazard), -hazard

    def quantile(self, q: Array, mean: Parameter, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return -mean.value * xp.log1p(-q)

    def variance(self, *parameters: Parameter, trials: Any = 1) -> Array:
        return parameters[0].value ** 2

    def rough_first(self, response: Response) -> Array:
        typical = xp.mean(response.y)
        return xp.where(typical > 0, response.y + typical / 10, 1)

    def sample(self, key: Array, mean: Array, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return mean * jax.random.exponential(key, mean.shape, mean.dtype)


EXPONENTIAL = ExponentialFamily()


@node
class Exponential(Rate):
    """Independent columns of waiting times: log p(x) = Σⱼ log rateⱼ − rateⱼ·xⱼ.

    The data may be a sparse matrix. With `missing=True`, NaN marks a missing value.

    >>> lhx.fit(lhx.Exponential(), None, [1.0, 3.0]).params.rate.tolist()
    [0.5]
    """

    family = EXPONENTIAL
    allowed: ClassVar[Allowed] = EXPONENTIAL.support
    collapse_remedy: ClassVar[str] = "Drop the column that holds only zeros, or use Poisson for it."

    def parameters(self, params: Tree) -> tuple[Parameter, ...]:
        return (Parameter(INVERSE, params.rate),)

    def log_prob(self, params: Tree, x: Matrix, absent: Matrix | None) -> Array:
        """(n, K) log-densities, summed over the columns by matrix products, which keep sparse data sparse."""
        (mean,) = self.parameters(params)
        return -product_outside(absent, mean.log.T) - product(x, mean.reciprocal.T)

    def summarise(self, x: Matrix, absent: Matrix | None, groups: Groups) -> Exposure:
        events, time = xp.broadcast_arrays(groups.sums_outside(absent), groups.sums(x))
        return Exposure(events, time, xp.zeros((), x.dtype))

    def embed(self, x: Matrix, weights: Array) -> Matrix:
        """The square roots of the values over their column's mean root, so that the units do not matter."""
        roots = super().embed(x, weights)
        factors = ratio(xp.sum(weights), column_sums(weights, roots), 0)
        return entrywise(
            lambda cells: cells * (factors[roots.columns] if isinstance(roots, Sparse) else factors), roots
        )

    def natural(self, params: Tree) -> Natural:
        return Natural(-params.rate, xp.sum(xp.log(params.rate), axis=1))
