"""Mixed models from a frame, with errors and verdict, beside R's lme4 and glmmTMB. It needs Rscript on the path."""

import collections
import os
import pathlib
import tracemalloc
import warnings

import numpy as np
import pandas as pd

import likelihax as lhx
from benchmarks.timing import agree, check, in_r, once, warm


def draw(rng, family, eta):
    if family == "binomial":
        return (rng.logistic(size=len(eta)) < eta).astype(int)
    return rng.poisson(np.exp(eta)) if family == "poisson" else rng.normal(eta)


def clustered(family, groups, seed=0, sd=0.7):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(len(groups), 3)), columns=["a", "b", "c"]).assign(g=groups)
    eta = 0.3 + frame[["a", "b", "c"]].to_numpy() @ [0.5, -0.3, 0.2] + rng.normal(0, sd, groups.max() + 1)[groups]
    return frame.assign(y=draw(rng, family, eta))


def beside_r(packages, family, formula, frame, at_least, first_at_least=None, **options):
    timed = warm(lambda: lhx.fit_frame(lhx.GLM(family), formula, frame, nodes=1, **options).result.check(), 3)
    peers = {package: in_r(__file__, frame, package, family, formula) for package in packages}
    first, theirs = timed.seconds + timed.compile_seconds, min(own.seconds.sum() for own in peers.values())
    times = ", ".join(f"{package} {own.seconds.sum():.3g} s" for package, own in peers.items())
    print(f"  ours: {timed.seconds:.3g} s warm, and {first:.3g} s on the first call; {times}")
    if family != "gaussian":  # The peers do no more than Laplace's approximation.
        exact = warm(lambda: lhx.fit_frame(lhx.GLM(family), formula, frame, **options), 3)
        gap = np.max(np.abs(exact.value.result.loglik - timed.value.loglik))
        print(f"  by default: {exact.seconds:.3g} s warm, with {exact.value.model.nodes} nodes, moving it by {gap:.2g}")
    shortfall = np.max([own.loglik - np.ravel(timed.value.loglik) for own in peers.values()])
    met = agree("the most by which a peer's log-likelihood is higher", shortfall, 1e-3)
    met &= check("times as fast, warm", theirs / timed.seconds, at_least=at_least)
    return check("times as fast, on the first call", theirs / first, at_least=first_at_least or 0) and met


def mixed_binomial():
    """A binomial regression of 100,000 rows by 3 columns, with an intercept for each of 5,000 groups"""
    frame = clustered("binomial", np.arange(100_000) % 5000)
    return beside_r(["glmmTMB", "lme4"], "binomial", "y ~ a + b + c + (1 | g)", frame, 10, 1)


def mixed_batch():
    """200 Poisson regressions, each of 200 rows by 3 columns in 20 groups"""
    frame = clustered("poisson", np.arange(200 * 200) // 10, sd=0.5)
    frame["set"] = frame.index // 200
    return beside_r(["lme4"], "poisson", "y ~ a + b + c + (1 | g)", frame, 30, 1, by="set", progress=False)


def insteval():
    """InstEval: 73,421 ratings, of 2,972 students crossed with 1,128 lecturers"""
    frame = pd.read_csv(pathlib.Path(os.environ["LIKELIHAX_DATA"], "regression", "insteval.csv"))
    return beside_r(["lme4"], "gaussian", "y ~ service + (1 | s) + (1 | d)", frame, 2)


def mixed_growth():
    """The binomial mixed model at ten times the rows, and with one group that holds half of them"""

    def cost(groups, formula):
        frame = clustered("binomial", groups).assign(h=groups // 5)
        seconds = warm(lambda: lhx.fit_frame(lhx.GLM("binomial"), formula, frame, nodes=1).result.check(), 1).seconds
        tracemalloc.start()  # The fit is all in NumPy, which it sees.
        lhx.fit_frame(lhx.GLM("binomial"), formula, frame, nodes=1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([seconds, peak / 1e6])

    met, rows = True, np.arange(100_000)
    for name, term in {"one factor": "(1 | g)", "nested": "(1 | h/g)"}.items():
        base = cost(rows // 20, formula := f"y ~ a + b + c + {term}")
        print(f"  {name}, 100,000 rows: {base[0]:.2f} s and {base[1]:.0f} MB")
        for what, groups, most in [
            ("ten times the rows", np.arange(1_000_000) // 20, 13),
            ("half in one group", np.maximum(rows - 50_000, 0) // 10, 2),
        ]:
            for figure, ratio in zip(("time", "memory"), cost(groups, formula) / base, strict=True):
                met &= check(f"  {what}, times the {figure}", ratio, at_most=most)
    return met


def _small_sets(family, term, count, rng):
    """5 to 15 groups of 2 to 8 rows. A third of the deviations are 0."""
    frames = []
    for number in range(count):
        g = np.repeat(np.arange(n_groups := rng.integers(5, 16)), rng.integers(2, 9, n_groups) + 2 * ("x |" in term))
        x, h = rng.normal(size=len(g)), rng.permutation(len(g)) % 5
        level, slope, other = (rng.choice([0, 0.4, 1]) * rng.normal(size=15) for _ in range(3))
        eta = 0.3 + 0.5 * x + level[g] + ("x |" in term) * slope[g] * x / 2 + ("h" in term) * other[h]
        frames.append(pd.DataFrame({"set": number, "g": g, "h": h, "x": x, "y": draw(rng, family, eta)}))
    return frames


def mixed_maxima():
    """2,000 small data sets: how often we and lme4 each end more than 0.0001 below the other's log-likelihood"""
    rng, below, verdicts = np.random.default_rng(0), np.zeros(2, int), collections.Counter()
    designs = [(own, term) for own in ("gaussian", "poisson", "binomial") for term in ("(1 | g)", "(x | g)")]
    for family, term in [*designs, ("gaussian", "(1 | g) + (1 | h)"), ("poisson", "(1 | g) + (1 | h)")]:
        frames, formula = _small_sets(family, term, 250, rng), f"y ~ x + {term}"
        with warnings.catch_warnings(action="ignore", category=lhx.FitWarning):
            fits = once(lambda: [lhx.fit_frame(lhx.GLM(family), formula, own, nodes=1).result for own in frames])
        theirs = in_r(__file__, pd.concat(frames), "lme4", family, formula)
        gaps = np.array([float(own.loglik) for own in fits.value]) - theirs.loglik
        verdicts.update(lhx.Status(int(own.status)).name for own in fits.value)
        below += (own := [np.sum(gaps < -1e-4), np.sum(gaps > 1e-4)])
        print(
            f"  {family} {term}: we {own[0]}, lme4 {own[1]}; by over 0.01, we {np.sum(gaps < -0.01)}, lme4 "
            f"{np.sum(gaps > 0.01)}; lme4 failed on {gaps.isna().sum()}; "
            f"{fits.seconds:.1f} s, lme4 {theirs.seconds.sum():.1f} s"
        )
    print(f"  our verdicts: {dict(verdicts)}")
    return check(f"we are below {below[0]} times and lme4 {below[1]}, a ratio of", below[0] / below[1], at_most=0.99)
