"""Sharded fits against unsharded ones, on four CPU devices and in two processes."""

import json
import math
import os
import pathlib
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import likelihax as lhx
from tests.cases import LINE, close, compiled_first_pass, flat, logistic, logistic_data, quietly, same

X, Y = logistic_data(0, 400)


def sharded(tree, kind=AxisType.Auto):
    mesh = Mesh(jax.devices("cpu")[:4], ("rows",), axis_types=(kind,))
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec("rows")))


def test_a_closed_form_whose_shards_lack_classes_and_weight():
    order = np.argsort(Y)
    data, weights = (X[order] + 1e4, Y[order]), (np.arange(400) >= 100) * 2.0
    data[0][0] = np.nan
    on_devices, spread_weights = sharded((data, weights), AxisType.Explicit)
    same(lhx.fit(lhx.GDA(), None, on_devices, weights=spread_weights), lhx.fit(lhx.GDA(), None, data, weights=weights))


def test_newton_sends_sums_and_no_rows():
    data = logistic_data(0, 600_000)
    on_devices = sharded(data)
    same(lhx.fit(lhx.Logistic(), None, on_devices), lhx.fit(lhx.Logistic(), None, data))
    program = compiled_first_pass(lhx.Logistic(), on_devices).as_text()
    sent = re.findall(r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute)(?:-start)?\(", program)
    sizes = [math.prod(json.loads(shape)) for line in sent for shape in re.findall(r"\[[\d,]*\]", line)]
    assert max(sizes) == 4 * 4


def test_a_bad_value_in_a_shard_is_named_by_its_row():
    with pytest.raises(ValueError, match="holds -1 at row 301"):
        lhx.fit(lhx.Poisson(), None, sharded(np.where(np.arange(400) == 301, -1, Y)), stderr=False)


def test_rows_that_depend_on_their_neighbours_across_shards():
    def autoregression(slope, x):
        return -((x - slope * jnp.roll(x, 1)) ** 2) / 2

    x = X[:, 0].cumsum()
    close(lhx.fit(autoregression, 0.0, sharded(x, AxisType.Explicit)).params, x @ np.roll(x, 1) / (x @ x), 1e-12)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_sharded_by_fit_from_one_shared_start(kind):
    x, y = X[:, 0].reshape(8, 50), Y.reshape(8, 50).copy()
    y[5] = x[5] > 0
    with quietly():
        result, expected = (lhx.fit_batch(logistic, LINE, data) for data in (sharded((x, y), kind), (x, y)))
    assert result.status.tolist() == expected.status.tolist() == [0] * 5 + [lhx.Status.UNBOUNDED] + [0] * 2
    same(result[result.converged], expected[expected.converged])


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_gradients_through_sharded_fits(kind, without_second_pass):
    def squares(mean, x):
        return -((x - mean) ** 2) / 2

    def total(strength, x):
        options = {"penalty": lhx.ridge(strength), "stderr": False}
        by_fit = lhx.fit_batch(squares, 0.0, x, **options).params.sum()
        return by_fit + lhx.fit(squares, 0.0, x[:, 0], chunk_size=30, **options).params

    by_strength, by_data = jax.jit(jax.grad(total, (0, 1)))(2.0, sharded(X, kind))
    close(by_strength, -X.sum() / 5**2 - X[:, 0].sum() / 402**2, 1e-12)
    close(by_data, np.tile([1 / 5 + 1 / 402, 1 / 5, 1 / 5], (400, 1)), 1e-12)


def test_two_processes_that_each_hold_half_the_rows(tmp_path, cheap_processes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    order = np.argsort(Y)
    for number, rows in enumerate(np.split(order, 2)):
        np.savez(tmp_path / f"{number}.npz", X=X[rows], y=Y[rows])
    script = pathlib.Path(__file__).with_name("one_of_two_processes.py")
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(script.parents[2])}
    processes = [
        subprocess.Popen(
            [sys.executable, script, address, number], cwd=tmp_path, env=environment, stdout=subprocess.PIPE
        )
        for number in "01"
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    fits = [lhx.fit(model, None, (X, Y)) for model in (lhx.Logistic(), lhx.GDA())]
    expected = flat([(fit.params, fit.stderr, fit.loglik, fit.status) for fit in fits])
    for output in outputs:
        close(json.loads(output.splitlines()[-1]), np.append(expected, X[order].mean(axis=1)), 1e-8)
