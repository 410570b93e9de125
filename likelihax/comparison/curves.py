"""The result of a comparison: the curves, and what can be said of their differences."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy

from likelihax.comparison.splits import Splits
from likelihax.engine.results.intervals import normal_quantile
from likelihax.support.display import plots
from likelihax.support.display.tables import Table
from likelihax.support.extras import optional
from likelihax.support.inputs.settings import one_of

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

_MOST_FOR_ALL_PAIRS = 3


class Curve(NamedTuple):
    by_split: np.ndarray  # (metric, size, split): the mean over the split's test rows
    by_row: np.ndarray  # (metric, size, row): the mean over the splits that test the row; NaN for such as AUC
    status: np.ndarray  # (size, split)


class Difference(NamedTuple):
    """One entry for each training size."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Crossing(NamedTuple):
    size: float
    before: str  # the model that is better just below that size; for a function of your own, lower
    after: str
    clear: bool  # whether an interval on each side excludes 0


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns."""

    classes: np.ndarray
    _splits: Splits
    _curves: Mapping[str, Curve]
    _baseline: Curve
    _better: Mapping[str, int]  # for each metric, the sign of a difference that is good; 0 if that is not known

    @property
    def train_sizes(self) -> np.ndarray:
        return self._splits.sizes

    @property
    def splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The (train, test) positions of each split. The training set of size m is `train[:m]`."""
        return list(zip(self._splits.train, map(np.flatnonzero, self._splits.test), strict=True))

    def baseline(self, metric: str = "error") -> np.ndarray:
        """At each size, the mean for a model that knows only the training rows' majority class and shares."""
        return self._baseline.by_split[self._axis(metric)].mean(axis=1)

    def _axis(self, metric: str) -> int:
        return list(self._better).index(one_of("metric", metric, self._better))

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each fit: `model, train_size, split, error, log_loss`, any other metrics, and `status`."""
        by_split, _, status = map(np.stack, zip(*self._curves.values(), strict=True))
        model, size, split = np.indices(status.shape).reshape(3, -1)
        where = {"model": np.array(list(self._curves))[model], "train_size": self.train_sizes[size], "split": split}
        losses = {metric: by_split[:, axis].ravel() for axis, metric in enumerate(self._better)}
        return optional("pandas").DataFrame({**where, **losses, "status": status.ravel()})

    def difference(self, first: str, second: str, metric: str = "error", level: float = 0.95) -> Difference:
        """The first model's metric less the second's, paired by split, with limits for its mean over new data.

        J splits of the same n rows are not independent. With s² the variance between them, t test rows and m training
        rows, the squared error is s²/J + min(s²·t/(n − t), s²·m/n + r²/n), where r² is the variance between the rows'
        own mean differences. A metric that is no mean over rows has only the first bound.
        docs/comparing.md gives the reasons.
        """
        normal_quantile(level)
        axis = self._axis(metric)
        one, other = (self._curves[one_of("A model", name, self._curves)] for name in (first, second))
        by_split, by_row = one.by_split[axis] - other.by_split[axis], one.by_row[axis] - other.by_row[axis]
        mean, (count, n_rows), tested = by_split.mean(axis=1), self._splits.test.shape, self._splits.test.mean()
        if count == 1:
            return Difference(mean, mean + np.nan, mean + np.nan)
        spread = by_split.var(axis=1, ddof=1)
        overlap = np.fmin(spread * tested / (1 - tested), (spread * self.train_sizes + by_row.var(axis=1)) / n_rows)
        margin = scipy.special.stdtrit(count - 1, (1 + level) / 2) * np.sqrt(spread / count + overlap)
        return Difference(mean, mean - margin, mean + margin)

    def crossings(self, first: str, second: str, metric: str = "error", level: float = 0.95) -> list[Crossing]:
        """Where the two mean curves change places, interpolated in the log of the size."""
        mean, low, high = self.difference(first, second, metric, level)
        apart = np.flatnonzero(np.abs(mean) > 1e-12)
        logs, found = np.log(self.train_sizes), []
        for left, right in itertools.pairwise(apart):
            if mean[left] * mean[right] < 0:
                size = np.exp(logs[left] + (logs[right] - logs[left]) * mean[left] / (mean[left] - mean[right]))
                early, late = (high < 0, low > 0) if mean[left] < 0 else (low > 0, high < 0)
                names = (first, second) if (mean[left] < 0) == (self._better[metric] <= 0) else (second, first)
                found.append(Crossing(float(size), *names, bool(early[:right].any() and late[right:].any())))
        return found

    def summary(self, metric: str = "error", level: float = 0.95) -> Table:
        """The mean curves with their verdicts, the paired differences and the crossings.

        With more than three models, each is paired with the first alone.
        """
        pairs = list(itertools.combinations(self._curves, 2))
        pairs = pairs if len(self._curves) <= _MOST_FOR_ALL_PAIRS else pairs[: len(self._curves) - 1]
        return Table.joined(self._curve_table(), *(self._pair_table(*pair, metric, level) for pair in pairs))

    def plot(self, metric: str = "error", *, ax: "Axes | None" = None) -> "Axes":
        """The mean curves. With up to four models, each has a band that holds the middle half of its splits."""
        axis = self._axis(metric)
        losses = {name: curve.by_split[axis] for name, curve in self._curves.items()}
        name = "held-out " + metric.replace("_", " ")
        return plots.learning_curves(self.train_sizes, losses, self.baseline(metric)[-1], name, ax)

    def _curve_table(self) -> Table:
        count, n_rows = self._splits.test.shape
        rows = [
            [name, size, *("–" if np.isnan(loss) else f"{loss:.4f}" for loss in losses), _counted(status)]
            for name, curve in self._curves.items()
            for size, losses, status in zip(self.train_sizes, curve.by_split.mean(axis=2).T, curve.status, strict=True)
        ]
        baseline = self._baseline.by_split[:, -1].mean(axis=1)
        rows.append(["majority class", self.train_sizes[-1], *(f"{loss:.4f}" for loss in baseline), "(the baseline)"])
        heading = f"Held-out means over {count:,} splits of {n_rows:,} rows in {len(self.classes)} classes"
        note = "Every fit is scored. A row with no posterior is an error, and no row's log loss counts above 36."
        return Table.of([heading], ["model", "train_size", *self._better, "verdicts"], rows, [note])

    def _pair_table(self, first: str, second: str, metric: str, level: float) -> Table:
        better = self._better[one_of("metric", metric, self._better)]
        below, above = (second, first) if better > 0 else (first, second)
        rows = [
            [size, *(f"{value:+.4f}" for value in (mean, low, high)), below if high < 0 else above if low > 0 else ""]
            for size, mean, low, high in zip(
                self.train_sizes, *self.difference(first, second, metric, level), strict=True
            )
        ]
        notes = [
            f"The curves cross at about {size:.0f} rows, from {before} to {after}"
            + ("." if clear else ", but that may be chance.")
            for size, before, after, clear in self.crossings(first, second, metric, level)
        ]
        heading = f"{metric} of {first} less that of {second}, with {100 * level:g}% limits that allow for overlap"
        columns = ["train_size", "difference", "low", "high", "clearly better" if better else "clearly lower"]
        return Table.of([heading], columns, rows, notes or ["The curves do not cross at these sizes."])

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def _counted(status: np.ndarray) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in collections.Counter(status).most_common())
