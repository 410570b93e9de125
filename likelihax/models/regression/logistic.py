"""Logistic regression."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

from jax import Array

from likelihax.densities.binomial import BINOMIAL
from likelihax.models.linear.predictor import LinearParams
from likelihax.models.regression.core import Coefficients
from likelihax.models.regression.views import LinearClassifier
from likelihax.support.execution.control import xp
from likelihax.support.inputs.arrays import row_weights
from likelihax.support.trees import node, static


@node
class Logistic(LinearClassifier):
    """Logistic regression: p(y = 1 | x) = sigmoid(x·coef + intercept + offset).

    The data are (X, y) or (X, y, offset), with the labels 0 and 1.

    Args:
        intercept: Whether to fit an intercept.
        penalty: A penalty such as `lhx.ridge(1.0)`, or `lhx.firth()` for classes that are separated.

    >>> model = lhx.Logistic()
    >>> result = lhx.fit(model, None, ([0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]))
    >>> model.predict_proba(result.params, [0, 1]).tolist()
    [[0.75, 0.25], [0.25, 0.75]]
    >>> model.predict(result.params, [0, 1], loss=[[0, 1], [5, 0]]).tolist()
    [1, 1]
    """

    intercept: bool = static(default=True)
    _: KW_ONLY
    penalty: Any = None

    n_classes = 2
    concave: ClassVar[bool] = True
    _base_family = BINOMIAL

    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> LinearParams:
        """Starting values: zeros, with an intercept that cancels the mean offset. `key` changes nothing."""
        (x,), (offset,), *_ = self._rows(data)
        intercept = xp.zeros((), x.dtype)
        if offset is not None:
            weights = row_weights(weights, x)
            intercept = -weights @ xp.where(weights > 0, offset, 0) / xp.sum(weights)
        return LinearParams(xp.zeros(x.shape[1], x.dtype), intercept if self.intercept else None)

    def first_stride(self, gain: Array) -> Array:
        """The factor by which to lengthen the first Newton step, so that it lands near linear discriminant analysis.

        From zeros the Newton step is least squares with R² = 2·gain, and the discriminant is that step over 1 − R².
        """
        return 1 / xp.maximum(1 - 2 * gain, 0.5)

    def _coefficients(self, params: LinearParams) -> Coefficients:
        return [LinearParams(params.coef, params.intercept)]

    def _params(self, coefficients: Coefficients) -> LinearParams:
        return coefficients[0]

    def _log_probabilities(self, params: LinearParams, eta: Array) -> Array:
        return xp.stack([xp.log_sigmoid(-eta), xp.log_sigmoid(eta)], axis=1)
