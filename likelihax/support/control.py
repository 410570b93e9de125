"""Arrays and control flow for code that runs in two ways from one source.

By default `xp` is `jax.numpy` and the loops are `lax` loops, so the code can be traced. Inside `on_host` they are NumPy
and Python, nothing of them compiles, and each function marked `@kernel` is called as a small compiled program.
"""

import contextlib
import contextvars
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from likelihax.support.tracing import arrays_of
from likelihax.support.trees import Tree, is_key, is_traced, map_arrays

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# A kernel that runs a loop is given more iterations until it takes this long. Ctrl-C is only seen between two calls.
_SECONDS_IN_A_KERNEL = 0.3


class _Host(NamedTuple):
    dtype: np.dtype
    run: Callable[..., Tree] | None  # run(function, *trees, **static_options)


_HOST: contextvars.ContextVar[_Host | None] = contextvars.ContextVar("host", default=None)


@contextlib.contextmanager
def _controlled_by(host: _Host | None) -> Iterator[None]:
    token = _HOST.set(host)
    try:
        yield
    finally:
        _HOST.reset(token)


@contextlib.contextmanager
def on_host(dtype: Any, run: Callable[..., Tree] | None = None) -> Iterator[None]:
    with _controlled_by(_Host(np.dtype(dtype), run)), np.errstate(all="ignore"):
        yield


@contextlib.contextmanager
def off_host() -> Iterator[None]:
    """For a trace, or for the user's own code, in the middle of work on the host."""
    with _controlled_by(None), jax.disable_jit(False):
        yield


def is_on_host() -> bool:
    return _HOST.get() is not None


def _numpy_put(array: np.ndarray, index: Any, values: Any) -> np.ndarray:
    changed = np.array(array)
    changed[index] = values
    return changed


