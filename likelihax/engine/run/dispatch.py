"""Run a function of one examined problem: traced into the caller's program, or by its route."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from likelihax.engine.data.devices import device_of, on_device
from likelihax.engine.data.problem import Problem
from likelihax.engine.run import route
from likelihax.engine.run.programs import Call, executable, traced
from likelihax.support.execution.buffers import reuse_freed_memory, to_device
from likelihax.support.execution.control import current_trace, in_numpy, on_host
from likelihax.support.execution.cores import one_blas_thread
from likelihax.support.trees import Tree, map_arrays, replaced

with jax.core.eval_context():
    _EVALUATION = current_trace()


def is_eager(problem: Problem) -> bool:
    """Whether no `jit`, `vmap` or `grad` is at work, so that results will be concrete."""
    return current_trace() is _EVALUATION and problem.fingerprint is not None


def compiled(function: Callable[..., Tree], problem: Problem, *trees: Tree, n_fits: int = 1, **options: Any) -> Tree:
    """`function(problem, *trees, **options)` as one program, which will do the work of about `n_fits` fits."""
    if not is_eager(problem):
        return traced(Call(function, problem.fingerprint, problem, *trees, **options))
    with on_device(device_of((problem, trees))):
        call = Call(function, problem.fingerprint, problem, *trees, **options)
        return executable(call, route.choose(problem, n_fits).cheaply)(call)


def controlled(function: Callable[..., Tree], problem: Problem, *trees: Tree) -> Tree:
    """`function(problem, *trees)`, with its loops and branches on the host unless it is traced or sharded."""
    if not is_eager(problem) or (chosen := route.choose(problem)).control is route.Control.PROGRAM:
        return compiled(function, problem, *trees)
    device = device_of((problem, trees))
    return to_device(hosted(function, chosen, device, problem, *trees), device)


def hosted(function: Callable[..., Tree], chosen: route.Route, device: Any, problem: Problem, *trees: Tree) -> Tree:
    """`function(problem, *trees)` in Python and NumPy, over the route's kernels. Its results are NumPy's."""
    searches = problem.plan.hooks.inputs.searches  # Its blocks are too small for BLAS's threads.
    has_short_sums = searches and problem.plan.platform == "cpu"  # over the colours

    def bind(kernel: Callable[..., Tree], *arguments: Tree, **options: Any) -> Callable[[], Tree]:
        call = Call(kernel, problem.fingerprint, *arguments, **options)
        return functools.partial(executable(call, chosen.cheaply, True, has_short_sums).__call__, call)

    def uploaded(array: Any) -> Any:
        return jax.device_put(array, device) if array.ndim else np.asarray(array)

    reuse_freed_memory()
    ready, trees = in_numpy((problem if chosen.in_numpy else replaced(problem, model=None, rows=None), trees))
    if not chosen.in_numpy:
        model, rows = map_arrays(uploaded, (problem.model, problem.rows))
        ready = replaced(ready, model=model, rows=rows)
    blas = one_blas_thread() if problem.rows.chunk_size or searches else contextlib.nullcontext()
    with blas, on_device(device), on_host(problem.rows.dtype, bind, chosen.in_numpy):
        return function(ready, *trees)
