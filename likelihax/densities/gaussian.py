"""Normal densities with independent columns, and what they share with those that have a full covariance."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.densities.base import Density, Natural
from likelihax.densities.groups import Groups, merge_means, observed, ratio
from likelihax.engine.parameters.constraints import Constraint, positive
from likelihax.support.arrays import setting
from likelihax.support.linalg import across, epsilon, matmul
from likelihax.support.special import LOG_TAU
from likelihax.support.trees import Tree, node, static


class GaussianParams(NamedTuple):
    mean: Array
    var: Array


class Moments(NamedTuple):
    seen: Array  # (K, 1), or with missing values (K, d): the weight of the observed cells
    mean: Array  # (K, d)
    scatter: Array  # centred sums of squares (K, d) or of products (K, d, d); summed over classes, with K = 1, if tied

    def merged(self, other: "Moments") -> "Moments":
        """The scatters add, together with that of the two means about their own."""
        seen = self.seen + other.seen
        gap = (other.mean - self.mean) * jnp.sqrt(self.seen * ratio(other.seen, seen, 0))
        between = gap**2 if self.scatter.ndim == 2 else gap[:, None] * gap[:, :, None]
        between = between if len(self.scatter) > 1 else jnp.sum(between, axis=0)
        mean = merge_means(self.seen, self.mean, other.seen, other.mean)
        return Moments(seen, mean, self.scatter + other.scatter + between)


@node
class Normal(Density):
    """The two families differ only in the algebra of their spread: a vector of variances, or a matrix."""

    shrinkage: Any = 0.0
    _: KW_ONLY
    tied: bool = static(default=False)

    collapse_remedy: ClassVar[str] = "Drop the column, or give the model shrinkage=0.1."

    def __post_init__(self) -> None:
        object.__setattr__(self, "shrinkage", setting("shrinkage", self.shrinkage, below=1))

    def _scatter(self, x: Array, absent: Array | None, groups: Groups, mean: Array) -> Array:
        raise NotImplementedError

    def _sums_about(self, x: Array, absent: Array | None, groups: Groups, origin: Array) -> tuple[Array, Array]:
        """Each class's sums of the deviations from its origin, and of their squares or products."""
        raise NotImplementedError

    def _outer(self, vectors: Array) -> Array:
        """vv', or its diagonal, for each class."""
        raise NotImplementedError

    def _embed(self, variances: Array) -> Array:
        """The spread of independent columns."""
        raise NotImplementedError

    def _variances(self, spread: Array) -> Array:
        raise NotImplementedError

    def _weight_behind(self, moments: Moments) -> Array:
        """The weight behind each entry of the spread, in a shape that broadcasts against it."""
        raise NotImplementedError

    def _misfit(self, spread: Array, weight: Array, scatter: Array) -> Array:
        """Σₖ weight·log det Σ + tr(Σ⁻¹·scatter)."""
        raise NotImplementedError

    def _solve(self, spread: Array, vectors: Array) -> tuple[Array, Array]:
        """Σ⁻¹v and log det Σ, for each class."""
        raise NotImplementedError

    def _second_order(self, x: Array) -> Array:
        """The squares and products in T(x)."""
        raise NotImplementedError

    def _second_order_coef(self, spread: Array) -> Array:
        raise NotImplementedError

    def _collapsed(self, spread: Array) -> Array:
        raise NotImplementedError

    def _spread(self, params: Tree) -> Array:
        """With a class axis, of length 1 if tied."""
        return params[1][None] if self.tied else params[1]

    def _params(self, mean: Array, spread: Array) -> Tree:
        return self.Params(mean, spread[0] if self.tied else spread)

    def _pool(self, values: Array) -> Array:
        """Per class, or summed over the classes if they share their spread."""
        return jnp.sum(values, axis=0, keepdims=True) if self.tied else values

    def add_class_axis(self, params: Tree) -> Tree:
        return self._params(*super().add_class_axis(params))

    def drop_class_axis(self, params: Tree) -> Tree:
        return self.Params(params.mean[0], self._spread(params)[0])

    def summarise(self, x: Array, absent: Array | None, groups: Groups) -> Moments:
        if groups.labels is not None:
            seen, mean = groups.means(x, absent)
            return Moments(seen, mean, self._scatter(x, absent, groups, mean))
        # Each pass over shared rows is one for every class, so the pass for the scatter also corrects the mean.
        seen = groups.sums_outside(absent)
        origin = jax.lax.stop_gradient(ratio(groups.sums(observed(x, absent)), seen, 0))
        sums, squares = self._sums_about(x, absent, groups, origin)
        shift = ratio(sums, seen, 0)
        excess = jnp.expand_dims(seen, range(2, squares.ndim)) * self._outer(shift)
        scatter = squares - excess
        constant = self._variances(scatter) <= epsilon(x) ** 0.5 * self._variances(excess)
        return Moments(seen, origin + shift, self._pool(scatter * self._outer((~constant).astype(x.dtype))))

    def _target(self, moments: Moments) -> Array:
        """T: the variances over all rows, with 1 for a column that never varies."""
        seen, mean = jnp.broadcast_arrays(moments.seen, moments.mean)
        total = jnp.sum(seen, axis=0)
        shifted = mean - jnp.take_along_axis(mean, jnp.argmax(seen, axis=0)[None], axis=0)
        between = jnp.sum(seen * (shifted - ratio(jnp.sum(seen * shifted, axis=0), total, 0)) ** 2, axis=0)
        variances = ratio(jnp.sum(self._variances(moments.scatter), axis=0) + between, total, 0)
        return self._embed(jnp.where(variances == 0, 1, variances))

    def _shrunk(self, moments: Moments, shrinkage: Any) -> Tree:
        target = self._target(moments)
        plain = ratio(moments.scatter, self._weight_behind(moments), target)
        return self._params(moments.mean, (1 - shrinkage) * plain + shrinkage * target)

    def estimate(self, statistics: Moments) -> Tree:
        return self._shrunk(statistics, self.shrinkage)

    def estimate_beside(self, statistics: Moments, reference: Moments) -> Tree:
        extra, target = self._shrinkage_weight(reference), self._target(reference)
        spread = ratio(statistics.scatter + extra * target, self._weight_behind(statistics) + extra, target)
        return self._params(statistics.mean, spread)

    def start(self, statistics: Moments) -> Tree:
        return self._shrunk(statistics, 0.5)

    def start_apart(self, statistics: Moments) -> Tree:
        return self._shrunk(statistics, 0.02)

    def log_total(self, params: Tree, statistics: Moments) -> Array:
        seen, mean, scatter = statistics
        offsets = self._outer(mean - params.mean)
        scatter = scatter + self._pool(jnp.expand_dims(seen, range(2, offsets.ndim)) * offsets)
        n_cells = jnp.sum(jnp.broadcast_to(seen, mean.shape))
        return -(n_cells * LOG_TAU + self._misfit(self._spread(params), self._weight_behind(statistics), scatter)) / 2

    @property
    def shrinkages(self) -> tuple[Any, ...]:
        return (self.shrinkage,)

    def _shrinkage_weight(self, statistics: Moments) -> Array:
        return self.shrinkage / (1 - self.shrinkage) * self._weight_behind(statistics)

    def shrinkage_penalty(self, params: Tree, statistics: Moments) -> Array:
        """ν/2·(log det Σ + tr(Σ⁻¹T)), with ν = n·s/(1 − s), whose maximiser is (1 − s)·S + s·T."""
        weight = self._shrinkage_weight(statistics)
        return self._misfit(self._spread(params), weight, weight * self._target(statistics)) / 2

    def faults(self, params: Tree, statistics: Moments) -> tuple[Tree, Tree]:
        spread, shape = self._spread(params), params.mean.shape
        no_spread = jnp.broadcast_to(self._weight_behind(statistics) == 0, spread.shape)
        return (
            self._params(jnp.zeros(shape, bool), self._collapsed(spread)),
            self._params(jnp.broadcast_to(statistics.seen == 0, shape), no_spread),
        )

    @property
    def is_linear(self) -> bool:
        return self.tied

    def sufficient(self, params: Tree, x: Array) -> Array:
        """Squares are taken about the middle of the class means: about 0, raw units would cancel away their digits."""
        centred = x - jnp.mean(params.mean, axis=0)
        return x if self.tied else jnp.hstack([centred, self._second_order(centred)])

    def natural(self, params: Tree) -> Natural:
        origin, spread = jnp.mean(params.mean, axis=0), self._spread(params)
        coef, log_det = self._solve(spread, params.mean - origin)
        intercept = -(jnp.sum(coef * (params.mean - origin), axis=1) + log_det) / 2
        if self.tied:
            return Natural(coef, intercept - matmul(coef, origin))
        return Natural(jnp.hstack([coef, self._second_order_coef(spread)]), intercept)


