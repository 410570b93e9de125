"""What is asked of the latent variables after a fit. Each function takes one member, as `Refit.run` calls it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.objective.start import first_theta
from likelihax.engine.parameters.layout import Layout
from likelihax.inference.covariance import Covariance
from likelihax.inference.delta import with_gaps
from likelihax.inference.refit import Refit
from likelihax.linalg.band import Factor
from likelihax.models.laplace.accuracy import sampled, searched
from likelihax.models.laplace.importance import Sample, jackknife
from likelihax.support.display.group_labels import batch_summary
from likelihax.support.display.tables import Printed, Table
from likelihax.support.execution.control import xp
from likelihax.support.execution.kernels import kernel
from likelihax.support.numerics.linalg import epsilon, matmul
from likelihax.support.trees import Tree, node


class Latent(NamedTuple):
    """The likeliest latent variables and their standard errors, as trees like the start."""

    mode: Tree
    stderr: Tree


@node
class Gap(Printed):
    """The exact log-likelihood less Laplace's, with its Monte Carlo error. Both are NaN where `reason` says why."""

    gap: Array
    stderr: Array
    effective: Array
    """The effective sample size: how many independent draws the weights are worth."""

    @classmethod
    def of(cls, sample: Sample) -> "Gap":
        gap, stderr = (xp.where(sample.is_degenerate, np.nan, part) for part in jackknife(sample.gaps))
        return cls(gap, stderr, sample.effective)

    @property
    def reason(self) -> str:
        """Why the gap is NaN, or "" if it is not."""
        lost = np.isnan(np.asarray(self.gap))
        if not lost.any():
            return ""
        if np.isnan(effective := np.asarray(self.effective)[lost]).all():
            return "The latent variables have no mode at this estimate, so there is nothing to check."
        return (
            f"The importance weights degenerate{f' in {lost.sum():,} of the fits' * bool(lost.ndim)}: they are worth "
            f"{np.nanmin(effective):.1f} draws. So many latent variables are linked that their small departures from a "
            "normal distribution add up. The approximation is unchecked; try it on a part of the data."
        )

    def summary(self) -> Table:
        """The gap and its error: text when printed, a table in a notebook."""
        columns = {"gap": self.gap, "stderr": self.stderr, "effective": self.effective}
        return batch_summary("Exact log-likelihood less Laplace's", columns, None, [self.reason] * bool(self.reason))


def _at_estimate(again: Refit) -> tuple[Any, Tree, Array]:
    """The model with its mode, the data and the flat estimate; which is NaN if the data are not the fit's."""
    theta = xp.where(again.matches, first_theta(again.problem), np.nan)
    return searched(again.problem, theta), again.problem.rows.data, theta


def _covariance_of(again: Refit) -> Covariance:
    """The fit's covariance, and which of its errors are unknown: all, if it has none."""
    cov, size = again.result.cov, again.problem.layout.size
    cov = xp.full((size, size), np.nan, again.problem.rows.dtype) if cov is None else cov
    return Covariance(xp.nan_to_num(cov), xp.isnan(xp.diagonal(cov)))


def estimates(again: Refit, *_: None) -> tuple[Array, Array]:
    """The value of the model's `_reported` function, or else the flat mode; and its errors."""
    return _estimates(*_at_estimate(again), _covariance_of(again), layout=again.problem.layout)


@kernel
def _estimates(model: Any, data: Tree, theta: Array, covariance: Covariance, *, layout: Layout) -> tuple[Array, Array]:
    """The reported function g at the mode, and its standard errors.

    The variance is g_u·H⁻¹·g_u' given the parameters, plus J·cov·J', where J is g's slope in them as the mode follows.
    """
    joint = model._joint(layout.unravel(theta), data)
    factor = joint.factor(mode := model._mode)
    mode = jnp.where(jnp.isfinite(factor.log_determinant), mode, np.nan)

    def reported(theta: Array, u: Array) -> Array:
        return u if model._reported is None else model._report(layout.unravel(theta), u)

    def following(theta: Array) -> Array:
        """To first order, the mode moves by one Newton step."""
        return reported(theta, mode + factor.solve(model._joint(layout.unravel(theta), data).gradient(mode))).ravel()

    value, slopes = reported(theta, mode), with_gaps(jax.jacfwd(following)(theta), covariance)
    variances = factor.inverse_entries()[: len(mode)]
    if model._reported is not None:
        variances = _given_parameters(lambda u: reported(theta, u).ravel(), mode, factor, variances, joint.structure)
    return value, jnp.sqrt(variances + jnp.sum(matmul(slopes, covariance.cov) * slopes, axis=1)).reshape(value.shape)


def _given_parameters(function: Any, mode: Array, factor: Factor, variances: Array, structure: Any) -> Array:
    """The variance of each value of a function of u, at fixed parameters.

    That takes a solve for each value, unless each reads only one variable.
    """
    value, jvp = jax.linearize(function, mode)
    vjp = jax.linear_transpose(jvp, mode)
    # (Σ a·w)² = (Σ a)·(Σ a·w²) for random w only if the sum has a single term.
    plain, once, twice = (jvp(jnp.sqrt(variances) * structure.witness**power) for power in range(3))
    reads_one = jnp.all(jnp.abs(once**2 - plain * twice) <= 100 * epsilon(mode) * once**2)

    def solved(index: Array) -> Array:
        (slope,) = vjp((jnp.arange(len(value)) == index).astype(value.dtype))
        return jnp.sum(slope * factor.solve(slope))

    return jax.lax.cond(reads_one, lambda: plain**2, lambda: jax.lax.map(solved, jnp.arange(len(value))))


def draws(again: Refit, key: Array, count: np.ndarray) -> Array:
    """(count, size), from the Gaussian approximation. `count` is an empty array of that length."""
    return _draws(*_at_estimate(again), key, layout=again.problem.layout, count=len(count))


@kernel
def _draws(model: Any, data: Tree, theta: Array, key: Array, *, layout: Layout, count: int) -> Array:
    joint, mode = model._joint(layout.unravel(theta), data), model._mode
    return mode + joint.factor(mode).correlated(jax.random.normal(key, (len(mode), count), mode.dtype)).T


def weights(again: Refit, _: None, shared: tuple[Array, Any]) -> Sample:
    """The importance sample at the estimate. `shared` is the key, and the number of turns."""
    return sampled(*_at_estimate(again), *shared, layout=again.problem.layout)
