"""Fit many models in one call."""

import collections
import functools
import importlib
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import threadpoolctl

from likelihax.engine import checks, members
from likelihax.engine.blocks import Widths, choose_widths, fit_differentiably, take_pass
from likelihax.engine.compiler import Compiler
from likelihax.engine.fit import warn_unless_converged
from likelihax.engine.intake import take_in
from likelihax.engine.outcome import Outcome
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import ColumnNames, Loglik
from likelihax.engine.result import Fit, assemble
from likelihax.engine.status import PENDING, Status
from likelihax.support.arrays import whole_number
from likelihax.support.progress import progress_bar
from likelihax.support.trees import Tree, is_array, is_traced, map_arrays, split_arrays

# Blocks handed to a CPU thread at a time: enough to hide the cost of a call, few enough to keep the threads level.
_BLOCKS_PER_SLAB = 16


def fit_batch(
    loglik: Loglik,
    params: Tree,
    data: Any,
    *,
    over: str | Sequence[str] = "data",
    batch_size: int | None = None,
    progress: bool | str = "auto",
    **options: Any,
) -> Fit:
    """`fit` for each entry along the first axis of the arrays that `over` names. The others are shared, not copied.

    Each member has its own verdict, and bad values in one make that member NONFINITE. One warning covers the batch.

    Args:
        over: "data" (every leaf, and `weights` if given), a path such as "data[1]", "params", "weights", "penalty"
            (an array of strengths), or a tuple of these, zipped.
        batch_size: How many fits advance together. The default suits the device; lower it to save memory.
        progress: Whether to show a progress bar; "auto" does on long work in a terminal or a notebook.
        **options: As for `fit`.

    >>> x, responses = [0, 0, 0, 0, 1, 1, 1, 1], [[0, 0, 0, 1, 0, 1, 1, 1], [0, 0, 1, 1, 0, 1, 1, 1]]
    >>> result = lhx.fit_batch(lhx.Logistic(), None, (x, responses), over="data[1]")
    >>> result.params.coef.tolist(), result.converged.tolist()
    ([[2.1972], [1.0986]], [True, True])
    """
    problem, columns = take_in(loglik, params, data, over=over or (), **options)
    if not members.is_batched(problem.start):
        checks.check_start(problem)
    if not members.is_batched((problem.model, problem.start, problem.data, problem.weights)):
        checks.check_data(problem, columns)
    result = run_batch(problem, batch_size, progress)
    if not is_traced(result):
        warn_unless_converged(result, _why_nonfinite(problem, result, columns))
    return result


def run_batch(marked: Problem, batch_size: int | None = None, progress: bool | str = "auto") -> Fit:
    member, problem = members.member_shapes(marked), members.unmarked(marked)
    leaves = jax.tree.leaves(marked)
    axes = tuple(isinstance(leaf, members.Batched) for leaf in leaves if is_array(members.unmarked(leaf)))
    platform = _platform(problem)
    widths = choose_widths(member, platform)
    if batch_size is not None:
        widths = Widths(whole_number("batch_size", batch_size, 1), min(widths.second, batch_size))
    compiler = Compiler.of(member)
    if not compiler.is_eager(problem):
        return assemble(member, compiler.run(fit_differentiably, problem, axes=axes, widths=widths))
    if platform == "cpu":
        return assemble(member, _run_on_all_cores(compiler, problem, axes, widths, progress))
    problem = map_arrays(jax.device_put, problem)
    outcome, fields = compiler.run(take_pass, problem, None, axes=axes, widths=widths)
    if _any_pending(outcome):
        _, fields = compiler.run(take_pass, problem, outcome, axes=axes, widths=widths)
    return assemble(member, fields)


def _any_pending(outcome: Outcome) -> bool:
    """Only then is the second pass compiled, which takes several times the first's time and memory."""
    return bool(np.any(np.asarray(outcome.status) == PENDING))


def _platform(problem: Problem) -> str:
    placed = [leaf for leaf in jax.tree.leaves(problem) if isinstance(leaf, jax.Array) and not is_traced(leaf)]
    deciding = next((leaf for leaf in placed if leaf.committed), None)
    if deciding is None:
        with jax.ensure_compile_time_eval():
            deciding = jax.device_put(np.int32(0))
    return next(iter(deciding.devices())).platform


@functools.cache
def _blas() -> Any:
    importlib.import_module("scipy.linalg")  # jaxlib calls SciPy's LAPACK, which must be loaded to be found.
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _run_on_all_cores(
    compiler: Compiler, problem: Problem, axes: tuple[bool, ...], widths: Widths, progress: bool | str
) -> dict[str, Any]:
    """XLA runs a loop of small operations on one core, so each core gets a thread and its own slabs of the batch."""
    arrays, rebuild = split_arrays(problem)
    arrays = [
        np.asarray(array) if batched else jax.device_put(array) for array, batched in zip(arrays, axes, strict=True)
    ]
    count = len(arrays[axes.index(True)])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    size = min(count, widths.first * min(_BLOCKS_PER_SLAB, math.ceil(count / (cores * widths.first))))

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
            program, arguments = programs[is_first], inputs + jax.device_put(jax.tree.leaves(first))
            running.append((start, inputs, pool.submit(lambda: jax.device_get(program(arguments)))))

        def collect_oldest() -> None:
            start, inputs, future = running.popleft()
            outcome, fields = future.result()
            if _any_pending(outcome):
                submit(start, inputs, outcome)
            else:
                new = min(size, count - start)
                finished[start] = jax.tree.map(lambda leaf: leaf[size - new :], fields)
                advance(new)

        for start in range(0, count, size):
            while len(running) > 2 * cores:  # Only a few slabs are ever copied at once.
                collect_oldest()
            submit(start, jax.device_put(slab(start)), None)
        while running:
            collect_oldest()
    in_order = [finished[start] for start in sorted(finished)]
    return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts), *in_order))


def _why_nonfinite(marked: Problem, result: Fit, columns: ColumnNames) -> str:
    """What `fit` would have raised for the first NONFINITE member."""
    broken = np.flatnonzero(np.asarray(result.status) == Status.NONFINITE)
    if not broken.size:
        return ""
    member = jax.tree.map(
        lambda leaf: np.asarray(leaf.array)[broken[0]] if isinstance(leaf, members.Batched) else leaf, marked
    )
    try:
        checks.check_weight_values(member.weights)
        checks.check_start(member)
        checks.check_data(member, columns)
    except ValueError as error:
        return f"\nIn fit {broken[0]}: {error}"
    return ""
