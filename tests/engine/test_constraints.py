import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import likelihax as lhx
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.parameters.transform import Transform
from tests.cases import close, coin, status

MATRIX = np.array([[2.0, 0.5], [0.5, 1.0]])
POINTS = {
    "positive": (lhx.positive(), [0.5, 2.0], 2),
    "interval": (lhx.interval(-1, 3), [0.5, 2.0], 2),
    "upper bound": (lhx.interval(-np.inf, 3), [0.5, 2.0], 2),
    "simplex": (lhx.simplex(0), [[0.2, 0.5], [0.7, 0.1], [0.1, 0.4]], 4),
    "sum_to_zero": (lhx.sum_to_zero(1), [[1.0, 2, -3], [0, 1, -1]], 4),
    "positive_definite": (lhx.positive_definite(), [MATRIX, 2 * MATRIX], 6),
    "ordered": (lhx.ordered(), [-1.0, 0.5, 4.0], 3),
}


@pytest.mark.parametrize("name", POINTS)
def test_each_constraint_is_a_bijection_with_no_spare_coordinate(name):
    constraint, value, n_free = POINTS[name]
    theta = jnp.ravel(np.array(value))
    transform = Transform(dataclasses.replace(Layout.of(np.array(value)), constraints=(("", constraint),)))
    u = transform.to_free(theta, theta)
    close(transform.to_natural(u, theta), theta, 1e-14)
    assert len(u) == n_free == np.linalg.matrix_rank(jax.jacfwd(transform.to_natural)(u, theta))
    for move in np.random.default_rng(0).normal(size=(10, n_free)):
        elsewhere = transform.to_natural(u + move, theta)
        transform.check(np.asarray(elsewhere))
        close(transform.to_free(elsewhere, theta), u + move, 1e-12)


def die(prob, face):
    return jnp.log(prob[face])


def test_a_simplex_has_the_multinomial_covariance_and_any_entry_can_reach_its_bound():
    for counts in ([5, 3, 2], [0, 6, 4], [6, 4, 0], [0, 0, 10]):
        result = lhx.fit(die, jnp.array([0.6, 0.2, 0.2]), jnp.arange(3), weights=counts, constraints=lhx.simplex())
        prob = np.array(counts) / 10
        inside = (prob > 0) & (prob < 1)
        assert status(result) == ("CONVERGED" if inside.all() else "AT_BOUND")
        assert result.flagged.tolist() == (~inside).tolist()
        close(result.params, prob, 1e-9)
        cov = np.where(np.outer(inside, inside), (np.diag(prob) - np.outer(prob, prob)) / 10, np.nan)
        close(result.cov, cov, equal_nan=True)


def test_fixed_entries_of_a_simplex_leave_the_rest_their_share():
    constraints = {"[six]": lhx.fixed(), "params": lhx.simplex()}
    names = {"params": ["one", "two", "six"]}
    result = lhx.fit(die, jnp.array([0.25, 0.25, 0.5]), [0, 0, 0, 1, 2], constraints=constraints, names=names)
    close(result.params, [0.375, 0.125, 0.5])
    assert (int(result.n_free), result.stderr[2]) == (1, 0)


def test_a_probability_on_either_bound():
    for heads, expected in ((0, 0), (1, 1)):
        result = lhx.fit(coin, 0.5, [heads] * 3, constraints=lhx.interval(0, 1))
        assert (status(result), bool(result.flagged)) == ("AT_BOUND", True)
        close(result.params, expected, 1e-12)
    close(lhx.fit(coin, 0.5, [0, 0, 0], constraints=lhx.interval(0, 1), penalty=lhx.pseudocounts(1)).params, 0.2)


def test_intervals_stay_inside_the_constraints():
    result = lhx.fit(coin, 0.5, [1] + [0] * 9, constraints=lhx.interval(0, 1))
    log_odds = np.log(1 / 9) + 1.959964 * np.array([-1, 1]) / np.sqrt(0.9)
    close(result.conf_int(), 1 / (1 + np.exp(-log_odds)))


def test_a_covariance_on_its_bound():
    def random_effects(cov, x):
        return jax.scipy.stats.multivariate_normal.logpdf(x, jnp.zeros(2), cov + jnp.eye(2))

    x = np.array([[3.0, 3], [-3, -3], [0.5, -0.5], [-0.5, 0.5]])
    result = lhx.fit(random_effects, jnp.eye(2), x, constraints=lhx.positive_definite())
    assert status(result) == "AT_BOUND"
    close(result.params, np.full((2, 2), 4.0))
