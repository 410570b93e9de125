"""Families that give zero a probability of its own."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.densities.family import Family, Jet, Limit, Response
from likelihax.support.execution.control import xp
from likelihax.support.inputs.values import Allowed
from likelihax.support.numerics.incomplete import Tails, with_other_tail
from likelihax.support.numerics.links import LOGIT, Parameter
from likelihax.support.numerics.special import log1mexp, logistic_parts
from likelihax.support.trees import node

_ALL_ZEROS = 1 - 1e-6  # a share of zeros that is 1 but for rounding


class Wrapped(Family):
    """A family built on another, `base`, to which it defers in all that a subclass does not override."""

    base: Family

    links = property(lambda self: self.base.links)  # type: ignore[assignment]
    limits = property(lambda self: self.base.limits)  # type: ignore[assignment]
    discrete = property(lambda self: self.base.discrete)  # type: ignore[assignment]
    has_trials = property(lambda self: self.base.has_trials)  # type: ignore[assignment]
    rises = False

    def offers(self, function: str) -> bool:
        return self.base.offers(function)

    def response(self, y: Array, trials: Any = 1) -> Response:
        return self.base.response(y, trials)

    def start(self, y: Array, shares: Array) -> list[Array]:
        return self.base.start(y, shares)

    def rough_first(self, response: Response) -> Array:
        return self.base.rough_first(response)

    def rough_others(self, y: Array, first: Array, shares: Array) -> list[Array]:
        return self.base.rough_others(y, first, shares)


def has_zeros(family: Family) -> bool:
    """Whether the family itself gives y = 0 a positive probability."""
    return family.discrete and bool(family.support.contains(np.zeros(())))


@node
class WithoutZero(Wrapped):
    """A discrete family, given that y is not 0. Its density needs no distribution function."""

    base: Family

    @property
    def ends(self) -> tuple[float, float]:  # type: ignore[override]
        return self.base.ends[0] or 1, self.base.ends[1]

    @property
    def support(self) -> Allowed:  # type: ignore[override]
        of_base = self.base.support
        return Allowed(lambda y: of_base.contains(y) & (y != 0), f"{of_base.description}, but not 0", "Drop the zeros.")

    def _log_zero(self, trials: Any, *parameters: Parameter) -> Array:
        """log p(0) under the base."""
        return self.base.log_density(xp.zeros_like(parameters[0].eta), *parameters, trials=trials)

    def kernel(self, response: Response, *parameters: Parameter) -> Array:
        return self.base.kernel(response, *parameters) - log1mexp(self._log_zero(response.trials, *parameters))

    def inner_tails(self, response: Response, *parameters: Parameter) -> Tails:
        y, trials = response[:2]
        tails = self.base.tails(y, *parameters, trials=trials)
        outer_tail = xp.where(y < 0, *tails) - log1mexp(self._log_zero(trials, *parameters))
        return with_other_tail(outer_tail, y < 0)

    def mean(self, *parameters: Parameter, trials: Any = 1) -> Array:
        return self.base.mean(*parameters, trials=trials) / -xp.expm1(self._log_zero(trials, *parameters))

    def variance(self, *parameters: Parameter, trials: Any = 1) -> Array:
        nonzero, mean = -xp.expm1(self._log_zero(trials, *parameters)), self.mean(*parameters, trials=trials)
        return self.base.variance(*parameters, trials=trials) / nonzero - (1 - nonzero) * mean**2

    def jet(self, response: Response, *parameters: Parameter) -> Jet | None:
        at_y = self.base.jet(response, *parameters)
        at_zero = self.base.jet(self.base.response(0 * response.y, response.trials), *parameters)
        if at_y is None or at_zero is None:
            return None
        odds = 1 / xp.expm1(-self._log_zero(response.trials, *parameters))
        slopes, span = [odds * slope for slope in at_zero.slopes], range(len(parameters))
        curvatures = [
            [odds * at_zero.curvatures[i][j] - slopes[i] * (slopes[j] + at_zero.slopes[j]) for j in span] for i in span
        ]
        return jax.tree.map(xp.add, at_y, Jet(slopes, curvatures))


@node
class ZeroInflated(Wrapped):
    """With probability `zero` y is 0, and otherwise it follows the base."""

    base: Family

    @property
    def links(self) -> Mapping[str, str]:  # type: ignore[override]
        return {**self.base.links, "zero": "logit"}

    @property
    def limits(self) -> Mapping[str, Limit]:  # type: ignore[override]
        meaning = "There are no extra zeros." if has_zeros(self.base) else "There are no zeros."
        return {**self.base.limits, "zero": Limit(-1, meaning)}

    @property
    def ends(self) -> tuple[float, float]:  # type: ignore[override]
        return min(self.base.ends[0], 0), max(self.base.ends[1], 0)

    @property
    def support(self) -> Allowed:  # type: ignore[override]
        of_base = self.base.support
        description = of_base.description if has_zeros(self.base) else f"0, or {of_base.description}"
        return of_base._replace(contains=lambda y: of_base.contains(y) | (y == 0), description=description)

    def _for_base(self, y: Array) -> Array:
        """y, with a stand-in for each 0 if the base does not allow one."""
        return y if has_zeros(self.base) else xp.where(y == 0, self.base.inner_value(), y)

    def response(self, y: Array, trials: Any = 1) -> Response:
        """The base's response, but with the true y in place of any stand-in."""
        return self.base.response(self._for_base(y), trials)._replace(y=y)

    def _base_kernel(self, response: Response, *parameters: Parameter) -> Array:
        return self.base.kernel(response._replace(y=self._for_base(response.y)), *parameters)

    def kernel(self, response: Response, *parameters: Parameter) -> Array:
        *base_parameters, zero = parameters
        drawn, extra = zero.log_complement + self._base_kernel(response, *base_parameters), zero.log - response.constant
        return xp.where(response.y == 0, xp.logaddexp(extra, drawn) if has_zeros(self.base) else extra, drawn)

    def tails(self, y: Array, *parameters: Parameter, trials: Any = 1) -> Tails:
        *base_parameters, zero = parameters
        below, above = (zero.log_complement + tail for tail in self.base.tails(y, *base_parameters, trials=trials))
        outer_tail = xp.where(y < 0, below, above)
        tail_with_zero = xp.where(
            outer_tail < -1, log1mexp(xp.minimum(outer_tail, -1)), xp.logaddexp(zero.log, xp.where(y < 0, above, below))
        )
        return xp.where(y < 0, outer_tail, tail_with_zero), xp.where(y < 0, tail_with_zero, outer_tail)

    def mean(self, *parameters: Parameter, trials: Any = 1) -> Array:
        return xp.exp(parameters[-1].log_complement) * self.base.mean(*parameters[:-1], trials=trials)

    def variance(self, *parameters: Parameter, trials: Any = 1) -> Array:
        *base_parameters, zero = parameters
        mean, variance = (
            self.base.mean(*base_parameters, trials=trials),
            self.base.variance(*base_parameters, trials=trials),
        )
        return xp.exp(zero.log_complement) * (variance + zero.value * mean**2)

    def sample(self, key: Array, *values: Any, trials: Any = 1) -> Array:
        base_key, zero_key = jax.random.split(key)
        drawn = self.base.sample(base_key, *values[:-1], trials=trials)
        return xp.where(jax.random.bernoulli(zero_key, values[-1], drawn.shape), 0, drawn)

    def _without_zeros(self, y: Array, shares: Array) -> tuple[Array, Array, Array]:
        """The rows and their shares for the base's start, and a start for `zero`."""
        of_zeros = shares @ (y == 0)
        others = xp.where(of_zeros < _ALL_ZEROS, shares * (y != 0), shares)
        return self._for_base(y), others / xp.sum(others), xp.clip(of_zeros / (1 + has_zeros(self.base)), 0.02, 0.98)

    def start(self, y: Array, shares: Array) -> list[Array]:
        y, shares, zero = self._without_zeros(y, shares)
        return [*self.base.start(y, shares), zero]

    def rough_first(self, response: Response) -> Array:
        """The base's rough first parameter, and NaN at a zero, which says nothing about it."""
        return xp.where(response.y == 0, np.nan, self.base.rough_first(response))

    def rough_others(self, y: Array, first: Array, shares: Array) -> list[Array]:
        y, shares, zero = self._without_zeros(y, shares)
        return [*self.base.rough_others(y, first, shares), zero]

    def jet(self, response: Response, *parameters: Parameter) -> Jet | None:
        *base_parameters, zero = parameters
        base = self.base.jet(response._replace(y=self._for_base(response.y)), *base_parameters)
        if base is None or zero.link is not LOGIT:
            return None
        # The odds that a row is an extra zero, given its y.
        odds = (
            zero.eta - self._base_kernel(response, *base_parameters) - response.constant
            if has_zeros(self.base)
            else np.inf
        )
        odds = xp.where(response.y == 0, odds, xp.full_like(zero.eta, -np.inf))
        (drawn, posterior_variance), extra = logistic_parts(odds), logistic_parts(-odds)[0]
        prior, prior_variance = logistic_parts(-zero.eta)
        span = range(len(base_parameters))
        cross = [posterior_variance * slope for slope in base.slopes]
        rows = [[*(drawn * base.curvatures[i][j] - cross[i] * base.slopes[j] for j in span), cross[i]] for i in span]
        return Jet(
            [*(drawn * slope for slope in base.slopes), extra - prior],
            [*rows, [*cross, prior_variance - posterior_variance]],
        )
