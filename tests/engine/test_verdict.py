import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from jax.scipy.special import gammaln

import likelihax as lhx
from benchmarks import nist, separation
from tests.cases import D8, G4, LINE, P6, SEPARATED, close, flat, logistic, normal, poisson, quietly, status

VARIANCE = {"var": lhx.positive()}


def failing(message, *arguments, **options):
    with pytest.warns(lhx.FitWarning, match=message) as caught:
        result = lhx.fit(*arguments, **options)
    assert len(caught) == 1 and caught[0].filename == __file__ and not result.converged
    return result


@pytest.mark.parametrize("method", ["newton", "lbfgs", optax.adam(0.1)], ids=["newton", "lbfgs", "adam"])
def test_separation_flags_the_slope_alone(method):
    result = failing("UNBOUNDED.*Flagged: slope\\. .*ridge", logistic, LINE, SEPARATED, method=method)
    assert np.isfinite(flat(result.params)).all() and np.isnan(result.stderr["slope"])


def test_separation_in_the_built_in_model_and_its_remedies():
    result = failing(r"UNBOUNDED.*Flagged: coef\[0\]\. ", lhx.Logistic(), None, SEPARATED)
    close([result.params.intercept, result.stderr.intercept], [0, 1])
    close(lhx.Logistic().predict_proba(result.params, [0, 1])[:, 1], [0.5, 1])
    for options in ({"tol": 1e-2}, {"params": result.params}, {"params": result.params._replace(coef=[900.0])}):
        failing("UNBOUNDED", lhx.Logistic(), data=SEPARATED, **{"params": None, **options})
    assert lhx.fit(lhx.Logistic(), None, SEPARATED, penalty=lhx.ridge(1.0)).converged
    close(flat(lhx.fit(lhx.Logistic(), None, SEPARATED, penalty=lhx.firth()).params), [1.945910, 0])
    close(flat(lhx.fit(logistic, LINE, SEPARATED, penalty=lhx.firth()).params), [0, 1.945910])


def test_separation_under_a_constraint_a_penalty_and_a_scalar_total():
    start, halves = {"intercept": 0, "slope": 1}, (np.arange(7.0), np.arange(7) > 3)
    for data in (SEPARATED, (halves[0], halves[1] * 1.0)):
        failing("UNBOUNDED", logistic, start, data, constraints={"slope": lhx.positive()})
    failing("UNBOUNDED", lambda p, data: logistic(p, data).sum(), LINE, SEPARATED)
    failing("UNBOUNDED.*intercept", lhx.Logistic(), None, (D8[0], np.ones(8)), penalty=lhx.lasso(1.0))


def test_poisson_regressions():
    failing(r"UNBOUNDED.*Flagged: slope\. ", poisson, LINE, ([0.0, 0, 1, 1], [2.0, 3, 0, 0]))
    perfect = lhx.fit(poisson, LINE, ([0, 1], [2, 5]))
    close([flat(perfect.params), flat(perfect.stderr)], [[0.693147, 0.916291], [0.707107, 0.836660]])
    huge = lhx.fit(poisson, LINE, ([0.0, 0, 1000, 1000], [1e6, 3e6, 2e7, 4e7]))
    close(flat(huge.params), [14.508658, 0.002708050], atol=0, rtol=1e-7)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_repeated_column_is_singular(by_hand):
    model, start = (logistic, {"intercept": 0, "slope": np.array([1, -2])}) if by_hand else (lhx.Logistic(), None)
    result = failing("SINGULAR", model, start, (np.column_stack([D8[0], D8[0]]), D8[1]))
    errors, flagged = flat(result.stderr), flat(result.flagged)
    assert flagged.tolist() == ([False, True, True] if by_hand else [True, True, False])
    close([result.loglik, *errors[~flagged]], [-4.498681, 1.154701])
    assert np.isnan(errors[flagged]).all()


def test_other_ways_to_be_unidentified():
    start = {"a": 1.0, "b": 2.0, "var": 1.0}
    for mean, flagged in ((lambda p: p["a"] * p["b"], "a, b"), (lambda p: p["a"], "b")):
        result = failing(
            f"SINGULAR.*Flagged: {flagged}\\.",
            lambda p, x: normal({**p, "mean": mean(p)}, x),
            start,
            G4[0],
            constraints=VARIANCE,
        )
        close(result.stderr["var"], 5 / np.sqrt(2))


def negative_binomial(mean, size, y):
    return (
        gammaln(y + size) - gammaln(size) - gammaln(y + 1) - size * jnp.log1p(mean / size) - y * jnp.log1p(size / mean)
    )


