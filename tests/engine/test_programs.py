"""The cache of programs is never stale and is bounded, and little is compiled."""

import dataclasses
import gc
import signal
import sqlite3
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import likelihax as lhx
from likelihax.engine.run import programs
from tests.cases import D8, G4, LINE, close, compilations, flat, logistic, logistic_data, same, status

SCALE, TABLE = 1.0, np.ones(2)


def scaled_in_a_scan(x):
    return jax.lax.scan(scale_one, None, x)[1]


def scale_one(carry, x):
    return carry, SCALE * TABLE.prod() * x


@jax.jit
def scaled_in_a_jit(x):
    return SCALE * jnp.prod(jnp.asarray(TABLE)) * x


@pytest.mark.parametrize("scaled", [scaled_in_a_jit.__wrapped__, scaled_in_a_scan, scaled_in_a_jit])
def test_an_edited_global_gives_the_new_answer(scaled, monkeypatch, either_way):
    def answer():
        return lhx.fit(lambda mean, x: -((scaled(x) - mean) ** 2), 0, G4[0]).params

    close(answer(), 3)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    close(answer(), 6)
    monkeypatch.setitem(globals(), "TABLE", np.array([5.0, 1.0]))
    close(answer(), 30)
    TABLE[1] = 2
    close(answer(), 60)


def test_an_edited_derivative_rule_gives_the_new_errors(monkeypatch, either_way):
    @jax.custom_jvp
    def slope(residual):
        return residual

    @jax.custom_jvp
    def half_square(residual):
        return residual**2 / 2

    half_square.defjvps(lambda tangent, _, residual: tangent * slope(residual))
    slope.defjvps(lambda tangent, *_: SCALE * tangent)
    close(lhx.fit(lambda mean, x: -half_square(x - mean), 3, G4[0]).stderr, 1 / 2)
    monkeypatch.setitem(globals(), "SCALE", 1.21)
    close(lhx.fit(lambda mean, x: -half_square(x - mean), 3, G4[0]).stderr, 1 / 2.2)


def test_an_array_that_an_earlier_closure_held_may_be_overwritten(without_second_pass):
    def answer(offsets):
        return jax.jit(lambda x: lhx.fit(lambda mean, x: -((x + offsets - mean) ** 2), 0, x).params)(G4[0])

    first = np.full(4, 10.0)
    close(answer(first), 13)
    first[:] = 50
    close([answer(np.full(4, 10.0)), answer(first)], [13, 53])


@dataclasses.dataclass
class Line:
    unpenalised: tuple = ()
    concave: bool = False

    def __call__(self, p, data):
        return logistic(p, data)


def test_models_that_differ_in_a_plain_attribute():
    shrunk, spared = (lhx.fit(Line(paths), LINE, D8, penalty=lhx.ridge(1.0)) for paths in ((), ("intercept",)))
    close(flat(spared.params), [-0.334360, 0.668720])
    same(shrunk, lhx.fit(logistic, LINE, D8, penalty=lhx.ridge(1.0)))
    start, data = {"intercept": 0, "slope": np.zeros(301)}, logistic_data(2, 40, 301)
    verdicts = [status(lhx.fit(Line(concave=known), start, data, penalty=lhx.ridge(1.0))) for known in (True, False)]
    assert verdicts == ["CONVERGED", "UNCERTIFIED"]


def test_new_data_settings_names_and_twin_objects_compile_nothing(either_way):
    def work(seed):
        data, names = logistic_data(seed), [f"{letter}{seed}" for letter in "abc"]
        lhx.fit(lhx.Logistic(), None, data, penalty=lhx.ridge(seed + 1), max_steps=50 + seed, names={"coef": names})
        lhx.fit(lhx.GDA(shrinkage=0.1 * seed), None, (pd.DataFrame(data[0], columns=names), data[1]))
        lhx.fit(lambda p, d: logistic(p, d), {"intercept": 0, "slope": np.zeros(3)}, data, method=optax.adam(0.1))

    with compilations() as first:
        work(0)
    with compilations() as second:
        work(1)
    assert first and not second


def test_reading_a_result_compiles_nothing():
    X, y = logistic_data(0, 47, 5)
    null, result = (lhx.fit(lhx.Logistic(), None, (X[:, :columns], y)) for columns in (4, 5))
    batch = lhx.fit_batch(lhx.Logistic(), None, (X, np.stack([y, 1 - y, y])), over="data[1]")
    with compilations() as seen:
        for fit in (result, batch, batch[1], batch[1:], batch.best()):
            fit.check().summary(), fit.to_frame(), fit.conf_int(), fit.aic, fit.bic, fit.converged, repr(fit)
        lhx.lr_test(null, result)
    assert not seen
    with compilations() as seen:
        lhx.wald_test(result, lambda p: p.coef), lhx.delta(result, lambda p: p.coef).conf_int()
        lhx.Logistic().predict_proba(result.params, X)
    assert len(seen) <= 4


