"""Predictions, with their errors and limits."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from likelihax.densities.binomial import BINOMIAL
from likelihax.frames.after import limits
from likelihax.frames.after.cases import RANDOM_EFFECTS, Cases, with_random_note, without_errors
from likelihax.frames.after.classifier_surface import ClassifierSurface
from likelihax.frames.after.covariances import aliased_covariance
from likelihax.frames.after.estimates import warn_of_arbitrary
from likelihax.frames.after.limits import Limits
from likelihax.frames.after.mixed_predictions import of_mixed
from likelihax.frames.after.narrowing import narrowed, numbers_in_a_row
from likelihax.frames.after.ordinal import OrdinalSurface
from likelihax.frames.after.surfaces import (
    RegressionSurface,
    Surface,
    require_distribution,
    surface_of,
)
from likelihax.frames.after.survival import as_times, survival_of
from likelihax.frames.record import FitRecord
from likelihax.inference.covariance import any_aliased
from likelihax.support.execution.control import on_host
from likelihax.support.inputs.arrays import rows_of
from likelihax.support.inputs.settings import one_of

if TYPE_CHECKING:
    import pandas


COLUMNS = ("estimate", "stderr", "low", "high")


def predictions(
    fitted: FitRecord, frame: Any, of: str, level: float, parameter: str | None, random: str, at: Any = None
) -> "pandas.DataFrame":
    """The table of each row's prediction, with its standard error and limits. It is filled in blocks of rows."""
    one_of("random", random, RANDOM_EFFECTS)
    one_of("of", of, ("mean", "median", "observation", "survival"))
    if of in ("median", "observation"):
        require_distribution(fitted, f"of={of!r}")
    if at is not None and of != "survival":
        raise ValueError('at= gives the times of a survival curve. Add of="survival".')
    if of == "survival" and fitted._mixed is not None and random != "zero":
        raise ValueError('A mixed model has survival curves only for a typical group. Ask for them with random="zero".')
    surface, cases = surface_of(fitted, "predictions"), Cases.of(fitted, frame, "predictions")
    if parameter is not None and of != "mean":
        raise ValueError(f"Ask for of={of!r} or for parameter={parameter!r}, not for both.")
    if fitted.classes is not None and (of != "mean" or (parameter is not None and surface.classes is not None)):
        raise ValueError(
            "A classifier's predictions are its class probabilities, and a label has no interval. "
            "Leave out of= and parameter=; predict() gives the labels."
        )
    trials = trials_of(fitted, cases) if of != "mean" and fitted._design.roles.trials else None
    if parameter is not None and isinstance(surface, RegressionSurface):
        one_of("parameter", parameter, surface.slots)

    # The population's median is taken to be that of a group whose effects are 0.
    has_zero_effects = fitted._mixed is None or random == "zero" or (random, of) == ("average", "median")
    outputs, label, width = surface.classes, "class", None
    if of == "survival" and isinstance(surface, RegressionSurface):
        outputs, label = as_times(at), "time"
        of_block = survival_of(fitted, surface, cases, outputs, level, trials)
    elif not has_zero_effects:
        of_block = of_mixed(fitted, surface, cases, (of, parameter, random), level, trials)
    elif isinstance(surface, RegressionSurface):
        of_block = _of_regression(fitted, surface, cases, (of, parameter), level, trials)
        width = numbers_in_a_row(surface, cases.inputs)
    else:
        of_block = functools.partial(_of_classifier, surface, cases, level)
        width = surface.numbers_in_a_cell if isinstance(surface, OrdinalSurface) else None
    n_outputs = 1 if outputs is None else len(outputs)
    columns = np.empty((len(COLUMNS), len(cases.members), n_outputs))
    with on_host(float):
        for block in surface.estimates.blocks(len(cases.members), n_outputs, width):
            for column, values in zip(columns, of_block(block), strict=True):
                column[block] = values
        columns[:, arbitrary_rows(surface, cases, parameter)] = np.nan
    table = cases.table(fitted, dict(zip(COLUMNS, columns, strict=True)), outputs, label)
    table = with_random_note(fitted, table, random)
    is_first = parameter is None or parameter == next(iter(fitted._design.model._links))
    return without_errors(table) if fitted._design.absorbed and is_first else table


