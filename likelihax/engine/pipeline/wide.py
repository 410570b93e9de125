"""Newton's method and its verdict for a regression with a wide factor, where the careful test's matrices would not fit.

The steps go on until nothing is left to gain. One more then leaves a maximum's variances as they are, and multiplies
those of estimates on their way to infinity by about e.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.curvature.eliminated import Eliminated, covariance, in_natural_units
from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.solvers.damped_newton import resolution
from likelihax.engine.solvers.driver import rounding_tolerance
from likelihax.engine.solvers.newton import allowed_fraction
from likelihax.engine.status import Status
from likelihax.engine.verdict.outcome import UNKNOWN, Outcome, conclude
from likelihax.support.execution.control import loop, select, update_if, xp
from likelihax.support.numerics.linalg import epsilon

_GROWING = 1.25  # A variance that one more step multiplies by this is on its way to infinity.
_SHORTEST_STEP = 1e-8  # as a fraction of Newton's
_PINCHED = 1e-3  # what a coordinate's last digit is worth in F, once a variance has collapsed


class _State(NamedTuple):
    local: Eliminated
    length: Array  # the fraction of the step to try next
    steps: Any


def _is_pinched(local: Eliminated) -> Array:
    """A mask of the coordinates that are determined to their last digits, as by a collapsing variance."""
    return resolution(local.schur) > _PINCHED


def _climb(problem: Problem, objective: Objective, first: Eliminated) -> _State:
    """Newton's steps from `first`, each shortened until it raises F, for as long as an increase is left."""
    eps, wide = epsilon(first.u), problem.plan.wide_coordinates

    def unfinished(state: _State) -> Array:
        rises = (problem.tol == 0) | (state.local.decrement > rounding_tolerance(state.local.value, 0 * problem.tol))
        may_step = (state.steps < problem.max_steps) & (state.length > _SHORTEST_STEP)
        return rises & may_step & ~xp.any(_is_pinched(state.local))

    def advance(state: _State) -> _State:
        old = state.local
        new = Eliminated.at(objective, old.u + state.length * allowed_fraction(objective, old.step) * old.step, wide)
        # Where terms cancel, the last increases drown in the values' rounding, and only the gradient shows them.
        converging = (old.decrement < eps**0.5) & (new.decrement < old.decrement / 2)
        better = xp.isfinite(new.value + new.decrement) & (converging | (new.value >= old.value))
        return select(
            better,
            _State(new, xp.ones_like(state.length), state.steps + 1),
            state._replace(length=state.length / 4),
        )

    return loop(unfinished, advance, _State(first, xp.ones_like(first.value), np.int32(0)))


def solve_by_elimination(problem: Problem) -> Outcome:
    """The whole fit in one pass: the climb, one more step to test its end, and the verdict."""
    objective, start = Objective.at(problem, first_theta(problem))
    wide, bounded, eps = problem.plan.wide_coordinates, problem.transform.bounded, epsilon(start)
    first = Eliminated.at(objective, start, wide)
    local, length, steps = _climb(problem, objective, first)

    collapsed = xp.any(_is_pinched(local))
    tolerance = xp.maximum(rounding_tolerance(local.value, problem.tol), xp.where(length < 1, eps**0.75, 0))
    levelled = (local.decrement <= tolerance) & ~collapsed
    onward = local.u + allowed_fraction(objective, local.step) * local.step
    ahead = update_if(levelled, lambda _: Eliminated.at(objective, onward, wide), local)

    # A true variance is at least 1/curvature. Along a flat axis there may be none, but for rounding.
    grows = (ahead.variances > _GROWING * local.variances) & (ahead.variances * xp.abs(ahead.schur.diagonal) > 0.5)
    on_bound = grows & bounded & (local.step < 0)
    # An estimate that has run off ahead of the others has lost all its curvature, which an aliased one never had.
    n_flat, n_flat_at_start = (xp.sum(point.schur.flat) + xp.sum(point.vacant(wide)) for point in (local, first))
    recedes = xp.any(grows & ~on_bound) | (n_flat > n_flat_at_start)
    suspect = grows | local.vacant(wide) | local.arbitrary()
    suspect |= recedes & (local.variances * eps**0.5 > first.variances) & (first.variances > 0)
    is_concave = xp.all(local.schur.flat | (local.schur.curvatures > 0)) & xp.all(~wide | (local.schur.diagonal >= 0))
    status = xp.select(
        [
            ~xp.isfinite(local.value + local.decrement),
            collapsed | (levelled & recedes),
            ~levelled & (steps >= problem.max_steps),
            ~(levelled & is_concave & xp.isfinite(ahead.decrement)),
            n_flat > 0,
            xp.any(on_bound),
        ],
        [Status.NONFINITE, Status.UNBOUNDED, Status.MAX_STEPS, Status.STALLED, Status.SINGULAR, Status.AT_BOUND],
        Status.CONVERGED,
    )
    polish = levelled & ~recedes & ~xp.any(on_bound) & xp.isfinite(ahead.decrement) & (steps < problem.max_steps)
    end, cov = select(polish, ahead, local), None
    if problem.plan.stderr:
        wide_variances, roots = in_natural_units(objective, end)
        cov = covariance(wide_variances, xp.where(collapsed, np.nan, roots))
    verdict = Outcome(
        theta=objective.natural(end.u),
        status=status,
        flagged=objective.entries_of(xp.where(collapsed, _is_pinched(local) | bounded, levelled & suspect)),
        on_bound=objective.entries_of(levelled & on_bound),
        cov=cov,
        steps=steps + polish,
        n_aliased=xp.where(levelled, xp.minimum(n_flat, n_flat_at_start), UNKNOWN),
    )
    return conclude(problem, objective, end.u, verdict)
