"""The fit of a formula, and its predictions."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from likelihax.engine.hooks import has
from likelihax.engine.results.fit import Fit
from likelihax.engine.setup import validation
from likelihax.engine.status import FitWarning, Status
from likelihax.frames import encoding
from likelihax.frames.design import Design
from likelihax.frames.groups import Grouping
from likelihax.models.classifier import decide
from likelihax.models.latent.mixture import Mixture
from likelihax.models.linear.ordinal import Ordinal
from likelihax.models.supervised import warn_where_undefined
from likelihax.support.alignment import FrameRows, Origin, aligned
from likelihax.support.arrays import Named, as_array, warn
from likelihax.support.frames import Frame, shown
from likelihax.support.tables import Table
from likelihax.support.trees import Tree

if TYPE_CHECKING:
    import pandas

_MOST_GROUPS_SHOWN, _MOST_ENTRIES_SHOWN = 30, 6
_ROWS_AT_ONCE = 1024


def weights_beside(frame: Any, weights: Any) -> np.ndarray | None:
    if weights is None:
        return None
    given = np.array(as_array(aligned(frame, weights, "weights"), "weights"), float)
    validation.check_weight_shape(given, len(frame))
    return given


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FrameFit:
    """What `fit_frame` returns. It keeps what the formula learned and the groups, and not the frame."""

    result: Fit
    formula: str | list[str]
    n_dropped: int
    _design: Design
    _grouping: Grouping | None
    _weights: np.ndarray | None = None  # if they came beside the frame

    @property
    def model(self) -> Any:
        """The model as it was fitted: with the formula's intercept, and a categorical density where one is due."""
        return self._design.model

    @property
    def classes(self) -> np.ndarray | None:
        """The labels of a classifier's response, in the order of its codes."""
        return self._design.classes

    @property
    def categories(self) -> dict[str, tuple[Any, ...]]:
        """The levels of each text or categorical input, in the order of their codes."""
        schema, names = (
            self._design.schema or {},
            [name for own in self._design.predictors for name in own.terms_of_inputs],
        )
        return {name: levels for name in names if (levels := schema.get(name))}

    @property
    def groups(self) -> list[Any] | None:
        """The value of `by` for each member of `result`; a tuple if `by` has several columns."""
        return None if self._grouping is None else self._grouping.labels

    def data(self, frame: Any, weights: Any = None) -> tuple[Tree, np.ndarray | None]:
        """`(data, weights)` of the frame that was fitted, for `profile`, `sandwich` and the like.

        A saved file lacks weights that were no column of the frame, so a loaded fit needs those as `weights`.
        """
        table, given = Frame(frame), weights_beside(frame, weights)
        if given is None and self._weights is not None and len(self._weights) == len(table):
            given = self._weights
        rows = self._design.read(table, given)
        if self._grouping is not None:
            return jax.tree.map(np.asarray, self._grouping.pad(rows))
        origin = Origin(getattr(frame, "index", None), len(table), rows.positions)
        data = jax.tree.map(lambda leaf: FrameRows.of(leaf, origin) if isinstance(leaf, Named) else leaf, rows.data)
        return data, rows.weights

    def predict(self, frame: Any, loss: Any = None) -> np.ndarray:
        """For each row: a classifier's label, a GLM's mean, or a mixture's component. A row uses its group's fit."""
        if has(self.model, "predict_log_proba") or isinstance(self.model, Mixture):
            codes = decide(self._log_proba(frame, needs_all=True), loss)
            return np.asarray(codes) if self.classes is None else encoding.to_labels(codes, self.classes)
        if not has(self.model, "predict") or loss is not None:
            raise TypeError(f"This model has no predict({'loss=' * (loss is not None)}). Its estimates are in .result.")
        return self._apply(self.model.predict, frame)

    def predict_proba(self, frame: Any) -> np.ndarray:
        """(n, K): the probability of each of `classes`, or of each component."""
        return np.exp(self._log_proba(frame))

    def _log_proba(self, frame: Any, needs_all: bool = False) -> Any:
        if isinstance(self.model, Mixture):
            return self._apply(lambda *inputs: jax.numpy.log(self.model.posterior(*inputs)), frame, needs_all)
        if not encoding.is_classifier(self.model):
            raise TypeError("predict_proba needs a classifier or a mixture. For a GLM's mean, call predict.")
        return self._apply(lambda *inputs: encoding.class_log_proba(self.model, *inputs), frame, needs_all)

    def _apply(self, function: Callable[..., Any], frame: Any, needs_all: bool = False) -> np.ndarray:
        table = Frame(frame)
        inputs, known = self._design.new_inputs(table)
        if not known.all():
            lacking = f"A lag has no value for {np.sum(~known):,} of the rows, first at row {np.argmin(known)}"
            if needs_all or not known.any():
                remedy = "predict_proba is NaN there" if known.any() else "Pass the rows that it reads too"
                raise ValueError(f"{lacking}, so they cannot be predicted. {remedy}.")
            warn(f"{lacking}, so their predictions are NaN.")
        if self._grouping is None:
            values = np.array(function(self.result.params, *inputs))
        else:
            values = self._by_group(function, inputs, self._grouping.find(table)[known])
        if known.all():
            return values
        whole = np.full((len(table), *values.shape[1:]), np.nan, values.dtype)
        whole[known] = values
        return whole

    def _by_group(self, function: Callable[..., Any], inputs: tuple[Any, ...], members: np.ndarray) -> np.ndarray:
        assert self._grouping is not None
        params = self.result.params
        if has(self.model, "_checked"):
            self.model._checked(self.result[0].params, inputs[0])
        if (failed := np.unique(members[~np.asarray(self.result.converged)[members]])).size:
            labels = self._grouping.labels
            groups = shown([labels[member] for member in failed])
            warn(f"Some rows are predicted by fits that did not converge, in the groups {groups}.", FitWarning)

        def of_row(row: tuple[Any, ...]) -> Any:
            return function(
                jax.tree.map(lambda leaf: jax.numpy.asarray(leaf)[row[0]], params),
                *jax.tree.map(lambda part: part[None], row[1:]),
            )[0]

        values = jax.lax.map(of_row, (members, *jax.tree.map(np.asarray, inputs)), batch_size=_ROWS_AT_ONCE)
        if values.ndim == 2:
            warn_where_undefined(np.isnan(values).any(axis=1), "rows", "Give the model smoothing or shrinkage.")
        return np.array(values)

    def to_frame(self, level: float = 0.95) -> "pandas.DataFrame":
        """The table of `Fit.to_frame`, after the columns of `by`. One whose name is taken gets a final underscore."""
        table = self.result.to_frame(level)
        keys: Mapping[str, Any] = {} if self._grouping is None else self._grouping.columns
        for position, (name, values) in enumerate(keys.items()):
            table.insert(position, name + "_" * (name in table), [values[member] for member in table["fit"]])
        return table

    def summary(self, level: float = 0.95) -> Table:
        lines = [self.formula] if isinstance(self.formula, str) else [*self.formula]
        if self.classes is not None:
            classes = self.classes.tolist()
            modelled = f"The probability is of {classes[1]!r}, against {classes[0]!r}."
            listed = (
                f"Order: {' < '.join(map(repr, classes))}."
                if isinstance(self.model, Ordinal)
                else f"Classes: {shown(classes)}."
            )
            lines.append(modelled if encoding.is_binary(self.model) else listed)
        if self.n_dropped:
            lines.append(f"Rows dropped for missing values: {self.n_dropped:,}.")
        table = self.result.summary(level)
        return (table if self._grouping is None else Table.joined(self._group_table(), table)).under(lines)

    def _group_table(self) -> Table:
        """The first groups, and the first of those that failed, as one does that lacks a level."""
        assert self._grouping is not None
        failed = np.flatnonzero(~np.asarray(self.result.converged))[:_MOST_GROUPS_SHOWN]
        numbers = np.union1d(np.arange(len(self.result))[:_MOST_GROUPS_SHOWN], failed).tolist()
        result, keys = jax.tree.map(np.asarray, self.result)[numbers], self._grouping.columns
        estimates, flagged = result._flat(result._params)[:, :_MOST_ENTRIES_SHOWN], result._flat(result._flagged)
        rows = [
            [
                number,
                *(str(values[number]) for values in keys.values()),
                Status(result.status[row]).name,
                float(result.n_obs[row]),
                *estimates[row].tolist(),
                *[", ".join(result.names[entry] for entry in np.flatnonzero(flagged[row])[:3])] * bool(flagged.any()),
            ]
            for row, number in enumerate(numbers)
        ]
        columns = ["fit", *keys, "status", "observations", *result.names[:_MOST_ENTRIES_SHOWN]]
        cut = len(self.result) > len(rows) or len(result.names) > _MOST_ENTRIES_SHOWN
        notes = ["Only the first, and the first that failed, are shown; to_frame() has all."] * cut
        return Table.of(["The groups"], columns + ["flagged"] * bool(flagged.any()), rows, notes)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
