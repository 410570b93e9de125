"""The tests and the benchmarks that concern a GPU, beside the same machine's CPU: `python -m benchmarks.device`.

It needs pandas, pytest and statsmodels, and prints a table for the manual. Without a GPU it times the CPU alone.
"""

import json
import os
import pathlib
import subprocess
import sys
import time
import warnings

import jax
import numpy as np

import likelihax as lhx
from benchmarks import batches, hidden, tall
from benchmarks.timing import in_working_precision, warm

N_FITS = 1_000_000
# A part that outlasts its seconds is stopped, and fails. With a GPU there are five, and they end within eight minutes.
SECONDS_FOR_TESTS, SECONDS_FOR_CASES = 130, 85
LARGEST_GAP = {"float64": 1e-9, "float32": 1e-3}  # between the devices' log-likelihoods, relative
EM = {"method": "em", "tol": 0, "max_steps": 20}


def repeated(sets):
    """Drawing a million sets would take longer than fitting them."""
    return tuple(np.concatenate([array] * (N_FITS // len(array))) for array in in_working_precision(sets))


def logistic():
    """A million logistic fits, 100 × 4"""
    X, y = batches.logistic_sets()
    data = repeated((X[:, :100, :4], y[:, :100]))
    return lambda: lhx.fit_batch(lhx.Logistic(), None, data, progress=False).check()


def weibull():
    """A million hand-written Weibull fits, 100 rows"""
    data = repeated(batches.weibull_sets())
    return lambda: batches.fit_weibulls(data).check()


def tall_logistic():
    """One logistic fit, 1,000,000 × 50"""
    data = in_working_precision(tall.rows(tall.N_ROWS, 2))
    return lambda: lhx.fit(lhx.Logistic(), None, data).check()


def tied_gda():
    """Tied GDA, 1,000,000 × 50, 5 classes"""
    data = in_working_precision(tall.rows(tall.N_ROWS, tall.N_CLASSES))
    return lambda: lhx.fit(lhx.GDA("tied"), None, data).check()


def mixture():
    """A mixture, 200,000 × 10, 8 components, 20 EM steps"""
    model, start, X = hidden.gaussian_mixture()
    start, X = in_working_precision((start, X))
    return lambda: lhx.fit(model, start, X, **EM)


def hmm():
    """An HMM, 100,000 steps, 4 states, 20 EM steps"""
    model, start, x = hidden.gaussian_hmm(100_000)
    start, steps = in_working_precision(start), lhx.sequences([in_working_precision(x)])
    return lambda: lhx.fit(model, start, steps, **EM)


CASES = logistic, weibull, tall_logistic, tied_gda, mixture, hmm


def time_cases():
    """Print a line of JSON for each case, from NumPy input to a finished fit."""
    warnings.simplefilter("ignore", lhx.FitWarning)  # EM stops short of the maximum.
    for case in CASES:
        result, seconds, compiling = warm(case(), repeats=1)
        loglik = np.asarray(result.loglik).sum(dtype=float)
        print(json.dumps([case.__doc__, seconds + compiling, seconds, loglik]), flush=True)
        del result


def run(arguments, seconds, **variables):
    """Whether Python succeeded with these arguments in time, and what it printed."""
    options = {"cwd": pathlib.Path(__file__).parents[1], "env": os.environ | variables, "stdout": subprocess.PIPE}
    try:
        done = subprocess.run([sys.executable, *arguments], timeout=seconds, **options)
    except subprocess.TimeoutExpired as stopped:
        print(f"Stopped after {seconds} s: {' '.join(arguments)} {variables}")
        return False, (stopped.stdout or b"").decode()
    return done.returncode == 0, done.stdout.decode()


def main():
    started = time.perf_counter()
    # This process must not open the GPU, or it would keep most of its memory.
    kind = run(["-c", "import jax; print(jax.devices()[0].device_kind)"], 60)[1].strip()
    devices = {"CPU": {"JAX_PLATFORMS": "cpu"}}
    devices = devices if kind == "cpu" else {kind: {}} | devices
    share = 2 / len(devices)  # A CPU alone has the GPU's time too.
    tests = ["-m", "pytest", "-q", "-o", "addopts=--import-mode=importlib", "tests/engine/test_devices.py"]
    met, report = run(tests, SECONDS_FOR_TESTS, XLA_FLAGS=os.environ.get("XLA_FLAGS", ""))
    print(report)

    print(f"jax {jax.__version__}, {os.cpu_count()} cores. Seconds, warm, with the first call in brackets.\n")
    print(f"| Case | Precision | {' | '.join(devices)} |\n{'| --- ' * (len(devices) + 2)}|")
    for precision, largest_gap in LARGEST_GAP.items():
        columns = []
        for variables in devices.values():
            variables = variables | {"JAX_ENABLE_X64": str(int(precision == "float64"))}
            finished, lines = run(["-m", __spec__.name, "cases"], share * SECONDS_FOR_CASES, **variables)
            columns.append({name: figures for name, *figures in map(json.loads, lines.splitlines())})
            met &= finished
        for name in (case.__doc__ for case in CASES):
            cells = [f"{column[name][1]:.3g} ({column[name][0]:.3g})" if name in column else "" for column in columns]
            logliks = [column[name][2] for column in columns if name in column]
            agree = np.allclose(logliks, logliks[:1], rtol=largest_gap, atol=0)
            print(f"| {name} | {precision} | {' | '.join(cells)} |{'' if agree else f' THEY DIFFER: {logliks}'}")
            met &= agree
    print(f"\n{'Passed' if met else 'FAILED'} in {time.perf_counter() - started:.0f} s.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(time_cases() if sys.argv[1:] == ["cases"] else main())
