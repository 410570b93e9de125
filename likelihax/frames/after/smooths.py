"""Inference for a fit's smooths: their status, their errors and their tests."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import scipy

from likelihax.engine.hooks import Hooks
from likelihax.engine.results import report
from likelihax.engine.results.freedom import Freedom
from likelihax.engine.status import Status
from likelihax.frames.after.adjusted import as_part_of
from likelihax.frames.after.covariances import covariance_of
from likelihax.frames.design.smooths import curves_in
from likelihax.frames.record import FitRecord, Record
from likelihax.models.regression.mixed.mixed import RANDOM
from likelihax.support.display.group_labels import with_groups
from likelihax.support.extras import optional
from likelihax.support.trees import replaced

if TYPE_CHECKING:
    import pandas

_NEARLY_ALL = 0.8  # of a curve's columns
_NEARLY_WHOLE = 1e-4  # Degrees of freedom that are so near a whole number are rounded to it.
_STRAIGHT = "A smooth whose edf is 1 is a straight line, and its column would do as well."
_UNSETTLED = "The search for the smoothness may not have settled. Lower k, or drop a smooth that repeats another."


def with_bayesian_errors(fitted: Record) -> Record:
    """The fit as the search left it, with Bayesian errors and a status that reflects the search.

    The curves' errors are conditional on the dispersion, which then has n − edf degrees of freedom.
    """
    result, smoothness = fitted.result, fitted._smoothness
    assert smoothness is not None
    fits: Any = report.as_members(result)
    hooks, layout, cov = Hooks.of(fitted.model), result._labels.layout, fits.cov.astype(float)
    for entry in np.flatnonzero(layout.mask([path for path in hooks.nuisance if path != RANDOM], "")):
        variance = cov[:, entry, entry].copy()
        shared = np.nan_to_num(cov[:, entry] / np.sqrt(np.where(variance > 0, variance, np.inf))[:, None])
        cov -= shared[:, None] * shared[..., None]
        cov[:, entry, entry] = variance
    freedom = None
    if hooks.dispersions:
        df = fits.n_obs - (fits.n_free - np.ravel(smoothness.shrinkage) - 1)
        freedom = as_part_of(fitted, Freedom(np.where(layout.mask(hooks.nuisance, ""), np.inf, df[:, None])))
    result = result._with_cov(as_part_of(fitted, cov), "bayesian", freedom)
    status = np.where(result.converged & smoothness.are_lines.any(axis=-1), Status.AT_BOUND, result.status)
    status = np.where(smoothness.has_settled, status, Status.MAX_STEPS).astype(result.status.dtype)
    remedies = dict(result._labels.remedies)
    for kind, text in ((Status.AT_BOUND, _STRAIGHT), (Status.MAX_STEPS, _UNSETTLED)):
        remedies[kind] = f"{text} {remedies.get(kind, '')}".strip()
    labels = replaced(result._labels, remedies=tuple(remedies.items()))
    return dataclasses.replace(fitted, result=replaced(result, status=jax.device_put(status), _labels=labels))


def smoothing_bias(fitted: FitRecord) -> np.ndarray:
    """(H + S)⁻¹S(H + S)⁻¹: the squared bias that the prior expects, which a sandwich alone leaves out."""
    result = fitted.result if fitted._observed is None else fitted._observed
    cov = np.nan_to_num(np.asarray(result.cov))
    precisions = np.asarray(result._penalty[-1].strengths)[..., :1, :]  # type: ignore[attr-defined]
    return (cov * precisions) @ cov


def criterion(fitted: FitRecord, price: Any) -> Any:
    """The conditional AIC or BIC, price·edf − 2ℓ; NaN where the sum is no likelihood, or has another penalty."""
    result, smoothness = jax.device_get(fitted.result), fitted._smoothness
    assert smoothness is not None
    is_sound = ~np.isnan(replaced(result, _penalised=np.False_).aic) & (len(result._penalty) == 1)
    return np.where(is_sound, price * (result.n_free - smoothness.shrinkage) - 2 * result.loglik, np.nan)[()]


def wald_statistics(fitted: FitRecord) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(fits, curves): Wood's (2013) statistic, its degrees of freedom, and the residual ones.

    It inverts the curve's covariance along only as many axes as the curve has degrees of freedom.
    """
    fits: Any = report.as_members(fitted.result)
    assert fitted._smoothness is not None
    theta, covariance = fits._flat(fits._params), jax.device_get(covariance_of(fitted, "smooths"))
    masks, size = curves_in(fits._labels.layout, fitted._design.smooths).entries, theta.shape[1]
    ranks = np.clip(np.reshape(fitted._smoothness.reference_df, (-1, len(masks))), 1, masks.sum(axis=1))
    ranks = np.where(np.abs(ranks - np.round(ranks)) < _NEARLY_WHOLE, np.round(ranks), ranks)
    statistics, residual = np.empty(ranks.shape), np.full(ranks.shape, np.inf)
    is_lost = np.reshape(covariance.unknown, (-1, size)) | (fits._flat(fits._flagged) & ~fits._on_bound)
    for curve, mask in enumerate(masks):
        variances, axes = np.linalg.eigh(np.reshape(covariance.cov, (-1, size, size))[:, mask][..., mask].astype(float))
        shares = np.clip(ranks[:, curve, None] - np.arange(mask.sum())[::-1], 0, 1)
        with np.errstate(all="ignore"):
            squares = np.where(shares > 0, np.vecdot(axes.mT, theta[:, None, mask]) ** 2 / variances, 0)
        statistics[:, curve] = np.where(is_lost[:, mask].any(axis=1), np.nan, np.sum(shares * squares, axis=1))
        if fits._df is not None:
            residual[:, curve] = fits._df[:, mask].min(axis=1)
    return statistics, ranks, residual


