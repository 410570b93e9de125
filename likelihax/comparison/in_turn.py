"""A contestant whose training sets are fitted one at a time, and any of whose fits may raise an error."""

import abc
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from likelihax.comparison.contestants import shares_of
from likelihax.comparison.imputation import Table
from likelihax.comparison.scoring import FAILED, Fitted, Predicted
from likelihax.comparison.shifts import Test
from likelihax.comparison.splits import Splits
from likelihax.support.warning import warnings_of_this_thread


class InTurn(abc.ABC):
    """The base of the contestants that have no batched fit. A fit that raises is recorded as FAILED."""

    has_proba = True

    def __init__(self, table: Table, y: np.ndarray, splits: Splits) -> None:
        self.table, self.y, self.splits = table, y, splits

    def fits(self, tests: Mapping[str, Test]) -> Iterator[Fitted]:
        """The fit and its predictions, for each split and size."""
        for number, (order, tested) in enumerate(zip(self.splits.train, self.splits.test, strict=True)):
            for position, train in enumerate(order[:size] for size in self.splits.sizes):
                with warnings_of_this_thread() as caught:
                    try:
                        fitted = self._fit(train)
                        predicted = self._under_tests(fitted, train, np.flatnonzero(tested), tests)
                        status, complaint = self._status(fitted, caught)
                    except (ValueError, IndexError) as error:  # such as too few rows, or an unseen category
                        predicted = dict.fromkeys(tests, self._blank())
                        status, complaint = FAILED, f"{type(error).__name__}: {error}"
                shares = shares_of(self.y, train[None])
                yield Fitted(position, slice(number, number + 1), [status], shares, predicted, complaint)

    def _under_tests(self, fitted: Any, train: Any, rows: Any, tests: Mapping[str, Test]) -> dict[str, Predicted]:
        plain = self._predict(fitted, rows, self._rows(rows))
        return {
            name: plain if test.hidden is None else self._predict(fitted, rows, self._rows(rows, train, test.hidden))
            for name, test in tests.items()
        }

    def _blank(self) -> Predicted:
        """Predictions with no probabilities and no decisions, as a failed fit has."""
        logs = np.full((1, len(self.y), self.y.max() + 1), np.nan)
        return Predicted(logs if self.has_proba else None, np.full((1, len(self.y)), -1))

    @abc.abstractmethod
    def _rows(self, rows: np.ndarray, train: np.ndarray | None = None, hidden: np.ndarray | None = None) -> Any:
        """These rows as the model takes them, with the `hidden` cells filled in from the `train` rows."""

    @abc.abstractmethod
    def _fit(self, train: np.ndarray) -> Any: ...

    @abc.abstractmethod
    def _status(self, fitted: Any, caught: list[str]) -> tuple[str, str]:
        """The fit's status and the complaint that goes with it, given the warnings that it issued."""

    @abc.abstractmethod
    def _predict(self, fitted: Any, rows: np.ndarray, inputs: Any) -> Predicted: ...
