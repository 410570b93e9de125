"""The functions that the host hands to XLA. In traced code each is a plain call.

| Marked | On the host | On the host, `wholly_in_numpy` |
| `kernel` | compiled | NumPy |
| `jax_kernel` | compiled | compiled |
| `small_program`, `elementwise` | compiled cheaply, for every model at once | the same |
"""

import functools
import inspect
import operator
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from likelihax.support.execution.control import cast_like, current_host, in_numpy, loop, narrowed, off_host
from likelihax.support.execution.cores import count_cores, workers
from likelihax.support.execution.platforms import cheap_options, is_on_cpu
from likelihax.support.trees import Tree, map_arrays

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# A kernel that runs a loop is given more iterations until it takes this long. Ctrl-C is only seen between two calls.
# The program is the same for any number, so the clock changes no result.
_SECONDS_IN_A_KERNEL = 0.3
# A GPU does a long block as soon as a short one, and each costs two transfers.
_BLOCK, _BLOCK_ON_A_GPU = 1024, 2**18


def kernel(function: F, needs_jax: bool = False, stays_on_device: bool = False) -> F:
    """Mark a function that calls a model's code, or a penalty's. Keyword arguments are static.

    Its result `stays_on_device` if only other kernels read it.
    """

    @functools.wraps(function)
    def call(*trees: Tree, **options: Any) -> Tree:
        host = current_host()
        if host is None:
            return function(*trees, **options)
        if host.wholly_in_numpy and not needs_jax:
            result = function(*trees, **options)
            return result if host.dtype == np.float64 else map_arrays(narrowed, result)
        assert host.bind is not None
        result = host.bind(function, *trees, **options)()
        return result if stays_on_device else in_numpy(result)

    return cast(F, call)


def jax_kernel(function: F) -> F:
    """A `kernel` that NumPy cannot run, such as one that differentiates."""
    return kernel(function, needs_jax=True)


def on_cores(function: Callable[..., T], parts: Iterable[Tree], /, *trees: Tree, **options: Any) -> list[T]:
    """The kernel `function(part, *trees, **options)` for each part. XLA runs a loop on one core, so threads do this."""
    host = current_host()
    assert host is not None and host.bind is not None
    calls = [host.bind(inspect.unwrap(function), part, *trees, **options) for part in parts]
    with workers(count_cores()) as pool:
        return in_numpy(pool.map(operator.call, calls))


def small_program(function: F) -> F:
    """Mark a function that needs JAX amid NumPy, and holds no user's code. Keyword arguments are static."""

    @functools.cache
    def program(on_cpu: bool, *options: tuple[str, Any]) -> Callable[..., Tree]:
        """`on_cpu` is part of the key, since the compiler's options depend on it."""
        return jax.jit(functools.partial(function, **dict(options)), compiler_options=cheap_options())

    @functools.wraps(function)
    def call(*trees: Tree, **options: Any) -> Tree:
        if current_host() is None:
            return function(*trees, **options)
        with off_host(), jax.core.eval_context():  # The values are concrete, even inside the caller's `jit`.
            return in_numpy(program(is_on_cpu(), *options.items())(*trees))

    return cast(F, call)


def elementwise(function: F) -> F:
    """A `small_program` of arrays that broadcast together. It takes them in blocks, so one program serves any shape."""
    of_block = small_program(function)

    @functools.wraps(function)
    def call(*trees: Tree, **options: Any) -> Tree:
        host = current_host()
        if host is None:
            return function(*trees, **options)
        leaves, structure = jax.tree.flatten(trees)
        shape = np.broadcast_shapes(*map(np.shape, leaves))
        size, length = int(np.prod(shape)), _BLOCK if is_on_cpu() else _BLOCK_ON_A_GPU
        padded = np.zeros((len(leaves), -(-size // length) * length), host.dtype)
        for row, leaf in zip(padded, leaves, strict=True):
            row[:size].reshape(shape)[...] = leaf
        blocks = padded.reshape(len(leaves), -1, length).swapaxes(0, 1)
        results = [of_block(*jax.tree.unflatten(structure, list(block)), **options) for block in blocks]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:size].reshape(shape), *results)

    return cast(F, call)


Rules = Callable[..., tuple[Callable[[Any], Any], Callable[[Any], Any]]]


def long_loop(rules: Rules, state: T, *arguments: Tree, compilable: bool = True, is_search: bool = False) -> T:
    """`loop(*rules(*arguments), state)`, for many cheap iterations: the host runs a stretch at a time as a kernel.

    If they cannot be compiled, the host runs even the `lax` loops inside them as Python.
    """
    if (host := current_host()) is None or host.wholly_in_numpy:
        return loop(*rules(*arguments), state, is_search)
    if not compilable:
        with jax.disable_jit():
            return loop(*rules(*arguments), state)
    state, length, unfinished = cast_like(state, state), 1, True
    while unfinished:
        started = time.perf_counter()
        unfinished, state = _stretch(state, np.int32(length), arguments, rules=rules)
        length *= 4 if time.perf_counter() - started < _SECONDS_IN_A_KERNEL else 1
    return state


@jax_kernel
def _stretch(state: Tree, length: Any, arguments: tuple[Tree, ...], *, rules: Rules) -> tuple[Any, Tree]:
    """Whether the loop is still unfinished after at most `length` iterations, and its state."""
    unfinished, advance = rules(*arguments)

    def goes_on(counted: tuple[Any, Tree]) -> Any:
        n_left, current = counted
        return (n_left > 0) & unfinished(current)

    _, state = loop(goes_on, lambda counted: (counted[0] - 1, advance(counted[1])), (length, state))
    return unfinished(state), state
