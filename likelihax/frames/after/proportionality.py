"""Grambsch and Therneau's test of proportional hazards: the score test that a coefficient moves with g(t)."""

from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from likelihax.frames.after.terms import terms_of
from likelihax.frames.record import FitRecord
from likelihax.models.survival.cox import Cox, unpacked
from likelihax.models.survival.risk_sets import RiskSets, Sweep
from likelihax.support.display.group_labels import with_groups
from likelihax.support.execution.control import on_host
from likelihax.support.extras import optional
from likelihax.support.inputs.arrays import rows_of

if TYPE_CHECKING:
    import pandas


def proportionality(fitted: FitRecord) -> "pandas.DataFrame":
    model, kept = fitted._design.model, fitted._kept("proportionality")
    if not isinstance(model, Cox):
        raise TypeError("proportionality is a test of lhx.Cox(). For this model, see plot_residuals().")
    if np.asarray(fitted.result._penalised).any():
        raise ValueError("proportionality needs a fit without a penalty. In place of a smooth, use cr(x, df=4).")
    terms, coefs = terms_of(fitted, "proportionality"), np.atleast_2d(np.asarray(fitted.result.params.coef, float))
    masks = [*(term.entries for term in terms), np.ones(coefs.shape[1], bool)]
    order = np.split(np.argsort(kept.members, kind="stable"), np.cumsum(np.bincount(kept.members))[:-1])
    converged, tests = np.ravel(np.asarray(fitted.result.converged)), list[tuple[float, int]]()
    with on_host(float):
        for coef, rows, has_converged in zip(coefs, order, converged, strict=True):
            data, weights = model.convert(rows_of(kept.rows.data, rows))[0], kept.weights[rows]
            sweep = Sweep(model.prepare(data, weights), coef, model.ties == "efron")
            counts = weights if fitted._design.weight_kind == "frequency" else np.ones(len(rows))
            drift = _kaplan_meier(unpacked(data)[1], counts, sweep.sets.time)
            tests += _tests(sweep, drift, masks) if has_converged else [(np.nan, mask.sum()) for mask in masks]
    statistic, df = np.transpose(tests)
    table = {"term": [*(term.name for term in terms), "all"] * len(coefs), "statistic": statistic, "df": df.astype(int)}
    frame = optional("pandas").DataFrame(table | {"pvalue": scipy.special.chdtrc(df, statistic)})
    return with_groups(frame, fitted._grouping, np.repeat(np.arange(len(coefs)), len(masks)))


def _kaplan_meier(y: Any, weights: np.ndarray, times: Any) -> np.ndarray:
    """1 less the survival of all the rows together, just before these times."""
    sets = RiskSets.of(np.zeros((len(weights), 0)), y, None, None, weights)
    survival = np.cumprod((1 - sets.n_events / Sweep(sets, np.zeros(0), False).total)[::-1])
    return 1 - np.append(1, survival)[np.searchsorted(sets.time[::-1], times)]


def _tests(sweep: Sweep, drift: np.ndarray, masks: list[np.ndarray]) -> list[tuple[float, int]]:
    """The score statistic and its degrees of freedom, for the columns of each mask. `drift` is g(t) in each slot."""
    sets = sweep.sets
    drift = drift - np.average(drift, weights=sets.n_events)
    # The blocks of the information about the coefficients and their slopes in g(t).
    of_coef, across, of_slope = (sweep.information(factors=drift**power) for power in range(3))
    scale = np.diagonal(of_coef) ** -0.5
    score = scale * (sweep.schoenfeld_residuals() @ (sets.weights * drift))
    variance = (of_slope - across @ np.linalg.solve(of_coef, across)) * scale * scale[:, None]
    tests = []
    for mask in masks:
        inverse, rank = scipy.linalg.pinvh(variance[np.ix_(mask, mask)], atol=1e-10, return_rank=True)
        tests.append((score[mask] @ inverse @ score[mask] if rank else np.nan, rank))
    return tests