@node
class Gaussian(Normal):
    """Independent normal columns: log p(x) = −½ Σⱼ (log 2π·varⱼ + (xⱼ − meanⱼ)²/varⱼ).

    `shrinkage` s moves each variance the fraction s towards that of its column over all rows. With `tied`, the
    classes share their variances.

    >>> params = lhx.fit(lhx.Gaussian(), None, [0, 2, 4, 6]).params
    >>> params.mean.tolist(), params.var.tolist()
    ([3.0], [5.0])
    """

    ranges: ClassVar[Mapping[str, Constraint]] = {"var": positive()}
    Params: ClassVar[Any] = GaussianParams

    def log_prob(self, params: Tree, x: Array, absent: Array | None) -> Array:
        log_var, distances = _logs_and_ratios(self._spread(params), (x[:, None] - params.mean) ** 2)
        return -across(jnp.add, observed(distances + log_var + LOG_TAU, absent)) / 2

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        mean, var = params.mean[labels], jnp.broadcast_to(params.var, params.mean.shape)[labels]
        return mean + jnp.sqrt(var) * jax.random.normal(key, mean.shape, mean.dtype)

    def _scatter(self, x: Array, absent: Array | None, groups: Groups, mean: Array) -> Array:
        return self._pool(groups.sums_about(_squared_gap, x, mean, absent))

    def _sums_about(self, x: Array, absent: Array | None, groups: Groups, origin: Array) -> tuple[Array, Array]:
        return groups.sums_about(jnp.subtract, x, origin, absent), groups.sums_about(_squared_gap, x, origin, absent)

    def _outer(self, vectors: Array) -> Array:
        return vectors**2

    def _embed(self, variances: Array) -> Array:
        return variances

    def _variances(self, spread: Array) -> Array:
        return spread

    def _weight_behind(self, moments: Moments) -> Array:
        return self._pool(moments.seen)

    def _misfit(self, spread: Array, weight: Array, scatter: Array) -> Array:
        log_var, ratios = _logs_and_ratios(spread, scatter)
        return jnp.sum(weight * log_var + ratios)

    def _solve(self, spread: Array, vectors: Array) -> tuple[Array, Array]:
        return vectors / spread, jnp.sum(jnp.log(spread), axis=1)

    def _second_order(self, x: Array) -> Array:
        return x**2

    def _second_order_coef(self, spread: Array) -> Array:
        return -0.5 / spread

    def _collapsed(self, spread: Array) -> Array:
        return spread == 0


def _squared_gap(x: Array, centre: Array) -> Array:
    return (x - centre) ** 2


def to_unit(variances: Array) -> Array:
    """Constants that scale each column to unit spread. Second derivatives hold var⁻³, which soon leaves float32."""
    return jax.lax.rsqrt(jax.lax.stop_gradient(variances))


def _logs_and_ratios(variances: Array, squares: Array) -> tuple[Array, Array]:
    factor = to_unit(variances) ** 2
    near_one = variances * factor
    return jnp.log(near_one) - jnp.log(factor), squares * factor / near_one
