"""A regression's constant dispersion by the restricted likelihood, and the errors that follow from it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from likelihax.densities.families import GLM_FAMILIES
from likelihax.engine.hooks import Hooks
from likelihax.engine.results import report
from likelihax.engine.results.fit import Pearson
from likelihax.engine.results.freedom import Freedom
from likelihax.frames.after.covariances import from_information
from likelihax.frames.after.surfaces import regression_surface
from likelihax.frames.after.working import absorbed_factors, fitted_rows, fixed_parameters, working_weights
from likelihax.frames.record import FitRecord
from likelihax.inference.influence import is_at_a_maximum
from likelihax.inference.robust import count_coefficients
from likelihax.models.regression.data import parts
from likelihax.support.execution.control import on_host
from likelihax.support.inputs.arrays import rows_of
from likelihax.support.numerics.links import LOG, Parameter
from likelihax.support.trees import replaced

# Newton's steps are in log φ. Towards a maximum at 0 each is about −1, and the slope falls e-fold.
_MOST_STEPS, _LAST_STEP, _LAST_SLOPE = 40, 1e-3, 1e-7


def residual_df(fitted: FitRecord) -> np.ndarray:
    """n − k for each fit; NaN unless it is positive."""
    result: Any = report.as_members(fitted.result)
    df = result.n_obs - count_coefficients(Hooks.of(fitted.model), result._labels.layout, result.n_free)
    return np.where(df > 1e-9 * result.n_obs, df, np.nan).astype(float)


def has_intercept(fitted: FitRecord) -> bool:
    return bool(fitted._design.absorbed) or fitted._design.model._has_intercept(0)


def _dispersion_entry(fitted: FitRecord) -> int:
    """The position of the dispersion among the flat parameters."""
    return int(np.argmax(fitted.result._labels.layout.mask(fitted._design.model._nuisance, "")))


def _second_eta(fitted: FitRecord) -> np.ndarray:
    """For each fit, the intercept of the family's second predictor."""
    theta = np.asarray(fitted.result._flat(fitted.result._params), float)[..., _dispersion_entry(fitted)].ravel()
    return np.log(theta) / fitted._design.model._family.dispersion_power if _is_glm(fitted) else theta


def _is_glm(fitted: FitRecord) -> bool:
    return fitted._design.predictors[0].parameter is None


def sums_of_squares(fitted: FitRecord) -> Pearson:
    """The residual and total sums of squares of a least-squares fit. An offset on `sd` weighs the rows in both."""
    kept, df, n = fitted._kept("This"), residual_df(fitted), np.ravel(np.asarray(fitted.result.n_obs, float))
    _, y, offsets = parts(fitted._design.model._family, kept.rows.data)
    y, weights = y - offsets.get("mean", 0), kept.weights * np.exp(-2.0 * offsets.get("sd", 0))
    centres = np.bincount(kept.members, weights * y) / np.bincount(kept.members, weights) * has_intercept(fitted)
    residual = n * np.exp(2 * _second_eta(fitted))
    total = np.bincount(kept.members, weights * (y - centres[kept.members]) ** 2)
    return Pearson(scale=n / df, df=df, dispersion=residual / df, deviance=residual, total=total)


def at_restricted_dispersion(fitted: FitRecord) -> tuple[Callable[[np.ndarray], np.ndarray], Freedom]:
    """A function that takes each fit's covariance to the restricted dispersion, and the degrees of freedom.

    The dispersion's own error stays as it is.
    """
    family, result, df = fitted._design.model._family, fitted.result, residual_df(fitted)
    is_effect = np.arange(result._labels.layout.size) != _dispersion_entry(fitted)
    inflation, each_df = np.ravel(result.n_obs) / df, np.where(is_effect, df[:, None], np.inf)
    if family not in (GLM_FAMILIES["gaussian"], GLM_FAMILIES["inverse_gaussian"]):
        with on_host(float):
            eta, inflation = _cox_reid(fitted, np.ravel(result.n_obs) - df)
        has_cov = result.cov is not None and (result.status.ndim or is_at_a_maximum(result, False))
        if not family.is_scaled and has_cov:
            cov = _given_dispersion(fitted, eta) + np.where(np.isnan(df), np.nan, 0)[:, None, None]
            ratios = np.diagonal(cov, 0, 1, 2) / np.diagonal(np.asarray(result.cov), 0, -2, -1).clip(1e-300)
            freedom = Freedom(each_df, np.where((ratios > 0) & is_effect, ratios, inflation[:, None]))
            return lambda old: np.where(is_effect | is_effect[:, None], 0 * old + cov, old), freedom
    roots = np.sqrt(ratios := np.where(is_effect, inflation[:, None], 1))
    return lambda old: old * roots[:, None] * roots[..., None], Freedom(each_df, ratios)


