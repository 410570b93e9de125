"""A thread for each core of the CPU."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import joblib  # Here, since a first import fails once the main thread has ended.
import threadpoolctl

from likelihax.support.execution.threads import Pool

T = TypeVar("T")
# Work is cut into this many parts whatever the cores, so that rounding does not depend on the machine.
_PARTS = 32


# joblib sets these in its workers, so that together they do not ask for more cores than there are.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def count_cores() -> int:
    """How many threads to use: the least of the process's affinity, its container's quota and those variables."""
    asked = (os.environ.get(name, "").partition(",")[0] for name in _THREAD_VARIABLES)
    return min([joblib.cpu_count(), *(int(count) for count in asked if count.isdecimal() and int(count))])


def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.get_cached_controller().select(user_api="blas")


class _SharedLimit:
    """Holds BLAS to one thread for as long as any call needs that.

    OpenBLAS has one limit for the process, and threadpoolctl lets only the thread that set it lift it. Calls from
    several threads end in any order, so a thread of its own does both.
    """

    def __init__(self) -> None:
        self._lock, self._n_calls = threading.Lock(), 0
        self._release = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_calls:
                with contextlib.ExitStack() as stack:
                    keeper, held = stack.enter_context(Pool(1)), contextlib.ExitStack()
                    stack.callback(lambda: keeper.submit(held.close).result())
                    keeper.submit(lambda: held.enter_context(_blas().limit(limits=1))).result()
                    self._release = stack.pop_all()
            self._n_calls += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._n_calls -= 1
            if not self._n_calls:
                self._release.close()


_SHARED_LIMIT = _SharedLimit()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """A context for work that shares out the cores itself, on which BLAS's threads would spin after each call."""
    # The second limit counts where BLAS has one for each thread, and where the caller's thread already holds it.
    with _SHARED_LIMIT, _blas().limit(limits=1):
        yield


@contextlib.contextmanager
def workers(count: int) -> Iterator[Pool]:
    """A pool of `count` threads, each with one thread of BLAS."""
    by_thread = _blas().select(internal_api="mkl", threading_layer="openmp")  # Their limits end with the worker.
    with one_blas_thread(), Pool(count, prepare=lambda: by_thread.limit(limits=1)) as pool:
        yield pool


def reduce_on_cores(function: Callable[[int], T], combine: Callable[[T, T], T], count: int) -> T:
    """`function` of each number below `count`, combined in order. NumPy lets go of the interpreter as it computes."""
    size = -(-count // _PARTS)

    def of_part(start: int) -> T:
        return functools.reduce(combine, map(function, range(start, min(start + size, count))))

    if count == 1:
        return function(0)
    with workers(count_cores()) as pool:
        parts = [pool.submit(of_part, start) for start in range(0, count, size)]
        return functools.reduce(combine, (part.result() for part in parts))
