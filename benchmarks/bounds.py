"""What a maximum on a bound costs, beside one inside."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import likelihax as lhx
from benchmarks.timing import check, in_new_processes, once, warm

N_TOYS = 2_000
MASS = np.linspace(-1, 1, 40)
PEAK = np.exp(-((MASS / 0.15) ** 2) / 2)
PEAK /= PEAK.sum()
START = {"signal": 20.0, "background": 10.0, "slope": 0.0}


def spectrum(p, counts):
    """Counts in 40 bins: a peak on a falling background."""
    mean = p["signal"] * PEAK + p["background"] * jnp.exp(p["slope"] * MASS)
    return jax.scipy.stats.poisson.logpmf(counts, mean)


def draw_toys(signal):
    return np.random.default_rng(0).poisson(signal * PEAK + 12 * np.exp(-MASS), (N_TOYS, len(MASS))).astype(float)


def fit_toys(counts):
    constraints = {"signal": lhx.positive(), "background": lhx.positive()}
    return lhx.fit_batch(spectrum, START, counts, constraints=constraints, progress=False)


def _yardstick():
    hessians = jax.jit(jax.vmap(jax.hessian(lambda p, counts: spectrum(p, counts).sum())))
    starts, counts = {name: np.full(N_TOYS, value) for name, value in START.items()}, draw_toys(0)
    return once(lambda: hessians(starts, counts)).seconds


def _first_call():
    counts = draw_toys(0)
    return once(lambda: fit_toys(counts)).seconds


def toys():
    """2,000 toy spectra of 40 bins without a signal, so that half of the fits end on its bound"""
    yardstick, first = np.median(in_new_processes(_yardstick, _first_call), axis=0)
    print(f"  the yardstick, a first call of their batched Hessian: {yardstick:.2f} s; our first call: {first:.2f} s")
    met = check("in yardsticks", first / yardstick, at_most=5)
    absent, strong = draw_toys(0), draw_toys(80)
    on_bound, inside = warm(lambda: fit_toys(absent), 15), warm(lambda: fit_toys(strong), 15)
    for timed in (on_bound, inside):
        print(f"  {timed.seconds:.3f} s warm; {timed.value.check().summary().splitlines()[0]}")
    return check("times as long as toys that all end inside", on_bound.seconds / inside.seconds, at_most=2) and met


def mixed_on_a_bound():
    """A mixed negative binomial whose counts are not overdispersed, 5,000 rows in 250 groups"""
    rng = np.random.default_rng(0)
    group, x = np.arange(5_000) // 20, rng.normal(size=5_000)
    mean = np.exp(1 + 0.3 * x + 0.5 * rng.normal(size=250)[group])
    frame = pd.DataFrame({"y": rng.binomial(100, mean / 100), "x": x, "group": group})
    poisson, ours = (
        warm(lambda: lhx.fit_frame(lhx.GLM(family), "y ~ x + (1 | group)", frame).result, 3)
        for family in ("poisson", "negative_binomial")
    )
    verdict = lhx.Status(int(ours.value.status))
    print(f"  Poisson: {poisson.seconds:.3f} s; negative binomial: {ours.seconds:.3f} s, {verdict.name}")
    same = check("difference in log-likelihood", abs(ours.value.loglik - poisson.value.loglik), at_most=1e-6)
    fast = check("times as long", ours.seconds / poisson.seconds, at_most=8)
    return fast and same and verdict == lhx.Status.AT_BOUND
