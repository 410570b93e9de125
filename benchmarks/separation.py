"""Small logistic sets, about half of them separated, and a linear programme that knows which."""

import jax
import numpy as np
import scipy.optimize

import likelihax as lhx

N_COLUMNS = 4


def by_hand(params, data):
    X, y = data
    eta = X @ params["coef"] + params["intercept"]
    return y * jax.nn.log_sigmoid(eta) + (1 - y) * jax.nn.log_sigmoid(-eta)


def draw_sets(count, seed, widest_unit=6):
    """Sets of 10 to 28 rows with two dummy columns, in plain units and with each column rescaled by 1e-6 to 1e6."""
    rng = np.random.default_rng(seed)
    plain, rescaled = [], []
    for _ in range(count):
        n_rows = rng.integers(10, 29)
        X = rng.normal(size=(n_rows, N_COLUMNS)) + rng.normal(size=N_COLUMNS)
        X[:, :2] = rng.random((n_rows, 2)) < rng.uniform(0.12, 0.8, size=2)
        eta = (X - X.mean(axis=0)) @ rng.normal(size=N_COLUMNS) + rng.normal() / 2
        y = (rng.logistic(size=n_rows) < eta).astype(float)
        plain.append((X, y))
        rescaled.append((X * 10 ** rng.uniform(-widest_unit, widest_unit, size=N_COLUMNS), y))
    return plain, rescaled


def exact_status(X, y):
    """The data are separated if some direction lowers no row's margin and raises one."""
    margins = (2 * y - 1)[:, None] * np.column_stack([X, np.ones(len(X))])
    best = scipy.optimize.linprog(-margins.sum(axis=0), A_ub=-margins, b_ub=np.zeros(len(X)), bounds=(-1, 1))
    if -best.fun > 1e-6:
        return lhx.Status.UNBOUNDED
    return lhx.Status.CONVERGED if np.linalg.matrix_rank(margins) == margins.shape[1] else lhx.Status.SINGULAR


def verdicts(sets, hand_written, dtype=np.float64, **options):
    (X, y), weights = lhx.pad(sets)
    start = {"coef": np.zeros(N_COLUMNS, dtype), "intercept": 0.0} if hand_written else None
    loglik = by_hand if hand_written else lhx.Logistic()
    return lhx.fit_batch(loglik, start, (X.astype(dtype), y.astype(dtype)), weights=weights, **options)
