"""Newton's method with steps by conjugate gradients, which are solved only as far as each step deserves."""

from typing import Any

import numpy as np
from jax import Array

from likelihax.engine.curvature.matrix_free import newton_step
from likelihax.engine.objective.objective import Objective
from likelihax.engine.solvers.driver import Move, Stepper
from likelihax.support.execution.control import loop, xp
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.trees import node


@node
class TruncatedNewton(Stepper):
    """For a concave objective. Unlike optax's L-BFGS it runs in NumPy, so a small sparse fit compiles nothing."""

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        return objective.gradient(u)

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        (value, gradient), eps = memory, epsilon(u)
        # What is left of the squared residual falls with the gradient, which makes the convergence superlinear.
        left = xp.clip(xp.sqrt(xp.sum((gradient * scale) ** 2)), eps**0.5, 0.05)
        step, decrement = newton_step(objective, u, gradient, scale, value + np.inf, left)

        def climbs(length: Array, reached: tuple[Array, Array]) -> Array:
            return reached[0] >= value + 1e-4 * length * decrement - 16 * eps * (1 + xp.abs(value))

        def halve(state: tuple[Array, Any]) -> tuple[Array, Any]:
            return state[0] / 2, objective.gradient(u + state[0] / 2 * step)

        untried = xp.asarray(2, u.dtype), (value - np.inf, gradient)
        length, reached = loop(lambda state: ~climbs(*state) & (state[0] > eps), halve, untried)
        predicted = xp.where(climbs(length, reached), xp.sum((reached[1] * scale) ** 2), np.nan)
        return Move(u + length * step, reached, np.int32(1), predicted)
