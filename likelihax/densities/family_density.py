"""Any family as a density, which is also the form in which users hold a family."""

import collections
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.densities.elementwise import Elementwise
from likelihax.densities.family import Family, held
from likelihax.densities.groups import Groups, observed, weighted_quantiles
from likelihax.engine.parameters.constraints import Constraint, Interval, UpToInfinity
from likelihax.engine.status import Status
from likelihax.support.execution.control import each, synchronous, xp
from likelihax.support.inputs.arrays import as_array, working_dtype
from likelihax.support.inputs.by_name import remembers_columns
from likelihax.support.inputs.values import Allowed
from likelihax.support.numerics.links import LINKS, Parameter
from likelihax.support.trees import Tree, node


class Quantiles(NamedTuple):
    """Enough of each class's values to choose a start from."""

    seen: Array  # (K, d): the weight of the observed cells
    values: Array  # (quantiles, K, d)

    def merged(self, other: "Quantiles") -> "Quantiles":
        """The quantiles of whichever has more weight, which are good enough for a start."""
        return Quantiles(self.seen + other.seen, xp.where(self.seen >= other.seen, self.values, other.values))


@functools.cache
def _params_type(names: tuple[str, ...]) -> Any:
    return remembers_columns(collections.namedtuple("FamilyParams", names))


@node
class FamilyDensity(Elementwise):
    """A distribution of one number, as `lhx.family` returns it. As a model, its columns are independent.

    `logpdf`, `logcdf`, `logsf`, `quantile`, `mean` and `variance` are elementwise, and take the parameters by name. A
    binomial takes `trials` too.
    """

    family: Family

    in_numpy = True  # Alone, it then compiles its derivatives and nothing else.
    total_change = None  # type: ignore[assignment]

    @synchronous
    def logpdf(self, y: Any, **parameters: Any) -> Array:
        """log p(y), which is −∞ outside the support.

        >>> print(f"{lhx.family('exponential').logpdf(3, mean=1):.1f}")
        -3.0
        """
        (y,), ordered, trials = self._arguments(parameters, y)
        return self.family.log_probability(y, *ordered, trials=trials)

    @synchronous
    def logcdf(self, y: Any, **parameters: Any) -> Array:
        """log P(Y ≤ y)."""
        (y,), ordered, trials = self._arguments(parameters, y)
        return self.family.tails(y, *ordered, trials=trials)[0]

    @synchronous
    def logsf(self, y: Any, **parameters: Any) -> Array:
        """log P(Y > y)."""
        (y,), ordered, trials = self._arguments(parameters, y)
        return self.family.tails(y, *ordered, trials=trials)[1]

    @synchronous
    def quantile(self, q: Any, **parameters: Any) -> Array:
        """The least y with P(Y ≤ y) ≥ q.

        >>> print(f"{lhx.family('gaussian').quantile(0.975, mean=0, sd=1):.2f}")
        1.96
        """
        (q,), ordered, trials = self._arguments(parameters, q)
        return self.family.quantile(q, *ordered, trials=trials)

    @synchronous
    def mean(self, **parameters: Any) -> Array:
        """The mean of Y."""
        _, ordered, trials = self._arguments(parameters)
        return self.family.mean(*ordered, trials=trials)

    @synchronous
    def variance(self, **parameters: Any) -> Array:
        """The variance of Y."""
        _, ordered, trials = self._arguments(parameters)
        return self.family.variance(*ordered, trials=trials)

    def _arguments(self, given: dict[str, Any], *first: Any) -> tuple[list[Array], tuple[Parameter, ...], Any]:
        """`first`, the parameters in the family's order, and the trials, all as floats of one shape."""
        trials, names = given.pop("trials", 1) if self.family.has_trials else 1, self.family.links
        if given.keys() != names.keys():
            raise TypeError(
                f"This family has the parameters {', '.join(names)}, but was given {', '.join(given) or 'none'}."
            )
        arrays = [as_array(value, "An argument") for value in (trials, *first, *(given[name] for name in names))]
        trials, *arrays = xp.broadcast_arrays(*(xp.asarray(array, working_dtype(arrays)) for array in arrays))
        return arrays[: len(first)], held(arrays[len(first) :]), trials

    @property
    def Params(self) -> Any:  # type: ignore[override]
        """The named tuple of the family's parameters."""
        return _params_type(tuple(self.family.links))

    @property
    def filler(self) -> float:  # type: ignore[override]
        """A valid value to stand in a missing cell."""
        return self.family.inner_value()

    @property
    def insufficient(self) -> str:
        return "a family given by its log-density has none"

    @property
    def remedies(self) -> Mapping[Status, str]:
        """This model's advice for each `Status`, in place of the general one."""
        meanings = (f"If {name} is flagged: {limit.meaning}" for name, limit in self.family.limits.items())
        return {**super().remedies, Status.AT_BOUND: " ".join(meanings)}

    def values(self, params: Tree = None) -> Allowed:
        support = self.family.support
        if not self.family.has_trials:
            return support
        return Allowed(lambda y: support.contains(y) & (y <= 1), "0 or 1", "For several trials, use lhx.Regression.")

    def class_constraints(self, class_index: str) -> Mapping[str, Constraint]:
        upward = [name for name, limit in self.family.limits.items() if limit.side == 1]
        ranges = {name: (float(LINKS[link].low), float(LINKS[link].high)) for name, link in self.family.links.items()}
        kinds = {name: UpToInfinity if name in upward else Interval for name in ranges}
        return {name: kinds[name](*ends) for name, ends in ranges.items() if ends[0] > -np.inf}

    def parameters(self, params: Tree) -> tuple[Parameter, ...]:
        return held(params)

    def summarise(self, x: Array, absent: Array | None, groups: Groups) -> Quantiles:
        def of_column(column: tuple[Array, Array]) -> tuple[Array, Array]:
            cells, is_observed = column
            weights = groups.membership.T * is_observed
            return xp.sum(weights, axis=1), each(lambda of_class: weighted_quantiles(cells, of_class), weights)

        seen, values = each(of_column, (x.T, observed(xp.ones_like(x), absent).T))
        return Quantiles(xp.stop_gradient(seen.T), values.T)

    def start(self, statistics: Quantiles) -> Tree:
        count, *shape = statistics.values.shape
        shares = xp.full(count, 1 / count, statistics.values.dtype)
        starts = each(lambda y: self.family.start(y, shares), statistics.values.reshape(count, -1).T)
        return self.Params(*(values.reshape(shape) for values in starts))
