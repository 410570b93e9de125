"""A family: a distribution of one number, written once, elementwise. Regressions and densities are both built on it."""

import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.support.execution.control import loop, xp
from likelihax.support.inputs.values import FINITE, Allowed
from likelihax.support.numerics.incomplete import Tails
from likelihax.support.numerics.links import IDENTITY, LINKS, LOG, Parameter


class Response(NamedTuple):
    """The response, with the functions of it alone that a kernel needs, so that a fit computes them once."""

    y: Array
    trials: Any  # 1 but in a binomial
    log_y: Array  # 0 where y is not positive
    constant: Any  # the part of the log-density that has no parameter


class Jet(NamedTuple):
    """Each row's slopes in the parameters, on the scales of their links, and its negated second derivatives."""

    slopes: list[Array]
    curvatures: list[list[Array]]


class Limit(NamedTuple):
    """An end of a parameter's range at which the family becomes a simpler one."""

    side: int  # −1 or 1
    meaning: str


class Family:
    """A distribution of one number. A subclass needs `links` and `kernel`, and each other method adds a feature.

    Parameters come in the order of `links`, and broadcast against y.
    """

    links: Mapping[str, str]  # each parameter's name, and that of its default link
    support: Allowed = FINITE
    ends: tuple[float, float] = (-math.inf, math.inf)  # of the support
    discrete: bool = False
    has_trials: bool = False
    limits: Mapping[str, Limit] = MappingProxyType({})
    rises: bool = True  # whether the distribution moves up with its first parameter, without end

    def kernel(self, response: Response, *parameters: Any) -> Array:
        """The log-density, less its constant."""
        raise NotImplementedError

    def constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        """The part of the log-density that has no parameter."""
        return 0

    def inner_tails(self, response: Response, *parameters: Any) -> Tails:
        """`tails`, for a y that has some of the distribution above it, and some at or below it."""
        raise NotImplementedError

    def mean(self, *parameters: Any, trials: Any = 1) -> Array:
        return parameters[0].value

    def variance(self, *parameters: Parameter, trials: Any = 1) -> Array:
        raise NotImplementedError

    def sample(self, key: Array, *values: Any, trials: Any = 1) -> Array:
        """Random draws, given the parameters in natural units. By default it inverts the distribution function."""
        shape = np.broadcast_shapes(*map(np.shape, values))
        uniforms = jax.random.uniform(key, shape, values[0].dtype, minval=np.finfo(values[0].dtype).eps / 4)
        return self.quantile(uniforms, *held(values), trials=trials)

    def start(self, y: Array, shares: Array) -> list[Array]:
        """Constant parameters, strictly inside their ranges, that suit these rows. `shares` sum to 1."""
        first = shares @ self.rough_first(self.response(y))
        return [first, *self.rough_others(y, first + 0 * y, shares)]

    def rough_first(self, response: Response) -> Array:
        """The first parameter as each row alone would have it, moved off the edge of its range."""
        return response.y

    def rough_others(self, y: Array, first: Array, shares: Array) -> list[Array]:
        """Moment estimates of the other parameters, given each row's first parameter."""
        return []

    def jet(self, response: Response, *parameters: Parameter) -> Jet | None:
        """Each row's derivatives if they are written out for these links, else None. Automatic ones compile slowly."""
        are_default = [parameter.link for parameter in parameters] == [LINKS[name] for name in self.links.values()]
        return self.written_jet(response, *parameters) if are_default else None

    def written_jet(self, response: Response, *parameters: Any) -> Jet | None:
        """Each row's derivatives under the default links, or None if they are not written out."""
        return None

    @property
    def quasi(self) -> "Family | None":
        """The same kernel for responses that are not whole, if its estimates of the mean then still hold."""
        return None

    def inner_value(self) -> Any:
        """A y inside the support, which stands in for values that are not used so that nothing becomes NaN."""
        low, high = self.ends
        if self.has_trials and low == 0:
            return 0
        if low < 1 < high:
            return 1
        inside = (low + high) / 2 if high - low < np.inf else low + 1 if low >= 1 else high - 1
        return math.floor(inside) if self.discrete else inside

    def tails(self, y: Array, *parameters: Parameter, trials: Any = 1) -> Tails:
        """log P(Y ≤ y) and log P(Y > y), for any y."""
        low, high = self.ends
        y = xp.floor(y) if self.discrete else y
        under = y < low if self.discrete else y <= low
        over = y >= (xp.minimum(trials, high) if self.has_trials else high)
        inner = self.response(
            xp.where(under | over, self.inner_value(), y), xp.maximum(trials, 1) if self.has_trials else 1
        )
        below, above = self.inner_tails(inner, *parameters)
        return xp.where(under, -np.inf, xp.where(over, 0, below)), xp.where(over, -np.inf, xp.where(under, 0, above))

    def quantile(self, q: Array, *parameters: Parameter, trials: Any = 1) -> Array:
        """The least y with P(Y ≤ y) ≥ q, by bisection on the floats in their order."""
        q = xp.broadcast_arrays(q, trials, *(parameter.eta for parameter in parameters))[0]
        integer = np.dtype(f"int{8 * q.dtype.itemsize}")
        # Nearly half of the floats lie between −1 and 1, so counts are searched from 1 up.
        shift = 2 if self.discrete and self.ends[0] >= 0 else 0

        def as_rank(y: Array) -> Array:
            """The position of y among the floats: its bits as an integer, with its sign."""
            y = xp.stop_gradient(xp.broadcast_to(y + shift, q.shape).astype(q.dtype))
            return xp.where(y < 0, -1, 1).astype(integer) * xp.abs(y).view(integer)

        def as_float(rank: Array) -> Array:
            return xp.where(rank < 0, -1, 1) * xp.abs(rank).view(q.dtype) - shift

        def is_unfinished(ends: tuple[Array, Array]) -> Array:
            low, high = map(as_float, ends)
            return xp.any((ends[0] < ends[1] - 1) & ((xp.floor(high) - xp.floor(low) > 1) | (not self.discrete)))

        def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] >> 1) + (ends[1] >> 1) + (ends[0] & ends[1] & 1)
            below, above = self.tails(as_float(middle), *parameters, trials=trials)
            slack = 8 * np.finfo(q.dtype).eps * self.discrete  # A q that was computed as P(Y ≤ y) gives y.
            reached = xp.where(q < 0.5, below >= xp.log(q) * (1 + slack), above <= xp.log1p(-q) * (1 - slack))
            reached &= below > -np.inf
            return xp.where(reached, ends[0], middle), xp.where(reached, middle, ends[1])

        low, high = self.bracket(q, *parameters, trials=trials)
        ends = as_rank(xp.fmax(low, -1 if shift else -np.inf)), as_rank(xp.fmin(high, np.inf))
        found = as_float(loop(is_unfinished, halve, ends)[1])
        found = xp.where(q == 0, self.ends[0], xp.floor(found) if self.discrete else found)
        is_valid = (q >= 0) & (q <= 1) & ~xp.isnan(sum(parameter.eta for parameter in parameters))
        return xp.where(is_valid, found, np.nan).astype(q.dtype)

    def bracket(self, q: Array, *parameters: Parameter, trials: Any = 1) -> tuple[Any, Any]:
        """Where the search for the quantile q starts: a y below it, and one that is not."""
        return -np.inf, np.inf

    def offers(self, function: str) -> bool:
        """Whether it has "tails", a "mean" or a "variance"."""
        return True

    def log_probability(self, y: Array, *parameters: Parameter, trials: Any = 1) -> Array:
        """`log_density` for any y: it is −∞ outside the support."""
        inside = self.support.contains(y) & ((y <= trials) | (not self.has_trials))
        logs = self.log_density(xp.where(inside, y, self.inner_value()), *parameters, trials=trials)
        return xp.where(inside, logs, xp.where(xp.isnan(y), y, -np.inf))

    def response(self, y: Array, trials: Any = 1) -> Response:
        log_y = xp.log(xp.where(y > 0, y, 1))
        return Response(y, trials, log_y, self.constant(y, trials, log_y))

    def log_density(self, y: Array, *parameters: Parameter, trials: Any = 1) -> Array:
        """log p(y), for a y in the support."""
        response = self.response(y, trials)
        return self.kernel(response, *parameters) + response.constant


