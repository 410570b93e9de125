"""The loop that runs every method but Newton's, and stops it on the gain that is left rather than on its own word."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.verdict.gain import equilibrate, gain_left
from likelihax.support.linalg import epsilon
from likelihax.support.trees import loop, select, update_if


class Move(NamedTuple):
    u: Array
    memory: Any
    steps: Array
    promise: Array  # the method's own guess at the gain left: NaN if the move failed, 0 if it cannot go on


class Method(Protocol):
    """`scale` makes the coordinates comparable. It is measured anew for each round."""

    steps_per_round: int
    climbs: bool  # every step raises F, so a round that gains nothing is a stall

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        """The memory for a new round, given that of the last one (None at first)."""

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move: ...


class Driven(NamedTuple):
    u: Array
    steps: Array
    gain: Array  # a lower bound on what is left; exact enough if it is under the tolerance


class _State(NamedTuple):
    move: Move
    gain: Array
    patience: Array  # the promise under which a round ends early
    stalled: Array
    done: Array


def penalised_value(objective: Objective, u: Array) -> Array:
    """F, with the kinks of a lasso penalty included."""
    return objective.value(u) - objective.kinks(u) / objective.total_weight


def rounding_tolerance(value: Array, tol: Array) -> Array:
    """The gain that may be left by a method that steers by values of F, and so cannot see below their rounding."""
    return jnp.maximum(tol, 100 * epsilon(value) * jnp.maximum(1, jnp.abs(value)))


def drive(objective: Objective, method: Method, start: Array, tol: Array, max_steps: Array) -> Driven:
    eps = epsilon(start)
    target, stops_early = jnp.maximum(tol, eps) / 2, tol > 0

    def run_round(state: _State, scale: Array) -> _State:
        last_step = jnp.minimum(max_steps, state.move.steps + method.steps_per_round)

        def advance(old: Move) -> Move:
            new = method.move(objective, old.u, scale, old.memory, last_step - old.steps)
            return new._replace(u=select(jnp.isnan(new.promise), old.u, new.u), steps=old.steps + new.steps)

        def unfinished(move: Move) -> Array:
            return (move.steps < last_step) & (move.promise > jnp.where(stops_early, state.patience, -1))

        memory = method.begin(objective, state.move.u, scale, state.move.memory)
        move = loop(unfinished, advance, state.move._replace(memory=memory, promise=jnp.full_like(target, jnp.inf)))
        stalled = jnp.isnan(move.promise) | jnp.all(move.u == state.move.u)
        if method.climbs:
            stalled = ~(penalised_value(objective, move.u) > penalised_value(objective, state.move.u))
        patience = jnp.where(move.promise <= state.patience, state.patience / 100, state.patience)
        return state._replace(move=move, patience=patience, stalled=stalled)

    def advance(state: _State) -> _State:
        u = state.move.u
        scale = equilibrate(objective, u)
        value = objective.value(u)
        gain, step = gain_left(objective.on_orthant(u), u, scale, rounding_tolerance(value, tol))
        spent = state.move.steps >= max_steps
        done = spent | state.stalled | jnp.isnan(gain) | (stops_early & (gain <= target))
        if objective.problem.plan.method == "lbfgs" and not objective.problem.plan.hessian:
            # Measuring the gain has found the Newton step, which would cost L-BFGS dozens of its own.
            takes = stops_early & ~spent & (gain <= tol) & (objective.value(u + step) > value)
            state = state._replace(
                move=state.move._replace(u=jnp.where(takes, u + step, u), steps=state.move.steps + takes)
            )
            done |= takes
        return update_if(~done, lambda state: run_round(state, scale), state._replace(gain=gain, done=done))

    no, zero = jnp.bool_(False), jnp.zeros_like(target)
    move = Move(start, method.begin(objective, start, jnp.ones_like(start), None), jnp.int32(0), zero)
    end = loop(lambda state: ~state.done, advance, _State(move, zero, target / 10, no, no))
    # A stall with tol=0 counts as having run every step: the rest would change nothing.
    steps = jnp.where(~stops_early & end.stalled & ~jnp.isnan(end.move.promise), max_steps, end.move.steps)
    return Driven(end.move.u, steps, end.gain)
