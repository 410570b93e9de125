"""Several fits side by side, as a paper shows them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from likelihax.engine.results.fit import Fit
from likelihax.engine.results.report import Shown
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
    """A frame of text with a column for each fit: "estimate (stderr)", then n, the log-likelihood, AIC and ΔAIC.

    ΔAIC is the AIC less the least one. It is left out unless all the likelihoods are of the same rows and response.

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
    (first, one), *others = zip(fits.values(), results.values(), strict=True)
    compare = all(_are_alike(first, one, *other) for other in others)
    aics = {title: float(fitted.aic) for title, fitted in fits.items()}  # A formula's counts its smooths' edf.
    least = min((aic for title, aic in aics.items() if results[title].converged and aic == aic), default=np.nan)
    cells = {}
    for title, result in results.items():
        figures = (result.loglik, aics[title], aics[title] - least if compare else np.nan)
        totals = [f"{float(result.n_obs):.10g}", *("" if np.isnan(value) else f"{value:.2f}" for value in figures)]
        cells[title] = [*(columns[title].get(key, "") for key in keys), *totals]
    index = [*(name for _, name in keys), "n", "log-likelihood", "AIC", "ΔAIC"]
    notes = [f"{title} is {result.status_name}" for title, result in results.items() if not result.converged]
    notes += ["the likelihoods are of different rows, responses or residuals, so their AICs do not compare"] * (
        not compare
    )
    return captioned(
        optional("pandas").DataFrame(cells, index), "; ".join(["Estimates, with their standard errors", *notes])
    )


def _are_alike(fitted: Any, result: Fit, other: Any, other_result: Fit) -> bool:
    if isinstance(fitted, FitRecord) and isinstance(other, FitRecord) and not have_same_rows(fitted, other):
        return False
    return bool(np.isclose(result.n_obs, other_result.n_obs)) and not have_other_residuals(result, other_result)


def _estimates(fitted: Any) -> dict[tuple[bool, str], str]:
    """By whether each is other than an effect, and its name."""
    result = as_shown(fitted) if isinstance(fitted, FitRecord) else fitted
    rows = (
        arranged(fitted, result) if isinstance(fitted, FitRecord) else [Shown(*row) for row in enumerate(result.names)]
    )
    names = distinct_names(fitted, rows, result) if isinstance(fitted, FitRecord) else result.names
    estimates, errors, found = np.asarray(result._flat(result._params)), np.asarray(result._flat(result._stderr)), {}
    for row, name in zip(rows, names, strict=True):
        with on_host(float):
            estimate, stderr = row.in_form(estimates[row.entry], errors[row.entry])
        found[not is_effect(row), name] = f"{estimate:.4g}" + f" ({stderr:.4g})" * (stderr > 0)
    return found
