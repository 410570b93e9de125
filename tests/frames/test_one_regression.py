"""`GLM`, `Logistic`, `Ordinal` and `Regression` are one regression: what one of them takes, the others do."""

import json

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm

import likelihax as lhx
from tests.cases import close, same, status

POISSON, BINOMIAL = lhx.GLM("poisson"), lhx.GLM("binomial")
DENSE = ["x", "arm", "x:arm", "I(z**2)", "bs(z, df=4)", "offset(z / 5)"]
BLOCKS = ["", "+ wide", "| g", "| g + h:arm", "+ (1 | g)", "+ (z || g)", "+ (1 | g) + (1 | h)"]
FAMILIES = ["gaussian", "poisson", "gamma", "negative_binomial", "binomial"]


def rows(rng, family, n=1500):
    frame = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n), "arm": rng.choice(list("abc"), n)})
    frame = frame.assign(g=rng.integers(20, size=n), h=rng.integers(8, size=n), w=rng.integers(1, 3, n))
    frame["wide"] = pd.Categorical(np.arange(n) % 300)
    eta = 0.3 * frame.x + np.sin(frame.g) / 2 + np.cos(frame.h) / 3 + np.cos(frame.g) * frame.z / 4
    means = rng.gamma(3, np.exp(2 + eta))
    draws = {"gaussian": rng.normal(eta), "gamma": means, "binomial": rng.binomial(30, 1 / (1 + np.exp(-eta)))}
    return frame.assign(y=draws.get(family, rng.poisson(means)), n=30)


@pytest.mark.parametrize("seed", range(2 * len(BLOCKS)))
def test_glm_and_regression_agree_on_random_formulas(seed):
    rng, family = np.random.default_rng(seed), FAMILIES[seed % len(FAMILIES)]
    formula = f"y ~ x + {' + '.join(rng.choice(DENSE[:4] + DENSE[5:], 2, False))} {BLOCKS[seed % len(BLOCKS)]}"
    options = {"weights": rng.choice([None, "w"]), "trials": "n" if family == "binomial" else None}
    frame = rows(rng, family)
    glm, regression = (lhx.fit_frame(way(family), formula, frame, **options) for way in (lhx.GLM, lhx.Regression))
    for errors in (lambda fitted: fitted, lambda fitted: fitted.with_errors("HC1"))[: 1 + ("(1 | h)" not in formula)]:
        ours, theirs = (errors(fitted).to_frame().set_index("name") for fitted in (glm, regression))
        ours, theirs = (
            ours.drop("dispersion", errors="ignore"),
            theirs.rename(index=lambda own: own.removeprefix("mean.")),
        )
        close(ours[["estimate", "stderr"]], theirs.loc[ours.index, ["estimate", "stderr"]], 1e-6, 1e-5)
    assert status(glm.result) == status(regression.result) == "CONVERGED"
    close(*([own.result.loglik, own.result.n_free, *own.predict(frame[:9])] for own in (glm, regression)), 1e-6, 1e-6)


def test_a_wide_factor_stands_beside_other_predictors_and_censoring():
    frame = rows(np.random.default_rng(0), "gamma")
    model, formulas = lhx.Regression("gamma"), ["y ~ x + wide", "dispersion ~ z"]
    wide, dense = (
        lhx.fit_frame(model, formulas, frame, **own) for own in ({}, {"penalty": lhx.lasso(0.0), "stderr": True})
    )
    close(wide.result.loglik, dense.result.loglik)
    close(*(own.to_frame().estimate for own in (wide, dense)), 1e-5)
    assert wide.to_frame().stderr.notna().all()


def test_logistic_takes_an_offset_as_the_binomial_glm_does():
    frame = rows(np.random.default_rng(0), "gaussian", 200).assign(y=lambda own: own.y > 0, t=lambda own: 7 + own.z)
    logistic, glm = (lhx.fit_frame(model, "y ~ x + offset(t)", frame) for model in (lhx.Logistic(), BINOMIAL))
    peer = sm.GLM(frame.y * 1, np.column_stack([frame.x, frame.x**0]), sm.families.Binomial(), frame.t).fit()
    close(logistic.to_frame()[["estimate", "stderr"]].T, [peer.params, peer.bse])
    close(logistic.predictions(), glm.predictions())
    for proba in (
        logistic.predict_proba(frame),
        logistic.model.predict_proba(logistic.result.params, frame.x, frame.t),
    ):
        close(proba[:, 1], peer.mu)


