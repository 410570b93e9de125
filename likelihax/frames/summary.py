"""The tables of a formula's fit: its coefficients, `to_frame` and the printed summary."""

from typing import TYPE_CHECKING

import jax
import numpy as np
import scipy

from likelihax.engine.hooks import Hooks, Inputs
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.results import report
from likelihax.engine.results.intervals import pvalue_text
from likelihax.engine.status import Status
from likelihax.frames import encoding
from likelihax.frames.after import smooths
from likelihax.frames.after.deviations import as_shown
from likelihax.frames.after.dispersion import has_intercept
from likelihax.frames.after.means import RATIO_LINKS, is_logged
from likelihax.frames.arrangement import arranged, distinct_names, is_effect
from likelihax.frames.design.groups import Grouping
from likelihax.frames.encoding import is_regression
from likelihax.frames.record import FitRecord
from likelihax.inference.robust import count_coefficients
from likelihax.models.linear.softmax import Softmax
from likelihax.models.regression.mixed.mixed import Mixed
from likelihax.models.regression.ordinal import Ordinal
from likelihax.models.regression.regression import Regression
from likelihax.models.survival.cox import Cox
from likelihax.support.display.group_labels import with_groups
from likelihax.support.display.tables import Table
from likelihax.support.execution.control import on_host
from likelihax.support.extras import optional
from likelihax.support.inputs.frames import numbered
from likelihax.support.warning import shown

if TYPE_CHECKING:
    import pandas

    from likelihax.engine.results.fit import Fit

_MOST_GROUPS_SHOWN, _MOST_ENTRIES_SHOWN = 30, 6
_WEIGHT_NOTES = {
    "sampling": "The weights are taken as sampling weights: each row is one observation.",
    "precision": "The weights are precisions: each divides its row's dispersion.",
}


def coefficients(fitted: FitRecord) -> "pandas.Series | pandas.DataFrame":
    """The effects and thresholds by name, without any variance: a series, or with `by` a row for each group."""
    pandas, result = optional("pandas"), fitted.result
    rows = [row for row in arranged(fitted, result) if is_effect(row) or row.section in ("", "Thresholds")]
    values = np.asarray(result._flat(result._params))[..., [row.entry for row in rows]]
    names, grouping = distinct_names(fitted, rows, result), fitted._grouping
    if grouping is None:
        return pandas.Series(values, names, name="estimate")
    index = pandas.MultiIndex.from_tuples(grouping.keys, names=grouping.names)
    return pandas.DataFrame(values, index if len(grouping.names) > 1 else index.get_level_values(0), names)


def to_frame(fitted: FitRecord, level: float, exponentiate: bool) -> "pandas.DataFrame":
    """The table of estimates. With `exponentiate`, logs of ratios become ratios, with errors by the delta method."""
    table = as_shown(fitted).to_frame(level)
    if exponentiate:
        is_log = np.resize(_logs_of_ratios(fitted), len(table))
        with np.errstate(over="ignore"):
            table.loc[is_log, ["estimate", "low", "high"]] = np.exp(table.loc[is_log, ["estimate", "low", "high"]])
        table.loc[is_log, "stderr"] *= table.loc[is_log, "estimate"]
    return table if fitted._grouping is None else with_groups(table, fitted._grouping, table["fit"])


def _logs_of_ratios(fitted: FitRecord) -> np.ndarray:
    """A mask of the entries whose exponentials are ratios. It raises if the model has none."""
    model, layout = fitted._design.model, fitted.result._labels.layout
    if not Inputs.of(model).declared:
        return transform_of(layout).unconstrained | transform_of(layout).fixed
    if not is_regression(model) and not isinstance(model, Softmax | Ordinal):
        raise ValueError(
            "This model's parameters are in their own units, and no logs of ratios. Leave out exponentiate."
        )
    links = model._links if is_regression(model) else {"": getattr(model, "link", "logit")}
    first, link = next(iter(links.items()))
    if link not in RATIO_LINKS and not is_logged(fitted):
        raise ValueError(f"Under the {link} link, exp(coef) is no ratio. Leave out exponentiate, or see effects().")
    if isinstance(model, Regression):
        return layout.mask([name for name, its_link in links.items() if its_link in RATIO_LINKS or name == first], "")
    return ~layout.mask(Hooks.of(fitted.model).nuisance, "")


