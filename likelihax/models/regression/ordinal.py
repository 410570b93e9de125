"""Ordinal regression, by cumulative links."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jax import Array

from likelihax.densities.cumulative import LOG_DENSITIES, Cumulative
from likelihax.densities.family import Response
from likelihax.engine.parameters.constraints import Constraint, ordered
from likelihax.engine.status import Status
from likelihax.linalg.blocks import Codes
from likelihax.models.classifier import count_classes, draw_labels, known_groups
from likelihax.models.linear import predictor
from likelihax.models.linear.predictor import LinearParams
from likelihax.models.regression.chain_rule import ChainRule
from likelihax.models.regression.core import Coefficients
from likelihax.models.regression.data import RegressionRows
from likelihax.models.regression.views import LinearClassifier
from likelihax.support.execution.control import synchronous, xp
from likelihax.support.inputs.arrays import row_weights
from likelihax.support.inputs.by_name import remembers_columns
from likelihax.support.inputs.settings import one_of
from likelihax.support.numerics.links import IDENTITY, LINKS, Parameter
from likelihax.support.trees import Tree, node, replaced, static


@remembers_columns
class OrdinalParams(NamedTuple):
    """The parameters of an `Ordinal` model: the slopes, and the K − 1 increasing thresholds."""

    coef: Array
    thresholds: Array


@node
class Ordinal(LinearClassifier):
    """Ordinal regression by cumulative links: link P(y ≤ j | x) = `thresholds[j]` − x·coef − offset.

    The data are (X, y) or (X, y, offset), with the labels 0 … K − 1.

    Args:
        link: "logit" (proportional odds), "probit" or "cloglog".
        n_classes: K. None takes it from the starting values, or else from the labels.
        penalty: A penalty on the coefficients, such as `lhx.ridge(1.0)`.

    >>> params = lhx.fit(lhx.Ordinal(), None, ([0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 1, 2, 0, 1, 2, 2])).params
    >>> params.coef.tolist(), params.thresholds.tolist()
    ([1.0986], [0.0000, 1.0986])
    """

    link: str = static(default="logit")
    _: KW_ONLY
    n_classes: int | None = static(default=None)
    penalty: Any = None

    intercept = True  # The thresholds stand for it.
    intercepts = ("thresholds",)
    wide_entries = information_rows = None  # type: ignore[assignment]
    constraints: ClassVar[Mapping[str, Constraint]] = {"thresholds": ordered()}
    remedies: ClassVar[Mapping[Status, str]] = {
        Status.UNBOUNDED: predictor.SEPARATED,
        Status.SINGULAR: predictor.COLLINEAR,
        Status.AT_BOUND: "No row has the level between the flagged thresholds.",
    }

    def __post_init__(self) -> None:
        one_of("link", self.link, LOG_DENSITIES)
        self._check_n_classes()

    def __call__(self, params: OrdinalParams, data: Any) -> Array:
        return super(Ordinal, replaced(self, n_classes=len(params.thresholds) + 1)).__call__(params, data)

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> OrdinalParams:
        """Starting values: the model without slopes. The likelihood has one maximum, so `key` changes nothing."""
        n_classes = self.n_classes or count_classes(self.convert(data)[0][1], np.not_equal(weights, 0))
        (x, *_), (offset, *_), (y, *_), _ = replaced(self, n_classes=n_classes)._rows(data)
        weights = row_weights(weights, x)
        counts = known_groups(xp.where(weights == 0, 0, y), weights, n_classes).counts
        counts = xp.where(counts > 0, counts, xp.sum(counts) / 100)
        mean_offset = 0 if offset is None else weights @ xp.where(weights > 0, offset, 0) / xp.sum(weights)
        thresholds = mean_offset + LINKS[self.link].of(xp.cumsum(counts)[:-1] / xp.sum(counts))
        return OrdinalParams(xp.zeros(x.shape[1], x.dtype), thresholds)

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        """The model with its number of classes, from the start or from y."""
        given = getattr(getattr(params, "thresholds", None), "shape", ())
        n_classes = self.n_classes or (given[-1] + 1 if given else count_classes(data[1], used))
        if n_classes < 2:
            raise ValueError("y has 1 class, and Ordinal needs at least two. Add rows of another.")
        return replaced(self, n_classes=n_classes)

    def shift(self, params: OrdinalParams, origin: Array) -> OrdinalParams:
        """The parameters that give the same likelihood once `origin` is subtracted from the columns."""
        return params._replace(thresholds=params.thresholds - xp.sum(params.coef * origin, axis=-1, keepdims=True))

    @property
    def _base_family(self) -> Cumulative:
        return Cumulative(self.link, self.n_classes or 0)

    def _rows(self, data: Any, alongside: Tree = None) -> RegressionRows:
        """The prepared rows. The thresholds below and above a row's label are two more predictors, on coded columns."""
        if isinstance(data, RegressionRows):
            return data
        rows, n_thresholds = super()._rows(data, alongside), self._base_family.n_classes - 1
        labels = xp.nan_to_num(rows.response.y).astype(int)
        ends = (Codes(xp.clip(cut, 0, n_thresholds - 1), n_thresholds) for cut in (labels - 1, labels))
        return rows._replace(x=(rows.x[0], *ends), response=rows.response._replace(constant=0 * rows.response.y))

    def _coefficients(self, params: OrdinalParams) -> Coefficients:
        return [LinearParams(params.coef, None), *[LinearParams(params.thresholds, None)] * 2]

    def _with_first(self, params: OrdinalParams, first: LinearParams) -> OrdinalParams:
        """`params` with other slopes. An intercept in `first` is subtracted from the thresholds."""
        thresholds = params.thresholds if first.intercept is None else params.thresholds - first.intercept
        return params._replace(coef=first.coef, thresholds=thresholds)

    def _chain_rule(self, params: Tree, rows: RegressionRows) -> ChainRule:
        return super()._chain_rule(params, rows)._replace(order=[(0,), (1, 2)])

    def _with_drawn(self, params: OrdinalParams, data: Tree, parameters: Sequence[Parameter], key: Array) -> Tree:
        return data[0], draw_labels(self._log_probabilities(params, parameters[0].eta), key), *data[2:]

    def _roughly_refined(self, params: Tree, rows: RegressionRows, weights: Array) -> Tree:
        return params

    def _rough_residuals(self, rows: RegressionRows, parameters: Sequence[Parameter]) -> Array:
        slopes, curvatures = self._jet(rows, parameters, xp.ones_like(rows.response.y))
        return slopes[0] / xp.mean(curvatures[0][0])

    def _losing_rows(self, rows: RegressionRows) -> tuple[Array, Array]:
        return rows.response.y < self._base_family.n_classes - 1, rows.response.y > 0

    def _log_probabilities(self, params: OrdinalParams, eta: Array) -> Array:
        thresholds, labels = xp.asarray(params.thresholds), xp.arange(len(params.thresholds) + 1)
        ends = (thresholds[xp.clip(cut, 0, len(thresholds) - 1)] for cut in (labels - 1, labels))
        parameters = (Parameter(IDENTITY, value) for value in (eta[:, None], *ends))
        return Cumulative(self.link, len(labels)).kernel(Response(labels, 1, labels, 0), *parameters)
