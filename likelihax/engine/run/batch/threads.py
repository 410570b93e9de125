"""Run a concrete batch on one device a portion at a time, so that only its results grow with the number of fits."""

import collections
import functools
import math
import time
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from likelihax.engine.data.devices import device_of
from likelihax.engine.data.problem import Problem
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.batch.blocks import Widths, finish_in_turn, take_pass
from likelihax.engine.run.dispatch import SECONDS_UNTIL_OPTIMISED, Effort, hosted, suits_numpy
from likelihax.engine.run.programs import Call, executable
from likelihax.engine.status import PENDING
from likelihax.engine.verdict.outcome import Outcome
from likelihax.support.display.progress import progress_bar
from likelihax.support.execution.cores import count_cores, workers
from likelihax.support.numerics.linalg import LONGEST_SHORT_SUM
from likelihax.support.trees import Tree, split_arrays

# Blocks handed to a CPU thread at a time: enough to hide the cost of a call, few enough to keep the threads level.
_BLOCKS_PER_PORTION = 16
# A mixed model's second pass takes longer to compile than NumPy takes over so many members.
_MOST_FINISHED_IN_TURN = 200


def any_pending(outcome: Outcome) -> bool:
    """Only then is the second pass compiled, which takes several times the first's time and memory."""
    return bool(np.any(np.asarray(outcome.status) == PENDING))


def run_in_portions(problem: Problem, axes: tuple[bool, ...], widths: Widths, progress: bool | str) -> Fit:
    """XLA runs a loop of small operations on one core, so each core gets a thread and its own portions of the batch."""
    on_cpu, device = problem.plan.platform == "cpu", device_of(problem)
    host_view = np.asarray if on_cpu else lambda array: array
    arrays, rebuild = split_arrays(problem)
    arrays = [
        host_view(array) if batched else jax.device_put(array, device)
        for array, batched in zip(arrays, axes, strict=True)
    ]
    count = len(arrays[axes.index(True)])
    cores, most_blocks = (count_cores(), _BLOCKS_PER_PORTION) if on_cpu else (1, 1)
    n_numbers = sum(array.size * (1 if batched else count) for array, batched in zip(arrays, axes, strict=True))
    effort = Effort(Call(take_pass, problem.fingerprint, problem), n_numbers)
    # A cheap program gets short portions, so that an optimised one can take over if the work proves long.
    n_portions, waited = cores * (8 if effort.cheaply else 1), 0.0
    size = min(count, widths.first * min(most_blocks, math.ceil(count / (n_portions * widths.first))))

    def portion(start: int) -> list[Any]:
        start = min(start, count - size)
        return [array[start : start + size] if batched else array for array, batched in zip(arrays, axes, strict=True)]

    has_short_sums = on_cpu and (problem.rows.count or 1) <= LONGEST_SHORT_SUM
    spare_turns = _MOST_FINISHED_IN_TURN if problem.plan.hooks.most_in_turn and suits_numpy(problem) else 0
    finished: dict[int, Tree] = {}
    running: collections.deque[tuple[int, list[Any], Future[Tree]]] = collections.deque()
    with effort, workers(cores) as pool, progress_bar(count, progress) as advance:

        def submit(start: int, inputs: list[Any], first: Outcome | None) -> None:
            cheaply = effort.cheaply and waited < SECONDS_UNTIL_OPTIMISED
            in_use = Widths(1, 1) if cheaply else widths  # Tracing under `vmap` would cost more than it saves.
            call = Call(take_pass, problem.fingerprint, rebuild(inputs), first, axes=axes, widths=in_use)
            program = executable(call, cheaply, has_short_sums=has_short_sums)
            running.append((start, inputs, pool.submit(program.__call__, call)))

        def collect_oldest() -> None:
            nonlocal waited, spare_turns
            (start, inputs, future), started = running.popleft(), time.perf_counter()
            outcome, result = future.result()
            waited += time.perf_counter() - started
            n_pending = int(np.sum(np.asarray(outcome.status) == PENDING))
            if n_pending > spare_turns:
                return submit(start, inputs, outcome)
            if n_pending:
                finish, spare_turns = functools.partial(finish_in_turn, axes=axes), spare_turns - n_pending
                result = hosted(finish, effort, True, rebuild(inputs), outcome, result)
            new = min(size, count - start)
            finished[start] = jax.tree.map(lambda leaf: np.asarray(leaf)[size - new :], result)
            advance(new)

        for start in range(0, count, size):
            while len(running) > 2 * cores - 1:  # Only a few portions are ever copied at once.
                collect_oldest()
            submit(start, jax.device_put(portion(start), device), None)
        while running:
            collect_oldest()
    in_order = [finished[start] for start in sorted(finished)]
    return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts), *in_order), device)
