"""The logs of the incomplete gamma and beta ratios, and of their complements.

JAX's own underflow in the far tails, and lack the derivatives in their shapes that a censored fit needs.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy
from jax import Array

from likelihax.support.execution.control import is_on_host, loop, xp
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.numerics.special import excess, gamma_normaliser, log1mexp

Tails = tuple[Array, Array]  # log P(Y ≤ y) and log P(Y > y)

# At a whole shape a continued fraction ends early but its derivative in that shape does not, so a few terms always run.
_FEWEST_TERMS, _MOST_TERMS = 50, 200_000


def _reversible(function: Callable[..., Array]) -> Callable[..., Array]:
    """An elementwise function with derivatives in any mode, from one whose `while` loop only allows forward mode."""

    def slope(position: int) -> Callable[..., Array]:
        def along(*point: Array) -> Array:
            moves = tuple(xp.full_like(value, number == position) for number, value in enumerate(point))
            return jax.jvp(function, point, moves)[1]

        return _reversible(along)

    def change(point: tuple[Array, ...], moves: tuple[Any, ...]) -> tuple[Array, Any]:
        moving = [(number, move) for number, move in enumerate(moves) if type(move) is not _SymbolicZero]
        return wrapped(*point), sum(slope(number)(*point) * move for number, move in moving)

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(change, symbolic_zeros=True)
    return lambda *point: (function if is_on_host() else wrapped)(*xp.broadcast_arrays(*point))


_SymbolicZero = jax.custom_derivatives.SymbolicZero


def _log_fraction(first: Array, terms: Callable[[Any], list[tuple[Array, Any]]]) -> Array:
    """log of b₀ + a₁/(b₁ + a₂/(b₂ + ...)), by Lentz's method. `terms(m)` gives the next pairs (a, b), from m = 1."""

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        m, value, upper, lower, _ = state
        for numerator, denominator in terms(m):
            upper, lower = denominator + numerator / upper, 1 / (denominator + numerator * lower)
            value = value * upper * lower
        return m + 1, value, upper, lower, xp.abs(upper * lower - 1) > 4 * epsilon(first)

    start = xp.ones((), first.dtype), first, first, xp.zeros_like(first), xp.ones(first.shape, bool)
    fewest = 0 if is_on_host() else _FEWEST_TERMS

    def is_unfinished(state: tuple[Any, ...]) -> Any:
        m, *_, is_changing = state
        return (m < fewest) | (xp.any(is_changing) & (m < _MOST_TERMS))

    m, value, _, _, is_changing = loop(is_unfinished, advance, start)
    return xp.where(is_changing & (m >= _MOST_TERMS), np.nan, xp.log(value))


@_reversible
def _gamma_fraction(a: Array, x: Array, lower: Array) -> Array:
    """log F, for the continued fraction that makes xᵃe⁻ˣ/(Γ(a)·F) the lower tail if `lower` is 1, else the upper."""
    lower = lower == 1

    def pair(below: tuple[Array, Array], m: Array) -> tuple[Array, Array]:
        return xp.where(lower, below[0], m * (a - m)), xp.where(lower, below[1], x - a + 2 * m + 1)

    return _log_fraction(
        xp.where(lower, a, x - a + 1),
        lambda m: [pair((-(a + m - 1) * x, a + 2 * m - 1), 2 * m - 1), pair((m * x, a + 2 * m), 2 * m)],
    )


@_reversible
def _beta_fraction(a: Array, b: Array, x: Array) -> Array:
    """log F, for the continued fraction F that makes xᵃ(1 − x)ᵇ/(a·B(a, b)·F) the lower tail."""

    def terms(m: Array) -> list[tuple[Array, Any]]:
        odd = -(a + m - 1) / (a + 2 * m - 2) * (a + b + m - 1) / (a + 2 * m - 1)
        return [(odd * x, 1), (m * (b - m) / (a + 2 * m - 1) * x / (a + 2 * m), 1)]

    return _log_fraction(xp.ones_like(x), terms)


def with_other_tail(near: Array, is_lower: Array) -> Tails:
    """Both log tails, from the one that keeps its digits: `near`, which is the lower one where `is_lower`."""
    other = log1mexp(near)
    return xp.where(is_lower, near, other), xp.where(is_lower, other, near)


def gamma_tails(log_a: Array, log_x: Array) -> Tails:
    """The log tails at x of a gamma variable with shape a and scale 1."""
    a, x = xp.exp(log_a), xp.exp(log_x)
    lower = x < a + 1
    front = gamma_normaliser(log_a) - a * excess(log_x - log_a)
    return with_other_tail(front - _gamma_fraction(a, x, lower.astype(x.dtype)), lower)


def log_beta_front(log_a: Array, log_b: Array, log_x: Array, log_1mx: Array) -> Array:
    """log of xᵃ(1 − x)ᵇ/B(a, b), measured from its peak, so that no large terms cancel. `log_1mx` is log(1 − x)."""
    odds = log_a - log_b
    peak = gamma_normaliser(log_a) + gamma_normaliser(log_b) - gamma_normaliser(xp.logaddexp(log_a, log_b))
    misfits = excess(log_x - xp.log_sigmoid(odds)), excess(log_1mx - xp.log_sigmoid(-odds))
    return peak - xp.exp(log_a) * misfits[0] - xp.exp(log_b) * misfits[1]


def beta_tails(log_a: Array, log_b: Array, log_x: Array, log_1mx: Array) -> Tails:
    """The log tails at x of a beta variable with shapes a and b. `log_1mx` is log(1 − x)."""
    lower = log_x - log_1mx < xp.log1p(xp.exp(log_a)) - xp.log1p(xp.exp(log_b))
    near, far, at = (xp.where(lower, *pair) for pair in ((log_a, log_b), (log_b, log_a), (log_x, log_1mx)))
    fraction = _beta_fraction(xp.exp(near), xp.exp(far), xp.exp(at))
    return with_other_tail(log_beta_front(log_a, log_b, log_x, log_1mx) - near - fraction, lower)


def normal_score(tails: Tails) -> Any:
    """Φ⁻¹(P(Y ≤ y)) on the host, from whichever tail keeps its digits."""
    return np.where(np.less(*tails), 1, -1) * scipy.special.ndtri_exp(np.minimum(*tails))


def log_between(lower: Tails, upper: Tails) -> Array:
    """log P(lower < Y ≤ upper), from whichever tail keeps its digits."""
    from_below = upper[0] < lower[1]
    whole, part = xp.where(from_below, upper[0], lower[1]), xp.where(from_below, lower[0], upper[1])
    return whole + xp.where(part == -np.inf, 0, log1mexp(xp.where(part == -np.inf, -1, part - whole)))
