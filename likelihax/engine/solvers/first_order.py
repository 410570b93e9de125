"""Methods that need only gradients: optax's L-BFGS, any optax optimiser, and jax.scipy's BFGS."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from likelihax.engine.objective.objective import Objective
from likelihax.engine.parameters.transform import Transform
from likelihax.engine.solvers.driver import SUFFICIENT_INCREASE, Move, Stepper, backtrack
from likelihax.support.execution.control import cast_like, each, xp
from likelihax.support.execution.kernels import jax_kernel, small_program
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.trees import Tree, node


def _optax() -> Any:
    """optax, imported on first use. Most fits never need it, and it would add a third to our import time."""
    return importlib.import_module("optax")


def is_optimizer(method: Any) -> bool:
    return not isinstance(method, str) and isinstance(method, _optax().GradientTransformation)


def _scaled_loss(objective: Objective, origin: Array, scale: Array) -> Callable[[Array], Array]:
    """−F as a function of a scaled offset from `origin`, and +∞ wherever F is not finite."""
    function = objective.differentiable()

    def loss(offset: Array) -> Array:
        value = -function(origin + scale * offset)
        return jnp.where(jnp.isfinite(value), value, jnp.inf)

    return loss


@jax_kernel
def _empty_history(offset: Array) -> Tree:
    return _optax().lbfgs().init(offset)


@node
class Lbfgs(Stepper):
    """optax's L-BFGS. Each round starts afresh, in coordinates scaled to the curvature, so units do not matter."""

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        offset = xp.zeros_like(u)
        return u, offset, _empty_history(offset)

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        origin, offset, state = jax.tree.map(jnp.asarray, memory)
        loss = _scaled_loss(objective, origin, scale)
        value, gradient = _optax().value_and_grad_from_state(loss)(offset, state=state)
        update, state = _optax().lbfgs().update(gradient, state, offset, value=value, grad=gradient, value_fn=loss)
        offset += update.astype(u.dtype)
        reached = _optax().tree.get(state, "value") + 0 * jnp.sum(_optax().tree.get(state, "grad"))
        predicted = jnp.where(reached <= value + 1e-6 * jnp.abs(value), jnp.abs(gradient @ update), jnp.nan)
        return Move(origin + scale * offset, (origin, offset, state), np.int32(1), predicted)


@small_program
def _preconditioned(gradient: Array, offset: Array, history: Tree) -> tuple[Array, Tree]:
    """L-BFGS's inverse Hessian times the gradient, and the updated history."""
    return _optax().scale_by_lbfgs().update(gradient, history, offset)


@small_program
def _no_history(offset: Array) -> Tree:
    return _optax().scale_by_lbfgs().init(offset)


@node
class BacktrackingLbfgs(Lbfgs):
    """optax's direction, halved until it climbs. That takes more steps than its line search, but compiles sooner."""

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        offset = xp.zeros_like(u)
        return u, offset, _no_history(offset), objective.gradient(u)

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        origin, offset, history, (value, gradient) = memory
        descent, history = _preconditioned(-gradient * scale, offset, history)
        promised, rounding = -(gradient * scale) @ descent, 16 * epsilon(u) * (1 + xp.abs(value))

        def climbs(length: Array, reached: tuple[Array, Array]) -> Array:
            new_value = reached[0] + 0 * xp.sum(reached[1])  # NaN unless the gradient is finite too
            return new_value >= value + SUFFICIENT_INCREASE * length * promised - rounding

        def evaluate(length: Array) -> tuple[Array, Array]:
            return objective.gradient(origin + scale * (offset - length * descent))

        length, reached = backtrack(evaluate, climbs, value, gradient)
        offset = offset - length * descent
        predicted = xp.where(climbs(length, reached) & (promised >= 0), promised, np.nan)
        return Move(origin + scale * offset, (origin, offset, history, reached), np.int32(1), predicted)


@node
class Bfgs(Stepper):
    """`jax.scipy.optimize.minimize` runs a whole round in one call. It often gives up; the driver restarts it."""

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        loss, here = _scaled_loss(objective, u, scale), jnp.zeros_like(u)
        options = {"maxiter": budget, "gtol": jnp.finfo(u.dtype).eps ** 0.5 / 10}
        found = importlib.import_module("jax.scipy.optimize").minimize(loss, here, method="BFGS", options=options)
        # After a failed line search its `x` can be worse than the start, and `fun` belongs to another point.
        gradient = jax.grad(loss)(here)
        offsets = jnp.vstack([found.x, -gradient * 0.25 ** jnp.arange(8, dtype=u.dtype)[:, None], here])
        best = offsets[jnp.argmin(each(loss, offsets))]
        return Move(u + scale * best, (), jnp.maximum(found.nit, 1).astype(jnp.int32), jnp.zeros((), u.dtype))


@node
class Optax(Stepper):
    """The user's optimiser minimises −F over the unscaled coordinates, so its learning rate means what it says."""

    optimizer: Any

    steps_per_round = 1000
    climbs = False

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        return memory or (first_state(self.optimizer, u, on=objective.transform), *objective.gradient(u))

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        u, state = optax_step(self.optimizer, objective.transform, objective.differentiable(), u, *memory)
        value, gradient = objective.gradient(u)
        return Move(u, (state, value, gradient), np.int32(1), predicted_increase(value, gradient, scale))


def predicted_increase(value: Array, gradient: Array, scale: Array) -> Array:
    """The Newton decrement if the scaled information were the identity; NaN unless F and its gradient are finite."""
    predicted = xp.sum((gradient * scale) ** 2) / 2 + 0 * value
    return xp.where(xp.isfinite(predicted), predicted, np.nan)


@jax_kernel
def first_state(optimizer: Any, u: Array, *, on: Transform) -> Tree:
    """The optimiser's initial state, for coordinates in the structure of the parameters."""
    return optimizer.init(on.as_tree(u))


def optax_step(
    optimizer: Any, transform: Transform, function: Any, u: Array, state: Tree, value: Array, gradient: Array
) -> tuple[Array, Tree]:
    """The next point and state, after an ascent step on `function`, which has this `value` and `gradient` at `u`."""
    descent, state, at = jax.tree.map(jnp.asarray, (transform.as_tree(-gradient), state, transform.as_tree(u)))
    extras = {"value": -value, "grad": descent, "value_fn": lambda tree: -function(ravel_pytree(tree)[0])}
    update, new_state = _optax().with_extra_args_support(optimizer).update(descent, state, at, **extras)
    return u + xp.asarray(ravel_pytree(update)[0], u.dtype), cast_like(new_state, state)
