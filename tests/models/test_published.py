import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import likelihax as lhx
from tests.cases import close, flat, poisson, published


def assert_table(result, table, entries=slice(None)):
    """The tables put the intercept first."""
    close(np.roll(flat(result.params), 1)[entries], table["coef"], 1e-9, 1e-7)
    close(np.roll(flat(result.stderr), 1)[entries], table["se"], 1e-9, 1e-7)


def test_spector(data_folder):
    (entry,), data = published(data_folder, "spector_logit"), sm.datasets.spector.load()
    result = lhx.fit(lhx.Logistic(), None, (data.exog, data.endog))
    assert_table(result, entry["recomputed"])
    close(result.loglik, entry["published"]["loglik"])


def test_saheart(data_folder):
    entry, frame = published(data_folder, "saheart_logit")
    X = frame.assign(famhist=frame.famhist == "Present")[entry["terms"][1:]]
    assert_table(lhx.fit(lhx.Logistic(), None, (X, frame.chd)), entry["recomputed"])


def test_endometrial(data_folder):
    entry, frame = published(data_folder, "endometrial_firth")
    data = frame[["NV", "PI", "EH"]], frame.HG
    result = lhx.fit(lhx.Logistic(), None, data, penalty=lhx.firth())
    assert_table(result, entry["recomputed"])
    close(
        [result.objective, -2 * result.loglik], [entry["recomputed"][key] for key in ("penalised_loglik", "deviance")]
    )
    with pytest.warns(lhx.FitWarning, match=r"UNBOUNDED.*Flagged: coef\[NV\]\. "):
        result = lhx.fit(lhx.Logistic(), None, data)
    assert_table(result, published(data_folder, "endometrial_mle")[0]["recomputed"], [0, 2, 3])


def test_lung(data_folder):
    def weibull(p, data):
        X, time, died = data
        z = (jnp.log(time) - p["intercept"] - X @ p["coef"]) / jnp.exp(p["log_scale"])
        return died * (z - p["log_scale"] - jnp.log(time)) - jnp.exp(z)

    entry, frame = published(data_folder, "lung_weibull")
    frame, expected = frame.dropna(subset="ph.ecog"), entry["recomputed"]
    start = {"coef": jnp.zeros(3), "intercept": 0, "log_scale": 0}
    result = lhx.fit(weibull, start, (frame[entry["terms"][1:]], frame.time, frame.status == 2))
    order = [3, 0, 1, 2, 4]
    close(flat(result.params)[order], [*expected["coef"], expected["log_scale"]], 1e-8)
    close([*flat(result.stderr)[order], result.loglik], [*expected["se"], expected["loglik"]], 1e-7)


def test_dobson_profile_intervals(data_folder):
    entry, frame = published(data_folder, "dobson_poisson")
    data = pd.get_dummies(frame[["outcome", "treatment"]].astype(str), drop_first=True), frame.counts
    result = lhx.fit(poisson, {"intercept": 0, "slope": jnp.zeros(4)}, data)
    intervals = [lhx.profile(poisson, result, data, name) for name in result.names]
    close([(interval.low, interval.high) for interval in intervals], entry["recomputed"]["profile_ci_95"], 1e-7)


@pytest.mark.parametrize(("covariance", "name"), [("tied", "lda"), ("full", "qda")])
def test_vowel(data_folder, covariance, name):
    entry, *frames = published(data_folder, "vowel")
    sets, model = [(frame.drop(columns="y"), frame.y.to_numpy() - 1) for frame in frames], lhx.GDA(covariance)
    result = lhx.fit(model, None, sets[0])
    assert np.isfinite(flat(result.stderr)).all()
    assert [np.sum(model.predict(result.params, X) != y) for X, y in sets] == entry["recomputed"][f"{name}_error_count"]


@pytest.mark.parametrize(("name", "count"), [("lihang_naive_bayes", 0), ("lihang_naive_bayes_smoothed", 1)])
def test_li_hang(data_folder, name, count):
    entry, frame = published(data_folder, name)
    X = np.column_stack([frame.x1 - 1, frame.x2.map("SML".index)])
    model = lhx.NaiveBayes(lhx.Categorical(), smoothing=count)
    params = lhx.fit(model, None, (X, frame.y == -1), penalty=lhx.pseudocounts(count, on="prior")).params
    close(jnp.exp(model(params, ([[1, 0], [1, 0]], [0, 1]))), entry["recomputed"]["joint"], 1e-10)
    assert entry["classes"][model.predict(params, [[1, 0]])[0]] == entry["published"]["prediction"]


def test_dobson(data_folder):
    entry, frame = published(data_folder, "dobson_poisson")
    data = pd.get_dummies(frame[["outcome", "treatment"]].astype(str), drop_first=True), frame.counts
    result = lhx.fit(lhx.GLM("poisson"), None, data)
    assert_table(result, entry["recomputed"])
    figures = [result.loglik, result.aic, lhx.GLM("poisson").deviance(result.params, data)]
    close(figures, [entry["published"][key] for key in ("loglik", "aic", "deviance")])


@pytest.mark.parametrize("lot", ["lot1", "lot2"])
def test_clotting(data_folder, lot):
    entry, frame = published(data_folder, f"clotting_{lot}")
    model, data, expected = lhx.GLM("gamma", "inverse"), (np.log(frame.u), frame[lot]), entry["recomputed"]
    result = lhx.fit(model, None, data)
    pearson = np.sum((frame[lot].to_numpy() / model.predict(result.params, data[0]) - 1) ** 2) / 7
    close(flat(result.params)[[1, 0]], expected["coef"], 0, 1e-8)
    close(flat(result.stderr)[[1, 0]] * np.sqrt(pearson / result.params.dispersion), expected["se"], 0, 1e-7)
    figures = [1 / result.params.dispersion, result.loglik, model.deviance(result.params, data)]
    close(figures, [expected[key] for key in ("mle_shape", "mle_loglik", "deviance")], 0, 1e-8)


def test_vowel_softmax(data_folder):
    entry, *frames = published(data_folder, "vowel")
    sets, model = [(frame.drop(columns="y"), frame.y.to_numpy() - 1) for frame in frames], lhx.Softmax()
    result = lhx.fit(model, None, sets[0])
    close(result.loglik, entry["recomputed"]["logistic_loglik"])
    assert [np.sum(model.predict(result.params, X) != y) for X, y in sets] == entry["recomputed"][
        "logistic_error_count"
    ]


def test_li_hang_maximum_entropy(data_folder):
    (entry,) = published(data_folder, "lihang_maxent")
    model = lhx.MaxEnt(lambda x, y: jnp.array(entry["inputs"]["feature"])[y], 5)
    params = lhx.fit(model, None, ([0, 0], [0, 2]), weights=[0.3, 0.7]).params
    close(params.coef, entry["recomputed"]["weight"], 1e-9)
    close(model.predict_proba(params, [0]), entry["published"]["probabilities"], 1e-12)
