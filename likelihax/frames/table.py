"""Several fits side by side, as a paper shows them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from likelihax.engine.results.fit import Fit
from likelihax.engine.results.report import SummaryRow
from likelihax.frames.after.comparison import have_same_rows
from likelihax.frames.after.deviations import as_shown
from likelihax.frames.arrangement import arranged, distinct_names, is_effect
from likelihax.frames.record import FitRecord
from likelihax.inference.hypotheses import have_other_residuals
from likelihax.inference.refit import as_fit
from likelihax.support.display.tables import captioned
from likelihax.support.execution.control import on_host
from likelihax.support.extras import optional

if TYPE_CHECKING:
    import pandas


def table(fits: Mapping[str, Any]) -> "pandas.DataFrame":
    """Several fits side by side, as a pandas frame of text with a column for each.

    Each parameter has a row of "estimate (stderr)". The last rows are n, the log-likelihood, AIC and ΔAIC, which is the
    AIC less the least among the converged fits. ΔAIC is left blank unless all the likelihoods are of the same rows and
    response.

    Args:
        fits: Results of `fit` or `fit_frame`, by the titles of their columns.

    >>> import pandas as pd
    >>> frame = pd.DataFrame({"x": [0, 0, 1, 1], "y": [1, 3, 4, 8]})
    >>> fits = {formula: lhx.fit_frame(lhx.GLM("poisson"), formula, frame) for formula in ["y ~ 1", "y ~ x"]}
    >>> lhx.table(fits).loc["x"].tolist()
    ['', '1.099 (0.5774)']
    """
    if not isinstance(fits, Mapping) or not fits:
        raise ValueError('table takes a dict of fits by their titles, as in {"small": one, "large": other}.')
    results = {title: jax.device_get(as_fit(fitted, "table")) for title, fitted in fits.items()}
    if batches := [title for title, result in results.items() if result.status.ndim]:
        raise ValueError(f"{batches[0]!r} is a batch, and a column is one fit. Take one, as fitted[label].")
    columns = {title: _estimates(fitted) for title, fitted in fits.items()}
    keys = sorted(dict.fromkeys(key for column in columns.values() for key in column), key=lambda key: key[0])
    (first, first_result), *others = zip(fits.values(), results.values(), strict=True)
    are_comparable = all(_are_alike(first, first_result, *other) for other in others)
    aics = {title: float(fitted.aic) for title, fitted in fits.items()}  # A formula's counts its smooths' edf.
    least = min((aic for title, aic in aics.items() if results[title].converged and not np.isnan(aic)), default=np.nan)
    cells = {}
    for title, result in results.items():
        figures = (result.loglik, aics[title], aics[title] - least if are_comparable else np.nan)
        count = "" if np.isnan(result.n_obs) else f"{float(result.n_obs):.10g}"
        totals = [count, *("" if np.isnan(value) else f"{value:.2f}" for value in figures)]
        cells[title] = [*(columns[title].get(key, "") for key in keys), *totals]
    index = [*(name for _, name in keys), "n", "log-likelihood", "AIC", "ΔAIC"]
    notes = [f"{title} is {result.status_name}" for title, result in results.items() if not result.converged]
    if not are_comparable:
        notes.append("the likelihoods are of different rows, responses or residuals, so their AICs do not compare")
    caption = "; ".join(["Estimates, with their standard errors", *notes])
    return captioned(optional("pandas").DataFrame(cells, index), caption)


def _are_alike(fitted: Any, result: Fit, other: Any, other_result: Fit) -> bool:
    """Whether two fits' likelihoods are of the same observations, so that their AICs compare."""
    if isinstance(fitted, FitRecord) and isinstance(other, FitRecord) and not have_same_rows(fitted, other):
        return False
    counts = np.array([result.n_obs, other_result.n_obs])  # NaN for a likelihood that is one term, as Laplace's is
    return bool(np.isclose(*counts) or np.isnan(counts).any()) and not have_other_residuals(result, other_result)


def _estimates(fitted: Any) -> dict[tuple[bool, str], str]:
    """The text "estimate (stderr)" for each entry, by (whether it is no effect, name), so effects sort first."""
    if isinstance(fitted, FitRecord):
        result = as_shown(fitted)
        rows = arranged(fitted, result)
        names: Sequence[str] = distinct_names(fitted, rows, result)
    else:
        result, names = fitted, fitted.names
        rows = [SummaryRow(entry, name) for entry, name in enumerate(names)]
    estimates, errors, found = np.asarray(result._flat(result._params)), np.asarray(result._flat(result._stderr)), {}
    for row, name in zip(rows, names, strict=True):
        with on_host(float):
            estimate, stderr = row.in_form(estimates[row.entry], errors[row.entry])
        found[not is_effect(row), name] = f"{estimate:.4g}" + f" ({stderr:.4g})" * (stderr > 0)
    return found
