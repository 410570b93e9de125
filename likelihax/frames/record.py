"""What is known of a formula's fit. Every question in `after/` is a function of this record."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from likelihax.engine.results.fit import Fit
from likelihax.engine.run.batch.fit_batch import run_batch
from likelihax.engine.run.fit import run_fit
from likelihax.engine.setup.arguments import make_problem
from likelihax.frames.design.absorbed import SetAside
from likelihax.frames.design.assembly import assembled
from likelihax.frames.design.design import Design
from likelihax.frames.design.groups import Grouping
from likelihax.frames.snapshot import Snapshot
from likelihax.inference.covariance import Covariance
from likelihax.inference.refit import HoldsFit
from likelihax.models.regression.absorbed import Absorbed
from likelihax.models.regression.mixed.mixed import Mixed
from likelihax.models.smoothing.search import Smoothness
from likelihax.support.trees import Tree, replaced

T = TypeVar("T")
Record = TypeVar("Record", bound="FitRecord")


class Modes(NamedTuple):
    """The fitted effects of a random term's levels, or an absorbed factor's. Its fields are in the saved format."""

    cells: np.ndarray  # (levels, 1 + keys), sorted: each level's fit, and its codes
    estimate: np.ndarray  # (levels, columns)
    stderr: Any  # None if it is absorbed
    null: Any = None  # (levels,): with the other absorbed factors', effects that change no fitted row


class Baseline(NamedTuple):
    """Cox's cumulative baseline hazard, at the mean fitted row. Its fields are part of the saved format.

    The entries are sorted by group of `by`, then by stratum, and then from the last time to the first.
    """

    member: np.ndarray
    stratum: np.ndarray
    time: np.ndarray  # of each event, and the stratum's last
    hazard: np.ndarray
    variance: np.ndarray  # given the coefficients
    moments: np.ndarray  # (times, p): minus the hazard's gradient in the coefficients

    def of_member(self, member: int) -> "Baseline":
        rows = self.member == member
        return Baseline(0 * self.member[rows], *(field[rows] for field in self[1:]))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitRecord(HoldsFit):
    """The engine's fit with its design and rows. Most fields are private, since the public `FrameFit` inherits them."""

    result: Fit
    formula: str | list[str]
    n_dropped: int
    _design: Design
    _grouping: Grouping | None
    _weights: np.ndarray | None = None  # if they came beside the frame
    _snapshot: Snapshot | None = None  # A file holds none.
    _aliases: Covariance | None = None  # if columns are aliased, and it is already known
    _member: Grouping | None = None  # for fitted[label], that one group
    _mixed: Mixed | None = None  # if the formula has random terms. The design holds its fixed part.
    _saved_modes: list[Modes] | None = None  # from a file, or for one group of a fit with absorbed factors
    _aside: SetAside | None = None  # the rows of absorbed levels that are fitted perfectly; in a file, their number
    _observed: Fit | None = None  # `result` as the engine made it, if it now has other errors
    _smoothness: Smoothness | None = None
    _baseline: Baseline | None = None  # from a file
    _class_shares: np.ndarray | None = None  # (fits, K), from a file

    def __getstate__(self) -> dict[str, Any]:
        """The fields to pickle, which leaves out the answers that `once_for_each` has cached."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def model(self) -> Any:
        """The model as it was fitted: with the formula's intercept, and a categorical density where one is due."""
        return self._mixed or (Absorbed(self._design.model) if self._design.absorbed else self._design.model)

    @property
    def classes(self) -> np.ndarray | None:
        """The labels of a classifier's response, in the order of its codes."""
        return self._design.classes

    def _kept(self, caller: str) -> Snapshot:
        """The snapshot. If a loaded fit has none, the error names the `caller`."""
        if self._snapshot is None:
            raise ValueError(
                f"{caller} needs the fitted rows, and a file holds none. Load it with lhx.load(path, frame=frame)."
            )
        return self._snapshot

    def _data(self, caller: str) -> tuple[Tree, np.ndarray | None]:
        """The fitted data and weights, as the engine takes them."""
        return assembled(self._design, self._kept(caller).rows, self._grouping, self.result._n_absorbed)

    def _with_errors(self, result: Fit, aliases: Covariance | None) -> Self:
        """A copy whose `result` has other errors. The engine's own result is kept as `_observed`."""
        observed = self.result if self._observed is None and self.result._labels.has_own_errors else self._observed
        return dataclasses.replace(self, result=result, _aliases=aliases, _observed=observed)

    def _fitted_again(self, model: Any, data: Tree, weights: Any, changes: Mapping[str, Any], *penalties: Any) -> Fit:
        """Fit a model with this fit's names, constraints and options, but for `changes`. A failure gives no warning."""
        options = {**self._kept("This").options, "layout": self.result._labels.layout, **changes}
        batching = {name: options.pop(name) for name in ("batch_size", "progress") if name in options}
        if self._grouping is not None:
            options.setdefault("over", "data")
        problem = make_problem(model, options.pop("params"), data, weights=weights, **options)
        problem = replaced(problem, penalty=(*problem.penalty, *penalties))
        return run_fit(problem) if self._grouping is None else run_batch(problem, **batching)


def once_for_each(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache a function of a record on that record."""

    @functools.wraps(function)
    def cached(fitted: FitRecord) -> T:
        if (key := f"_{function.__name__}") not in vars(fitted):
            vars(fitted)[key] = function(fitted)
        return vars(fitted)[key]

    return cached
