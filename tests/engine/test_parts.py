"""A likelihood in parts, against the same one written as a single array; and starts from the data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, poisson

import likelihax as lhx
from tests.cases import close, flat, quietly, same

RNG = np.random.default_rng(0)
DATA = {"a": RNG.normal(5, 2, 30), "b": RNG.normal(6, 1, 12), "gain": 1.1}
START = {"mass": 4.0, "gain": 1.0}


def runs(p, d):
    return {"a": norm.logpdf(d["a"], p["mass"]), "b": norm.logpdf(d["b"], p["gain"] * p["mass"])}


def calibrated(p, d):
    return runs(p, d) | {"gain": norm.logpdf(d["gain"], p["gain"], 0.05)}


def whole(p, d):
    return jnp.hstack(list(calibrated(p, d).values()))


def test_a_counting_experiment_has_its_known_values():
    def experiment(p, d):
        signal, control = poisson.logpmf(d["on"], p["s"] + p["b"] * p["k"]), poisson.logpmf(d["off"], 4 * p["b"])
        return {"signal": signal, "control": control, "calibration": norm.logpdf(d["k"], p["k"], 0.1)}

    data, start = {"on": 25, "off": 40, "k": 1}, {"s": 5, "b": 5, "k": 1}
    result = lhx.fit(experiment, start, data, constraints=lhx.positive())
    close([result.params["s"], result.stderr["s"], result.params["b"], result.loglik], [15, 5.338539, 10, -3.913525])
    null = lhx.fit(experiment, start | {"s": 0}, data, constraints={"": lhx.positive(), "s": lhx.fixed()})
    close([lhx.lr_test(null, result).statistic, result.aic], [10.516012, 6 + 2 * 3.9135246])
    assert np.isnan(result.n_obs)
    close(lhx.sandwich(experiment, result, data).cov, result.cov)


def test_weights_go_by_part_and_only_rows_are_observations(tmp_path):
    weights = {"a": RNG.integers(3, size=30), "gain": 2}
    result = lhx.fit(calibrated, START, DATA, weights=weights)
    expected = lhx.fit(whole, START, DATA, weights=np.r_[weights["a"], np.ones(12), 2])
    close(
        flat((result.params, result.cov, result.loglik)), flat((expected.params, expected.cov, expected.loglik)), 1e-12
    )
    assert result.n_obs == weights["a"].sum() + 12
    lhx.save(tmp_path / "fit.npz", result)
    limits = lhx.profile(calibrated, lhx.load(tmp_path / "fit.npz"), DATA, "mass", weights=weights)
    assert limits.low < result.params["mass"] < limits.high


def test_a_measurement_adds_its_curvature_to_the_sandwich():
    result = lhx.fit(calibrated, START, DATA, constraints=lhx.positive())
    scores = np.column_stack(list(jax.jacobian(whole)(result.params, DATA).values()))[:-1]
    clusters = {"a": np.arange(30) // 5, "b": [f"other {row // 3}" for row in range(12)]}
    sums = np.add.reduceat(scores, [*range(0, 30, 5), *range(30, 42, 3)])
    for labels, rows in ((None, scores), (clusters, sums)):
        middle = rows.T @ rows + np.diag([0.05**-2, 0])
        close(lhx.sandwich(calibrated, result, DATA, labels).cov, result.cov @ middle @ result.cov, 1e-10)


def test_the_bootstrap_keeps_the_size_of_each_part():
    def apart(p, d):
        return tuple(norm.logpdf(rows, mean) for rows, mean in zip(d, p, strict=True))

    data = DATA["a"], DATA["b"][:3]
    resamples = lhx.bootstrap(apart, lhx.fit(apart, jnp.zeros(2), data), data, 0, 2000)
    close(resamples.stderr, np.broadcast_to([30**-0.5, 3**-0.5], (2000, 2)))
    close(resamples.params.std(axis=0), [rows.std() / len(rows) ** 0.5 for rows in data], 0, 0.05)
    with pytest.raises(ValueError, match="part gain is a scalar.*simulate="):
        lhx.bootstrap(calibrated, lhx.fit(calibrated, START, DATA), DATA, 0)


def test_a_batch_takes_parts_their_weights_and_a_start_from_each_set():
    data = {"a": RNG.normal([[5], [-500]], 1, (2, 30)), "b": RNG.normal([[6], [-550]], 1, (2, 12)), "gain": 1.1}
    weights, over = {"b": RNG.integers(1, 3, (2, 12))}, ("data[a]", "data[b]", "weights")

    def start(d):
        return {"mass": d["a"].mean(), "gain": d["gain"]}

    with quietly():
        close(
            lhx.fit_batch(calibrated, start, data, over=over[:2], max_steps=0, tol=0).params["mass"],
            data["a"].mean(axis=1),
        )
    second = {"a": data["a"][1], "b": data["b"][1], "gain": 1.1}
    alone = lhx.fit(calibrated, start, second, weights={"b": weights["b"][1]})
    same(lhx.fit_batch(calibrated, start, data, over=over, weights=weights)[1], alone)


def test_parts_have_derivatives_in_their_weights(without_second_pass):
    slopes = jax.jit(jax.grad(lambda b: lhx.fit(runs, START, DATA, weights={"b": b}).params["gain"]))(np.ones(12))
    close(slopes, (DATA["b"] - DATA["b"].mean()) / 12 / DATA["a"].mean(), 1e-10)


def test_a_part_that_is_a_mean_or_not_finite_is_named():
    with pytest.warns(lhx.FitWarning, match="divides by the number of rows"):
        lhx.fit(lambda p, d: (norm.logpdf(d["a"], p).mean(), norm.logpdf(p, 5)), 4.0, DATA)
    with pytest.warns(lhx.FitWarning, match="Row 1 of the part second is NaN"):
        lhx.fit(lambda p, x: {"first": -(p**2), "second": jnp.log(p + x)}, 1.0, [0.0, -2.0])


@pytest.mark.parametrize(
    ("loglik", "options", "message"),
    [
        (calibrated, {"weights": np.ones(43)}, "parts a, b, gain, so weights must go by part"),
        (calibrated, {"weights": {"b": np.ones(30)}}, r"part b have shape \(30,\), but its terms have \(12,\)"),
        (calibrated, {"weights": {"b": -np.ones(12)}}, "at least 0"),
        (calibrated, {"chunk_size": 5}, "returns parts"),
        (whole, {"weights": {"b": np.ones(12)}}, "returns a single array"),
        (lambda p, d: {"a": p["mass"] * jnp.ones((2, 2))}, {}, r"returned \(2, 2\)"),
    ],
)
def test_what_does_not_fit_the_parts_is_refused(loglik, options, message):
    with pytest.raises(ValueError, match=message):
        lhx.fit(loglik, START, DATA, **options)
