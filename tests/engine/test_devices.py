"""Fits on a GPU. Where there is none, the second CPU device is called one, which shows where work runs and data go.

`python -m benchmarks.device` runs this file with only pandas, pytest and statsmodels, so it shares no helpers.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import likelihax as lhx
from likelihax.engine.run import programs
from likelihax.engine.setup import limits
from likelihax.support.execution import control, kernels, platforms

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 3))
Y = (RNG.logistic(size=600) < X[:, 0] - X[:, 1]).astype(float)
GROUP = np.arange(600) // 20
ROWS = pd.DataFrame({"x": X[:, 0], "g": GROUP, "y": X[:, 0] + RNG.normal(size=30)[GROUP] + RNG.normal(size=600)})


@pytest.fixture
def gpu(monkeypatch):
    if jax.default_backend() != "cpu":
        return jax.devices()[0]
    device = jax.devices()[1]
    monkeypatch.setattr(platforms, "name_of", lambda other: "gpu" if other == device else "cpu")
    return device


@pytest.fixture
def runs(monkeypatch):
    """For each program of ours that runs, the devices of its results."""
    found, run = [], programs.Executable.__call__

    def spy(program, call):
        found.append({device for sharding in program.compiled.output_shardings for device in sharding.device_set})
        return run(program, call)

    monkeypatch.setattr(programs.Executable, "__call__", spy)
    return found


@pytest.fixture
def downloads(monkeypatch):
    """The sizes of the JAX arrays that NumPy is asked to read."""
    sizes = [0]

    def spying(read):
        def spy(value, *arguments, **options):
            if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
                sizes.append(value.size)
            return read(value, *arguments, **options)

        return spy

    for name in ("array", "asarray"):
        monkeypatch.setattr(np, name, spying(getattr(np, name)))
    return sizes


def assert_close(found, expected, tolerance=1e-6):
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-7), (np.float32, 1e-3)])
def test_a_small_regression_stays_where_its_data_are(dtype, tolerance, gpu, runs, downloads):
    result = lhx.fit(lhx.Logistic(), None, jax.device_put((X.astype(dtype), Y.astype(dtype)), gpu))
    assert runs and all(devices <= {gpu} for devices in runs) and result.loglik.devices() == {gpu}
    assert max(downloads) < X.size
    peer = sm.Logit(Y, np.column_stack([X, np.ones(600)])).fit(disp=False)
    assert_close((np.hstack(result.params), np.hstack(result.stderr)), (peer.params, peer.bse), tolerance)


@pytest.mark.parametrize("model", [lhx.GDA("tied"), lhx.Mixture(lhx.Gaussian(), 2)], ids=["closed form", "mixture"])
def test_other_models_stay_there_too(model, gpu, runs, downloads):
    data = (X, Y.astype(int)) if isinstance(model, lhx.GDA) else X + 5 * Y[:, None]
    data = jax.tree.map(lambda rows: np.repeat(rows, 20, axis=0), data)  # more than the table of the labels seen
    result = lhx.fit(model, None, jax.device_put(data, gpu))
    assert runs and all(devices <= {gpu} for devices in runs) and max(downloads) < 20 * X.size
    with jax.default_device("cpu"):
        assert_close(result.check().loglik, lhx.fit(model, None, data).loglik)


def test_a_long_chain_takes_the_parallel_scan_to_the_same_answer(gpu):
    model, steps = lhx.HMM(lhx.Gaussian(), 2), X[:, 0] + 4 * (GROUP % 2)

    def loglik(device):
        with jax.default_device(device), pytest.warns(lhx.FitWarning, match="MAX_STEPS"):
            return lhx.fit(model, None, lhx.sequences([steps]), max_steps=2, stderr=False).loglik

    assert_close(loglik(gpu), loglik("cpu"))


@pytest.mark.parametrize("formula", ["y ~ x + (1 | g)", "y ~ x + C(pair)"], ids=["mixed", "wide"])
def test_a_formula_that_numpy_would_fit_runs_on_the_default_device(formula, gpu, runs):
    rows = pd.concat([ROWS, ROWS.assign(y=ROWS.y[::-1].to_numpy())]).assign(pair=np.arange(1200) // 3)
    with jax.default_device("cpu"):
        expected = lhx.fit_frame(lhx.GLM("gaussian"), formula, rows).result
    assert not runs
    with jax.default_device(gpu):
        found = lhx.fit_frame(lhx.GLM("gaussian"), formula, rows).result
    assert runs and all(devices <= {gpu} for devices in runs)
    assert_close((found.params, found.stderr), (expected.params, expected.stderr), 1e-5)


def test_a_batch_with_a_separated_member_stays_there(gpu, runs, downloads):
    sets, labels = X.reshape(10, 60, 3), Y.reshape(10, 60).copy()
    labels[3] = sets[3, :, 0] > 0
    with pytest.warns(lhx.FitWarning, match="1 of 10"):
        found = lhx.fit_batch(lhx.Logistic(), None, jax.device_put((sets, labels), gpu))
    assert runs and all(devices <= {gpu} for devices in runs) and found.loglik.devices() == {gpu}
    assert max(downloads) < X.size and found.status_name[3] == "UNBOUNDED"
    peer = sm.Logit(labels[9], np.column_stack([sets[9], np.ones(60)])).fit(disp=False)
    assert_close(np.hstack(found[9].params), peer.params)


def test_predictions_do_not_download_their_rows(gpu, downloads):
    params, rows = jax.device_put((lhx.fit(lhx.Logistic(), None, (X, Y)).params, X), gpu)
    downloads[:] = [0]
    found = lhx.Logistic().predict_proba(params, rows)
    assert found.devices() == {gpu} and max(downloads) < X.size
    assert_close(found[:, 1], 1 / (1 + np.exp(-X @ np.asarray(params.coef) - float(params.intercept))))
    with pytest.raises(ValueError, match="X holds NaN at row 7"):
        lhx.Logistic().predict_proba(params, rows.at[7, 1].set(np.nan))


def test_bad_data_are_named_once_the_fit_has_failed(gpu):
    with pytest.raises(ValueError, match="X holds NaN at row 7"):
        lhx.fit(lhx.Logistic(), None, jax.device_put((np.where(X[7, 1] == X, np.nan, X), Y), gpu))
    with pytest.raises(ValueError, match="y holds 2 at row 0"):
        lhx.fit(lhx.Logistic(), None, jax.device_put((X, np.append(2.0, Y[1:])), gpu))


def test_a_weighted_bootstrap_needs_no_callback(gpu, monkeypatch):
    def loglik(mean, x):
        return -((x - mean) ** 2) / 2

    monkeypatch.delattr(jax, "pure_callback")  # It fails where JAX has no CPU device.
    x, weights = jax.device_put((X[:100, 0], np.full(100, 4.0)), gpu)
    result = lhx.fit(loglik, 0.0, x, weights=weights)
    resamples = lhx.bootstrap(loglik, result, x, jax.random.key(0), 400, weights=weights)
    assert np.std(resamples.params) == pytest.approx(np.std(X[:100, 0]) / 20, rel=0.15)


def test_the_options_and_the_memory_are_those_of_the_device_in_use(gpu, monkeypatch):
    options, compile_with = [], programs._compile
    monkeypatch.setattr(programs, "_compile", lambda *call: options.append(call[1]) or compile_with(*call))
    lhx.fit(lambda mean, x: -((x - mean) ** 2), 0.0, jax.device_put(X[:17, 0], gpu))
    assert options and set(options) == {None}
    with jax.default_device(gpu):
        assert platforms.cheap_options() is None and platforms.current_device() == gpu
        if stats := gpu.memory_stats():
            assert limits.device_memory() == stats["bytes_limit"]


def test_rows_go_to_a_gpu_in_long_blocks(gpu):
    lengths = []

    @kernels.elementwise
    def doubled(x):
        lengths.append(len(x))
        return 2 * jnp.asarray(x)

    with jax.default_device(gpu), control.on_host(np.float64):
        assert_close(doubled(X), 2 * X)
    assert lengths[0] > 100_000
