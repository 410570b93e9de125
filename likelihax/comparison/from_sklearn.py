"""Fit a scikit-learn classifier on many training sets, and predict the rows of every test."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from likelihax.comparison.contestants import shares_of
from likelihax.comparison.imputation import Table
from likelihax.comparison.scoring import FAILED, UNCHECKED, WARNED, Fitted, Predicted
from likelihax.comparison.shifts import Test
from likelihax.comparison.splits import Splits
from likelihax.frames import encoding
from likelihax.support.extras import optional
from likelihax.support.inputs.frames import Column
from likelihax.support.warning import warnings_of_this_thread


def is_classifier(estimator: Any) -> bool:
    is_estimator = (
        not isinstance(estimator, type) and hasattr(estimator, "fit") and hasattr(estimator, "__sklearn_tags__")
    )
    return is_estimator and optional("sklearn.base").is_classifier(estimator)


class FromSklearn:
    def __init__(self, estimator: Any, table: Table, y: np.ndarray, classes: np.ndarray, splits: Splits) -> None:
        self.estimator, self.table, self.y, self.classes, self.splits = estimator, table, y, classes, splits
        self.encode = self._encoding()
        self.X = self.encode(table.columns).values if self.encode else table.X if table.is_frame else _as_rows(table.X)

    def _encoding(self) -> Any:
        """None for an array, and for a frame that is all numbers or whose columns the estimator picks for itself."""
        parts = [
            part
            for part in (self.estimator, *self.estimator.get_params().values())
            if hasattr(part, "__sklearn_tags__")
        ]
        if not self.table.is_frame or any(hasattr(part, "transformers") for part in parts):
            return None
        if not any(column.levels for column in self.table.columns.values()):
            return None
        takes_codes = any(optional("sklearn.utils").get_tags(part).input_tags.categorical for part in parts)
        return encoding.as_codes if takes_codes else encoding.as_dummies

    def _rows(self, rows: np.ndarray, train: np.ndarray | None = None, hidden: np.ndarray | None = None) -> Any:
        if hidden is None or train is None:
            return optional("sklearn.utils")._safe_indexing(self.X, rows)
        columns = self.table.filled(rows, hidden, filling := self.table.filling(train[None]))
        if self.encode or not self.table.is_frame:
            return (self.encode or encoding.as_codes)(columns).values
        return self._as_frame(rows, hidden, columns, filling)

    def _as_frame(self, rows: np.ndarray, hidden: np.ndarray, columns: dict[str, Column], filling: Any) -> Any:
        """Of the user's own kind. A category is copied from a row that has it, and so keeps its type."""
        narwhals = optional("narwhals")
        frame, filled = narwhals.from_native(self.X, eager_only=True), []
        for name, (text, column), is_hidden in zip(frame.columns, columns.items(), hidden[rows].T, strict=True):
            if column.levels is None:
                filled.append(narwhals.new_series(name, column.values, backend=frame.implementation))
            else:
                donor = np.argmax(self.table.columns[text].values == filling[text].values)
                filled.append(frame.get_column(name)[np.where(is_hidden, donor, rows).tolist()])
        return frame[rows.tolist()].with_columns(*filled).to_native()

    def _blank(self) -> Predicted:
        """As of a fit that has failed."""
        logs = np.full((1, len(self.y), len(self.classes)), np.nan)
        return Predicted(logs if hasattr(self.estimator, "predict_proba") else None, np.full((1, len(self.y)), -1))

    def _predict(self, fitted: Any, rows: np.ndarray, inputs: Any) -> Predicted:
        logs, decisions = predicted = self._blank()
        assert decisions is not None
        decisions[0, rows] = np.argmax(np.asarray(fitted.predict(inputs)).reshape(-1, 1) == self.classes, axis=1)
        if logs is not None:
            with np.errstate(divide="ignore"):
                logs[0, rows] = np.log(fitted.predict_proba(inputs) @ (fitted.classes_[:, None] == self.classes))
        return predicted

    def _fit_and_predict(self, train: np.ndarray, rows: np.ndarray, tests: Mapping[str, Test]) -> dict[str, Predicted]:
        fitted = optional("sklearn.base").clone(self.estimator).fit(self._rows(train), self.classes[self.y[train]])
        plain = self._predict(fitted, rows, self._rows(rows))
        return {
            name: plain if test.hidden is None else self._predict(fitted, rows, self._rows(rows, train, test.hidden))
            for name, test in tests.items()
        }

    def fits(self, tests: Mapping[str, Test]) -> Iterator[Fitted]:
        for number, (order, tested) in enumerate(zip(self.splits.train, self.splits.test, strict=True)):
            for position, train in enumerate(order[:size] for size in self.splits.sizes):
                with warnings_of_this_thread() as caught:
                    try:
                        predicted = self._fit_and_predict(train, np.flatnonzero(tested), tests)
                        status, complaint = (WARNED, caught[0]) if caught else (UNCHECKED, "")
                    except (ValueError, IndexError) as error:  # such as too few rows, or an unseen category
                        predicted = dict.fromkeys(tests, self._blank())
                        status, complaint = FAILED, f"{type(error).__name__}: {error}"
                shares = shares_of(self.y, train[None])
                yield Fitted(position, slice(number, number + 1), [status], shares, predicted, complaint)


def _as_rows(X: Any) -> Any:
    """scikit-learn wants an axis for one column of numbers, none for documents, and sparse rows that it can pick."""
    if hasattr(X, "tocsr"):
        return X.tocsr()
    array = np.asarray(X)
    return array[:, None] if array.ndim == 1 and array.dtype.kind in "biuf" else array
