import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.naive_bayes import CategoricalNB, GaussianNB

import likelihax as lhx
from tests.cases import close, flat, quietly

RNG = np.random.default_rng(0)
N = 90
CLEAN = pd.DataFrame(
    {
        "x": RNG.normal(size=N),
        "k": RNG.integers(1, 4, N).astype(float),
        "flag": RNG.integers(2, size=N).astype(float),
        "g": RNG.choice(["b", "a", "c"], N),
        "site": np.repeat(["south", "east", "north"], [40, 28, 22])[RNG.permutation(N)],
        "y": RNG.integers(2, size=N).astype(float),
        "count": RNG.poisson(3, N).astype(float),
    }
)
FORMULA = "y ~ x + flag + g + C(k)"
LOGISTIC, POISSON, NORMAL = lhx.Logistic(), lhx.GLM("poisson"), lhx.GLM("gaussian")


def assert_agrees(fitted, peer):
    table = fitted.to_frame().set_index("name")
    names = ["intercept" if name == "Intercept" else f"coef[{name}]" for name in peer.params.index]
    assert sorted(names) == sorted(set(table.index) - {"dispersion"})
    close(table.estimate[names], peer.params, 1e-7)


def test_a_formula_gives_statsmodels_names_estimates_and_predictions():
    whole = CLEAN.astype({"k": int})
    fitted, peer = lhx.fit_frame(LOGISTIC, FORMULA, CLEAN), smf.logit(FORMULA, whole).fit(disp=False)
    assert_agrees(fitted, peer)
    close(fitted.predict_proba(CLEAN.iloc[[4, 2], ::-1])[:, 1], peer.predict(whole.iloc[[4, 2]]), 1e-8)
    assert type(fitted.predict(CLEAN)) is np.ndarray
    assert_agrees(lhx.fit_frame(NORMAL, "x ~ 0 + g + k:flag", CLEAN), smf.ols("x ~ 0 + g + k:flag", CLEAN).fit())
    data, weights = fitted.data(CLEAN)
    robust = lhx.sandwich(fitted.model, fitted.result, data, weights=weights)
    close(robust.stderr.intercept, smf.logit(FORMULA, whole).fit(disp=False, cov_type="HC0").bse["Intercept"])


