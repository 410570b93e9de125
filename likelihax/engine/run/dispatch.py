"""How a function of an examined problem is run: traced, compiled whole, or on the host over small kernels.

The first calls are made to start soon, and those of a problem that keeps coming back to run fast.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from likelihax.engine.data.devices import device_of, mesh_of
from likelihax.engine.data.problem import Problem
from likelihax.engine.run.programs import Call, executable, traced
from likelihax.support.control import in_numpy, on_host
from likelihax.support.tracing import arrays_of
from likelihax.support.trees import Tree, is_key, is_traced, map_arrays, replaced

# After this many short calls, what they lose to a fully compiled program is about what that costs to compile.
CALLS_UNTIL_COMPILED = 100
_SHORT = 0.5  # seconds
_FEW_NUMBERS = 2**16


def is_eager(problem: Problem, *trees: Tree) -> bool:
    """Whether results will be concrete: nothing is traced, and no `jit` is recording."""
    return problem.fingerprint is not None and not is_traced((problem, trees, jax.device_put(np.int32(0))))


@functools.lru_cache(maxsize=1024)
def _short_calls(key: int) -> list[int]:
    """A cell that counts them. The key is a hash, which keeps nothing alive."""
    return [0]


class Effort:
    """How hard a call's programs are compiled. As a context, it counts the call."""

    def __init__(self, function: Callable[..., Any], problem: Problem) -> None:
        arrays = arrays_of(problem)
        shapes = tuple(array.shape for array in arrays)
        self._calls = _short_calls(hash((function, problem.plan, shapes, problem.rows.dtype, problem.fingerprint)))
        self.is_frequent = self._calls[0] >= CALLS_UNTIL_COMPILED
        n_numbers = sum(map(math.prod, shapes)) + problem.fingerprint.n_bytes // 8
        n_numbers += problem.rows.stream.n_rows if problem.rows.stream else 0
        self.cheaply = problem.plan.platform == "cpu" and n_numbers <= _FEW_NUMBERS and not self.is_frequent

    def __enter__(self) -> "Effort":
        self._started = time.perf_counter()
        return self

    def __exit__(self, *_: Any) -> None:
        self._calls[0] += time.perf_counter() - self._started < _SHORT


def compiled(function: Callable[..., Tree], problem: Problem, *trees: Tree, **options: Any) -> Tree:
    """`function(problem, *trees, **options)` as one program. A concrete call has finished with its arrays on return."""
    call = Call(function, (problem, *trees), options, problem.fingerprint)
    if not is_eager(problem, *trees):
        return traced(call)
    with Effort(function, problem) as effort:
        return _whole(call, effort)


def _whole(call: Call, effort: Effort) -> Tree:
    program, leaves = executable(call, effort.cheaply)
    return jax.block_until_ready(program(leaves))


def controlled(function: Callable[..., Tree], problem: Problem, *trees: Tree, **options: Any) -> Tree:
    """The same for a concrete call, with its loops and branches on the host until it has become frequent."""
    with Effort(function, problem) as effort:
        # A compiled loop does not see Ctrl-C, so it gets no more steps than the short calls are likely to have had.
        stays = problem.rows.stream is not None or np.asarray(problem.max_steps) > problem.plan.method.max_steps
        if (effort.is_frequent and not stays) or mesh_of((problem, trees)) is not None:
            return _whole(Call(function, (problem, *trees), options, problem.fingerprint), effort)

        def run_kernel(kernel: Callable[..., Tree], *arguments: Tree, **options: Any) -> Tree:
            program, leaves = executable(Call(kernel, arguments, options, problem.fingerprint), effort.cheaply, True)
            return program(leaves)

        device = device_of((problem, trees))
        model, rows = map_arrays(
            lambda x: jax.device_put(x, device) if x.ndim else np.asarray(x), (problem.model, problem.rows)
        )
        hosted = replaced(in_numpy(replaced(problem, model=None, rows=None)), model=model, rows=rows)
        with on_host(problem.rows.dtype, run_kernel):
            result = function(hosted, *in_numpy(trees), **options)
    return jax.device_put(map_arrays(lambda leaf: leaf if is_key(leaf) else np.array(leaf), result), device)