def _heading(fitted: FitRecord) -> list[str]:
    """The lines above a summary: the formulas, and what was done with the classes, rows, levels and weights."""
    lines = [fitted.formula] if isinstance(fitted.formula, str) else [*fitted.formula]
    if fitted._member is not None:
        lines.append(f"The group {fitted._member.described(fitted._member.keys[0])}.")
    if fitted.classes is not None:
        classes = fitted.classes.tolist()
        modelled = f"The probability is of {classes[1]!r}, against {classes[0]!r}."
        listed = (
            f"Order: {' < '.join(map(repr, classes))}."
            if isinstance(fitted._design.model, Ordinal)
            else f"Classes: {shown(classes)}."
        )
        lines.append(modelled if encoding.is_binary(fitted._design.model) else listed)
    if fitted.n_dropped:
        lines.append(f"Rows dropped for missing values: {fitted.n_dropped:,}.")
    if fitted._mixed is not None:
        lines.append(_random_terms_note(fitted, fitted._mixed))
    if fitted._design.absorbed:
        rank = f", which count as {fitted.result._n_absorbed} parameters" * (fitted._grouping is None)
        lines.append(f"Absorbed: {_level_counts(fitted)}{rank}.")
    if fitted._aside and fitted._aside.n_rows and fitted._member is None:
        lines.append(f"Rows set aside, as an absorbed level fits them perfectly: {fitted._aside.n_rows:,}.")
    if isinstance(fitted._design.model, Cox):
        lines.append(f"The likelihood is Cox's partial one, with {fitted._design.model.ties.title()}'s rule for ties.")
    if fitted._design.weight_kind in _WEIGHT_NOTES:
        lines.append(_WEIGHT_NOTES[fitted._design.weight_kind])
    return lines


def summary(fitted: FitRecord, level: float) -> Table:
    """The printed summary: a heading, any groups, the estimates in their sections, and any smooths."""
    heading = _heading(fitted)
    grouping, result = fitted._grouping, as_shown(fitted)
    rows = arranged(fitted, result)
    # If there are too many rows, the last effects give way, so that the variances are shown.
    n_omitted = max(len(rows) - report.MOST_ROWS, 0)
    effects = [row for row in rows if is_effect(row) or not row.section]
    omitted = {row.entry for row in effects[::-1][:n_omitted]}
    shown_rows = [row for row in rows if row.entry not in omitted]
    is_smooth = fitted._smoothness is not None and grouping is None
    with on_host(float):
        figures = _smooth_figures(fitted) if is_smooth else None
        table = report.summary(result, level, _hints(fitted), shown_rows, figures, len(rows))
    if is_smooth and result.cov is not None:
        table = Table.joined(table, _smooth_table(fitted))
    if grouping is not None:
        table = Table.joined(_group_table(result, grouping), table)
    return table.under(heading)


def _smooth_figures(fitted: FitRecord) -> str:
    """The line of a summary that gives the likelihood and AIC, for a fit with smooths."""
    result, smoothness = fitted.result, fitted._smoothness
    assert smoothness is not None
    return (
        f"restricted marginal log-likelihood {smoothness.marginal:.8g}   observations {result.n_obs:.8g}   "
        f"edf {int(result.n_free) - smoothness.shrinkage:.4g}   conditional AIC {smooths.criterion(fitted, 2):.8g}"
    )


def _smooth_table(fitted: FitRecord) -> Table:
    columns = {name: values[0].tolist() for name, values in smooths.columns_of(fitted).items()}
    columns["pvalue"] = list(map(pvalue_text, columns["pvalue"]))
    notes = [f"The edf of {name} is near its limit. Raise its k." for name in smooths.cramped(fitted)]
    return Table.of(["Smooths"], list(columns), list(zip(*columns.values(), strict=True)), notes)


