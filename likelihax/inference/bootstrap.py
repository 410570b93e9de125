"""The nonparametric bootstrap, as one batch over weights."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine import checks, limits
from likelihax.engine.batch import run_batch
from likelihax.engine.fit import warn_unless_converged
from likelihax.engine.members import Batched
from likelihax.engine.protocol import Loglik
from likelihax.engine.result import Fit
from likelihax.inference.refit import refit
from likelihax.support.arrays import as_key, whole_number
from likelihax.support.trees import is_traced

_MOST_WEIGHTS_AT_ONCE = 2**25


def bootstrap(
    loglik: Loglik,
    result: Fit,
    data: Any,
    key: Array,
    n_resamples: int = 1000,
    *,
    weights: Any = None,
    penalty: Any = None,
    progress: bool | str = "auto",
) -> Fit:
    """A batch of fits, each to Σ weights rows drawn with replacement: its weights are Multinomial(Σw, w/Σw).

    Resamples that fail stay in the batch with their status, and one warning counts them. `penalty` is needed only if
    the fit had a function as one.

    >>> model, x = lhx.Gaussian(), jnp.arange(100.0)
    >>> resamples = lhx.bootstrap(model, lhx.fit(model, None, x), x, jax.random.key(0))
    >>> len(resamples), round(float(resamples.params.mean.std()))
    (1000, 3)
    """
    n_resamples = whole_number("n_resamples", n_resamples, 1)
    problem, _, matches = refit("bootstrap", loglik, result, data, weights, penalty)
    n_rows = checks.require_rows(problem.plan.n_rows, "bootstrap")
    if problem.weights is not None and not is_traced(problem.weights) and np.asarray(problem.weights).sum() < 1.5:
        raise ValueError(
            "The bootstrap draws sum(weights) rows, which is under 2. Fit with counts as weights, not shares."
        )
    stderr = "auto" if result.cov is not None else False
    plan = problem.plan
    hessian, keeps_cov = limits.choose_hessian(plan.layout, plan.method, stderr, problem.penalties, n_resamples)
    problem = problem.replanned(hessian=hessian, stderr=keeps_cov)

    keys = jax.random.split(as_key(key), n_resamples)
    parts = []
    for part in jnp.array_split(keys, min(n_resamples, math.ceil(n_resamples * n_rows / _MOST_WEIGHTS_AT_ONCE))):
        counts = jnp.where(matches, _draw_counts(part, problem.weights, n_rows, plan.dtype), jnp.nan)
        parts.append(run_batch(dataclasses.replace(problem, weights=Batched(counts)), progress=progress))
    resamples = parts[0] if len(parts) == 1 else jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    warn_unless_converged(
        resamples, "\nFailed resamples are often the extreme ones: the others may understate the spread."
    )
    return resamples


@functools.partial(jax.jit, static_argnums=(2, 3))
def _draw_counts(keys: Array, weights: Array | None, n_rows: int, dtype: np.dtype) -> Array:
    def draw(key: Array) -> Array:
        if weights is None:
            return jnp.zeros(n_rows, dtype).at[jax.random.randint(key, (n_rows,), 0, n_rows)].add(1)
        # The cost of this does not grow with the sum of the weights, which may be in the billions.
        return jax.random.multinomial(key, jnp.round(jnp.sum(weights)), weights / jnp.sum(weights), dtype=dtype)

    return jax.vmap(draw)(keys)
