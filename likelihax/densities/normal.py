"""The closed form that normal densities share, whether their columns are independent or correlated."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from likelihax.densities.base import Density, Natural
from likelihax.densities.groups import Groups, merge_means, observed, ratio
from likelihax.support.execution.control import each, is_on_host, xp
from likelihax.support.inputs.settings import setting
from likelihax.support.numerics.linalg import epsilon, matmul
from likelihax.support.numerics.special import LOG_TAU
from likelihax.support.trees import Tree, node, static

_CELLS_OF_A_CLASS = 2**11  # With fewer cells to a class, a Python loop over the classes costs more than it saves.


class Moments(NamedTuple):
    """The sufficient statistics of a normal distribution in each class."""

    seen: Array  # (K, 1), or with missing values (K, d): the weight of the observed cells
    mean: Array  # (K, d)
    scatter: Array  # centred sums of squares (K, d) or of products (K, d, d); summed over classes, with K = 1, if tied

    def merged(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows: the scatters add, together with the scatter between the two means."""
        seen = self.seen + other.seen
        gap = (other.mean - self.mean) * xp.sqrt(self.seen * ratio(other.seen, seen, 0))
        between = gap**2 if self.scatter.ndim == 2 else gap[:, None] * gap[:, :, None]
        between = between if len(self.scatter) > 1 else xp.sum(between, axis=0)
        mean = merge_means(self.seen, self.mean, other.seen, other.mean)
        return Moments(seen, mean, self.scatter + other.scatter + between)


