"""Special functions in the forms that likelihoods need: cheap, and accurate in their tails and derivatives."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.support.execution.control import is_on_host, with_numpy_body, xp

LOG_TAU = math.log(2 * math.pi)

# From here on, seven terms of Stirling's series are exact in float64.
_SHIFT = 8
_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_LOG_FACTORIALS = np.array([math.log(math.factorial(n)) for n in range(256)])


def safe_log(x: Array) -> Array:
    """log x, with finite derivatives where x is 0."""
    return xp.where(x == 0, -np.inf, xp.log(xp.where(x == 0, 1, x)))


def excess(t: Array) -> Array:
    """eᵗ − 1 − t. The derivative of expm1 alone would lose eᵗ for a very negative t."""
    return xp.where(t > -1, xp.expm1(t), xp.exp(t) - 1) - t


def log1mexp(t: Array) -> Array:
    """log(1 − eᵗ) for t < 0."""
    near = t > -math.log(2)
    return xp.where(near, xp.log(-xp.expm1(xp.where(near, t, -1))), xp.log1p(-xp.exp(xp.where(near, -1, t))))


def _logistic_parts_in_numpy(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`logistic_parts` for NumPy, in which a maximum is several times as quick as `where`."""
    odds = np.exp(-np.abs(x))
    larger = 1 / (1 + odds)
    return np.maximum(odds, x <= 0) * larger, odds * larger * larger


@with_numpy_body(_logistic_parts_in_numpy)
def logistic_parts(x: Array) -> tuple[Array, Array]:
    """sigmoid(−x) and sigmoid(x)·sigmoid(−x). Both tails come from one exponential, neither from 1 − p."""
    odds = xp.exp(xp.where(x > 0, -x, x))
    larger = 1 / (1 + odds)
    return xp.where(x > 0, odds * larger, larger), odds * larger**2


@jax.custom_jvp
def _log_sigmoid(x: Array) -> Array:
    """−log(1 + e⁻ˣ), by the series of 2·artanh. XLA's own logarithm takes one number at a time on a CPU."""
    odds = xp.exp(-xp.abs(x))
    ratio = odds / (2 + odds)  # at most 1/3
    series = xp.zeros_like(ratio)
    for power in range(33, 0, -2):
        series = series * ratio**2 + 2 / power
    return xp.minimum(x, 0) - ratio * series


_log_sigmoid.defjvps(lambda tangent, _, x: tangent * logistic_parts(x)[0])
log_sigmoid = with_numpy_body(lambda x: xp.log_sigmoid(x))(_log_sigmoid)


def log_normalise(scores: Array) -> Array:
    """log softmax over the last axis. The likeliest entry keeps its tiny distance from 0, which shows separation."""
    is_top = xp.arange(scores.shape[-1]) == xp.argmax(scores, axis=-1, keepdims=True)
    gaps = scores - xp.sum(xp.where(is_top, scores, 0), axis=-1, keepdims=True)
    shifted = xp.where(is_top, xp.stop_gradient(gaps), gaps)  # 0 at the top, or NaN if no score is finite
    return shifted - xp.log1p(xp.sum(xp.where(is_top, shifted, xp.exp(shifted)), axis=-1, keepdims=True))


def _stirling_remainder(inverse: Array) -> Array:
    """log Γ(z) less Stirling's formula, from 1/z, for z ≥ 8."""
    total = xp.zeros_like(inverse)
    for coefficient in reversed(_STIRLING_SERIES):
        total = total * inverse**2 + coefficient
    return total * inverse


def gamma_normaliser(log_shape: Array) -> Array:
    """k·log k − k − log Γ(k), from log k, without the cancellation of those terms for a large k."""
    small = log_shape < math.log(_SHIFT)
    shape = xp.exp(xp.where(small, log_shape, 0))
    steps = xp.sum(xp.log1p(np.arange(1, _SHIFT, dtype=shape.dtype) / shape[..., None]), axis=-1)
    lift = (shape + _SHIFT - 0.5) * xp.log1p(_SHIFT / shape) - _SHIFT - steps
    inverse = xp.where(small, 1 / (shape + _SHIFT), xp.exp(-xp.where(small, 0, log_shape)))
    return (log_shape - LOG_TAU) / 2 - _stirling_remainder(inverse) - xp.where(small, lift, 0)


def gamma_normaliser_derivatives(log_shape: Array) -> tuple[Array, Array]:
    """The first two derivatives of `gamma_normaliser` in log k, by the series at k + 8 and steps down from there."""
    shape = xp.exp(log_shape)
    inverse, steps = 1 / (shape + _SHIFT), [shape / (shape + j) for j in range(_SHIFT)]
    terms = [(2 * j - 1, coefficient * inverse ** (2 * j - 1)) for j, coefficient in enumerate(_STIRLING_SERIES, 1)]
    slope, bend = 0.5 + sum(power * term for power, term in terms), -sum(power**2 * term for power, term in terms)
    first = shape * inverse * slope - shape * xp.log1p(_SHIFT / shape) + sum(steps)
    squared_steps = sum(step**2 for step in steps)
    return first, first + (shape * inverse) ** 2 * (bend - slope) + _SHIFT * shape * inverse - squared_steps


