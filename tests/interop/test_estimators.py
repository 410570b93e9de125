import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import likelihax as lhx
from tests.cases import close, compilations, logistic_data, quietly

X, Y = logistic_data(0, 100)
LABELS = np.where(Y, "yes", "no")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        lhx.Classifier(lhx.Softmax()),
        lhx.Classifier(lhx.GDA(shrinkage=0.1)),
        lhx.Regressor(lhx.GLM("gaussian")),
    ],
    ids=["softmax", "shrunk GDA", "Gaussian GLM"],
)
def test_check_estimator(estimator):
    with quietly():
        results = check_estimator(estimator, on_fail=None)
    assert len(results) > 50
    assert not [(result["check_name"], result["exception"]) for result in results if result["status"] == "failed"]


def test_a_search_in_a_pipeline_is_scikit_learns_and_compiles_one_fit():
    def search(estimator, grid):
        return GridSearchCV(make_pipeline(StandardScaler(), estimator), grid, cv=3, scoring="neg_log_loss").fit(
            X, LABELS
        )

    estimator = lhx.Classifier(lhx.Logistic(penalty=lhx.ridge(1.0)))
    ours = search(estimator, {"classifier__model__penalty__strength": [0.1, 5, 100]})
    theirs = search(LogisticRegression(solver="newton-cholesky", tol=1e-12), {"logisticregression__C": [10, 0.2, 0.01]})
    close(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"], 1e-9)
    assert np.array_equal(ours.predict(X), theirs.predict(X))
    with compilations() as seen:
        estimator.fit(X[:77], LABELS[:77])
    assert not seen
    with pytest.raises(ValueError, match="model__penalty__strength"):
        estimator.set_params(model__strength=1)


def test_a_regressor_with_weights():
    counts, weights = np.random.default_rng(0).poisson(np.exp(X[:, 0])), np.arange(100) % 3
    peer = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(X, counts, weights)
    close(lhx.Regressor(lhx.GLM("poisson")).fit(X, counts, weights).predict(X), peer.predict(X), 1e-8)


def test_frames_with_categories_and_a_loss_matrix():
    frame = pd.DataFrame({"x": X[:, 0], "g": np.where(X[:, 1] > 0, "up", "down"), "y": LABELS})
    inputs, model = frame[["x", "g"]], lhx.NaiveBayes(lhx.Gaussian())
    proba = lhx.fit_frame(model, "y ~ x + g", frame).predict_proba(frame)
    for table in (inputs, pl.DataFrame(inputs.to_dict("list"))):
        estimator = lhx.Classifier(model, loss=[[0, 1], [4, 0]]).fit(table, frame.y)
        close(estimator.predict_proba(table), proba, 1e-12)
        assert np.array_equal(estimator.predict(table) == "yes", proba[:, 1] > 0.2)
    assert "density[0].mean[yes,x]" in estimator.result_.names
    for table, message in ((inputs.assign(g="?"), "'g' holds '\\?'"), (frame[["g", "x"]], "same order"), (X, "frame")):
        with pytest.raises(ValueError, match=message):
            estimator.predict(table)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [(lhx.Classifier(lhx.GLM("poisson")), "Classifier takes"), (lhx.Regressor(lhx.GDA()), "Regressor takes")],
)
def test_the_wrong_kind_of_model(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, Y)
