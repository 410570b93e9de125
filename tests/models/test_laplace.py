"""Latent variables in any likelihood, against TMB, the Kalman filter, quadrature and dense algebra."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy
from jax.scipy.stats import norm, poisson, t

import likelihax as lhx
from likelihax.models.laplace import structure
from likelihax.support.trees import replaced

SCALES = {"sigma": lhx.positive(), "third": lhx.positive()}
STATIONARY = {"sigma": lhx.positive(), "third": lhx.interval(-1, 1)}
START = {"level": 0.0, "sigma": 0.3, "third": 0.8}


def autoregression(p, u):
    first = norm.logpdf(u[0], 0, p["sigma"] / jnp.sqrt(1 - p["third"] ** 2))
    return first, norm.logpdf(u[1:], p["third"] * u[:-1], p["sigma"])


def volatility(p, u, change):
    return autoregression(p, u), norm.logpdf(change, 0, jnp.exp((p["level"] + u) / 2))


def counts(p, u, count):
    return {"path": autoregression(p, u), "counts": poisson.logpmf(count, jnp.exp(p["level"] + u))}


def local_level(p, u, flow):
    return norm.logpdf(u[1:], u[:-1], p["sigma"]), norm.logpdf(flow, u, p["third"])


def grid(side):
    steps = scipy.sparse.diags([-1.0, 1.0], [0, 1], (side - 1, side))
    return [scipy.sparse.kronsum(steps.T @ steps, steps.T @ steps), scipy.sparse.identity(side**2)]


def lattice(p, u, count):
    weights = [p["sigma"] ** -2, (p["third"] / p["sigma"]) ** 2]
    return lhx.gmrf_logpdf(u, weights, grid(30)), poisson.logpmf(count, jnp.exp(p["level"] + u))


@pytest.mark.parametrize(
    ("case", "joint", "start", "constraints"),
    [
        ("latent_volatility", volatility, START, STATIONARY),
        ("latent_counts", counts, START, STATIONARY),
        ("latent_level", local_level, {"level": 0.0, "sigma": 10.0, "third": 100.0}, SCALES | {"level": lhx.fixed()}),
        ("latent_lattice", lattice, {"level": 0.0, "sigma": 1.0, "third": 0.5}, SCALES),
    ],
)
def test_fits_and_modes_are_tmbs(data_folder, case, joint, start, constraints):
    expected = json.loads((data_folder / "inference" / "results.json").read_text())[case]
    data = pd.read_csv(data_folder / "inference" / expected["data"]).iloc[:, -1]
    model = lhx.laplace(joint, np.zeros(len(data)))
    result = lhx.fit(model, start, data, constraints=constraints)
    table, found = result.to_frame(), model.latent(result, data)
    assert result.status_name == "CONVERGED" and abs(result.loglik - expected["loglik"]) < 1e-4
    assert np.all(np.abs(table.estimate - expected["estimate"]) <= np.array(expected["se"]) / 100)
    np.testing.assert_allclose(table.stderr, expected["se"], rtol=0.01)
    assert np.all(
        np.abs(np.asarray(found.mode)[expected["at"]] - expected["mode"]) < np.array(expected["mode_se"]) / 100
    )
    np.testing.assert_allclose(np.asarray(found.stderr)[expected["at"]], expected["mode_se"], rtol=0.01)
    assert ("unchecked" in result.summary()) == (case == "latent_lattice")
    if case == "latent_lattice":
        gap = model.check(result, data, jax.random.key(0))
        assert np.isnan(gap.gap) and np.isnan(gap.stderr) and "degenerate" in gap.reason in str(gap)


def test_crossed_effects_are_the_formulas(data_folder):
    frame = pd.read_csv(data_folder / "regression" / "mating.csv").rename(columns=str.lower)
    data = {"y": frame.mate, **{name: pd.factorize(frame[name])[0] for name in ("female", "male")}}

    def mating(p, u, d):
        odds = p["intercept"] + p["sd"][0] * u["female"][d["female"]] + p["sd"][1] * u["male"][d["male"]]
        return jax.tree.map(norm.logpdf, u), jax.nn.log_sigmoid((2 * d["y"] - 1) * odds)

    model = lhx.laplace(mating, {name: np.zeros(data[name].max() + 1) for name in ("female", "male")})
    result = lhx.fit(model, {"intercept": 0.0, "sd": np.ones(2)}, data, constraints={"sd": lhx.positive()})
    expected = lhx.fit_frame(lhx.GLM("binomial"), "mate ~ (1 | female) + (1 | male)", frame, nodes=1)
    expected = expected.with_errors("observed").result
    np.testing.assert_allclose(result.loglik, expected.loglik, rtol=1e-10)
    for column in ("estimate", "stderr"):
        np.testing.assert_allclose(sorted(result.to_frame()[column]), sorted(expected.to_frame()[column]), rtol=1e-5)


def noisy(p, u, y):
    return autoregression(p, u["path"]), norm.logpdf(y, p["level"] + u["path"], 0.5)


def kalman(p, y):
    def update(state, seen):
        mean, variance = state
        gain, term = variance / (variance + 0.25), norm.logpdf(seen, p["level"] + mean, jnp.sqrt(variance + 0.25))
        mean, variance = mean + gain * (seen - p["level"] - mean), variance * (1 - gain)
        return (p["third"] * mean, p["third"] ** 2 * variance + p["sigma"] ** 2), term

    return jax.lax.scan(update, (0.0, p["sigma"] ** 2 / (1 - p["third"] ** 2)), y)[1].sum()


def series(count, length=40):
    rng = np.random.default_rng(0)
    return (
        1 + scipy.signal.lfilter([1], [1, -0.7], rng.normal(size=(count, length))) + rng.normal(0, 0.5, (count, length))
    )


class TestALinearGaussianModel:
    model, y = lhx.laplace(noisy, {"path": np.zeros(40)}), series(1)[0]

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls):
        return lhx.fit(cls.model, START | {"third": 0.0}, cls.y, constraints=STATIONARY)

    @pytest.fixture(scope="class")
    @classmethod
    def posterior(cls, result):
        """The mean as a function of the flat parameters, and the covariance given them and with their uncertainty."""

        def given(level, sigma, third):
            prior = sigma**2 / (1 - third**2) * third ** np.abs(np.subtract.outer(*[np.arange(40)] * 2))
            cov = np.linalg.inv(np.linalg.inv(prior) + 4 * np.eye(40))
            return 4 * cov @ (cls.y - level), cov

        theta = result.to_frame().estimate.to_numpy()
        slopes = np.transpose([(given(*theta + h)[0] - given(*theta - h)[0]) / 2e-6 for h in 1e-6 * np.eye(3)])
        return *given(*theta), slopes

    def test_it_is_its_kalman_filter(self, result):
        expected = lhx.fit(kalman, START, self.y, constraints=STATIONARY)
        np.testing.assert_allclose(result.loglik, expected.loglik, rtol=1e-12)
        np.testing.assert_allclose(result.to_frame().estimate, expected.to_frame().estimate, rtol=1e-8)
        np.testing.assert_allclose(result.cov, expected.cov, rtol=1e-5)
        np.testing.assert_allclose(self.model(START, list(self.y)), kalman(START, self.y), rtol=1e-12)
        limits, exact = (lhx.profile(*both, self.y, "sigma") for both in ((self.model, result), (kalman, expected)))
        np.testing.assert_allclose([limits.low, limits.high], [exact.low, exact.high], rtol=1e-6)
        gap = self.model.check(result, self.y, 0)
        assert abs(gap.gap) < 1e-9 and gap.stderr < 1e-9 and not gap.reason

    def test_modes_and_draws_are_the_posteriors(self, result, posterior):
        (mean, cov, slopes), found = posterior, self.model.latent(result, self.y)
        np.testing.assert_allclose(found.mode["path"], mean, atol=1e-10)
        np.testing.assert_allclose(found.stderr["path"] ** 2, np.diag(cov + slopes @ result.cov @ slopes.T), rtol=1e-6)
        draws = np.asarray(self.model.sample(result, self.y, jax.random.key(0), 20_000)["path"])
        assert np.abs(draws.mean(axis=0) - mean).max() < 0.015 and np.abs(np.cov(draws.T) - cov).max() < 0.01

    @pytest.mark.parametrize("rows", [np.eye(40)[::7] * 2, np.eye(40)[:3] - np.eye(40)[-3:]], ids=["one each", "two"])
    def test_a_function_of_both_has_the_errors_of_both(self, result, posterior, rows):
        (mean, cov, slopes), level = posterior, np.eye(3)[0]
        found = self.model.delta(result, self.y, lambda p, u: p["level"] + rows @ u["path"])
        total = rows @ cov @ rows.T + (level + rows @ slopes) @ result.cov @ (level + rows @ slopes).T
        np.testing.assert_allclose(found.value, result.params["level"] + rows @ mean, atol=1e-10)
        np.testing.assert_allclose(found.stderr**2, np.diag(total), rtol=1e-6)

    def test_it_has_no_rows_and_knows_its_data(self, result):
        with pytest.raises(ValueError, match="simulate="):
            lhx.fit(self.model, START, self.y, weights=np.ones(40))
        with pytest.raises(ValueError, match="simulate="):
            lhx.bootstrap(self.model, result, self.y, 0)
        with pytest.raises(ValueError, match="the same ones as the fit"):
            self.model.latent(result, self.y + 1)

    def test_a_batch_shares_the_pattern(self):
        y = series(3)
        fits = lhx.fit_batch(self.model, START, y, constraints=STATIONARY)
        expected = lhx.fit_batch(kalman, START, y, constraints=STATIONARY)
        np.testing.assert_allclose(fits.to_frame().estimate, expected.to_frame().estimate, rtol=1e-8)
        alone = self.model.latent(fits[2], y[2])
        np.testing.assert_allclose(self.model.latent(fits, y).stderr["path"][2], alone.stderr["path"], rtol=1e-10)

    def test_a_fit_has_derivatives_in_its_data(self, without_second_pass):
        def estimate(loglik):
            return jax.jit(jax.grad(lambda y: lhx.fit(loglik, START, y, constraints=STATIONARY).params["sigma"]))(
                self.y
            )

        np.testing.assert_allclose(estimate(self.model), estimate(kalman), atol=1e-9)


def test_the_written_out_derivatives_are_the_automatic_ones():
    """With a determinant in the density, a border, and a third derivative in every latent variable."""

    def joint(p, u, count):
        field = lhx.gmrf_logpdf(u["field"], [p[0], p[1] ** 2], grid(5))
        return field, norm.logpdf(u["all"], p[2]), poisson.logpmf(count, jnp.exp(u["all"] + p[2] * u["field"]))

    theta, count = np.array([0.8, 1.3, 0.6]), np.arange(25) % 4
    model = lhx.laplace(joint, {"field": np.zeros(25), "all": 0.0})._analysed(theta, count)
    assert model._structure.band.border == 1

    @jax.jit
    def both(theta):
        found = replaced(model, _mode=model._search(theta, count, model._start))
        automatic = jax.value_and_grad(found)(theta, count), -jax.hessian(found)(theta, count)
        return automatic, found.expansion(theta, count, None, np.eye(3))

    for automatic, written in zip(*map(jax.tree.leaves, both(theta)), strict=True):
        np.testing.assert_allclose(written, automatic, rtol=1e-9)


def densely(joint, params, data, start):
    """Laplace's approximation with a dense Hessian, at the maximum nearest to the start."""

    def loss(u):
        return -sum(map(jnp.sum, jax.tree.leaves(joint(params, u, data))))

    value, hessian = jax.jit(jax.value_and_grad(loss)), jax.jit(jax.hessian(loss))
    best = scipy.optimize.minimize(value, start, jac=True, hess=hessian, method="trust-exact", tol=1e-11)
    return -best.fun - np.linalg.slogdet(hessian(best.x) / (2 * np.pi))[1] / 2


