"""What can be said without a Hessian: a few proofs that there is no maximum, and one that there is."""

from typing import Any

import numpy as np
from jax import Array

from likelihax.engine.curvature.matrix_free import equilibrate, newton_step
from likelihax.engine.objective.objective import Objective
from likelihax.engine.parameters.constraints import Constraint, SumToZero
from likelihax.engine.parameters.penalties import Lasso, Ridge
from likelihax.support.execution.control import xp
from likelihax.support.numerics.linalg import epsilon


def is_strictly_concave(objective: Objective) -> Any:
    """Whether F is known to be strictly concave, so that a point with no increase left is its one maximum."""
    transform = objective.transform
    if not (objective.hooks.concave and objective.has_plain_penalties) or transform.bounded.any():
        return np.False_
    unpenalised = transform.layout.mask(objective.hooks.unpenalised, "unpenalised")
    return xp.all((objective.strengths(Ridge) > 0) | unpenalised | transform.fixed)


def find_redundant(objective: Objective, u: Array) -> Array:
    """The entries that stand for an empty or a repeated hidden class."""
    if not objective.hooks.redundant:
        return xp.zeros(objective.anchor.shape, bool)
    return objective.likelihood.everywhere("redundant", u)[0] & ~objective.transform.fixed


def find_runaways(objective: Objective, u: Array, tolerance: Array) -> Array:
    """The entries without a finite optimum: those that the model names, or all of a completely separated fit."""
    transform = objective.transform
    runaway = _receding(objective, u, xp.where(transform.bounded, 0, u), tolerance)
    if not (objective.hooks.rays and objective.has_plain_penalties):
        return runaway
    unlimited = transform.where(lambda constraint: type(constraint) in (Constraint, SumToZero))
    may_rise, may_fall = objective.likelihood.everywhere("rays", u)
    # An empty column may go either way, which is only flat.
    alone = (may_rise != may_fall) & unlimited & ~(objective.strengths(Ridge) + objective.strengths(Lasso) > 0)
    return xp.where(xp.any(alone), alone, runaway)


def find_joint_runaways(objective: Objective, u: Array, start: Array, tolerance: Array) -> Array:
    """The entries that recede together while the others stay, as when the reference group has no events.

    Conjugate gradients take the stiff directions out of the estimate first, and stop when what is left is flat. They
    use the start's scales, since those of the end would blow a saturated coordinate up until it looked stiff.
    """
    inside, estimate = objective.holding(objective.transform.bounded, u), xp.where(objective.transform.bounded, 0, u)
    slack = xp.clip(xp.sqrt(tolerance) / 100, tolerance, 1e4 * tolerance)
    scale, target = equilibrate(objective, start), inside.products(u, estimate[None])[0]
    flat = estimate - newton_step(inside, u, target, scale, (estimate @ target - slack) / 2)[0]
    sizes = xp.abs(flat / scale)
    return _receding(objective, u, flat, slack) & objective.entries_of(sizes > xp.max(sizes) / 100)


def _receding(objective: Objective, u: Array, direction: Array, tolerance: Array) -> Array:
    """The entries of a direction of recession: going on along it loses nothing, although going back loses much."""
    if objective.penalties_of(Lasso):
        return xp.zeros(objective.anchor.shape, bool)
    here = objective.terms(u)
    grown, removed = (xp.sum(objective.terms(u + factor * direction) - here) for factor in (1, -1))
    # A climb that merely stopped early also gains by going on. Near infinity there is next to nothing to gain.
    recedes = (grown >= -tolerance) & (grown <= xp.sqrt(tolerance)) & (removed < -(epsilon(u) ** 0.25))
    return recedes & objective.entries_of(direction != 0)
