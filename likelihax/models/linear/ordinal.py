"""Ordinal regression, by cumulative links."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jax import Array

from likelihax.engine.parameters.constraints import Constraint, ordered
from likelihax.engine.status import Status
from likelihax.models.classifier import ClassifierModel, count_classes, draw_labels, known_groups, labels_below
from likelihax.models.linear import predictor
from likelihax.models.linear.predictor import Linear
from likelihax.support.execution.control import synchronous, xp
from likelihax.support.inputs.arrays import row_weights
from likelihax.support.inputs.by_name import reads_rows, remembers_columns
from likelihax.support.inputs.settings import one_of
from likelihax.support.inputs.sparse import Matrix, product
from likelihax.support.numerics.incomplete import Tails, log_between
from likelihax.support.numerics.links import LINKS
from likelihax.support.trees import Tree, node, replaced, static


@remembers_columns
class OrdinalParams(NamedTuple):
    coef: Array
    thresholds: Array


@node
class Ordinal(Linear, ClassifierModel):
    """link P(y ≤ j | x) = thresholds[j] − x·coef, for data (X, y) with the ordered labels 0 … K − 1.

    The link is "logit" (proportional odds), "probit" or "cloglog".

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
    in_numpy = False
    constraints: ClassVar[Mapping[str, Constraint]] = {"thresholds": ordered()}
    remedies: ClassVar[Mapping[Status, str]] = {
        Status.UNBOUNDED: predictor.SEPARATED,
        Status.SINGULAR: predictor.COLLINEAR,
        Status.AT_BOUND: "No row has the level between the flagged thresholds.",
    }

    def __post_init__(self) -> None:
        one_of("link", self.link, ("logit", "probit", "cloglog"))
        self._check_n_classes()

    @reads_rows
    def __call__(self, params: OrdinalParams, data: Any) -> Array:
        x, y = self._split(data, params)
        valid = labels_below(len(params.thresholds) + 1).contains(y)
        return xp.where(valid, self._log_proba(params, x, xp.where(valid, y, 0).astype(int)[:, None])[:, 0], np.nan)

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> OrdinalParams:
        """The model without slopes. The likelihood has one maximum, so `key` changes nothing."""
        x, y = self._split(data)
        weights = row_weights(weights, x)
        n_classes = self.n_classes or count_classes(self.convert(data)[0][1], np.asarray(weights) != 0)
        counts = known_groups(xp.where(weights == 0, 0, y), weights, n_classes).counts
        counts = xp.where(counts > 0, counts, xp.sum(counts) / 100)
        return OrdinalParams(
            xp.zeros(x.shape[1], x.dtype), LINKS[self.link].of(xp.cumsum(counts)[:-1] / xp.sum(counts))
        )

    @reads_rows
    def sample(self, params: OrdinalParams, key: Array, X: Any) -> Array:
        """A label drawn for each row of X; −1 where the probabilities are NaN."""
        return draw_labels(self.predict_log_proba(params, X), key)

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        given = getattr(getattr(params, "thresholds", None), "shape", ())
        n_classes = self.n_classes or (given[-1] + 1 if given else count_classes(data[1], used))
        if n_classes < 2:
            raise ValueError("y has 1 class, and Ordinal needs at least two. Add rows of another.")
        return replaced(self, n_classes=n_classes)

    def shift(self, params: OrdinalParams, origin: Array) -> OrdinalParams:
        return params._replace(thresholds=params.thresholds - xp.sum(params.coef * origin, axis=-1, keepdims=True))

    def rays(self, params: OrdinalParams, data: Tree, weights: Array) -> tuple[Tree, ...]:
        x, y = self._split(data, params)
        slopes = predictor.LinearParams(params.coef, None)
        ways = predictor.one_sided(slopes, x, weights, y < len(params.thresholds), y > 0)
        return tuple(OrdinalParams(way.coef, xp.zeros(params.thresholds.shape, bool)) for way in ways)

    def _scores(self, params: OrdinalParams, x: Matrix) -> Array:
        return self._log_proba(params, x, xp.arange(len(params.thresholds) + 1)[None])

    def _log_proba(self, params: OrdinalParams, x: Matrix, labels: Array) -> Array:
        link, last, eta = LINKS[self.link], len(params.thresholds) - 1, product(x, xp.asarray(params.coef, x.dtype))

        def tails(cut: Array) -> Tails:
            z = xp.asarray(params.thresholds)[xp.clip(cut, 0, last)] - eta[:, None]
            below, above = xp.where(cut > last, 0, link.log(z)), xp.where(cut < 0, 0, link.log_complement(z))
            return xp.where(cut < 0, -np.inf, below), xp.where(cut > last, -np.inf, above)

        return log_between(tails(labels - 1), tails(labels))
