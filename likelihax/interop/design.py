"""From a frame's rows to a model's data, in the same way for training and for new rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from likelihax.comparison import encoding
from likelihax.densities.base import Density
from likelihax.engine.hooks import Inputs, has
from likelihax.interop.formula import Side
from likelihax.models.generative.semi_supervised import SemiSupervised
from likelihax.models.latent.mixture import Mixture
from likelihax.models.linear.glm import GLM
from likelihax.models.sequential import Sequential
from likelihax.support.arrays import Named
from likelihax.support.frames import Column, Frame, Levels, codes_among, require_finite, shown
from likelihax.support.trees import Tree, replaced


class Roles(NamedTuple):
    """The columns that are named beside the formula."""

    weights: str | None
    offset: str | None
    trials: str | None
    by: tuple[str, ...]

    @property
    def numeric(self) -> list[str]:
        return [name for name in self[:3] if isinstance(name, str)]


class Rows(NamedTuple):
    """The complete rows of a frame."""

    data: Tree  # with `Named` for X
    weights: np.ndarray | None
    keys: Mapping[str, Column]  # the columns of `by`
    positions: np.ndarray  # in the frame


@dataclasses.dataclass
class Design:
    """The first rows that it reads fix the categories and the classes, and suit the model to them."""

    model: Any
    response: Side | None
    predictors: Side
    roles: Roles
    drops: bool
    schema: dict[str, Levels] | None = None
    classes: np.ndarray | None = None

    def __post_init__(self) -> None:
        model = self.model
        if isinstance(model, Sequential):
            raise ValueError(f"{type(model).__name__} takes no formula. Pass lhx.sequences(list_of_frames) to lhx.fit.")
        unlabelled = isinstance(model, Density | Mixture)
        if Inputs.of(model).declared and (self.response is None) != unlabelled:
            form = '"~ x1 + x2", with no response' if unlabelled else '"y ~ x1 + x2", with a response'
            raise ValueError(f"{type(model).__name__} takes a formula such as {form}.")
        if self.response is not None and len(self.response.terms) != 1:
            raise ValueError('The response must be one term. For successes out of trials, add trials="column".')
        if self.roles.trials is not None and not encoding.is_binomial(model):
            raise ValueError('trials= needs lhx.GLM("binomial").')
        if self.roles.offset is not None and Inputs.of(model).declared and not isinstance(model, GLM):
            raise ValueError('offset= needs a GLM. For a logistic regression, use lhx.GLM("binomial").')
        if encoding.takes_codes(model) or not getattr(model, "intercept", True):
            self.predictors = self.predictors.without_intercept()
        if has(model, "intercepts"):
            self.model = replaced(model, intercept=self.predictors.has_intercept)

    @property
    def response_name(self) -> str:
        assert self.response is not None
        return self.response.plain_column or "The response"

    @property
    def _is_labelled(self) -> bool:
        return encoding.is_classifier(self.model) and self.roles.trials is None

    def read(self, frame: Frame) -> Rows:
        columns = self._columns(frame)
        keys = {name: frame.categories(name) for name in self.roles.by}
        of_response = self.response.columns if self.response else []
        # The model itself deals with gaps in these.
        tolerated = self.predictors.columns * encoding.takes_missing(self.model)
        tolerated = [name for name in tolerated if name not in of_response + self.roles.numeric]
        tolerated += of_response * isinstance(self.model, SemiSupervised)
        needed = {name: column for name, column in columns.items() if name not in tolerated} | keys
        require_finite(columns, None)
        require_finite(needed, None if self.drops else 'Fill them in, or pass missing="drop" to leave those rows out.')
        gaps = {name: np.isnan(column.values) for name, column in needed.items()}
        kept = np.flatnonzero(~np.any([np.zeros(len(frame), bool), *gaps.values()], axis=0))
        if not kept.size:
            worst = [name for name in gaps if gaps[name].any()]
            raise ValueError(f"No row is complete: see {shown(worst)}." if worst else "The frame has no rows.")

        first = self.schema is None
        columns = {name: column.take(kept) for name, column in columns.items()}
        if self.schema is None:
            self.schema = {name: column.levels for name, column in columns.items()}
        columns = {name: _recoded(name, column, self.schema[name]) for name, column in columns.items()}
        X = self._inputs(columns, kept, first)
        numbers = {name: _numbers(name, columns[name]) for name in self.roles.numeric}
        data: Tree = X
        if self.response is not None:
            y: Tree = self._outcomes(columns, kept)
            y = y if self.roles.trials is None else (y, numbers[self.roles.trials])
            data = (X, y) if self.roles.offset is None else (X, y, numbers[self.roles.offset])
        keys = {name: column.take(kept) for name, column in keys.items()}
        return Rows(data, numbers.get(self.roles.weights or ""), keys, kept)

    def new_inputs(self, frame: Frame) -> tuple[Any, ...]:
        """X, and the offset if there is one, for every row."""
        assert self.schema is not None
        offset = [] if self.roles.offset is None else [self.roles.offset]
        columns = frame.like({name: self.schema[name] for name in self.predictors.columns + offset})
        remedy = "Fill them in, or drop those rows before you predict."
        require_finite(columns, None if encoding.takes_missing(self.model) else remedy)
        return self._inputs(columns, np.arange(len(frame)), False), *(columns[name].values for name in offset)

    def _columns(self, frame: Frame) -> dict[str, Column]:
        sides = [side for side in (self.response, self.predictors) if side is not None]
        declared = [name for side in sides for name in side.declared]
        labels = self.response.plain_column if self.response is not None and self._is_labelled else None
        names = [*(name for side in sides for name in side.columns), *self.roles.numeric]
        return {
            name: frame.categories(name) if name == labels else frame.column(name, name in declared) for name in names
        }

    def _inputs(self, columns: Mapping[str, Column], rows: np.ndarray, first: bool) -> Named:
        if not encoding.takes_codes(self.model):
            return self.predictors.dummies(columns, rows, keep_intercept=not Inputs.of(self.model).declared)
        coded = self.predictors.codes(columns, rows)
        X = encoding.as_inputs(self.model, coded)
        if first:
            self.model = encoding.suited(self.model, {name: column.levels for name, column in coded.items()})
        return X

    def _outcomes(self, columns: Mapping[str, Column], rows: np.ndarray) -> np.ndarray:
        assert self.response is not None
        name = self.response.plain_column
        column, *others = [columns[name]] if name else self.response.codes(columns, rows).values()
        if others:
            raise ValueError("The response must make one column. Fit each of its columns apart.")
        if not self._is_labelled and (Inputs.of(self.model).declared or column.levels is None):
            return _numbers(self.response_name, column)
        classes, codes = encoding.as_classes(self.model, column, self.response_name)
        if self.classes is not None and not np.array_equal(classes, self.classes):
            raise ValueError(f"{self.response_name} has the classes {classes}, but the fit had {self.classes}.")
        self.classes = classes
        return codes


def _recoded(name: str, column: Column, levels: Levels) -> Column:
    if (levels is None) != (column.levels is None):
        raise ValueError(f"Column {name!r} is of another type than in the fit. Pass the frame that was fitted.")
    return column if levels is None else Column(codes_among(column, levels, f"Column {name!r}"), levels)


def _numbers(name: str, column: Column) -> np.ndarray:
    if column.levels is not None:
        raise ValueError(
            f"Column {name!r} holds the categories {shown(column.levels)}, but numbers are needed. "
            "Convert it; or if it is the response, use a classifier."
        )
    return column.values
