"""Pictures of a regression, from plain arrays."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from likelihax.support.display.plots import PLAIN, axes_or_new, labelled, legend
from likelihax.support.extras import optional

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 5000  # in a Q–Q plot
_BINS, _LEAST_IN_A_BIN = 12, 15  # for the mean residuals
_MOST_NAMED = 40  # levels in a caterpillar plot
_MOST_TICK_CHARACTERS = 60  # that fit side by side under an axis


def residuals(values: np.ndarray, fitted: np.ndarray, name: str, fitted_name: str, axes: Any) -> tuple["Axes", "Axes"]:
    """Plot the residuals twice: as a normal Q–Q plot with a pointwise band, and against the fitted values."""
    if axes is None:
        axes = optional("matplotlib.pyplot").subplots(1, 2, figsize=(9, 4), layout="constrained")[1]
    if np.shape(axes) != (2,):
        raise ValueError("axes must be a pair, as from plt.subplots(1, 2).")
    (left, right), shown = axes, np.isfinite(values + fitted)
    values, fitted, count = values[shown], fitted[shown], int(shown.sum())
    ranks = np.arange(1, count + 1)
    if count > _MOST_POINTS:  # Evenly in the normal score, so that both tails keep every point.
        scores = np.linspace(-1, 1, _MOST_POINTS) * scipy.special.ndtri(0.5 / count)
        ranks = np.unique(np.clip(np.ceil(count * scipy.special.ndtr(scores)), 1, count)).astype(int)
    expected = scipy.special.ndtri((ranks - 0.5) / count)
    band = scipy.special.ndtri(scipy.special.betaincinv(ranks, count + 1 - ranks, [[0.025], [0.975]]))
    left.fill_between(expected, *band, color="0.88", linewidth=0)
    left.scatter(expected, np.sort(values)[ranks - 1], s=10, color="C0", linewidths=0, zorder=3)
    left.axline((0, 0), slope=1, color="0.5", linewidth=0.8)
    if n_hidden := len(shown) - count:
        left.set_title(f"{n_hidden:,} residuals are not finite, and not shown", fontsize="small")

    opacity = float(np.clip(20 / np.sqrt(max(count, 1)), 0.03, 0.8))
    right.scatter(fitted, values, s=10, color="C0", linewidths=0, alpha=opacity, rasterized=count > _MOST_POINTS)
    right.axhline(0, color="0.5", linewidth=0.8)
    if (n_bins := min(_BINS, count // _LEAST_IN_A_BIN)) > 1:
        bins = np.searchsorted(np.unique(np.quantile(fitted, np.arange(1, n_bins) / n_bins)), fitted)
        sizes = np.bincount(bins)
        means = [np.bincount(bins, coordinate)[sizes > 0] / sizes[sizes > 0] for coordinate in (fitted, values)]
        legend(right, right.plot(*means, color="C3", marker="."), ["mean in bins"])
    return labelled(left, "normal quantile, with a 95% band at each", name), labelled(right, fitted_name, name)


def effect(
    grid: Any,
    curves: Mapping[str, np.ndarray],
    rug: np.ndarray | None,
    names: tuple[str, str, str],  # of the axes, and of the legend
    held: Sequence[str],
    ax: "Axes | None",
    is_stepped: bool = False,
) -> "Axes":
    """Plot predictions against one input, with the others `held`.

    Each curve is (points, 3): the estimate and its limits. Without a rug of values, the grid holds categories.
    """
    ax, handles = axes_or_new(ax), []
    for number, (estimate, low, high) in enumerate(curve.T for curve in curves.values()):
        if rug is None:
            places = np.arange(len(grid)) + 0.6 * (number + 0.5) / len(curves) - 0.3
            handles += ax.plot(places, estimate, "o", color=f"C{number}")
            ax.vlines(places, low, high, color=f"C{number}")
        else:
            handles += ax.plot(grid, estimate, color=f"C{number}", drawstyle="steps-post" if is_stepped else "default")
            ax.fill_between(
                grid, low, high, color=f"C{number}", alpha=0.2, linewidth=0, step="post" if is_stepped else None
            )
    if rug is None:
        texts = list(map(str, grid))
        ax.set_xticks(
            range(len(grid)), texts, rotation=90 * (len(texts) * max(map(len, texts)) > _MOST_TICK_CHARACTERS), **PLAIN
        )
        ax.set_xlim(-0.5, len(grid) - 0.5)
    elif len(rug):
        marks = np.unique(np.quantile(rug, np.linspace(0, 1, 500), method="nearest"))
        ax.vlines(marks, 0, 0.025, transform=ax.get_xaxis_transform(), color="0.4", linewidth=0.5)
    if len(curves) > 1:
        legend(ax, handles, [f"{names[2]}: {label}" if names[2] else label for label in curves])
    if held:
        ax.set_title(textwrap.fill(f"at {', '.join(held)}", 90, max_lines=3), fontsize="small", **PLAIN)
    return labelled(ax, *names[:2])


def caterpillars(panels: Mapping[str, tuple[list[Any], np.ndarray, np.ndarray]], axes: Any) -> list["Axes"]:
    """Plot each factor's random effects in order. A panel has its levels, their modes, and the margins of error."""
    if axes is None:
        height = 1.5 + 0.17 * min(max(len(panel[0]) for panel in panels.values()), _MOST_NAMED)
        size = 0.5 + 3.6 * len(panels), height
        axes = optional("matplotlib.pyplot").subplots(1, len(panels), figsize=size, layout="constrained")[1]
    if np.size(axes) != len(panels):
        raise ValueError(f"axes must hold one for each of the {len(panels)} panels. Or choose fewer, with group=.")
    for ax, (name, (levels, modes, margins)) in zip(np.ravel(axes), panels.items(), strict=True):
        order, places, are_few = np.argsort(modes), np.arange(len(modes)), len(modes) <= _MOST_NAMED
        ax.axvline(0, color="0.5", linewidth=0.8)
        ends = (modes - margins)[order], (modes + margins)[order]
        ax.hlines(places, *ends, color="C0", linewidth=1.2 if are_few else 0.4, alpha=1 if are_few else 0.4)
        ax.scatter(
            modes[order], places, s=16 if are_few else 3, color="C0" if are_few else "0.1", linewidths=0, zorder=3
        )
        ticks = [str(levels[position]) for position in order] if are_few else []
        ax.set_yticks(places[: len(ticks)], ticks, fontsize="small", **PLAIN)
        labelled(ax, name, "" if are_few else f"{len(modes):,} levels, in order")
    return list(np.ravel(axes))
