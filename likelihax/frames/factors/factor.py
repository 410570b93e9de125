"""One factor of a formula, with all that it learned from the fitted rows."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from likelihax.frames.factors.columns import Categories, categories_of, digest, input_series
from likelihax.frames.factors.expression import Expression, Memory
from likelihax.frames.factors.reach import ALL_ROWS, NEIGHBOURS, OWN_ROW, find_reach, reads_beyond
from likelihax.frames.factors.values import ROUNDING, Values
from likelihax.frames.formula import STAND_IN, Scope
from likelihax.support.inputs.frames import Frame, Levels, unknown_column
from likelihax.support.warning import shown, warn

_COLUMN_IN_C = re.compile(rf"C\({STAND_IN.pattern}(,((?!{STAND_IN.pattern}).)*)?\)")
_COLUMN = re.compile(rf"{STAND_IN.pattern}|_labels_\({STAND_IN.pattern}\)")
_FOR_FUNCTIONS_OF_R = {
    "cbind": ' For successes out of trials, put the successes left of the tilde, and add trials="column".',
    "Surv": ' Write censored(time, observed), with lhx.Cox() or lhx.Regression("weibull").',
    "factor": " Write C(column).",
    "ns": ' For a natural spline, write cr(x, df=4, constraints="center").',
}


def labels_of(scope: Scope, column: str) -> str:
    """The code of a factor that takes any column as categories, as it is."""
    return f"_labels_({scope.stand_in(column)})"


@dataclasses.dataclass
class Factor:
    """A column, or a Python expression of columns, and the state that gives new rows the fitted rows' coding.

    Its fields after `scope` are part of the saved format.
    """

    scope: Scope
    code: str
    categories: dict[str, Categories | None] = dataclasses.field(default_factory=dict)  # of its columns
    memory: Memory = dataclasses.field(default_factory=dict)
    levels: Levels = None
    reach: str = OWN_ROW  # which rows its value in one row depends on
    digest: str = ""  # of the fitted columns, if it reads all rows
    in_floats: bool = False  # whether the code gets numbers as floats, and text as categories
    is_migrated: bool = False  # from format 1, so its reach was never tried

    @property
    def name(self) -> str:
        return self.columns[0] if self.is_column else self.scope.restore(self.code)

    @property
    def columns(self) -> list[str]:
        return self.scope.columns_in(self.code)

    @property
    def is_column(self) -> bool:
        return _COLUMN.fullmatch(self.code) is not None

    @property
    def subject(self) -> str:
        """The name to use in messages: the column's, if the factor is a column or C(column), and else the factor's."""
        return self.columns[0] if self.is_column or _COLUMN_IN_C.fullmatch(self.code) else self.name

    def learn(self, frame: Frame, weights: np.ndarray) -> Values:
        """Its values in every row, after learning afresh from the rows that have weight."""
        if self.code.startswith("_labels_"):
            return Values.of_column(frame.categories(self.subject))
        self.categories, self.memory = {name: categories_of(frame, name) for name in self.columns}, {}
        if self.is_column:
            return Values.of_column(frame.column(self.subject))
        columns = self._columns(frame)
        values, self.memory = self._evaluate(frame, columns, weights)
        if values.levels and not re.match(r"(C|hashed)\(", self.code):
            self._require_sound_text(frame, may_be_numeric=False)  # Twice the text "1" is the category "11".
        self.reach = self._reach(columns, values)
        if self.reach == ALL_ROWS and any(found and found.kind == "text" for found in self.categories.values()):
            # Code such as pd.get_dummies reads only its own row once the text has fixed categories.
            self.in_floats = dataclasses.replace(self, in_floats=True)._reach(columns, values) == OWN_ROW
            self.reach = OWN_ROW if self.in_floats else ALL_ROWS
        if self.reach == ALL_ROWS:
            self.digest = digest(columns)
        return self._with_gaps(values, columns)

    def values(self, frame: Frame, are_new: bool = False) -> Values:
        """Its values in every row, from what it has learned.

        If it reads all rows, it refuses rows that `are_new`, unless they are exactly the fitted ones.
        """
        if self.is_column:
            is_coded = self.levels is not None
            return Values.of_column(frame.categories(self.subject) if is_coded else frame.numbers(self.subject))
        columns = self._columns(frame)
        if are_new and self.reach == ALL_ROWS and not (columns and self.digest == digest(columns)):
            self._refuse_new_rows()
        values, _ = self._evaluate(frame, columns, None)
        # New rows are tried too: only a gap may show that a term fills it from the other rows.
        if are_new and len(frame) and self.reach == OWN_ROW and self._reach(columns, values) == ALL_ROWS:
            self._refuse_new_rows()
        return self._with_gaps(values, columns)

    def fix_levels(self, values: Values, rows: np.ndarray) -> None:
        """Set the levels to those that the formula lists, or else to those that occur in these rows."""
        if values.n_declared:
            self.levels = (values.levels or ())[: values.n_declared]
        else:
            self.levels = values.column.take(rows).levels

    def recoded(self, values: Values) -> Values:
        """The values with their categories coded by the fit's levels. Any other category is an error."""
        if self.levels is None and (values.levels is None or (self.is_migrated and values.n_declared)):
            return values  # Format 1 has no levels for hashed().
        if values.levels is None and values.gaps.all():
            values = values._replace(levels=(), spans_intercept=True)
        if values.levels is None or self.levels is None:
            raise ValueError(f"{self.name} is of another type than in the fit. Give its columns the same types.")
        if values.n_declared and values.outside(self.levels).any():
            unknown = values.column.take(np.flatnonzero(values.outside(self.levels))).levels or ()
            raise ValueError(
                f"A term of {self.subject!r} has a category outside its levels: {shown(unknown)}. "
                "Drop or recode those rows."
            )
        return values.among(self.levels, f"Column {self.subject!r}")

    def blamed(self, frame: Frame, rows: np.ndarray) -> str:
        """The name to blame for this mask of bad rows: a column that is missing in the first, or else the factor."""
        columns = {} if self.is_column else self._columns(frame)
        return next((name for name, series in columns.items() if series.isna().iloc[np.argmax(rows)]), self.subject)

    def matched_columns(self) -> list[str]:
        """The text or categorical columns that the code tests for equality."""
        return [name for name in self._expression.matched_columns() if self.categories.get(name)]

    def reads_beyond(self, frame: Frame, rows: np.ndarray) -> bool:
        """Whether these rows get other values by themselves than they do in the whole frame."""
        columns = self._columns(frame)
        return reads_beyond(self._reevaluate, columns, self._reevaluate(columns, len(frame)), rows)

    def observed_rows(self, frame: Frame) -> np.ndarray:
        """A mask of the rows in which none of its columns is missing."""
        return ~np.any(
            [np.zeros(len(frame), bool), *(series.isna() for series in self._columns(frame).values())], axis=0
        )

    @property
    def _expression(self) -> Expression:
        return Expression(self.code, self.scope, self.categories, self.in_floats, self.is_migrated)

    def _columns(self, frame: Frame) -> dict[str, Any]:
        return {name: input_series(frame, name, self.categories[name]) for name in self.columns}

    def _evaluate(self, frame: Frame, columns: Mapping[str, Any], weights: Any) -> tuple[Values, Memory]:
        """Evaluate the expression, and turn any failure into a message that names the term."""
        is_plain_c = _COLUMN_IN_C.fullmatch(self.code) is not None
        try:
            values, memory = self._expression.evaluate(columns, len(frame), self.memory, weights)
        except Exception as error:
            if isinstance(error, NameError) and error.name and re.search(rf"\b{error.name}\b(?!\()", self.code):
                raise unknown_column(error.name, frame.names) from None
            self._require_sound_text(frame, may_be_numeric=is_plain_c)  # That error would say more.
            reason = self.scope.restore(str(error)).rstrip(".")
            hint = _FOR_FUNCTIONS_OF_R.get(str(error.name), "") if isinstance(error, NameError) else ""
            raise ValueError(f"The term {self.name} cannot be computed: {reason}.{hint}") from error
        return values._replace(are_digits=values.are_digits and is_plain_c), memory

    def _require_sound_text(self, frame: Frame, may_be_numeric: bool) -> None:
        """Raise the frame's own error for any text column that cannot stand as a category."""
        for name in filter(self.categories.get, self.columns):
            frame.column(name, may_be_numeric)

    def _reevaluate(self, columns: Mapping[str, Any], n_rows: int) -> Values:
        """The values on other columns, with nothing learned."""
        return self._expression.evaluate(columns, n_rows, self.memory)[0]

    def _reach(self, columns: Mapping[str, Any], values: Values) -> str:
        is_plain = _COLUMN_IN_C.fullmatch(self.code) and "C" not in self.scope.variables
        return OWN_ROW if is_plain else find_reach(self._reevaluate, columns, values)

    def _refuse_new_rows(self) -> None:
        """Refuse new rows for a factor that reads all rows; or only warn, if it comes from a file of format 1."""
        problem = (
            f"The term {self.name} reads other rows than its own, so it would mean something else in new ones. "
            "Use center(), scale() or fixed numbers in it, or add it to the frame as a column, and fit again."
        )
        if not self.is_migrated:
            raise ValueError(problem)
        warn(f"These predictions hold only if the rows are exactly those that were fitted. {problem}")

    def _with_gaps(self, values: Values, columns: Mapping[str, Any]) -> Values:
        """The values, made missing in each row that misses an input.

        Code that deals with missing values is exempt. For a lag, so is a row whose value does not depend on what is
        missing: it is the same when that is filled with the column's least value and with its greatest.
        """
        with_gaps = [name for name, series in columns.items() if series.hasnans]
        handled = self._expression.gap_handled_columns() if with_gaps else []
        for name in (name for name in with_gaps if name not in handled):
            gaps = columns[name].isna().to_numpy()
            if self.reach == NEIGHBOURS and not gaps.all():
                observed = columns[name].dropna().sort_values(key=_comparable)
                filled = ({**columns, name: columns[name].fillna(observed.iloc[end])} for end in (0, -1))
                low, high = (self._reevaluate(version, len(gaps)) for version in filled)
                gaps = gaps & ~low.equals(high, ROUNDING)
            values = values.without(gaps)
        return values


def _comparable(series: Any) -> Any:
    """A sort key under which objects of mixed types compare."""
    return series.astype(str) if series.dtype == object else series
