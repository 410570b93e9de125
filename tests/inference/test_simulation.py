"""Tests, limits and studies by simulation, against Feldman and Cousins' tables and exact distributions."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from scipy import stats

import likelihax as lhx
from likelihax.inference import toys
from tests.cases import close, compilations, flat, quietly


def unit(p, x):
    return norm.logpdf(x, p["mean"])


def draw_one(p, key):
    return p["mean"] + jax.random.normal(key)


def limits_at(seen, **options):
    result = lhx.fit(unit, {"mean": 1.0}, seen, constraints=lhx.positive())
    return lhx.neyman_interval(unit, result, seen, "mean", jax.random.key(0), simulate=draw_one, **options)


@pytest.mark.parametrize(
    ("seen", "kind", "level", "low", "high"),
    [
        (-1.0, "unified", 0.9, 0, 0.81),
        (0.5, "unified", 0.9, 0, 2.14),
        (2.0, "unified", 0.9, 0.58, 3.64),
        (0.0, "cls", 0.95, 0, 1.96),
        (-1.0, "cls", 0.95, 0, 1.41),
    ],
)
def test_the_limits_of_a_mean_that_cannot_be_negative(seen, kind, level, low, high):
    found = limits_at(seen, kind=kind, level=level, n=8000)
    assert abs(found.low - low) <= 3 * found.low_stderr < 0.08 and abs(found.high - high) < 3 * found.high_stderr < 0.15
    assert not found.n_failed and f"{100 * level:g}%" in str(found) and found.to_frame().high[0] == found.high
    assert found.plot().get_xlabel() == "mean"
    plt.close("all")


def test_a_limit_varies_between_keys_by_its_error_and_compiles_once():
    result = lhx.fit(unit, {"mean": 1.0}, 3.0, constraints=lhx.positive())

    def interval(key):
        return lhx.neyman_interval(unit, result, 3.0, "mean", key, simulate=draw_one, n=200)

    interval(0)
    with compilations() as compiled:
        found = np.array([(one.high, one.high_stderr) for one in map(interval, range(30))])
    assert not compiled and 0.7 < found[:, 0].std() / found[:, 1].mean() < 1.4


def normal(p, x):
    return norm.logpdf(x, p["mean"], p["sd"])


def draw_five(p, key):
    return p["mean"] + p["sd"] * jax.random.normal(key, (5,))


X, SPREAD = np.array([0.3, 2.5, 1.1, 1.9, -0.4]), {"sd": lhx.positive()}


@pytest.fixture(scope="module")
def result():
    return lhx.fit(normal, {"mean": 0, "sd": 1}, X, constraints=SPREAD)


def test_on_five_rows_the_test_is_students_whatever_the_blocks(result, monkeypatch):
    test = lhx.bootstrap_test(normal, result, X, {"mean": 0.0}, 0, simulate=draw_five, n=4000)
    close(test.statistic, 5 * np.log(np.mean(X**2) / X.var()))
    assert abs(test.pvalue - stats.ttest_1samp(X, 0).pvalue) < 3 * test.stderr < 0.02
    assert "mean = 0.0" in str(test) and test.to_frame().n[0] == 4000 and test.plot().get_yscale() == "log"
    monkeypatch.setattr(toys, "_MOST_IN_A_BLOCK", 1500)
    close(lhx.bootstrap_test(normal, result, X, {"mean": 0}, 0, simulate=draw_five, n=4000).simulated, test.simulated)
    plt.close("all")


def test_failed_fits_are_counted_for_the_null(result):
    def sometimes(p, key):
        return jnp.where((x := draw_five(p, key))[0] > p["mean"] + p["sd"], np.nan, x)

    with pytest.warns(lhx.FitWarning, match="of 200 simulated sets failed"):
        test = lhx.bootstrap_test(normal, result, X, {"mean": -50.0}, 0, simulate=sometimes, n=200)
    assert 15 < test.n_failed < 50 and test.pvalue == (1 + test.n_failed) / 201 and "failed" in str(test)


def test_a_study_finds_the_bias_and_the_coverage_of_five_rows():
    study = lhx.calibrate(normal, {"mean": 1, "sd": 2}, draw_five, 0, 4000, constraints=SPREAD)
    table, z = study.to_frame().set_index("name"), stats.norm.ppf(0.975)
    assert list(table) == ["truth", "bias", "spread", "stderr", "coverage", "profile_coverage", "failed"]
    mean_sd, t = 2 * stats.chi(4).mean() / 5**0.5, np.array([z * 0.8**0.5, np.sqrt(4 * np.expm1(z**2 / 5))])
    close(table.loc["mean"], [1, 0, 2 / 5**0.5, mean_sd / 5**0.5, *(2 * stats.t(4).cdf(t) - 1), 0], 0.03)
    close(table.bias["sd"], mean_sd - 2, 0.03)
    estimates = study.fits.params["sd"] / 2
    close(table.profile_coverage["sd"], np.mean(5 * (estimates**2 - 1 - 2 * np.log(estimates)) < z**2), 3e-4)
    assert len(study.plot().patches) == 2 and "4,000" in str(study)
    plt.close("all")

    def variance(p):
        return p["sd"] ** 2

    of = lhx.calibrate(normal, {"mean": 1, "sd": 2}, draw_five, 0, 4000, variance, constraints=SPREAD).to_frame()
    assert of.name[0] == "variance" and of.truth[0] == 4
    close([of.bias[0], of.profile_coverage[0]], [np.mean(4 * estimates**2) - 4, table.profile_coverage["sd"]], 3e-4)


def test_a_truth_may_lie_on_a_bound():
    table = lhx.calibrate(unit, {"mean": 0}, draw_one, 0, 4000, constraints=lhx.positive()).to_frame()
    close(table.loc[0, ["bias", "profile_coverage", "failed"]].astype(float), [stats.norm.pdf(0), 0.975, 0], 0.02)


def built_in_cases():
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(300, 1)), rng.integers(2, size=300)
    gaps = np.where(rng.random((300, 2)) < 0.3, np.nan, rng.normal(labels[:, None], 1, (300, 2)))
    grades, apart = np.digitize(x[:, 0] + rng.logistic(size=300), [-1, 1]), x + 6 * labels[:, None]
    return {
        "binomial": (lhx.GLM("binomial"), (x, (rng.binomial(9, 0.3, 300), np.full(300, 9)), x[:, 0] / 5)),
        "two predictors": (lhx.Regression("gaussian"), ({"mean": x, "sd": x}, rng.normal(size=300))),
        "ordinal": (lhx.Ordinal(), (x, grades)),
        "softmax": (lhx.Softmax(reference=0), (x, grades)),
        "missing cells": (lhx.NaiveBayes(lhx.Gaussian(missing=True)), (gaps, labels)),
        "totals": (lhx.Columns([([0, 1, 2], lhx.Multinomial())]), rng.poisson([1, 2, 5], (300, 3))),
        "mixture": (lhx.Mixture(lhx.Gaussian(), 2), apart),
        "hmm": (lhx.HMM(lhx.Gaussian(), 2), lhx.sequences(list(apart.reshape(60, 5)))),
    }


@pytest.mark.parametrize("name", built_in_cases())
def test_a_built_in_model_simulates_data_that_have_its_errors(name):
    model, data = built_in_cases()[name]
    result = lhx.fit(model, None, data)
    resamples = (
        lhx.bootstrap(model, result, data, 0, 200, simulate=True).to_frame().groupby("name", sort=False).estimate
    )
    table = result.to_frame().set_index("name").query("stderr > 0")
    assert np.all(np.abs(resamples.mean() - table.estimate).dropna() < table.stderr / 2)
    close(resamples.std()[table.index], table.stderr, 0, 0.25)


@pytest.mark.parametrize("formula", ["y ~ x + (1 | g)", "y ~ x | g"])
def test_a_formula_simulates_new_effects_or_keeps_absorbed_ones(formula):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": np.arange(200) // 5, "x": rng.normal(size=200)})
    frame["y"] = rng.normal(frame.x + rng.normal(0, 2, 40)[frame.g])
    fitted = lhx.fit_frame(lhx.GLM("gaussian"), formula, frame)
    resamples = fitted.bootstrap(0, 30, simulate=True)
    spread = flat(jax.tree.map(lambda leaf: leaf.std(axis=0), resamples.params))
    close(spread, flat(fitted.with_errors("observed").result.stderr), 0, 0.4)


def test_what_cannot_be_simulated_is_refused(result):
    def test(null=None, simulate=draw_five):
        return lambda: lhx.bootstrap_test(normal, result, X, null or {"mean": 0}, 0, simulate=simulate, n=20)

    def resample(model, data, **options):
        return lambda: lhx.bootstrap(model, lhx.fit(model, None, data, **options), data, 0, simulate=True, **options)

    for call, message in [
        (test(simulate=True), "no sampler of its own"),
        (test(simulate=draw_one), r"shapes \(5,\), not \(\)"),
        (test(simulate=lambda p, key: X), "fixed data"),
        (test({"sd": -1}), "range is 0 to inf"),
        (test({"sd": 0}), "may be impossible"),
        (lambda: lhx.neyman_interval(normal, result, X, "mean", 0, simulate=draw_five, kind="cls"), "lower bound"),
        (lambda: lhx.neyman_interval(normal, result, X, "mean", 0, simulate=draw_five, level=0.999), "too few"),
        (resample(lhx.Gaussian(), X, weights=[1, 2, 1, 1, 1]), "Repeat the rows"),
        (resample(lhx.GLM("poisson"), (X, X**2)), "quasi-likelihood"),
        (resample(lhx.Regression("weibull"), (X[:, None][:, :0], lhx.censored(X**2, X < 2))), "censored"),
    ]:
        with pytest.raises(ValueError, match=message), quietly():
            call()