def by_scan(p, u, y):
    return jax.lax.scan(lambda last, now: (now, norm.logpdf(now, p * jnp.tanh(last))), 0.0, u)[1], norm.logpdf(y, u)


def with_a_threshold(p, u, y):
    """At the start, no variable depends on another."""
    return norm.logpdf(u[1:], jnp.where(u[:-1] > 0.5, p * (u[:-1] - 0.5) ** 3 / 50, 0)), norm.logpdf(y, u)


def with_heavy_tails(p, u, y):
    """At the start, it is far from concave."""
    return norm.logpdf(jnp.diff(u, 2), 0, p), t.logpdf(y + 6, 3, u)


def by_a_triangle(p, u, y):
    whitened = jax.scipy.linalg.solve_triangular(jnp.array([[1, 0], [p, 1]]), u.reshape(2, -1), lower=True)
    return norm.logpdf(whitened), -jnp.cosh(y - u)


@pytest.mark.parametrize("joint", [by_scan, with_a_threshold, with_heavy_tails, by_a_triangle])
def test_any_code_gives_its_pattern(joint):
    y = series(1, 12)[0]
    expected = densely(joint, 0.5, y, y + 6 * (joint is with_heavy_tails))
    np.testing.assert_allclose(lhx.laplace(joint, np.zeros(12))(0.5, y), expected, rtol=1e-8)


