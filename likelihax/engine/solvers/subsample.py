"""Newton's method on tall data: fit a subsample, approach with its Hessian, and form the full one only at the end."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.solvers.newton import Guide, Reached, allowed_fraction, newton
from likelihax.support.linalg import epsilon
from likelihax.support.trees import loop

# A subsample is worth fitting if it is this small a share of the rows, and has this many rows for each parameter.
_LARGEST_SHARE = 1 / 4
_ROWS_PER_PARAMETER = 50


def is_worthwhile(objective: Objective) -> bool:
    plan = objective.problem.plan
    if plan.chunk_size is None or not plan.independent_rows or objective.is_summarised:
        return False
    few_of_them = objective.problem.stream is not None or plan.sample_size <= _LARGEST_SHARE * (plan.n_rows or 0)
    return few_of_them and plan.sample_size >= _ROWS_PER_PARAMETER * objective.chart.size


def newton_from_subsample(objective: Objective, start: Array, tol: Array, max_steps: Array) -> Reached:
    """Where the subsample has no strict maximum, as when it misses a rare category, this is plain Newton."""
    sampled = dataclasses.replace(objective, rows=objective.rows.sampled(objective.total_weight))
    rough = newton(sampled, start, jnp.maximum(tol, 1e-6), jnp.where(tol > 0, max_steps, 0))
    u, steps = jnp.where(rough.accepted, rough.u, start), jnp.where(rough.accepted, rough.steps, 0)
    guide = Guide(jnp.zeros_like(u), jnp.zeros_like(tol))
    if objective.problem.stream is None:  # Reading a stream costs more than its Hessian does.
        goal = jnp.maximum(tol, epsilon(u)) / 2
        near = _approach(objective, rough, goal, jnp.where(rough.accepted, max_steps - steps, 0))
        u, steps = jnp.where(near.steps > 0, near.u, u), steps + near.steps
        guide = Guide(jnp.where(near.steps > 1, rough.pivots, 0), near.first_gain)
    end = newton(objective, u, tol, max_steps - steps, guide)
    return end._replace(steps=steps + end.steps)


class _Approach(NamedTuple):
    u: Array
    step: Array  # the one that led to `u`
    gradient: Array  # before that step
    inverse_information: Array
    steps: Array
    first_gain: Array
    done: Array


def _approach(objective: Objective, rough: Reached, goal: Array, max_steps: Array) -> _Approach:
    """BFGS steps of one gradient each. The gain falls by about parameters / sample size in each, or they stop."""

    def advance(state: _Approach) -> _Approach:
        gradient, first = jax.grad(objective.value)(state.u), state.steps == 0
        change = state.gradient - gradient
        share = jnp.where(first, 0, state.step / (change @ state.step))
        keep = jnp.eye(len(share), dtype=share.dtype) - jnp.outer(share, change)
        inverse = keep @ state.inverse_information @ keep.T + jnp.outer(share, state.step)
        step = inverse @ gradient
        gain, last_gain = gradient @ step / 2, state.gradient @ state.step / 2
        falls = (gain >= 0) & (first | (gain < last_gain / 10)) & (allowed_fraction(objective, step) == 1)
        u = state.u + jnp.where(falls, step, -state.step)
        done = ~falls | (gain * jnp.where(first, 1, gain / last_gain) <= goal)
        return _Approach(
            u, step, gradient, inverse, state.steps + falls, jnp.where(first, gain, state.first_gain), done
        )

    zeros = jnp.zeros_like(rough.u)
    start = _Approach(rough.u, zeros, zeros, rough.inverse_information, jnp.int32(0), 0 * goal, jnp.bool_(False))
    return loop(lambda state: ~state.done & (state.steps < max_steps), advance, start)
