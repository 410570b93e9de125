"""Average marginal effects."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy

from likelihax.densities.family import MeanFamily
from likelihax.frames.after.cases import RANDOM_EFFECTS, Cases, with_random_note, without_errors
from likelihax.frames.after.estimates import warn_of_arbitrary
from likelihax.frames.after.narrowing import narrowed, numbers_in_a_row
from likelihax.frames.after.ordinal import OrdinalSurface
from likelihax.frames.after.population import KnownGroups, Population, mixed_inputs
from likelihax.frames.after.predictions import trials_of
from likelihax.frames.after.reference import as_names
from likelihax.frames.after.surfaces import Surface, surface_of
from likelihax.frames.after.variations import NoEffect, Variations
from likelihax.frames.design.groups import distinct
from likelihax.frames.record import FitRecord
from likelihax.support.display.group_labels import with_groups
from likelihax.support.execution.control import on_host
from likelihax.support.extras import optional
from likelihax.support.inputs.arrays import rows_of
from likelihax.support.inputs.frames import require_finite
from likelihax.support.inputs.settings import one_of
from likelihax.support.warning import warn

if TYPE_CHECKING:
    import pandas


_MOST_LEVELS = 300  # Each takes a pass over the rows.


class Average(NamedTuple):
    """An average over each group's rows, of K means or slopes."""

    values: np.ndarray  # (groups, K)
    gradient: np.ndarray  # (groups, K, p)
    sizes: np.ndarray  # the same with each row's gradient taken by its size, to tell a small sum from rounding
    pulls: Any  # (K, effects): for known groups, the slopes in their random effects


def effects(fitted: FitRecord, frame: Any, by: Any, random: str) -> "pandas.DataFrame":
    """The table of average marginal effects, over all the rows or within each level of the columns `by`."""
    one_of("random", random, RANDOM_EFFECTS)
    surface, cases = surface_of(fitted, "effects"), Cases.of(fitted, frame, "effects")
    names = as_names(by, "by")
    weights = _weights(fitted, cases)
    columns = {name: cases.frame.categories(name).take(cases.positions) for name in names}
    require_finite(columns, "Each row needs a level to be averaged in: fill them in, or drop those rows.")
    keys, owners = distinct(columns) if names else ([()], np.zeros(len(weights), int))
    if len(keys) > _MOST_LEVELS:
        raise ValueError(f"by= makes {len(keys):,} sets of rows, and the limit is {_MOST_LEVELS}. Bin its values.")
    tables, members = [], []
    for number, key in enumerate(keys):
        rows = np.flatnonzero(owners == number)
        if weights[rows].any():
            chosen = cases.take(rows) if names else cases
            figures, groups = _effects_in(fitted, surface, chosen, weights[rows], names, random)
            tables.append(optional("pandas").DataFrame(figures))
            members.append(groups)
            for position, (name, level) in enumerate(zip(names, key, strict=True)):
                tables[-1].insert(position, name + "_" * (name in figures), level)
    order = np.argsort(np.concatenate(members), kind="stable")
    table = optional("pandas").concat(tables).iloc[order].reset_index(drop=True)
    table = with_groups(table, fitted._grouping, np.concatenate(members)[order])
    if fitted._design.absorbed and not _is_additive(fitted._design.model):
        return without_errors(table)
    return with_random_note(fitted, table, random)


