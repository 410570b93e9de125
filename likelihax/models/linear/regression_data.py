"""The data of a regression, as (matrices, y, offsets), with the first and the last by parameter."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from likelihax.densities.binomial import BINOMIAL
from likelihax.densities.censoring import Censored
from likelihax.densities.family import Family
from likelihax.engine.protocol import ColumnNames
from likelihax.models.supervised import beside, require_one_per_row
from likelihax.support.execution.control import on_host
from likelihax.support.inputs.alignment import aligned
from likelihax.support.inputs.arrays import as_array_or_sparse, column_names, matrix_shape, with_columns, working_dtype
from likelihax.support.inputs.by_name import columns_by_parameter
from likelihax.support.inputs.precision import require_spread
from likelihax.support.inputs.settings import one_of
from likelihax.support.inputs.values import FINITE, RowError
from likelihax.support.trees import Tree, is_traced, map_arrays


def _by_parameter(family: Family, given: Any, what: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return {} if given is None else {next(iter(family.links)): given}
    return {one_of(f"A key of {what}", name, family.links): own for name, own in given.items()}


def _inputs(family: Family, X: Any, offset: Any) -> tuple[Tree, Tree, ColumnNames]:
    given = _by_parameter(family, X, "X")
    matrices = {name: as_array_or_sparse(aligned(X, own, f"X[{name!r}]"), "X") for name, own in given.items()}
    offsets = {name: beside(X, own, "offset") for name, own in _by_parameter(family, offset, "offset").items()}
    return (
        matrices,
        offsets,
        tuple(f"{name}:{own}" for name in given for own in column_names(given[name]) or ()) or None,
    )


def convert(family: Family, data: Any) -> tuple[Tree, ColumnNames]:
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise ValueError(
            'Regression takes its data as (X, y) or (X, y, offset). X may be a dict, as in {"mean": X, "sd": Z}.'
        )

    def response(y: Any, name: str) -> Any:
        return aligned(data[0], y, name) if isinstance(y, Censored) else beside(data[0], y, name)

    y = data[1]
    if family.has_trials and isinstance(y, tuple) and len(y) == 2 and np.shape(y[0]):
        successes, trials = response(y[0], "successes"), beside(data[0], y[1], "trials")
        y = successes, trials if trials.ndim else trials + np.zeros(successes.shape, trials.dtype)
    else:
        y = response(y, "y")
    matrices, offsets, columns = _inputs(family, data[0], data[2] if len(data) == 3 else None)
    return (matrices, y, offsets), columns


def count_rows(data: Tree) -> int:
    matrices, y, offsets = data
    y, *others = jax.tree.leaves((y, [own for own in offsets.values() if own.shape]))
    for x in matrices.values() or [y]:
        require_one_per_row(x, y, "y")
    for values in others:
        require_one_per_row(y, values, "each offset and each part of y")
    return y.shape[0]


def _check_inputs(matrices: Tree, offsets: Tree, n_rows: int, used: Any, columns: ColumnNames) -> None:
    for name, x in matrices.items():
        FINITE.require(
            with_columns(x),
            "X" if len(matrices) == 1 else f"X[{name!r}]",
            used,
            columns_by_parameter(columns).get(name),
        )
    for offset in offsets.values():
        FINITE.require(np.broadcast_to(offset, n_rows), "offset", used)


def check(family: Family, data: Tree, used: Any, columns: ColumnNames) -> None:
    matrices, y, offsets = data
    y, trials = y if isinstance(y, tuple) else (y, np.ones(len(y)))
    _check_inputs(matrices, offsets, len(y), used, columns)
    if isinstance(y, Censored):
        with on_host(np.float64):
            y.check(family, used)
        y = y.y
    else:
        family.support.require(y * 1.0, "y", used)
    if family.has_trials:
        BINOMIAL.support.require(trials * 1.0, "trials", used)
        for row in np.flatnonzero((y > trials) & used)[:1]:
            raise RowError(
                f"y at row {row} has {y[row]:g} successes out of {trials[row]:g} trials. Pass y as the pair "
                "(successes, trials), or in a formula name the trials with trials=.",
                int(row),
            )


def new_rows(family: Family, widths: Mapping[str, int], X: Any, offset: Any) -> tuple[Tree, Tree]:
    matrices, offsets, columns = _inputs(family, X, offset)
    if not matrices:
        raise ValueError("X is empty, so the number of rows is unknown. Pass an array of shape (n, 0).")
    shapes = {name: matrix_shape(x, "X") for name, x in matrices.items()}
    n_rows = next(iter(shapes.values()))[0]
    for name, width in widths.items():
        if shapes.get(name, (n_rows, 0)) != (n_rows, width):
            raise ValueError(
                f"{name} was fitted on {width} columns, but X has {shapes.get(name, 'none')} for it. Pass shape "
                f"({n_rows}, {width}), in a dict by parameter as for the fit."
            )
    for own in (own for own in offsets.values() if own.ndim):
        require_one_per_row(next(iter(matrices.values())), own, "offset")
    if not is_traced((matrices, offsets)):
        for name, x in matrices.items():
            if working_dtype(x) == np.float32:
                require_spread(x, "X", columns_by_parameter(columns).get(name))
        _check_inputs(*map_arrays(np.asarray, (matrices, offsets)), n_rows, True, columns)
    return matrices, offsets
