"""Fit data that are larger than memory."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from likelihax.engine.data.problem import Problem
from likelihax.engine.data.rows import Stream, Totals
from likelihax.engine.hooks import Inputs
from likelihax.engine.parameters.penalties import Firth
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.fit import require_options_of_fit, run_fit, warn_unless_converged
from likelihax.engine.run.stream.reading import ChunkReader, HostRows
from likelihax.engine.run.stream.survey import Survey, survey
from likelihax.engine.setup import validation
from likelihax.engine.setup.arguments import make_problem
from likelihax.engine.setup.plan import default_max_steps
from likelihax.engine.setup.validation import require_separable
from likelihax.support.execution.tracing import Signature
from likelihax.support.trees import Tree, is_traced, replaced


def fit_stream(
    model: Loglik, params: Tree, chunks: Callable[[], Iterable[Any]], *, weights: Any = None, **options: Any
) -> Fit:
    """`fit` on the sum of the log-likelihoods of chunks that are read one at a time, with the same verdict and errors.

    A closed form takes one pass. Otherwise the first pass checks and counts the rows, and each step takes another.

    Args:
        model: A built-in model, or a function `loglik(params, data)` of one chunk.
        params: The start, or None for the model's own.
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
    require_separable(model, "fit_stream")
    require_options_of_fit("fit_stream", options)
    if not callable(chunks):
        raise ValueError(
            "chunks must be a function that returns the chunks anew for each pass, as in "
            f"lambda: pandas.read_csv(path, chunksize=100_000); got {type(chunks).__name__}."
        )
    if is_traced((model, params, weights, options)):
        raise ValueError("fit_stream reads its data as it runs, so it cannot be traced. Call it outside jit and grad.")
    if not Inputs.of(model).mergeable:
        raise ValueError("This model has statistics but no merge(one, other) to put those of chunks together. Add it.")

    def problem_on(rows: HostRows, extremes: Tree) -> Problem:
        given = None if weights is None else rows.weights
        problem = make_problem(
            model, params, rows.data, weights=given, extremes=extremes, columns=reader.columns, **options
        )
        validation.check_start(problem)
        if problem.penalties_of(Firth):
            raise ValueError(
                "firth() cannot be streamed. On this many rows it matters only under separation: use ridge."
            )
        return problem.replanned(centred=problem.plan.centred and not problem.plan.hooks.statistics)

    reader = ChunkReader(model, chunks, weights, _row_counter(model, params))
    surveyed = survey(reader, problem_on, options.get("chunk_size"))
    result = run_fit(replaced(_streamed(surveyed, options.get("max_steps")), fingerprint=None))
    warn_unless_converged(result)
    return result


def _streamed(surveyed: Survey, max_steps: int | None) -> Problem:
    """The problem on the survey's sample, with the whole stream attached to its rows."""
    problem, tally = surveyed.problem, surveyed.tally
    weight, n_obs = (np.asarray(total, problem.rows.dtype) for total in tally.totals[:2])
    rows = replaced(
        problem.rows,
        stream=Stream(surveyed.chunks, Totals(weight, n_obs, tally.totals.statistics), tally.n_rows),
        chunk_size=tally.longest,
        n_chunks=2 ** (tally.n_pieces.bit_length() - 1),  # rounded, so that most other streams compile nothing
        sample_size=len(surveyed.sample.weights) if surveyed.sample.is_dense else 0,
    )
    steps = np.int32(default_max_steps(problem.plan, tally.n_rows)) if max_steps is None else problem.max_steps
    return replaced(problem, rows=rows, max_steps=steps)


def _row_counter(model: Any, params: Tree) -> Callable[[Tree], int | None]:
    """A function from a chunk to its number of terms, which is None for a scalar log-likelihood."""
    if Inputs.of(model).n_rows:
        return model.n_rows

    @functools.cache
    def of_signature(signature: Signature) -> int | None:
        data = signature.filled(lambda shape, dtype: np.broadcast_to(np.zeros((), dtype), shape))
        return make_problem(model, params, data).rows.count

    return lambda data: of_signature(Signature.of(data))
