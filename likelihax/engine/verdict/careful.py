"""The careful test: climb as far as rounding allows, probe the likelihood there, and name what was found."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.engine.curvature.quadratic import Quadratic
from likelihax.engine.objective.objective import Objective
from likelihax.engine.solvers.damped_newton import Climb, climb, is_far_from_optimum, is_pinched
from likelihax.engine.status import Status
from likelihax.engine.verdict import probes
from likelihax.engine.verdict.outcome import UNKNOWN, Outcome
from likelihax.engine.verdict.without_hessian import find_redundant
from likelihax.support.execution.control import loop, select, update_if, xp
from likelihax.support.numerics.linalg import epsilon, scaled_eigh

_MOST_ROUNDS = 20
_MOST_ROUNDS_TO_REANCHOR = 3  # After these, a simplex's new reference entry alone starts no other round.


class _Round(NamedTuple):
    """The state after one climb and its probes."""

    verdict: Outcome
    anchor: Array
    resume_from: Array
    resume: Any
    rounds: Any


def careful(objective: Objective, start: Array, max_steps: Array) -> Outcome:
    """The verdict at the end of a climb from `start`, which resumes whenever a probe finds a better point."""
    transform = objective.transform

    def advance(state: _Round) -> _Round:
        anchored, steps = objective.anchored(state.anchor), state.verdict.steps
        end = climb(anchored, state.resume_from, max_steps - steps)
        steps += end.steps
        verdict, better = _judge(anchored, end, start, steps >= max_steps)
        improves = (better.increase > end.local.delta / 2) & ~end.collapsed & end.local.is_finite
        next_u = xp.where(improves, better.u, end.local.u)

        # A simplex's reference entry may have shrunk on the way, and only the other entries can be seen on a bound.
        anchor = transform.to_natural(next_u, state.anchor)
        has_new_reference = xp.any(transform.owners(anchor) != transform.owners(state.anchor))
        needs_new_anchor = has_new_reference & (verdict.status != Status.CONVERGED)
        next_u = xp.where(needs_new_anchor, transform.inside(transform.to_free(anchor, anchor)), next_u)
        may_go_on = (state.rounds < _MOST_ROUNDS) & end.local.is_finite & ~end.collapsed
        resumes = improves & may_go_on & (steps < max_steps)
        unfinished = xp.where(steps >= max_steps, Status.MAX_STEPS, Status.STALLED)
        status = xp.where(improves & (verdict.status != Status.UNBOUNDED), unfinished, verdict.status)
        # A probe's point may lie where the derivatives overflow, which says nothing against the last verdict.
        overflowed = ~end.local.is_finite & (state.rounds > 0)
        return _Round(
            verdict=select(overflowed, state.verdict, verdict._replace(status=status, steps=steps + resumes)),
            anchor=xp.where(needs_new_anchor, anchor, state.anchor),
            resume_from=next_u,
            resume=resumes | (needs_new_anchor & may_go_on & ~improves & (state.rounds < _MOST_ROUNDS_TO_REANCHOR)),
            rounds=state.rounds + 1,
        )

    theta, zero = objective.anchor, np.int32(0)
    unjudged = Outcome.plain(theta, zero, zero, xp.outer(theta, theta))
    verdict = loop(lambda state: state.resume, advance, _Round(unjudged, theta, start, np.bool_(True), zero)).verdict
    if not objective.hooks.rays:
        return verdict
    n_flat = verdict.n_aliased
    return verdict._replace(n_aliased=update_if(n_flat > 0, lambda _: _count_aliased(objective, start, n_flat), n_flat))


def _count_aliased(objective: Objective, like: Array, n_flat: Array) -> Array:
    """How many of a regression's flat axes are aliased: flat at the origin too, unlike one that ran off to infinity."""
    information = objective.derivatives(xp.zeros_like(like))[2]
    sizes = xp.abs(xp.diagonal(information))
    curvatures, _ = scaled_eigh(information, xp.where(sizes > 0, xp.rsqrt(sizes), 0))
    return xp.minimum(xp.sum(~(xp.abs(curvatures) >= epsilon(like) ** 0.5)), n_flat)  # NaN leaves `n_flat` as it is.


