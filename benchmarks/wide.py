"""Frames of awkward shapes: a factor of thousands of levels, and unequal groups."""

import numpy as np
import pandas as pd

import likelihax as lhx
from benchmarks.timing import agree, check, once, peak_megabytes, warm


def wide_factor():
    """A Poisson formula on 200,000 rows, with two numbers and a factor of 3,000 levels"""
    rng, n_rows = np.random.default_rng(0), 200_000
    firm, (a, b) = rng.integers(3000, size=n_rows), rng.normal(size=(2, n_rows))
    y = rng.poisson(np.exp(0.3 * a - 0.2 * b + rng.normal(scale=0.5, size=3000)[firm]))
    frame = pd.DataFrame({"y": y, "a": a, "b": b, "firm": pd.Categorical(firm), "week": rng.integers(500, size=n_rows)})

    def fit():
        return lhx.fit_frame(lhx.GLM("poisson"), "y ~ a + b + firm", frame)

    timed = warm(lambda: fit().result.check().steps)
    fitted = fit()
    clustered = once(lambda: fitted.with_errors("HC1", clusters="week").result.stderr)
    print(f"  likelihax: {timed.seconds:.2f} s with all errors, and {timed.compile_seconds:.1f} s more at first")
    print(f"  errors clustered by 500 weeks: {clustered.seconds:.2f} s")
    met = check("peak megabytes", peak_megabytes(), at_most=1_000, on_a_gpu=False)
    estimates, errors = np.hstack(fitted.result.params[:2]), np.hstack(fitted.result.stderr[:2])

    import pyfixest
    from glum import GeneralizedLinearRegressor

    def by_glum(tol):
        peer = GeneralizedLinearRegressor(family="poisson", alpha=0, drop_first=True, gradient_tol=tol)
        peer.fit(frame[["a", "b", "firm"]], y)
        return np.append(peer.coef_, peer.intercept_)

    # It gets the loosest tolerance that brings it within a thousandth of a standard error.
    for tol in 10.0 ** -np.arange(4, 11):
        if (gap := np.max(np.abs(by_glum(tol) - estimates) / errors)) <= 1e-3:
            break
    seconds = warm(lambda: by_glum(tol), repeats=3).seconds
    print(f"  glum, tol {tol:g}, without errors: {seconds:.2f} s")
    met &= agree("  largest difference, in standard errors", gap, 1e-3)
    met &= check("  times as fast", seconds / timed.seconds, at_least=10)
    slopes, seconds, _ = warm(lambda: pyfixest.fepois("y ~ a + b | firm", frame).coef().to_numpy(), repeats=3)
    print(f"  pyfixest, without the levels' estimates: {seconds:.2f} s, {seconds / timed.seconds:.2g} times ours")
    gap = np.max(np.abs(slopes - estimates[:2]) / errors[:2])
    return agree("  largest difference, in standard errors", gap, 1e-3) and met


def unequal_groups():
    """by= on 30,000 rows in 2,000 groups: all alike, and then with a third of the rows in one"""
    rng, seconds, peaks = np.random.default_rng(0), [], []
    for sizes in ([15] * 2000, [10_010, *[10] * 1999]):
        group, (a, b) = np.repeat(np.arange(2000), sizes), rng.normal(size=(2, 30_000))
        frame = pd.DataFrame({"group": group, "a": a, "b": b, "y": rng.poisson(np.exp(2 + a / 3))})
        seconds.append(warm(lambda: lhx.fit_frame(lhx.GLM("poisson"), "y ~ a + b", frame, by="group").result).seconds)
        peaks.append(peak_megabytes())
        print(f"  {seconds[-1]:.3f} s, peak {peaks[-1]:.0f} MB")
    small = check("megabytes more, a second compilation included", peaks[1] - peaks[0], at_most=150, on_a_gpu=False)
    return check("times as long", seconds[1] / seconds[0], at_most=2) and small
