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

jax.config.update("jax_enable_x64", True)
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


@pytest.fixture(params=["on the host", "compiled whole"])
def either_way(request, monkeypatch):
    """The two ways in which a concrete fit runs."""
    monkeypatch.setattr(dispatch, "CALLS_UNTIL_COMPILED", 10**9 if request.param == "on the host" else 0)


@pytest.fixture(scope="session")
def data_folder():
    if "LIKELIHAX_DATA" not in os.environ:
        pytest.skip("LIKELIHAX_DATA is not set")
    return pathlib.Path(os.environ["LIKELIHAX_DATA"])
