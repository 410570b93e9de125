"""Compile once for each computation, rather than once for each function object, and keep only so many programs."""

import collections
import contextvars
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jaxlib

from likelihax.engine.data.devices import on_mesh
from likelihax.engine.setup.fingerprint import Fingerprint
from likelihax.engine.setup.user_code import trace_context
from likelihax.support.control import off_host
from likelihax.support.trees import Tree, is_array, split_arrays

# A program holds up to 10 MB and 60 memory maps, of which Linux allows 65,530, and a copy of the code's constants.
MOST_PROGRAMS = 200
MOST_BYTES = 2**28

# These compile five times as fast, and run two to five times as slowly. Later versions of XLA lack the second.
_CHEAPLY: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jaxlib.__version__.startswith("0.10."):
    _CHEAPLY["xla_cpu_use_fusion_emitters"] = False


class Call(NamedTuple):
    """`function(*trees, **options)`, where `function` is defined at a module's top level and the options are static."""

    function: Callable[..., Tree]
    trees: tuple[Tree, ...]
    options: dict[str, Any]
    fingerprint: Fingerprint  # of the user's code in the trees

    def key(self, leaves: list[Any], structure: Any) -> Hashable:
        settings = jax.enable_x64.value, jax.default_device.value, jax.sharding.get_abstract_mesh()
        signatures = tuple(map(_signature, leaves))
        return self.function, tuple(self.options.items()), structure, signatures, self.fingerprint, settings

    def on(self, arrays: list[Any]) -> Tree:
        """Traced, with these in place of the trees' arrays."""
        rebuild = split_arrays(self.trees)[1]
        context = trace_context(self.fingerprint and self.fingerprint.context)
        with off_host(), context, jax.default_matmul_precision("highest"):
            return on_mesh(lambda arrays: self.function(*rebuild(arrays), **self.options), arrays)


def _signature(leaf: Any) -> Hashable:
    if isinstance(leaf, jax.core.Tracer):
        return jax.typeof(leaf)
    if isinstance(leaf, jax.Array):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), leaf.committed and leaf.sharding
    if is_array(leaf):
        return leaf.shape, leaf.dtype, False, False
    return (type(leaf), leaf) if isinstance(leaf, str | int) else None  # The fingerprint stands for the others.


class _Cache:
    """The least recently used go first. Those of the latest code stay whatever their bytes: it is still alive."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, tuple[Any, Fingerprint]] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, fingerprint: Fingerprint, make: Callable[[], Any]) -> Any:
        with self._lock:
            entry = self._entries.pop(key, None)
            if entry is not None and (entry[1] is fingerprint or fingerprint.vouches_for(entry[1])):
                return self._entries.setdefault(key, entry)[0]
        program = make()
        with self._lock:
            self._entries[key] = program, fingerprint
            n_bytes = sum(source.n_bytes for _, source in self._entries.values())
            for old, (_, source) in list(self._entries.items()):
                if len(self._entries) > MOST_PROGRAMS or (
                    n_bytes > MOST_BYTES and source.n_bytes and source != fingerprint
                ):
                    del self._entries[old]
                    n_bytes -= source.n_bytes
        return program


_PROGRAMS = _Cache()
_CALL: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


def traced(call: Call) -> Tree:
    """For a call under a transformation. The cached function holds no code of the user's: it traces the current."""
    leaves, structure = jax.tree.flatten(call.trees)
    arrays = list(filter(is_array, leaves))
    if call.fingerprint is None:
        return call.on(arrays)
    key = call.key(leaves, structure)
    program = _PROGRAMS.get(key, call.fingerprint, lambda: jax.jit(lambda arrays: _CALL.get().on(arrays)))
    token = _CALL.set(call)
    try:
        return program(arrays)
    finally:
        _CALL.reset(token)


class Executable(NamedTuple):
    """Any thread can run it, whatever its JAX settings."""

    compiled: Callable[[list[Any]], list[Any]]
    structure: Any
    statics: list[Any]
    sources: list[int]  # for each leaf of the result, its place among the arguments, the statics and the outputs

    def __call__(self, leaves: list[Any]) -> Tree:
        with jax.disable_jit(False):
            pool = leaves + self.statics + self.compiled(list(filter(is_array, leaves)))
        return jax.tree.unflatten(self.structure, [pool[source] for source in self.sources])


def executable(call: Call, cheaply: bool, forwards: bool = False) -> tuple[Executable, list[Any]]:
    """The program for a concrete call, and its arguments. One that `forwards` returns an unchanged array uncopied."""
    leaves, structure = jax.tree.flatten(call.trees)
    key = call.key(leaves, structure), cheaply
    return _PROGRAMS.get(key, call.fingerprint, lambda: _compile(call, cheaply, forwards)), leaves


def _compile(call: Call, cheaply: bool, forwards: bool) -> Executable:
    form: list[Any] = []

    def flat(*trees: Tree) -> list[Any]:
        given = jax.tree.leaves(trees)
        results, structure = jax.tree.flatten(call.function(*trees, **call.options))
        inputs = {id(leaf) for leaf in given if forwards or not is_array(leaf)}
        statics, outputs = (
            [x for x in results if id(x) not in inputs and is_array(x) == kind] for kind in (False, True)
        )
        places = {id(leaf): place for place, leaf in enumerate(given + statics + outputs)}
        form[:] = structure, statics, [places[id(leaf)] for leaf in results]
        return outputs

    flat.__name__ = call.function.__name__
    with off_host():
        lowered = jax.jit(call._replace(function=flat, options={}).on).lower(split_arrays(call.trees)[0])
    pool = ThreadPoolExecutor(1)  # Waiting for another thread, unlike XLA, can be interrupted.
    compiling = pool.submit(lowered.compile, _CHEAPLY if cheaply else None)
    pool.shutdown(wait=False)
    return Executable(compiling.result(), *form)
