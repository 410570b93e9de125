import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import LogisticRegression

import likelihax as lhx
from tests.cases import (
    D8,
    G4,
    LINE,
    assert_d8,
    close,
    flat,
    logistic,
    logistic_data,
    normal,
    quietly,
    status,
)
from tests.engine.corpus import rosenbrock

METHODS = {"newton": "newton", "lbfgs": "lbfgs", "bfgs": "bfgs", "adam": optax.adam(0.05), "optax": optax.lbfgs()}
X8, Y8 = D8


@pytest.mark.parametrize("method", METHODS)
def test_every_method_solves_d8(method):
    assert_d8(lhx.fit(lhx.Logistic(), None, D8, method=METHODS[method]))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_d8(self):
        assert_d8(self.variant(lambda data: lhx.fit(lhx.Logistic(), None, data))(D8))


@pytest.mark.parametrize("method", ["newton", "lbfgs", "bfgs", "adam"])
def test_rosenbrock_is_converged_at_its_maximum_and_nowhere_else(method):
    for max_steps in (0, 3, 10, 20, 40, None):
        with quietly():
            result = lhx.fit(rosenbrock, jnp.array([-1.2, 1]), None, method=METHODS[method], max_steps=max_steps)
        assert bool(result.converged) == bool(result.loglik > -1e-13), (max_steps, result)
    assert status(result) == "CONVERGED" and np.isnan(result.n_obs)
    close(result.params, [1, 1])


@pytest.mark.parametrize("method", ["newton", "lbfgs"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_units_change_nothing(method, by_hand):
    for factor, offset in ((1e-8, 0), (1e8, 0), (1, 2000)):
        model, start = (logistic, LINE) if by_hand else (lhx.Logistic(), None)
        result = lhx.fit(model, start, (X8 * factor + offset, Y8), method=method)
        slope = int(by_hand)
        assert status(result) == "CONVERGED"
        close(result.loglik, -4.498681)
        close([flat(result.params)[slope] * factor, flat(result.stderr)[slope] * factor], [2.197225, 1.632993], 2e-6)


def test_rows_counts_and_shares_are_one_likelihood():
    distinct, counts = ([0, 0, 1, 1], [0, 1, 0, 1]), np.array([3, 1, 1, 3])
    assert_d8(lhx.fit(lhx.Logistic(), None, distinct, weights=counts))
    for factor in (1 / 8, 1e-12, 1e12):
        result = lhx.fit(lhx.Logistic(), None, distinct, weights=counts * factor)
        close(flat(result.params), [2.197225, -1.098612])


def test_weight_zero_removes_a_row_of_nan():
    data, weights = (np.append(np.nan, X8), np.append(np.nan, Y8)), np.arange(9) > 0
    assert_d8(lhx.fit(lhx.Logistic(), None, data, weights=weights))
    close(flat(lhx.fit(logistic, LINE, data, weights=weights, chunk_size=4).stderr), [1.154701, 1.632993])
    with pytest.raises(ValueError, match=r"row 0.*chunk_size"):
        lhx.fit(logistic, LINE, data, weights=weights)
    for model, start in ((lhx.Logistic(), None), (logistic, LINE)):
        with pytest.raises(ValueError, match="NaN at row 0"):
            lhx.fit(model, start, data)


def test_expected_infinities_and_dependent_rows_are_left_alone():
    def autoregression(p, data):
        series, cap = data
        return -((jnp.minimum(series, cap)[1:] - p * series[:-1]) ** 2) / 2

    series, weights = np.array([1.0, 2, 1, 3, 2]), np.array([1, 0, 1, 1])
    result = lhx.fit(autoregression, 0, (series, np.full(5, np.inf)), weights=weights)
    close(result.params, (2 + 3 + 6) / (1 + 1 + 9))


@pytest.mark.parametrize("model", [lhx.Logistic(), logistic])
def test_chunks_give_the_same_fit(model):
    data, start = logistic_data(0), None if model is not logistic else {"intercept": 0, "slope": jnp.zeros(3)}
    whole, chunked = (lhx.fit(model, start, data, chunk_size=size) for size in (None, 30))
    chex.assert_trees_all_close((whole.params, whole.cov), (chunked.params, chunked.cov), rtol=1e-10)


def test_any_pytree_with_static_leaves():
    def loglik(p, data):
        assert (p["kind"], data["note"]) == ("normal", "text")
        return normal({"mean": p["mix"][0] + p["mix"][1]["shift"], "var": 5.0}, data["x"])

    start = {"kind": "normal", "mix": [0, {"shift": 1}], "none": None}
    result = lhx.fit(loglik, start, {"x": [0, 2, 4, 6], "note": "text"}, constraints={"mix[1].shift": lhx.fixed()})
    assert jax.tree.structure(result.params) == jax.tree.structure(start)
    assert (result.names, result.params["kind"], int(result.n_free)) == (("mix[0]", "mix[1].shift"), "normal", 1)
    close(result.params["mix"][0], 2)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result))


def test_every_parameter_may_be_fixed():
    result = lhx.fit(normal, {"mean": 3, "var": 5}, G4[0], constraints=lhx.fixed())
    assert (status(result), int(result.n_free)) == ("CONVERGED", 0)
    close(result.loglik, -2 * np.log(10 * np.pi) - 2)


