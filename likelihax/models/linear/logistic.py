"""Logistic regression."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np
from jax import Array

from likelihax.densities.family import RowDerivatives
from likelihax.engine.status import Status
from likelihax.models.classifier import ClassifierModel, draw_labels
from likelihax.models.linear import predictor
from likelihax.models.linear.one_predictor import OnePredictor
from likelihax.models.linear.predictor import LinearParams
from likelihax.support.execution.control import xp
from likelihax.support.inputs.by_name import reads_rows
from likelihax.support.inputs.sparse import Matrix
from likelihax.support.numerics.special import log_sigmoid, logistic_parts
from likelihax.support.trees import Tree, node, static


@node
class Logistic(OnePredictor, ClassifierModel):
    """p(y = 1 | x) = sigmoid(x·coef + intercept), for data (X, y) with labels 0 and 1.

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
    remedies: ClassVar[Mapping[Status, str]] = {
        Status.UNBOUNDED: predictor.SEPARATED_OR_FIRTH,
        Status.SINGULAR: predictor.COLLINEAR,
    }

    @reads_rows
    def __call__(self, params: LinearParams, data: Any) -> Array:
        x, y = self._split(data, params)
        return log_sigmoid(_signs(y) * predictor.eta(params, x))

    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> LinearParams:
        """Zeros. The likelihood is concave, so `key` changes nothing."""
        x, _ = self._split(data)
        return LinearParams(xp.zeros(x.shape[1], x.dtype), xp.zeros((), x.dtype) if self.intercept else None)

    @reads_rows
    def sample(self, params: LinearParams, key: Array, X: Any) -> Array:
        """A label drawn for each row of X; −1 where the probability is NaN."""
        return draw_labels(self.predict_log_proba(params, X), key)

    def rays(self, params: LinearParams, data: Tree, weights: Array) -> tuple[Tree, Tree]:
        x, y = self._split(data, params)
        return predictor.one_sided(params, x, weights, y == 0, y == 1)

    def first_stride(self, gain: Array) -> Array:
        """From zeros the Newton step is least squares with R² = 2·gain, and LDA is that step over 1 − R²."""
        return 1 / xp.maximum(1 - 2 * gain, 0.5)

    def information_rows(self, params: LinearParams, data: Tree) -> tuple[Array, bool]:
        x, rows = self._row_derivatives(params, data)
        return xp.sqrt(rows.curvature)[:, None] * predictor.design(params, x), True

    def _row_derivatives(self, params: LinearParams, data: Tree) -> tuple[Matrix, RowDerivatives]:
        x, y = self._split(data, params)
        signs = _signs(y)
        doubt, curvature = logistic_parts(signs * predictor.eta(params, x))
        return x, RowDerivatives(signs * doubt, curvature)

    def _scores(self, params: LinearParams, x: Matrix) -> Array:
        eta = predictor.eta(params, x)
        return xp.stack([xp.zeros_like(eta), eta], axis=1)


def _signs(y: Array) -> Array:
    return xp.where((y == 1) | (y == 0), 2 * y - 1, np.nan)
