"""The plots of a formula's fit: residuals, effects, survival curves and random effects."""

import itertools
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from likelihax.densities.labels import LabelFamily
from likelihax.engine.results.intervals import normal_quantile
from likelihax.frames.after import random_effects
from likelihax.frames.after.cases import RANDOM_EFFECTS, Cases
from likelihax.frames.after.predictions import predictions
from likelihax.frames.after.reference import as_names, fitted_variations, typical
from likelihax.frames.after.residuals import Observed, residuals
from likelihax.frames.after.survival import baseline_of, follow_up
from likelihax.frames.after.variations import Variations
from likelihax.frames.encoding import is_regression
from likelihax.frames.record import FitRecord
from likelihax.models.survival.cox import Cox
from likelihax.support.display import fit_plots
from likelihax.support.execution.control import on_host
from likelihax.support.extras import optional
from likelihax.support.inputs.frames import Frame
from likelihax.support.inputs.settings import as_key, one_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_POINTS = 101  # along a curve
_MOST_GROUPS, _MOST_LEVELS = 8, 60  # curves in a plot, and categories along its axis


def plot_residuals(fitted: FitRecord, key: Any, axes: Any) -> tuple["Axes", "Axes"]:
    rows = Observed.of(fitted, "plot_residuals", key=as_key(0 if key is None else key))
    family, kind = rows.family, "quantile" if rows.family.offers("tails") else "deviance"
    values = residuals(fitted, kind, key).to_numpy()
    centre: Any
    with on_host(float):
        if isinstance(family, LabelFamily):
            name = "mean class, from 0"
            centre = sum(code * probability.value for code, probability in enumerate(rows.parameters))
        elif family.offers("mean") and np.isfinite(centre := np.asarray(family.mean(*rows.parameters))).all():
            name = "probability" if family.has_trials else "mean"
        else:
            name, centre = next(iter(family.links)), rows.parameters[0].value
    return fit_plots.residuals(values, np.asarray(centre), f"{kind} residual", f"fitted {name}", axes)


def plot_effect(
    fitted: FitRecord, column: str, of: str, level: float, parameter: Any, by: Any, random: str, ax: Any
) -> "Axes":
    """Draw the predictions along a column, with a curve for each group, level of `by` and class."""
    design, grouping, kept = fitted._design, fitted._grouping, fitted._kept("plot_effect")
    is_mixed = one_of("random", random, RANDOM_EFFECTS) != "zero" and fitted._mixed is not None
    variations = fitted_variations(fitted, "plot_effect", is_mixed)
    if of == "survival":
        raise ValueError("Survival is a curve over time. Draw it for some rows with plot_survival().")
    one_of("column", column, variations.columns)
    keys_of_levels = [name for _, keys in design.groupings for name in keys] * (is_mixed and random == "modes")
    choices = [name for name in dict.fromkeys([*variations.columns, *keys_of_levels]) if name != column]
    lines = {name: _lines_of(fitted, variations, one_of("by", name, choices)) for name in as_names(by, "by")}
    titles, cells = [*(grouping.names if grouping else ()), *lines], list(itertools.product(*lines.values()))
    cells = [(*key, *cell) for key in ([()] if grouping is None else grouping.keys) for cell in cells]
    if len(cells) > _MOST_GROUPS:
        raise ValueError(
            f"{len(cells):,} groups are too many to draw. Take one, as fitted[label], or use a coarser by=."
        )
    if design.absorbed:
        raise ValueError("A curve depends on the absorbed levels. Draw predict() along the column, for one of them.")
    pandas, levels = optional("pandas"), variations.levels(column)
    values = variations.series(column).iloc[kept.rows.positions].dropna()
    if levels is not None and len(levels) > _MOST_LEVELS:
        raise ValueError(f"{len(levels):,} levels are too many to draw. Take some of them from effects().")
    if levels is None and values.dtype.kind not in "iuf":
        raise ValueError(f"{column!r} holds {values.dtype} values. Add a column of numbers, and fit that.")
    grid: Any = list(levels) if levels else np.linspace(values.min(), values.max(), _POINTS)
    if levels is None and values.dtype.kind in "iu" and not design.takes_any_number:
        grid = np.unique(np.round(grid))

    others = [name for name in design.scope.columns_in(*variations.codes) if name != column and name not in lines]
    held = {name: typical(fitted, variations, name, variations.levels(name) is None) for name in others}
    held |= {name: typical(fitted, variations, name, False) for name in keys_of_levels if name not in (column, *lines)}
    if design.roles.trials and of != "mean":
        held[design.roles.trials] = np.quantile(kept.rows.data[1][1], 0.5, method="lower")
    if parameter is None and of == "mean" and is_regression(fitted._design.model):
        family = fitted._design.model._family
        parameter = None if family.offers("mean") else next(iter(family.links))
    curves = {}
    for key in cells:
        keys = dict(zip(titles, key, strict=True))
        frame = pandas.DataFrame({name: [value] * len(grid) for name, value in (held | keys).items()} | {column: grid})
        table = predictions(fitted, frame, of, level, parameter, random)[["estimate", "low", "high"]].to_numpy()
        by_class = table.reshape(len(grid), -1, 3).swapaxes(0, 1)
        labels = [None] if len(by_class) == 1 else fitted.classes.tolist()  # type: ignore[union-attr]
        for label, curve in zip(labels, by_class, strict=True):
            curves[", ".join(str(part) for part in (*key, label) if part is not None)] = curve
    title = ", ".join(titles)
    at = list(itertools.starmap(_equation, held.items()))
    at += [f"random effects {RANDOM_EFFECTS[random]}"] * (fitted._mixed is not None)
    rug = None if levels else values.to_numpy(float)
    y_label = f"{_subject(fitted, parameter or of)}, with {100 * level:g}% limits"
    return fit_plots.effect(grid, curves, rug, (column, y_label, title), at, ax)


