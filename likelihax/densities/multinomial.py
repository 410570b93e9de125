"""Rows of counts, such as the words of a document."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from likelihax.densities.base import WHOLE_ROWS, Natural
from likelihax.densities.counts import Counts, ProbabilityTable, count_logs, product_outside
from likelihax.densities.groups import Groups, ratio
from likelihax.engine.parameters.constraints import Constraint, simplex
from likelihax.support.execution.control import xp
from likelihax.support.inputs.sparse import Matrix, row_sums, scale_rows, weighted_total
from likelihax.support.inputs.values import Allowed
from likelihax.support.numerics.special import log_factorial, safe_log
from likelihax.support.trees import Tree, node


@node
class Multinomial(ProbabilityTable):
    """Counts, given their total N: log p(x) = log N! − Σⱼ log xⱼ! + Σⱼ xⱼ log probⱼ.

    Counts need not be whole, so tf-idf weights work. `sample` takes `trials`, the total of each row. Where a count is
    missing, the others are taken given their own total.

    >>> lhx.fit(lhx.Multinomial(), None, [[2, 0, 1], [2, 2, 1]]).params.prob.tolist()
    [0.5, 0.25, 0.25]
    """

    ranges: ClassVar[Mapping[str, Constraint]] = {"prob": simplex()}
    takes_sparse: ClassVar[bool] = True
    allowed: ClassVar[Allowed] = Allowed(
        lambda x: (x >= 0) & (x < np.inf), "counts of at least 0 for Multinomial", "For real values, use Gaussian."
    )

    @property
    def insufficient(self) -> str | None:
        return "a multinomial with missing counts has none" if self.missing not in (False, WHOLE_ROWS) else None

    def log_prob(self, params: Tree, x: Matrix, absent: Matrix | None) -> Array:
        log_coefficients = log_factorial(row_sums(x)) - row_sums(x, log_factorial)
        logs = count_logs(x, safe_log(params.prob)) + log_coefficients[:, None]
        if absent is None:
            return logs
        totals, prob_observed = row_sums(x)[:, None], product_outside(absent, params.prob.T)
        return logs - totals * xp.log(xp.where((totals == 0) | (prob_observed <= 0), 1, prob_observed))

    def class_log_odds(self, params: Tree, x: Matrix) -> Array:
        cells, absent = self._cells(x, params)
        return count_logs(cells, safe_log(params.prob)) if absent is None else self.log_prob(params, cells, absent)

    def summarise(self, x: Matrix, absent: Matrix | None, groups: Groups) -> Counts:
        weights = groups.weights
        constant = xp.sum(weights * log_factorial(row_sums(x))) - weighted_total(weights, x, log_factorial)
        return Counts(groups.sums(x), constant)

    def embed(self, x: Matrix, weights: Array) -> Matrix:
        """The square roots of each row's shares, so that long and short rows of one kind lie together."""
        roots = super().embed(x, weights)
        return scale_rows(roots, ratio(xp.ones((), x.dtype), xp.sqrt(row_sums(roots, xp.square)), 0))

    def natural(self, params: Tree) -> Natural:
        return Natural(xp.log(params.prob), xp.zeros_like(params.prob[:, 0]))

    def draw(self, params: Tree, key: Array, labels: Array, trials: Any = 1) -> Array:
        prob = params.prob[labels]
        return jax.random.multinomial(key, xp.asarray(trials, prob.dtype), prob, dtype=prob.dtype).astype(int)

    def _draw_given(self, params: Tree, key: Array, labels: Array, x: Array) -> Array:
        return self.draw(params, key, labels, xp.nansum(x, axis=1))
