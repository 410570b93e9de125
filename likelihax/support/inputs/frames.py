"""The columns of a pandas, polars or pyarrow frame, each as numbers or as categories."""

import copy
import decimal
import difflib
import html
import itertools
import numbers
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from likelihax.support.extras import optional
from likelihax.support.inputs.labels import as_labels, with_categories
from likelihax.support.warning import shown, warn

Levels: TypeAlias = tuple[Any, ...] | None  # None for a column of numbers

MISSING = -1  # the code of a missing category
_MOST_PAIRS_SHOWN = 5
_MOST_BINS_PER_ROW = 4  # up to which `numbered` counts, which is ten times as quick as sorting
# Digits with any sign, separators, exponent, currency or percent sign.
_LOOKS_NUMERIC = re.compile(r"\s*\(?[-+−$€£¥\s]*[.,]?\d[\d.,'’_\s]*([eE][-+]?\d+)?\s*[%$€£¥)-]?\s*")
_MARKUP = re.compile(r"\x1b\[[\d;]*m|<(\w+)>(.+)</\1>|\*\*(\w.*)\*\*")
_NUMBERS = numbers.Real | np.bool_ | decimal.Decimal


class Column(NamedTuple):
    """One column of a frame: numbers, or the codes of categories with their levels."""

    values: np.ndarray  # floats, which are codes if there are levels; NaN where missing
    levels: Levels

    def take(self, rows: np.ndarray) -> "Column":
        """These rows, recoded to keep only the levels that they use."""
        values = self.values[rows]
        if self.levels is None:
            return Column(values, None)
        counts = np.bincount(values[~np.isnan(values)].astype(int), minlength=len(self.levels))
        codes = recoded(Column(values, self.levels), np.cumsum(counts > 0) - 1)
        return Column(codes, tuple(itertools.compress(self.levels, counts)))

    def dummies(self, reduced: bool) -> tuple[tuple[str, ...], np.ndarray]:
        """The suffixes of the dummies' names, and their values: NaN if missing. `reduced` omits the first level."""
        assert self.levels is not None
        codes = self.values[:, None]
        return self.suffixes(reduced), (codes == np.arange(reduced, len(self.levels))) + 0 * codes

    def suffixes(self, reduced: bool) -> tuple[str, ...]:
        return tuple(f"[{'T.' * reduced}{level}]" for level in (self.levels or ())[reduced:])


