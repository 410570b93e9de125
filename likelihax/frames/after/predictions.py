"""Predictions, with their errors and limits."""

from typing import TYPE_CHECKING, Any

import numpy as np

from likelihax.densities.binomial import BINOMIAL
from likelihax.frames.after import limits
from likelihax.frames.after.cases import RANDOM_EFFECTS, Cases, with_random_note, without_errors
from likelihax.frames.after.estimates import warn_of_arbitrary
from likelihax.frames.after.limits import Columns
from likelihax.frames.after.mixed_predictions import of_mixed
from likelihax.frames.after.spreads import aliased_spread
from likelihax.frames.after.surfaces import (
    ClassifierSurface,
    RegressionSurface,
    Surface,
    require_distribution,
    surface_of,
)
from likelihax.frames.after.survival import as_times, survival_of
from likelihax.frames.record import FitRecord
from likelihax.inference.spread import any_aliased
from likelihax.support.execution.control import on_host
from likelihax.support.inputs.arrays import rows_of
from likelihax.support.inputs.settings import one_of

if TYPE_CHECKING:
    import pandas


COLUMNS = ("estimate", "stderr", "low", "high")


def predictions(
    fitted: FitRecord, frame: Any, of: str, level: float, parameter: str | None, random: str, at: Any = None
) -> "pandas.DataFrame":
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

    def at_zero(block: slice) -> Columns:
        inputs, members = rows_of(cases.inputs, block), cases.members[block]
        if isinstance(surface, ClassifierSurface):
            proba, gradient = limits.with_digits(*surface.mean(inputs, members))
            return limits.of_probabilities(proba, surface.estimates.uncertainty(gradient, members), level)
        rows, count = surface.predictors(inputs, members), 1 if trials is None else trials[block]
        if parameter is not None:
            return limits.of_parameter(surface, rows, level, parameter)
        if of == "observation":
            return limits.of_observation(fitted, surface, rows, level, count)
        if of == "median" and surface.family.discrete:
            return limits.of_discrete_median(surface, rows, level, count)
        return limits.of_centre(
            surface, rows, level, surface.family.mean if of == "mean" else limits.median_of(surface.family, count)
        )

    # The population's median is taken to be that of a group whose effects are 0.
    is_plain = fitted._mixed is None or random == "zero" or (random, of) == ("average", "median")
    of_block: Any = at_zero if is_plain else of_mixed(fitted, surface, cases, (of, parameter, random), level, trials)
    outputs, label = surface.classes, "class"
    if of == "survival" and isinstance(surface, RegressionSurface):
        outputs, label = as_times(at), "time"
        of_block = survival_of(fitted, surface, cases, outputs, level, trials)
    blocks = surface.estimates.blocks(len(cases.members), 1 if outputs is None else len(outputs))
    with on_host(float):
        columns = [np.concatenate(parts) for parts in zip(*map(of_block, blocks), strict=True)]
        arbitrary = arbitrary_rows(surface, cases, parameter)[:, None]
    blanked = {name: np.where(arbitrary, np.nan, column) for name, column in zip(COLUMNS, columns, strict=True)}
    table = with_random_note(fitted, cases.table(fitted, blanked, outputs, label), random)
    is_first = parameter is None or parameter == next(iter(fitted._design.model._links))
    return without_errors(table) if fitted._design.absorbed and is_first else table


def _blocks(surface: Surface, cases: Cases) -> Any:
    return surface.estimates.blocks(len(cases.members), 1 if surface.classes is None else len(surface.classes))


def trials_of(fitted: FitRecord, cases: Cases) -> np.ndarray:
    name = str(fitted._design.roles.trials)
    trials = cases.frame.numbers(name).values
    BINOMIAL.support.require(trials, f"Column {name!r}", np.isin(np.arange(len(trials)), cases.positions))
    return trials[cases.positions]


def arbitrary_rows(surface: Surface, cases: Cases, parameter: str | None = None) -> np.ndarray:
    """Those whose distribution, or one parameter of it, the data do not determine; with a warning."""

    def of_block(block: slice) -> Any:
        inputs, members = rows_of(cases.inputs, block), cases.members[block]
        if isinstance(surface, ClassifierSurface):
            return surface.estimates.is_arbitrary(surface.mean(inputs, members)[1], members).any(axis=1)
        x, names = surface.predictors(inputs, members).x, list(surface.slots)
        gradients = (surface.gradient_of_eta(x, name) for name in names if parameter in (None, name))
        return surface.estimates.is_arbitrary(np.concatenate(list(gradients), axis=1), members).any(axis=1)

    if surface.estimates.blind is None:
        return np.zeros(len(cases.members), bool)
    arbitrary = np.concatenate(list(map(of_block, _blocks(surface, cases))))
    if arbitrary.any():
        warn_of_arbitrary(arbitrary, "predictions", f"at row {cases.positions[np.argmax(arbitrary)]}")
    return arbitrary


def warn_if_arbitrary(fitted: FitRecord, cases: Cases) -> None:
    """For `predict`, which gives a value all the same."""
    if any_aliased(fitted.result) and aliased_spread(fitted) is not None:
        surface = surface_of(fitted, "predict", with_errors=False)
        with on_host(float):
            arbitrary_rows(surface, cases)
