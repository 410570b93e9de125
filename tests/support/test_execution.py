"""Arrays that XLA reads in place, threads, and draws on the host."""

import operator

import jax
import numpy as np
import pytest

import likelihax as lhx
from likelihax.support.execution import draws
from likelihax.support.execution.borrowed import borrow
from likelihax.support.execution.buffers import aligned_copy
from likelihax.support.execution.control import on_host
from likelihax.support.execution.cores import reduce_on_cores
from tests.cases import at_offset, close


@pytest.mark.parametrize("offset", [0, 1, 7])
def test_a_borrowed_array_has_every_row_and_is_not_copied(offset):
    array = at_offset(np.arange(1500.0).reshape(500, 3), offset)
    borrowed = borrow(array, 10)
    assert np.shares_memory(borrowed.middle, array) and borrowed.middle.ctypes.data % 64 == 0
    windows = jax.vmap(lambda start: borrowed.rows(start, 10))(np.arange(491))
    np.testing.assert_array_equal(windows, [array[start : start + 10] for start in range(491)])


@pytest.mark.parametrize("shape", [(), (5, 3), (1, 2**21), (2**21 + 1,)])
def test_an_aligned_copy_has_every_entry(shape):
    array = np.random.default_rng(0).integers(9, size=shape)
    copy = aligned_copy(array, np.float64)
    assert copy.ctypes.data % 64 == 0 and copy.dtype == np.float64 and np.array_equal(copy, array)


@pytest.mark.parametrize("count", [1, 2, 33, 100])
def test_the_cores_combine_their_parts_in_order(count, all_cores):
    assert reduce_on_cores(lambda number: [number], operator.add, count) == list(range(count))


@pytest.mark.parametrize("dtype", [np.dtype("float64"), np.dtype("float32")])
def test_the_host_draws_what_jax_does(dtype):
    with jax.enable_x64(dtype.itemsize == 8):
        for key in (None, jax.random.key(1, impl="rbg"), jax.random.key(2**31 - 7), jax.random.PRNGKey(3)):
            with on_host(dtype):
                drawn = draws.uniforms(key, (3, 4), dtype)
            assert drawn.dtype == dtype and np.array_equal(drawn, draws.uniforms(key, (3, 4), dtype))
        for n_rows in (1, 37, 70_001):
            counts = draws.resampled_counts(jax.random.split(key, 3), n_rows, dtype)
            assert np.array_equal(draws.resampled_counts_in_numpy(key, 3, n_rows, dtype), counts)


def test_one_key_of_any_generator_gives_one_set_of_resamples():
    x, keys = np.arange(50.0), [jax.random.key(seed, impl="rbg") for seed in (1, 2)]
    result = lhx.fit(lhx.Gaussian(), None, x)

    def means(key):
        return lhx.bootstrap(lhx.Gaussian(), result, x, key, 3).params.mean

    close(means(keys[0]), jax.jit(means)(keys[0]), 1e-12)
    assert not np.allclose(*map(means, keys))
