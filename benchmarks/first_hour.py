"""A notebook's first hour: each step once, in a new process, with no persistent cache and with the imports left out."""

import json
import subprocess
import sys
import time
import warnings

import numpy as np

PROCESSES = 5
N_ROWS, N_RESAMPLES, N_FITS, SIZES, N_SPLITS = 400, 200, 500, (40, 100, 250), 20
SMALL, LARGE, COUNTS = "sick ~ age + dose", "sick ~ age + dose + weight + site", "visits ~ age + dose + site"
START = {"shape": 1.0, "scale": 1.0}
# How far our answers may lie from the peers', relative to the largest entry. Their searches stop sooner than ours.
LIMITS = {"its profile": 2e-3, "200 resamples": 0.2, "a batch of 500": 5e-3, "a hand-written Weibull": 2e-3}
LIMIT = 1e-4


class Data:
    def __init__(self):
        import pandas

        from likelihax.comparison.splits import make_splits

        rng = np.random.default_rng(0)
        age, dose, weight = rng.normal(50, 12, N_ROWS), rng.uniform(0, 4, N_ROWS), rng.normal(75, 10, N_ROWS)
        site = rng.choice(["north", "south", "west"], N_ROWS)
        risk = (age - 50) / 15 - 0.4 * (dose - 2) + 0.5 * (site == "west")
        sick, visits = (rng.logistic(size=N_ROWS) < risk).astype(int), rng.poisson(rng.gamma(2, np.exp(risk / 2)))
        self.frame = pandas.DataFrame(dict(age=age, dose=dose, weight=weight, site=site, sick=sick, visits=visits))
        self.X, self.y = np.column_stack([age, dose, weight, visits]), sick
        self.times, self.many_times = 3 * rng.weibull(1.5, 300), 3 * rng.weibull(1.5, (N_FITS, 200))
        self.steps = (rng.normal(size=N_ROWS) + 3 * (np.cumsum(rng.random(N_ROWS) < 0.05) % 2))[:, None]
        self.splits = make_splits(sick, SIZES, N_SPLITS, 0)  # as `compare` draws them


def weibull(xp, shape, scale, times):
    log_ratio = xp.log(times / scale)
    return xp.log(shape / scale) + (shape - 1) * log_ratio - xp.exp(shape * log_ratio)


def _start_jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()
    return jax


def ours(data):
    import formulaic  # noqa: F401

    import likelihax as lhx

    jax, frame = _start_jax(), data.frame
    yield

    def estimates(fitted):
        str(fitted.summary())
        return [fitted.result.loglik, *np.sort(np.sqrt(np.diag(fitted.result.cov)))]

    small = lhx.fit_frame(lhx.Logistic(), SMALL, frame)
    yield "a logistic formula and its summary", estimates(small)
    large = lhx.fit_frame(lhx.Logistic(), LARGE, frame)
    yield "more terms", estimates(large)
    yield "a likelihood-ratio test", lhx.lr_test(small.result, large.result).pvalue
    yield "a subset", estimates(lhx.fit_frame(lhx.Logistic(), LARGE, frame[frame.age > 45]))
    yield "predictions", large.predict_proba(frame.head(50))[:, 1]
    yield "robust errors", np.sort(np.diag(lhx.sandwich(large.model, large.result, large.data(frame)[0]).cov))
    yield "a Poisson formula", estimates(lhx.fit_frame(lhx.GLM("poisson"), COUNTS, frame))
    yield "a negative binomial formula", estimates(lhx.fit_frame(lhx.GLM("negative_binomial"), COUNTS, frame))[0]

    def loglik(p, times):
        return weibull(jax.numpy, p["shape"], p["scale"], times)

    result = lhx.fit(loglik, START, data.times, constraints=lhx.positive())
    yield "a hand-written Weibull", [tree[name] for tree in (result.params, result.stderr) for name in START]
    interval = lhx.profile(loglik, result, data.times, "shape")
    yield "its profile", [interval.low, interval.high]
    yield "200 resamples", np.std(np.asarray(lhx.bootstrap(loglik, result, data.times, 0, N_RESAMPLES).params["shape"]))
    yield "a batch of 500", lhx.fit_batch(loglik, START, data.many_times, constraints=lhx.positive()).params["shape"]

    for name, model in (("tied GDA", lhx.GDA("tied")), ("Gaussian naive Bayes", lhx.NaiveBayes(lhx.Gaussian()))):
        yield f"{name}, with predictions", model.predict_proba(lhx.fit(model, None, (data.X, data.y)).params, data.X)
    yield "a mixture", lhx.fit(lhx.Mixture(lhx.Gaussian(), 2), None, data.steps).loglik
    yield "an HMM", lhx.fit(lhx.HMM(lhx.Gaussian(), 2), None, lhx.sequences([data.steps])).loglik
    models = {"logistic": lhx.Logistic(), "naive Bayes": lhx.NaiveBayes(lhx.Gaussian())}
    table = lhx.compare(data.X, data.y, models, train_sizes=SIZES, splits=N_SPLITS).to_frame()
    yield "compare", table.groupby(["model", "train_size"]).log_loss.mean()


