"""Fit a formula to a data frame, whole or in groups."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from likelihax.comparison import encoding
from likelihax.engine.hooks import Inputs, has
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.batch.fit_batch import fit_batch
from likelihax.engine.run.fit import fit
from likelihax.engine.setup import validation
from likelihax.engine.setup.arguments import take_in
from likelihax.engine.status import FitWarning, Status
from likelihax.interop.design import Design, Roles, Rows
from likelihax.interop.formula import parse
from likelihax.interop.groups import Grouping
from likelihax.interop.naming import with_class_names, with_column_names
from likelihax.models.classifier import decide
from likelihax.models.latent.mixture import Mixture
from likelihax.models.supervised import beside, warn_where_undefined
from likelihax.support.arrays import one_of, warn
from likelihax.support.extras import optional
from likelihax.support.frames import Frame, shown
from likelihax.support.tables import Table
from likelihax.support.trees import Tree
from likelihax.support.values import RowError

if TYPE_CHECKING:
    import pandas

_MOST_GROUPS_SHOWN, _MOST_ENTRIES_SHOWN = 30, 6
_ROWS_AT_ONCE = 1024


def fit_frame(
    model: Any,
    formula: str,
    frame: Any,
    by: str | Sequence[str] | None = None,
    missing: str = "raise",
    *,
    weights: Any = None,
    offset: str | None = None,
    trials: str | None = None,
    params: Tree = None,
    **options: Any,
) -> "FrameFit":
    """`fit` on the table that `formula` makes of a pandas or polars frame.

    A formula is code, so never pass one from a source that you do not trust.

    Args:
        model: A built-in model, or a function of (X, y) whose X has a column of ones for the intercept.
        formula: Such as "y ~ x + C(g)"; for a density or a mixture, "~ x1 + x2".
        by: One column or several. Each group gets its own fit, in one batch, in sorted order.
        missing: "raise", or "drop" to leave out the rows that miss a value that the fit needs.
        weights: A column's name, or one weight for each row.
        offset: The column that a GLM adds to its linear predictor.
        trials: The column out of which a binomial response counts its successes.
        params: The start, if it is not the model's own.
        **options: As for `fit`, or with `by` for `fit_batch`.

    >>> import pandas as pd
    >>> frame = pd.DataFrame({"arm": list("aaaabbbb"), "cured": ["no", "no", "no", "yes", "no", "yes", "yes", "yes"]})
    >>> fitted = lhx.fit_frame(lhx.Logistic(), "cured ~ arm", frame)
    >>> fitted.result.names, fitted.predict(pd.DataFrame({"arm": ["b"]})).tolist()
    (('coef[arm[T.b]]', 'intercept'), ['yes'])
    """
    if isinstance(model, type) or not callable(model):
        raise ValueError(f"model must be a model such as lhx.Logistic(), or a log-likelihood; got {model!r}.")
    for role, name in (("offset", offset), ("trials", trials)):
        if not isinstance(name, str | None):
            raise ValueError(f"{role} must be the name of a column. Add the values to the frame, and pass that name.")
    table, groupers = Frame(frame), () if by is None else tuple(map(str, by if isinstance(by, list | tuple) else [by]))
    roles = Roles(weights if isinstance(weights, str) else None, offset, trials, groupers)
    scope = optional("formulaic.utils.context").capture_context(1)
    sides = parse(formula, table.names, [*roles.numeric, *roles.by], scope)
    design = Design(model, *sides, roles, one_of("missing", missing, ("raise", "drop")) == "drop")
    rows = design.read(table)
    if weights is not None and roles.weights is None:
        given = np.asarray(beside(frame, weights, "weights"))
        validation.check_weight_shape(given, len(table))
        rows = rows._replace(weights=given[rows.positions])
    design.model = _bound_and_checked(design, rows, params)

    grouping = Grouping.of(rows.keys) if groupers else None
    data, weights = _arranged(rows, grouping)
    result = (fit_batch if groupers else fit)(design.model, params, data, weights=weights, **options)
    if not Inputs.of(model).declared and isinstance(result.params, jax.Array):
        result = with_column_names(result, jax.tree.leaves(rows.data)[0].columns)
    if design.classes is not None:
        result = with_class_names(result, design.model, design.classes)
    return FrameFit(result, formula, len(table) - len(rows.positions), design, grouping)


def _bound_and_checked(design: Design, rows: Rows, params: Tree) -> Any:
    """A bad value is an error in any group, and it is placed by its row in the user's frame."""
    if rows.weights is not None and (bad := np.flatnonzero(~(rows.weights >= 0))).size:
        raise ValueError(
            f"The weights{f' in column {design.roles.weights!r}' * bool(design.roles.weights)} must be at least 0, "
            f"but are {rows.weights[bad[0]]:g} at row {rows.positions[bad[0]]}. Correct or drop that row."
        )
    if not Inputs.of(design.model).check_data:
        return design.model
    whole = take_in(design.model, params, rows.data, weights=rows.weights, stderr=False)
    try:
        validation.check_data(whole)
    except RowError as error:
        message = str(error).replace(f"row {error.row}", f"row {rows.positions[error.row]}", 1)
        if design.response is not None:
            message = re.sub(r"^(y|successes)\b", lambda _: f"The response {design.response_name!r}", message)
        raise ValueError(message) from None
    return whole.model


