"""A fit in words and tables."""

import functools
import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from likelihax.engine.parameters.constraints import Linked
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.results.intervals import WaldScale, pvalue_text, two_sided
from likelihax.engine.results.labels import ERRORS, Labels
from likelihax.engine.status import CAUSES, REMEDIES, WHY_PSEUDO, Pseudo, Status, is_converged
from likelihax.support.display.group_labels import GroupLabels, called
from likelihax.support.display.tables import Table
from likelihax.support.execution.control import on_host
from likelihax.support.numerics.links import LINKS
from likelihax.support.warning import shown

MOST_ROWS = 60

_IN_PLACE_OF_OBSERVED = {
    Pseudo.MEAN: ERRORS["none"],
    Pseudo.COMPOSITE: ERRORS["sandwich"],
    Pseudo.QUASI: "HC1 (robust)",
}
_NOTES = {
    "observed": "Standard errors invert the penalised Hessian. They leave out the bias of the penalty.",
    "firth": "Standard errors invert the plain information, without Firth's penalty.",
    "lasso": "There are no standard errors under lasso: the estimates are not normal around the truth.",
    "none": "Standard errors were not computed. Ask for them with stderr=True.",
}


_listed = functools.partial(shown, most=8, form=str)


class Reportable(Protocol):
    """What a report reads of a `Fit`, which describes each of these."""

    @property
    def names(self) -> tuple[str, ...]: ...
    @property
    def status(self) -> Array: ...
    @property
    def status_name(self) -> Any: ...
    @property
    def converged(self) -> Array: ...
    @property
    def steps(self) -> Array: ...
    @property
    def loglik(self) -> Array: ...
    @property
    def aic(self) -> Array: ...
    @property
    def bic(self) -> Array: ...
    @property
    def n_obs(self) -> Array: ...
    @property
    def n_free(self) -> Array: ...
    @property
    def _params(self) -> tuple[Array, ...]: ...
    @property
    def _stderr(self) -> tuple[Array, ...]: ...
    @property
    def _flagged(self) -> tuple[Array, ...]: ...
    @property
    def _penalised(self) -> Array: ...
    @property
    def _at_supremum(self) -> Array: ...
    @property
    def _pseudo(self) -> Array: ...
    @property
    def _df(self) -> Any: ...
    @property
    def _wald_scale(self) -> WaldScale: ...
    @property
    def _labels(self) -> Labels: ...
    def _flat(self, leaves: tuple[Array, ...]) -> Any: ...
    def _flat_interval(self, level: float) -> tuple[Array, Array]: ...


R = TypeVar("R", bound=Reportable)


def as_members(result: R) -> R:
    """The result in NumPy, with exactly one batch axis."""
    batch = result.status.shape
    return jax.tree.map(lambda leaf: np.asarray(leaf).reshape(math.prod(batch), *leaf.shape[len(batch) :]), result)


def _linked(result: Reportable) -> dict[str, Linked]:
    """The paths of the constant parameters that are held on the scale of a link, with their constraints."""
    return {path: linked for path, linked in result._labels.layout.constraints if isinstance(linked, Linked)}


def _in_natural_units(result: Reportable, table: dict[str, Any], skipped: set[int]) -> list[str]:
    """A line for each parameter that is held on the scale of a link, with its value and limits in natural units."""
    lines = []
    for path, constraint in _linked(result).items():
        with on_host(np.float64):
            entry = table["name"].index(path)
            value, *ends = (LINKS[constraint.link].value(table[name][entry]) for name in ("estimate", "low", "high"))
        limits = "" if np.isnan(ends).any() else f", from {min(ends):.6g} to {max(ends):.6g}"
        if constraint.link != "identity" and entry not in skipped:
            lines.append(f"{path.partition('.')[0]} = {value:.6g}{limits}.")
    return lines


def _explain(members: Reportable, index: int) -> str:
    """One member's status in words: its cause, the flagged entries and a remedy."""
    status = Status(int(members.status[index]))
    flagged = [leaf[index] for leaf in members._flagged]
    text = f"{status.name}: {CAUSES[status]}."
    if status != Status.NONFINITE and any(leaf.any() for leaf in flagged):
        positions = np.flatnonzero(np.concatenate([leaf.ravel() for leaf in flagged]))
        names = [members.names[position] for position in positions]
        text += f" Flagged: {_listed(names)}."
        if status == Status.AT_BOUND:
            text = " ".join([text, *(link.meaning for path, link in _linked(members).items() if path in names)]).strip()
    classes = sorted({int(first) for leaf in flagged if leaf.ndim for first in np.nonzero(leaf)[0]})
    remedy = dict(members._labels.remedies).get(status, REMEDIES.get(status, ""))
    if members._labels.diagnosis:
        return f"{text} {members._labels.diagnosis} {dict(members._labels.remedies).get(status, '')}".strip()
    return f"{text} {remedy.replace('{classes}', _listed(classes))}".strip()