def test_traced_indices_take_every_pair_or_are_refused():
    def paired(p, u, d):
        return norm.logpdf(u), norm.logpdf(p + u[d[0]] - u[::-1][d[1]])

    pairs = np.random.default_rng(0).integers(0, 6, (2, 9))
    found = jax.jit(lhx.laplace(paired, np.zeros(6)))(1.0, pairs)
    np.testing.assert_allclose(found, densely(paired, 1.0, pairs, np.zeros(6)), rtol=1e-10)
    with pytest.raises(ValueError, match="close over those indices"):
        jax.jit(lhx.laplace(paired, np.zeros(5000)))(1.0, pairs)


def test_a_missed_entry_is_no_silent_answer(monkeypatch):
    find = structure.find_pattern
    monkeypatch.setattr(structure, "find_pattern", lambda *given: [part[1:] for part in find(*given)])
    with pytest.warns(lhx.FitWarning, match="entries that were not seen"):
        result = lhx.fit(lhx.laplace(noisy, {"path": np.zeros(40)}), START, series(1)[0], constraints=STATIONARY)
    assert result.status_name == "NONFINITE"


def test_a_variable_without_a_maximum_fails_the_fit():
    def forgetful(p, u, y):
        return norm.logpdf(y, p + u[0] - u[1])

    with pytest.warns(lhx.FitWarning, match="NONFINITE.*Each needs a density"):
        lhx.fit(lhx.laplace(forgetful, np.zeros(2)), 0.0, [1.0, 2.0])


