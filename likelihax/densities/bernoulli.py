"""Columns of zeros and ones."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.densities.base import Natural
from likelihax.densities.counts import Counts, Table, count_logs, product_outside
from likelihax.densities.groups import Groups
from likelihax.engine.parameters.constraints import Constraint, interval
from likelihax.support.sparse import Matrix, entrywise
from likelihax.support.trees import Tree, node
from likelihax.support.values import Allowed


@node
class Bernoulli(Table):
    """Independent binary columns: log p(x) = Σⱼ xⱼ log probⱼ + (1 − xⱼ) log(1 − probⱼ).

    >>> lhx.fit(lhx.Bernoulli(), None, [[1, 0], [1, 1], [0, 0], [1, 0]]).params.prob.tolist()
    [0.75, 0.25]
    """

    ranges: ClassVar[Mapping[str, Constraint]] = {"prob": interval(0, 1)}
    takes_sparse: ClassVar[bool] = True
    allowed: ClassVar[Allowed] = Allowed(
        lambda x: (x == 0) | (x == 1),
        "only 0 and 1 for Bernoulli",
        "For presence, pass X > 0; for counts, use Multinomial.",
    )

    def log_prob(self, params: Tree, x: Matrix, absent: Matrix | None) -> Array:
        return count_logs(x, params.prob) + count_logs(_not_zero(x, absent), 1 - params.prob, product_outside)

    def summarise(self, x: Matrix, absent: Matrix | None, groups: Groups) -> Counts:
        # Counting the zeros too makes a column of ones give exactly 1.
        zeros = groups.sums_outside(_not_zero(x, absent))
        return Counts(jnp.stack([groups.sums(x), zeros], axis=-1), jnp.zeros((), x.dtype))

    def natural(self, params: Tree) -> Natural:
        log_zero = jnp.log1p(-params.prob)
        return Natural(jnp.log(params.prob) - log_zero, jnp.sum(log_zero, axis=1))

    def add_counts(self, statistics: Counts, counts: Tree) -> Counts:
        return statistics._replace(outcomes=statistics.outcomes + counts.prob[..., None])

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        return jax.random.bernoulli(key, params.prob[labels]).astype(int)

    def _complete(self, prob: Array) -> Array:
        return jnp.stack([prob, 1 - prob], axis=-1)

    def _parameter(self, table: Array) -> Array:
        return table[..., 0]


def _not_zero(x: Matrix, absent: Matrix | None) -> Matrix:
    return x if absent is None else entrywise(jnp.add, x, absent)