def _counts(status: ArrayLike) -> str:
    """How many fits have each status, as in "98 CONVERGED, 2 UNBOUNDED"."""
    values, counts = np.unique(status, return_counts=True)
    return ", ".join(f"{count:,} {Status(value).name}" for value, count in zip(values, counts, strict=True))


def _failures(members: Reportable, groups: GroupLabels | None) -> list[str]:
    """For each kind of failure, the members that have it, and the explanation of the first."""
    lines = []
    for status in np.unique(members.status[~is_converged(members.status)]):
        fits = np.flatnonzero(members.status == status)
        first, *alike = (called(groups, fit) for fit in fits)
        others = f" (and so {'is fit' if len(alike) == 1 else 'are fits'} {_listed(alike, most=5)})" if alike else ""
        lines.append(f"Fit {first} is " + _explain(members, fits[0]).replace(":", f"{others}:", 1))
    return lines


def failure(result: Reportable, groups: GroupLabels | None = None) -> str:
    """The message of the warning or the error for a fit, or a batch, that did not converge."""
    members = as_members(result)
    if not result.status.ndim:
        return f"The fit is {_explain(members, 0)}"
    failed = members.status[~is_converged(members.status)]
    heading = f"{len(failed):,} of {len(members.status):,} fits did not converge ({_counts(failed)}); see .status."
    return "\n".join([heading, *_failures(members, groups)])


def columns(result: Reportable, level: float) -> dict[str, Any]:
    """The columns of `Fit.to_frame`, by name."""
    members = as_members(result)
    theta, stderr = members._flat(members._params), members._flat(members._stderr).ravel()
    estimate, distance, slope = (part.ravel() for part in (theta, *members._wald_scale.from_zero(theta)))
    with np.errstate(all="ignore"):
        z = distance / (slope * np.where(stderr > 0, stderr, np.nan))
    df = None if members._df is None else members._df.ravel()
    low, high = (np.asarray(limit).ravel() for limit in result._flat_interval(level))
    table = {
        "name": list(result.names) * len(members.status),
        "estimate": estimate,
        "stderr": stderr,
        "z": z,
        "pvalue": two_sided(z, df),
        "low": low,
        "high": high,
        "flagged": members._flat(members._flagged).ravel(),
        "df": np.full(len(z), np.inf) if df is None else df,
    }
    if not result.status.ndim:
        return table
    fits = np.repeat(np.arange(len(members.status)), len(result.names))
    return {"fit": fits, **table, "status": members.status_name[fits]}


class SummaryRow(NamedTuple):
    """A row of a summary."""

    entry: int
    name: str
    section: str = ""
    form: Any = None  # the function of the entry that is shown, and its derivative

    def in_form(self, estimate: Any, stderr: Any, *limits: Any) -> list[float]:
        """The estimate, its standard error and its limits, transformed by `form` if there is one."""
        if self.form is not None:
            value, slope = self.form
            estimate, stderr, limits = value(estimate), stderr * abs(slope(estimate)), tuple(sorted(map(value, limits)))
        return list(map(float, (estimate, stderr, *limits)))


def summary(
    result: Reportable,
    level: float,
    hints: Sequence[str] = (),
    shown: Sequence[SummaryRow] | None = None,
    figures: str | None = None,
    n_due: int | None = None,
) -> Table:
    """The table of `Fit.summary`.

    For a single fit, `shown` chooses and names the rows, `n_due` is how many a full table would have, and `figures`
    replaces the line with the log-likelihood. `hints` are added to the notes.
    """
    members, sections = as_members(result), []
    if result.status.ndim:
        heading, names, rows, notes = _batch_parts(members, level)
    else:
        shown = list(itertools.starmap(SummaryRow, enumerate(result.names[:MOST_ROWS]))) if shown is None else shown
        heading, names, rows, notes = _single_parts(result, level, shown)
        sections = [row.section for row in shown]
        heading[1] = figures or heading[1]
    if (n_due := len(result.names) if n_due is None or result.status.ndim else n_due) > len(rows):
        notes.insert(0, f"The first {len(rows)} of {n_due:,} entries are shown; to_frame() has all.")
    errors, reasons = result._labels.errors, [Pseudo(code) for code in np.unique(members._pseudo) if code]
    words = _IN_PLACE_OF_OBSERVED.get(reasons[0]) if reasons and errors == "observed" else None
    heading.append(f"standard errors: {words or ERRORS.get(errors, errors)}")
    if errors == "none" or (members._penalised.any() and errors in _NOTES):
        notes.append(_NOTES[errors])
    notes += [WHY_PSEUDO[reason] for reason in reasons]
    notes += filter(None, [result._labels.choice and result._labels.choice.note, result._labels.caveat])
    notes = [textwrap.fill(note, 100, break_on_hyphens=False) for note in (*notes, *hints)]
    return Table.of(heading, names, rows, notes, sections)