def _cox_reid(fitted: FitRecord, n_coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each fit: Cox and Reid's intercept for the second predictor, and the factor by which it raises variances.

    Newton's method maximises ℓ − log|M|/2, for the coefficients' information M, with the means held. That second term
    has the slope of Σ hᵢ·log(varianceᵢ)/2, for the leverages h.
    """
    kept, model, rows = fitted._kept("This"), fitted._design.model, fitted_rows(fitted)
    family, members, (mean, other) = model._family, kept.members, fixed_parameters(fitted)
    power, offsets = family.dispersion_power, np.zeros(len(members)) if rows.offsets[1] is None else rows.offsets[1]
    shares = kept.weights if family.is_scaled else _rough_leverages(fitted, (mean, other))
    shares = shares / np.bincount(members, shares)[members]
    # A negative binomial on its bound starts where its two parts of the variance are equal.
    eta = np.maximum(
        _second_eta(fitted), -np.inf if family.is_scaled else -np.log(np.bincount(members, shares * mean.value)) - 3
    )
    is_moving = np.isfinite(eta + n_coefficients)
    for _ in range(_MOST_STEPS):
        if not is_moving.any():
            break
        chosen: Any = slice(None) if is_moving.all() else is_moving[members]
        owners = members[chosen]
        parameters = mean._replace(eta=mean.eta[chosen]), Parameter(LOG, (eta[members] + offsets)[chosen])
        response = jax.tree.map(lambda part: part[chosen] if np.ndim(part) else part, rows.response)
        slopes, curvatures = model._jet(rows._replace(response=response), parameters, kept.weights[chosen])
        growth = 1 if family.is_scaled else 1 - parameters[0].value / family.variance(*parameters)  # of log variance
        pulls = shares[chosen] * n_coefficients[owners] * growth * power / 2
        slope = np.bincount(owners, slopes[1] + pulls, len(eta))
        curvature = np.bincount(owners, curvatures[1][1] - pulls * (1 - growth), len(eta))
        step = np.where(is_moving, np.clip(np.where(curvature > 0, slope / curvature, np.sign(slope)), -1, 1), 0)
        eta, is_moving = eta + step, (np.abs(step) > _LAST_STEP) & (np.abs(slope) > _LAST_SLOPE)
    raised = family.variance(mean, Parameter(LOG, eta[members] + offsets)) / family.variance(mean, other)
    return eta, np.bincount(members, shares * np.nan_to_num(raised, nan=1)) + 0 * n_coefficients


def _rough_leverages(fitted: FitRecord, parameters: tuple[Parameter, ...]) -> np.ndarray:
    """Each row's approximate leverage, up to a factor for each fit.

    Absorbed factors hold most of the leverage, so they alone count, each as if it were the only one.
    """
    kept, weights = fitted._kept("This"), working_weights(fitted, parameters)
    if fitted._design.absorbed:
        found = sum(weights / (weights @ factor)[factor.levels] for factor in absorbed_factors(fitted))
    elif fitted.result.cov is None:
        return kept.weights
    else:
        surface, inputs = regression_surface(fitted, "This", True, False), kept.rows.data[:1]

        def variances(block: slice) -> np.ndarray:
            rows = surface.predictors(rows_of(inputs, block), kept.members[block])
            return surface.estimates.errors(surface.gradient_of_eta(rows.x, "mean"), rows.members)[:, 0] ** 2

        found = weights * np.concatenate(list(map(variances, surface.estimates.blocks(len(weights), 1))))
    return np.where(found > 0, found, 1e-12)


def _given_dispersion(fitted: FitRecord, eta: np.ndarray) -> np.ndarray:
    """(fits, p, p): the inverse information about the coefficients, with the second predictor's intercept held here."""
    result, layout = fitted.result, fitted.result._labels.layout
    is_dispersion, theta = np.arange(layout.size) == _dispersion_entry(fitted), result._flat(result._params)
    value = (np.exp(eta) if _is_glm(fitted) else eta).reshape(*result.status.shape, 1)
    unknown = np.full_like(result.loglik, np.nan)  # so that no value is expected at that point
    moved = replaced(
        result,
        _params=layout.split(np.where(is_dispersion, value, theta).astype(theta.dtype)),
        _on_bound=result._on_bound | is_dispersion,
        loglik=unknown,
        objective=unknown,
    )
    covariance = from_information(dataclasses.replace(fitted, result=moved), "This")
    return np.asarray(covariance.cov).reshape(-1, layout.size, layout.size) * ~(is_dispersion | is_dispersion[:, None])