def _random_terms_note(fitted: FitRecord, model: Mixed) -> str:
    how = "by Laplace's approximation" if model.nodes == 1 else f"by quadrature with {model.nodes} nodes"
    return f"Random effects for {_level_counts(fitted)}{f', integrated out {how}' * model._is_approximate}."


def _level_counts(fitted: FitRecord) -> str:
    """The number of levels of each random or absorbed factor, as text."""
    if fitted._saved_modes:
        cells = [modes.cells for modes in fitted._saved_modes]
    else:
        kept = fitted._kept("")
        codes = kept.rows.absorbed or [term.codes for term in kept.rows.random]
        cells = [np.column_stack([kept.members, part]) for part in codes]
        cells = cells if fitted._aside is None else list(map(np.vstack, zip(cells, fitted._aside.cells, strict=True)))
    counts = {name: numbered(part).max() + 1 for (name, _), part in zip(fitted._design.groupings, cells, strict=True)}
    return ", ".join(f"{count:,} levels of {name}" for name, count in counts.items())


def _hints(fitted: FitRecord) -> list[str]:
    """The notes under a summary: the dispersion, or for least squares the residual standard error, R² and F."""
    result = jax.device_get(fitted.result)
    if result.status.ndim:
        return []
    if fitted._mixed is not None and fitted._smoothness is None:
        return ["To test a random effect, use lhx.lr_test."]
    if result._is_adjusted and np.isnan(result._df).any():
        return ['No row is left to estimate the dispersion from. with_errors("observed") takes it as known.']
    if result._pearson is None:
        return []
    _, df, dispersion, deviance, total = map(float, result._pearson)
    if np.isnan(total):
        return [f"The Pearson dispersion is {dispersion:.6g}, on {df:g} degrees of freedom."]
    n_slopes = count_coefficients(Hooks.of(fitted.model), result._labels.layout, result.n_free) - has_intercept(fitted)
    hints = [f"The residual standard error is {dispersion**0.5:.6g}, on {df:g} degrees of freedom."]
    if n_slopes > 0 and deviance > 0 and total > 0 and not transform_of(result._labels.layout).fixed.any():
        f_ratio, adjusted = max(total - deviance, 0) / n_slopes / dispersion, 1 - dispersion * (df + n_slopes) / total
        hints.append(
            f"R² {1 - deviance / total:.4g}, adjusted {adjusted:.4g}{', about 0' * (not has_intercept(fitted))}."
        )
        hints.append(
            f"F {f_ratio:.4g} on {n_slopes} and {df:g}, p {pvalue_text(scipy.special.fdtrc(n_slopes, df, f_ratio))}."
        )
    return hints


def _group_table(batch: "Fit", grouping: Grouping) -> Table:
    """A row with the status and first estimates of each of the first groups, and of the first that failed."""
    failed = np.flatnonzero(~np.asarray(batch.converged))[:_MOST_GROUPS_SHOWN]
    numbers = np.union1d(np.arange(len(batch))[:_MOST_GROUPS_SHOWN], failed).tolist()
    result = jax.tree.map(np.asarray, batch)[numbers]
    estimates, flagged = result._flat(result._params)[:, :_MOST_ENTRIES_SHOWN], result._flat(result._flagged)
    rows = [
        [
            number,
            *map(str, grouping.keys[number]),
            Status(result.status[row]).name,
            float(result.n_obs[row]),
            *estimates[row].tolist(),
            *[", ".join(result.names[entry] for entry in np.flatnonzero(flagged[row])[:3])] * bool(flagged.any()),
        ]
        for row, number in enumerate(numbers)
    ]
    columns = ["fit", *grouping.names, "status", "observations", *result.names[:_MOST_ENTRIES_SHOWN]]
    is_cut = len(batch) > len(rows) or len(result.names) > _MOST_ENTRIES_SHOWN
    notes = ["Only the first, and the first that failed, are shown; to_frame() has all."] * is_cut
    return Table.of(["The groups"], columns + ["flagged"] * bool(flagged.any()), rows, notes)
