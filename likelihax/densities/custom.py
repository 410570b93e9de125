"""A family from the user's elementwise functions."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array

from likelihax.densities.family import Family, Response, held
from likelihax.densities.groups import weighted_quantiles
from likelihax.support.execution.control import each, xp
from likelihax.support.inputs.values import Allowed
from likelihax.support.numerics.incomplete import Tails
from likelihax.support.numerics.links import LINKS, Link, Parameter
from likelihax.support.numerics.special import log1mexp
from likelihax.support.trees import node, static

_MOST_STARTS = 1024  # combinations of guesses that `start` compares


@node
class CustomFamily(Family):
    """What `lhx.family` makes of a user's log-density."""

    functions: dict[str, Callable[..., Array]]  # "log_density", and any that `lhx.family` was given beside it
    pairs: tuple[tuple[str, str], ...] = static()  # each parameter's name, and that of its link
    ends: tuple[float, float] = static()
    discrete: bool = static()

    rises = False

    @property
    def links(self) -> Mapping[str, str]:  # type: ignore[override]
        return dict(self.pairs)

    @property
    def support(self) -> Allowed:  # type: ignore[override]
        (low, high), kind = self.ends, "whole numbers" if self.discrete else "values"
        return Allowed(
            lambda y: (y >= low) & (y <= high) & (abs(y) < np.inf) & ((y.round() == y) | (not self.discrete)),
            f"{kind} from {low:g} to {high:g}",
            "Correct it, or change the family's support.",
        )

    def offers(self, function: str) -> bool:
        return bool(self.functions.keys() & ({"logcdf", "logsf"} if function == "tails" else {function}))

    def _call(self, name: str, parameters: tuple[Parameter, ...], *first: Array) -> Array:
        """The user's function of this name, given `first` by position and the parameters by name, all in one shape."""
        if name not in self.functions:
            raise ValueError(f"This needs the family's {name}. Give lhx.family a function as {name}=.")
        arrays = xp.broadcast_arrays(*first, *(parameter.value for parameter in parameters))
        result = self.functions[name](*arrays[: len(first)], **dict(zip(self.links, arrays[len(first) :], strict=True)))
        if np.shape(result) != arrays[0].shape:
            raise ValueError(
                f"A family's {name.replace('_', '-')} must be elementwise: one term for each y. Do not sum it."
            )
        return result

    def kernel(self, response: Response, *parameters: Parameter) -> Array:
        return self._call("log_density", parameters, response.y)

    def inner_tails(self, response: Response, *parameters: Parameter) -> Tails:
        names = [name for name in ("logcdf", "logsf") if name in self.functions] or ["logcdf"]
        given = [self._call(name, parameters, response.y) for name in names]
        tails = given[0], given[1] if len(given) == 2 else log1mexp(given[0])
        return tails if names[0] == "logcdf" else tails[::-1]

    def quantile(self, q: Array, *parameters: Parameter, trials: Any = 1) -> Array:
        return (
            self._call("quantile", parameters, q) if "quantile" in self.functions else super().quantile(q, *parameters)
        )

    def mean(self, *parameters: Parameter, trials: Any = 1) -> Array:
        return self._call("mean", parameters)

    def variance(self, *parameters: Parameter, trials: Any = 1) -> Array:
        return self._call("variance", parameters)

    def sample(self, key: Array, *values: Array, trials: Any = 1) -> Array:
        if "sample" in self.functions:
            return self.functions["sample"](key, **dict(zip(self.links, values, strict=True)))
        if not self.functions.keys() & {"quantile", "logcdf", "logsf"}:
            raise ValueError("This family cannot be sampled. Give lhx.family a function as sample=.")
        return super().sample(key, *values)

    def start(self, y: Array, shares: Array) -> list[Array]:
        """The likeliest combination of guesses in the data's own units, since nothing says what each parameter is."""
        y = weighted_quantiles(y, shares)
        per_parameter = max(2, int(_MOST_STARTS ** (1 / len(self.pairs))))
        guesses = [xp.stack(_guesses(LINKS[link], y)[:per_parameter]) for _, link in self.pairs]
        choices = np.array(list(itertools.product(*(range(len(values)) for values in guesses))))
        starts = [values[chosen] for values, chosen in zip(guesses, choices.T, strict=True)]
        logliks = each(lambda start: xp.sum(self.log_density(y, *held(start))), starts)
        best = xp.argmax(xp.where(xp.isfinite(logliks), logliks, -np.inf))
        return [values[best] for values in starts]


def _guesses(link: Link, y: Array) -> list[Array]:
    """Plausible values for a parameter with this link, from the mean and standard deviation of y; the best first."""
    centre, sd = xp.mean(y), xp.std(y)
    size, sd, one = xp.where(centre == 0, 1, xp.abs(centre)), xp.where(sd > 0, sd, 1), xp.ones_like(sd)
    if link.high == 1:
        return [one / 2, xp.clip(centre, 0.01, 0.99), 1 / (1 + size)]
    return (
        [sd, one, size, 1 / size, sd**2]
        if link.low == 0 or link is LINKS["inverse"]
        else [centre, 0 * one, one, xp.log(size)]
    )
