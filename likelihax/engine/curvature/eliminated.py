"""The curvature at one point of a regression with a wide factor, in time and memory that are linear in its levels."""

import functools
from typing import NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.curvature.quadratic import Quadratic, remeasured
from likelihax.engine.objective.objective import Objective
from likelihax.linalg.arrow import Arrow, in_blocks, probes
from likelihax.support.execution.control import xp
from likelihax.support.numerics.linalg import eigh, epsilon, matmul


class Eliminated(NamedTuple):
    """F, and its curvature with the wide coordinates eliminated, whose block of the information is diagonal."""

    value: Array
    wide_variances: Array  # the variance of each wide coordinate given all the others; 0 for a narrow one
    schur: Quadratic  # the Schur complement: along each of its axes, the wide coordinates follow to their best

    @classmethod
    def at(cls, objective: Objective, u: Array, wide: np.ndarray) -> "Eliminated":
        """The curvature at `u`, from one Hessian-vector product for all of `wide` and one for each other coordinate."""
        directions = probes(wide, u.dtype)
        parts = in_blocks(functools.partial(objective.along, u), directions, objective.likelihood.columns_at_once)
        value, gradient, _ = parts[0]
        diagonal, wide_variances, through, schur = Arrow.of(xp.vstack([part.information for part in parts]), wide)
        sizes = xp.abs(diagonal[~wide])
        scale = xp.where(sizes > np.finfo(u.dtype).tiny ** 0.5, xp.rsqrt(sizes), 1)
        scaled = schur * scale * scale[:, None]
        curvatures, rotation = xp.diagonal(scaled), scaled
        if len(scaled):
            curvatures, rotation = eigh(xp.nan_to_num(scaled, posinf=0, neginf=0))
        curvatures = xp.where(xp.all(xp.isfinite(scaled)), curvatures, np.nan)
        axes = matmul(through * scale, rotation)
        reduced = Quadratic(u, None, gradient, diagonal, xp.ones_like(u), axes, curvatures)  # type: ignore[arg-type]
        return cls(value, wide_variances, remeasured(objective, reduced) if len(scaled) else reduced)

    @property
    def u(self) -> Array:
        return self.schur.u

    @property
    def _slopes(self) -> Array:
        return xp.where(self.schur.flat, 0, self.schur.slopes) if len(self.schur.curvatures) else self.schur.curvatures

    @property
    def step(self) -> Array:
        """The Newton step H⁻¹g, which does not move along flat axes."""
        return self.wide_variances * self.schur.gradient + matmul(self.schur.axes, self._slopes / self.schur.stiffness)

    @property
    def decrement(self) -> Array:
        """The increase g'H⁻¹g/2 that the Newton step predicts."""
        return (
            xp.sum(self.wide_variances * self.schur.gradient**2) + xp.sum(self._slopes**2 / self.schur.stiffness)
        ) / 2

    @property
    def roots(self) -> Array:
        """R such that diag(wide_variances) + RR' is a generalised inverse of the information."""
        return xp.where(self.schur.flat, 0, self.schur.axes * xp.rsqrt(self.schur.stiffness))

    @property
    def variances(self) -> Array:
        return self.wide_variances + xp.sum(self.roots**2, axis=1)

    def vacant(self, wide: np.ndarray) -> Array:
        """A mask of the wide factor's levels on which the data hold no information."""
        return wide & (self.wide_variances == 0)

    def arbitrary(self) -> Array:
        """A mask of the coordinates that a flat axis moves, which are not identified."""
        sizes = xp.abs(self.schur.diagonal)
        moves = xp.abs(self.schur.axes) * xp.where((sizes > 0) | (self.wide_variances != 0), xp.sqrt(sizes), 1)[:, None]
        return xp.any(self.schur.flat & (moves > epsilon(self.u) ** 0.4), axis=1)


def in_natural_units(objective: Objective, local: Eliminated) -> tuple[Array, Array]:
    """`wide_variances` and `roots` over θ and not u, and for the summed log-likelihood and not its mean."""
    moves = objective.likelihood.moves(local.u, xp.column_stack([xp.sqrt(local.wide_variances), local.roots]))
    return moves[:, 0] ** 2 / objective.total_weight, moves[:, 1:] * xp.rsqrt(objective.total_weight)


def covariance(wide_variances: Array, roots: Array) -> Array:
    """diag(wide_variances) + roots·roots'."""
    diagonal = np.arange(len(wide_variances))
    return xp.added(matmul(roots, roots.T), (diagonal, diagonal), wide_variances)
