"""What people are used to writing for other libraries, and what is easily forgotten."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax.scipy.stats import norm
from sklearn.datasets import load_wine

import likelihax as lhx
from likelihax.engine.setup.validation import count_terms
from tests.cases import close, heard

RNG = np.random.default_rng(0)
X, WEIGHTS, GRID = RNG.normal(5, 2, 50), RNG.random(50), np.linspace(0, 1, 200)
START = {"mean": np.zeros(()), "sd": np.ones(())}
NORMAL = {"params": START, "constraints": {"sd": lhx.positive()}}


def normal(p, x):
    return norm.logpdf(x, p["mean"], p["sd"])


def squares(p, x):
    return (x - p["mean"]) ** 2


MEANS = {
    "mean": lambda p, x: normal(p, x).mean(),
    "sum over length": lambda p, x: normal(p, x).sum() / len(x),
    "negated loss": lambda p, x: -jnp.mean(-normal(p, x)),
    "each term": lambda p, x: normal(p, x) / x.size,
    "weighted": lambda p, x: jnp.average(normal(p, x), weights=x**2),
    "by shares": lambda p, x: jnp.sum(normal(p, x) * (x**2 / jnp.sum(x**2))),
    "nanmean": lambda p, x: jnp.nanmean(normal(p, x)),
    "of rows that it closes over": lambda p, _: jnp.average(normal(p, X), weights=WEIGHTS),
    "mean squared error": lambda p, x: -jnp.mean(squares(p, x)) / (2 * p["sd"] ** 2) - jnp.log(p["sd"]),
    "penalised": lambda p, x: normal(p, x).mean() - jnp.sum(jnp.array([p["mean"], p["sd"]]) ** 2),
    "jitted": jax.jit(lambda p, x: 1 / len(x) * normal(p, x).sum()),
    "of a matrix": lambda p, x: normal(p, x[:, None] * jnp.ones(3)).mean(),
    "inner product": lambda p, x: -((x - p["mean"]) @ (x - p["mean"])) / len(x),
}
SUMS = {
    "sum": lambda p, x: normal(p, x).sum(),
    "mean times length": lambda p, x: 50 * normal(p, x).mean(),
    "concentrated": lambda p, x: -len(x) / 2 * jnp.log(jnp.mean(squares(p, x))),
    "twice the variance is the length": lambda p, x: -jnp.sum(squares(p, x)) / 50,
    "the same for each row": lambda p, x: -squares(p, x) / 50,
    "a large variance": lambda p, _: -jnp.sum(squares(p, X)) / 2e4,
    "extended, with an integral": lambda p, x: normal(p, x).sum() - p["sd"] * jnp.mean(jnp.exp(normal(p, GRID))),
    "sufficient statistics": lambda p, x: len(x) * (jnp.log(p["sd"]) - p["sd"] * x.mean()),
    "a count of events": lambda p, x: (x > 0).sum() * (jnp.log(p["sd"]) - p["sd"] * x.sum() / (x > 0).sum()),
    "a variance from the data": lambda p, x: -jnp.sum(squares(p, x)) / jnp.mean(x**2),
    "a long recursion": lambda p, x: functools.reduce(lambda s, _: s + s * p["sd"], range(60), normal(p, x).sum()),
    "one count, whose mean is an average": lambda p, x: x[0] * jnp.log(p["sd"] * x.mean()) - p["sd"] * x.mean(),
    "centred": lambda p, x: normal(p, x - x.mean()),
}


@pytest.mark.parametrize("name", [*MEANS, *SUMS])
def test_a_mean_is_told_from_a_sum(name):
    assert count_terms((MEANS | SUMS)[name], START, X)[2] == (name in MEANS)


def test_a_mean_of_terms_gets_its_estimates_and_no_errors_or_tests():
    with pytest.warns(lhx.FitWarning, match="divides by the number of rows"):
        result = lhx.fit(MEANS["mean"], data=X, **NORMAL)
    close([result.params["mean"], result.params["sd"]], [X.mean(), X.std()])
    assert np.isnan([*result.cov.ravel(), result.aic]).all() and "without the mean" in result.summary()
    for question in (lambda: lhx.profile(MEANS["mean"], result, X, "sd"), lambda: lhx.lr_test(result, result)):
        with pytest.raises(ValueError, match="needs a likelihood. loglik divides"):
            question()
    assert lhx.fit(MEANS["mean"], data=X, **NORMAL, stderr=False).converged


@pytest.mark.parametrize("batch", [False, True], ids=["alone", "in a batch"])
@pytest.mark.parametrize(
    "constraints",
    [NORMAL["constraints"], {"mean": lhx.interval(-9, 9), "sd": lhx.interval(0.1, 9)}],
    ids=["free", "in a box"],
)
def test_a_negated_likelihood_is_told_of_its_sign(batch, constraints):
    fit, data = (lhx.fit_batch, X.reshape(2, 25)) if batch else (lhx.fit, X)
    with pytest.warns(lhx.FitWarning, match="looks like a negative log-likelihood.*change its sign") as caught:
        fit(lambda p, x: -normal(p, x), START, data, constraints=constraints)
    assert len(caught) == 1


def test_a_collapse_is_not_taken_for_a_wrong_sign():
    said = heard(lambda: lhx.fit(normal, data=np.ones(50), **NORMAL))[1]
    assert "UNBOUNDED" in said and "looks like" not in said


@pytest.mark.parametrize(
    ("model", "start", "data", "over"),
    [
        (normal, START, np.ones((4, 5, 30)), "data"),
        (lhx.Logistic(), None, (np.ones((4, 5, 30, 2)), np.ones((4, 5, 30))), "data"),
        (lhx.Logistic(), None, (np.ones((30, 2)), np.ones((4, 5, 30))), "data[1]"),
    ],
)
def test_a_batch_with_two_leading_axes_is_told_to_reshape(model, start, data, over):
    with pytest.raises(ValueError, match=r"two, 4 × 5. Reshape each array to x.reshape\(20, "):
        lhx.fit_batch(model, start, data, over=over)


@pytest.mark.parametrize(
    "changed",
    [
        lambda data: data,
        lambda data: np.log(data + 1),
        lambda data: data[:1, :, None].astype(np.float32),
        lambda data: pickle.loads(pickle.dumps(data)),
        copy.deepcopy,
    ],
)
def test_padding_is_never_fitted(changed):
    data, _ = lhx.pad([[1.0, 2, 3, 10], np.arange(100.0)])
    with pytest.raises(ValueError, match="come from lhx.pad"):
        lhx.fit_batch(lhx.Gaussian(), None, changed(data))


def test_padded_sequences_and_groups_need_their_weights_too():
    sequences, _ = lhx.pad([lhx.sequences([X[:3]]), lhx.sequences([X[:5]])])
    groups, _ = lhx.pad([lhx.grouped(X[:4], [0, 0, 1, 1]), lhx.grouped(X[:4], [0, 1, 2, 2])])
    for model, data in ((lhx.HMM(lhx.Gaussian(), 1), sequences), (lhx.marginal(lambda p, u, x: x, 1), groups)):
        with pytest.raises(ValueError, match="come from lhx.pad"):
            lhx.fit_batch(model, START, data)


def test_parts_without_padding_need_no_weights():
    data, weights = lhx.pad([[1.0, 2, 3, 10], np.arange(100.0)])
    with pytest.raises(ValueError, match="come from lhx.pad"):
        lhx.fit(lhx.Gaussian(), None, data[0])
    parts = data[1], data[0, :4], data[0][weights[0] > 0], data.max(axis=1)
    close([lhx.fit(lhx.Gaussian(), None, part).params.mean for part in parts], [49.5, 4, 4, 54.5])


@pytest.mark.parametrize("as_frame", [pd.DataFrame, pl.from_pandas, pa.table], ids=["pandas", "polars", "pyarrow"])
def test_the_columns_travel_with_the_parameters(as_frame):
    (wines, y), model = load_wine(return_X_y=True, as_frame=True), lhx.GDA("tied")
    result = lhx.fit(model, None, (as_frame(wines), y))
    params, others = result.params, as_frame(wines.assign(name="wine").iloc[:, ::-1])
    expected = model.predict_proba(params, wines.to_numpy())
    travelled = (
        pickle.loads(pickle.dumps(params)),
        params._replace(prior=params.prior),
        jax.jit(lambda fit: fit)(result).params,
    )
    for own_model, own in (*((model, own) for own in travelled), lhx.twin(model, params)):
        close(own_model.predict_proba(own, X=others), expected, 1e-9)
    with pytest.raises(ValueError, match="X has no column 'ash'"):
        model.predict(params, as_frame(wines.rename(columns={"ash": "Ash"})))


def test_concrete_sequences_are_decoded_inside_jit():
    model, data = lhx.HMM(lhx.Gaussian(), 2), lhx.sequences([X[:40] + 8 * (np.arange(40) > 20)])
    params = lhx.fit(model, None, data).params
    for method in (model.posterior, model.decode):
        close(jax.jit(lambda k: k * method(params, data).steps)(1.0), method(params, data).steps)


def test_a_concrete_formula_answers_inside_jit():
    fitted = lhx.fit_frame(lhx.GLM("poisson"), "y ~ x", frame := pd.DataFrame({"x": X, "y": np.arange(50) % 4}))

    def answers():
        return np.hstack([fitted.predict(frame), fitted.residuals(), fitted.effects().estimate, len(fitted.summary())])

    close(jax.jit(lambda k: k * answers())(1.0), answers())
