"""Latent variables, with errors and verdict, beside R's TMB. It needs Rscript on the path, and a C++ compiler."""

import os
import pathlib
import shutil
import subprocess
import tempfile
import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy
from jax.scipy.stats import norm, poisson

import likelihax as lhx
from benchmarks.timing import agree, check, in_new_processes, peak_megabytes, warm

SIDE = 50
START, RANGES = {"level": 0.0, "sigma": 0.3, "phi": 0.8}, {"sigma": lhx.positive(), "phi": lhx.interval(-1, 1)}


def autoregression(p, u):
    return norm.logpdf(u[0], 0, p["sigma"] / jnp.sqrt(1 - p["phi"] ** 2)), norm.logpdf(
        u[1:], p["phi"] * u[:-1], p["sigma"]
    )


def volatility(p, u, y):
    return autoregression(p, u), norm.logpdf(y, 0, jnp.exp((p["level"] + u) / 2))


def counts(p, u, y):
    return autoregression(p, u), poisson.logpmf(y, jnp.exp(p["level"] + u))


def grid():
    """The Laplacian and the identity."""
    steps = scipy.sparse.diags([-1.0, 1.0], [0, 1], (SIDE - 1, SIDE))
    return [scipy.sparse.kronsum(steps.T @ steps, steps.T @ steps), scipy.sparse.identity(SIDE**2)]


def paths(rng, shape, phi, sigma):
    shocks = rng.normal(0, sigma, shape)
    shocks[:, 0] /= np.sqrt(1 - phi**2)
    return scipy.signal.lfilter([1], [1, -phi], shocks)


def series_of(name, length=20_000):
    rng = np.random.default_rng(0)
    if name == "volatility":
        return rng.normal(0, np.exp((paths(rng, (1, length), 0.95, 0.25) - 0.4) / 2))
    if name == "counts":
        return rng.poisson(np.exp(1.5 + paths(rng, (1000, 100), 0.7, 0.4)))
    laplacian, identity = grid()
    root = np.linalg.cholesky((laplacian + 0.3**2 * identity).toarray())
    return rng.poisson(np.exp(1 + np.linalg.solve(root.T, rng.normal(size=SIDE**2))))[None]


def timed(fit, repeats=3):
    """Warm seconds, those of the first call, the log-likelihoods, and the share that converged."""
    with warnings.catch_warnings(action="ignore", category=lhx.FitWarning):
        result, seconds, more = warm(fit, repeats)
    return seconds, seconds + more, np.ravel(result.loglik).tolist(), float(np.mean(result.converged))


def fit_volatility(length=20_000, repeats=3):
    (y,) = series_of("volatility", length)
    return timed(lambda: lhx.fit(lhx.laplace(volatility, 0 * y), START, y, constraints=RANGES), repeats)


def fit_lattice():
    (y,), matrices = series_of("lattice"), grid()

    def lattice(p, u, y):
        weights = [p["sigma"] ** -2, (p["third"] / p["sigma"]) ** 2]
        return lhx.gmrf_logpdf(u, weights, matrices), poisson.logpmf(y, jnp.exp(p["level"] + u))

    start, ranges = {"level": 0.0, "sigma": 1.0, "third": 0.5}, {"sigma": lhx.positive(), "third": lhx.positive()}
    return timed(lambda: lhx.fit(lhx.laplace(lattice, np.zeros(len(y))), start, y, constraints=ranges))


def fit_counts():
    y = series_of("counts")
    return timed(
        lambda: lhx.fit_batch(lhx.laplace(counts, np.zeros(100)), START, y, constraints=RANGES, progress=False)
    )


def in_r(task, folder):
    command = ["Rscript", pathlib.Path(__file__).with_suffix(".R"), task, folder]
    threads = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, check=True, env=os.environ | threads, stdout=subprocess.DEVNULL)
    return pd.read_csv(pathlib.Path(folder, "results.csv"))


def latent():
    """Stochastic volatility of 20,000 steps, Poisson counts on a 50 × 50 lattice, and 1,000 Poisson AR(1) series"""
    met = True
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(pathlib.Path(__file__).with_suffix(".cpp"), folder)
        print(f"  TMB compiles its template in {(compiling := in_r('compile', folder).seconds[0]):.3g} s")
        for name, work, target in (
            ("volatility", fit_volatility, 8),
            ("lattice", fit_lattice, 1),
            ("counts", fit_counts, 20),
        ):
            np.savetxt(pathlib.Path(folder, "series.csv"), series_of(name), delimiter=",")
            theirs, [[(seconds, first, loglik, converged)]] = in_r(name, folder), in_new_processes(work, rounds=1)
            ours = f"{seconds:.3g} s warm and {first:.3g} s at first, {converged:.1%} converged"
            print(f"  {name}: ours {ours}; TMB {theirs.seconds.sum():.3g} s")
            met &= agree("the most by which TMB's log-likelihood is higher", np.max(theirs.loglik - loglik), 1e-3)
            met &= check("times as fast, warm", theirs.seconds.sum() / seconds, at_least=target)
            met &= check("the first call over TMB's compilation", first / compiling, at_most=0.1)
    return met


def cost_of(length):
    before = peak_megabytes()
    seconds, _, _, converged = fit_volatility(length, 1)
    assert converged
    return seconds, peak_megabytes() - before


def short_chain():
    return cost_of(100_000)


def long_chain():
    return cost_of(1_000_000)


def latent_growth():
    """Stochastic volatility at 100,000 steps and at a million"""
    short, long = np.array(in_new_processes(short_chain, long_chain, rounds=1)[0])
    print(f"  {short[0]:.3g} s and {short[1]:,.0f} MB; then {long[0]:.3g} s and {long[1]:,.0f} MB")
    met = check("ten times the steps take, in time", long[0] / short[0], at_most=15)
    return check("and in memory", long[1] / short[1], at_most=12, on_a_gpu=False) and met
