"""What comes beside a frame is paired with the right rows, and a fit knows its rank and its groups."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from sklearn.model_selection import GridSearchCV

import likelihax as lhx
from tests.cases import close, logistic_data, normal, quietly, status

NORMAL, POISSON = lhx.GLM("gaussian"), lhx.GLM("poisson")
L8 = pd.DataFrame({"x": range(1, 9), "y": [3, 4, 8, 9, 10, 14, 15, 17], "z": [1, 0, 0, 1, 1, 0, 1, 0]})
X, REVERSED = L8[["x"]], pd.Series([1, 2, 3, 1, 1, 1, 1, 5]).iloc[::-1]
BOTH = pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])


def squares(coef, data):
    return -((data[1] - data[0] @ coef) ** 2)


def clustered(frame, clusters, **options):
    fitted = lhx.fit_frame(NORMAL, "y ~ x", frame, **options)
    data, weights = fitted.data(frame)
    return lhx.sandwich(fitted.model, fitted.result, data, clusters, weights=weights)


MISALIGNED = {
    "fit_frame": lambda: lhx.fit_frame(NORMAL, "y ~ x", L8, weights=REVERSED),
    "fit": lambda: lhx.fit(NORMAL, None, (X, L8.y), weights=REVERSED),
    "fit with a plain X": lambda: lhx.fit(NORMAL, None, (X.to_numpy(), L8.y), weights=REVERSED),
    "a density": lambda: lhx.fit(lhx.Gaussian(), None, X, weights=REVERSED),
    "by hand": lambda: lhx.fit(normal, {"mean": 0.0, "var": 1.0}, L8.y, weights=REVERSED),
    "y by hand": lambda: lhx.fit(squares, np.zeros(1), (X, L8.y.iloc[::-1])),
    "a stream": lambda: lhx.fit_stream(NORMAL, None, lambda: [(X, L8.y)], weights=lambda: [REVERSED]),
    "an offset": lambda: lhx.fit(POISSON, None, (X, L8.y, REVERSED)),
    "deviance": lambda: NORMAL.deviance(lhx.fit(NORMAL, None, (X, L8.y)).params, (X, L8.y), REVERSED),
    "clusters": lambda: lhx.sandwich(NORMAL, lhx.fit(NORMAL, None, (X, L8.y)), (X, L8.y), REVERSED),
    "a formula's clusters": lambda: clustered(L8, REVERSED),
    "those after a drop": lambda: clustered(L8.assign(x=L8.x.mask(L8.x == 2)), REVERSED, missing="drop"),
    "an estimator's y": lambda: lhx.Classifier(lhx.Logistic()).fit(X, L8.z.iloc[::-1]),
    "sample_weight": lambda: lhx.Regressor(NORMAL).fit(X, L8.y, sample_weight=REVERSED),
    "score": lambda: lhx.Regressor(NORMAL).fit(X, L8.y).score(X, L8.y.iloc[::-1]),
    "compare": lambda: lhx.compare(X, L8.z.iloc[::-1], {"a": lhx.Logistic()}),
}


@pytest.mark.parametrize("call", MISALIGNED)
def test_another_index_is_an_error(call):
    with pytest.raises(ValueError, match="different pandas indexes"):
        MISALIGNED[call]()


def test_two_samples_need_not_share_an_index():
    result = lhx.fit(lambda p, data: -((data[0] - data[1] - p) ** 2), 0.0, (L8.y[4:], L8.y[:4]))
    close(result.params, 8)


@BOTH
def test_clusters_may_be_of_the_whole_frame(make):
    columns = L8.assign(x=L8.x.mask(L8.x == 2), g=list("aabbccdd"))
    kept, frame = columns.dropna(), make(columns.to_dict("list"))
    options = {"groups": pd.factorize(kept.g)[0], "use_correction": False}
    expected = smf.ols("y ~ x", kept).fit(cov_type="cluster", cov_kwds=options).bse["x"]
    for clusters in (frame["g"], list(frame["g"]), kept.g, kept.g.to_numpy()):
        close(clustered(frame, clusters, missing="drop").stderr.coef, expected, 1e-9)


def test_weights_beside_the_frame_come_back_with_its_data():
    in_order = REVERSED.sort_index()
    close(clustered(L8, L8.z, weights=in_order).cov, clustered(L8.assign(w=in_order), L8.z, weights="w").cov, 0)


@BOTH
def test_an_empty_cell_leaves_the_rank(make):
    frame = make({"a": list("ppppqq"), "b": list("uuvvuu"), "y": [1, 3, 5, 7, 2, 6]})
    with pytest.warns(lhx.FitWarning, match="SINGULAR"):
        full = lhx.fit_frame(NORMAL, "y ~ a * b", frame).result
    additive, null = (lhx.fit_frame(NORMAL, formula, frame).result for formula in ("y ~ a + b", "y ~ a"))
    close([full.n_free, full.aic, additive.aic], [4, 29.186145, 29.186145])
    close(lhx.lr_test(null, full), lhx.lr_test(null, additive), 1e-9)
    with pytest.raises(ValueError, match="no more free parameters"):
        lhx.lr_test(additive, full)


@pytest.mark.parametrize(
    ("model", "way"),
    [(model, None) for model in (NORMAL, POISSON, lhx.Logistic(), lhx.Softmax())]
    + [(lhx.Softmax(), "over compiled kernels"), (NORMAL, "as one program")],
    ids=repr,
)
def test_the_rank_is_that_of_the_columns_that_differ(model, way, pin):
    pin(way)
    x, y = logistic_data(0)
    repeated = np.column_stack([x, 1e6 * x[:, 0] - 0.1 * x[:, 1], np.ones(len(x)), 0 * y])
    with quietly():
        result = lhx.fit(model, None, (repeated, y))
    assert status(result) == "SINGULAR"
    close(result.aic, lhx.fit(model, None, (x, y)).aic)


def test_a_likelihood_without_a_limit_still_blocks_the_test():
    with quietly():
        exact = lhx.fit_frame(NORMAL, "I(2 * x) ~ x + z", L8)
    with pytest.raises(ValueError, match="did not converge"):
        lhx.lr_test(lhx.fit_frame(NORMAL, "I(2 * x) ~ z", L8), exact)


@BOTH
@pytest.mark.parametrize("by", [None, "copy"])
@pytest.mark.parametrize("formula", ["y ~ g", "y ~ g + I(g == 'a')", "y ~ C(g, Treatment('b'))"])
def test_an_infinite_estimate_has_a_likelihood_ratio(make, by, formula):
    copies = 2 if by else 1
    frame = make({"g": list("aaabbb") * copies, "y": [3, 1, 2, 0, 0, 0] * copies, "copy": np.arange(6 * copies) // 6})
    with pytest.warns(lhx.FitWarning, match="UNBOUNDED"):
        null, full = (lhx.fit_frame(POISSON, own, frame, by).result for own in ("y ~ 1", formula))
    with pytest.warns(UserWarning, match="infinite.*reached its limit"):
        test = lhx.lr_test(null, full)
    close([test.statistic, test.df], [[8.317766] * copies, [1] * copies])


def sites(n_sites=3):
    rng = np.random.default_rng(0)
    site = np.repeat([f"s{number:02}" for number in range(n_sites)], 12)
    return {"site": site.tolist(), "g": list("abc") * 4 * n_sites, "y": rng.normal(size=len(site)).tolist()}


def test_groups_are_matched_by_label():
    frame, order = pd.DataFrame(sites()), ["s02", "s00", "s01"]
    full = lhx.fit_frame(NORMAL, "y ~ g", frame, "site")
    expected = lhx.lr_test(lhx.fit_frame(NORMAL, "y ~ 1", frame, "site").result, full.result)
    for other in (
        frame.astype({"site": pd.CategoricalDtype(order)}),
        pl.DataFrame(sites()).cast({"site": pl.Enum(order)}),
    ):
        null = lhx.fit_frame(NORMAL, "y ~ 1", other, "site")
        assert null.groups == order
        for test in (lhx.lr_test(null, full), jax.jit(lhx.lr_test)(null.result, full.result)):
            close(test, expected, 1e-9)
    close(lhx.lr_test(null.result[1:], full.result[:2]).pvalue, expected.pvalue[:2], 1e-9)
    for wrong in (slice(2), 0):
        with pytest.raises(ValueError, match="different groups"):
            lhx.lr_test(null.result[wrong], full.result[wrong])


@BOTH
def test_a_group_without_a_level_is_tested_and_shown(make):
    columns = sites(40)
    columns["g"][-12:] = list("ab") * 6
    with pytest.warns(lhx.FitWarning):
        null, full = (lhx.fit_frame(NORMAL, formula, make(columns), "site") for formula in ("y ~ 1", "y ~ g"))
    alone = (lhx.fit_frame(NORMAL, formula, make(columns)[-12:]) for formula in ("y ~ 1", "y ~ g"))
    close(np.array(lhx.lr_test(null, full))[:, -1], lhx.lr_test(*alone), 1e-8)
    (row,) = (line for line in full.summary().splitlines() if "s39" in line)
    assert "SINGULAR" in row and "coef[g[T.c]]" in row


def test_a_binomial_classifier_keeps_the_digits_of_both_classes():
    estimator = lhx.Classifier(lhx.GLM("binomial")).fit([[0]] * 5 + [[1]] * 5, [0, 0, 0, 0, 1, 0, 0, 1, 1, 1])
    close(estimator.predict_log_proba([[20], [25]])[:, 0], [-34.448895, -43.407692])


@pytest.mark.parametrize(
    "model",
    [lhx.GDA("tied"), lhx.GDA("tied_diag"), lhx.GDA("tied", missing=True), lhx.NaiveBayes(lhx.Gaussian(tied=True))],
    ids=repr,
)
def test_tied_classes_are_told_apart_far_from_the_data(model):
    params = lhx.fit(model, None, ([0, 1, 2, 4, 5, 6], [0, 0, 0, 1, 1, 1])).params
    close(model.predict_proba(params, [1e17, -1e200, 3]), [[0, 1], [1, 0], [0.5, 0.5]])


def test_a_far_class_costs_the_near_ones_no_digits():
    model, x = lhx.GDA("tied"), np.array([-1e9, -1e9 + 2, 0, 2, 4, 6])
    params = lhx.fit(model, None, (x, [0, 0, 1, 1, 2, 2])).params
    close(model.predict_proba(params, [4]), [0, 0.017986, 0.982014])


def test_a_searchs_workers_fit_in_the_callers_precision():
    grid, data = {"model__penalty__strength": [0.1, 10.0]}, logistic_data(0)
    estimator = lhx.Classifier(lhx.Logistic(penalty=lhx.ridge(1.0)))
    searches = (GridSearchCV(estimator, grid, scoring="neg_log_loss", cv=2, n_jobs=n_jobs) for n_jobs in (1, 2))
    close(*(search.fit(*data).cv_results_["mean_test_score"] for search in searches), 1e-12)
