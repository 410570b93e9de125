"""The first pass: plain Newton steps with a cheap safeguard. What it cannot settle goes to `climb`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.protocol import has
from likelihax.engine.verdict.quick import (
    STEADY,
    STEADY_BESIDE_A_SAMPLE,
    has_flattened,
    is_faint,
    is_strict_maximum,
)
from likelihax.support.linalg import Inverse, epsilon, invert
from likelihax.support.tracing import has_user_code
from likelihax.support.trees import loop, select

_MOST_STEPS = 40
LONGEST_LOG_STEP = 4.0


class Reached(NamedTuple):
    u: Array
    inverse_information: Array
    pivots: Array
    steps: Array
    accepted: Array  # by the quick test
    concave: Array  # at every point on the way


class Guide(NamedTuple):
    """The pivots of another Hessian whose steps led to the start, and the gain that they set out from."""

    pivots: Array
    gain: Array


class _Point(NamedTuple):
    u: Array
    value: Array
    step: Array
    gain: Array
    inverse: Inverse


class _State(NamedTuple):
    point: _Point
    length: Array  # the fraction of the step to try next
    steps: Array
    drifting: Array  # steps in a row whose gain fell by 1/e, as it does on the way to infinity
    accepted: Array
    doubtful: Array  # for good, so that the careful test must decide
    concave: Array
    sharpest: Array  # each pivot's largest value on the way


def allowed_fraction(objective: Objective, step: Array, longest: Array | float = LONGEST_LOG_STEP) -> Array:
    """How much of a step moves no log or logit coordinate by more than `longest`."""
    if not objective.chart.bounded.any():
        return jnp.ones((), step.dtype)
    return jnp.minimum(1, longest / jnp.max(jnp.where(objective.chart.bounded, jnp.abs(step), 0)))


def newton(objective: Objective, start: Array, tol: Array, max_steps: Array, guide: Guide | None = None) -> Reached:
    eps = epsilon(start)
    problem = objective.problem
    strides = has(problem.model, "first_stride") and problem.start is None and problem.plan.method == "newton"
    needs_value = not (strides and objective.chart.is_identity and guide is None)
    stops_early, may_cancel = tol > 0, has_user_code(problem.model)

    def unfinished(state: _State) -> Array:
        hopeful = (state.steps < _MOST_STEPS) & (state.drifting < 3) & (state.length > 1e-6) & ~state.doubtful
        return (state.steps < max_steps) & (~stops_early | (hopeful & ~state.accepted))

    def advance(state: _State) -> _State:
        old = state.point
        u = old.u + state.length * old.step
        value, gradient, information = objective.derivatives(u)
        inverse = invert(information)
        step = jnp.sum(inverse.matrix * gradient, axis=1)
        new = _Point(u, value if needs_value else old.value, step, jnp.sum(gradient * step) / 2, inverse)

        better = jnp.isfinite(new.gain)
        if needs_value:
            # Where terms cancel, the last gains drown in the values' rounding, and only the gradient shows them.
            homing = (old.gain < eps**0.5) & (new.gain >= 0) & (new.gain < old.gain / 100)
            better &= jnp.isfinite(value) & (homing | (value >= old.value - 256 * eps * (1 + jnp.abs(value))))
        full_step = better & (state.length == 1)
        slack = STEADY if guide is None else jnp.where(state.steps < 0, STEADY_BESIDE_A_SAMPLE, STEADY)
        steady = jnp.abs(inverse.pivots - old.inverse.pivots) < slack * old.inverse.pivots
        accepted = full_step & is_strict_maximum(new.gain, jnp.maximum(tol, eps), inverse, old.gain, steady)
        accepted &= ~has_flattened(inverse, state.sharpest, objective.chart.bounded)
        doubtful = state.doubtful | (may_cancel & better & jnp.any(is_faint(inverse.pivots, objective.chart.bounded)))
        drifts = full_step & (new.gain < 1e-3) & (jnp.abs(new.gain / old.gain - 0.37) < 0.06)
        shorter = jnp.where(state.steps < 0, 0, state.length / 4)
        concave = jnp.all(inverse.pivots > 0)
        # In a convex stretch the step's length is a guess, and a wrong one costs a Hessian, so it starts short.
        wary = jnp.minimum((state.steps + 2).astype(u.dtype) / 2, LONGEST_LOG_STEP)
        length = allowed_fraction(objective, step, jnp.where(concave, LONGEST_LOG_STEP, wary))
        if not needs_value:
            length = jnp.where(state.steps < 0, problem.model.first_stride(new.gain), length)
        return _State(
            point=select(better, new, old),
            length=jnp.where(better, length, shorter),
            steps=state.steps + 1,
            drifting=jnp.where(drifts, state.drifting + 1, 0),
            accepted=accepted & ~doubtful,
            doubtful=doubtful,
            concave=state.concave & (~better | concave),
            sharpest=jnp.fmax(state.sharpest, jnp.where(better, inverse.pivots, 0)),
        )

    zero, zeros = jnp.zeros((), start.dtype), jnp.zeros_like(start)
    pivots, gain = guide or (zeros, zero)
    before_start = _Point(start, zero - jnp.inf, zeros, gain, Inverse(jnp.outer(zeros, zeros), pivots, zero))
    end = loop(
        unfinished,
        advance,
        _State(
            before_start,
            zero + 1,
            jnp.int32(-1),
            jnp.int32(0),
            jnp.bool_(False),
            jnp.bool_(False),
            jnp.bool_(True),
            zeros,
        ),
    )
    # The step already computed doubles the number of correct digits for nothing.
    polish = end.accepted & (end.steps < max_steps)
    u = jnp.where(polish, end.point.u + end.point.step, end.point.u)
    return Reached(u, end.point.inverse.matrix, end.point.inverse.pivots, end.steps + polish, end.accepted, end.concave)
