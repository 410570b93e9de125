"""What a notebook's user waits for: each thing once, in a new process, with no persistent cache."""

import importlib
import time

import jax
import numpy as np

import likelihax as lhx
from benchmarks.timing import agree, check, in_new_processes, once

START = {"intercept": 0.0, "slope": 0.0, "sd": 1.0}


def regression(p, data):
    x, y = data
    return jax.scipy.stats.norm.logpdf(y, p["intercept"] + p["slope"] * x, p["sd"])


def regression_data():
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    return x, 1 + 2 * x + 1.5 * noise


def fit_regression(data):
    return lhx.fit(regression, START, data, constraints={"sd": lhx.positive()})


def _yardstick():
    data = regression_data()
    return {"seconds": once(lambda: jax.jit(jax.hessian(lambda p, d: regression(p, d).sum()))(START, data)).seconds}


def _ours():
    data, started = regression_data(), time.perf_counter()
    result = fit_regression(data)
    str(result.summary())
    fitted = time.perf_counter()
    interval = lhx.profile(regression, result, data, "slope")
    limits = [float(interval.low), float(interval.high)]
    return {"fit": fitted - started, "profile": time.perf_counter() - fitted, "limits": limits}


def _minuit():
    data = regression_data()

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


def first_fit():
    """The first fit, summary and profile of a hand-written regression, 300 rows and 3 parameters"""
    rounds = in_new_processes(_yardstick, _ours, _minuit)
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
    """130 identical calls of that regression, a logistic one and a mixture"""
    x, y = data = regression_data()
    labelled, peaks, met = (x, y > 1), y + 8 * (np.arange(len(y)) % 2), True
    for name, work in (
        ("by hand", lambda: fit_regression(data)),
        ("Logistic()", lambda: lhx.fit(lhx.Logistic(), None, labelled)),
        ("Mixture", lambda: lhx.fit(lhx.Mixture(lhx.Gaussian(), 2), None, peaks)),
    ):
        fits, seconds, _ = zip(*(once(work) for _ in range(130)), strict=True)
        print(f"  {name}: first {seconds[0]:.2f} s, later ones {1e3 * np.median(seconds[1:]):.1f} ms")
        distinct = {b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(fit)) for fit in fits}
        met &= check("  results that differ in any bit", len(distinct) - 1, at_most=0)
    return met
