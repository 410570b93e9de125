"""Methods that need only gradients: optax's L-BFGS, any optax optimiser, and jax.scipy's BFGS."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.optimize
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from likelihax.engine.objective import Objective
from likelihax.engine.solvers.driver import Move
from likelihax.support.trees import Tree, cast_like


def _scaled_loss(objective: Objective, origin: Array, scale: Array) -> Callable[[Array], Array]:
    def loss(offset: Array) -> Array:
        value = -objective.value(origin + scale * offset)
        return jnp.where(jnp.isfinite(value), value, jnp.inf)

    return loss


class Lbfgs:
    """Each round starts afresh, in coordinates scaled to the curvature, so the units of a column do not matter."""

    steps_per_round = 200
    climbs = True

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        offset = jnp.zeros_like(u)
        return u, offset, optax.lbfgs().init(offset)

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        origin, offset, state = memory
        loss = _scaled_loss(objective, origin, scale)
        value, gradient = optax.value_and_grad_from_state(loss)(offset, state=state)
        update, state = optax.lbfgs().update(gradient, state, offset, value=value, grad=gradient, value_fn=loss)
        offset += update.astype(u.dtype)
        reached = optax.tree.get(state, "value") + 0 * jnp.sum(optax.tree.get(state, "grad"))
        promise = jnp.where(reached <= value + 1e-6 * jnp.abs(value), jnp.abs(gradient @ update), jnp.nan)
        return Move(origin + scale * offset, (origin, offset, state), jnp.int32(1), promise)


class Bfgs:
    """`jax.scipy.optimize.minimize` runs a whole round in one call. It often gives up; the driver restarts it."""

    steps_per_round = 200
    climbs = True

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        return ()

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        loss, here = _scaled_loss(objective, u, scale), jnp.zeros_like(u)
        options = {"maxiter": budget, "gtol": jnp.finfo(u.dtype).eps ** 0.5 / 10}
        found = jax.scipy.optimize.minimize(loss, here, method="BFGS", options=options)
        # After a failed line search its `x` can be worse than the start, and `fun` belongs to another point.
        gradient = jax.grad(loss)(here)
        offsets = jnp.vstack([found.x, -gradient * 0.25 ** jnp.arange(8, dtype=u.dtype)[:, None], here])
        best = offsets[jnp.argmin(jax.lax.map(loss, offsets))]
        return Move(u + scale * best, (), jnp.maximum(found.nit, 1).astype(jnp.int32), jnp.zeros((), u.dtype))


@dataclasses.dataclass(frozen=True)
class Optax:
    """The user's optimiser minimises −F over the unscaled coordinates, so its learning rate means what it says."""

    optimizer: optax.GradientTransformation

    steps_per_round = 1000
    climbs = False

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        if memory is not None:
            return memory
        return self.optimizer.init(objective.chart.as_tree(u)), *jax.value_and_grad(objective.value)(u)

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        state, value, gradient = memory
        update, state = optax_step(self.optimizer, objective.chart.as_tree, objective.value, u, state, value, gradient)
        u += update
        value, gradient = jax.value_and_grad(objective.value)(u)
        promise = jnp.sum((gradient * scale) ** 2) / 2 + 0 * value
        return Move(u, (state, value, gradient), jnp.int32(1), jnp.where(jnp.isfinite(promise), promise, jnp.nan))


def optax_step(
    optimizer: optax.GradientTransformation,
    as_tree: Callable[[Array], Tree],
    function: Callable[[Array], Array],
    u: Array,
    state: Tree,
    value: Array,
    gradient: Array,
) -> tuple[Array, Tree]:
    """One ascent step on `function`, with the extra arguments that line searches ask for."""
    descent = as_tree(-gradient)
    update, new_state = optax.with_extra_args_support(optimizer).update(
        descent, state, as_tree(u), value=-value, grad=descent, value_fn=lambda tree: -function(ravel_pytree(tree)[0])
    )
    return ravel_pytree(update)[0].astype(u.dtype), cast_like(new_state, state)
