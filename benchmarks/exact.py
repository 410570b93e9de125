"""Default mixed fits of small, hard sets, against the best maximum of the exact likelihood."""

import collections
import warnings

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

import likelihax as lhx
from benchmarks.timing import check, once

N_SETS = 500


def _share_near(label, fit, best, frames):
    """`best` gives the exact maximum of a frame, and its exact log-likelihood at our estimates."""
    with warnings.catch_warnings(action="ignore", category=lhx.FitWarning):
        fits = once(lambda: [fit(frame) for frame in frames])
    gaps = np.array([best(frame, fitted) for frame, fitted in zip(frames, fits.value, strict=True)])
    verdicts = collections.Counter(fitted.result.status_name for fitted in fits.value)
    print(f"  {label}: {fits.seconds / len(frames):.2f} s a fit, {dict(verdicts)}; the largest gap is {gaps.max():.2g}")
    return check("  within 0.1 of the best maximum, in %", 100 * np.mean(gaps <= 0.1), at_least=99)


def _gap_of_pairs(frame, fitted):
    """The integral is a sum over a fine grid, and is maximised from a small, a middling and a large deviation."""
    u = np.linspace(-7, 7, 281)
    weights, x, signs = stats.norm.pdf(u) * (u[1] - u[0]), frame.x.to_numpy(), 2 * frame.y.to_numpy() - 1

    def loss(p):
        chances = special.expit(signs[:, None] * ((p[0] * x + p[1])[:, None] + p[2] * u))
        joint = chances[::2] * chances[1::2] * weights
        totals = joint.sum(axis=1) + 1e-300
        slopes = signs[:, None] * (1 - chances) * np.repeat(joint / totals[:, None], 2, axis=0)
        return -np.log(totals).sum(), -np.array([x @ slopes.sum(axis=1), slopes.sum(), slopes.sum(axis=0) @ u])

    ours, bounds = fitted.to_frame().estimate.to_numpy(), [(None, None), (None, None), (0, 15)]
    starts = [ours.clip(-50, 15), *([0.5, -3 * np.hypot(1, sd / 1.7), sd] for sd in (0.3, 2, 6))]
    best = -min(optimize.minimize(loss, start, jac=True, bounds=bounds).fun for start in starts)
    return max(best + loss(ours)[0], abs(best - float(fitted.result.loglik)))


def rare_pairs():
    """500 sets of 250 pairs of rare binary outcomes; the true deviation is 0 in half of them, and else 1 or 2"""
    rng, g, frames = np.random.default_rng(0), np.repeat(np.arange(250), 2), []
    for sd in np.resize([0, 1, 0, 2], N_SETS):
        x = rng.normal(size=len(g))
        y = rng.binomial(1, special.expit(-3 + 0.5 * x + sd * rng.normal(size=250)[g]))
        frames.append(pd.DataFrame({"g": g, "x": x, "y": y}))
    return _share_near(
        "ML", lambda frame: lhx.fit_frame(lhx.Logistic(), "y ~ x + (1 | g)", frame), _gap_of_pairs, frames
    )


def _gap_of_lines(frame, fitted):
    """With the slopes and the noise profiled out, only the ratio of the variances is left, and a grid covers it."""
    n, size, reml = len(frame), 4, fitted.model.reml
    columns = np.column_stack([np.ones(n), frame.x, frame.y])
    means = columns.reshape(-1, size, 3).mean(axis=1)
    growth = 1 + size * np.append(0, np.logspace(-3, 5, 4001))
    grams = columns.T @ columns - (size * (1 - 1 / growth))[:, None, None] * (means.T @ means)
    pivots, freedom = np.diagonal(np.linalg.cholesky(grams), 0, 1, 2) ** 2, n - 2 * reml
    deviances = freedom * (1 + np.log(2 * np.pi * pivots[:, 2] / freedom)) + len(means) * np.log(growth)
    return abs(-np.min(deviances + reml * np.log(pivots[:, :2]).sum(axis=1)) / 2 - float(fitted.result.loglik))


def within_and_between():
    """500 sets of 10 groups of 4, whose slope is −1 within the groups and 1 between them"""
    rng, g, frames, met = np.random.default_rng(0), np.repeat(np.arange(10), 4), [], True
    for _ in range(N_SETS):
        u = rng.normal(0, 3, 10)[g]
        x = u + rng.normal(0, 0.5, 40)
        frames.append(pd.DataFrame({"g": g, "x": x, "y": -(x - u) + u + rng.normal(0, 0.6, 40)}))
    for reml in (False, True):

        def fit(frame):
            return lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x + (1 | g)", frame, reml=reml)

        met &= _share_near("REML" if reml else "ML", fit, _gap_of_lines, frames)
    return met
