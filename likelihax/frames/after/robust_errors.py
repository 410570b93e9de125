"""Robust (sandwich) errors for a formula's fit: by row, over lags, or by cluster."""

from typing import Any

import jax
import numpy as np

from likelihax.engine.hooks import Hooks
from likelihax.engine.results import report
from likelihax.engine.results.assembly import merged
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.freedom import Freedom
from likelihax.frames.after.adjusted import as_part_of
from likelihax.frames.after.clustering import cluster_labels, cluster_numbers, fitted_labels
from likelihax.frames.after.covariances import by_rows
from likelihax.frames.after.leverages import Leverages, absorbed_within
from likelihax.frames.after.parts import in_parts, parts_of
from likelihax.frames.after.smooths import smoothing_bias
from likelihax.frames.after.working import first_coefficients, first_matrix, grams
from likelihax.frames.design.wide import Wide
from likelihax.frames.record import FitRecord, Record
from likelihax.inference.clusters import cluster_codes
from likelihax.inference.covariance import Covariance, Curvature, any_aliased, covariance_of, with_covariance
from likelihax.inference.refit import Refit
from likelihax.inference.robust import Recipe, count_coefficients, with_robust_errors
from likelihax.inference.weights import marked_as_draws
from likelihax.models.regression.core import RegressionCore
from likelihax.support.execution.control import on_host, xp
from likelihax.support.trees import replaced
from likelihax.support.warning import shown, warn


def has_wide_factor(fitted: FitRecord) -> bool:
    return any(isinstance(leaf, Wide) for leaf in jax.tree.leaves(fitted._kept("with_errors").rows.data))


def takes_cr2(fitted: FitRecord, clusters: Any) -> bool:
    """Whether CR2 applies: to one column of clusters, in a regression with no wide factor and no penalty."""
    is_plain = not has_wide_factor(fitted) and not np.asarray(fitted.result._penalised).any()
    return isinstance(fitted._design.model, RegressionCore) and is_plain and np.size(clusters) == 1


def with_robust(fitted: Record, kind: str, clusters: Any, lags: Any) -> Record:
    """The fit with robust errors. In a mixed model they are always by cluster, by default its independent groups."""
    if fitted._mixed is not None and (kind in ("HC2", "HC3") or lags is not None):
        raise ValueError('With random effects, robust errors go by group, and not by row. Use "HC0" or "HC1".')
    if kind == "CR2" and not takes_cr2(fitted, clusters):
        raise ValueError(
            '"CR2" needs one column of clusters, and a regression with no wide factor or penalty. Use "HC1".'
        )
    recipe = Recipe.of("HC0" if kind == "CR2" else kind, clusters, lags)
    weight_kind = fitted._kept("with_errors").weight_kind(fitted._design)
    if clusters is None and fitted._mixed is None:
        result, covariance = in_parts(fitted, "with_errors", lambda part: _sandwich(part, recipe, None, weight_kind))
    else:
        result, covariance = _by_cluster(fitted, kind, recipe, clusters, weight_kind)
    if fitted._smoothness is not None:
        covariance = covariance._replace(cov=covariance.cov + smoothing_bias(fitted))
        result = replaced(with_covariance(result, covariance, result._labels.errors), _freedom=result._freedom)
    return fitted._with_errors(result, jax.device_get(covariance) if any_aliased(result) else None)


def _sandwich(fitted: FitRecord, recipe: Recipe, clusters: Any, weight_kind: str) -> tuple[Fit, Covariance]:
    labels = cluster_labels(fitted, clusters)
    again = by_rows(fitted, "with_errors", recipe.kind in ("HC2", "HC3") or recipe.lags is not None)
    return with_robust_errors(
        again, recipe, None if labels is None else cluster_codes(labels, None, again), None, weight_kind
    )


