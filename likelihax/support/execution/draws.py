"""Random numbers, a row for each of the keys that one splits into.

The host works out in NumPy what JAX's default generator would draw, since that takes longer to compile than a small
fit takes to run. The tests hold the two to the same numbers.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.support.execution.control import is_on_host

_THREEFRY = "threefry2x32"


def as_threefry(key: Array | int) -> Array:
    """A key of the one generator that the host can follow, from a seed or from a key of any."""
    if not isinstance(key, int) and str(jax.random.key_impl(key)) == _THREEFRY:
        return key
    with jax.ensure_compile_time_eval():  # A concrete key stays so inside the caller's `jit`.
        if isinstance(key, int):
            return jax.random.key(key, impl=_THREEFRY)
        return functools.reduce(jax.random.fold_in, jax.random.key_data(key), as_threefry(0))


def _threefry(keys: np.ndarray, count: int) -> np.ndarray:
    """Threefry-2x32 of Salmon and others (2011), from keys (2, ...) to two words (2, ..., count) for 0, 1, 2 ..."""
    schedule = keys[0, ..., None], keys[1, ..., None], (keys[0] ^ keys[1] ^ np.uint32(0x1BD11BDA))[..., None]
    left, right = schedule[0], schedule[1] + np.arange(count, dtype=np.uint32)
    for stage in range(1, 6):
        for turn in (13, 15, 26, 6) if stage % 2 else (17, 29, 16, 24):
            left = left + right
            right = left ^ (right << turn | right >> (32 - turn))
        left, right = left + schedule[stage % 3], right + schedule[(stage + 1) % 3] + stage
    return np.stack([left, right])


def _split(key: Array | None, count: int) -> np.ndarray:
    with jax.core.eval_context():  # The key is concrete, even inside the caller's `jit`.
        words = np.zeros(2, np.uint32) if key is None else np.asarray(jax.random.key_data(as_threefry(key)))
    return _threefry(words, count)


def _bits(keys: np.ndarray, count: int, dtype: np.dtype) -> np.ndarray:
    high, low = _threefry(keys, count)
    return high.astype(np.uint64) << 32 | low if dtype.itemsize == 8 else high ^ low


def uniforms(key: Array | None, shape: tuple[int, int], dtype: np.dtype) -> Any:
    """Uniform draws on [0, 1), a row for each key that `key` splits into. None stands for the seed 0."""
    if not is_on_host():
        keys = jax.random.split(as_threefry(0 if key is None else key), shape[0])
        return jax.vmap(lambda key: jax.random.uniform(key, shape[1:], dtype))(keys)
    floats = np.finfo(dtype)
    return (_bits(_split(key, shape[0]), shape[1], dtype) >> (floats.bits - floats.nmant)).astype(dtype) * floats.eps


def open_uniforms(key: Array, count: int, stream: int = 0) -> np.ndarray:
    """Uniform draws strictly between 0 and 1, in float64 NumPy. A key's streams are independent."""
    return ((_bits(_split(key, stream + 1)[:, stream], count, np.dtype(float)) >> 12) + 0.5) * 2.0**-52


def seeds_in_numpy(key: Array, count: int) -> np.ndarray:
    """Four random words for each of the keys that `key` splits into, as `jax.random.bits` gives them."""
    return _bits(_split(key, count), 4, np.dtype(np.uint32))


def resampled_counts(keys: Array, n_rows: int, dtype: np.dtype) -> Array:
    """For each key, how often each row comes up in n draws."""
    zeros = jax.numpy.zeros(n_rows, dtype)
    return jax.vmap(lambda key: zeros.at[jax.random.randint(key, (n_rows,), 0, n_rows)].add(1))(keys)


def resampled_counts_in_numpy(key: Array, n_resamples: int, n_rows: int, dtype: np.dtype) -> np.ndarray:
    """`resampled_counts` in NumPy, for the keys that `key` splits into."""
    integer, pairs = jax.dtypes.canonicalize_dtype(np.int64), _threefry(_split(key, n_resamples), 2)
    high, low = (_bits(pairs[..., half], n_rows, integer) % n_rows for half in (0, 1))
    carry = np.array([2 ** (4 * integer.itemsize) % n_rows], high.dtype) ** 2 % n_rows
    cells = ((high * carry + low) % n_rows).astype(np.intp) + n_rows * np.arange(n_resamples)[:, None]
    return np.bincount(cells.ravel(), minlength=cells.size).reshape(cells.shape).astype(dtype)
