"""A file of each kind, as release 0.2.0 wrote it. They are never written again; the answers are worked out by hand."""

import pathlib

import numpy as np
import pandas as pd
import pytest

import likelihax as lhx
from tests.cases import D8, G4, P6, close, flat, normal, quietly

FOLDER = pathlib.Path(__file__).parent / "version_2"
ARMS = pd.DataFrame({"arm": list("aabb"), "y": [1, 3, 4, 8], "died": [True, False, True, True]})
SITES = pd.concat([ARMS.assign(site="north"), ARMS.assign(site="south", y=2 * ARMS.y)], ignore_index=True)
LEVELS = pd.DataFrame({"g": np.repeat(np.arange(301), 2), "y": np.repeat(np.arange(301), 2) + np.tile([1, 3], 301)})
GRADES = pd.DataFrame({"grade": pd.Categorical(["low", "mid", "mid", "high"], ["low", "mid", "high"])})
NEW = pd.DataFrame({"arm": ["a", "b"], "site": ["north", "south"], "g": [0, 300]})


def batch():
    with quietly():
        sets = np.array([[0, 2, 4, 6], [1, 1, 1, 1]])
        return lhx.fit_batch(normal, {"mean": 0, "var": 1}, sets, constraints={"var": lhx.positive()})


def named(fitted, *names):
    table = fitted.to_frame().set_index("name")
    return table.loc[list(names), ["estimate", "stderr"]].to_numpy().ravel()


# How each was made, a question, and its answer.
KINDS = {
    "fit": (
        lambda: lhx.fit(lhx.Logistic(), None, D8),
        lambda fit: [*flat(fit.params), *flat(fit.stderr)],
        [np.log(9), -np.log(3), (8 / 3) ** 0.5, (4 / 3) ** 0.5],
    ),
    "batch": (
        batch,
        lambda fits: [*flat(fits[0].params), *fits.status],
        [3, 5, lhx.Status.CONVERGED, lhx.Status.UNBOUNDED],
    ),
    "hmm": (
        lambda: lhx.fit(
            lhx.HMM(lhx.Poisson(), 2), None, lhx.sequences([[1, 3, 2, 20, 30], [25, 2]], [[0, 0, 0, 1, 1], [1, 0]])
        ),
        lambda fit: flat(fit.params),
        [1 / 2, 1 / 2, 2 / 3, 1 / 3, 1 / 2, 1 / 2, 2, 25],
    ),
    "classifier": (
        lambda: lhx.Classifier(lhx.GDA("tied")).fit(G4[0][:, None], ["low", "low", "high", "high"]),
        lambda estimator: estimator.predict_proba([[4]]),
        [1 / (1 + np.exp(-4)), 1 / (1 + np.exp(4))],
    ),
    "regressor": (
        lambda: lhx.Regressor(lhx.GLM("poisson")).fit(P6[0][:, None] > 2, P6[1]),
        lambda estimator: estimator.predict([[0], [1]]),
        [5 / 3, 16 / 3],
    ),
    "groups": (
        lambda: lhx.fit_frame(lhx.GLM("poisson"), "y ~ arm", SITES, by="site"),
        lambda fitted: fitted.predictions(NEW)[["estimate", "stderr"]],
        [[2, 1], [12, 6**0.5]],
    ),
    "pearson_errors": (
        lambda: lhx.fit_frame(lhx.GLM("gaussian"), "y ~ arm", ARMS).with_errors("pearson"),
        lambda fitted: [*named(fitted, "coef[arm[T.b]]"), fitted.to_frame().pvalue[0]],
        [4, 5**0.5, 1 - 4 / 26**0.5],
    ),
    "robust_errors": (
        lambda: lhx.fit_frame(lhx.GLM("poisson"), "y ~ 1", ARMS).with_errors("HC0"),
        lambda fitted: named(fitted, "intercept"),
        [np.log(4), 26**0.5 / 16],
    ),
    "censored": (
        lambda: lhx.fit_frame(lhx.Regression("exponential"), "censored(y, died) ~ arm", ARMS),
        lambda fitted: fitted.predict(NEW),
        [4, 6],
    ),
    "two_formulas": (
        lambda: lhx.fit_frame(lhx.Regression("gaussian"), ["y ~ arm", "sd ~ arm"], ARMS),
        lambda fitted: fitted.predictions(NEW, parameter="sd").estimate,
        [1, 2],
    ),
    "ordinal": (
        lambda: lhx.fit_frame(lhx.Ordinal(), "grade ~ 1", GRADES),
        lambda fitted: fitted.predict_proba(NEW)[0],
        [1 / 4, 1 / 2, 1 / 4],
    ),
    "mixed": (
        lambda: lhx.fit_frame(lhx.GLM("gaussian"), "y ~ (1 | arm)", ARMS.assign(y=G4[0]), reml=True),
        lambda fitted: [fitted.random_cov["arm"].item(), *fitted.predict(NEW)],
        [7, 1.25, 4.75],
    ),
    "wide": (
        lambda: lhx.fit_frame(lhx.GLM("poisson"), "y ~ C(g)", LEVELS, stderr=False),
        lambda fitted: fitted.predict(NEW),
        [2, 302],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_answers_as_its_fit_does_and_can_be_saved_again(kind, tmp_path):
    make, ask, answer = KINDS[kind]
    lhx.save(tmp_path / "again.npz", loaded := lhx.load(FOLDER / f"{kind}.npz"))
    for fitted in (make(), loaded, lhx.load(tmp_path / "again.npz")):
        close(np.asarray(ask(fitted), float), answer)


def test_a_file_takes_its_rows_back():
    fitted = lhx.load(FOLDER / "groups.npz", frame=SITES)
    close(fitted.residuals("response"), [-1, 1, -2, 2, -2, 2, -4, 4])