def _judge(objective: Objective, end: Climb, start: Array, out_of_steps: Array) -> tuple[Outcome, probes.Better]:
    """The verdict on the end of one climb, and the best point that its probes saw."""
    local, transform = end.local, objective.transform
    edges = probes.walk_edges(objective, local)
    errors = probes.try_errors(objective, local, edges)
    inside = objective.holding(edges.on_bound, local.u) if transform.bounded.any() else objective

    on_bound = objective.entries_of(edges.on_bound)
    at_edge = entries_at_edge(objective, inside, on_bound, local.u)
    escaped = objective.entries_of(edges.escaped)
    suspect = (errors.flagged | escaped) & ~at_edge

    # The share of a component that repeats another is flat, and rounding can make that look like a bound.
    repeated = find_redundant(objective, local.u)
    redundant = at_edge & repeated

    # The climb has levelled off if no real increase is left along the stiff axes, and little along any.
    stiff = xp.abs(local.curvatures) > epsilon(local.u) ** 0.5
    levelled = xp.sum(xp.where(stiff, local.slopes**2 / local.stiffness, 0)) / 2 <= local.delta
    levelled &= (local.decrement <= local.delta) | (~out_of_steps & (local.decrement < xp.sqrt(local.delta)))
    recedes, off_plateau = update_if(
        levelled & xp.any(suspect),
        lambda _: probes.runs_away(objective, local, suspect),
        (xp.asarray(False), probes.Better(xp.zeros_like(local.delta), local.u)),
    )
    blew_up = end.collapsed | (~levelled & _is_near_overflow(objective, local, start))
    blew_up &= ~is_far_from_optimum(objective, local)
    # The walk found nothing to gain along a coordinate on its bound, whose slope there is mere rounding.
    remaining = local._replace(gradient=xp.where(edges.on_bound, 0, local.gradient)).decrement
    is_maximum = (xp.minimum(remaining, local.decrement) <= local.delta / 4) & errors.concave

    status = xp.select(
        [
            ~local.is_finite,
            blew_up | (levelled & (recedes | xp.any(escaped))),
            levelled & xp.any(suspect | redundant),
            is_maximum & xp.any(at_edge),
            is_maximum,
            out_of_steps,
        ],
        [Status.NONFINITE, Status.UNBOUNDED, Status.SINGULAR, Status.AT_BOUND, Status.CONVERGED, Status.MAX_STEPS],
        Status.STALLED,
    )
    # Where two components coincide exactly, rounding can also keep the climb from seeming level.
    is_on_a_ridge = (status == Status.STALLED) & xp.any(repeated) & (local.decrement < xp.sqrt(local.delta))
    status, suspect = xp.where(is_on_a_ridge, Status.SINGULAR, status), suspect | (is_on_a_ridge & repeated)
    flagged = xp.where(blew_up, _collapsing_entries(objective, end), suspect | at_edge)
    cov = inside.covariance(local.u, xp.eye(transform.size, dtype=local.u.dtype), errors.whitened_axes)
    candidates = jax.tree.map(lambda *parts: xp.stack(parts), edges.better, errors.better, off_plateau)
    better = jax.tree.map(lambda parts: parts[xp.argmax(candidates.increase)], candidates)
    verdict = Outcome(objective.natural(local.u), status, flagged, on_bound, xp.where(blew_up, np.nan, cov), end.steps)
    if objective.hooks.rays:
        # A dispersion that is suspect is on its way to 0, and the likelihood to infinity.
        at_supremum = levelled & ~blew_up & ~xp.any(suspect & objective.entries_of(xp.asarray(transform.bounded)))
        verdict = verdict._replace(n_aliased=xp.where(at_supremum, xp.sum(local.flat), UNKNOWN))
    return verdict, better


def entries_at_edge(objective: Objective, inside: Objective, on_bound: Array, u: Array) -> Array:
    """The entries on their bounds, and those that `inside` pins by holding them there."""
    if objective.transform.is_entrywise:  # Then none is pinned, and two Jacobians need not be compiled.
        return on_bound
    return objective.transform.touching(on_bound) | (_can_move(objective, u) & ~_can_move(inside, u))


def _can_move(objective: Objective, u: Array) -> Array:
    """A mask of the entries of θ that some coordinate moves."""
    return xp.any(objective.jacobian(u) != 0, axis=1)


def _is_near_overflow(objective: Objective, local: Quadratic, start: Array) -> Array:
    """Whether a climb that is still rising has taken a parameter or its curvature to the end of the floats."""

    def log_size(u: Array) -> Array:
        return xp.where(objective.transform.bounded, xp.abs(u), xp.log1p(xp.abs(u)))

    extreme = xp.log(np.finfo(start.dtype).max) / 4
    too_far = (log_size(local.u) > extreme) & (log_size(local.u) > log_size(start) + 4)
    too_sharp = (xp.log(xp.abs(local.diagonal)) > extreme) & (xp.sum(local.level.terms) > 0)
    return xp.any(too_far | too_sharp)


def _collapsing_entries(objective: Objective, end: Climb) -> Array:
    """The entries behind a collapse: those that earned the last step's increase, and those that it pinched."""
    earned = xp.abs(end.local.gradient * end.step)
    culprits = (earned >= xp.max(earned) / 100) | is_pinched(end.local)
    return objective.transform.touching(objective.entries_of(culprits))
