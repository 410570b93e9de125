"""Elimination of a wide factor, held to the plain engine on the same table at a size where both can run."""

import warnings

import jax
import numpy as np
import pytest
import scipy.sparse

import likelihax as lhx
from likelihax.support.trees import replaced

N_LEVELS, N_ROWS = 8, 240
MODELS = {
    "logistic": lhx.Logistic(),
    "probit": lhx.GLM("binomial", "probit"),
    "poisson": lhx.GLM("poisson"),
    "negative_binomial": lhx.GLM("negative_binomial"),
    "gaussian": lhx.GLM("gaussian"),
    "gamma": lhx.GLM("gamma"),
}
SOUND = ["plain", "raw units", "weights", "ridge", "fixed", "no intercept", "the factor alone"]
SINGULAR = ["constant within levels", "a repeated column", "an empty level", "an empty reference"]
UNBOUNDED = ["a level of zeros", "a reference of zeros", "a dummy of zeros", "zeros and a repeated column"]


def draw(name, case, seed):
    rng = np.random.default_rng(seed)
    g, x, options = np.arange(N_ROWS) % N_LEVELS, rng.normal(size=(N_ROWS, 2)), {}
    eta = x @ [0.4, -0.3] + rng.normal(scale=0.4, size=N_LEVELS)[g]
    y = {
        "poisson": rng.poisson(np.exp(eta)),
        "negative_binomial": rng.poisson(np.exp(eta + 1) * rng.gamma(1, size=N_ROWS)),
        "gaussian": eta + rng.normal(size=N_ROWS),
        "gamma": np.exp(eta) * rng.gamma(3, size=N_ROWS),
    }.get(name, rng.logistic(size=N_ROWS) < eta) * 1.0
    if case == "raw units":
        x = x * [1e3, 1e-6] + [1.7e9, 0]
    if case == "constant within levels":
        x[:, 1] = rng.normal(size=N_LEVELS)[g]
    if "repeated" in case:
        x[:, 1] = 3 * x[:, 0]
    if "empty" in case:
        g[g == (3 if "level" in case else 0)] = 4
    if case == "a dummy of zeros":
        x[:, 1] = rng.random(N_ROWS) < 0.1
        y[x[:, 1] == 1] = 0
    elif "zeros" in case:
        y[g == (0 if "reference" in case else 3)] = 0
    options = {
        "weights": {"weights": rng.integers(3, size=N_ROWS)},
        "ridge": {"penalty": lhx.ridge(2.0)},
        "fixed": {"constraints": {"coef[0]": lhx.fixed(), "coef[4]": lhx.fixed()}},
    }.get(case, {})
    has_intercept, x = case not in ("no intercept", "the factor alone"), x[:, : 2 * (case != "the factor alone")]
    X = np.hstack([x, np.eye(N_LEVELS)[g][:, has_intercept:]])
    codes = replaced(lhx.sparse(scipy.sparse.csr_array(X)), _disjoint=(x.shape[1], X.shape[1]))
    return replaced(MODELS[name], intercept=has_intercept), X, codes, y, options


def both(model, X, codes, y, options):
    with warnings.catch_warnings(action="ignore", category=lhx.FitWarning):
        return [lhx.fit(model, None, (own, y), **options) for own in (codes, X)]


def flat(tree):
    return np.hstack(jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("name", "case"),
    [(name, case) for name in MODELS for case in SOUND + SINGULAR]
    + [(name, case) for name in list(MODELS)[:4] for case in UNBOUNDED],
)
def test_it_agrees_with_the_plain_engine(name, case):
    expected = "CONVERGED" if case in SOUND else "SINGULAR" if case in SINGULAR else "UNBOUNDED"
    for seed in range(3):
        wide, plain = both(*draw(name, case, seed))
        assert lhx.Status(int(wide.status)).name == lhx.Status(int(plain.status)).name == expected
        assert (wide.n_free, wide._at_supremum) == (plain.n_free, plain._at_supremum)
        np.testing.assert_array_equal(flat(wide.flagged), flat(plain.flagged))
        np.testing.assert_allclose(wide.objective, plain.objective, rtol=1e-9)
        errors = flat(plain.stderr)
        gaps = np.abs(flat(wide.params) - flat(plain.params))
        assert np.all(gaps[errors > 0] < 1e-6 * errors[errors > 0])
        scale = np.outer(*[np.where(errors > 0, errors, 1)] * 2)
        np.testing.assert_allclose(wide.cov / scale, plain.cov / scale, atol=1e-6)


def test_a_dispersion_on_its_bound():
    model, X, codes, _, _ = draw("negative_binomial", "plain", 0)
    wide, plain = both(model, X, codes, np.random.default_rng(0).binomial(6, 0.6, N_ROWS), {})
    assert wide.status == plain.status == lhx.Status.AT_BOUND
    np.testing.assert_array_equal(flat(wide.flagged), flat(plain.flagged))
    np.testing.assert_allclose(flat(wide.stderr), flat(plain.stderr), rtol=1e-6)


@pytest.mark.parametrize("name", ["gaussian", "logistic"])
def test_a_perfect_fit_is_unbounded(name):
    model, X, codes, _, _ = draw(name, "plain", 0)
    y = X @ np.arange(1.0, 10) / 7 + 1 if name == "gaussian" else X[:, 0] + X[:, 1] > 0
    assert both(model, X, codes, y, {})[0].status == lhx.Status.UNBOUNDED


def test_it_says_when_it_ran_out_of_steps():
    model, X, codes, y, _ = draw("logistic", "plain", 0)
    wide, _ = both(model, X, codes, y, {"max_steps": 1})
    assert (wide.status, wide.steps) == (lhx.Status.MAX_STEPS, 1)
    assert np.isnan(wide.cov).all()


def test_it_can_be_traced_and_differentiated():
    model, _, codes, y, _ = draw("poisson", "plain", 0)

    def estimate(strength):
        return lhx.fit(model, None, (codes, y), penalty=lhx.ridge(strength)).params.coef[3]

    value, slope = jax.jit(jax.value_and_grad(estimate))(2.0)
    np.testing.assert_allclose([value, slope], [estimate(2.0), (estimate(2.001) - estimate(1.999)) / 0.002], rtol=1e-5)


def test_in_float32():
    for case, expected in (("plain", "CONVERGED"), ("a level of zeros", "UNBOUNDED"), (SINGULAR[0], "SINGULAR")):
        model, X, codes, y, _ = draw("poisson", case, 0)
        narrow = codes.with_values(codes.values.astype(np.float32))
        with warnings.catch_warnings(action="ignore", category=lhx.FitWarning):
            wide, plain = lhx.fit(model, None, (narrow, y.astype(np.float32))), lhx.fit(model, None, (X, y))
        assert (lhx.Status(int(wide.status)).name, wide.cov.dtype) == (expected, np.float32)
        np.testing.assert_allclose(flat(wide.stderr), flat(plain.stderr), rtol=1e-3)
