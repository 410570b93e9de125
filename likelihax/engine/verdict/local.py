"""What can be measured at one point: the rounding noise, and the curvature down to axes that are nearly flat."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.verdict.quick import is_faint
from likelihax.support.linalg import eigh, epsilon
from likelihax.support.trees import update_if

# A change in F counts as real when it is this many times the noise.
SIGNIFICANT = 100


class Level(NamedTuple):
    terms: Array
    noise: Array  # how much a difference in F near here can be off through rounding


def level_at(objective: Objective, u: Array, diagonal: Array | None = None) -> Level:
    """Over a few rounding units of the parameters, whatever departs from a line is noise.

    The points are unevenly spaced, since evenly spaced values that were rounded coarsely often lie on a line exactly.
    Two terms that cancel can even round alike, so given the curvatures, a flat log coordinate is moved much farther.
    """
    eps = epsilon(u)
    size = jnp.where(objective.chart.bounded, jnp.maximum(jnp.abs(u), 1), jnp.abs(u))
    if diagonal is not None and objective.chart.bounded.any():
        unbent = jnp.minimum(jnp.sqrt(eps / jnp.abs(diagonal)) / 100, 1e-4)
        size = jnp.where(is_faint(diagonal, objective.chart.bounded), jnp.maximum(unbent / eps, size), size)
    irregular = np.cos(np.arange(len(u)) * 2.4)
    nudge = (u + eps * size * (3 * irregular + np.sign(irregular)).astype(u.dtype)) - u
    spots = jnp.array([0, 1, 3, 5, 7], u.dtype)
    terms = jax.vmap(lambda k: objective.terms(u + k * nudge))(spots)
    changes = jnp.sum(terms - terms[0], axis=1)
    wobble = 2 * jnp.abs(changes - changes[-1] * spots / spots[-1])
    # The floors: the rounding of the terms themselves, and of one ordinary row where every term has vanished.
    sizes = jnp.abs(terms[0])
    floor = eps * jnp.maximum(jnp.sum(sizes) * max(len(sizes) ** -0.5, 1 / 32), 1 / len(sizes))
    return Level(terms[0], jnp.fmax(jnp.nanmax(wobble), floor))


class Local(NamedTuple):
    """The information is diag(1/scale)·axes·diag(curvatures)·axes'·diag(1/scale), with curvatures ascending."""

    u: Array
    level: Level
    gradient: Array
    diagonal: Array
    scale: Array  # 0 for a held coordinate
    axes: Array
    curvatures: Array

    @property
    def flat_below(self) -> float:
        return len(self.u) * epsilon(self.u) ** 1.5

    @property
    def flat(self) -> Array:
        return jnp.abs(self.curvatures) < self.flat_below

    @property
    def stiffness(self) -> Array:
        return jnp.maximum(jnp.abs(self.curvatures), self.flat_below)

    @property
    def slopes(self) -> Array:
        """The gradient along the axes, less what is only rounding, which a soft axis would blow up into a step."""
        eps = epsilon(self.u)
        slopes = (self.gradient * self.scale) @ self.axes
        rounding = jnp.where(self.flat, eps**0.75, eps) + 16 * eps * jnp.max(jnp.abs(slopes))
        return jnp.where((jnp.abs(self.curvatures) < eps**0.5) & (jnp.abs(slopes) < rounding), 0, slopes)

    @property
    def gain(self) -> Array:
        return jnp.sum(self.slopes**2 / self.stiffness) / 2

    @property
    def delta(self) -> Array:
        return SIGNIFICANT * self.level.noise

    @property
    def is_finite(self) -> Array:
        return jnp.isfinite(jnp.sum(self.level.terms) + self.delta) & jnp.all(
            jnp.isfinite(self.gradient + self.curvatures)
        )

    def direction(self, along_axes: Array) -> Array:
        """A move in u. Rounding in the axes is dropped, since a saturated coordinate's scale would blow it up."""
        scaled = along_axes @ self.axes.T
        rounding = 32 * epsilon(self.u) * jnp.max(jnp.abs(scaled), axis=-1, keepdims=True)
        return jnp.where(jnp.abs(scaled) < rounding, 0, scaled) * self.scale


def examine(objective: Objective, u: Array) -> Local:
    _, gradient, information = objective.derivatives(u)
    diagonal = jnp.diagonal(information)
    level = level_at(objective, u, diagonal)
    # Where the curvature vanishes but the slope does not, the slope says how far it is sensible to go.
    reach = jnp.where(objective.chart.bounded, jnp.abs(gradient) / 4, 0) + gradient * (
        gradient / (1 + jnp.sum(jnp.abs(level.terms)))
    )
    unit = jnp.maximum(jnp.abs(diagonal), reach)
    scale = jnp.where(unit > jnp.finfo(u.dtype).tiny, jax.lax.rsqrt(unit), jnp.maximum(jnp.abs(u), 1))
    scaled = information * scale * scale[:, None]
    curvatures, axes = eigh(jnp.nan_to_num(scaled, posinf=0, neginf=0))
    curvatures = jnp.where(jnp.all(jnp.isfinite(scaled) & jnp.isfinite(unit)), curvatures, jnp.nan)
    local = Local(u, level, gradient, diagonal, jnp.where(objective.moving, scale, 0), axes, curvatures)
    soft = jnp.abs(curvatures) < epsilon(u) ** 0.5
    return update_if(jnp.any(soft), lambda local: _remeasure(objective, local, soft), local)


def _remeasure(objective: Objective, local: Local, soft: Array) -> Local:
    """Measure the soft axes again by Hessian-vector products: in the matrix they drown in the stiff ones' rounding."""
    block = objective.information_along(local.u, local.axes * local.scale[:, None])
    block = jnp.where(soft & soft[:, None] & jnp.isfinite(block), block, 0)
    # Small distinct stand-ins keep the stiff axes in their places without costing the soft ones any digits.
    rank = jnp.arange(len(soft), dtype=block.dtype) / len(soft)
    stand_ins = jnp.where(soft, 0, (8 * jnp.sign(local.curvatures) + rank) * epsilon(block) ** 0.5)
    curvatures, rotation = eigh(block + jnp.diag(stand_ins))
    return local._replace(axes=local.axes @ rotation, curvatures=jnp.where(soft, curvatures, local.curvatures))
