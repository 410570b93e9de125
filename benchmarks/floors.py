"""The least time that a case's arithmetic and memory traffic allow on this machine's CPU, from rates measured here."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import once


class Work(NamedTuple):
    """`operations` counts a symmetric product's triangle only. `traffic` is in bytes, from main memory."""

    operations: float
    exponentials: float
    traffic: float


def newton_work(n_rows: int, n_parameters: int, hessians: float, gradients: float = 0) -> tuple[float, float]:
    """The operations and exponentials of a model with one linear predictor."""
    gradient, hessian = 4 * n_rows * n_parameters, n_rows * n_parameters * (n_parameters + 2) + n_parameters**3
    return (hessians + gradients) * gradient + hessians * hessian, (hessians + gradients) * n_rows


@functools.cache
def rates() -> Work:
    """Per second on all cores: BLAS on a large product, XLA's exp within the cache, and a sum over 400 MB."""
    cores = os.cpu_count()

    def fastest(work):
        return min(once(work).seconds for _ in range(7))

    square, parts = np.ones((1500, 1500)), np.ones((cores, 50_000_000 // cores))
    repeated = jax.jit(lambda x: jax.lax.fori_loop(0, 5000, lambda _, x: jnp.exp(-x), x))
    with ThreadPoolExecutor(cores) as pool:
        reading = fastest(lambda: list(pool.map(np.sum, parts)))
    exponentials = cores * 5000 * 2000 / fastest(lambda: repeated(np.ones(2000)))
    return Work(2 * len(square) ** 3 / fastest(lambda: square @ square), exponentials, parts.nbytes / reading)


def report_floor(work: Work, seconds: float) -> None:
    if jax.default_backend() != "cpu" or not jax.enable_x64.value:
        return
    rate = rates()
    arithmetic = work.operations / rate.operations + work.exponentials / rate.exponentials
    floor = max(arithmetic, work.traffic / rate.traffic)
    print(
        f"  floor: {1e3 * floor:.3g} ms, and we take {seconds / floor:.1f} times that "
        f"(arithmetic {1e3 * arithmetic:.3g} ms at {rate.operations / 1e9:.0f} GFLOP/s and "
        f"{rate.exponentials / 1e9:.2f} G exp/s; memory {1e3 * work.traffic / rate.traffic:.3g} ms at "
        f"{rate.traffic / 1e9:.0f} GB/s)"
    )
