"""The first pass: plain Newton steps with a cheap safeguard. What it cannot settle goes to the damped ones."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.curvature.newton_test import is_faint, is_safely_definite, is_strict_maximum
from likelihax.engine.objective.objective import Objective
from likelihax.engine.solvers import bounds
from likelihax.support.execution.control import loop, may_hold, select, xp
from likelihax.support.numerics.linalg import Inverse, epsilon

_MOST_STEPS = 40
_LONGEST_LOG_STEP = 4.0
# How far a pivot may move in the last step, and how far it may lie from that of a subsample whose steps converged.
_STEADY, _STEADY_BESIDE_A_SAMPLE = 0.05, 0.25
_SHORTEST_FRACTION = 1e-6  # of a step, below which backtracking gives up
# On the way to infinity, a small decrement falls by 1/e in each step. So many such steps in a row end the pass.
_SMALL_DECREMENT, _DRIFT_RATIO, _DRIFT_SLACK, _MOST_DRIFTING = 1e-3, 0.37, 0.06, 3
_TOWARDS_A_BOUND = -0.2  # An inward move below this heads for a bound, and so is no drift.


class Solution(NamedTuple):
    """Where a solver stopped. Only Newton's method knows the last five."""

    u: Array
    steps: Array
    decrement: Any  # None if it was not measured
    inverse: Any = None  # of the information
    accepted: Any = None  # by the quick test
    is_sound: Any = None  # whether the way was concave, and kept away from the bounds or was accepted there
    on_bound: Any = None  # the coordinates held on their bounds, if any is bounded
    value: Any = None  # before the last step


class Guide(NamedTuple):
    """The pivots of another Hessian whose steps led to the start, and the decrement that they set out from."""

    pivots: Array
    decrement: Array


class _Point(NamedTuple):
    u: Array
    value: Array
    step: bounds.Step  # from here
    mode: Array | None  # of any latent variables, from which the next search for them starts


class _State(NamedTuple):
    point: _Point
    length: Array  # the fraction of the step to try next
    steps: Any
    drifting: Any  # steps in a row whose decrement fell by 1/e, as it does on the way to infinity
    accepted: Any
    doubtful: Any  # for good, so that the careful test must decide
    concave: Any
    sharpest: Array  # each pivot's largest value on the way


def allowed_fraction(objective: Objective, step: Array, longest: Array | float = _LONGEST_LOG_STEP) -> Array:
    """How much of a step moves no log or logit coordinate by more than `longest`."""
    if not objective.transform.bounded.any():
        return xp.ones((), step.dtype)
    return xp.minimum(1, longest / xp.max(xp.where(objective.transform.bounded, xp.abs(step), 0)))


