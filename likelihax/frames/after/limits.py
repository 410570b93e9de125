"""For a block of rows: a prediction, its error and its limits."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from likelihax.densities.family import Family
from likelihax.engine.hooks import Hooks
from likelihax.engine.results.intervals import Range, critical_value
from likelihax.frames.after.estimates import Linearised, Uncertainty, limits_through
from likelihax.frames.after.surfaces import (
    Predictors,
    RegressionSurface,
)
from likelihax.frames.record import FitRecord
from likelihax.support.numerics.incomplete import normal_score
from likelihax.support.numerics.links import Parameter

Limits = tuple[np.ndarray, ...]  # estimate, stderr, low and high, each (n, K)


def with_digits(proba: np.ndarray, gradient: np.ndarray) -> Linearised:
    """The probabilities and their gradients. Where p is nearly 1, its gradient is taken from the other classes."""
    return proba, np.where(proba[..., None] > 0.5, (np.eye(proba.shape[1]) - 1) @ gradient, gradient)


def of_probabilities(proba: np.ndarray, uncertainty: Uncertainty, level: float) -> Limits:
    """The columns of class probabilities p, with limits on the logit scale."""
    is_large, stderr = proba > 0.5, uncertainty.stderr
    # 1 − p loses its digits near p = 1, where the sum of the other classes keeps them.
    complement = np.where(is_large, np.sum(proba, axis=1, keepdims=True, where=~is_large), 1 - proba)
    shrinkage = np.where(stderr == 0, 1, np.exp(-uncertainty.margins(level) / (proba * complement)))  # of the odds
    lowered = proba * shrinkage
    return proba, stderr, lowered / (lowered + complement), proba / (proba + complement * shrinkage)


def within(ends: Any, estimate: np.ndarray, uncertainty: Uncertainty, level: float) -> Limits:
    """The columns of an estimate, with limits on the log or logit scale that keeps them between these ends."""
    scale: Any = Range(*np.array(ends, float))
    centre, margin = scale.to_line(estimate), scale.slope(estimate) * uncertainty.margins(level)
    limits = (np.where(uncertainty.stderr == 0, estimate, scale.from_line(centre + side * margin)) for side in (-1, 1))
    return estimate, uncertainty.stderr, *limits


def ends_of_centre(family: Family) -> Any:
    """The range of the family's mean and median. A binomial's is that of one trial."""
    return (0, 1) if family.has_trials and family.ends[0] == 0 else family.ends


def _first_cutoffs(surface: RegressionSurface, rows: Predictors, level: float) -> np.ndarray:
    """(n, 1): the critical values, at the first predictor's degrees of freedom."""
    gradient = surface.gradient_of_eta(rows.x, next(iter(surface.slots)))
    return critical_value(level, surface.estimates.df(gradient, rows.members))


def of_parameter(surface: RegressionSurface, rows: Predictors, level: float, name: str) -> Limits:
    """The columns of one of the family's parameters, with limits on the scale of its link."""
    link: Any = surface.slots[name].link
    eta = rows.etas[list(surface.slots).index(name)][:, None]
    uncertainty = surface.estimates.uncertainty(surface.gradient_of_eta(rows.x, name), rows.members)
    limits = limits_through(link, eta, uncertainty.margins(level))
    return link.value(eta), np.abs(link.slope(eta)) * uncertainty.stderr, *limits


def median_of(family: Family, trials: Any) -> Callable[..., Any]:
    """The median, as a function of the family's parameters."""
    return lambda *parameters: family.quantile(0 * parameters[0].eta + 0.5, *parameters, trials=trials)


def of_centre(surface: RegressionSurface, rows: Predictors, level: float, function: Callable[..., Any]) -> Limits:
    """The columns of a mean or a median, `function`.

    If it is the first parameter, its limits are on the link's scale, and otherwise on the support's log or logit scale.
    """
    estimate, gradient = surface.linearised(function, rows)
    if np.allclose(estimate[:, 0], surface.parameters(rows.etas)[0].value, 1e-7, 0):
        return of_parameter(surface, rows, level, next(iter(surface.slots)))
    return within(
        ends_of_centre(surface.family), estimate, surface.estimates.uncertainty(gradient, rows.members), level
    )


def _score_error(surface: RegressionSurface, rows: Predictors, y: np.ndarray, trials: Any) -> np.ndarray:
    """The error of Φ⁻¹(P(Y ≤ y)), or at the top of a count's range of Φ⁻¹(P(Y < y))."""
    family = surface.family
    top = np.minimum(family.ends[1], trials if family.has_trials else np.inf)
    y = np.minimum(y, top - 1) if family.discrete else y

    def score(*parameters: Parameter) -> Any:
        return normal_score(family.tails(y + 0 * parameters[0].eta, *parameters, trials=trials))

    scores, gradient = surface.linearised(score, rows)
    return surface.estimates.errors(np.where(np.isinf(scores[..., None]), 0, gradient), rows.members)


def at_score(family: Family, parameters: tuple[Parameter, ...], score: np.ndarray, trials: Any) -> np.ndarray:
    """The quantiles at these normal scores, which have a row for each row."""
    return np.asarray(family.quantile(scipy.special.ndtr(score.T), *parameters, trials=trials)).T


def of_discrete_median(surface: RegressionSurface, rows: Predictors, level: float, trials: Any) -> Limits:
    """The columns of a count's median.

    A whole number has no slope, and so no error. Its limits are the counts that could have half the mass below them.
    """
    parameters, cutoff = surface.parameters(rows.etas), _first_cutoffs(surface, rows, level)
    median = np.asarray(median_of(surface.family, trials)(*parameters))
    margins = np.array([-1, 1]) * cutoff * _score_error(surface, rows, median, trials)
    ends = at_score(surface.family, parameters, margins, trials)
    return median[:, None], np.full_like(cutoff, np.nan), *np.split(ends, 2, axis=1)


def with_known_dispersion(fitted: FitRecord, surface: RegressionSurface) -> RegressionSurface:
    """The surface without the error of a Pearson dispersion, for which a t quantile already allows."""
    if fitted.result._pearson is None:
        return surface
    free = ~fitted.result._labels.layout.mask(Hooks.of(fitted.model).dispersions, "")
    estimates = surface.estimates._replace(cov=surface.estimates.cov * free * free[:, None])
    return RegressionSurface(surface.family, surface.slots, estimates)


def of_observation(surface: RegressionSurface, rows: Predictors, level: float, trials: Any, scale: Any) -> Limits:
    """The columns of a new observation, whose limits are a prediction interval.

    Each is the quantile at the normal score ±cutoff·√(scale + e²), for the error e of the score at the plain quantile.
    The scale is 1, or each row's Pearson dispersion, and then in least squares this is the exact t interval.
    """
    family, parameters = surface.family, surface.parameters(rows.etas)
    scores = np.array([-1, 1]) * _first_cutoffs(surface, rows, level)
    errors = np.hstack([_score_error(surface, rows, y, trials) for y in at_score(family, parameters, scores, trials).T])
    ends = at_score(family, parameters, scores * np.sqrt(scale + errors**2), trials)
    centre = functools.partial(family.mean, trials=trials) if family.offers("mean") else median_of(family, trials)
    estimate, gradient = surface.linearised(centre, rows)
    variance = np.asarray(family.variance(*parameters, trials=trials))[:, None] if family.offers("variance") else np.nan
    stderr = np.sqrt(scale * variance + surface.estimates.errors(gradient, rows.members) ** 2)
    return estimate, stderr, *np.split(ends, 2, axis=1)
