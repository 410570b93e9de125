import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm

import likelihax as lhx
from tests.cases import (
    D8,
    LINE,
    P6,
    SEPARATED,
    close,
    coin,
    flat,
    logistic_data,
    normal,
    poisson,
    quietly,
    two_derivatives,
)

CUT = scipy.stats.chi2.ppf(0.95, 1) / 2


def limits(*arguments, **options):
    interval = lhx.profile(*arguments, **options)
    return [interval.low, interval.high]


def test_profile_of_a_probability_inside_and_on_its_bounds():
    reach = np.exp(-CUT / 10)
    for heads, expected in ((1, [0.005991, 0.371636]), (0, [0, 1 - reach]), (10, [reach, 1])):
        data = np.arange(10) < heads
        close(limits(coin, lhx.fit(coin, 0.5, data, constraints=lhx.interval(0, 1)), data, "params"), expected)


def test_profile_of_any_simplex_entry_is_the_binomial_one():
    data, model = [0] + [1] * 6 + [2] * 3, lhx.Categorical()
    close(limits(model, lhx.fit(model, None, data), data, "prob[0,0]"), [0.005991, 0.371636])


def test_profile_under_separation_has_one_infinite_limit():
    with quietly():
        result = lhx.fit(lhx.Logistic(), None, SEPARATED)
    low, high = limits(lhx.Logistic(), result, SEPARATED, "coef[0]")

    def loss(intercept):
        return np.logaddexp(0, (1 - 2 * SEPARATED[1]) * (intercept + float(low) * SEPARATED[0])).sum()

    close(result.loglik + scipy.optimize.minimize_scalar(loss).fun, CUT)
    assert high == np.inf


def test_sandwich_on_p6():
    result = lhx.fit(poisson, LINE, P6)
    close([flat(result.params), flat(result.stderr)], [[0.168186, 0.360752], [0.543094, 0.143066]])
    robust = lhx.sandwich(poisson, result, P6)
    close(flat(robust.stderr), [0.495081, 0.146718])
    assert "sandwich" in robust.summary()
    for clusters in ([0, 0, 1, 1, 2, 2], list("bbaacc"), [70, 70, -1, -1, 9, 9]):
        close(flat(lhx.sandwich(poisson, result, P6, clusters).stderr), [0.531957, 0.121712])
    traced = jax.jit(lambda clusters: lhx.sandwich(poisson, result, P6, clusters).stderr)(jnp.array(clusters))
    close(flat(traced), [0.531957, 0.121712])

    weights, repeated = [2, 1, 1, 1, 1, 1], tuple(np.append(column[0], column) for column in P6)
    weighted = lhx.sandwich(poisson, lhx.fit(poisson, LINE, P6, weights=weights), P6, weights=weights)
    close(weighted.cov, lhx.sandwich(poisson, lhx.fit(poisson, LINE, repeated), repeated).cov, 1e-10)


def test_sandwich_and_influence_against_statsmodels_and_refits():
    X, y = logistic_data(0, 300)
    result = lhx.fit(lhx.Logistic(), None, (X + 5, y))
    peer = sm.Logit(y, np.column_stack([X + 5, np.ones(300)])).fit(disp=False, cov_type="HC0")
    close(lhx.sandwich(lhx.Logistic(), result, (X + 5, y)).cov, peer.cov_params())
    left_out = lhx.fit_batch(lhx.Logistic(), None, (X + 5, y), weights=1 - np.eye(300), over="weights")
    exact = result.params.coef - left_out.params.coef
    close(lhx.influence(lhx.Logistic(), result, (X + 5, y)).coef, exact, atol=2e-3, rtol=0.1)


def test_other_data_weights_or_penalties_are_refused():
    result = lhx.fit(poisson, LINE, P6)
    for call in (
        lhx.sandwich,
        lhx.influence,
        lambda *a, **k: lhx.profile(*a, "slope", **k),
        lambda *a, **k: lhx.bootstrap(*a, 0, **k),
    ):
        with pytest.raises(ValueError, match="same ones as the fit"):
            call(poisson, result, P6, weights=[2, 1, 1, 1, 1, 1])
    assert np.isnan(jax.jit(lambda y: lhx.sandwich(poisson, result, (P6[0], y)).cov)(P6[1] + 1)).all()

    def penalty(p):
        return p["slope"] ** 2

    penalised = lhx.fit(poisson, LINE, P6, penalty=penalty)
    with pytest.raises(ValueError, match="penalty="):
        lhx.sandwich(poisson, penalised, P6)
    ridge = lhx.fit(poisson, LINE, P6, penalty=lhx.ridge(2, on="slope"))
    close(lhx.sandwich(poisson, penalised, P6, penalty=penalty).cov, lhx.sandwich(poisson, ridge, P6).cov)

    def total(p, data):
        return poisson(p, data).sum()

    with pytest.raises(ValueError, match="one term for each row"):
        lhx.sandwich(total, lhx.fit(total, LINE, P6), P6)


