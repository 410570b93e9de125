"""Random effects for a hand-written likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm, poisson
from scipy import integrate

import likelihax as lhx
from tests.cases import close, flat, same, status

RNG = np.random.default_rng(0)
TREES = RNG.choice([f"tree {letter}" for letter in "hgfedcba"], 60)
CODES, AGE = np.unique(TREES, return_inverse=True)[1], RNG.uniform(100, 1600, 60)
SIZE = RNG.normal(190 / (1 + np.exp((700 + 150 * RNG.normal(size=8)[CODES] - AGE) / 350)), 12)
START = {"top": 150.0, "middle": 600.0, "rate": 300.0, "spread": 80.0, "sd": 20.0}
POSITIVE = {"spread": lhx.positive(), "sd": lhx.positive()}

X = RNG.normal(size=60)
COUNTS = RNG.poisson(np.exp(1 + 0.3 * X + RNG.normal(size=8)[CODES] * 0.7), (3, 60))
LINE, SPREAD = {"level": 0.0, "slope": 0.0, "spread": 1.0}, {"spread": lhx.positive()}


def growth(p, u, data):
    age, size = data
    return norm.logpdf(size, p["top"] / (1 + jnp.exp((p["middle"] + p["spread"] * u[:, 0] - age) / p["rate"])), p["sd"])


def counts(p, u, data):
    return poisson.logpmf(data[1], jnp.exp(p["level"] + p["slope"] * data[0] + p["spread"] * u[:, 0]))


def fit_counts(x, y, labels=TREES, **options):
    return lhx.fit(lhx.marginal(counts), LINE, lhx.grouped((x, y), labels), constraints=SPREAD, **options)


def test_quadrature_is_the_integral_of_a_nonlinear_model():
    model, data = lhx.marginal(growth, nodes=25), lhx.grouped((AGE, SIZE), TREES)
    result = lhx.fit(model, START, data, constraints=POSITIVE)
    assert status(result) == "CONVERGED" and result.n_obs == 60
    u = np.linspace(-8, 8, 8001)
    logs = jax.vmap(lambda own: growth(result.params, jnp.full((60, 1), own), (AGE, SIZE)))(u)
    joint = np.exp(logs @ np.eye(8)[CODES]) * np.asarray(norm.pdf(u))[:, None]
    close(model(result.params, data), np.log(integrate.trapezoid(joint, u, axis=0)), 1e-8)
    close(model.modes(result.params, data), u[joint.argmax(axis=0)], 2e-3)
    assert 1e-4 < abs(lhx.marginal(growth, nodes=1)(result.params, data).sum() - result.loglik) < 0.1
    assert data.labels == tuple(sorted(set(TREES)))


def test_two_effects_with_quadrature_are_exact_for_a_linear_model():
    def linear(p, u, data):
        return norm.logpdf(
            data["y"], (p[0] + p[2] * u[:, 0] + p[3] * u[:, 1]) * data["x"] + p[1] + p[4] * u[:, 1], p[5]
        )

    frame = pd.DataFrame({"x": X, "y": np.log1p(COUNTS[0]) + X * (CODES % 3), "tree": TREES})
    fitted = lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x + (x | tree)", frame)
    params = fitted.result.params
    p = jnp.array([*params.coef, params.intercept, *params.random[::-1], params.dispersion**0.5])
    for nodes in (1, 4):
        terms = jax.jit(lhx.marginal(linear, 2, nodes).__call__)(p, lhx.grouped(frame[["x", "y"]], frame.tree))
        close(terms.sum(), fitted.result.loglik, 1e-9)


def test_it_is_the_formulas_fit_with_the_same_errors_and_profile():
    frame = pd.DataFrame({"x": X, "y": COUNTS[0], "tree": TREES})
    fitted = lhx.fit_frame(lhx.GLM("poisson"), "y ~ x + (1 | tree)", frame).with_errors("observed")
    result = fit_counts(X, COUNTS[0])
    for ours, theirs in ((result.params, fitted.result.params), (result.stderr, fitted.result.stderr)):
        close(flat(ours)[[1, 0, 2]], flat(theirs))
    given = lhx.marginal(counts), result, lhx.grouped((X, COUNTS[0]), TREES)
    limits, theirs = lhx.profile(*given, "spread"), fitted.profile("random[sd(Intercept | tree)]")
    close([limits.low, limits.high], [theirs.low, theirs.high])
    close(lhx.sandwich(*given).stderr["slope"] * (8 / 7) ** 0.5, fitted.with_errors("HC0").result.stderr.coef)


def test_a_batch_shares_its_labels_or_pads_its_own():
    model, options = lhx.marginal(counts), {"constraints": SPREAD}
    shared = lhx.fit_batch(model, LINE, lhx.grouped((X, COUNTS), TREES), over="data[1]", **options)
    same(shared[2], fit_counts(X, COUNTS[2]), 1e-6)
    few = CODES < 6
    data, weights = lhx.pad([lhx.grouped((X, COUNTS[0]), TREES), lhx.grouped((X[few], COUNTS[1, few]), TREES[few])])
    same(
        lhx.fit_batch(model, LINE, data, weights=weights, **options)[1],
        fit_counts(X[few], COUNTS[1, few], TREES[few]),
        1e-6,
    )


def test_the_fit_has_derivatives_under_jit():
    def spread(step):
        data = lhx.grouped((X + step * CODES, COUNTS[0]), TREES)
        return lhx.fit(lhx.marginal(counts, nodes=1), LINE, data, constraints=SPREAD).params["spread"]

    close(jax.jit(jax.grad(spread))(0.0), (spread(1e-4) - spread(-1e-4)) / 2e-4)


def test_no_spread_is_on_the_bound():
    result = fit_counts(np.tile(X[:10], 6), np.tile(COUNTS[0, :10], 6), np.arange(60) // 10)
    assert status(result) == "AT_BOUND" and np.isnan(flat(result.stderr)).tolist() == [False, False, True]


@pytest.mark.parametrize(
    "bad",
    [lambda p, u, y: norm.logpdf(y, p * u[:, 0] ** 2), lambda p, u, y: p * y * jnp.abs(u[:, 0] - 0.5) ** 3 - p**2],
    ids=["a saddle at 0", "no maximum"],
)
def test_a_search_that_fails_is_not_hidden(bad):
    model, data = lhx.marginal(bad), lhx.grouped(COUNTS[0] + 3.0, TREES)
    with pytest.warns(lhx.FitWarning, match="search for its effects"):
        assert status(lhx.fit(model, 1.0, data)) == "NONFINITE"
    assert np.isnan(model.modes(1.0, data)).all()


def test_bad_input_is_refused():
    data, series = lhx.grouped((X, COUNTS[0]), TREES), pd.Series(X)
    for ask, message in [
        (lambda: lhx.grouped((X, COUNTS[0]), TREES[1:]), "one label"),
        (lambda: lhx.grouped(X, ["a"] * 60), "single group"),
        (lambda: lhx.grouped(X, [None, *TREES[1:]]), "missing value at row 0"),
        (lambda: lhx.grouped(series, series[::-1] > 0), "different pandas indexes"),
        (lambda: jax.jit(lambda labels: lhx.grouped(X, labels))(CODES), "concrete labels"),
        (lambda: lhx.fit(lhx.marginal(counts), LINE, (X, COUNTS[0])), "lhx.grouped"),
        (lambda: lhx.fit(lhx.marginal(lambda p, u, data: p * u * data[0]), 1.0, data), "u\\[:, 0\\]"),
        (lambda: lhx.fit(lhx.marginal(counts), LINE, data, weights=np.ones(60)), "weights has shape"),
        (lambda: lhx.marginal(counts, 4, 25), "too many"),
        (lambda: lhx.marginal(counts, 0), "n_effects"),
    ]:
        with pytest.raises(ValueError, match=message):
            ask()
