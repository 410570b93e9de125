import io
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression, Perceptron
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, StratifiedKFold, learning_curve
from sklearn.naive_bayes import CategoricalNB, GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import likelihax as lhx
from likelihax.comparison import contestants
from likelihax.support.display import progress
from tests.cases import close, compilations, logistic_data

X, Y = logistic_data(0, 120)
RIDGE = lhx.Logistic(penalty=lhx.ridge(1.0))
EXACT = LogisticRegression(solver="newton-cholesky", tol=1e-12)
GAUSSIAN = lhx.NaiveBayes(lhx.Gaussian())


def losses(comparison, name):
    return comparison.to_frame().query("model == @name")[["error", "log_loss"]].to_numpy()


def test_the_errors_are_those_of_scikit_learns_learning_curve():
    labels = np.where(Y, "yes", "no")
    curves = lhx.compare(X, labels, {"bayes": GAUSSIAN, "ridge": RIDGE}, train_sizes=[12, 0.25, 90], splits=5)
    table = curves.to_frame()
    assert list(table) == ["model", "train_size", "split", "error", "log_loss", "status", "test"]
    assert set(table.status) == {"CONVERGED"} and curves.classes.tolist() == ["no", "yes"]
    for name, peer in (("bayes", GaussianNB(var_smoothing=0)), ("ridge", EXACT)):
        accuracy = learning_curve(peer, X, labels, train_sizes=[12, 30, 90], cv=curves.splits)[2]
        close(losses(curves, name)[:, 0], 1 - accuracy.ravel(), 1e-12)
        train, test = curves.splits[-1]
        close(losses(curves, name)[-1, 1], log_loss(Y[test], peer.fit(X[train], Y[train]).predict_proba(X[test])), 1e-8)

    with compilations() as seen:
        lhx.compare(X, labels, {"bayes": GAUSSIAN, "ridge": RIDGE}, train_sizes=[15, 20, 33, 70, 90], splits=5, seed=1)
    assert not seen


@pytest.mark.parametrize("seed", range(5))
def test_splits_are_stratified_nested_and_apart(seed):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat([0, 1, 2], [60, 25 + seed, 2]))
    curves = lhx.compare(np.zeros(len(y)), y, {"k": KNeighborsClassifier(1)}, train_sizes=[3, 40], splits=3, seed=seed)
    for train, test in curves.splits:
        assert sorted([*train, *test]) == list(range(len(y))) and set(y[train[:3]]) == {0, 1, 2}
        assert np.abs(np.bincount(y[train]) - 40 * np.bincount(y) / len(y)).max() < 2
    assert not np.array_equal(curves.splits[0][0], curves.splits[1][0])


def test_categories_reach_each_model_in_its_own_form(monkeypatch):
    rng = np.random.default_rng(0)
    colour = np.where(X[:, 0] > 0.5, "red", rng.choice(["blue", "green"], 120))
    colour[7] = "rare"
    frame = pd.DataFrame(
        {"colour": colour, "size": pd.Categorical(rng.integers(2, size=120) + 5)}, rng.permutation(120)
    )
    one_hot = OneHotEncoder(categories=[np.unique(colour), [5, 6]], drop="first")
    models = {
        "bayes": lhx.NaiveBayes(lhx.Categorical()),
        "their bayes": CategoricalNB(min_categories=[4, 2]),
        "ridge": RIDGE,
        "their ridge": EXACT,
        "their own encoding": make_pipeline(make_column_transformer((one_hot, ["colour", "size"])), EXACT),
    }
    monkeypatch.setattr(contestants, "_CELLS_AT_ONCE", 400)  # Five splits in parts, of which the last is short.
    curves = lhx.compare(frame, Y == 1, models, train_sizes=[6, 40], splits=5)
    close(losses(curves, "bayes")[:, 1], losses(curves, "their bayes")[:, 1], 1e-10)
    for name in ("their ridge", "their own encoding"):
        close(losses(curves, "ridge")[:, 1], losses(curves, name)[:, 1], 1e-7)
    close(curves.difference("ridge", "their ridge", "log_loss"), np.zeros((3, 2)), 1e-7)

    in_polars = pl.DataFrame({"colour": colour, "size": np.where(frame["size"] == 5, "a", "b")})
    again = lhx.compare(in_polars, pl.Series(Y), {"bayes": GAUSSIAN}, train_sizes=[6, 40], splits=5)
    close(losses(again, "bayes"), losses(curves, "bayes"), 1e-12)