def test_a_concrete_fit_can_be_used_inside_jit():
    model, x, weights = lhx.Gaussian(), jnp.arange(6.0), jnp.full(6, 2.0)
    result = lhx.fit(model, None, x, weights=weights)

    def after(key):
        return (
            lhx.bootstrap(model, result.check(), x, key, 4, weights=weights).params.mean[0],
            lhx.sandwich(model, result, x, [0, 0, 1, 1, 2, 2], weights=weights).stderr.mean,
        )

    close(jax.jit(after)(jax.random.key(0)), after(jax.random.key(0)), 1e-12)


def test_the_bootstrap_draws_the_sum_of_the_weights():
    model, x, weights = lhx.Gaussian(), np.array([np.nan, 0, 1, 5, np.nan]), [0, 300, 500, 200, 0]
    result = lhx.fit(model, None, x, weights=weights)
    resamples = lhx.bootstrap(model, result, x, jax.random.key(0), 4000, weights=weights)
    assert (resamples.n_obs == 1000).all()
    close(resamples.params.mean.std(), result.stderr.mean, rtol=0.04)
    close(resamples.params.mean.mean(), 1.5, atol=0.004)


def test_the_bootstrap_reports_its_failures_and_works_under_vmap():
    model = lhx.Logistic()
    with pytest.warns(lhx.FitWarning, match="of 200 fits did not converge.*UNBOUNDED"):
        resamples = lhx.bootstrap(model, lhx.fit(model, None, D8), D8, jax.random.key(0), 200)
    assert len(resamples) == 200 and 0.4 < np.mean(~resamples.converged) < 0.8

    model, x = lhx.Gaussian(), np.random.default_rng(0).normal(size=(3, 50))
    fits = lhx.fit_batch(model, None, x)
    nested = jax.vmap(lambda result, x: lhx.bootstrap(model, result, x, jax.random.key(0), 20))(fits, x)
    close(nested.params.mean[1], lhx.bootstrap(model, fits[1], x[1], jax.random.key(0), 20).params.mean, 1e-12)


def test_delta_and_the_two_tests():
    X, y = logistic_data(0)
    peer = sm.Logit(y, np.column_stack([X, np.ones(80)])).fit(disp=False)
    full = lhx.fit(lhx.Logistic(), None, (X, y))
    null = lhx.fit(lhx.Logistic(), None, (X[:, :0], y))
    close(lhx.lr_test(null, full), [peer.llr, 3, peer.llr_pvalue])
    expected = peer.wald_test(np.eye(4)[1:3], scalar=True)
    for function in (lambda p: p.coef[1:], lambda p: [p.coef[1], p.coef[2], 5 * (p.coef[1] - p.coef[2])]):
        close(lhx.wald_test(full, function), [expected.statistic, 2, expected.pvalue])
    odds = lhx.delta(full, lambda p: jnp.exp(p.coef)[None], lhx.positive())
    assert odds.stderr.shape == (1, 3)
    close(odds.stderr, (np.exp(peer.params) * peer.bse)[:3])
    close(np.squeeze(odds.conf_int()).T, np.exp(peer.conf_int()[:3]))

    with quietly():
        failed = lhx.fit(lhx.Logistic(), None, SEPARATED)
        unfinished = lhx.fit(lhx.Logistic(), None, (X, y), max_steps=1)
    close(lhx.delta(failed, lambda p: [p.intercept, p.coef[0]]).stderr, [1, np.nan], equal_nan=True)
    assert np.isnan(lhx.wald_test(failed, lambda p: p.coef).pvalue)
    for other, message in (
        (unfinished, "did not converge"),
        (lhx.fit(lhx.Logistic(), None, (X, y), penalty=lhx.ridge(1)), "penalised"),
        (lhx.fit(lhx.Logistic(), None, D8), "different rows"),
        (null, "smaller model first"),
    ):
        with pytest.raises(ValueError, match=message):
            lhx.lr_test(null, other)
    batch = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), null)
    assert np.isnan(lhx.lr_test(batch, full).statistic).tolist() == [False, False]
    assert np.isnan(lhx.lr_test(full, batch).statistic).all()


