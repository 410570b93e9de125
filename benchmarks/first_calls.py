"""What a notebook's user waits for: each thing once, in a new process, with no persistent cache."""

import importlib
import json
import subprocess
import sys
import time

import jax
import numpy as np

import likelihax as lhx
from benchmarks.timing import agree, check, once, warm

PROCESSES = 5
START = {"intercept": 0.0, "slope": 0.0, "sd": 1.0}


def regression(p, data):
    x, y = data
    return jax.scipy.stats.norm.logpdf(y, p["intercept"] + p["slope"] * x, p["sd"])


def regression_data():
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    return x, 1 + 2 * x + 1.5 * noise


def fit_regression(data):
    return lhx.fit(regression, START, data, constraints={"sd": lhx.positive()})


def _yardstick(data):
    return {"seconds": once(lambda: jax.jit(jax.hessian(lambda p, d: regression(p, d).sum()))(START, data)).seconds}


def _ours(data):
    started = time.perf_counter()
    result = fit_regression(data)
    str(result.summary())
    fitted = time.perf_counter()
    interval = lhx.profile(regression, result, data, "slope")
    limits = [float(interval.low), float(interval.high)]
    return {"fit": fitted - started, "profile": time.perf_counter() - fitted, "limits": limits}


def _minuit(data):
    def loss(intercept, slope, sd):
        return np.sum(np.log(sd) + ((data[1] - intercept - slope * data[0]) / sd) ** 2 / 2)

    library, quantile = importlib.import_module("iminuit"), 3.841458820694124
    started = time.perf_counter()
    minuit = library.Minuit(loss, **START)
    minuit.errordef, minuit.limits["sd"] = 0.5, (0, None)
    str(minuit.migrad().hesse())
    fitted = time.perf_counter()
    minuit.errordef *= quantile
    errors = minuit.minos("slope").merrors["slope"]
    limits = [minuit.values["slope"] + errors.lower, minuit.values["slope"] + errors.upper]
    return {"fit": fitted - started, "profile": time.perf_counter() - fitted, "limits": limits}


def _in_a_new_process(work):
    command = [sys.executable, "-m", __spec__.name, work.__name__, str(int(jax.enable_x64.value))]
    return json.loads(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def first_fit():
    """The first fit, summary and profile of a hand-written regression, 300 rows and 3 parameters"""
    rounds = [[_in_a_new_process(work) for work in (_yardstick, _ours, _minuit)] for _ in range(PROCESSES)]
    yardstick, ours, peer = (
        {key: np.median([run[key] for run in runs], axis=0) for key in runs[0]} for runs in zip(*rounds, strict=True)
    )
    print(f"  the yardstick, a first jax.jit(jax.hessian(total)): {yardstick['seconds']:.3f} s")
    met = agree("the limits' largest difference from iminuit's", np.abs(ours["limits"] - peer["limits"]).max(), 1e-3)
    for step in ("fit", "profile"):
        print(f"  first {step}: {ours[step]:.3f} s, {ours[step] / peer[step]:.0f} times as long as iminuit's")
        met &= check("  in yardsticks", ours[step] / yardstick["seconds"], at_most=3)
    return met


def repeated_fit():
    """That regression, and a built-in one, fitted a thousand times"""
    x, y = data = regression_data()
    labelled = x, y > 1
    for name, work in (
        ("by hand", lambda: fit_regression(data)),
        ("Logistic()", lambda: lhx.fit(lhx.Logistic(), None, labelled)),
    ):
        seconds = [once(work).seconds for _ in range(1000)]
        early, late = np.median(seconds[1:20]), warm(work, 201).seconds
        print(f"  {name}: first {seconds[0]:.2f} s, next {1e3 * early:.2f} ms, thousandth {1e3 * late:.2f} ms")
        print(f"    all of them {sum(seconds):.1f} s, of which the longest took {max(seconds):.2f} s")
    return True


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", bool(int(sys.argv[2])))
    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()
    print(json.dumps(globals()[sys.argv[1]](regression_data())))
