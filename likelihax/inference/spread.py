"""What a fit knows of the errors of functions of its parameters, also where some columns repeat others."""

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


class Spread(NamedTuple):
    """Over the flat parameters, with the fit's batch axis if it has one."""

    cov: Any  # finite
    unknown: Any  # the entries that have no error
    blind: Any = None  # Columns along which the estimate is arbitrary. A function is estimable if it is flat there.

    @classmethod
    def of(cls, fitted: Any, caller: str) -> "Spread":
        """Of a `Fit`, from its covariance alone. What `fit_frame` returns knows more."""
        return fitted._spread(caller) if isinstance(fitted, HoldsFit) else cls.of_covariance(fitted, caller)

    @classmethod
    def of_covariance(cls, result: Fit, caller: str) -> "Spread":
        if result.cov is None:
            raise ValueError(f"{caller} needs the fit's covariance, which was not computed. Fit with stderr=True.")
        return without_compiling(lambda cov: cls(_finite(cov), xp.isnan(xp.diagonal(cov, 0, -2, -1))), result.cov)

    def misses(self, jacobian: Array) -> Array:
        """For each row of slopes: whether that function has no error."""
        missed = xp.any(self.unknown[..., None, :] & (jacobian != 0), axis=-1)
        if self.blind is None:
            return missed
        return missed | is_arbitrary(matmul(jacobian, self.blind), matmul(xp.abs(jacobian), xp.abs(self.blind)))


def is_arbitrary(slopes: Any, sizes: Any, eps: float | None = None) -> Any:
    """From a function's slopes along the blind axes, and what they would be if none of their terms cancelled."""
    return xp.sum(xp.abs(slopes), axis=-1) > (eps or epsilon(slopes)) ** (1 / 3) * xp.sum(sizes, axis=-1)


def has_aliases(result: Fit) -> Array:
    """Whether a regression's only fault is that its likelihood is flat along some axes."""
    return (result.status == Status.SINGULAR.value) & result._at_supremum


def any_aliased(result: Fit) -> bool:
    """Of a concrete fit, or batch."""
    return bool(np.asarray(without_compiling(has_aliases, result)).any())


class Curvature(NamedTuple):
    """At the estimate, over the free coordinates, with those on their bounds held."""

    objective: Objective
    u: Array
    inverse: Array  # of the summed information; a generalised one if some axes are flat
    unknown: Array
    blind: Array

    @classmethod
    def of(cls, again: Refit) -> "Curvature":
        problem, result, matches = again
        theta = first_theta(problem)
        objective, u = Objective.at(problem.with_whole_rows(), theta)
        objective = objective.holding_entries(result._on_bound, u)
        information, flagged = objective.error_information(u), result._flat(result._flagged)
        n_flat, flat = xp.where(has_aliases(result), len(u) - result._rank, 0), xp.zeros_like(information)
        if objective.hooks.rays:
            flat, stiffener = update_if(n_flat > 0, lambda _: _flat_axes(information, n_flat), (flat, flat))
            information = information + stiffener
        inverse = invert(information)
        sound = matches & (result.converged | (n_flat > 0)) & ~objective.is_penalised(u, theta, Lasso)
        sound &= xp.all(inverse.pivots > 0) & (inverse.inflation < 1e-2 / epsilon(u))
        aliased = flagged & ~result._on_bound & (n_flat > 0)
        blind = xp.where(aliased[:, None], objective.jacobian(u) @ flat, 0)
        return cls(objective, u, inverse.matrix / objective.total_weight, ~sound | (flagged & ~aliased), blind)

    def effects(self) -> Array:
        """(n, p): dθ/dwᵢ for each row."""
        return self.objective.likelihood.scores(self.u) @ self.inverse @ self.objective.jacobian(self.u).T


def spread_of(curvature: Curvature | WideCurvature, cov: Any) -> Spread:
    return Spread(_finite(cov), curvature.unknown | ~(xp.diagonal(cov) >= 0), curvature.blind)


def _finite(cov: Array) -> Array:
    return cov if is_on_host() and xp.isfinite(xp.sum(cov)) else xp.nan_to_num(cov)


def _flat_axes(information: Array, count: Array) -> tuple[Array, Array]:
    """The flattest, as columns; and a matrix that stiffens those alone."""
    information = xp.stop_gradient(information)
    sizes = xp.abs(xp.diagonal(information))
    scale = xp.where(sizes > 0, xp.rsqrt(sizes), 1)
    curvatures, axes = eigh(xp.nan_to_num(information * scale * scale[:, None], posinf=0, neginf=0))
    axes = xp.where(xp.argsort(xp.argsort(xp.abs(curvatures))) < count, axes, 0)
    return axes * scale[:, None], matmul(axes, axes.T) / scale / scale[:, None]


def observed_spread(again: Refit, *_: None) -> Spread:
    """From the observed information, as the fit's own errors are."""
    if again.problem.plan.wide:
        return spread_of(wide := WideCurvature(again), wide.observed())
    curvature = Curvature.of(again)
    jacobian = curvature.objective.jacobian(curvature.u)
    return spread_of(curvature, jacobian @ curvature.inverse @ jacobian.T)


def with_spread(result: Fit, spread: Spread, errors: str) -> Fit:
    def blanked(cov: Array, unknown: Array, flagged: Array) -> Array:
        misleads = unknown | flagged
        return xp.where(misleads[..., None] | misleads[..., None, :], np.nan, cov)

    return result._with_cov(without_compiling(blanked, *spread[:2], result._flat(result._flagged)), errors)
