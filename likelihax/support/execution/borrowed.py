"""A NumPy array that XLA on a CPU reads where it lies.

XLA copies an array that does not start on a 64-byte boundary, which takes longer than most fits of it, and doubles the
memory. So it gets the aligned middle of the buffer, and a small copy of the rows at both ends.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.support.execution.buffers import ALIGNMENT
from likelihax.support.trees import node, static


@node
class Borrowed:
    """An array in pieces whose shapes do not depend on where its buffer starts, so one program serves all."""

    middle: Any  # flat, from entry `skipped` on
    skipped: Any
    ends: Any  # the first rows, and as many of the last
    shape: tuple[int, ...] = static()

    def rows(self, start: Array, count: int) -> Array:
        """`array[start : start + count]`, for no more rows than were promised to `borrow`."""
        at_head, at_tail = start < ALIGNMENT, start + count > self.shape[0] - ALIGNMENT
        width, n_between_ends = math.prod(self.shape[1:]), self.shape[0] - len(self.ends)
        inner = jax.lax.dynamic_slice_in_dim(self.middle, start * width - self.skipped, count * width)
        outer = jax.lax.dynamic_slice_in_dim(self.ends, jnp.where(at_head, start, start - n_between_ends), count)
        return jnp.where(at_head | at_tail, outer, inner.reshape(outer.shape))

    def take(self, positions: Array) -> Array:
        return jax.vmap(lambda position: self.rows(position, 1)[0])(positions)


def borrow(array: Any, most_at_once: int) -> Any:
    """The array as a `Borrowed` that is read up to this many rows at once, or as it is if it cannot be one."""
    margin, most_entries = most_at_once + ALIGNMENT, np.iinfo(jax.dtypes.canonicalize_dtype(int)).max
    if not (isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned):
        return array
    if len(array) < 4 * margin or not 0 < array.size < most_entries:
        return array
    skipped = -array.ctypes.data % ALIGNMENT // array.itemsize
    middle = array.reshape(-1)[skipped:][: array.size - ALIGNMENT // array.itemsize]
    return Borrowed(middle, np.int32(skipped), np.concatenate([array[:margin], array[-margin:]]), array.shape)


def is_borrowed(value: Any) -> bool:
    return isinstance(value, Borrowed)
