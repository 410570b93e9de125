"""A mixed fit as it is shown: with standard deviations and correlations in the place of Cholesky factors."""

import dataclasses
from typing import Any

import jax
import numpy as np

from likelihax.engine.parameters.constraints import fixed, interval, positive
from likelihax.engine.parameters.layout import Layout, is_under
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.results.fit import Fit
from likelihax.frames.after.random_effects import cholesky_factors
from likelihax.frames.design.random_terms import entry_names
from likelihax.frames.record import FitRecord
from likelihax.models.regression.mixed.mixed import RANDOM
from likelihax.support.trees import replaced


def _sds_and_correlations(factor: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviations and correlations that replace a Cholesky factor's entries, and their Jacobian.

    An entry on the diagonal becomes its row's standard deviation, and any other the correlation of its row and column.
    """
    sd, on_diagonal = np.linalg.norm(factor, axis=-1), rows == columns
    units = factor / sd[..., None]
    cor = np.clip(units @ units.mT, -1, 1)[..., rows, columns]

    def slopes(row: np.ndarray, partner: np.ndarray) -> np.ndarray:
        """The derivatives of each correlation of `row` with `partner`, in the factor's entries in that row."""
        across = units[..., partner[:, None], columns] - cor[..., None] * units[..., row[:, None], columns]
        return np.where(row[:, None] == rows, across / sd[..., row, None], 0)

    of_sd = np.where(rows[:, None] == rows, units[..., rows[:, None], columns], 0)
    jacobian = np.where(on_diagonal[:, None], of_sd, slopes(rows, columns) + slopes(columns, rows))
    return np.where(on_diagonal, sd[..., rows], cor), np.nan_to_num(jacobian)


def _flags(values: np.ndarray, on_bound: np.ndarray, faulty: np.ndarray, rows: Any, columns: Any) -> np.ndarray:
    """A mask of the standard deviations and correlations that are on a bound, or depend on a `faulty` entry.

    A row of the factor whose diagonal entry is 0 is a combination of those before it, so its correlations are on a
    bound; unless one of those rows is 0 itself.
    """
    same_row = rows[:, None] == rows
    is_combination = (on_bound & (rows == columns)) @ same_row & ~(np.isnan(values) @ same_row)
    bound = np.where(rows == columns, values == 0, is_combination | ~(np.abs(values) < 1 - 1e-12))
    return bound | faulty @ (same_row | (rows[:, None] == columns))


def _layout(fitted: FitRecord, is_fixed: np.ndarray, on_diagonal: np.ndarray) -> Layout:
    """The fit's layout, with the names and bounds of standard deviations and correlations."""
    layout = fitted.result._labels.layout
    constraints = [pair for pair in layout.constraints if not is_under(pair[0], RANDOM)]
    for entry, (is_sd, held) in enumerate(zip(on_diagonal, is_fixed, strict=True)):
        constraints.append((f"{RANDOM}[{entry}]", fixed() if held else positive() if is_sd else interval(-1, 1)))
    named = layout.labelled({RANDOM: entry_names(fitted._design.randoms, as_factor=False)})
    return dataclasses.replace(named, constraints=tuple(constraints))


def as_shown(fitted: FitRecord) -> Fit:
    """The result with standard deviations and correlations in `random`, and their errors by the delta method."""
    if fitted._mixed is None:
        return fitted.result
    result, (rows, columns) = jax.device_get(fitted.result), fitted._mixed.places
    layout = result._labels.layout
    entries = np.flatnonzero(layout.mask([RANDOM], ""))
    theta, flagged = np.array(result._flat(result._params)), np.array(result._flat(result._flagged))
    with np.errstate(all="ignore"):
        values, jacobian = _sds_and_correlations(
            cholesky_factors(fitted).reshape(*result.status.shape, rows[-1] + 1, -1), rows, columns
        )
    on_bound, faulty = result._on_bound[..., entries], (flagged & ~result._on_bound)[..., entries]
    theta[..., entries], flagged[..., entries] = values, _flags(values, on_bound, faulty, rows, columns)
    is_fixed = ~(~transform_of(layout).fixed[entries] @ (rows[:, None] == rows)) & (rows == columns)
    labels = replaced(result._labels, layout=_layout(fitted, is_fixed, rows == columns), choice=None)
    shown = replaced(result, _params=layout.split(theta), _flagged=layout.split(flagged), _labels=labels)
    if result.cov is None:
        return shown
    full_jacobian = np.broadcast_to(np.eye(layout.size), result.cov.shape).copy()
    full_jacobian[..., entries[:, None], entries] = jacobian
    lacking = flagged | (np.isnan(np.diagonal(result.cov, 0, -2, -1)) & ~result._on_bound)
    cov = np.where(
        lacking[..., None] | lacking[..., None, :], np.nan, full_jacobian @ np.nan_to_num(result.cov) @ full_jacobian.mT
    )
    return shown._with_cov(cov.astype(theta.dtype), labels.errors, result._freedom)
