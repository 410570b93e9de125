"""Chunks, the start from a subsample, and minibatches, against the same fit on whole rows."""

import jax
import numpy as np
import optax
import pytest
import statsmodels.api as sm

import likelihax as lhx
from tests.cases import (
    LINE,
    at_offset,
    close,
    compilations,
    compiled_first_pass,
    flat,
    logistic,
    logistic_data,
    quietly,
    same,
    status,
)

pytestmark = pytest.mark.usefixtures("all_cores")

N = 600_001


@pytest.fixture(scope="module")
def tall():
    X, y = logistic_data(0, N)
    return X * [1, 1e-3, 1] + [0, 0, 2000], y


def test_a_tall_fit_equals_statsmodels_wherever_its_array_starts(tall):
    X, y = tall
    result, peer = lhx.fit(lhx.Logistic(), None, tall), sm.Logit(y, sm.add_constant(X, prepend=False)).fit(disp=False)
    close(np.append(flat(result.params), flat(result.stderr)), np.append(peer.params, peer.bse), 0, rtol=1e-6)
    close([result.loglik, result.n_obs], [peer.llf, N])
    with compilations() as compiled:
        same(lhx.fit(lhx.Logistic(), None, (at_offset(X, 5), y)), result)
    assert not compiled
    with pytest.warns(lhx.FitWarning, match="MAX_STEPS"):
        assert lhx.fit(lhx.Logistic(), None, tall, max_steps=2).steps == 2
    wide = np.hstack([X, X])
    wide[-1, 4] = np.inf
    with pytest.raises(ValueError, match=f"inf at row {N - 1}, column 4"):
        lhx.fit(lhx.Logistic(), None, (wide, y))


def test_what_the_subsample_cannot_see_still_decides_the_verdict(tall):
    X, y = (array.copy() for array in tall)
    X[:, 2] = np.isin(np.arange(N), [5, 70_000, N - 1])
    y[[5, 70_000, N - 1]] = 1, 1, 0
    assert status(lhx.fit(lhx.Logistic(), None, (X, y))) == "CONVERGED"
    y[N - 1] = 1
    with quietly():
        separated = lhx.fit(lhx.Logistic(), None, (X, y))
    assert status(separated) == "UNBOUNDED" and flat(separated.flagged).tolist() == [False, False, True, False]


def test_a_few_rows_with_weight_among_many_without():
    X, y = logistic_data(0, 300)
    padded, weights = (np.full((N, 3), np.nan), np.full(N, -7.0)), np.zeros(N)
    padded[0][-300:], padded[1][-300:], weights[-300:] = X, y, 2
    model = lhx.GDA("tied", shrinkage=0.1)
    same(lhx.fit(model, None, padded, weights=weights), lhx.fit(model, None, (X, y), weights=weights[-300:]))


def test_working_memory_does_not_grow_with_the_rows():
    def temporaries(n_rows):
        data = np.broadcast_to(0.0, (n_rows, 50)), np.zeros(n_rows)
        return compiled_first_pass(lhx.Logistic(), data).memory_analysis().temp_size_in_bytes

    assert temporaries(10**7) < 1.1 * temporaries(10**6) < 0.25 * 8 * 50 * 10**6


def test_a_chunked_fit_has_the_derivatives_of_a_whole_one(without_second_pass):
    x, y = logistic_data(0, 50)

    def slope(x, chunk_size):
        return lhx.fit(logistic, LINE, (x, y), chunk_size=chunk_size, method="lbfgs", stderr=False).params["slope"]

    close(jax.grad(slope)(x[:, 0], 16), jax.grad(slope)(x[:, 0], None))


def test_minibatches_reach_the_maximum_at_a_constant_rate():
    X, y = logistic_data(0, 2000)
    weights = np.arange(2000) % 3
    X[0] = np.nan
    options = {"weights": weights, "penalty": lhx.ridge(5.0)}
    exact = lhx.fit(lhx.Logistic(), None, (X, y), **options)
    method = lhx.minibatch(optax.sgd(0.5), 64)
    same(lhx.fit(lhx.Logistic(), None, (X, y), method=method, **options), exact, rtol=1e-5)
    with pytest.warns(lhx.FitWarning, match="MAX_STEPS"):
        one, other = (
            lhx.fit(lhx.Logistic(), None, (X, y), method=method, max_steps=40, key=key, **options) for key in (1, 2)
        )
    assert one.steps == 40 and one.params.coef[0] != other.params.coef[0]


def test_minibatch_refuses_what_it_cannot_draw_from():
    with pytest.raises(ValueError, match="optax optimiser"):
        lhx.minibatch("adam", 10)
    with pytest.raises(ValueError, match="batch_size"):
        lhx.minibatch(optax.sgd(0.1), 0)
    with pytest.raises(ValueError, match="one term for each row"):
        lhx.fit(lambda p, x: -((x - p) ** 2).sum(), 0.0, [1.0], method=lhx.minibatch(optax.sgd(0.1), 1))