def _arranged(rows: Rows, grouping: Grouping | None) -> tuple[Tree, np.ndarray | None]:
    return (rows.data, rows.weights) if grouping is None else grouping.pad(rows)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FrameFit:
    """What `fit_frame` returns. It keeps the categories and the groups, and none of the rows."""

    result: Fit
    formula: str
    n_dropped: int
    _design: Design
    _grouping: Grouping | None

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
        schema = self._design.schema or {}
        return {name: levels for name in self._design.predictors.columns if (levels := schema[name])}

    @property
    def groups(self) -> list[Any] | None:
        """The value of `by` for each member of `result`; a tuple if `by` has several columns."""
        return None if self._grouping is None else self._grouping.labels

    def data(self, frame: Any) -> tuple[Tree, np.ndarray | None]:
        """`(data, weights)` of the frame that was fitted, for `profile`, `sandwich` and the like."""
        return jax.tree.map(np.asarray, _arranged(self._design.read(Frame(frame)), self._grouping))

    def predict(self, frame: Any, loss: Any = None) -> np.ndarray:
        """For each row: a classifier's label, a GLM's mean, or a mixture's component. A row uses its group's fit."""
        if has(self.model, "predict_log_proba") or isinstance(self.model, Mixture):
            codes = decide(self._log_proba(frame), loss)
            return np.asarray(codes) if self.classes is None else encoding.to_labels(codes, self.classes)
        if not has(self.model, "predict") or loss is not None:
            raise TypeError(f"This model has no predict({'loss=' * (loss is not None)}). Its estimates are in .result.")
        return self._apply(self.model.predict, frame)

    def predict_proba(self, frame: Any) -> np.ndarray:
        """(n, K): the probability of each of `classes`, or of each component."""
        return np.exp(self._log_proba(frame))

    def _log_proba(self, frame: Any) -> Any:
        if isinstance(self.model, Mixture):
            return self._apply(lambda *inputs: jax.numpy.log(self.model.posterior(*inputs)), frame)
        if not encoding.is_classifier(self.model):
            raise TypeError("predict_proba needs a classifier or a mixture. For a GLM's mean, call predict.")
        return self._apply(lambda *inputs: encoding.class_log_proba(self.model, *inputs), frame)

    def _apply(self, function: Callable[..., Any], frame: Any) -> np.ndarray:
        table, params = Frame(frame), self.result.params
        inputs = self._design.new_inputs(table)
        if self._grouping is None:
            return np.array(function(params, *inputs))
        members = self._grouping.find(table)
        if has(self.model, "_checked"):
            self.model._checked(self.result[0].params, inputs[0])
        if (failed := np.unique(members[~np.asarray(self.result.converged)[members]])).size:
            labels = self._grouping.labels
            groups = shown([labels[member] for member in failed])
            warn(f"Some rows are predicted by fits that did not converge, in the groups {groups}.", FitWarning)

        def of_row(row: tuple[Any, ...]) -> Any:
            return function(
                jax.tree.map(lambda leaf: jax.numpy.asarray(leaf)[row[0]], params), *(part[None] for part in row[1:])
            )[0]

        values = jax.lax.map(of_row, (members, *map(np.asarray, inputs)), batch_size=_ROWS_AT_ONCE)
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
        lines = [self.formula]
        if self.classes is not None:
            classes = self.classes.tolist()
            modelled = f"The probability is of {classes[1]!r}, against {classes[0]!r}."
            lines.append(modelled if encoding.is_binary(self.model) else f"Classes: {shown(classes)}.")
        if self.n_dropped:
            lines.append(f"Rows dropped for missing values: {self.n_dropped:,}.")
        table = self.result.summary(level)
        return (table if self._grouping is None else Table.joined(self._group_table(), table)).under(lines)

    def _group_table(self) -> Table:
        assert self._grouping is not None
        result, keys = self.result[:_MOST_GROUPS_SHOWN], self._grouping.columns
        estimates = np.asarray(result._flat(result._params))[:, :_MOST_ENTRIES_SHOWN].tolist()
        rows = [
            [number, *(str(values[number]) for values in keys.values()), Status(code).name, n_obs, *estimates[number]]
            for number, (code, n_obs) in enumerate(zip(result.status.tolist(), result.n_obs.tolist(), strict=True))
        ]
        columns = ["fit", *keys, "status", "observations", *result.names[:_MOST_ENTRIES_SHOWN]]
        cut = len(self.result) > len(rows) or len(result.names) > _MOST_ENTRIES_SHOWN
        return Table.of(["The groups"], columns, rows, ["Only the first are shown; to_frame() has all."] * cut)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
