import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score
from statsmodels.miscmodels.ordinal_model import OrderedModel

import likelihax as lhx
from tests.cases import close, compilations, flat, quietly, reference, same, status

ARTICLES, LUNG = "art ~ fem + mar + kid5 + phd + ment", " ~ age + sex + ecog"
FROM_R = {
    "zip": (lhx.zero_inflated("poisson"), [ARTICLES, "zero ~ fem + ment"]),
    "zinb": (lhx.zero_inflated("negative_binomial"), [ARTICLES, "zero ~ ment"]),
    "hurdle_poisson": (lhx.hurdle("poisson"), [ARTICLES, "zero ~ fem + kid5 + ment"]),
    "hurdle_negbin": (lhx.hurdle("negative_binomial"), [ARTICLES, "zero ~ fem + kid5 + ment"]),
    "beta_precision": ("beta", ["yield ~ batch + temp", "precision ~ temp"]),
    "gaussian_scale": ("gaussian", ["dist ~ speed", "sd ~ speed"]),
    "weibull_right": ("weibull", "censored(time, event)" + LUNG),
    "lognormal_right": ("lognormal", "censored(time, event)" + LUNG),
    "weibull_interval": ("weibull", "between(lower, upper)" + LUNG),
    "tobit": ("gaussian", "censored(durable, below=0) ~ age + quant"),
}


def assert_agrees(result, case, estimates, errors):
    assert status(result) == "CONVERGED" and result.n_free == case["df"]
    close(result.loglik, case["logLik"], 1e-6)
    close((estimates[0] - np.array(estimates[1])) / errors[1], 0 * errors[0], 1e-3)
    close(*errors, 0, 1e-3)


@pytest.mark.parametrize("name", FROM_R)
def test_the_fits_are_rs(name, data_folder):
    (family, formula), (case, frame) = FROM_R[name], reference(data_folder, name)
    fitted = lhx.fit_frame(lhx.Regression(family), formula, frame)
    names = list(fitted.model.family.links)
    ours = [
        np.hstack([np.r_[tree[own].intercept, tree[own].coef] for own in names])
        for tree in (fitted.result.params, fitted.result.stderr)
    ]
    # R's negative binomial has 1/dispersion, and its Weibull 1/shape.
    sign = -1 if names[1] in ("dispersion", "shape") else 1
    second = [*case.get("disp_coef", {}).values(), *([np.log(case["scale"])] if "scale" in case else [])]
    estimates = [*case["coef"].values(), *sign * np.array(second), *case.get("zi_coef", {}).values()]
    errors = [*case.get("se_observed", case["se"]).values(), *case.get("disp_se", {}).values()]
    errors += [case["log_scale_se"]] if "scale" in case else case.get("zi_se", {}).values()
    assert_agrees(fitted.result, case, (ours[0], estimates), (ours[1], np.array(errors)))
    if "fitted" in case:
        close(fitted.predict(frame.head(5)), case["fitted"], 0, 1e-6)


def test_the_ordinal_fit_is_rs(data_folder):
    case, frame = reference(data_folder, "ordinal_logit")
    fitted = lhx.fit_frame(lhx.Ordinal(), "rating ~ temp + contact", frame.astype({"rating": "category"}))
    estimates, errors = (
        [*case[a].values(), *case[b].values()] for a, b in (("coef", "thresholds"), ("se", "thresholds_se"))
    )
    assert_agrees(
        fitted.result, case, (flat(fitted.result.params), estimates), (flat(fitted.result.stderr), np.array(errors))
    )
    assert fitted.result.names[2] == "thresholds[r1|r2]"


RNG, N = np.random.default_rng(0), 200
X, GROUP = RNG.normal(size=N), np.arange(N) % 2
TIME = 3e7 * np.exp(0.4 * X) * RNG.weibull(1.5, N)
FRAME = pd.DataFrame({"x": X, "g": np.where(GROUP, "b", "a"), "time": TIME, "event": RNG.random(N) < 0.7})
FRAME["count"] = RNG.poisson(np.exp(1 + 0.4 * X)) * (RNG.random(N) < 0.7)
WEIBULL, ZIP = lhx.Regression("weibull"), lhx.Regression(lhx.zero_inflated("poisson"))


def words(fitted):
    return " ".join(fitted.summary().split())


