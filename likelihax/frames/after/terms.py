"""A test of each term."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.engine.parameters.constraints import Fixed
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.parameters.penalties import Penalty, Point
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.batch.fit_batch import run_batch
from likelihax.engine.run.fit import run_fit
from likelihax.engine.setup.arguments import take_in
from likelihax.engine.status import FitWarning
from likelihax.frames.after.errors import pearson_of
from likelihax.frames.after.parts import in_parts
from likelihax.frames.design.predictor import Predictor
from likelihax.inference.hypotheses import linear_test, ratio_test, refuse_pseudo
from likelihax.inference.outcomes import ChiSquaredTest, q_values, titled
from likelihax.inference.spread import Spread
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

    from likelihax.frames.frame_fit import FrameFit


class Droppable(NamedTuple):
    name: str
    parameter: str | None
    columns: tuple[str, ...]
    entries: np.ndarray  # a mask of its coefficients


def drop1(fitted: "FrameFit") -> "pandas.DataFrame":
    result, grouping = fitted.result, fitted._grouping
    if fitted._design.response is None or isinstance(fitted.model, Generative | Wrapper):
        raise TypeError(
            "This likelihood is of the columns too, so one without a term would be of other data. "
            "Test the terms of a regression, Logistic or Softmax."
        )
    terms = [term for own in fitted._design.predictors for term in _droppable(own, result._labels.layout)]
    if not terms:
        raise ValueError("The formula has no term to drop.")
    if not result._labels.is_robust and np.asarray(result._penalised).any():
        raise ValueError("A penalised fit's likelihood ratio is not χ². Fit without a penalty, or use lhx.wald_test.")
    if not result._labels.is_robust:
        refuse_pseudo(result, "drop1")
    if not result.status.ndim and not result._at_supremum:
        result.check()
    if result._labels.is_restricted and not result._labels.is_robust:
        fitted = dataclasses.replace(fitted, _mixed=replaced(fitted._mixed, reml=False))
        nothing = Droppable("", terms[0].parameter, (), np.zeros_like(terms[0].entries))
        fitted = dataclasses.replace(fitted, result=_fit_without(fitted, nothing))
    tests, aics = zip(*((_wald if result._labels.is_robust else _ratio)(fitted, term) for term in terms), strict=True)
    statistic, df, pvalue = (np.stack(own, axis=-1).reshape(-1, len(terms)) for own in zip(*tests, strict=True))
    figures = {"df": df, "statistic": statistic, "pvalue": pvalue, "aic": np.stack(aics, axis=-1).reshape(df.shape)}
    if grouping is not None:
        figures["qvalue"] = np.apply_along_axis(q_values, 0, pvalue)
    names = {"parameter": [term.parameter for term in terms]} if len(fitted._design.predictors) > 1 else {}
    columns: dict[str, Any] = {**names, "term": [term.name for term in terms], **figures}
    if (lost := np.argwhere(np.isnan(pvalue))).size:
        where = "" if grouping is None else f" in fit {called(grouping, lost[0, 0])}"
        warn(
            f"{len(lost):,} of the tests are NaN, first of {terms[lost[0, 1]].name}{where}. Either the term only "
            "repeats others, so that its df is 0, or a fit with or without it did not converge.",
            FitWarning,
        )
    table = optional("pandas").DataFrame(
        {name: np.broadcast_to(own, df.shape).ravel() for name, own in columns.items()}
    )
    return titled(with_groups(table, grouping, np.repeat(np.arange(len(df)), len(terms))), tests[0]._name)


def _droppable(predictor: Predictor, layout: Layout) -> list[Droppable]:
    """The terms that no higher one contains."""
    paths = (f"{predictor.parameter}.coef",) if predictor.parameter else ("coef", "params")
    leaves = [leaf for leaf in layout.leaves if leaf.path in paths and leaf.labels and leaf.labels[-1]]
    found = []
    for term, (name, columns) in zip(predictor.terms, predictor.columns_of_terms.items(), strict=True):
        if not term.factors or not columns or any({*term.factors} < {*other.factors} for other in predictor.terms):
            continue
        if not leaves:
            raise TypeError(
                "drop1 cannot tell which of this model's parameters belong to a term. Make them one vector with an "
                "entry for each column, or fit without the term and call lhx.lr_test."
            )
        entries = np.zeros(layout.size, bool)
        entries[leaves[0].positions[..., np.isin(leaves[0].labels[-1] or (), columns)]] = True
        found.append(Droppable(name, predictor.parameter, columns, entries))
    return found


def _wald(fitted: "FrameFit", term: Droppable) -> tuple[ChiSquaredTest, np.ndarray]:
    """Of the combinations of its coefficients that are estimable."""
    result, spread = fitted.result, jax.device_get(Spread.of(fitted, "drop1"))
    theta = np.asarray(result._flat(result._params))
    jacobian = np.eye(theta.shape[-1], dtype=theta.dtype)[term.entries & ~transform_of(result._labels.layout).fixed]
    if spread.blind is not None:
        largest = np.abs(spread.blind).max(axis=-2, keepdims=True)
        own = jacobian @ (spread.blind / np.where(largest > 0, largest, 1))
        axes, sizes, _ = np.linalg.svd(own, full_matrices=False)
        axes = axes * (sizes > np.finfo(theta.dtype).eps ** 0.5)[..., None, :]
        jacobian = jacobian - axes @ (axes.mT @ jacobian)
        jacobian = np.where(np.abs(jacobian) < np.finfo(theta.dtype).eps ** 0.5, 0, jacobian)
    value = np.sum(jacobian * theta[..., None, :], axis=-1)
    return linear_test(value, jacobian, spread, result, fitted._grouping), np.full(result.status.shape, np.nan)


@node
class _Pin(Penalty):
    """It holds at 0 the coefficients of columns that were set to 0. Unlike `fixed()`, one program serves any term."""

    entries: Any

    def value(self, point: Point) -> Array:
        return xp.sum(xp.where(self.entries, point.theta, 0) ** 2) / 2

    def products(self, point: Point, directions: Array) -> tuple[Array, Array]:
        return xp.where(self.entries, point.theta, 0), xp.where(self.entries, -directions, 0)

    def has_effect(self, point: Point) -> bool:
        return False


def _without(data: Tree, term: Droppable) -> Tree:
    def zeroed(x: Named) -> Named:
        values: Any = x.values * ~np.isin(x.columns, term.columns)
        return replaced(x, values=values.tocsr() if x.disjoint else values)

    x, *rest = data
    return (zeroed(x) if term.parameter is None else {**x, term.parameter: zeroed(x[term.parameter])}, *rest)


def _fit_without(fitted: "FrameFit", term: Droppable) -> Fit:
    kept, layout = fitted._kept("drop1"), fitted.result._labels.layout
    (data, weights), options = fitted._data("drop1"), {**kept.options, "layout": layout}
    start, batching = (
        options.pop("params"),
        {own: options.pop(own) for own in ("batch_size", "progress") if own in options},
    )
    if fitted._grouping is not None:
        options.setdefault("over", "data")
    problem = take_in(fitted.model, start, _without(data, term), weights=weights, **options)
    problem = replaced(problem, penalty=(*problem.penalty, _Pin(term.entries)))
    null = run_fit(problem) if fitted._grouping is None else run_batch(problem, **batching)
    held = [(layout.names[entry], Fixed()) for entry in np.flatnonzero(term.entries)]
    n_pinned = (
        problem.transform.size
        - transform_of(dataclasses.replace(layout, constraints=(*layout.constraints, *held))).size
    )
    return replaced(null, n_free=np.asarray(null.n_free) - np.int32(n_pinned), _penalty=fitted.result._penalty)


def _ratio(fitted: "FrameFit", term: Droppable) -> tuple[ChiSquaredTest, np.ndarray]:
    full, kept = fitted.result, fitted._kept("drop1")
    null = in_parts(fitted, "drop1", lambda part: _fit_without(part, term))
    aic = np.where(np.asarray(null.converged) | null._at_supremum, null.aic, np.nan)
    if full._pearson is not None:
        rows = kept.rows._replace(data=_without(kept.rows.data, term))
        smaller = dataclasses.replace(
            fitted, result=null, _snapshot=kept._replace(rows=rows), _aliases=None, _saved_modes=None, _aside=None
        )
        null = replaced(null, _pearson=pearson_of(smaller, warns=False))
        aic = np.where(np.isnan(full._pearson.deviance), np.nan, aic)  # A quasi-likelihood has none.
    return ratio_test(null, full, fitted._grouping, raises=False), aic
