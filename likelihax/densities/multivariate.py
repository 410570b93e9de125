"""The normal density with a full covariance."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.densities.base import WHOLE_ROWS
from likelihax.densities.groups import Groups, observed
from likelihax.densities.normal import Moments, Normal, to_unit
from likelihax.engine.parameters.constraints import Constraint, positive_definite
from likelihax.engine.protocol import AxisLabels
from likelihax.support.execution.control import each, xp
from likelihax.support.execution.runs import map_over_runs, sum_over_runs
from likelihax.support.inputs.by_name import remembers_columns
from likelihax.support.numerics.linalg import cholesky, eigh, epsilon, matmul
from likelihax.support.numerics.special import LOG_TAU
from likelihax.support.trees import Tree, node

# Rows with missing values each need their own factorisations. This many numbers of those are held at once.
_MARGINAL_ENTRIES = 2**13
# A column is part of a collinearity if its squared projection on the null space of the correlations is above this.
_LEAST_IN_NULL_SPACE = 1e-4


@remembers_columns
class MultivariateGaussianParams(NamedTuple):
    mean: Array
    cov: Array


@node
class MultivariateGaussian(Normal):
    """Correlated normal columns: log p(x) = −½ (log det 2π·cov + (x − mean)' cov⁻¹ (x − mean)).

    Args:
        shrinkage: A fraction s, from 0 to below 1. The estimate is (1 − s)·S + s·T, where S is the sample covariance
            and T is the diagonal matrix of the variances over all rows.
        tied: Whether the classes share their covariance.
        missing: Whether NaN marks a missing value. Partly missing rows have no closed form, so the fit is iterative.

    >>> lhx.fit(lhx.MultivariateGaussian(), None, [[0, 0], [2, 2], [2, 4], [4, 2]]).params.cov.tolist()
    [[2.0, 1.0], [1.0, 2.0]]
    """

    ranges: ClassVar[Mapping[str, Constraint]] = {"cov": positive_definite()}
    Params: ClassVar[Any] = MultivariateGaussianParams

    @property
    def insufficient(self) -> str | None:
        return "a full covariance with missing values has none" if self.missing not in (False, WHOLE_ROWS) else None

    def log_prob(self, params: Tree, x: Array, absent: Array | None) -> Array:
        if absent is not None and self.missing != WHOLE_ROWS:
            return _marginal_log_prob(params.mean, self._spread(params), x, absent)
        log_det, whiten = _whitening(self._spread(params))
        whiten = xp.broadcast_to(whiten, (len(params.mean), *whiten.shape[1:]))

        def of_run(x: Array) -> Array:
            return xp.sum(matmul(whiten, x.T - params.mean[:, :, None]) ** 2, axis=1).T

        distances = map_over_runs(of_run, (x,), params.mean.size)
        return observed(-(distances + log_det + x.shape[1] * LOG_TAU) / 2, None if absent is None else absent[:, :1])

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        mean = params.mean[labels]
        noise = jax.random.normal(key, mean.shape, mean.dtype)
        draws = matmul(noise, cholesky(self._spread(params))[0].mT)
        return mean + (draws[0] if self.tied else draws[labels, xp.arange(len(labels))])

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        """For each parameter with an entry for each column, the labels of its last axes."""
        return {"mean": (columns,), "cov": (columns, columns)}

    def _scatter(self, x: Array, absent: Array | None, groups: Groups, mean: Array) -> Array:
        residuals = observed(x - mean[groups.labels], absent)
        products = each(lambda column: matmul(residuals.T * column, residuals), self._pool(groups.membership.T))
        return (products + products.mT) / 2

    def _sums_about(self, x: Array, absent: Array | None, groups: Groups, origin: Array) -> tuple[Array, Array]:
        def of_run(x: Array, absent: Array | None, membership: Array) -> Array:
            # A row of ones brings the sums out of the same product. The barrier has XLA transpose once for all classes.
            columns, shares = xp.optimization_barrier((xp.vstack([x.T, xp.ones(len(x), x.dtype)]), membership.T))
            residuals = columns - xp.pad(origin, ((0, 0), (0, 1)))[..., None]
            if absent is not None:
                residuals = xp.where(xp.pad(absent.T, ((0, 1), (0, 0))) == 1, 0, residuals)
            return matmul(residuals * shares[:, None], residuals.mT)

        products = sum_over_runs(of_run, (x, absent, groups.membership), 4 * origin.size)
        return products[:, -1, :-1], (products + products.mT)[:, :-1, :-1] / 2

    def _squares(self, rows: Array) -> Array:
        return matmul(rows.T, rows)

    def _outer(self, one: Array, other: Array) -> Array:
        return one[:, :, None] * other[:, None]

    def _inverse(self, spread: Array) -> Array:
        whiten = _whitening(spread)[1]
        return matmul(whiten.mT, whiten)

    def _times(self, one: Array, other: Array) -> Array:
        return matmul(one, other)

    def _times_vectors(self, spread: Array, vectors: Array) -> Array:
        return matmul(spread, vectors[..., None])[..., 0]

    def _from_variances(self, variances: Array) -> Array:
        return xp.diag(variances)

    def _variances(self, spread: Array) -> Array:
        return xp.diagonal(spread, axis1=-2, axis2=-1)

    def _weight_behind(self, moments: Moments) -> Array:
        return xp.max(self._pool(moments.seen), axis=1)[:, None, None]

    def _misfit(self, spread: Array, weight: Array, scatter: Array) -> Array:
        log_det, whiten = _whitening(spread)
        return xp.sum(weight.ravel() * log_det) + xp.sum(matmul(whiten, scatter) * whiten)

    def _solve(self, spread: Array, vectors: Array) -> tuple[Array, Array]:
        log_det, whiten = _whitening(spread)
        return matmul(whiten.mT, matmul(whiten, vectors[..., None]))[..., 0], log_det

    def _second_order(self, x: Array) -> Array:
        first, second = np.triu_indices(x.shape[1])
        return x[:, first] * x[:, second]

    def _second_order_coef(self, spread: Array) -> Array:
        first, second = np.triu_indices(spread.shape[-1])
        precision = self._inverse(spread)[:, first, second]
        return xp.where(first == second, -precision / 2, -precision)

    def _collapsed(self, spread: Array) -> Array:
        """The diagonal entries of the columns that are constant, or a combination of others, to rounding."""
        variances = self._variances(spread)
        scale = xp.rsqrt(xp.where(variances > 0, variances, 1))
        values, vectors = eigh(xp.nan_to_num(spread * scale[:, None] * scale[:, :, None]))
        null = values < (8 + 2 * spread.shape[-1]) * epsilon(spread)
        involved = xp.sum(xp.where(null[:, None], vectors**2, 0), axis=-1) > _LEAST_IN_NULL_SPACE
        return involved[:, None] & xp.eye(spread.shape[-1], dtype=bool)


def _correlations(cov: Array) -> tuple[Array, Array]:
    """The correlation matrices, and the reciprocal standard deviations that scale `cov` to them."""
    scale = to_unit(xp.diagonal(cov, axis1=-2, axis2=-1))
    return cov * scale[:, None] * scale[:, :, None], scale


def _whitening(cov: Array) -> tuple[Array, Array]:
    """log det Σ, and L⁻¹ where Σ = LL'."""
    correlations, scale = _correlations(cov)
    factor, whiten = cholesky(correlations)
    log_det = 2 * xp.sum(xp.log(xp.diagonal(factor, axis1=-2, axis2=-1) / scale), axis=-1)
    return log_det, whiten * scale[:, None]


def _marginal_log_prob(mean: Array, cov: Array, x: Array, absent: Array) -> Array:
    """(n, K): the log-density of each row's observed cells, as a sum of each given the observed ones before it."""
    correlations, scale = _correlations(cov)

    @jax.checkpoint
    def of_row(row: tuple[Array, Array]) -> Array:
        cells, is_absent = row

        def condition(state: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], Array]:
            conditional, residuals = state
            variance, residual, seen = conditional[:, j, j], residuals[:, j], 1 - is_absent[j]
            slopes = seen * conditional[:, j] / variance[:, None]
            term = seen * (xp.log(scale[:, j]) - (LOG_TAU + xp.log(variance) + residual**2 / variance) / 2)
            return (
                conditional - slopes[:, None] * conditional[:, j, :, None],
                residuals - slopes * residual[:, None],
            ), term

        start = correlations, xp.where(is_absent == 1, 0, cells - mean) * scale
        return xp.sum(jax.lax.scan(condition, start, xp.arange(len(cells)))[1], axis=0)

    return jax.lax.map(of_row, (x, absent), batch_size=max(1, _MARGINAL_ENTRIES // cov.size))
