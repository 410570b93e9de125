"""Weights that do not count rows, in the form that the engine takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from likelihax.densities.family import MeanFamily
from likelihax.frames.encoding import is_regression
from likelihax.models.regression.data import parts
from likelihax.support.inputs.frames import Column, numbered
from likelihax.support.trees import Tree


def with_mean_one(weights: np.ndarray, keys: Mapping[str, Column]) -> np.ndarray:
    """Sampling weights that add up to the number of rows in each group of `by`, so a common factor changes nothing."""
    groups = numbered(np.column_stack([0 * weights, *(column.values for column in keys.values())]).astype(np.int64))
    return weights * (np.bincount(groups, weights > 0) / np.bincount(groups, weights))[groups]


def with_precisions(model: Any, data: Tree, weights: np.ndarray) -> Tree:
    """The data, with an offset that divides each row's dispersion by its weight."""
    family = model._base_family if is_regression(model) else None
    if not isinstance(family, MeanFamily) or list(model._links.values())[1:] != ["log"]:
        raise ValueError(
            'weight_kind="precision" divides a dispersion, so it needs a Gaussian, gamma, inverse Gaussian or negative '
            'binomial regression. Use "sampling", which also takes each row as one draw.'
        )
    offsets, name = parts(family, data)[2], list(family.links)[1]
    return *data[:2], offsets | {name: offsets.get(name, 0) - np.log(weights) / family.dispersion_power}
