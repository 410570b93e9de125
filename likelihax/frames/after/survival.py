"""Survival curves: from a family's distribution function, or from Cox's baseline hazard."""

from typing import TYPE_CHECKING, Any

import numpy as np

from likelihax.frames.after.cases import Cases
from likelihax.frames.after.estimates import Uncertainty
from likelihax.frames.after.limits import Limits
from likelihax.frames.after.surfaces import RegressionSurface
from likelihax.frames.record import Baseline, FitRecord, once_for_each
from likelihax.models.survival.cox import Cox, unpacked
from likelihax.models.survival.risk_sets import RiskSets, Sweep
from likelihax.support.execution.control import on_host
from likelihax.support.inputs.arrays import as_array, rows_of
from likelihax.support.numerics.running import remaining_sum
from likelihax.support.warning import warn

if TYPE_CHECKING:
    from collections.abc import Callable


def as_times(at: Any) -> np.ndarray:
    times = np.atleast_1d(as_array(np.nan if at is None else at, "at")).astype(float)
    if times.ndim != 1 or not len(times) or not np.isfinite(times).all():
        raise ValueError('of="survival" needs the times, as finite numbers such as at=[100, 365].')
    return times


@once_for_each
def baseline_of(fitted: FitRecord) -> Baseline:
    """Cox's cumulative baseline hazard and its variance. The groups of `by` are swept together, as more strata."""
    if fitted._baseline is not None:
        return fitted._baseline
    kept, design = fitted._kept("A survival curve"), fitted._design
    x, y, strata, offset = unpacked(design.model.convert(kept.rows.data)[0])
    x, coef = np.asarray(x, float), np.atleast_2d(np.asarray(fitted.result.params.coef, float))
    eta = np.sum(x * coef[kept.members], axis=1) + (0 if offset is None else offset)
    cells = kept.members * design.n_strata + (0 if strata is None else strata)
    with on_host(float):
        sets: Any = RiskSets.of(x, y, cells, eta, kept.weights)
        sweep: Any = Sweep(sets, 0 * coef[0], design.model.ties == "efron")
        noise = sets.n_events
        if design.weight_kind == "sampling":
            noise = np.bincount(sets.last, sets.is_event * sets.weights**2, len(noise))
        variance = remaining_sum(sweep.carry**2, noise * sweep.second / sweep.total**2)
        hazard, moments = sweep.cumulative(sweep.first), sweep.cumulative(sweep.moments()[0])
        unit = np.exp(-sweep.level)  # It undoes the sweep's scaling.
        steps = np.union1d(np.flatnonzero(sweep.has_events), sets.last[~sets.continues])
        member, stratum = np.divmod(np.unique(cells)[sets.stratum[steps]], design.n_strata)
        sums = (hazard * unit)[steps], (variance * unit**2)[steps], (moments * unit).T[steps]
    return Baseline(member, stratum, sets.time[steps], *sums)


def survival_of(
    fitted: FitRecord, surface: RegressionSurface, cases: Cases, times: np.ndarray, level: float, trials: Any
) -> "Callable[[slice], Limits]":
    """A function that gives P(T > t) at each time for a block of the rows, with its error and limits.

    The limits are symmetric in the log of the cumulative hazard.
    """
    is_cox = isinstance(fitted._design.model, Cox)
    baseline, places = (baseline_of(fitted), _places(fitted, cases, times)) if is_cox else (None, np.zeros(0, int))

    def of_block(block: slice) -> Limits:
        rows, added = surface.predictors(rows_of(cases.inputs, block), cases.members[block]), np.zeros(())
        if baseline is None:
            count = 1 if trials is None else trials[block]
            parts = [surface.linearised(_log_cumulative_hazard(surface.family, time, count), rows) for time in times]
            logs, gradient = (np.concatenate(part, axis=1) for part in zip(*parts, strict=True))
        else:
            hazard = np.where(places[block] < 0, 0, baseline.hazard[places[block]])
            logs, added = np.log(hazard) + rows.etas[0][:, None], baseline.variance[places[block]] / hazard**2
            gradient = rows.x[0][:, None] - baseline.moments[places[block]] / hazard[..., None]
        is_certain = np.isinf(logs)
        stderr, df = surface.estimates.uncertainty(np.where(is_certain[..., None], 0, gradient), rows.members)
        spread = Uncertainty(np.where(is_certain, 0, np.sqrt(stderr**2 + added)), df)
        estimate, low, high = (np.exp(-np.exp(logs + side * spread.margins(level))) for side in (0, 1, -1))
        return estimate, np.where(is_certain, 0, estimate * np.exp(logs) * spread.stderr), low, high

    return of_block


def _log_cumulative_hazard(family: Any, time: float, trials: Any) -> "Callable[..., Any]":
    return lambda *parameters: np.log(-family.tails(time + 0 * parameters[0].eta, *parameters, trials=trials)[1])


def _cells(fitted: FitRecord, cases: Cases) -> tuple[np.ndarray, np.ndarray]:
    """A number for each combination of fit and stratum: for the baseline's steps, and for these rows."""
    baseline, design = baseline_of(fitted), fitted._design
    known = baseline.member * design.n_strata + baseline.stratum
    cells = cases.members * design.n_strata + design.strata_in(cases.frame, cases.positions)
    if (unknown := ~np.isin(cells, known)).any():
        raise ValueError(f"No fitted row is in the stratum of row {cases.positions[np.argmax(unknown)]}. Drop it.")
    return known, cells


def follow_up(fitted: FitRecord, cases: Cases) -> np.ndarray:
    """The last time in each row's stratum."""
    return baseline_of(fitted).time[np.searchsorted(*_cells(fitted, cases))]


def _places(fitted: FitRecord, cases: Cases, times: np.ndarray) -> np.ndarray:
    """(n, times): the baseline's last step up to each time; −1 before the first."""
    known, cells = _cells(fitted, cases)
    if (has_no_event := baseline_of(fitted).hazard[np.searchsorted(known, cells)] == 0).any():
        warn(f"The stratum of row {cases.positions[np.argmax(has_no_event)]} had no event, so its limits mean nothing.")
    if times.max() > (end := follow_up(fitted, cases).min(initial=np.inf)):
        warn(f"Some curves are flat beyond {end:g} only because no row was followed for longer. Ask for earlier times.")
    # Complex numbers sort by their real parts, and then by the others.
    places = np.searchsorted(known - 1j * baseline_of(fitted).time, cells[:, None] - 1j * times)
    return np.where(np.append(known, -1)[places] == cells[:, None], places, -1)
