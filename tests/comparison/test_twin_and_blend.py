import jax
import numpy as np
import pandas as pd
import pytest

import likelihax as lhx
from tests.cases import G4, close, flat, quietly, status
from tests.models.test_contract import BINARY, COUNTS, LABELS, MIXED, MODELS, PARTS, POSITIVE, REAL

GENERATIVE = {
    **{name: (model, data[0]) for name, (model, data) in MODELS.items() if isinstance(model, lhx.GDA | lhx.NaiveBayes)},
    "poisson nb": (lhx.NaiveBayes(lhx.Poisson()), COUNTS),
    "exponential nb": (lhx.NaiveBayes(lhx.Exponential()), POSITIVE),
    "linear columns": (lhx.NaiveBayes(lhx.Columns([([2, 0], lhx.Poisson()), (1, lhx.Exponential())])), COUNTS),
    "raw units": (lhx.GDA(shrinkage=0.1), REAL * [1e-6, 1e3] + [0, 1e6]),
    "unsized": (lhx.NaiveBayes(lhx.Categorical(), missing=True), MIXED[:, [0, 2]].astype(int)),
}
LINEAR = {
    "gda tied",
    "gda tied_diag",
    "bernoulli nb",
    "multinomial nb",
    "poisson nb",
    "exponential nb",
    "linear columns",
}


@pytest.mark.parametrize("name", GENERATIVE)
def test_the_twin_has_the_same_posterior(name):
    model, X = GENERATIVE[name]
    params = lhx.fit(model, None, (X[4:], LABELS[4:]), stderr=False).params
    other, its_params = lhx.twin(model, params)
    assert isinstance(other, lhx.Softmax if name in LINEAR else lhx.MaxEnt)
    close(other.predict_proba(its_params, X), model.predict_proba(params, X), 1e-10)


def test_a_quadratic_twin_can_be_fitted():
    X, y = REAL, BINARY[:, 0]
    other, start = lhx.twin(lhx.GDA(), lhx.fit(lhx.GDA(), None, (X, y)).params)
    by_hand = lhx.fit(lhx.Logistic(), None, (np.column_stack([X, X**2, X.prod(axis=1)]), y))
    close(lhx.fit(other, start, (X, y)).loglik, by_hand.loglik, 1e-9)


def test_poisson_classes_have_a_logistic_twin_under_jit_too():
    model = lhx.NaiveBayes(lhx.Poisson())
    params = lhx.fit(model, None, ([1, 3, 5, 7], G4[1])).params
    other, its_params = jax.jit(lhx.twin)(model, params)
    assert other == lhx.Logistic()
    close(flat(its_params), [1.098612, -4])


def test_a_twin_reads_and_checks_columns_as_its_model_does():
    frame = pd.DataFrame(MIXED, columns=list("abcd"))
    model = lhx.NaiveBayes(lhx.Columns([("abcd"[column], density) for column, density in PARTS]))
    params = lhx.fit(model, None, (frame, LABELS), stderr=False).params
    other, its_params = lhx.twin(model, params)
    close(other.predict_proba(its_params, frame), model.predict_proba(params, frame), 1e-10)
    with pytest.raises(ValueError, match="7 at row 0, column 'c'"):
        other.predict(its_params, frame.assign(c=7))


def test_what_has_no_twin():
    model = lhx.NaiveBayes(lhx.Bernoulli(), smoothing=0)
    with pytest.raises(ValueError, match="Class 1 has a probability.*smoothing"):
        lhx.twin(model, lhx.fit(model, None, ([0, 1, 0, 0], G4[1])).params)
    with pytest.raises(ValueError, match="generative classifier"):
        lhx.conditional(lhx.Logistic())
    with pytest.raises(ValueError, match="alpha must lie between"):
        lhx.blend(model, 1.5)


def test_blend_runs_from_the_closed_form_to_the_twins_own_fit():
    model, data = lhx.GDA("tied"), (REAL, LABELS)
    closed = lhx.fit(model, None, data)
    with quietly():
        path = lhx.fit_batch(lhx.blend(model, [1, 0.5, 0.01, 0]), None, data, over="penalty")
    assert [status(fit) for fit in path] == ["CONVERGED"] * 3 + ["SINGULAR"]
    close(
        flat((path[0].params, path[0].stderr, path[0].loglik)),
        flat((closed.params, closed.stderr, closed.loglik)),
        1e-7,
    )
    close(path[3].loglik, lhx.fit(*lhx.twin(model, closed.params), data).loglik, 1e-8)
    assert (np.diff(jax.vmap(lambda params: lhx.conditional(model)(params, data).sum())(path.params)) > 0).all()


def test_blend_keeps_smoothing_and_shrinkage():
    model = lhx.NaiveBayes(lhx.Columns([(0, lhx.Bernoulli()), (1, lhx.Gaussian(shrinkage=0.3))]), smoothing=2)
    blended, closed = (lhx.fit(each, None, (MIXED[:, :2], LABELS)) for each in (lhx.blend(model, 1), model))
    close(flat(blended.params), flat(closed.params), 1e-8)


def test_a_blend_has_errors_that_match_its_spread_and_no_aic():
    rng, model = np.random.default_rng(10), lhx.blend(lhx.GDA("tied", n_classes=2), 0.1)
    y = rng.integers(0, 2, (150, 300))
    X = rng.normal(size=(150, 300, 1)) + y[..., None]
    fits = lhx.fit_batch(model, None, (X, y))
    assert 0.8 < fits.stderr.mean[:, 0, 0].mean() / fits.params.mean[:, 0, 0].std() < 1.25
    assert np.isnan(fits.aic).all() and "robust (sandwich)" in fits.summary()
    close(fits[0].cov, lhx.sandwich(model, fits[0], (X[0], y[0])).cov, 1e-9)
    with pytest.raises(ValueError, match="lr_test needs a likelihood. A blend"):
        lhx.lr_test(fits[0], fits[0])


def test_a_blend_with_alpha_1_is_the_generative_likelihood():
    rng, gda = np.random.default_rng(10), lhx.GDA("tied", n_classes=2)
    data = rng.standard_t(3, size=(300, 1)), rng.integers(0, 2, 300)
    blended, plain = (lhx.fit(model, None, data) for model in (lhx.blend(gda, 1.0), gda))
    close(flat((blended.cov, blended.aic)), flat((plain.cov, plain.aic)))
