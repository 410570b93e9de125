"""A classifier's label as a family, so that it has a distribution function, quantiles and residuals."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from likelihax.densities.family import Family, Response
from likelihax.support.execution.control import xp
from likelihax.support.inputs.values import Allowed, codes_below
from likelihax.support.numerics.incomplete import Tails
from likelihax.support.numerics.links import Parameter


@dataclasses.dataclass(frozen=True)
class LabelFamily(Family):
    """The codes 0 … K − 1. Its parameters are their probabilities."""

    n_classes: int

    discrete = True

    @property
    def ends(self) -> tuple[float, float]:  # type: ignore[override]
        return 0, self.n_classes - 1

    @property
    def support(self) -> Allowed:  # type: ignore[override]
        return codes_below(self.n_classes, "the codes of the classes", "")

    def kernel(self, response: Response, *parameters: Parameter) -> Array:
        return _log_share(lambda code: code == response.y, parameters)

    def inner_tails(self, response: Response, *parameters: Parameter) -> Tails:
        y = response.y
        return _log_share(lambda code: code <= y, parameters), _log_share(lambda code: code > y, parameters)


def _log_share(is_counted: Any, parameters: tuple[Parameter, ...]) -> Array:
    """The log of the total probability of the classes whose code `is_counted`."""
    logs = [xp.where(is_counted(code), probability.log, -np.inf) for code, probability in enumerate(parameters)]
    return xp.logsumexp(xp.stack(logs), axis=0)
