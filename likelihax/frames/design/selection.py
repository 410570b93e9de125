"""Which rows of a frame a fit uses. Every factor is computed on the whole frame, and only then are rows left out."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from likelihax.frames.factors.factor import Factor
from likelihax.frames.factors.reach import NEIGHBOURS
from likelihax.frames.factors.values import Values
from likelihax.support.inputs.frames import Frame, bad_rows, numbered
from likelihax.support.warning import shown, warn


class Evaluated(NamedTuple):
    """The factors in every row of a frame. Sets of rows are masks."""

    frame: Frame
    factors: Mapping[str, Factor]
    values: Mapping[str, Values]
    tolerated: Collection[str | None]  # the factors whose gaps the model itself deals with

    def complete(self, ignoring: Collection[str] = ()) -> np.ndarray:
        """A mask of the rows that miss no factor, other than the tolerated ones and those in `ignoring`."""
        gaps = [
            values.gaps for code, values in self.values.items() if code not in self.tolerated and code not in ignoring
        ]
        return ~np.any([np.zeros(len(self.frame), bool), *gaps], axis=0)

    def fitted_rows(self, weighted: np.ndarray, drops: bool) -> np.ndarray:
        """A mask of the `weighted` rows that are complete. An incomplete one is an error, unless the fit `drops` it."""
        self._require_defined(weighted & self.complete([code for code, values in self.values.items() if values.fault]))
        remedy = 'Fill them in, or pass missing="drop" to leave those rows out.'
        gaps = self._gaps(weighted)
        if gaps and not drops:
            raise bad_rows(*next(iter(gaps.items())), "missing", remedy)
        if not (rows := weighted & self.complete()).any():
            raise ValueError(
                f"No row is complete: see {shown(gaps)}." if gaps else "Every weight is 0. Give rows weight."
            )
        self._require_finite(rows)
        return rows

    def rows_like(self, fitted: np.ndarray, keys: Collection[str]) -> np.ndarray:
        """The fitted rows, and those of weight 0 that can keep their places in the data.

        Such a row must be complete and finite, and have no level or group that the fitted rows lack.
        """
        rows = self.complete()
        if np.array_equal(rows, fitted):
            return rows
        for code, values in self.values.items():
            rows &= ~values.infinite & ~values.outside(self.factors[code].levels or ())
        if keys:
            groups = self._groups(keys)
            rows &= np.isin(groups, groups[fitted])
        return rows | fitted

    def predictable_rows(self) -> np.ndarray:
        """A mask of all the rows but those for which a lag has no value. Any other missing value is an error."""
        every = np.ones(len(self.frame), bool)
        self._require_defined(every)
        lags = [
            code
            for code, factor in self.factors.items()
            if code in self.values and factor.reach == NEIGHBOURS and factor.observed_rows(self.frame).all()
        ]
        if gaps := self._gaps(~self.complete(lags), lags):
            raise bad_rows(*next(iter(gaps.items())), "missing", "Fill them in, or drop those rows before you predict.")
        self._require_finite(every)
        return self.complete()

    def taken(self, rows: np.ndarray) -> dict[str, Values]:
        """Each factor's values in this mask of rows, coded by the fit's levels."""
        chosen = slice(None) if rows.all() else rows
        return {code: self.factors[code].recoded(values.take(chosen)) for code, values in self.values.items()}

    def warn_of_lags_across(self, keys: Collection[str]) -> None:
        """Warn of a lag that reads across the groups of `by`, whose factors are `keys`."""
        for factor in (factor for factor in self.factors.values() if keys and factor.reach == NEIGHBOURS):
            groups = self._groups(keys)
            if any(factor.reads_beyond(self.frame, np.flatnonzero(groups == groups[end])) for end in (0, -1)):
                warn(
                    f"The term {factor.name} is computed on the whole frame, so it reads rows of other groups. "
                    "For a lag within each, write x.groupby(group).shift()."
                )

    def _groups(self, keys: Collection[str]) -> np.ndarray:
        """The number of each row's combination of the factors `keys`."""
        codes = np.nan_to_num(np.hstack([self.values[code].table for code in keys]), nan=-1)
        return numbered(codes.astype(np.int64) + 1)

    def _gaps(self, among: np.ndarray, ignoring: Collection[str] = ()) -> dict[str, np.ndarray]:
        """Masks of the rows `among` these that miss a value, by the name of the column or factor to blame."""
        gaps = {
            code: values.gaps & among
            for code, values in self.values.items()
            if code not in (*self.tolerated, *ignoring)
        }
        return {self.factors[code].blamed(self.frame, rows): rows for code, rows in gaps.items() if rows.any()}

    def _require_defined(self, among: np.ndarray) -> None:
        """Raise if a factor is NaN where its inputs are not: the log of a negative number is no missing value."""
        for code, values in self.values.items():
            if values.fault and (rows := values.gaps & among & self.factors[code].observed_rows(self.frame)).any():
                raise bad_rows(self.factors[code].name, rows, "undefined", values.fault)

    def _require_finite(self, among: np.ndarray) -> None:
        for code, values in self.values.items():
            if (rows := values.infinite & among).any():
                raise bad_rows(self.factors[code].name, rows, "infinite", "Drop or correct those rows.")
