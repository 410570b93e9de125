"""Ordinary work beside the headline cases, where a user of another tool would not expect to wait.

Each figure is the median of three runs. A first call has a new process for each run.
"""

import warnings

import numpy as np
import pandas as pd

import likelihax as lhx
from benchmarks.mixed import clustered
from benchmarks.timing import agree, check, in_new_processes, in_r, once, warm

RUNS = 3
MAXIMAL = "y ~ a*b + (a*b | subject) + (a*b | item)"
GRAVITY = "flow ~ treaty | origin:year + destination:year + pair"


def crossed_experiment():
    """32 subjects who each see 24 items, in a Latin square of two factors. Every effect varies with both."""
    rng = np.random.default_rng(0)
    subject, item = np.divmod(np.arange(32 * 24), 24)
    a, b = (digit - 0.5 for digit in np.divmod((subject + item) % 4, 2))
    design = np.column_stack([np.ones(len(a)), a, b, a * b])
    by_subject, by_item = (rng.normal(size=(count, 4)) * [0.8, 0.4, 0.4, 0.3] for count in (32, 24))
    mean = np.sum(design * ([5, 0.4, 0.2, 0.1] + by_subject[subject] + by_item[item]), axis=1)
    return pd.DataFrame({"subject": subject, "item": item, "a": a, "b": b, "y": rng.normal(mean)})


def _first_maximal_fit():
    """The seconds of the fit with its summary, its log-likelihood, and the seconds of a profile for each formula."""
    import formulaic  # noqa: F401

    frame, figures = crossed_experiment(), []
    for formula in (MAXIMAL, MAXIMAL.replace("|", "||")):
        fit = once(lambda: ((fitted := lhx.fit_frame(lhx.GLM("gaussian"), formula, frame)), fitted.summary())[:1])
        fitted = fit.value[0]
        profile = once(lambda: np.isfinite(fitted.profile("a").low))
        assert fitted.result.converged and profile.value
        figures += [fit.seconds, float(fitted.loglik), profile.seconds]
    return figures


def maximal_model():
    """Every random slope of a two-by-two experiment, for subjects crossed with items: 768 rows, 20 covariances"""
    from benchmarks import mixed

    fit, loglik, profile, plain_fit, _, plain_profile = np.median(in_new_processes(_first_maximal_fit, rounds=RUNS), 0)[
        0
    ]
    runs = pd.concat([in_r(mixed.__file__, crossed_experiment(), "lme4", "gaussian", MAXIMAL) for _ in range(RUNS)])
    print(
        f"  ours: {fit:.2f} s on the first call, and {profile:.2f} s for a profile; lmer {runs.seconds.median():.2f} s"
    )
    print(f"  without correlations: {plain_fit:.2f} s, and {plain_profile:.2f} s for a profile")
    met = agree("by how much lmer's log-likelihood is higher", runs.loglik.max() - loglik, 1e-3)
    met &= check("the first call, over lmer's time", fit / runs.seconds.median(), at_most=2)
    met &= check("a profile, over the fit", profile / fit, at_most=8)
    return check("the same without correlations", plain_profile / plain_fit, at_most=8) and met


def trade_flows():
    """Ten years of flows between 60 countries, of which a third of the pairs sign a treaty in some year."""
    rng = np.random.default_rng(0)
    origin, destination, year = np.indices((60, 60, 10)).reshape(3, -1)
    exports, imports, ties = rng.normal(size=(60, 10)), rng.normal(size=(60, 10)), rng.normal(size=(60, 60))
    treaty = year >= rng.integers(30, size=(60, 60))[origin, destination]
    mean = np.exp(2 + 0.3 * treaty + exports[origin, year] + imports[destination, year] + ties[origin, destination])
    columns = {"origin": origin, "destination": destination, "year": year, "pair": 60 * origin + destination}
    return pd.DataFrame({"flow": rng.gamma(2, mean / 2), "treaty": treaty * 1.0, **columns})[origin != destination]


def gravity():
    """Poisson trade flows with three absorbed factors and clustered errors, 35,400 rows"""
    import pyfixest

    frame = trade_flows()

    def ours():
        fitted = lhx.fit_frame(lhx.GLM("poisson"), GRAVITY, frame).with_errors("HC0", clusters="pair")
        return np.hstack([fitted.result.params.coef, fitted.result.stderr.coef])

    def theirs():
        """Without the factor in n − k, since pyfixest does not count the levels by their rank."""
        options = {"vcov": {"CRV1": "pair"}, "ssc": pyfixest.ssc(k_adj=False)}
        fitted = pyfixest.fepois(GRAVITY.replace(":", "^"), frame, **options)
        return np.hstack([fitted.coef(), fitted.se()])

    with warnings.catch_warnings(action="ignore"):
        timed, peer = warm(ours, RUNS), warm(theirs, RUNS)
    for name, run in {"likelihax": timed, "pyfixest": peer}.items():
        print(f"  {name}: {run.seconds:.3f} s warm, and {run.seconds + run.compile_seconds:.2f} s on the first call")
    met = agree("largest difference, in standard errors", np.abs(timed.value - peer.value).max() / timed.value[1], 1e-3)
    return check("our time over pyfixest's, warm", timed.seconds / peer.seconds, at_most=1.5) and met


