"""The rows of a comparison, and what stands in for a hidden cell: the training rows' mean, or commonest level."""

import functools
from typing import Any

import numpy as np

from likelihax.frames import encoding
from likelihax.support.extras import optional
from likelihax.support.inputs.arrays import is_frame
from likelihax.support.inputs.frames import Column, Frame


class Table:
    """The X of a comparison, in the forms that the contestants take, with or without imputed cells."""

    def __init__(self, X: Any) -> None:
        self.X, self.is_frame = X, is_frame(X)

    @functools.cached_property
    def columns(self) -> dict[str, Column]:
        if self.is_frame:
            return Frame(self.X).columns()
        cells = np.asarray(self.X, float)
        return {str(number): Column(values, None) for number, values in enumerate(cells.reshape(len(cells), -1).T)}

    def suited(self, model: Any) -> Any:
        """A built-in model, with a categorical density on each categorical column."""
        if not self.is_frame:
            return model
        return encoding.suited(model, {name: column.levels for name, column in self.columns.items()})

    def inputs(self, model: Any) -> Any:
        return encoding.as_inputs(model, self.columns) if self.is_frame else self.X

    def filling(self, train: np.ndarray) -> dict[str, Column]:
        """For each column, the mean or commonest level in each set of training rows. `train` is (sets, size)."""

        def typical(column: Column) -> Column:
            cells = column.values[train]
            is_known = ~np.isnan(cells)
            if column.levels is None:
                return Column(np.sum(cells, axis=1, where=is_known) / np.maximum(is_known.sum(axis=1), 1), None)
            counts = [
                np.bincount(codes[known].astype(int), minlength=1) for codes, known in zip(cells, is_known, strict=True)
            ]
            return Column(np.array(list(map(np.argmax, counts)), float), column.levels)

        return {name: typical(column) for name, column in self.columns.items()}

    def filled(self, rows: np.ndarray, hidden: np.ndarray, filling: dict[str, Column]) -> dict[str, Column]:
        """The columns of these rows, with the values of one fit's `filling` in their hidden cells."""
        return {
            name: Column(np.where(is_hidden, filling[name].values, column.values[rows]), column.levels)
            for (name, column), is_hidden in zip(self.columns.items(), hidden[rows].T, strict=True)
        }

    def filled_frame(self, rows: np.ndarray, hidden: np.ndarray, filling: dict[str, Column]) -> Any:
        """`filled`, in the user's kind of frame. A category is copied from a row that has it, to keep its type."""
        narwhals, columns = optional("narwhals"), self.filled(rows, hidden, filling)
        frame, filled = narwhals.from_native(self.X, eager_only=True), []
        for name, (text, column), is_hidden in zip(frame.columns, columns.items(), hidden[rows].T, strict=True):
            if column.levels is None:
                filled.append(narwhals.new_series(name, column.values, backend=frame.implementation))
            else:
                donor = np.argmax(self.columns[text].values == filling[text].values)
                filled.append(frame.get_column(name)[np.where(is_hidden, donor, rows).tolist()])
        return frame[rows.tolist()].with_columns(*filled).to_native()

    def filling_inputs(self, model: Any, train: np.ndarray) -> np.ndarray:
        """(sets, inputs): the filling, as a built-in model reads its rows."""
        return encoding.as_inputs(model, self.filling(train)).values

    def hidden_inputs(self, model: Any, hidden: np.ndarray) -> np.ndarray:
        """(n, inputs): the mask of hidden cells over the model's inputs. A hidden category hides all its dummies."""
        if encoding.takes_codes(model) or not self.is_frame:
            return hidden
        marks = (np.where(is_hidden, np.nan, 0) for is_hidden in hidden.T)
        marked = {
            name: Column(mark, column.levels) for (name, column), mark in zip(self.columns.items(), marks, strict=True)
        }
        return np.isnan(encoding.as_dummies(marked, getattr(model, "intercept", True)).values)
