import jax
import jax.numpy as jnp
import numpy as np
import pytest

import likelihax as lhx
from tests.cases import D8, G4, SEPARATED, close, logistic, logistic_data, normal

X, Y = logistic_data(3, 40)
START = {"intercept": 0.0, "slope": jnp.full(3, 0.5)}
DIRECTION = np.random.default_rng(0).random(X.shape)


def summarise(result):
    errors = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(result.stderr)])
    return jnp.concatenate(
        [*(jnp.ravel(leaf) for leaf in jax.tree.leaves(result.params)), result.loglik[None], errors[:1]]
    )


FITS = {
    "ridge": (lambda t: lhx.fit(lhx.Logistic(), None, (X, Y), penalty=lhx.ridge(t)), "CONVERGED"),
    "lasso": (lambda t: lhx.fit(lhx.Logistic(), None, (X, Y), penalty=lhx.lasso(3 * t)), "CONVERGED"),
    "bound": (
        lambda t: lhx.fit(logistic, START, (X + t * DIRECTION, Y), constraints={"slope": lhx.positive()}),
        "AT_BOUND",
    ),
    "closed form": (
        lambda t: lhx.fit(lhx.GDA("diag", t / 4), None, (X, Y), weights=1 + t * DIRECTION[:, 0]),
        "CONVERGED",
    ),
}


@pytest.mark.parametrize("name", FITS)
def test_first_and_second_derivatives_match_finite_differences(name, without_second_pass):
    fit, verdict = FITS[name]
    result = fit(1.0)
    assert result.status == lhx.Status[verdict]
    if name == "lasso":
        assert 0 < np.count_nonzero(result.params.coef) < 3
    finite = np.isfinite(summarise(result))
    mixture = np.random.default_rng(1).normal(size=finite.sum())

    def value(t):
        return summarise(fit(t))[finite] @ mixture

    step = 1e-3
    below, at, above = value(1 - step), value(1.0), value(1 + step)
    slope, curvature = jax.jit(lambda t: jax.jvp(jax.grad(value), (t,), (1.0,)))(1.0)
    close(slope, (above - below) / (2 * step), rtol=1e-5)
    close(curvature, (above - 2 * at + below) / step**2, atol=1e-4, rtol=1e-3)


def test_the_derivative_at_weight_zero_sees_the_real_row(without_second_pass):
    data, weights = (np.append(D8[0], [3.0, np.nan]), np.append(D8[1], [0, 0])), np.append(np.ones(8), [0, 0])

    def slope(weights):
        return lhx.fit(lhx.Logistic(), None, data, weights=weights).params.coef[0]

    close(jax.grad(slope)(weights)[8], (slope(weights + 1e-7 * np.eye(10)[8]) - slope(weights)) / 1e-7, rtol=1e-4)


def test_values_that_the_likelihood_closes_over_and_fixed_values(without_second_pass):
    def variance(shift, mean):
        constraints = {"mean": lhx.fixed(), "var": lhx.positive()}
        return lhx.fit(
            lambda p, x: normal(p, x + shift), {"mean": mean, "var": 1.0}, G4[0], constraints=constraints
        ).params["var"]

    close(jax.grad(variance, (0, 1))(1.0, 0.0), [8, -8])


def test_a_batch_is_differentiable_and_a_failed_member_gives_nan():
    def slopes(x):
        labels = np.stack([SEPARATED[1], [0, 0, 0, 1, 0, 1, 1]])
        return lhx.fit_batch(lhx.Logistic(), None, (x * SEPARATED[0], labels), over="data[1]").params.coef[:, 0]

    close(jax.jacfwd(slopes)(1.0), [np.nan, -np.log(6)], equal_nan=True)


def test_without_a_hessian():
    X, y = logistic_data(2, 100, 320)

    def size(strength):
        return jnp.sum(lhx.fit(lhx.Logistic(), None, (X, y), penalty=lhx.ridge(strength)).params.coef ** 2)

    close(jax.grad(size)(5.0), (size(5.02) - size(4.98)) / 0.04, rtol=1e-3)


def test_a_single_failed_fit_has_a_forward_derivative_of_nan():
    def slope(scale):
        return lhx.fit(lhx.Logistic(), None, (scale * np.array([0.0, 0, 1, 1]), [0, 0, 1, 1])).params.coef

    assert np.isnan(jax.jacfwd(slope)(1.0)).all()
