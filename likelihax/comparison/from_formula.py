"""Fit a formula's model on many training sets, one at a time, since each learns its own knots and smoothness."""

from typing import Any

import numpy as np

from likelihax.comparison.imputation import Table
from likelihax.comparison.in_turn import InTurn
from likelihax.comparison.scoring import Predicted
from likelihax.comparison.splits import Splits
from likelihax.frames import encoding
from likelihax.frames.fit_frame import fit_frame
from likelihax.frames.frame_fit import FrameFit
from likelihax.support.extras import optional


class FromFormula(InTurn):
    """A pair of a built-in classifier and a formula, in a comparison."""

    def __init__(self, name: str, pair: Any, table: Table, y: np.ndarray, splits: Splits) -> None:
        if len(pair) != 2 or not encoding.is_classifier(pair[0]) or "~" not in str(pair[1]) or not table.is_frame:
            raise ValueError(
                f'models[{name!r}] must be a classifier and its formula, as in (lhx.Logistic(), "y ~ s(x)"), and then '
                "X must be a data frame."
            )
        super().__init__(table, y, splits)
        self.model, self.formula = pair[0], pair[1].partition("~")[2]
        self.response = "y" + "_" * max(map(len, table.columns))  # longer than any column's name

    def _rows(self, rows: np.ndarray, train: np.ndarray | None = None, hidden: np.ndarray | None = None) -> Any:
        if hidden is None or train is None:
            return optional("narwhals").from_native(self.table.X, eager_only=True)[rows.tolist()].to_native()
        return self.table.filled_frame(rows, hidden, self.table.filling(train[None]))

    def _fit(self, train: np.ndarray) -> FrameFit:
        narwhals = optional("narwhals")
        frame = narwhals.from_native(self._rows(train), eager_only=True)
        labels = narwhals.new_series(self.response, self.y[train], backend=frame.implementation)
        return fit_frame(self.model, f"{self.response} ~{self.formula}", frame.with_columns(labels).to_native())

    def _status(self, fitted: FrameFit, caught: list[str]) -> tuple[str, str]:
        return fitted.result.status_name, ""

    def _predict(self, fitted: Any, rows: np.ndarray, inputs: Any) -> Predicted:
        logs: Any = self._blank().log_proba
        with np.errstate(divide="ignore"):
            logs[0, rows] = np.log(fitted.predict_proba(inputs) @ np.eye(logs.shape[2])[fitted.classes])
        return Predicted(logs)