@pytest.mark.parametrize(
    ("name", "link"), [("poisson", "log"), ("poisson", "identity"), ("binomial", "probit"), ("gamma", "inverse")]
)
def test_it_is_the_glm_where_that_applies(name, link):
    y = {"poisson": FRAME["count"] + 3, "binomial": (np.minimum(FRAME["count"], 5), 5), "gamma": 1 + TIME / 3e7}[name]
    glm, ours = (lhx.fit(model, None, (X, y)) for model in (lhx.GLM(name, link), lhx.Regression(name, {"mean": link})))
    close(
        flat((ours.params["mean"], ours.stderr["mean"], ours.loglik)),
        flat((glm.params[:2], glm.stderr[:2], glm.loglik)),
    )


Y = np.array([1.0, 2, 3, 5, 8, 0])
PEERS = {
    "gaussian": (dict(mean=3.0, sd=np.log(2)), stats.norm(3, 2)),
    "poisson": (dict(mean=np.log(3)), stats.poisson(3)),
    "exponential": (dict(mean=np.log(3)), stats.expon(scale=3)),
}


@pytest.mark.parametrize("name", PEERS)
def test_each_kind_of_censored_row_adds_what_it_should(name):
    (levels, peer), model = PEERS[name], lhx.Regression(name)
    params = {key: own._replace(intercept=levels[key]) for key, own in model.init(({}, Y)).items()}
    exact, seen = getattr(peer, "logpmf" if name == "poisson" else "logpdf")(Y), Y != 3
    at_least = peer.logsf(5 - (name == "poisson"))
    late = np.where(seen, exact, peer.logsf(Y)) - peer.logsf(Y / 2 - 0.5)
    for y, expected in [
        (lhx.censored(Y, seen), np.where(seen, exact, peer.logsf(Y))),
        (
            lhx.censored(Y, seen, below=1, above=5),
            [peer.logcdf(1), exact[1], peer.logsf(3), *[at_least] * 2, peer.logcdf(1)],
        ),
        (lhx.censored(Y, seen, entry=Y / 2 - 0.5), late),
        (lhx.between(Y, Y + 2 * ~seen), np.where(seen, exact, np.log(peer.cdf(5) - peer.cdf(3)))),
        (
            lhx.between([-np.inf, 2, 100], [4, np.inf, 101]),
            [peer.logcdf(4), peer.logsf(2), peer.logsf(100) + np.log1p(-np.exp(peer.logsf(101) - peer.logsf(100)))],
        ),
    ]:
        close(model(params, ({}, y)), expected, 1e-9)
        assert np.isfinite(flat(jax.grad(lambda params: model(params, ({}, y)).sum())(params))).all()


@pytest.mark.parametrize(("name", "peer"), [("gamma", stats.gamma), ("loglogistic", stats.fisk)])
def test_a_censored_fit_is_scipys(name, peer):
    time, seen = TIME / 3e7, FRAME.event.to_numpy()
    result = lhx.fit(lhx.Regression(name), None, ({}, lhx.censored(time, seen)))
    theirs = peer(*peer.fit(stats.CensoredData.right_censored(time, ~seen), floc=0))
    close(result.loglik, np.where(seen, theirs.logpdf(time), theirs.logsf(time)).sum(), 1e-5)


def test_a_users_function_is_a_regression_in_raw_units(tmp_path):
    def logsf(y, scale, shape):
        return -((y / scale) ** shape)

    def log_density(y, scale, shape):
        return jnp.log(shape / y) + shape * jnp.log(y / scale) + logsf(y, scale, shape)

    own = lhx.Regression(lhx.family(log_density, {"scale": "log", "shape": "log"}, support=(0, np.inf), logsf=logsf))
    formula, frame = ["censored(time, event) ~ year", "shape ~ g"], FRAME.assign(year=2000 + 5 * X)
    fitted = lhx.fit_frame(own, formula, frame)
    same(fitted.result, lhx.fit_frame(WEIBULL, formula, frame).result, 1e-6)
    assert fitted.result.names == ("scale.coef[year]", "scale.intercept", "shape.coef[g[T.b]]", "shape.intercept")
    with pytest.raises(ValueError, match="a function as mean="):
        fitted.predict(frame)
    lhx.save(tmp_path / "fit.npz", fitted)
    assert lhx.load(tmp_path / "fit.npz").summary() == fitted.summary()


