"""Special functions in the forms that likelihoods need: cheap, and accurate in their tails and derivatives."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

LOG_TAU = math.log(2 * math.pi)

# From here on, seven terms of Stirling's series are exact in float64.
_SHIFT = 8
_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_LOG_FACTORIALS = scipy.special.gammaln(np.arange(256) + 1.0)


def safe_log(x: Array) -> Array:
    """log x, with finite derivatives where x is 0."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def excess(t: Array) -> Array:
    """eᵗ − 1 − t. The derivative of expm1 alone would lose eᵗ for a very negative t."""
    return jnp.where(t > -1, jnp.expm1(t), jnp.exp(t) - 1) - t


def log1mexp(t: Array) -> Array:
    """log(1 − eᵗ) for t < 0."""
    near = t > -math.log(2)
    return jnp.where(near, jnp.log(-jnp.expm1(jnp.where(near, t, -1))), jnp.log1p(-jnp.exp(jnp.where(near, -1, t))))


def logistic_parts(x: Array) -> tuple[Array, Array]:
    """sigmoid(−x) and sigmoid(x)·sigmoid(−x). Both tails come from one exponential, neither from 1 − p."""
    odds = jnp.exp(jnp.where(x > 0, -x, x))
    larger = 1 / (1 + odds)
    return jnp.where(x > 0, odds * larger, larger), odds * larger**2


@jax.custom_jvp
def log_sigmoid(x: Array) -> Array:
    """−log(1 + e⁻ˣ), by the series of 2·artanh. XLA's own logarithm takes one number at a time on a CPU."""
    odds = jnp.exp(-jnp.abs(x))
    ratio = odds / (2 + odds)  # at most 1/3
    series = jnp.zeros_like(ratio)
    for power in range(33, 0, -2):
        series = series * ratio**2 + 2 / power
    return jnp.minimum(x, 0) - ratio * series


log_sigmoid.defjvps(lambda tangent, _, x: tangent * logistic_parts(x)[0])


def log_normalise(scores: Array) -> Array:
    """log softmax over the last axis. The likeliest entry keeps its tiny distance from 0, which shows separation."""
    top = jnp.arange(scores.shape[-1]) == jnp.argmax(scores, axis=-1, keepdims=True)
    gaps = scores - jnp.sum(jnp.where(top, scores, 0), axis=-1, keepdims=True)
    own = jnp.where(top, jax.lax.stop_gradient(gaps), gaps)  # 0 at the top, or NaN if no score is finite
    return own - jnp.log1p(jnp.sum(jnp.where(top, own, jnp.exp(own)), axis=-1, keepdims=True))


def _series(inverse: Array) -> Array:
    """log Γ(z) less Stirling's formula, from 1/z, for z ≥ 8."""
    total = jnp.zeros_like(inverse)
    for coefficient in reversed(_SERIES):
        total = total * inverse**2 + coefficient
    return total * inverse


def gamma_normaliser(log_shape: Array) -> Array:
    """k·log k − k − log Γ(k), from log k, without the cancellation of those terms for a large k."""
    small = log_shape < math.log(_SHIFT)
    shape = jnp.exp(jnp.where(small, log_shape, 0))
    steps = jnp.sum(jnp.log1p(np.arange(1, _SHIFT, dtype=shape.dtype) / shape[..., None]), axis=-1)
    lift = (shape + _SHIFT - 0.5) * jnp.log1p(_SHIFT / shape) - _SHIFT - steps
    inverse = jnp.where(small, 1 / (shape + _SHIFT), jnp.exp(-jnp.where(small, 0, log_shape)))
    return (log_shape - LOG_TAU) / 2 - _series(inverse) - jnp.where(small, lift, 0)


def log_poisson_peak(n: Array) -> Array:
    """n·log n − n − log n!, for whole n: the log-probability of n under a Poisson whose mean is n."""
    small = np.arange(_SHIFT)
    table = jnp.asarray(scipy.special.xlogy(small, small) - small - _LOG_FACTORIALS[:_SHIFT], n.dtype)
    large = jnp.maximum(n, _SHIFT)
    looked_up = table[jnp.clip(n, 0, _SHIFT - 1).astype(jnp.int32)]
    return jnp.where(n < _SHIFT, looked_up, -(LOG_TAU + jnp.log(large)) / 2 - _series(1 / large))


@jax.custom_jvp
def log_factorial(x: Array) -> Array:
    """log Γ(x + 1). Counts are nearly always small whole numbers, and a table is twenty times as fast."""
    codes = jnp.clip(x, 0, len(_LOG_FACTORIALS) - 1).astype(jnp.uint8)
    table = jnp.asarray(_LOG_FACTORIALS, x.dtype)
    return jax.lax.cond(jnp.all(codes == x), lambda: table[codes], lambda: jax.lax.lgamma(x + 1))


log_factorial.defjvps(lambda tangent, _, x: tangent * jax.lax.digamma(x + 1))


def log_rising(count: Array, step: Array) -> Array:
    """Σ log(1 + j·step) over j < count, which is log Γ(count + r) − log Γ(r) − count·log r for r = 1/step.

    Unlike that difference, it tends smoothly to 0 with `step`.
    """
    inverse = step / (1 + _SHIFT * step)
    growth = jnp.log1p(count * inverse)
    stirling = growth / inverse - count + (count - 0.5) * growth + count * jnp.log1p(_SHIFT * step)
    return stirling + _series(inverse / (1 + count * inverse)) - _series(inverse) - _log_shifts(count, step)


def _shift_rates(step: Array) -> list[Array]:
    return [step / (1 + j * step) for j in range(_SHIFT)]


@jax.custom_jvp
def _log_shifts(count: Array, step: Array) -> Array:
    """Σ log(1 + count/(r + j)) over j < 8, with two logarithms for eight. One product could overflow."""
    factors = [1 + count * rate for rate in _shift_rates(step)]
    return jnp.log(math.prod(factors[::2])) + jnp.log(math.prod(factors[1::2]))


@_log_shifts.defjvp
def _log_shifts_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Any]:
    terms, changes = jax.jvp(lambda count, step: [count * rate for rate in _shift_rates(step)], primals, tangents)
    return _log_shifts(*primals), sum(change * (1 + term) ** -1 for term, change in zip(terms, changes, strict=True))


def scrambled(numbers: Any) -> Any:
    """A hash of uint32 whose high bits pass for random. It compiles far sooner than a random generator does."""
    mixed = numbers * np.uint32(0x9E3779B1)
    return (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