def test_a_poor_approximation_is_flagged_and_its_gap_is_quadratures():
    def rows(p, u, y):
        return jax.nn.log_sigmoid((2 * y - 1) * (p["mean"] + p["sd"] * u))

    rng = np.random.default_rng(0)
    y = (rng.logistic(size=(2, 400)) < rng.normal(0, 2, 400)).astype(int)
    model = lhx.laplace(lambda p, u, y: (norm.logpdf(u).sum(), rows(p, u, y).sum()), np.zeros(400))
    with pytest.warns(lhx.FitWarning, match="would move sd by more than a standard error"):
        result = lhx.fit(model, {"mean": 0.0, "sd": 1.0}, y, constraints={"sd": lhx.positive()})
    assert result.converged and np.isnan(result.stderr["sd"]) and result.stderr["mean"] > 0
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    exact = np.log(np.exp(rows(result.params, nodes, y[..., None]).sum(axis=0)) @ weights / weights.sum()).sum()
    gap = model.check(result, y, jax.random.key(1))
    assert abs(gap.gap - (exact - result.loglik)) < 3 * gap.stderr < gap.gap / 5


def test_a_field_has_the_normal_density():
    matrices, fields = grid(4), np.random.default_rng(0).normal(size=(2, 16))
    expected = scipy.stats.multivariate_normal(cov=np.linalg.inv((2 * matrices[0] + 3 * matrices[1]).toarray()))
    density = jax.jit(lambda u, weights: lhx.gmrf_logpdf(u, weights, matrices))
    np.testing.assert_allclose(density(fields, [2, 3]), expected.logpdf(fields), rtol=1e-12)
    np.testing.assert_allclose(density(fields[0].reshape(4, 4), [2, 3]), expected.logpdf(fields[0]), rtol=1e-12)
    assert np.isnan(jax.vmap(density, (None, 0))(fields[0], np.outer(np.linspace(0.1, 9, 50), [1, 0]))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lhx.laplace(np.zeros(3), counts), "takes a function"),
        (lambda: lhx.laplace(counts, {}), "holds no numbers"),
        (lambda: lhx.laplace(counts, {"h": [0, np.nan]}), r"h\[1\] is not finite"),
        (lambda: lhx.laplace(lambda p, u, y: None, 0.0)(0.0, [1.0]), "returned nothing"),
        (lambda: lhx.gmrf_logpdf(np.ones(9), [1], grid(3)), "one number for each of the 2"),
        (lambda: lhx.gmrf_logpdf(np.ones(8), [1, 1], grid(3)), "Give it 9 values"),
        (lambda: lhx.gmrf_logpdf(np.ones(2), [1], [np.tri(2)]), "not symmetric"),
        (lambda: lhx.gmrf_logpdf(np.ones(2), [1], [jnp.eye(2)]), "close over them"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
