"""Predictions under new shares of the classes, and the estimate of those shares."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

import likelihax as lhx
from tests.cases import close

G4, NEW = ([0, 2, 4, 6], [0, 0, 1, 1]), np.array([0, 1, 2, 1, 0, 3, 5, 6])
GDA, RIDGE = lhx.GDA(), lhx.Logistic(penalty=lhx.ridge(1.0))
FRAME = pd.DataFrame({"x": [0.0, 2, 3, 1, 4, 6, 2.5], "y": ["yes"] * 4 + ["no"] * 3})


def reweighted(proba, trained, prior):
    scaled = np.asarray(proba) * prior / trained
    return scaled / scaled.sum(axis=1, keepdims=True)


def test_a_generative_model_takes_the_prior_in_place_of_its_own():
    params = lhx.fit(GDA, None, G4).params
    close(GDA.predict_proba(params, [4], prior=[0.9, 0.1])[0, 1], 0.858486, atol=1e-6)
    assert GDA.predict(params, [3.2, 4], prior=[0.9, 0.1]).tolist() == [0, 1]
    assert GDA.predict_log_proba(params, [6], prior=[1, 0]).tolist() == [[0, -np.inf]]


def test_a_discriminative_model_is_reweighted_and_must_be_told_from_what():
    params = lhx.fit(RIDGE, None, G4).params
    found = RIDGE.predict_proba(params, NEW, prior=[0.9, 0.1], trained_prior=[0.4, 0.6])
    close(found, reweighted(RIDGE.predict_proba(params, NEW), [0.4, 0.6], [0.9, 0.1]))
    with pytest.raises(ValueError, match="trained_prior"):
        RIDGE.predict_proba(params, NEW, prior=[0.9, 0.1])
    with pytest.raises(ValueError, match="trained_prior"):
        lhx.estimate_prior(RIDGE, params, NEW)


@pytest.mark.parametrize("model", [GDA, RIDGE])
def test_a_formulas_fit_and_an_estimator_know_their_own_shares_also_after_saving(model, tmp_path):
    weights = np.array([1, 1, 2, 1, 1, 1, 1])
    estimator = lhx.Classifier(model).fit(FRAME[["x"]], FRAME.y, sample_weight=weights)
    lhx.save(tmp_path / "model.npz", estimator)
    formula = lhx.fit_frame(model, "y ~ x", FRAME, weights=weights)
    for fitted in (formula, estimator, lhx.load(tmp_path / "model.npz")):
        expected = reweighted(fitted.predict_proba(FRAME[["x"]]), [3 / 8, 5 / 8], [0.97, 0.03])
        for prior in ([0.97, 0.03], {"yes": 0.03, "no": 0.97}, pd.Series({"yes": 0.03, "no": 0.97})):
            close(np.asarray(fitted.predict_proba(FRAME[["x"]], prior=prior)), expected)
        labels = np.array(["no", "yes"])[expected.argmax(axis=1)]
        assert list(fitted.predict(FRAME[["x"]], prior=[0.97, 0.03])) == list(labels)


@pytest.mark.parametrize("prior", [[0.5], [0.5, 0.6], [-0.5, 1.5], [np.nan, 1], {"a": 0.5, "b": 0.5}, "equal"])
def test_a_bad_prior_is_refused(prior):
    with pytest.raises(ValueError, match="prior"):
        GDA.predict(lhx.fit(GDA, None, G4).params, NEW, prior=prior)


def test_the_shares_have_an_error_and_a_profile():
    params = lhx.fit(GDA, None, G4).params
    shares = lhx.estimate_prior(GDA, params, NEW)
    close([shares.params[1], shares.stderr[1]], [0.286676, 0.171421], atol=1e-6)

    def excess(share):
        total = np.log((1 - share) * norm.pdf(NEW, 1) + share * norm.pdf(NEW, 5)).sum()
        return total - float(shares.loglik) + norm.ppf(0.975) ** 2 / 2

    limits = lhx.profile(lhx.class_shares(GDA, params), shares, NEW, "params[1]")
    close([limits.low, limits.high], [brentq(excess, 0, 0.28), brentq(excess, 0.29, 1)], atol=1e-4)


def test_a_discriminative_model_recovers_the_shares_of_three_classes():
    rng, model = np.random.default_rng(0), lhx.Softmax()
    trained, new = ([0.5, 0.3, 0.2], [0.1, 0.2, 0.7])
    y, unseen = (rng.choice(3, 6000, p=shares) for shares in (trained, new))
    params = lhx.fit(model, None, (rng.normal(2.0 * y), y)).params
    shares = lhx.estimate_prior(model, params, rng.normal(2.0 * unseen), trained_prior=np.bincount(y) / len(y))
    assert shares.converged and np.abs(shares.params - np.array(new)).max() < 0.025


def test_a_class_that_is_absent_ends_on_its_bound():
    shares = lhx.estimate_prior(GDA, lhx.fit(GDA, None, G4).params, [0, 1, 2])
    assert shares.status == lhx.Status.AT_BOUND
    close(shares.params, [1, 0], atol=1e-8)


@pytest.mark.parametrize("y", [[0, 0, 1, 1], [0, 0, 1, 1, 2, 2]])
def test_classes_that_the_features_cannot_tell_apart_are_singular(y):
    params = lhx.fit(GDA, None, ([0, 2, 0, 2, 4, 6][: len(y)], y)).params
    with pytest.warns(lhx.FitWarning, match="cannot tell"):
        assert lhx.estimate_prior(GDA, params, NEW).status == lhx.Status.SINGULAR
