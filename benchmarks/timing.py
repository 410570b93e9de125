"""How time and memory are measured."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Timed(NamedTuple):
    value: Any
    seconds: float  # warm
    compile_seconds: float


def once(work: Callable[[], Any]) -> Timed:
    started = time.perf_counter()
    value = jax.block_until_ready(work())
    return Timed(value, time.perf_counter() - started, 0.0)


def warm(work: Callable[[], Any], repeats: int = 5) -> Timed:
    """The median of several calls after the first. What the first takes beyond that is tracing and compiling."""
    cold = once(work)
    seconds = sorted(once(work).seconds for _ in range(repeats))[repeats // 2]
    return Timed(cold.value, seconds, cold.seconds - seconds)


def peak_megabytes() -> float:
    """The most memory that this process has held so far, the data and the libraries included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def check(label: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> bool:
    met = value >= at_least if at_least is not None else value <= at_most
    target = f"at least {at_least:g}" if at_least is not None else f"at most {at_most:g}"
    print(f"  {label}: {value:.3g} ({target}: {'met' if met else 'MISSED'})")
    return bool(met)
