"""Sums of counts times logs, and what the densities that are tables of probabilities share."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from likelihax.densities.base import Density
from likelihax.densities.groups import ratio
from likelihax.support.execution.control import xp
from likelihax.support.inputs.by_name import remembers_columns
from likelihax.support.inputs.sparse import Matrix, Sparse, product
from likelihax.support.trees import Tree


@remembers_columns
class TableParams(NamedTuple):
    prob: Array


class Counts(NamedTuple):
    """The sufficient statistics of a table of probabilities."""

    outcomes: Array  # weighted counts, with the outcomes of one distribution along the last axis
    constant: Array  # the part of the log-likelihood that has no parameter


def product_outside(mask: Matrix | None, table: Array) -> Array:
    """(1 − mask) @ table, without forming the complement of a sparse mask. No mask is one of zeros."""
    if mask is None:
        return xp.sum(table, axis=0)
    return xp.sum(table, axis=0) - mask @ table if isinstance(mask, Sparse) else product(1 - mask, table)


def count_logs(counts: Matrix, logs: Array, multiply: Any = product) -> Array:
    """counts @ logs.T, with 0·log 0 = 0."""
    impossible = logs == -np.inf
    possible = multiply(counts, xp.where(impossible, 0, logs).T)
    return xp.where(multiply(counts, impossible.astype(counts.dtype).T) > 0, -np.inf, possible)


def total_logs(counts: Array, prob: Array) -> Array:
    """Σ counts·log prob, with 0·log 0 = 0."""
    return xp.sum(counts * xp.log(xp.where((prob == 0) & (counts == 0), 1, prob)))


def total_logs_change(counts: Array, prob: Array, direction: Array) -> tuple[Array, Array]:
    """The gradient of `total_logs`, and its derivative along the direction."""
    slope = ratio(counts, prob, 0)
    return slope, -slope * ratio(direction, prob, 0)


class ProbabilityTable(Density):
    """A density whose parameter is a table of probabilities, which the observed frequencies estimate."""

    Params: ClassVar[Any] = TableParams
    in_numpy = True
    zero_remedy: ClassVar[str] = "Fit with smoothing above 0, such as smoothing=1."

    def _complete(self, prob: Array) -> Array:
        """The probabilities of every outcome, from the parameter."""
        return prob

    def _parameter(self, table: Array) -> Array:
        """The parameter, from the probabilities of every outcome."""
        return table

    def _possible(self, outcomes: Array) -> Any:
        """1 for each outcome that exists, and 0 for padding."""
        return xp.ones_like(outcomes)

    def estimate(self, statistics: Counts) -> TableParams:
        counts, possible = statistics.outcomes, self._possible(statistics.outcomes)
        uniform = possible / xp.sum(possible, axis=-1, keepdims=True)
        return TableParams(self._parameter(ratio(counts, xp.sum(counts, axis=-1, keepdims=True), uniform)))

    def start(self, statistics: Counts) -> TableParams:
        """Halfway between the observed frequencies and the uniform distribution, if no outcome is padding."""
        counts = statistics.outcomes
        extra = xp.mean(counts, axis=-1, keepdims=True) * self._possible(counts)
        return self.estimate(statistics._replace(outcomes=counts + extra))

    def add_counts(self, statistics: Counts, counts: Tree) -> Counts:
        return statistics._replace(outcomes=statistics.outcomes + counts.prob)

    def log_total(self, params: Tree, statistics: Counts) -> Array:
        return total_logs(statistics.outcomes, self._complete(params.prob)) + statistics.constant

    def log_total_change(self, params: Tree, statistics: Counts, direction: Tree) -> tuple[Tree, Tree]:
        slope, change = total_logs_change(statistics.outcomes, params.prob, direction.prob)
        return TableParams(slope), TableParams(change)

    def faults(self, params: Tree, statistics: Counts) -> tuple[TableParams, TableParams]:
        unseen = xp.sum(statistics.outcomes, axis=-1, keepdims=True) == 0
        unidentified = self._parameter(xp.broadcast_to(unseen, statistics.outcomes.shape))
        return TableParams(xp.zeros_like(unidentified)), TableParams(unidentified)
