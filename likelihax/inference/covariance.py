"""The covariance of a fit's estimates, and which functions of them are estimable where columns are aliased."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.parameters.penalties import Lasso
from likelihax.engine.results.fit import Fit
from likelihax.engine.status import Status
from likelihax.inference.refit import HoldsFit, Refit
from likelihax.inference.wide import WideCurvature
from likelihax.support.execution.control import is_on_host, update_if, without_compiling, xp
from likelihax.support.numerics.linalg import eigh, epsilon, invert, matmul


class Covariance(NamedTuple):
    """The covariance of the flat parameters and what it cannot say, with the fit's batch axis if it has one."""

    cov: Any  # finite
    unknown: Any  # the entries that have no error
    null_space: Any = (
        None  # The information's null space, as columns. A function is estimable if it is flat along them.
    )

    @classmethod
    def of(cls, fitted: Any, caller: str) -> "Covariance":
        """That of a `Fit`, from its covariance alone; or of a formula's fit, which knows its null space too."""
        return fitted._covariance(caller) if isinstance(fitted, HoldsFit) else cls.of_covariance(fitted, caller)

    @classmethod
    def of_covariance(cls, result: Fit, caller: str) -> "Covariance":
        if result.cov is None:
            raise ValueError(f"{caller} needs the fit's covariance, which was not computed. Fit with stderr=True.")
        return without_compiling(lambda cov: cls(_finite(cov), xp.isnan(xp.diagonal(cov, 0, -2, -1))), result.cov)

    def misses(self, jacobian: Array) -> Array:
        """For each row of the Jacobian, whether that function has no standard error."""
        missed = xp.any(self.unknown[..., None, :] & (jacobian != 0), axis=-1)
        if self.null_space is None:
            return missed
        return missed | is_arbitrary(
            matmul(jacobian, self.null_space), matmul(xp.abs(jacobian), xp.abs(self.null_space))
        )


def is_arbitrary(slopes: Any, sizes: Any, eps: float | None = None) -> Any:
    """Whether a function is not estimable.

    `slopes` are its slopes along the null space, and `sizes` what they would be if none of their terms cancelled.
    """
    return xp.sum(xp.abs(slopes), axis=-1) > (eps or epsilon(slopes)) ** (1 / 3) * xp.sum(sizes, axis=-1)


def has_aliases(result: Fit) -> Array:
    """Whether a regression's only fault is that its likelihood is flat along some axes."""
    return (result.status == Status.SINGULAR.value) & result._at_supremum


def any_aliased(result: Fit) -> bool:
    """Whether a concrete fit, or any member of a batch, has aliased columns."""
    return bool(np.asarray(without_compiling(has_aliases, result)).any())


class Curvature(NamedTuple):
    """The inverse information at the estimate, over the free coordinates, with those on their bounds held."""

    objective: Objective
    u: Array
    inverse: Array  # of the summed information; a generalised one if some axes are flat
    unknown: Array  # as in `Covariance`
    null_space: Array  # as in `Covariance`

    @classmethod
    def of(cls, again: Refit) -> "Curvature":
        problem, result, matches = again
        theta = first_theta(problem)
        objective, u = Objective.at(problem.with_whole_rows(), theta)
        objective = objective.holding_entries(result._on_bound, u)
        information, flagged = objective.error_information(u), result._flat(result._flagged)
        n_flat = xp.where(has_aliases(result), len(u) - result._rank, 0)
        flat = xp.zeros_like(information)
        if objective.hooks.rays:
            flat, stiffener = update_if(n_flat > 0, lambda _: _flat_axes(information, n_flat), (flat, flat))
            information = information + stiffener
        inverse = invert(information)
        is_valid = matches & (result.converged | (n_flat > 0)) & ~objective.is_penalised(u, theta, Lasso)
        is_valid &= xp.all(inverse.pivots > 0) & (inverse.inflation < 1e-2 / epsilon(u))
        aliased = flagged & ~result._on_bound & (n_flat > 0)
        null_space = xp.where(aliased[:, None], objective.jacobian(u) @ flat, 0)
        return cls(objective, u, inverse.matrix / objective.total_weight, ~is_valid | (flagged & ~aliased), null_space)

    def effects(self) -> Array:
        """(n, p): dθ/dwᵢ for each row."""
        return self.objective.likelihood.scores(self.u) @ self.inverse @ self.objective.jacobian(self.u).T


def covariance_of(curvature: Curvature | WideCurvature, cov: Any) -> Covariance:
    """This covariance as a `Covariance`, in which an entry whose variance is negative or NaN has no error."""
    return Covariance(_finite(cov), curvature.unknown | ~(xp.diagonal(cov) >= 0), curvature.null_space)


def _finite(cov: Array) -> Array:
    return cov if is_on_host() and xp.isfinite(xp.sum(cov)) else xp.nan_to_num(cov)


def _flat_axes(information: Array, count: Array) -> tuple[Array, Array]:
    """The `count` flattest axes of the information, as columns; and a matrix that adds curvature along those alone."""
    information = xp.stop_gradient(information)
    sizes = xp.abs(xp.diagonal(information))
    scale = xp.where(sizes > 0, xp.rsqrt(sizes), 1)
    curvatures, axes = eigh(xp.nan_to_num(information * scale * scale[:, None], posinf=0, neginf=0))
    axes = xp.where(xp.argsort(xp.argsort(xp.abs(curvatures))) < count, axes, 0)
    return axes * scale[:, None], matmul(axes, axes.T) / scale / scale[:, None]


def observed_covariance(again: Refit, *_: None) -> Covariance:
    """The `Covariance` from the observed information, as the fit's own errors are."""
    if again.problem.plan.wide:
        return covariance_of(wide := WideCurvature(again), wide.observed())
    curvature = Curvature.of(again)
    jacobian = curvature.objective.jacobian(curvature.u)
    return covariance_of(curvature, jacobian @ curvature.inverse @ jacobian.T)


def with_covariance(result: Fit, covariance: Covariance, errors: str) -> Fit:
    """The fit with this covariance, NaN for the entries that have no error. `errors` is what to call it."""

    def blanked(cov: Array, unknown: Array, flagged: Array) -> Array:
        has_no_error = unknown | flagged
        return xp.where(has_no_error[..., None] | has_no_error[..., None, :], np.nan, cov)

    return result._with_cov(without_compiling(blanked, *covariance[:2], result._flat(result._flagged)), errors)
