"""From a frame's rows to a model's data, in the same way for training and for new rows."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from likelihax.densities.base import Density
from likelihax.densities.censoring import Censored
from likelihax.engine.hooks import Inputs, has
from likelihax.frames import encoding
from likelihax.frames.design.predictor import INTERCEPT, Predictor
from likelihax.frames.design.random_terms import RandomRows, RandomTerm, check_model
from likelihax.frames.design.selection import Evaluated
from likelihax.frames.design.smooths import Smooth, has_smooth, smooths_of
from likelihax.frames.design.weights import with_mean_one, with_precisions
from likelihax.frames.factors.factor import Factor, labels_of
from likelihax.frames.factors.values import Values
from likelihax.frames.formula import STAND_IN, Formula, Scope
from likelihax.inference.weights import are_whole
from likelihax.models.generative.semi_supervised import SemiSupervised
from likelihax.models.latent.mixture import Mixture
from likelihax.models.regression.core import RegressionCore
from likelihax.models.regression.ordinal import Ordinal
from likelihax.models.regression.regression import Regression
from likelihax.models.sequential import Sequential
from likelihax.models.survival.cox import Cox
from likelihax.support.inputs.arrays import Named, rows_of
from likelihax.support.inputs.frames import Column, Frame, Levels, require_finite, warn_of_spellings
from likelihax.support.trees import Tree, replaced
from likelihax.support.warning import shown

_PLAIN = re.compile(rf"{STAND_IN.pattern}|C\({STAND_IN.pattern}\)")


class Roles(NamedTuple):
    """The columns that are named beside the formula."""

    weights: str | None
    offset: str | None
    trials: str | None
    by: tuple[str, ...]

    @property
    def numeric(self) -> list[str]:
        return [name for name in self[:3] if isinstance(name, str)]


class DesignRows(NamedTuple):
    """The rows of a frame that a fit uses."""

    data: Tree  # with `Named` for X
    weights: np.ndarray | None
    keys: Mapping[str, Column]  # the columns of `by`
    positions: np.ndarray  # in the frame
    n_dropped: int
    random: tuple[RandomRows, ...]
    absorbed: tuple[np.ndarray, ...]  # for each factor, (n, keys): the codes

    @property
    def counts(self) -> np.ndarray:
        """The weights, or ones."""
        return np.ones(len(self.positions)) if self.weights is None else self.weights

    @property
    def width(self) -> int:
        """How many numbers a row holds."""
        return sum(np.size(np.asarray(leaf)) for leaf in jax.tree.leaves(self.data)) // len(self.positions)

    def with_weight(self) -> "DesignRows":
        """The rows whose weight is not 0."""
        return self if self.weights is None or self.weights.all() else self.take(np.flatnonzero(self.weights))

    def take(self, rows: np.ndarray) -> "DesignRows":
        keys = {name: column._replace(values=column.values[rows]) for name, column in self.keys.items()}
        data, weights, positions = rows_of((self.data, self.weights, self.positions), rows)
        return DesignRows(data, weights, keys, positions, self.n_dropped, *rows_of((self.random, self.absorbed), rows))


@dataclasses.dataclass
class Design:
    """All that turns a frame into a model's data: the factors, the predictors and the roles of other columns.

    It is mutable. The first `read` fixes what the factors learn, the levels and the classes, and suits the model to
    them. Later reads, and new rows, reuse all of that.
    """

    model: Any
    scope: Scope
    factors: dict[str, Factor]  # by their code, for the response, every predictor and the roles
    response: str | None
    predictors: list[Predictor]  # one for each formula
    roles: Roles
    drops: bool  # whether rows with missing values are left out
    schema: dict[str, Levels] | None = None  # the fitted rows' levels in each column of text or categories
    classes: np.ndarray | None = None
    randoms: list[RandomTerm] = dataclasses.field(default_factory=list)
    absorbed: tuple[tuple[str, ...], ...] = ()  # the factors after the bar, each as its columns
    weight_kind: str | None = None  # "auto" until the first rows decide; None without weights, or in an old file
    strata: tuple[str, ...] = ()  # columns
    origin: np.ndarray | None = None  # Cox's hazards are relative to this row of X, the mean of the fitted ones.

    @classmethod
    def of(
        cls,
        model: Any,
        formula: Formula,
        roles: Roles,
        drops: bool,
        others: Mapping[str, Formula] | None = None,
        frame: Frame | None = None,
    ) -> "Design":
        """The design of parsed formulas, checked against the model, before it has read any rows.

        `others` are the formulas of a regression's other parameters. `frame` shows whether y holds shares or labels.
        """
        response, terms, offsets, scope, _, absorbed, strata = formula
        others = others or {}
        formulas = [formula, *others.values()]
        _check_strata(model, formulas)
        if isinstance(model, Cox):  # The baseline hazard stands for an intercept.
            terms = tuple(dict.fromkeys([INTERCEPT, *terms]))
            if len(terms) == 1:
                raise ValueError("The formula has no term, and Cox's model has no intercept to fit. Add one.")
        if absorbed:  # The levels span an intercept, so the terms are coded as beside one.
            _check_absorbing(model, formulas)
            terms = tuple(dict.fromkeys([INTERCEPT, *terms]))
        offsets += () if roles.offset is None else (scope.stand_in(roles.offset),)
        _check_form(model, response, offsets, roles, others)
        predictors = [Predictor(scope, terms, offsets)]
        predictors += [Predictor(scope, other.terms, other.offsets, parameter=name) for name, other in others.items()]
        if encoding.takes_codes(model) or not getattr(model, "intercept", True):
            for predictor in predictors[bool(absorbed) :]:
                predictor.terms = tuple(term for term in predictor.terms if term != INTERCEPT)
        if isinstance(model, Ordinal) and INTERCEPT not in terms:
            raise ValueError("The thresholds of Ordinal stand for the intercept, so the formula cannot remove it.")
        bare = [part for part in predictors if INTERCEPT not in part.terms or (absorbed and part is predictors[0])]
        if isinstance(model, Regression):
            predictors[0].parameter = next(iter(model.family.links))
            model = replaced(model, bare=tuple(predictor.parameter for predictor in bare))
        elif has(model, "intercepts"):
            model = replaced(model, intercept=not bare)
        if response is not None and Inputs.of(model).declared and _PLAIN.fullmatch(response):
            (name,) = scope.columns_in(response)
            is_numeric = frame is not None and frame.series(name).dtype.is_numeric()
            are_labels = _takes_labels(model, roles, frame.column(name) if frame and is_numeric else None)
            response = labels_of(scope, name) if are_labels else scope.stand_in(name)
        design = cls(model, scope, {}, response, predictors, roles, drops, absorbed=absorbed, strata=strata)
        for predictor, source in zip(predictors, formulas, strict=True):
            for bar in source.bars:
                check_model(model)
                group = f"{predictor.parameter}: " * (source is not formula) + ":".join(bar.keys)
                columns = Predictor(scope, bar.terms, parameter=predictor.parameter)
                design.randoms.append(RandomTerm(columns, bar.keys, bar.independent, group))
        role_codes = [scope.stand_in(name) for name in (roles.weights, roles.trials) if name is not None]
        codes = [*filter(None, [response]), *design.inputs, *role_codes, *design.keys.values()]
        codes += design.random_inputs
        codes += [labels_of(scope, name) for _, keys in design.groupings for name in keys]
        codes += [labels_of(scope, name) for name in strata]
        design.factors = {code: Factor(scope, code) for code in codes}
        return design

    @property
    def response_name(self) -> str:
        assert self.response is not None
        return self.factors[self.response].subject

    @property
    def inputs(self) -> list[str]:
        """The codes of the factors that new rows need: those of the predictors' terms and offsets."""
        return list(
            dict.fromkeys(code for predictor in self.predictors for code in (*predictor.factors, *predictor.offsets))
        )

    @property
    def keys(self) -> dict[str, str]:
        """The code of the factor for each column of `by`."""
        return {name: labels_of(self.scope, name) for name in self.roles.by}

    @property
    def groupings(self) -> list[tuple[str, tuple[str, ...]]]:
        """The name and the columns of each random term's factor, or of each absorbed one. No design has both."""
        return [(term.group, term.keys) for term in self.randoms] + [(":".join(keys), keys) for keys in self.absorbed]

    @property
    def smooths(self) -> list[Smooth]:
        return list(smooths_of(self.factors, self.predictors))

    @property
    def n_strata(self) -> int:
        return math.prod(map(len, self.levels_of(self.strata)))

    def strata_in(self, frame: Frame, rows: np.ndarray) -> Any:
        """The number of each of these rows' stratum, in any frame."""
        factors = (self.factors[labels_of(self.scope, name)] for name in self.strata)
        return self._strata_of({factor.code: factor.recoded(factor.values(frame).take(rows)) for factor in factors})

    def _strata_of(self, values: Mapping[str, Values]) -> Any:
        columns = {name: values[labels_of(self.scope, name)].column for name in self.strata}
        require_finite(columns, "Each row needs its stratum: fill them in, or drop those rows.")
        codes = [column.values.astype(int) for column in columns.values()]
        return np.ravel_multi_index(codes, list(map(len, self.levels_of(self.strata)))) if codes else 0

    def levels_of(self, keys: tuple[str, ...]) -> list[tuple[Any, ...]]:
        """The fitted levels of each of these grouping columns."""
        return [self.factors[labels_of(self.scope, name)].levels or () for name in keys]

    def read(self, frame: Frame, weights: np.ndarray | None = None) -> DesignRows:
        """The frame's usable rows, as the model's data. `weights` has one for each row, if no column holds them."""
        if not len(frame):
            raise ValueError("The frame has no rows.")
        if self.roles.weights is not None:
            weights = _numbers(self.roles.weights, frame.column(self.roles.weights))
        counts, is_first = np.ones(len(frame)) if weights is None else weights, self.schema is None
        evaluated = self._learn(frame, counts) if is_first else self._evaluate(frame, list(self.factors))
        fitted = evaluated.fitted_rows(counts != 0, self.drops)
        if (bad := np.flatnonzero(fitted & ~((counts >= 0) & (counts < np.inf)))).size:
            raise ValueError(
                f"The weights{f' in column {self.roles.weights!r}' * bool(self.roles.weights)} must be at least 0, "
                f"but are {counts[bad[0]]:g} at row {bad[0]}. Correct or drop that row."
            )
        if is_first:
            self._fix_levels(evaluated, fitted)
            evaluated.warn_of_lags_across(self.keys.values())
            self._check_smooths()

        if self.weight_kind == "auto":
            self.weight_kind = None if weights is None else "frequency" if are_whole(counts[fitted]) else "sampling"
        kept = fitted if self.weight_kind == "precision" else evaluated.rows_like(fitted, self.keys.values())
        values = evaluated.taken(kept)
        data, *offset = self._inputs(values, int(kept.sum()), is_first)
        if is_first and isinstance(self.model, Cox):
            self.origin = np.average(data.values, axis=0, weights=counts[kept])
            data = replaced(data, values=data.values - self.origin)
        if self.response is not None:
            y: Tree = self._outcomes(values[self.response], frame if is_first else None)
            if self.roles.trials is not None:
                y = y, _numbers(self.roles.trials, values[self.scope.stand_in(self.roles.trials)].column)
            if self.strata:
                y = y if isinstance(y, Censored) else Censored(y), self._strata_of(values)
            data = data, y, *offset
        keys = {name: values[code].column for name, code in self.keys.items()}
        n_dropped = int(np.sum(~fitted & (counts != 0)))

        def codes(keys: tuple[str, ...]) -> np.ndarray:
            return np.hstack([values[labels_of(self.scope, name)].table for name in keys]).astype(np.int64)

        random = tuple(
            RandomRows(term.predictor.matrix(values, int(kept.sum()), keep_intercept=True), codes(term.keys))
            for term in self.randoms
        )
        weights, absorbed = None if weights is None else weights[kept], tuple(map(codes, self.absorbed))
        if weights is not None and self.weight_kind == "precision":
            data, weights = with_precisions(self.model, data, weights), None
        elif weights is not None and self.weight_kind == "sampling":
            weights = with_mean_one(weights, keys)
        return DesignRows(data, weights, keys, np.flatnonzero(kept), n_dropped, random, absorbed)

    def new_inputs(self, frame: Frame) -> tuple[tuple[Any, ...], np.ndarray]:
        """For new rows: X, with the offset if there is one; and a mask of the frame's rows that those describe."""
        evaluated = self._evaluate(frame, self.inputs, are_new=True)
        frame.like({name: self._levels(name) for code in self.inputs for name in self.factors[code].matched_columns()})
        rows = evaluated.predictable_rows()
        return self._inputs(evaluated.taken(rows), int(rows.sum()), False), rows

    def new_random_columns(self, frame: Frame, rows: np.ndarray) -> list[Named]:
        """Each random term's matrix Z, in these rows of a new frame."""
        evaluated = self._evaluate(frame, self.random_inputs, are_new=True)
        evaluated.predictable_rows()  # It raises for a missing or infinite value.
        return self.random_columns_of(evaluated.values, rows)

    def inputs_of(self, values: Mapping[str, Values], rows: np.ndarray) -> tuple[Any, ...]:
        """X and any offset in these rows, from the factors' values in a whole frame."""
        taken = {code: self.factors[code].recoded(whole.take(rows)) for code, whole in values.items()}
        return self._inputs(taken, len(rows), False)

    def random_columns_of(self, values: Mapping[str, Values], rows: np.ndarray) -> list[Named]:
        """Each random term's matrix Z in these rows, from the factors' values in a whole frame."""
        taken = {code: self.factors[code].recoded(values[code].take(rows)) for code in self.random_inputs}
        return [term.predictor.matrix(taken, len(rows), keep_intercept=True) for term in self.randoms]

    @property
    def random_inputs(self) -> list[str]:
        """The factors left of the random terms' bars."""
        return [code for term in self.randoms for code in term.predictor.factors]

    @property
    def takes_any_number(self) -> bool:
        """Whether a numeric input may be fractional. A density may take only whole numbers."""
        return encoding.takes_fractions(self.model)

    def _check_smooths(self) -> None:
        smooth = [code for code, factor in self.factors.items() if has_smooth(factor)]
        terms = [code for predictor in self.predictors for code in predictor.factors]
        if smooth and not isinstance(self.model, RegressionCore | Cox):
            raise ValueError(
                "A smooth needs GLM, Logistic, Ordinal, Regression or Cox. For this model, use cr(x, df=4)."
            )
        if misplaced := [code for code in smooth if code not in terms or code in self.random_inputs]:
            raise ValueError(f"{self.factors[misplaced[0]].name} must be a term, outside any random one or offset.")

    def _levels(self, column: str) -> Levels:
        return (self.schema or {})[column]

    @property
    def _tolerated(self) -> list[str | None]:
        """The codes of the factors whose missing values the model itself deals with."""
        others = [self.response, *map(self.scope.stand_in, self.roles.numeric)]
        inputs = [code for code in self.inputs if code not in others] if encoding.takes_missing(self.model) else []
        return [*inputs, self.response if isinstance(self.model, SemiSupervised) else None]

    def _evaluate(self, frame: Frame, codes: list[str], are_new: bool = False) -> Evaluated:
        values = {code: self.factors[code].values(frame, are_new) for code in codes}
        return Evaluated(frame, self.factors, values, self._tolerated)

    def _learn(self, frame: Frame, counts: np.ndarray) -> Evaluated:
        """Let each factor learn from the frame, and return their values.

        Which rows are dropped shows only once all are computed, so the factors with state then learn again without
        those.
        """
        weights = np.where((counts > 0) & (counts < np.inf), counts, 0)
        values = {code: factor.learn(frame, weights) for code, factor in self.factors.items()}
        evaluated = Evaluated(frame, self.factors, values, self._tolerated)
        complete = evaluated.complete()
        if self.drops and weights[complete].any() and weights[~complete].any():
            values |= {
                code: factor.learn(frame, weights * complete) for code, factor in self.factors.items() if factor.memory
            }
        return evaluated

    def _fix_levels(self, evaluated: Evaluated, fitted: np.ndarray) -> None:
        """Fix each factor's levels and the schema from the fitted rows, and warn of levels that look misspelt."""
        self.schema = {}
        to_check: dict[str, Levels] = {}
        for code, factor in self.factors.items():
            factor.fix_levels(evaluated.values[code], fitted)
            if factor.levels and not evaluated.values[code].n_declared:
                to_check[factor.subject] = factor.levels
            for name in (name for name, categories in factor.categories.items() if categories):
                self.schema[name] = evaluated.frame.categories(name).take(fitted).levels
            to_check |= {name: self._levels(name) for name in factor.matched_columns()}
        for name, levels in to_check.items():
            warn_of_spellings(f"Column {name!r}", levels)

    def _inputs(self, values: Mapping[str, Values], n_rows: int, is_first: bool) -> tuple[Any, ...]:
        """X and any offset. For a `Regression`, each is a dict by parameter."""
        offsets = {
            predictor.parameter: sum(
                _numbers(self.factors[code].subject, _single(values[code], "An offset")) for code in predictor.offsets
            )
            for predictor in self.predictors
            if predictor.offsets
        }
        as_codes = encoding.takes_wide_factor(self.model) and not (self.roles.by or self.groupings)
        as_codes = as_codes and not any(map(has_smooth, self.factors.values()))
        if isinstance(self.model, Regression):
            matrices = {
                predictor.parameter: predictor.matrix(values, n_rows, False, as_codes and not position)
                for position, predictor in enumerate(self.predictors)
            }
            return (matrices, offsets) if offsets else (matrices,)
        (predictor,) = self.predictors
        X: Named
        if encoding.takes_codes(self.model):
            coded = predictor.codes(values, n_rows, {code: factor.subject for code, factor in self.factors.items()})
            X = encoding.as_inputs(self.model, coded)
            if is_first:
                self.model = encoding.suited(self.model, {name: column.levels for name, column in coded.items()})
        else:
            X = predictor.matrix(values, n_rows, not Inputs.of(self.model).declared, as_codes)
        return X if self.origin is None else replaced(X, values=X.values - self.origin), *offsets.values()

    def _outcomes(self, values: Values, first_frame: Frame | None) -> Tree:
        """The response y: numbers, class codes or a `Censored`. The first frame that is read fixes the classes."""
        if values.censoring is not None:
            if Inputs.of(self.model).declared and not isinstance(self.model, Regression | Cox):
                raise ValueError(
                    'A censored response needs lhx.Cox() or lhx.Regression, as in lhx.Regression("weibull").'
                )
            return jax.tree.unflatten(values.censoring, values.table.T)
        column = _single(values, "The response")
        are_labels = _takes_labels(self.model, self.roles, column) if first_frame else self.classes is not None
        if not are_labels and (Inputs.of(self.model).declared or column.levels is None):
            return _numbers(self.response_name, column)
        if isinstance(self.model, Ordinal) and self.classes is not None and column.levels is not None:
            column = values.among(tuple(self.classes.tolist()), f"Column {self.response_name!r}").column
        elif isinstance(self.model, Ordinal) and first_frame and not values.n_declared:
            name = self.response_name
            is_listed = name in first_frame.names and bool(first_frame.declared(name))
            column = encoding.in_order(column, name, is_listed, is_listed and first_frame.is_ordered(name))
        classes, codes = encoding.as_classes(self.model, column, self.response_name)
        if self.classes is not None and not np.array_equal(classes, self.classes):
            raise ValueError(f"{self.response_name} has the classes {classes}, but the fit had {self.classes}.")
        self.classes = classes
        return codes


