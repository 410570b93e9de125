"""The rows of a fit, made ready for the model: whole, in chunks, on several devices or from a stream."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine import chunks
from likelihax.engine.feed import Chunk, Totals
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import has
from likelihax.support.tracing import call
from likelihax.support.trees import Tree, add

# Chunked terms are added into at least this many partial sums, whose differences show the rounding noise.
_PARTIAL_SUMS = 1024


class Part(NamedTuple):
    data: Tree  # prepared, centred, and with the removed rows replaced
    weights: Array
    kept: Array | None  # None if all are
    number: Any = 0


@dataclasses.dataclass(frozen=True)
class Rows:
    """Everything that the engine learns from the data is a `reduce` over their parts."""

    problem: Problem
    origin: Array | None
    whole: Part | None  # None if the rows come in chunks
    sample: Problem

    @classmethod
    def of(cls, problem: Problem, kept: Array | None = None) -> "Rows":
        """`kept` names rows to leave in place although their weight is 0."""
        sample, model = _sample_of(problem), problem.model
        weights = sample.row_weights()
        kept = weights != 0 if kept is None else kept
        data = sample.data_keeping(kept)
        origin = model.origin(data, weights) if problem.plan.centred else None
        rows = cls(problem, origin, None, sample)
        if problem.plan.chunk_size is not None:
            return rows
        return dataclasses.replace(rows, whole=rows.ready(data, weights, None if problem.weights is None else kept))

    def ready(self, data: Tree, weights: Array, kept: Array | None, number: Any = 0) -> Part:
        model = self.problem.model
        if has(model, "prepare"):
            data = model.prepare(data, weights)
        return Part(data if self.origin is None else model.centre(data, self.origin), weights, kept, number)

    def reduce(self, function: Callable[[Part], Tree], merge: Callable[[Tree, Tree], Tree] = add) -> Tree:
        """The merged results of `function` on each part. Merging with zeros must change nothing."""
        if self.whole is not None:
            return function(self.whole)

        def of_chunk(chunk: Chunk) -> Tree:
            return function(self.ready(chunk.data, chunk.weights, chunk.weights != 0, chunk.number))

        if self.problem.stream is not None:
            return self.problem.stream.reduce(of_chunk, merge)
        return chunks.reduce_chunks(self.problem, of_chunk, merge, self.sample.data)

    def all(self, test: Callable[[Part], Tree]) -> Tree:
        """Where masks hold in every part that has any weight."""
        if self.whole is not None:
            return test(self.whole)

        def failures(part: Part) -> Tree:
            return jax.tree.map(lambda holds: (~holds & jnp.any(part.weights != 0)).astype(jnp.int32), test(part))

        return jax.tree.map(lambda count: count == 0, self.reduce(failures))

    def terms(self, function: Callable[[Part], Array]) -> Array:
        """The terms of `function`; of chunks, partial sums of them, so that their number does not grow."""
        size, stream = self.problem.plan.chunk_size, self.problem.stream
        if size is None:
            return self.reduce(function)
        count = chunks.count_chunks(self.problem) if stream is None else stream.n_chunks
        depth = min(math.ceil(_PARTIAL_SUMS / size), count)

        def placed(part: Part) -> Array:
            terms = function(part)
            return jnp.where(
                jnp.arange(depth)[:, None] == part.number % depth, jnp.pad(terms, (0, size - len(terms))), 0
            )

        return self.reduce(placed).ravel()

    def total(self, function: Callable[[Array, Part], Array], at: Array) -> Array:
        """Σ function(at, part), whose gradient is found in the same pass and keeps nothing from any chunk."""
        if self.whole is not None:
            return function(at, self.whole)

        @jax.custom_jvp
        def total(at: Array) -> Array:
            return self.reduce(functools.partial(function, at))

        @total.defjvp
        def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
            value, gradient = self.reduce(functools.partial(jax.value_and_grad(function), *primals))
            return value, gradient @ tangents[0]

        return total(at)

    def totals(self) -> Totals:
        problem, model = self.problem, self.problem.model
        if problem.stream is not None:
            return problem.stream.totals
        weight = self.reduce(lambda part: jnp.sum(part.weights))
        n_obs, statistics = weight, None
        if has(model, "n_obs"):
            n_obs = self.reduce(lambda part: jnp.asarray(model.n_obs(part.data, part.weights), weight.dtype))
        if has(model, "statistics"):
            statistics = self.reduce(
                lambda part: call(model, "statistics", part.data, part.weights), lambda *both: model.merge(*both)
            )
        return Totals(weight, n_obs, statistics)

    def sampled(self, total_weight: Array) -> "Rows":
        """The subsample in place of all the rows, with weights that add up to theirs."""
        weights = self.sample.row_weights()
        sample = dataclasses.replace(self.sample, weights=weights * (total_weight / jnp.sum(weights)))
        plan = self.problem.plan
        size = min(plan.chunk_size or len(weights), len(weights) // plan.lanes)
        return dataclasses.replace(self, problem=sample.replanned(chunk_size=size, lanes=plan.lanes))


def _sample_of(problem: Problem) -> Problem:
    """The problem on rows that can be held at once. The data of a streamed problem are such rows already."""
    if problem.plan.chunk_size is None:
        return problem
    if problem.stream is not None:
        return problem.on_rows(problem.data, problem.weights, problem.plan.n_rows)
    data, weights = chunks.subsample(problem)
    return problem.on_rows(data, weights, len(weights))


def first_theta(problem: Problem, key: Any = None) -> Array:
    """The flat natural start. Of tall data, `init` sees a subsample."""
    if problem.start is not None:
        return problem.plan.layout.ravel(problem.start)
    sample = _sample_of(problem)
    weights = sample.row_weights()
    data = sample.data_keeping(weights != 0)
    params = problem.model.init(data, weights, key)
    if problem.plan.refined and problem.plan.chunk_size is None:  # It could make a row that it never saw impossible.
        params = problem.model.refine(params, data, weights)
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(params)]).astype(problem.plan.dtype)
