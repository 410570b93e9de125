"""Regression on other families: batches beside the peers' loops, and first fits beside hand-written ones."""

import subprocess
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import likelihax as lhx
from benchmarks.batches import compare, ours
from benchmarks.timing import check, in_working_precision, once

N_FITS, N_ROWS, PROCESSES = 5_000, 200, 5
EVERY = 10  # A peer's whole loop would take many minutes, so it fits every tenth set, and its time is multiplied.


def counts(n_fits):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_fits, N_ROWS, 3))
    mean = np.exp(2 + X @ [0.4, -0.3, 0.2])
    return X, rng.negative_binomial(3, 3 / (3 + mean)) * (rng.logistic(size=mean.shape) > 0.5 * X[..., 0] - 1)


def lifetimes(n_fits):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_fits, N_ROWS, 3))
    failure = np.exp(1 + X @ [0.5, -0.3, 0.2]) * rng.weibull(1.5, size=X.shape[:2])
    leaving = rng.exponential(8, size=failure.shape)
    return X, np.minimum(failure, leaving), failure < leaving


def beside_a_loop(peer, fit_one, sets, timed, names, at_least):
    """`fit_one` returns estimates and errors in the order of `names`, each with its intercept last."""
    from threadpoolctl import threadpool_limits

    result = timed.value[::EVERY]
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        loop = once(lambda: np.array([fit_one(*own) for own in zip(*(part[::EVERY] for part in sets), strict=True)]))
    estimates, errors = (
        np.column_stack([leaf for name in names for leaf in tree[name]]) for tree in (result.params, result.stderr)
    )
    answered = np.isfinite(loop.value).all(axis=(1, 2))
    print(f"  sets on which the peer gives NaN, which are not compared: {np.sum(~answered)} of {len(answered)}")
    gap = np.max((np.abs(loop.value.swapaxes(0, 1) - [estimates, errors]) / errors)[:, answered])
    return compare(peer, EVERY * loop.seconds, timed.seconds, at_least, gap, 1e-2)


def zero_inflated():
    """5,000 zero-inflated negative binomial fits of 200 rows, with 3 columns for the mean and 1 for the zeros"""
    import statsmodels.api as sm

    X, y = counts(N_FITS)
    model = lhx.Regression(lhx.zero_inflated("negative_binomial"))
    data = in_working_precision(({"mean": X, "zero": X[..., :1].copy()}, y))
    timed = ours(lambda: lhx.fit_batch(model, None, data, progress=False))

    def fit_one(X, y):
        design = sm.add_constant(X, prepend=False)
        peer = sm.ZeroInflatedNegativeBinomialP(y, design, exog_infl=design[:, [0, -1]])
        result = peer.fit(method="bfgs", maxiter=500, disp=False)
        dispersion = result.params[-1]
        return [*result.params[:-1], np.log(dispersion)], [*result.bse[:-1], result.bse[-1] / dispersion]

    return beside_a_loop("a statsmodels loop", fit_one, (X, y), timed, ("zero", "mean", "dispersion"), 50)


def censored():
    """5,000 censored Weibull regressions of 200 rows by 3 columns"""
    import pandas as pd
    from lifelines import WeibullAFTFitter

    sets = lifetimes(N_FITS)
    X, times, events = in_working_precision(sets)
    timed = ours(
        lambda: lhx.fit_batch(lhx.Regression("weibull"), None, (X, lhx.censored(times, events)), progress=False)
    )

    def fit_one(X, times, events):
        fitted = WeibullAFTFitter().fit(pd.DataFrame(X, columns=list("abc")).assign(t=times, e=events), "t", "e")
        order = [*(("lambda_", name) for name in ("a", "b", "c", "Intercept")), ("rho_", "Intercept")]
        return fitted.params_[order], fitted.standard_errors_[order]

    return beside_a_loop("a lifelines loop", fit_one, sets, timed, ("scale", "shape"), 100)


def _first_fits():
    """For each: the built-in family, the same by hand from its predictor and log parameters, and the data."""
    (X, y), (_, times, events) = (tuple(part[0] for part in sets(1)) for sets in (counts, lifetimes))

    def weibull(eta, logs, y):
        z = jnp.exp(logs[0]) * (jnp.log(y[0]) - eta)
        return y[1] * (logs[0] + z - jnp.log(y[0])) - jnp.exp(z)

    def inflated(eta, logs, y):
        drawn = stats.nbinom.logpmf(y, jnp.exp(-logs[0]), jax.nn.sigmoid(-eta - logs[0]))
        return jnp.where(y == 0, jnp.logaddexp(logs[1], drawn), drawn) + jax.nn.log_sigmoid(-logs[1])

    def student(eta, logs, y):
        return stats.t.logpdf(y, jnp.exp(logs[1]), eta, jnp.exp(logs[0]))

    def beta(eta, logs, y):
        return stats.beta.logpdf(y, *(jax.nn.sigmoid(side * eta) * jnp.exp(logs[0]) for side in (1, -1)))

    shares, heavy = times / (1 + times), X[:, 0] + np.random.default_rng(0).standard_t(3, N_ROWS)
    return X, {
        "censored Weibull": ("weibull", lhx.censored(times, events), weibull, (times, events), 1),
        "zero-inflated negative binomial": (lhx.zero_inflated("negative_binomial"), y, inflated, y, 2),
        "Student's t": ("student_t", heavy, student, heavy, 2),
        "beta": ("beta", shares, beta, shares, 1),
    }


def first_regression():
    """The first fit of a built-in family and of the same by hand, 200 rows by 3 columns, in new processes"""

    def in_a_new_process(*arguments):
        command = [sys.executable, "-m", __spec__.name, *arguments]
        return list(map(float, subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()))

    met = True
    for name in _first_fits()[1]:
        runs = [[in_a_new_process(name, way) for way in ("built in", "by hand")] for _ in range(PROCESSES)]
        (built_in, loglik), (by_hand, same) = np.median(runs, axis=0)
        print(f"  {name}: {built_in:.2f} s, and {by_hand:.2f} s by hand")
        met &= check("  times as long", built_in / by_hand, at_most=1) and abs(loglik - same) < 1e-6
    return met


if __name__ == "__main__":
    jax.devices()
    X, cases = _first_fits()
    family, y, by_hand, plain, n_others = cases[sys.argv[1]]
    started = time.perf_counter()
    if sys.argv[2] == "built in":
        result = lhx.fit(lhx.Regression(family), None, (X, y))
    else:
        start = np.zeros(4 + n_others)
        result = lhx.fit(lambda p, data: by_hand(data[0] @ p[:3] + p[3], p[4:], data[1]), start, (X, plain))
    print(time.perf_counter() - started, float(result.check().loglik))
