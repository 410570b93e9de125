"""Arrays and control flow for code that runs in two ways from one source.

By default `xp` is `jax.numpy` and the loops are `lax` loops, so the code can be traced. Inside `on_host` they are NumPy
and Python, and only what `kernels.py` marks is compiled.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.extend.core import take_current_trace

from likelihax.support.execution.pausing import PAUSE
from likelihax.support.trees import Tree, arrays_of, is_key, is_traced, map_arrays

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_NUMPY = (np.ndarray, np.generic)


class Host(NamedTuple):
    """How code runs inside `on_host`."""

    dtype: np.dtype
    bind: Callable[..., Callable[[], Tree]] | None  # bind(function, *trees, **static_options) is a compiled call
    wholly_in_numpy: bool  # whether the model's own code runs there too
    functions: dict[str, Any]  # those of `xp`


_HOST: contextvars.ContextVar[Host | None] = contextvars.ContextVar("host", default=None)


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[Any], value: T) -> Iterator[T]:
    """A context in which the variable has this value."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextlib.contextmanager
def on_host(dtype: Any, bind: Callable[..., Any] | None = None, wholly_in_numpy: bool = True) -> Iterator[None]:
    """A context in which `xp` is NumPy in this precision, and the loops are Python's."""
    functions = _IN_FLOAT64 if np.dtype(dtype) == np.float64 else _IN_FLOAT32
    with holding(_HOST, Host(np.dtype(dtype), bind, wholly_in_numpy, functions)), np.errstate(all="ignore"):
        yield


@contextlib.contextmanager
def off_host() -> Iterator[None]:
    """A context in which `xp` is JAX again: for a trace, or the user's code, amid work on the host."""
    with holding(_HOST, None), jax.disable_jit(False):
        yield


def is_on_host() -> bool:
    return _HOST.get() is not None


def is_wholly_in_numpy() -> bool:
    host = _HOST.get()
    return host is not None and host.wholly_in_numpy


current_host = _HOST.get


def _numpy_put(array: np.ndarray, index: Any, values: Any) -> np.ndarray:
    changed = np.array(array)
    changed[index] = values
    return changed


def _numpy_added(array: np.ndarray, index: Any, values: Any) -> np.ndarray:
    array[index] += values
    return array


def _numpy_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`matmul` keeps other threads waiting whenever its result is small, and `dot` never does."""
    return np.dot(a, b) if a.ndim + b.ndim < 4 and a.ndim * b.ndim else np.matmul(a, b)


def _numpy_softmax(scores: np.ndarray, axis: int = -1) -> np.ndarray:
    odds = np.exp(scores - np.max(scores, axis=axis, keepdims=True))
    return odds / np.sum(odds, axis=axis, keepdims=True)


def _numpy_segment_sum(values: np.ndarray, segments: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, *values.shape[1:]), values.dtype)
    np.add.at(sums, segments, values)
    return sums


def _reduction(operation: np.ufunc) -> Callable[..., Any]:
    """The ufunc's reduction. On a few numbers, `np.sum` and its like spend most of their time reaching it."""
    return lambda array, axis=None, **options: operation.reduce(array, axis, **options)


