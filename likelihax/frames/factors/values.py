"""A factor's values in one form, whatever its expression returned, and the columns that they make."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from likelihax.densities.censoring import Censored
from likelihax.frames.encoding import require_room
from likelihax.frames.factors.lesson import Declared
from likelihax.support.extras import optional
from likelihax.support.inputs.frames import Column, Frame, Levels, codes_among, recoded, require_distinct
from likelihax.support.warning import shown

ROUNDING = 1e-12  # the tolerance of `Values.equals` for two computations that should agree


class Values(NamedTuple):
    """A factor's value in each row: columns of numbers, or one column of codes into `levels`."""

    table: np.ndarray  # (n, k) floats, or (n, 1) codes if there are levels; NaN where missing
    levels: Levels = None
    suffixes: tuple[str, ...] = ("",)  # for the names of the columns of numbers
    spans_intercept: bool = False  # whether its columns add up to a constant, as all of a category's dummies do
    n_declared: int = 0  # how many of the levels, from the first, the formula lists
    encoder: Callable[..., Any] | None = None  # formulaic's, for contrasts other than the default
    are_digits: bool = False  # whether False and True are named 0 and 1
    fault: str = ""  # why values came out as NaN, other than for a missing input
    censoring: Any = None  # the structure of a censored response, whose fields are the columns

    @classmethod
    def of_column(cls, column: Column) -> "Values":
        return cls(column.values[:, None], column.levels, spans_intercept=column.levels is not None)

    @property
    def column(self) -> Column:
        return Column(self.table[:, 0], self.levels)

    @property
    def infinite(self) -> np.ndarray:
        """A mask of the rows with an infinite value. A censored response has none: there, infinity is an open end."""
        return np.isinf(self.table).any(axis=1) & (self.censoring is None)

    @property
    def gaps(self) -> np.ndarray:
        """A mask of the rows with a missing value."""
        return np.isnan(self.table).any(axis=1)

    def take(self, rows: Any) -> "Values":
        return self._replace(table=self.table[rows])

    def without(self, rows: np.ndarray) -> "Values":
        """A copy that is missing in this mask of rows."""
        return self._replace(table=np.where(rows[:, None], np.nan, self.table))

    def among(self, levels: tuple[Any, ...], what: str) -> "Values":
        """The values recoded by these levels. A row of any other level is an error, which names `what`."""
        if levels == self.levels:
            return self._replace(levels=levels)
        used = self.column.take(np.arange(len(self.table)))
        return self._replace(table=codes_among(used, levels, what)[:, None], levels=levels)

    def outside(self, levels: tuple[Any, ...]) -> np.ndarray:
        """A mask of the rows whose category is not among these levels."""
        known = set(levels)
        return np.isin(self.table[:, 0], [code for code, level in enumerate(self.levels or ()) if level not in known])

    def equals(self, other: "Values", tolerance: float) -> np.ndarray:
        """A mask of the rows that agree. The tolerance is relative to a value, or to its column's range if less."""
        if (self.levels is None) != (other.levels is None) or self.suffixes != other.suffixes:
            return np.zeros(len(self.table), bool)
        if self.levels is not None and other.levels is not None:
            codes = {level: code for code, level in enumerate(self.levels)}
            mine, theirs = self.column.values, recoded(other.column, (codes.get(level, -1) for level in other.levels))
            return (mine == theirs) | (np.isnan(mine) & np.isnan(theirs))
        if np.array_equal(self.table, other.table):
            return np.ones(len(self.table), bool)
        finite = np.nan_to_num(self.table, posinf=0, neginf=0)
        size, extent = np.abs(finite), np.ptp(finite, axis=0)
        slack = tolerance * np.minimum(size, np.where(extent > 0, extent, np.inf)) + 1e-14 * (1 + size.max(axis=0))
        return np.isclose(other.table, self.table, 0, slack, equal_nan=True).all(axis=1)

    def width(self, reduced: bool) -> int:
        """How many columns it makes. `reduced` leaves out the one that an intercept would repeat."""
        return len(self.suffixes if self.levels is None else self.levels) - reduced

    def per_row(self, reduced: bool) -> int:
        """In how many of its columns one row can have an entry."""
        if self.levels is None or (self.encoder is not None and (self._coding(reduced)[0] != 0).sum(axis=1).max() > 1):
            return self.width(reduced)
        return min(self.width(reduced), 1)

    def entries(self, reduced: bool) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
        """Its columns in sparse form: the positions of each row's entries, their values, and the columns' suffixes."""
        if self.censoring is not None:
            raise ValueError("censored() and between() make a response, so they stand left of the tilde.")
        if self.levels is None:
            return np.arange(self.width(reduced))[None], self.table[:, reduced:], self.suffixes[reduced:]
        codes = np.nan_to_num(self.table[:, 0]).astype(int)
        if self.encoder is None:
            column_of_level, suffixes = np.arange(len(self.levels))[:, None] - reduced, self.column.suffixes(reduced)
            places, coding = (
                np.maximum(column_of_level, 0)[:, : len(suffixes)],
                (column_of_level >= 0)[:, : len(suffixes)],
            )
        else:
            coding, suffixes = self._coding(reduced)
            places = np.broadcast_to(np.arange(len(suffixes)), coding.shape)
            if suffixes and (coding != 0).sum(axis=1).max() <= 1:
                places, coding = np.argmax(coding != 0, axis=1)[:, None], coding.sum(axis=1, keepdims=True)
        return places[codes], coding[codes] + 0 * self.table, tuple(map(self._tidied, suffixes))  # 0·NaN keeps gaps.

    def _coding(self, reduced: bool) -> tuple[np.ndarray, tuple[str, ...]]:
        """The contrast matrix, with a row for each level, and the suffixes of its columns."""
        assert self.levels is not None and self.encoder is not None
        require_room(len(self.levels), len(self.levels), "A contrast")
        pandas, spec = optional("pandas"), optional("formulaic").ModelSpec([], output="numpy")
        levels = pandas.Series(pandas.Categorical.from_codes(range(len(self.levels)), list(self.levels)))
        coded = self.encoder(levels, reduced_rank=reduced, drop_rows=[], encoder_state={}, model_spec=spec)
        return _numbers(coded, len(levels), "A contrast")

    def _tidied(self, suffix: str) -> str:
        """The suffix, spelt the same whether whole numbers came as floats, integers or booleans."""
        if self.are_digits:
            suffix = suffix.replace("True", "1").replace("False", "0")
        return re.sub(r"^(\[(?:[A-Z]\.)?-?\d+)\.0\]$", r"\1]", suffix)


