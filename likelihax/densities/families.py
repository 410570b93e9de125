"""The families by name, and the functions that make others."""

import keyword
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array

from likelihax.densities.base import Density
from likelihax.densities.beta import BetaFamily
from likelihax.densities.binomial import BINOMIAL
from likelihax.densities.custom import CustomFamily
from likelihax.densities.exponential import EXPONENTIAL
from likelihax.densities.family import Family, MeanFamily
from likelihax.densities.family_density import FamilyDensity
from likelihax.densities.gamma import GAMMA
from likelihax.densities.gaussian import GAUSSIAN
from likelihax.densities.inverse_gaussian import INVERSE_GAUSSIAN
from likelihax.densities.log_scale import LogLogisticFamily, LognormalFamily, WeibullFamily
from likelihax.densities.negative_binomial import NEGATIVE_BINOMIAL
from likelihax.densities.poisson import POISSON
from likelihax.densities.student_t import StudentFamily
from likelihax.densities.truncated import Truncated
from likelihax.densities.zeros import WithoutZero, ZeroInflated, has_zeros
from likelihax.support.inputs.settings import one_of
from likelihax.support.numerics.links import LINKS
from likelihax.support.trees import callable_tree

GLM_FAMILIES: dict[str, MeanFamily] = {
    "gaussian": GAUSSIAN,
    "binomial": BINOMIAL,
    "poisson": POISSON,
    "gamma": GAMMA,
    "inverse_gaussian": INVERSE_GAUSSIAN,
    "negative_binomial": NEGATIVE_BINOMIAL,
}
FAMILIES: dict[str, Family] = {
    **GLM_FAMILIES,
    "student_t": StudentFamily(),
    "lognormal": LognormalFamily(),
    "weibull": WeibullFamily(),
    "loglogistic": LogLogisticFamily(),
    "exponential": EXPONENTIAL,
    "beta": BetaFamily(),
}

Function = Callable[..., Array]


def as_family(given: Any) -> Family:
    """The `Family` behind a name, or behind a density that has one."""
    if isinstance(given, str):
        return FAMILIES[one_of("family", given, FAMILIES)]
    found = getattr(given, "family", None) if isinstance(given, Density) else given
    if not isinstance(found, Family):
        raise ValueError(f'A family is a name such as "weibull", or what lhx.family returns; got {given!r}.')
    return found


def as_density(given: Any, owner: str) -> Density:
    """The density that a user gave, perhaps by a family's name. `owner` names the model in an error."""
    density = family(given) if isinstance(given, str) else given
    if not isinstance(density, Density):
        raise ValueError(f"{owner} needs a density such as lhx.Bernoulli() or lhx.Gaussian(); got {density!r}.")
    if density.penalty is not None:
        raise ValueError(f"A density's penalty applies only when it is fitted alone. Give it to {owner} instead.")
    return density