def plot_survival(fitted: FitRecord, frame: Any, level: float, random: str, ax: Any) -> "Axes":
    """Draw a survival curve for each row. The columns that differ between the rows label the curves."""
    design, rows = fitted._design, Frame(frame)
    if not 0 < len(rows) <= _MOST_GROUPS:
        raise ValueError(
            f"plot_survival draws a curve for each row, up to {_MOST_GROUPS}; got {len(rows):,}. Pass a few."
        )
    if is_stepped := isinstance(design.model, Cox):
        times = np.unique(np.append(0, baseline_of(fitted).time))
        times = np.unique(np.quantile(times, np.linspace(0, 1, 20 * _POINTS), method="nearest"))
        ends = follow_up(fitted, Cases.new(fitted, frame, needs_all=True))
    else:
        y = Observed.of(fitted, "plot_survival").y
        times, ends = np.linspace(min(0, y.min()), y.max(), _POINTS), np.full(len(rows), y.max())
    names = dict.fromkeys([*design.roles.by, *design.scope.columns_in(*design.inputs), *design.strata])
    values = {name: rows.series(name).to_list() for name in names}
    texts = {name: [_equation(name, value) for value in column] for name, column in values.items()}
    curves = {}
    for row, end in enumerate(ends):
        label = ", ".join(column[row] for column in texts.values() if len(set(column)) > 1) or f"row {row}"
        one = optional("pandas").DataFrame({name: column[row : row + 1] for name, column in values.items()}, [0])
        at = times[times <= end]
        table = predictions(fitted, one, "survival", level, None, random, at)[["estimate", "low", "high"]]
        curves[label] = np.pad(table.to_numpy(), ((0, len(times) - len(at)), (0, 0)), constant_values=np.nan)
    held = [column[0] for column in texts.values() if len(set(column)) == 1]
    labels = _response_name(fitted), f"survival, with {100 * level:g}% limits", ""
    ax = fit_plots.effect(times, curves, np.zeros(0), labels, held, ax, is_stepped)
    ax.set_ylim(0, 1.02)
    return ax


def _equation(name: str, value: Any) -> str:
    return f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"


def _response_name(fitted: FitRecord) -> str:
    return re.sub(r"^censored\((\w+)\b.*", r"\1", fitted._design.response_name)


def plot_random_effects(fitted: FitRecord, group: str | None, level: float, axes: Any) -> list["Axes"]:
    if fitted._grouping is not None:
        raise ValueError("This draws one fit. Take a group's, as fitted[label].")
    table, z = random_effects.table(fitted), normal_quantile(level)
    if group is not None:
        table = table[table["group"] == one_of("group", group, list(random_effects.covariances(fitted)))]
    panels = {
        (f"{term} | {name}\nwith {100 * level:g}% limits"): (
            panel.level.tolist(),
            panel.estimate.to_numpy(),
            z * panel.stderr.to_numpy(),
        )
        for (name, term), panel in table.groupby(["group", "term"], sort=False)
    }
    return fit_plots.caterpillars(panels, axes)


def _subject(fitted: FitRecord, what: str) -> str:
    """What a curve shows, for the label of its axis."""
    name = _response_name(fitted)
    if isinstance(fitted._design.model, Cox):
        return "hazard over that of the mean row"
    if fitted.classes is None:
        return f"{what} of {name}"
    return f"probability of {name}" + f" = {fitted.classes[1]}" * is_regression(fitted._design.model)


def _lines_of(fitted: FitRecord, variations: Variations, column: str) -> list[Any]:
    """A category's levels; or a number's values, and if those are many, its quartiles."""
    if column in variations.columns and (levels := variations.levels(column)) is not None:
        return list(levels)
    values = variations.series(column).iloc[fitted._kept("").rows.positions].dropna()
    if column in variations.columns and values.nunique() > _MOST_GROUPS:
        values = values.quantile([0.25, 0.5, 0.75], "nearest")
    return sorted(set(values.tolist()))
