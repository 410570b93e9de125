"""Logistic regression."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.protocol import Columns
from likelihax.engine.status import Status
from likelihax.models import linear
from likelihax.models.classifier import Classifier, labels_below, require_single
from likelihax.models.linear import LinearParams
from likelihax.support.trees import Tree, node, static
from likelihax.support.values import FINITE

_LABELS = labels_below(2)


@node
class Logistic(Classifier):
    """p(y = 1 | x) = sigmoid(x·coef + intercept), for data (X, y) with labels 0 and 1.

    >>> model = lhx.Logistic()
    >>> result = lhx.fit(model, None, ([0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]))
    >>> model.predict_proba(result.params, [0, 1]).tolist()
    [[0.75, 0.25], [0.25, 0.75]]
    >>> model.predict(result.params, [0, 1], loss=[[0, 1], [5, 0]]).tolist()
    [1, 1]
    """

    intercept: bool = static(default=True)
    penalty: Any = None

    column_axes: ClassVar[Mapping[str, tuple[int, ...]]] = {"coef": (-1,)}
    remedies: ClassVar[Mapping[Status, str]] = {
        Status.UNBOUNDED: (
            "The classes are separated, or only one is present, so the flagged estimates are infinite. "
            "Add penalty=lhx.firth(), or penalty=lhx.ridge(1.0) if both classes are present."
        ),
        Status.SINGULAR: "The flagged columns are collinear or constant. Drop one, or add penalty=lhx.ridge(1.0).",
    }

    @property
    def unpenalised(self) -> tuple[str, ...]:
        return ("intercept",) if self.intercept else ()

    def __call__(self, params: LinearParams, data: Any) -> Array:
        x, y = self._split(data, params)
        return jax.nn.log_sigmoid(_signs(y) * linear.predictor(params, x))

    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> LinearParams:
        """Zeros. The likelihood is concave, so `key` changes nothing."""
        x, _ = self._split(data)
        return LinearParams(jnp.zeros(x.shape[1], x.dtype), jnp.zeros((), x.dtype) if self.intercept else None)

    def sample(self, params: LinearParams, key: Array, X: Any) -> Array:
        """A label drawn for each row of X; −1 where the probability is NaN."""
        chance = self.predict_proba(params, X)[:, 1]
        return jnp.where(jnp.isnan(chance), -1, jax.random.bernoulli(key, chance))

    def check_data(self, data: Tree, used: Any, columns: Columns) -> None:
        X, y = data
        FINITE.require(X if X.ndim == 2 else X[:, None], "X", used, columns)
        _LABELS.require(y, "y", used)

    def derivatives(self, params: LinearParams, data: Tree, weights: Array) -> tuple[Array, Array]:
        x, y = self._split(data, params)
        signs = _signs(y)
        margin = signs * linear.predictor(params, x)
        # Both tails come from one exponential, and neither is found by subtracting from 1.
        odds = jnp.exp(jnp.where(margin > 0, -margin, margin))
        larger = 1 / (1 + odds)
        missed = jnp.where(margin > 0, odds * larger, larger)
        return linear.chain_rule(params, x, weights * signs * missed, weights * odds * larger**2)

    def first_stride(self, gain: Array) -> Array:
        """From zeros the Newton step is least squares with R² = 2·gain, and LDA is that step over 1 − R²."""
        return 1 / jnp.maximum(1 - 2 * gain, 0.5)

    def centre(self, data: Tree, weights: Array) -> tuple[Tree, Array]:
        x, y = self._split(data, weights)
        x, origin = linear.centre_columns(x)
        return (x, y), origin

    def shift(self, params: LinearParams, origin: Array) -> LinearParams:
        return linear.shift_intercept(params, origin)

    def _scores(self, params: LinearParams, x: Array) -> Array:
        eta = linear.predictor(params, x)
        return jnp.stack([jnp.zeros_like(eta), eta], axis=1)

    def _n_columns(self, params: LinearParams) -> int:
        require_single(params.coef, 1)
        return len(params.coef)


def _signs(y: Array) -> Array:
    return jnp.where(y == 1, 1, jnp.where(y == 0, -1, jnp.full_like(y, jnp.nan)))
