"""The same fit with other errors, and what else the engine works out from the fitted rows."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from likelihax.engine.hooks import Hooks
from likelihax.engine.results import report
from likelihax.engine.results.fit import Fit, Pearson
from likelihax.frames.after.cases import Cases
from likelihax.frames.after.clustering import cluster_labels
from likelihax.frames.after.parts import in_parts, parts_of
from likelihax.frames.after.residuals import Observed
from likelihax.frames.design.wide import expanded
from likelihax.frames.encoding import is_regression
from likelihax.inference.clusters import cluster_codes
from likelihax.inference.influence import leverages, refit_by_rows
from likelihax.inference.refit import Refit
from likelihax.inference.robust import KINDS, Recipe, count_coefficients, with_robust_errors
from likelihax.inference.spread import Spread, any_aliased, has_aliases, observed_spread, with_spread
from likelihax.inference.weights import marked_as_draws
from likelihax.support.execution.control import on_host, without_compiling
from likelihax.support.inputs.settings import one_of

if TYPE_CHECKING:
    import pandas

    from likelihax.frames.frame_fit import FrameFit


def by_rows(fitted: "FrameFit", caller: str, needs_table: bool = False) -> Refit:
    data, weights = fitted._data(caller)
    data = expanded(data) if needs_table else data
    return refit_by_rows(caller, fitted.model, fitted.result, data, weights, fitted._kept(caller).function_penalty)


def with_errors(fitted: "FrameFit", kind: str, clusters: Any, lags: Any) -> "FrameFit":
    if one_of("kind", kind, (*KINDS, "pearson")) == "pearson":
        if clusters is not None or lags is not None:
            raise ValueError('"pearson" takes the rows to be independent. With clusters or lags, use "HC1".')
        return _with_pearson(fitted)
    if fitted._mixed is not None and (kind in ("HC2", "HC3") or lags is not None):
        raise ValueError('With random effects, robust errors go by group, and not by row. Use "HC0" or "HC1".')
    recipe, weight_kind = Recipe.of(kind, clusters, lags), fitted._kept("with_errors").weight_kind
    result, spread = in_parts(fitted, "with_errors", lambda part: _with_robust(part, recipe, clusters, weight_kind))
    return dataclasses.replace(fitted, result=result, _aliases=_if_aliased(result, spread))


def _with_robust(fitted: "FrameFit", recipe: Recipe, clusters: Any, weight_kind: str) -> tuple[Fit, Spread]:
    labels, codes, name = cluster_labels(fitted, clusters), None, None
    again = by_rows(fitted, "with_errors", recipe.kind in ("HC2", "HC3") or recipe.lags is not None)
    if labels is not None:
        codes = cluster_codes(labels, None, again)
        counts = np.max(codes, axis=-1).reshape(-1, codes.shape[-2]).max(axis=0) + 1
        sizes = [f" ({count:,} clusters)" * (fitted._grouping is None) for count in counts]
        name = " and ".join(f"{own}{size}" for own, size in zip(np.ravel(clusters or "group"), sizes, strict=False))
    return with_robust_errors(again, recipe, codes, name, weight_kind)


def _observed(fitted: "FrameFit", caller: str) -> Spread:
    return in_parts(fitted, caller, lambda part: by_rows(part, caller).run(observed_spread))


def _if_aliased(result: Fit, spread: Spread) -> Spread | None:
    return jax.device_get(spread) if any_aliased(result) else None


def aliases(fitted: "FrameFit") -> Spread | None:
    """The spread of a fit that has aliased columns, which its covariance alone does not give."""
    result = fitted.result
    if fitted._snapshot is None or result._labels.is_robust or not any_aliased(result):
        return None
    spread = jax.device_get(_observed(fitted, "This"))
    if result.status.ndim and result.cov is not None:  # The others keep what they have, also if they failed.
        own, kept = np.asarray(without_compiling(has_aliases, result)), Spread.of_covariance(result, "This")
        cov = np.asarray(kept.cov) / (
            1 if result._pearson is None else np.asarray(result._pearson.scale)[:, None, None]
        )
        cov, unknown = (
            np.where(own[:, None, None], spread.cov, cov),
            np.where(own[:, None], spread.unknown, kept.unknown),
        )
        spread = Spread(cov, unknown, spread.blind)
    return spread if result._pearson is None else spread._replace(cov=_scaled(spread.cov, result._pearson.scale))


def _scaled(cov: Any, scale: Any) -> Any:
    return without_compiling(lambda cov, scale: cov * scale[..., None, None], cov, scale)


def is_least_squares(model: Any) -> bool:
    return is_regression(model) and model.is_linear and bool(model._dispersions)


def _with_pearson(fitted: "FrameFit") -> "FrameFit":
    result = fitted.result
    if result._pearson is not None:
        return fitted
    if fitted._mixed is not None or not is_regression(fitted._design.model):
        raise TypeError('"pearson" needs a regression of independent rows. For this model, use "HC1".')
    if result._labels.is_robust or result.cov is None:
        result = marked_as_draws(with_spread(result, _observed(fitted, "with_errors"), "observed"), np.False_)
    pearson = without_compiling(lambda own, _: own, pearson_of(fitted), result.loglik)
    return dataclasses.replace(
        fitted, result=result._with_cov(_scaled(result.cov, pearson.scale), "pearson", pearson), _aliases=None
    )


def pearson_of(fitted: "FrameFit", warns: bool = True) -> Pearson:
    rows, kept, hooks = Observed.of(fitted, "with_errors", warns), fitted._kept("with_errors"), Hooks.of(fitted.model)
    result = report.as_members(fitted.result)

    def total(values: Any) -> np.ndarray:
        return np.bincount(kept.members, kept.weights * values, len(result.status))

    if rows.censored is not None:
        raise ValueError('A censored response has no Pearson residuals. Use "HC1".')
    df = total(np.greater(rows.trials, 0)) - count_coefficients(hooks, result._labels.layout, result.n_free)
    if fitted._grouping is None and df[0] <= 0:
        raise ValueError("There are no more rows than coefficients, so nothing is left to estimate a dispersion from.")
    df, nothing = np.where(df > 0, df, np.nan), np.full(len(df), np.nan)
    with on_host(float):
        scale = total(rows.pearson() ** 2) / df
        pearson = Pearson(scale, df, scale, nothing, nothing)
        if hooks.dispersions:
            plain = rows.without_dispersion()
            pearson = Pearson(scale, df, total(plain.pearson() ** 2) / df, total(plain.deviance() ** 2), nothing)
        if is_least_squares(fitted._design.model):
            y = rows.y - sum(jax.tree.leaves(kept.rows.data[2:]))
            centre = total(y) / total(1) * has_intercept(fitted)
            pearson = pearson._replace(total=total((y - centre[kept.members]) ** 2))
    return Pearson(*(own.reshape(fitted.result.status.shape).astype(result.loglik.dtype) for own in pearson))


def has_intercept(fitted: "FrameFit") -> bool:
    return bool(fitted._design.absorbed) or fitted._design.model._has_intercept(0)


def leverage(fitted: "FrameFit") -> "pandas.Series":
    if fitted._mixed is not None:
        raise TypeError("With random effects the likelihood's terms are groups, not rows. lhx.influence has theirs.")
    kept, found = fitted._kept("leverage"), np.empty(len(fitted.rows))
    for chosen, part in parts_of(fitted, "leverage"):
        rows = np.flatnonzero(np.isin(kept.members, chosen))
        own = np.asarray(by_rows(part, "leverage", needs_table=True).run(leverages))
        if part._grouping is not None:
            taken, real = part._grouping.slots(part._kept("leverage").members)
            rows, own = rows[taken[real]], own[real]
        found[rows] = own
    return Cases.fitted(kept, fitted._design).series(found, "leverage")