class Frame:
    """A user's frame of any library, whose columns are found by the text of their names and rows by position."""

    def __init__(self, frame: Any) -> None:
        self._narwhals = optional("narwhals.stable.v2")
        if not self._narwhals.dependencies.is_into_dataframe(frame):
            hint = " Call .collect() on it." if hasattr(frame, "collect") else ""
            raise ValueError(f"A pandas or polars DataFrame is needed here; got a {type(frame).__name__}.{hint}")
        self._frame = self._narwhals.from_native(frame, eager_only=True)
        self.names = tuple(map(str, self._frame.columns))
        self._labels = dict(zip(self.names, self._frame.columns, strict=True))
        self._categories: dict[str, Column] = {}
        self._replaced: dict[str, Any] = {}
        if len(self._labels) < len(self.names):
            raise ValueError(f"Two columns of {list(self._frame.columns)} have the same name as text. Rename one.")

    def __len__(self) -> int:
        return len(self._frame)

    @property
    def index(self) -> Any:
        """The pandas index, or for another library the positions."""
        index = self._narwhals.maybe_get_index(self._frame)
        return optional("pandas").RangeIndex(len(self)) if index is None else index

    def copied(self) -> Any:
        """A deep copy in the user's kind of frame, which no later edit reaches."""
        if not len(self):
            return self._frame.to_native()
        # A clone shares Arrow's buffers, which may be a NumPy array's, and so does taking all rows in their order.
        copied = self._frame[np.arange(-1, len(self)) % len(self)][1:].to_native()
        return copied.set_axis(self.index) if self._frame.implementation.is_pandas_like() else copied

    def with_column(self, name: str, cells: Any) -> "Frame":
        """A frame with these cells in place of the column of that name."""
        series = self._narwhals.from_native(optional("pandas").Series(cells), series_only=True)
        changed = copy.copy(self)
        changed._replaced = {**self._replaced, name: series}
        changed._categories = {other: column for other, column in self._categories.items() if other != name}
        return changed

    def series(self, name: str) -> Any:
        """The column as a narwhals series."""
        if name in self._replaced:
            return self._replaced[name]
        if name not in self._labels:
            raise unknown_column(name, self.names)
        column = self._frame.get_column(self._labels[name])
        return self._narwhals.from_native(with_categories(column.to_native()), series_only=True)

    def is_categorical(self, name: str) -> bool:
        return self.series(name).dtype in (self._narwhals.Categorical, self._narwhals.Enum)

    def is_ordered(self, name: str) -> bool:
        return bool(self.declared(name)) and self._narwhals.is_ordered_categorical(self.series(name))

    def declared(self, name: str) -> list[Any]:
        """The categories that the column's type lists. A polars `Categorical` has no order of the user's."""
        series = self.series(name)
        if not self.is_categorical(name) or (series.implementation.is_polars() and series.dtype != self._narwhals.Enum):
            return []
        return series.cat.get_categories().to_list()

    def categories(self, name: str) -> Column:
        """Any column as categories: in the order that its type declares, or else sorted."""
        if name not in self._categories:
            series = self.series(name)
            if series.dtype.is_integer() and not series.null_count():
                levels, codes = np.unique(series.to_numpy(), return_inverse=True)
                self._categories[name] = Column(codes.astype(float), tuple(levels.tolist()))
            else:
                self._categories[name] = categorise(as_labels(series).tolist(), f"Column {name!r}", self.declared(name))
        return self._categories[name]

    def column(self, name: str, may_be_numeric_text: bool = False) -> Column:
        """Numbers and booleans as floats, and text and categorical types as categories."""
        narwhals, series = self._narwhals, self.series(name)
        if series.dtype.is_numeric() or series.dtype == narwhals.Boolean:
            values = np.full(len(series), np.nan)
            values[~series.is_null().to_numpy().astype(bool)] = series.drop_nulls().to_numpy()
            return Column(values, None)
        column = self.categories(name)
        assert column.levels is not None
        if self.is_categorical(name):
            return column
        if all(isinstance(level, _NUMBERS) for level in column.levels):
            return Column(recoded(column, list(map(float, column.levels))), None)
        if not may_be_numeric_text:
            require_words(name, column.levels)
        require_distinct(name, column.levels)
        return column

    def columns(self) -> dict[str, Column]:
        columns = {name: self.column(name) for name in self.names}
        for name, column in columns.items():
            warn_of_spellings(f"Column {name!r}", column.levels)
        return columns

    def like(self, schema: Mapping[str, Levels]) -> dict[str, Column]:
        """The columns of new rows, coded as the training rows were."""
        return {name: self._like(name, levels) for name, levels in schema.items()}

    def _like(self, name: str, levels: Levels) -> Column:
        if levels is None:
            return self.numbers(name)
        return Column(codes_among(self.categories(name), levels, f"Column {name!r}"), levels)

    def numbers(self, name: str) -> Column:
        """A column of new rows that held numbers in training, and must still."""
        column = self.column(name)
        if column.levels:
            raise ValueError(f"Column {name!r} held numbers in training, but now holds categories. Convert it.")
        return Column(column.values, None)


def unknown_column(name: str, names: Collection[str]) -> ValueError:
    guess = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, names, 1))
    return ValueError(f"The frame has no column {name!r}. It has {shown(names)}.{guess}")


def _is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ == "NAType" or cell != cell


def categorise(cells: list[Any], what: str, declared: Iterable[Any] = ()) -> Column:
    """The cells as codes of their levels, in the `declared` order or else sorted. Unused levels are left out."""
    try:
        present = {cell for cell in set(cells) if not _is_missing(cell)}
        levels = [level for level in declared if level in present] or sorted(present)
    except TypeError:
        kinds = sorted({type(cell).__name__ for cell in cells if not _is_missing(cell)})
        raise ValueError(f"{what} holds {' and '.join(kinds)} values. Make it all numbers, or all text.") from None
    codes = {level: code for code, level in enumerate(levels)}
    return Column(np.fromiter(map(codes.get, cells, itertools.repeat(np.nan)), float, len(cells)), tuple(levels))


def recoded(column: Column, per_level: Iterable[float]) -> np.ndarray:
    """Each row's entry of `per_level`, or NaN where its category is missing."""
    return np.array([*per_level, np.nan])[np.nan_to_num(column.values, nan=MISSING).astype(int)]


def codes_among(column: Column, levels: tuple[Any, ...], what: str) -> np.ndarray:
    """The column's codes among the levels of the fit. A level that the fit never saw is an error."""
    assert column.levels is not None
    codes = {level: code for code, level in enumerate(levels)}
    if unseen := [level for level in column.levels if level not in codes]:
        known = {_spelling(str(level)): level for level in levels}
        close = difflib.get_close_matches(_spelling(str(unseen[0])), known, 1, 0.8)
        guess = "".join(f"Did you mean {_distinct_reprs(known[match], unseen[0])[0]}? " for match in close)
        raise ValueError(
            f"{what} holds {shown(unseen)}, which the fit never saw; its categories are {shown(levels)}. "
            f"{guess}Drop or recode those rows, or fit again with them."
        )
    return recoded(column, (codes[level] for level in column.levels))


