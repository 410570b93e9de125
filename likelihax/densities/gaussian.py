"""Normal densities, with independent columns or a full covariance."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.densities.base import Density, Groups, per_class, ratio
from likelihax.engine.constraints import Constraint, positive, positive_definite
from likelihax.engine.penalties import Penalty, Site
from likelihax.support.arrays import setting
from likelihax.support.linalg import epsilon, matmul
from likelihax.support.trees import Tree, node, static

_LOG_TAU = math.log(2 * math.pi)


class GaussianParams(NamedTuple):
    mean: Array
    var: Array


class MultivariateGaussianParams(NamedTuple):
    mean: Array
    cov: Array


class Moments(NamedTuple):
    weight: Array  # (K,)
    mean: Array  # (K, d)
    scatter: Array  # centred sums of squares (K, d) or of products (K, d, d); summed over classes, with K = 1, if tied


@node
class _Normal(Density):
    """The two families differ only in the algebra of their spread: a vector of variances, or a matrix."""

    shrinkage: Any = 0.0
    penalty: Any = None
    tied: bool = static(default=False)

    Params: ClassVar[Any]
    collapse_remedy: ClassVar[str] = "Drop the column, or give the model shrinkage=0.1."

    def __post_init__(self) -> None:
        object.__setattr__(self, "shrinkage", setting("shrinkage", self.shrinkage, below=1))

    def _products(self, residuals: Array, weights: Array) -> Array:
        """Σᵢ wᵢ rᵢrᵢ' (or its diagonal), for each column of `weights`."""
        raise NotImplementedError

    def _embed(self, variances: Array) -> Array:
        """The spread of independent columns."""
        raise NotImplementedError

    def _variances(self, spread: Array) -> Array:
        raise NotImplementedError

    def _log_det_and_trace(self, spread: Array, scatter: Array) -> tuple[Array, Array]:
        """log det Σ and tr(Σ⁻¹S), for each class."""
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

    def summarise(self, x: Array, groups: Groups) -> Moments:
        # Measured from a row of its own class, a constant column is exactly 0, and a large offset costs no digits.
        origin = jax.lax.stop_gradient(x[jnp.argmax(groups.membership, axis=0)])
        shifted = x - origin[groups.labels]
        offset = ratio(groups.sums(shifted), groups.counts[:, None], 0)
        scatter = self._products(shifted - offset[groups.labels], self._pool(groups.membership.T).T)
        return Moments(groups.counts, origin + offset, scatter)

    def _target(self, moments: Moments) -> Array:
        """T: the variances over all rows, with 1 for a column that never varies."""
        total = jnp.sum(moments.weight)
        shifted = moments.mean - moments.mean[jnp.argmax(moments.weight)]
        between = matmul(moments.weight, (shifted - matmul(moments.weight, shifted) / total) ** 2)
        variances = (jnp.sum(self._variances(moments.scatter), axis=0) + between) / total
        return self._embed(jnp.where(variances == 0, 1, variances))

    def _shrunk(self, moments: Moments, shrinkage: Any) -> Tree:
        target = self._target(moments)
        plain = ratio(moments.scatter, per_class(self._pool(moments.weight), moments.scatter), target)
        return self._params(moments.mean, (1 - shrinkage) * plain + shrinkage * target)

    def estimate(self, statistics: Moments) -> Tree:
        return self._shrunk(statistics, self.shrinkage)

    def start(self, statistics: Moments) -> Tree:
        return self._shrunk(statistics, 0.5)

    def log_total(self, params: Tree, statistics: Moments) -> Array:
        count, mean, scatter = statistics
        scatter = scatter + self._products(mean - params.mean, self._pool(jnp.diag(count)).T)
        log_det, trace = self._log_det_and_trace(self._spread(params), scatter)
        return -jnp.sum(self._pool(count) * (mean.shape[1] * _LOG_TAU + log_det) + trace) / 2

    def shrinkage_penalty(self, params: Tree, moments: Moments) -> Array:
        """ν/2·(log det Σ + tr(Σ⁻¹T)), with ν = n·s/(1 − s), whose maximiser is (1 − s)·S + s·T."""
        spread = self._spread(params)
        log_det, trace = self._log_det_and_trace(spread, jnp.broadcast_to(self._target(moments), spread.shape))
        return self.shrinkage / (1 - self.shrinkage) * jnp.sum(self._pool(moments.weight) * (log_det + trace)) / 2

    def class_penalties(self) -> tuple[Penalty, ...]:
        return (Shrinkage(self),)

    def faults(self, params: Tree, statistics: Moments) -> tuple[Tree, Tree]:
        spread, empty = self._spread(params), statistics.weight == 0
        no_spread = jnp.broadcast_to(per_class(self._pool(statistics.weight) == 0, spread), spread.shape)
        return (
            self._params(jnp.zeros(params.mean.shape, bool), self._collapsed(spread)),
            self._params(jnp.broadcast_to(empty[:, None], params.mean.shape), no_spread),
        )


@dataclasses.dataclass(frozen=True)
class Shrinkage(Penalty):
    density: _Normal

    def value(self, site: Site) -> Array:
        return self.density.shrinkage_penalty(*site.model.class_view(site.params, site.statistics))

    def has_effect(self, site: Site) -> Any:
        return self.density.shrinkage != 0


