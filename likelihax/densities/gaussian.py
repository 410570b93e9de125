"""The normal distribution, and independent normal columns."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import jax
from jax import Array

from likelihax.densities.elementwise import Elementwise
from likelihax.densities.family import Jet, MeanFamily, Response
from likelihax.densities.groups import Groups
from likelihax.densities.normal import Moments, Normal, to_unit
from likelihax.engine.parameters.constraints import Constraint, positive
from likelihax.support.execution.control import xp
from likelihax.support.inputs.by_name import remembers_columns
from likelihax.support.numerics.incomplete import Tails
from likelihax.support.numerics.links import IDENTITY, PROBIT, Link, Parameter
from likelihax.support.numerics.special import LOG_TAU
from likelihax.support.trees import Tree, node


@node
class GaussianFamily(MeanFamily):
    links = MappingProxyType({"mean": "identity", "sd": "log"})
    low = -math.inf
    ends = (-math.inf, math.inf)
    dispersion_power = 2

    def constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return -LOG_TAU / 2

    def kernel(self, response: Response, mean: Parameter, sd: Parameter) -> Array:
        return -sd.log - ((response.y - mean.value) * sd.reciprocal) ** 2 / 2

    def written_jet(self, response: Response, mean: Parameter, sd: Parameter) -> Jet:
        per_sd = sd.reciprocal * xp.ones_like(mean.eta)
        z = (response.y - mean.eta) * per_sd
        cross = 2 * z * per_sd
        return Jet([z * per_sd, z**2 - 1], [[per_sd**2, cross], [cross, 2 * z**2]])

    def inner_tails(self, response: Response, mean: Parameter, sd: Parameter) -> Tails:
        z = (response.y - mean.value) * sd.reciprocal
        return PROBIT.log(z), PROBIT.log_complement(z)

    def quantile(self, q: Array, mean: Parameter, sd: Parameter, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return mean.value + sd.value * PROBIT.of(q)

    def variance_at(self, mean: Array, dispersion: Any) -> Array:
        return dispersion * xp.ones_like(mean)

    def sample(self, key: Array, mean: Array, sd: Array, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return mean + sd * jax.random.normal(key, mean.shape, mean.dtype)


GAUSSIAN = GaussianFamily()


def _near_one(variances: Array) -> Array:
    """The variances scaled to 1 by constants, so that their derivatives stay within the range of float32."""
    return variances * to_unit(variances) ** 2


# A standard deviation, held as its square.
_SQUARE = Link(
    of=lambda sd: sd**2,
    value=lambda var: xp.sqrt(var),
    slope=lambda var: xp.rsqrt(var) / 2,
    log=lambda var: xp.log(_near_one(var)) / 2 - xp.log(to_unit(var)),
    log_complement=lambda var: xp.log1p(-xp.sqrt(var)),
    low=0,
    reciprocal=lambda var: xp.rsqrt(_near_one(var)) * to_unit(var),
)


@remembers_columns
class GaussianParams(NamedTuple):
    mean: Array
    var: Array


@node
class Gaussian(Normal, Elementwise):
    """Independent normal columns: log p(x) = −½ Σⱼ (log 2π·varⱼ + (xⱼ − meanⱼ)²/varⱼ).

    Args:
        shrinkage: The fraction, from 0 to below 1, by which each variance moves towards its column's over all rows.
        tied: Whether the classes share their variances.
        missing: Whether NaN marks a missing value.

    >>> params = lhx.fit(lhx.Gaussian(), None, [0, 2, 4, 6]).params
    >>> params.mean.tolist(), params.var.tolist()
    ([3.0], [5.0])
    """

    family = GAUSSIAN
    ranges: ClassVar[Mapping[str, Constraint]] = {"var": positive()}
    Params: ClassVar[Any] = GaussianParams

    def parameters(self, params: Tree) -> tuple[Parameter, ...]:
        return Parameter(IDENTITY, params.mean), Parameter(_SQUARE, self._spread(params))

    def _scatter(self, x: Array, absent: Array | None, groups: Groups, mean: Array) -> Array:
        return self._pool(groups.sums_about(_squared_deviation, x, mean, absent))

    def _sums_about(self, x: Array, absent: Array | None, groups: Groups, origin: Array) -> tuple[Array, Array]:
        return groups.sums_about(xp.subtract, x, origin, absent), groups.sums_about(
            _squared_deviation, x, origin, absent
        )

    def _squares(self, rows: Array) -> Array:
        return xp.einsum("ij,ij->j", rows, rows)

    def _outer(self, one: Array, other: Array) -> Array:
        return one * other

    _times = _times_vectors = _outer  # type: ignore[assignment]

    def _inverse(self, spread: Array) -> Array:
        return 1 / spread

    def _from_variances(self, variances: Array) -> Array:
        return variances

    def _variances(self, spread: Array) -> Array:
        return spread

    def _weight_behind(self, moments: Moments) -> Array:
        return self._pool(moments.seen)

    def _misfit(self, spread: Array, weight: Array, scatter: Array) -> Array:
        sd = Parameter(_SQUARE, spread)
        return xp.sum(2 * weight * sd.log + scatter * sd.reciprocal**2)

    def _solve(self, spread: Array, vectors: Array) -> tuple[Array, Array]:
        return vectors / spread, xp.sum(xp.log(spread), axis=1)

    def _second_order(self, x: Array) -> Array:
        return x**2

    def _second_order_coef(self, spread: Array) -> Array:
        return -0.5 / spread

    def _collapsed(self, spread: Array) -> Array:
        return spread == 0


def _squared_deviation(x: Array, centre: Array) -> Array:
    return (x - centre) ** 2
