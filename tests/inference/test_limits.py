"""Wald limits agree with their tests, and results print for people."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm, poisson

import likelihax as lhx
from tests.cases import D8, P6, close, flat, normal

Z = 1.959964
NORMAL = {"params": {"mean": 0.0, "var": 1.0}, "constraints": {"var": lhx.positive()}}


def signal(s, n):
    return poisson.logpmf(n, s + 100)


def test_the_limits_of_a_weak_signal_reach_its_bound(either_way):
    """The profile gives 0 to 31.9."""
    row = lhx.fit(signal, 5.0, np.array([110.0]), constraints=lhx.positive()).to_frame().iloc[0]
    close([row.low, row.high, row.pvalue], [0, 10 + Z * 110**0.5, 2 * norm.sf(10 / 110**0.5)], 1e-5)


def test_limits_that_reach_a_bound_are_found_under_jit(without_second_pass):
    limits = jax.jit(lambda n: lhx.fit(signal, 5.0, n, constraints=lhx.positive()).conf_int())(np.array([110.0]))
    close(limits, [0, 10 + Z * 110**0.5], 1e-5)


def test_each_bound_is_judged_alone():
    """The likelihood rules out a variance of 0, and not one of 9."""
    result = lhx.fit(normal, NORMAL["params"], [0, 2, 4, 6], constraints={"var": lhx.interval(0, 9)})
    row = result.to_frame().iloc[1]
    close([row.low, row.high], [5 * np.exp(-Z / 2**0.5), 9], 1e-5)
    assert np.isnan(row.pvalue)


def test_a_share_of_a_simplex_can_be_0():
    def shares(p, x):
        return jnp.log(p[0] * norm.pdf(x, 2) + p[1] * norm.pdf(x))

    x = np.random.default_rng(0).normal(size=100) + 2 * (np.arange(100) < 3)
    low, high = lhx.fit(shares, np.full(2, 0.5), x, constraints=lhx.simplex()).conf_int()
    assert low[0] == 0 and high[1] == 1
    close(high[0] + low[1], 1)


def correlation(rho, pairs):
    return norm.logpdf(pairs[:, 1], rho * pairs[:, 0], jnp.sqrt(1 - rho**2))


@pytest.mark.parametrize("case", ["signal", "correlation", "coefficient"])
def test_a_limit_is_at_0_just_where_the_test_rejects(case):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(12, 2)) @ [[1, 0.7], [0, 0.7]]
    result, name = {
        "signal": lambda: (lhx.fit(signal, 5.0, np.array([125.0]), constraints=lhx.interval(-50, np.inf)), "params"),
        "correlation": lambda: (lhx.fit(correlation, 0.1, x, constraints=lhx.interval(-1, 1)), "params"),
        "coefficient": lambda: (
            lhx.fit(
                lhx.Logistic(), lhx.Logistic().init(D8)._replace(coef=[1.0]), D8, constraints={"coef": lhx.positive()}
            ),
            "coef",
        ),
    }[case]()
    pvalue = result.to_frame().pvalue[0]
    assert flat(result.conf_int(1 - 1.01 * pvalue)[0])[0] > 0 >= flat(result.conf_int(1 - 0.99 * pvalue)[0])[0]
    close(lhx.wald_test(result, name).pvalue, pvalue, 0, 1e-6)


def test_a_callback_is_not_called_on_a_bound():
    def checked(s):
        assert s > 0
        return s

    def loglik(s, n):
        return signal(s, n) + 0 * jax.pure_callback(checked, s, jax.lax.stop_gradient(s))

    row = lhx.fit(loglik, 5.0, np.array([110.0]), constraints=lhx.positive()).to_frame().iloc[0]
    assert row.low > 0 and np.isnan(row.pvalue)


def test_built_in_spreads_keep_their_log_scale_and_have_no_test_against_0():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": np.arange(40) // 4, "y": rng.negative_binomial(2, 0.2, 40)})
    frame["z"] = frame.g + rng.normal(size=40)
    fits = {
        "var[0]": lhx.fit(lhx.Gaussian(), None, frame.y),
        "dispersion": lhx.fit_frame(lhx.GLM("negative_binomial"), "y ~ 1", frame),
        "sd.intercept": lhx.fit_frame(lhx.Regression("gaussian"), "y ~ 1", frame),
        "random": lhx.fit_frame(lhx.GLM("gaussian"), "z ~ (1 | g)", frame),
    }
    for name, fitted in fits.items():
        table = fitted.to_frame()
        row = table[table.name.str.startswith(name)].iloc[0]
        assert np.isnan([row.z, row.pvalue]).all() and table.pvalue.notna().sum() == 1 and "nan" not in fitted.summary()
        close(
            row.low + row.high if "." in name else row.low * row.high,
            2 * row.estimate if "." in name else row.estimate**2,
        )
        with pytest.raises(ValueError, match="has no Wald test against 0"):
            lhx.wald_test(fitted, name)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_no_pvalue_is_0(dtype):
    result = lhx.fit(lhx.Gaussian(), None, np.arange(100, 109, dtype=dtype))
    test = lhx.wald_test(result, "mean")
    assert result.to_frame().pvalue[0] > 0 and test.pvalue > 0
    assert "<1e-307" in result.summary() and ("<1e-307" if dtype is np.float64 else "<1e-37") in repr(test)


def test_no_pvalue_of_a_formula_is_0():
    x = np.arange(500.0)
    fitted = lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x", pd.DataFrame({"x": x, "y": x + np.sin(x)})).with_errors(
        "pearson"
    )
    assert fitted.drop1().pvalue[0] > 0 and fitted.effects().pvalue[0] > 0 and "p <1e-307" in fitted.summary()


def test_results_print_for_people():
    model = lhx.GLM("poisson")
    result = lhx.fit(model, None, P6, names={"coef": ["<b>"]})
    batch = lhx.fit_batch(model, None, (P6[0], np.tile(P6[1], (32, 1))), over="data[1]")
    shown = {
        "95% profile-likelihood limits coef[<b>] 0.360752": lhx.profile(model, result, P6, "coef[<b>]"),
        "Delta method entry 1.43441": lhx.delta(result, lambda p: jnp.exp(p.coef)),
        f"Wald test {(result.params.coef[0] / result.stderr.coef[0]) ** 2:.6g}": lhx.wald_test(result, "coef"),
        "Likelihood-ratio test": lhx.lr_test(lhx.fit(model, None, (np.zeros((6, 0)), P6[1])), result),
        "fit,entry 29,0 first 30 of 32": lhx.delta(batch, lambda p: p.coef),
    }
    for words, thing in shown.items():
        assert all(word in str(thing) for word in words.split()), thing
        assert "Array(" not in repr(thing) and "<table>" in thing._repr_html_() and "<b>" not in thing._repr_html_()
        assert repr(jax.tree.map(lambda _: "a placeholder", thing)).endswith("(...)")


def test_a_fit_offers_its_status_by_name():
    with pytest.warns(lhx.FitWarning):
        fits = lhx.fit_batch(lhx.Gaussian(), None, [[1, 2], [3, 3]])
    assert fits.status_name.tolist() == ["CONVERGED", "UNBOUNDED"] and type(fits[1].status_name) is str


@pytest.mark.parametrize("constraint", [lhx.positive(), lhx.interval(0, 5)])
def test_a_profiles_curve_reaches_a_limit_that_is_a_bound(constraint):
    def loglik(signal, count):
        return count * jnp.log(signal + 10) - signal

    curve = lhx.profile(loglik, lhx.fit(loglik, 1.0, [14.0], constraints=constraint), [14.0], "params")
    values = np.asarray(curve.values)
    assert curve.low == 0 and values[0] < 0.01 and (curve.high > 5 or values[-1] > 4.99)
    close(curve.deviances, 2 * (loglik(4, 14) - loglik(values, 14)))


def test_a_profile_leaves_the_plateau_on_which_the_estimate_lies():
    """The best curve is a step. A gentle one with its top near 1 is within 2.2 of that in deviance."""
    data = np.array([1, 10, 30, 100]), np.array([9, 2, 17, 43]), np.array([160, 120, 160, 160])

    def loglik(p, data):
        dose, dead, tested = data
        share = p["bottom"] + (p["top"] - p["bottom"]) * jax.nn.sigmoid(p["slope"] * jnp.log(dose / p["middle"]))
        return dead * jnp.log(share) + (tested - dead) * jnp.log1p(-share)

    start = {"bottom": 0.1, "top": 0.9, "middle": 100, "slope": 1}
    constraints = {"": lhx.positive(), "bottom": lhx.interval(0, 1), "top": lhx.interval(0, 1)}
    with pytest.warns(lhx.FitWarning):
        result = lhx.fit(loglik, start, data, constraints=constraints)
    held = lhx.fit(loglik, start | {"top": 0.99}, data, constraints=constraints | {"top": lhx.fixed()})
    assert 2 * (result.loglik - held.loglik) < 3
    found = lhx.profile(loglik, result, data, "top")
    assert found.high == 1 and np.nanmax(found.deviances[10:]) < 3
