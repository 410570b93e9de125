"""A file of each kind, as releases 0.2.0 (format 2) and 0.3.0 (format 3) wrote them. They are never written again.

The answers are worked out by hand, or by SciPy where there is no closed form. For a new format or a new kind,
`python -m tests.interop.test_saved_files` writes the files that the current format's folder lacks.
"""

import json
import pathlib
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
import scipy
from jax.scipy.stats import norm, poisson

import likelihax as lhx
from likelihax.interop.archive import FORMAT_VERSION
from tests.cases import D8, G4, P6, close, flat, normal, quietly

ARMS = pd.DataFrame({"arm": list("aabb"), "y": [1, 3, 4, 8], "died": [True, False, True, True]})
SITES = pd.concat([ARMS.assign(site="north"), ARMS.assign(site="south", y=2 * ARMS.y)], ignore_index=True)
LEVELS = pd.DataFrame({"g": np.repeat(np.arange(301), 2), "y": np.repeat(np.arange(301), 2) + np.tile([1, 3], 301)})
GRADES = pd.DataFrame({"grade": pd.Categorical(["low", "mid", "mid", "high"], ["low", "mid", "high"])})
NEW = pd.DataFrame({"arm": ["a", "b"], "site": ["north", "south"], "g": [0, 300]})
# In the second stratum every time is doubled. The partial likelihood of each is r/(2r + 1) · 1/(r + 1), so r² = 1/2.
DEATHS = pd.DataFrame({"time": [1, 2, 3, 2, 4, 6], "died": True, "x": [1, 0, 1] * 2, "ward": list("aaabbb")})
RATIO = 0.5**0.5
# The means are the line 1 + x plus the bend (−1, 2, −1), whose F statistic is 6. REML keeps 1 − 1/F of that bend.
BENT = pd.DataFrame({"x": [0, 0, 1, 1, 2, 2], "y": [-1, 1, 3, 5, 1, 3]})
# A third of these are "yes". The odds at x = 1 are even, so equal shares of the classes double them.
ANSWERS = pd.DataFrame({"x": [0, 0, 0, 0, 1, 1], "y": ["no", "no", "no", "yes", "no", "yes"]})
# The ratings 0, 1 or 2 that each of six judges gave.
RATINGS = np.array([[0, 0, 1], [0, 1, 1], [0, 0, 0], [1, 2, 2], [0, 1, 2], [2, 2, 1]])
TERMS = (
    "y ~ bs(x, df=4) + scale(poly(z, 2)) + C(k, contr.sum):g + I(b + c) + exp10(z) + cr(w, df=2, constraints='center')"
)


def batch():
    with quietly():
        sets = np.array([[0, 2, 4, 6], [1, 1, 1, 1]])
        return lhx.fit_batch(normal, {"mean": 0, "var": 1}, sets, constraints={"var": lhx.positive()})


def named(fitted, *names):
    table = fitted.to_frame().set_index("name")
    return table.loc[list(names), ["estimate", "stderr"]].to_numpy().ravel()


def estimate_error_and_df(fitted, name):
    return [*named(fitted, name), fitted.to_frame().set_index("name").df[name]]


def path(version, kind):
    return pathlib.Path(__file__).parent / f"version_{version}" / f"{kind}.npz"


def curve(rows):
    """A function that `TERMS` span, and to which each of them contributes."""
    return rows.x**3 + rows.z**2 + rows.k * (rows.g == "b") + rows.b * 1 + rows.c * 1 + 10**rows.z + rows.w


def scattered_rows(n, seed, low=0.0, high=1.0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.uniform(low, high, (n, 3)), columns=list("xzw"))
    b, c = rng.random((2, n)) < 0.5
    return rows.assign(b=b, c=c, k=np.arange(n) % 3, g=np.resize(list("aaabbb"), n))


def terms():
    """Each row is fitted twice, once above the curve and once below, so least squares recovers the curve."""
    rows = scattered_rows(30, seed=0)
    pairs = pd.concat([rows.assign(y=curve(rows) + error) for error in (-1, 1)], ignore_index=True)
    return lhx.fit_frame(lhx.GLM("gaussian"), TERMS, pairs)