def _takes_labels(model: Any, roles: Roles, y: Column | None) -> bool:
    """Whether the response is class labels. A binomial's may instead be successes out of trials, or shares."""
    are_shares = y is not None and y.levels is None and encoding.is_binomial(model) and np.any(y.values % 1 > 0)
    return encoding.is_classifier(model) and roles.trials is None and not are_shares


def _check_absorbing(model: Any, formulas: list[Formula]) -> None:
    if isinstance(model, Cox):
        raise ValueError('Cox absorbs no factor. Give each level a baseline hazard of its own, as in "+ strata(firm)".')
    if not encoding.is_regression(model):
        raise ValueError(
            'Only GLM, Logistic and Regression absorb the factors after a bar. Write each as a term, as in "y ~ x + '
            'C(firm)"; and for a fit in each group, use by=.'
        )
    if any(formula.bars for formula in formulas):
        raise ValueError('Beside a random term no factor can be absorbed. Write it as a term, as in "+ C(year)".')


def _check_strata(model: Any, formulas: list[Formula]) -> None:
    if any(formula.strata for formula in formulas) and not isinstance(model, Cox):
        raise ValueError('strata() is for lhx.Cox(). In a Weibull regression, add a formula such as "shape ~ g".')
    scope, strata = formulas[0].scope, formulas[0].strata
    for term in formulas[0].terms:
        if (read := scope.columns_in(*term.factors)) and {*read} <= {*strata}:
            raise ValueError(
                f"{read[0]} is both a stratum and a term. Each stratum's baseline hazard takes up all of its effect, "
                "so keep one of the two."
            )


