"""The gain that is left, g'H⁻¹g/2, from Hessian-vector products alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.penalties import Lasso, Ridge
from likelihax.engine.protocol import has
from likelihax.support.linalg import epsilon
from likelihax.support.trees import loop

_MOST_PRODUCTS = 200
_SHARE_UNDER_RIDGE = 0.01


def _linearised(objective: Objective, u: Array) -> tuple[Array, Array, Callable[[Array], Array]]:
    (value, gradient), push = jax.linearize(jax.value_and_grad(objective.value), u)
    return value, gradient, lambda direction: -push(direction)[1]


def _is_plain(objective: Objective) -> bool:
    """Whether the curvature is the model's own plus the ridge strengths, with no log or logit coordinate to bend it."""
    simple = all(isinstance(penalty, Ridge | Lasso) for penalty in objective.problem.penalties)
    return simple and not objective.chart.bounded.any()


def equilibrate(objective: Objective, u: Array) -> Array:
    """A scale for each coordinate that gives the information rows of about unit length, whatever the units.

    Each sweep estimates the rows' lengths from random signs and divides by their square roots.
    """
    problem = objective.problem
    if has(problem.model, "curvatures") and _is_plain(objective):
        ridge = objective.strengths(Ridge)
        # Under ridge, most directions of a wide problem have the ridge's curvature alone. Full scaling would part them.
        share = jnp.where(jnp.any(ridge > 0), _SHARE_UNDER_RIDGE, 1).astype(u.dtype)
        own = problem.plan.layout.ravel(objective.rows.reduce(objective.ask("curvatures", u)))
        diagonal = (share * own + ridge) / objective.total_weight
        diagonal = diagonal[problem.chart.owners(objective.anchor)]
        return jnp.where(diagonal > jnp.finfo(u.dtype).tiny, jax.lax.rsqrt(diagonal), 1)
    value, gradient, product = _linearised(objective, u)

    def sweep(scale: Array, key: Array) -> tuple[Array, None]:
        signs = jax.random.rademacher(key, (3, len(u)), u.dtype)
        length = jnp.mean(jnp.abs(jax.lax.map(product, signs * scale) * scale), axis=0)
        length += (gradient * scale) ** 2 / (1 + jnp.abs(value))
        return jnp.where(jnp.isfinite(length) & (length > 0), scale * jax.lax.rsqrt(length), scale), None

    return jax.lax.scan(sweep, jnp.ones_like(u), jax.random.split(jax.random.key(0), 10))[0]


class _Conjugate(NamedTuple):
    gain: Array
    step: Array
    residual: Array
    direction: Array
    products: Array
    done: Array


def _least_curvature(objective: Objective) -> Array:
    """A proven floor on the curvature in every direction, which bounds what a residual can still hide; else 0."""
    problem, chart = objective.problem, objective.chart
    if not (_is_plain(objective) and getattr(problem.model, "concave", False)) or objective.origin is not None:
        return jnp.zeros_like(objective.total_weight)
    return jnp.min(jnp.where(chart.fixed, jnp.inf, objective.strengths(Ridge))) / objective.total_weight


def gain_left(objective: Objective, u: Array, scale: Array, enough: Array) -> tuple[Array, Array]:
    """The gain, and the step that wins it. Conjugate gradients only add to it, so they stop once it passes `enough`."""
    eps = epsilon(u)
    _, gradient, product = _linearised(objective, u)
    first, least = gradient * scale, _least_curvature(objective)

    def advance(state: _Conjugate) -> _Conjugate:
        bent = product(state.direction * scale) * scale
        size, length = state.residual @ state.residual, state.direction @ state.direction
        curvature = jnp.maximum(state.direction @ bent, eps * length)
        gain = state.gain + size * (size / curvature) / 2
        residual = state.residual - size / curvature * bent
        exhausted = (curvature <= eps * length) | (residual @ residual <= eps * (first @ first) + eps**2)
        exhausted |= gain + jnp.sum((residual / scale) ** 2) / (2 * least) <= enough
        done = ~(gain <= enough) | exhausted | (state.products >= min(2 * len(u), _MOST_PRODUCTS))
        step, direction = (
            state.step + size / curvature * state.direction,
            residual + residual @ residual / size * state.direction,
        )
        return _Conjugate(gain, step, residual, direction, state.products + 1, done)

    start = _Conjugate(jnp.zeros((), u.dtype), 0 * first, first, first, jnp.int32(0), first @ first <= eps**2)
    end = loop(lambda state: ~state.done, advance, start)
    return end.gain, end.step * scale