@node
class Gaussian(_Normal):
    """Independent normal columns: log p(x) = −½ Σⱼ (log 2π·varⱼ + (xⱼ − meanⱼ)²/varⱼ).

    `shrinkage` s moves each variance the fraction s towards that of its column over all rows. With `tied`, the
    classes share their variances.

    >>> params = lhx.fit(lhx.Gaussian(), None, [0, 2, 4, 6]).params
    >>> params.mean.tolist(), params.var.tolist()
    ([3.0], [5.0])
    """

    Params: ClassVar[Any] = GaussianParams

    def log_prob(self, params: Tree, x: Array) -> Array:
        log_det, distances = self._log_det_and_trace(self._spread(params), (x[:, None] - params.mean) ** 2)
        return -(distances + log_det + x.shape[1] * _LOG_TAU) / 2

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        mean, var = params.mean[labels], jnp.broadcast_to(params.var, params.mean.shape)[labels]
        return mean + jnp.sqrt(var) * jax.random.normal(key, mean.shape, mean.dtype)

    def class_constraints(self, class_index: str) -> Mapping[str, Constraint]:
        return {"var": positive()}

    def class_column_axes(self) -> Mapping[str, tuple[int, ...]]:
        return {"mean": (-1,), "var": (-1,)}

    def _products(self, residuals: Array, weights: Array) -> Array:
        return matmul(weights.T, residuals**2)

    def _embed(self, variances: Array) -> Array:
        return variances

    def _variances(self, spread: Array) -> Array:
        return spread

    def _log_det_and_trace(self, spread: Array, scatter: Array) -> tuple[Array, Array]:
        to_unit = _to_unit(spread) ** 2
        near_one = spread * to_unit
        return jnp.sum(jnp.log(near_one) - jnp.log(to_unit), axis=-1), jnp.sum(scatter * to_unit / near_one, axis=-1)

    def _collapsed(self, spread: Array) -> Array:
        return spread == 0


@node
class MultivariateGaussian(_Normal):
    """Correlated normal columns: log p(x) = −½ (log det 2π·cov + (x − mean)' cov⁻¹ (x − mean)).

    `shrinkage` s gives (1 − s)·S + s·T, where T is the diagonal of the variances over all rows. With `tied`, the
    classes share their covariance.

    >>> lhx.fit(lhx.MultivariateGaussian(), None, [[0, 0], [2, 2], [2, 4], [4, 2]]).params.cov.tolist()
    [[2.0, 1.0], [1.0, 2.0]]
    """

    Params: ClassVar[Any] = MultivariateGaussianParams

    def log_prob(self, params: Tree, x: Array) -> Array:
        log_det, whiten = _whitening(self._spread(params))
        whiten = jnp.broadcast_to(whiten, (len(params.mean), *whiten.shape[1:]))
        # One class at a time, so that memory does not grow with classes × rows × columns.
        distances = jax.lax.map(lambda c: jnp.sum(matmul(x - c[0], c[1].T) ** 2, axis=1), (params.mean, whiten))
        return -(distances.T + log_det + x.shape[1] * _LOG_TAU) / 2

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        mean = params.mean[labels]
        noise = jax.random.normal(key, mean.shape, mean.dtype)
        draws = matmul(noise, jnp.linalg.cholesky(self._spread(params)).mT)
        return mean + (draws[0] if self.tied else draws[labels, jnp.arange(len(labels))])

    def class_constraints(self, class_index: str) -> Mapping[str, Constraint]:
        return {"cov": positive_definite()}

    def class_column_axes(self) -> Mapping[str, tuple[int, ...]]:
        return {"mean": (-1,), "cov": (-2, -1)}

    def _products(self, residuals: Array, weights: Array) -> Array:
        products = jax.lax.map(lambda column: matmul(residuals.T * column, residuals), weights.T)
        return (products + products.mT) / 2

    def _embed(self, variances: Array) -> Array:
        return jnp.diag(variances)

    def _variances(self, spread: Array) -> Array:
        return jnp.diagonal(spread, axis1=-2, axis2=-1)

    def _log_det_and_trace(self, spread: Array, scatter: Array) -> tuple[Array, Array]:
        log_det, whiten = _whitening(spread)
        return log_det, jnp.sum(matmul(whiten, scatter) * whiten, axis=(-2, -1))

    def _collapsed(self, spread: Array) -> Array:
        """The diagonal entries of the columns that are constant, or a combination of others, to rounding."""
        variances = self._variances(spread)
        scale = jax.lax.rsqrt(jnp.where(variances > 0, variances, 1))
        values, vectors = jnp.linalg.eigh(jnp.nan_to_num(spread * scale[:, None] * scale[:, :, None]))
        null = values < (8 + 2 * spread.shape[-1]) * epsilon(spread)
        involved = jnp.sum(jnp.where(null[:, None], vectors**2, 0), axis=-1) > 1e-4
        return involved[:, None] & jnp.eye(spread.shape[-1], dtype=bool)


def _to_unit(variances: Array) -> Array:
    """Constants that scale each column to unit spread. Second derivatives hold var⁻³, which soon leaves float32."""
    return jax.lax.rsqrt(jax.lax.stop_gradient(variances))


def _whitening(cov: Array) -> tuple[Array, Array]:
    """log det Σ, and L⁻¹ where Σ = LL'."""
    to_unit = _to_unit(jnp.diagonal(cov, axis1=-2, axis2=-1))
    factor = jnp.linalg.cholesky(cov * to_unit[:, None] * to_unit[:, :, None])
    identity = jnp.broadcast_to(jnp.eye(cov.shape[-1], dtype=cov.dtype), cov.shape)
    log_det = 2 * jnp.sum(jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1) / to_unit), axis=-1)
    return log_det, jax.scipy.linalg.solve_triangular(factor, identity, lower=True) * to_unit[:, None]
