"""A call leaves the process as it found it, and is done with the user's arrays when it returns."""

import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import threadpoolctl
from sklearn.naive_bayes import GaussianNB

import likelihax as lhx
from likelihax.support.execution.cores import count_cores, one_blas_thread, reduce_on_cores, workers
from likelihax.support.warning import warnings_of_this_thread
from tests.cases import close, flat, in_a_new_process

pytestmark = pytest.mark.usefixtures("all_cores")


def blas_threads():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture
def two_blas_threads():
    """Set by a thread that has ended, so that no other owns the limit, as in a new process."""

    def set_to(count):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(threadpoolctl.threadpool_limits, count, "blas").result()

    before = max(blas_threads())
    set_to(2)
    assert blas_threads() == {2}
    yield
    set_to(before)


def test_workers_have_the_callers_precision_and_device():
    def seen():
        return jax.numpy.zeros(1).dtype, jax.numpy.zeros(1).device

    with jax.enable_x64(False), jax.default_device(jax.devices()[1]), workers(2) as pool:
        assert pool.submit(seen).result() == (np.float32, jax.devices()[1])
    assert not [thread for thread in threading.enumerate() if thread in pool._threads]


def test_a_thread_may_outlive_the_script():
    code = """
import threading

def late():
    threading.main_thread().join()
    print(lhx.fit(lambda p, x: -((x - p) ** 2), 0.0, np.arange(5.0)).params)
    print(lhx.fit(lhx.Gaussian(), None, np.resize([1.0, 5.0], 2**22)).params.mean[0])

threading.Thread(target=late).start()
"""
    close(list(map(float, in_a_new_process(code).split())), [2, 3])


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"])
def test_the_threads_are_no_more_than_the_quota_or_than_joblib_allows(name, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(joblib, "cpu_count", lambda: 6)
    counts = [count_cores()]
    for value in ("2", "4,2", "64", "0", "many"):
        os.environ[name] = value
        counts.append(count_cores())
    assert counts == [6, 2, 4, 6, 6, 6]


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_blas_is_limited_until_the_last_of_two_overlapping_calls_ends(two_blas_threads, first_to_end):
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        calls = [(thread, one_blas_thread()) for thread in (one, other)]
        for thread, limit in calls:
            thread.submit(limit.__enter__).result()
        for thread, limit in (calls[first_to_end], calls[1 - first_to_end]):
            assert blas_threads() == {1}
            thread.submit(limit.__exit__, None, None, None).result()
        assert blas_threads() == {2}


def test_blas_gets_the_callers_own_limit_back_after_an_error():
    with threadpoolctl.threadpool_limits(2):
        with pytest.raises(ZeroDivisionError), one_blas_thread():
            assert blas_threads() == {1}
            reduce_on_cores(lambda number: 1 / number, max, 2)
        assert blas_threads() == {2}


def test_threads_leave_warnings_and_blas_as_they_were(two_blas_threads):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=200), "z": rng.normal(size=200), "y": rng.poisson(3, 200)})
    tall = rng.normal(size=(600_000, 8)), rng.random(600_000) < 0.5

    def small(_):
        lhx.fit_frame(lhx.GLM("poisson"), "y ~ x + z", frame).with_errors("pearson").drop1()
        lhx.fit_batch(lhx.Gaussian(), None, tall[0][:2]).summary()

    def curves(_):
        lhx.compare(frame[["x"]], frame.y > 3, {"theirs": GaussianNB()}, train_sizes=[50], splits=3)

    small(0), curves(0)
    before = list(warnings.filters), warnings.showwarning, threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        for _ in range(2):
            list(pool.map(small, range(12))), list(pool.map(lambda _: lhx.fit(lhx.Logistic(), None, tall), range(2)))
        list(pool.map(curves, range(4)))
    assert (warnings.filters, warnings.showwarning, threadpoolctl.threadpool_info()) == before


def test_the_warnings_of_another_thread_are_not_swallowed():
    with (
        pytest.warns(UserWarning, match="theirs") as shown,
        warnings_of_this_thread() as caught,
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(warnings.warn, "theirs").result()
        warnings.warn("ours", stacklevel=1)
    assert caught == ["ours"] and len(shown) == 1


def test_predict_is_done_with_its_array_when_it_returns():
    blocks, model = np.random.default_rng(0).normal(size=(10, 100_000, 10)), lhx.GLM("poisson")
    params = lhx.fit(model, None, (blocks[0, :500], blocks[0, :500, 0] > 0)).params
    buffer, got = np.empty_like(blocks[0]), []
    for block in blocks:
        buffer[:] = block
        got.append(model.predict(params, buffer))
    close(got, np.exp(blocks @ np.asarray(params.coef) + float(params.intercept)), 1e-12)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: lhx.sequences(x, x, lengths=[1, 2]),
        lambda x: lhx.sequences(x[None]),
        lambda x: lhx.censored(x, entry=x),
        lambda x: lhx.between(x, x),
        lambda x: lhx.grouped(x, [0, 0, 1]),
        lambda x: lhx.pad([x]),
        lhx.ridge,
    ],
)
def test_what_holds_a_users_array_holds_a_copy(make):
    x = np.arange(3.0)
    assert not any(np.shares_memory(x, leaf) for leaf in jax.tree.leaves(make(x)))


@pytest.mark.parametrize(
    "make",
    [
        pl.DataFrame,
        pa.table,
        lambda columns: pd.DataFrame(columns, copy=False),
        lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    ],
    ids=["polars", "pyarrow", "pandas", "arrow in pandas"],
)
def test_the_snapshot_of_a_frame_is_a_copy(make):
    rng = np.random.default_rng(0)
    columns = {"g": np.arange(400) // 20, "x": rng.normal(size=400), "y": rng.poisson(1 + np.arange(400) // 20) * 1.0}
    fitted = lhx.fit_frame(lhx.GLM("poisson"), "y ~ x", make(columns))

    def answers():
        return flat((fitted.with_errors("HC1", clusters="g").result.cov, fitted.residuals(), fitted.effects().estimate))

    before = answers()
    for values in columns.values():
        rng.shuffle(values)
    close(answers(), before, 0)
