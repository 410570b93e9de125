"""Sums of counts times logs, and what the densities that are tables of probabilities share."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from likelihax.densities.base import Density
from likelihax.densities.groups import ratio
from likelihax.support.sparse import Matrix, Sparse, product
from likelihax.support.trees import Tree


class TableParams(NamedTuple):
    prob: Array


class Counts(NamedTuple):
    outcomes: Array  # weighted counts, with the outcomes of one distribution along the last axis
    constant: Array  # the part of the log-likelihood that has no parameter


def product_outside(mask: Matrix | None, table: Array) -> Array:
    """(1 − mask) @ table, without forming the complement of a sparse mask. No mask is one of zeros."""
    if mask is None:
        return jnp.sum(table, axis=0)
    return jnp.sum(table, axis=0) - mask @ table if isinstance(mask, Sparse) else product(1 - mask, table)


def count_logs(counts: Matrix, prob: Array, multiply: Any = product) -> Array:
    """counts · log(prob)', with 0·log 0 = 0 and finite derivatives there."""
    possible = multiply(counts, jnp.log(jnp.where(prob == 0, 1, prob)).T)
    return jnp.where(multiply(counts, (prob == 0).astype(counts.dtype).T) > 0, -jnp.inf, possible)


def total_logs(counts: Array, prob: Array) -> Array:
    return jnp.sum(counts * jnp.log(jnp.where((prob == 0) & (counts == 0), 1, prob)))


class Table(Density):
    Params: ClassVar[Any] = TableParams
    zero_remedy: ClassVar[str] = "Fit with smoothing above 0, such as smoothing=1."

    def _complete(self, prob: Array) -> Array:
        """The probabilities of every outcome, from the parameter."""
        return prob

    def _parameter(self, table: Array) -> Array:
        return table

    def _possible(self, outcomes: Array) -> Any:
        """1 for each outcome that exists, and 0 for padding."""
        return jnp.ones_like(outcomes)

    def estimate(self, statistics: Counts) -> TableParams:
        counts, possible = statistics.outcomes, self._possible(statistics.outcomes)
        uniform = possible / jnp.sum(possible, axis=-1, keepdims=True)
        return TableParams(self._parameter(ratio(counts, jnp.sum(counts, axis=-1, keepdims=True), uniform)))

    def start(self, statistics: Counts) -> TableParams:
        counts = statistics.outcomes
        extra = jnp.mean(counts, axis=-1, keepdims=True) * self._possible(counts)
        return self.estimate(statistics._replace(outcomes=counts + extra))

    def add_counts(self, statistics: Counts, counts: Tree) -> Counts:
        return statistics._replace(outcomes=statistics.outcomes + counts.prob)

    def log_total(self, params: Tree, statistics: Counts) -> Array:
        return total_logs(statistics.outcomes, self._complete(params.prob)) + statistics.constant

    def faults(self, params: Tree, statistics: Counts) -> tuple[TableParams, TableParams]:
        unseen = jnp.sum(statistics.outcomes, axis=-1, keepdims=True) == 0
        unidentified = self._parameter(jnp.broadcast_to(unseen, statistics.outcomes.shape))
        return TableParams(jnp.zeros_like(unidentified)), TableParams(unidentified)
