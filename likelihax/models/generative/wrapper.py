"""Another likelihood on the parameters of a generative classifier."""

from collections.abc import Mapping
from typing import Any, Self

from jax import Array

from likelihax.densities.groups import merge_statistics
from likelihax.engine.parameters.constraints import Constraint
from likelihax.engine.parameters.penalties import Penalty
from likelihax.engine.protocol import AxisLabels, ColumnNames
from likelihax.models.classifier import ClassifierModel
from likelihax.models.generative.base import Generative
from likelihax.support.trees import Tree, replaced


class Wrapper(ClassifierModel):
    """A model with a generative one's parameters, penalties and predictions, but not its closed form."""

    model: Generative

    merge = staticmethod(merge_statistics)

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

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        return replaced(self, model=self.model.bind(data, used, params))

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        return self.model.column_labels(columns)

    def statistics(self, data: Tree, weights: Array) -> Tree:
        """The generative model's statistics, from which shrinkage reads its target."""
        return self.model.statistics(data, weights)

    def class_view(self, params: Tree, statistics: Tree) -> tuple[Tree, Tree]:
        return self.model.class_view(params, statistics)

    def _scores(self, params: Tree, x: Any) -> Array:
        return self.model._scores(params, x)

    def _log_odds(self, params: Tree, x: Any) -> Array:
        return self.model._log_odds(params, x)

    def _read(self, X: Any) -> tuple[Any, ColumnNames]:
        return self.model._read(X)

    def _check_inputs(self, x: Any, used: Any, columns: ColumnNames, params: Tree = None) -> None:
        self.model._check_inputs(x, used, columns, params)

    def _n_columns(self, params: Tree) -> int:
        return self.model._n_columns(params)

    def _why_undefined(self) -> str:
        return self.model._why_undefined()


def generative_part(model: Any, caller: str) -> Generative:
    """The generative classifier that `model` is or wraps. An error names the `caller`."""
    inner = model.model if isinstance(model, Wrapper) else model
    if not isinstance(inner, Generative):
        raise ValueError(f"{caller} takes a generative classifier, such as GDA or NaiveBayes; got {model!r}.")
    return inner