def _effects_in(
    fitted: FitRecord, surface: Surface, cases: Cases, weights: np.ndarray, skipped: list[str], random: str
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The table's columns for these rows, and the fit that each of its rows is of."""
    is_mixed, estimates = fitted._mixed is not None and random != "zero", surface.estimates
    variations = Variations(fitted._design, cases, is_mixed)
    if not (columns := [name for name in variations.columns if name not in skipped]):
        raise ValueError(
            f"The formula has no {'other ' * bool(skipped)}column on its right side, so there is no effect to give."
        )
    view: Any = surface
    if is_mixed:
        view = Population(fitted, surface) if random == "average" else KnownGroups(fitted, surface, cases)
    groups, shares = _shares(cases, weights)
    inputs = mixed_inputs(fitted, cases) if is_mixed else cases.inputs
    terms, contrasts, averages = zip(*_averages(view, variations, columns, inputs, shares), strict=True)
    *parts, pulls = zip(*averages, strict=True)
    estimate, gradient, sizes = (np.concatenate(part, axis=1) for part in parts)  # (groups, effects × classes, ...)
    with on_host(float):
        arbitrary, added = estimates.is_arbitrary(gradient, groups, sizes), None
        if isinstance(view, KnownGroups):
            through_effects, added = (part[groups] for part in view.of_sums(np.concatenate(pulls)))
            gradient = gradient + through_effects
        uncertainty = estimates._replace(null_space=None).uncertainty(gradient, groups, added)
        estimate, stderr = (np.where(arbitrary, np.nan, part) for part in (estimate, uncertainty.stderr))
        pvalue, margin = uncertainty.pvalues(estimate), uncertainty.margins(0.95)
    n_outputs = estimate.shape[1] // len(terms)
    names = {"term": np.repeat(terms, n_outputs), "contrast": np.repeat(contrasts, n_outputs)}
    names |= {} if surface.classes is None else {"class": np.tile(surface.classes, len(terms))}
    first = np.argmax(arbitrary.any(axis=0))
    warn_of_arbitrary(arbitrary, "effects", f"of {names['term'][first]} ({names['contrast'][first]})")
    figures = dict(estimate=estimate, stderr=stderr, pvalue=pvalue, low=estimate - margin, high=estimate + margin)
    flat = {name: np.broadcast_to(values, estimate.shape).ravel() for name, values in (names | figures).items()}
    return flat, np.repeat(groups, estimate.shape[1])


def _is_additive(model: Any) -> bool:
    """Whether the mean is the first predictor, so that an effect is the same at any level."""
    return isinstance(model._family, MeanFamily) and model._links["mean"] == "identity"


def _weights(fitted: FitRecord, cases: Cases) -> np.ndarray:
    """How much of the population each row stands for: a binomial one, its trials too."""
    design = fitted._design
    weights = np.ones(len(cases.members)) if cases.are_new else fitted._kept("effects").weights
    if cases.are_new and design.roles.weights in cases.frame.names and design.weight_kind != "precision":
        weights = cases.frame.numbers(str(design.roles.weights)).values[cases.positions]
    if design.roles.trials in cases.frame.names:
        weights = weights * trials_of(fitted, cases)
    if not np.all((weights >= 0) & (weights < np.inf)) or not weights.any():
        raise ValueError("Effects are averaged over the frame's rows, so it needs some, with weights of at least 0.")
    return weights


def _shares(cases: Cases, weights: np.ndarray) -> tuple[np.ndarray, Any]:
    """The groups that have rows, and a sparse matrix of each row's share of its group's weight."""
    rows = np.flatnonzero(weights)
    groups, owners = np.unique(cases.members[rows], return_inverse=True)
    shares = weights[rows] / np.bincount(owners, weights[rows])[owners]
    return groups, scipy.sparse.csc_array((shares, (owners, rows)), (len(groups), len(weights)))


def _average(view: Any, members: np.ndarray, shares: Any, *given: Any) -> Average:
    """The average over the rows of the mean at these inputs; or given their rates of change too, of its slope."""
    n_outputs, n_params = _dimensions(view)
    known, is_slope = view if isinstance(view, KnownGroups) else None, len(given) == 2
    sums, pulls = np.zeros((shares.shape[0], n_outputs, 1 + 2 * n_params)), _no_pulls(view, n_outputs)
    values, gradients, sizes = sums[..., 0], sums[..., 1 : 1 + n_params], sums[..., 1 + n_params :]
    if isinstance(view, OrdinalSurface) and view.has_plain_errors:  # No effect is arbitrary, so none needs sizes.
        factored: Any = view.slopes if is_slope else view.probabilities
        for block in view.estimates.blocks(len(members), n_outputs, view.numbers_in_a_cell):
            found = factored(*rows_of(given, block), members[block])
            sums[0, :, : 1 + n_params] += np.column_stack(view.summed(found, shares[:, block].toarray()[0]))
        return Average(values, gradients, sizes, pulls)
    given = tuple(map(known.inputs, given)) if known else given
    for block in view.estimates.blocks(len(members), n_outputs, numbers_in_a_row(view, given[0])):
        surface, inputs, fits, positions = narrowed(view, members[block], *rows_of(given, block))
        of_rows, gradient = (surface.slope if is_slope else surface.mean)(*inputs, fits)
        values += shares[:, block] @ of_rows
        if positions is not None:  # Each row's gradient holds only the entries at these positions.
            weighted = (shares[:, block].toarray().T * gradient[:, 0]).ravel()
            gradients += np.bincount(positions.ravel(), weighted, n_params)
            sizes += np.bincount(positions.ravel(), np.abs(weighted), n_params)
            continue
        gradient, of_effects = np.split(gradient, [n_params], axis=-1)
        for total, terms in ((gradients, gradient), (sizes, np.abs(gradient))):
            total += (shares[:, block] @ terms.reshape(len(terms), -1)).reshape(total.shape)
        if known:
            pulls = pulls + known.pulls(of_effects * shares[:, block].sum(axis=0)[:, None, None], block)
    return Average(values, gradients, sizes, pulls)


def _dimensions(view: Any) -> tuple[int, int]:
    """The number of outputs in a row, K, and of flat parameters, p."""
    return 1 if view.classes is None else len(view.classes), view.estimates.theta.shape[1]


def _no_pulls(view: Any, n_outputs: int) -> np.ndarray:
    """Zeros in the shape of `Average.pulls`."""
    return np.zeros((n_outputs, len(view.projection.owners) if isinstance(view, KnownGroups) else 0))


def _averages(
    view: Any, variations: Variations, columns: list[str], inputs: Any, shares: Any
) -> Iterator[tuple[str, str, Average]]:
    """Each column's name, what is compared, and the average: of its slope, or of each level less the first."""
    n_outputs, n_params = _dimensions(view)

    def average(*given: Any) -> Average:
        with on_host(float):
            return _average(view, variations.cases.members, shares, *given)

    for column in columns:
        try:
            if (levels := variations.levels(column)) is None:
                yield column, "slope", average(inputs, variations.rates(column))
                continue
            if len(levels) > _MOST_LEVELS:
                raise NoEffect(f"It has over {_MOST_LEVELS} levels. Compare predictions() at those that matter.")
            first = average(variations.at_level(column, levels[0]))
            for level in levels[1:]:
                other = average(variations.at_level(column, level))
                difference = Average(
                    other.values - first.values,
                    other.gradient - first.gradient,
                    other.sizes + first.sizes,
                    other.pulls - first.pulls,
                )
                yield column, f"{level} - {levels[0]}", difference
        except NoEffect as reason:
            warn(f"The effect of {column!r} is NaN. {reason}")
            nothing = np.full((shares.shape[0], n_outputs, n_params), np.nan)
            yield column, "slope", Average(nothing[..., 0], nothing, nothing, _no_pulls(view, n_outputs))
