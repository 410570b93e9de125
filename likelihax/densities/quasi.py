"""Quasi-likelihoods: a counting family's kernel on responses that are not whole. It models their mean alone."""

from typing import Any, NoReturn

import numpy as np
from jax import Array

from likelihax.support.execution.control import xp
from likelihax.support.inputs.values import Allowed
from likelihax.support.numerics.special import gamma_normaliser

AMOUNTS = Allowed(lambda y: (y >= 0) & (y < np.inf), "values of at least 0", "Correct it, or use the Gaussian family.")


def log_peak_of_amount(n: Array) -> Array:
    """n·log n − n − log Γ(n + 1), for any n of at least 0."""
    log_n = xp.log(xp.where(n > 0, n, 1))
    return xp.where(n > 0, gamma_normaliser(log_n) - log_n, 0)


class Quasi:
    """A mixin that refuses whatever needs a distribution: tails, probabilities and samples."""

    def offers(self, function: str) -> bool:
        return function != "tails"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "The response is not whole, so this is a quasi-likelihood, which has a mean and no distribution. "
            'Use predictions() of the mean or residuals("pearson"); or fit a family such as "gamma" or "beta".'
        )

    tails = log_probability = sample = _refuse
