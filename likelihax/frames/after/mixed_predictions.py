"""A mixed model's predictions, with what its random effects add to their values and their uncertainty."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from likelihax.densities.family import Family
from likelihax.frames.after import limits
from likelihax.frames.after.cases import Cases
from likelihax.frames.after.estimates import Linearised, Uncertainty
from likelihax.frames.after.limits import Limits
from likelihax.frames.after.population import KnownGroups, Population, mixed_inputs
from likelihax.frames.after.random_effects import with_effects
from likelihax.frames.record import FitRecord
from likelihax.support.inputs.arrays import rows_of


def of_mixed(
    fitted: FitRecord, surface: Any, cases: Cases, asked: tuple[str, Any, str], level: float, trials: Any
) -> Callable[[slice], Limits]:
    """A function that gives `estimate, stderr, low, high` for a block of the rows.

    `asked` holds the arguments `of`, `parameter` and `random` of `FrameFit.predictions`. The predictions are averaged
    over the population of groups, or are for the rows' own groups.
    """
    (of, parameter, random), whole, estimates = asked, mixed_inputs(fitted, cases), surface.estimates
    groups: Any = Population(fitted, surface) if random == "average" else KnownGroups(fitted, surface, cases)

    def of_block(block: slice) -> Limits:
        inputs, members, count = rows_of(whole, block), cases.members[block], 1 if trials is None else trials[block]

        def estimated(function: Callable[..., Linearised]) -> tuple[np.ndarray, Uncertainty]:
            """The values of a function of the fixed inputs, given or averaged over the effects; and their errors."""
            if random == "average":
                values, gradient = groups.averaged(function, inputs, members)
                return values, estimates.uncertainty(gradient, members)
            values, gradient = groups.at(function, (inputs, np.arange(len(cases.members))[block]), members)
            gradient, added = groups.of_each(gradient, block)
            return values, estimates.uncertainty(gradient, members, added)

        def of_parameters(function: Callable[..., Any]) -> tuple[np.ndarray, Uncertainty]:
            """The same, for a function of the family's parameters."""
            return estimated(lambda fixed, members: surface.linearised(function, surface.predictors(fixed, members)))

        if surface.classes is not None:
            return limits.of_probabilities(*estimated(surface.mean), level)
        family = surface.family
        if parameter is not None:
            position, link = list(surface.slots).index(parameter), surface.slots[parameter].link
            return limits.within(
                (link.low, link.high), *of_parameters(lambda *parameters: parameters[position].value), level
            )
        if of == "mean":
            if random == "average" and groups.is_additive:
                return limits.of_centre(surface, surface.predictors(inputs.fixed, members), level, family.mean)
            return limits.within(limits.ends_of_centre(family), *of_parameters(family.mean), level)
        # For a median or a new response, the first predictor's error adds to the variance that the effects give it.
        if random == "average":
            rows = surface.predictors(inputs.fixed, members)
            variances = groups.variances(inputs.z, inputs.z, members)[0]
            spreads = dict(zip((name or "mean" for name in groups.names), variances, strict=True))
            first = estimates.uncertainty(surface.gradient_of_eta(rows.x, next(iter(surface.slots))), members)
        else:
            rows = surface.predictors(
                with_effects(fitted._design, inputs.fixed, inputs.z * groups.modes[block]), members
            )
            spreads, first = {}, of_parameters(lambda *parameters: parameters[0].eta)[1]
        deviations = np.sqrt(
            [spreads.get(name, 0) + first.stderr[:, 0] ** 2 * (not at) for at, name in enumerate(surface.slots)]
        )
        parameters = surface.parameters(rows.etas)
        ends = _outer_quantiles(
            fitted, family, parameters, deviations, first.cutoffs(level)[:, 0], count, of == "observation"
        )
        if of == "median":
            median = np.asarray(limits.median_of(family, count)(*parameters))[:, None]
            stderr = np.nan * median if family.discrete else of_parameters(limits.median_of(family, count))[1].stderr
            return median, stderr, *ends
        centre = (
            functools.partial(family.mean, trials=count) if family.offers("mean") else limits.median_of(family, count)
        )
        estimate, uncertainty = of_parameters(centre)
        if not family.offers("variance"):
            return estimate, np.nan * estimate, *ends
        # The variance within a group, and that of the groups' means.
        spread = of_parameters(
            lambda *given: family.variance(*given, trials=count) + (centre(*given) - estimate[:, 0]) ** 2
        )[0]
        return estimate, np.sqrt(spread + uncertainty.stderr**2), *ends

    return of_block


def _outer_quantiles(
    fitted: FitRecord,
    family: Family,
    parameters: Any,
    deviations: np.ndarray,
    cutoff: np.ndarray,
    trials: Any,
    has_noise: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The limits, each (n, 1), of a response or its median when each η is normal with these deviations.

    The response is a function of independent standard normals: one for each η, and its own normal score. Its limits
    are its extremes on the sphere of radius `cutoff`. That is exact if a rising function of it is linear in them.
    """
    varying = np.flatnonzero(np.nan_to_num(deviations).any(axis=1))
    if fitted._design.model.is_linear and not varying.any():
        margin = cutoff * np.hypot(deviations[0], parameters[1].value * has_noise)
        return (parameters[0].eta - margin)[:, None], (parameters[0].eta + margin)[:, None]
    sines = np.sin(np.linspace(-np.pi / 2, np.pi / 2, 25 if len(varying) < 2 else 9))
    low, high = np.full((2, len(cutoff)), [[np.inf], [-np.inf]])
    for point in itertools.product(sines, repeat=len(varying)):
        if (left_for_noise := 1 - np.sum(np.square(point))) >= 0:
            moved = list(parameters)
            for at, sine in zip(varying, point, strict=True):
                moved[at] = moved[at]._replace(eta=moved[at].eta + sine * cutoff * deviations[at])
            ends = limits.at_score(
                family, tuple(moved), np.outer(cutoff, [-1, 1]) * np.sqrt(left_for_noise) * has_noise, trials
            )
            low, high = np.minimum(low, ends[:, 0]), np.maximum(high, ends[:, 1])
    return low[:, None], high[:, None]
