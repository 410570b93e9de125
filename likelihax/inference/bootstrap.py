"""The nonparametric bootstrap, as one batch over weights."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.data.members import Batched
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.batch.fit_batch import run_batch
from likelihax.engine.run.dispatch import is_eager
from likelihax.engine.run.fit import warn_unless_converged
from likelihax.engine.setup import limits, validation
from likelihax.engine.setup.limits import FEW_NUMBERS
from likelihax.inference.refit import refit
from likelihax.support.arrays import as_key, whole_number
from likelihax.support.draws import resampled_counts, resampled_counts_in_numpy
from likelihax.support.kernels import CHEAPLY
from likelihax.support.trees import is_traced, replaced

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
    the fit had a function as one. The terms must be independent, which those of a partial likelihood are not.

    >>> model, x = lhx.Gaussian(), jnp.arange(100.0)
    >>> resamples = lhx.bootstrap(model, lhx.fit(model, None, x), x, jax.random.key(0))
    >>> len(resamples), round(float(resamples.params.mean.std()))
    (1000, 3)
    """
    n_resamples = whole_number("n_resamples", n_resamples, 1)
    problem, matches = refit("bootstrap", loglik, result, data, weights, penalty)
    n_rows = validation.require_rows(problem.rows.count, "bootstrap")
    if (
        problem.rows.weights is not None
        and not is_traced(problem.rows.weights)
        and np.asarray(problem.rows.weights).sum() < 1.5
    ):
        raise ValueError(
            "The bootstrap draws sum(weights) rows, which is under 2. Fit with counts as weights, not shares."
        )
    stderr = "auto" if result.cov is not None else False
    hessian, keeps_cov = limits.choose_hessian(
        problem.layout, problem.plan.method, stderr, problem.penalty, n_resamples
    )
    problem = problem.replanned(hessian=hessian, stderr=keeps_cov)

    n_parts = min(n_resamples, math.ceil(n_resamples * n_rows / _MOST_WEIGHTS_AT_ONCE))
    size, longer = divmod(n_resamples, n_parts)
    is_small = is_eager(problem) and n_resamples * n_rows <= 8 * FEW_NUMBERS

    def fit_part(number: int) -> Fit:
        sizes = n_resamples, size + (number < longer), n_rows, problem.rows.dtype
        if is_small and problem.rows.weights is None:
            counts = resampled_counts_in_numpy(as_key(key), n_resamples, n_rows, problem.rows.dtype)
        else:
            draw = _draw_cheaply if is_small else _draw
            counts = draw(as_key(key), number * size + min(number, longer), problem.rows.weights, matches, sizes)
        return run_batch(replaced(problem, rows=replaced(problem.rows, weights=Batched(counts))), progress=progress)

    parts = list(map(fit_part, range(n_parts)))
    resamples = parts[0] if n_parts == 1 else jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    warn_unless_converged(
        resamples, "\nFailed resamples are often the extreme ones: the others may understate the spread."
    )
    return resamples


def _draw_counts(
    key: Array, first: Any, weights: Array | None, matches: Array, sizes: tuple[int, int, int, np.dtype]
) -> Array:
    """For `count` of the resamples, from `first` on."""
    n_resamples, count, n_rows, dtype = sizes
    keys = jax.lax.dynamic_slice_in_dim(jax.random.split(key, n_resamples), first, count)
    if weights is None:
        counts = resampled_counts(keys, n_rows, dtype)
    else:
        seeds, shape = jax.vmap(lambda key: jax.random.bits(key, (4,), np.uint32))(keys), (len(keys), n_rows)
        bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(weights), np.uint32)
        result = jax.ShapeDtypeStruct(shape + bits.shape[1:], np.uint32)
        drawn = jax.pure_callback(functools.partial(_multinomial, dtype), result, seeds, bits, vmap_method="sequential")
        counts = jax.lax.bitcast_convert_type(drawn, dtype)
    return jnp.where(matches, counts, jnp.nan)


_draw = jax.jit(_draw_counts, static_argnums=4)
_draw_cheaply = jax.jit(_draw_counts, static_argnums=4, compiler_options=CHEAPLY)


def _multinomial(dtype: np.dtype, seeds: Any, bits: Any) -> np.ndarray:
    """NumPy's is exact for billions of rows, where JAX's loses its spread to float32.

    Floats travel as bits, since a callback's thread does not have the caller's x64 setting and would round them.
    """
    weights = np.array(bits).ravel().view(dtype).astype(float)
    counts = np.full((len(seeds), len(weights)), np.nan, dtype)
    if np.all(weights >= 0) and 0 < weights.sum() < 2**63:
        counted, counts[:] = weights > 0, 0  # NumPy gives the last row whatever rounding leaves.
        for own, seed in zip(counts, np.asarray(seeds), strict=True):
            own[counted] = np.random.default_rng(seed).multinomial(
                round(weights.sum()), weights[counted] / weights.sum()
            )
    return counts.view(np.uint32).reshape(len(seeds), *bits.shape)
