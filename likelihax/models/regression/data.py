"""The data of a regression, (X, y) or (X, y, offset): reading them, and checking them against the family."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.densities.binomial import BINOMIAL
from likelihax.densities.censoring import Censored
from likelihax.densities.family import Family, Response
from likelihax.engine.protocol import ColumnNames
from likelihax.models.supervised import aligned_array, require_one_per_row
from likelihax.support.execution.control import on_host
from likelihax.support.inputs.alignment import aligned
from likelihax.support.inputs.arrays import as_array_or_sparse, column_names, matrix_shape, with_columns, working_dtype
from likelihax.support.inputs.by_name import columns_by_parameter
from likelihax.support.inputs.precision import require_spread
from likelihax.support.inputs.settings import one_of
from likelihax.support.inputs.values import FINITE, Allowed, RowError, blocks_of
from likelihax.support.trees import Tree, is_traced, map_arrays

_PAIR = "For successes out of trials, pass y as the tuple (successes, trials), or in a formula name them with trials=."
_SHARES = Allowed(lambda y: (y >= 0) & (y <= 1), "only 0 and 1, or shares between them", _PAIR)


class RegressionRows(NamedTuple):
    """A regression's prepared data, in floats. `x` and `offsets` have an entry for each predictor."""

    x: tuple[Any, ...]  # A constant one's has no columns.
    offsets: tuple[Any, ...]  # or None
    response: Response  # of a censored row, that of a typical value
    censored: Censored | None

    def with_first_offset(self, added: Array) -> "RegressionRows":
        """These rows, with `added` added to the first predictor's offset."""
        first, *others = self.offsets
        return self._replace(offsets=(added if first is None else first + added, *others))


def _by_parameter(family: Family, given: Any, what: str) -> dict[str, Any]:
    """X or the offset as a dict by parameter. A bare array belongs to the family's first parameter."""
    if not isinstance(given, Mapping):
        return {} if given is None else {next(iter(family.links)): given}
    return {one_of(f"A key of {what}", name, family.links): part for name, part in given.items()}


def parts(family: Family, data: Tree) -> tuple[dict[str, Any], Any, dict[str, Any]]:
    """X, y and the offset, with the first and the last by parameter."""
    X, y, offset = (*data, None)[:3]
    return _by_parameter(family, X, "X"), y, _by_parameter(family, offset, "offset")


def read_inputs(family: Family, X: Any, offset: Any) -> tuple[Tree, Tree, ColumnNames]:
    """The matrices and the offsets as arrays by parameter, and the columns as "parameter:column"."""
    given = _by_parameter(family, X, "X")
    matrices = {name: as_array_or_sparse(aligned(X, x, f"X[{name!r}]"), "X") for name, x in given.items()}
    offsets = {name: aligned_array(X, part, "offset") for name, part in _by_parameter(family, offset, "offset").items()}
    columns = tuple(f"{name}:{column}" for name in given for column in column_names(given[name]) or ())
    return matrices, offsets, columns or None


def read_response(family: Family, X: Any, y: Any) -> Any:
    """y as an array or a `Censored`; or the pair of that and the trials."""

    def read(values: Any, name: str) -> Any:
        return aligned(X, values, name) if isinstance(values, Censored) else aligned_array(X, values, name)

    if not (family.has_trials and isinstance(y, tuple) and len(y) == 2 and np.shape(y[0])):
        return read(y, "y")
    successes, trials = read(y[0], "successes"), aligned_array(X, y[1], "trials")
    return successes, trials if trials.ndim else trials + np.zeros(successes.shape, trials.dtype)


def count_rows(family: Family, data: Tree) -> int:
    """The number of rows, after checking that X, y and the offsets agree on it."""
    matrices, y, offsets = parts(family, data)
    if family.has_trials and not isinstance(y, tuple) and len(y.shape) == 2 and 2 in y.shape:
        raise ValueError(f"y has shape {y.shape}. {_PAIR}")
    named = [*zip(("successes", "trials"), y, strict=True)] if isinstance(y, tuple) else [("y", y)]
    named += [("offset", offset) for offset in offsets.values() if offset.shape]
    for x in matrices.values() or [named[0][1]]:
        for name, values in named:
            require_one_per_row(x, values, name)
    return named[0][1].shape[0]


