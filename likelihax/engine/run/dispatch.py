"""How a function of an examined problem is run: traced, compiled whole, or on the host over small kernels.

The first calls are made to start soon, and those of a problem that keeps coming back to run fast.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import take_current_trace

from likelihax.engine.data.devices import device_of, mesh_of
from likelihax.engine.data.problem import Problem
from likelihax.engine.run.programs import Call, executable, traced
from likelihax.support.control import in_numpy, on_host
from likelihax.support.trees import Tree, is_key, map_arrays, replaced

# After this many short calls, what they lose to a fully compiled program is about what that costs to compile.
CALLS_UNTIL_COMPILED = 100
_SHORT = 0.5  # seconds, beside what the host adds
_SECONDS_FOR_A_KERNEL = 1e-3  # that it adds
_KERNELS_LIKE_A_CALL = 100
_FEW_NUMBERS = 2**16


with jax.core.eval_context(), take_current_trace() as _EVALUATION:
    pass


def is_eager(problem: Problem) -> bool:
    """Whether no `jit`, `vmap` or `grad` is at work, so that results will be concrete."""
    with take_current_trace() as current:
        return current is _EVALUATION and problem.fingerprint is not None


@functools.lru_cache(maxsize=1024)
def _short_calls(key: int) -> list[int]:
    """A cell that counts them. The key is a hash, which keeps nothing alive."""
    return [0]


class Effort:
    """How hard a call's programs are compiled. As a context, it counts the call."""

    def __init__(self, call: Call) -> None:
        problem = call.trees[0]
        self._calls = _short_calls(hash(call.key))
        self.is_frequent = self._calls[0] >= CALLS_UNTIL_COMPILED
        n_numbers = sum(array.size for array in call.arrays) + call.fingerprint.n_bytes // 8
        n_numbers += problem.rows.stream.n_rows if problem.rows.stream else 0
        self.cheaply = problem.plan.platform == "cpu" and n_numbers <= _FEW_NUMBERS and not self.is_frequent

    def __enter__(self) -> "Effort":
        self._started, self.n_kernels = time.perf_counter(), 0
        return self

    def __exit__(self, *_: Any) -> None:
        if time.perf_counter() - self._started < _SHORT + self.n_kernels * _SECONDS_FOR_A_KERNEL:
            self._calls[0] += 1 + self.n_kernels // _KERNELS_LIKE_A_CALL


def compiled(function: Callable[..., Tree], problem: Problem, *trees: Tree, **options: Any) -> Tree:
    """`function(problem, *trees, **options)` as one program."""
    call = Call(function, problem.fingerprint, problem, *trees, **options)
    if not is_eager(problem):
        return traced(call)
    with Effort(call) as effort:
        return executable(call, effort.cheaply)(call)


def controlled(function: Callable[..., Tree], problem: Problem, *trees: Tree) -> Tree:
    """The same, but a concrete call has its loops and branches on the host until it has become frequent."""
    if not is_eager(problem):
        return compiled(function, problem, *trees)
    whole = Call(function, problem.fingerprint, problem, *trees)
    with Effort(whole) as effort:
        # A compiled loop does not see Ctrl-C, so it gets no more steps than the short calls are likely to have had.
        stays = problem.rows.stream is not None or np.asarray(problem.max_steps) > problem.plan.method.max_steps
        if (effort.is_frequent and not stays) or mesh_of(whole.arrays) is not None:
            return executable(whole, effort.cheaply)(whole)

        def run_kernel(kernel: Callable[..., Tree], *arguments: Tree, **options: Any) -> Tree:
            call = Call(kernel, problem.fingerprint, *arguments, **options)
            effort.n_kernels += 1
            with jax.disable_jit(False):
                return executable(call, effort.cheaply, forwards=True)(call)

        device = device_of(whole.arrays)
        model, rows = map_arrays(
            lambda x: jax.device_put(x, device) if x.ndim else np.asarray(x), (problem.model, problem.rows)
        )
        hosted = replaced(in_numpy(replaced(problem, model=None, rows=None)), model=model, rows=rows)
        with on_host(problem.rows.dtype, run_kernel):
            result = function(hosted, *in_numpy(trees))
    return jax.device_put(map_arrays(lambda leaf: leaf if is_key(leaf) else np.array(leaf), result), device)