_Parts = tuple[list[str], list[str], list[list[Any]], list[str]]  # heading, column names, rows, notes


def _single_parts(result: Reportable, level: float, shown: Sequence[SummaryRow]) -> _Parts:
    """The parts of one fit's summary, with a row for each entry that is `shown`."""
    status, table = Status(int(result.status)), columns(result, level)
    fixed = transform_of(result._labels.layout).fixed
    how = "closed form" if result._labels.method == "closed_form" else f"{result._labels.method}, {result.steps} steps"
    has_rows = not np.isnan(result.n_obs)
    heading = [
        f"{status.name} ({how})" if result.converged else f"NOT CONVERGED: {status.name} ({how})",
        f"{'REML ' * result._labels.is_restricted}log-likelihood {result.loglik:.8g}   "
        + f"observations {result.n_obs:.8g}   " * has_rows
        + f"free parameters {result.n_free}   AIC {result.aic:.8g}"
        + f"   BIC {result.bic:.8g}" * has_rows,
    ]
    has_t = np.isfinite(table["df"]).any()
    names = ["name", "estimate", "stderr", *(["df", "t"] if has_t else ["z"]), "pvalue", "low", "high", "flagged"]
    rows = []
    for row in shown:
        entry, name = row[:2]
        estimate, stderr, low, high = row.in_form(
            *(table[column][entry] for column in ("estimate", "stderr", "low", "high"))
        )
        test, df = _test_as_text(stderr, table["z"][entry], table["pvalue"][entry]), table["df"][entry]
        flag = "YES" if table["flagged"][entry] else "(fixed)" if fixed[entry] else ""
        df_text = f"{round(df, 1 if df < 1000 else 0):.10g}" if df < np.inf else ""
        rows.append([name, estimate, stderr, *([df_text] if has_t else []), *test, low, high, flag])
    notes = [] if status == Status.CONVERGED else [_explain(as_members(result), 0)]
    notes += [
        *_in_natural_units(result, table, {row.entry for row in shown if row.form}),
        *(
            f"The p-value of {row.name} tests the value {_value_at_zero(row):g}."
            for row in shown
            if row.form and np.isfinite(table["pvalue"][row.entry]) and _value_at_zero(row) != 0
        ),
        f"low and high are {100 * level:g}% Wald limits.",
    ]
    return heading, names, rows, notes


def _value_at_zero(row: SummaryRow) -> float:
    """What a row shows for an estimate of 0, which is what its test is against."""
    return float(row.form[0](np.float64(0)))


def _test_as_text(stderr: float, z: float, pvalue: float) -> tuple[str, str]:
    """The statistic and its p-value. Both are blank for an entry that cannot be 0, such as a variance."""
    return ("", "") if stderr > 0 and np.isnan(z) else (f"{z:.2f}", pvalue_text(pvalue))


def _batch_parts(members: Reportable, level: float) -> _Parts:
    """The parts of a batch's summary, with each entry's distribution over the fits."""
    converged = is_converged(members.status)
    estimates, errors, flagged = map(members._flat, (members._params, members._stderr, members._flagged))
    # A regression that lacks a level, as many resamples do, still determines the entries that are not flagged.
    counted = converged[:, None] | (members._at_supremum[:, None] & ~flagged)
    tail = (1 - level) / 2
    rows = [
        [name, *_described(estimates[fits, entry], errors[fits, entry], tail), int(flagged[:, entry].sum())]
        for entry, (name, fits) in enumerate(zip(members.names[:MOST_ROWS], counted.T, strict=False))
    ]
    names = ["name", "mean", "sd", f"{100 * tail:g}%", f"{100 - 100 * tail:g}%", "mean stderr", "flagged"]
    others = ", and the others that determine the entry" * bool(counted[~converged].any())
    notes = [f"The figures are over the {converged.sum():,} converged fits{others}.", *_failures(members, None)]
    return [f"{len(converged):,} fits: {_counts(members.status)}"], names, rows, notes


def _described(estimates: np.ndarray, errors: np.ndarray, tail: float) -> list[float]:
    """One entry's mean, standard deviation, two quantiles and mean error over the fits; NaN where there are too few."""
    if not len(estimates):
        return [np.nan] * 5
    known = errors[~np.isnan(errors)]
    with np.errstate(all="ignore"):
        sd = estimates.std(ddof=1) if len(estimates) > 1 else np.nan
        figures = estimates.mean(), sd, *np.quantile(estimates, [tail, 1 - tail]), known.sum() / len(known)
    return list(map(float, figures))
