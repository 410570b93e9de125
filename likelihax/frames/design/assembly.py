"""From a design's rows to the data and weights that the engine takes."""

from typing import Any

import numpy as np

from likelihax.frames.design.absorbed import factors_of
from likelihax.frames.design.design import Design, DesignRows
from likelihax.frames.design.groups import Grouping
from likelihax.frames.design.random_terms import effects_of
from likelihax.support.trees import Tree


def assembled(design: Design, rows: DesignRows, grouping: Grouping | None, ranks: Any = None) -> tuple[Tree, Any]:
    """The data and weights for the engine: padded into a batch under `by`, and with any random or absorbed factors.

    A mixed model has a term for each block of rows, so its weights are for those blocks. `ranks` are those of the
    absorbed factors, if an earlier fit has found them.
    """
    rows = rows.with_weight() if design.groupings else rows
    data, weights = (rows.data, rows.weights) if grouping is None else grouping.pad(rows)
    if not design.groupings:
        return data, weights
    members = members_of(rows, grouping)
    slots = None if grouping is None else grouping.padded_rows(members)
    if design.absorbed:
        return (*data, factors_of(rows, members, slots, ranks)), weights
    effects = effects_of(design.randoms, rows.random, rows.counts, slots)
    return (*data, effects), None if grouping is None else np.asarray(effects.sizes > 0, float)


def members_of(rows: DesignRows, grouping: Grouping | None) -> np.ndarray:
    """Each row's group; 0 without `by`."""
    return np.zeros(len(rows.positions), int) if grouping is None else grouping.members(rows.keys)