def test_a_likelihood_with_a_callback_compiles_once():
    def loglik(mean, x):
        return -((jax.pure_callback(lambda x: np.float32(2) * x, x, x) - mean) ** 2)

    close(lhx.fit(loglik, 0, np.float32(G4[0])).params, 6)
    with compilations() as seen:
        close(lhx.fit(loglik, 0, np.float32(G4[0] + 1)).params, 8)
    assert not seen


@pytest.mark.parametrize("run", [lambda fit: fit(), lambda fit: jax.jit(fit)()], ids=["concrete", "jitted"])
def test_the_cache_lets_go_of_closed_over_arrays(run, monkeypatch, without_second_pass):
    monkeypatch.setattr(programs, "MOST_BYTES", 500_000)

    def fit_and_drop(number):
        table = np.full(50_000, float(number))
        close(
            run(lambda: lhx.fit(lambda mean, rows: -((jnp.asarray(table)[rows] - mean) ** 2), 0.5, [0, 9]).params),
            number,
        )
        return weakref.ref(table)

    tables = [fit_and_drop(number) for number in range(5)]
    gc.collect()
    assert all(table() is None for table in tables[:3])


def test_the_cache_holds_only_so_many_programs(monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 8)

    def compiles(n_rows):
        with compilations() as seen:
            lhx.fit(lambda mean, x: -((x - mean) ** 2), 0, np.ones(n_rows))
        return bool(seen)

    assert all(map(compiles, range(2, 8))) and not compiles(7) and compiles(2)


def test_the_cache_holds_only_so_many_memory_maps(monkeypatch):
    """XLA ends the process when it gets no more."""
    monkeypatch.setattr(programs, "MOST_MAPS", 3 * programs._MAPS_OF_A_FIT)

    def compiles(n_rows):
        with compilations() as seen:
            lhx.fit_batch(lambda mean, x: -((x - mean) ** 2), 0, np.ones((2, n_rows)), batch_size=1)
        return bool(seen)

    assert all(map(compiles, range(2, 6))) and not compiles(3) and compiles(2)


def test_an_array_may_be_overwritten_as_soon_as_a_call_returns():
    X, y = logistic_data(0, 200_000)
    result = lhx.fit(lhx.Logistic(), None, (X, y))
    for function, read in ((lhx.sandwich, lambda fit: fit.stderr), (lhx.influence, lambda tree: tree)):
        expected, copy = flat(read(function(lhx.Logistic(), result, (X, y)))), X.copy()
        found = function(lhx.Logistic(), result, (copy, y))
        copy[:] = 0
        close(flat(read(found)), expected, 0)


def test_a_stream_is_read_on_the_callers_thread():
    X, y = logistic_data(0)
    connection = sqlite3.connect(":memory:")
    pd.DataFrame(X).assign(y=y).to_sql("rows", connection, index=False)

    def chunks():
        return ((part.iloc[:, :3], part.y) for part in pd.read_sql("select * from rows", connection, chunksize=30))

    whole = lhx.fit(lhx.Logistic(), None, (X, y))
    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True):
            streamed = lhx.fit_stream(lhx.Logistic(), None, chunks)
    finally:
        jax.config.update("jax_enable_x64", True)
    close(flat((streamed.params, streamed.cov)), flat((whole.params, whole.cov)), 1e-12)


ENDLESS = {"tol": 0, "max_steps": 10**9}


@pytest.mark.parametrize(
    "work",
    [
        lambda: lhx.fit(logistic, LINE, D8, **ENDLESS),
        lambda: lhx.fit(logistic, LINE, D8, method=optax.sgd(1e-9), **ENDLESS),
        lambda: lhx.fit(lhx.Mixture(lhx.Gaussian(), 2), None, logistic_data(0)[0], **ENDLESS),
        lambda: lhx.fit_batch(logistic, LINE, D8, over="weights", weights=np.ones((10**6, 8)), tol=0, max_steps=10**4),
        lambda: lhx.fit_stream(logistic, LINE, lambda: [D8], **ENDLESS),
    ],
    ids=["newton", "optax", "em", "batch", "stream"],
)
def test_ctrl_c_ends_work_that_would_take_hours(work):
    def press():
        while not ended.wait(5):  # Python loses one that arrives during a collection of garbage.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    ended, previous = threading.Event(), signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        ended.set()
        signal.signal(signal.SIGINT, previous)
    assert lhx.fit(logistic, LINE, D8).converged


@pytest.mark.parametrize("holder", [lambda value: [value], lambda value: np.array([value])], ids=["list", "array"])
def test_a_callback_reads_its_own_closure(holder):
    def shifted(settings):
        def loglik(p, x):
            return -((jax.pure_callback(lambda x: np.asarray(x) + settings[0], x, x) - p) ** 2)

        return lhx.fit(loglik, 0.0, np.arange(5.0)).params

    first = holder(0.0)
    close(shifted(first), 2)
    first[0] = 100.0
    close(shifted(first), 102)
    close(shifted(holder(0.0)), 2)
