"""Tests of a formula's terms: `anova` by Wald's test, and `drop1` by fitting without each."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.engine.parameters.constraints import Fixed
from likelihax.engine.parameters.penalties import Penalty, Point
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.results.fit import Fit
from likelihax.engine.status import FitWarning
from likelihax.frames.after import smooths
from likelihax.frames.after.adjusted import as_part_of
from likelihax.frames.after.covariances import covariance_of
from likelihax.frames.after.errors import pearson_of
from likelihax.frames.after.hypotheses import type_2, type_3
from likelihax.frames.after.parts import in_parts
from likelihax.frames.design.predictor import Predictor
from likelihax.frames.formula import Term
from likelihax.frames.record import FitRecord
from likelihax.inference.hypotheses import calibrated, linear_test, ratio_test, refuse_pseudo
from likelihax.inference.outcomes import ChiSquaredTest, named, q_values, titled
from likelihax.models.generative.base import Generative
from likelihax.models.generative.wrapper import Wrapper
from likelihax.support.display.group_labels import called, with_groups
from likelihax.support.execution.control import xp
from likelihax.support.extras import optional
from likelihax.support.inputs.arrays import Named
from likelihax.support.trees import Tree, node, replaced
from likelihax.support.warning import warn

if TYPE_CHECKING:
    import pandas


class TermEntries(NamedTuple):
    """A term, and where its coefficients lie."""

    predictor: Predictor
    term: Term
    columns: tuple[str, ...]
    positions: np.ndarray  # (classes or 1, the predictor's columns): of every coefficient among the flat parameters
    labels: tuple[str, ...]  # the names of those columns
    entries: np.ndarray  # a mask of the term's own coefficients among the flat parameters

    @property
    def name(self) -> str:
        return self.predictor.name_of(self.term)

    @property
    def is_highest(self) -> bool:
        """Whether no other term contains it."""
        return not any({*self.term.factors} < {*other.factors} for other in self.predictor.terms)


def anova(fitted: FitRecord, kind: Any) -> "pandas.DataFrame":
    if kind not in (2, 3):
        raise ValueError(f"type must be 2 or 3; got {kind!r}.")
    hypothesis, terms = type_2 if kind == 2 else type_3, terms_of(fitted, "anova")
    tests, of_smooths = [], _of_smooths(fitted)
    for term in terms:
        if of_smooth := of_smooths.get((term.predictor.parameter, term.term)):
            tests.append(of_smooth)
            continue
        rows = hypothesis(fitted, term.predictor, term.term, term.labels)  # (..., conditions, columns)
        jacobian = np.zeros((*rows.shape[:-2], len(term.positions), rows.shape[-2], len(term.entries)))
        for number, positions in enumerate(term.positions):
            jacobian[..., number, :, :][..., positions] = rows
        tests.append(_wald(fitted, jacobian.reshape(*rows.shape[:-2], -1, len(term.entries)), "anova"))
    table = _table(fitted, terms, tests, ["statistic", "df", "df_residual", "pvalue"], {})
    return titled(table, f"type {'I' * int(kind)} {tests[0]._name}s")


def _of_smooths(fitted: FitRecord) -> dict[Any, ChiSquaredTest]:
    """Each smooth term's test, by (parameter, term). Its levels' curves share no rows, so their statistics add up."""
    if fitted._smoothness is None:
        return {}
    (statistic, df, residual), tests = smooths.wald_statistics(fitted), {}
    keys = [(smooth.predictor.parameter, smooth.term) for smooth in fitted._design.smooths]
    for key in dict.fromkeys(keys):
        in_term = np.array([other == key for other in keys])
        sums: Any = statistic[:, in_term].sum(axis=1), df[:, in_term].sum(axis=1), residual[:, in_term].min(axis=1)
        found: Any = smooths.tested(*sums)
        tests[key] = named((found[0], sums[1], found[1]), "Wald", sums[2], fitted._grouping)
    return tests


def drop1(fitted: FitRecord) -> "pandas.DataFrame":
    result, terms = fitted.result, [term for term in terms_of(fitted, "drop1") if term.is_highest]
    if fitted._smoothness is not None:
        raise ValueError("With a smooth, a likelihood ratio is not χ². Use anova(), or compare the fits' aic.")
    if result._labels.is_robust:
        tests = [_wald_of_entries(fitted, term) for term in terms]
        aics = [np.full(result.status.shape, np.nan)] * len(terms)
    else:
        if np.asarray(result._penalised).any():
            raise ValueError(
                "A penalised fit's likelihood ratio is not χ². Fit without a penalty, or use lhx.wald_test."
            )
        refuse_pseudo(result, "drop1")
        plain = fitted
        if result._labels.is_restricted:  # REML's likelihoods do not compare across fixed effects.
            plain = dataclasses.replace(fitted, _mixed=replaced(fitted._mixed, reml=False))
            nothing = terms[0]._replace(columns=(), entries=np.zeros_like(terms[0].entries))
            plain = dataclasses.replace(plain, result=_fit_without(plain, nothing))
        tests, aics = map(list, zip(*(_ratio(plain, term) for term in terms), strict=True))
        if result._is_adjusted:
            tests = [_adjusted(fitted, term, ratio) for term, ratio in zip(terms, tests, strict=True)]
    table = _table(fitted, terms, tests, ["df", "statistic", "pvalue"], {"aic": aics})
    return titled(table, tests[0]._name)


def _table(
    fitted: FitRecord,
    terms: list[TermEntries],
    tests: Sequence[ChiSquaredTest],
    wanted: list[str],
    more: dict[str, Any],
) -> "pandas.DataFrame":
    """A row for each fit and term, with the `wanted` fields of its test and the columns in `more`."""
    grouping, shape = fitted._grouping, (fitted.result.status.size, len(terms))
    residual = [np.inf if test._residual_df is None else test._residual_df for test in tests]
    lists = dict(zip(ChiSquaredTest._fields, zip(*tests, strict=True), strict=True)) | {"df_residual": residual} | more
    figures = {
        name: np.stack([np.resize(value, shape[0]) for value in lists[name]], axis=-1) for name in (*wanted, *more)
    }
    if grouping is not None:
        figures["qvalue"] = np.apply_along_axis(q_values, 0, figures["pvalue"])
    if (lost := np.argwhere(np.isnan(figures["pvalue"]))).size:
        where = "" if grouping is None else f" in fit {called(grouping, lost[0, 0])}"
        warn(
            f"{len(lost):,} of the tests are NaN, first of {terms[lost[0, 1]].name}{where}. Either the term only "
            "repeats others, so that its df is 0, or it has no errors, or a fit with or without it did not converge.",
            FitWarning,
        )
    names = {"parameter": [term.predictor.parameter for term in terms]} if len(fitted._design.predictors) > 1 else {}
    columns: dict[str, Any] = {**names, "term": [term.name for term in terms], **figures}
    table = optional("pandas").DataFrame(
        {name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()}
    )
    return with_groups(table, grouping, np.repeat(np.arange(shape[0]), shape[1]))


def terms_of(fitted: FitRecord, caller: str) -> list[TermEntries]:
    """The terms of every predictor that have columns, except the intercepts."""
    layout, found = fitted.result._labels.layout, []
    if fitted._design.response is None or isinstance(fitted.model, Generative | Wrapper):
        raise TypeError(
            "This likelihood is of the columns too, so one without a term would be of other data. "
            "Test the terms of a regression, Logistic or Softmax."
        )
    for predictor in fitted._design.predictors:
        paths = (f"{predictor.parameter}.coef",) if predictor.parameter else ("coef", "params")
        leaves = [leaf for leaf in layout.leaves if leaf.path in paths and leaf.labels and leaf.labels[-1]]
        for term, columns in zip(predictor.terms, predictor.columns_of_terms.values(), strict=True):
            if not term.factors or not columns:
                continue
            if not leaves:
                raise TypeError(
                    f"{caller} cannot tell which of this model's parameters belong to a term. Make them one vector "
                    "with an entry for each column, or fit without the term and call lhx.lr_test."
                )
            labels, entries = leaves[0].labels[-1] or (), np.zeros(layout.size, bool)
            positions = leaves[0].positions.reshape(-1, len(labels))
            entries[positions[:, np.isin(labels, columns)]] = True
            found.append(TermEntries(predictor, term, columns, positions, labels, entries))
    if not found:
        raise ValueError(f"The formula has no term to {'drop' if caller == 'drop1' else 'test'}.")
    if not fitted.result.status.ndim and not fitted.result._at_supremum:
        fitted.result.check()
    return found


def _wald(fitted: FitRecord, jacobian: np.ndarray, caller: str) -> ChiSquaredTest:
    """Wald's test that these combinations of the flat parameters are 0, as far as they are estimable."""
    result, covariance = fitted.result, jax.device_get(covariance_of(fitted, caller))
    theta = np.asarray(result._flat(result._params))
    jacobian = (jacobian * ~transform_of(result._labels.layout).fixed).astype(theta.dtype)
    if covariance.null_space is not None:  # Keep only the combinations that are orthogonal to the aliased directions.
        largest = np.abs(covariance.null_space).max(axis=-2, keepdims=True)
        along = jacobian @ (covariance.null_space / np.where(largest > 0, largest, 1))
        axes, sizes, _ = np.linalg.svd(along, full_matrices=False)
        axes = axes * (sizes > np.finfo(theta.dtype).eps ** 0.5)[..., None, :]
        jacobian = jacobian - axes @ (axes.mT @ jacobian)
        jacobian = np.where(np.abs(jacobian) < np.finfo(theta.dtype).eps ** 0.5, 0, jacobian)
    value = np.sum(jacobian * theta[..., None, :], axis=-1)
    return linear_test(value, jacobian, covariance, result, fitted._grouping)