IN_POLARS = pl.DataFrame({name: CLEAN[name].tolist() for name in CLEAN})
FORMS = {
    "nullable": CLEAN.astype({"flag": "boolean", "y": "boolean"}).convert_dtypes(),
    "narrow": CLEAN.astype({"k": "uint8", "flag": bool, "y": "int8"}),
    "objects": CLEAN.astype({"flag": bool}).astype(object),
    "categorical": CLEAN.astype({"g": pd.CategoricalDtype(["_", "a", "b", "c"]), "k": "category", "y": "category"}),
    "shuffled": CLEAN.sample(frac=1, random_state=0),
    "repeated index": CLEAN.set_index("site", drop=False),
    "text response": CLEAN.assign(y=np.where(CLEAN.y, "yes", "no"), k=CLEAN.k.astype(int).astype(str)),
    "unused gaps": CLEAN.assign(site=None, when=pd.Timestamp(0)),
    "polars": IN_POLARS,
    "polars types": IN_POLARS.cast({"g": pl.Categorical, "k": pl.Int8, "flag": pl.Boolean, "y": pl.Boolean}),
    "polars enum": IN_POLARS.cast({"g": pl.Enum(["a", "b", "c", "d"]), "k": pl.Decimal(4, 0)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_frames_as_they_come_give_the_clean_result(form):
    clean, fitted = (lhx.fit_frame(LOGISTIC, FORMULA, frame) for frame in (CLEAN, FORMS[form]))
    assert fitted.result.names == clean.result.names
    close(flat(fitted.result.params), flat(clean.result.params), 1e-10)
    close(np.sort(fitted.predict_proba(FORMS[form])[:, 1]), np.sort(clean.predict_proba(CLEAN)[:, 1]), 1e-10)


@pytest.mark.parametrize(
    "name", ["ph.ecog", "body mass", "年龄", "class", "µg", "log", "C", "<script>", "$x_1$", "a:b"]
)
def test_any_column_name_works_anywhere(name):
    frame = CLEAN.rename(columns={"k": name})
    for written in {f"`{name}`", name if name[0].isalpha() and ":" not in name else f"Q('{name}')"}:
        fitted = lhx.fit_frame(LOGISTIC, f"y ~ {written} + log({written}) + C(g) + x:{written} + x", frame)
        assert fitted.result.names[:2] == (f"coef[{name}]", f"coef[log({name})]")
        assert fitted.predict(frame.head(3)).shape == (3,)
    assert "<script>" not in fitted._repr_html_() and "$x_1$" not in fitted._repr_html_()


def test_weights_offsets_trials_and_the_callers_functions():
    def halved(values):
        return values / 2

    fitted = lhx.fit_frame(POISSON, "count ~ halved(x) + center(flag)", CLEAN, weights="k", offset="y")
    design = sm.add_constant(
        np.column_stack([CLEAN.x / 2, CLEAN.flag - np.average(CLEAN.flag, weights=CLEAN.k)]), prepend=False
    )
    peer = sm.GLM(CLEAN["count"], design, sm.families.Poisson(), offset=CLEAN.y, freq_weights=CLEAN.k).fit()
    close(flat((fitted.result.params, fitted.result.stderr)), np.r_[peer.params, peer.bse], 1e-6)
    close(fitted.predict(CLEAN[["x", "flag", "y"]].head(2)), peer.mu[:2], 1e-7)

    fitted = lhx.fit_frame(lhx.GLM("binomial"), "flag ~ .", CLEAN[["flag", "x", "k"]], trials="k")
    peer = sm.GLM(np.c_[CLEAN.flag, CLEAN.k - CLEAN.flag], np.c_[CLEAN.x, np.ones(N)], sm.families.Binomial()).fit()
    close(flat(fitted.result.params), peer.params, 1e-7)


def test_naive_bayes_gets_categories_and_integrates_out_their_gaps():
    fitted = lhx.fit_frame(lhx.NaiveBayes(lhx.Gaussian(), missing=True), "site ~ g + x + C(k)", CLEAN)
    codes = np.c_[CLEAN.g.astype("category").cat.codes, CLEAN.k - 1]

    def posterior(columns):
        joint = CategoricalNB().fit(codes[:, columns], CLEAN.site).predict_joint_log_proba(codes[:, columns])
        real = GaussianNB(var_smoothing=0, priors=np.ones(3) / 3).fit(CLEAN[["x"]], CLEAN.site)
        return jax.nn.softmax(joint + real.predict_joint_log_proba(CLEAN[["x"]]))

    close(fitted.predict_proba(CLEAN), posterior([0, 1]), 1e-12)
    close(fitted.predict_proba(CLEAN.assign(g=None)), posterior([1]), 1e-12)
    assert fitted.predict(CLEAN).tolist() == fitted.classes[np.argmax(posterior([0, 1]), axis=1)].tolist()
    assert fitted.categories == {"g": ("a", "b", "c")}
    assert {"prior[east]", "density[0].mean[south,x]", "density[1].prob[north,k,2]"} <= set(fitted.result.names)


def test_groups_are_one_batch_in_sorted_order():
    formula = "count ~ x + flag"
    fitted = lhx.fit_frame(POISSON, formula, IN_POLARS, by="site", weights="k")
    assert fitted.groups == ["east", "north", "south"] and "north" in fitted.summary()
    for member, (site, rows) in enumerate(CLEAN.groupby("site")):
        peer = smf.glm(formula, rows, family=sm.families.Poisson(), freq_weights=rows.k).fit()
        close(fitted.to_frame().set_index("site").estimate[site], np.roll(peer.params, -1), 1e-7)
        close(fitted.predict(CLEAN)[rows.index], peer.mu, 1e-7)
        assert fitted.result.n_obs[member] == rows.k.sum()
    with pytest.raises(ValueError, match="never saw the group site = 'west'"):
        fitted.predict(CLEAN.assign(site="west"))
    close(pickle.loads(pickle.dumps(fitted)).predict(CLEAN), fitted.predict(CLEAN), 0)

    means = lhx.fit_frame(lhx.Gaussian(), "~ x", CLEAN.astype({"k": int}), by=["k", "flag"], stderr=False)
    assert means.groups[:3] == [(1, 0), (1, 1), (2, 0)]
    close(means.result.params.mean, CLEAN.groupby(["k", "flag"]).x.mean(), 1e-12)


def test_missing_values_are_named_or_counted():
    gaps = CLEAN.assign(x=CLEAN.x.mask(CLEAN.index == 3), g=CLEAN.g.mask(CLEAN.index.isin([3, 8])))
    for frame in (gaps, gaps.convert_dtypes(), IN_POLARS.with_columns(x=gaps.x.to_numpy())):
        with pytest.raises(ValueError, match="Column 'x' has missing values in 1 of 90 rows, first at row 3"):
            lhx.fit_frame(POISSON, "count ~ center(x) + g", frame)
    dropped = lhx.fit_frame(POISSON, "count ~ center(x) + g", gaps, missing="drop")
    assert dropped.n_dropped == 2 and "Rows dropped for missing values: 2." in dropped.summary()
    complete = lhx.fit_frame(POISSON, "count ~ center(x) + g", gaps.dropna())
    close(flat(dropped.result.params), flat(complete.result.params), 0)
    with pytest.raises(ValueError, match="'x' has missing"):
        dropped.predict(gaps)
    with pytest.raises(ValueError, match="response 'count' holds -1 at row 20"):
        lhx.fit_frame(POISSON, "count ~ x", gaps.assign(count=1 - 2 * (gaps.index == 20)), missing="drop")


def test_booleans_come_back_as_booleans_and_a_constant_category_is_reported():
    with pytest.warns(UserWarning, match="g has only one category"):
        fitted = lhx.fit_frame(LOGISTIC, "y ~ x + g", FORMS["nullable"].assign(g="a"))
    assert fitted.predict(CLEAN.assign(g="a")).dtype == bool


def test_a_hand_written_likelihood_gets_the_design():
    def logistic(coef, data):
        return jax.nn.log_sigmoid((2 * data[1] - 1) * (data[0] @ coef))

    fitted = lhx.fit_frame(logistic, "y ~ x", FORMS["text response"], params=np.zeros(2))
    assert fitted.result.names == ("params[Intercept]", "params[x]")
    close(fitted.result.params, smf.logit("y ~ x", CLEAN).fit(disp=False).params, 1e-8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"g": "z"}, "'g' holds 'z', which the fit never saw"),
        ({"k": 7}, "'k' holds 7"),
        ({"x": "a"}, "'x' held numbers"),
    ],
)
def test_new_rows_must_be_like_the_old(changes, message):
    with pytest.raises(ValueError, match=message):
        lhx.fit_frame(LOGISTIC, FORMULA, CLEAN).predict(CLEAN.assign(**changes))


