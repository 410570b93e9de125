"""Weights that count rows, and weights that do not."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import likelihax as lhx
from tests.cases import close

RNG = np.random.default_rng(9)
X = RNG.normal(size=400)
DATA, WEIGHTS = (X, X + RNG.normal(size=400) * np.exp(X / 3)), np.exp(0.8 * X)
MODEL, GROUPS = lhx.GLM("gaussian"), np.arange(400) // 10


def robust(weights, data=DATA, model=MODEL, **options):
    return lhx.sandwich(model, lhx.fit(model, None, data, weights=weights), data, weights=weights, **options)


def test_weights_that_are_not_whole_make_each_row_one_draw():
    data = X, np.random.default_rng(0).logistic(size=400) < X
    plain, by_row = (robust(WEIGHTS, data, lhx.Logistic(), clusters=rows) for rows in (None, np.arange(400)))
    close(plain.cov, by_row.cov, 1e-12)
    assert np.isnan(plain.aic) and "each row is one draw" in plain.summary()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *(({"kind": kind}, {"cov_type": kind}) for kind in ("HC0", "HC1", "HC2", "HC3")),
        ({"kind": "HC1", "clusters": GROUPS}, {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS}}),
        ({"lags": 3}, {"cov_type": "HAC", "cov_kwds": {"maxlags": 3}}),
    ],
)
def test_sampling_weights_give_the_errors_of_weighted_least_squares_whatever_their_scale(ours, theirs):
    whole = np.ceil(WEIGHTS)
    for weights, kind in ((WEIGHTS, "auto"), (WEIGHTS / 1000, "auto"), (whole, "sampling"), (whole, "precision")):
        peer = sm.WLS(DATA[1], sm.add_constant(X, prepend=False), weights).fit(**theirs)
        close(robust(weights, weight_kind=kind, **ours).cov[:2, :2], peer.cov_params(), 1e-9)


def test_a_row_of_weight_0_is_no_draw_and_frequencies_may_be_halves():
    kept = X < 1
    close(robust(WEIGHTS * kept, kind="HC1").cov, robust(WEIGHTS[kept], [own[kept] for own in DATA], kind="HC1").cov)
    close(robust(np.full(400, 0.5), weight_kind="frequency").cov, 2 * robust(None).cov)


def test_traced_weights_are_read_alike():
    model = lhx.GLM("gaussian")
    traced = jax.jit(lambda result, weights: lhx.sandwich(model, result, DATA, weights=weights).cov)
    for weights in (WEIGHTS, np.ceil(WEIGHTS)):
        close(traced(lhx.fit(model, None, DATA, weights=weights), weights), robust(weights).cov, 1e-9)


def test_a_formula_decides_once_for_all_groups():
    frame = pd.DataFrame({"x": X, "y": DATA[1], "g": GROUPS < 20, "w": np.where(GROUPS < 20, WEIGHTS, 2.0)})
    fitted = lhx.fit_frame(MODEL, "y ~ x", frame, by="g", weights="w").with_errors("HC1")
    close(fitted[False].result.cov[:2, :2], robust(None, [own[200:] for own in DATA], kind="HC1").cov[:2, :2], 1e-9)


def test_a_wide_factor_takes_sampling_weights():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": np.arange(1240) // 4, "x": rng.normal(size=1240), "w": rng.gamma(2, size=1240)})
    frame["y"], frame["row"] = frame.x + rng.normal(size=1240), np.arange(1240)
    fitted = lhx.fit_frame(MODEL, "y ~ x + C(g)", frame, weights="w")
    close(
        fitted.with_errors("HC0").result.cov * 1240 / 1239, fitted.with_errors("HC0", clusters="row").result.cov, 1e-9
    )


def test_the_bootstrap_of_sampling_weights_has_the_spread_of_their_sandwich():
    model, spreads = lhx.Gaussian(), []
    for weights in (WEIGHTS, WEIGHTS * 100):
        result = lhx.fit(model, None, X, weights=weights)
        spreads.append(lhx.bootstrap(model, result, X, jax.random.key(0), 500, weights=weights).params.mean.std())
    close(spreads[0], spreads[1], 1e-12)
    close(spreads[0], robust(WEIGHTS, X, model).stderr.mean, 0, 0.1)