EVEN = np.resize([1, 2, 2, 3], N)


@pytest.mark.parametrize(
    ("family", "y", "simpler", "flagged", "meaning"),
    [
        (lhx.zero_inflated("poisson"), EVEN - (np.arange(N) % 40 == 0), "poisson", "zero", "no extra zeros"),
        ("negative_binomial", EVEN, "poisson", "dispersion", "no overdispersion"),
        (lhx.zero_inflated("negative_binomial"), EVEN, "poisson", "dispersion zero", "no overdispersion"),
        (lhx.hurdle("poisson"), EVEN, lhx.truncated("poisson", 1), "zero", "no zeros"),
        ("student_t", EVEN + X / 9, "gaussian", "df", "degrees of freedom are infinite"),
    ],
)
def test_a_simpler_family_is_a_bound_in_its_own_words(family, y, simpler, flagged, meaning):
    result, plain = (lhx.fit(lhx.Regression(own), None, (X, y)) for own in (family, simpler))
    assert status(result) == "AT_BOUND" and meaning in words(result)
    assert [name for name, own in result.flagged.items() if own.intercept] == flagged.split()
    ours, theirs = (fit.stderr.get("mean", fit.stderr.get("location")) for fit in (result, plain))
    close(flat((result.loglik, ours)), flat((plain.loglik, theirs)))


def test_a_group_with_only_censored_rows_is_unbounded():
    with pytest.warns(
        lhx.FitWarning, match=r"UNBOUNDED.*Flagged: scale.coef\[g\[T.b\]\]\. Some rows may be all censored"
    ):
        lhx.fit_frame(WEIBULL, "censored(time, g == 'a') ~ x + g", FRAME)


@pytest.mark.parametrize("formula", [["I(2 * x) ~ x"], ["time ~ lone", "sd ~ lone"]])
def test_a_collapsing_spread_is_unbounded(formula):
    with quietly():
        fitted = lhx.fit_frame(lhx.Regression("gaussian"), formula, FRAME.assign(lone=np.arange(N) == 0))
    assert status(fitted.result) == "UNBOUNDED"


@pytest.mark.parametrize(
    ("model", "formula", "message"),
    [
        (WEIBULL, "I(time * (row != 7)) ~ x", "holds 0 at row 7.*above 0"),
        (lhx.Regression("beta"), "I(0.5 + (row == 7)) ~ x", "holds 1.5 at row 7.*between 0 and 1"),
        (WEIBULL, "between(time, time * (2 - 1.5 * (row == 7))) ~ x", "at row 7.*upside down"),
        (WEIBULL, "censored(time, entry=2 * time * (row == 7)) ~ x", "at row 7.*before its entry"),
        (WEIBULL, "between(-9 + 0 * x, time * (row != 7)) ~ x", "at row 7.*no value that the family allows"),
        (WEIBULL, "censored(np.where(row == 7, -99, time), row != 7) ~ x", "at row 7.*outside the support"),
        (WEIBULL, "censored(time, event + 1) ~ x", "status == 2"),
        (WEIBULL, ["time ~ x", "sd ~ x"], "other parameters are 'shape'"),
        (WEIBULL, ["time ~ x", "shape ~ x", "shape ~ g"], "another parameter"),
        (WEIBULL, "x ~ censored(time)", "left of the tilde"),
        (lhx.Regression("binomial"), "count ~ x", "only 0 and 1.*trials="),
        (lhx.GLM("gamma"), "censored(time, event) ~ x", "or lhx.Regression"),
        (lhx.GLM("gamma"), ["time ~ x", "dispersion ~ x"], "Only lhx.Regression"),
        (lhx.Ordinal(), "count ~ 0 + g", "cannot remove"),
    ],
)
def test_bad_input_is_named(model, formula, message):
    with pytest.raises(ValueError, match=message):
        lhx.fit_frame(model, formula, FRAME.assign(row=range(N), x=FRAME.x.mask(FRAME.index == 2)), missing="drop")


def test_a_censored_response_keeps_its_index():
    with pytest.raises(ValueError, match="different pandas indexes"):
        lhx.fit(WEIBULL, None, (FRAME[["x"]], lhx.censored(FRAME.time[::-1], FRAME.event[::-1])))
    with pytest.raises(ValueError, match="different pandas indexes"):
        lhx.censored(FRAME.time, FRAME.event[::-1])


