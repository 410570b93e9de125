"""A generative classifier that also learns from rows without a label."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.densities.base import used_rows
from likelihax.densities.groups import Groups
from likelihax.engine.data.members import with_batch_axis
from likelihax.engine.protocol import ColumnNames
from likelihax.engine.status import Status
from likelihax.models.classifier import count_classes, labels_below
from likelihax.models.generative.base import ClassStatistics, Generative
from likelihax.models.generative.wrapper import Wrapper, generative_part
from likelihax.models.latent.base import e_step
from likelihax.support.execution.control import synchronous
from likelihax.support.inputs.arrays import row_weights, with_columns
from likelihax.support.inputs.by_name import reads_rows
from likelihax.support.inputs.values import Allowed
from likelihax.support.trees import Tree, is_traced, node, replaced

UNKNOWN = -1


def _labels_or_unknown(n_classes: int) -> Allowed:
    known = labels_below(n_classes)
    return known._replace(
        contains=lambda y: known.contains(y) | (y == UNKNOWN),
        description=f"{known.description}, or -1 for unknown",
        nan_remedy=" For an unknown label, write -1.",
    )


def _candidates(y: Array, n_classes: int) -> Array:
    """(n, K): 1 for each class that a row may have, and NaN if its label is not allowed."""
    possible = (y[:, None] == jnp.arange(n_classes)) | (y[:, None] == UNKNOWN)
    return possible + 0 * _labels_or_unknown(n_classes).or_nan(y)[:, None]


@node
class SemiSupervised(Wrapper):
    """What `semi_supervised` returns."""

    model: Generative

    hidden: ClassVar[bool] = True

    @reads_rows
    def __call__(self, params: Tree, data: Any) -> Array:
        """For each row log p(x, y), or log Σₖ p(x, k) if it has no label."""
        return jax.nn.logsumexp(self._joint(params, data), axis=1)

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> Tree:
        """A start from the labelled rows; with a key, from a random reweighting of them."""
        x, y = self._split(data)
        model = self.bind(with_batch_axis(self.convert(data)[0]), used_rows(weights, len(x)), None).model
        weights = row_weights(weights, x) * (y != UNKNOWN)
        weights *= 1 if key is None else jax.random.exponential(key, weights.shape, weights.dtype)
        return model.init((x, jnp.maximum(y, 0)), weights)

    def _simulated(self, params: Tree, data: Tree, key: Array) -> tuple[Array, Array]:
        x, y = self.model._simulated(params, data, key)
        return x, jnp.where(data[1] == UNKNOWN, UNKNOWN, y)

    @property
    def insufficient(self) -> str | None:
        return self.model.insufficient

    @property
    def remedies(self) -> Mapping[Status, str]:
        return self.model.remedies

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        model, y = self.model, data[1]
        if not is_traced(y) and not np.any(used & (y != UNKNOWN)):
            raise ValueError("No row has a label, so the classes have no meaning. Use lhx.Mixture.")
        if model.n_classes is None and params is None:
            model = replaced(model, n_classes=count_classes(y, used & (y != UNKNOWN)))
        return replaced(self, model=model.bind(data, used, params))

    def check_data(self, data: Tree, used: Any, columns: ColumnNames) -> None:
        assert self.n_classes is not None
        self._check_inputs(with_columns(data[0]), used, columns)
        _labels_or_unknown(self.n_classes).require(data[1], "y", used)

    def statistics(self, data: Tree, weights: Array) -> Tree:
        """What shrinkage reads: the density's statistics, with each unlabelled row shared equally."""
        assert self.n_classes is not None
        x, y = self._split(data, weights)
        candidates = _candidates(y, self.n_classes)
        return self.model.density.class_statistics(x, Groups(candidates * (weights / candidates.sum(axis=1))[:, None]))

    def class_view(self, params: Tree, statistics: Tree) -> tuple[Tree, Tree]:
        return self.model._of_density(params), statistics

    def expect(self, params: Tree, data: Tree, weights: Array, statistics: Tree) -> tuple[Array, ClassStatistics]:
        loglik, groups = e_step(self._joint(params, data), weights)
        of_density = self.model.density.class_statistics(self._split(data, params)[0], groups)
        return loglik, ClassStatistics(groups.counts, of_density, statistics)

    def add_counts(self, statistics: ClassStatistics, counts: Tree) -> ClassStatistics:
        return self.model.add_counts(statistics, counts)

    def closed_form(self, statistics: ClassStatistics) -> Tree:
        of_density = self.model.density.estimate_beside(statistics.density, statistics.reference)
        return self.model._join(statistics.weight / jnp.sum(statistics.weight), of_density)

    def degenerate(self, params: Tree, statistics: ClassStatistics) -> tuple[Tree, Tree]:
        return self.model.degenerate(params, statistics)

    def _own_prior(self, params: Tree) -> Array:
        return params.prior

    def _allowing_missing(self) -> Self:
        return replaced(self, model=self.model._allowing_missing())

    def _joint(self, params: Tree, data: Any) -> Array:
        """(n, K): log p(x, k), or −∞ where the label rules k out."""
        x, y = self._split(data, params)
        scores = self._scores(params, x)
        candidates = _candidates(y, scores.shape[1])
        return jnp.where(candidates == 0, -jnp.inf, scores + 0 * candidates)


def semi_supervised(model: Any) -> SemiSupervised:
    """The classifier whose rows are log p(x, y), or log Σₖ p(x, k) where y is −1. It is fitted by EM.

    Args:
        model: A `GDA` or a `NaiveBayes`, whose parameters, smoothing and predictions the result shares.

    >>> model = lhx.semi_supervised(lhx.GDA("tied"))
    >>> lhx.fit(model, None, ([0, 2, 20, 21, 25], [0, -1, 1, -1, -1])).params.mean.tolist()
    [[1.000], [22.000]]
    """
    return SemiSupervised(generative_part(model, "semi_supervised"))
