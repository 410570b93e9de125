"""The functions of a formula that learn from the rows: centres, orthogonal polynomials and knots.

They have formulaic's names and arguments. Each learns once, from the observed values with their weights, as if the
rows were repeated. The keys of what they learn are part of the saved format.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from likelihax.densities.censoring import between, censored
from likelihax.frames.factors.lesson import Declared, Lesson, as_numbers
from likelihax.frames.factors.smooth import s
from likelihax.support.extras import optional
from likelihax.support.inputs.settings import one_of


def _formulaic() -> Any:
    return optional("formulaic.transforms")


def _labelled(columns: Any, **metadata: Any) -> Any:
    """The columns with formulaic's metadata, such as their names."""
    return optional("formulaic").FactorValues(columns, **metadata)


def scale(data: Any, center: Any = True, scale: Any = True, ddof: float = 1, *, _lesson: Lesson | None = None) -> Any:
    """(x − center)/scale for each column. By default those are the weighted mean and standard deviation."""
    lesson = _lesson or Lesson()
    x = (
        np.column_stack([as_numbers(column) for column in data.values()])
        if isinstance(data, Mapping)
        else as_numbers(data)
    )

    def of_columns(values: np.ndarray, statistic: Callable[..., float]) -> np.ndarray:
        return np.apply_along_axis(lambda column: statistic(*lesson.sample(column)), 0, values)

    if not lesson.state:
        mean = of_columns(x, lambda values, weights: weights @ values / weights.sum())
        middle = mean * center if isinstance(center, bool) else np.asarray(center, float)
        sd = of_columns(
            x - middle, lambda deviations, weights: np.sqrt(weights @ deviations**2 / (weights.sum() - ddof))
        )
        lesson.state.update(center=middle, scale=sd if scale is True else np.asarray(1 if scale is False else scale))
    scaled = (x - lesson.state["center"]) / lesson.state["scale"]
    return dict(zip(data, scaled.T, strict=True)) if isinstance(data, Mapping) else scaled


def center(data: Any, *, _lesson: Lesson | None = None) -> Any:
    return scale(data, scale=False, ddof=0, _lesson=_lesson)


def standardize(
    x: Any, center: Any = True, rescale: Any = True, ddof: float = 0, *, _lesson: Lesson | None = None
) -> Any:
    return scale(x, center, rescale, ddof, _lesson=_lesson)


def poly(x: Any, degree: int = 1, raw: bool = False, *, _lesson: Lesson | None = None) -> Any:
    """Orthonormal polynomials of degrees 1 to `degree`, or with `raw` the plain powers.

    Pₖ₊₁ = (x − alphaₖ)·Pₖ − (normsₖ/normsₖ₋₁)·Pₖ₋₁, and each is divided by the root of its norm.
    """
    lesson, x = _lesson or Lesson(), as_numbers(x)
    if raw:
        return x[:, None] ** np.arange(1, degree + 1)

    def next_polynomial(values: np.ndarray, earlier: list[np.ndarray], alpha: Any, norms: Any) -> np.ndarray:
        k = len(earlier) - 1
        return (values - alpha[k]) * earlier[k] - (norms[k] / norms[k - 1] * earlier[k - 1] if k else 0)

    if not lesson.state:
        values, weights = lesson.sample(x)
        if len(np.unique(values)) <= degree:
            raise ValueError(f"a polynomial of degree {degree} needs more than {degree} distinct values")
        basis, alpha, norms = [np.ones_like(values)], [], [weights.sum()]
        for _ in range(degree):
            alpha.append(weights @ (values * basis[-1] ** 2) / norms[-1])
            basis.append(next_polynomial(values, basis, alpha, norms))
            norms.append(weights @ basis[-1] ** 2)
        lesson.state.update(alpha=np.array(alpha), norms=np.array(norms))
    basis, alpha, norms = [np.ones_like(x)], lesson.state["alpha"], lesson.state["norms"]
    for _ in range(degree):
        basis.append(next_polynomial(x, basis, alpha, norms))
    return _labelled((np.column_stack(basis) / np.sqrt(norms))[:, 1:], column_names=tuple(range(1, degree + 1)))


