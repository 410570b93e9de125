"""The careful test: climb as far as rounding allows, probe the likelihood there, and name what was found."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.solvers.climb import Climb, climb, is_pinched
from likelihax.engine.status import Status
from likelihax.engine.verdict import probes
from likelihax.engine.verdict.large import find_redundant
from likelihax.engine.verdict.local import Local
from likelihax.support.linalg import epsilon
from likelihax.support.trees import loop, update_if

_MOST_ROUNDS = 20


class Verdict(NamedTuple):
    theta: Array
    status: Array
    flagged: Array  # over θ
    on_bound: Array  # over θ: the entries whose own coordinate is on its bound
    cov: Array | None
    steps: Array


class _Round(NamedTuple):
    verdict: Verdict
    anchor: Array
    resume_from: Array
    resume: Array
    rounds: Array


def careful(objective: Objective, start: Array, max_steps: Array) -> Verdict:
    chart = objective.chart

    def advance(state: _Round) -> _Round:
        here, steps = dataclasses.replace(objective, anchor=state.anchor), state.verdict.steps
        end = climb(here, state.resume_from, max_steps - steps)
        steps += end.steps
        verdict, better = _judge(here, end, start, steps >= max_steps)
        improves = (better.gain > end.local.delta / 2) & ~end.collapsed & end.local.is_finite
        next_u = jnp.where(improves, better.u, end.local.u)

        # A simplex's reference entry may have shrunk on the way, and only the other entries can be seen on a bound.
        anchor = chart.to_natural(next_u, state.anchor)
        stale = jnp.any(chart.owners(anchor) != chart.owners(state.anchor)) & (verdict.status != Status.CONVERGED)
        next_u = jnp.where(stale, chart.inside(chart.to_free(anchor, anchor)), next_u)
        may_go_on = (state.rounds < _MOST_ROUNDS) & end.local.is_finite & ~end.collapsed
        resumes = improves & may_go_on & (steps < max_steps)
        unfinished = jnp.where(steps >= max_steps, Status.MAX_STEPS, Status.STALLED)
        status = jnp.where(improves & (verdict.status != Status.UNBOUNDED), unfinished, verdict.status)
        return _Round(
            verdict._replace(status=status, steps=steps + resumes),
            jnp.where(stale, anchor, state.anchor),
            next_u,
            resumes | (stale & may_go_on & ~improves & (state.rounds < 3)),
            state.rounds + 1,
        )

    theta, zero = objective.anchor, jnp.int32(0)
    nowhere = jnp.zeros(theta.shape, bool)
    unjudged = Verdict(theta, zero, nowhere, nowhere, jnp.outer(theta, theta), zero)
    return loop(lambda state: state.resume, advance, _Round(unjudged, theta, start, jnp.bool_(True), zero)).verdict


def _judge(objective: Objective, end: Climb, start: Array, out_of_steps: Array) -> tuple[Verdict, probes.Better]:
    local, chart = end.local, objective.chart
    edges = probes.walk_edges(objective, local)
    errors = probes.try_errors(objective, local, edges)
    inside = objective.holding(edges.on_bound, local.u) if chart.bounded.any() else objective

    on_bound = chart.entries_of(edges.on_bound, objective.anchor)
    at_edge = entries_at_edge(objective, inside, on_bound, local.u)
    escaped = chart.entries_of(edges.escaped, objective.anchor)
    suspect = (errors.flagged | escaped) & ~at_edge

    # The share of a component that repeats another is flat, and rounding can make that look like a bound.
    spare = at_edge & find_redundant(objective, local.u)

    stiff = jnp.abs(local.curvatures) > epsilon(local.u) ** 0.5
    levelled = jnp.sum(jnp.where(stiff, local.slopes**2 / local.stiffness, 0)) / 2 <= local.delta
    levelled &= (local.gain <= local.delta) | (~out_of_steps & (local.gain < jnp.sqrt(local.delta)))
    on_ray, off_plateau = update_if(
        levelled & jnp.any(suspect),
        lambda _: probes.runs_away(objective, local, suspect),
        (jnp.bool_(False), probes.Better(jnp.zeros_like(local.delta), local.u)),
    )
    blew_up = end.collapsed | (~levelled & _left_the_range(objective, local, start))
    is_maximum = (local.gain <= local.delta / 4) & errors.concave

    status = jnp.select(
        [
            ~local.is_finite,
            blew_up | (levelled & (on_ray | jnp.any(escaped))),
            levelled & jnp.any(suspect | spare),
            is_maximum & jnp.any(at_edge),
            is_maximum,
            out_of_steps,
        ],
        [Status.NONFINITE, Status.UNBOUNDED, Status.SINGULAR, Status.AT_BOUND, Status.CONVERGED, Status.MAX_STEPS],
        Status.STALLED,
    )
    flagged = jnp.where(blew_up, _still_paying(objective, end), suspect | at_edge)
    cov = jnp.where(
        blew_up, jnp.nan, inside.covariance(local.u, jnp.eye(chart.size, dtype=local.u.dtype), errors.whitened_axes)
    )
    candidates = jax.tree.map(lambda *parts: jnp.stack(parts), edges.better, errors.better, off_plateau)
    better = jax.tree.map(lambda parts: parts[jnp.argmax(candidates.gain)], candidates)
    return Verdict(objective.natural(local.u), status, flagged, on_bound, cov, end.steps), better


def entries_at_edge(objective: Objective, inside: Objective, on_bound: Array, u: Array) -> Array:
    """The entries on their bounds, and those that `inside` pins by holding them there."""
    return objective.chart.touching(on_bound) | (_can_move(objective, u) & ~_can_move(inside, u))


def _can_move(objective: Objective, u: Array) -> Array:
    return jnp.any(jax.jacfwd(objective.natural)(u) != 0, axis=1)


def _left_the_range(objective: Objective, local: Local, start: Array) -> Array:
    """Whether a climb that is still rising has taken a parameter or its curvature to the end of the floats."""

    def log_size(u: Array) -> Array:
        return jnp.where(objective.chart.bounded, jnp.abs(u), jnp.log1p(jnp.abs(u)))

    extreme = jnp.log(jnp.finfo(start.dtype).max) / 4
    too_far = (log_size(local.u) > extreme) & (log_size(local.u) > log_size(start) + 4)
    too_sharp = (jnp.log(jnp.abs(local.diagonal)) > extreme) & (jnp.sum(local.level.terms) > 0)
    return jnp.any(too_far | too_sharp)


def _still_paying(objective: Objective, end: Climb) -> Array:
    """The entries behind a collapse: those that earned the last step's gain, and those that it pinched."""
    earned = jnp.abs(end.local.gradient * end.step)
    culprits = (earned >= jnp.max(earned) / 100) | is_pinched(end.local)
    return objective.chart.touching(objective.chart.entries_of(culprits, objective.anchor))
