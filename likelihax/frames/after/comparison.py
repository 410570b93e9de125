"""Several formulas' fits beside each other: whether their likelihoods compare."""

import jax
import numpy as np

from likelihax.engine.results.fit import Fit
from likelihax.frames.after.parts import in_parts
from likelihax.frames.record import FitRecord
from likelihax.support.inputs.frames import numbered
from likelihax.support.trees import replaced


def _responses(fitted: FitRecord) -> np.ndarray:
    """(n, parts): y, with any trials or censoring. A binary response has one trial."""
    data = fitted._kept("").rows.data
    observed = data if fitted._design.response is None else data[1]
    table = np.column_stack([np.asarray(leaf, float) for leaf in jax.tree.leaves(observed)])
    return np.nan_to_num(
        table[:, :1] if table.shape[1] == 2 and np.all(table[:, 1] == 1) else table, nan=np.finfo(float).max
    )


def have_same_rows(one: FitRecord, other: FitRecord) -> bool:
    """Whether two fits have the same responses and weights, in any order; True if a loaded fit lacks its rows."""
    if one._snapshot is None or other._snapshot is None:
        return True
    first, second = _responses(one), _responses(other)
    if first.shape[1] != second.shape[1]:
        return False
    weights = np.append(one._snapshot.weights, -other._snapshot.weights)
    pairs = (first, second), (one._snapshot.weights, other._snapshot.weights)
    if first.shape == second.shape and all(np.allclose(mine, theirs, 1e-12, 0) for mine, theirs in pairs):
        return True
    # In another order, or with repeated rows merged. Rows are then told apart by the numbers that both formulas read.
    shared = [name for name in _numbers_read(one) if name in _numbers_read(other)]
    tables = [
        np.column_stack([responses, *(kept.frame.numbers(name).values[kept.rows.positions] for name in shared)])
        for responses, kept in ((first, one._snapshot), (second, other._snapshot))
    ]
    codes = [np.unique(column, return_inverse=True)[1] for column in np.vstack(tables).T]
    return bool(np.all(np.abs(np.bincount(numbered(np.column_stack(codes)), weights)) <= 1e-9 * np.abs(weights).max()))


def _numbers_read(fitted: FitRecord) -> list[str]:
    """The numeric columns that the formula's terms read."""
    design, frame = fitted._design, fitted._kept("").frame
    return [name for name in design.scope.columns_in(*design.inputs) if frame.series(name).dtype.is_numeric()]


def comparable(null: FitRecord, full: FitRecord) -> tuple[Fit, Fit]:
    """The two results for a likelihood ratio test.

    If nodes="auto" integrated them differently, and not both accurately, both are given by Laplace's approximation.
    """
    if not have_same_rows(null, full):
        raise ValueError(
            "lr_test cannot compare these fits: they are of different rows or responses. Fit both to the same rows "
            "and weights; a missing value in a column that only one of them reads drops its row from that one alone."
        )
    choices = [fitted.result._labels.choice for fitted in (null, full)]
    are_automatic = all(choice and choice.is_automatic for choice in choices)
    if (
        not are_automatic
        or len({choice.setting for choice in choices if choice}) == 1
        or all(choice and choice.is_accurate for choice in choices)
    ):
        return null.result, full.result
    return _by_laplace(null), _by_laplace(full)


def _by_laplace(fitted: FitRecord) -> Fit:
    """The result under Laplace's approximation, fitted again if it was by quadrature."""
    result = fitted.result
    if result._labels.choice and result._labels.choice.setting == 1:
        return result
    model = replaced(fitted._mixed, nodes=1)
    again = in_parts(fitted, "lr_test", lambda part: part._fitted_again(model, *part._data("lr_test"), {}))
    return replaced(again, _group=result._group, _freedom=result._freedom)