def _quantiles(values: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """`count` evenly spaced inner quantiles of sorted values, as NumPy's would be with rows repeated by weight."""
    totals = np.cumsum(weights)
    ranks = (totals[-1] - 1) * np.arange(1, count + 1) / (count + 1)
    low, high = (
        values[np.minimum(np.searchsorted(totals, np.floor(ranks) + step, "right"), len(values) - 1)] for step in (0, 1)
    )
    return low + (high - low) * (ranks % 1)


def _knots(
    values: np.ndarray, weights: np.ndarray, count: int | None, given: Any, low: float | None, high: float | None
) -> np.ndarray:
    """The lower bound, the inner knots and the upper bound. The inner ones are `given`, or `count` quantiles."""
    if count is not None and given is not None:
        raise ValueError("give df or knots, and not both")
    if count is not None and count < 0:
        raise ValueError("df is too small for this spline")
    low, high = values[0] if low is None else low, values[-1] if high is None else high
    inside = (values >= low) & (values <= high)
    inner = _quantiles(values[inside], weights[inside], count) if count else sorted([] if given is None else given)
    return np.array([low, *inner, high], float)


def _spline(basis: Any, x: np.ndarray, knots: np.ndarray, extrapolation: Any, lesson: Lesson) -> dict[Any, np.ndarray]:
    """The columns of formulaic's `basis` at x, with NaN where they are undefined.

    A row beyond the bounds is noted as a fault, and is an error only if that row is then used.
    """
    how = one_of("extrapolation", getattr(extrapolation, "value", extrapolation), _EXTRAPOLATIONS)
    beyond, defined = (x < knots[0]) | (x > knots[-1]), np.isfinite(x)
    if how == "raise" and beyond.any():
        lesson.faults.append(
            f"Its spline covers {knots[0]:g} to {knots[-1]:g}. Give it lower_bound= and upper_bound=, or "
            'extrapolation="extend" or "clip".'
        )
    if np.isinf(x).any():
        lesson.faults.append("A spline needs finite values. Drop or correct those rows.")
    defined &= ~beyond | (how not in ("raise", "na"))
    bounds = {"lower_bound": knots[0], "upper_bound": knots[-1], "extrapolation": how}
    columns = basis(np.where(defined, x, knots[0]), knots=knots[1:-1].tolist(), **bounds)
    return {key: np.where(defined, column, np.nan) for key, column in columns.items()}


_EXTRAPOLATIONS = ("raise", "clip", "na", "zero", "extend")


def bs(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: Any = "raise",
    *,
    _lesson: Lesson | None = None,
) -> Any:
    """A B-spline basis, whose inner knots are given, or are the weighted quantiles that make `df` columns."""
    lesson, x = _lesson or Lesson(), as_numbers(x)
    if not lesson.state:
        count = df - degree - include_intercept if df else None
        lesson.state["knots"] = np.pad(
            _knots(*lesson.sample(x), count, knots, lower_bound, upper_bound), degree, "edge"
        )
    padded = lesson.state["knots"]
    basis = functools.partial(_formulaic().basis_spline, degree=degree, include_intercept=include_intercept)
    columns = _spline(basis, x, padded[degree : len(padded) - degree], extrapolation, lesson)
    return _labelled(columns, spans_intercept=include_intercept)


def _cubic(
    cyclic: bool,
    x: Any,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: Any = None,
    extrapolation: Any = "extend",
    *,
    _lesson: Lesson | None = None,
) -> Any:
    """A natural or cyclic cubic spline. Its knots are quantiles of the distinct values, so weights only centre it."""
    lesson, x = _lesson or Lesson(), as_numbers(x).ravel()
    basis = _formulaic().cyclic_cubic_spline if cyclic else _formulaic().natural_cubic_spline
    if not lesson.state:
        if df is None and knots is None:
            raise ValueError("give df or knots")
        values, weights = lesson.sample(x)
        count = df and df - 2 + cyclic + (0 if constraints is None else len(np.atleast_2d(constraints)))
        distinct = np.unique(values)
        knots = _knots(distinct, np.ones(len(distinct)), count, knots, lower_bound, upper_bound)
        if isinstance(constraints, str):
            one_of("constraints", constraints, ["center"])
            free = _spline(basis, values, knots, extrapolation, Lesson()).values()
            constraints = np.array([[np.nansum(weights * column) / weights.sum() for column in free]])
        lesson.state.update(knots=knots, constraints=constraints)
    basis = functools.partial(basis, constraints=lesson.state["constraints"])
    return _spline(basis, x, lesson.state["knots"], extrapolation, lesson)


def C(data: Any, contrasts: Any = None, *, levels: Any = None, spans_intercept: bool = True) -> Declared:
    """Declare the data to be categories, perhaps with contrasts and a list of levels."""
    encoder = None if contrasts is None else _formulaic().C(data, contrasts).__formulaic_metadata__.encoder
    levels = None if levels is None else tuple(levels.tolist() if hasattr(levels, "tolist") else levels)
    return Declared(data.data if isinstance(data, Declared) else data, levels, encoder, spans_intercept)


def hashed(data: Any, levels: int, contrasts: Any = None, *, spans_intercept: bool = False, **options: Any) -> Declared:
    """The data hashed into so many categories."""
    buckets = np.asarray(_formulaic().hashed(data, levels, **options))
    return C(buckets, contrasts, levels=range(levels), spans_intercept=spans_intercept)


_natural = functools.partial(_cubic, False)
LEARNERS: dict[str, Any] = {"center": center, "scale": scale, "standardize": standardize, "poly": poly, "bs": bs}
LEARNERS |= {"s": s, "cr": _natural, "cs": _natural, "cc": functools.partial(_cubic, True)}


def functions(for_format_1: bool) -> dict[str, Any]:
    """The names that every formula can use: formulaic's transforms, with ours in place of those that learn."""
    ours = {"C": C, "hashed": hashed, "offset": lambda values: values, "_product_": lambda *factors: math.prod(factors)}
    ours |= {"censored": censored, "between": between}
    # formulaic's exp10 is x¹⁰, and a fit that was saved with that must go on predicting with it.
    ours["exp10"] = lambda x: np.power(x, 10.0) if for_format_1 else np.power(10.0, x)
    return {**_formulaic().TRANSFORMS, **LEARNERS, **ours}
