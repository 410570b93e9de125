"""Plots of plain arrays, and the helpers that all plots share. Users' text is never typeset as mathematics."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from likelihax.support.extras import optional

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_COEFFICIENTS = 100
_MOST_WRITTEN = 10  # A larger correlation matrix has no room for its numbers.
_DARK_CELL = 0.6  # A stronger correlation has its number in white.
_LEAST_VISIBLE = 1 / 25  # An interval that is a smaller share of the axis hides behind its own point.
_MARKERS = "osD^vP*X<>h"
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def axes_or_new(ax: "Axes | None", height: float = 4.2) -> "Axes":
    return optional("matplotlib.pyplot").subplots(figsize=(6.4, height), layout="constrained")[1] if ax is None else ax


def labelled(ax: "Axes", x: str, y: str) -> "Axes":
    ax.set_xlabel(x, **PLAIN)
    ax.set_ylabel(y, **PLAIN)
    return ax


def legend(ax: "Axes", handles: Sequence[Any], names: Sequence[str], **options: Any) -> None:
    # Set afterwards, because a legend hides a name that starts with an underscore.
    legend = ax.legend(handles, ["name"] * len(names), fontsize="small", **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **PLAIN)


def style(number: int) -> dict[str, Any]:
    """The colour and marker of the series with this number."""
    return {"color": f"C{number}", "marker": _MARKERS[number % len(_MARKERS)]}


def coefficients(table: Mapping[str, np.ndarray], level: float, status: str, ax: "Axes | None") -> "Axes":
    """Plot each estimate with its Wald limits: on one axis, or each on its own scale if some would be too narrow."""
    names, estimate, flagged = table["name"], table["estimate"], table["flagged"]
    if len(names) > MOST_COEFFICIENTS:
        raise ValueError(
            f"{len(names):,} entries are too many to draw (the limit is {MOST_COEFFICIENTS}). "
            'Choose some, as in plot("coef[:20]").'
        )
    ax, rows = axes_or_new(ax, 1.2 + 0.34 * len(names)), np.arange(len(names))
    low, high = table["low"], table["high"]
    widths = (high - low)[(high > low) & np.isfinite(high - low)]
    values = np.concatenate([[0], estimate, low, high])
    is_shared = not len(widths) or widths.min() >= _LEAST_VISIBLE * np.ptp(values[np.isfinite(values)])
    if is_shared:
        ax.axvline(0, color="0.7", linewidth=0.8)
    else:
        estimate, low, high = _on_own_scales(ax, estimate, low, high)
    ax.hlines(rows, low, high, color="C0")
    ax.plot(estimate[~flagged], rows[~flagged], "o", color="C0")
    crosses = ax.plot(estimate[flagged], rows[flagged], "x", color="C3")
    if flagged.any():
        legend(ax, crosses, ["flagged"])
    if status != "CONVERGED":
        ax.set_title(status)
    ax.set_yticks(rows, names.tolist(), **PLAIN)
    ax.set_ylim(len(names) - 0.5, -0.7)
    return labelled(
        ax, f"estimate, with {100 * level:g}% Wald limits" + ", each on its own scale" * (not is_shared), ""
    )


def _on_own_scales(ax: "Axes", estimate: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The estimate and limits, rescaled so that each interval runs from −1 to 1.

    It also writes their true values on the plot, and marks 0 where an interval holds it.
    """
    has_limits = (high > low) & np.isfinite(high - low)
    centres, units = np.where(has_limits, (low + high) / 2, estimate), np.where(has_limits, (high - low) / 2, np.nan)
    with np.errstate(all="ignore"):
        digits = np.nan_to_num(np.ceil(np.log10(np.maximum(np.abs(centres) / units, 1))) + 2, nan=4).clip(3, 15)
    places, zeros = (np.array([estimate, low, high]) - centres) / units, -centres / units
    places[0] = np.nan_to_num(places[0])
    small: dict[str, Any] = {"fontsize": "small", "textcoords": "offset points"}
    for row, count in enumerate(digits.astype(int)):
        ax.annotate(f"{estimate[row]:.{count}g}", (places[0, row], row), (0, 5), ha="center", **small)
        for end, value, side in ((-1, low[row], "right"), (1, high[row], "left")) * bool(has_limits[row]):
            ax.annotate(f"{value:.{count}g}", (end, row), (4 * end, 0), ha=side, va="center", **small)
    near = np.flatnonzero(np.abs(zeros) <= 1)
    ax.vlines(zeros[near], near - 0.2, near + 0.2, color="0.5", linewidth=1)
    ax.set(xlim=(-1.6, 1.6), xticks=[])
    return places


