"""NumPy arrays in the form that XLA takes without copying them again."""

import functools
import math
from typing import Any

import numpy as np

from likelihax.support.execution.cores import count_cores, workers

ALIGNMENT = 64
_MANY_BYTES = 2**23


def in_native_dtype(array: np.ndarray) -> np.ndarray:
    """JAX takes neither the other byte order, as FITS files have it, nor long doubles."""
    return array.astype(np.float64 if array.dtype.type is np.longdouble else array.dtype.newbyteorder("="), copy=False)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """On a 64-byte boundary, so that XLA on a CPU uses it in place. Its own copy takes three times as long."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def aligned_copy(array: Any, dtype: Any = None) -> np.ndarray:
    copy = aligned_empty(array.shape, dtype or array.dtype)
    if copy.nbytes < _MANY_BYTES:
        copy[...] = array
        return copy
    with workers(count := count_cores()) as pool:  # Most of the time goes on fresh pages, which each core gets apart.
        parts = (np.array_split(own, count) for own in (copy, array))
        pool.map(functools.partial(np.copyto, casting="unsafe"), *parts)
    return copy
