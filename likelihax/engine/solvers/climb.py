"""The second pass: damped Newton steps on the absolute curvatures, until the gain is down to the rounding noise."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.solvers.newton import allowed_fraction
from likelihax.engine.verdict.local import Level, Local, examine
from likelihax.support.linalg import epsilon
from likelihax.support.trees import blank, loop, select

_MOST_OVERFLOWS = 6


class Climb(NamedTuple):
    local: Local
    step: Array  # the last one taken
    steps: Array
    collapsed: Array


class _Search(NamedTuple):
    step: Array  # the best so far
    change: Array  # what it gains
    damping: Array
    stretch: Array
    done: Array


def _search(objective: Objective, local: Local, may_stretch: Array) -> _Search:
    """Damp until a step wins a quarter of its predicted gain. If it wins more than all, double it while that pays."""
    slopes, stiffness, noise = local.slopes, local.stiffness, local.level.noise

    def attempt(search: _Search) -> _Search:
        along = slopes / (stiffness + search.damping)
        step = local.direction(along) * search.stretch
        fraction = allowed_fraction(objective, step)
        predicted = fraction * jnp.sum(along * (slopes - fraction * stiffness * along / 2))
        change = jnp.sum(objective.terms(local.u + fraction * step) - local.level.terms)
        stretching = search.stretch > 1
        wins = jnp.isfinite(change) & (change > jnp.where(stretching, search.change + local.delta, predicted / 4))
        stretches = wins & may_stretch & (fraction == 1) & (stretching | (change > 1.1 * predicted + local.delta))
        # Adding the curvature along the step halves the step.
        damping = search.damping + jnp.sum(slopes * along) / jnp.sum(along**2) * (2 / fraction - 1)
        return _Search(
            step=jnp.where(wins, fraction * step, search.step),
            change=jnp.where(wins, change, search.change),
            damping=jnp.where(wins, search.damping, damping),
            stretch=jnp.where(stretches, 2 * search.stretch, search.stretch),
            done=jnp.where(wins, ~stretches, stretching | ~(predicted > noise) | ~(damping > search.damping)),
        )

    zero = jnp.zeros_like(noise)
    return loop(lambda search: ~search.done, attempt, _Search(0 * slopes, zero, zero, zero + 1, ~(local.gain > noise)))


def is_pinched(local: Local) -> Array:
    """Whether one row pins a coordinate down to its last digits, as a collapsing variance does to its mean."""
    resolution = local.diagonal * (epsilon(local.u) * local.u) ** 2
    return resolution > 1e-2 * jnp.maximum(1, 1e-3 * jnp.sum(jnp.abs(local.level.terms)))


class _State(NamedTuple):
    climb: Climb
    next_step: Array
    rising: Array  # whether that step gains more than noise
    overflows: Array
    done: Array


def climb(objective: Objective, start: Array, max_steps: Array) -> Climb:
    def advance(state: _State) -> _State:
        old, first = state.climb, state.climb.steps < 0
        new = examine(objective, jnp.where(first, start, old.local.u + state.next_step))
        change = jnp.sum(new.level.terms - old.local.level.terms)
        # A formula that cancels towards a bound gets noisier on the way, and there the noise passes for a gain.
        far = jnp.max(jnp.where(objective.chart.bounded, jnp.abs(state.next_step), 0))
        drowns = (far > 0.5) & (new.level.noise > 2 * old.local.level.noise)
        drowns &= new.level.noise > old.local.gain * jnp.exp(-far)
        moves = first | (new.is_finite & ~drowns & (state.rising | (change > -old.local.delta / 10)))
        local = select(moves, new, old.local)
        overflows = state.overflows + ~moves
        collapsed = moves & ~first & (change > 1e-3) & jnp.any(is_pinched(local))
        now = Climb(local, jnp.where(moves, state.next_step, old.step), old.steps + moves, collapsed)

        search = _search(objective, local, overflows == 0)
        rising = search.change > 0
        # Below the noise a search is blind, but one more full step still adds digits.
        polish = ~rising & state.rising & (local.gain < local.delta)
        full_step = local.direction(jnp.where(local.flat, 0, local.slopes / local.stiffness))
        step = jnp.where(rising, search.step, full_step * allowed_fraction(objective, full_step))
        spent = (now.steps >= max_steps) | (overflows >= _MOST_OVERFLOWS) | collapsed | ~local.is_finite
        retry = ~moves & state.rising
        return _State(
            climb=now,
            next_step=jnp.where(retry, state.next_step / 4, step),
            rising=rising | retry,
            overflows=overflows,
            done=spent | ~(rising | polish | retry),
        )

    zeros, no, yes = jnp.zeros_like(start), jnp.bool_(False), jnp.bool_(True)
    unborn = Climb(_blank_local(objective, start), zeros, jnp.int32(-1), no)
    return loop(lambda state: ~state.done, advance, _State(unborn, zeros, yes, jnp.int32(0), no)).climb


def _blank_local(objective: Objective, u: Array) -> Local:
    zeros = jnp.zeros_like(u)
    level = Level(blank(lambda: objective.terms(u)), jnp.zeros((), u.dtype))
    return Local(zeros, level, zeros, zeros, zeros, jnp.outer(zeros, zeros), zeros)