def test_a_row_without_a_posterior_gets_no_label():
    frame = pd.DataFrame({"a": [1, 1, 0, 0], "b": [1, 1, 0, 0], "y": list("uuvv")})
    fitted = lhx.fit_frame(lhx.NaiveBayes(lhx.Bernoulli(), smoothing=0), "y ~ a + b", frame)
    with quietly(), pytest.raises(ValueError, match="no defined posterior"):
        fitted.predict(frame.assign(b=0))


@pytest.mark.parametrize(
    ("formula", "changes", "message"),
    [
        ("count ~ x", {"x": CLEAN.x.astype(str)}, "'x' holds numbers stored as text"),
        ("count ~ x", {"x": ["n/a", *(f"{value:.2f}".replace(".", ",") for value in CLEAN.x[1:])]}, "beside 'n/a'"),
        ("count ~ x", {"x": pd.Series(["?", *CLEAN.x[1:]])}, "'x' holds float and str"),
        ("count ~ x", {"x": pd.date_range("2020", periods=N)}, "'x' holds Timestamp"),
        ("count ~ C(g)", {"g": ["a ", *CLEAN.g[1:]]}, "'g' holds both 'a' and 'a '"),
        ("count ~ x", {"x": np.inf}, "'x' has infinite"),
        ("count ~ log(flag)", {}, r"'log\(flag\)' has infinite"),
        ("count ~ flg", {}, "no column 'flg'.*Did you mean 'flag'"),
        ("count ~ log(flg)", {}, "flg"),
        ("count ~ x +", {}, "cannot be read"),
        ("count + k ~ x", {}, "trials="),
        ("count ~ C(g, levels=['a', 'b'])", {}, "'g' has a category outside"),
        ("g ~ x", {}, "'g' holds the categories"),
        ("~ x", {}, "with a response"),
        ("count ~ C(x):C(k):C(a):C(b)", {"a": range(N), "b": range(N), "k": range(N)}, "limit"),
    ],
)
def test_bad_input_is_named(formula, changes, message):
    with pytest.raises(ValueError, match=message):
        lhx.fit_frame(POISSON, formula, CLEAN.assign(**changes))


@pytest.mark.parametrize(
    ("formula", "remedy"),
    [
        ("cbind(y, n - y) ~ x", "trials="),
        ("y ~ x", "trials="),
        ("Surv(y, x) ~ 1", "censored"),
        ("x ~ factor(y)", "C.column"),
        ("x ~ ns(y, 3)", "cr.x"),
    ],
)
def test_the_habits_of_r_are_told_what_to_write(formula, remedy):
    with pytest.raises(ValueError, match=remedy):
        lhx.fit_frame(lhx.GLM("binomial"), formula, pd.DataFrame({"x": [0, 1, 0, 1], "y": [1, 3, 4, 8], "n": 9}))
