"""An optax optimiser on a few rows at a time."""

import dataclasses
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.data.chunks import take
from likelihax.engine.data.rows import Chunk, Rows
from likelihax.engine.objective.objective import Objective
from likelihax.engine.solvers.driver import Move, Stepper
from likelihax.engine.solvers.first_order import first_state, is_optimizer, optax_step, predicted_increase
from likelihax.support.execution.control import xp
from likelihax.support.execution.kernels import long_loop
from likelihax.support.inputs.settings import whole_number
from likelihax.support.trees import Tree, node, replaced, static

if TYPE_CHECKING:
    import optax


_EPOCHS_PER_ROUND = 10


@dataclasses.dataclass(frozen=True)
class Minibatch:
    """What `minibatch` returns."""

    optimizer: "optax.GradientTransformation"
    batch_size: int


def minibatch(optimizer: "optax.GradientTransformation", batch_size: int) -> Minibatch:
    """A `method` whose steps each see `batch_size` random rows, drawn with the fit's `key`.

    A step at θ follows g_batch(θ) − g_batch(θ₀) + g_all(θ₀), where θ₀ is the start of the epoch. That noise vanishes at
    the maximum, so a constant learning rate reaches it. `steps` counts minibatches; the verdict uses all the rows.

    Args:
        optimizer: An optax optimiser, such as `optax.adam(0.01)`.
        batch_size: How many rows each step draws, with replacement.

    >>> import optax
    >>> x, method = jnp.arange(1000.0) / 1000, lhx.minibatch(optax.sgd(0.5), batch_size=100)
    >>> print(f"{lhx.fit(lambda mean, x: -((x - mean) ** 2) / 2, 0.0, x, method=method).check().params:.4f}")
    0.4995
    """
    if not is_optimizer(optimizer):
        raise ValueError(f"minibatch takes an optax optimiser such as optax.adam(0.01); got {optimizer!r}.")
    return Minibatch(optimizer, whole_number("batch_size", batch_size, 1))


class _Walk(NamedTuple):
    u: Array
    state: Tree  # the optimiser's
    steps: Array  # in all epochs


@node
class Epochs(Stepper):
    """Variance-reduced minibatch steps. One move is an epoch, and a pass for the full gradient at its end."""

    optimizer: "optax.GradientTransformation"
    rows: Rows
    key: Array
    batch_size: int = static()

    climbs = False

    @property
    def steps_per_round(self) -> int:
        n_rows = self.rows.count if self.rows.stream is None else self.rows.stream.n_rows
        return min(max(1000, _EPOCHS_PER_ROUND * math.ceil((n_rows or 1) / self.batch_size)), 2**30)

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        return memory or (first_state(self.optimizer, u, on=objective.transform), np.int32(0), objective.gradient(u)[1])

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        (state, taken, full_gradient), stream = memory, self.rows.stream
        parts: Iterable[Rows] = [self.rows]
        if stream is not None:
            parts = (self.rows.with_data(chunk.data, chunk.weights, len(chunk.weights)) for chunk in stream.read())
        walk = _Walk(u, state, taken)
        for rows in parts:
            last = xp.minimum(taken + budget, walk.steps + math.ceil((rows.count or 1) / self.batch_size))
            walk = long_loop(_steps, walk, replaced(self, rows=rows), objective, u, full_gradient, last)
        value, gradient = objective.gradient(walk.u)
        memory = walk.state, walk.steps, gradient
        return Move(walk.u, memory, walk.steps - taken, predicted_increase(value, gradient, scale))


def _steps(epochs: Epochs, objective: Objective, origin: Array, full_gradient: Array, last: Array) -> tuple[Any, Any]:
    """The condition and the body of a loop of steps, up to number `last`, in an epoch that began at `origin`."""
    rows, likelihood = epochs.rows, objective.likelihood
    stand_in = 0 if rows.weights is None else jnp.argmax(rows.weights)  # A row of weight 0 may hold anything.

    def draw(key: Array) -> Chunk:
        """A random minibatch, with weights that add up to those of all the rows."""
        positions = jax.random.randint(key, (epochs.batch_size,), 0, rows.count or 1)
        weights = take(rows, positions)[1]
        share = likelihood.prepared.totals.weight / jnp.where(jnp.any(weights > 0), jnp.sum(weights), 1)
        return Chunk(take(rows, jnp.where(weights != 0, positions, stand_in))[0], share * weights, weights != 0)

    def advance(walk: _Walk) -> _Walk:
        on_batch = replaced(objective, likelihood=likelihood.on_chunk(draw(jax.random.fold_in(epochs.key, walk.steps))))
        estimate = replaced(on_batch, linear=full_gradient - on_batch.gradient(origin)[1])
        here = walk.u, walk.state, *estimate.gradient(walk.u)
        u, state = optax_step(epochs.optimizer, objective.transform, estimate.differentiable(), *here)
        return _Walk(u, state, walk.steps + 1)

    return lambda walk: walk.steps < last, advance