def _check_form(
    model: Any, response: str | None, offsets: tuple[str, ...], roles: Roles, others: Mapping[str, Formula]
) -> None:
    """Raise if the model cannot take this many formulas, this response, or the trials or offsets."""
    if isinstance(model, Regression):
        for name in others:
            if name not in list(model.family.links)[1:]:
                first, *later = model.family.links
                raise ValueError(
                    f"The first formula is of {first}. The other parameters are {shown(later) or 'none'}; got {name!r}."
                )
    elif others:
        raise ValueError("Only lhx.Regression takes a formula for each of several parameters.")
    if isinstance(model, Sequential):
        raise ValueError(f"{type(model).__name__} takes no formula. Pass lhx.sequences(list_of_frames) to lhx.fit.")
    is_unsupervised, declared = isinstance(model, Density | Mixture), Inputs.of(model).declared
    if declared and (response is None) != is_unsupervised:
        form = '"~ x1 + x2", with no response' if is_unsupervised else '"y ~ x1 + x2", with a response'
        raise ValueError(f"{type(model).__name__} takes a formula such as {form}.")
    if roles.trials is not None and not (
        encoding.is_binomial(model) or getattr(getattr(model, "family", None), "has_trials", False)
    ):
        raise ValueError('trials= needs lhx.GLM("binomial"), or a Regression on that family.')
    if offsets and (response is None or (declared and not isinstance(model, RegressionCore | Cox))):
        raise ValueError("offset= needs GLM, Logistic, Ordinal or Regression, as does offset().")


def _single(values: Values, what: str) -> Column:
    if values.table.shape[1] != 1:
        raise ValueError(f"{what} must make one column. Fit each of its columns apart.")
    return values.column


def _numbers(name: str, column: Column) -> np.ndarray:
    if column.levels is not None:
        raise ValueError(
            f"Column {name!r} holds the categories {shown(column.levels)}, but numbers are needed. "
            "Convert it; or if it is the response, use a classifier."
        )
    return column.values