def test_underdispersion_is_a_bound_in_the_dispersion_and_a_ray_in_the_size():
    y, start = [2, 3, 2, 3, 2, 3], {"mean": 1, "k": 1}
    # This formula is mostly rounding near the bound, so where a climb ends depends on its start.
    starts = {"mean": np.geomspace(1, 4, 200), "k": np.geomspace(1, 1 / 20, 200) * np.resize([1, 7], 200)}
    with quietly():
        results = lhx.fit_batch(
            lambda p, y: negative_binomial(p["mean"], 1 / p["k"], y),
            starts,
            y,
            over="params",
            constraints=lhx.positive(),
        )
    sound, result = results[results.converged], results[0]
    assert len(sound) > 190 and (sound.status == lhx.Status.AT_BOUND).all()
    close(sound.loglik, np.full(len(sound), -8.710359), 1e-4)
    assert status(result) == "AT_BOUND" and result.flagged == {"k": True, "mean": False}
    close([result.params["mean"], result.loglik, result.stderr["mean"]], [2.5, -8.710359, np.sqrt(2.5 / 6)])
    failing(
        "UNBOUNDED.*Flagged: k\\.",
        lambda p, y: negative_binomial(p["mean"], p["k"], y),
        start,
        y,
        constraints=lhx.positive(),
    )


def test_a_start_near_a_bound_is_no_maximum_at_it():
    result = lhx.fit(normal, {"mean": 0, "var": 1e-12}, G4[0], constraints=VARIANCE)
    assert status(result) == "CONVERGED"
    close(flat(result.params), [3, 5])
    added = lhx.fit(
        lambda p, x: normal({**p, "var": 1 + p["var"]}, x), {"mean": 0, "var": 1e-30}, G4[0], constraints=VARIANCE
    )
    assert status(added) == "CONVERGED"
    close(flat(added.params), [3, 4])


def test_a_collapse_is_named_from_any_start(without_post_mortem):
    means, variances = 1 + 0.3 * np.random.default_rng(0).uniform(-2, 2, (2, 60))
    start, x = {"mean": means, "var": variances}, np.tile([[0.3], [2], [1000]], (20, 3))
    with quietly():
        result = lhx.fit_batch(normal, start, x, over=("params", "data"), constraints=VARIANCE)
    assert (result.status == lhx.Status.UNBOUNDED).all()


@pytest.mark.parametrize("value", [2.0, 0.0])
def test_a_collapsing_variance_and_its_remedy(value):
    x = np.full(3, value)
    result = failing("UNBOUNDED.*var.*floor", normal, {"mean": 1, "var": 1}, x, constraints=VARIANCE)
    assert np.isfinite(result.loglik)
    failing("UNBOUNDED", lambda p, x: normal({"mean": p[0], "var": jnp.exp(p[1])}, x), jnp.ones(2), x)
    floored = lhx.fit(normal, {"mean": 1, "var": 1}, x, constraints={"var": lhx.interval(0.01, np.inf)})
    assert status(floored) == "AT_BOUND"


@pytest.mark.parametrize("method", ["newton", "lbfgs"])
def test_a_saddle_is_left_or_reported(method):
    with quietly():
        result = lhx.fit(lambda p, _: -((p[0] ** 2 - 1) ** 2) - p[1] ** 2, jnp.zeros(2), None, method=method)
    assert status(result) == ("CONVERGED" if method == "newton" else "STALLED")
    close(jnp.abs(result.params), [method == "newton", 0])


@pytest.mark.parametrize(
    "function",
    [lambda p: p, lambda p: p**3, lambda p: -jnp.abs(p - 0.3), lambda p: -jnp.exp(-p), lambda p: 0 * p],
    ids=["line", "inflection", "kink", "asymptote", "constant"],
)
def test_no_smooth_maximum_is_never_converged(function):
    failing("The fit is", lambda p, _: function(p), -1.0, None)


def test_out_of_steps_and_a_start_with_no_likelihood():
    result = failing("MAX_STEPS.*max_steps", poisson, LINE, P6, max_steps=1)
    assert result.steps == 1 and np.isnan(flat(result.stderr)).all()
    failing("NONFINITE", normal, {"mean": 0, "var": -1}, G4[0])


def test_the_variance_of_a_linear_model_counts_as_a_parameter():
    def linear(p, data):
        return normal({"mean": p["intercept"] + p["slope"] * data[0], "var": p["var"]}, data[1])

    result = lhx.fit(linear, {**LINE, "var": 1}, P6, constraints=VARIANCE)
    close([result.loglik, result.aic], [-12.852707, 31.705414])
    close(result.params["slope"], scipy.stats.linregress(*P6).slope)


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_verdict_agrees_with_a_linear_programme(by_hand):
    plain, rescaled = separation.draw_sets(1000, seed=1)
    truth = np.array([separation.exact_status(*data) for data in plain])
    separated = truth == lhx.Status.UNBOUNDED
    assert 0.4 < separated.mean() < 0.6
    with quietly():
        result, rounded = (separation.verdicts(rescaled, by_hand, dtype) for dtype in (np.float64, np.float32))
    assert np.mean(result.status == truth) >= 0.99
    assert not (separated & (result.converged | rounded.converged)).any()


def test_nist_longley_and_filip(data_folder):
    problems = nist.load(data_folder, "linear")
    longley = problems["Longley"].fit(np.zeros(7))
    close(longley.params["b"], problems["Longley"].entry["certified"], atol=0, rtol=1e-8)
    close(longley.stderr["b"] * np.sqrt(16 / 9), problems["Longley"].entry["certified_sd"], atol=0, rtol=1e-6)
    filip = problems["Filip"].fit(np.zeros(11))
    close(filip.params["b"], problems["Filip"].entry["certified"], atol=0, rtol=1e-5)
