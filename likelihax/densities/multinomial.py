"""Rows of counts, such as the words of a document."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from likelihax.densities.base import Groups
from likelihax.densities.counts import Counts, Table, count_logs
from likelihax.engine.constraints import Constraint, simplex
from likelihax.support.trees import Tree, node
from likelihax.support.values import Allowed


@node
class Multinomial(Table):
    """Counts, given their total N: log p(x) = log N! − Σⱼ log xⱼ! + Σⱼ xⱼ log probⱼ.

    Counts need not be whole, so tf-idf weights work. `sample` takes `trials`, the total of each row.

    >>> lhx.fit(lhx.Multinomial(), None, [[2, 0, 1], [2, 2, 1]]).params.prob.tolist()
    [0.5, 0.25, 0.25]
    """

    penalty: Any = None

    allowed: ClassVar[Allowed] = Allowed(
        lambda x: (x >= 0) & (x < np.inf), "counts of at least 0 for Multinomial", "For real values, use Gaussian."
    )

    def log_prob(self, params: Tree, x: Array) -> Array:
        return count_logs(x, params.prob) + _log_arrangements(x)[:, None]

    def summarise(self, x: Array, groups: Groups) -> Counts:
        return Counts(groups.sums(x), jnp.sum(groups.sums(_log_arrangements(x))))

    def draw(self, params: Tree, key: Array, labels: Array, trials: Any = 1) -> Array:
        prob = params.prob[labels]
        return jax.random.multinomial(key, jnp.asarray(trials, prob.dtype), prob, dtype=prob.dtype).astype(int)

    def class_constraints(self, class_index: str) -> Mapping[str, Constraint]:
        return {"prob": simplex()}


def _log_arrangements(x: Array) -> Array:
    return gammaln(jnp.sum(x, axis=1) + 1) - jnp.sum(gammaln(x + 1), axis=1)
