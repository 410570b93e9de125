"""Sets of allowed values: an error that names the cell when data are concrete, and NaN when they are traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.support.arrays import position

MOST_INFERRED_CODES = 10_000


class Allowed(NamedTuple):
    contains: Callable[[Any], Any]  # written with operators alone, so that it serves NumPy and JAX
    description: str
    remedy: str

    def require(self, values: np.ndarray, name: str, used: Any = True, columns: tuple[str, ...] | None = None) -> None:
        with np.errstate(invalid="ignore"):
            good = self.contains(values)
        if good.all():
            return
        bad = np.argwhere(~good & np.reshape(used, (-1,) + (1,) * (values.ndim - 1)))
        if not len(bad):
            return
        value, where = values[tuple(bad[0])], position(tuple(bad[0]), columns)
        if not np.isfinite(value):
            shown = "NaN" if np.isnan(value) else value
            raise ValueError(
                f"{name} holds {shown}{where}. Drop that row or fill it in; in a fit, weight 0 drops it too."
            )
        raise ValueError(f"{name} holds {value:g}{where}, but must hold {self.description}. {self.remedy}")

    def or_nan(self, values: Array) -> Array:
        return jnp.where(self.contains(values), values, jnp.nan)


FINITE = Allowed(lambda x: abs(x) < np.inf, "finite numbers", "")


def codes_below(count: Any, description: str, remedy: str) -> Allowed:
    return Allowed(lambda x: (x >= 0) & (x < count) & (x // 1 == x), description, remedy)


def count_codes(codes: np.ndarray, used: np.ndarray, kind: str, axis: tuple[int, ...] | None = None) -> np.ndarray:
    """One more than the largest valid code in the used rows."""
    with np.errstate(invalid="ignore"):
        largest = np.max(np.where(codes_below(np.inf, "", "").contains(codes) & used, codes, 0), axis=axis, initial=0)
    if np.max(largest, initial=0) >= MOST_INFERRED_CODES:
        raise ValueError(
            f"The largest {kind} is {np.max(largest):.0f}, and at most {MOST_INFERRED_CODES:,} are read from the data. "
            "Code them as 0, 1, ... with np.unique(values, return_inverse=True), or declare how many there are."
        )
    return np.asarray(largest, int) + 1