def _by_cluster(
    fitted: FitRecord, kind: str, recipe: Recipe, clusters: Any, weight_kind: str
) -> tuple[Fit, Covariance]:
    """The result with cluster-robust errors and their degrees of freedom, and its `Covariance`.

    An entry that rests on a single cluster is `lost`: it gets no error, and a warning names it.
    """
    members: Any = report.as_members(fitted.result)
    layout, owners = members._labels.layout, fitted._kept("").members
    if kind == "CR2":
        effects, covariance = _effects_of_clusters(fitted, clusters)
        result = marked_as_draws(fitted.result, np.bool_(weight_kind == "sampling"))
    else:
        result, covariance = in_parts(
            fitted, "with_errors", lambda part: _sandwich(part, recipe, clusters, weight_kind)
        )
    ways = cluster_numbers(fitted, clusters)
    counts = np.array([np.bincount(owners[np.unique(way, return_index=True)[1]]) for way in ways])
    n, k = members.n_obs, count_coefficients(Hooks.of(fitted.model), layout, members.n_free)
    with on_host(float):
        if kind == "CR2":
            leverages = Leverages.of(fitted, ways[0], only_large=False)
            lost, freedom = leverages.in_one_cluster()[1], leverages.freedom()
            effects = leverages.corrected(effects)
            # The leverages leave out the other entries and the crossed absorbed levels, which count as spread evenly.
            effects *= np.where(leverages.moves.any(axis=1), 1, np.sqrt(counts / (counts - 1)).T)[leverages.members]
            cov, scale = grams(effects.T, effects.T, leverages.members), np.where(counts[0] > 1, 1, np.nan)
            if fitted._design.absorbed:
                scale = scale * (n - absorbed_within(fitted, ways[0])) / (n - members._n_absorbed)
        else:
            nested, by_way = map(np.array, zip(*(_in_one_cluster(fitted, way) for way in ways), strict=True))
            cov, lost = np.asarray(covariance.cov).reshape(-1, layout.size, layout.size), by_way.sum(axis=0) > 0
            # Coefficients that are nested in the clusters do not count in HC1's factor for small samples.
            scale = (n - k) / (n - k + np.maximum(nested.max(axis=0) - 1, 0)) if kind == "HC1" else np.ones(len(n))
            freedom = Freedom(np.repeat(counts.min(axis=0)[:, None] - 1.0, layout.size, axis=1))
        # Centring spreads a column over all the clusters, as that of a treatment which only one of them got.
        for way in ways if fitted._design.absorbed else ():
            lost = lost | Leverages.of(fitted, way, only_large=True, absorbs=False).in_one_cluster()[1]
        unknown = np.asarray(covariance.unknown).reshape(lost.shape) | np.isnan(scale)[:, None]
        cov = np.nan_to_num(cov * scale[:, None, None])
    _warn_of_one_cluster(layout.names, lost & ~unknown)
    covariance = Covariance(
        as_part_of(fitted, cov), (unknown | lost).reshape(covariance.unknown.shape), covariance.null_space
    )
    sizes = [f" ({count[0]:,} clusters)" * (fitted._grouping is None) for count in counts]
    name = " and ".join(f"{column}{size}" for column, size in zip(np.ravel(clusters or "group"), sizes, strict=True))
    errors = "lasso" if result._labels.errors == "lasso" else f"{kind} (robust), by {name}"
    return replaced(with_covariance(result, covariance, errors), _freedom=as_part_of(fitted, freedom)), covariance


def _summed_effects(again: Refit, codes: Any, _: None) -> tuple[Any, Covariance]:
    """Each cluster's sum of its rows' effects on the estimates, and the covariance that those sums give."""
    curvature, weights = Curvature.of(again), again.problem.rows.row_weights()
    sums = xp.segment_sum(weights[:, None] * curvature.effects(), codes[0], len(weights))
    return sums, covariance_of(curvature, sums.T @ sums)


def _effects_of_clusters(fitted: FitRecord, clusters: Any) -> tuple[np.ndarray, Covariance]:
    """(clusters, p): H⁻¹ times each one's score, in the order of `cluster_numbers`; and their covariance."""
    effects, owners, covariances = [], [], []
    for chosen, part in parts_of(fitted, "with_errors"):
        labels, again = cluster_labels(part, clusters), by_rows(part, "with_errors")
        cluster_codes(labels, None, again)  # It raises if they are unfit.
        members, labels = part._kept("").members, labels.reshape(len(chosen), -1)
        # A block that only fills up a batch has the label 0, which its fit may lack, and no weight.
        cells = np.unique(np.column_stack([members, fitted_labels(part, clusters)[:, 0]]), axis=0)
        width = cells[:, 1].max() + 1
        keys = cells @ [width, 1]
        starts = np.searchsorted(cells[:, 0], np.arange(len(chosen)))
        codes = np.searchsorted(keys, np.arange(len(chosen))[:, None] * width + labels) - starts[:, None]
        sums, covariance = again.run(_summed_effects, codes.astype(np.int32).reshape(*part.result.status.shape, 1, -1))
        sums = np.asarray(sums, float).reshape(len(chosen), labels.shape[1], -1)
        effects.append(sums[cells[:, 0], np.arange(len(cells)) - starts[cells[:, 0]]])
        owners.append(chosen[cells[:, 0]])
        covariances.append((chosen, covariance))
    return np.nan_to_num(np.concatenate(effects)[np.argsort(np.concatenate(owners), kind="stable")]), merged(
        covariances
    )


def _in_one_cluster(fitted: FitRecord, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each fit: how many coefficients are nested in the clusters, and a mask of the entries that rest on one."""
    lost = np.zeros((fitted.result.status.size, fitted.result._labels.layout.size), bool)
    if not isinstance(fitted._design.model, RegressionCore):
        return np.zeros(len(lost), int), lost
    if not has_wide_factor(fitted):
        nested, lost = Leverages.of(fitted, clusters, only_large=True).in_one_cluster()
        return nested + (absorbed_within(fitted, clusters) if fitted._design.absorbed else 0), lost
    # Of a wide factor only the dummies are looked at. If most lie in one cluster, so does their reference level.
    cells, (coef, rise) = first_matrix(fitted, fitted._kept("").rows.data).values.tocoo(), first_coefficients(fitted)
    pairs = np.unique((cells.col * (size := clusters.max() + 1) + clusters[cells.row])[cells.data != 0])
    is_inside = np.bincount(pairs // size, minlength=len(coef)) == 1
    lost[0, coef], lost[0, rise != 0] = is_inside, is_inside.mean() > 0.5
    return lost.sum(axis=1), lost


def _warn_of_one_cluster(names: tuple[str, ...], lost: np.ndarray) -> None:
    if lost.any():
        listed = shown([names[entry] for entry in np.flatnonzero(lost.any(axis=0))], form=str)
        warn(
            f"The errors of {listed} are NaN: each rests on a single cluster, which cannot show how clusters vary. "
            "Absorb a factor whose levels are the clusters, or use finer clusters.",
        )
