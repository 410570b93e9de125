"""NumPy arrays in the form that XLA takes without copying them again."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxlib.xla_client import batched_device_put

from likelihax.support.execution.cores import count_cores, workers
from likelihax.support.execution.platforms import current_settings
from likelihax.support.trees import Tree, map_arrays

ALIGNMENT = 64
_MANY_BYTES = 2**23
_FEW_ENTRIES = 1000  # XLA copies these sooner than we align them.


def in_native_dtype(array: np.ndarray) -> np.ndarray:
    """The array in a dtype that JAX takes: not the other byte order, as in FITS files, nor long doubles."""
    return array.astype(np.float64 if array.dtype.type is np.longdouble else array.dtype.newbyteorder("="), copy=False)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array on a 64-byte boundary, which XLA on a CPU uses in place. Its own copy takes 3 times as long."""
    size, itemsize = math.prod(shape), np.dtype(dtype).itemsize
    buffer = np.empty(size + ALIGNMENT // itemsize, dtype)  # SciPy would copy a view of a buffer of bytes.
    return buffer[-buffer.ctypes.data % ALIGNMENT // itemsize :][:size].reshape(shape)


@functools.cache
def reuse_freed_memory() -> None:
    """Have glibc's allocator keep the pages of NumPy's temporaries, where it would fetch fresh ones for each.

    It keeps twice the largest block that was ever freed, up to 32 MB. That takes a quarter off a crossed mixed fit.
    """
    np.empty(31 * 2**20, np.uint8)


def aligned_copy(array: Any, dtype: Any = None) -> np.ndarray:
    copy = aligned_empty(array.shape, dtype or array.dtype)
    if copy.nbytes < _MANY_BYTES:
        copy[...] = array
        return copy
    with workers(count := count_cores()) as pool:  # Most of the time goes on fresh pages, which each core gets apart.
        parts = (np.array_split(whole, count) for whole in (copy, array))
        pool.map(functools.partial(np.copyto, casting="unsafe"), *parts)
    return copy


@functools.lru_cache(maxsize=256)
def _placing(shape: tuple[int, ...], dtype: np.dtype, device: Any, settings: Any) -> Callable[[Any], jax.Array]:
    """`jax.device_put` for arrays of one kind, without the 30 µs of Python in which that finds out where each goes."""
    like = jax.device_put(np.zeros(shape, dtype), device)
    kind, sharding, devices, committed = jax.typeof(like), like.sharding, list(like.devices()), like.committed
    return lambda array: batched_device_put(kind, sharding, [np.asarray(array)] * len(devices), devices, committed)


def to_device(tree: Tree, device: Any) -> Tree:
    """`jax.device_put(tree, device)`, for concrete arrays. One that stands twice, as a covariance may, goes once."""
    placed: dict[int, jax.Array] = {}
    settings = current_settings()
    is_guarded = jax.transfer_guard_host_to_device.value not in (None, "allow")  # A guard exempts `device_put` alone.

    def put(array: Any) -> jax.Array:
        if id(array) not in placed and (is_guarded or array.size > _FEW_ENTRIES):
            placed[id(array)] = jax.device_put(aligned_copy(array), device)
        return placed[id(array)] if id(array) in placed else _placing(array.shape, array.dtype, device, settings)(array)

    return map_arrays(put, tree)
