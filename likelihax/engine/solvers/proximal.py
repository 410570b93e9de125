"""Lasso: steps that end in a soft threshold, so that zeros are exact."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.solvers.driver import Move, penalised_value
from likelihax.engine.solvers.newton import allowed_fraction
from likelihax.support.linalg import cholesky, eigh, epsilon
from likelihax.support.trees import loop

_MOST_SWEEPS = 200


def _shrink(value: Array, threshold: Array) -> Array:
    return value - jnp.clip(value, -threshold, threshold)


def _maximise_model(u: Array, gradient: Array, information: Array, thresholds: Array) -> Array:
    """The maximiser of g·d − d'Hd/2 − Σ threshold·|u + d|, for a positive definite H.

    Coordinate ascent finds the zeros. It crawls when columns are correlated, so each sweep is followed by an exact
    solve within the orthant, cut short at the first coordinate that would change its sign.
    """
    diagonal = jnp.diagonal(information)

    def update(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        point, slope = state
        new = _shrink(point[j] + slope[j] / diagonal[j], thresholds[j] / diagonal[j])
        return point.at[j].set(new), slope - information[j] * (new - point[j])

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old, sweeps, _ = state
        point, slope = jax.lax.fori_loop(0, len(u), update, (old, gradient - information @ (old - u)))
        active = (point != 0) | (thresholds == 0)
        system = jnp.where(active & active[:, None], information, jnp.eye(len(u), dtype=u.dtype))
        pull = jnp.where(active, slope - thresholds * jnp.sign(point), 0)
        whiten = cholesky(system)[1]
        step = jnp.nan_to_num(whiten @ pull @ whiten)
        reach = jnp.where((thresholds > 0) & (point * step < 0), -point / step, jnp.inf)
        fraction = jnp.minimum(1, jnp.min(reach))
        new = jnp.where(reach <= fraction, 0, point + fraction * step)
        settled = (sweeps > 0) & (fraction == 1) & jnp.all((jnp.sign(new) == jnp.sign(old)) | (thresholds == 0))
        return new, sweeps + 1, settled

    return loop(lambda s: ~s[2] & (s[1] < _MOST_SWEEPS), sweep, (u, jnp.int32(0), jnp.bool_(False)))[0]


class ProximalNewton:
    """Maximises the local quadratic with the kinks kept, damped until the objective really rises."""

    steps_per_round = 100
    climbs = True

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        return ()

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        eps, thresholds = epsilon(u), objective.thresholds()
        value, gradient, information = objective.derivatives(u)
        before = value - jnp.sum(thresholds * jnp.abs(u))
        rounding = 16 * eps * (1 + jnp.abs(before))
        scaled = information * scale * scale[:, None]
        least = 2 * jnp.maximum(0, -eigh(jnp.nan_to_num(scaled))[0][0]) + len(u) * eps

        def attempt(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            damping = state[2]
            damped = scaled + damping * jnp.eye(len(u), dtype=u.dtype)
            new = scale * _maximise_model(u / scale, gradient * scale, damped, thresholds * scale)
            promise = gradient @ (new - u) - jnp.sum(thresholds * (jnp.abs(new) - jnp.abs(u)))
            wins = penalised_value(objective, new) - before >= promise / 8 - rounding
            return (
                new,
                jnp.abs(promise),
                jnp.maximum(8 * damping, 1e-4),
                wins & (allowed_fraction(objective, new - u) == 1),
            )

        new, promise, _, wins = loop(lambda s: ~s[3] & (s[2] < 1 / eps), attempt, (u, value, least, jnp.bool_(False)))
        return Move(new, (), jnp.int32(1), jnp.where(wins, promise, jnp.nan))


class Fista:
    """Accelerated proximal gradients, for when a Hessian is too large. The momentum restarts when it points uphill."""

    steps_per_round = 500
    climbs = True

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        one = jnp.ones((), u.dtype)
        return u, one, one

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        previous, age, rate = memory
        ahead = u + (age - 1) / (age + 2) * (u - previous)
        value, gradient = jax.value_and_grad(objective.value)(ahead)
        thresholds, rounding = objective.thresholds(), 16 * epsilon(u) * (1 + jnp.abs(value))

        def attempt(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            rate = state[2] / 2
            new = _shrink(ahead + rate * scale**2 * gradient, rate * scale**2 * thresholds)
            promise = jnp.sum(((new - ahead) / scale) ** 2) / (2 * rate)
            reached, slope = jax.value_and_grad(objective.value)(new)
            # Near the maximum the values drown in rounding, and only the slopes can tell that a step is too long.
            short_enough = (gradient - slope) @ (new - ahead) <= 2 * promise
            return new, promise, rate, short_enough & (reached >= value + gradient @ (new - ahead) - promise - rounding)

        first = (u, value, 2.1 * rate, jnp.bool_(False))
        new, promise, rate, wins = loop(lambda s: ~s[3] & (s[2] > epsilon(u)), attempt, first)
        age = jnp.where(((ahead - new) / scale**2) @ (new - u) > 0, 1, age + 1)
        return Move(new, (u, age, rate), jnp.int32(1), jnp.where(wins, promise, jnp.nan))
