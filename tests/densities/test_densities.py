import jax
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats

import likelihax as lhx
from likelihax.support.numerics import special
from tests.cases import G4, close, flat, status
from tests.models.test_contract import COUNTS, LABELS, MIXED, PARTS, POSITIVE, REAL

GAPS = np.random.default_rng(3).random(MIXED.shape) < 0.2


def test_the_fits_are_scipys():
    close(lhx.fit(lhx.Poisson(), None, COUNTS).loglik, scipy.stats.poisson.logpmf(COUNTS, COUNTS.mean(axis=0)).sum())
    close(
        lhx.fit(lhx.Exponential(), None, POSITIVE).loglik, scipy.stats.expon.logpdf(POSITIVE, 0, POSITIVE.mean(0)).sum()
    )
    x = np.random.default_rng(0).gamma([0.05, 1, 30, 1e5], [1e-9, 1, 1e9, 1], size=(200, 4))
    shape, _, scale = np.transpose([scipy.stats.gamma.fit(column, floc=0) for column in x.T])
    result = lhx.fit(lhx.Gamma(), None, x)
    close(flat(result.params), [*shape, *(1 / scale)], 0, 1e-7)
    close(result.loglik, scipy.stats.gamma.logpdf(x, shape, 0, scale).sum())


def test_special_functions_match_their_definitions():
    k, counts = np.geomspace(1e-6, 1e4, 50), np.array([0.0, 1, 7, 8, 9, 255, 256, 3000])
    close(special.gamma_normaliser(np.log(k)), k * np.log(k) - k - scipy.special.gammaln(k), 1e-10)
    close(special.log_poisson_peak(counts), scipy.stats.poisson.logpmf(counts, counts), 1e-11)
    for step in (1e-20, 1e-3, 1.0, 1e6):
        close(special.log_rising(counts, step), [np.log1p(step * np.arange(n)).sum() for n in counts], 1e-11, 1e-12)


@pytest.mark.parametrize(
    ("density", "value"),
    [
        (lhx.Poisson(), -1),
        (lhx.Poisson(), 0.5),
        (lhx.Multinomial(), -1),
        (lhx.Bernoulli(), 2),
        (lhx.Gamma(), 0),
        (lhx.Exponential(), -1),
    ],
)
def test_values_outside_the_support_are_named(density, value):
    X = np.ones((4, 3))
    X[2, 1] = value
    for model in (density, lhx.Columns([([0], lhx.Gaussian()), ([2, 1], density)])):
        with pytest.raises(ValueError, match=f"{value} at row 2, column 1"):
            lhx.fit(lhx.NaiveBayes(model, missing=True), None, (X, G4[1]))
    rows = jax.jit(lambda X: density(density.init(np.ones((4, 3))), X))(X)
    assert np.isnan(rows).tolist() == [False, False, True, False]


def test_degenerate_columns():
    assert status(lhx.fit(lhx.Poisson(), None, [0, 0, 0])) == "AT_BOUND"
    for density, x in ((lhx.Gamma(), [0.1] * 3), (lhx.Exponential(), [0] * 3)):
        with pytest.warns(lhx.FitWarning, match="UNBOUNDED.*Drop"):
            lhx.fit(density, None, x)


def test_mixed_columns_by_position_and_by_name():
    frame, new = pd.DataFrame({"flag": [1, 1, 0, 0], "size": G4[0]}), pd.DataFrame({"flag": [1, None], "size": [4, 4]})
    for size, flag in ((1, 0), ("size", "flag")):
        model = lhx.NaiveBayes(lhx.Columns([(size, lhx.Gaussian()), (flag, lhx.Bernoulli())]), missing=True)
        result = lhx.fit(model, None, (frame, G4[1]))
        close(model.predict_proba(result.params, new)[:, 1], [0.947915, 0.982014])
        assert "density[1].prob[0,flag]" in result.names
    with pytest.raises(ValueError, match="NaN at row 1, column 'flag'.*missing=True"):
        lhx.NaiveBayes(lhx.Columns([(1, lhx.Gaussian()), (0, lhx.Bernoulli())])).predict(result.params, new)


def test_independent_columns_use_the_cells_that_they_have():
    model = lhx.NaiveBayes(lhx.Columns(PARTS), missing=True)
    result = lhx.fit(model, None, (np.where(GAPS, np.nan, MIXED), LABELS))
    for (column, density), params in zip(PARTS, result.params.density, strict=True):
        seen = ~GAPS[:, column]
        alone = lhx.fit(lhx.NaiveBayes(density), None, (MIXED[seen, column], LABELS[seen]), stderr=False)
        close(flat(params), flat(alone.params.density), 1e-10)
    close(model.predict_proba(result.params, np.full((1, 4), np.nan)), result.params.prior, 1e-12)


def test_a_full_covariance_integrates_missing_values_out():
    """With one column complete, the maximum is a regression on it (Anderson, 1957)."""
    X, seen = np.where(GAPS[:, :2] & [False, True], np.nan, REAL), ~GAPS[:, 1]
    slope, intercept = np.polyfit(*REAL[seen].T, 1)
    mean, variance, noise = REAL[:, 0].mean(), REAL[:, 0].var(), np.var(REAL[seen] @ [-slope, 1])
    result = lhx.fit(lhx.MultivariateGaussian(missing=True), None, X)
    close(result.params.mean, [mean, intercept + slope * mean], 1e-7)
    close(result.params.cov, variance * np.outer([1, slope], [1, slope]) + np.diag([0, noise]), 1e-7)

    model = lhx.GDA(missing=True)
    params = lhx.fit(model, None, (REAL, LABELS)).params
    joint = params.prior * scipy.stats.norm.pdf(1.5, params.mean[:, 1], params.cov[:, 1, 1] ** 0.5)
    close(model.predict_proba(params, [[np.nan, 1.5]]), joint / joint.sum(), 1e-12)


@pytest.mark.parametrize("n_columns", [16, 17, 60])
def test_a_gaussian_of_many_columns_is_scipys(n_columns):
    rng, density = np.random.default_rng(0), lhx.Gaussian(missing=True)
    x, mean, sd = rng.normal(size=(9000, n_columns)), rng.normal(size=n_columns), rng.uniform(1, 2, n_columns)
    x[rng.random(x.shape) < 0.1] = np.nan
    close(jax.jit(density)(density.Params(mean, sd**2), x), np.nansum(scipy.stats.norm.logpdf(x, mean, sd), axis=1))
