"""Columns of zeros and ones."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.densities.base import Groups
from likelihax.densities.counts import Counts, Table, count_logs
from likelihax.engine.constraints import Constraint, interval
from likelihax.support.trees import Tree, node
from likelihax.support.values import Allowed


@node
class Bernoulli(Table):
    """Independent binary columns: log p(x) = Σⱼ xⱼ log probⱼ + (1 − xⱼ) log(1 − probⱼ).

    >>> lhx.fit(lhx.Bernoulli(), None, [[1, 0], [1, 1], [0, 0], [1, 0]]).params.prob.tolist()
    [0.75, 0.25]
    """

    penalty: Any = None

    allowed: ClassVar[Allowed] = Allowed(
        lambda x: (x == 0) | (x == 1),
        "only 0 and 1 for Bernoulli",
        "For presence, pass X > 0; for counts, use Multinomial.",
    )

    def log_prob(self, params: Tree, x: Array) -> Array:
        return count_logs(x, params.prob) + count_logs(1 - x, 1 - params.prob)

    def summarise(self, x: Array, groups: Groups) -> Counts:
        # Counting the zeros too, rather than subtracting, makes a column of ones give exactly 1.
        return Counts(jnp.stack([groups.sums(x), groups.sums(1 - x)], axis=-1), jnp.zeros((), x.dtype))

    def add_counts(self, statistics: Counts, counts: Tree) -> Counts:
        return statistics._replace(outcomes=statistics.outcomes + counts.prob[..., None])

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        return jax.random.bernoulli(key, params.prob[labels]).astype(int)

    def class_constraints(self, class_index: str) -> Mapping[str, Constraint]:
        return {"prob": interval(0, 1)}

    def _complete(self, prob: Array) -> Array:
        return jnp.stack([prob, 1 - prob], axis=-1)

    def _parameter(self, table: Array) -> Array:
        return table[..., 0]
