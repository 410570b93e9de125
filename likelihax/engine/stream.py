"""Fit data that are larger than memory."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from likelihax.engine import checks
from likelihax.engine.feed import Totals, feeding
from likelihax.engine.fit import require_options_of_fit, run_fit, warn_unless_converged
from likelihax.engine.intake import take_in
from likelihax.engine.penalties import Firth
from likelihax.engine.planning import default_max_steps
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import Loglik, can_merge, has
from likelihax.engine.reading import ChunkReader, HostRows
from likelihax.engine.result import Fit
from likelihax.engine.survey import Survey, survey
from likelihax.support.tracing import Form
from likelihax.support.trees import Tree, is_traced


def fit_stream(
    model: Loglik, params: Tree, chunks: Callable[[], Iterable[Any]], *, weights: Any = None, **options: Any
) -> Fit:
    """`fit` on the sum of the log-likelihoods of chunks that are read one at a time, with the same verdict and errors.

    A closed form takes one pass. Otherwise the first pass checks and counts the rows, and each step takes another.

    Args:
        chunks: A function that returns an iterable of data, such as a generator function. It is called for each pass,
            and must give the same chunks each time.
        weights: One for each row of the whole stream, or a function like `chunks` that gives an array for each chunk.
        **options: As for `fit`. A hand-written likelihood gets each chunk as it came, unless `chunk_size` declares
            that its rows are independent.

    >>> def chunks():
    ...     yield [0, 2], [0, 0]
    ...     yield [4, 6], [1, 1]
    >>> lhx.fit_stream(lhx.GDA(), None, chunks).params.mean.tolist()
    [[1.0], [5.0]]
    """
    require_options_of_fit("fit_stream", options)
    if not callable(chunks):
        raise ValueError(
            "chunks must be a function that returns the chunks anew for each pass, as in "
            f"lambda: pandas.read_csv(path, chunksize=100_000); got {type(chunks).__name__}."
        )
    if is_traced((model, params, weights, options)):
        raise ValueError("fit_stream reads its data as it runs, so it cannot be traced. Call it outside jit and grad.")
    if not can_merge(model):
        raise ValueError("This model has statistics but no merge(one, other) to put those of chunks together. Add it.")

    def pose(rows: HostRows, sketch: Tree) -> Problem:
        given = None if weights is None else rows.weights
        problem, _ = take_in(model, params, rows.data, weights=given, sketch=sketch, columns=reader.columns, **options)
        checks.check_start(problem)
        if problem.penalties_of(Firth):
            raise ValueError(
                "firth() cannot be streamed. On this many rows it matters only under separation: use ridge."
            )
        return problem.replanned(centred=problem.plan.centred and not has(model, "statistics"))

    reader = ChunkReader(model, chunks, weights, _row_counter(model, params))
    found = survey(reader, pose, options.get("chunk_size"))
    forms, tally = found.forms, found.tally
    problem = _streamed(found, forms, options.get("max_steps"))
    weight, n_obs = (np.asarray(total, problem.plan.dtype) for total in tally.totals[:2])
    with feeding(found.chunks, forms, Totals(weight, n_obs, tally.totals.statistics), tally.n_pieces) as stream:
        result = jax.block_until_ready(run_fit(dataclasses.replace(problem, stream=stream)))
    warn_unless_converged(result)
    return result


def _streamed(found: Survey, forms: tuple[Form, ...], max_steps: int | None) -> Problem:
    problem, n_sampled = found.problem, len(found.sample.weights)
    if max_steps is None:
        problem = dataclasses.replace(problem, max_steps=np.int32(default_max_steps(problem.plan, found.tally.n_rows)))
    is_a_small_share = found.sample.is_dense and 4 * n_sampled <= found.tally.n_rows
    longest = max(form.shapes[-1].shape[0] for form in forms)
    return problem.replanned(chunk_size=longest, sample_size=n_sampled if is_a_small_share else 0)


def _row_counter(model: Any, params: Tree) -> Callable[[Tree], int | None]:
    if has(model, "n_rows"):
        return model.n_rows

    @functools.cache
    def of_form(form: Form) -> int | None:
        data = form.filled([np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) for leaf in form.shapes])
        return take_in(model, params, data).problem.plan.n_rows

    return lambda data: of_form(Form.of(data))
