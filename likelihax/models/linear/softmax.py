"""Softmax regression."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import numpy as np
from jax import Array

from likelihax.densities.base import used_rows
from likelihax.engine.data.members import with_batch_axis
from likelihax.engine.parameters.constraints import Constraint, fixed, sum_to_zero
from likelihax.engine.status import Status
from likelihax.models.classifier import ClassifierModel, at_labels, count_classes, draw_labels
from likelihax.models.linear import predictor
from likelihax.models.linear.predictor import Linear, LinearParams
from likelihax.models.supervised import require_single
from likelihax.support.execution.control import each, xp
from likelihax.support.inputs.by_name import reads_rows
from likelihax.support.inputs.settings import whole_number
from likelihax.support.inputs.sparse import Matrix
from likelihax.support.numerics.linalg import matmul
from likelihax.support.numerics.special import log_normalise
from likelihax.support.trees import Tree, node, replaced, static


@node
class Softmax(Linear, ClassifierModel):
    """p(y = k | x) ∝ exp(x·coef[k] + intercept[k]), for data (X, y) with labels 0 … K − 1.

    By default the parameters sum to zero over the classes. Lasso then leaves `coef` free, since it picks the sparsest
    of the equal fits itself.

    Args:
        reference: A class whose parameters are held at zero instead.
        n_classes: K; by default it is read from the labels.
        intercept: Whether each class has an intercept.
        penalty: Added to any that `fit` is given.

    >>> model = lhx.Softmax(reference=0)
    >>> result = lhx.fit(model, None, ([0, 0, 0, 1, 1, 1, 1], [0, 1, 2, 0, 1, 2, 2]))
    >>> model.predict_proba(result.params, [1]).tolist()
    [[0.250, 0.250, 0.500]]
    """

    reference: int | None = static(default=None)
    _: KW_ONLY
    n_classes: int | None = static(default=None)
    intercept: bool = static(default=True)
    penalty: Any = None

    concave: ClassVar[bool] = True
    remedies: ClassVar[Mapping[Status, str]] = {
        Status.UNBOUNDED: predictor.SEPARATED_OR_FIRTH,
        Status.SINGULAR: f"{predictor.COLLINEAR} Under lasso, an even number of classes can tie: pass reference=0.",
    }

    def __post_init__(self) -> None:
        self._check_n_classes()
        if self.reference is not None:
            object.__setattr__(self, "reference", whole_number("reference", self.reference, 0))

    @reads_rows
    def __call__(self, params: LinearParams, data: Any) -> Array:
        """log p(y | x) for each row."""
        x, y = self._split(data, params)
        return at_labels(log_normalise(self._scores(params, x)), y)

    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> LinearParams:
        """Zeros. The likelihood is concave, so `key` changes nothing."""
        x, _ = self._split(data)
        n_classes = self.bind(with_batch_axis(self.convert(data)[0]), used_rows(weights, len(x)), None).n_classes
        coef = xp.zeros((n_classes, x.shape[1]), x.dtype)
        return LinearParams(coef, xp.zeros(n_classes, x.dtype) if self.intercept else None)

    @reads_rows
    def sample(self, params: LinearParams, key: Array, X: Any) -> Array:
        """A label drawn for each row of X; −1 where the probability is NaN."""
        return draw_labels(self.predict_log_proba(params, X), key)

    def _simulated(self, params: LinearParams, data: Tree, key: Array) -> Tree:
        return data[0], self.sample(params, key, data[0])

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """What identifies the scores: a sum of zero over the classes, or the reference class held fixed."""
        if self.reference is None:
            return {path: sum_to_zero(0) for path in ("coef", *self.intercepts)}
        return {f"{path}[{self.reference}:{self.reference + 1}]": fixed() for path in ("coef", *self.intercepts)}

    @property
    def freed_by_lasso(self) -> tuple[str, ...]:
        """The paths whose sum of zero is dropped under lasso, which identifies them itself."""
        return ("coef",) if self.reference is None else ()

    def shift(self, params: Tree, origin: Array) -> LinearParams:
        """The intercepts keep their zero sum, even where lasso has freed `coef` from its own."""
        common = xp.mean(params.coef, axis=-2, keepdims=True) if self.reference is None else 0
        return params._replace(intercept=params.intercept + xp.sum((params.coef - common) * origin, axis=-1))

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        """The model with its number of classes, from the start or from y."""
        given = np.shape(getattr(params, "coef", ()))
        n_classes = self.n_classes or (given[0] if len(given) == 2 else count_classes(data[1], used))
        if (self.reference or 0) >= n_classes:
            raise ValueError(f"reference is {self.reference}, but the classes are 0 to {n_classes - 1}. Choose one.")
        return replaced(self, n_classes=n_classes)

    def derivatives(self, params: LinearParams, data: Tree, weights: Array) -> tuple[Array, Array]:
        """The gradient and the negated Hessian of the summed log-likelihood, over the flat parameters."""
        x, y = self._split(data, params)
        proba, complement = self._proba_and_complement(params, x)
        n_classes, z = len(params.coef), predictor.block_of(params, x).whole()
        residuals = _residuals(proba, complement, y)
        weighted_rows = (proba[:, :, None] * z[:, None]).reshape(len(z), -1)
        between = matmul(weighted_rows.T * weights, weighted_rows).reshape(n_classes, z.shape[1], n_classes, z.shape[1])
        # A class's own block is not found as a difference, which would cancel where its probability is nearly 1.
        within = each(lambda curvature: matmul(z.T * curvature, z), weights * (proba * complement).T, n_classes)
        is_same_class = np.eye(n_classes, dtype=bool)[:, None, :, None]
        information = xp.where(is_same_class, within[:, :, None], -between).reshape(weighted_rows.shape[1], -1)
        order = _order(params)
        return matmul(residuals.T * weights, z).ravel()[order], information[order][:, order]

    def expansion(self, params: Tree, data: Tree, weights: Array, directions: Array) -> tuple[None, Array, Array]:
        """None in place of the value; the gradient; and the information times each row of `directions`."""
        x, y = self._split(data, params)
        proba, complement = self._proba_and_complement(params, x)
        z, order = predictor.block_of(params, x).whole(), _order(params)
        moves = z @ directions[:, np.argsort(order)].reshape(-1, len(params.coef), z.shape[1]).mT
        # Measured from the likeliest class's move, their mean does not cancel where its probability is nearly 1.
        moves = moves - xp.take_along_axis(moves, xp.argmax(proba, axis=1)[None, :, None], axis=2)
        changes = weights[:, None] * proba * (moves - xp.sum(proba * moves, axis=2, keepdims=True))
        gradient = (_residuals(proba, complement, y).T * weights) @ z
        return None, gradient.ravel()[order], (changes.mT @ z).reshape(directions.shape)[:, order]

    def row_scores(self, params: LinearParams, data: Tree) -> Array:
        """(n, p): each row's gradient over the flat parameters."""
        x, y = self._split(data, params)
        residuals = _residuals(*self._proba_and_complement(params, x), y)
        scores = residuals[:, :, None] * predictor.block_of(params, x).whole()[:, None]
        return scores.reshape(len(x), -1)[:, _order(params)]

    def curvatures(self, params: LinearParams, data: Tree, weights: Array) -> LinearParams:
        """The diagonal of the information, which scales the methods that form no Hessian."""
        x, _ = self._split(data, params)
        proba, complement = self._proba_and_complement(params, x)
        return predictor.diagonal(params, x, weights[:, None] * proba * complement)

    def rays(self, params: LinearParams, data: Tree, weights: Array) -> tuple[Tree, Tree]:
        """Masks of the entries that can go alone to +∞, and to −∞, without lowering any row's likelihood."""
        x, y = self._split(data, params)
        is_label = y[:, None] == xp.arange(len(params.coef))
        return predictor.one_sided(params, x, weights, ~is_label, is_label)

    def _proba_and_complement(self, params: LinearParams, x: Matrix) -> tuple[Array, Array]:
        """(n, K) each: p, and 1 − p without cancellation."""
        log_proba = log_normalise(self._scores(params, x))
        return xp.exp(log_proba), -xp.expm1(log_proba)

    def _scores(self, params: LinearParams, x: Matrix) -> Array:
        return predictor.eta(params, x)

    def _n_columns(self, params: Tree) -> int:
        require_single(params.coef, 2)
        return np.shape(params.coef)[1]


def _residuals(proba: Array, complement: Array, y: Array) -> Array:
    """(n, K): [y = k] − p(k | x), and NaN in a row whose y is no label."""
    return xp.where(y[:, None] == xp.arange(proba.shape[1]), complement, -proba) + 0 * at_labels(proba, y)[:, None]


def _order(params: LinearParams) -> np.ndarray:
    """Where each flat parameter lies among those of one class after another, with each intercept last."""
    n_classes, n_columns = params.coef.shape
    is_intercept = np.arange(n_columns + (params.intercept is not None)) == n_columns
    return np.argsort(np.tile(is_intercept, n_classes), kind="stable")
