"""Newton's method with steps by conjugate gradients, which are solved only as far as each step deserves."""

from typing import Any

import numpy as np
from jax import Array

from likelihax.engine.curvature.matrix_free import newton_step
from likelihax.engine.objective.objective import Objective
from likelihax.engine.solvers.driver import SUFFICIENT_INCREASE, Move, Stepper, backtrack
from likelihax.support.execution.control import xp
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.trees import node


@node
class TruncatedNewton(Stepper):
    """Newton-CG, for a concave objective. Unlike optax's L-BFGS it runs in NumPy, so a small fit compiles nothing."""

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        return objective.gradient(u)

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        (value, gradient), eps = memory, epsilon(u)
        # What is left of the squared residual falls with the gradient, which makes the convergence superlinear.
        left = xp.clip(xp.sqrt(xp.sum((gradient * scale) ** 2)), eps**0.5, 0.05)
        step, decrement = newton_step(objective, u, gradient, scale, value + np.inf, left)

        def climbs(length: Array, reached: tuple[Array, Array]) -> Array:
            return reached[0] >= value + SUFFICIENT_INCREASE * length * decrement - 16 * eps * (1 + xp.abs(value))

        length, reached = backtrack(lambda length: objective.gradient(u + length * step), climbs, value, gradient)
        predicted = xp.where(climbs(length, reached), xp.sum((reached[1] * scale) ** 2), np.nan)
        return Move(u + length * step, reached, np.int32(1), predicted)
