"""The loop that runs every method but Newton's, and stops it on the Newton decrement rather than on its own word."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.curvature.matrix_free import equilibrate, newton_step
from likelihax.engine.objective.objective import Objective
from likelihax.engine.solvers.newton import Solution
from likelihax.support.execution.control import loop, select, update_if, xp
from likelihax.support.execution.kernels import long_loop
from likelihax.support.numerics.linalg import epsilon

SUFFICIENT_INCREASE = 1e-4  # Armijo's rule: the share of its predicted increase that a step must win


class Move(NamedTuple):
    """Where a method has got to, and what it carries to its next step."""

    u: Array
    memory: Any
    steps: Any
    predicted: Array  # the method's own guess at the increase that is left: NaN if it failed, 0 if it cannot go on


class Stepper:
    """A method, as a pytree node. `scale` makes the coordinates comparable, and is measured anew for each round."""

    steps_per_round: ClassVar[Any] = 200
    climbs: ClassVar[bool] = True  # Every step raises F, so a round that gains nothing is a stall.

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        """The memory for a new round, given that of the last one (None at first)."""
        return ()

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        """One move from `u`, of at most `budget` steps."""
        raise NotImplementedError


class _State(NamedTuple):
    move: Move
    decrement: Array
    patience: Array  # the predicted increase under which a round ends early
    stalled: Any
    done: Any


def penalised_value(objective: Objective, u: Array) -> Array:
    """F, with the kinks of a lasso penalty included."""
    return objective.value(u) - objective.kinks(u)


def rounding_tolerance(value: Array, tol: Array) -> Array:
    """The increase that may be left by a method that steers by values of F, and so cannot see below their rounding."""
    return xp.maximum(tol, 100 * epsilon(value) * xp.maximum(1, xp.abs(value)))


def backtrack(
    evaluate: Callable[[Array], tuple[Array, Array]], climbs: Callable[..., Array], value: Array, gradient: Array
) -> tuple[Array, tuple[Array, Array]]:
    """The first of the step lengths 1, 1/2, 1/4, … that `climbs`, and F and its gradient there by `evaluate`.

    It gives up at a length of ε. `value` and `gradient` are those at the start.
    """

    def halve(state: tuple[Array, Any]) -> tuple[Array, Any]:
        return state[0] / 2, evaluate(state[0] / 2)

    untried = xp.asarray(2, gradient.dtype), (value - np.inf, gradient)
    return loop(lambda state: ~climbs(*state) & (state[0] > epsilon(gradient)), halve, untried)


def measure(objective: Objective, u: Array, scale: Array, tol: Array) -> tuple[Array, Array, Array]:
    """F, the Newton step, and its decrement: a lower bound, which is exact enough if it is under the tolerance."""
    smooth = objective.on_orthant(u)
    value, gradient = smooth.gradient(u)
    return value, *newton_step(smooth, u, gradient, scale, rounding_tolerance(value, tol))


def _round(objective: Objective, stepper: Stepper, scale: Array, last_step: Array, patience: Array) -> tuple[Any, Any]:
    """The condition and the body of a loop of moves, until `last_step` or a predicted increase below `patience`."""

    def advance(old: Move) -> Move:
        new = stepper.move(objective, old.u, scale, old.memory, last_step - old.steps)
        return new._replace(u=select(xp.isnan(new.predicted), old.u, new.u), steps=old.steps + new.steps)

    return lambda move: (move.steps < last_step) & (move.predicted > patience), advance


def drive(
    objective: Objective, stepper: Stepper, start: Array, tol: Array, max_steps: Array, ends_by_newton: bool = False
) -> Solution:
    """Run the stepper in rounds, until the Newton decrement is under `tol`, or it stalls or runs out of steps.

    Measuring the decrement finds the Newton step, so a method that `ends_by_newton` takes it and saves dozens of steps.
    """
    target, stops_early = xp.maximum(tol, epsilon(start)) / 2, tol > 0

    def run_round(state: _State, scale: Array) -> _State:
        old = state.move
        last_step = xp.minimum(max_steps, old.steps + stepper.steps_per_round)
        limits = last_step, xp.where(stops_early, state.patience, -1)
        first = old._replace(memory=stepper.begin(objective, old.u, scale, old.memory), predicted=target + np.inf)
        move = long_loop(_round, first, objective, stepper, scale, *limits, compilable=objective.compilable)
        stalled = xp.isnan(move.predicted) | xp.all(move.u == old.u)
        if stepper.climbs:
            stalled = ~(penalised_value(objective, move.u) > penalised_value(objective, old.u))
        patience = xp.where(move.predicted <= state.patience, state.patience / 100, state.patience)
        return state._replace(move=move, patience=patience, stalled=stalled)

    def advance(state: _State) -> _State:
        move = state.move
        scale = equilibrate(objective, move.u)
        value, step, decrement = measure(objective, move.u, scale, tol)
        out_of_steps = move.steps >= max_steps
        done = out_of_steps | state.stalled | xp.isnan(decrement) | (stops_early & (decrement <= target))
        if ends_by_newton:
            takes_step = stops_early & ~out_of_steps & (decrement <= tol) & (objective.value(move.u + step) > value)
            move = move._replace(u=xp.where(takes_step, move.u + step, move.u), steps=move.steps + takes_step)
            done = done | takes_step
        state = state._replace(move=move, decrement=decrement, done=done)
        return update_if(~done, lambda state: run_round(state, scale), state)

    zero = xp.zeros_like(target)
    move = Move(start, stepper.begin(objective, start, xp.ones_like(start), None), np.int32(0), zero)
    first = _State(move, zero, target / 10, np.False_, np.False_)
    end = loop(lambda state: ~state.done, advance, first, is_search=True)
    # A stall with tol=0 counts as having run every step: the rest would change nothing.
    steps = xp.where(~stops_early & end.stalled & ~xp.isnan(end.move.predicted), max_steps, end.move.steps)
    return Solution(end.move.u, steps, end.decrement)