# What the two libraries lack or spell differently: JAX's, then NumPy's.
_EXTRAS: dict[str, tuple[Any, Any]] = {
    "rsqrt": (jax.lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    "sigmoid": (jax.nn.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "log_sigmoid": (jax.nn.log_sigmoid, lambda x: np.minimum(x, 0) - np.log1p(np.exp(-np.abs(x)))),
    "softmax": (jax.nn.softmax, _numpy_softmax),
    "log_softmax": (jax.nn.log_softmax, lambda x, axis: scipy.special.log_softmax(x, axis)),
    "segment_sum": (jax.ops.segment_sum, _numpy_segment_sum),
    "put": (lambda array, index, values: jnp.asarray(array).at[index].set(values), _numpy_put),
    "added": (lambda array, index, values: array.at[index].add(values), _numpy_added),  # It uses the array up.
    "expand_dims": (jnp.expand_dims, lambda array, axes: np.expand_dims(array, tuple(axes))),
    "matmul": (functools.partial(jnp.matmul, precision="highest"), _numpy_matmul),
    "stop_gradient": (jax.lax.stop_gradient, lambda x: x),
    "optimization_barrier": (jax.lax.optimization_barrier, lambda x: x),
    "diagonal": (jnp.diagonal, lambda array, *axes, **named: np.asarray(array).diagonal(*axes, **named)),
    "ravel": (jnp.ravel, lambda array: np.asarray(array).ravel()),
    "all": (jnp.all, _reduction(np.logical_and)),
    "any": (jnp.any, _reduction(np.logical_or)),
    "max": (jnp.max, _reduction(np.maximum)),
    "sum": (jnp.sum, _reduction(np.add)),
}
_SPECIAL = {"betainc", "gammaincc", "gammaln", "logit", "logsumexp", "ndtr", "ndtri", "xlog1py", "xlogy"}


def narrowed(result: Any) -> Any:
    """The result with float64 cast to float32, since NumPy widens wherever JAX would leave the precision open."""
    return result.astype(np.float32) if getattr(result, "dtype", None) == np.float64 else result


class _Functions(dict[str, Any]):
    """The functions of `xp` by name, for JAX or for NumPy. Each is looked up at its first use."""

    def __init__(self, library: Any, is_narrowed: bool = False) -> None:
        self.library, self.is_narrowed = library, is_narrowed

    def __missing__(self, name: str) -> Any:
        module = (scipy if self.library is np else jax.scipy).special if name in _SPECIAL else self.library
        found = _EXTRAS[name][self.library is np] if name in _EXTRAS else getattr(module, name)
        self[name] = (lambda *given, **options: narrowed(found(*given, **options))) if self.is_narrowed else found
        return self[name]


_IN_JAX, _IN_FLOAT32, _IN_FLOAT64 = _Functions(jnp), _Functions(np, is_narrowed=True), _Functions(np)


class _Namespace:
    def __getattribute__(self, name: str) -> Any:  # `__getattr__` would first pay for a failed lookup.
        host = _HOST.get()
        return (_IN_JAX if host is None else host.functions)[name]


xp = _Namespace()


def in_numpy(tree: T) -> T:
    """The tree with NumPy arrays in place of JAX's, except for random keys."""
    return map_arrays(lambda leaf: leaf if is_key(leaf) else np.asarray(leaf), tree)


def in_jax(tree: T, device: Any = None) -> T:
    """Concrete arrays as JAX's. They stay concrete inside the caller's `jit`, which would trace a `device_put`."""
    with jax.core.eval_context():
        return jax.device_put(tree, device)


def without_compiling(function: Callable[..., T], *trees: Tree) -> T:
    """`function(*trees)`, in NumPy if they are concrete: each eager JAX call would compile. JAX arrays stay so."""
    if is_traced(trees):
        return function(*trees)
    arrays = arrays_of(trees)
    with on_host(np.float64 if any(array.dtype == np.float64 for array in arrays) else np.float32):
        result = function(*in_numpy(trees))
    return in_jax(result) if any(isinstance(array, jax.Array) for array in arrays) else result


def with_numpy_body(in_numpy: Callable[..., Any]) -> Callable[[F], F]:
    """Give a function another body for NumPy, where its own is shaped for XLA or for automatic differentiation."""

    def decorate(for_xla: F) -> F:
        def either(*arguments: Any) -> Any:
            return (in_numpy if is_on_host() else for_xla)(*arguments)

        return cast(F, functools.wraps(for_xla, updated=())(either))

    return decorate


def synchronous(function: F) -> F:
    """The function, made to wait for its result, so that the caller may then overwrite its arguments.

    JAX reads a NumPy array where it lies, and would still be at work then.
    """

    @functools.wraps(function)
    def finished(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        return result if is_on_host() else jax.block_until_ready(result)

    return cast(F, finished)


def traced_once(function: F, static_argnums: tuple[int, ...] = ()) -> F:
    """The function under `jit`, for one that a program calls many times. The host calls it as it is."""
    return with_numpy_body(function)(cast(F, jax.jit(function, static_argnums=static_argnums)))


def select(condition: Any, if_true: T, if_false: T) -> T:
    """One of two trees of the same form, by a single flag."""
    if is_on_host():
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), if_true, if_false)


def may_hold(flags: Any) -> bool:
    """Whether any of these flags can be true. Only the host can rule that out, and skip the work that they call for."""
    return not is_on_host() or bool(flags.any() if flags.ndim else flags)


def cast_like(tree: T, template: T) -> T:
    """The tree as arrays, in the dtypes of the template's leaves."""
    return jax.tree.map(lambda x, like: x if is_key(x) else xp.asarray(x, xp.result_type(like)), tree, template)


def _numpy_dtypes(tree: Tree) -> list[Any]:
    return [leaf.dtype.num if isinstance(leaf, _NUMPY) else None for leaf in jax.tree.leaves(tree)]


def current_trace() -> Any:
    with take_current_trace() as trace:
        return trace


def loop(unfinished: Callable[[T], Any], advance: Callable[[T], T], state: T, is_search: bool = False) -> T:
    """A `while` loop, with the state held to its first dtypes. A batch may pause the first one that `is_search`."""
    if not is_on_host() or None in _numpy_dtypes(state):
        state = cast_like(state, state)
    first = state
    if not is_on_host():

        def body(current: T) -> T:
            return cast_like(advance(current), first)

        if (pause := PAUSE.get()) is not None and pause.trace is current_trace():
            return pause.loop(unfinished, body, state, is_search)
        return jax.lax.while_loop(unfinished, body, state)
    dtypes = _numpy_dtypes(first)
    while unfinished(state):
        state = advance(state)
        if _numpy_dtypes(state) != dtypes:
            state = cast_like(state, first)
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
        is_whole = (at_once or 0) >= count
        return jax.vmap(function)(stacked) if is_whole else jax.lax.map(function, stacked, batch_size=at_once)
    results = [function(jax.tree.map(lambda leaf: leaf[index], stacked)) for index in range(count)]
    return jax.tree.map(lambda *parts: xp.stack(parts), *results)