def _wald_of_entries(fitted: FitRecord, term: TermEntries) -> ChiSquaredTest:
    return _wald(fitted, np.flatnonzero(term.entries)[:, None] == np.arange(len(term.entries)), "drop1")


def _adjusted(fitted: FitRecord, term: TermEntries, ratio: ChiSquaredTest) -> ChiSquaredTest:
    """A term's test under adjusted errors: Wald's, as in the summary.

    Where an estimate has no error, as when it is infinite, it is the calibrated likelihood ratio instead.
    """
    found, residual = calibrated(ratio, fitted.result, term.entries)
    if fitted.result.cov is not None:
        wald = _wald_of_entries(fitted, term)
        has_wald = ~np.isnan(np.asarray(wald.pvalue))
        pairs = zip(
            (*wald, np.inf if wald._residual_df is None else wald._residual_df), (*found, residual), strict=True
        )
        *found, residual = (np.where(has_wald, first, second) for first, second in pairs)  # type: ignore[assignment]
    return named(tuple(found), "adjusted", residual, fitted._grouping)


@node
class _Pin(Penalty):
    """Holds at 0 the coefficients of columns that were zeroed. Unlike with `fixed()`, one program serves any term."""

    entries: Any

    def value(self, point: Point) -> Array:
        return xp.sum(xp.where(self.entries, point.theta, 0) ** 2) / 2

    def products(self, point: Point, directions: Array) -> tuple[Array, Array]:
        return xp.where(self.entries, point.theta, 0), xp.where(self.entries, -directions, 0)

    def has_effect(self, point: Point) -> bool:
        return False


