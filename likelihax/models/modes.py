"""The search for the modes of random effects or latent variables, in independent blocks, and their derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.engine.pipeline.implicit import without_derivatives
from likelihax.support.execution.control import is_on_host, loop, xp
from likelihax.support.numerics.linalg import epsilon

_MOST_STEPS = 100
_SHARES = (0, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1)  # of the `ridge` in `climbing_step`, tried in turn


class Trial(NamedTuple):
    """At some effects: each block's joint log-density, the Newton step, and each block's slope along that."""

    value: Array
    step: Array
    decrement: Array


class _Search(NamedTuple):
    effects: Array
    best: Trial
    length: Array  # the fraction of the step to try next
    cautious: Any  # whether the next step is to be made without the curvatures that are negative
    found: Any  # whether each block is at its mode
    steps: Any


def search(evaluate: Callable[[Array, Array], Trial], start: Array, owners: Any, count: int) -> Array:
    """The mode, by Newton's method with a step length for each of `count` blocks; NaN in a block where that fails.

    `owners` gives each effect's block. `evaluate(effects, cautious)` returns the `Trial` at those effects.
    """
    eps = epsilon(start)

    def advance(state: _Search) -> _Search:
        effects = state.effects + state.length[owners] * state.best.step
        trial, size = evaluate(effects, state.cautious), 1 + xp.abs(state.best.value)
        # Near the mode the gain drowns in the values' rounding.
        gains = (trial.value >= state.best.value - 16 * eps * size) | (state.best.decrement < eps**0.5)
        gains &= xp.isfinite(trial.value)
        usable = (trial.decrement >= 0) & (trial.decrement < np.inf)
        best = Trial(
            xp.where(gains, trial.value, state.best.value),
            xp.where(gains[owners], xp.where(usable[owners], trial.step, 0), state.best.step),
            xp.where(gains, xp.where(usable, trial.decrement, np.inf), state.best.decrement),
        )
        is_rounding = (trial.decrement < eps**0.5) & (trial.decrement >= state.best.decrement)
        is_small = trial.decrement < eps**0.8 * (1 + xp.abs(trial.value) / 1e3)
        converged = gains & usable & ~state.cautious & (is_small | is_rounding | state.found)
        length = xp.where(gains, 1, xp.where(xp.isfinite(best.value), state.length / 4, 0))
        kept = xp.where(gains[owners], effects, state.effects)
        return _Search(kept, best, length, gains & ~usable, converged, state.steps + 1)

    def unfinished(state: _Search) -> Array:
        return xp.any(~state.found & (state.length > eps**2)) & (state.steps < _MOST_STEPS)

    zeros, no = xp.zeros(count, start.dtype), xp.zeros(count, bool)
    before = Trial(zeros - np.inf, xp.zeros_like(start), zeros + np.inf)
    end = loop(unfinished, advance, _Search(start, before, zeros + 1, no, no, np.int32(0)))
    return xp.where(end.found[owners], end.effects + end.best.step, np.nan)


def climbing_step(solve: Callable[[Array], Array], diagonal: Array, off_diagonal_sums: Array, gradient: Array) -> Array:
    """Newton's step, with the information's diagonal raised if it is not positive definite.

    `solve(diagonal)` is the step for the information with that diagonal, and NaN unless that is definite. The whole
    `ridge` makes it diagonally dominant, which always suffices, and the least share of it that works is added.
    """

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        tries, ridge, _ = state
        return tries + 1, ridge, solve(diagonal + xp.asarray(_SHARES, diagonal.dtype)[tries] * ridge)

    def fails(state: tuple[Any, ...]) -> Array:
        tries, _, step = state
        return (tries < len(_SHARES)) & xp.all(xp.isfinite(diagonal + gradient)) & ~xp.all(xp.isfinite(step))

    # Where a density is linear, as in the tail of a robust one, the step is at most 1.
    ridge = 2 * xp.maximum(off_diagonal_sums - diagonal, 0) + xp.abs(diagonal) / 100 + xp.abs(gradient)
    return loop(fails, attempt, (np.int32(0), ridge, gradient * np.nan))[2]


def with_derivatives(
    find: Callable[[], Array], gradient: Callable[[Array], Array], solve: Callable[[Array, Array], Array]
) -> Array:
    """The mode that `find` returns; if traced, with derivatives of every order by the implicit function theorem.

    `solve(effects, target)` divides by the negated Hessian at those effects.
    """
    if is_on_host():
        return find()
    mode = without_derivatives(lambda _: find(), ())

    def solve_tangent(hessian_times: Callable[[Array], Array], target: Array) -> Array:
        return jax.lax.custom_linear_solve(hessian_times, target, lambda _, right: -solve(mode, right), symmetric=True)

    return jax.lax.custom_root(gradient, mode, lambda _, effects: effects, solve_tangent)
