"""A density from one elementwise function."""

import collections
import functools
import itertools
import keyword
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.densities.base import Density
from likelihax.densities.elementwise import Elementwise
from likelihax.densities.family import Family, Response
from likelihax.densities.groups import Groups, observed
from likelihax.densities.links import IDENTITY, LINKS, Link, Parameter
from likelihax.engine.parameters.constraints import Constraint, interval
from likelihax.support.arrays import one_of
from likelihax.support.control import each, xp
from likelihax.support.trees import Tree, callable_tree, node, static
from likelihax.support.values import Allowed

_QUANTILES = 32
_MOST_STARTS = 1024


class Quantiles(NamedTuple):
    """Enough of each class's values to choose a start from."""

    seen: Array  # (K, d)
    values: Array  # (quantiles, K, d)

    def merged(self, other: "Quantiles") -> "Quantiles":
        return Quantiles(self.seen + other.seen, xp.where(self.seen >= other.seen, self.values, other.values))


@node
class CustomFamily(Family):
    function: Callable[..., Array]
    sampler: Callable[..., Array] | None
    pairs: tuple[tuple[str, str], ...] = static()
    ends: tuple[float, float] = static()
    discrete: bool = static()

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

    def kernel(self, response: Response, *parameters: Parameter) -> Array:
        y, *values = xp.broadcast_arrays(response.y, *(parameter.value for parameter in parameters))
        logs = self.function(y, **dict(zip(self.links, values, strict=True)))
        if np.shape(logs) != y.shape:
            raise ValueError("A family's log-density must be elementwise: one term for each y. Do not sum it.")
        return logs

    def sample(self, key: Array, *values: Array) -> Array:
        if self.sampler is None:
            raise ValueError("This family cannot be sampled. Give lhx.family a function as sample=.")
        return self.sampler(key, **dict(zip(self.links, values, strict=True)))


@functools.cache
def _params_type(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("FamilyParams", names)


@node
class FamilyDensity(Elementwise):
    family: CustomFamily

    @property
    def Params(self) -> Any:  # type: ignore[override]
        return _params_type(tuple(self.family.links))

    @property
    def filler(self) -> float:  # type: ignore[override]
        low, high = self.family.ends
        inside = 1 if low < 1 < high else (low + high) / 2 if high - low < np.inf else low + 1 if low >= 1 else high - 1
        return math.ceil(inside) if self.family.discrete else inside

    @property
    def insufficient(self) -> str:
        return "a family given by its log-density has none"

    def values(self, params: Tree = None) -> Allowed:
        return self.family.support

    def class_constraints(self, class_index: str) -> Mapping[str, Constraint]:
        return {name: interval(LINKS[link].low, LINKS[link].high) for name, link in self.family.pairs}

    def parameters(self, params: Tree) -> tuple[Parameter, ...]:
        return tuple(Parameter(IDENTITY, value) for value in params)

    def summarise(self, x: Array, absent: Array | None, groups: Groups) -> Quantiles:
        x, membership = xp.stop_gradient((x, groups.membership))
        order = xp.argsort(x, axis=0)
        present = xp.take_along_axis(observed(xp.ones_like(x), absent), order, axis=0)
        totals = xp.cumsum(membership[order].swapaxes(1, 2) * present[:, None], axis=0)
        levels = (xp.arange(_QUANTILES, dtype=x.dtype) + 0.5) / _QUANTILES
        ranks = each(lambda level: xp.sum(totals < level * totals[-1], axis=0), levels)
        return Quantiles(totals[-1], xp.take_along_axis(x, order, axis=0)[ranks, xp.arange(x.shape[1])])

    def start(self, statistics: Quantiles) -> Tree:
        """The likeliest combination of guesses in the data's own units, since nothing says what each parameter is."""
        y = statistics.values
        depth = max(2, int(_MOST_STARTS ** (1 / len(self.family.pairs))))
        guesses = [xp.stack(_guesses(LINKS[link], y)[:depth]) for _, link in self.family.pairs]
        choices = np.array(list(itertools.product(*(range(len(own)) for own in guesses))))
        starts = [own[chosen] for own, chosen in zip(guesses, choices.T, strict=True)]
        logliks = each(lambda start: xp.sum(self.family.log_density(y, *self.parameters(start)), axis=0), starts)
        best = xp.argmax(xp.where(xp.isfinite(logliks), logliks, -np.inf), axis=0)
        return self.Params(*(xp.take_along_axis(own, best[None], axis=0)[0] for own in starts))


def _guesses(link: Link, y: Array) -> list[Array]:
    centre, sd = xp.mean(y, axis=0), xp.std(y, axis=0)
    size, sd, one = xp.where(centre == 0, 1, xp.abs(centre)), xp.where(sd > 0, sd, 1), xp.ones_like(sd)
    if link.high == 1:
        return [one / 2, xp.clip(centre, 0.01, 0.99), 1 / (1 + size)]
    return [sd, one, size, 1 / size, sd**2] if link.low == 0 else [centre, 0 * one, one, xp.log(size)]


def family(
    log_density: Callable[..., Array],
    links: Mapping[str, str],
    *,
    support: tuple[float, float] | None = None,
    discrete: bool = False,
    sample: Callable[..., Array] | None = None,
) -> Density:
    """A density of independent columns from one elementwise function: log p(x) = Σⱼ log_density(xⱼ, **parametersⱼ).

    It is a model of its own, and a density for `NaiveBayes`, `Mixture` and `HMM`, with a start in the data's units.

    Args:
        log_density: Takes y, and each parameter by name.
        links: A link for each parameter, which gives its range: "identity", "log" (positive) or "logit" (0 to 1).
        support: The least and the greatest y. A value outside is an error that names its row.
        discrete: Whether y must be a whole number.
        sample: `sample(key, **parameters)`, in the shape of the parameters.

    >>> def gumbel(y, location, scale):
    ...     z = (y - location) / scale
    ...     return -z - jnp.exp(-z) - jnp.log(scale)
    >>> params = lhx.fit(lhx.family(gumbel, {"location": "identity", "scale": "log"}), None, [1200, 1500, 2400]).params
    >>> print(f"{params.location[0]:.1f} {params.scale[0]:.1f}")
    1462.9 376.3
    """
    if not callable(log_density) or not (sample is None or callable(sample)):
        raise ValueError("family takes functions: log_density(y, **parameters), and perhaps sample(key, **parameters).")
    if not isinstance(links, Mapping) or not links:
        raise ValueError('links must give each parameter a link, as in {"location": "identity", "scale": "log"}.')
    for name, link in links.items():
        if not str(name).isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
            raise ValueError(f"links names {name!r}. Name each parameter as log_density does, without a leading _.")
        one_of(f"The link of {name!r}", link, LINKS)
    low, high = (-np.inf, np.inf) if support is None else support if np.shape(support) == (2,) else (0, 0)
    if not low < high:
        raise ValueError(f"support must be a pair (low, high) with low < high, such as (0, math.inf); got {support!r}.")
    functions = callable_tree(log_density), sample and callable_tree(sample)
    return FamilyDensity(CustomFamily(*functions, tuple(links.items()), (float(low), float(high)), bool(discrete)))
