"""A maximum on a bound is settled in the first pass, and what only looks like one is not."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import gammaln
from jax.scipy.stats import norm, poisson
from scipy import optimize, stats

import likelihax as lhx
from tests.cases import close, quietly, status

POSITIVE = {"constraints": lhx.positive()}
ERRORS = np.linspace(0.5, 2, 15)


@pytest.fixture
def first_pass_only(monkeypatch):
    for module in ("run.fit", "pipeline.passes"):
        monkeypatch.setattr(f"likelihax.engine.{module}.second_pass", lambda *_: pytest.fail("The second pass ran."))


def on_and_off(p, counts):
    return poisson.logpmf(counts, jnp.array([p["signal"] + p["background"], 2 * p["background"]]))


@pytest.mark.parametrize("batch_size", [None, 16], ids=["one at a time", "in blocks"])
def test_counting_experiments_end_at_their_closed_form(batch_size, first_pass_only, optimised):
    on, off = (counts := 1.0 + np.random.default_rng(0).poisson([3, 7], (600, 2))).T
    fits = lhx.fit_batch(on_and_off, {"signal": 3.0, "background": 2.0}, counts, batch_size=batch_size, **POSITIVE)
    absent = on <= off / 2
    assert 200 < absent.sum() < 400 and (on == off / 2).any()
    assert fits.status_name.tolist() == np.where(absent, "AT_BOUND", "CONVERGED").tolist()
    assert fits.flagged["signal"].tolist() == absent.tolist() and not fits.flagged["background"].any()
    close(fits.params["signal"], np.maximum(on - off / 2, 0))
    close(fits.params["background"], np.where(absent, (on + off) / 3, off / 2))
    close(fits.stderr["background"], np.where(absent, np.sqrt(on + off) / 3, np.sqrt(off) / 2))
    close(fits.stderr["signal"], np.where(absent, np.nan, np.sqrt(on + off / 4)), 1e-5, equal_nan=True)


def between_studies(p, y):
    return norm.logpdf(y, p["mean"], jnp.sqrt(p["sd"] ** 2 + ERRORS**2))


@pytest.mark.parametrize("method", ["newton", "lbfgs"])
def test_a_deviation_whose_slope_at_0_is_0(method, first_pass_only):
    y, weights = np.random.default_rng(1).normal(size=15) * ERRORS / 2, ERRORS**-2
    fit = lhx.fit(between_studies, {"mean": 0.0, "sd": 1.0}, y, constraints={"sd": lhx.positive()}, method=method)
    assert status(fit) == "AT_BOUND"
    close([fit.params["mean"], fit.params["sd"]], [np.average(y, weights=weights), 0])
    close(fit.stderr["mean"], weights.sum() ** -0.5)


def test_several_coefficients_at_0_are_those_of_nonnegative_least_squares():
    x, y = np.random.default_rng(2).random((30, 4)), np.random.default_rng(3).normal(0.5, size=(100, 30))
    fits = lhx.fit_batch(lambda coef, y: norm.logpdf(y, x @ coef), np.ones(4), y, **POSITIVE)
    expected = np.array([optimize.nnls(x, row)[0] for row in y])
    close(fits.params, expected, 1e-8)
    assert (fits.flagged == (expected == 0)).all() and (fits.flagged.sum(axis=1) > 1).any()


def test_one_rare_event_keeps_a_rate_off_its_bound():
    def loglik(rate, share):
        return share * jnp.log(rate) - rate

    for share in (1e-7, 1e-9):
        fit = lhx.fit(loglik, 1.0, share, **POSITIVE)
        assert status(fit) == "CONVERGED" and fit.params == pytest.approx(share)


def test_an_empty_components_mean_is_not_identified():
    def loglik(p, x):
        return -p["share"] * (1 + (x - p["mean"]) ** 2)

    with quietly():
        fit = lhx.fit(loglik, {"share": 0.5, "mean": 0.0}, [1.0, 2], constraints={"share": lhx.interval(0, 1)})
    assert status(fit) == "SINGULAR" and fit.flagged["mean"]


def cancelling(p, y):
    size, mean = 1 / p["dispersion"], p["mean"]
    binomial = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    return binomial + size * jnp.log(size / (size + mean)) + y * jnp.log(mean / (size + mean))


def test_a_formulas_noise_near_the_bound_is_no_maximum():
    y = np.random.default_rng(0).poisson(4, (300, 30)).astype(float)
    fits = lhx.fit_batch(cancelling, {"mean": 1.0, "dispersion": 1.0}, y, **POSITIVE)
    assert fits.status_name.tolist() == np.where(y.var(axis=1) <= y.mean(axis=1), "AT_BOUND", "CONVERGED").tolist()


def counts_in_groups():
    rng, group = np.random.default_rng(2), np.repeat(np.arange(15), 8)
    x = rng.normal(size=120)
    return pd.DataFrame({"g": group, "x": x, "y": rng.poisson(np.exp(1 + 0.3 * x + rng.normal(0, 0.5, 15)[group]))})


def test_a_mixed_negative_binomial_without_overdispersion_is_the_poisson_fit(first_pass_only):
    found, simpler = (
        lhx.fit_frame(lhx.GLM(family), "y ~ x + (1 | g)", counts_in_groups())
        for family in ("negative_binomial", "poisson")
    )
    assert status(found.result) == "AT_BOUND"
    close(found.result.params.coef, 0.24639, 1e-4)  # glmmTMB's
    close([found.result.loglik, *found.result.stderr.coef], [simpler.result.loglik, *simpler.result.stderr.coef])
    close(found.drop1().pvalue, simpler.drop1().pvalue)
    close(
        *([interval.low, interval.high] for interval in (found.profile("intercept"), simpler.profile("intercept"))),
        2e-3,
    )


EVEN = np.random.default_rng(0).binomial(8, 0.4, 300)
FLAT = np.random.default_rng(0).random(300)


@pytest.mark.parametrize(
    ("family", "y", "name", "end", "logpdf"),
    [
        ("negative_binomial", EVEN, "dispersion", 0, lambda at, m: stats.nbinom.logpmf(EVEN, 1 / at, 1 / (1 + at * m))),
        ("student_t", FLAT, "df", 1, lambda at, m, s=1: stats.t.logpdf(FLAT, at, m, abs(s))),
    ],
    ids=["dispersion", "df"],
)
def test_a_profile_from_the_end_of_a_link(family, y, name, end, logpdf):
    fitted = lhx.fit_frame(lhx.Regression(family), "y ~ 1", pd.DataFrame({"y": y}))
    interval = fitted.profile(f"{name}.intercept")
    limits = [interval.low, interval.high]
    assert limits[end] == (np.inf if end else -np.inf)
    at, start = np.exp(limits[1 - end]), [y.mean(), y.std()][: 1 + end]
    best = optimize.minimize(lambda p: -logpdf(at, *p).sum(), start, method="Nelder-Mead", tol=1e-9)
    close(2 * (fitted.result.loglik + best.fun), stats.chi2.ppf(0.95, 1), 1e-5)


def test_a_profile_from_infinitely_many_degrees_of_freedom_has_a_finite_lower_limit():
    model = lhx.NaiveBayes("student_t")
    data = FLAT, np.zeros(300, int)
    fit = lhx.fit(model, None, data)
    interval = lhx.profile(model, fit, data, "density.df[0,0]")
    regression = lhx.fit_frame(lhx.Regression("student_t"), "y ~ 1", pd.DataFrame({"y": FLAT}))
    close(np.log([interval.low, interval.high]), [regression.profile("df.intercept").low, np.inf], 1e-5)


def test_a_profile_beside_a_formula_that_cancels_on_its_bound():
    fit = lhx.fit(cancelling, {"mean": 1.0, "dispersion": 1.0}, EVEN.astype(float), **POSITIVE)
    found, model = lhx.profile(cancelling, fit, EVEN.astype(float), "mean"), lhx.Poisson()
    expected = lhx.profile(model, lhx.fit(model, None, EVEN), EVEN, "rate[0]")
    close([found.low, found.high], [expected.low, expected.high], 1e-4)


def test_profiles_of_a_covariance_factor_on_its_bound():
    """With the intercepts' deviation at 0, both entries of the second row are the slopes' deviation."""
    rng, group = np.random.default_rng(0), np.arange(300) // 10
    x, noise = rng.normal(size=(2, 300))
    frame = pd.DataFrame({"g": group, "x": x, "y": x + noise - (np.bincount(group, noise) / 10)[group]})
    fitted = lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x + (x | g)", frame)
    below, diagonal = (fitted.profile(f"random[root({pair} | g)]") for pair in ("Intercept, x", "x, x"))
    slopes = lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x + (0 + x | g)", frame).profile("random[sd(x | g)]")
    assert status(fitted.result) == "AT_BOUND" and diagonal.low == 0
    close([-below.low, below.high, diagonal.high], [slopes.high] * 3, 0, 0.05)
