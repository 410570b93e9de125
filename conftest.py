"""Settings for the tests and for the examples in docstrings."""

import functools
import gc
import os
import pathlib
import threading

os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers already have a core each.

import jax
import jax.numpy as jnp
import pytest
from jax._src.interpreters import mlir

import likelihax as lhx
from likelihax.engine.pipeline import passes
from likelihax.engine.run import post_mortem, programs, route
from likelihax.engine.run.batch import blocks
from likelihax.support.execution.platforms import CHEAPLY

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", str(pathlib.Path(__file__).parent / ".pytest_cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_traceback_in_locations_limit", 0)  # Only a profiler or a dump of a program would show them.
gc.set_threshold(100_000)  # Tracing makes objects by the million.

# JAX loads MLIR's dialects anew for each program, which takes longer than lowering a small one. A thread keeps its own.
_make_ir_context = mlir.make_ir_context
_ir_context_of = functools.cache(lambda thread: _make_ir_context())
mlir.make_ir_context = lambda: _ir_context_of(threading.get_ident())

# Compiling is most of the suite's time, so this process does it cheaply. XLA reads its flags at the first program.
# Those of users are left to processes that tests start, such as the quickstart's, and to tests that are `optimised`.
_FLAGS = CHEAPLY | {
    "xla_cpu_parallel_codegen_split_count": 1,
    # These two copy a loop whenever they look at it, which is a quarter of a whole fit's compilation.
    "xla_disable_hlo_passes": "while-loop-invariant-code-motion,simplify-while-loops",
}
_XLA_FLAGS = os.environ.get("XLA_FLAGS", " ".join(f"--{name}={str(value).lower()}" for name, value in _FLAGS.items()))
with pytest.MonkeyPatch.context() as patch:
    patch.setenv("XLA_FLAGS", _XLA_FLAGS)
    jax.jit(jnp.negative)(0)

WAYS = {
    "over compiled kernels": {"control": route.Control.HOST, "in_numpy": False},
    "as one program": {"control": route.Control.PROGRAM, "in_numpy": False},
}


@pytest.fixture(autouse=True)
def _names_for_doctests(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, lhx=lhx)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
    _ir_context_of.cache_clear()


@pytest.fixture
def pin(monkeypatch):
    """`pin(way)` makes every concrete fit take that way, which `WAYS` names. None leaves each its own."""
    choose = route.choose

    def pin(way):
        monkeypatch.setattr(route, "choose", lambda *call: choose(*call)._replace(**WAYS[way] if way else {}))

    return pin


@pytest.fixture(params=WAYS)
def either_way(request, pin):
    pin(request.param)


@pytest.fixture
def with_loop_passes(monkeypatch):
    """For a test that rounding can decide: our programs get the two passes back, and round as a user's small fit."""
    compile_with, passes_on = programs._compile, {"xla_disable_hlo_passes": ""}
    monkeypatch.setattr(
        programs,
        "_compile",
        lambda call, options, forwards_inputs: compile_with(call, passes_on | (options or {}), forwards_inputs),
    )
    monkeypatch.setattr(programs, "_PROGRAMS", programs._Cache())


@pytest.fixture
def optimised(monkeypatch, with_loop_passes):
    """Every program of ours is compiled as a user's large fit is."""
    compile_with = programs._compile
    full = {name: 3 if name.endswith("level") else True for name in CHEAPLY}

    def compile_fully(call, options, forwards_inputs):
        return compile_with(call, full if options is CHEAPLY else full | (options or {}), forwards_inputs)

    monkeypatch.setattr(programs, "_compile", compile_fully)


@pytest.fixture
def cheap_processes(monkeypatch):
    """The processes that the test starts compile as this one does."""
    monkeypatch.setenv("XLA_FLAGS", _XLA_FLAGS)


@pytest.fixture
def without_second_pass(monkeypatch):
    """For traced or sharded fits that the first pass settles. The second would be most of their program, and never run.

    A fit that did need it stays pending, so it has not converged and its derivatives are NaN.
    """
    for module in (passes, blocks):
        monkeypatch.setattr(module, "may_need_second_pass", lambda problem: False)
    monkeypatch.setattr(programs, "_PROGRAMS", programs._Cache())


@pytest.fixture
def without_post_mortem(monkeypatch):
    """For failed fits whose warning is not read. Finding out whether the sign is wrong takes a second, longer fit."""
    monkeypatch.setattr(post_mortem, "_has_minimum", lambda problem: False)


@pytest.fixture
def all_cores(monkeypatch):
    """For the tests of work that is shared between threads."""
    monkeypatch.delenv("OMP_NUM_THREADS")


@pytest.fixture(scope="session")
def data_folder():
    if "LIKELIHAX_DATA" not in os.environ:
        pytest.skip("LIKELIHAX_DATA is not set")
    return pathlib.Path(os.environ["LIKELIHAX_DATA"])