def require_words(name: str, levels: tuple[Any, ...]) -> None:
    """Raise unless the levels are text, and mostly not numbers, which would each get a dummy of their own."""
    if not all(isinstance(level, str) for level in levels):
        raise ValueError(
            f"Column {name!r} holds {type(levels[0]).__name__} values such as {levels[0]}. Convert it to numbers, such "
            "as days since a start; or if its values are categories, give it a categorical type."
        )
    numeric = [level for level in levels if _LOOKS_NUMERIC.fullmatch(level)]
    if 2 * len(numeric) > len(levels):
        others = sorted(set(levels) - set(numeric))
        raise ValueError(
            f"Column {name!r} holds numbers stored as text, such as {numeric[0]!r}"
            + (f", beside {shown(others, 3)}" if others else "")
            + ". Convert it to numbers; or if they are categories, give it a categorical type, or use C() in a formula."
        )


def require_distinct(name: str, levels: tuple[Any, ...]) -> None:
    """Raise if two levels differ only by the spaces around them."""
    seen: dict[str, Any] = {}
    for level in levels:
        if (other := seen.setdefault(str(level).strip(), level)) != level:
            raise ValueError(
                f"Column {name!r} holds both {other!r} and {level!r}, which differ only by spaces. "
                "Strip them; or if they are meant to differ, give the column a categorical type."
            )


def _spelling(text: str) -> str:
    """A key on which spellings of one level agree.

    It is the first line of the text, without case, width, spacing, markup, marks that do not show, or a final stop.
    """
    plain = _MARKUP.sub(r"\2\3", unicodedata.normalize("NFKC", html.unescape(text)).casefold())
    line = re.split(r"[\n\t]", plain.strip())[0]
    return " ".join("".join(sign for sign in line if sign.isprintable()).split()).rstrip(".,;:!。")


def _distinct_reprs(one: Any, other: Any) -> tuple[str, str]:
    """The `repr` of each, with escapes if they would otherwise look the same."""
    show = ascii if unicodedata.normalize("NFC", repr(one)) == unicodedata.normalize("NFC", repr(other)) else repr
    return show(one), show(other)


def warn_of_spellings(what: str, levels: Levels) -> None:
    """Warn of levels that are probably one level spelt in two ways."""
    seen: dict[str, str] = {}
    twins = [(seen.setdefault(_spelling(level), level), level) for level in levels or () if isinstance(level, str)]
    if pairs := [" and ".join(_distinct_reprs(one, other)) for one, other in twins if one != other]:
        more = " and more" * (len(pairs) > _MOST_PAIRS_SHOWN)
        warn(
            f"{what} holds {'; '.join(pairs[:_MOST_PAIRS_SHOWN])}{more}. Each pair is probably one level "
            "spelt in two ways, but is fitted as two. Recode them; or in a formula, list both in C(..., levels=[...])."
        )


def bad_rows(name: str, rows: np.ndarray, kind: str, remedy: str) -> ValueError:
    """The error for a column with values of this `kind` in the rows that the mask marks."""
    return ValueError(
        f"Column {name!r} has {kind} values in {rows.sum():,} of {len(rows):,} rows, first at row {np.argmax(rows)} "
        f"(counting from 0). {remedy}"
    )


def require_finite(columns: Mapping[str, Column], remedy: str | None) -> None:
    """Raise for an infinite value, and for a missing one unless `remedy`, the advice for that, is None."""
    for name, column in columns.items():
        if np.isinf(column.values).any():
            raise bad_rows(name, np.isinf(column.values), "infinite", "Drop or correct those rows.")
        if remedy is not None and np.isnan(column.values).any():
            raise bad_rows(name, np.isnan(column.values), "missing", remedy)


def numbered(codes: np.ndarray) -> np.ndarray:
    """A number from 0 for each row of a matrix of codes: equal for equal rows, and rising in their sorted order."""
    numbers = np.zeros(len(codes), np.int64)
    for column in codes.T:
        pairs = numbers * (column.max(initial=0) + 1) + column
        if pairs.min(initial=0) >= 0 and pairs.max(initial=0) <= _MOST_BINS_PER_ROW * len(pairs):
            numbers = (np.cumsum(np.bincount(pairs) > 0) - 1)[pairs]
        else:
            numbers = np.unique(pairs, return_inverse=True)[1]
    return numbers