def may_be_fractional(family: Family, y: Any, used: Any) -> bool:
    """Whether y or the trials hold fractions, which make a quasi-likelihood. Traced floats are assumed to.

    The arrays have a leading batch axis.
    """

    def has_fractions(values: Any) -> bool:
        if values.dtype.kind != "f" or is_traced(values):
            return values.dtype.kind == "f"
        if all(np.array_equal(np.floor(values[block]), values[block]) for block in blocks_of(values)):
            return False
        return bool(np.any((np.floor(values) < values) & used))

    y, *trials = y if isinstance(y, tuple) else (y,)
    if family.quasi is None or isinstance(y, Censored):
        return False
    if not has_fractions(y):
        return any(map(has_fractions, trials))
    if trials and not is_traced((y, trials)) and not np.any((y > 1) & used) and np.any(trials[0] > 1):
        raise ValueError(
            "The response holds proportions, but with trials it must count the successes. "
            "Give the successes: the proportions times the trials."
        )
    return True


def _check_inputs(matrices: Tree, offsets: Tree, n_rows: int, used: Any, columns: Mapping[str, Any]) -> None:
    for name, x in matrices.items():
        FINITE.require(with_columns(x), "X" if len(matrices) == 1 else f"X[{name!r}]", used, columns.get(name))
    for offset in offsets.values():
        FINITE.require(np.broadcast_to(offset, n_rows), "offset", used)


def check(family: Family, allowed: Allowed, data: Tree, used: Any, columns: ColumnNames) -> None:
    """Raise for the first bad value in the rows that are `used`. `allowed` are the values that y may take."""
    matrices, y, offsets = parts(family, data)
    names = columns_by_parameter(columns) if isinstance(data[0], Mapping) else dict.fromkeys(matrices, columns)
    (y, trials), name = (y, "successes") if isinstance(y, tuple) else ((y, None), "y")
    _check_inputs(matrices, offsets, len(y), used, names)
    if isinstance(y, Censored):
        with on_host(np.float64):
            y.check(family, used)
        y = y.y
    else:
        allowed.require(y * 1, name, used)
    if family.has_trials and trials is None and not (y <= 1).all():
        _SHARES.require(np.where(y > 1, y, 0), name, used)
    if trials is not None:
        (family if family.quasi else BINOMIAL).support.require(trials * 1, "trials", used)
        for row in np.flatnonzero((y > trials) & used)[:1]:
            raise RowError(
                f"y at row {row} has {y[row]:g} successes out of {trials[row]:g} trials. "
                "The second of the pair is the number of trials, not of failures.",
                int(row),
            )


def new_rows(family: Family, widths: Mapping[str, int], X: Any, offset: Any) -> tuple[Tree, Tree]:
    """The checked matrices and offsets of rows to predict, by parameter. `widths` are the fitted numbers of columns."""
    matrices, offsets, columns = read_inputs(family, X, offset)
    if not matrices:
        raise ValueError("X is empty, so the number of rows is unknown. Pass an array of shape (n, 0).")
    shapes = {name: matrix_shape(x, "X") for name, x in matrices.items()}
    n_rows, names = next(iter(shapes.values()))[0], columns_by_parameter(columns)
    for name, width in widths.items():
        if shapes.get(name, (n_rows, 0)) != (n_rows, width):
            raise ValueError(
                f"{name} was fitted on {width} columns, but X has {shapes.get(name, 'none')} for it. Pass shape "
                f"({n_rows}, {width}), in a dict by parameter as for the fit."
            )
    for values in (values for values in offsets.values() if values.ndim):
        require_one_per_row(next(iter(matrices.values())), values, "offset")
    if not is_traced((matrices, offsets)):
        for name, x in matrices.items():
            if working_dtype(x) == np.float32:
                require_spread(x, "X", names.get(name))
        _check_inputs(*map_arrays(np.asarray, (matrices, offsets)), n_rows, True, names)
    return matrices, offsets
