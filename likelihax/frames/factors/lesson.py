"""What the functions of a formula share: how they learn from the rows, and how they read a column."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


@dataclasses.dataclass
class Lesson:
    """What one call in a formula, such as scale(x), learns from and keeps. The call learns if `state` is empty."""

    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    weights: np.ndarray | None = None
    faults: list[str] = dataclasses.field(default_factory=list)  # why some rows came out as NaN

    def sample(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The finite values of positive weight, sorted, and their weights.

        Weights whose mean is below 1 are shares and not counts, so they are scaled to a mean of 1.
        """
        weights = self.weights if self.weights is not None and len(self.weights) == len(x) else np.ones(len(x))
        rows = np.flatnonzero(np.isfinite(x) & (weights > 0))
        if not rows.size:
            return np.zeros(1), np.ones(1)  # The missing values are reported later, by column.
        rows = rows[np.argsort(x[rows], kind="stable")]
        return x[rows], weights[rows] / min(1, weights[rows].mean())


class Declared(NamedTuple):
    """Values that the formula declares to be categories, as C(x) does, whatever their type."""

    data: Any
    levels: tuple[Any, ...] | None
    encoder: Callable[..., Any] | None  # formulaic's, for contrasts other than the default
    spans_intercept: bool


def as_numbers(data: Any) -> np.ndarray:
    """The data as floats, with NaN where missing. Text, categories and dates raise a TypeError."""
    if str(getattr(data, "dtype", "")) in ("str", "string", "category") or hasattr(data, "dt"):
        raise TypeError(f"numbers are needed, and these are of the type {data.dtype}")
    return data.to_numpy(float, na_value=np.nan) if hasattr(data, "iloc") else np.asarray(data, float)
