"""Errors that allow for the estimation of a dispersion or of variances, from the restricted likelihood.

That is ℓ − log|M|/2, for the information M about the fixed effects: REML's in a linear model, else Cox and Reid's.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from likelihax.densities.censoring import Censored
from likelihax.densities.families import GLM_FAMILIES
from likelihax.engine.hooks import Hooks
from likelihax.engine.results import report
from likelihax.engine.results.freedom import Freedom
from likelihax.frames.after.covariances import aliased_covariance
from likelihax.frames.after.dispersion import at_restricted_dispersion, sums_of_squares
from likelihax.frames.after.variances import at_restricted_variances
from likelihax.frames.encoding import is_regression
from likelihax.frames.record import FitRecord, Record
from likelihax.inference.covariance import Covariance
from likelihax.support.execution.control import in_jax, on_host
from likelihax.support.trees import Tree, replaced


def why_not_adjusted(fitted: FitRecord) -> str:
    """Why this fit cannot have adjusted errors, as the end of a sentence about them; empty if it can."""
    result, model = fitted.result, fitted._design.model
    if fitted._mixed is None:
        has_dispersion = is_regression(model) and model._family in GLM_FAMILIES.values() and model._nuisance
        if not has_dispersion or isinstance(fitted._kept("with_errors").rows.data[1], Censored):
            return "need random effects, or a constant dispersion in a family that is neither wrapped nor censored"
        given = dict(result._labels.layout.constraints)
        if any(given.get(path) != model.constraints.get(path) for path in Hooks.of(model).nuisance):
            return "estimate the dispersion anew, and here it is constrained"
    if np.asarray(result._penalised).any():
        return "are for a likelihood without a penalty"
    if fitted._mixed is not None and (result.cov is None or result._labels.caveat):
        return "start from the variances' own errors, which this fit lacks"
    return ""


def as_part_of(fitted: FitRecord, arrays: Tree) -> Any:
    """The arrays, which have an axis for the fits, in the batch shape, precision and library of the fit's own."""
    result = fitted.result

    def converted(array: np.ndarray) -> np.ndarray:
        return np.asarray(array, result.loglik.dtype).reshape((*result.status.shape, *np.shape(array)[1:]))

    arrays = jax.tree.map(converted, arrays)
    return in_jax(arrays) if isinstance(result.loglik, jax.Array) else arrays


def with_changed_cov(
    fitted: Record, change: Callable[[np.ndarray], np.ndarray], errors: str, freedom: Freedom, pearson: Any = None
) -> Record:
    """The record with each covariance replaced by `change` of it, and its errors labelled `errors`.

    `change` takes and returns an array (fits, p, p). `freedom` and `pearson` have that first axis too.
    """
    result, aliases, size = fitted.result, aliased_covariance(fitted), fitted.result._labels.layout.size
    with np.errstate(all="ignore"):
        if result.cov is not None:
            changed = change(np.asarray(result.cov).reshape(-1, size, size))
            result = result._with_cov(as_part_of(fitted, changed), errors)
        if aliases is not None:
            cov = change(aliases.cov.reshape(-1, size, size)).reshape(aliases.cov.shape).astype(aliases.cov.dtype)
            aliases = Covariance(
                np.nan_to_num(cov), aliases.unknown | np.isnan(np.diagonal(cov, 0, -2, -1)), aliases.null_space
            )
    freedom, pearson = as_part_of(fitted, (freedom, pearson))
    return fitted._with_errors(replaced(result, _freedom=freedom, _pearson=pearson), aliases)


def with_adjusted_errors(fitted: Record) -> Record:
    """The record with adjusted errors for the engine's own. A fit that stopped short of any maximum stays as it is."""
    members: Any = report.as_members(fitted.result)
    if not np.any(members.converged | members._at_supremum):
        return fitted
    in_numpy = dataclasses.replace(fitted, result=jax.device_get(fitted.result), _aliases=aliased_covariance(fitted))
    if fitted._mixed is not None:
        change, freedom = at_restricted_variances(in_numpy)
        return with_changed_cov(fitted, change, "adjusted", freedom)
    change, freedom = at_restricted_dispersion(in_numpy)
    with on_host(float):
        pearson = sums_of_squares(in_numpy) if fitted._design.model.is_linear else None
    return with_changed_cov(fitted, change, "adjusted", freedom, pearson)
