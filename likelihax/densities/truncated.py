"""A family, given that y lies between two ends."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from likelihax.densities.family import Family, Response
from likelihax.densities.zeros import Wrapped
from likelihax.support.execution.control import count_up, loop, xp
from likelihax.support.inputs.values import Allowed
from likelihax.support.numerics.incomplete import Tails, log_between, with_other_tail
from likelihax.support.numerics.links import Parameter
from likelihax.support.trees import node, static

_MOST_TERMS = 10**6  # of a discrete family's moment, which is NaN if it needs more
_NODES, _SPACING = 49, 1 / 8  # of the tanh-sinh rule


@node
class Truncated(Wrapped):
    """The base's density over the probability that it gives to the range between `ends`."""

    base: Family
    ends: tuple[float, float] = static()  # both are included

    @property
    def support(self) -> Allowed:  # type: ignore[override]
        of_base, (low, high) = self.base.support, self.ends
        return Allowed(
            lambda y: of_base.contains(y) & (y >= low) & (y <= high),
            f"{of_base.description}, from {low:g} to {high:g}",
            "Drop that row, or widen the truncation.",
        )

    def _cuts(self, trials: Any, *parameters: Parameter) -> tuple[Tails, Tails]:
        """The base's tails just under the lower end, and at the upper one."""
        zero, (low, high) = xp.zeros_like(parameters[0].eta), self.ends
        at_minus_infinity = zero - np.inf, zero
        under = low - 1 if self.discrete else low if low != 0 else -np.finfo(zero.dtype).tiny  # 0 may be an atom.
        lower = (
            self.base.tails(zero + under, *parameters, trials=trials) if low > self.base.ends[0] else at_minus_infinity
        )
        return lower, self.base.tails(
            zero + high, *parameters, trials=trials
        ) if high < math.inf else at_minus_infinity[::-1]

    def kernel(self, response: Response, *parameters: Parameter) -> Array:
        return self.base.kernel(response, *parameters) - log_between(*self._cuts(response.trials, *parameters))

    def inner_tails(self, response: Response, *parameters: Parameter) -> Tails:
        lower, upper = self._cuts(response.trials, *parameters)
        here, mass = self.base.tails(response.y, *parameters, trials=response.trials), log_between(lower, upper)
        below, above = log_between(lower, here) - mass, log_between(here, upper) - mass
        return with_other_tail(xp.minimum(below, above), below < above)

    def mean(self, *parameters: Parameter, trials: Any = 1) -> Array:
        return self._moment(lambda y: y, self.base.mean, trials, parameters)

    def variance(self, *parameters: Parameter, trials: Any = 1) -> Array:
        mean = self.mean(*parameters, trials=trials)
        return self._moment(lambda y: (y - mean) ** 2, self.base.variance, trials, parameters)

    def _moment(self, function: Callable[[Array], Array], of_base: Any, trials: Any, parameters: Any) -> Array:
        """The mean of function(Y). With an open end, a moment that the base lacks is infinite or NaN here too."""
        found = (self._summed if self.discrete else self._integrated)(function, trials, *parameters)
        if math.isfinite(self.ends[1] - self.ends[0]):
            return found
        whole = of_base(*parameters, trials=trials)
        return xp.where(xp.isfinite(whole), found, whole)

    def _summed(self, function: Callable[[Array], Array], trials: Any, *parameters: Parameter) -> Array:
        """The mean of function(Y), summed over the whole numbers between the quantiles ε and 1 − ε."""
        eps = np.finfo(parameters[0].eta.dtype).eps
        first, last = (self.quantile(xp.asarray(q, eps.dtype), *parameters, trials=trials) for q in (eps, 1 - eps))
        mass = log_between(*self._cuts(trials, *parameters))

        def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
            step, total = state
            y = xp.minimum(first + step, last)
            term = function(y) * xp.exp(self.base.log_density(y, *parameters, trials=trials) - mass)
            return step + 1, total + xp.where(first + step <= last, term, 0)

        widest = xp.max(xp.where(last - first < _MOST_TERMS, last - first, 0), initial=0)
        total = loop(lambda state: state[0] <= widest, add, (xp.zeros((), first.dtype), xp.zeros_like(first)))[1]
        return xp.where(last - first < _MOST_TERMS, total, np.nan)

    def _integrated(self, function: Callable[[Array], Array], trials: Any, *parameters: Parameter) -> Array:
        """The mean of function(Y), integrated over the quantiles by the tanh-sinh rule."""
        dtype = parameters[0].eta.dtype

        def add(number: Any, total: Array) -> Array:
            t = xp.asarray((number - _NODES // 2) * _SPACING, dtype)
            odds = math.pi * xp.sinh(t)
            weight = _SPACING * math.pi * xp.cosh(t) * xp.sigmoid(odds) * xp.sigmoid(-odds)
            q = xp.minimum(xp.sigmoid(odds), 1 - np.finfo(dtype).eps)
            return total + weight * function(self.quantile(q, *parameters))

        return count_up(_NODES, add, xp.zeros_like(sum(parameter.eta for parameter in parameters)))
