"""Run a concrete batch on one device a slab at a time, so that only its results grow with the number of fits."""

import collections
import functools
import importlib
import math
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import threadpoolctl

from likelihax.engine.blocks import Widths, take_pass
from likelihax.engine.compiler import Compiler
from likelihax.engine.outcome import Outcome
from likelihax.engine.placement import device_of
from likelihax.engine.problem import Problem
from likelihax.engine.status import PENDING
from likelihax.support.progress import progress_bar
from likelihax.support.trees import Tree, split_arrays

# Blocks handed to a CPU thread at a time: enough to hide the cost of a call, few enough to keep the threads level.
_BLOCKS_PER_SLAB = 8


def any_pending(outcome: Outcome) -> bool:
    """Only then is the second pass compiled, which takes several times the first's time and memory."""
    return bool(np.any(np.asarray(outcome.status) == PENDING))


@functools.cache
def _blas() -> Any:
    importlib.import_module("scipy.linalg")  # jaxlib calls SciPy's LAPACK, which must be loaded to be found.
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def run_in_slabs(
    compiler: Compiler, problem: Problem, axes: tuple[bool, ...], widths: Widths, progress: bool | str
) -> dict[str, Any]:
    """XLA runs a loop of small operations on one core, so each core gets a thread and its own slabs of the batch."""
    on_cpu, device = problem.plan.platform == "cpu", device_of(problem)
    host_view = np.asarray if on_cpu else lambda array: array
    arrays, rebuild = split_arrays(problem)
    arrays = [
        host_view(array) if batched else jax.device_put(array, device)
        for array, batched in zip(arrays, axes, strict=True)
    ]
    count = len(arrays[axes.index(True)])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores, most_blocks = (cores, _BLOCKS_PER_SLAB) if on_cpu else (1, 1)
    size = min(count, widths.first * min(most_blocks, math.ceil(count / (cores * widths.first))))

    def slab(start: int) -> list[Any]:
        start = min(start, count - size)
        return [array[start : start + size] if batched else array for array, batched in zip(arrays, axes, strict=True)]

    programs: dict[bool, Callable[[list[Any]], Any]] = {}
    finished: dict[int, Tree] = {}
    running: collections.deque[tuple[int, list[Any], Future[Tree]]] = collections.deque()
    # LAPACK's own threads would spin on the cores that ours are using.
    one_each = _blas().limit(limits=1 if count > size else None)
    with one_each, ThreadPoolExecutor(cores) as pool, progress_bar(count, progress) as advance:

        def submit(start: int, inputs: list[Any], first: Outcome | None) -> None:
            is_first = first is None
            if is_first not in programs:
                programs[is_first] = compiler.executable(take_pass, rebuild(inputs), first, axes=axes, widths=widths)
            program, arguments = programs[is_first], inputs + jax.tree.leaves(first)
            running.append((start, inputs, pool.submit(lambda: jax.block_until_ready(program(arguments)))))

        def collect_oldest() -> None:
            start, inputs, future = running.popleft()
            outcome, fields = future.result()
            if any_pending(outcome):
                submit(start, inputs, outcome)
            else:
                new = min(size, count - start)
                finished[start] = jax.tree.map(lambda leaf: np.asarray(leaf)[size - new :], fields)
                advance(new)

        for start in range(0, count, size):
            while len(running) > 2 * cores - 1:  # Only a few slabs are ever copied at once.
                collect_oldest()
            submit(start, jax.device_put(slab(start), device), None)
        while running:
            collect_oldest()
    in_order = [finished[start] for start in sorted(finished)]
    return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts), *in_order), device)
