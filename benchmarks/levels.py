"""How often the default tests reject a true null hypothesis in small samples, and what their adjustment costs."""

import time
import warnings

import numpy as np
import pandas as pd

import likelihax as lhx
from likelihax.frames import fit_frame

N_SETS = 4000
LINE = lhx.GLM("gaussian")


def _sets(**columns):
    size = len(columns["x"])
    return pd.DataFrame(
        {"set": np.repeat(np.arange(N_SETS), size)} | {k: np.tile(v, N_SETS) for k, v in columns.items()}
    )


def _effects(rng, frame, sd):
    return rng.normal(0, sd, (N_SETS, frame.g.max() + 1))[frame.set, frame.g]


def _designs(rng):
    """The name, the model, the formula without x, the frame, and the highest rate allowed."""
    frame = _sets(x=np.arange(6.0))
    yield "least squares on 6 rows", LINE, "y ~ 1", frame.assign(y=rng.normal(size=len(frame))), 0.065
    frame = _sets(g=np.arange(60) // 10, x=np.arange(60) // 10 % 2)
    y = _effects(rng, frame, 0.7) + rng.normal(size=len(frame))
    yield "6 cages of 10", LINE, "y ~ (1 | g)", frame.assign(y=y), 0.065
    sizes = [3, 4, 5, 6, 7, 8, 10, 12]
    frame = _sets(g=np.repeat(np.arange(8), sizes), x=np.concatenate([np.arange(size) / 4 for size in sizes]))
    y = _effects(rng, frame, 1) + _effects(rng, frame, 1) * frame.x + rng.normal(size=len(frame))
    yield "an unbalanced random slope, 8 subjects", LINE, "y ~ (x | g)", frame.assign(y=y), 0.065
    frame = _sets(x=[0, 1] * 3)
    y = rng.negative_binomial(10, 10 / (10 + np.exp(rng.normal(5, 1, N_SETS))[frame.set]))
    yield "negative binomials, 3 against 3", lhx.GLM("negative_binomial"), "y ~ 1", frame.assign(y=y), 0.065
    yield "gammas, 3 against 3", lhx.GLM("gamma"), "y ~ 1", frame.assign(y=rng.gamma(4, size=len(frame))), 0.065
    frame = _sets(g=np.arange(200) // 20, x=np.arange(200) // 20 % 2)
    y = rng.logistic(size=len(frame)) < _effects(rng, frame, 0.8)
    yield "a binary response in 10 clinics", lhx.Logistic(), "y ~ (1 | g)", frame.assign(y=y), 0.075
    clusters = np.repeat(np.arange(10), [4, 5, 6, 8, 10, 12, 15, 20, 30, 40])
    frame = _sets(g=clusters, x=clusters % 2)
    y = _effects(rng, frame, 0.5) + rng.normal(size=len(frame))
    yield "10 unequal clusters", LINE, "y ~ 1", frame.assign(y=y), 0.075


def levels():
    """Rejections of a true null at 5%, in 4,000 sets for each design"""
    met, rows = True, {}
    warnings.simplefilter("ignore", lhx.FitWarning)
    for name, model, without, frame, most in _designs(np.random.default_rng(0)):
        fitted = lhx.fit_frame(model, f"{without} + x", frame, by="set")
        observed, is_clustered = fitted.with_errors("observed"), "clusters" in name
        fitted = fitted.with_errors(clusters="g") if is_clustered else fitted
        tests = {
            "summary": fitted.to_frame().query("name == 'coef[x]'"),
            "drop1": fitted.drop1(),
            "anova": fitted.anova(),
            "wald_test": lhx.wald_test(fitted, "x"),
        }
        if not is_clustered:
            tests["lr_test"] = lhx.lr_test(lhx.fit_frame(model, without, frame, by="set"), fitted)
        pvalues = {test: np.asarray(found.pvalue) for test, found in tests.items()}
        rates = {test: np.sum(found < 0.05) / np.sum(found >= 0) for test, found in pvalues.items()}
        met &= all(0.035 <= rate <= most for rate in rates.values())
        rows[name] = rates | {"observed": np.mean(np.asarray(lhx.wald_test(observed, "x").pvalue) < 0.05)}
        rows[name]["no p-value"] = max(np.isnan(found).mean() for found in pvalues.values())
    print(pd.DataFrame(rows).T.to_string(float_format="{:.2%}".format, na_rep=""))
    print(f"  from 3.5% to 6.5%, or to 7.5% in the last two: {'met' if met else 'MISSED'}")
    return met


def _share_of_adjusting(fit):
    """The median over warm calls of its time, over that of the rest of `fit_frame`."""
    adjust, spent, shares = fit_frame.with_default_errors, [], []

    def timed(fitted):
        start = time.perf_counter()
        fitted = adjust(fitted)
        spent.append(time.perf_counter() - start)
        return fitted

    fit_frame.with_default_errors = timed
    for _ in range(6):
        start = time.perf_counter()
        fit()
        shares.append(spent[-1] / (time.perf_counter() - start - spent[-1]))
    fit_frame.with_default_errors = adjust
    return shares[0], np.median(shares[1:]), spent[-1]


def cost_of_adjusting():
    """The time that adjusted errors add to a mixed fit, which must be at most a third"""
    rng, met = np.random.default_rng(0), True

    def rows(n_groups, size, n_sets=1):
        g = np.arange(n_sets * n_groups * size) // size
        frame = pd.DataFrame({"set": g // n_groups, "g": g, "x": rng.normal(size=len(g)), "arm": g % 2})
        eta = 0.3 * frame.x + rng.normal(size=g.max() + 1)[g] + rng.normal(0, 0.5, g.max() + 1)[g] * frame.x
        return frame.assign(y=rng.normal(eta), flag=rng.logistic(size=len(g)) < eta)

    for name, model, formula, frame, options in [
        ("linear, 18 groups of 10", LINE, "y ~ x + arm + (x | g)", rows(18, 10), {}),
        ("the same by REML", LINE, "y ~ x + arm + (x | g)", rows(18, 10), {"reml": True}),
        ("linear, 2,000 groups of 10", LINE, "y ~ x + arm + (x | g)", rows(2000, 10), {}),
        ("binary, 18 groups of 20", lhx.Logistic(), "flag ~ x + arm + (1 | g)", rows(18, 20), {}),
        ("binary, 500 groups of 20", lhx.Logistic(), "flag ~ x + arm + (1 | g)", rows(500, 20), {}),
        ("1,000 linear fits of 18 groups", LINE, "y ~ x + arm + (1 | g)", rows(18, 10, 1000), {"by": "set"}),
    ]:
        first, warm, seconds = _share_of_adjusting(lambda: lhx.fit_frame(model, formula, frame, **options))
        met &= warm <= 1 / 3
        print(
            f"  {name}: {first:.0%} at first, {warm:.0%} warm ({seconds:.3g} s): {'met' if warm <= 1 / 3 else 'MISSED'}"
        )
    return met