@node
class Normal(Density):
    """The base of `Gaussian` and `MultivariateGaussian`.

    They differ only in their spread Σ, which is a vector of variances or a covariance matrix. Each gives the algebra
    of its own kind in the private methods that are abstract here.
    """

    shrinkage: Any = 0.0
    _: KW_ONLY
    tied: bool = static(default=False)

    in_numpy = True
    collapse_remedy: ClassVar[str] = "Drop the column, or give the model shrinkage=0.1."

    def __post_init__(self) -> None:
        object.__setattr__(self, "shrinkage", setting("shrinkage", self.shrinkage, below=1))

    def _scatter(self, x: Array, absent: Array | None, groups: Groups, mean: Array) -> Array:
        """The sums of squares or products about each class's mean, for labelled rows; pooled if tied."""
        raise NotImplementedError

    def _sums_about(self, x: Array, absent: Array | None, groups: Groups, origin: Array) -> tuple[Array, Array]:
        """Each class's sums of the deviations from its origin, and of their squares or products."""
        raise NotImplementedError

    def _squares(self, rows: Array) -> Array:
        """rows'·rows, or its diagonal."""
        raise NotImplementedError

    def _outer(self, one: Array, other: Array) -> Array:
        """uv', or its diagonal, for each class."""
        raise NotImplementedError

    def _inverse(self, spread: Array) -> Array:
        raise NotImplementedError

    def _times(self, one: Array, other: Array) -> Array:
        """The product of two spreads."""
        raise NotImplementedError

    def _times_vectors(self, spread: Array, vectors: Array) -> Array:
        """Σv, for each class."""
        raise NotImplementedError

    def _from_variances(self, variances: Array) -> Array:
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
        """The natural parameters that multiply `_second_order`."""
        raise NotImplementedError

    def _collapsed(self, spread: Array) -> Array:
        """A mask of the entries of the spread that make it singular."""
        raise NotImplementedError

    def _spread(self, params: Tree) -> Array:
        """The variances or covariances with a class axis, which has length 1 if tied."""
        return params[1][None] if self.tied else params[1]

    def _params(self, mean: Array, spread: Array) -> Tree:
        return self.Params(mean, spread[0] if self.tied else spread)

    def _pool(self, values: Array) -> Array:
        """Per class, or summed over the classes if they share their spread."""
        return xp.sum(values, axis=0, keepdims=True) if self.tied else values

    def add_class_axis(self, params: Tree) -> Tree:
        """One density's parameters with a leading axis for a single class."""
        return self._params(*super().add_class_axis(params))

    def drop_class_axis(self, params: Tree) -> Tree:
        """The parameters of a single class, without their leading axis."""
        return self.Params(params.mean[0], self._spread(params)[0])

    def class_log_odds(self, params: Tree, x: Any) -> Array:
        """`class_log_prob` up to a constant in each row, for a posterior.

        Tied classes share a quadratic term, which far from the data would swamp their differences. So each is measured
        against the row's nearest class j: (mean − meanⱼ)'Σ⁻¹(x − (mean + meanⱼ)/2).
        """
        cells, absent = self._cells(x, params)
        if not self.tied:
            return self.log_prob(params, cells, absent)
        mean = params.mean
        coef = self._solve(self._spread(params), mean - mean[0])[0]
        # (K, K): half of the squared Mahalanobis distance between each two means.
        distances = each(lambda other: xp.sum((mean - other[0]) * (coef - other[1]), axis=-1) / 2, (mean, coef))

        def against(nearest: Array) -> Array:
            slopes = matmul(cells - mean[nearest], coef.T)
            return slopes - xp.take_along_axis(slopes, nearest[:, None], axis=1) - distances[nearest]

        odds = against(xp.argmax(against(xp.zeros(len(cells), int)), axis=1))
        if absent is None:
            return odds
        return xp.where(xp.any(absent == 1, axis=1, keepdims=True), self.log_prob(params, cells, absent), odds)

    def summarise(self, x: Array, absent: Array | None, groups: Groups) -> Moments:
        if groups.labels is not None:
            seen, mean = groups.means(x, absent)
            return Moments(seen, mean, self._scatter(x, absent, groups, mean))
        # Each pass over shared rows is one for every class, so the pass for the scatter also corrects the mean.
        seen = groups.sums_outside(absent)
        origin = xp.stop_gradient(ratio(groups.sums(observed(x, absent)), seen, 0))
        return self._corrected(seen, origin, *self._sums_about(x, absent, groups, origin))

    def class_statistics(self, x: Any, groups: Groups) -> Moments:
        """On the host, each class's many rows are gathered and go to BLAS. A value that is not finite spoils them."""
        if (
            not is_on_host()
            or groups.labels is None
            or self.missing
            or x.size < _CELLS_OF_A_CLASS * len(groups.membership.T)
        ):
            return super().class_statistics(x, groups)

        def of_class(weights: Array) -> tuple[Array, ...]:
            members = np.flatnonzero(weights != 0)
            rows, weights = x.take(members, axis=0), weights[members]
            seen = xp.sum(weights, keepdims=True)
            origin = ratio(matmul(weights, rows), seen, x[0])  # An empty class near the others costs them no digits.
            rows -= origin
            sums = matmul(weights, rows)
            if xp.any(weights != 1):
                rows *= xp.sqrt(weights)[:, None]
            return seen, origin, sums, self._squares(rows)

        return self._corrected(*each(of_class, groups.membership.T))

    def _corrected(self, seen: Array, origin: Array, sums: Array, squares: Array) -> Moments:
        """The moments, from sums about origins that are the means but for rounding. A constant has no scatter."""
        shift = ratio(sums, seen, 0)
        excess = xp.expand_dims(seen, range(2, squares.ndim)) * self._outer(shift, shift)
        scatter = squares - excess
        constant = self._variances(scatter) <= epsilon(sums) ** 0.5 * self._variances(excess)
        varies = (~constant).astype(sums.dtype)
        return Moments(seen, origin + shift, self._pool(scatter * self._outer(varies, varies)))

    def _target(self, moments: Moments) -> Array:
        """T: the variances over all rows, with 1 for a column that never varies."""
        seen, mean = xp.broadcast_arrays(moments.seen, moments.mean)
        total = xp.sum(seen, axis=0)
        shifted = mean - xp.take_along_axis(mean, xp.argmax(seen, axis=0)[None], axis=0)
        between = xp.sum(seen * (shifted - ratio(xp.sum(seen * shifted, axis=0), total, 0)) ** 2, axis=0)
        variances = ratio(xp.sum(self._variances(moments.scatter), axis=0) + between, total, 0)
        return self._from_variances(xp.where(variances == 0, 1, variances))

    def _shrunk(self, moments: Moments, shrinkage: Any) -> Tree:
        """The means, and the spread (1 − shrinkage)·S + shrinkage·T."""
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

    def _scatter_of(self, seen: Array, one: Array, other: Array) -> Array:
        """seen·uv', or its diagonal, for each class; pooled if tied."""
        products = self._outer(one, other)
        return self._pool(xp.expand_dims(seen, range(2, products.ndim)) * products)

    def log_total(self, params: Tree, statistics: Moments) -> Array:
        seen, mean, scatter = statistics
        scatter = scatter + self._scatter_of(seen, mean - params.mean, mean - params.mean)
        n_cells = xp.sum(xp.broadcast_to(seen, mean.shape))
        return -(n_cells * LOG_TAU + self._misfit(self._spread(params), self._weight_behind(statistics), scatter)) / 2

    def log_total_change(self, params: Tree, statistics: Moments, direction: Tree) -> tuple[Tree, Tree]:
        seen, offset, weight = statistics.seen, statistics.mean - params.mean, self._weight_behind(statistics)
        scatter = statistics.scatter + self._scatter_of(seen, offset, offset)
        scatter_fall = self._scatter_of(seen, direction.mean, offset) + self._scatter_of(seen, offset, direction.mean)
        precision, slope, change = self._misfit_change(params, weight, scatter, direction, -scatter_fall)
        mean_slope = self._times_vectors(precision, offset)
        mean_slope_fall = self._times_vectors(
            precision, direction.mean + self._times_vectors(self._spread(direction), mean_slope)
        )
        return self._params(seen * mean_slope, -slope / 2), self._params(-seen * mean_slope_fall, -change / 2)

    def _misfit_change(
        self, params: Tree, weight: Array, scatter: Array, direction: Tree, scatter_change: Any
    ) -> tuple[Array, Array, Array]:
        """P = Σ⁻¹; the gradient of `_misfit` over Σ, which is P(weight·Σ − scatter)P; and how that changes."""
        spread, move, times = self._spread(params), self._spread(direction), self._times
        precision = self._inverse(spread)
        slope = times(times(precision, weight * spread - scatter), precision)
        direct = times(times(precision, weight * move - scatter_change), precision)
        return precision, slope, direct - times(times(precision, move), slope) - times(slope, times(move, precision))

    @property
    def shrinkages(self) -> tuple[Any, ...]:
        return (self.shrinkage,)

    def _shrinkage_weight(self, statistics: Moments) -> Array:
        """ν = n·s/(1 − s): the number of rows that the target counts for."""
        return self.shrinkage / (1 - self.shrinkage) * self._weight_behind(statistics)

    def shrinkage_penalty(self, params: Tree, statistics: Moments) -> Array:
        """ν/2·(log det Σ + tr(Σ⁻¹T)), with ν = n·s/(1 − s), whose maximiser is (1 − s)·S + s·T."""
        weight = self._shrinkage_weight(statistics)
        return self._misfit(self._spread(params), weight, weight * self._target(statistics)) / 2

    def shrinkage_change(self, params: Tree, statistics: Moments, direction: Tree) -> tuple[Tree, Tree]:
        weight, unmoved = self._shrinkage_weight(statistics), xp.zeros_like(params.mean)
        _, slope, change = self._misfit_change(params, weight, weight * self._target(statistics), direction, 0)
        return self._params(unmoved, slope / 2), self._params(unmoved, change / 2)

    def faults(self, params: Tree, statistics: Moments) -> tuple[Tree, Tree]:
        spread, shape = self._spread(params), params.mean.shape
        no_spread = xp.broadcast_to(self._weight_behind(statistics) == 0, spread.shape)
        return (
            self._params(xp.zeros(shape, bool), self._collapsed(spread)),
            self._params(xp.broadcast_to(statistics.seen == 0, shape), no_spread),
        )

    @property
    def is_linear(self) -> bool:
        return self.tied

    def sufficient(self, params: Tree, x: Array) -> Array:
        """x, or if not tied x and its squares, about the middle of the class means: about 0 they would lose digits."""
        centred = x - xp.mean(params.mean, axis=0)
        return x if self.tied else xp.hstack([centred, self._second_order(centred)])

    def natural(self, params: Tree) -> Natural:
        origin, spread = xp.mean(params.mean, axis=0), self._spread(params)
        coef, log_det = self._solve(spread, params.mean - origin)
        intercept = -(xp.sum(coef * (params.mean - origin), axis=1) + log_det) / 2
        if self.tied:
            return Natural(coef, intercept - matmul(coef, origin))
        return Natural(xp.hstack([coef, self._second_order_coef(spread)]), intercept)


def to_unit(variances: Array) -> Array:
    """Constants that scale each column to unit spread. Second derivatives hold var⁻³, which soon leaves float32."""
    return xp.rsqrt(xp.stop_gradient(variances))
