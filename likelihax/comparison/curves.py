"""The result of a comparison: the curves, and what can be said of their differences."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy

from likelihax.comparison.scoring import Curve
from likelihax.comparison.shifts import PLAIN
from likelihax.comparison.splits import Splits
from likelihax.engine.results.intervals import normal_quantile
from likelihax.support.display import curve_plots
from likelihax.support.display.tables import Table
from likelihax.support.extras import optional
from likelihax.support.inputs.settings import one_of

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

_MOST_FOR_ALL_PAIRS = 3  # With more models, the summary pairs each with the first alone.
_LEAST_DIFFERENCE = 1e-12  # Curves that are closer than this are tied.


class Difference(NamedTuple):
    """The mean difference between two models and its confidence limits, with an entry for each training size."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Crossing(NamedTuple):
    """A training size at which two learning curves cross."""

    size: float
    before: str  # the model that is better just below that size; for a function of your own, lower
    after: str
    clear: bool  # whether an interval on each side excludes 0


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The learning curves that `compare` returns, with their tables, paired differences and plots."""

    classes: np.ndarray
    _splits: Splits
    _curves: Mapping[str, Mapping[str, Curve]]  # by model, and then by test
    _baseline: Mapping[str, Curve]
    _better: Mapping[str, int]  # for each metric, the sign of a difference that is good; 0 if that is not known
    _notes: tuple[str, ...]

    @property
    def train_sizes(self) -> np.ndarray:
        """The numbers of training rows, in ascending order."""
        return self._splits.sizes

    @property
    def splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The (train, test) positions of each split. The training set of size m is `train[:m]`."""
        return list(zip(self._splits.train, map(np.flatnonzero, self._splits.test), strict=True))

    def baseline(self, metric: str = "error", *, test: str = PLAIN) -> np.ndarray:
        """At each size, the mean for a model that knows only the training rows' majority class and shares."""
        return self._baseline[one_of("test", test, self._baseline)].by_split[self._metric_index(metric)].mean(axis=1)

    def _curves_under(self, test: str) -> dict[str, Curve]:
        return {name: curves[one_of("test", test, curves)] for name, curves in self._curves.items()}

    def _metric_index(self, metric: str) -> int:
        return list(self._better).index(one_of("metric", metric, self._better))

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each fit and test: `model, train_size, split, error, log_loss`, other metrics, `status, test`."""
        curves = [curve for test in self._baseline for curve in self._curves_under(test).values()]
        by_split, status = np.stack([curve.by_split for curve in curves]), np.stack([curve.status for curve in curves])
        shape = len(self._baseline), len(self._curves), *status.shape[1:]
        test, model, size, split = np.indices(shape).reshape(4, -1)
        where = {"model": np.array(list(self._curves))[model], "train_size": self.train_sizes[size], "split": split}
        losses = {metric: by_split[:, index].ravel() for index, metric in enumerate(self._better)}
        labels = {"status": status.ravel(), "test": np.array(list(self._baseline))[test]}
        return optional("pandas").DataFrame({**where, **losses, **labels})

    def difference(
        self, first: str, second: str, metric: str = "error", level: float = 0.95, *, test: str = PLAIN
    ) -> Difference:
        """The first model's metric less the second's, paired by split, with limits for its mean over new data.

        J splits of the same n rows are not independent. With s² the variance between them, t test rows and m training
        rows, the squared error is s²/J + min(s²·t/(n − t), s²·m/n + r²/n), where r² is the variance between the rows'
        own mean differences. A metric that is no mean over rows has only the first bound.
        docs/comparing.md gives the reasons.

        Args:
            first: The name of a model.
            second: The name of the model to subtract.
            metric: "error", "log_loss", or one of the `metrics` that `compare` was given.
            level: The confidence level of the limits.
            test: "plain", or one of the `tests` that `compare` was given.
        """
        normal_quantile(level)  # It refuses a level outside (0, 1).
        index = self._metric_index(metric)
        one, other = (self._curves_under(test)[one_of("A model", name, self._curves)] for name in (first, second))
        by_split, by_row = one.by_split[index] - other.by_split[index], one.by_row[index] - other.by_row[index]
        mean, count, n_rows = by_split.mean(axis=1), len(self._splits.test), self._splits.n_labelled
        tested = self._splits.test.sum() / count / n_rows
        if count == 1:
            return Difference(mean, mean + np.nan, mean + np.nan)
        variance = by_split.var(axis=1, ddof=1)
        overlap = np.fmin(variance * tested / (1 - tested), (variance * self.train_sizes + by_row.var(axis=1)) / n_rows)
        margin = scipy.special.stdtrit(count - 1, (1 + level) / 2) * np.sqrt(variance / count + overlap)
        return Difference(mean, mean - margin, mean + margin)

    def crossings(
        self, first: str, second: str, metric: str = "error", level: float = 0.95, *, test: str = PLAIN
    ) -> list[Crossing]:
        """Where the two mean curves change places, interpolated in the log of the size."""
        mean, low, high = self.difference(first, second, metric, level, test=test)
        untied = np.flatnonzero(np.abs(mean) > _LEAST_DIFFERENCE)
        logs, crossings = np.log(self.train_sizes), []
        for left, right in itertools.pairwise(untied):
            if mean[left] * mean[right] < 0:
                size = np.exp(logs[left] + (logs[right] - logs[left]) * mean[left] / (mean[left] - mean[right]))
                early, late = (high < 0, low > 0) if mean[left] < 0 else (low > 0, high < 0)
                names = (first, second) if (mean[left] < 0) == (self._better[metric] <= 0) else (second, first)
                crossings.append(Crossing(float(size), *names, bool(early[:right].any() and late[right:].any())))
        return crossings

    def summary(self, metric: str = "error", level: float = 0.95, *, test: str = PLAIN) -> Table:
        """The mean curves with their verdicts, the paired differences and the crossings.

        With more than three models, each is paired with the first alone.
        """
        pairs = list(itertools.combinations(self._curves, 2))
        pairs = pairs if len(self._curves) <= _MOST_FOR_ALL_PAIRS else pairs[: len(self._curves) - 1]
        return Table.joined(self._curve_table(test), *(self._pair_table(*pair, metric, level, test) for pair in pairs))

    def plot(self, metric: str = "error", *, test: str = PLAIN, ax: "Axes | None" = None) -> "Axes":
        """The mean curves. With up to four models, each has a band that holds the middle half of its splits.

        A fit that could predict nothing is left out of its mean, and a cross above the curves marks that size.
        """
        index, curves = self._metric_index(metric), self._curves_under(test)
        losses = {name: np.where(curve.has_failed, np.nan, curve.by_split[index]) for name, curve in curves.items()}
        label = f"held-out {metric.replace('_', ' ')}" + f", {test}" * (test != PLAIN)
        failures = {name: curve.has_failed.sum(axis=1) for name, curve in curves.items()}
        return curve_plots.learning_curves(
            self.train_sizes, losses, failures, self.baseline(metric, test=test)[-1], label, ax
        )

    def plot_calibration(
        self, train_size: int | None = None, level: float = 0.95, *, test: str = PLAIN, ax: "Axes | None" = None
    ) -> "Axes":
        """A reliability diagram, by default at the largest size: how often the top label is right, by its probability.

        The bars are Wilson's limits. Splits share their rows, so each row counts once, however many test it.
        """
        sizes, tested = self.train_sizes.tolist(), self._splits.test
        if train_size is not None and train_size not in sizes:
            raise ValueError(f"train_size must be one of {sizes}; got {train_size!r}.")
        position, z = -1 if train_size is None else sizes.index(train_size), normal_quantile(level)
        bins = {name: curve.bins[position] for name, curve in self._curves_under(test).items()}
        if all(np.isnan(sums).all() for sums in bins.values()):
            raise ValueError("None of these models gives probabilities, so there is no calibration to draw.")
        distinct = tested.any(axis=0).sum() / tested.sum(axis=1).mean()
        points = {name: _reliability(sums, distinct, z) for name, sums in bins.items()}
        title = f"{sizes[position]:,} training rows" + f", {test}" * (test != PLAIN)
        return curve_plots.reliability(points, level, title, ax)

    def _curve_table(self, test: str) -> Table:
        count, n_rows = len(self._splits.test), self._splits.n_labelled
        rows = [
            [name, size, *("–" if np.isnan(loss) else f"{loss:.4f}" for loss in losses), _counted(status)]
            for name, curve in self._curves_under(test).items()
            for size, losses, status in zip(self.train_sizes, curve.by_split.mean(axis=2).T, curve.status, strict=True)
        ]
        baseline = self._baseline[test].by_split[:, -1].mean(axis=1)
        rows.append(["majority class", self.train_sizes[-1], *(f"{loss:.4f}" for loss in baseline), "(the baseline)"])
        heading = f"Held-out means over {count:,} splits of {n_rows:,} rows in {len(self.classes)} classes"
        heading += f", under the test {test!r}" * (test != PLAIN)
        others = [f"For another test, call summary(test={name!r})." for name in self._baseline if name != test][:1]
        note = "Every fit is scored. A row with no posterior is an error, and no row's log loss counts above 36."
        return Table.of(
            [heading], ["model", "train_size", *self._better, "verdicts"], rows, [note, *self._notes, *others]
        )

    def _pair_table(self, first: str, second: str, metric: str, level: float, test: str) -> Table:
        better = self._better[one_of("metric", metric, self._better)]
        below, above = (second, first) if better > 0 else (first, second)
        rows = [
            [size, *(f"{value:+.4f}" for value in (mean, low, high)), below if high < 0 else above if low > 0 else ""]
            for size, mean, low, high in zip(
                self.train_sizes, *self.difference(first, second, metric, level, test=test), strict=True
            )
        ]
        notes = [
            f"The curves cross at about {size:.0f} rows, from {before} to {after}"
            + ("." if clear else ", but that may be chance.")
            for size, before, after, clear in self.crossings(first, second, metric, level, test=test)
        ]
        heading = f"{metric} of {first} less that of {second}, with {100 * level:g}% limits that allow for overlap"
        columns = ["train_size", "difference", "low", "high", "clearly better" if better else "clearly lower"]
        return Table.of([heading], columns, rows, notes or ["The curves do not cross at these sizes."])

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def _reliability(sums: np.ndarray, distinct: float, z: float) -> np.ndarray:
    """(4, bins): the mean confidence, the share that is right, and its limits, in the bins that hold any rows."""
    totals, confidence, right, squares = sums[:, sums[0] > 0]
    share, count = right / totals, totals**2 / squares * distinct
    centre = (share + z**2 / 2 / count) / (1 + z**2 / count)
    margin = z * np.sqrt(np.maximum(share * (1 - share), 0) / count + z**2 / 4 / count**2) / (1 + z**2 / count)
    return np.array([confidence / totals, share, centre - margin, centre + margin])


def _counted(status: np.ndarray) -> str:
    """How many fits have each status, as text such as "98 CONVERGED, 2 SINGULAR"."""
    return ", ".join(f"{count:,} {name}" for name, count in collections.Counter(status).most_common())