def ratings(n=300):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n), "g": np.arange(n) % 15})
    latent = 1.5 * frame.x + np.sin(frame.g) + rng.logistic(size=n)
    return frame.assign(rating=np.digitize(latent, [-2, -0.7, 0.7, 2]) - 2)


def test_an_ordinal_offset_is_a_coefficient_that_is_held():
    frame = ratings()
    free = lhx.fit_frame(lhx.Ordinal("probit"), "rating ~ x + z", frame)
    held = lhx.fit_frame(
        free.model, "rating ~ z + offset(t)", frame := frame.assign(t=free.result.params.coef[0] * frame.x)
    )
    close(held.predictions(frame).estimate, free.predictions().estimate)
    close(held.predict_proba(frame), free.predict_proba(frame))


def test_with_two_classes_an_ordinal_mixed_model_is_the_logistic_one(tmp_path):
    frame = ratings().assign(rating=lambda own: own.rating > 0)
    ordinal, logistic = (lhx.fit_frame(own, "rating ~ x + (1 | g)", frame) for own in (lhx.Ordinal(), lhx.Logistic()))
    close(ordinal.to_frame().iloc[:, 1:3].to_numpy() * [[1, 1], [-1, 1], [1, 1]], logistic.to_frame().iloc[:, 1:3])
    lhx.save(tmp_path / "fit.npz", ordinal)
    for other in (ordinal, lhx.load(tmp_path / "fit.npz", frame=frame)):
        close(other.predict_proba(frame), logistic.predict_proba(frame))
        close(other.residuals(), logistic.residuals())
    close(ordinal.effects().iloc[1, 3:].astype(float), logistic.effects().iloc[0, 2:].astype(float))
    close(ordinal.drop1().statistic, logistic.drop1().statistic)
    assert set(ordinal.simulate(0)) == {False, True} and "False < True" in ordinal.summary()


def test_ordered_classes_are_never_put_in_alphabetical_order(tmp_path):
    frame = ratings()
    numbers, text = (lhx.fit_frame(lhx.Ordinal(), "rating ~ x", own) for own in (frame, frame.astype({"rating": str})))
    close(numbers.result.loglik, text.result.loglik)
    lhx.save(tmp_path / "fit.npz", text)
    assert lhx.load(tmp_path / "fit.npz", frame=frame.astype({"rating": str})).classes.tolist() == [
        "-2",
        "-1",
        "0",
        "1",
        "2",
    ]
    words = pd.Series(np.array(["low", "medium", "high"])[np.sign(frame.rating) + 1])
    for labels in (words, words.astype("category")):
        with pytest.raises(ValueError, match="ordered=True"):
            lhx.fit_frame(lhx.Ordinal(), "rating ~ x", frame.assign(rating=labels))
        with pytest.raises(ValueError, match="ordered=True"):
            lhx.Classifier(lhx.Ordinal()).fit(frame[["x"]], labels)
    order = ["high", "low", "medium"]
    for own in (
        frame.assign(rating=pd.Categorical(words, order, ordered=True)),
        pl.DataFrame({"x": frame.x, "rating": pl.Series(words.tolist(), dtype=pl.Enum(order))}),
    ):
        assert lhx.fit_frame(lhx.Ordinal(), "rating ~ x", own).classes.tolist() == order


def test_an_end_that_is_missing_is_open():
    life = 5 * np.random.default_rng(0).weibull(1.5, 200)
    frame = pd.DataFrame({"lo": np.minimum(np.floor(life), 5), "hi": np.where(life > 5, np.inf, np.ceil(life))})
    gaps, model = frame.replace([0, np.inf], np.nan), lhx.Regression("weibull")
    expected = lhx.fit_frame(model, "between(lo, hi) ~ 1", frame).result
    same(lhx.fit(model, None, ({}, lhx.between(gaps.lo, gaps.hi))), expected)
    gaps.loc[len(gaps)] = np.nan
    fitted = lhx.fit_frame(model, "between(lo, hi) ~ 1", gaps, missing="drop")
    same(fitted.result, expected)
    assert fitted.n_dropped == 1


def flows(n=200):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    flow = rng.gamma(1, np.exp(0.7 * x)) * (rng.random(n) > 0.2)
    return pd.DataFrame({"x": x, "flow": flow, "share": flow / (1 + flow), "n": 10})


