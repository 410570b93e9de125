"""A design's inputs as one column of the frame is changed, through every term that reads it."""

import functools
from typing import Any

import jax
import numpy as np

from likelihax.frames.after.cases import Cases
from likelihax.frames.after.population import MixedInputs
from likelihax.frames.design.design import Design
from likelihax.frames.design.wide import Wide
from likelihax.frames.factors.columns import input_series
from likelihax.frames.factors.factor import Factor
from likelihax.frames.factors.reach import ALL_ROWS
from likelihax.frames.factors.values import Values
from likelihax.support.inputs.frames import Levels
from likelihax.support.trees import replaced

_IN_STEPS = "Compare predictions() at two of its values, or add the bins to the frame as a column of categories."
# Two step sizes agree within these shares: of a column's total slope, and of the largest slope in any.
_SHARE_OF_TOTAL, _SHARE_OF_LARGEST = 1e-2, 1e-3


class NoEffect(ValueError):
    """A column has no marginal effect, for the reason that the message gives."""


class Variations:
    """The inputs of some rows with one column set to a level, and their derivatives in a numeric column."""

    def __init__(self, design: Design, cases: Cases, with_random: bool = False) -> None:
        """`with_random` gives `MixedInputs`, which have the random terms' columns too."""
        self.design, self.cases, self.with_random = design, cases, with_random
        self.codes = list(dict.fromkeys([*design.inputs, *design.random_inputs * with_random]))
        self.columns = list(
            dict.fromkeys(name for predictor in design.predictors for name in predictor.terms_of_inputs)
        )

    def readers(self, column: str) -> list[Factor]:
        """The factors that read the column."""
        return [factor for code in self.codes if column in (factor := self.design.factors[code]).columns]

    def series(self, column: str) -> Any:
        """The column in every row of the frame, as a term gets it."""
        readers = self.readers(column)
        return input_series(self.cases.frame, column, readers[0].categories.get(column) if readers else None)

    def levels(self, column: str) -> Levels:
        """The column's levels in the fit's order; None if it is numeric. A boolean has levels."""
        coded = [factor.levels for factor in self.readers(column) if factor.levels and factor.subject == column]
        if levels := next(iter(coded), (self.design.schema or {}).get(column)):
            return tuple(int(level) if isinstance(level, float) and level.is_integer() else level for level in levels)
        return (False, True) if self.series(column).dtype.kind == "b" else None

    def at_level(self, column: str, level: Any) -> tuple[Any, ...]:
        """The inputs, with the column at this level in every row."""
        return self._inputs(self._values(column, [level] * len(self.cases.frame)))

    def rates(self, column: str) -> tuple[Any, ...]:
        """The derivatives of the inputs in the column, by finite differences that must agree over two step sizes."""
        series = self.series(column)
        if series.dtype.kind not in "iuf":
            raise NoEffect(f"It holds {series.dtype} values. Add a column of numbers, such as days, and fit that.")
        x, readers = series.to_numpy(float, na_value=np.nan), self.readers(column)
        if any(factor.levels or self._base[factor.code].levels for factor in readers):
            raise NoEffect(f"A term makes categories of it, so it has no slope. {_IN_STEPS}")
        if not self.design.takes_any_number:
            raise NoEffect("Its density is of whole numbers, so it has no slope. Compare predictions() at two values.")
        observed = x[self.cases.positions][np.isfinite(x[self.cases.positions])]
        spread = np.std(observed) or np.max(np.abs(observed), initial=0) or 1
        step = np.maximum(1e-6 * np.clip(np.abs(x), 1e-4 * spread, spread), 1e-10 * np.abs(x))
        if all(factor.is_column for factor in readers):  # The inputs are linear in it.
            return self._differences(column, x, np.full_like(x, spread))
        near, far = (self._differences(column, x, multiple * step) for multiple in (1, 4))
        if len(np.unique(observed)) > 1 and not any(abs(table).sum() for table in _tables(near)):
            raise NoEffect(f"Its terms change in steps, so it has no slope. {_IN_STEPS}")
        for one, other in zip(_tables(near), _tables(far), strict=True):
            allowed = _SHARE_OF_TOTAL * abs(one).sum(axis=0) + _SHARE_OF_LARGEST * abs(one).max()
            if np.any(abs(one - other).sum(axis=0) > allowed):
                raise NoEffect(f"A term jumps, or is infinitely steep, at some of its values. {_IN_STEPS}")
        return near

    def _differences(self, column: str, x: np.ndarray, step: np.ndarray) -> tuple[Any, ...]:
        """Central differences of the inputs in the column; one-sided where a term ends, as a spline does."""
        rows, sides = self.cases.positions, []
        for moved in (x - step, x + step):
            values = self._values(column, moved)
            ended = np.any([value.gaps | value.infinite for value in values.values()], axis=0)
            for code, value in values.items():
                values[code] = value._replace(table=np.where(ended[:, None], self._base[code].table, value.table))
            sides.append((self._inputs(values), np.where(ended, x, moved)[rows]))
        width = sides[1][1] - sides[0][1]

        def rate(behind: Any, ahead: Any) -> Any:
            if isinstance(ahead, Wide):
                per_unit: Any = 1 / np.where(width == 0, np.inf, width)[:, None]
                return replaced(ahead, values=((ahead.values - behind.values) * per_unit).tocsr())
            with np.errstate(invalid="ignore"):
                return np.nan_to_num((np.asarray(ahead) - np.asarray(behind)).T / width).T  # A gap has no slope.

        return jax.tree.map(rate, sides[0][0], sides[1][0])

    @functools.cached_property
    def _base(self) -> dict[str, Values]:
        """Each factor's values in the unchanged frame."""
        return {code: self.design.factors[code].values(self.cases.frame) for code in self.codes}

    def _values(self, column: str, cells: Any) -> dict[str, Values]:
        """The values of the factors that read the column, once it holds `cells`."""
        if any(column in keys for keys in self.design.absorbed):
            raise NoEffect("It is absorbed too. Compare predictions() at its levels.")
        if nonlocal_terms := [factor.name for factor in self.readers(column) if factor.reach == ALL_ROWS]:
            raise NoEffect(
                f"The term {nonlocal_terms[0]} reads other rows than its own. Use center() or scale() in it."
            )
        frame = self.cases.frame.with_column(column, cells)
        return {factor.code: factor.values(frame) for factor in self.readers(column)}

    def _inputs(self, changed: dict[str, Values]) -> tuple[Any, ...]:
        """The model's inputs, with the `changed` values in place of those factors' own."""
        values, rows = self._base | changed, self.cases.positions
        inputs = self.cases.with_absorbed(self.design, self.design.inputs_of(values, rows))
        if not self.with_random:
            return inputs
        return MixedInputs(inputs, np.hstack([z.values for z in self.design.random_columns_of(values, rows)]))


def _tables(inputs: tuple[Any, ...]) -> list[Any]:
    return [leaf.values if isinstance(leaf, Wide) else leaf for leaf in jax.tree.leaves(inputs)]