def as_values(result: Any, n_rows: int, name: str) -> Values:
    """Whatever an expression returned, as `Values`: a censored response, categories, a table or one column."""
    if isinstance(result, Censored):
        fields, structure = jax.tree.flatten(result)
        return Values(_numbers(dict(enumerate(fields)), n_rows, name)[0], censoring=structure)
    metadata = getattr(result, "__formulaic_metadata__", None)
    if metadata is not None and metadata.kind.value == "categorical" and not metadata.encoded:
        result = Declared(result.__wrapped__, None, metadata.encoder, metadata.spans_intercept)
    if isinstance(result, Declared):
        return _categories(result, n_rows, name)
    if isinstance(result, Mapping) or hasattr(result, "tocsr") or np.ndim(result) == 2:
        table, suffixes = _numbers(result, n_rows, name)
        return Values(table, None, suffixes, metadata is not None and metadata.spans_intercept)
    return Values.of_column(_column(result, n_rows, name))


def _categories(declared: Declared, n_rows: int, name: str) -> Values:
    """Declared categories as codes. The levels that the formula lists come first, and any others after them."""
    series = _series(declared.data, n_rows, name)
    frame = Frame(series.to_frame(name))
    if series.dtype.kind == "O" and not frame.is_categorical(name):
        require_distinct(name, frame.categories(name).levels or ())
    values = Values.of_column(frame.categories(name))._replace(
        spans_intercept=declared.spans_intercept, encoder=declared.encoder, are_digits=series.dtype.kind == "b"
    )
    if declared.levels is None:
        return values
    if len(set(declared.levels)) < len(declared.levels):
        raise ValueError(f"its levels {shown(declared.levels)} repeat")
    others = tuple(level for level in values.levels or () if level not in set(declared.levels))
    return values.among(declared.levels + others, name)._replace(n_declared=len(declared.levels))


def _series(result: Any, n_rows: int, name: str) -> Any:
    """The result as a series in the frame's order.

    The columns go in with the index 0, 1, 2 ..., so a result's index says which row each value is for.
    """
    pandas, result = optional("pandas"), getattr(result, "__wrapped__", result)
    if isinstance(result, pandas.Series) and not result.index.equals(pandas.RangeIndex(n_rows)):
        rows = result.index.get_level_values(-1)
        if rows.dtype.kind == "i" and rows.is_unique and rows.isin(range(n_rows)).all():
            return result.set_axis(rows).reindex(range(n_rows))
    if np.shape(result) != (n_rows,):
        raise ValueError(f"it has the shape {np.shape(result)}, and a value is needed for each of {n_rows:,} rows")
    return pandas.Series(result if hasattr(result, "isna") else np.asarray(result)).reset_index(drop=True)


def _column(result: Any, n_rows: int, name: str) -> Column:
    is_in_order = isinstance(result, np.ndarray) and result.shape == (n_rows,)
    result = result if is_in_order and result.dtype.kind in "biuf" else _series(result, n_rows, name)
    if isinstance(result.dtype, np.dtype) and result.dtype.kind in "biuf":
        return Column(np.array(result, float), None)
    is_text = optional("pandas").api.types.infer_dtype(result) == "string"  # as from k.astype(str)
    return Frame(result.to_frame(name)).column(name, may_be_numeric_text=is_text)


def _numbers(result: Any, n_rows: int, name: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """A result of several columns as a table of floats, and the suffixes of their names."""
    metadata = getattr(result, "__formulaic_metadata__", None)
    if isinstance(result, Mapping) or hasattr(result, "columns"):
        parts = {key: part for key, part in result.items() if not str(key).startswith("__")}
    else:
        table = result.toarray() if hasattr(result, "tocsr") else np.asarray(result)
        parts = dict(zip(getattr(metadata, "column_names", None) or range(table.shape[1]), table.T, strict=True))
    columns = [_column(part, n_rows, name) for part in parts.values()]
    if any(column.levels is not None for column in columns):
        raise ValueError("a term of several columns must hold numbers, and this has categories")
    form = getattr(metadata, "format", "{name}[{field}]")
    table = np.column_stack([np.empty((n_rows, 0)), *(column.values for column in columns)])
    return table, tuple(form.format(name="", field=key) for key in parts)