def test_formulas_take_offsets_weights_groups_and_files(tmp_path):
    frame, formulas = (
        FRAME.assign(area=1.0 + GROUP, w=np.arange(N) % 3),
        ["count ~ x + offset(log(area))", "zero ~ 0 + x"],
    )
    fitted = lhx.fit_frame(ZIP, formulas, pl.from_pandas(frame), by="g", weights="w")
    lhx.save(tmp_path / "fit.npz", fitted)
    rows = frame.loc[frame.index.repeat(frame.w * GROUP)]
    alone = lhx.fit_frame(ZIP, ["count ~ x", formulas[1]], rows)
    close(flat(fitted.result[1].params), flat(alone.result.params) - [0, np.log(2), 0])
    close(lhx.load(tmp_path / "fit.npz").predict(rows), alone.predict(rows))


def test_the_summary_has_constant_parameters_in_their_own_units():
    result = lhx.fit(WEIBULL, None, (X, TIME))
    assert f"shape = {np.exp(result.params['shape'].intercept):.6g}, from " in words(result)


def test_batches_streams_penalties_and_inference():
    data = X, lhx.censored(TIME, FRAME.event.to_numpy())
    result = lhx.fit(WEIBULL, None, data)
    same(
        lhx.fit_batch(WEIBULL, None, (X, jax.tree.map(lambda y: np.stack([y] * 40), data[1])), over="data[1]")[7],
        result,
    )
    same(lhx.fit_stream(WEIBULL, None, lambda: ((X[i : i + 70], data[1][i : i + 70]) for i in (0, 70, 140))), result)
    same(lhx.fit(WEIBULL, None, data, method="lbfgs"), result, 1e-5)

    def by_hand(params, data):
        return WEIBULL(params, data)

    spared = lhx.ridge(50.0, on="scale.coef")
    same(lhx.fit(WEIBULL, None, data, penalty=lhx.ridge(50.0)), lhx.fit(by_hand, result.params, data, penalty=spared))
    close(
        lhx.sandwich(WEIBULL, result, data).cov, lhx.sandwich(by_hand, lhx.fit(by_hand, result.params, data), data).cov
    )
    interval = lhx.profile(WEIBULL, result, data, "shape.intercept")
    close([interval.low, interval.high], [own["shape"].intercept for own in result.conf_int()], 0.01)
    close(
        lhx.Regressor(WEIBULL).fit(X[:, None], data[1]).predict(X[:, None]), WEIBULL.predict(result.params, X), 0, 1e-7
    )


def test_a_first_fit_of_counts_compiles_nothing():
    with compilations() as seen:
        lhx.fit_frame(lhx.Regression(lhx.hurdle("negative_binomial")), ["count ~ x", "zero ~ g"], FRAME[:150])
    assert not seen


LEVELS = ["low", "middle", "high"]
GRADE = pd.Series(pd.Categorical.from_codes(np.digitize(X + RNG.logistic(size=N), [-1, 1]), LEVELS))


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_an_ordinal_fit_is_statsmodels_in_the_categoricals_order(link):
    fitted = lhx.fit_frame(lhx.Ordinal(link), "grade ~ x", FRAME.assign(grade=GRADE))
    peer = OrderedModel(GRADE.cat.codes, X, distr=link).fit(method="newton", disp=False)
    close(fitted.predict_proba(FRAME), peer.predict())
    assert "Order: 'low' < 'middle' < 'high'." in fitted.summary()


def test_ordinal_is_a_classifier_for_scikit_learn_and_compare(tmp_path):
    loglik = lhx.fit(lhx.Ordinal(), None, (X, GRADE.cat.codes)).loglik
    lhx.save(tmp_path / "fit.npz", lhx.Classifier(lhx.Ordinal()).fit(X[:, None], GRADE))
    close(log_loss(GRADE, lhx.load(tmp_path / "fit.npz").predict_proba(X[:, None])), -loglik / N)
    split = [(np.arange(150), np.arange(150, N))]
    curves = lhx.compare(X, GRADE, {"ordinal": lhx.Ordinal()}, train_sizes=[150], splits=split).to_frame()
    close(
        curves.log_loss,
        -cross_val_score(lhx.Classifier(lhx.Ordinal()), X[:, None], GRADE, cv=split, scoring="neg_log_loss"),
    )