def log_poisson_peak(n: Array) -> Array:
    """n·log n − n − log n!, for whole n: the log-probability of n under a Poisson whose mean is n."""
    small = np.arange(_SHIFT)
    table = xp.asarray(small * np.log(np.maximum(small, 1)) - small - _LOG_FACTORIALS[:_SHIFT], n.dtype)
    large = xp.maximum(n, _SHIFT)
    looked_up = table[xp.fmin(xp.fmax(n, 0), _SHIFT - 1).astype(np.int32)]
    return xp.where(n < _SHIFT, looked_up, -(LOG_TAU + xp.log(large)) / 2 - _stirling_remainder(1 / large))


@jax.custom_jvp
def _log_factorial(x: Array) -> Array:
    """log Γ(x + 1). Counts are nearly always small whole numbers, and a table is twenty times as fast."""
    codes = xp.clip(x, 0, len(_LOG_FACTORIALS) - 1).astype(np.uint8)
    table = xp.asarray(_LOG_FACTORIALS, x.dtype)
    return jax.lax.cond(xp.all(codes == x), lambda: table[codes], lambda: jax.lax.lgamma(x + 1))


_log_factorial.defjvps(lambda tangent, _, x: tangent * jax.lax.digamma(x + 1))


def _log_factorial_in_numpy(x: Any) -> Any:
    codes = np.asarray(x).astype(np.uint8)
    return np.take(_LOG_FACTORIALS.astype(x.dtype), codes) if np.array_equal(codes, x) else xp.gammaln(x + 1)


log_factorial = with_numpy_body(_log_factorial_in_numpy)(_log_factorial)


def log_rising(count: Array, step: Array) -> Array:
    """Σ log(1 + j·step) over j < count, which is log Γ(count + r) − log Γ(r) − count·log r for r = 1/step.

    Unlike that difference, it tends smoothly to 0 with `step`.
    """
    inverse = step / (1 + _SHIFT * step)
    growth = xp.log1p(count * inverse)
    stirling = growth / inverse - count + (count - 0.5) * growth + count * xp.log1p(_SHIFT * step)
    shifts = (_log_shifts.fun if is_on_host() else _log_shifts)(count, step)
    return stirling + _stirling_remainder(inverse / (1 + count * inverse)) - _stirling_remainder(inverse) - shifts


def log_rising_derivatives(count: Array, step: Array) -> tuple[Array, Array]:
    """The first two derivatives of `log_rising` in log `step`, with digamma and trigamma differenced term by term."""
    digammas = trigammas = xp.zeros_like(count)
    for rate in _shift_rates(step):
        later = rate / (1 + count * rate)
        digammas, trigammas = digammas + count * rate * later, trigammas + count * rate * later * (rate + later)
    near = step / (1 + _SHIFT * step)
    far = near / (1 + count * near)
    digammas = digammas + xp.log1p(count * near) + count * near * far / 2
    trigammas = trigammas + count * near * far * (1 + (near + far) / 2)
    for k, coefficient in enumerate(_STIRLING_SERIES, 1):
        digammas = digammas + (2 * k - 1) * coefficient * (near ** (2 * k) - far ** (2 * k))
        trigammas = trigammas + (2 * k - 1) * 2 * k * coefficient * (near ** (2 * k + 1) - far ** (2 * k + 1))
    return count - digammas / step, (digammas - trigammas / step) / step


def _shift_rates(step: Array) -> list[Array]:
    """1/(r + j) for each j < 8, where r = 1/step."""
    return [step / (1 + j * step) for j in range(_SHIFT)]


@jax.custom_jvp
def _log_shifts(count: Array, step: Array) -> Array:
    """Σ log(1 + count/(r + j)) over j < 8, with two logarithms for eight. One product could overflow."""
    factors = [1 + count * rate for rate in _shift_rates(step)]
    return xp.log(math.prod(factors[::2])) + xp.log(math.prod(factors[1::2]))


@_log_shifts.defjvp
def _log_shifts_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Any]:
    terms, changes = jax.jvp(lambda count, step: [count * rate for rate in _shift_rates(step)], primals, tangents)
    return _log_shifts(*primals), sum(change * (1 + term) ** -1 for term, change in zip(terms, changes, strict=True))


def scrambled(numbers: Any) -> Any:
    """A hash of uint32 whose high bits pass for random. It compiles far sooner than a random generator does."""
    mixed = numbers * np.uint32(0x9E3779B1)
    return (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