@pytest.mark.parametrize("way", [lhx.GLM, lhx.Regression])
@pytest.mark.parametrize(("family", "y"), [("poisson", "flow"), ("binomial", "share")])
def test_a_response_that_is_not_whole_makes_a_quasi_likelihood(family, y, way):
    frame = flows()
    X = np.column_stack([frame.x, frame.x**0])
    peer = sm.GLM(frame[y], X, getattr(sm.families, family.title())()).fit(cov_type="HC0", tol=1e-12)
    fitted = lhx.fit_frame(way(family), f"{y} ~ x", frame)
    close(fitted.with_errors("HC0").to_frame().stderr, peer.bse)
    for result in (fitted.result, lhx.fit(way(family), None, (frame.x, frame[y]))):
        close(result.to_frame()[["estimate", "stderr"]].T, [peer.params, peer.bse * (200 / 198) ** 0.5])
        close(result.loglik, peer.llf)
        assert np.isnan(result.aic) and "HC1" in result.summary() and "quasi-likelihood" in result.summary()
        with pytest.raises(ValueError, match="lr_test"):
            lhx.lr_test(lhx.fit_frame(way(family), f"{y} ~ 1", frame), result)
    close(fitted.drop1().pvalue, fitted.to_frame().pvalue[0])
    close([fitted.predict(frame), fitted.residuals("deviance")], [peer.mu, peer.resid_deviance])
    with pytest.raises(ValueError, match="no distribution"):
        fitted.simulate(0)


def test_a_quasi_likelihood_is_seen_in_a_batch_under_jit_and_in_a_stream():
    frame = flows()
    x, y = 1.7e9 + 1e3 * frame.x.to_numpy(), np.stack([frame.flow, frame.flow.round()])
    alone = [lhx.fit(POISSON, None, (x, own)) for own in y]
    close(alone[0].stderr.coef * 1e3, lhx.fit(POISSON, None, (frame.x, y[0])).stderr.coef)
    batch, traced = (
        lhx.fit_batch(POISSON, None, (x, y), over="data[1]"),
        jax.jit(lambda y: lhx.fit(POISSON, None, (x, y))),
    )
    for member, expected in enumerate(alone):
        for result in (batch[member], traced(y[member])):
            close(result.stderr.coef, expected.stderr.coef, 0, 1e-6)
            assert np.isnan(result.aic) == (member == 0)
    streamed = lhx.fit_stream(POISSON, None, lambda: [(x[:120], y[0, :120]), (x[120:], y[0, 120:])])
    close(streamed.stderr.coef, alone[0].stderr.coef, 0, 1e-6)


def test_a_proportion_with_trials_is_refused():
    with pytest.raises(ValueError, match="Give the successes"):
        lhx.fit_frame(BINOMIAL, "share ~ x", flows(), trials="n")


IN_R = {
    "two_way": (lhx.GLM("gaussian"), "rate ~ beertax + unemp | state + year", {}),
    "gravity": (POISSON, "millions ~ log(km) | Origin:Year + Destination:Year + Product", {}),
    "ordinal_mixed": (lhx.Ordinal(), "rating ~ temp + contact + (1 | judge)", {}),
    "meta_analysis": (
        lhx.Regression("gaussian"),
        ["effect ~ latitude + (1 | study)", "sd ~ 0 + offset(log(error))"],
        {"reml": True},
    ),
}


@pytest.mark.parametrize("name", IN_R)
def test_the_estimates_are_those_of_fixest_clmm_and_metafor(name, data_folder):
    (model, formula, options), folder = IN_R[name], data_folder / "inference"
    case = json.loads((folder / "results.json").read_text())[name]
    fitted = lhx.fit_frame(model, formula, pd.read_csv(folder / case["data"]), **options)
    table, theirs = fitted.to_frame(), case.get("table") or case["clustered"]
    table.index = table.name.str.replace(r"^mean\.|coef\[|\[T\.|\]", "", regex=True).replace("intercept", "intrcpt")
    errors, share = case.get("plain_se") or theirs["se"], 1e-2 if name == "ordinal_mixed" else 1e-3
    assert status(fitted.result) == "CONVERGED" and fitted.result.n_obs == case.get("rows", fitted.result.n_obs)
    for term, estimate in theirs["coef"].items():
        close(table.estimate[term], estimate, share * errors[term])
    if "sd" in case:
        close(table.stderr[list(errors)], list(errors.values()), 0, share)
        row = table[table.name.str.startswith("random")].iloc[0]
        close(row.estimate, case["sd"], share * row.stderr)
    if name == "two_way":
        close(fitted.with_errors("pearson").result.stderr.coef, list(errors.values()))
