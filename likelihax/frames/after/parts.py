"""A fit with `by=` in parts, each of groups of like sizes, so that none is filled to the rows of a far larger one."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from likelihax.engine.results.assembly import merged
from likelihax.frames.record import FitRecord


def parts_of(fitted: FitRecord, caller: str) -> Iterator[tuple[np.ndarray, FitRecord]]:
    """With the positions of their groups."""
    kept, grouping = fitted._kept(caller), fitted._grouping
    classes = [np.zeros(1, int)] if grouping is None else kept.size_classes(fitted._design, grouping)
    if grouping is None or len(classes) == 1:
        yield classes[0], fitted
        return
    for chosen in classes:
        own: Any = {"result": fitted.result[chosen], "_grouping": grouping.part(chosen), "_aliases": None}
        own["_observed"] = None
        yield chosen, dataclasses.replace(fitted, _snapshot=kept.of_members(chosen), **own)


def in_parts(fitted: FitRecord, caller: str, function: Callable[[FitRecord], Any]) -> Any:
    """`function(fitted)`, for one whose arrays all have the groups' axis."""
    return merged([(chosen, function(part)) for chosen, part in parts_of(fitted, caller)])
