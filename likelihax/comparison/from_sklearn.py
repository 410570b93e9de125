"""Fit a scikit-learn classifier on many training sets, and predict the rows of every test."""

from typing import Any

import numpy as np

from likelihax.comparison.imputation import Table
from likelihax.comparison.in_turn import InTurn
from likelihax.comparison.scoring import UNCHECKED, WARNED, Predicted
from likelihax.comparison.splits import Splits
from likelihax.frames import encoding
from likelihax.support.extras import optional


def is_classifier(estimator: Any) -> bool:
    is_estimator = (
        not isinstance(estimator, type) and hasattr(estimator, "fit") and hasattr(estimator, "__sklearn_tags__")
    )
    return is_estimator and optional("sklearn.base").is_classifier(estimator)


class FromSklearn(InTurn):
    """A scikit-learn classifier or pipeline in a comparison."""

    def __init__(self, estimator: Any, table: Table, y: np.ndarray, classes: np.ndarray, splits: Splits) -> None:
        super().__init__(table, y, splits)
        self.estimator, self.classes, self.has_proba = estimator, classes, hasattr(estimator, "predict_proba")
        self.encode = self._encoding()
        self.X = self.encode(table.columns).values if self.encode else table.X if table.is_frame else _as_rows(table.X)

    def _encoding(self) -> Any:
        """The function that turns a frame's categories into codes or dummies.

        It is None for an array, and for a frame that is all numbers or whose columns the estimator picks for itself.
        """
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
        filling = self.table.filling(train[None])
        if self.encode or not self.table.is_frame:
            return (self.encode or encoding.as_codes)(self.table.filled(rows, hidden, filling)).values
        return self.table.filled_frame(rows, hidden, filling)

    def _predict(self, fitted: Any, rows: np.ndarray, inputs: Any) -> Predicted:
        logs, decisions = predicted = self._blank()
        assert decisions is not None
        decisions[0, rows] = np.argmax(np.asarray(fitted.predict(inputs)).reshape(-1, 1) == self.classes, axis=1)
        if logs is not None:
            with np.errstate(divide="ignore"):
                logs[0, rows] = np.log(fitted.predict_proba(inputs) @ (fitted.classes_[:, None] == self.classes))
        return predicted

    def _fit(self, train: np.ndarray) -> Any:
        return optional("sklearn.base").clone(self.estimator).fit(self._rows(train), self.classes[self.y[train]])

    def _status(self, fitted: Any, caught: list[str]) -> tuple[str, str]:
        return (WARNED, caught[0]) if caught else (UNCHECKED, "")


def _as_rows(X: Any) -> Any:
    """X as scikit-learn wants it: one column of numbers with an axis, documents without, and sparse rows as CSR."""
    if hasattr(X, "tocsr"):
        return X.tocsr()
    array = np.asarray(X)
    return array[:, None] if array.ndim == 1 and array.dtype.kind in "biuf" else array
