"""A frame's columns as a formula's expressions get them: as pandas series, whichever library made the frame."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from likelihax.support.extras import optional
from likelihax.support.inputs.frames import Column, Frame, categorise, codes_among, require_distinct, require_words
from likelihax.support.inputs.labels import times_in_pandas


class Categories(NamedTuple):
    """A column's levels in the fit. New rows get the same, so that an order or a code keeps its meaning."""

    levels: tuple[Any, ...]
    kind: str  # "text", "unordered" or "ordered"


def categories_of(frame: Frame, name: str) -> Categories | None:
    """The levels and kind of a categorical or text column; None for any other."""
    if frame.is_categorical(name):
        levels = frame.declared(name) or frame.categories(name).levels or ()
        return Categories(tuple(levels), "ordered" if frame.is_ordered(name) else "unordered")
    if (
        frame.series(name).dtype.is_numeric()
        or optional("pandas").api.types.infer_dtype(_as_pandas(frame, name)) != "string"
    ):
        return None
    return Categories(frame.categories(name).levels or (), "text")


def _as_pandas(frame: Frame, name: str) -> Any:
    """The column as a pandas series with the index 0, 1, 2 ..., and values as near to the original as can be."""
    pandas, series = optional("pandas"), frame.series(name)
    if isinstance(series.to_native(), pandas.Series):
        return series.to_native().reset_index(drop=True)
    if series.dtype.is_float() or (series.dtype.is_integer() and not series.null_count()):
        return pandas.Series(series.to_numpy())
    if getattr(series.dtype, "time_unit", None):
        return times_in_pandas(series)
    cells = pandas.Series(series.to_list(), dtype=object)
    return pandas.to_datetime(cells) if pandas.api.types.infer_dtype(cells) in ("date", "datetime") else cells


def input_series(frame: Frame, name: str, categories: Categories | None) -> Any:
    """The series that an expression gets for a column, which had these `categories` in the fit.

    Floats become float64. Integers and booleans keep their types, and are nullable only if values are missing.
    """
    if categories is not None and categories.kind != "text":
        return _categorical(frame.categories(name), name, categories.levels, categories.kind == "ordered")
    pandas, series = optional("pandas"), _as_pandas(frame, name)
    series = series.astype(object) if frame.is_categorical(name) else series
    kind = pandas.api.types.infer_dtype(series)
    if kind == "string" and categories is None:
        raise ValueError(f"Column {name!r} held numbers in training, but now holds categories. Convert it.")
    if kind in ("floating", "decimal", "mixed-integer-float") or (kind == "empty" and categories is None):
        return pandas.Series(frame.column(name).values)
    if kind in ("integer", "boolean") and not (isinstance(series.dtype, np.dtype) and series.dtype.kind != "O"):
        cells = series.astype(object).where(series.notna(), None).tolist()
        return pandas.Series(pandas.array(cells) if series.hasnans else cells)
    return series.infer_objects()


def is_whole(series: Any) -> bool:
    """Whether the series holds integers or booleans."""
    return series.dtype.kind in "biu"


def as_floats(series: Any) -> Any:
    """Integers and booleans as floats; any other series as it is."""
    return optional("pandas").Series(series.to_numpy(float, na_value=np.nan)) if is_whole(series) else series


def as_categorical(name: str, series: Any, levels: tuple[Any, ...]) -> Any:
    """A text column as a pandas categorical with these levels, which must be distinct and not numbers in disguise."""
    require_words(name, levels)
    require_distinct(name, levels)
    return _categorical(categorise(series.tolist(), name), name, levels, ordered=False)


def _categorical(column: Column, name: str, levels: tuple[Any, ...], ordered: bool) -> Any:
    pandas, codes = optional("pandas"), np.nan_to_num(codes_among(column, levels, f"Column {name!r}"), nan=-1)
    return pandas.Series(pandas.Categorical.from_codes(codes.astype(int), list(levels), ordered))


def as_exact(series: Any) -> Any:
    """Integers as Python's, which do not overflow; booleans as floats; any other series as it is."""
    return series.astype(object) if series.dtype.kind in "iu" else as_floats(series)


def rows_of(columns: Mapping[str, Any], rows: Any) -> dict[str, Any]:
    return {name: series.iloc[rows].reset_index(drop=True) for name, series in columns.items()}


def digest(columns: Mapping[str, Any]) -> str:
    """A hash of the columns' values, which recognises the fitted rows without keeping them."""
    hasher = hashlib.sha256()
    for series in columns.values():
        if series.dtype.kind in "biuf":
            hasher.update(np.nan_to_num(series.to_numpy("<f8", na_value=np.nan), nan=-np.pi).tobytes())
        else:
            hasher.update(repr(list(map(str, series.astype(object).where(series.notna(), None)))).encode())
    return hasher.hexdigest()