def newton(
    objective: Objective, start: Array, tol: Any, max_steps: Any, guide: Guide | None = None, from_init: bool = False
) -> Solution:
    """Where plain Newton steps from `start` end. `from_init` says that it is the model's own start."""
    eps, bounded, is_exact = epsilon(start), objective.transform.bounded, objective.likelihood.differentiation.twice
    needs_value = not (from_init and objective.hooks.first_stride and objective.transform.is_identity)
    goal, may_cancel = xp.maximum(tol, eps), objective.hooks.may_cancel
    takes_all_steps = xp.logical_not(tol > 0)
    zero, one = start.dtype.type(0), start.dtype.type(1)
    zeros, no_steps = xp.zeros(len(start), start.dtype), np.int32(0)

    def unfinished(state: _State) -> Array:
        hopeful = (state.steps < _MOST_STEPS) & (state.drifting < _MOST_DRIFTING) & (state.length > _SHORTEST_FRACTION)
        return (state.steps < max_steps) & (takes_all_steps | (hopeful & ~(state.doubtful | state.accepted)))

    def advance(state: _State) -> _State:
        old = state.point.step
        u = state.point.u + state.length * old.move
        here, mode = objective.searched(u, state.point.mode)
        value, gradient, information = here.derivatives(u, needs_value)
        new = bounds.newton_step(objective.transform, u, gradient, information, old.approach)
        pivots, rounding = new.inverse.pivots, 256 * eps * (1 + abs(value))

        better = xp.isfinite(new.decrement)
        if needs_value:
            # Where terms cancel, the last increases drown in the values' rounding, and only the gradient shows them.
            homing = (old.decrement < eps**0.5) & (new.decrement >= 0) & (new.decrement < old.decrement / 100)
            better &= xp.isfinite(value) & (homing | (value >= state.point.value - rounding))
        full_step = better & (state.length == 1)
        accepted, is_first = full_step & (new.decrement <= goal), state.steps < 0
        if may_hold(accepted):
            slack = _STEADY if guide is None else xp.where(is_first, _STEADY_BESIDE_A_SAMPLE, _STEADY)
            steady = xp.abs(pivots - old.inverse.pivots) < slack * old.inverse.pivots
            accepted &= is_strict_maximum(new.decrement, old.decrement, steady)
            accepted &= is_safely_definite(new.inverse, state.sharpest, bounded, is_exact)
        drifts = full_step & (new.decrement < _SMALL_DECREMENT)
        drifts &= abs(new.decrement / old.decrement - _DRIFT_RATIO) < _DRIFT_SLACK
        doubtful, concave, length = state.doubtful, xp.all(pivots > 0), one
        if new.approach is not None:
            inward, change = objective.transform.inward(u), xp.abs(value - state.point.value) - rounding
            moved = inward * state.length * old.move
            doubtful = doubtful | (better & bounds.raises_doubt(old, new, moved, change, may_cancel))
            # A coordinate that began in a formula's noise, and never left it, has shown nothing.
            accepted &= ~(may_cancel & xp.any(is_faint(state.sharpest, bounded) & ~new.approach.held))
            accepted &= ~xp.any(new.approach.heading)
            drifts &= ~xp.any(bounded & (inward * new.move < _TOWARDS_A_BOUND))
            # In a convex stretch the step's length is a guess, and a wrong one costs a Hessian, so it starts short.
            wary = xp.minimum((state.steps + 2).astype(u.dtype) / 2, _LONGEST_LOG_STEP)
            limited = xp.where(new.approach.near, 0, new.move)
            length = allowed_fraction(objective, limited, xp.where(concave, _LONGEST_LOG_STEP, wary))
        if not needs_value and may_hold(is_first):
            length = select(is_first, objective.likelihood.first_stride(new.decrement), length)
        return _State(
            point=select(better, _Point(u, value if needs_value else state.point.value, new, mode), state.point),
            length=select(better, length, select(is_first, zero, state.length / 4)),
            steps=state.steps + 1,
            drifting=select(drifts, state.drifting + 1, no_steps),
            accepted=accepted & ~doubtful,
            doubtful=doubtful,
            concave=state.concave & (~better | concave),
            sharpest=xp.fmax(state.sharpest, select(better, pivots, zeros)),
        )

    pivots, decrement = guide or (zeros, zero)
    inverse = Inverse(xp.zeros((len(start), len(start)), start.dtype), pivots, zero)
    no_step = bounds.Step(zeros, decrement, inverse, bounds.before_any_step(objective.transform, zeros))
    mode = xp.asarray(objective.likelihood.model._start) if objective.hooks.inputs.searches else None
    first = _State(
        point=_Point(start, zero - np.inf, no_step, mode),
        length=one,
        steps=no_steps - 1,  # The first turn only evaluates the start.
        drifting=no_steps,
        accepted=np.False_,
        doubtful=np.False_,
        concave=np.True_,
        sharpest=zeros,
    )
    end = loop(unfinished, advance, first, is_search=True)
    last, is_sound, held = end.point.step, end.concave, None
    if last.approach is not None:
        is_sound, held = is_sound & (end.accepted | ~xp.any(last.approach.near)), last.approach.held
    # The step already computed doubles the number of correct digits for nothing.
    polish = end.accepted & (end.steps < max_steps)
    u = select(polish, end.point.u + last.move, end.point.u)
    return Solution(u, end.steps + polish, last.decrement, last.inverse, end.accepted, is_sound, held, end.point.value)
