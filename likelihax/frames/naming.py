"""Put the user's class labels and column names into the names of a fit's entries."""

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
    """The fit with the class labels on each parameter's class axis, or on an ordinal model's thresholds.

    The class axis is the first, if it has a place for each class and no names yet.
    """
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
    """The fit with its entries named after the columns, if its one parameter is a vector with an entry for each."""
    (leaf,) = result._labels.layout.leaves
    return (
        with_names(result, {leaf.path: columns}) if (leaf.shape, leaf.labels) == ((len(columns),), (None,)) else result
    )


def with_names(result: Fit, names: dict[str, Any]) -> Fit:
    """The fit with these labels on its parameters' axes, by each parameter's path."""
    return replaced(result, _labels=replaced(result._labels, layout=result._labels.layout.labelled(names)))