def mixed_ordinal():
    ratings = pd.DataFrame({"judge": np.repeat(np.arange(6), 3), "rating": RATINGS.ravel()})
    return lhx.fit_frame(lhx.Ordinal(), "rating ~ (1 | judge)", ratings, nodes=41)


def mixed_ordinal_by_scipy():
    """The judges' variance, and the first judge's probabilities at the mode of that judge's effect."""
    nodes, weights = scipy.special.roots_hermitenorm(99)

    def probabilities(thresholds, effects):
        return np.diff(scipy.special.expit(np.subtract.outer([-np.inf, *thresholds, np.inf], effects)), axis=0)

    def deviance(p):
        return -2 * np.log(probabilities(p[:2], p[2] * nodes)[RATINGS].prod(axis=1) @ weights).sum()

    *thresholds, sd = scipy.optimize.minimize(deviance, [-1, 1, 1], method="Nelder-Mead", tol=1e-10).x
    mode = scipy.optimize.minimize_scalar(
        lambda effect: (effect / sd) ** 2 / 2 - np.log(probabilities(thresholds, effect)[RATINGS[0]]).sum()
    )
    return [sd**2, *probabilities(thresholds, mode.x)]


# Each y is a latent normal variable plus noise of variance 1. The four have mean 4 and variance 6.5.
NOISY = lhx.laplace(lambda p, u, y: norm.logpdf(u, p["mean"], p["var"] ** 0.5) + norm.logpdf(y, u), np.zeros(4))
Y = ARMS.y.to_numpy(float)


def two_parts(mean, data):
    return {"rows": norm.logpdf(data["rows"], mean), "measurement": norm.logpdf(data["measurement"], mean)}


class Kind(NamedTuple):
    """How a file was made, a question to ask of it, and the right answer."""

    make: Callable[[], Any]
    ask: Callable[[Any], Any]
    answer: Any
    tolerance: float = 1e-6


