"""Expectation-maximisation. It climbs for as long as its steps are the cheapest, and never decides that it is done."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.protocol import has
from likelihax.engine.rows import Part
from likelihax.engine.solvers.closed_form import smoothed
from likelihax.support.linalg import epsilon
from likelihax.support.trees import Tree, loop, select

# While a step gains more than this per unit of weight, EM may still be choosing its basin.
_SETTLED = 1e-5


class Step(NamedTuple):
    theta: Array
    value: Array  # F at `theta`
    following: Array  # where the M step leads
    collapsed: Array  # the entries of `following` at which the likelihood is infinite


def em_step(objective: Objective, theta: Array) -> Step:
    model, chart, layout = objective.problem.model, objective.chart, objective.chart.layout
    loglik, expected = _expect(objective, layout.unravel(theta))
    expected = smoothed(objective, expected)
    params = model.closed_form(expected)
    following, collapsed = layout.ravel(params).astype(theta.dtype), jnp.zeros(theta.shape, bool)
    if has(model, "degenerate"):
        collapsed, unidentified = map(layout.ravel, model.degenerate(params, expected))
        following = jnp.where(unidentified, theta, following)

    # EM multiplies probabilities, so one that rounded to 0 could never come back.
    eps = epsilon(theta)
    following = jnp.where(chart.probabilities, jnp.maximum(following, eps**2), following)
    following = jnp.where(chart.binary_probabilities, jnp.minimum(following, 1 - eps), following)
    if chart.fixed.any():
        anchor = jnp.where(chart.fixed, theta, following)
        shared_out = chart.to_natural(chart.to_free(anchor, anchor), anchor)
        following = jnp.where(chart.probabilities, shared_out, anchor)
    return Step(theta, _penalised(objective, loglik, theta), following, collapsed & ~chart.fixed)


def _expect(objective: Objective, params: Tree) -> tuple[Array, Tree]:
    model, rows = objective.problem.model, objective.rows

    def of_part(part: Part) -> tuple[Array, Tree]:
        # What `expect` passes on from the statistics gets merged, so it must be the part's own.
        given = part.data, part.weights
        is_all = rows.whole is not None or objective.statistics is None
        return model.expect(params, *given, objective.statistics if is_all else model.statistics(*given))

    return rows.reduce(of_part, lambda one, other: (one[0] + other[0], model.merge(one[1], other[1])))


def _penalised(objective: Objective, loglik: Array, theta: Array) -> Array:
    return (loglik - objective.penalty(theta[:0], theta)) / objective.total_weight


def next_gain(objective: Objective, step: Step) -> Array:
    """What one more step would gain. A large gain proves that this is no maximum; a small one proves nothing."""
    return _penalised(objective, objective.loglik_at(step.following), step.following) - step.value


def _slack(objective: Objective, theta: Array) -> Array:
    """Each probability's distance from its bound, and 1 for the other entries."""
    chart = objective.chart
    return jnp.where(
        chart.binary_probabilities, jnp.minimum(theta, 1 - theta), jnp.where(chart.probabilities, theta, 1)
    )


def vanishing(objective: Objective, step: Step) -> Array:
    """The probabilities that are on their way to a bound, or have arrived."""
    now, then = _slack(objective, step.theta), _slack(objective, step.following)
    return (then <= 2 * epsilon(now)) | ((then < 1e-3) & (then < 0.9 * now))


class _State(NamedTuple):
    step: Step
    gain: Array
    steps: Array
    done: Array


def ascend(objective: Objective, start: Array) -> tuple[Step, Array]:
    """The last finite point, and the number of steps to it."""
    problem, eps = objective.problem, epsilon(start)
    steps_like_a_finish = 20 + 5 * min(objective.chart.size, 100)

    def advance(state: _State) -> _State:
        new = em_step(objective, state.step.following)
        moves = jnp.isfinite(new.value) | (state.steps < 0)
        gain, goal = new.value - state.step.value, jnp.maximum(problem.tol, eps * jnp.abs(new.value))
        crawls = (gain < _SETTLED) & (jnp.log(gain / goal) > steps_like_a_finish * jnp.log(state.gain / gain))
        # A tiny probability that grows gains nothing yet, and no other method can see it without a Hessian.
        reviving = jnp.any(_slack(objective, new.following) > 1.05 * _slack(objective, new.theta))
        hands_over = (problem.tol > 0) & ((gain <= goal) | (crawls & (gain < state.gain))) & ~reviving
        broken = jnp.any(new.collapsed) | ~jnp.isfinite(new.value + jnp.sum(new.following))
        steps = state.steps + moves
        return _State(select(moves, new, state.step), gain, steps, broken | hands_over | (steps >= problem.max_steps))

    infinity = jnp.full((), jnp.inf, start.dtype)
    unborn = Step(start, -infinity, start, jnp.zeros(start.shape, bool))
    end = loop(lambda state: ~state.done, advance, _State(unborn, infinity, jnp.int32(-1), jnp.bool_(False)))
    return end.step, end.steps
