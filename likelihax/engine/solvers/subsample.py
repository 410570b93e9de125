"""Newton's method on tall data: fit a subsample, approach with its Hessian, and form the full one only at the end.

A model whose Hessian is dear may offer a rough one, which then takes the subsample's place.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.objective.objective import Objective
from likelihax.engine.solvers.newton import Guide, Solution, allowed_fraction, newton
from likelihax.support.execution.control import loop, xp
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.trees import replaced

# A subsample is worth fitting if it is this small a share of the rows, and has this many rows for each parameter.
_LARGEST_SHARE = 1 / 4
_ROWS_PER_PARAMETER = 50
_ROUGH_TOL = 1e-6  # for the cheap fit, which only gives a start


def is_worthwhile(objective: Objective) -> bool:
    """Whether there is a cheaper Hessian, rough or of a subsample, that is worth starting with."""
    rows = objective.likelihood.rows
    if objective.hooks.roughly:
        return True
    if rows.chunk_size is None or not rows.independent or objective.likelihood.summarised:
        return False
    n_rows = rows.count if rows.stream is None else rows.stream.n_rows
    return _ROWS_PER_PARAMETER * objective.transform.size <= rows.sample_size <= _LARGEST_SHARE * (n_rows or 0)


def newton_from_subsample(
    objective: Objective, start: Array, tol: Array, max_steps: Array, from_init: bool
) -> Solution:
    """Newton's solution, approached by the cheap Hessian unless that finds no strict inner maximum."""
    whole, is_rough = objective.likelihood, objective.hooks.roughly
    cheap = replaced(whole, model=whole.model.roughly()) if is_rough else whole.sampled(objective.total_weight)
    sampled = replaced(objective, likelihood=cheap)
    rough = newton(sampled, start, xp.maximum(tol, _ROUGH_TOL), xp.where(tol > 0, max_steps, 0), from_init=from_init)
    if rough.on_bound is not None:
        rough = rough._replace(accepted=rough.accepted & ~xp.any(rough.on_bound))
    u, steps = xp.where(rough.accepted, rough.u, start), xp.where(rough.accepted, rough.steps, 0)
    guide = Guide(xp.zeros_like(u), xp.zeros_like(tol))
    if objective.compilable:  # Reading a stream costs more than its Hessian does.
        goal = xp.maximum(tol, epsilon(u)) / 2
        near = _approach(objective, rough, goal, xp.where(rough.accepted, max_steps - steps, 0))
        u, steps = xp.where(near.steps > 0, near.u, u), steps + near.steps
        guide = Guide(xp.where(near.steps > 1, rough.inverse.pivots, 0), near.first_decrement)
    end = newton(objective, u, tol, max_steps - steps, guide)
    return end._replace(steps=steps + end.steps)


class _Approach(NamedTuple):
    u: Array
    step: Array  # the one that led to `u`
    gradient: Array  # before that step
    inverse_information: Array
    steps: Any
    first_decrement: Array
    done: Any


def _approach(objective: Objective, rough: Solution, goal: Array, max_steps: Array) -> _Approach:
    """The state after BFGS steps, which stop unless each cuts the decrement by about parameters / sample size."""

    def advance(state: _Approach) -> _Approach:
        gradient, first = objective.slope(state.u), state.steps == 0
        change = state.gradient - gradient
        # BFGS: H⁻¹ ← (I − ρsy')H⁻¹(I − ρys') + ρss', for the step s, the change y and ρ = 1/y's.
        scaled_step = xp.where(first, 0, state.step / (change @ state.step))
        keep = xp.eye(len(scaled_step), dtype=scaled_step.dtype) - xp.outer(scaled_step, change)
        inverse = keep @ state.inverse_information @ keep.T + xp.outer(scaled_step, state.step)
        step = inverse @ gradient
        decrement, last_decrement = gradient @ step / 2, state.gradient @ state.step / 2
        falls = (decrement >= 0) & (first | (decrement < last_decrement / 10))
        falls &= allowed_fraction(objective, step) == 1
        u = state.u + xp.where(falls, step, -state.step)
        done = ~falls | (decrement * xp.where(first, 1, decrement / last_decrement) <= goal)
        first_decrement = xp.where(first, decrement, state.first_decrement)
        return _Approach(u, step, gradient, inverse, state.steps + falls, first_decrement, done)

    zeros = xp.zeros_like(rough.u)
    start = _Approach(rough.u, zeros, zeros, rough.inverse.matrix, np.int32(0), 0 * goal, np.bool_(False))
    return loop(lambda state: ~state.done & (state.steps < max_steps), advance, start)
