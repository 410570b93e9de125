"""Float64 by default, and what float32 refuses."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import likelihax as lhx
from tests.cases import D8, close, in_a_new_process, normal

NOISE = np.random.default_rng(0).normal(size=500)
FRAME = pd.DataFrame({"x": NOISE, "stamp": 1.7e9 + 60 * NOISE, "yes": NOISE > 0})
pytestmark = pytest.mark.filterwarnings("ignore:float64 input was rounded")


def test_julian_dates_need_no_setting():
    code = "print(float(lhx.fit(lhx.Gaussian(), None, 2459000.5 + np.array([-0.05, 0.05])).params.var[0]))"
    close(float(in_a_new_process(code)), 0.0025, 1e-9)


def test_the_variable_turns_the_mode_off_with_one_warning_and_workers_follow_their_caller():
    code = """
import warnings
with warnings.catch_warnings(record=True, action="always") as caught:
    gda = lhx.fit(lhx.GDA(), None, (np.array([0.0, 2, 4, 6]) + 10000, [0, 0, 1, 1]))
    years = lhx.fit(lhx.Logistic(), None, (np.repeat([2000.0, 2001], 4), [0, 0, 0, 1, 0, 1, 1, 1]))
    stamps = lhx.fit(lhx.Gaussian(), None, np.array([4, 6]) * 10**12)
assert ["jax_enable_x64" in str(warning.message) for warning in caught] == [True], caught
assert gda.params.cov.dtype == np.float32 and gda.converged and years.converged
np.testing.assert_allclose(gda.params.cov.ravel(), 1, rtol=1e-3)
np.testing.assert_allclose([years.params.coef[0], years.stderr.coef[0]], [2.197225, 1.632993], rtol=1e-3)
np.testing.assert_allclose(stamps.params.mean, 5e12, rtol=1e-6)

x = 1.7e9 + 100 * np.random.default_rng(0).normal(size=(600_000, 8))
with jax.enable_x64(True):
    np.testing.assert_allclose(lhx.fit(lhx.Gaussian(), None, x).params.var, x.var(axis=0), rtol=1e-9)
"""
    in_a_new_process(code, JAX_ENABLE_X64="0")


def test_data_and_a_start_in_float32_stay_so():
    result = lhx.fit(
        normal, {"mean": np.float32(0), "var": 1.0}, np.float32(NOISE), constraints={"var": lhx.positive()}
    )
    assert {leaf.dtype for leaf in jax.tree.leaves((result.params, result.cov, result.conf_int()))} == {
        np.dtype("float32")
    }


RUINED = {
    "Column 'stamp' of X": lambda: lhx.fit(lhx.Logistic(), None, (FRAME[["x", "stamp"]], FRAME.yes)),
    "Column 1 of X": lambda: lhx.fit(lhx.Logistic(), None, (FRAME[["x", "stamp"]].to_numpy(), FRAME.yes)),
    "Column 1 of X would": lambda: lhx.fit(lhx.Logistic(), None, (csr_array(FRAME[["yes", "stamp"]] * 1.0), FRAME.yes)),
    "Column 'stamp' of X would": lambda: lhx.fit_frame(lhx.Logistic(), "yes ~ x + stamp", FRAME),
    "The response 'stamp'": lambda: lhx.fit_frame(lhx.GLM("gaussian"), "stamp ~ x", FRAME),
    "'stamp' of X": lambda: lhx.Classifier(lhx.GDA()).fit(FRAME[["x", "stamp"]], FRAME.yes),
    r"data\['stamp'\]": lambda: lhx.fit(lambda p, frame: -((frame["stamp"] - p) ** 2), 0.0, FRAME),
    r"Column 'stamp' of data\[0\]": lambda: lhx.fit(
        lambda p, data: -((data[0] @ p) ** 2), np.ones(2), (FRAME[["x", "stamp"]], 1.0)
    ),
    "^data would": lambda: lhx.fit_batch(lhx.Gaussian(), None, FRAME.stamp.to_numpy().reshape(5, 100)),
    "data would": lambda: lhx.fit_stream(lhx.Gaussian(), None, lambda: [FRAME.stamp]),
    "^X would": lambda: lhx.Logistic().predict(lhx.Logistic().init(D8), FRAME.stamp),
}


@pytest.mark.parametrize("name", RUINED)
def test_with_the_mode_off_a_column_that_float32_would_ruin_is_named(name):
    with jax.enable_x64(False), pytest.raises(ValueError, match=f"{name}.* spread in float32.*JAX_ENABLE_X64"):
        RUINED[name]()


@pytest.mark.parametrize(
    "x",
    [
        2459000.5 + np.array([-0.05, 0.05]),
        20260101 + np.arange(30),
        np.append(FRAME.stamp, 0),
        1.7e9 + 60 * (np.arange(500) == 3),
        1e40 * NOISE,
        1e-50 * NOISE,
    ],
    ids=["two dates", "integers", "beside an outlier", "in one row", "overflow", "underflow"],
)
def test_what_float32_would_ruin(x):
    with jax.enable_x64(False), pytest.raises(ValueError, match="would lose its spread"):
        lhx.fit(lhx.Gaussian(), None, x)


def test_what_float32_keeps():
    constant, tiny = np.resize([0.1 + 0.2, 0.3], 500), 1e-9 * NOISE
    gaps = np.where(NOISE > 1, np.nan, 1e3 + NOISE)
    X = np.column_stack([constant, tiny, gaps, 10_000 + FRAME.yes, 1.7e9 + 1e7 * NOISE])
    with jax.enable_x64(False):
        means = lhx.fit(lhx.Gaussian(shrinkage=0.1, missing=True), None, X, stderr=False).params.mean
    close(means, np.nanmean(X, axis=0), 0, 1e-4)


def test_integers_are_not_rounded_for_the_sake_of_a_float32_response():
    with pytest.raises(ValueError, match="X would lose its spread.* as float64"):
        lhx.fit(lhx.GLM("gaussian"), None, (FRAME.stamp.astype(int), np.float32(NOISE)))
