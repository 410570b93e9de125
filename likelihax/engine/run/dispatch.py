"""How a function of an examined problem is run: traced, compiled whole, or on the host over kernels or NumPy.

The first calls are made to start soon, and those of a problem that keeps coming back to run fast.
"""

import contextlib
import contextvars
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import take_current_trace

from likelihax.engine.data.devices import device_of, mesh_of
from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.derived import MOST_PARAMETERS_IN_NUMPY
from likelihax.engine.run.programs import Call, executable, traced
from likelihax.engine.setup.limits import FEW_NUMBERS, MOST_NUMBERS_UNCHUNKED
from likelihax.support.execution.buffers import aligned_copy
from likelihax.support.execution.control import in_numpy, on_host
from likelihax.support.execution.cores import one_blas_thread
from likelihax.support.inputs.sparse import sparse_parts
from likelihax.support.trees import Tree, arrays_of, is_key, map_arrays, replaced

# After this many short calls, what they lose to a fully compiled program is about what that costs to compile.
CALLS_UNTIL_COMPILED = 100
_SHORT = 0.5  # seconds, beside what the host adds
_SECONDS_FOR_A_KERNEL = 1e-3  # that it adds
_KERNELS_LIKE_A_CALL = 100
# A problem of few numbers runs in NumPy or is compiled cheaply, until that has cost about what optimising does.
SECONDS_UNTIL_OPTIMISED = 2
# NumPy's work grows faster than its data: with the parameters, and with the steps of EM.
_MOST_WORK_OF_A_REGRESSION, _MOST_WORK_WITH_HIDDEN_VARIABLES = 2**27, 2**19
_SHORTEST_CHUNK = 256


with jax.core.eval_context(), take_current_trace() as _EVALUATION:
    pass


def is_eager(problem: Problem) -> bool:
    """Whether no `jit`, `vmap` or `grad` is at work, so that results will be concrete."""
    with take_current_trace() as current:
        return current is _EVALUATION and problem.fingerprint is not None


@dataclasses.dataclass
class _History:
    short_calls: int = 0
    seconds: float | None = None  # of all calls but the first, which compiled


@functools.lru_cache(maxsize=1024)
def _history(key: int) -> _History:
    """The key is a hash, which keeps nothing alive."""
    return _History()


_FORGETS = contextvars.ContextVar("forgets", default=False)


@contextlib.contextmanager
def as_first_calls() -> Iterator[None]:
    """For a result whose rounding must not depend on how often such a problem has been run."""
    token = _FORGETS.set(True)
    try:
        yield
    finally:
        _FORGETS.reset(token)


def suits_numpy(problem: Problem) -> bool:
    """Whether one fit can run without compiling its model, and is then done sooner. Its arrays may be shapes."""
    plan, rows, size = problem.plan, problem.rows, problem.transform.size
    if not plan.hooks.in_numpy or plan.has_user_code or not plan.method.in_numpy:
        return False
    if plan.wide:
        return True
    if rows.stream or not all(penalty.has_products for penalty in problem.penalties_of(object)):
        return False
    is_closed = plan.hooks.degenerate and not plan.method.iterative
    if not is_closed and (size > MOST_PARAMETERS_IN_NUMPY or (plan.method.iterative and not plan.hessian)):
        return False
    n_numbers = sum(array.size for array in arrays_of(rows.data))
    if rows.chunk_size:
        is_local = plan.platform == "cpu" and rows.n_shards == 1
        is_tall = rows.chunk_size >= _SHORTEST_CHUNK and (rows.count or 0) * max(size, 8) >= MOST_NUMBERS_UNCHUNKED
        return is_local and is_tall and (is_closed or (plan.hooks.is_near_zero and plan.hooks.products))
    if is_closed or sparse_parts(rows.data):
        return is_closed and n_numbers + size <= MOST_NUMBERS_UNCHUNKED
    if plan.hooks.most_in_turn:
        return True
    if plan.hooks.hidden:
        return n_numbers * size <= _MOST_WORK_WITH_HIDDEN_VARIABLES
    return n_numbers <= FEW_NUMBERS or (plan.hooks.products and n_numbers * (size + 100) <= _MOST_WORK_OF_A_REGRESSION)


