"""Naive Bayes."""

from dataclasses import KW_ONLY
from typing import Any, NamedTuple

from jax import Array

from likelihax.densities.base import Density
from likelihax.engine.parameters.penalties import Penalty, Pseudocounts
from likelihax.models.generative.base import Generative
from likelihax.support.inputs.by_name import remembers_columns
from likelihax.support.inputs.settings import setting
from likelihax.support.trees import Tree, node, static


@remembers_columns
class NaiveBayesParams(NamedTuple):
    """The classes' probabilities, and the density's parameters for all the classes."""

    prior: Array
    density: Tree


@node
class NaiveBayes(Generative):
    """log p(x, y) = log prior[y] + log density(x; y), for data (X, y) with labels 0 … K − 1.

    Args:
        density: The distribution of a row within each class, such as `lhx.Bernoulli()`, or a family.
        smoothing: The pseudocounts added to each outcome in the density's tables, if it has any. The prior is not
            smoothed unless you add `penalty=lhx.pseudocounts(1, on="prior")`.
        n_classes: K; by default it is read from the labels.
        missing: Whether a NaN in X is a missing value, which is then integrated out.
        penalty: Added to any that `fit` is given.

    >>> model = lhx.NaiveBayes(lhx.Bernoulli())
    >>> result = lhx.fit(model, None, ([1, 1, 0, 0], [0, 0, 1, 1]))
    >>> result.params.density.prob.tolist(), model.predict(result.params, [0, 1]).tolist()
    ([[0.75], [0.25]], [1, 0])
    """

    density: Density
    smoothing: Any = 1.0
    _: KW_ONLY
    n_classes: int | None = static(default=None)
    missing: bool = static(default=False)
    penalty: Any = None

    def __post_init__(self) -> None:
        self._take_density()
        object.__setattr__(self, "smoothing", setting("smoothing", self.smoothing))
        self._check_n_classes()

    @property
    def own_penalties(self) -> tuple[Penalty, ...]:
        """The density's penalties, and the pseudocounts of `smoothing`."""
        return (*super().own_penalties, Pseudocounts(self.smoothing, ("density",)))

    def _join(self, prior: Array, of_density: Tree) -> NaiveBayesParams:
        return NaiveBayesParams(prior, of_density)
