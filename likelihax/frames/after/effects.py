"""Average marginal effects."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from likelihax.densities.family import MeanFamily
from likelihax.engine.results.intervals import two_sided
from likelihax.frames.after.cases import Cases, at_zero, without_errors
from likelihax.frames.after.estimates import warn_of_arbitrary
from likelihax.frames.after.surfaces import Linearised, Surface, surface_of
from likelihax.frames.after.variations import NoEffect, Variations
from likelihax.support.display.group_labels import with_groups
from likelihax.support.execution.control import on_host
from likelihax.support.extras import optional
from likelihax.support.inputs.arrays import rows_of
from likelihax.support.warning import warn

if TYPE_CHECKING:
    import pandas

    from likelihax.frames.frame_fit import FrameFit

_MOST_LEVELS = 300  # Each takes a pass over the rows.

Average = tuple[np.ndarray, np.ndarray, np.ndarray]  # (groups, K); its gradient; and that of the terms' sizes


def effects(fitted: "FrameFit", frame: Any) -> "pandas.DataFrame":
    surface, cases = surface_of(fitted, "effects"), Cases.of(fitted, frame, "effects")
    variations, estimates = Variations(fitted._design, cases), surface.estimates
    if not variations.columns:
        raise ValueError("The formula has no column on its right side, so there is no effect to give.")
    groups, shares = _shares(fitted, cases)
    found = list(_averages(surface, variations, cases, shares))
    terms, contrasts, averages = zip(*found, strict=True)
    # Each is (groups, effects × classes, ...).
    estimate, gradient, sizes = (np.concatenate(parts, axis=1) for parts in zip(*averages, strict=True))
    with on_host(float):
        arbitrary = estimates.is_arbitrary(gradient, groups, sizes)
        stderr = estimates._replace(blind=None).errors(gradient, groups)
        estimate, stderr = (np.where(arbitrary, np.nan, own) for own in (estimate, stderr))
        pvalue = two_sided(estimate / stderr, None if estimates.df is None else estimates.df[groups, None])
    margin, count = estimates.cutoffs(0.95, groups) * stderr, estimate.shape[1] // len(terms)
    names = {"term": np.repeat(terms, count), "contrast": np.repeat(contrasts, count)}
    names |= {} if surface.classes is None else {"class": np.tile(surface.classes, len(terms))}
    first = np.argmax(arbitrary.any(axis=0))
    warn_of_arbitrary(arbitrary, "effects", f"of {names['term'][first]} ({names['contrast'][first]})")
    figures = dict(estimate=estimate, stderr=stderr, pvalue=pvalue, low=estimate - margin, high=estimate + margin)
    columns = {name: np.broadcast_to(own, estimate.shape).ravel() for name, own in (names | figures).items()}
    table = optional("pandas").DataFrame(columns)
    if fitted._design.absorbed and not _is_additive(fitted._design.model):
        table = without_errors(table)
    return at_zero(fitted, with_groups(table, fitted._grouping, np.repeat(groups, estimate.shape[1])))


def _is_additive(model: Any) -> bool:
    """Whether the mean is the first predictor, so that an effect is the same at any level."""
    return isinstance(model._family, MeanFamily) and model._links["mean"] == "identity"


def _shares(fitted: "FrameFit", cases: Cases) -> tuple[np.ndarray, Any]:
    """The groups that have rows, and a sparse matrix of each row's share of its group's weight."""
    name = fitted._design.roles.weights
    weights = np.ones(len(cases.members)) if cases.are_new else fitted._kept("effects").weights
    if cases.are_new and name in cases.frame.names:
        weights = cases.frame.numbers(str(name)).values[cases.positions]
    if not np.all((weights >= 0) & (weights < np.inf)) or not weights.any():
        raise ValueError("Effects are averaged over the frame's rows, so it needs some, with weights of at least 0.")
    rows = np.flatnonzero(weights)
    groups, owners = np.unique(cases.members[rows], return_inverse=True)
    shares = weights[rows] / np.bincount(owners, weights[rows])[owners]
    return groups, scipy.sparse.csc_array((shares, (owners, rows)), (len(groups), len(weights)))


def _averages(
    surface: Surface, variations: Variations, cases: Cases, shares: Any
) -> Iterator[tuple[str, str, Average]]:
    count, size = 1 if surface.classes is None else len(surface.classes), surface.estimates.theta.shape[1]

    def average(function: Callable[..., Linearised], *inputs: Any) -> Average:
        sums = np.zeros((shares.shape[0], count, 1 + 2 * size))
        for block in surface.estimates.blocks(len(cases.members), count):
            with on_host(float):
                values, gradient = function(*rows_of(inputs, block), cases.members[block])
            parts = np.concatenate([values[..., None], gradient, np.abs(gradient)], axis=-1)
            sums += (shares[:, block] @ parts.reshape(len(parts), -1)).reshape(sums.shape)
        return sums[..., 0], sums[..., 1 : 1 + size], sums[..., 1 + size :]

    for column in variations.columns:
        try:
            if (levels := variations.levels(column)) is None:
                yield column, "slope", average(surface.slope, cases.inputs, variations.rates(column))
                continue
            if len(levels) > _MOST_LEVELS:
                raise NoEffect(f"It has over {_MOST_LEVELS} levels. Compare predictions() at those that matter.")
            first = average(surface.mean, variations.at_level(column, levels[0]))
            for level in levels[1:]:
                own = average(surface.mean, variations.at_level(column, level))
                yield column, f"{level} - {levels[0]}", (own[0] - first[0], own[1] - first[1], own[2] + first[2])
        except NoEffect as reason:
            warn(f"The effect of {column!r} is NaN. {reason}")
            nothing = np.full((shares.shape[0], count, size), np.nan)
            yield column, "slope", (nothing[..., 0], nothing, nothing)
