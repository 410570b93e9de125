"""Threads that work as their caller would: in its precision, on its device, and after the main thread has ended.

The pools of `concurrent.futures` refuse work by then, so only its `Future` is used.
"""

import contextvars
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Self, TypeVar

import jax

T = TypeVar("T")


class Pool:
    """Up to `count` threads, each of which calls `prepare` first. Leaving the context ends them."""

    def __init__(self, count: int, prepare: Callable[[], Any] = lambda: None) -> None:
        self._count, self._prepare = count, prepare
        self._settings = jax.enable_x64.value, jax.default_device.value  # JAX keeps these for each thread.
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_abandoned = False

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """The future result of `function(*arguments)`, which sees the caller's context variables."""
        future: Future[T] = Future()
        context = contextvars.copy_context()
        self._tasks.put((future, lambda: context.run(function, *arguments)))
        if len(self._threads) < self._count:
            self._threads.append(threading.Thread(target=self._work, name="likelihax"))
            self._threads[-1].start()
        return future

    def map(self, function: Callable[..., T], *iterables: Iterable[Any]) -> list[T]:
        """The results, in the order of the arguments."""
        futures = [self.submit(function, *arguments) for arguments in zip(*iterables, strict=True)]
        return [future.result() for future in futures]

    def _work(self) -> None:
        x64, device = self._settings
        with jax.enable_x64(x64), jax.default_device(device):
            self._prepare()
            while (task := self._tasks.get()) and not self._is_abandoned:
                future, run = task
                try:
                    future.set_result(run())
                except BaseException as error:
                    future.set_exception(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        self._is_abandoned = True
        for _thread in self._threads:
            self._tasks.put(None)
        if error is not KeyboardInterrupt:  # Ctrl-C does not wait for XLA, whose result no one will read.
            for thread in self._threads:
                thread.join()