def test_intervals_cover_at_their_nominal_rate(without_second_pass):
    n_fits, rng = 2000, np.random.default_rng(0)
    x = rng.uniform(-1, 1, 600)
    mean = np.exp(1 + x / 2)

    @jax.jit
    @jax.vmap
    def study(y, overdispersed):
        result, wrong = lhx.fit(poisson, LINE, (x, y)), lhx.fit(poisson, LINE, (x, overdispersed))
        robust = lhx.sandwich(poisson, wrong, (x, overdispersed))
        wald = [[limit["slope"] for limit in fit.conf_int()] for fit in (result, robust, wrong)]
        return jnp.array([limits(poisson, result, (x, y), "slope"), *wald])

    low, high = study(rng.poisson(mean, (n_fits, 600)), rng.poisson(mean * rng.gamma(2, 0.5, (n_fits, 600)))).T
    assert np.isfinite([low, high]).all()
    profile, wald, sandwich, misspecified = np.mean((low < 0.5) & (high > 0.5), axis=1)
    print(f"coverage: profile {profile}, Wald {wald}, sandwich {sandwich}, Wald when overdispersed {misspecified}")
    close([profile, wald, sandwich], [0.95] * 3, atol=3 * np.sqrt(0.95 * 0.05 / n_fits))
    assert misspecified < 0.85


def test_a_profile_under_complete_separation_has_one_finite_limit():
    def limits(seed):
        X = np.random.default_rng(seed).normal(size=(30, 2))
        data = X, X.sum(axis=1) > 0
        with pytest.warns(lhx.FitWarning, match="UNBOUNDED"):
            result = lhx.fit(lhx.Logistic(), None, data)
        interval = lhx.profile(lhx.Logistic(), result, data, "coef[0]")
        return interval.low, interval.high

    # In the last five, a search is apt to miss the lower limit.
    lows, highs = np.transpose([limits(seed) for seed in (5, 0, 1, 3, 7, 8, 10, 14)])
    assert np.isfinite(lows).all() and np.isposinf(highs).all()
    close(lows[0], 1.752882)


def test_the_bootstrap_of_huge_counts_in_float32():
    model, x, weights = lhx.Bernoulli(), np.float32([1, 0]), np.float32([3e7, 7e7])
    resamples = lhx.bootstrap(model, lhx.fit(model, None, x, weights=weights), x, 0, 4000, weights=weights)
    close(np.std(np.asarray(resamples.params.prob, float)), 4.58e-5, atol=0, rtol=0.04)


def test_a_batch_is_profiled_and_made_robust_with_the_over_that_fitted_it():
    X, y = logistic_data(0)
    model, clusters = lhx.Logistic(), np.arange(80) // 4
    for data, over, penalty in [((X, np.stack([y, y[::-1]])), "data[1]", 1.0), ((X, y), "penalty", [0.5, 3.0])]:
        batch = lhx.fit_batch(model, None, data, over=over, penalty=lhx.ridge(np.array(penalty)))
        limits = lhx.profile(model, batch, data, "coef[0]", over=over)
        robust = lhx.sandwich(model, batch, data, clusters, kind="HC1", over=over)
        own = X, np.broadcast_to(data[1], (2, 80))[1]
        close(limits.high[1], lhx.profile(model, batch[1], own, "coef[0]").high)
        close(robust.cov[1], lhx.sandwich(model, batch[1], own, clusters, kind="HC1").cov)


def test_the_score_test_of_a_hand_written_likelihood_is_in_natural_units():
    x = np.random.default_rng(0).normal(size=50)
    start, free = {"mean": 0.0, "var": 1.0}, {"var": lhx.positive()}
    held = lhx.fit(normal, start, x, constraints={**free, "": lhx.fixed()})
    total = jax.flatten_util.ravel_pytree(start)[1]
    _, score, information = jax.jit(lambda at: two_derivatives(lambda t: normal(total(t), x).sum(), at))(np.arange(2.0))
    close(lhx.score_test(normal, held, x)[:2], [score @ np.linalg.solve(information, score), 2])
    far = lhx.fit(normal, start, x + 3, constraints={**free, "mean": lhx.fixed()})
    assert lhx.score_test(normal, far, x + 3).pvalue < 1e-8
    with pytest.raises(ValueError, match="held nothing"):
        lhx.score_test(normal, lhx.fit(normal, start, x, constraints=free), x)
