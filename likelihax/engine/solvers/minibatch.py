"""An optax optimiser on a few rows at a time."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from likelihax.engine.chunks import take
from likelihax.engine.feed import Chunk
from likelihax.engine.objective import Objective
from likelihax.engine.problem import Problem
from likelihax.engine.solvers.driver import Move
from likelihax.engine.solvers.gradient import optax_step
from likelihax.support.arrays import whole_number
from likelihax.support.trees import Tree, loop

_EPOCHS_PER_ROUND = 10


@dataclasses.dataclass(frozen=True)
class Minibatch:
    optimizer: optax.GradientTransformation
    batch_size: int


def minibatch(optimizer: optax.GradientTransformation, batch_size: int) -> Minibatch:
    """A `method` whose steps each see `batch_size` random rows, drawn with the fit's `key`.

    A step at θ follows g_batch(θ) − g_batch(θ₀) + g_all(θ₀), where θ₀ is the start of the epoch. That noise vanishes at
    the maximum, so a constant learning rate reaches it. `steps` counts minibatches; the verdict uses all the rows.

    >>> import optax
    >>> x, method = jnp.arange(1000.0) / 1000, lhx.minibatch(optax.sgd(0.5), batch_size=100)
    >>> print(f"{lhx.fit(lambda mean, x: -((x - mean) ** 2) / 2, 0.0, x, method=method).check().params:.4f}")
    0.4995
    """
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"minibatch takes an optax optimiser such as optax.adam(0.01); got {optimizer!r}.")
    return Minibatch(optimizer, whole_number("batch_size", batch_size, 1))


class _Walk(NamedTuple):
    u: Array
    state: Tree  # the optimiser's
    steps: Array  # in all epochs


class Epochs:
    """One move is an epoch, and a pass for the full gradient at its end."""

    climbs = False

    def __init__(self, problem: Problem) -> None:
        plan, stream = problem.plan, problem.stream
        assert plan.batch_size and plan.n_rows
        n_rows = plan.n_rows if stream is None else stream.n_chunks * (plan.chunk_size or 1)
        self.batch_size = plan.batch_size
        self.steps_per_round = min(max(1000, _EPOCHS_PER_ROUND * math.ceil(n_rows / plan.batch_size)), 2**30)

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        if memory is not None:
            return memory
        return objective.problem.optimizer.init(objective.chart.as_tree(u)), jnp.int32(0), jax.grad(objective.loglik)(u)

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        problem, (state, taken, full_gradient) = objective.problem, memory

        def step(walk: _Walk, draw: Callable[[Array], tuple[Tree, Array, Array]]) -> _Walk:
            part = objective.rows.ready(*draw(jax.random.fold_in(problem.key, walk.steps)))
            weight = jnp.sum(part.weights)
            share = objective.totals.weight / jnp.where(weight > 0, weight, 1)
            correction = full_gradient - share * jax.grad(objective.loglik_of)(u, part)

            def estimate(v: Array) -> Array:
                loglik = share * objective.loglik_of(v, part) + correction @ (v - u)
                return (loglik - objective.penalty(v)) / objective.total_weight

            here = walk.u, walk.state, *jax.value_and_grad(estimate)(walk.u)
            update, state = optax_step(problem.optimizer, objective.chart.as_tree, estimate, *here)
            return _Walk(walk.u + update, state, walk.steps + 1)

        def through(walk: _Walk, rows: Problem) -> _Walk:
            last = jnp.minimum(taken + budget, walk.steps + math.ceil((rows.plan.n_rows or 1) / self.batch_size))
            draw = self._drawing_from(rows)
            return loop(lambda walk: walk.steps < last, lambda walk: step(walk, draw), walk)

        def through_chunk(walk: _Walk, chunk: Chunk) -> _Walk:
            return through(walk, problem.on_rows(chunk.data, chunk.weights, len(chunk.weights)))

        start = _Walk(u, state, taken)
        end = through(start, problem) if problem.stream is None else problem.stream.fold(through_chunk, start)
        loglik, gradient = jax.value_and_grad(objective.loglik)(end.u)
        slope = (gradient - jax.grad(objective.penalty)(end.u)) / objective.total_weight
        promise = jnp.sum((slope * scale) ** 2) / 2 + 0 * loglik
        promise = jnp.where(jnp.isfinite(promise), promise, jnp.nan)
        return Move(end.u, (end.state, end.steps, gradient), end.steps - taken, promise)

    def _drawing_from(self, rows: Problem) -> Callable[[Array], tuple[Tree, Array, Array]]:
        """From a key to rows, their weights, and which of them count."""
        stand_in = 0 if rows.weights is None else jnp.argmax(rows.weights)  # A row of weight 0 may hold anything.

        def draw(key: Array) -> tuple[Tree, Array, Array]:
            positions = jax.random.randint(key, (self.batch_size,), 0, rows.plan.n_rows or 1)
            weights = take(rows, positions)[1]
            return take(rows, jnp.where(weights != 0, positions, stand_in))[0], weights, weights != 0

        return draw
