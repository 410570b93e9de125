"""s(x): a natural cubic spline, in columns that are orthonormal on the fitted rows and have independent priors.

The first column is the straight line, which has no roughness. The others, the wiggles, are ever rougher.
"""

from typing import Any

import numpy as np
import scipy

from likelihax.frames.factors.lesson import Declared, Lesson, as_numbers
from likelihax.support.execution.cores import one_blas_thread
from likelihax.support.extras import optional
from likelihax.support.inputs.settings import whole_number
from likelihax.support.warning import shown

_USUAL_K, _LEAST_K = 20, 3


def s(x: Any, *others: Any, k: int | None = None, by: Any = None, bs: str = "cr", _lesson: Lesson | None = None) -> Any:
    """The columns of a smooth of x with k knots, by their labels.

    `by` is a category, for a curve in each level, or a number that multiplies the curve.
    """
    if others or bs != "cr":
        raise ValueError('a smooth is a cubic spline, bs="cr", of one column. Write s(x, k=10), or s(x) + s(z)')
    lesson, x = _lesson or Lesson(), as_numbers(x)
    labels = _labels(by)
    is_scaled = by is not None and labels is None
    if not lesson.state:
        lesson.state.update(_basis(*lesson.sample(x), k), is_scaled=is_scaled, levels=None)
        if labels is not None:
            is_counted = slice(None) if lesson.weights is None else lesson.weights > 0
            lesson.state["levels"] = labels[is_counted].remove_unused_categories().categories.tolist()
    if np.isinf(x).any():
        lesson.faults.append("A smooth needs finite values. Drop or correct those rows.")
    curves, levels = _natural_splines(lesson.state["knots"], lesson.state["values"], x), lesson.state["levels"]
    columns = dict(zip(["line", *range(1, curves.shape[1])], curves.T, strict=True))
    if by is None:
        return columns
    if levels is None:
        return {key: as_numbers(by) * column for key, column in {"constant": 1, **columns}.items()}
    codes = optional("pandas").Index(levels).get_indexer(np.asarray(labels, object))
    if np.any((codes < 0) & ~labels.isna()):
        lesson.faults.append(f"Its curves are for {shown(levels)}. Drop the rows of other levels, or fit again.")
    inside = [np.where(codes < 0, np.nan, codes == code) for code in range(len(levels))]
    return {
        f"{level}: {key}": mask * column
        for level, mask in zip(levels, inside, strict=True)
        for key, column in columns.items()
    }


def _labels(by: Any) -> Any:
    """`by` as a pandas categorical; None if it is absent or numeric."""
    pandas, values = optional("pandas"), by.data if isinstance(by, Declared) else by
    is_numeric = by is None or (values is by and pandas.Series(by).dtype.kind in "iuf")
    return None if is_numeric else pandas.Categorical(values)


def _natural_splines(knots: np.ndarray, values: np.ndarray, x: np.ndarray) -> np.ndarray:
    """(len(x), columns): the natural splines through `values` at the knots, continued linearly beyond the ends."""
    spline = scipy.interpolate.CubicSpline(knots, values, bc_type="natural")
    curves, slopes = spline(np.clip(x, knots[0], knots[-1])), spline(knots[[0, -1]], 1)
    for rows, end in ((x < knots[0], 0), (x > knots[-1], -1)):
        curves[rows] += np.where(np.isinf(x[rows]), np.nan, x[rows] - knots[end])[:, None] * slopes[end]
    return curves


def _basis(x: np.ndarray, weights: np.ndarray, k: Any) -> dict[str, np.ndarray]:
    """What a smooth learns: its knots, each column's values at them, and each wiggle's ∫f″² over that of the first."""
    distinct, which = np.unique(x, return_inverse=True)
    k = max(min(_USUAL_K, len(distinct)), _LEAST_K) if k is None else whole_number("k", k, _LEAST_K)
    if len(distinct) < k:
        remedy = f"Lower k to {len(distinct)}" if len(distinct) >= _LEAST_K else "Use the column as a plain term"
        raise ValueError(f"it needs k = {k} distinct values, and there are {len(distinct)}. {remedy}")
    knots = np.quantile(distinct, np.linspace(0, 1, k))
    unit = (knots - knots[0]) / (knots[-1] - knots[0])
    # A basis of the splines, by their values at the knots: the constant, the line, and one for each inner knot.
    values = np.column_stack([np.ones(k), unit, np.eye(k)[:, 1:-1]])
    # QR makes it orthonormal on the weighted rows. The constant is then dropped, as the intercept stands for it.
    rows = _natural_splines(knots, values, distinct) * np.sqrt(np.bincount(which, weights) / weights.sum())[:, None]
    with one_blas_thread():
        triangle = np.linalg.qr(rows, "r")
    values = values @ np.linalg.inv(triangle * np.sign(np.diag(triangle))[:, None])
    line = values[:, 1]
    # f″ is linear between the knots, so the integral of its square is a tridiagonal form in its values there.
    bends = scipy.interpolate.CubicSpline(unit, values[:, 2:], bc_type="natural")(unit[1:-1], 2)
    gaps = np.diff(unit)
    form = np.diag(gaps[:-1] + gaps[1:]) / 3 + (np.diag(gaps[1:-1], 1) + np.diag(gaps[1:-1], -1)) / 6
    # A rotation keeps the wiggles orthonormal, and makes that form diagonal.
    _, sizes, axes = np.linalg.svd(np.linalg.cholesky(form).T @ bends)
    wiggles = values[:, 2:] @ axes[::-1].T
    wiggles *= np.where(wiggles[-1] < 0, -1, 1)
    return {"knots": knots, "values": np.column_stack([line, wiggles]), "roughness": (sizes[::-1] / sizes[-1]) ** 2}
