"""Rows that belong to groups, for a likelihood with a term for each group."""

from typing import Any

import numpy as np

from likelihax.support.inputs.alignment import aligned, require_one_order
from likelihax.support.inputs.arrays import as_data, owned
from likelihax.support.inputs.frames import categorise, warn_of_spellings
from likelihax.support.inputs.labels import as_labels
from likelihax.support.trees import Tree, arrays_of, is_traced, node, replaced, static

# The fields of `Grouped`. The paths of `over=` omit `ROWS`, and a batch shares `OF_GROUPS` unless they have its axis.
ROWS, OF_GROUPS = "_rows", ("_codes", "_counts")


@node
class Grouped:
    """Rows of data and the group of each, as `grouped` returns them."""

    _rows: Tree
    _codes: Any
    _counts: Any  # 0 for a row that only fills a batch
    n_groups: int = static()

    @property
    def labels(self) -> tuple[Any, ...] | None:
        """The groups' labels, sorted as the terms and the modes are. They do not pass through `jit`."""
        return vars(self).get("_labels")


def grouped(data: Any, labels: Any) -> Grouped:
    """The data of a `marginal` likelihood, with a label for each row. The groups may be of any sizes, in any order.

    A batch may share the labels, as in `over="data[1]"`; and `pad` stacks data sets that have their own.

    Args:
        data: An array, a frame, or a pytree of arrays, with a row for each label.
        labels: The group of each row, as numbers or text. There must be at least two groups.

    >>> lhx.grouped([1.5, 0.2, 0.7], ["oak", "ash", "oak"]).labels
    ('ash', 'oak')
    """
    if is_traced(labels):
        raise ValueError("grouped needs concrete labels. Call it outside jit or vmap, and pass in what it returns.")
    require_one_order(data)
    labels = aligned(data, labels, "labels")
    cells = as_labels(labels)
    rows = owned(as_data(data))
    if cells.ndim != 1 or not any(len(cells) in leaf.shape for leaf in arrays_of(rows)):
        shapes = [leaf.shape for leaf in arrays_of(rows)]
        raise ValueError(f"labels has shape {cells.shape}, but the data have {shapes}. Give each row one label.")
    codes, levels = categorise(cells.tolist(), "labels")
    if np.isnan(codes).any():
        raise ValueError(f"labels has a missing value at row {np.argmax(np.isnan(codes))}. Give that row a group.")
    if len(levels or ()) < 2:
        raise ValueError("labels holds a single group, which cannot show how groups vary. There must be at least two.")
    warn_of_spellings("labels", levels)
    return replaced(Grouped(rows, codes.astype(int), np.ones(len(codes), bool), len(levels or ())), _labels=levels)
