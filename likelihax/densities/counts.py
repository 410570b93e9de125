"""What the densities that are tables of probabilities share: their statistics are counts of outcomes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from likelihax.densities.base import Density, ratio
from likelihax.support.linalg import matmul
from likelihax.support.trees import Tree


class TableParams(NamedTuple):
    prob: Array


class Counts(NamedTuple):
    outcomes: Array  # weighted counts, with the outcomes of one distribution along the last axis
    constant: Array  # the part of the log-likelihood that has no parameter


def count_logs(counts: Array, prob: Array) -> Array:
    """counts · log(prob)', with 0·log 0 = 0 and finite derivatives there."""
    possible = matmul(counts, jnp.log(jnp.where(prob == 0, 1, prob)).T)
    return jnp.where(matmul(counts, (prob == 0).astype(counts.dtype).T) > 0, -jnp.inf, possible)


def total_logs(counts: Array, prob: Array) -> Array:
    return jnp.sum(counts * jnp.log(jnp.where((prob == 0) & (counts == 0), 1, prob)))


class Table(Density):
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

    def class_column_axes(self) -> Mapping[str, tuple[int, ...]]:
        return {"prob": (-1,)}
