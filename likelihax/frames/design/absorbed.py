"""The factors after a formula's bar: the data that they make, and the rows that they fit perfectly."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from likelihax.linalg.blocks import Codes
from likelihax.linalg.crossed import rank
from likelihax.models.regression.absorbed import AbsorbedFactors
from likelihax.support.execution.control import on_host
from likelihax.support.inputs.frames import numbered

if TYPE_CHECKING:
    from likelihax.frames.design.design import DesignRows

# An infinite effect is held as a huge one, so that the first to be found outweighs all that are found after it.
INFINITE, _FIRST_INFINITY = 1e6, 1e30


class SetAside(NamedTuple):
    """The rows of levels whose effects are infinite."""

    n_rows: int
    cells: list[np.ndarray]  # for each factor, (n_rows, 1 + keys): each row's group of `by`, and its codes
    limits: list[np.ndarray]  # each row's infinite effect in that factor, or 0


def set_aside(model: Any, rows: "DesignRows", members: np.ndarray) -> tuple["DesignRows", SetAside]:
    """The rows to fit, and those set aside because their level's effect is infinite, as where all its counts are 0.

    A level's effect is finite only if some row's likelihood falls as it rises, and some row's as it sinks. Setting one
    level's rows aside may free a level of another factor, so the search repeats until no row is lost.
    """
    with on_host(float):
        resists = model._losing_rows(model._rows(rows.data))
    cells = [np.column_stack([members, codes]) for codes in rows.absorbed]
    levels, limits = list(map(numbered, cells)), [np.zeros(len(members)) for _ in cells]
    kept, infinity, n_kept = np.ones(len(members), bool), _FIRST_INFINITY, None
    while n_kept != (n_kept := kept.sum()):
        for level, limit in zip(levels, limits, strict=True):
            has_rows, resists_rise, resists_fall = (np.bincount(level, kept & mask) > 0 for mask in (True, *resists))
            if (is_free := has_rows & ~(resists_rise & resists_fall)).any():
                limit += (infinity * is_free * (1.0 * resists_fall - resists_rise))[level]
                kept, infinity = kept & ~is_free[level], max(infinity / 2, 2 * INFINITE)
    if not np.bincount(members, kept).all():
        raise ValueError(
            f"The absorbed levels fit every row perfectly{' in some group' * bool(members.any())}, so none is left to "
            "estimate from. Absorb a coarser factor."
        )
    aside = SetAside(int(np.sum(~kept)), [part[~kept] for part in cells], [part[~kept] for part in limits])
    return rows.take(np.flatnonzero(kept)) if aside.n_rows else rows, aside


def factors_of(rows: "DesignRows", members: np.ndarray, slots: Any = None, ranks: Any = None) -> AbsorbedFactors:
    """The absorbed factors as the model takes them, with the one of most levels first.

    For a batch, `slots` is from `Grouping.padded_rows`. `ranks`, the parameters that the levels count as in each
    fit, are computed unless given.
    """
    taken, is_real = (np.arange(len(members)), True) if slots is None else slots
    factors = []
    for codes in rows.absorbed:
        levels = numbered(np.column_stack([members, codes]))[taken]
        levels -= levels.min(axis=-1, keepdims=True)
        factors.append(Codes(levels, int(levels.max()) + 1))
    factors.sort(key=lambda factor: -factor.width)
    if ranks is None:
        ranks = [rank([factor.levels[member] for factor in factors]) for member in np.ndindex(taken.shape[:-1])]
    return AbsorbedFactors(tuple(factors), rows.counts[taken] * is_real, np.reshape(ranks, taken.shape[:-1]))
