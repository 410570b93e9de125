"""The prior of a model's smooths, as a penalty."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.parameters.penalties import Penalty, Point
from likelihax.support.execution.control import xp
from likelihax.support.trees import node


class Curves(NamedTuple):
    """Where the smooths' coefficients lie among the p flat parameters."""

    entries: np.ndarray  # (curves, p): a mask of each curve's coefficients
    roughness: np.ndarray  # (p,): the prior precision at strength 1; 0 except for the curves' wiggles


@node
class Wiggliness(Penalty):
    """The penalty Σ precision·θ²/2 − slope·θ − power·log θ, over the flat parameters θ.

    The first part is the smooths' Gaussian prior. The other two act only on a dispersion or shape. They are the tangent
    of the −log|H|/2 that integrating out the coefficients adds to its likelihood, so the maximum is the restricted one.
    """

    strengths: Any  # (3, p): the precisions, slopes and powers

    def value(self, point: Point) -> Array:
        (precision, slope, power), theta = self.strengths, point.theta
        linear = xp.where((precision != 0) | (slope != 0), theta, 0)  # Another entry may be infinite.
        return xp.sum((precision * linear / 2 - slope) * linear - power * xp.log(xp.where(power != 0, theta, 1)))

    def products(self, point: Point, directions: Array) -> tuple[Array, Array]:
        (precision, slope, power), theta = self.strengths, point.theta
        inverse = 1 / xp.where(power != 0, theta, 1)
        gradient = precision * xp.where(precision != 0, theta, 0) - slope - power * inverse
        return gradient, -(precision + power * inverse**2) * directions