SINCE_FORMAT_2 = {
    "fit": Kind(
        lambda: lhx.fit(lhx.Logistic(), None, D8),
        lambda fit: [*flat(fit.params), *flat(fit.stderr)],
        [np.log(9), -np.log(3), (8 / 3) ** 0.5, (4 / 3) ** 0.5],
    ),
    "batch": Kind(
        batch,
        lambda fits: [*flat(fits[0].params), *fits.status],
        [3, 5, lhx.Status.CONVERGED, lhx.Status.UNBOUNDED],
    ),
    "hmm": Kind(
        lambda: lhx.fit(
            lhx.HMM(lhx.Poisson(), 2), None, lhx.sequences([[1, 3, 2, 20, 30], [25, 2]], [[0, 0, 0, 1, 1], [1, 0]])
        ),
        lambda fit: flat(fit.params),
        [1 / 2, 1 / 2, 2 / 3, 1 / 3, 1 / 2, 1 / 2, 2, 25],
    ),
    "classifier": Kind(
        lambda: lhx.Classifier(lhx.GDA("tied")).fit(G4[0][:, None], ["low", "low", "high", "high"]),
        lambda estimator: estimator.predict_proba([[4]]),
        [1 / (1 + np.exp(-4)), 1 / (1 + np.exp(4))],
    ),
    "regressor": Kind(
        lambda: lhx.Regressor(lhx.GLM("poisson")).fit(P6[0][:, None] > 2, P6[1]),
        lambda estimator: estimator.predict([[0], [1]]),
        [5 / 3, 16 / 3],
    ),
    "groups": Kind(
        lambda: lhx.fit_frame(lhx.GLM("poisson"), "y ~ arm", SITES, by="site"),
        lambda fitted: fitted.predictions(NEW)[["estimate", "stderr"]],
        [[2, 1], [12, 6**0.5]],
    ),
    "pearson_errors": Kind(
        lambda: lhx.fit_frame(lhx.GLM("gaussian"), "y ~ arm", ARMS).with_errors("pearson"),
        lambda fitted: [*named(fitted, "coef[arm[T.b]]"), fitted.to_frame().pvalue[0]],
        [4, 5**0.5, 1 - 4 / 26**0.5],
    ),
    "robust_errors": Kind(
        lambda: lhx.fit_frame(lhx.GLM("poisson"), "y ~ 1", ARMS).with_errors("HC0"),
        lambda fitted: named(fitted, "intercept"),
        [np.log(4), 26**0.5 / 16],
    ),
    "censored": Kind(
        lambda: lhx.fit_frame(lhx.Regression("exponential"), "censored(y, died) ~ arm", ARMS),
        lambda fitted: fitted.predict(NEW),
        [4, 6],
    ),
    "two_formulas": Kind(
        lambda: lhx.fit_frame(lhx.Regression("gaussian"), ["y ~ arm", "sd ~ arm"], ARMS),
        lambda fitted: fitted.predictions(NEW, parameter="sd").estimate,
        [1, 2],
    ),
    "ordinal": Kind(
        lambda: lhx.fit_frame(lhx.Ordinal(), "grade ~ 1", GRADES),
        lambda fitted: fitted.predict_proba(NEW)[0],
        [1 / 4, 1 / 2, 1 / 4],
    ),
    "mixed": Kind(
        lambda: lhx.fit_frame(lhx.GLM("gaussian"), "y ~ (1 | arm)", ARMS.assign(y=G4[0]), reml=True),
        lambda fitted: [fitted.random_cov["arm"].item(), *fitted.predict(NEW)],
        [7, 1.25, 4.75],
    ),
    "wide": Kind(
        lambda: lhx.fit_frame(lhx.GLM("poisson"), "y ~ C(g)", LEVELS, stderr=False),
        lambda fitted: fitted.predict(NEW),
        [2, 302],
    ),
}
SINCE_FORMAT_3 = {
    # Format 2 has a file of this name too, but of other rows. test_saving.py checks that one.
    "terms": Kind(
        terms,
        lambda fitted: fitted.predict(scattered_rows(6, 1, 0.2, 0.8)),
        curve(scattered_rows(6, 1, 0.2, 0.8)),
    ),
    "cox": Kind(
        lambda: lhx.fit_frame(lhx.Cox(), "censored(time, died) ~ x + strata(ward)", DEATHS),
        lambda fitted: [
            *named(fitted, "coef[x]"),
            *fitted.predict(DEATHS[:1]),
            *fitted.predictions(DEATHS[DEATHS.x == 0], of="survival", at=[2.5]).estimate,
        ],
        [
            np.log(RATIO),
            (4 * RATIO / (2 * RATIO + 1) ** 2 + 2 * RATIO / (RATIO + 1) ** 2) ** -0.5,
            RATIO ** (1 - 2 / 3),  # against the mean row
            np.exp(-1 / (2 * RATIO + 1) - 1 / (RATIO + 1)),
            np.exp(-1 / (2 * RATIO + 1)),
        ],
    ),
    "smooth": Kind(
        lambda: lhx.fit_frame(lhx.GLM("gaussian"), "y ~ s(x)", BENT),
        lambda fitted: [*fitted.smooths().edf, *fitted.predict(pd.DataFrame({"x": [0, 0.5, 1]}))],
        # The natural spline through the bend is 17/16 at x = 1/2.
        [1 + 5 / 6, 1 - 5 / 6, 1.5 + 5 / 6 * 17 / 16, 2 + 5 / 6 * 2],
        tolerance=1e-3,  # The search for the smoothness stops near 1e-4.
    ),
    "absorbed": Kind(
        # The rows of the third site are set aside, since they have only zeros.
        lambda: lhx.fit_frame(
            lhx.GLM("poisson"), "y ~ arm | site", pd.concat([SITES, ARMS.assign(site="west", y=0)], ignore_index=True)
        ),
        lambda fitted: [*named(fitted, "coef[arm[T.b]]"), *fitted.predict(NEW), fitted.result.n_obs],
        [np.log(3), (1 / 12 + 1 / 36) ** 0.5, 2, 12, 8],
    ),
    "adjusted_errors": Kind(
        lambda: lhx.fit_frame(lhx.GLM("gaussian"), "y ~ arm", ARMS),
        lambda fitted: [
            *estimate_error_and_df(fitted, "coef[arm[T.b]]"),
            *estimate_error_and_df(fitted.with_errors("observed"), "coef[arm[T.b]]"),
        ],
        [4, 5**0.5, 2, 4, 2.5**0.5, np.inf],
    ),
    "adjusted_mixed": Kind(
        # As the t test of the two groups' means, 1 and 5.
        lambda: lhx.fit_frame(lhx.GLM("gaussian"), "y ~ (1 | arm)", ARMS.assign(y=G4[0])),
        lambda fitted: [*estimate_error_and_df(fitted, "intercept"), fitted.random_cov["arm"].item()],
        [3, 2, 1, 3],
    ),
    "clustered_errors": Kind(
        # As the t test of the two clusters' means, 2 and 6.
        lambda: lhx.fit_frame(lhx.GLM("gaussian"), "y ~ 1", ARMS).with_errors(clusters="arm"),
        lambda fitted: estimate_error_and_df(fitted, "intercept"),
        [4, 2, 1],
    ),
    "sampling_weights": Kind(
        # The weighted residuals are −2, −1, −1.5 and 4.5, and the information is 20.
        lambda: lhx.fit_frame(lhx.GLM("poisson"), "y ~ 1", ARMS.assign(w=[0.5, 0.5, 1.5, 1.5]), weights="w"),
        lambda fitted: [*named(fitted, "intercept"), np.isnan(fitted.aic)],
        [np.log(5), (27.5 * 4 / 3) ** 0.5 / 20, True],
    ),
    "precision_weights": Kind(
        # The weighted sum of squares is 50, and the weights sum to 8.
        lambda: lhx.fit_frame(
            lhx.GLM("gaussian"), "y ~ 1", ARMS.assign(w=[1, 1, 3, 3]), weights="w", weight_kind="precision"
        ),
        lambda fitted: estimate_error_and_df(fitted, "intercept"),
        [5, (50 / 3 / 8) ** 0.5, 3],
    ),
    "quasi_likelihood": Kind(
        lambda: lhx.fit_frame(lhx.GLM("poisson"), "y ~ 1", ARMS.assign(y=ARMS.y / 2)),
        lambda fitted: [*named(fitted, "intercept"), np.isnan(fitted.aic)],
        [np.log(2), (26 * 4 / 3) ** 0.5 / 16, True],
    ),
    "mixed_ordinal": Kind(
        mixed_ordinal,
        lambda fitted: [fitted.random_cov["judge"].item(), *fitted.predict_proba(pd.DataFrame({"judge": [0]}))[0]],
        mixed_ordinal_by_scipy(),
    ),
    "meta_analysis": Kind(
        lambda: lhx.fit_frame(
            lhx.Regression("gaussian"),
            ["y ~ (1 | study)", "sd ~ 0 + offset(log(error))"],
            ARMS.assign(study=range(4), error=2.0),
        ),
        lambda fitted: [fitted.random_cov["study"].item(), *fitted.random_effects().estimate],
        [6.5 - 4, *(Y - 4) * 2.5 / 6.5],
    ),
    "laplace": Kind(
        lambda: lhx.fit(NOISY, {"mean": 0.0, "var": 1.0}, Y, constraints={"var": lhx.positive()}),
        lambda fit: [*flat(fit.params), fit.loglik, *NOISY.latent(fit, Y).mode, "Laplace" in fit.summary()],
        [4, 5.5, -2 * np.log(2 * np.pi * np.e * 6.5), *4 + (Y - 4) * 5.5 / 6.5, True],
    ),
    "parts": Kind(
        lambda: lhx.fit(two_parts, 0.0, {"rows": Y, "measurement": 9.0}),
        lambda fit: [fit.params, fit.stderr, fit.n_obs],
        [5, 5**-0.5, 4],
    ),
    "reachable_bound": Kind(
        # The likelihood is finite without a signal, so the limits are not on the log scale.
        lambda: lhx.fit(lambda signal, n: poisson.logpmf(n, signal + 100), 1.0, 110, constraints=lhx.positive()),
        lambda fit: fit.conf_int(),
        [0, 10 + scipy.special.ndtri(0.975) * 110**0.5],
    ),
    "named_columns": Kind(
        lambda: lhx.fit(lhx.GLM("poisson"), None, (pd.DataFrame({"a": [0, 1, 0], "b": [0, 0, 1]}), [2, 4, 6])),
        lambda fit: lhx.GLM("poisson").predict(fit.params, pd.DataFrame({"b": [0, 1], "a": [1, 0]})),
        [4, 6],
    ),
    "classifier_shares": Kind(
        lambda: lhx.Classifier(lhx.Logistic()).fit(ANSWERS[["x"]], ANSWERS.y),
        lambda estimator: estimator.predict_proba(ANSWERS[["x"]][-1:], prior=[0.5, 0.5]),
        [1 / 3, 2 / 3],
    ),
}
KINDS = SINCE_FORMAT_2 | SINCE_FORMAT_3
KEPT = {2: SINCE_FORMAT_2, 3: KINDS}


