"""A thread for each core of the CPU."""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import threadpoolctl

T = TypeVar("T")
# Work is cut into this many parts whatever the cores, so that rounding does not depend on the machine.
_PARTS = 32


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _blas() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


_LIMITS: list[Any] = []  # one for each that is in force; the first knows the original number of threads
_LIMITS_LOCK = threading.Lock()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """For work that shares out the cores itself. The threads of BLAS spin on them long after each call."""
    with _LIMITS_LOCK:
        _LIMITS.append(_LIMITS[0] if _LIMITS else _blas().limit(limits=1))
    try:
        yield
    finally:
        with _LIMITS_LOCK:
            limit = _LIMITS.pop()
            if not _LIMITS:
                limit.restore_original_limits()


@contextlib.contextmanager
def workers(count: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(count)
    with one_blas_thread():
        try:
            yield pool
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # After Ctrl-C, no one waits for the running portions.


def reduce_on_cores(function: Callable[[int], T], combine: Callable[[T, T], T], count: int) -> T:
    """`function` of each number below `count`, combined in order. NumPy lets go of the interpreter as it computes."""
    size = -(-count // _PARTS)

    def of_part(start: int) -> T:
        return functools.reduce(combine, map(function, range(start, min(start + size, count))))

    if count == 1:
        return function(0)
    with workers(count_cores()) as pool:
        parts = [pool.submit(contextvars.copy_context().run, of_part, start) for start in range(0, count, size)]
        return functools.reduce(combine, (part.result() for part in parts))
