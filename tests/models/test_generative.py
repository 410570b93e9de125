import jax
import numpy as np
import pytest
import scipy.stats
from sklearn import discriminant_analysis, naive_bayes

import likelihax as lhx
from tests.cases import G4, close, flat, status
from tests.models.test_contract import BINARY, CODES, COUNTS, LABELS, REAL

X4, Y4 = G4


def posterior(model, data, X):
    return model.predict_proba(lhx.fit(model, None, data).params, X)


def test_g4_in_any_units():
    result = lhx.fit(lhx.GDA(), None, G4)
    close(flat(result.params), [0.5, 0.5, 1, 5, 1, 1])
    for factor in (1, 1e-6):
        close(posterior(lhx.GDA(), (X4 * factor, Y4), [4 * factor])[0, 1], 0.982014)
    plain = np.column_stack([X4, [1, 2, 5, 3]])
    for model in (lhx.GDA("diag"), lhx.GDA("full", shrinkage=0.3)):
        close(posterior(model, (plain * [1, 1e9], Y4), plain * [1, 1e9]), posterior(model, (plain, Y4), plain), 1e-12)
    close(lhx.fit(lhx.GDA(), None, (np.float32(X4 + 10_000), Y4)).params.cov, [1, 1], 1e-3)


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_float32_errors_survive_raw_units(covariance):
    units = np.array([1e-8, 1e8])
    plain, raw = (lhx.fit(lhx.GDA(covariance), None, (X, LABELS)) for X in (REAL, np.float32(REAL * units)))
    close(raw.stderr.mean / units, plain.stderr.mean, rtol=1e-3)
    close(raw.stderr.cov / raw.params.cov, plain.stderr.cov / plain.params.cov, rtol=1e-3)


@pytest.mark.parametrize(
    ("model", "peer", "X"),
    [
        (lhx.GDA("tied"), discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr"), REAL),
        (lhx.NaiveBayes(lhx.Gaussian()), naive_bayes.GaussianNB(var_smoothing=0), REAL),
        (lhx.NaiveBayes(lhx.Bernoulli(), 0.5), naive_bayes.BernoulliNB(alpha=0.5), BINARY),
        (lhx.NaiveBayes(lhx.Categorical()), naive_bayes.CategoricalNB(), CODES),
        (lhx.NaiveBayes(lhx.Multinomial()), naive_bayes.MultinomialNB(), COUNTS),
    ],
)
def test_posteriors_are_scikit_learns(model, peer, X):
    close(posterior(model, (X[4:], LABELS[4:]), X), peer.fit(X[4:], LABELS[4:]).predict_proba(X), 1e-10)


def test_normalising_constants_stay_in():
    result = lhx.fit(lhx.Multinomial(), None, COUNTS)
    close(result.loglik, scipy.stats.multinomial.logpmf(COUNTS, COUNTS.sum(axis=1), result.params.prob).sum())
    result = lhx.fit(lhx.MultivariateGaussian(), None, REAL)
    close(result.loglik, scipy.stats.multivariate_normal.logpdf(REAL, REAL.mean(0), np.cov(REAL.T, ddof=0)).sum())


def test_shrinkage_follows_its_formula():
    X = np.column_stack([REAL, np.full(len(REAL), 0.1)])
    result = lhx.fit(lhx.GDA(shrinkage=0.25), None, (X, LABELS))
    close(result.params.cov[1], 0.75 * np.cov(X[LABELS == 1].T, ddof=0) + 0.25 * np.diag([*REAL.var(0), 1]), 1e-12)
    assert np.isnan(result.aic)


def test_three_good_items():
    close(lhx.fit(lhx.Bernoulli(), None, [0, 0, 0], penalty=lhx.pseudocounts(1)).params.prob, 0.2)
    result = lhx.fit(lhx.Bernoulli(), None, [0, 0, 0])
    assert (result.params.prob[0], status(result), result.loglik) == (0, "AT_BOUND", 0)


@pytest.mark.parametrize("density", [lhx.Bernoulli(), lhx.Multinomial()])
def test_words_that_a_class_never_saw(density):
    model = lhx.NaiveBayes(density, smoothing=0)
    params = lhx.fit(model, None, ([[1, 1, 0], [1, 0, 0], [1, 0, 0], [0, 0, 0]], Y4)).params
    assert model.predict_proba(params, [[1, 1, 0]]).tolist() == [[1, 0]]
    with pytest.warns(lhx.FitWarning, match="row 0.*smoothing"):
        assert np.isnan(model.predict_proba(params, [[1, 0, 1]])).all()
        assert model.predict(params, [[1, 0, 1]]).tolist() == [-1]


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_a_collapsed_class_is_named_and_the_remedy_works(covariance):
    constant = np.column_stack([REAL[:, 0], np.where(LABELS == 1, 0.1, REAL[:, 1])])
    for X, y in ((constant, LABELS), (REAL, np.where(np.arange(90) == 7, 1, 2 * (LABELS > 0)))):
        with pytest.warns(lhx.FitWarning, match="UNBOUNDED.*class 1 .*shrinkage=0.1"):
            lhx.fit(lhx.GDA(covariance), None, (X, y))
        assert status(lhx.fit(lhx.GDA(covariance, shrinkage=0.1), None, (X, y))) == "CONVERGED"


def test_collinear_columns_and_empty_classes():
    with pytest.warns(lhx.FitWarning, match="UNBOUNDED"):
        lhx.fit(lhx.GDA("tied"), None, (np.column_stack([REAL, REAL @ [0.3, 1e3]]), LABELS))
    model = lhx.GDA(n_classes=3)
    with pytest.warns(lhx.FitWarning, match="SINGULAR.*class 2"):
        result = lhx.fit(model, None, G4)
    close(model.predict_proba(result.params, [4]), [0.017986, 0.982014, 0])
    close(result.stderr.mean, [0.707107, 0.707107, np.nan], equal_nan=True)


def test_an_unseen_category_is_never_a_neighbours():
    data = [[0, 0], [2, 1], [1, 1], [2, 0]], Y4
    model = lhx.NaiveBayes(lhx.Categorical())
    params = lhx.fit(model, None, data).params
    for row, message in (([0, 2], "2 at row 0, column 1"), ([3, 0], "3 at row 0, column 0"), ([-1, 0], "-1 at row 0")):
        with pytest.raises(ValueError, match=message):
            model.predict(params, [row])
        assert np.isnan(jax.jit(model.predict_proba)(params, np.array([row]))).all()
    close(posterior(lhx.NaiveBayes(lhx.Categorical(4)), data, [[0, 3]]), [2 / 3, 1 / 3])


def test_decisions_minimise_the_expected_loss():
    params = lhx.fit(lhx.GDA(), None, G4).params
    assert [lhx.GDA().predict(params, [4], loss=[[0, cost], [1, 0]])[0] for cost in (54, 55)] == [1, 0]  # e⁴ = 54.6


def test_a_constraint_sends_a_closed_form_to_newton():
    result = lhx.fit(lhx.GDA("diag"), None, G4, constraints={"cov": lhx.interval(2, np.inf)})
    assert status(result) == "AT_BOUND"
    close(flat(result.params), [0.5, 0.5, 1, 5, 2, 2])
    with pytest.raises(ValueError, match="does not honour"):
        lhx.fit(lhx.GDA(), None, G4, constraints={"prior": lhx.fixed()}, method="closed_form")
