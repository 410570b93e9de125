"""Settings for the tests and for the examples in docstrings."""

import gc
import os
import pathlib

os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers already have a core each.

import jax
import jax.numpy as jnp
import pytest

import likelihax as lhx
from likelihax.engine.run import programs, route
from likelihax.support.execution.platforms import CHEAPLY

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", str(pathlib.Path(__file__).parent / ".pytest_cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
gc.set_threshold(100_000)  # Tracing makes objects by the million.

# Compiling is most of the suite's time, so this process does it cheaply. XLA reads its flags at the first program.
# Those of users are left to the processes that tests start, such as the notebooks', and to tests that are `optimised`.
with pytest.MonkeyPatch.context() as patch:
    if "XLA_FLAGS" not in os.environ:
        flags = CHEAPLY | {"xla_cpu_parallel_codegen_split_count": 1}
        patch.setenv("XLA_FLAGS", " ".join(f"--{name}={str(value).lower()}" for name, value in flags.items()))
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
def optimised(monkeypatch):
    """Every program of ours is compiled as a user's large fit is."""
    compile_with = programs._compile
    full = {name: 3 if name.endswith("level") else True for name in CHEAPLY}

    def compile_fully(call, options, forwards):
        return compile_with(call, full if options is CHEAPLY else full | (options or {}), forwards)

    monkeypatch.setattr(programs, "_compile", compile_fully)
    monkeypatch.setattr(programs, "_PROGRAMS", programs._Cache())


@pytest.fixture
def all_cores(monkeypatch):
    """For the tests of work that is shared between threads."""
    monkeypatch.delenv("OMP_NUM_THREADS")


@pytest.fixture(scope="session")
def data_folder():
    if "LIKELIHAX_DATA" not in os.environ:
        pytest.skip("LIKELIHAX_DATA is not set")
    return pathlib.Path(os.environ["LIKELIHAX_DATA"])
