"""What follows a fit, against R's answers on public data."""

import re

import numpy as np
import pandas as pd
import pytest

import likelihax as lhx
from tests.cases import close, reference

EXACT = {"atol": 0, "rtol": 1e-5}
WAYS = ["GLM", "Regression"]


def fit(case, frame, family, way="GLM", **options):
    model = lhx.Logistic() if way == "Logistic" else getattr(lhx, way)(family)
    return lhx.fit_frame(model, case["formula"].replace("^", "**"), frame, **options)


def by_rs_names(table):
    def name(own):
        own = re.sub(r"\[T\.(\w+)\]", r"\1", own.removeprefix("mean."))
        return "(Intercept)" if own == "intercept" else own[5:-1].replace(" ** ", "^")

    return table.set_index(table["name"].map(name))


def assert_column(fitted, column, expected):
    close(by_rs_names(fitted.to_frame()).loc[list(expected), column], list(expected.values()), **EXACT)


def figures_in(text):
    return np.array([float(own) for own in re.findall(r"\d+\.?\d*", text)])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("name", "family"), [("quasi_poisson", "poisson"), ("lm_t", "gaussian")])
def test_pearson_errors(name, family, way, data_folder):
    case, frame = reference(data_folder, name)
    plain = fit(case, frame, family, way)
    fitted = plain.with_errors("pearson")
    for ours, theirs in {"estimate": "coef", "stderr": "se", "z": "statistic", "pvalue": "p"}.items():
        assert_column(fitted, ours, case[theirs])
    shown = [case.get("dispersion") or case["sigma"], case["df_residual"]]
    if name == "lm_t":
        for ours, theirs in {"low": "2.5 %", "high": "97.5 %"}.items():
            assert_column(fitted, ours, {key: own[theirs] for key, own in case["confint"].items()})
        shown += [case["r_squared"], case["adj_r_squared"], case["F"]["value"]]
        limits = fitted.profile(next(own for own in fitted.result.names if "lwt" in own))
        close([limits.low, limits.high], list(case["confint"]["lwt"].values()), **EXACT)
        null = lhx.fit_frame(plain.model, "bwt ~ 1", frame)
        close(lhx.lr_test(null, fitted)[:2], [case["F"]["value"], 5], **EXACT)
        close(lhx.wald_test(fitted, "mean.coef" if way == "Regression" else "coef"), lhx.lr_test(null, fitted), **EXACT)
    assert all(np.isclose(figures_in(fitted.summary()), own, rtol=1e-3).any() for own in shown)
    assert "Pearson" in fitted.summary().split("\n\n")[0]
    assert ("adjusted" if name == "lm_t" else "observed") in plain.summary().split("\n\n")[0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("name", "family"), [("hc_lm", "gaussian"), ("hc_glm", "poisson")])
def test_robust_errors(name, family, way, data_folder):
    case, frame = reference(data_folder, name)
    fitted = fit(case, frame, family, way)
    close(fitted.leverage()[:5], case["leverage"], **EXACT)
    for kind, errors in case["robust_se"].items():
        assert_column(fitted.with_errors(kind), "stderr", errors)
        assert kind in fitted.with_errors(kind).summary().split("\n\n")[0]


def test_clustered_errors(data_folder):
    case, frame = reference(data_folder, "cluster_lm")
    fitted, errors = fit(case, frame, "gaussian"), case["robust_se"]
    assert_column(fitted.with_errors("HC1", clusters="firm"), "stderr", errors["default"])
    assert_column(fitted.with_errors("HC1", clusters=["firm", "year"]), "stderr", errors["two_way"])
    assert "firm (500 clusters)" in fitted.with_errors("HC1", clusters="firm").summary()
    given = fitted.model, fitted.result, fitted.data(frame)[0]
    close(lhx.sandwich(*given, frame.firm).stderr.coef, errors["uncorrected"]["x"], **EXACT)
    close(lhx.sandwich(*given, frame[["firm", "year"]], kind="HC1").stderr.coef, errors["two_way"]["x"], **EXACT)

    case, frame = reference(data_folder, "cluster_glm")
    for way in [*WAYS, "Logistic"]:
        fitted = fit(case, frame, "binomial", way).with_errors("HC0", clusters="firm")
        assert_column(fitted, "stderr", case["robust_se"]["default"])


