"""Run a function of one examined problem: traced into the caller's program, or by its route."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from likelihax.engine.data.devices import device_of, on_device_of
from likelihax.engine.data.problem import Problem
from likelihax.engine.run import route
from likelihax.engine.run.programs import Call, executable, traced
from likelihax.support.execution.buffers import aligned_copy
from likelihax.support.execution.control import current_trace, in_numpy, on_host
from likelihax.support.execution.cores import one_blas_thread
from likelihax.support.trees import Tree, arrays_of, map_arrays, replaced

_FEW_ENTRIES = 1000  # XLA copies these sooner than we align them.

with jax.core.eval_context():
    _EVALUATION = current_trace()


def is_eager(problem: Problem) -> bool:
    """Whether no `jit`, `vmap` or `grad` is at work, so that results will be concrete."""
    return current_trace() is _EVALUATION and problem.fingerprint is not None


def compiled(function: Callable[..., Tree], problem: Problem, *trees: Tree, n_fits: int = 1, **options: Any) -> Tree:
    """`function(problem, *trees, **options)` as one program, which will do the work of about `n_fits` fits."""
    if not is_eager(problem):
        return traced(Call(function, problem.fingerprint, problem, *trees, **options))
    with on_device_of((problem, trees)):
        call = Call(function, problem.fingerprint, problem, *trees, **options)
        return executable(call, route.choose(problem, n_fits).cheaply)(call)


def controlled(function: Callable[..., Tree], problem: Problem, *trees: Tree) -> Tree:
    """`function(problem, *trees)`, with its loops and branches on the host unless it is traced or sharded."""
    if not is_eager(problem) or (chosen := route.choose(problem)).control is route.Control.PROGRAM:
        return compiled(function, problem, *trees)
    result = hosted(function, chosen, problem, *trees)
    # A covariance may stand twice in a result, and be large.
    arrays = {id(leaf): aligned_copy(leaf) if leaf.size > _FEW_ENTRIES else leaf for leaf in arrays_of(result)}
    placed = jax.device_put(arrays, device_of((problem, trees)))
    return map_arrays(lambda leaf: placed[id(leaf)], result)


def hosted(function: Callable[..., Tree], chosen: route.Route, problem: Problem, *trees: Tree) -> Tree:
    """`function(problem, *trees)` in Python and NumPy, over the route's kernels. Its results are NumPy's."""

    def bind(kernel: Callable[..., Tree], *arguments: Tree, **options: Any) -> Callable[[], Tree]:
        call = Call(kernel, problem.fingerprint, *arguments, **options)
        return functools.partial(executable(call, chosen.cheaply, is_kernel=True).__call__, call)

    device, ready = device_of((problem, trees)), in_numpy(replaced(problem, model=None, rows=None))
    model, rows = map_arrays(
        lambda x: jax.device_put(x, device) if x.ndim and not chosen.in_numpy else np.asarray(x),
        (problem.model, problem.rows),
    )
    blas = one_blas_thread() if problem.rows.chunk_size else contextlib.nullcontext()
    with blas, on_device_of((problem, trees)), on_host(problem.rows.dtype, bind, chosen.in_numpy):
        return function(replaced(ready, model=model, rows=rows), *in_numpy(trees))
