"""The user's classes and columns in the names of a fit's entries."""

import itertools
from typing import Any

import numpy as np

from likelihax.engine.results.fit import Fit
from likelihax.models.generative.base import Generative
from likelihax.models.generative.wrapper import Wrapper
from likelihax.models.linear.softmax import Softmax
from likelihax.models.regression.ordinal import Ordinal
from likelihax.support.trees import replaced


def with_class_names(result: Fit, model: Any, classes: np.ndarray) -> Fit:
    """In these models a first axis runs over the classes, unless it already has the columns' names."""
    if isinstance(model, Ordinal):
        return with_names(
            result, {"thresholds": [f"{low}|{high}" for low, high in itertools.pairwise(classes.tolist())]}
        )
    if not isinstance(model, Softmax | Generative | Wrapper):
        return result
    layout = result._labels.layout
    names = {
        leaf.path: [classes.tolist(), *leaf.labels[1:]]
        for leaf in layout.leaves
        if leaf.shape[:1] == classes.shape and leaf.labels[0] is None
    }
    return with_names(result, names)


def with_column_names(result: Fit, columns: tuple[str, ...]) -> Fit:
    """For a hand-written likelihood whose parameters are one vector, with an entry for each column."""
    (leaf,) = result._labels.layout.leaves
    return (
        with_names(result, {leaf.path: columns}) if (leaf.shape, leaf.labels) == ((len(columns),), (None,)) else result
    )


def with_names(result: Fit, names: dict[str, Any]) -> Fit:
    return replaced(result, _labels=replaced(result._labels, layout=result._labels.layout.labelled(names)))
