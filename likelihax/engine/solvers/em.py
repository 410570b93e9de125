"""Expectation-maximisation. It climbs for as long as its steps are the cheapest, and never decides that it is done."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.engine.data.rows import Chunk
from likelihax.engine.objective.likelihood import Likelihood
from likelihax.engine.objective.objective import Objective
from likelihax.support.execution.control import select, xp
from likelihax.support.execution.kernels import kernel, long_loop
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.trees import Tree

# While a step gains more than this per unit of weight, EM may still be choosing its basin.
_SETTLED = 1e-5
# A probability is vanishing if it is this near a bound, and a step multiplies that distance by less than this.
_NEAR_A_BOUND, _SHRINKING = 1e-3, 0.9
_GROWING = 1.05  # One whose distance is multiplied by more is coming back.


class Step(NamedTuple):
    theta: Array
    value: Array  # F at `theta`
    following: Array  # where the M step leads
    collapsed: Array  # the entries of `following` at which the likelihood is infinite


def em_step(objective: Objective, theta: Array) -> Step:
    """F at `theta`, and the point to which one E step and one M step lead."""
    loglik, expected = objective.likelihood.reduce(_expect, theta, merge=_merge)
    return Step(theta, _penalised(objective, loglik, theta), *_maximise(objective, theta, expected))


def _expect(likelihood: Likelihood, chunk: Chunk, theta: Array) -> tuple[Array, Tree]:
    model, statistics = likelihood.model, likelihood.prepared.totals.statistics
    if likelihood.prepared.whole is None and statistics is not None:  # What `expect` passes on gets merged.
        if likelihood.rows.n_shards > 1 or likelihood.rows.stream or has_user_code(model):
            statistics = model.statistics(*chunk[:2])
        else:  # A built-in model does no more with them, so the first chunk can bring those of all.
            statistics = jax.tree.map(lambda part: xp.where(chunk.number == 0, part, xp.zeros_like(part)), statistics)
    return model.expect(likelihood.transform.layout.unravel(theta), *chunk[:2], statistics)


def _merge(model: Any, one: tuple[Array, Tree], other: tuple[Array, Tree]) -> tuple[Array, Tree]:
    return one[0] + other[0], model.merge(one[1], other[1])


@kernel
def _maximise(objective: Objective, theta: Array, expected: Tree) -> tuple[Array, Array]:
    """The M step's flat parameters, and a mask of those at which the likelihood is infinite."""
    model, transform, layout = objective.likelihood.model, objective.transform, objective.transform.layout
    expected = objective.smoothed(expected)
    params = model.closed_form(expected)
    following, collapsed = layout.ravel(params).astype(theta.dtype), xp.zeros(theta.shape, bool)
    if objective.hooks.degenerate:
        collapsed, unidentified = map(layout.ravel, model.degenerate(params, expected))
        following = xp.where(unidentified, theta, following)

    # EM multiplies probabilities, so one that rounded to 0 could never come back.
    eps = epsilon(theta)
    following = xp.where(transform.probabilities, xp.maximum(following, eps**2), following)
    following = xp.where(transform.binary_probabilities, xp.minimum(following, 1 - eps), following)
    if transform.fixed.any():
        anchor = xp.where(transform.fixed, theta, following)
        renormalised = transform.to_natural(transform.to_free(anchor, anchor), anchor)
        following = xp.where(transform.probabilities, renormalised, anchor)
    return following, collapsed & ~transform.fixed


def _penalised(objective: Objective, loglik: Array, theta: Array) -> Array:
    return (loglik - objective.smooth_penalty(theta[:0], theta)) / objective.total_weight


def next_increase(objective: Objective, step: Step) -> Array:
    """What one more step would gain. Much proves that this is no maximum; little proves nothing."""
    loglik = objective.likelihood.value(objective.likelihood.shift(step.following, 1))
    return _penalised(objective, loglik, step.following) - step.value


def _slack(objective: Objective, theta: Array) -> Array:
    """Each probability's distance from its bound, and 1 for the other entries."""
    transform = objective.transform
    from_zero = xp.where(transform.probabilities, theta, 1)
    return xp.where(transform.binary_probabilities, xp.minimum(theta, 1 - theta), from_zero)


def vanishing(objective: Objective, step: Step) -> Array:
    """A mask of the probabilities that are on their way to a bound, or have arrived."""
    now, then = _slack(objective, step.theta), _slack(objective, step.following)
    return (then <= 2 * epsilon(now)) | ((then < _NEAR_A_BOUND) & (then < _SHRINKING * now))


class _State(NamedTuple):
    step: Step
    increase: Array
    steps: Any
    done: Any


def _steps(objective: Objective, tol: Array, max_steps: Array) -> tuple[Any, Any]:
    """The condition and the body of EM's loop."""
    steps_like_a_finish = 20 + 5 * min(objective.transform.size, 100)

    def advance(state: _State) -> _State:
        new = em_step(objective, state.step.following)
        moves = xp.isfinite(new.value) | (state.steps < 0)
        increase, goal = new.value - state.step.value, xp.maximum(tol, epsilon(new.value) * xp.abs(new.value))
        # At the present rate, the goal is more steps away than a finish by Newton's method costs.
        is_slow = xp.log(increase / goal) > steps_like_a_finish * xp.log(state.increase / increase)
        # A tiny probability that grows gains nothing yet, and no other method can see it without a Hessian.
        reviving = xp.any(_slack(objective, new.following) > _GROWING * _slack(objective, new.theta))
        has_settled = is_slow & (increase < xp.minimum(_SETTLED, state.increase))
        hands_over = (tol > 0) & ((increase <= goal) | has_settled) & ~reviving
        broken = xp.any(new.collapsed) | ~xp.isfinite(new.value + xp.sum(new.following))
        steps = state.steps + moves
        return _State(select(moves, new, state.step), increase, steps, broken | hands_over | (steps >= max_steps))

    return lambda state: ~state.done, advance


def ascend(objective: Objective, start: Array, tol: Array, max_steps: Array) -> tuple[Step, Array]:
    """The last finite point, and the number of steps to it."""
    infinity = xp.full((), np.inf, start.dtype)
    before_start = Step(start, -infinity, start, xp.zeros(start.shape, bool))
    first = _State(before_start, infinity, np.int32(-1), np.False_)
    compilable = objective.compilable and not objective.likelihood.shares_cores
    end = long_loop(_steps, first, objective, tol, max_steps, compilable=compilable, is_search=True)
    return end.step, end.steps
