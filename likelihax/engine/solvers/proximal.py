"""Lasso: steps that end in a soft threshold, so that zeros are exact."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.objective.objective import Objective
from likelihax.engine.solvers.driver import Move, Stepper, penalised_value
from likelihax.engine.solvers.newton import allowed_fraction
from likelihax.support.execution.control import count_up, loop, xp
from likelihax.support.execution.kernels import kernel
from likelihax.support.numerics.linalg import cholesky, eigh, epsilon
from likelihax.support.trees import node

_MOST_SWEEPS = 200


class _Attempt(NamedTuple):
    """The state of a search for a step that raises F."""

    u: Array
    predicted: Array  # its increase
    setting: Array  # what the search adjusts: the damping, or the rate
    wins: Any


def _shrink(value: Array, threshold: Array) -> Array:
    """The soft threshold: sign(value)·max(|value| − threshold, 0)."""
    return value - xp.clip(value, -threshold, threshold)


@kernel
def _maximise_model(u: Array, gradient: Array, information: Array, thresholds: Array) -> Array:
    """The maximiser of g·d − d'Hd/2 − Σ threshold·|u + d|, for a positive definite H.

    Coordinate ascent finds the zeros. It crawls when columns are correlated, so each sweep is followed by an exact
    solve within the orthant, cut short at the first coordinate that would change its sign.
    """
    diagonal = xp.diagonal(information)

    def update(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        point, slope = state
        new = _shrink(point[j] + slope[j] / diagonal[j], thresholds[j] / diagonal[j])
        return xp.put(point, j, new), slope - information[j] * (new - point[j])

    def sweep(state: tuple[Any, ...]) -> tuple[Any, ...]:
        old, sweeps, _ = state
        point, slope = count_up(len(u), update, (old, gradient - information @ (old - u)))
        active = (point != 0) | (thresholds == 0)
        system = xp.where(active & active[:, None], information, xp.eye(len(u), dtype=u.dtype))
        active_slope = xp.where(active, slope - thresholds * xp.sign(point), 0)
        whiten = cholesky(system)[1]
        step = xp.nan_to_num(whiten @ active_slope @ whiten)
        to_zero = xp.where((thresholds > 0) & (point * step < 0), -point / step, np.inf)
        fraction = xp.minimum(1, xp.min(to_zero))
        new = xp.where(to_zero <= fraction, 0, point + fraction * step)
        settled = (sweeps > 0) & (fraction == 1) & xp.all((xp.sign(new) == xp.sign(old)) | (thresholds == 0))
        return new, sweeps + 1, settled

    def unfinished(state: tuple[Any, ...]) -> Array:
        _, sweeps, settled = state
        return ~settled & (sweeps < _MOST_SWEEPS)

    return loop(unfinished, sweep, (u, np.int32(0), np.bool_(False)))[0]


@node
class ProximalNewton(Stepper):
    """Maximises the local quadratic with the kinks kept, damped until the objective really rises."""

    steps_per_round = 100

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        eps, thresholds = epsilon(u), objective.thresholds()
        value, gradient, information = objective.derivatives(u)
        before = value - xp.sum(thresholds * xp.abs(u))
        rounding = 16 * eps * (1 + xp.abs(before))
        scaled = information * scale * scale[:, None]
        least_damping = 2 * xp.maximum(0, -eigh(xp.nan_to_num(scaled))[0][0]) + len(u) * eps

        def attempt(last: _Attempt) -> _Attempt:
            damping = last.setting
            damped = scaled + damping * xp.eye(len(u), dtype=u.dtype)
            new = scale * _maximise_model(u / scale, gradient * scale, damped, thresholds * scale)
            predicted = gradient @ (new - u) - xp.sum(thresholds * (xp.abs(new) - xp.abs(u)))
            wins = penalised_value(objective, new) - before >= predicted / 8 - rounding
            wins &= allowed_fraction(objective, new - u) == 1
            return _Attempt(new, xp.abs(predicted), xp.maximum(8 * damping, 1e-4), wins)

        untried = _Attempt(u, value, least_damping, np.bool_(False))
        new, predicted, _, wins = loop(lambda last: ~last.wins & (last.setting < 1 / eps), attempt, untried)
        return Move(new, (), np.int32(1), xp.where(wins, predicted, np.nan))


@node
class Fista(Stepper):
    """Accelerated proximal gradients, for when a Hessian is too large. The momentum restarts if it opposes the step."""

    steps_per_round = 500

    def begin(self, objective: Objective, u: Array, scale: Array, memory: Any) -> Any:
        one = xp.ones((), u.dtype)
        return u, one, one

    def move(self, objective: Objective, u: Array, scale: Array, memory: Any, budget: Array) -> Move:
        previous, age, rate = memory
        ahead = u + (age - 1) / (age + 2) * (u - previous)
        value, gradient = objective.gradient(ahead)
        thresholds, rounding = objective.thresholds(), 16 * epsilon(u) * (1 + xp.abs(value))

        def attempt(last: _Attempt) -> _Attempt:
            rate = last.setting / 2
            new = _shrink(ahead + rate * scale**2 * gradient, rate * scale**2 * thresholds)
            predicted = xp.sum(((new - ahead) / scale) ** 2) / (2 * rate)
            reached, slope = objective.gradient(new)
            # Near the maximum the values drown in rounding, and only the slopes can tell that a step is too long.
            short_enough = (gradient - slope) @ (new - ahead) <= 2 * predicted
            rises = reached >= value + gradient @ (new - ahead) - predicted - rounding
            return _Attempt(new, predicted, rate, short_enough & rises)

        untried = _Attempt(u, value, 2.1 * rate, np.bool_(False))  # Halved, that is 5% above the last rate.
        new, predicted, rate, wins = loop(lambda last: ~last.wins & (last.setting > epsilon(u)), attempt, untried)
        age = xp.where(((ahead - new) / scale**2) @ (new - u) > 0, 1, age + 1)
        return Move(new, (u, age, rate), np.int32(1), xp.where(wins, predicted, np.nan))
