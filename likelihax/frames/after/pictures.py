"""Pictures of a formula's fit."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from likelihax.densities.labels import LabelFamily
from likelihax.engine.results.intervals import normal_quantile
from likelihax.frames.after.cases import Cases
from likelihax.frames.after.predictions import predictions
from likelihax.frames.after.residuals import Observed
from likelihax.frames.after.variations import Variations
from likelihax.frames.encoding import is_regression
from likelihax.frames.factors.reach import OWN_ROW
from likelihax.support.display import fit_plots
from likelihax.support.execution.control import on_host
from likelihax.support.extras import optional
from likelihax.support.inputs.settings import one_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from likelihax.frames.frame_fit import FrameFit

_POINTS, _MOST_GROUPS, _MOST_LEVELS = 101, 8, 60


def plot_residuals(fitted: "FrameFit", key: Any, axes: Any) -> tuple["Axes", "Axes"]:
    rows = Observed.of(fitted, "plot_residuals")
    family, kind = rows.family, "quantile" if rows.family.offers("tails") else "deviance"
    values = fitted.residuals(kind, key).to_numpy()
    centre: Any
    with on_host(float):
        if isinstance(family, LabelFamily):
            name, centre = "mean class, from 0", sum(code * own.value for code, own in enumerate(rows.parameters))
        elif family.offers("mean") and np.isfinite(centre := np.asarray(family.mean(*rows.parameters))).all():
            name = "probability" if family.has_trials else "mean"
        else:
            name, centre = next(iter(family.links)), rows.parameters[0].value
    return fit_plots.residuals(values, np.asarray(centre), f"{kind} residual", f"fitted {name}", axes)


def plot_effect(fitted: "FrameFit", column: str, of: str, level: float, parameter: Any, ax: Any) -> "Axes":
    design, grouping, kept = fitted._design, fitted._grouping, fitted._kept("plot_effect")
    variations = Variations(design, Cases.fitted(kept, design))
    one_of("column", column, variations.columns)
    if grouping is not None and len(grouping.keys) > _MOST_GROUPS:
        raise ValueError(f"{len(grouping.keys):,} groups are too many to draw. Take one, as fitted[label].")
    if design.absorbed:
        raise ValueError("A curve depends on the absorbed levels. Draw predict() along the column, for one of them.")
    if lags := [design.factors[code].name for code in design.inputs if design.factors[code].reach != OWN_ROW]:
        raise ValueError(f"The term {lags[0]} reads other rows, which a curve lacks. Add it to the frame as a column.")
    pandas, levels = optional("pandas"), variations.levels(column)
    values = variations.series(column).iloc[kept.rows.positions].dropna()
    if levels is not None and len(levels) > _MOST_LEVELS:
        raise ValueError(f"{len(levels):,} levels are too many to draw. Take some of them from effects().")
    if levels is None and values.dtype.kind not in "iuf":
        raise ValueError(f"{column!r} holds {values.dtype} values. Add a column of numbers, and fit that.")
    grid: Any = list(levels) if levels else np.linspace(values.min(), values.max(), _POINTS)
    if levels is None and values.dtype.kind in "iu" and not design.takes_any_number:
        grid = np.unique(np.round(grid))

    others = [name for name in design.scope.columns_in(*design.inputs) if name != column]
    held = {name: _typical(variations, name, kept.rows.positions, kept.weights) for name in others}
    if design.roles.trials and of != "mean":
        held[design.roles.trials] = np.quantile(kept.rows.data[1][1], 0.5, method="lower")
    if parameter is None and of == "mean" and is_regression(fitted._design.model):
        family = fitted._design.model._family
        parameter = None if family.offers("mean") else next(iter(family.links))
    curves = {}
    for key in [()] if grouping is None else grouping.keys:
        keys = {} if grouping is None else dict(zip(grouping.names, key, strict=True))
        frame = pandas.DataFrame({name: [own] * len(grid) for name, own in (held | keys).items()} | {column: grid})
        table = predictions(fitted, frame, of, level, parameter)[["estimate", "low", "high"]].to_numpy()
        by_class = table.reshape(len(grid), -1, 3).swapaxes(0, 1)
        for label, curve in zip([None] if len(by_class) == 1 else fitted.classes.tolist(), by_class, strict=True):  # type: ignore[union-attr]
            curves[", ".join(str(own) for own in (*key, label) if own is not None)] = curve
    title = "" if grouping is None else ", ".join(grouping.names)
    at = [f"{name} = {own:.4g}" if isinstance(own, float) else f"{name} = {own}" for name, own in held.items()]
    at += ["random effects = 0"] * (fitted._mixed is not None)
    rug = None if levels else values.to_numpy(float)
    return fit_plots.effect(
        grid, curves, rug, (column, f"{_subject(fitted, parameter or of)}, with {100 * level:g}% limits", title), at, ax
    )


def plot_random_effects(fitted: "FrameFit", group: str | None, level: float, axes: Any) -> list["Axes"]:
    if fitted._grouping is not None:
        raise ValueError("This draws one fit. Take a group's, as fitted[label].")
    table, z = fitted.random_effects(), normal_quantile(level)
    if group is not None:
        table = table[table["group"] == one_of("group", group, list(fitted.random_cov))]
    panels = {
        (f"{term} | {name}\nwith {100 * level:g}% limits"): (
            own.level.tolist(),
            own.estimate.to_numpy(),
            z * own.stderr.to_numpy(),
        )
        for (name, term), own in table.groupby(["group", "term"], sort=False)
    }
    return fit_plots.caterpillars(panels, axes)


def _subject(fitted: "FrameFit", what: str) -> str:
    name = re.sub(r"^censored\((\w+)\b.*", r"\1", fitted._design.response_name)
    if fitted.classes is None:
        return f"{what} of {name}"
    return f"probability of {name}" + f" = {fitted.classes[1]}" * is_regression(fitted._design.model)


def _typical(variations: Variations, column: str, rows: np.ndarray, weights: np.ndarray) -> Any:
    """The commonest category, or the median."""
    codes, values = optional("pandas").factorize(variations.series(column).iloc[rows], sort=True)
    totals = np.bincount(codes[codes >= 0], weights[codes >= 0])
    is_number = variations.levels(column) is None
    return values.tolist()[np.searchsorted(np.cumsum(totals), totals.sum() / 2) if is_number else np.argmax(totals)]
