"""The covariance of a formula's estimates, also where columns are aliased, from the engine and the fitted rows."""

import jax
import numpy as np

from likelihax.frames.after.parts import in_parts
from likelihax.frames.design.wide import expanded
from likelihax.frames.record import FitRecord, once_for_each
from likelihax.inference.covariance import Covariance, any_aliased, has_aliases, observed_covariance
from likelihax.inference.influence import refit_by_rows
from likelihax.inference.refit import Refit
from likelihax.support.execution.control import without_compiling


def by_rows(fitted: FitRecord, caller: str, needs_table: bool = False) -> Refit:
    """The engine's problem at the estimates, row by row. With `needs_table`, a wide factor becomes dummies."""
    data, weights = fitted._data(caller)
    data = expanded(data) if needs_table else data
    penalty = fitted._kept(caller).function_penalty
    return refit_by_rows(caller, fitted.model, fitted.result, data, weights, penalty, are_fitted_rows=True)


def from_information(fitted: FitRecord, caller: str) -> Covariance:
    """The inverse of the observed information, worked out anew."""
    return in_parts(fitted, caller, lambda part: by_rows(part, caller).run(observed_covariance))


@once_for_each
def aliased_covariance(fitted: FitRecord) -> Covariance | None:
    """The `Covariance` of a fit with aliased columns, which its covariance alone does not give; None for any other."""
    result = fitted.result
    if fitted._aliases is not None or fitted._snapshot is None or not result._labels.has_own_errors:
        return fitted._aliases
    if not any_aliased(result):
        return None
    covariance = jax.device_get(from_information(fitted, "This"))
    if not result.status.ndim or result.cov is None:
        return covariance
    # The other groups keep what they have, also if they failed.
    is_aliased, kept = np.asarray(without_compiling(has_aliases, result)), Covariance.of_covariance(result, "This")
    cov = np.where(is_aliased[:, None, None], covariance.cov, kept.cov)
    return Covariance(cov, np.where(is_aliased[:, None], covariance.unknown, kept.unknown), covariance.null_space)


def covariance_of(fitted: FitRecord, caller: str) -> Covariance:
    """The covariance of the estimates, with the entries that have no error and the directions that are aliased."""
    return aliased_covariance(fitted) or Covariance.of_covariance(fitted.result, caller)