def held(values: Iterable[Array]) -> tuple[Parameter, ...]:
    """Values in their natural units, as `Parameter`s with the identity link."""
    return tuple(Parameter(IDENTITY, value) for value in values)


class MeanFamily(Family):
    """What a GLM needs: the first parameter is the mean, and the variance follows from it and a dispersion φ."""

    low: ClassVar[float] = 0  # the range of the mean
    high: ClassVar[float] = math.inf
    ends = (0.0, math.inf)
    dispersion_power: ClassVar[int] = 1  # φ is this power of the second parameter

    @property
    def is_scaled(self) -> bool:
        """Whether it has a dispersion that only multiplies the variance."""
        return self.has_dispersion and not self.discrete

    def variance_at(self, mean: Array, dispersion: Any) -> Array:
        """The variance of one trial with this mean and dispersion."""
        raise NotImplementedError

    def variance(self, *parameters: Parameter, trials: Any = 1) -> Array:
        return trials * self.variance_at(parameters[0].value, parameters[-1].value ** self.dispersion_power)

    def bracket(self, q: Array, *parameters: Parameter, trials: Any = 1) -> tuple[Any, Any]:
        """Bounds on the quantile from the mean and the variance, by Cantelli's inequality."""
        mean, variance = self.mean(*parameters, trials=trials), self.variance(*parameters, trials=trials)
        return mean - xp.sqrt(variance / q) - 1, mean + xp.sqrt(variance / (1 - q)) + 1

    def information(self, *parameters: Parameter, trials: Any = 1) -> Array:
        """Each row's expected information about the linear predictor η of its mean: a GLM's working weight."""
        slope, variance = parameters[0].link.slope(parameters[0].eta), self.variance(*parameters)
        return xp.where(variance > 0, trials * slope * (slope / variance), 0)

    @property
    def has_dispersion(self) -> bool:
        return len(self.links) > 1

    @property
    def means(self) -> Allowed:
        """The values that the mean may take."""
        return Allowed(
            lambda mean: (mean >= self.low) & (mean <= self.high) & (abs(mean) < math.inf),
            f"values from {self.low:g} to {self.high:g}",
            f'link="{self.links["mean"]}" keeps it there.',
        )

    def rough_others(self, y: Array, first: Array, shares: Array) -> list[Array]:
        return [self.rough_dispersion(y, first, shares) ** (1 / self.dispersion_power)] if self.has_dispersion else []

    def rough_dispersion(self, y: Array, mean: Array, shares: Array) -> Array:
        """A moment estimate of φ that is always above 0. `shares` are weights that sum to 1."""
        estimate = shares @ ((y - mean) ** 2 / self.variance_at(mean, 1))
        rounding = shares @ ((np.finfo(y.dtype).eps ** 0.75 * mean) ** 2 / self.variance_at(mean, 1))
        return xp.where(estimate + rounding == 0, 1, estimate + rounding)

    def deviance(self, response: Response, mean: Parameter, *others: Parameter) -> Array:
        """Each row's 2φ·(saturated log-likelihood − log-likelihood), which does not depend on φ."""
        return self.scaled_deviance(response, mean, *(Parameter(LOG, xp.zeros_like(other.eta)) for other in others))

    def scaled_deviance(self, response: Response, mean: Parameter, *others: Parameter) -> Array:
        """Each row's 2·(saturated log-likelihood − log-likelihood), at the given dispersion."""
        saturated = Parameter(IDENTITY, response.y / xp.maximum(response.trials, 1))
        return 2 * (self.kernel(response, saturated, *others) - self.kernel(response, mean, *others))
