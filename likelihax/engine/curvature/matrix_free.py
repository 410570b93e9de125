"""The Newton step and its decrement, g'H⁻¹g/2, from Hessian-vector products alone."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.objective.objective import Objective
from likelihax.engine.parameters.penalties import Ridge
from likelihax.support.execution.control import count_up, each, may_hold, xp
from likelihax.support.execution.kernels import long_loop
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.numerics.special import scrambled

_MOST_PRODUCTS = 200
_SHARE_UNDER_RIDGE = 0.01
_SWEEPS, _SIGNS_IN_A_SWEEP = 10, 3


def _is_plain(objective: Objective) -> bool:
    """Whether the curvature is the model's own plus the ridge strengths, with no log or logit coordinate to bend it."""
    return objective.has_plain_penalties and not objective.transform.bounded.any()


def equilibrate(objective: Objective, u: Array) -> Array:
    """A scale for each coordinate that gives the information rows of about unit length, whatever the units.

    Each sweep estimates the rows' lengths from random signs and divides by their square roots.
    """
    if objective.hooks.curvatures and _is_plain(objective):
        ridge = objective.strengths(Ridge)
        # Under ridge, most directions of a wide problem have the ridge's curvature alone. Full scaling would part them.
        share = xp.where(xp.any(ridge > 0), _SHARE_UNDER_RIDGE, 1).astype(u.dtype)
        diagonal = (share * objective.likelihood.ask("curvatures", u) + ridge)[objective.owners]
        diagonal = diagonal / objective.total_weight
        return xp.where(diagonal > np.finfo(u.dtype).tiny, xp.rsqrt(diagonal), 1)
    (value, gradient), product = objective.gradient(u), objective.linearised(u)
    numbers = xp.arange(_SIGNS_IN_A_SWEEP * len(u), dtype=np.uint32).reshape(-1, len(u))

    def sweep(number: Any, scale: Array) -> Array:
        bits = scrambled(scrambled(numbers + xp.asarray(number, np.uint32) * np.uint32(numbers.size))) >> 31
        length = xp.mean(xp.abs(each(product, xp.where(bits == 1, scale, -scale)) * scale), axis=0)
        length += (gradient * scale) ** 2 / (1 + xp.abs(value))
        return xp.where(xp.isfinite(length) & (length > 0), scale * xp.rsqrt(length), scale)

    return count_up(_SWEEPS, sweep, xp.ones_like(u))


def _least_curvature(objective: Objective) -> Array:
    """A proven floor on the curvature in every direction, which bounds what a residual can still hide; else 0."""
    if not (_is_plain(objective) and objective.hooks.concave) or objective.likelihood.prepared.origin is not None:
        return xp.zeros_like(objective.total_weight)
    return xp.min(xp.where(objective.transform.fixed, np.inf, objective.strengths(Ridge))) / objective.total_weight


class _Conjugate(NamedTuple):
    """The state of conjugate gradients, in scaled coordinates."""

    decrement: Array
    step: Array
    residual: Array
    direction: Array
    products: Any
    done: Array


def _conjugate_gradients(
    objective: Objective, u: Array, first: Array, scale: Array, enough: Array, left: Array
) -> tuple[Any, Any]:
    """The condition and the body of the loop in `newton_step`. `first` is the first residual: the scaled gradient."""
    eps, product, floor = epsilon(u), objective.linearised(u), _least_curvature(objective)
    is_bounded, goal = (floor > 0) & (enough < np.inf), left * (first @ first) + eps**2

    def advance(state: _Conjugate) -> _Conjugate:
        h_direction = product(state.direction * scale) * scale
        residual_square, direction_square = state.residual @ state.residual, state.direction @ state.direction
        curvature = xp.maximum(state.direction @ h_direction, eps * direction_square)
        length = residual_square / curvature
        decrement = state.decrement + residual_square * length / 2
        residual = state.residual - length * h_direction
        exhausted = (curvature <= eps * direction_square) | ((remaining := residual @ residual) <= goal)
        if may_hold(is_bounded):  # The residual r can add at most r'r/(2·floor) to the decrement.
            exhausted |= is_bounded & (decrement + xp.sum((residual / scale) ** 2) / (2 * floor) <= enough)
        return _Conjugate(
            decrement=decrement,
            step=state.step + length * state.direction,
            residual=residual,
            direction=residual + remaining / residual_square * state.direction,
            products=state.products + 1,
            done=~(decrement <= enough) | exhausted | (state.products >= min(2 * len(u), _MOST_PRODUCTS)),
        )

    return lambda state: ~state.done, advance


def newton_step(
    objective: Objective, u: Array, gradient: Array, scale: Array, enough: Array, left: Any = None
) -> tuple[Array, Array]:
    """H⁻¹g, and its decrement. Conjugate gradients only add to that, so they stop once it passes `enough`.

    They also stop when the share `left` of the squared residual remains, which by default is rounding.
    """
    first, left = gradient * scale, xp.asarray(epsilon(u) if left is None else left, u.dtype)
    start = _Conjugate(xp.zeros((), u.dtype), 0 * first, first, first, np.int32(0), first @ first <= epsilon(u) ** 2)
    end = long_loop(
        _conjugate_gradients, start, objective, u, first, scale, enough, left, compilable=objective.compilable
    )
    return end.step * scale, end.decrement