def _without(data: Tree, term: TermEntries) -> Tree:
    """The data with the term's columns set to 0."""

    def zeroed(x: Named) -> Named:
        values: Any = x.values * ~np.isin(x.columns, term.columns)
        return replaced(x, values=values.tocsr() if x.disjoint else values)

    (x, *others), name = data, term.predictor.parameter
    return (zeroed(x) if name is None else {**x, name: zeroed(x[name])}, *others)


def _fit_without(fitted: FitRecord, term: TermEntries) -> Fit:
    """The fit without a term. It keeps the full fit's shapes, and does not count that term's parameters."""
    (data, weights), layout = fitted._data("drop1"), fitted.result._labels.layout
    null = fitted._fitted_again(fitted.model, _without(data, term), weights, {}, _Pin(term.entries))
    held = [(layout.names[entry], Fixed()) for entry in np.flatnonzero(term.entries)]
    n_pinned = (
        transform_of(layout).size
        - transform_of(dataclasses.replace(layout, constraints=(*layout.constraints, *held))).size
    )
    return replaced(null, n_free=np.asarray(null.n_free) - np.int32(n_pinned), _penalty=fitted.result._penalty)


def _ratio(fitted: FitRecord, term: TermEntries) -> tuple[ChiSquaredTest, np.ndarray]:
    """The likelihood ratio test of a term, and the AIC of the fit without it."""
    full, kept = fitted.result, fitted._kept("drop1")
    null = in_parts(fitted, "drop1", lambda part: _fit_without(part, term))
    aic = np.where(np.asarray(null.converged) | np.asarray(null._at_supremum), null.aic, np.nan)
    if by_deviance := full._labels.errors == "pearson":
        assert full._pearson is not None
        rows = kept.rows._replace(data=_without(kept.rows.data, term))
        smaller = dataclasses.replace(
            fitted, result=null, _snapshot=kept._replace(rows=rows), _aliases=None, _saved_modes=None, _aside=None
        )
        null = replaced(null, _pearson=as_part_of(fitted, pearson_of(smaller, warns=False)))
        aic = np.where(np.isnan(full._pearson.deviance), np.nan, aic)  # A quasi-likelihood has none.
    return ratio_test(null, full, fitted._grouping, raises=False, by_deviance=by_deviance), aic
