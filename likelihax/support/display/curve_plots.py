"""Learning curves and reliability diagrams, from plain arrays."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from likelihax.support.display.plots import PLAIN, axes_or_new, labelled, legend, style
from likelihax.support.extras import optional

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BANDS = 4  # With more models than this, their interquartile bands are left out.
_LEGEND_BELOW: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16), "ncols": 2, "frameon": False}


def learning_curves(
    sizes: np.ndarray,
    losses: Mapping[str, np.ndarray],
    failures: Mapping[str, np.ndarray],
    baseline: float,
    label: str,
    ax: "Axes | None",
) -> "Axes":
    """Plot each model's mean loss against the number of training rows, with crosses above where fits failed.

    A model's losses are (size, split), and its failures are a count at each size. One with no losses has no curve.
    """
    ax, lines, crosses = axes_or_new(ax, 4.8), {}, dict[str, Any]()
    for number, (name, given) in enumerate(losses.items()):
        values, has_any = np.ma.masked_invalid(given), ~np.isnan(given).all(axis=1)
        if has_any.any():
            (lines[name],) = ax.plot(
                sizes, values.mean(axis=1).filled(np.nan), markersize=4, label=name, **style(number)
            )
            if len(losses) <= _MOST_BANDS:
                quartiles = np.nanquantile(given[has_any], [0.25, 0.75], axis=1)
                ax.fill_between(sizes[has_any], *quartiles, color=f"C{number}", alpha=0.12, linewidth=0)
        if (failed := failures[name] > 0).any():
            heights = np.full(failed.sum(), 1.03 + 0.04 * len(crosses))
            options: Any = {
                "transform": ax.get_xaxis_transform(),
                "clip_on": False,
                "color": f"C{number}",
                "marker": "x",
            }
            crosses[f"{name}: {failures[name].sum():,} failed, left out"] = ax.scatter(
                sizes[failed], heights, s=20, **options
            )
    mark, note = _mark_baseline(ax, baseline)
    _set_size_axis(ax, sizes)
    legend(ax, [*lines.values(), mark, *crosses.values()], [*lines, note, *crosses], **_LEGEND_BELOW)
    return labelled(ax, "training rows", label)


def _set_size_axis(ax: "Axes", sizes: np.ndarray) -> None:
    """Make the x axis logarithmic, with fewer ticks in each decade the wider the range of sizes is."""
    ticker = optional("matplotlib.ticker")
    ax.set_xscale("log")
    span = sizes[-1] / sizes[0]
    ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1,) if span > 1000 else (1, 3) if span > 50 else (1, 2, 5)))
    if span < 5:
        ax.set_xticks(sizes)
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.xaxis.set_minor_formatter(ticker.NullFormatter())
    ax.set_xlim(sizes[0] / (room := max(span, 2) ** 0.04), sizes[-1] * room)


def _mark_baseline(ax: "Axes", baseline: float) -> tuple[Any, str]:
    """Draw the baseline, and return its legend handle and text. One far from the curves is only named."""
    (low, high), text = ax.get_ylim(), f"majority class: {baseline:.3g}"
    if not 1.5 * low - high / 2 < baseline < 1.5 * high - low / 2:
        return optional("matplotlib.lines").Line2D([], [], linestyle=""), f"{text}, off the scale"
    ax.set_ylim(min(low, baseline - (high - low) / 20), max(high, baseline + (high - low) / 20))
    return ax.hlines(baseline, 0, 1, transform=ax.get_yaxis_transform(), color="0.5", linestyle="--", linewidth=1), text


def reliability(points: Mapping[str, np.ndarray], level: float, title: str, ax: "Axes | None") -> "Axes":
    """Plot a reliability diagram. Each model has (4, bins): the confidence, the accuracy, and its two limits."""
    ax, lines = axes_or_new(ax, 5.2), {}
    for number, (name, (confidence, share, low, high)) in enumerate(points.items()):
        if len(share):
            (lines[name],) = ax.plot(confidence, share, markersize=4, **style(number))
            ax.vlines(confidence, low, high, color=f"C{number}", alpha=0.5)
    least = min((part[0].min() for part in points.values() if part.size), default=0)
    (diagonal,) = ax.plot([least, 1], [least, 1], color="0.5", linestyle="--", linewidth=1, zorder=0)
    legend(ax, [*lines.values(), diagonal], [*lines, "calibrated"], **_LEGEND_BELOW)
    ax.set_title(title, fontsize="small", **PLAIN)
    return labelled(ax, "probability of the top label", f"share that is right, with {100 * level:g}% limits")
