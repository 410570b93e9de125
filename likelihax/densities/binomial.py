"""The binomial distribution, and columns of zeros and ones."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import jax
from jax import Array

from likelihax.densities.base import Natural
from likelihax.densities.counts import (
    Counts,
    ProbabilityTable,
    TableParams,
    count_logs,
    product_outside,
    total_logs_change,
)
from likelihax.densities.elementwise import Elementwise
from likelihax.densities.family import Jet, MeanFamily, Response
from likelihax.densities.groups import Groups
from likelihax.densities.quasi import AMOUNTS, Quasi, log_peak_of_amount
from likelihax.engine.parameters.constraints import Constraint, interval
from likelihax.support.execution.control import xp
from likelihax.support.inputs.sparse import Matrix, entrywise
from likelihax.support.inputs.values import Allowed, whole_counts
from likelihax.support.numerics.incomplete import Tails, beta_tails
from likelihax.support.numerics.links import IDENTITY, LOGIT, UP_TO_THE_EDGE, Parameter
from likelihax.support.numerics.special import log_poisson_peak, log_sigmoid, logistic_parts
from likelihax.support.trees import Tree, node


@node
class BinomialFamily(MeanFamily):
    links = MappingProxyType({"mean": "logit"})
    support = whole_counts("whole counts of at least 0", "Pass the number of successes, and not their share.")
    high = 1
    discrete = has_trials = True

    def constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        if self._is_binary(trials):
            return 0
        trials = trials + 0 * y
        # log C(n, y), by way of each outcome's peak, so that no terms of the size of log n! cancel.
        peak = self._log_peak(y) + self._log_peak(trials - y) - self._log_peak(trials)
        return peak - self.kernel(Response(y, trials, y, y), Parameter(IDENTITY, y / xp.where(trials > 0, trials, 1)))

    def kernel(self, response: Response, mean: Parameter) -> Array:
        if self._is_binary(response.trials) and mean.link is LOGIT:
            return log_sigmoid((2 * response.y - 1) * mean.eta)
        y, failures = response.y, response.trials - response.y
        return y * mean.where_counted(y).log + failures * mean.where_counted(failures).log_complement

    def written_jet(self, response: Response, mean: Parameter) -> Jet:
        y, trials = response[:2]
        if self._is_binary(trials):
            signs = 2 * y - 1
            other_outcome, variance = logistic_parts(signs * mean.eta)
            return Jet([signs * other_outcome], [[variance]])
        (failure, variance), success = logistic_parts(mean.eta), logistic_parts(-mean.eta)[0]
        return Jet([y * failure - (trials - y) * success], [[trials * variance]])

    def _is_binary(self, trials: Any) -> bool:
        """Whether every row has one trial, and so needs the probability of one outcome alone."""
        return isinstance(trials, int) and trials == 1

    _log_peak = staticmethod(log_poisson_peak)

    @property
    def quasi(self) -> MeanFamily:
        return QuasiBinomial()

    def inner_tails(self, response: Response, mean: Parameter) -> Tails:
        y, trials = response[:2]
        return beta_tails(xp.log(trials - y), xp.log1p(y), mean.log_complement, mean.log)

    def mean(self, mean: Parameter, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return trials * mean.value

    def variance_at(self, mean: Array, dispersion: Any) -> Array:
        return mean * (1 - mean)

    def sample(self, key: Array, mean: Array, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return jax.random.binomial(key, xp.asarray(trials, mean.dtype), mean, dtype=mean.dtype)

    def rough_first(self, response: Response) -> Array:
        return (response.y + 0.5) / (response.trials + 1)


@node
class QuasiBinomial(Quasi, BinomialFamily):
    """The binomial kernel for numbers of successes that are not whole."""

    support = AMOUNTS
    _log_peak = staticmethod(log_peak_of_amount)

    def _is_binary(self, trials: Any) -> bool:
        return False


BINOMIAL = BinomialFamily()


@node
class Bernoulli(ProbabilityTable, Elementwise):
    """Independent binary columns: log p(x) = Σⱼ xⱼ log probⱼ + (1 − xⱼ) log(1 − probⱼ).

    The data may be a sparse matrix. With `missing=True`, NaN marks a missing value.

    >>> lhx.fit(lhx.Bernoulli(), None, [[1, 0], [1, 1], [0, 0], [1, 0]]).params.prob.tolist()
    [0.75, 0.25]
    """

    family = BINOMIAL
    ranges: ClassVar[Mapping[str, Constraint]] = {"prob": interval(0, 1)}
    takes_sparse: ClassVar[bool] = True
    allowed: ClassVar[Allowed] = Allowed(
        lambda x: (x == 0) | (x == 1),
        "only 0 and 1 for Bernoulli",
        "For presence, pass X > 0; for counts, use Multinomial.",
    )

    def parameters(self, params: Tree) -> tuple[Parameter, ...]:
        return (Parameter(UP_TO_THE_EDGE, params.prob),)

    def log_prob(self, params: Tree, x: Matrix, absent: Matrix | None) -> Array:
        """(n, K) log-densities, summed over the columns by matrix products, which keep sparse data sparse."""
        log_zero, log_one = (self.family.log_density(xp.asarray(y, x.dtype), *self.parameters(params)) for y in (0, 1))
        return count_logs(x, log_one) + count_logs(_not_zero(x, absent), log_zero, product_outside)

    def summarise(self, x: Matrix, absent: Matrix | None, groups: Groups) -> Counts:
        # Counting the zeros too makes a column of ones give exactly 1.
        zeros = groups.sums_outside(_not_zero(x, absent))
        return Counts(xp.stack([groups.sums(x), zeros], axis=-1), xp.zeros((), x.dtype))

    def log_total_change(self, params: Tree, statistics: Counts, direction: Tree) -> tuple[Tree, Tree]:
        moves = xp.stack([direction.prob, -direction.prob], axis=-1)
        slope, change = total_logs_change(statistics.outcomes, self._complete(params.prob), moves)
        return TableParams(slope[..., 0] - slope[..., 1]), TableParams(change[..., 0] - change[..., 1])

    def natural(self, params: Tree) -> Natural:
        log_zero = xp.log1p(-params.prob)
        return Natural(xp.log(params.prob) - log_zero, xp.sum(log_zero, axis=1))

    def add_counts(self, statistics: Counts, counts: Tree) -> Counts:
        return statistics._replace(outcomes=statistics.outcomes + counts.prob[..., None])

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        return jax.random.bernoulli(key, params.prob[labels]).astype(int)

    def _complete(self, prob: Array) -> Array:
        return xp.stack([prob, 1 - prob], axis=-1)

    def _parameter(self, table: Array) -> Array:
        return table[..., 0]


def _not_zero(x: Matrix, absent: Matrix | None) -> Matrix:
    """1 in each cell that is not an observed 0."""
    return x if absent is None else entrywise(xp.add, x, absent)