def test_ridge_and_lasso_on_d8():
    for model, penalty in ((lhx.Logistic(), lhx.ridge(1.0)), (lhx.Logistic(penalty=lhx.ridge(0.25)), lhx.ridge(0.75))):
        result = lhx.fit(model, None, D8, penalty=penalty)
        close(flat(result.params), [0.668720, -0.334360])
        assert np.isnan(result.aic) and "penalised Hessian" in result.summary()
    by_function = lhx.fit(lhx.Logistic(), None, D8, penalty=lambda p: jnp.sum(p.coef**2) / 2)
    close(by_function.cov, result.cov)
    assert_d8(lhx.fit(lhx.Logistic(), None, D8, penalty=lhx.ridge(0)))

    result = lhx.fit(lhx.Logistic(), None, D8, penalty=lhx.lasso(0.5))
    close(flat(result.params), [1.021651, -0.510826])
    assert np.isnan(flat(result.stderr)).all()
    result = lhx.fit(lhx.Logistic(), None, D8, penalty=lhx.lasso(1.5))
    assert (result.params.coef[0], status(result)) == (0, "CONVERGED")


@pytest.mark.parametrize(("n_rows", "n_columns", "verdict"), [(60, 100, "CONVERGED"), (150, 400, "UNCERTIFIED")])
def test_lasso_meets_its_optimality_conditions_with_more_columns_than_rows(n_rows, n_columns, verdict):
    X, y = logistic_data(1, n_rows, n_columns)
    X = X + X[:, :1]
    result = lhx.fit(lhx.Logistic(), None, (X, y), penalty=lhx.lasso(3.0))
    coef, slope = result.params.coef, jax.grad(lambda p: lhx.Logistic()(p, (X, y)).sum())(result.params)
    assert status(result) == verdict and 0 < np.count_nonzero(coef) < n_rows
    close(slope.coef[coef != 0], 3 * np.sign(coef[coef != 0]), 1e-4)
    assert np.abs(slope.coef[coef == 0]).max() < 3


def test_a_large_fit_forms_no_hessian_and_says_so():
    X, y = logistic_data(2, 200, 400)
    result = lhx.fit(lhx.Logistic(), None, (X, y), penalty=lhx.ridge(2.0))
    assert (status(result), result.cov) == ("CONVERGED", None)
    by_hand = lhx.fit(logistic, {"intercept": 0.0, "slope": np.zeros(400)}, (X, y), penalty=lhx.ridge(2.0))
    assert (status(by_hand), by_hand.cov) == ("UNCERTIFIED", None)
    close(result.params.coef, LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-12).fit(X, y).coef_, 1e-5)
    with pytest.warns(lhx.FitWarning, match="MAX_STEPS"):
        lhx.fit(lhx.Logistic(), None, (X, y), penalty=lhx.ridge(2.0), max_steps=5)


@pytest.mark.parametrize("method", ["newton", "lbfgs", "adam"])
def test_tol_zero_runs_exactly_max_steps(method):
    with quietly():
        for steps in (2, 60):
            assert lhx.fit(lhx.Logistic(), None, D8, method=METHODS[method], tol=0, max_steps=steps).steps == steps


def test_starts_find_the_better_of_two_peaks():
    def cauchy(location, x):
        return -jnp.log1p((x - location) ** 2)

    x = [-5.0, -5.1, 5.0, 5.1, 4.9]
    assert lhx.fit(cauchy, -5, x).params < 0
    assert lhx.fit(cauchy, -5, x, starts=20, key=jax.random.key(1)).params > 4


@pytest.mark.parametrize("method", METHODS)
def test_float32_data_give_a_float32_fit_in_either_pass(method):
    start, options = {"intercept": 0, "slope": 1}, {"method": METHODS[method], "constraints": {"slope": lhx.positive()}}
    for y, verdict in ((Y8, "CONVERGED"), (1 - Y8, "AT_BOUND"), (X8 * Y8, "UNBOUNDED")):
        with quietly():
            result = lhx.fit(logistic, start, (np.float32(X8), np.float32(y)), **options)
        assert status(result) == verdict
        chex.assert_type(jax.tree.leaves((result.params, result.stderr, result.cov, result.aic)), np.float32)


def test_a_jitted_caller_is_traced_once(without_second_pass):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def slope(strength):
        return lhx.fit(lhx.Logistic(), None, D8, penalty=lhx.ridge(strength)).params.coef[0]

    close([slope(0.0), slope(1.0)], [2.197225, 0.668720])


def test_a_users_closed_form_is_used_and_judged():
    @dataclasses.dataclass
    class Rate:
        bias: float

        def __call__(self, rate, time):
            return jnp.log(rate) - rate * time

        def init(self, time, weights=None, key=None):
            return jnp.ones(())

        def statistics(self, time, weights):
            return weights.sum(), weights @ time

        def closed_form(self, statistics):
            return (statistics[0] - self.bias) / statistics[1]

    result = lhx.fit(Rate(0.0), None, [1.0, 3.0, 2.0])
    assert (status(result), int(result.steps)) == ("CONVERGED", 0)
    close([result.params, result.stderr], [0.5, 0.5 / np.sqrt(3)])
    with pytest.warns(lhx.FitWarning, match="STALLED"):
        lhx.fit(Rate(1.0), None, [1.0, 3.0, 2.0])
