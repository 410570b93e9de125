"""Pictures of confidence regions and of simulations, from plain arrays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from likelihax.support.display.plots import PLAIN, axes_or_new, labelled, legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PULLS = 10  # histograms in one plot
_WIDEST_PULL = 5


def regions(curves: Sequence[Any], levels: Sequence[float], estimate: Any, names: Sequence[str], ax: Any) -> "Axes":
    """Plot the boundary of a confidence region at each level, and the estimate."""
    ax, handles = axes_or_new(ax), []
    for rank, curve in zip(np.argsort(np.argsort(levels)), curves, strict=True):
        if np.isfinite(curve).all():
            ax.fill(*curve.T, color="C0", alpha=0.15, linewidth=0)
        handles += ax.plot(*curve.T, color="C0", linestyle=("-", "--", ":", "-.")[rank % 4])
    handles += ax.plot(*estimate, "+", color="0.1", markersize=9)
    legend(ax, handles, [*(f"{100 * level:g}%" for level in levels), "estimate"])
    return labelled(ax, *names)


def tail(simulated: np.ndarray, observed: float, pvalue: float, null: str, ax: "Axes | None") -> "Axes":
    """Plot the survival function of the simulated likelihood-ratio statistics, and mark the observed one."""
    ax, ordered = axes_or_new(ax), np.sort(simulated[~np.isnan(simulated)])
    (steps,) = ax.step(
        ordered, np.arange(len(simulated), len(simulated) - len(ordered), -1) / len(simulated), color="C0"
    )
    mark, failed = ax.axvline(observed, color="C3"), len(simulated) - len(ordered)
    ax.set_yscale("log")
    simulation = f"simulated with {null}" + f"; {failed:,} failed" * bool(failed)
    legend(ax, [steps, mark], [simulation, f"observed: p = {pvalue:.2g}"], loc="lower left")
    return labelled(ax, "2 × the log of the likelihood ratio", "share that are at least as large")


def scan(
    values: np.ndarray, pvalues: np.ndarray, limits: np.ndarray, level: float, name: str, is_cls: bool, ax: Any
) -> "Axes":
    """Plot the p-value of each tested value of a parameter, with the limits at which it crosses 1 − level."""
    ax = axes_or_new(ax)
    ax.plot(values, pvalues, color="C0", marker=".")
    line = ax.axhline(1 - level, color="0.4", linestyle="--", linewidth=1)
    ax.vlines(limits[np.isfinite(limits)], 0, 1 - level, color="0.4", linestyle=":", linewidth=1)
    legend(ax, [line], [f"{100 * level:g}% limits: {limits[0]:.3g} to {limits[1]:.3g}"])
    ax.set_ylim(bottom=0)
    return labelled(ax, name, "CLs" if is_cls else "p-value")


def pulls(values: np.ndarray, names: Sequence[str], ax: "Axes | None") -> "Axes":
    """Plot a histogram of each column of pulls over the standard normal. The outer bins hold all beyond them."""
    ax, edges, texts = axes_or_new(ax), np.linspace(-_WIDEST_PULL, _WIDEST_PULL, 41), []
    handles: list[Any] = []
    for number, (name, column) in enumerate(zip(names[:_MOST_PULLS], values.T, strict=False)):
        known = column[np.isfinite(column)]
        counts = np.histogram(np.clip(known, edges[0], edges[-1]), edges)[0]
        handles.append(ax.stairs(counts / max(len(known), 1) / (edges[1] - edges[0]), edges, color=f"C{number}"))
        figures = f"mean {known.mean():.2f}, sd {known.std():.2f}" if len(known) else "no errors"
        texts.append(
            f"{name}: {figures}" + f"\n({len(column) - len(known):,} have no pull)" * (0 < len(known) < len(column))
        )
    grid = np.linspace(edges[0], edges[-1], 201)
    handles += ax.plot(grid, np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), color="0.2", linestyle="--", linewidth=1)
    legend(ax, handles, [*texts, "standard normal"])
    if len(names) > _MOST_PULLS:
        ax.set_title(f"The first {_MOST_PULLS} of {len(names):,} entries", fontsize="small", **PLAIN)
    return labelled(ax, "pull: (estimate − truth) / standard error", "density")
