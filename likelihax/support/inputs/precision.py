"""Refuse a column that would lose its spread if it were rounded to float32, as timestamps and Julian dates do."""

from typing import Any

import jax
import numpy as np

from likelihax.support.inputs.sparse import Sparse, in_scipy
from likelihax.support.inputs.values import RowError
from likelihax.support.trees import is_traced

# Rounding may move a value by this share of its column's spread, which leaves an estimate about three digits.
_MOST_ROUNDING = 1e-3
_ROWS_SAMPLED = 101
# In a batch, a few small members have close values by chance.
_MOST_RUINED_MEMBERS = 0.1


def require_spread(array: Any, name: str, columns: tuple[str, ...] | None = None, batched: bool = False) -> None:
    """Raise if float32 would ruin a column of this array, whose rows are its first axis, or in a batch its second."""
    full_columns = None
    if isinstance(array, Sparse) and not is_traced(array):  # A column that holds a zero has that in its spread.
        full_columns = np.flatnonzero(np.bincount(array.columns) == len(array))
        array = in_scipy(array).tocsc()[:, full_columns].toarray() if full_columns.size else None
    if not isinstance(array, np.ndarray) or array.ndim <= batched or not array.size:
        return
    if array.dtype != np.float64 and array.dtype.kind not in "iu":
        return
    members = array if batched else array[None]
    ends = (extreme.reduce(members, axis=1, keepdims=True) for extreme in (np.fmin, np.fmax))
    stride = -(-members.shape[1] // _ROWS_SAMPLED)  # rounded up
    sample = np.concatenate([members[:, ::stride], *ends], axis=1, dtype=float)
    ruined = np.mean(_is_ruined(sample.reshape(*sample.shape[:2], -1)), axis=0) > _MOST_RUINED_MEMBERS
    if not ruined.any():
        return
    if members.ndim > 2:
        column = int(np.argmax(ruined) if full_columns is None else full_columns[np.argmax(ruined)])
        name = f"Column {columns[column]!r} of {name}" if columns else f"Column {column} of {name}"
    remedy = (
        "give the start and the other data as float64"
        if jax.enable_x64.value
        else "turn JAX's 64-bit mode back on: unset the environment variable JAX_ENABLE_X64, and leave jax_enable_x64"
    )
    raise RowError(
        f"{name} would lose its spread in float32, which keeps 7 digits. "
        f"Subtract a typical value from it, and use units that make it of moderate size; or {remedy}."
    )


def _is_ruined(sample: np.ndarray) -> np.ndarray:
    """Whether rounding swamps the spread, as (members, columns), from a sample of (members, rows, columns).

    It tries both the whole range and that between the outer deciles, so that no outlier hides a loss.
    """
    ordered = np.sort(np.where(np.isfinite(sample), sample, np.nan), axis=1)
    last = np.maximum(np.sum(~np.isnan(ordered), axis=1, keepdims=True) - 1, 0)
    with np.errstate(over="ignore", invalid="ignore"):
        rounding = np.abs(ordered.astype(np.float32) - ordered)
        ruined = np.zeros(last.shape, bool)
        for trimmed in (0 * last, last // 10):
            low, high = (np.take_along_axis(ordered, end, axis=1) for end in (trimmed, last - trimmed))
            worst = np.where((ordered >= low) & (ordered <= high), rounding, 0).max(axis=1, keepdims=True)
            varies = high - low > 16 * np.finfo(float).eps * np.abs(high)  # by more than float64's own rounding
            ruined |= varies & (worst > _MOST_ROUNDING * (high - low))
    return ruined[:, 0]
