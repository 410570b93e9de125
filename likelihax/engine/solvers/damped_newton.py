"""The second pass: damped Newton steps on the absolute curvatures, until the decrement is mere rounding."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.curvature.quadratic import Level, Quadratic, examine
from likelihax.engine.objective.objective import Objective
from likelihax.engine.solvers.newton import allowed_fraction
from likelihax.support.execution.control import loop, select, xp
from likelihax.support.numerics.linalg import epsilon

_MOST_REJECTIONS = 6  # of steps that overflow, land in noise, or lose
_FAR_BELOW = 30  # F must be below minus this for a fit to count as far from its optimum.


class Climb(NamedTuple):
    """The end of a climb, with the quadratic model there."""

    local: Quadratic
    step: Array  # the last one taken
    steps: Any
    collapsed: Any  # whether it still gained when a coordinate `is_pinched`


class _Search(NamedTuple):
    step: Array  # the best so far
    change: Array  # what it gains
    damping: Array  # added to every curvature
    stretch: Array  # the multiple of the step to try next
    done: Any


def _line_search(objective: Objective, local: Quadratic, may_stretch: Array) -> _Search:
    """Damp until a step wins a quarter of its predicted increase. If it wins more, double it while that pays."""
    slopes, stiffness, noise = local.slopes, local.stiffness, local.level.noise

    def attempt(search: _Search) -> _Search:
        along = slopes / (stiffness + search.damping)
        step = local.direction(along) * search.stretch
        fraction = allowed_fraction(objective, step)
        predicted = fraction * xp.sum(along * (slopes - fraction * stiffness * along / 2))
        change = xp.sum(objective.terms(local.u + fraction * step) - local.level.terms)
        stretching = search.stretch > 1
        wins = xp.isfinite(change) & (change > xp.where(stretching, search.change + local.delta, predicted / 4))
        stretches = wins & may_stretch & (fraction == 1) & (stretching | (change > 1.1 * predicted + local.delta))
        # Adding the curvature along the step halves the step.
        damping = search.damping + xp.sum(slopes * along) / xp.sum(along**2) * (2 / fraction - 1)
        return _Search(
            step=xp.where(wins, fraction * step, search.step),
            change=xp.where(wins, change, search.change),
            damping=xp.where(wins, search.damping, damping),
            stretch=xp.where(stretches, 2 * search.stretch, search.stretch),
            done=xp.where(wins, ~stretches, stretching | ~(predicted > noise) | ~(damping > search.damping)),
        )

    zero = xp.zeros_like(noise)
    untried = _Search(0 * slopes, zero, zero, zero + 1, ~(local.decrement > noise))
    return loop(lambda search: ~search.done, attempt, untried)


def is_far_from_optimum(objective: Objective, local: Quadratic) -> Array:
    """Whether F is so low, and so steep, that it shows how far off the start was and nothing of the maximum."""
    depth, sizes = -xp.sum(local.level.terms), xp.where(objective.transform.bounded, 1, xp.abs(local.u))
    within_reach = xp.minimum(xp.abs(local.gradient) * sizes, (local.gradient * local.scale) ** 2)
    return (depth > _FAR_BELOW) & (xp.max(within_reach) > depth / 10)


def _search(objective: Objective, local: Quadratic, may_stretch: Array) -> _Search:
    """The best line search: along Newton's direction, and far from the optimum along each coordinate too.

    F can then be all but kinked in one coordinate, whose damping would hold back the others.
    """
    ones, zero = xp.ones_like(local.u), xp.zeros_like(local.delta)
    identity = xp.diag(ones)

    def advance(state: tuple[Any, _Search]) -> tuple[Any, _Search]:
        coordinate, best = state
        one_coordinate = local._replace(gradient=local.gradient * identity[coordinate], axes=identity, curvatures=ones)
        found = _line_search(objective, select(coordinate < 0, local, one_coordinate), may_stretch)
        return coordinate + 1, select(found.change > best.change, found, best)

    count = xp.where(is_far_from_optimum(objective, local), len(identity), 0)
    nothing = _Search(xp.zeros_like(local.u), zero, zero, zero, np.False_)
    return loop(lambda state: state[0] < count, advance, (np.int32(-1), nothing))[1]


def resolution(local: Quadratic) -> Array:
    """For each coordinate, about how much F changes with its last digit."""
    return local.diagonal * (epsilon(local.u) * local.u) ** 2


def is_pinched(local: Quadratic) -> Array:
    """Whether one row pins a coordinate down to its last digits, as a collapsing variance does to its mean.

    The noise that `level_at` measures is some 200 times this resolution, and hides every gain once it nears 1.
    """
    return resolution(local) > 1e-3 * xp.maximum(1, 1e-2 * xp.sum(xp.abs(local.level.terms)))


class _State(NamedTuple):
    climb: Climb
    next_step: Array
    rising: Any  # whether that step gains more than noise
    overflows: Any  # how many steps were rejected, for that or another reason
    done: Any


def climb(objective: Objective, start: Array, max_steps: Array) -> Climb:
    """Take damped Newton steps from `start` until none gains more than noise, or a variance collapses."""

    def advance(state: _State) -> _State:
        old, first = state.climb, state.climb.steps < 0
        new = examine(objective, xp.where(first, start, old.local.u + state.next_step))
        change = xp.sum(new.level.terms - old.local.level.terms)
        # A formula that cancels towards a bound gets noisier on the way, and there the noise passes for a gain.
        log_move = xp.max(xp.where(objective.transform.bounded, xp.abs(state.next_step), 0))
        in_noise = (log_move > 0.5) & (new.level.noise > 2 * old.local.level.noise)
        in_noise &= new.level.noise > old.local.decrement * xp.exp(-log_move)
        moves = first | (new.is_finite & ~in_noise & (state.rising | (change > -old.local.delta / 10)))
        local = select(moves, new, old.local)
        rejections = state.overflows + ~moves
        collapsed = moves & ~first & (change > 1e-3) & xp.any(is_pinched(local))
        now = Climb(local, xp.where(moves, state.next_step, old.step), old.steps + moves, collapsed)

        search = _search(objective, local, rejections == 0)
        rising = search.change > 0
        # Below the noise a search sees nothing, but one more full step still adds digits.
        polish = ~rising & state.rising & (local.decrement < local.delta)
        full_step = local.direction(xp.where(local.flat, 0, local.slopes / local.stiffness))
        step = xp.where(rising, search.step, full_step * allowed_fraction(objective, full_step))
        must_stop = (now.steps >= max_steps) | (rejections >= _MOST_REJECTIONS) | collapsed | ~local.is_finite
        retry = ~moves & state.rising
        next_step = xp.where(retry, state.next_step / 4, step)
        return _State(now, next_step, rising | retry, rejections, done=must_stop | ~(rising | polish | retry))

    zero, zeros, no, yes = xp.zeros((), start.dtype), xp.zeros_like(start), np.False_, np.True_
    level = Level(xp.zeros(objective.n_terms, start.dtype), zero)
    before_start = Climb(
        Quadratic(zeros, level, zeros, zeros, zeros, xp.outer(zeros, zeros), zeros), zeros, np.int32(-1), no
    )
    return loop(lambda state: ~state.done, advance, _State(before_start, zeros, yes, np.int32(0), no)).climb