def _mixed_by(sizes):
    """The seconds of the first call and of a warm one. Each set's rows are in clusters of five."""
    frame = clustered("gaussian", np.arange(sum(sizes)) // 5).assign(set=np.repeat(np.arange(len(sizes)), sizes))
    timed = warm(lambda: lhx.fit_frame(lhx.GLM("gaussian"), "y ~ a + (1 | g)", frame, by="set").result.check(), 1)
    return [timed.seconds + timed.compile_seconds, timed.seconds]


def _equal_sets():
    return _mixed_by([100] * 300)


def _unequal_sets():
    return _mixed_by([50] * 300 + [15_000])


def unequal_mixed_groups():
    """Mixed fits by= on 30,000 rows: 300 equal groups, and then 300 small ones and one that holds half the rows"""
    equal, unequal = np.median(in_new_processes(_equal_sets, _unequal_sets, rounds=RUNS), axis=0)
    print(f"  equal: {equal[0]:.2f} s at first, {equal[1]:.3f} s warm; unequal: {unequal[0]:.2f} s, {unequal[1]:.3f} s")
    met = check("times as long, on the first call", unequal[0] / equal[0], at_most=3)
    return check("times as long, warm", unequal[1] / equal[1], at_most=3) and met


def _first_resamples():
    """The seconds of a fit and of 100 resamples of its groups, for each of two families."""
    import formulaic  # noqa: F401

    figures = []
    for family in ("gaussian", "binomial"):
        frame = clustered(family, np.arange(600) // 20)
        fit = once(lambda: [lhx.fit_frame(lhx.GLM(family), "y ~ a + b + c + (1 | g)", frame)])
        figures += [fit.seconds, once(lambda: fit.value[0].bootstrap(0, 100).params).seconds]
    return figures


def mixed_bootstrap():
    """100 resamples of a mixed fit of 600 rows in 30 groups, over that fit, both on the first call"""
    figures, met = np.median(in_new_processes(_first_resamples, rounds=RUNS), axis=0).reshape(2, 2), True
    for family, (fit, resamples) in zip(("Gaussian", "binomial"), figures, strict=True):
        met &= check(f"{family}: {resamples:.2f} s over {fit:.3f} s", resamples / fit, at_most=60)
    return met


def _first_wide_questions():
    """The seconds of each fit, followed by those of its questions."""
    import formulaic  # noqa: F401

    rng, n_rows = np.random.default_rng(0), 20_000
    frame = pd.DataFrame({"a": rng.normal(size=n_rows), "b": rng.normal(size=n_rows)})
    frame["firm"] = pd.Categorical(rng.integers(1000, size=n_rows))
    frame["score"] = pd.qcut(frame.a / 2 + rng.logistic(size=n_rows), 200, labels=False)
    frame["y"] = rng.poisson(np.exp(1 + frame.a / 3 + rng.normal(0, 0.3, 1000)[frame.firm.cat.codes]))
    ordinal = once(lambda: [lhx.fit_frame(lhx.Ordinal(), "score ~ a + b", frame)])
    wide = once(lambda: [lhx.fit_frame(lhx.GLM("poisson"), "y ~ a + b + firm", frame)])
    questions = ordinal.value[0].predictions, ordinal.value[0].effects, wide.value[0].predictions
    predictions, effects, wide_predictions = (once(question).seconds for question in questions)
    return [ordinal.seconds, predictions, effects, wide.seconds, wide_predictions]


def wide_questions():
    """Predictions and effects on all 20,000 rows, of an Ordinal with 200 levels and under a factor of 1,000"""
    runs = in_new_processes(_first_wide_questions, rounds=RUNS)
    ordinal, predictions, effects, wide, wide_predictions = np.median(runs, axis=0)[0]
    print(f"  the Ordinal fit takes {ordinal:.2f} s, and the wide one {wide:.2f} s")
    met = check("the Ordinal's predictions, over its fit", predictions / ordinal, at_most=1)
    met &= check("its effects", effects / ordinal, at_most=1)
    return check("predictions under the wide factor, over its fit", wide_predictions / wide, at_most=1) and met
