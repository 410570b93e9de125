"""Each experiment on Gaussian classes, whose least possible error is known."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from scipy.stats import norm
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Perceptron
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import likelihax as lhx
from likelihax.comparison import contestants
from tests.cases import close

LDA, RIDGE = lhx.GDA("tied"), lhx.Logistic(penalty=lhx.ridge(1.0))
EXACT = LogisticRegression(solver="newton-cholesky", tol=1e-12)
GAP, COVARIANCE = np.array([2.0, 1.0, 0.0]), np.array([[1, 0.3, 0.7], [0.3, 1, 0], [0.7, 0, 1]])
RARE = [0.9, 0.1]
TESTS = {"gaps": lhx.Shift(missing=0.4), "rare": lhx.Shift(prior=RARE), "adapted": lhx.Shift(prior=RARE, adapt=True)}


def gaussian_classes(n_rows, seed=0):
    y = np.arange(n_rows) % 2
    return np.random.default_rng(seed).multivariate_normal(np.zeros(3), COVARIANCE, n_rows) + np.outer(y, GAP), y


def bayes_error(seen=(True, True, True), prior=(0.5, 0.5)):
    seen = np.array(seen)
    distance = np.sqrt(GAP[seen] @ np.linalg.solve(COVARIANCE[np.ix_(seen, seen)], GAP[seen]))
    if distance == 0:
        return min(prior)
    threshold = np.log(prior[0] / prior[1]) / distance
    return prior[0] * norm.sf(distance / 2 + threshold) + prior[1] * norm.sf(distance / 2 - threshold)


def mean(curves, model, test="plain", metric="error"):
    return curves.to_frame().query("model == @model and test == @test").groupby("train_size")[metric].mean().to_numpy()


@pytest.fixture(scope="module")
def large():
    models = {"LDA": LDA, "logistic": RIDGE}
    return lhx.compare(*gaussian_classes(60_000), models, train_sizes=[4000], splits=2, tests=TESTS, metrics="ece")


@pytest.mark.parametrize("model", ["LDA", "logistic"])
def test_a_right_model_reaches_the_bayes_error_and_under_a_shift_only_if_it_adapts(large, model):
    assert mean(large, model) == pytest.approx(bayes_error(), abs=0.003)
    assert mean(large, model, "rare") == pytest.approx(bayes_error(), abs=0.005)
    assert mean(large, model, "adapted") == pytest.approx(bayes_error(prior=RARE), abs=0.002)
    assert bayes_error(prior=RARE) < bayes_error() - 0.02
    assert max(mean(large, model, test, "ece") for test in ("plain", "adapted")) < 0.006


def test_only_the_generative_model_reaches_the_bayes_error_of_the_cells_that_are_left(large):
    patterns = itertools.product([True, False], repeat=3)
    least = sum(np.prod(np.where(seen, 0.6, 0.4)) * bayes_error(seen) for seen in patterns)
    assert mean(large, "LDA", "gaps") == pytest.approx(least, abs=0.004)
    assert mean(large, "logistic", "gaps") > least + 0.015
    assert mean(large, "LDA", "gaps", "ece") < 0.01 and mean(large, "logistic", "gaps", "ece") > 0.05
    assert large.difference("LDA", "logistic", "log_loss", test="gaps").mean < -0.05


def test_the_baseline_is_scored_under_each_test(large):
    assert large.baseline(test="rare") == pytest.approx(0.1) and large.baseline(test="gaps") == pytest.approx(0.5)


def test_unlabelled_rows_take_a_right_model_to_the_bayes_error_on_few_labels():
    X, y = gaussian_classes(12_000)
    splits = [(np.arange(start, start + 2000), np.arange(4000, 12_000)) for start in (0, 2000)]
    models = {"plain": LDA, "partly": lhx.semi_supervised(LDA)}
    curves = lhx.compare(X, y, models, train_sizes=[8], splits=splits, unlabelled=True)
    assert mean(curves, "partly") == pytest.approx(bayes_error(), abs=0.008)
    assert mean(curves, "plain") > bayes_error() + 0.02


@pytest.mark.parametrize("form", ["minus one", "gaps", "sparse"])
def test_rows_without_a_label_are_never_tested_and_reach_the_semi_supervised_model_alone(form):
    rng = np.random.default_rng(1)
    y = np.arange(90) % 2
    counts, labels = rng.poisson(np.where(y[:, None], [1, 2, 3, 1], [2, 2, 1, 1])), np.where(np.arange(90) < 50, y, -1)
    X = scipy.sparse.csr_array(counts) if form == "sparse" else counts
    given = pd.Series(labels).map({0: "a", 1: "b"}) if form == "gaps" else labels
    plain = lhx.NaiveBayes(lhx.Multinomial())
    models = {"plain": plain, "partly": lhx.semi_supervised(plain)}
    curves = lhx.compare(X, given, models, train_sizes=[6, 20], splits=1, unlabelled=True)
    ((train, test),) = curves.splits
    assert max(*train, *test) < 50 and "40 rows have no label" in str(curves.summary())
    for name, rows in (("plain", train[:6]), ("partly", np.r_[train, 50:90])):
        known = np.where(np.arange(len(rows)) < 6, y[rows], -1)
        logs = models[name].predict_log_proba(lhx.fit(models[name], None, (counts[rows], known)).params, counts[test])
        close(mean(curves, name, metric="log_loss")[0], -np.mean(logs[np.arange(30), y[test]]), atol=1e-5)


def test_a_semi_supervised_model_that_got_no_such_rows_is_pointed_out():
    X, y = gaussian_classes(60)
    models = {"partly": lhx.semi_supervised(LDA)}
    assert "Pass unlabelled=True" in str(lhx.compare(X, y, models, train_sizes=[20], splits=1).summary())
    with pytest.raises(ValueError, match="there are none beyond 20"):
        lhx.compare(X, y, models, train_sizes=[20], splits=1, unlabelled=True)
    with pytest.raises(ValueError, match="Pass unlabelled=True"):
        lhx.compare(X, np.where(np.arange(60) < 50, y, -1), models, train_sizes=[20], splits=1)


def mixed_frame(kind):
    X, y = gaussian_classes(150)
    return kind({"size": X[:, 0], "colour": np.array(["red", "green", "blue"])[np.digitize(X[:, 1], [0.3, 0.6])]}), y


@pytest.mark.parametrize("kind", [None, pd.DataFrame, pl.DataFrame])
def test_our_ridge_and_scikit_learns_score_alike_under_every_test(kind):
    X, y = mixed_frame(kind) if kind else gaussian_classes(150)
    models = {"ours": RIDGE, "theirs": EXACT}
    if kind:
        dummies = make_column_transformer((OneHotEncoder(drop="first"), ["colour"]), remainder="passthrough")
        models["pipeline"] = make_pipeline(dummies, EXACT)
    table = lhx.compare(X, y, models, train_sizes=[40, 80], splits=2, tests=TESTS, metrics=["auc", "ece"]).to_frame()
    ours, *others = (rows[["error", "log_loss", "auc", "ece"]].to_numpy() for _, rows in table.groupby("model"))
    assert table.groupby("test").log_loss.mean().nunique() == 4
    for theirs in others:
        close(ours, theirs, atol=1e-6)


def test_a_hidden_cell_gets_the_training_rows_mean_or_commonest_level():
    frame, y = mixed_frame(pd.DataFrame)
    curves = lhx.compare(frame, y, {"ridge": RIDGE}, train_sizes=[31], splits=1, tests={"all": lhx.Shift(1 - 1e-9)})
    ((train, test),) = curves.splits
    rows = frame.iloc[train]
    typical = pd.DataFrame({"size": [rows["size"].mean()], "colour": [rows.colour.mode()[0]]})
    proba = np.asarray(lhx.fit_frame(RIDGE, "y ~ size + colour", rows.assign(y=y[train])).predict_proba(typical))[0]
    close(mean(curves, "ridge", "all", "log_loss")[0], -np.log(proba)[y[test]].mean(), atol=1e-6)


def test_each_model_is_fitted_once_however_many_tests_score_it(monkeypatch):
    calls, fit = [], contestants.BuiltIn._fit
    monkeypatch.setattr(contestants.BuiltIn, "_fit", lambda *given: calls.append(1) or fit(*given))
    lhx.compare(*gaussian_classes(60), {"LDA": LDA}, train_sizes=[20, 40], splits=2, tests=TESTS)
    assert len(calls) == 2


def test_a_prior_weights_the_rows_for_every_metric_and_the_calibration_error_is_the_binned_one():
    X, y = gaussian_classes(300)
    metrics = {"ece": "ece", "rows": lambda y, proba: y, "whole": lambda y, proba: y.mean()}
    tests = {"rare": lhx.Shift(prior={"b": 0.1, "a": 0.9})}
    models = {"LDA": LDA, "blunt": Perceptron()}
    curves = lhx.compare(X, np.array(["a", "b"])[y], models, train_sizes=[20], splits=1, tests=tests, metrics=metrics)
    ((train, test),) = curves.splits
    proba = np.asarray(LDA.predict_proba(lhx.fit(LDA, None, (X[train], y[train])).params, X[test]))
    rows = pd.DataFrame({"gap": (proba.argmax(axis=1) == y[test]) - proba.max(axis=1), "top": proba.max(axis=1)})
    for name, weights in (("plain", 1), ("rare", np.where(y[test], 0.2, 1.8))):
        gaps = (rows.gap * weights).groupby(pd.cut(rows.top, np.linspace(0, 1, 11)), observed=True).sum()
        close(mean(curves, "LDA", name, "ece")[0], gaps.abs().sum() / len(test))
    close([mean(curves, "LDA", "rare", metric)[0] for metric in ("rows", "whole")], [0.1, 0.1])
    assert np.isnan(mean(curves, "blunt", "rare", "ece")) and 0 < mean(curves, "blunt", "rare") < 0.5


def test_the_pictures_show_the_frequencies_and_leave_out_the_fits_that_failed(large):
    ax = large.plot_calibration(test="gaps")
    right, wrong = (np.abs(np.subtract(*line.get_data())).max() for line in ax.lines[:2])
    assert right < 0.03 and wrong > 0.08
    with pytest.warns(lhx.FitWarning, match="failed"):
        curves = lhx.compare(*gaussian_classes(60), {"five": KNeighborsClassifier()}, train_sizes=[4, 30], splits=2)
    ax = curves.plot()
    assert np.isnan(ax.lines[0].get_ydata()[0]) and any("fail" in text.get_text() for text in ax.get_legend().texts)
    ax.figure.canvas.draw()
    assert not ax.get_legend().get_window_extent().overlaps(ax.get_window_extent())


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (lambda: {"gaps": lhx.Shift(missing=30)}, "missing"),
        (lambda: {"rare": lhx.Shift(prior=[0.2, 0.3, 0.5])}, "prior"),
        (lambda: {"rare": lhx.Shift(prior=[0.2, 0.3])}, "sum"),
        (lambda: {"plain": lhx.Shift()}, "always scored"),
        (lambda: [lhx.Shift()], "must map names to shifts"),
    ],
)
def test_bad_tests_are_refused(tests, message):
    with pytest.raises(ValueError, match=message):
        lhx.compare(*gaussian_classes(40), {"LDA": LDA}, tests=tests())


def test_a_test_that_was_not_run_is_refused_by_name(large):
    with pytest.raises(ValueError, match="'gaps'"):
        large.summary(test="gap")
    assert "gaps" in str(large.summary(test="gaps"))
