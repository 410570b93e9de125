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
    """A generative classifier whose term for each row is log p(y | x) + alpha·log p(x), as `blend` returns it."""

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
    """A classifier between generative and discriminative, whose term for each row is log p(y | x) + alpha·log p(x).

    It keeps the model's smoothing, shrinkage and penalty. Between the two ends it is not a likelihood, so its fit has
    sandwich errors, and no AIC, profile or ratio test.

    Args:
        model: A generative classifier, such as `lhx.GDA()`.
        alpha: From 0, which is discriminative, to 1, which is generative. With `fit_batch(..., over="penalty")` it may
            be an array.

    >>> data = [0, 1, 2, 4, 3, 5, 6, 9], [0, 0, 0, 0, 1, 1, 1, 1]
    >>> lhx.fit(lhx.blend(lhx.GDA("tied"), 1.0), None, data).params.mean.tolist()
    [[1.750], [5.750]]
    """
    value = setting("alpha", alpha)
    if not is_traced(value) and np.any(value > 1):
        raise ValueError(f"alpha must lie between 0 (discriminative) and 1 (generative), but it is {alpha}.")
    return Blend(generative_part(model, "blend"), value)


def conditional(model: Any) -> Blend:
    """A generative classifier that is fitted by its conditional likelihood, log p(y | x). It is `blend(model, 0)`.

    That identifies the posterior and not the parameters, so an unpenalised fit is `SINGULAR`, and still predicts.

    >>> data = [0, 2, 4, 6], [0, 0, 1, 1]
    >>> params = lhx.fit(lhx.GDA(), None, data).params
    >>> jnp.exp(lhx.conditional(lhx.GDA())(params, ([4], [1]))).tolist()
    [0.982014]
    """
    return Blend(generative_part(model, "conditional"), 0.0)