def family(
    log_density: Function | str,
    links: Mapping[str, str] | None = None,
    *,
    support: tuple[float, float] | None = None,
    discrete: bool = False,
    sample: Function | None = None,
    logcdf: Function | None = None,
    logsf: Function | None = None,
    quantile: Function | None = None,
    mean: Function | None = None,
    variance: Function | None = None,
) -> FamilyDensity:
    """A distribution of one number, from its name or one elementwise function: log p(y) = log_density(y, **parameters).

    It is a model of independent columns, a family for `Regression`, and a density for `NaiveBayes`, `Mixture` and
    `HMM`, with a start in the data's units.

    Args:
        log_density: Takes y, and each parameter by name. Or the name of a built-in family, with no other argument.
        links: A link for each parameter, which gives its range: "identity", "log" (positive) or "logit" (0 to 1).
        support: The least and the greatest y. A value outside is an error that names its row.
        discrete: Whether y must be a whole number.
        sample: `sample(key, **parameters)`, in the shape of the parameters.
        logcdf: `logcdf(y, **parameters)`. It or `logsf` gives censoring, truncation, quantiles and samples.
        logsf: log P(Y > y). With both, each far tail keeps its digits.
        quantile: `quantile(q, **parameters)`, if there is a quicker way than a search.
        mean: `mean(**parameters)`, which a regression predicts.
        variance: `variance(**parameters)`.

    >>> def gumbel(y, location, scale):
    ...     z = (y - location) / scale
    ...     return -z - jnp.exp(-z) - jnp.log(scale)
    >>> params = lhx.fit(lhx.family(gumbel, {"location": "identity", "scale": "log"}), None, [1200, 1500, 2400]).params
    >>> print(f"{params.location[0]:.1f} {params.scale[0]:.1f}")
    1462.9 376.3
    """
    others = dict(sample=sample, logcdf=logcdf, logsf=logsf, quantile=quantile, mean=mean, variance=variance)
    given: dict[str, Any] = {name: function for name, function in others.items() if function is not None}
    if isinstance(log_density, str):
        if given or links or support or discrete:
            raise ValueError("A built-in family takes no other argument. Give other links to lhx.Regression.")
        return FamilyDensity(as_family(log_density))
    if not all(map(callable, (log_density, *given.values()))):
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
    functions = {name: callable_tree(function) for name, function in {"log_density": log_density, **given}.items()}
    return FamilyDensity(CustomFamily(functions, tuple(links.items()), (float(low), float(high)), bool(discrete)))


def zero_inflated(family: Any) -> FamilyDensity:
    """A family with extra zeros: p(y) = zero·[y = 0] + (1 − zero)·p₀(y).

    The new parameter `zero` is the probability of an extra zero, with a logit link.

    Args:
        family: The base distribution p₀: a name such as `"poisson"`, or what `lhx.family` returns.

    >>> print(f"{jnp.exp(lhx.zero_inflated('poisson').logpdf(0, mean=1, zero=0.5)):.4f}")
    0.6839
    """
    base = as_family(family)
    if "zero" in base.links:
        raise ValueError("This family already has a parameter called zero. Wrap it once, or rename that parameter.")
    return FamilyDensity(ZeroInflated(base))


def hurdle(family: Any) -> FamilyDensity:
    """A family that models its zeros apart: p(0) = zero, and otherwise p(y) = (1 − zero)·p₀(y)/(1 − p₀(0)).

    The new parameter `zero` is the probability of any zero, with a logit link.

    Args:
        family: The base distribution p₀: a name such as `"poisson"`, or what `lhx.family` returns.

    >>> print(f"{lhx.fit(lhx.hurdle('poisson'), None, [0, 1, 2, 4]).params.zero[0]:.2f}")
    0.25
    """
    base = as_family(family)
    return zero_inflated(WithoutZero(base) if has_zeros(base) else base)


def truncated(family: Any, low: float | None = None, high: float | None = None) -> FamilyDensity:
    """A family for values that are only seen between two limits: p(y) = p₀(y)/P₀(low ≤ Y ≤ high).

    Args:
        family: The base distribution p₀: a name such as `"gaussian"`, or what `lhx.family` returns.
        low: The least value that can be seen, or None for no limit.
        high: The greatest value that can be seen, or None for no limit.

    >>> print(f"{lhx.truncated('gaussian', low=0).mean(mean=0, sd=1):.4f}")
    0.7979
    """
    base = as_family(family)
    if not all(end is None or (isinstance(end, numbers.Real) and not math.isnan(end)) for end in (low, high)):
        raise ValueError(
            "low and high must be single numbers. For a lower end in each row, use lhx.censored(y, entry=)."
        )
    lower = max(-math.inf if low is None else float(low), base.ends[0])
    upper = min(math.inf if high is None else float(high), base.ends[1])
    ends = (float(np.ceil(lower)), float(np.floor(upper))) if base.discrete else (float(lower), float(upper))
    if not ends[0] < ends[1]:
        raise ValueError(f"Between low={low} and high={high} this family has at most one value. Widen them.")
    if has_zeros(base) and (base.ends[0], *ends) == (0, 1, base.ends[1]):
        return FamilyDensity(WithoutZero(base))
    return FamilyDensity(Truncated(base, ends))