def stays_in_numpy(problem: Problem) -> bool:
    """Whether NumPy is the faster way however often the fit is run."""
    plan = problem.plan
    return bool(plan.hooks.most_in_turn or plan.wide or problem.rows.chunk_size) and suits_numpy(problem)


class Effort:
    """How hard a call's programs are compiled. As a context, it counts the call."""

    def __init__(self, call: Call, n_numbers: int = 0) -> None:
        """`n_numbers` is how many a batch works through, counting those that its members share."""
        problem, self._past = call.trees[0], _History() if _FORGETS.get() else _history(hash(call.key))
        self.is_frequent = self._past.short_calls >= CALLS_UNTIL_COMPILED
        self.is_new = not self.is_frequent and (self._past.seconds or 0) < SECONDS_UNTIL_OPTIMISED
        n_numbers = max(n_numbers, sum(array.size for array in call.arrays)) + call.fingerprint.n_bytes // 8
        n_numbers += problem.rows.stream.n_rows if problem.rows.stream else 0
        self.cheaply = self.is_new and n_numbers <= FEW_NUMBERS and problem.plan.platform == "cpu"

    def __enter__(self) -> "Effort":
        self._started, self.n_kernels = time.perf_counter(), 0
        return self

    def __exit__(self, *_: Any) -> None:
        past, seconds = self._past, time.perf_counter() - self._started
        past.seconds = 0 if past.seconds is None else past.seconds + seconds
        if seconds < _SHORT + self.n_kernels * _SECONDS_FOR_A_KERNEL:
            past.short_calls += 1 + self.n_kernels // _KERNELS_LIKE_A_CALL


def compiled(function: Callable[..., Tree], problem: Problem, *trees: Tree, n_numbers: int = 0, **options: Any) -> Tree:
    """`function(problem, *trees, **options)` as one program. `n_numbers` is as for `Effort`."""
    call = Call(function, problem.fingerprint, problem, *trees, **options)
    if not is_eager(problem):
        return traced(call)
    with Effort(call, n_numbers) as effort:
        return executable(call, effort.cheaply)(call)


def controlled(function: Callable[..., Tree], problem: Problem, *trees: Tree) -> Tree:
    """The same, but a concrete call has its loops and branches on the host until it has become frequent."""
    if not is_eager(problem):
        return compiled(function, problem, *trees)
    whole = Call(function, problem.fingerprint, problem, *trees)
    with Effort(whole) as effort:
        if stays_in_numpy(problem):
            return hosted(function, effort, True, problem, *trees)
        # A compiled loop does not see Ctrl-C, so it gets no more steps than the short calls are likely to have had.
        stays = problem.rows.stream is not None or np.asarray(problem.max_steps) > problem.plan.method.max_steps
        if (effort.is_frequent and not stays) or mesh_of(whole.arrays) is not None:
            return executable(whole, effort.cheaply)(whole)
        return hosted(function, effort, effort.is_new and suits_numpy(problem), problem, *trees)


def hosted(
    function: Callable[..., Tree], effort: Effort, wholly_in_numpy: bool, problem: Problem, *trees: Tree
) -> Tree:
    def bind(kernel: Callable[..., Tree], *arguments: Tree, **options: Any) -> Callable[[], Tree]:
        call = Call(kernel, problem.fingerprint, *arguments, **options)
        effort.n_kernels += 1
        return functools.partial(executable(call, effort.cheaply, forwards=True).__call__, call)

    device, ready = device_of((problem, trees)), in_numpy(replaced(problem, model=None, rows=None))
    model, rows = map_arrays(
        lambda x: jax.device_put(x, device) if x.ndim and not wholly_in_numpy else np.asarray(x),
        (problem.model, problem.rows),
    )
    blas = one_blas_thread() if problem.rows.chunk_size else contextlib.nullcontext()
    with blas, on_host(problem.rows.dtype, bind, wholly_in_numpy):
        result = function(replaced(ready, model=model, rows=rows), *in_numpy(trees))
    # A covariance may stand twice in a result, and be large.
    arrays = {id(leaf): leaf for leaf in arrays_of(result)}
    placed = jax.device_put({key: leaf if is_key(leaf) else aligned_copy(leaf) for key, leaf in arrays.items()}, device)
    return map_arrays(lambda leaf: placed[id(leaf)], result)
