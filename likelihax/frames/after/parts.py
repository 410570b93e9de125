"""Split a fit with `by=` into batches of groups of similar size, so that none is padded to a far larger one."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from likelihax.engine.results.assembly import merged
from likelihax.frames.record import FitRecord


def parts_of(fitted: FitRecord, caller: str) -> Iterator[tuple[np.ndarray, FitRecord]]:
    """Each part's positions among the groups, and its record. A fit without `by` is one part."""
    kept, grouping = fitted._kept(caller), fitted._grouping
    classes = [np.zeros(1, int)] if grouping is None else kept.size_classes(fitted._design, grouping)
    if grouping is None or len(classes) == 1:
        yield classes[0], fitted
        return
    for chosen in classes:
        part = dataclasses.replace(
            fitted,
            result=fitted.result[chosen],
            _grouping=grouping.part(chosen),
            _snapshot=kept.of_members(chosen),
            _aliases=None,
            _observed=None,
        )
        yield chosen, part


def in_parts(fitted: FitRecord, caller: str, function: Callable[[FitRecord], Any]) -> Any:
    """`function(fitted)`, computed a part at a time. Every array that it returns must have the groups' axis."""
    return merged([(chosen, function(part)) for chosen, part in parts_of(fitted, caller)])
