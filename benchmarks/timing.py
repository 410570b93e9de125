"""How time and memory are measured."""

import json
import os
import pathlib
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

# The peers work in float64, and a float32 result is this near to theirs at best.
FLOAT32_GAP = 1e-2


class Timed(NamedTuple):
    value: Any
    seconds: float  # warm
    compile_seconds: float


def once(work: Callable[[], Any]) -> Timed:
    started = time.perf_counter()
    value = jax.block_until_ready(work())
    return Timed(value, time.perf_counter() - started, 0.0)


def warm(work: Callable[[], Any], repeats: int = 5) -> Timed:
    """The median of several calls after the first. What the first takes beyond that is tracing and compiling."""
    cold = once(work)
    seconds = sorted(once(work).seconds for _ in range(repeats))[repeats // 2]
    return Timed(cold.value, seconds, cold.seconds - seconds)


def in_new_processes(*works: Callable[[], Any], rounds: int = 5) -> list[list[Any]]:
    """For each round, what each of these functions returns in a process of its own, with no persistent cache."""

    def run(work: Callable[[], Any]) -> Any:
        program = (
            f"import jax, json, {work.__module__} as module\n"
            f"jax.config.update('jax_enable_x64', {jax.enable_x64.value})\n"
            "jax.config.update('jax_enable_compilation_cache', False)\n"
            f"jax.devices()\nprint(json.dumps(module.{work.__name__}()))"
        )
        return json.loads(subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE).stdout)

    return [[run(work) for work in works] for _ in range(rounds)]


def peak_megabytes() -> float:
    """The most memory that this process has held so far, the data and the libraries included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def check(
    label: str, value: float, *, at_least: float | None = None, at_most: float | None = None, on_a_gpu: bool = True
) -> bool:
    """Limits on the process's memory do not hold on a GPU, whose libraries take gigabytes."""
    if not on_a_gpu and jax.default_backend() != "cpu":
        print(f"  {label}: {value:.3g}")
        return True
    met = value >= at_least if at_least is not None else value <= at_most
    target = f"at least {at_least:g}" if at_least is not None else f"at most {at_most:g}"
    print(f"  {label}: {value:.3g} ({target}: {'met' if met else 'MISSED'})")
    return bool(met)


def agree(label: str, gap: float, limit: float) -> bool:
    return check(label, gap, at_most=limit if jax.enable_x64.value else max(limit, FLOAT32_GAP))


def in_working_precision(arrays: Any) -> Any:
    """As a user who works in float32 would hold them."""
    return jax.tree.map(lambda array: np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype)), arrays)


def in_r(beside: str, frame: Any, *arguments: str) -> Any:
    """The table that the R script of the same name as the file `beside` makes of these rows, with one BLAS thread."""
    import pandas as pd

    with tempfile.TemporaryDirectory() as folder:
        rows, results = (pathlib.Path(folder, name) for name in ("rows.csv", "results.csv"))
        frame.assign(set=frame.get("set", 0)).to_csv(rows, index=False)
        command = ["Rscript", pathlib.Path(beside).with_suffix(".R"), *arguments, rows, results]
        subprocess.run(command, check=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"})
        return pd.read_csv(results)
