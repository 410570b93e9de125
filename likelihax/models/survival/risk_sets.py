"""Sums over risk sets, in one sweep from the last time to the first. No risk set is ever listed."""

import functools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.densities.censoring import Censored
from likelihax.models.survival.efron import efron_means
from likelihax.support.execution.control import is_on_host, may_hold, xp
from likelihax.support.execution.cores import one_blas_thread
from likelihax.support.numerics.linalg import epsilon, matmul
from likelihax.support.numerics.running import remaining_sum, running_max, running_sum
from likelihax.support.trees import replaced


def are_events(y: Censored) -> Array:
    """A mask of the rows whose time is observed, and not censored."""
    return replaced(y, y=y.y * 1.0).range(discrete=False)[0]


class RiskSets(NamedTuple):
    """The rows, sorted so that every sum over a risk set is a running sum. It does not depend on the coefficients.

    A row has a slot at its exit time, where it joins the sweep. With late entry it has another, where it leaves. Slots
    are sorted by stratum, and then from the last time to the first. What belongs to a time, such as its number of
    events, is held in that time's last slot.
    """

    x: Array  # (columns, slots)
    offset: Array
    time: Array
    stratum: Array  # numbered from 0
    is_event: Array  # 1 or 0
    sign: Array  # −1 for an entry
    weights: Array  # with that sign
    is_tied: Array  # 1 where the slot before has the same time
    last: Array  # the last slot that has the same time
    n_events: Array  # at the time, with their weights
    n_terms: Array  # in Efron's rule at the time; at least 1
    places: Array  # (1 or 2, n): each row's slots

    @classmethod
    def of(cls, x: Any, y: Censored, strata: Any, offset: Any, weights: Any) -> "RiskSets":
        """The risk sets of rows x, which are (n, columns). `strata` and `offset` may be None."""

        def used(values: Any) -> Array:
            return xp.where(weights == 0, 0, values).astype(x.dtype)

        count, ends = len(weights), [y.y] if y.entry is None else [y.y, y.entry]
        time = xp.concatenate([xp.asarray(end, x.dtype) for end in ends])
        strata = xp.tile(xp.zeros(count, np.int32) if strata is None else xp.asarray(strata), len(ends))
        order = xp.lexsort((-time, strata))
        rows, time, strata, slots = order % count, time[order], strata[order], xp.arange(len(order), dtype=np.int32)
        starts_stratum = strata != xp.roll(strata, 1)
        is_tied = ~starts_stratum & (time == xp.roll(time, 1)) & (slots > 0)
        is_last = ~xp.roll(is_tied, -1)
        sign, is_tied = xp.where(order < count, 1, -1).astype(x.dtype), is_tied.astype(x.dtype)
        # 0, or NaN where a field is missing, so that such a row makes the likelihood NaN.
        gaps = 0 * sum(xp.asarray(field, x.dtype) for field in (y.y, y.above, y.entry) if field is not None)
        is_event, signed = used(are_events(y) + gaps)[rows] * (sign > 0), weights[rows] * sign
        n_events, n_rows = running_sum(is_tied, xp.stack([is_event * signed, is_event])) * is_last
        # Whole weights stand for repeated rows, each of which is a term. Otherwise a row is one term.
        n_terms = xp.maximum(xp.where(xp.all(weights == xp.floor(weights)), xp.stop_gradient(n_events), n_rows), 1)
        return cls(
            x=xp.take(xp.where(weights[:, None] == 0, 0, x).T, rows, axis=1),
            offset=used(0 if offset is None else offset)[rows],
            time=time,
            stratum=xp.cumsum(starts_stratum & (slots > 0), dtype=np.int32),
            is_event=is_event,
            sign=sign,
            weights=signed,
            is_tied=is_tied,
            last=-running_max(xp.where(is_last, -slots, -len(slots))[::-1])[::-1],
            n_events=n_events,
            n_terms=n_terms,
            places=xp.put(slots, order, slots).reshape(len(ends), count),
        )

    @property
    def continues(self) -> Array:
        """Whether the slot before is of the same stratum."""
        return xp.diff(self.stratum, prepend=-1) == 0

    def centred(self) -> "RiskSets":
        """The same with centred columns, which changes no likelihood.

        Each stratum's first row is subtracted first, so a column that is constant within strata becomes exactly 0.
        """
        is_used, slots = self.weights != 0, xp.arange(len(self.time))
        latest = running_max(xp.where(is_used, slots, -1))
        before = xp.where(slots > 0, xp.roll(latest, 1), -1)
        is_first = is_used & ((before < 0) | (self.stratum[before] != self.stratum))
        x = xp.where(is_used, self.x - xp.take(self.x, running_max(xp.where(is_first, slots, 0)), axis=1), 0)
        return self._replace(x=x - xp.sum(x, axis=1, keepdims=True) / xp.maximum(xp.sum(is_used, dtype=x.dtype), 1))

    def lifted(self, values: Array) -> tuple[Array, Array]:
        """The values, raised in each stratum so that no running maximum passes to the next; and by how much."""
        low, high = xp.min(values, axis=-1, keepdims=True), xp.max(values, axis=-1, keepdims=True)
        lift = 2 * (high - low) * self.stratum.astype(values.dtype)
        return xp.where(self.weights == 0, low, values) + lift, lift

    def by_row(self, values: Array) -> Array:
        """The sum over each row's slots."""
        return xp.sum(values[..., self.places], axis=-2)