def test_sparse_counts_and_a_splitter():
    counts = scipy.sparse.csr_array(np.random.default_rng(0).poisson(np.exp(X)))
    models = {"ours": lhx.NaiveBayes(lhx.Multinomial()), "theirs": MultinomialNB()}
    curves = lhx.compare(counts, Y, models, train_sizes=[20, 80], splits=KFold(3))
    close(losses(curves, "ours"), losses(curves, "theirs"), 1e-10)


def test_every_split_is_scored_whatever_becomes_of_its_fit():
    models = {"collapses": GAUSSIAN, "separates": lhx.Logistic(), "knn": KNeighborsClassifier(), "<b>": Perceptron()}
    with pytest.warns(lhx.FitWarning, match="5 of 10 fits of knn failed.*n_neighbors"):
        curves = lhx.compare(X, Y, models, train_sizes=[3, 90], splits=5)
    table = curves.to_frame().set_index(["model", "train_size"]).sort_index()
    assert len(table) == 40 and table.error.notna().all()
    assert table.log_loss.isna().groupby("model").all().to_dict() == {name: name == "<b>" for name in models}
    for name, status in (("collapses", "UNBOUNDED"), ("knn", "FAILED")):
        assert set(table.loc[name, 3].status) == {status} and set(table.loc[name, 3].error) == {1}
    assert set(table.loc["separates", 3].status) == {"UNBOUNDED"} and table.loc["separates", 3].error.max() < 1
    assert "5 UNBOUNDED" in curves.summary() and "<b>" not in curves._repr_html_()


class Scripted(KNeighborsClassifier):
    """Reads the label from column 0, and is wrong on a share of the rows that depends on the training size alone."""

    def __init__(self, shares=None):
        super().__init__()
        self.shares = shares

    def fit(self, X, y):
        self.share_ = self.shares[len(y)]
        return super().fit(X, y)

    def predict(self, X):
        return (X[:, 0] == 1) ^ (np.arange(len(X)) < self.share_ * len(X))


def test_where_curves_cross():
    y = np.arange(440) % 2
    models = {"early": Scripted({10: 0.3, 40: 0.3}), "late": Scripted({10: 0.5, 40: 0.1})}
    curves = lhx.compare(y, y, models, train_sizes=[10, 40], splits=4)
    ((size, before, after, clear),) = curves.crossings("late", "early")
    assert (round(size, 9), before, after, clear) == (20, "early", "late", True)
    assert "cross at about 20 rows, from early to late." in curves.summary()


def test_intervals_cover_the_difference_on_new_data_where_naive_ones_do_not(monkeypatch):
    """Two models that each see one of two equally good columns differ by exactly 0."""
    monkeypatch.setattr("likelihax.engine.run.route._MOST_FITS_IN_TURN", 0)  # It is worth compiling for 9,600 fits.
    blind = {"a": lhx.ridge(1e6, on="coef[0]"), "b": lhx.ridge(1e6, on="coef[1]")}
    models = {name: lhx.Logistic(penalty=lhx.ridge(1.0) + penalty) for name, penalty in blind.items()}
    ours, naive = [], []
    for seed in range(80):
        rng = np.random.default_rng(seed)
        y = rng.integers(2, size=100)
        curves = lhx.compare(rng.normal(size=(100, 2)) + y[:, None] - 0.5, y, models, train_sizes=[6, 80], splits=30)
        mean, low, high = curves.difference("a", "b")
        spread = (losses(curves, "a") - losses(curves, "b"))[:, 0].reshape(2, -1).std(axis=1, ddof=1)
        ours.append((low < 0) & (high > 0))
        naive.append(np.abs(mean) < 2.05 * spread / np.sqrt(30))
    assert np.mean(ours, axis=0).min() > 0.89 and np.mean(naive, axis=0).max() < 0.8