# What the two libraries lack or spell differently: JAX's, then NumPy's.
_EXTRAS: dict[str, tuple[Any, Any]] = {
    "rsqrt": (jax.lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    "sigmoid": (jax.nn.sigmoid, scipy.special.expit),
    "softmax": (jax.nn.softmax, scipy.special.softmax),
    "gammaincc": (jax.scipy.special.gammaincc, scipy.special.gammaincc),
    "put": (lambda array, index, values: jnp.asarray(array).at[index].set(values), _numpy_put),
    "matmul": (functools.partial(jnp.matmul, precision="highest"), np.matmul),
    "stop_gradient": (jax.lax.stop_gradient, lambda x: x),
    "optimization_barrier": (jax.lax.optimization_barrier, lambda x: x),
}


def _in_float32(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """NumPy answers in float64 wherever JAX would leave the precision open."""
    result = function(*arguments, **options)
    return result.astype(np.float32) if getattr(result, "dtype", None) == np.float64 else result


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        host = _HOST.get()
        found = _EXTRAS[name][host is not None] if name in _EXTRAS else getattr(jnp if host is None else np, name)
        return found if host is None or host.dtype == np.float64 else functools.partial(_in_float32, found)


xp = _Namespace()


def in_numpy(tree: T) -> T:
    return map_arrays(lambda leaf: leaf if is_key(leaf) else np.asarray(leaf), tree)


def without_compiling(function: Callable[..., T], *trees: Tree) -> T:
    """`function(*trees)`, in NumPy if they are concrete: each eager JAX call would compile. JAX arrays stay so."""
    if is_traced(trees):
        return function(*trees)
    arrays = arrays_of(trees)
    with on_host(np.float64 if any(array.dtype == np.float64 for array in arrays) else np.float32):
        result = function(*in_numpy(trees))
    return jax.device_put(result) if any(isinstance(array, jax.Array) for array in arrays) else result


def device_kernel(function: F) -> F:
    """A `kernel` whose results stay on the device, because only other kernels read them."""

    @functools.wraps(function)
    def call(*trees: Tree, **options: Any) -> Tree:
        host = _HOST.get()
        if host is None:
            return function(*trees, **options)
        assert host.run is not None
        return host.run(function, *trees, **options)

    return cast(F, call)


def kernel(function: F) -> F:
    """Always traced: in place, or for the host as a program of its own. Keyword arguments are static."""
    on_device = device_kernel(function)

    @functools.wraps(function)
    def call(*trees: Tree, **options: Any) -> Tree:
        result = on_device(*trees, **options)
        return in_numpy(result) if is_on_host() else result

    return cast(F, call)


def traced_once(function: F, static_argnums: tuple[int, ...] = ()) -> F:
    """For a function that a program calls many times. The host calls it as it is."""
    jitted = jax.jit(function, static_argnums=static_argnums)
    return cast(F, functools.wraps(function)(lambda *arguments: (function if is_on_host() else jitted)(*arguments)))


def select(condition: Any, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), if_true, if_false)


def cast_like(tree: T, template: T) -> T:
    return jax.tree.map(
        lambda leaf, like: leaf if is_key(leaf) else xp.asarray(leaf, xp.result_type(like)), tree, template
    )


def loop(unfinished: Callable[[T], Any], advance: Callable[[T], T], state: T) -> T:
    """A `while` loop, with the state held to its first dtypes."""
    first = state = cast_like(state, state)
    if not is_on_host():
        return jax.lax.while_loop(unfinished, lambda current: cast_like(advance(current), first), state)
    while unfinished(state):
        state = cast_like(advance(state), first)
    return state


def count_up(count: int, advance: Callable[[Any, T], T], state: T) -> T:
    """A `for` loop. Unlike `loop`, it has derivatives."""
    if is_on_host():
        return functools.reduce(lambda state, index: advance(index, state), range(count), state)
    return jax.lax.fori_loop(0, count, advance, state)


def update_if(condition: Any, update: Callable[[T], T], state: T) -> T:
    """`update(state)` if the condition holds. Unlike `lax.cond`, `vmap` skips it unless a member needs it."""
    return loop(lambda pair: pair[0], lambda pair: (False, update(pair[1])), (condition, state))[1]


def each(function: Callable[[Any], T], stacked: Tree, at_once: int | None = None) -> T:
    """`function` of each entry along the first axis, stacked. Compiled, it takes `at_once` of them under `vmap`."""
    count = len(jax.tree.leaves(stacked)[0])
    if not is_on_host():
        return (
            jax.vmap(function)(stacked)
            if (at_once or 0) >= count
            else jax.lax.map(function, stacked, batch_size=at_once)
        )
    results = [function(jax.tree.map(lambda leaf: leaf[index], stacked)) for index in range(count)]
    return jax.tree.map(lambda *parts: xp.stack(parts), *results)


Rules = Callable[..., tuple[Callable[[Any], Any], Callable[[Any], Any]]]


def long_loop(rules: Rules, state: T, *arguments: Tree, compilable: bool = True) -> T:
    """`loop(*rules(*arguments), state)`, for many cheap iterations: the host runs a stretch at a time as a kernel.

    If they cannot be compiled, the host runs even the `lax` loops inside them as Python.
    """
    if not is_on_host():
        return loop(*rules(*arguments), state)
    if not compilable:
        with jax.disable_jit():
            return loop(*rules(*arguments), state)
    state, length, unfinished = cast_like(state, state), 1, True
    while unfinished:
        started = time.perf_counter()
        unfinished, state = _stretch(state, np.int32(length), arguments, rules=rules)
        length *= 4 if time.perf_counter() - started < _SECONDS_IN_A_KERNEL else 1
    return state


@kernel
def _stretch(state: Tree, length: Any, arguments: tuple[Tree, ...], *, rules: Rules) -> tuple[Any, Tree]:
    unfinished, advance = rules(*arguments)
    _, state = loop(lambda s: (s[0] > 0) & unfinished(s[1]), lambda s: (s[0] - 1, advance(s[1])), (length, state))
    return unfinished(state), state
