"""The rows that a table describes: the fitted ones, or those of a new frame."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from likelihax.engine.status import FitWarning
from likelihax.frames.after.levels import absorbed_at, with_offsets
from likelihax.frames.design.design import Design
from likelihax.frames.record import FitRecord
from likelihax.frames.snapshot import Snapshot
from likelihax.support.display.group_labels import with_groups
from likelihax.support.display.tables import captioned
from likelihax.support.extras import optional
from likelihax.support.inputs.arrays import rows_of
from likelihax.support.inputs.frames import Frame
from likelihax.support.warning import shown, warn

if TYPE_CHECKING:
    import pandas


RANDOM_EFFECTS = {"average": "averaged over the population", "zero": "set to 0", "modes": "at their modes"}


class Cases(NamedTuple):
    """Rows of a frame, with the model's inputs for them."""

    frame: Frame
    positions: np.ndarray  # in the frame
    inputs: tuple[Any, ...]  # X, and the offset if there is one
    members: np.ndarray  # each row's fit
    are_new: bool
    absorbed: Any = None  # what the absorbed factors add to each row's offset

    @classmethod
    def of(cls, fitted: FitRecord, frame: Any, caller: str) -> "Cases":
        """The rows of a new frame, or the fitted ones if it is None, with any absorbed effects in their offsets."""
        if frame is not None:
            return cls.new(fitted, frame)
        return cls.fitted(fitted._kept(caller), fitted._design)._warned(fitted)._with_absorbed(fitted)

    @classmethod
    def fitted(cls, kept: Snapshot, design: Design) -> "Cases":
        """The fitted rows, without any absorbed effects."""
        data = kept.rows.data
        inputs = (data,) if design.response is None else (data[0], *data[2:])
        return cls(kept.frame, kept.rows.positions, inputs, kept.members, False)

    @classmethod
    def new(cls, fitted: FitRecord, frame: Any, needs_all: bool = False) -> "Cases":
        """The rows of a new frame. Those for which a lag has no value are left out, or with `needs_all` refused."""
        table, grouping = Frame(frame), fitted._grouping
        inputs, known = fitted._design.new_inputs(table)
        _warn_of_lags(known, needs_all)
        members = np.zeros(len(table), int) if grouping is None else grouping.find(table)
        return cls(table, np.flatnonzero(known), inputs, members[known], True)._warned(fitted)._with_absorbed(fitted)

    def _with_absorbed(self, fitted: FitRecord) -> "Cases":
        """The same rows, with their absorbed effects in their offsets; NaN where the fit does not determine those."""
        if not fitted._design.absorbed:
            return self
        added, is_arbitrary = absorbed_at(fitted, self)
        if is_arbitrary.any():
            warn(
                f"The data do not determine {is_arbitrary.sum():,} of the predictions, first at row "
                f"{self.positions[np.argmax(is_arbitrary)]}: no fitted rows link its absorbed levels. They are NaN.",
                FitWarning,
            )
        cases = self._replace(absorbed=np.where(is_arbitrary, np.nan, added))
        return cases._replace(inputs=cases.with_absorbed(fitted._design, self.inputs))

    def with_absorbed(self, design: Design, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Inputs that were made from these rows' terms, with the absorbed effects in their offset."""
        added = {design.predictors[0].parameter: self.absorbed}
        return inputs if self.absorbed is None else with_offsets(design, inputs, added)

    def _warned(self, fitted: FitRecord) -> "Cases":
        """The same rows, after a warning if any is in a group whose fit did not converge."""
        if fitted._grouping is not None:
            failed = np.unique(self.members[~np.asarray(fitted.result.converged)[self.members]])
            if failed.size:
                labels = fitted._grouping.labels
                groups = shown([labels[member] for member in failed])
                warn(f"Some rows are predicted by fits that did not converge, in the groups {groups}.", FitWarning)
        return self

    def take(self, rows: np.ndarray) -> "Cases":
        positions, inputs, members, absorbed = rows_of((self.positions, self.inputs, self.members, self.absorbed), rows)
        return Cases(self.frame, positions, inputs, members, self.are_new, absorbed)

    @property
    def index(self) -> "pandas.Index":
        """The labels of all the rows of a new frame, or of the fitted ones."""
        return self.frame.index if self.are_new else self.frame.index[self.positions]

    def filled(self, values: np.ndarray) -> Any:
        """The values for every row of `index`, with NaN in the new rows that a lag leaves out."""
        if not self.are_new or len(self.positions) == len(self.frame):
            return values
        whole = np.full((len(self.frame), *values.shape[1:]), np.nan, values.dtype)
        whole[self.positions] = values
        return whole

    def series(self, values: np.ndarray, name: str) -> "pandas.Series":
        return optional("pandas").Series(self.filled(values), self.index, name=name)

    def table(
        self, fitted: FitRecord, columns: Mapping[str, np.ndarray], classes: Any = None, label: str = "class"
    ) -> "pandas.DataFrame":
        """A table that takes these columns over, after those of `by`.

        They are (n, 1); or (n, K), and then each row is repeated for the K `classes` or times, in a column `label`.
        """
        count = 1 if classes is None else len(classes)
        named = {} if classes is None else {label: np.tile(classes, len(self.index))}
        flat = {name: self.filled(values).ravel() for name, values in columns.items()}
        table = optional("pandas").DataFrame(named | flat, self.index.repeat(count), copy=False)
        if fitted._grouping is None:
            return table
        members = self.members if len(self.members) == len(self.index) else fitted._grouping.find(self.frame)
        return with_groups(table, fitted._grouping, np.repeat(members, count))


def with_random_note(fitted: FitRecord, table: "pandas.DataFrame", random: str) -> "pandas.DataFrame":
    """The table with a caption that says what was done with the random effects, if there are any."""
    if fitted._mixed is None:
        return table
    table.attrs["random_effects"] = note = f"random effects {RANDOM_EFFECTS[random]}"
    return captioned(table, f"With the {note}")


def without_errors(table: "pandas.DataFrame") -> "pandas.DataFrame":
    """The table with NaN for its errors, tests and limits, as they would need the absorbed levels' own errors."""
    table = table.assign(**dict.fromkeys(table.columns.intersection(["stderr", "pvalue", "low", "high"]), np.nan))
    return captioned(table, "Without errors, as levels are absorbed")


def _warn_of_lags(known: np.ndarray, needs_all: bool) -> None:
    if known.all():
        return
    lacking = f"A lag has no value for {np.sum(~known):,} of the rows, first at row {np.argmin(known)}"
    if needs_all or not known.any():
        remedy = "predict_proba is NaN there" if known.any() else "Pass the rows that it reads too"
        raise ValueError(f"{lacking}, so they cannot be predicted. {remedy}.")
    warn(f"{lacking}, so their predictions are NaN.")
