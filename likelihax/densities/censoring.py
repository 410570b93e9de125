"""Responses that are only known to lie in a range, and their log-likelihood under any family with tails."""

from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.densities.family import Family, Response
from likelihax.support.execution.control import xp
from likelihax.support.inputs.alignment import aligned
from likelihax.support.inputs.arrays import as_array, owned
from likelihax.support.inputs.values import FINITE, Allowed, RowError
from likelihax.support.numerics.incomplete import Tails, log_between
from likelihax.support.numerics.links import Parameter
from likelihax.support.trees import arrays_of, is_traced, node, replaced

_EVENTS = Allowed(
    lambda flags: (flags == 0) | (flags == 1) | (flags != flags),
    "booleans, or 0 and 1",
    "For R's coding, where 1 is censored and 2 is an event, pass status == 2.",
)


@node
class Censored:
    """A censored response. Each field has a value for each row, or is None if unused. A row with no flag is exact."""

    y: Array
    above: Array | None = None  # 1 where the value is above y
    at_least: Array | None = None  # 1 where it is y or above, which differs in a discrete family
    at_most: Array | None = None  # 1 where it is y or below
    upper: Array | None = None  # the value is above y, and at most this; exact where the two are equal
    entry: Array | None = None  # the row is only there because its value is above this

    @property
    def shape(self) -> tuple[int, ...]:
        return self.y.shape

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Any) -> "Censored":
        return jax.tree.map(lambda leaf: leaf[rows], self)

    def range(self, discrete: bool) -> tuple[Array, Array, Array]:
        """Whether each row is exact; and for the others the ends of (lower, upper]."""
        y, none = self.y, xp.zeros(self.y.shape, bool)
        above, at_least, at_most = (
            none if flag is None else flag == 1 for flag in (self.above, self.at_least, self.at_most)
        )
        if self.upper is not None:
            return self.upper == y, y, self.upper
        # Just under y, so that a count, or the atom of a family with extra zeros, is included.
        just_under = xp.ceil(y) - 1 if discrete else xp.where(y == 0, -np.finfo(y.dtype).tiny, y)
        lower = xp.where(at_most, -np.inf if self.entry is None else self.entry, xp.where(at_least, just_under, y))
        return ~(above | at_least | at_most), lower, xp.where(at_most, y, np.inf)

    def typical(self, family: Family) -> Array:
        """A value within each row's range, from which to compute starting values."""
        exact, lower, upper = self.range(family.discrete)
        low, high = family.ends
        inner = xp.where(lower <= low, upper, xp.where(upper >= high, lower, (lower + upper) / 2))
        inner = xp.ceil(inner) if family.discrete else inner
        return xp.where(exact, self.y, xp.where(family.support.contains(inner), inner, family.inner_value()))

    def log_likelihood(self, family: Family, response: Response, *parameters: Parameter) -> Array:
        """Each row's log-density, or the log-probability of its range, given that it is above its entry.

        `response` is that of the `typical` values. Only the tails that some field calls for are computed.
        """
        exact, lower, upper = self.range(family.discrete)

        def tails(at: Array, needed: Any) -> Tails:
            return family.tails(xp.where(needed, at, response.y), *parameters, trials=response.trials)

        logs = family.kernel(response, *parameters) + response.constant
        if self.upper is not None or (self.at_most is not None and self.entry is not None):
            ends = xp.where(exact, -np.inf, lower), xp.where(exact, np.inf, upper)
            logs = xp.where(exact, logs, log_between(*(tails(end, True) for end in ends)))
        elif self.at_most is not None:
            below, above = tails(xp.where(upper < np.inf, upper, lower), ~exact)
            logs = xp.where(exact, logs, xp.where(upper < np.inf, below, above))
        elif self.above is not None or self.at_least is not None:
            logs = xp.where(exact, logs, tails(lower, ~exact)[1])
        logs = logs if self.entry is None else logs - tails(self.entry, True)[1]
        return xp.where(xp.any(xp.isnan(xp.stack(arrays_of(self))), axis=0), np.nan, logs)

    def check(self, family: Family, used: Any) -> None:
        """Raise a `RowError` for a used row whose value or range the family cannot have produced."""
        data = jax.tree.map(lambda leaf: np.asarray(leaf, float), self)
        for name, values in {"y": data.y, "observed": data.above, "upper": data.upper, "entry": data.entry}.items():
            if values is not None:
                FINITE.require(np.where(np.isnan(values), values, 0), name, used)
        exact, lower, upper = data.range(family.discrete)
        family.support.require(data.y, "y", used & exact)
        low, high = family.ends
        meets_support = (upper >= low if family.support.contains(np.float64(low)) else upper > low) & (lower < high)
        is_nonempty = np.floor(upper) > lower if family.discrete else upper > lower
        entry = -np.inf if data.entry is None else data.entry
        faults = {
            "is upside down. Swap its ends": ~exact & (upper < lower) & (data.upper is not None),
            "is censored outside the support. Correct that row": (data.upper is None)
            & ((data.y < low) | (data.y > high)),
            "ends before its entry. Correct that row": (data.y < entry) | ((data.y == entry) & exact & family.discrete),
            "holds no value that the family allows. Correct that row": ~exact & ~(meets_support & is_nonempty),
        }
        for fault, is_faulty in faults.items():
            for row in np.flatnonzero(is_faulty & used)[:1]:
                value = f"{data.y[row]:g}" if exact[row] else f"({lower[row]:g}, {upper[row]:g}]"
                raise RowError(f"y at row {row}, {value}, {fault}.", int(row))


