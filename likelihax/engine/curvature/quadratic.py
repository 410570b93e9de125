"""What can be measured at one point: the rounding noise, and the curvature down to axes that are nearly flat."""

import functools
from typing import NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.curvature.newton_test import is_faint
from likelihax.engine.objective.objective import Objective
from likelihax.linalg.arrow import in_blocks
from likelihax.support.execution.control import each, is_wholly_in_numpy, update_if, xp
from likelihax.support.numerics.linalg import eigh, epsilon, scaled_eigh

# A change in F counts as real when it is this many times the noise.
SIGNIFICANT = 100


class Level(NamedTuple):
    """The terms of F at one point, and their rounding noise."""

    terms: Array
    noise: Array  # how much a difference in F near here can be off through rounding


def level_at(objective: Objective, u: Array, diagonal: Array | None = None) -> Level:
    """F's terms at `u`, and their noise: how far F departs from a line over a few rounding units of the parameters.

    The points are unevenly spaced, since evenly spaced values that were rounded coarsely often lie on a line exactly.
    Two terms that cancel can even round alike, so given the curvatures, a flat log coordinate is moved much farther.
    """
    eps, offsets = epsilon(u), xp.array([0, 1, 3, 5, 7], u.dtype)
    size = xp.where(objective.transform.bounded, xp.maximum(xp.abs(u), 1), xp.abs(u))
    if diagonal is not None and objective.transform.bounded.any():
        linear_range = xp.minimum(xp.sqrt(eps / xp.abs(diagonal)) / 100, 1e-4)
        faint = is_faint(diagonal, objective.transform.bounded)
        size = xp.where(faint, xp.maximum(linear_range / eps, size), size)
        # With few rows, three points miss such noise in one fit of a hundred. So it is sought on both sides.
        offsets = xp.concatenate([offsets[:1], xp.where(xp.any(faint), -offsets[2:], offsets[2:]), offsets[1:]])
    irregular = np.cos(np.arange(len(u)) * 2.4)
    nudge = (u + eps * size * (3 * irregular + np.sign(irregular)).astype(u.dtype)) - u
    at_once = len(offsets) if objective.likelihood.differentiation.takes_batches else None
    terms = each(lambda k: objective.terms(u + k * nudge), offsets, at_once)
    changes = xp.sum(terms - terms[0], axis=1)
    departures = 2 * xp.abs(changes - changes[-1] * offsets / offsets[-1])
    # The floors: the rounding of the terms themselves, and of one ordinary row where every term has vanished.
    sizes = xp.abs(terms[0])
    floor = eps * xp.maximum(xp.sum(sizes) * max(len(sizes) ** -0.5, 1 / 32), 1 / len(sizes))
    return Level(terms[0], xp.maximum(xp.max(xp.fmax(departures, 0)), floor))


class Quadratic(NamedTuple):
    """F's quadratic model at `u`, in the eigenvectors of the scaled information.

    The information is diag(1/scale)·axes·diag(curvatures)·axes'·diag(1/scale), with the curvatures ascending.
    """

    u: Array
    level: Level
    gradient: Array
    diagonal: Array
    scale: Array  # 0 for a held coordinate
    axes: Array
    curvatures: Array

    @property
    def flat_below(self) -> float:
        """The size below which a curvature is only rounding."""
        return len(self.u) * epsilon(self.u) ** 1.5

    @property
    def flat(self) -> Array:
        return xp.abs(self.curvatures) < self.flat_below

    @property
    def stiffness(self) -> Array:
        """The absolute curvatures, with a floor so that they can be divided by."""
        return xp.maximum(xp.abs(self.curvatures), self.flat_below)

    @property
    def slopes(self) -> Array:
        """The gradient along the axes, less what is only rounding, which a soft axis would blow up into a step."""
        eps = epsilon(self.u)
        slopes = (self.gradient * self.scale) @ self.axes
        rounding = xp.where(self.flat, eps**0.75, eps) + 16 * eps * xp.max(xp.abs(slopes))
        return xp.where((xp.abs(self.curvatures) < eps**0.5) & (xp.abs(slopes) < rounding), 0, slopes)

    @property
    def decrement(self) -> Array:
        """The increase g'|H|⁻¹g/2 that a Newton step on the absolute curvatures predicts."""
        return xp.sum(self.slopes**2 / self.stiffness) / 2

    @property
    def delta(self) -> Array:
        """δ: the least change in F that counts as real."""
        return SIGNIFICANT * self.level.noise

    @property
    def is_finite(self) -> Array:
        return xp.isfinite(xp.sum(self.level.terms) + self.delta) & xp.all(xp.isfinite(self.gradient + self.curvatures))

    def direction(self, along_axes: Array) -> Array:
        """The move in u for one along the axes, less rounding, which a saturated coordinate's scale would blow up."""
        scaled = along_axes @ self.axes.T
        rounding = 32 * epsilon(self.u) * xp.max(xp.abs(scaled), axis=-1, keepdims=True)
        return xp.where(xp.abs(scaled) < rounding, 0, scaled) * self.scale


def examine(objective: Objective, u: Array) -> Quadratic:
    """F's quadratic model at `u`, with its noise, and with its small curvatures measured accurately."""
    _, gradient, information = objective.derivatives(u)
    diagonal = xp.diagonal(information)
    level = level_at(objective, u, diagonal)
    # Where the curvature vanishes but the slope does not, the slope says how far it is sensible to go.
    reach = xp.where(objective.transform.bounded, xp.abs(gradient) / 4, 0)
    reach += gradient * (gradient / (1 + xp.sum(xp.abs(level.terms))))
    unit = xp.maximum(xp.abs(diagonal), reach)
    scale = xp.where(unit > np.finfo(u.dtype).tiny, xp.rsqrt(unit), xp.maximum(xp.abs(u), 1))
    curvatures, axes = scaled_eigh(information, scale)
    curvatures = xp.where(xp.all(xp.isfinite(unit)), curvatures, np.nan)
    local = Quadratic(u, level, gradient, diagonal, xp.where(objective.moving, scale, 0), axes, curvatures)
    return remeasured(objective, local)


def remeasured(objective: Objective, local: Quadratic) -> Quadratic:
    """The model with its soft axes, those of curvature below √ε, measured again."""
    soft = xp.abs(local.curvatures) < epsilon(local.u) ** 0.5
    return update_if(xp.any(soft), lambda local: _remeasure(objective, local, soft), local)


def _remeasure(objective: Objective, local: Quadratic, soft: Array) -> Quadratic:
    """Measure the soft axes again by Hessian-vector products: in the matrix they drown in the stiff ones' rounding."""
    directions = local.axes * local.scale[:, None]
    times = functools.partial(objective.products, local.u)
    at_once = objective.likelihood.columns_at_once if is_wholly_in_numpy() else len(soft)
    block = xp.vstack(in_blocks(times, directions.T, at_once)) @ directions
    block = xp.where(soft & soft[:, None] & xp.isfinite(block), block, 0)
    # Small distinct stand-ins keep the stiff axes in their places without costing the soft ones any digits.
    tie_breaks = xp.arange(len(soft), dtype=block.dtype) / len(soft)
    stand_ins = xp.where(soft, 0, (8 * xp.sign(local.curvatures) + tie_breaks) * epsilon(block) ** 0.5)
    curvatures, rotation = eigh(block + xp.diag(stand_ins))
    source = xp.argmax(xp.abs(rotation), axis=0)  # A noisy axis may turn out stiff, and change its place.
    curvatures = xp.where(soft[source], curvatures, local.curvatures[source])
    return local._replace(axes=local.axes @ rotation, curvatures=curvatures)