@pytest.mark.parametrize("model", [lhx.Logistic(), lhx.GLM("negative_binomial"), lhx.Softmax()], ids=repr)
@pytest.mark.parametrize("shift", [0, 1e6])
def test_blas_on_the_host_equals_the_compiled_fit(model, shift, pin):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(N, 3)), rng.integers(3, size=N)
    y = rng.poisson(np.exp(X[:, 0] / 2) * rng.gamma(2, size=N))
    y = np.minimum(y, {lhx.Logistic: 1, lhx.Softmax: 2}.get(type(model), y))
    X = np.asfortranarray(np.where(weights[:, None] == 0, np.nan, X + np.array([0, shift, 0])))
    with compilations() as compiled:
        result = lhx.fit(model, None, (X, y), weights=weights).check()
    assert not compiled
    pin("over compiled kernels")
    plain = lhx.fit(model, None, (X, y), weights=weights)
    close((flat(result.params) - flat(plain.params)) / flat(plain.stderr), 0 * flat(plain.stderr), 1e-6)
    close([*flat(result.stderr), result.loglik], [*flat(plain.stderr), plain.loglik], 0, 1e-6)


@pytest.mark.parametrize(
    "model",
    [
        lhx.GDA("tied"),
        lhx.GDA(shrinkage=0.1),
        lhx.NaiveBayes(lhx.Gaussian()),
        lhx.NaiveBayes(lhx.Poisson()),
    ],
    ids=["tied", "shrunk", "gaussian", "poisson"],
)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_tall_closed_form_compiles_nothing_and_equals_the_compiled_one(model, is_weighted, pin):
    rng = np.random.default_rng(0)
    y, weights = np.sort(rng.integers(3, size=N)), rng.integers(4, size=N) / 2 if is_weighted else None
    X = rng.poisson(3 + y[:, None], (N, 3)) + np.array([0, 0, 2.0**20])
    X = np.where(weights[:, None] == 0, np.nan, X) if is_weighted else X
    with compilations() as compiled:
        result = lhx.fit(model, None, (X, y), weights=weights)
    assert not compiled
    pin("over compiled kernels")
    same(result, lhx.fit(model, None, (X, y), weights=weights))


@pytest.mark.parametrize("n_rows", [20_000, N])
@pytest.mark.parametrize("weighted", [False, True])
def test_many_rows_still_show_a_constant_and_a_collinear_column(n_rows, weighted):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n_rows, 3)), rng.integers(2, size=n_rows)
    X[0], weights = 1e3, rng.random(n_rows) if weighted else None
    constant, collinear = np.where(y[:, None] * [0, 1, 0], 1e6 + 0.1, X), X @ [[1, 0, 0.1], [0, 1, 0.7], [0, 0, 0]]
    with quietly():
        naive = lhx.fit(lhx.NaiveBayes(lhx.Gaussian()), None, (constant, y), weights=weights)
        tied = lhx.fit(lhx.GDA("tied"), None, (collinear, y), weights=weights)
    assert status(naive) == status(tied) == "UNBOUNDED"
    assert (naive.params.density.mean[1, 1], naive.params.density.var[1, 1]) == (1e6 + 0.1, 0)


def test_an_empty_class_beside_many_rows_costs_the_predictions_no_digits():
    X, y = logistic_data(0, 20_000)
    with pytest.warns(lhx.FitWarning, match="class 0"):
        far = lhx.fit(model := lhx.GDA("tied", n_classes=3), None, (X + 2.0**24, y + 1)).params
    near = lhx.fit(lhx.GDA("tied"), None, (X, y)).params
    close(model.predict_proba(far, X[:9] + 2.0**24)[:, 1:], lhx.GDA("tied").predict_proba(near, X[:9]), 1e-7)


def test_a_closed_form_of_hundreds_of_parameters_has_the_textbook_errors():
    X = np.random.default_rng(0).normal(size=(50, 200))
    result = lhx.fit(lhx.Gaussian(), None, X).check()
    close(result.stderr, [X.std(axis=0) / 50**0.5, X.var(axis=0) / 5], 0, 1e-9)


@pytest.mark.parametrize("model", [logistic, lhx.Mixture(lhx.MultivariateGaussian(0.1), 2)], ids=["own", "mixture"])
def test_chunks_shared_between_the_cores_equal_whole_rows(model):
    x, y = logistic_data(0, 70_001, 2)
    apart = x + 6 * y[:, None]
    start, data = (LINE, (x[:, 0], y)) if model is logistic else (jax.jit(model.init)(apart), apart)
    weights = np.arange(len(y)) % 3
    same(*(lhx.fit(model, start, data, weights=weights, chunk_size=size).check() for size in (1000, None)))
