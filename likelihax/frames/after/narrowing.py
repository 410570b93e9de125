"""Under a wide factor a row depends on a few of the parameters, so it is given a fit of its own with those alone.

Its gradient and covariance are then as small as its terms, however many levels there are.
"""

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from likelihax.frames.after.estimates import Estimates, Inputs
from likelihax.frames.after.surfaces import ParameterEntries, RegressionSurface
from likelihax.frames.design.wide import Wide


class Narrowed(NamedTuple):
    """What to use in place of a surface, its rows' inputs and their fits."""

    surface: Any
    inputs: tuple[Inputs, ...]
    members: np.ndarray
    positions: np.ndarray | None  # (n, m): each row's parameters among the fit's; None if nothing was narrowed


def _can_narrow(surface: Any, inputs: Any) -> bool:
    if not isinstance(surface, RegressionSurface) or len(surface.estimates.theta) > 1:
        return False
    freedom = surface.estimates.freedom
    has_plain_df = freedom is None or freedom.is_plain
    return has_plain_df and any(isinstance(leaf, Wide) for leaf in jax.tree.leaves(inputs))


def numbers_in_a_row(surface: Any, inputs: Any) -> int:
    """About how many numbers one row and output takes: its gradient, or once narrowed its covariance."""
    if not _can_narrow(surface, inputs):
        return surface.estimates.theta.shape[1]
    wide: list[Any] = [leaf.values for leaf in jax.tree.leaves(inputs) if isinstance(leaf, Wide)]
    n_left_out = sum(matrix.shape[1] - int(np.diff(matrix.indptr).max(initial=0)) for matrix in wide)
    return max(1, surface.estimates.theta.shape[1] - n_left_out) ** 2


def narrowed(surface: Any, members: np.ndarray, *inputs: Inputs) -> Narrowed:
    """Each of the `inputs` is of the same rows, and a row keeps the columns in which any of them has an entry."""
    if not len(members) or not _can_narrow(surface, inputs):
        return Narrowed(surface, inputs, members, None)
    first, n_rows = next(iter(surface.slots)), len(members)
    matrices = [dict(given[0]) if isinstance(given[0], Mapping) else {first: given[0]} for given in inputs]
    slots, positions, start = {}, [], 0
    for name, slot in surface.slots.items():
        columns = np.broadcast_to(np.arange(len(slot.coef)), (n_rows, len(slot.coef)))
        if isinstance(matrices[0].get(name), Wide):
            columns, tables = _used_columns([matrix[name].values for matrix in matrices])
            for matrix, table in zip(matrices, tables, strict=True):
                matrix[name] = table
        positions += [slot.coef[columns], np.broadcast_to(slot.intercept, (n_rows, len(slot.intercept)))]
        coef, intercept = np.split(start + np.arange(columns.shape[1] + len(slot.intercept)), [columns.shape[1]])
        slots[name], start = ParameterEntries(slot.link, coef, intercept), start + len(coef) + len(intercept)
    narrow = RegressionSurface(surface.family, slots, _at(surface.estimates, joined := np.hstack(positions)))
    narrow_inputs = tuple((matrix, *given[1:]) for matrix, given in zip(matrices, inputs, strict=True))
    return Narrowed(narrow, narrow_inputs, np.arange(n_rows), joined)


def _used_columns(matrices: list[Any]) -> tuple[np.ndarray, list[np.ndarray]]:
    """(n, m): the columns in which each row has an entry, and each matrix's values there. Short rows end in zeros."""
    pattern = functools.reduce(operator.add, map(abs, matrices)).tocsr()
    counts = np.diff(pattern.indptr)
    rows, is_used = np.repeat(np.arange(len(counts)), counts), np.arange(counts.max()) < counts[:, None]
    columns, tables = np.zeros(is_used.shape, int), [np.zeros(is_used.shape) for _ in matrices]
    columns[is_used] = pattern.indices
    for table, matrix in zip(tables, matrices, strict=True):
        table[is_used] = matrix[rows, pattern.indices] if len(rows) else 0
    return columns, tables


def _at(estimates: Estimates, positions: np.ndarray) -> Estimates:
    """A fit for each row of `positions`, with those of the one fit's parameters."""
    freedom = estimates.freedom
    return estimates._replace(
        theta=estimates.theta[0][positions],
        cov=estimates.cov[0][positions[:, :, None], positions[:, None]],
        unknown=estimates.unknown[0][positions],
        null_space=None if estimates.null_space is None else estimates.null_space[0][positions],
        on_bound=estimates.on_bound[0][positions],
        n_obs=np.broadcast_to(estimates.n_obs, len(positions)),
        freedom=freedom and freedom._replace(df=freedom.df[0][positions], inflation=None),
    )
