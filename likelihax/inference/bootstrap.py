"""The bootstrap. Resampling rows is one batch of fits to the same data, with the drawn counts as weights."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.data.members import Batched
from likelihax.engine.data.rows import Rows
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.batch.fit_batch import run_batch
from likelihax.engine.run.dispatch import is_eager
from likelihax.engine.run.fit import warn_unless_converged
from likelihax.engine.setup import limits, validation
from likelihax.engine.setup.limits import FEW_NUMBERS
from likelihax.inference.clusters import cluster_codes
from likelihax.inference.refit import Refit, as_fit, refit, require_one
from likelihax.inference.toys import Simulate, simulated_fits
from likelihax.inference.weights import copies_and_sizes, marked_as_draws, rows_are_draws
from likelihax.support.execution.control import without_compiling, xp
from likelihax.support.execution.draws import resampled_counts, resampled_counts_in_numpy, seeds_in_numpy
from likelihax.support.inputs.settings import as_key, whole_number
from likelihax.support.trees import is_traced, replaced

_MOST_WEIGHTS_AT_ONCE = 2**25
UNDERSTATED = "\nFailed resamples are often the extreme ones: the others may understate the spread."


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
    clusters: Any = None,
    weight_kind: str = "auto",
    simulate: Simulate | bool | None = None,
) -> Fit:
    """The bootstrap: a batch of fits, each to Σw rows drawn with replacement. Its weights are Multinomial(Σw, w/Σw).

    Resamples that fail stay in the batch with their status, and one warning counts them. The terms must be independent,
    so for a partial likelihood use `Cox`. If the likelihood is a dict of parts, each part's rows are drawn apart.

    Args:
        loglik: The model or log-likelihood that was fitted.
        result: Its fit.
        data: The data that it was fitted to.
        key: The random key.
        n_resamples: The number of fits in the batch.
        weights: The weights w that it was fitted with, if any.
        penalty: Needed only if the fit had a function as its penalty.
        progress: As for `fit_batch`.
        clusters: A label for each row. Whole clusters are then drawn, as many as there are.
        weight_kind: As for `sandwich`. If the weights do not count rows, as many rows are drawn as there are, each
            with its weight.
        simulate: For the parametric bootstrap, in which each fit is to data simulated at the estimate: a function
            `simulate(params, key)` that returns one data set in JAX. True takes a built-in model's sampler, at the
            same X.

    >>> model, x = lhx.Gaussian(), jnp.arange(100.0)
    >>> resamples = lhx.bootstrap(model, lhx.fit(model, None, x), x, jax.random.key(0))
    >>> len(resamples), round(float(resamples.params.mean.std()))
    (1000, 3)
    """
    result = require_one(as_fit(result, "bootstrap"), "bootstrap")
    again = refit("bootstrap", loglik, result, data, weights, penalty)
    if simulate is not None and simulate is not False:
        if clusters is not None:
            raise ValueError("A simulation draws no clusters. Give clusters= or simulate=, not both.")
        resamples = simulated_fits(again, simulate, key, whole_number("n_resamples", n_resamples, 1), progress)
        warn_unless_converged(resamples, UNDERSTATED)
        return resamples
    validation.require_rows(again.problem.rows.count, "bootstrap")
    if (parts := again.problem.rows.parts) is not None and None in parts.lengths:
        raise ValueError(
            f"The part {parts.names[parts.lengths.index(None)]} is a scalar, so it has no rows to resample, and its "
            "own uncertainty would be left out. Pass simulate=, a function (params, key) that returns one data set."
        )
    codes = None if clusters is None else cluster_codes(clusters, data, again)
    resamples = resampled(again, key, n_resamples, codes, progress, weight_kind)
    warn_unless_converged(resamples, UNDERSTATED)
    return resamples


def resampled(again: Refit, key: Any, n_resamples: int, codes: Any, progress: bool | str, weight_kind: str) -> Fit:
    """The batch of fits to resampled rows; or to resampled clusters, given their `codes` from `cluster_codes`."""
    problem, result, matches = again
    n_resamples = whole_number("n_resamples", n_resamples, 1)
    n_rows, weights = problem.rows.count or 1, problem.rows.weights
    are_draws, row_sizes = rows_are_draws(problem, weight_kind), None
    if codes is not None:
        if len(codes) > 1:
            raise ValueError("The bootstrap draws the clusters of one column. Pass the coarser of the two.")
        weights = without_compiling(_one_for_each, codes[0], problem.rows)
    elif weights is not None:
        weights, row_sizes = without_compiling(copies_and_sizes, weights, are_draws)
        if not is_traced(weights) and np.asarray(weights).sum() < 1.5:  # The sum is rounded, and 2 rows are the least.
            raise ValueError(
                "The bootstrap draws sum(weights) rows, which is under 2. Fit with counts as weights; "
                'or if each row is one draw, pass weight_kind="sampling".'
            )
    stderr = "auto" if result.cov is not None else False
    hessian, keeps_cov = limits.choose_hessian(
        problem.layout, problem.plan.method, stderr, problem.penalty, n_resamples
    )
    problem = problem.replanned(hessian=hessian, stderr=keeps_cov)
    if len(problem.transform.folds[0]) and not problem.transform.fixed.any():
        problem = replaced(problem, start=None)  # From a variance of 0, no gradient leads away.
    elif problem.plan.method.takes_hessian and problem.transform.bounded.any():
        start = without_compiling(problem.transform.backed_off, result._flat(result._params), result._on_bound)
        problem = replaced(problem, start=without_compiling(problem.layout.unravel, start))

    n_blocks = min(n_resamples, math.ceil(n_resamples * n_rows / _MOST_WEIGHTS_AT_ONCE))
    size, n_longer = divmod(n_resamples, n_blocks)  # The first `n_longer` blocks have one resample more.
    in_numpy = is_eager(problem) and problem.plan.platform == "cpu" and n_resamples * n_rows <= 8 * FEW_NUMBERS

    def draw(number: int, key: Array, span: slice) -> Any:
        """(resamples, rows): how often each row of `span` is drawn, in one block of the resamples."""
        first, count = number * size + min(number, n_longer), size + (number < n_longer)
        n_in_span, dtype = span.stop - span.start, problem.rows.dtype
        shares = None if weights is None else weights[span]
        if shares is not None and is_eager(problem):  # A callback would need JAX to have a CPU device.
            return _multinomial(seeds_in_numpy(key, n_resamples)[first : first + count], np.asarray(shares, dtype))
        if in_numpy:
            return resampled_counts_in_numpy(key, n_resamples, n_in_span, dtype)
        return _draw(key, first, shares, matches, (n_resamples, count, n_in_span, dtype))

    def fit_block(number: int) -> Fit:
        if problem.rows.parts is None or codes is not None:
            counts = draw(number, as_key(key), slice(0, n_rows))
        else:
            spans = problem.rows.parts.spans
            by_part = map(draw, [number] * len(spans), jax.random.split(as_key(key), len(spans)), spans)
            counts = without_compiling(lambda *counts: xp.concatenate(counts, axis=1), *by_part)
        if codes is not None:
            counts = without_compiling(
                lambda drawn, clusters, rows: drawn[:, clusters] * rows.row_weights(), counts, codes[0], problem.rows
            )
        elif row_sizes is not None:
            counts = without_compiling(operator.mul, counts, row_sizes)
        return run_batch(replaced(problem, rows=replaced(problem.rows, weights=Batched(counts))), progress=progress)

    blocks = list(map(fit_block, range(n_blocks)))
    resamples = blocks[0] if n_blocks == 1 else jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *blocks)
    return marked_as_draws(resamples, are_draws)


def _one_for_each(codes: Array, rows: Rows) -> Array:
    """1 at the code of each cluster that has any weight."""
    return (xp.segment_sum(rows.row_weights(), codes, len(codes)) > 0).astype(rows.dtype)


def _draw_counts(
    key: Array, first: Any, weights: Array | None, matches: Array, sizes: tuple[int, int, int, np.dtype]
) -> Array:
    """(count, n_rows): the drawn counts of the resamples from `first` on; NaN unless the data `matches` the fit."""
    n_resamples, count, n_rows, dtype = sizes
    keys = jax.lax.dynamic_slice_in_dim(jax.random.split(key, n_resamples), first, count)
    if weights is None:
        counts = resampled_counts(keys, n_rows, dtype)
    else:
        seeds, shape = jax.vmap(lambda key: jax.random.bits(key, (4,), np.uint32))(keys), (len(keys), n_rows)
        bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(weights), np.uint32)
        result = jax.ShapeDtypeStruct(shape + bits.shape[1:], np.uint32)
        drawn = jax.pure_callback(
            functools.partial(_multinomial_of_bits, dtype), result, seeds, bits, vmap_method="sequential"
        )
        counts = jax.lax.bitcast_convert_type(drawn, dtype)
    return jnp.where(matches, counts, jnp.nan)


_draw = jax.jit(_draw_counts, static_argnums=4)


def _multinomial(seeds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A row of counts for each seed. NumPy's is exact for billions of rows, where JAX's loses its spread to float32."""
    counts, weights = np.full((len(seeds), len(weights)), np.nan, weights.dtype), weights.astype(float)
    if np.all(weights >= 0) and 0 < weights.sum() < 2**63:
        counted, counts[:] = weights > 0, 0  # NumPy gives the last row whatever rounding leaves.
        for row, seed in zip(counts, seeds, strict=True):
            row[counted] = np.random.default_rng(seed).multinomial(
                round(weights.sum()), weights[counted] / weights.sum()
            )
    return counts


def _multinomial_of_bits(dtype: np.dtype, seeds: Any, bits: Any) -> np.ndarray:
    """`_multinomial` as a callback. Floats travel as bits: its thread lacks the caller's x64, and would round them."""
    counts = _multinomial(np.asarray(seeds), np.array(bits).ravel().view(dtype))
    return counts.view(np.uint32).reshape(len(seeds), *bits.shape)
