"""Predictions, with their errors and limits."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from likelihax.densities.binomial import BINOMIAL
from likelihax.densities.family import Family
from likelihax.engine.hooks import Hooks
from likelihax.engine.results.intervals import Range
from likelihax.frames.after.cases import Cases, at_zero, without_errors
from likelihax.frames.after.estimates import warn_of_arbitrary
from likelihax.frames.after.surfaces import ClassifierSurface, Predictors, RegressionSurface, Surface, surface_of
from likelihax.inference.spread import any_aliased
from likelihax.support.execution.control import on_host
from likelihax.support.inputs.arrays import rows_of
from likelihax.support.inputs.settings import one_of
from likelihax.support.numerics.incomplete import normal_score
from likelihax.support.numerics.links import Parameter

if TYPE_CHECKING:
    import pandas

    from likelihax.frames.frame_fit import FrameFit

COLUMNS = ("estimate", "stderr", "low", "high")
Columns = tuple[np.ndarray, ...]  # those four, each (n, K)


def predictions(fitted: "FrameFit", frame: Any, of: str, level: float, parameter: str | None) -> "pandas.DataFrame":
    one_of("of", of, ("mean", "median", "observation"))
    surface, cases = surface_of(fitted, "predictions"), Cases.of(fitted, frame, "predictions")
    if parameter is not None and of != "mean":
        raise ValueError(f"Ask for of={of!r} or for parameter={parameter!r}, not for both.")
    if fitted.classes is not None and (of != "mean" or (parameter is not None and surface.classes is not None)):
        raise ValueError(
            "A classifier's predictions are its class probabilities, and a label has no interval. "
            "Leave out of= and parameter=; predict() gives the labels."
        )
    trials = trials_of(fitted, cases) if of != "mean" and fitted._design.roles.trials else None
    cutoffs = surface.estimates.cutoffs(level, cases.members)

    def of_block(block: slice) -> Columns:
        inputs, members, cutoff = rows_of(cases.inputs, block), cases.members[block], cutoffs[block]
        if isinstance(surface, ClassifierSurface):
            return _probabilities(surface, inputs, members, cutoff)
        rows, count = surface.predictors(inputs, members), 1 if trials is None else trials[block]
        if parameter is not None:
            return _parameter(surface, rows, cutoff, one_of("parameter", parameter, surface.slots))
        if of == "observation":
            return _observation(fitted, surface, rows, cutoff, count)
        if of == "median" and surface.family.discrete:
            return _discrete_median(surface, rows, cutoff, count)
        return _centre(surface, rows, cutoff, surface.family.mean if of == "mean" else _median(surface.family, count))

    with on_host(float):
        columns = [np.concatenate(parts) for parts in zip(*map(of_block, _blocks(surface, cases)), strict=True)]
        arbitrary = arbitrary_rows(surface, cases, parameter)[:, None]
    blanked = {name: np.where(arbitrary, np.nan, column) for name, column in zip(COLUMNS, columns, strict=True)}
    table = at_zero(fitted, cases.table(fitted, blanked, surface.classes))
    is_first = parameter is None or parameter == next(iter(fitted._design.model._links))
    return without_errors(table) if fitted._design.absorbed and is_first else table


def _blocks(surface: Surface, cases: Cases) -> Any:
    return surface.estimates.blocks(len(cases.members), 1 if surface.classes is None else len(surface.classes))


def trials_of(fitted: "FrameFit", cases: Cases) -> np.ndarray:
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
        gradients = (_gradient_of_eta(surface, x, name) for name in names if parameter in (None, name))
        return surface.estimates.is_arbitrary(np.concatenate(list(gradients), axis=1), members).any(axis=1)

    if surface.estimates.blind is None:
        return np.zeros(len(cases.members), bool)
    arbitrary = np.concatenate(list(map(of_block, _blocks(surface, cases))))
    if arbitrary.any():
        warn_of_arbitrary(arbitrary, "predictions", f"at row {cases.positions[np.argmax(arbitrary)]}")
    return arbitrary


def warn_if_arbitrary(fitted: "FrameFit", cases: Cases) -> None:
    """For `predict`, which gives a value all the same."""
    if any_aliased(fitted.result) and fitted._aliased_spread is not None:
        surface = surface_of(fitted, "predict", with_errors=False)
        with on_host(float):
            arbitrary_rows(surface, cases)


def _gradient_of_eta(surface: RegressionSurface, x: list[np.ndarray], name: str) -> np.ndarray:
    return surface.gradient(x, [np.full(x[0].shape[0], float(own == name)) for own in surface.slots])


def _probabilities(surface: ClassifierSurface, inputs: Any, members: np.ndarray, cutoff: np.ndarray) -> Columns:
    """The other classes give 1 − p and its gradient, which keep their digits where p is nearly 1."""
    proba, gradient = surface.mean(inputs, members)
    others = 1 - np.eye(proba.shape[1])
    rest, gradient = proba @ others, np.where(proba[..., None] > 0.5, -others @ gradient, gradient)
    stderr = surface.estimates.errors(gradient, members)
    odds, margin = np.log(proba) - np.log(rest), cutoff * np.where(stderr == 0, 0, stderr / (proba * rest))
    return proba, stderr, scipy.special.expit(odds - margin), scipy.special.expit(odds + margin)


def _parameter(surface: RegressionSurface, rows: Predictors, cutoff: np.ndarray, name: str) -> Columns:
    link: Any = surface.slots[name].link
    eta = rows.etas[list(surface.slots).index(name)][:, None]
    stderr = surface.estimates.errors(_gradient_of_eta(surface, rows.x, name), rows.members)
    estimate, ends = link.value(eta), link.value(eta + np.array([-1, 1]) * cutoff * stderr)
    # An inverse link's η may pass through 0, where the value is infinite.
    ends = np.where((link.slope(eta) < 0) & (ends * estimate < 0), np.sign(estimate) * np.inf, ends)
    return estimate, np.abs(link.slope(eta)) * stderr, *np.split(np.sort(ends), 2, axis=1)


def _median(family: Family, trials: Any) -> Callable[..., Any]:
    return lambda *parameters: family.quantile(0 * parameters[0].eta + 0.5, *parameters, trials=trials)


def _centre(surface: RegressionSurface, rows: Predictors, cutoff: np.ndarray, function: Callable[..., Any]) -> Columns:
    """Unless it is the first parameter, its limits are made on the log or logit scale of the support."""
    estimate, gradient = surface.linearised(function, rows)
    if np.allclose(estimate[:, 0], surface.parameters(rows.etas)[0].value, 1e-7, 0):
        return _parameter(surface, rows, cutoff, next(iter(surface.slots)))
    stderr, family = surface.estimates.errors(gradient, rows.members), surface.family
    scale: Any = Range(*np.array((0, 1) if family.has_trials and family.ends[0] == 0 else family.ends, float))
    centre, margin = scale.to_line(estimate), cutoff * scale.slope(estimate) * stderr
    limits = (np.where(stderr == 0, estimate, scale.from_line(centre + side * margin)) for side in (-1, 1))
    return estimate, stderr, *limits


def _score_error(surface: RegressionSurface, rows: Predictors, y: np.ndarray, trials: Any) -> np.ndarray:
    """The error of Φ⁻¹(P(Y ≤ y)), or at the top of a count's range of Φ⁻¹(P(Y < y))."""
    family = surface.family
    top = np.minimum(family.ends[1], trials if family.has_trials else np.inf)
    y = np.minimum(y, top - 1) if family.discrete else y

    def score(*parameters: Parameter) -> Any:
        return normal_score(family.tails(y + 0 * parameters[0].eta, *parameters, trials=trials))

    scores, gradient = surface.linearised(score, rows)
    return surface.estimates.errors(np.where(np.isinf(scores[..., None]), 0, gradient), rows.members)