def test_the_progress_bar_shows_in_a_terminal_and_not_in_a_log(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(progress, "_DELAY", 0)
    for stream, shows in ((io.StringIO(), False), (Terminal(), True)):
        monkeypatch.setattr(sys, "stderr", stream)
        lhx.compare(X, Y, {"theirs": GaussianNB()}, train_sizes=[20], splits=3)
        assert ("0/3" in stream.getvalue()) == shows


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": [RIDGE]}, "models must map names"),
        ({"models": {"a": lhx.GLM("poisson")}}, "must be a classifier"),
        ({"models": {"a": GaussianNB}}, "must be a classifier"),
        ({"models": {"a": CategoricalNB()}}, "failed on every split.*Negative"),
        ({"y": np.arange(120) % 3}, "3 classes.*Softmax"),
        ({"y": X[:, 0]}, "continuous"),
        ({"y": [None, *"ab" * 59, "a"]}, "'y' has missing values in 1 of 120 rows"),
        ({"y": Y[1:]}, "120 rows but y has 119"),
        ({"X": np.where(X[5, 1] == X, np.nan, X)}, "NaN at row 5, column 1"),
        ({"X": pd.DataFrame({"age": X[:, 0].astype(str)})}, "'age' holds numbers stored as text"),
        ({"train_sizes": [1, 20]}, "between 2"),
        ({"train_sizes": [120]}, "leaves rows to test"),
        ({"splits": [([0, 1, 2], [2, 3])]}, "none twice"),
        ({"splits": 10**7}, "too many"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        lhx.compare(**{"X": X, "y": Y, "models": {"ridge": RIDGE}, "splits": 2, **changes})


@pytest.mark.parametrize("n_classes", [2, 3])
def test_more_metrics_are_scikit_learns_and_the_baseline_is_its_dummy(n_classes):
    from sklearn import dummy, metrics, naive_bayes

    rng = np.random.default_rng(0)
    y = rng.choice(n_classes, 120, p=np.arange(1, n_classes + 1) / sum(range(n_classes + 1)))
    X = rng.normal(size=(120, 2)) + y[:, None]
    models = {
        "ours": lhx.NaiveBayes(lhx.Gaussian()),
        "theirs": naive_bayes.GaussianNB(),
        "dummy": dummy.DummyClassifier(),
    }
    asked = ["auc", "brier", lambda y, proba: proba[np.arange(len(y)), y]]
    curves = lhx.compare(X, y, models, train_sizes=[30, 60], splits=8, metrics=asked)
    table, (train, test) = curves.to_frame().set_index(["model", "train_size", "split"]), curves.splits[0]
    proba = naive_bayes.GaussianNB().fit(X[train[:30]], y[train[:30]]).predict_proba(X[test])
    auc = metrics.roc_auc_score(y[test], proba[:, 1] if n_classes == 2 else proba, multi_class="ovr")
    brier = np.mean(np.sum((proba - np.eye(n_classes)[y[test]]) ** 2, axis=1)) / (2 if n_classes == 2 else 1)
    for name in ("ours", "theirs"):
        expected = [auc, brier, proba[np.arange(len(test)), y[test]].mean()]
        close(table.loc[name, 30, 0][["auc", "brier", "metric"]].to_numpy(float), expected)
    for metric in ("error", "log_loss", "auc", "brier"):
        close(curves.baseline(metric), table.loc["dummy"].groupby("train_size")[metric].mean())
    assert "majority class" in curves.summary() and (curves.difference("ours", "dummy", "auc").low > 0).all()
    assert curves.summary("auc").split("auc of ours less that of dummy")[1].splitlines()[3].endswith("ours")
    with pytest.raises(RuntimeError, match="proba\\[:, 1\\]"):
        lhx.compare(X, y, models, train_sizes=[30], splits=1, metrics=metrics.mean_squared_error)


@pytest.mark.parametrize("given", ["a splitter", "its pairs", "pairs by class"])
def test_training_rows_that_come_in_order_are_shuffled(given):
    """The wines are sorted by class, so the first 40 training rows would all be of one."""
    (X, y), splitter = load_wine(return_X_y=True), StratifiedKFold(5, shuffle=True, random_state=0)
    pairs = list(splitter.split(X, y))
    by_class = [(np.concatenate([train[y[train] == label] for label in (1, 0, 2)]), test) for train, test in pairs]
    splits = {"a splitter": splitter, "its pairs": pairs, "pairs by class": by_class}[given]
    curves = lhx.compare(X, y, {"LDA": lhx.GDA("tied", shrinkage=0.1)}, train_sizes=[40], splits=splits)
    assert curves.to_frame().error.mean() < 0.12
    for (train, test), (used, tested) in zip(pairs, curves.splits, strict=True):
        assert set(used) <= set(train) and set(tested) == set(test)
