"""Compile once for each computation, rather than once for each function object, and keep only so many programs."""

import collections
import contextvars
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from likelihax.engine.data.devices import on_mesh
from likelihax.engine.setup.fingerprint import Fingerprint
from likelihax.engine.setup.user_code import trace_context
from likelihax.support.execution.control import holding, off_host
from likelihax.support.execution.platforms import CHEAPLY, FOR_SHORT_SUMS, current_settings
from likelihax.support.execution.threads import Pool
from likelihax.support.trees import Tree, is_array, split_arrays

# A kernel holds up to 10 MB, and a copy of the code's constants.
MOST_PROGRAMS = 200
MOST_BYTES = 2**28
# Linux allows a process 65,530 memory maps, and XLA crashes when it gets no more. A whole fit holds up to 1,600.
MOST_MAPS = 40_000
_MAPS_OF_A_KERNEL, _MAPS_OF_A_CHEAP_FIT, _MAPS_OF_A_FIT = 100, 400, 1600


class Call:
    """`function(*trees, **options)`, where `function` is defined at a module's top level and the options are static.

    The fingerprint is that of the user's code in the trees.
    """

    def __init__(self, function: Callable[..., Tree], fingerprint: Any, /, *trees: Tree, **options: Any) -> None:
        self.function, self.fingerprint, self.trees, self.options = function, fingerprint, trees, options
        self.leaves, structure = jax.tree.flatten(trees)
        self.arrays = list(filter(is_array, self.leaves))
        signatures = tuple(map(_signature, self.leaves))
        self.key = function, tuple(options.items()), structure, signatures, fingerprint, current_settings()

    def on(self, arrays: list[Any], function: Callable[..., Tree] | None = None) -> Tree:
        """The call's traced result, with these arrays in place of the trees' own."""
        rebuild = split_arrays(self.trees)[1]
        context = trace_context(self.fingerprint and self.fingerprint.context)
        with off_host(), context, jax.default_matmul_precision("highest"):
            return on_mesh(lambda arrays: (function or self.function)(*rebuild(arrays), **self.options), arrays)


def _signature(leaf: Any) -> Any:
    """What a leaf adds to a program's key."""
    if isinstance(leaf, np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return leaf.shape, leaf.dtype, False, False
    if isinstance(leaf, jax.core.Tracer):
        return jax.typeof(leaf)
    if isinstance(leaf, jax.Array):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), leaf.committed and leaf.sharding
    return (type(leaf), leaf) if isinstance(leaf, str | int) else None  # The fingerprint stands for the others.


class _Entry(NamedTuple):
    program: Any
    source: Fingerprint
    n_maps: int


class _Cache:
    """Programs by key. The least recently used go first, but the latest code's stay whatever their bytes."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, fingerprint: Fingerprint, n_maps: int, make: Callable[[], Any]) -> Any:
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None and fingerprint.vouches_for(entry.source):
                self._entries.move_to_end(key)
                return entry.program
        program = make()
        with self._lock:
            self._entries[key] = _Entry(program, fingerprint, n_maps)
            self._entries.move_to_end(key)
            n_bytes = sum(entry.source.n_bytes for entry in self._entries.values())
            n_maps = sum(entry.n_maps for entry in self._entries.values())
            for old, entry in list(self._entries.items()):
                is_heavy = n_bytes > MOST_BYTES and entry.source.n_bytes and entry.source != fingerprint
                if is_heavy or len(self._entries) > MOST_PROGRAMS or n_maps > MOST_MAPS:
                    del self._entries[old]
                    n_bytes, n_maps = n_bytes - entry.source.n_bytes, n_maps - entry.n_maps
        return program


_PROGRAMS = _Cache()
_CALL: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


def remembered(call: Call, make: Callable[[], Any]) -> Any:
    """What `make` returned for an equal call, or returns now."""
    return _PROGRAMS.get(call.key, call.fingerprint, 0, make)


def traced(call: Call) -> Tree:
    """The call's result under a transformation. The cached function holds no user's code: it traces the current."""
    if call.fingerprint is None:
        return call.on(call.arrays)
    # Under an eager `vmap` or `grad`, this function comes to hold a compiled fit.
    make = functools.partial(jax.jit, lambda arrays: _CALL.get().on(arrays))
    with holding(_CALL, call):
        return _PROGRAMS.get(call.key, call.fingerprint, _MAPS_OF_A_FIT, make)(call.arrays)


class Executable(NamedTuple):
    """A compiled call, which any thread can run, whatever its JAX settings."""

    compiled: Callable[[list[Any]], list[Any]]
    structure: Any
    statics: list[Any]
    sources: list[int]  # for each leaf of the result, its place among the arguments, the statics and the outputs

    def __call__(self, call: Call) -> Tree:
        """The result, once the program has finished with its arguments, so that their owner may overwrite them."""
        with jax.disable_jit(False):
            outputs = self.compiled(call.arrays)
        jax.block_until_ready(outputs[:1])
        pool = call.leaves + self.statics + outputs
        return jax.tree.unflatten(self.structure, [pool[source] for source in self.sources])


def executable(call: Call, cheaply: bool, is_kernel: bool = False, has_short_sums: bool = False) -> Executable:
    """The program for a concrete call. A kernel returns an unchanged array uncopied."""
    options = CHEAPLY if cheaply else FOR_SHORT_SUMS if has_short_sums else None
    n_maps = _MAPS_OF_A_KERNEL if is_kernel else _MAPS_OF_A_CHEAP_FIT if cheaply else _MAPS_OF_A_FIT
    return _PROGRAMS.get((call.key, cheaply), call.fingerprint, n_maps, lambda: _compile(call, options, is_kernel))


def _compile(call: Call, options: dict[str, Any] | None, forwards_inputs: bool) -> Executable:
    """The call as a program of flat arrays. With `forwards_inputs`, a result that is an input bypasses it."""
    form: list[Any] = []  # the other fields of `Executable`, which the trace fills in

    def flat(*trees: Tree, **options: Any) -> list[Any]:
        given = jax.tree.leaves(trees)
        results, structure = jax.tree.flatten(call.function(*trees, **options))
        inputs = {id(leaf) for leaf in given if forwards_inputs or not is_array(leaf)}
        fresh = [leaf for leaf in results if id(leaf) not in inputs]
        statics, outputs = [leaf for leaf in fresh if not is_array(leaf)], list(filter(is_array, fresh))
        places = {id(leaf): place for place, leaf in enumerate(given + statics + outputs)}
        form[:] = structure, statics, [places[id(leaf)] for leaf in results]
        return outputs

    with off_host():
        lowered = jax.jit(lambda arrays: call.on(arrays, flat)).lower(call.arrays)
    with Pool(1) as pool:  # Waiting for another thread, unlike XLA, can be interrupted.
        return Executable(pool.submit(lowered.compile, options).result(), *form)
