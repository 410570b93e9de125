"""Choose a fit's kind of standard errors, and give its Pearson dispersion and leverages."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from likelihax.engine.hooks import Hooks
from likelihax.engine.results import report
from likelihax.engine.results.fit import Pearson
from likelihax.engine.results.freedom import Freedom
from likelihax.engine.status import Pseudo
from likelihax.frames.after.adjusted import why_not_adjusted, with_adjusted_errors, with_changed_cov
from likelihax.frames.after.cases import Cases
from likelihax.frames.after.covariances import by_rows, from_information
from likelihax.frames.after.dispersion import sums_of_squares
from likelihax.frames.after.parts import parts_of
from likelihax.frames.after.residuals import Observed
from likelihax.frames.after.robust_errors import has_wide_factor, takes_cr2, with_robust
from likelihax.frames.after.surfaces import require_distribution
from likelihax.frames.encoding import is_regression
from likelihax.frames.record import FitRecord, Record
from likelihax.inference.covariance import any_aliased, with_covariance
from likelihax.inference.influence import is_at_a_maximum, leverages
from likelihax.inference.robust import KINDS, count_coefficients
from likelihax.inference.weights import marked_as_draws, marked_as_quasi
from likelihax.support.execution.control import on_host
from likelihax.support.inputs.settings import one_of

if TYPE_CHECKING:
    import pandas


def with_default_errors(fitted: Record) -> Record:
    """The engine's fit with the errors that `fit_frame` gives by default.

    Those are HC1 for a quasi-likelihood or sampling weights, and otherwise the adjusted ones where they apply.
    """
    result, is_quasi = fitted.result, getattr(fitted._design.model, "quasi", False)
    if not is_quasi and fitted._design.weight_kind != "sampling":
        return fitted if why_not_adjusted(fitted) else with_adjusted_errors(fitted)
    result = marked_as_quasi(result) if is_quasi else marked_as_draws(result, np.True_)
    fitted = dataclasses.replace(fitted, result=result)
    has_errors = result.cov is not None and (result.status.ndim or is_at_a_maximum(result, has_wide_factor(fitted)))
    return with_robust(fitted, "HC1", None, None) if has_errors and result._labels.errors != "lasso" else fitted


def with_errors(fitted: Record, kind: str | None, clusters: Any, lags: Any) -> Record:
    """The fit with errors of this kind, as `FrameFit.with_errors` describes."""
    if kind is None:
        if clusters is None and lags is None:
            raise ValueError('with_errors needs a kind, such as "observed" or "HC3"; or clusters=, or lags=.')
        kind = "CR2" if clusters is not None and takes_cr2(fitted, clusters) else "HC1"
    if one_of("kind", kind, (*KINDS, "CR2", "pearson", "observed", "adjusted")) in (*KINDS, "CR2"):
        if kind == "CR2" and clusters is None:
            raise ValueError('"CR2" corrects clusters. Name their column as clusters=, or use "HC2".')
        return with_robust(fitted, kind, clusters, lags)
    if clusters is not None or lags is not None:
        raise ValueError(f'"{kind}" takes the rows to be independent. With clusters or lags, leave the kind out.')
    if kind == fitted.result._labels.errors and not np.asarray(fitted.result._pseudo).any():
        return fitted
    if kind == "pearson" and (fitted._mixed is not None or not is_regression(fitted._design.model)):
        raise TypeError('"pearson" needs a regression of independent rows. For this model, use "HC1".')
    fitted = _with_observed(fitted)
    if kind == "adjusted":
        is_pseudo = np.asarray(fitted.result._pseudo).any()
        if reason := "need a likelihood" if is_pseudo else why_not_adjusted(fitted):
            raise ValueError(f'Adjusted errors {reason}. Use "observed" or "HC1".')
        return with_adjusted_errors(fitted)
    return _with_pearson(fitted) if kind == "pearson" else fitted


def _with_observed(fitted: Record) -> Record:
    """The fit with the engine's own errors; or where it gave none or robust ones, with the inverse information."""
    result = fitted.result if fitted._observed is None else fitted._observed
    codes = np.asarray(result._pseudo)
    is_pseudo = np.any((codes != Pseudo.NO) & (codes != Pseudo.SAMPLING_WEIGHTS))
    if result._labels.has_own_errors and result.cov is not None and not is_pseudo:
        return dataclasses.replace(fitted, result=result, _observed=None, _aliases=None)
    covariance = from_information(fitted, "with_errors")
    result = with_covariance(result, covariance, "unadjusted" if is_pseudo else "observed")
    return dataclasses.replace(
        fitted, result=result, _aliases=jax.device_get(covariance) if any_aliased(result) else None
    )


def _with_pearson(fitted: Record) -> Record:
    """The fit with its covariance scaled by the Pearson dispersion.

    That takes any sampling weights as precisions, so its F tests are valid.
    """
    pearson, size = pearson_of(fitted), fitted.result._labels.layout.size
    freedom = Freedom(np.repeat(pearson.df[:, None], size, axis=1))
    scaled = with_changed_cov(fitted, lambda cov: cov * pearson.scale[:, None, None], "pearson", freedom, pearson)
    return dataclasses.replace(scaled, result=marked_as_draws(scaled.result, np.False_))


def pearson_of(fitted: FitRecord, warns: bool = True) -> Pearson:
    """The dispersion from the Pearson residuals, Σ r²/(n − k), and the figures that go with it, for each fit."""
    rows, kept, hooks = Observed.of(fitted, "with_errors", warns), fitted._kept("with_errors"), Hooks.of(fitted.model)
    result = report.as_members(fitted.result)

    def total(values: Any) -> np.ndarray:
        return np.bincount(kept.members, kept.weights * values, len(result.status))

    if rows.censored is not None:
        raise ValueError('A censored response has no Pearson residuals. Use "HC1".')
    df = total(np.greater(rows.trials, 0)) - count_coefficients(hooks, result._labels.layout, result.n_free)
    df += 0 if fitted._smoothness is None else fitted._smoothness.shrinkage
    if fitted._grouping is None and df[0] <= 0:
        raise ValueError("There are no more rows than coefficients, so nothing is left to estimate a dispersion from.")
    df, nothing = np.where(df > 0, df, np.nan), np.full(len(df), np.nan)
    with on_host(float):
        scale = total(rows.pearson() ** 2) / df
        if not hooks.dispersions:
            return Pearson(scale, df, scale, nothing, nothing)
        plain = rows.without_dispersion()
        about_mean = sums_of_squares(fitted).total if fitted._design.model.is_linear else nothing
        return Pearson(scale, df, total(plain.pearson() ** 2) / df, total(plain.deviance() ** 2), about_mean)


def leverage(fitted: FitRecord) -> "pandas.Series":
    """The diagonal of the hat matrix, for each fitted row."""
    if fitted._mixed is not None:
        raise TypeError("With random effects the likelihood's terms are groups, not rows. lhx.influence has theirs.")
    require_distribution(fitted, "leverage")
    kept = fitted._kept("leverage")
    found = np.empty(len(kept.members))
    for chosen, part in parts_of(fitted, "leverage"):
        rows = np.flatnonzero(np.isin(kept.members, chosen))
        values = np.asarray(by_rows(part, "leverage", needs_table=True).run(leverages))
        if part._grouping is not None:
            taken, is_real = part._grouping.padded_rows(part._kept("leverage").members)
            rows, values = rows[taken[is_real]], values[is_real]
        found[rows] = values
    return Cases.fitted(kept, fitted._design).series(found, "leverage")