def peers(data):
    import statsmodels.formula.api as smf
    from hmmlearn.hmm import GaussianHMM
    from iminuit import Minuit
    from scipy.stats import chi2
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.linear_model import LogisticRegression
    from sklearn.mixture import GaussianMixture
    from sklearn.naive_bayes import GaussianNB

    frame, X, y = data.frame, data.X, data.y
    yield

    def estimates(fitted):
        str(fitted.summary())
        return [fitted.llf, *np.sort(fitted.bse)]

    small = smf.logit(SMALL, frame).fit(disp=0)
    yield "a logistic formula and its summary", estimates(small)
    large = smf.logit(LARGE, frame).fit(disp=0)
    yield "more terms", estimates(large)
    yield "a likelihood-ratio test", chi2.sf(2 * (large.llf - small.llf), large.df_model - small.df_model)
    yield "a subset", estimates(smf.logit(LARGE, frame[frame.age > 45]).fit(disp=0))
    yield "predictions", large.predict(frame.head(50))
    yield "robust errors", np.sort(np.diag(large.model.fit(large.params, disp=0, cov_type="HC0").cov_params()))
    yield "a Poisson formula", estimates(smf.poisson(COUNTS, frame).fit(disp=0))
    yield "a negative binomial formula", estimates(smf.negativebinomial(COUNTS, frame).fit(disp=0, maxiter=200))[0]

    def minimised(times, start):
        minuit = Minuit(lambda shape, scale: -weibull(np, shape, scale, times).sum(), *start)
        minuit.errordef, minuit.limits = 0.5, (1e-9, None)
        return minuit.migrad()

    minuit = minimised(data.times, START.values()).hesse()
    best = list(minuit.values)
    yield "a hand-written Weibull", [*best, *minuit.errors]
    errors = minuit.minos("shape", cl=0.95).merrors["shape"]
    yield "its profile", [best[0] + errors.lower, best[0] + errors.upper]
    resamples = np.random.default_rng(0).choice(data.times, (N_RESAMPLES, len(data.times)))
    yield "200 resamples", np.std([minimised(times, best).values[0] for times in resamples])
    yield "a batch of 500", [minimised(times, START.values()).values[0] for times in data.many_times]

    yield "tied GDA, with predictions", LinearDiscriminantAnalysis("lsqr").fit(X, y).predict_proba(X)
    yield "Gaussian naive Bayes, with predictions", GaussianNB().fit(X, y).predict_proba(X)
    yield "a mixture", GaussianMixture(2, tol=1e-6, random_state=0).fit(data.steps).score(data.steps) * N_ROWS
    yield "an HMM", GaussianHMM(2, n_iter=200, random_state=1).fit(data.steps).score(data.steps)

    def log_loss(model, train, test):
        return -model.fit(X[train], y[train]).predict_log_proba(X[test])[np.arange(len(test)), y[test]].mean()

    models = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-8), GaussianNB()
    splits = list(zip(data.splits.train, map(np.flatnonzero, data.splits.test), strict=True))
    losses = [[log_loss(model, a[:size], b) for a, b in splits] for model in models for size in SIZES]
    yield "compare", np.mean(losses, axis=1)


def checking(data):
    import optax  # noqa: F401
    import scipy.linalg
    import scipy.special  # noqa: F401

    import likelihax as lhx

    _start_jax()
    yield
    yield "check_mle", bool(lhx.check_mle(lhx.GDA("tied"), (data.X, data.y)))


def _timed(steps):
    next(steps)
    record, started = {}, time.perf_counter()
    for name, answer in steps:
        answer = np.asarray(answer, float).ravel().tolist()
        record[name], started = (time.perf_counter() - started, answer), time.perf_counter()
    return record


def _in_a_new_process(hour):
    command = [sys.executable, "-m", __spec__.name, hour.__name__]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def first_hour():
    """A notebook's first hour on a few hundred rows, beside statsmodels, scikit-learn, iminuit and hmmlearn"""
    from benchmarks.timing import check

    rounds = [[_in_a_new_process(hour) for hour in (ours, peers, checking)] for _ in range(PROCESSES)]
    own, theirs, checked = (
        {name: np.median([run[name][0] for run in runs]) for name in runs[0]} for runs in zip(*rounds, strict=True)
    )
    met, hour = all(run[2]["check_mle"][1] == [1] for run in rounds), sum(theirs.values())
    for name in own:
        answer, expected = (np.array(run[name][1]) for run in rounds[0][:2])
        gap, limit = np.abs(answer - expected).max() / np.abs(expected).max(), LIMITS.get(name, LIMIT)
        met &= gap <= limit
        agreement = f"{gap:.0e} apart{'' if gap <= limit else f' (at most {limit:g}: MISSED)'}"
        print(f"  {name:40} {own[name]:6.3f} s, the peer {theirs[name]:6.3f} s, {agreement}")
    print(f"  {'the whole hour':40} {sum(own.values()):6.3f} s, the peers {hour:5.3f} s")
    met &= check("the whole hour, over the peers'", sum(own.values()) / hour, at_most=2)
    met &= check("the slowest step, over the peers' whole hour", max(own.values()) / hour, at_most=2)
    return met & check("check_mle of tied GDA, over the same", checked["check_mle"] / hour, at_most=2)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(_timed(globals()[sys.argv[1]](Data()))))