def check_before_and_after_saving(kind, fitted, folder):
    lhx.save(folder / "again.npz", fitted)
    for copy in (fitted, lhx.load(folder / "again.npz")):
        close(np.asarray(KINDS[kind].ask(copy), float), KINDS[kind].answer, KINDS[kind].tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_fit_of_each_kind_gives_the_answer_and_can_be_saved(kind, tmp_path):
    check_before_and_after_saving(kind, KINDS[kind].make(), tmp_path)


@pytest.mark.parametrize(("version", "kind"), [(version, kind) for version, kinds in KEPT.items() for kind in kinds])
def test_a_kept_file_gives_the_answer_and_can_be_saved_again(version, kind, tmp_path):
    with zipfile.ZipFile(path(version, kind)) as archive:
        assert json.loads(archive.read("likelihax.json"))["format_version"] == version
    check_before_and_after_saving(kind, lhx.load(path(version, kind)), tmp_path)


def test_the_current_format_has_its_files():
    assert KEPT.get(FORMAT_VERSION) is KINDS


@pytest.mark.parametrize("version", KEPT)
def test_a_file_takes_its_rows_back(version):
    fitted = lhx.load(path(version, "groups"), frame=SITES)
    close(fitted.residuals("response"), [-1, 1, -2, 2, -2, 2, -4, 4])


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("absorbed", "count as 2 parameters"),
        ("sampling_weights", "taken as sampling weights"),
        ("precision_weights", "weights are precisions"),
    ],
)
def test_a_file_keeps_what_only_its_summary_shows(kind, words):
    assert words in lhx.load(path(3, kind)).summary()


# Since format 3, these have tests of their own.
OTHERS = {
    "formula_shares": lambda: lhx.fit_frame(lhx.Logistic(), "y ~ x", ANSWERS),
    "unremembered": lambda: lhx.fit_frame(lhx.Logistic(), "y ~ I(x - x.mean())", ANSWERS),
}


def test_a_formula_knows_the_shares_of_its_classes_without_its_rows():
    fitted = lhx.load(path(3, "formula_shares"))
    close(fitted.predict_proba(ANSWERS[-1:], prior=[0.5, 0.5]), [1 / 3, 2 / 3])


def test_a_file_knows_that_its_term_reads_other_rows():
    fitted = lhx.load(path(3, "unremembered"))
    close(named(fitted, "coef[I(x - x.mean())]"), [np.log(3), (1 + 1 / 3 + 1 + 1) ** 0.5])
    with pytest.raises(ValueError, match="reads other rows"):
        fitted.predict(ANSWERS[:2])


if __name__ == "__main__":
    for name, make in ({name: kind.make for name, kind in KINDS.items()} | OTHERS).items():
        if not (file := path(FORMAT_VERSION, name)).exists():
            file.parent.mkdir(exist_ok=True)
            lhx.save(file, make())
