"""The objectives between a generative model's joint likelihood and its conditional one."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.engine.status import Pseudo, Status
from likelihax.models.classifier import at_labels
from likelihax.models.generative.base import Generative
from likelihax.models.generative.wrapper import Wrapper, generative_part
from likelihax.support.inputs.by_name import reads_rows
from likelihax.support.inputs.settings import setting
from likelihax.support.numerics.special import log_normalise
from likelihax.support.trees import Tree, is_traced, node


@node
class Blend(Wrapper):
    model: Generative
    alpha: Any

    @reads_rows
    def __call__(self, params: Tree, data: Any) -> Array:
        x, y = self._split(data, params)
        scores = self._scores(params, x)
        return at_labels(log_normalise(scores), y) + self.alpha * jax.nn.logsumexp(scores, axis=1)

    _pseudo = Pseudo.COMPOSITE

    def _is_pseudo(self, data: Any, weights: Array) -> Array:
        return (self.alpha > 0) & (self.alpha < 1)

    @property
    def remedies(self) -> Mapping[Status, str]:
        return {
            Status.UNBOUNDED: (
                "At alpha=0 the classes may be separated: raise alpha. Or: " + self.model.remedies[Status.UNBOUNDED]
            ),
            Status.SINGULAR: (
                "At alpha=0 only the posterior is identified, so the predictions hold and the parameters do not. "
                "For estimates with errors, raise alpha, or fit the model that lhx.twin returns."
            ),
        }


def blend(model: Any, alpha: Any) -> Blend:
    """The classifier whose rows are log p(y | x) + alpha·log p(x): 1 is generative, and 0 discriminative.

    It keeps the model's smoothing, shrinkage and penalty. `fit_batch(..., over="penalty")` takes an array of alphas.
    Between the two ends it is no likelihood, so its fit has sandwich errors, and no AIC, profile or ratio test.

    >>> data = [0, 1, 2, 4, 3, 5, 6, 9], [0, 0, 0, 0, 1, 1, 1, 1]
    >>> lhx.fit(lhx.blend(lhx.GDA("tied"), 1.0), None, data).params.mean.tolist()
    [[1.750], [5.750]]
    """
    value = setting("alpha", alpha)
    if not is_traced(value) and np.any(value > 1):
        raise ValueError(f"alpha must lie between 0 (discriminative) and 1 (generative), but it is {alpha}.")
    return Blend(generative_part(model, "blend"), value)


def conditional(model: Any) -> Blend:
    """The classifier whose rows are log p(y | x), which is `blend(model, 0)`.

    That identifies the posterior and not the parameters, so an unpenalised fit is SINGULAR, and still predicts.

    >>> data = [0, 2, 4, 6], [0, 0, 1, 1]
    >>> params = lhx.fit(lhx.GDA(), None, data).params
    >>> jnp.exp(lhx.conditional(lhx.GDA())(params, ([4], [1]))).tolist()
    [0.982014]
    """
    return Blend(generative_part(model, "conditional"), 0.0)
