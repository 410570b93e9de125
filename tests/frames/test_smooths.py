"""Smooths: against R's mgcv, and against the marginal likelihood written out."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.interpolate
import scipy.optimize

import likelihax as lhx
from tests.cases import close

GAUSSIAN = lhx.GLM("gaussian")


def curved(n=240, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.uniform(0, 6, n), "z": rng.normal(size=n), "g": rng.choice(["a", "b"], n)})
    frame = frame.assign(truth=np.sin(frame.x), w=rng.integers(0, 4, n), subject=np.arange(n) % 20)
    return frame.assign(y=frame.truth + rng.normal(0, 0.4, n), count=rng.poisson(np.exp(1 + frame.truth)))


FRAME, GRID = curved(), pd.DataFrame({"x": np.linspace(0.3, 5.7, 19), "z": 0.0, "g": "a", "subject": 0})


def figures(table):
    return table.select_dtypes(float).to_numpy()


@pytest.mark.parametrize(
    ("name", "model", "formula"),
    [
        ("smooth_gaussian", GAUSSIAN, "accel ~ s(times)"),
        ("smooth_gaussian", lhx.Regression("gaussian"), "accel ~ s(times)"),
        ("smooth_binomial", lhx.Logistic(), "diabetes ~ glu + s(age, k=10) + s(bmi, k=10)"),
    ],
)
def test_it_is_mgcvs_gam(data_folder, name, model, formula):
    case = json.loads((data_folder / "inference" / "results.json").read_text())[name]
    fitted = lhx.fit_frame(model, formula, pd.read_csv(data_folder / "inference" / case["data"]))
    found = fitted.predictions().iloc[case["rows"]]
    close((found.estimate.to_numpy() - case["mean"]) / case["se"], np.zeros(8), 0.002)
    close(found.stderr.to_numpy(), case["se"], 0, 0.002)
    close(fitted.smooths().edf.to_numpy(), list(case["edf"].values()), 0, 0.002)


def test_it_maximises_the_restricted_likelihood_of_a_penalised_natural_spline():
    x, y, k = FRAME.x.to_numpy(), FRAME.y.to_numpy(), 9
    spline = scipy.interpolate.CubicSpline(np.quantile(x, np.linspace(0, 1, k)), np.eye(k), bc_type="natural")
    basis, bends = spline(x), spline(np.linspace(x.min(), x.max(), 20_001), 2)

    def solved(log_strength):
        matrix = basis.T @ basis + (penalty := np.exp(log_strength) * bends.T @ bends)
        coef = np.linalg.solve(matrix, basis.T @ y)
        return matrix, coef, (np.sum((y - basis @ coef) ** 2) + coef @ penalty @ coef) / (len(y) - 2)

    def deviance(log_strength):
        matrix, _, variance = solved(log_strength)
        return (len(y) - 2) * np.log(variance) + np.linalg.slogdet(matrix)[1] - (k - 2) * log_strength

    matrix, coef, variance = solved(scipy.optimize.minimize_scalar(deviance, bounds=(-15, 5)).x)
    fitted, hat = (
        lhx.fit_frame(GAUSSIAN, "y ~ s(x, k=9)", FRAME),
        np.sum(basis * np.linalg.solve(matrix, basis.T).T, axis=1),
    )
    close(figures(fitted.predictions())[:, :2], np.column_stack([basis @ coef, np.sqrt(variance * hat)]), 1e-4)
    close([fitted.smooths().edf[0], fitted.result.params.dispersion], [hat.sum() - 1, variance], 0, 1e-3)
    conditional = -np.sum((y - basis @ coef) ** 2 / variance + np.log(2 * np.pi * variance)) / 2
    close(fitted.aic, 2 * (hat.sum() + 1 - conditional), 0.01)
    assert lhx.table({"smooth": fitted}).smooth["AIC"] == f"{fitted.aic:.2f}"
    beyond = fitted.predict(pd.DataFrame({"x": x.max() + np.array([0, 1, 50])}))
    close(beyond, spline(x.max()) @ coef + np.array([0, 1, 50]) * (spline(x.max(), 1) @ coef), 1e-3, 1e-3)
    assert "s(x, k=9)[1]" not in str(fitted) and "Smooths" in str(fitted) and list(fitted.coef.index) == ["Intercept"]


def test_a_straight_line_is_on_the_bound_and_is_least_squares():
    frame = FRAME.assign(y=2 * FRAME.x + np.resize([1, -1], len(FRAME))[np.argsort(np.argsort(FRAME.x))])
    smooth, line = (lhx.fit_frame(GAUSSIAN, formula, frame) for formula in ("y ~ s(x)", "y ~ x"))
    assert smooth.result.status_name == "AT_BOUND" and "straight line" in str(smooth)
    close(figures(smooth.predictions(GRID)), figures(line.predictions(GRID)), 1e-4)
    close(smooth.anova().statistic.to_numpy(), line.anova().statistic.to_numpy(), rtol=1e-4)
    x, variance = (
        np.column_stack([np.ones(len(frame)), (frame.x - frame.x.mean()) / frame.x.std(ddof=0)]),
        smooth.result.params.dispersion,
    )
    close(smooth.loglik, -((len(x) - 2) * (1 + np.log(2 * np.pi * variance)) + np.linalg.slogdet(x.T @ x)[1]) / 2, 1e-3)


def test_a_column_beside_its_own_smooth_is_singular_and_predicts_the_same():
    with pytest.warns(lhx.FitWarning, match="SINGULAR"):
        fitted = lhx.fit_frame(GAUSSIAN, "y ~ x + s(x)", FRAME)
    close(fitted.predict(GRID), lhx.fit_frame(GAUSSIAN, "y ~ s(x)", FRAME).predict(GRID), 1e-3)


def test_too_few_knots_are_pointed_out():
    assert "Raise its k" in str(lhx.fit_frame(GAUSSIAN, "y ~ s(x, k=4)", FRAME))
    assert "Raise its k" not in str(lhx.fit_frame(GAUSSIAN, "y ~ s(x)", FRAME))


def test_units_weights_groups_and_a_file_change_nothing(tmp_path):
    expected = lhx.fit_frame(GAUSSIAN, "y ~ s(x)", FRAME.loc[FRAME.index.repeat(FRAME.w)])
    raw = pl.from_dict(FRAME.assign(x=1e9 + 1e3 * FRAME.x, y=1e-6 * FRAME.y).to_dict("list"))
    lhx.save(tmp_path / "smooth.npz", lhx.fit_frame(GAUSSIAN, "y ~ s(x)", raw, weights="w"))
    loaded = lhx.load(tmp_path / "smooth.npz")
    close(
        1e6 * figures(loaded.predictions(GRID.assign(x=1e9 + 1e3 * GRID.x))), figures(expected.predictions(GRID)), 1e-4
    )
    close(figures(loaded.smooths()), figures(expected.smooths()), rtol=1e-3)
    twice = pd.concat([FRAME.assign(set=0), FRAME.assign(set=1, y=FRAME.z)])
    together = lhx.fit_frame(GAUSSIAN, "y ~ s(x)", twice, by="set")
    for label, rows in twice.groupby("set"):
        alone = lhx.fit_frame(GAUSSIAN, "y ~ s(x)", rows)
        close(figures(together.smooths())[label], figures(alone.smooths())[0], rtol=1e-3)
        close(figures(together[label].predictions(GRID)), figures(alone.predictions(GRID)), 1e-4)
        close([together.aic[label], together[label].loglik], [alone.aic, alone.loglik], 1e-3)
    close(together.anova().pvalue.to_numpy(), together.smooths().pvalue.to_numpy())
    assert "2 fits" in str(together)


def test_by_gives_each_level_its_curve_and_a_number_its_varying_slope():
    frame = FRAME.assign(
        y=FRAME.y - FRAME.truth * (FRAME.g == "b"), v=FRAME.y - FRAME.truth + FRAME.z * (1 + FRAME.truth)
    )
    fitted = lhx.fit_frame(GAUSSIAN, "y ~ g + s(x, by=g, k=10)", frame)
    table = fitted.smooths()
    assert table.term.tolist() == ["s(x, by=g, k=10)[a]", "s(x, by=g, k=10)[b]"] and table.edf[0] > 4 > table.edf[1]
    close([fitted.predict(GRID), fitted.predict(GRID.assign(g="b"))], [np.sin(GRID.x), 0 * GRID.x], 0.25)
    assert fitted.effects().term.tolist() == ["g", "x"] and len(fitted.anova()) == 2
    assert len(fitted.plot_effect("x", by="g").lines) == 2
    with pytest.raises(ValueError, match="'c'|Its curves are for"):
        fitted.predict(GRID.assign(g="c"))
    close(lhx.fit_frame(GAUSSIAN, "v ~ s(x, by=z)", frame).predict(GRID.assign(z=1.0)), 1 + np.sin(GRID.x), 0.25)


@pytest.mark.parametrize(
    "kind", ["deviation", "mixed", "mixed counts", "absorbed", "ordinal", "cox", "negative binomial"]
)
def test_it_serves_any_family_and_parameter(kind):
    frame, rng = curved(600), np.random.default_rng(1)
    level, noise = rng.normal(0, 0.7, 20)[frame.subject], rng.normal(size=600)
    model, formula, y = {
        "deviation": (lhx.Regression("gaussian"), ["y ~ z", "sd ~ s(x, k=8)"], noise * np.exp(frame.truth)),
        "mixed": (GAUSSIAN, "y ~ s(x, k=8) + (1 | subject)", frame.truth + level + noise),
        "mixed counts": (lhx.GLM("poisson"), "y ~ s(x, k=8) + (1 | subject)", rng.poisson(np.exp(frame.truth + level))),
        "absorbed": (GAUSSIAN, "y ~ s(x, k=8) | subject", frame.truth + level + noise),
        "ordinal": (lhx.Ordinal(), "y ~ s(x, k=8)", np.digitize(frame.truth + rng.logistic(size=600), [-1, 0, 1])),
        "cox": (lhx.Cox(), "y ~ s(x, k=8)", rng.exponential(np.exp(-frame.truth))),
        "negative binomial": (
            lhx.GLM("negative_binomial"),
            "y ~ s(x, k=8)",
            rng.poisson(rng.gamma(2, np.exp(frame.truth))),
        ),
    }[kind]
    fitted = lhx.fit_frame(model, formula, frame.assign(y=y))
    assert (
        fitted.result.status_name == "CONVERGED"
        and 3 < fitted.smooths().edf[0] < 6.8
        and fitted.smooths().pvalue[0] < 1e-8
    )
    x, params = fitted.data(frame.assign(y=y))[0][0], fitted.result.params
    curve = np.asarray(x["sd"]) @ params["sd"].coef if kind == "deviation" else np.asarray(x) @ params.coef
    assert np.std(curve - frame.truth.to_numpy()) < 0.2 and "Smooths" in str(fitted)


def test_the_test_holds_its_level_and_the_band_covers_the_truth():
    rng, sets = np.random.default_rng(0), 150
    frame = pd.DataFrame(
        {"set": np.arange(sets * 80) // 80, "x": rng.uniform(0, 6, sets * 80), "z": rng.random(sets * 80)}
    )
    frame["y"] = np.sin(frame.x) + rng.normal(0, 0.5, len(frame))
    fitted = lhx.fit_frame(GAUSSIAN, "y ~ s(x, k=8) + s(z, k=8)", frame, by="set")
    bands, pvalues = fitted.predictions(), fitted.smooths().pvalue.to_numpy()[1::2]
    assert 0.93 < np.mean((bands.low < np.sin(frame.x)) & (np.sin(frame.x) < bands.high)) < 0.98
    assert 0.01 < np.mean(pvalues < 0.05) < 0.11 and 0.4 < np.mean(pvalues < 0.5) < 0.65


def test_robust_errors_keep_the_bias_that_the_prior_expects():
    fitted = lhx.fit_frame(lhx.GLM("poisson"), "count ~ s(x)", curved(3000))
    for other in (fitted.with_errors("HC1"), fitted.with_errors("pearson"), fitted.with_errors(clusters="subject")):
        assert abs(np.mean(other.predictions(GRID).stderr / fitted.predictions(GRID).stderr) - 1) < 0.08
        close(other.with_errors("observed").result.cov, fitted.result.cov)
    slope = fitted.effects(GRID[9:10])
    assert abs(slope.estimate[0] - np.exp(1 + np.sin(3)) * np.cos(3)) < 3 * slope.stderr[0]


def test_compare_takes_a_formulas_model():
    frame = curved(400)
    labels = np.where(frame.y**2 > 0.4, "far", "near")
    models = {"line": (lhx.Logistic(), "y ~ x + g"), "plain": lhx.Logistic(), "smooth": (lhx.Logistic(), "y ~ s(x)")}
    tests = {"gaps": lhx.Shift(missing=0.3)}
    curves = lhx.compare(frame[["x", "g"]], labels, models, train_sizes=[250], splits=2, tests=tests)
    for test in ("plain", "gaps"):
        close(curves.difference("line", "plain", "log_loss", test=test).mean, [0])
    assert curves.difference("smooth", "line").mean < -0.1 and set(curves.to_frame().status) == {"CONVERGED"}


def test_a_function_of_the_users_called_s_stays_theirs():
    def s(x):
        return x**2

    assert list(lhx.fit_frame(GAUSSIAN, "y ~ s(x)", FRAME).coef.index) == ["Intercept", "s(x)"]


@pytest.mark.parametrize(
    ("model", "formula", "message"),
    [
        (GAUSSIAN, "y ~ s(w, k=10)", "needs k = 10 distinct values, and there are 4"),
        (GAUSSIAN, "y ~ s(1 * (x > 3))", "plain term"),
        (GAUSSIAN, "y ~ s(x, k=2)", "k must"),
        (GAUSSIAN, "y ~ s(x, z)", "of one column"),
        (GAUSSIAN, "y ~ s(g)", "numbers are needed"),
        (GAUSSIAN, "y ~ s(x):g", "term of its own"),
        (GAUSSIAN, "y ~ (s(x) | subject)", "outside any random"),
        (lhx.GLM("gaussian", penalty=lhx.lasso(1.0)), "y ~ s(x)", "any penalty but ridge"),
        (lhx.GDA(), "g ~ s(x)", "A smooth needs"),
    ],
)
def test_bad_input_gets_its_own_message(model, formula, message):
    with pytest.raises(ValueError, match=message):
        lhx.fit_frame(model, formula, FRAME)
