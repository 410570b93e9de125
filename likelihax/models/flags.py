"""Withhold the errors of estimates that an approximation has spoilt."""

import jax
import numpy as np

from likelihax.engine.results.fit import Fit
from likelihax.engine.status import FitWarning
from likelihax.inference.covariance import Covariance, with_covariance
from likelihax.support.trees import replaced
from likelihax.support.warning import warn


def flagged(result: Fit, entries: np.ndarray, reason: str) -> Fit:
    """The fit with the (fits, p) mask `entries` flagged and left without errors. It warns, and gives the `reason`."""
    reason += " The flagged estimates have no errors or limits."
    warn(f"In {entries.any(axis=1).sum():,} of the fits: {reason}" if result.status.ndim else reason, FitWarning)
    marks = np.asarray(result._flat(result._flagged)) | entries.reshape(*result.status.shape, -1)
    labels = replaced(result._labels, caveat=reason)
    result = replaced(result, _flagged=jax.device_put(labels.layout.split(marks)), _labels=labels)
    return (
        result if result.cov is None else with_covariance(result, Covariance.of_covariance(result, ""), labels.errors)
    )
