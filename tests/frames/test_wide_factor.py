"""A formula with a factor of hundreds of levels, beside statsmodels on its dummies."""

import tracemalloc

import formulaic
import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import likelihax as lhx

MODEL, FORMULA = lhx.GLM("poisson"), "y ~ x + g + arm"


def panel(n_levels, n_rows):
    rng = np.random.default_rng(0)
    g, x = np.arange(n_rows) % n_levels, rng.normal(size=n_rows)
    y = rng.poisson(np.exp(2 + 0.3 * x + rng.normal(scale=0.3, size=n_levels)[g]))
    arm, site = rng.choice(list("abc"), n_rows), rng.integers(40, size=n_rows)
    return pd.DataFrame({"y": y, "x": x, "g": [f"g{own:06}" for own in g], "arm": arm, "site": site})


@pytest.fixture(scope="module")
def frame():
    return panel(310, 2480)


@pytest.fixture(scope="module")
def fitted(frame):
    return lhx.fit_frame(MODEL, FORMULA, frame)


def peer_of(fitted, frame):
    X = np.column_stack([fitted.data(frame)[0][0], np.ones(len(frame))])
    return sm.GLM(frame.y.to_numpy(), X, sm.families.Poisson())


def test_estimates_errors_and_what_follows(fitted, frame):
    peer, table = peer_of(fitted, frame).fit(tol=1e-12), fitted.to_frame()
    np.testing.assert_allclose(table.estimate, peer.params, atol=1e-8)
    np.testing.assert_allclose(fitted.result.check().cov, peer.cov_params(), atol=1e-8)
    np.testing.assert_allclose(fitted.predict(frame), peer.mu, rtol=1e-8)
    np.testing.assert_allclose(fitted.predictions().stderr, peer.get_prediction().se_mean, rtol=1e-6)
    np.testing.assert_allclose(fitted.residuals("pearson"), peer.resid_pearson, atol=1e-7)
    np.testing.assert_allclose(fitted.leverage(), peer.get_hat_matrix_diag(), rtol=1e-6)
    with pytest.warns(UserWarning, match="'g' is NaN. It has over 300 levels"):
        effects = fitted.effects()
    assert effects.estimate[0] == pytest.approx(peer.params[0] * peer.mu.mean())


def test_robust_errors(fitted, frame):
    peer, data = peer_of(fitted, frame), fitted.data(frame)[0]
    np.testing.assert_allclose(fitted.with_errors("HC0").result.cov, peer.fit(cov_type="HC0").cov_params(), atol=1e-8)
    clustered = peer.fit(cov_type="cluster", cov_kwds={"groups": frame.site}).cov_params()
    np.testing.assert_allclose(fitted.with_errors("HC1", clusters="site").result.cov, clustered, atol=1e-8)
    on_dummies = lhx.sandwich(MODEL, fitted.result, data, frame[["site", "x"]], kind="HC1")
    np.testing.assert_allclose(fitted.with_errors("HC1", clusters=["site", "x"]).result.cov, on_dummies.cov, atol=1e-9)


def test_tests_profiles_and_resamples(fitted, frame):
    smaller = [lhx.fit_frame(MODEL, own, frame).result.loglik for own in ("y ~ g + arm", "y ~ x + arm", "y ~ x + g")]
    table = fitted.drop1()
    np.testing.assert_allclose(table.statistic, 2 * (fitted.result.loglik - np.array(smaller)), atol=1e-6)
    assert table.df.tolist() == [1, 309, 2]
    held = frame.assign(held=float(fitted.profile("coef[x]").high) * frame.x)
    at_limit = lhx.fit_frame(MODEL, "y ~ g + arm + offset(held)", held).result.loglik
    assert 2 * (fitted.result.loglik - at_limit) == pytest.approx(3.841459, abs=1e-4)
    with pytest.warns(lhx.FitWarning, match="SINGULAR"):  # Some resamples miss a level.
        slopes = fitted.bootstrap(jax.random.key(0), 30).params.coef[:, 0]
    assert 0.6 < np.std(slopes) / fitted.result.stderr.coef[0] < 1.6


@pytest.mark.parametrize(
    "terms", ["0 + g + x", "x + g:x", "x + C(g, contr.treatment('g000007'))", "x + g:arm", "x + C(g, contr.sum)"]
)
def test_the_matrix_is_formulaics(frame, terms):
    with pytest.warns(lhx.FitWarning, match="MAX_STEPS"):
        fitted = lhx.fit_frame(MODEL, f"y ~ {terms}", frame, max_steps=0)
    theirs = formulaic.model_matrix(terms, frame).drop(columns="Intercept", errors="ignore")
    ours = np.asarray(fitted.data(frame)[0][0])
    assert sorted(map(tuple, ours.T)) == sorted(map(tuple, theirs.to_numpy(float).T))


def test_a_column_that_the_factor_absorbs_is_named(frame):
    frame = frame.assign(size=frame.groupby("g").x.transform("first"))
    with pytest.warns(lhx.FitWarning, match=r"SINGULAR(.|\n)*coef\[size\]"):
        aliased = lhx.fit_frame(MODEL, "y ~ size + x + g", frame)
    sound = lhx.fit_frame(MODEL, "y ~ x + g", frame)
    assert aliased.result.n_free == sound.result.n_free
    for kind in ("HC1", "pearson"):
        np.testing.assert_allclose(*(own.with_errors(kind).predictions() for own in (aliased, sound)), rtol=1e-6)
    with pytest.warns(lhx.FitWarning, match="do not determine"):
        assert aliased.predictions(frame[:1].assign(size=9.0)).estimate.isna().all()


@pytest.mark.parametrize("level", ["g000000", "g000005"])
def test_a_level_of_zeros_leaves_the_other_errors_standing(frame, level):
    with pytest.warns(lhx.FitWarning, match="UNBOUNDED"):
        fitted = lhx.fit_frame(MODEL, FORMULA, frame.assign(y=frame.y * (frame.g != level)))
    without = lhx.fit_frame(MODEL, FORMULA, frame[frame.g != level])
    ours, expected = (own.with_errors("HC0", clusters="site").to_frame().set_index("name") for own in (fitted, without))
    names = ["coef[x]", "coef[arm[T.c]]"]
    np.testing.assert_allclose(*(own.loc[names, ["estimate", "stderr"]] for own in (ours, expected)), rtol=1e-6)
    assert ours.stderr.isna().sum() == (310 if level == "g000000" else 1)


def test_other_methods_and_saving(fitted, frame, tmp_path):
    assert lhx.fit_frame(MODEL, FORMULA, frame, method="lbfgs").result.loglik == pytest.approx(fitted.result.loglik)
    lhx.save(tmp_path / "wide.npz", fitted)
    loaded = lhx.load(tmp_path / "wide.npz", frame=frame)
    pd.testing.assert_frame_equal(loaded.predictions(), fitted.predictions())


def test_memory_follows_the_rows_and_a_table_is_refused():
    frame = panel(10_000, 60_000)
    tracemalloc.start()
    fitted = lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x + g", frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # The dummies would take 4,800.
    within = frame[["x", "y"]] - frame.groupby("g")[["x", "y"]].transform("mean")
    assert fitted.result.check().params.coef[0] == pytest.approx(within.x @ within.y / (within.x @ within.x))
    assert fitted.result.cov is None
    with pytest.raises(ValueError, match="needs the dummies as a table"):
        fitted.leverage()
