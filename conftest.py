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
from likelihax.engine.run import dispatch

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", str(pathlib.Path(__file__).parent / ".pytest_cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
gc.set_threshold(100_000)  # Tracing makes objects by the million.


@pytest.fixture(autouse=True)
def _names_for_doctests(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, lhx=lhx)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()


def _run_fits(way, monkeypatch):
    monkeypatch.setattr(dispatch, "CALLS_UNTIL_COMPILED", 0 if way == "compiled whole" else 10**9)
    monkeypatch.setattr(dispatch, "SECONDS_UNTIL_OPTIMISED", 10**9)
    if way == "on the host":
        monkeypatch.setattr(dispatch, "suits_numpy", lambda _: False)


@pytest.fixture(params=["on the host", "compiled whole"])
def either_way(request, monkeypatch):
    """The two ways in which any concrete fit runs."""
    _run_fits(request.param, monkeypatch)


@pytest.fixture(params=["in NumPy", "on the host", "compiled whole"])
def every_way(request, monkeypatch):
    """With the one that a small fit of a built-in model takes."""
    _run_fits(request.param, monkeypatch)


@pytest.fixture
def all_cores(monkeypatch):
    """For the tests of work that is shared between threads."""
    monkeypatch.delenv("OMP_NUM_THREADS")


@pytest.fixture(scope="session")
def data_folder():
    if "LIKELIHAX_DATA" not in os.environ:
        pytest.skip("LIKELIHAX_DATA is not set")
    return pathlib.Path(os.environ["LIKELIHAX_DATA"])