class Sweep:
    """The sums over the risk sets at some coefficients, and the likelihood and derivatives that follow from them.

    Risks are relative to the largest so far, and hazards are scaled inversely, so that none overflows.

    Attributes:
        level: The largest linear predictor η so far in the slot's stratum.
        risk: exp(η − level).
        carry: The factor that takes a running sum from the level of the slot before to this one's; 0 in a new stratum.
        total: The risk set's total risk, at a time with events.
        of_events: The total risk of that time's events.
        log_mean, first, second: Efron's means of log y, 1/y and 1/y². Without ties to split they are 0, 1 and 1.
    """

    def __init__(self, sets: RiskSets, coef: Any, is_efron: bool) -> None:
        self.sets, eta, self.has_events = sets, matmul(coef, sets.x) + sets.offset, sets.n_events > 0
        lifted, lift = sets.lifted(xp.stop_gradient(eta))
        self.level = (running_max(lifted) - lift)[sets.last]
        self.log_risk = xp.where(sets.weights == 0, 0, eta - self.level)
        self.risk = xp.exp(self.log_risk)
        self.carry = xp.exp(xp.where(sets.continues, xp.roll(self.level, 1) - self.level, -np.inf))
        total = running_sum(self.carry, sets.weights * self.risk)
        if len(sets.places) > 1:  # Subtracting the rows that have left may cancel all the digits of a total.
            passed = running_sum(self.carry, xp.abs(sets.weights) * self.risk)
            total = xp.where(total > epsilon(eta) ** 0.75 * passed, total, np.nan)
        self.total = xp.where(self.has_events, total, 1)
        self.splits_ties = is_efron and may_hold(sets.n_terms > 1)
        self.log_mean, self.first, self.second = 0 * self.total, 1 + 0 * self.total, 1 + 0 * self.total
        self.of_events = xp.ones_like(total)
        self.times: Any = np.flatnonzero(self.has_events) if is_on_host() else slice(None)  # the slots that matter
        if self.splits_ties:
            of_events = running_sum(sets.is_tied, sets.is_event * sets.weights * self.risk)
            is_seen = self.has_events & (of_events > np.finfo(eta.dtype).tiny ** 0.25)
            self.of_events = xp.where(is_seen, of_events, 1)
            means = efron_means(xp.where(is_seen, of_events / self.total, 0)[self.times], sets.n_terms[self.times])
            self.log_mean, self.first, self.second = (
                xp.where(is_seen, xp.put(alone, self.times, mean), alone)
                for mean, alone in zip(means, (self.log_mean, self.first, self.second), strict=True)
            )

    def exposure(self, hazards: Array, spared: Array) -> Array:
        """Each slot's risk times the sum of `hazards` up to its time, of which a tied event is `spared` some."""
        sets = self.sets
        spared_part = (
            sets.is_event * (sets.n_events * spared / self.of_events)[..., sets.last] if self.splits_ties else 0
        )
        return self.risk * (self.cumulative(hazards) - spared_part)

    def cumulative(self, hazards: Array) -> Array:
        """At each slot, the sum over the times up to its own of `hazards` times Breslow's increment, events/total."""
        return remaining_sum(self.carry, self.sets.n_events / self.total * hazards)

    @functools.cached_property
    def expected(self) -> Array:
        """Each slot's expected number of events: its risk times the cumulative hazard."""
        return self.exposure(self.first, self.first - 1)

    def terms(self) -> Array:
        """Each row's partial likelihood plus its martingale residual.

        The residuals add up to 0. With them, a term's gradient is the row's score residual, as a sandwich needs.
        """
        sets = self.sets
        partial = sets.is_event * (self.log_risk - (xp.log(self.total) + self.log_mean)[sets.last])
        return sets.by_row(partial + sets.sign * (sets.is_event - self.expected))

    def gradient(self) -> Array:
        """The gradient of the log partial likelihood in the coefficients."""
        return matmul(self.sets.x, self.sets.weights * (self.sets.is_event - self.expected))

    def means(self, slots: Any = slice(None)) -> tuple[Array, Any]:
        """At each time: the risk set's mean of the columns, and by how much that exceeds the tied events' mean."""
        sets, weighted = self.sets, self.sets.x * (self.sets.weights * self.risk)
        mean = running_sum(self.carry, weighted)[:, slots] / self.total[slots]
        if not self.splits_ties:
            return mean, 0
        return mean, mean - running_sum(sets.is_tied, weighted * sets.is_event)[:, slots] / self.of_events[slots]

    def information(self, factors: Any = 1, diagonal: bool = False) -> Array:
        """The sum over the events of the columns' covariance in the risk set, times `factors` for each time."""

        def products(x: Array, weights: Array) -> Array:
            return xp.sum(x * x * weights, axis=1) if diagonal else matmul(x * weights, x.T)

        sets, times = self.sets, self.times
        mean, gap = self.means(times)
        expected = self.exposure(factors * self.first, factors * (self.first - 1))
        counts, first, second = (factors * sets.n_events)[times], self.first[times], self.second[times]
        mean = mean + (first - 1) * gap
        with one_blas_thread():  # On so thin a product, threads mostly wait for each other.
            total = products(sets.x, sets.weights * expected) - products(mean, counts)
            return total - products(gap, counts * (second - first**2)) if self.splits_ties else total

    def derivatives(self) -> tuple[Array, Array]:
        """The gradient and the information, with zeros for any column whose variance in the risk sets is rounding.

        That variance is a difference, and its noise would pass for the curvature of a maximum.
        """
        information, sets = self.information(), self.sets
        squares = xp.einsum("js,js,s->j", sets.x, sets.x, xp.abs(sets.weights * self.expected))
        varies = ~(xp.diagonal(information) <= epsilon(squares) ** 0.75 * squares)
        return xp.where(varies, self.gradient(), 0), xp.where(varies & varies[:, None], information, 0)

    def schoenfeld_residuals(self) -> Array:
        """(columns, slots): Schoenfeld's residuals, which are an event's columns less their mean in its risk set."""
        mean, gap = self.means()
        return self.sets.is_event * (self.sets.x - (mean + (self.first - 1) * gap)[:, self.sets.last])

    def moments(self) -> tuple[Array, Array]:
        """The two arguments of `exposure` that weigh each time's hazard by its risk set's mean of the columns."""
        (mean, gap), first, second = self.means(), self.first, self.second
        return first * mean + (second - first) * gap, (first - 1) * mean + (second - 2 * first + 1) * gap

    def score_residuals(self) -> Array:
        """(n, columns): each row's contribution to the gradient, for a weight of 1."""
        sets = self.sets
        return sets.by_row(
            self.schoenfeld_residuals() - sets.sign * (sets.x * self.expected - self.exposure(*self.moments()))
        ).T