def _at_score(family: Family, parameters: tuple[Parameter, ...], score: np.ndarray, trials: Any) -> np.ndarray:
    return np.asarray(family.quantile(scipy.special.ndtr(score.T), *parameters, trials=trials)).T


def _discrete_median(surface: RegressionSurface, rows: Predictors, cutoff: np.ndarray, trials: Any) -> Columns:
    """A whole number has no slope and so no error. Its limits are the counts that could have half below them."""
    parameters = surface.parameters(rows.etas)
    median = np.asarray(_median(surface.family, trials)(*parameters))
    margins = np.array([-1, 1]) * cutoff * _score_error(surface, rows, median, trials)
    ends = _at_score(surface.family, parameters, margins, trials)
    return median[:, None], np.full_like(cutoff, np.nan), *np.split(ends, 2, axis=1)


def _observation(fitted: "FrameFit", surface: RegressionSurface, rows: Predictors, cutoff: Any, trials: Any) -> Columns:
    """The quantile at the normal score ±cutoff·√(1 + e²), where e is the error of the score at the plain quantile.

    A Pearson dispersion takes the place of the 1, and then in least squares this is the exact t interval.
    """
    family, parameters, pearson = surface.family, surface.parameters(rows.etas), fitted.result._pearson
    scale = 1 if pearson is None else np.atleast_1d(pearson.scale)[rows.members, None]
    if pearson is not None:  # The t quantile already allows for the dispersion's error.
        free = ~fitted.result._labels.layout.mask(Hooks.of(fitted.model).dispersions, "")
        estimates = surface.estimates._replace(cov=surface.estimates.cov * free * free[:, None])
        surface = RegressionSurface(family, surface.slots, estimates)
    scores = np.array([-1, 1]) * cutoff
    errors = np.hstack(
        [_score_error(surface, rows, y, trials) for y in _at_score(family, parameters, scores, trials).T]
    )
    ends = _at_score(family, parameters, scores * np.sqrt(scale + errors**2), trials)
    centre = functools.partial(family.mean, trials=trials) if family.offers("mean") else _median(family, trials)
    estimate, gradient = surface.linearised(centre, rows)
    variance = np.asarray(family.variance(*parameters, trials=trials))[:, None] if family.offers("variance") else np.nan
    stderr = np.sqrt(scale * variance + surface.estimates.errors(gradient, rows.members) ** 2)
    return estimate, stderr, *np.split(ends, 2, axis=1)
