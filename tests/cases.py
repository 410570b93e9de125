"""Small inputs with known answers, and helpers that several test files share."""

import contextlib
import json
import os
import subprocess
import sys
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import likelihax as lhx
from likelihax.engine.pipeline.passes import first_pass
from likelihax.engine.run import programs
from likelihax.engine.run.programs import Call
from likelihax.engine.setup.arguments import make_problem
from likelihax.engine.setup.user_code import examined

D8 = np.array([0.0, 0, 0, 0, 1, 1, 1, 1]), np.array([0.0, 0, 0, 1, 0, 1, 1, 1])
G4 = np.array([0.0, 2, 4, 6]), np.array([0, 0, 1, 1])
P6 = np.arange(6.0), np.array([1.0, 0, 4, 3, 9, 4])
SEPARATED = np.array([0.0, 0, 0, 0, 1, 1, 1]), np.array([0.0, 1, 0, 1, 1, 1, 1])
LINE = {"intercept": 0.0, "slope": 0.0}


def close(actual, expected, atol=1e-6, rtol=0.0, equal_nan=False):
    """NaN equals nothing, unless the test expects some."""
    np.testing.assert_allclose(np.squeeze(actual), np.squeeze(expected), atol=atol, rtol=rtol, equal_nan=equal_nan)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def same(first, second, rtol=1e-7):
    """Two fits are equal in every array but `steps`, which rounding can change."""
    fields = [
        (fit.params, fit.stderr, fit.cov, fit.loglik, fit.status, fit.flagged, fit.n_obs) for fit in (first, second)
    ]
    chex.assert_trees_all_close(*fields, rtol=rtol, atol=1e-9)


def two_derivatives(function, point):
    """The value, the gradient and the negated Hessian, from one trace of the function."""

    def slopes(point):
        value, gradient = jax.value_and_grad(function)(point)
        return -gradient, (value, gradient)

    information, (value, gradient) = jax.jacfwd(slopes, has_aux=True)(point)
    return value, gradient, information


def status(result):
    return lhx.Status(int(result.status)).name


def quietly():
    return warnings.catch_warnings(action="ignore", category=lhx.FitWarning)


def heard(call):
    """What it returned, or None after an error of ours; and all that was raised or warned."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            value, said = call(), []
        except (ValueError, TypeError, IndexError, lhx.FitError) as error:
            value, said = None, [str(error), *getattr(error, "__notes__", ())]
    return value, " ".join(said + [str(warning.message) for warning in caught])


def in_a_new_process(code, **variables):
    """What it prints, with NumPy, JAX and likelihax imported, and no setting but these variables."""
    environment = {
        name: value for name, value in os.environ.items() if name not in ("JAX_ENABLE_X64", "OMP_NUM_THREADS")
    }
    command = [sys.executable, "-c", "import numpy as np, jax, likelihax as lhx\n" + code]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_d8(result, atol=1e-6):
    assert status(result) == "CONVERGED"
    close(flat(result.params), [2.197225, -1.098612], atol)
    close(flat(result.stderr), [1.632993, 1.154701], atol)
    close([result.loglik, result.aic, result.bic], [-4.498681, 12.997362, 13.156245])


def logistic(p, data):
    x, y = data
    return jax.nn.log_sigmoid((2 * y - 1) * (p["intercept"] + jnp.dot(x, p["slope"])))


def poisson(p, data):
    x, y = data
    eta = p["intercept"] + jnp.dot(x, p["slope"])
    return y * eta - jnp.exp(eta) - jax.scipy.special.gammaln(y + 1)


def normal(p, x):
    return -(jnp.log(2 * jnp.pi * p["var"]) + (x - p["mean"]) ** 2 / p["var"]) / 2


def coin(p, heads):
    return jnp.where(heads == 1, jnp.log(p), jnp.log1p(-p))


def logistic_data(seed, n_rows=80, n_columns=3):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    return X, (rng.logistic(size=n_rows) < X[:, 0] - X[:, 1] / 2 + 0.3).astype(float)


def published(data_folder, name):
    """An entry of the published tables, and its data as frames."""
    entry = json.loads((data_folder / "classic" / "published.json").read_text())[name]
    return entry, *(pd.read_csv(data_folder / "classic" / file) for file in np.ravel(entry["file"] or []))


def reference(data_folder, name):
    """R's answer to a case, and its data."""
    case = json.loads((data_folder / "regression" / "results.json").read_text())[name]
    return case, pd.read_csv(data_folder / "regression" / case["data"])


def compiled_first_pass(model, data):
    """After all of the passes that XLA makes over a user's program."""
    problem = examined(make_problem(model, None, data))
    call = Call(first_pass, problem.fingerprint, problem)
    return programs._compile(call, {"xla_disable_hlo_passes": ""}, forwards_inputs=False).compiled


@contextlib.contextmanager
def compilations():
    """A list that gets an entry for each program that XLA compiles."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def at_offset(array, entries):
    """A copy that starts this many entries after a 64-byte boundary."""
    buffer = np.empty(array.size + 16)
    copy = buffer[-buffer.ctypes.data % 64 // 8 + entries :][: array.size].reshape(array.shape)
    copy[:] = array
    return copy