def correlations(matrix: np.ndarray, names: Sequence[str], ax: "Axes | None") -> "Axes":
    """Plot the correlations of the estimates as a heat map. An entry without a standard error stays grey."""
    if len(names) > MOST_COEFFICIENTS:
        raise ValueError(
            f"{len(names):,} entries are too many to draw (the limit is {MOST_COEFFICIENTS}). "
            'Choose some, as in plot_correlations("coef[:20]").'
        )
    ax, places = axes_or_new(ax, 5.2), np.arange(len(names))
    colours = optional("matplotlib").colormaps["RdBu_r"].with_extremes(bad="0.8")
    ax.figure.colorbar(ax.imshow(matrix, colours, vmin=-1, vmax=1), ax=ax, label="correlation of the estimates")
    size = "medium" if len(names) <= _MOST_WRITTEN else max(4, min(8, 250 // len(names)))
    ax.set_xticks(places, names, rotation=90, fontsize=size, **PLAIN)
    ax.set_yticks(places, names, fontsize=size, **PLAIN)
    for (row, column), value in np.ndenumerate(matrix) if len(names) <= _MOST_WRITTEN else ():
        text, colour = "" if np.isnan(value) else f"{value:.2f}", "white" if abs(value) > _DARK_CELL else "0.1"
        ax.text(column, row, text, ha="center", va="center", fontsize="small", color=colour)
    return ax


def profile(
    values: np.ndarray, deviances: np.ndarray, limits: np.ndarray, cutoff: float, name: str, level: float, ax: Any
) -> "Axes":
    """Plot a profile's deviance, with the cutoff and the confidence limits at which the two cross."""
    ax, found = axes_or_new(ax), np.isfinite(values + deviances)
    ax.plot(values[found], deviances[found], color="C0", marker=".")
    line = ax.axhline(cutoff, color="0.4", linestyle="--", linewidth=1)
    ax.vlines(limits[np.isfinite(limits)], 0, cutoff, color="0.4", linestyle=":", linewidth=1)
    legend(ax, [line], [f"{100 * level:g}% limits: {limits[0]:.4g} to {limits[1]:.4g}"])
    ax.set_ylim(bottom=-0.03 * cutoff)
    return labelled(ax, name, "2 × the fall in log-likelihood")


def regions(
    axes: Sequence[np.ndarray],
    decisions: np.ndarray,
    rows: tuple[np.ndarray, np.ndarray | None],
    names: Sequence[str],
    classes: Sequence[str],
    ax: "Axes | None",
) -> "Axes":
    """Plot a classifier's decisions on a grid, under the rows. Where the decision is −1, the page stays blank."""
    ax, (X, y), handles = axes_or_new(ax), rows, []
    for code in range(len(classes)):
        ax.contourf(*axes, decisions == code, levels=[0.5, 1.5], colors=[f"C{code}"], alpha=0.2)
        members = X[:0] if y is None else X[y == code]
        handles.append(ax.scatter(members[:, 0], members[:, 1], s=14, linewidths=0, **style(code)))
    if y is None:
        ax.scatter(X[:, 0], X[:, 1], s=8, color="0.3", linewidths=0)
    ax.set(xlim=axes[0][[0, -1]], ylim=axes[1][[0, -1]])
    legend(ax, handles, classes)
    return labelled(ax, *names)


def densities(
    grid: np.ndarray,
    joint: np.ndarray,
    posterior: np.ndarray,
    name: str,
    classes: Sequence[str],
    discrete: bool,
    ax: Any,
) -> "Axes":
    """Plot each class's posterior along one input, over its joint density, which a second axis reads."""
    ax, scale = axes_or_new(ax), 0.45 / np.max(joint, where=np.isfinite(joint), initial=np.finfo(float).tiny)
    handles, names = [], []
    for code, label in enumerate(classes):
        shape = {"step": "mid"} if discrete else {}
        handles.append(ax.fill_between(grid, scale * joint[:, code], color=f"C{code}", alpha=0.3, linewidth=0, **shape))
        names.append(f"p(x, {label})")
        if code or len(classes) > 2:
            handles += ax.plot(grid, posterior[:, code], color=f"C{code}", marker="." if discrete else "")
            names.append(f"p({label} | x)")
    ax.set_ylim(0, 1.03)
    ax.margins(x=0)
    ax.secondary_yaxis("right", functions=(lambda p: p / scale, lambda d: d * scale)).set_ylabel("prior × density")
    legend(ax, handles, names)
    return labelled(ax, name, "posterior probability")
