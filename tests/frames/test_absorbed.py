"""Factors after a bar, beside the same factors as dummies."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import likelihax as lhx
from likelihax.linalg.crossed import rank
from tests.cases import close, compilations, quietly, same, status

GAUSSIAN, POISSON = lhx.GLM("gaussian"), lhx.GLM("poisson")


def panel(n=400, seed=0):
    rng = np.random.default_rng(seed)
    firm, year, kind = rng.integers([25, 6, 3], size=(n, 3)).T
    x = rng.normal(size=n) + firm / 10
    eta = 0.4 * x - firm / 25 + np.sin(year) / 2 + kind / 4
    frame = pd.DataFrame({"firm": firm, "year": 2000.0 + year, "kind": np.array(list("abc"))[kind], "x": x})
    frame = frame.assign(z=rng.normal(size=n), y=rng.normal(eta), w=rng.integers(3, size=n))
    counts, time = rng.poisson(rng.gamma(3, np.exp(eta))), np.exp(eta) * rng.weibull(2, n)
    return frame.assign(count=counts, time=time, flag=rng.logistic(size=n) < eta - 0.5, seen=time < 3)


def shared_rows(absorbed, dummies):
    ours = absorbed.to_frame().set_index("name")[["estimate", "stderr"]]
    return ours, dummies.to_frame().set_index("name").loc[ours.index, ours.columns]


CASES = {
    "least squares": (GAUSSIAN, ["y ~ x + z"], {}),
    "weighted counts": (POISSON, ["count ~ x * kind + offset(z / 4)"], {"weights": "w"}),
    "labels": (lhx.Logistic(), ["flag ~ x"], {}),
    "a dispersion": (lhx.GLM("negative_binomial"), ["count ~ x"], {}),
    "an inverse link": (lhx.GLM("gamma", "inverse"), ["I(2 + time / 9) ~ z"], {}),
    "two predictors": (lhx.Regression("gaussian"), ["y ~ x", "sd ~ z"], {}),
    "censored": (lhx.Regression("weibull"), ["censored(time, seen) ~ x"], {}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_fit_and_what_follows_are_those_of_the_dummies(name):
    (model, (first, *others), options), frame = CASES[name], panel(700).assign(site=np.arange(700) % 9)
    absorbed = lhx.fit_frame(model, [f"{first} | firm + year", *others], frame, **options)
    dummies = lhx.fit_frame(model, [f"{first} + C(firm) + C(year)", *others], frame, **options)
    assert status(absorbed.result) == "CONVERGED" and not any("firm" in own for own in absorbed.result.names)
    # A negative binomial's adjustment takes the absorbed levels' leverages roughly.
    close(*shared_rows(absorbed, dummies), 1e-6, 1e-4 * (name == "a dispersion"))
    absorbed, dummies = (own.with_errors("observed") for own in (absorbed, dummies))
    close(*shared_rows(absorbed, dummies))
    close(*([own.result.loglik, own.result.aic, own.result.n_obs] for own in (absorbed, dummies)))
    close(*shared_rows(*(own.with_errors("HC1", clusters="site") for own in (absorbed, dummies))))
    close(*(own.distribution(frame[:50]).cdf(0 if name == "labels" else 2) for own in (absorbed, dummies)))
    close(absorbed.residuals(), dummies.residuals(), 1e-5)
    close(absorbed.drop1().iloc[0, -4:].astype(float), dummies.drop1().set_index("term").loc[
        absorbed.drop1().term[0]].iloc[-4:].astype(float), 1e-5)  # fmt: skip


def test_least_squares_has_its_table_profile_and_effects_and_compiles_nothing():
    frame = panel()
    with compilations() as seen:
        absorbed = lhx.fit_frame(GAUSSIAN, "y ~ x + I(x**2) + kind | firm", frame).with_errors("pearson")
    dummies = lhx.fit_frame(GAUSSIAN, "y ~ x + I(x**2) + kind + C(firm)", frame).with_errors("pearson")
    assert not seen and absorbed.summary().splitlines()[-3:] == dummies.summary().splitlines()[-3:]
    assert "25 levels of firm, which count as 25" in absorbed.summary()
    close(absorbed.drop1().pvalue, dummies.drop1().pvalue[:3])
    close(*([own.profile("coef[x]").low] for own in (absorbed, dummies)))
    close(absorbed.effects().iloc[:, 2:], dummies.effects().iloc[:3, 2:])
    slopes = lhx.fit_frame(GAUSSIAN, "y ~ x | firm + year", frame).bootstrap(0, 40).params.coef
    assert 0.6 < slopes.std() / 0.05 < 1.6


def test_what_depends_on_the_levels_has_no_errors_and_says_so():
    frame = panel()
    absorbed, dummies = (lhx.fit_frame(POISSON, f"count ~ x {own}", frame) for own in ("| firm", "+ C(firm)"))
    for ours, theirs in ((absorbed.predictions(), dummies.predictions()), (absorbed.effects(), dummies.effects()[:1])):
        close(ours.estimate, theirs.estimate)
        assert ours[["stderr", "low", "high"]].isna().all(axis=None) and "absorbed" in str(ours)


@pytest.mark.parametrize("seed", range(3))
def test_the_factors_count_by_their_rank(seed):
    rng = np.random.default_rng(seed)
    a, b, c = rng.integers([9, 7, 5], size=(60 + 100 * seed, 3)).T
    designs = [
        [a],
        [a, b],
        [a, a // 2, b],
        [a, b, a + b],
        [a * 7 + b, a * 5 + c, b * 5 + c],
        [a, b + 7 * (a > 4), c, a],
    ]
    for codes in (*designs, list(rng.integers(40, size=(4, 70)))):
        assert rank(codes) == np.linalg.matrix_rank(np.hstack([np.eye(own.max() + 1)[own] for own in codes]))


def test_aliasing_among_the_factors_is_no_fault_and_with_a_column_it_is_named():
    frame = panel().assign(sector=lambda own: own.firm // 5, size=lambda own: 1e6 + own.firm**2 + own.year)
    plain = lhx.fit_frame(POISSON, "count ~ x | firm + year:kind", frame)
    same(
        lhx.fit_frame(POISSON, "count ~ x | sector + year^kind + firm + kind", pl.from_pandas(frame)).result,
        plain.result,
    )
    with pytest.warns(lhx.FitWarning, match=r"SINGULAR.*coef\[size\].*absorbed"):
        aliased = lhx.fit_frame(POISSON, "count ~ x + size | firm + year:kind", frame)
    assert aliased.result.n_free == plain.result.n_free
    close(*shared_rows(plain.with_errors("HC1"), aliased.with_errors("HC1")))


def test_levels_that_are_fitted_perfectly_are_set_aside(tmp_path):
    frame = panel(900)
    # Once firm 0 is gone, the year 2000 has only failures.
    frame["flag"] = (frame.flag & (frame.year > 2000) & (frame.firm != 1)) | (frame.firm == 0)
    is_kept = (frame.firm > 1) & (frame.year > 2000)
    fitted, without = (lhx.fit_frame(lhx.Logistic(), "flag ~ x | year + firm", own) for own in (frame, frame[is_kept]))
    same(fitted.result, without.result)
    lhx.save(tmp_path / "fit.npz", fitted)
    for other in (fitted, lhx.load(tmp_path / "fit.npz"), lhx.load(tmp_path / "fit.npz", frame=frame)):
        assert f"fits them perfectly: {sum(~is_kept)}." in other.summary() == fitted.summary()
        close(other.predict_proba(frame[~is_kept])[:, 1], frame.flag[~is_kept], 0)
        close(other.predict_proba(frame[is_kept]), without.predict_proba(frame[is_kept]))
    assert fitted.rows.tolist() == np.flatnonzero(is_kept).tolist()


def test_zeros_that_only_a_combination_of_levels_fits_leave_the_slope_as_it_is():
    one, other = panel(), panel(seed=1).assign(firm=lambda own: own.firm + 25, year=lambda own: own.year + 6)
    apart = pd.concat([one, other], ignore_index=True)
    bridges = one[:5].assign(year=2007.0, count=0)
    linked, fitted = (
        lhx.fit_frame(POISSON, "count ~ x | firm + year", own) for own in (pd.concat([apart, bridges]), apart)
    )
    close(*shared_rows(linked, fitted))
    with pytest.warns(lhx.FitWarning, match="do not determine 5 of"):
        assert np.isnan(fitted.predict(pd.concat([bridges, one[:1]]))).tolist() == [True] * 5 + [False]


def test_a_formula_of_factors_alone_is_a_null_model():
    frame = panel()
    null, full = (lhx.fit_frame(POISSON, f"count ~ {own} | firm + year", frame) for own in "1x")
    close(lhx.lr_test(null, full), full.drop1().loc[0, ["statistic", "df", "pvalue"]].astype(float))
    assert "count as 30" in null.summary() and null.to_frame().empty
    close(null.predict(frame).sum(), frame["count"].sum())


def test_each_group_of_by_has_its_own_levels(tmp_path):
    frames = [panel(150 + 50 * seed, seed).query(f"firm >= {5 * seed}").assign(set=seed) for seed in range(3)]
    fitted = lhx.fit_frame(POISSON, "count ~ x | firm + kind", pd.concat(frames), by="set")
    lhx.save(tmp_path / "fit.npz", fitted)
    for number, frame in enumerate(frames):
        alone = lhx.fit_frame(POISSON, fitted.formula, frame)
        same(fitted.result[number], alone.result)
        close(fitted.with_errors("HC1").result.stderr.coef[number], alone.with_errors("HC1").result.stderr.coef)
        for other in (fitted, fitted[number], lhx.load(tmp_path / "fit.npz")):
            close(other.predict(frame), alone.predict(frame))


def test_compiled_it_has_the_same_fit_and_derivatives_in_the_data():
    frame = panel(120)
    fitted = lhx.fit_frame(POISSON, "count ~ x | year + kind", frame)
    (x, y, factors), tilt = fitted.data(frame)[0], frame[["z"]].to_numpy()

    def slope(step):
        return lhx.fit(fitted.model, None, (x + step * tilt, y, factors), stderr=False).params.coef[0]

    close(jax.jit(jax.value_and_grad(slope))(0.0), [fitted.result.params.coef[0], (slope(1e-4) - slope(-1e-4)) / 2e-4])


def test_raw_units_and_float32():
    frame = panel()
    plain = lhx.fit_frame(GAUSSIAN, "y ~ x | firm + year", frame).result
    raw = lhx.fit_frame(GAUSSIAN, "I(1e9 + 1e4 * y + 1e7 * firm) ~ I(1e6 + x / 10) | firm + year", frame).result
    close([raw.params.coef / 1e5, raw.stderr.coef / 1e5], [plain.params.coef, plain.stderr.coef])
    with jax.enable_x64(False), quietly(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("likelihax.support.inputs.arrays._warn_of_rounding", lambda: None)
        rounded = lhx.fit_frame(GAUSSIAN, "y ~ x | firm + year", frame).result
    assert status(rounded) == "CONVERGED" and rounded.loglik.dtype == np.float32
    close([rounded.params.coef, rounded.stderr.coef], [plain.params.coef, plain.stderr.coef], 1e-4)


def test_memory_follows_the_rows_and_the_levels():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers([10_000, 6_000, 50], size=(60_000, 3)), columns=list("abc"))
    frame["x"] = rng.normal(size=len(frame)) + np.sin(frame.a) + np.cos(frame.b)
    frame["y"] = rng.normal(frame.x / 2 + np.sin(frame.a) - np.cos(frame.b) + frame.c)
    tracemalloc.start()
    result = lhx.fit_frame(GAUSSIAN, "y ~ x | a + b + c", frame).result.check()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6 and abs(result.params.coef[0] - 0.5) < 0.02  # The dummies would take 7,700.


def test_what_cannot_be_done_is_refused():
    frame = panel()
    for model, formula, options, message in [
        (GAUSSIAN, "y ~ x | firm | year", {}, "One bar"),
        (GAUSSIAN, "y ~ x | log(year)", {}, "columns to absorb"),
        (GAUSSIAN, "y ~ x | frim", {}, "no column 'frim'"),
        (lhx.Regression("gaussian"), ["y ~ x", "sd ~ z | firm"], {}, "Only the first formula"),
        (lhx.Ordinal(), "w ~ x | firm", {}, "Write each as a term"),
        (lhx.Logistic(), "flag ~ x | firm", {"penalty": lhx.firth()}, "absorbed factors"),
        (lhx.Logistic(), "flag ~ x | z", {}, "every row perfectly"),
    ]:
        with pytest.raises(ValueError, match=message):
            lhx.fit_frame(model, formula, frame, **options)
    fitted = lhx.fit_frame(GAUSSIAN, "y ~ x | firm", frame)
    for ask, message in [
        (lambda: fitted.predict(frame.assign(firm=99)), "never saw the level '99' of firm"),
        (fitted.leverage, "each absorbed level's own column"),
        (lambda: fitted.with_errors("HC3"), "each absorbed level's own column"),
        (lambda: fitted.plot_effect("x"), "depends on the absorbed"),
    ]:
        with pytest.raises(ValueError, match=message):
            ask()


@pytest.mark.parametrize("kind", ["HC1", "CR2"])
def test_a_treatment_of_one_cluster_has_no_clustered_error(kind):
    frame = panel().assign(treated=lambda own: (own.firm == 3) & (own.year > 2002))
    with pytest.warns(UserWarning, match="errors of coef.treated.* are NaN"):
        table = lhx.fit_frame(GAUSSIAN, "y ~ x + treated | firm + year", frame).with_errors(kind, clusters="firm")
    assert np.isnan(table.result.stderr.coef).tolist() == [False, True]