def _broadcast_inputs(**given: Any) -> tuple[Any, dict[str, Any]]:
    """The first pandas index among the arguments, and those that are not None as arrays of one shape."""
    arrays = {name: as_array(aligned(given, value, name), name) for name, value in given.items() if value is not None}
    library = jax.numpy if is_traced(arrays) else np
    try:
        broadcast = owned(library.broadcast_arrays(*arrays.values()))
    except ValueError:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise ValueError(f"These need one value for each row, or one for all, but have the shapes {shapes}.") from None
    index = next((value.index for value in given.values() if hasattr(value, "iloc")), None)
    return index, dict(zip(arrays, broadcast, strict=True))


def censored(y: Any, observed: Any = None, *, below: Any = None, above: Any = None, entry: Any = None) -> Censored:
    """A response for `Regression`, on arrays or in a formula, of which some values are only known to lie beyond y.

    A row adds log p(y), log P(Y > y) or log P(Y ≤ y); with a late entry, less log P(Y > entry).

    Args:
        y: Each row's value, or the point at which it was censored.
        observed: Booleans, or 0 and 1. Where it is false, the value is above y.
        below: A y at or under it is censored there, as in a tobit model.
        above: A y at or over it is censored there.
        entry: The row is in the data only because its value is above this.

    >>> y = lhx.censored([2, 3, 7], [True, False, True])
    >>> print(f"{jnp.exp(lhx.fit(lhx.Regression('exponential'), None, ({}, y)).params['mean'].intercept):.1f}")
    6.0
    """
    index, given = _broadcast_inputs(y=y, observed=observed, below=below, above=above, entry=entry)
    y, flags = given["y"], {}
    library = jax.numpy if is_traced(given) else np
    if observed is not None:
        if not is_traced(given):
            _EVENTS.require(np.atleast_1d(given["observed"] * 1.0).T, "observed")
        events = given["observed"]
        flags["above"] = (
            events == 0 if events.dtype == bool else library.where(_EVENTS.contains(events), 1 - events, np.nan)
        )
    if below is not None and above is not None and not is_traced(given) and np.any(given["below"] >= given["above"]):
        raise ValueError("below must be less than above. Swap them.")
    # A limit that is NaN makes y so, and then its row is reported.
    if above is not None:
        flags["at_least"], y = (y >= given["above"]) & (flags.get("above", 0) != 1), library.minimum(y, given["above"])
        flags["at_least"] |= given["y"] > given["above"]
    if below is not None:
        flags["at_most"] = (y <= given["below"]) & (flags.get("above", 0) != 1)
        y = library.where(flags["at_most"] | library.isnan(given["below"] * 1.0), given["below"], y)
    return replaced(Censored(y, **flags, entry=given.get("entry")), index=index)


def between(lower: Any, upper: Any) -> Censored:
    """A response for `Regression` that lies in (lower, upper], and adds log P(lower < Y ≤ upper).

    This is interval censoring. An end that is NaN, infinite or on the edge of the support leaves that side open, and
    equal ends are an exact value.

    >>> y = lhx.between([0, 1], [1, jnp.inf])
    >>> print(f"{jnp.exp(lhx.fit(lhx.Regression('exponential'), None, ({}, y)).params['mean'].intercept):.4f}")
    1.4427
    """
    index, given = _broadcast_inputs(lower=lower, upper=upper)
    library = jax.numpy if is_traced(given) else np
    lower, upper = given["lower"] * 1.0, given["upper"] * 1.0
    lacks_lower, lacks_upper = library.isnan(lower), library.isnan(upper)  # With neither end, the value is missing.
    lower = library.where(lacks_lower & ~lacks_upper, -np.inf, lower)
    return replaced(Censored(lower, upper=library.where(lacks_upper & ~lacks_lower, np.inf, upper)), index=index)
