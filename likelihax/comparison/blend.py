"""The objectives between a generative model's joint likelihood and its conditional one."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from likelihax.engine.constraints import Constraint
from likelihax.engine.penalties import Penalty
from likelihax.engine.protocol import AxisLabels, ColumnNames
from likelihax.engine.status import Status
from likelihax.models.classifier import Classifier, at_labels
from likelihax.models.generative import Generative
from likelihax.support.arrays import setting
from likelihax.support.special import log_normalise
from likelihax.support.trees import Tree, is_traced, node, replaced


@node
class Blend(Classifier):
    """It has the generative model's parameters, penalties and predictions, and none of its shortcuts."""

    model: Generative
    alpha: Any

    def __call__(self, params: Tree, data: Any) -> Array:
        x, y = self._split(data, params)
        scores = self._scores(params, x)
        return at_labels(log_normalise(scores), y) + self.alpha * jax.nn.logsumexp(scores, axis=1)

    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> Tree:
        return self.model.init(data, weights, key)

    def sample(self, params: Tree, key: Array, n: int, **options: Any) -> tuple[Array, Array]:
        return self.model.sample(params, key, n, **options)

    @property
    def n_classes(self) -> int | None:  # type: ignore[override]
        return self.model.n_classes

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return self.model.constraints

    @property
    def penalty(self) -> Any:
        return getattr(self.model, "penalty", None)

    @property
    def own_penalties(self) -> tuple[Penalty, ...]:
        return self.model.own_penalties

    @property
    def unpenalised(self) -> tuple[str, ...]:
        return self.model.unpenalised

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

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        return replaced(self, model=self.model.bind(data, used, params))

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        return self.model.column_labels(columns)

    def statistics(self, data: Tree, weights: Array) -> Tree:
        """Shrinkage reads its target from them."""
        return self.model.statistics(data, weights)

    def class_view(self, params: Tree, statistics: Tree) -> tuple[Tree, Tree]:
        return self.model.class_view(params, statistics)

    def _scores(self, params: Tree, x: Any) -> Array:
        return self.model._scores(params, x)

    def _read(self, X: Any) -> tuple[Any, ColumnNames]:
        return self.model._read(X)

    def _check_inputs(self, x: Any, used: Any, columns: ColumnNames, params: Tree = None) -> None:
        self.model._check_inputs(x, used, columns, params)

    def _n_columns(self, params: Tree) -> int:
        return self.model._n_columns(params)

    def _why_undefined(self) -> str:
        return self.model._why_undefined()


def generative_part(model: Any, caller: str) -> Generative:
    inner = model.model if isinstance(model, Blend) else model
    if not isinstance(inner, Generative):
        raise ValueError(f"{caller} takes a generative classifier, such as GDA or NaiveBayes; got {model!r}.")
    return inner


def blend(model: Any, alpha: Any) -> Blend:
    """The classifier whose rows are log p(y | x) + alpha·log p(x): 1 is generative, and 0 discriminative.

    It keeps the model's smoothing, shrinkage and penalty. `fit_batch(..., over="penalty")` takes an array of alphas.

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
