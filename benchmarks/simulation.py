"""Limits by simulation, for a count over a background that a control region measures; and a first contour."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import poisson

import likelihax as lhx
from benchmarks.first_calls import fit_regression, regression, regression_data
from benchmarks.timing import check, in_new_processes, once, warm

BACKGROUND, CONTROL = 3.0, 4.0  # The control region is so many times as large.
N_TOYS = 1000


def experiment(p, counts):
    return poisson.logpmf(counts, jnp.array([p["s"] + p["b"], CONTROL * p["b"]]))


def simulate(p, key):
    return jax.random.poisson(key, jnp.array([p["s"] + p["b"], CONTROL * p["b"]]))


def interval_of(counts, **options):
    result = lhx.fit(experiment, {"s": 1.0, "b": 1.0}, counts, constraints=lhx.positive())
    return lhx.neyman_interval(experiment, result, counts, "s", 0, simulate=simulate, progress=False, **options)


def unified_coverage():
    """The unified 90% interval, in 1,000 counting experiments for each true signal"""
    rng, met = np.random.default_rng(0), True
    of_counts = functools.cache(lambda *counts: interval_of(np.array(counts), n=N_TOYS))
    for signal in (0, 2, 10):
        found = [of_counts(*counts) for counts in rng.poisson([signal + BACKGROUND, CONTROL * BACKGROUND], (1000, 2))]
        print(f"  a signal of {signal}: {sum(interval.n_failed for interval in found):,} simulated fits failed")
        covers = [float(interval.low) <= signal <= float(interval.high) for interval in found]
        met &= check("coverage", np.mean(covers), at_least=0.88)
    return met


def cls_limit():
    """A 95% CLs limit from 1,000 toys for each hypothesis at each value, beside pyhf's toy calculator"""
    import pyhf

    counts = np.array([5, 12])
    ours = warm(lambda: interval_of(counts, kind="cls", level=0.95, n=N_TOYS), 3)
    first, high, doubt = ours.seconds + ours.compile_seconds, float(ours.value.high), float(ours.value.high_stderr)
    # Its Poisson constraint with this uncertainty is the control region's count. It is given only three values around
    # the answer, where we search for it.
    model = pyhf.simplemodels.uncorrelated_background([1.0], [counts[1] / CONTROL], [counts[1] ** 0.5 / CONTROL])
    data, values = [counts[0], *model.config.auxdata], high * np.array([0.85, 1, 1.15])
    np.random.seed(0)

    def cls_at(value):
        toys = pyhf.infer.calculators.ToyCalculator(
            data, model, None, [(0, 40), (1e-10, 10)], ntoys=N_TOYS, track_progress=False
        )
        return toys.pvalues(toys.teststatistic(value), *toys.distributions(value))[2]

    theirs = once(lambda: np.array(list(map(cls_at, values))))
    limit = np.polyval(np.polyfit(np.log(theirs.value), values, 1), np.log(0.05))
    n_values = len(ours.value.values)
    print(f"  ours: {high:.2f} ± {doubt:.2f}, from {n_values} values: {ours.seconds:.3g} s, and {first:.3g} s at first")
    print(f"  pyhf: {limit:.2f}, from 3 values, in {theirs.seconds:.3g} s")
    met = check("their difference, in its Monte Carlo errors", abs(limit - high) / doubt / 2**0.5, at_most=3)
    check("times as fast, on the first call", theirs.seconds / first, at_least=0)
    return check("times as fast, warm", theirs.seconds / ours.seconds, at_least=100) and met


def _fit_and_contour():
    data, started = regression_data(), time.perf_counter()
    result = fit_regression(data)
    fitted = time.perf_counter()
    lhx.contour(regression, result, data, ("slope", "sd"))
    return fitted - started, time.perf_counter() - fitted


def first_contour():
    """The first contour of a hand-written regression, at two levels, after its first fit"""
    fit, contour = np.median(in_new_processes(_fit_and_contour), axis=0)[0]
    print(f"  the fit takes {fit:.3g} s, and the contour {contour:.3g} s")
    return check("over the fit", contour / fit, at_most=2)
