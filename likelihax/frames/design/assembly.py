"""From a design's rows to the data and weights that the engine takes."""

import numpy as np

from likelihax.frames.design.design import Design, Rows
from likelihax.frames.design.groups import Grouping
from likelihax.frames.design.random_terms import effects_of
from likelihax.support.trees import Tree


def assembled(design: Design, rows: Rows, grouping: Grouping | None) -> tuple[Tree, np.ndarray | None]:
    """A mixed model has a term for each block of rows, so those are what its weights are of."""
    if not design.randoms:
        return (rows.data, rows.weights) if grouping is None else grouping.pad(rows)
    rows = rows.with_weight()
    weights = np.ones(len(rows.positions)) if rows.weights is None else rows.weights
    if grouping is None:
        return (*rows.data, effects_of(design.randoms, rows.random, weights)), None
    data = grouping.pad(rows)[0]
    effects = effects_of(design.randoms, rows.random, weights, grouping.slots(grouping.members(rows.keys)))
    return (*data, effects), np.asarray(effects.sizes > 0, float)