def test_newey_west(data_folder):
    case, frame = reference(data_folder, "newey_west")
    fitted = fit(case, frame, "gaussian").with_errors("HC0", lags=case["lag"])
    assert_column(fitted, "stderr", case["robust_se"]["newey_west"])


def test_the_three_tests(data_folder):
    case, frame = reference(data_folder, "score_test")
    race, full = ["coef[race[T.other]]", "coef[race[T.white]]"], fit(case, frame, None, "Logistic")
    held = fit(case, frame, None, "Logistic", constraints=dict.fromkeys(race, lhx.fixed()))
    tests = {
        "score": lhx.score_test(held.model, held.result, held.data(frame)[0]),
        "lr": lhx.lr_test(lhx.fit_frame(lhx.Logistic(), case["null_formula"], frame), full),
        "wald": lhx.wald_test(full, race),
    }
    for name, (statistic, df, pvalue) in tests.items():
        close([statistic, df, pvalue], [case[name]["statistic"], 2, case[name]["p"]], **EXACT)


@pytest.mark.parametrize("way", [*WAYS, "Logistic"])
def test_drop1_effects_and_predictions_of_a_logistic_regression(way, data_folder):
    case, frame = reference(data_folder, "drop1")
    table = fit(case, frame, "binomial", way).drop1()
    assert list(table) == ["term", "df", "statistic", "pvalue", "aic"] and list(table.term) == list(case["drop1"])
    close(table.iloc[:, 1:], pd.DataFrame(case["drop1"]).T, **EXACT)

    case, frame = reference(data_folder, "marginal_effects")
    table = fit(case, frame, "binomial", way).effects()
    assert list(table) == ["term", "contrast", "estimate", "stderr", "pvalue", "low", "high"] and len(table) == 5
    for own in case["effects"]:
        row = table.set_index(["term", "contrast"]).loc[own["term"], own["contrast"].replace("dY/dX", "slope")]
        close(row[["estimate", "stderr"]], [own["estimate"], own["se"]], **EXACT)

    case, frame = reference(data_folder, "predict_glm")
    table = fit(case, frame, "binomial", way).predictions(pd.DataFrame(case["newdata"]))
    close(table, pd.DataFrame(case["predictions"])[["fit", "se", "lower", "upper"]], **EXACT)


@pytest.mark.parametrize("way", WAYS)
def test_least_squares_predictions(way, data_folder):
    case, frame = reference(data_folder, "predict_lm")
    fitted, new = fit(case, frame, "gaussian", way).with_errors("pearson"), pd.DataFrame(case["newdata"])
    expected = pd.DataFrame(case["predictions"])
    close(fitted.predictions(new), expected[["fit", "se", "lower", "upper"]], **EXACT)
    ours = fitted.predictions(new, "observation")[["estimate", "low", "high"]]
    close(ours, expected[["fit", "prediction_lower", "prediction_upper"]], **EXACT)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_residuals(family, way, data_folder):
    case, frame = reference(data_folder, f"residuals_{family}")
    if family == "binomial":
        fitted = fit({"formula": "incidence ~ period"}, frame, family, way, trials="size")
    else:
        fitted = fit(case, frame, family, way)
    for kind, values in case["residuals"].items():
        close(fitted.residuals(kind)[:5], values, **EXACT)
    squares = [np.sum(fitted.residuals(kind) ** 2) for kind in ("deviance", "pearson")]
    close(squares, [case["deviance"], case["pearson_chi2"]], **EXACT)
    close(fitted.leverage()[:5], case["leverage"], **EXACT)