def _of_classifier(surface: ClassifierSurface, cases: Cases, level: float, block: slice) -> Limits:
    """The columns of a block of rows' class probabilities."""
    inputs, members = rows_of(cases.inputs, block), cases.members[block]
    if isinstance(surface, OrdinalSurface) and surface.has_plain_errors:
        found = surface.probabilities(inputs, members)
        return limits.of_probabilities(found.values, surface.uncertainty(found), level)
    proba, gradient = limits.with_digits(*surface.mean(inputs, members))
    return limits.of_probabilities(proba, surface.estimates.uncertainty(gradient, members), level)


def _of_regression(
    fitted: FitRecord, whole: RegressionSurface, cases: Cases, asked: tuple[str, Any], level: float, trials: Any
) -> Callable[[slice], Limits]:
    """A function from a block of rows to their columns, with any random effects at 0."""
    of, parameter = asked
    pearson, family = fitted.result._pearson, whole.family
    whole = limits.with_known_dispersion(fitted, whole) if of == "observation" else whole

    def of_block(block: slice) -> Limits:
        surface, (inputs,), members, _ = narrowed(whole, cases.members[block], rows_of(cases.inputs, block))
        rows, n_trials = surface.predictors(inputs, members), 1 if trials is None else trials[block]
        if parameter is not None:
            return limits.of_parameter(surface, rows, level, parameter)
        if of == "observation":
            scale = 1 if pearson is None else np.atleast_1d(pearson.scale)[cases.members[block], None]
            return limits.of_observation(surface, rows, level, n_trials, scale)
        if of == "median" and family.discrete:
            return limits.of_discrete_median(surface, rows, level, n_trials)
        return limits.of_centre(
            surface, rows, level, family.mean if of == "mean" else limits.median_of(family, n_trials)
        )

    return of_block


def trials_of(fitted: FitRecord, cases: Cases) -> np.ndarray:
    """Each row's number of trials, checked."""
    name = str(fitted._design.roles.trials)
    trials = cases.frame.numbers(name).values
    BINOMIAL.support.require(trials, f"Column {name!r}", np.isin(np.arange(len(trials)), cases.positions))
    return trials[cases.positions]


def arbitrary_rows(surface: Surface, cases: Cases, parameter: str | None = None) -> np.ndarray:
    """A mask of the rows whose distribution, or one `parameter` of it, the data do not determine. It warns of them."""

    def of_block(block: slice) -> Any:
        inputs, members = rows_of(cases.inputs, block), cases.members[block]
        if isinstance(surface, ClassifierSurface):
            return surface.estimates.is_arbitrary(surface.mean(inputs, members)[1], members).any(axis=1)
        narrow, (inputs,), members, _ = narrowed(surface, members, inputs)
        x, names = narrow.predictors(inputs, members).x, list(surface.slots)
        gradients = (narrow.gradient_of_eta(x, name) for name in names if parameter in (None, name))
        return narrow.estimates.is_arbitrary(np.concatenate(list(gradients), axis=1), members).any(axis=1)

    if surface.estimates.null_space is None:
        return np.zeros(len(cases.members), bool)
    blocks = surface.estimates.blocks(len(cases.members), 1 if surface.classes is None else len(surface.classes))
    arbitrary = np.concatenate(list(map(of_block, blocks)))
    if arbitrary.any():
        warn_of_arbitrary(arbitrary, "predictions", f"at row {cases.positions[np.argmax(arbitrary)]}")
    return arbitrary


def warn_if_arbitrary(fitted: FitRecord, cases: Cases) -> None:
    """Warn of rows that the data do not determine. This is for `predict`, which gives them a value all the same."""
    if any_aliased(fitted.result) and aliased_covariance(fitted) is not None:
        surface = surface_of(fitted, "predict", with_errors=False)
        with on_host(float):
            arbitrary_rows(surface, cases)
