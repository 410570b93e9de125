"""Smooths and Cox's model from a frame, with errors and verdict, beside R's mgcv and survival. It needs Rscript."""

import tracemalloc

import numpy as np
import pandas as pd

import likelihax as lhx
from benchmarks.timing import agree, check, in_r, once, warm

SMOOTHS = "y ~ s(a) + s(b) + s(c)"


def additive(n_rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((n_rows, 3)), columns=["a", "b", "c"])
    eta = np.sin(7 * frame.a) + np.exp(frame.b) - 2 + 1.5 * np.exp(-60 * (frame.c - 0.3) ** 2)
    return frame.assign(y=1 * (rng.logistic(size=n_rows) < eta))


def lifetimes(n_rows, n_columns):
    """In whole days, so that there are ties. The formula's right side comes with them."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n_rows, n_columns))).add_prefix("x")
    life, end = rng.exponential(1000 * np.exp(frame @ np.linspace(-0.3, 0.3, n_columns))), rng.exponential(2500, n_rows)
    return frame.assign(time=np.ceil(np.minimum(life, end)), died=1 * (life < end)), " + ".join(frame)


def beside(timed, ours, peer, theirs, at_least, tolerance):
    seconds, first = theirs.seconds[0], timed.seconds + timed.compile_seconds
    print(f"  ours: {timed.seconds:.3g} s warm, and {first:.3g} s on the first call; {peer} {seconds:.3g} s")
    gaps = np.abs(ours[["estimate", "stderr"]].to_numpy() - theirs[["estimate", "stderr"]].to_numpy())
    met = agree("largest difference, in standard errors", np.max(gaps.T / theirs.stderr.to_numpy()), tolerance)
    print(f"  times as fast, on the first call: {seconds / first:.3g}")
    return check("times as fast, warm", seconds / timed.seconds, at_least=at_least) and met


def smooths():
    """A logistic regression of 100,000 rows on three smooths of 20 knots"""
    frame, formula = additive(100_000), SMOOTHS.replace(")", ', bs="cr", k=20)')
    timed = warm(lambda: lhx.fit_frame(lhx.Logistic(), SMOOTHS, frame), 3)
    gam, bam = (in_r(__file__, frame, name, formula) for name in ("gam", "bam"))
    print(f"  bam, which approximates the criterion: {bam.seconds[0]:.3g} s")
    return beside(timed, timed.value.predictions(frame[:200]), "gam", gam, 5, 0.02)


def _beside_coxph(frame, terms, at_least, **options):
    timed = warm(lambda: lhx.fit_frame(lhx.Cox(), f"censored(time, died) ~ {terms}", frame, **options), 3)
    theirs = in_r(__file__, frame, "coxph", f"Surv(time, died) ~ {terms}")
    return beside(timed, timed.value.to_frame(), "coxph", theirs, at_least, 1e-3)


def cox():
    """Cox's model on 200,000 rows by 20 columns, with ties"""
    return _beside_coxph(*lifetimes(200_000, 20), 1.5)


def cox_batch():
    """5,000 Cox fits, each of 200 rows by 3 columns"""
    frame, terms = lifetimes(5000 * 200, 3)
    return _beside_coxph(frame.assign(set=frame.index // 200), terms, 30, by="set", progress=False)


def smooths_and_cox_growth():
    """Three smooths, and Cox's model on 20 columns, from 100,000 rows to a million"""

    def of_smooths(n_rows):
        return lhx.Logistic(), SMOOTHS, additive(n_rows)

    def of_cox(n_rows):
        frame, terms = lifetimes(n_rows, 20)
        return lhx.Cox(), f"censored(time, died) ~ {terms}", frame

    def cost(given):
        seconds = once(lambda: lhx.fit_frame(*given).result.check()).seconds
        tracemalloc.start()
        seconds = min(seconds, once(lambda: lhx.fit_frame(*given)).seconds)
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        return np.array([seconds, peak])

    met = True
    for name, arguments in (("smooths", of_smooths), ("Cox", of_cox)):
        small, large = cost(arguments(100_000)), cost(arguments(1_000_000))
        print(f"  {name}: {small[0]:.3g} s and {small[1]:.0f} MB, then {large[0]:.3g} s and {large[1]:.0f} MB")
        met &= check("times as long", large[0] / small[0], at_most=13)
        met &= check("times the memory", large[1] / small[1], at_most=11)
    return met