def tested(statistics: np.ndarray, ranks: np.ndarray, residual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The F statistics, or χ² where the residual degrees of freedom are infinite; and their p-values."""
    is_f = np.isfinite(residual)
    of_f = scipy.special.fdtrc(ranks, np.where(is_f, residual, 1), statistics / ranks)
    pvalues = np.where(is_f, of_f, scipy.special.chdtrc(ranks, statistics))
    return statistics / np.where(is_f, ranks, 1), pvalues


def columns_of(fitted: FitRecord) -> dict[str, np.ndarray]:
    """The columns of the table of smooths, each as (fits, curves)."""
    if fitted._smoothness is None:
        raise ValueError('This formula has no smooth. Add one, as in "y ~ s(x)".')
    smooths, (statistic, pvalue) = fitted._design.smooths, tested(*wald_statistics(fitted))
    names = (
        {"parameter": [smooth.predictor.parameter for smooth in smooths]} if len(fitted._design.predictors) > 1 else {}
    )
    columns: dict[str, Any] = {**names, "term": [smooth.name for smooth in smooths], "edf": fitted._smoothness.edf}
    columns |= {"statistic": statistic, "pvalue": pvalue}
    return {name: np.broadcast_to(values, pvalue.shape) for name, values in columns.items()}


def table(fitted: FitRecord) -> "pandas.DataFrame":
    columns = columns_of(fitted)
    frame = optional("pandas").DataFrame({name: values.ravel() for name, values in columns.items()})
    return with_groups(frame, fitted._grouping, np.indices(columns["edf"].shape)[0].ravel())


def cramped(fitted: FitRecord) -> list[str]:
    """The names of the smooths that use nearly all of their columns in some fit, and so may need a larger k."""
    assert fitted._smoothness is not None
    smooths = fitted._design.smooths
    most = np.reshape(fitted._smoothness.edf, (-1, len(smooths))).max(axis=0)
    return [smooth.name for smooth, edf in zip(smooths, most, strict=True) if edf > _NEARLY_ALL * len(smooth.columns)]
