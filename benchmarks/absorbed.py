"""Three absorbed factors, of 100,000, 10,000 and 100 levels, beside pyfixest."""

import warnings

import numpy as np
import pandas as pd

import likelihax as lhx
from benchmarks.timing import agree, check, peak_megabytes, warm

FORMULA = "y ~ a + b | worker + firm + month"


def panel(family, n_rows):
    rng, sizes = np.random.default_rng(0), [n_rows // 10, n_rows // 100, 100]
    codes = rng.integers(sizes, size=(n_rows, 3))
    levels = sum(rng.normal(0, 0.4, size)[own] for size, own in zip(sizes, codes.T, strict=True))
    frame = pd.DataFrame(codes, columns=["worker", "firm", "month"])
    frame["a"], frame["b"] = rng.normal(levels), rng.normal(size=n_rows)
    eta = 0.3 * frame.a - 0.2 * frame.b + levels
    return frame.assign(y=rng.poisson(np.exp(eta)) if family == "poisson" else rng.normal(eta))


def beside_pyfixest(family, peer):
    def timed(frame):
        return warm(lambda: lhx.fit_frame(lhx.GLM(family), FORMULA, frame).result.check(), 1)

    tenth, ours = timed(panel(family, 100_000)), timed(frame := panel(family, 1_000_000))
    met = check("peak megabytes", peak_megabytes(), at_most=2_000, on_a_gpu=False)
    met &= check("times as long as a tenth of the rows and levels", ours.seconds / tenth.seconds, at_most=20)

    import pyfixest

    with warnings.catch_warnings(action="ignore"):
        theirs = warm(lambda: getattr(pyfixest, peer)(FORMULA, frame, vcov="iid").coef().to_numpy(), 1)
    for name, own in {"likelihax": ours, "pyfixest": theirs}.items():
        print(f"  {name}: {own.seconds:.2f} s warm, and {own.seconds + own.compile_seconds:.2f} s on the first call")
    gap = np.max(np.abs(theirs.value - ours.value.params.coef) / ours.value.stderr.coef)
    return agree("largest difference, in standard errors", gap, 1e-3) and met


def absorbed_least_squares():
    """Least squares on a million rows and two numbers, with three absorbed factors"""
    return beside_pyfixest("gaussian", "feols")


def absorbed_poisson():
    """A Poisson regression of the same shape"""
    return beside_pyfixest("poisson", "fepois")
