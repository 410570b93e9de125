"""What `Likelihood` adds up over its chunks. The chunk is None where the statistics stand in for the rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.data.parts import joined
from likelihax.engine.data.rows import Chunk
from likelihax.engine.objective import derived
from likelihax.engine.objective.differentiation import Derivatives, second_derivatives, value_and_gradient
from likelihax.engine.objective.model_on_rows import ModelOnRows
from likelihax.support.execution.control import each, is_wholly_in_numpy, xp
from likelihax.support.execution.kernels import jax_kernel
from likelihax.support.execution.tracing import call
from likelihax.support.numerics.linalg import total_of


def _each_row(likelihood: ModelOnRows, chunk: Chunk, inner: Array) -> Array:
    terms = call(likelihood.model, "__call__", likelihood.transform.layout.unravel(inner), chunk.data)
    return joined(terms).astype(inner.dtype)


def _weighted(likelihood: ModelOnRows, chunk: Chunk | None, inner: Array) -> Array:
    if chunk is None:
        params, statistics = likelihood.transform.layout.unravel(inner), likelihood.prepared.totals.statistics
        return call(likelihood.model, "total", params, statistics)[None]
    terms = _each_row(likelihood, chunk, inner)
    return terms if chunk.kept is None else chunk.weights * xp.where(chunk.kept, terms, 0)


def value_of(likelihood: ModelOnRows, chunk: Chunk | None, inner: Array) -> Array:
    """The chunk's weighted log-likelihood."""
    return total_of(_weighted(likelihood, chunk, inner))


def mode_of(likelihood: ModelOnRows, chunk: Chunk, inner: Array, start: Array) -> Array:
    return likelihood.model._search(likelihood.transform.layout.unravel(inner), chunk.data, start)


def rival_of(likelihood: ModelOnRows, chunk: Chunk, inner: Array) -> tuple[Array, Array, Array]:
    layout = likelihood.transform.layout
    value, params, is_promising = likelihood.model.rival(layout.unravel(inner), *chunk[:2])
    return value, layout.ravel(params), is_promising


def terms_of(likelihood: ModelOnRows, chunk: Chunk | None, inner: Array) -> Array:
    """The chunk's weighted terms, placed among `n_terms` partial sums. The chunks take turns between places."""
    terms, size = _weighted(likelihood, chunk, inner), likelihood.rows.chunk_size
    if chunk is None or size is None:
        return terms
    depth = likelihood.n_terms // size
    is_its_turn = xp.arange(depth)[:, None] == chunk.number % depth
    return xp.where(is_its_turn, xp.pad(terms, (0, size - len(terms))), 0).ravel()


@jax_kernel
def gradient_of(likelihood: ModelOnRows, chunk: Chunk | None, u: Array) -> tuple[Array, Array]:
    return value_and_gradient(lambda v: value_of(likelihood, chunk, likelihood.inner(v)), likelihood.differentiation)(u)


@jax_kernel
def derivatives_of(likelihood: ModelOnRows, chunk: Chunk | None, u: Array, directions: Array | None) -> Derivatives:
    both = functools.partial(gradient_of, likelihood, chunk)
    return second_derivatives(both, u, directions, likelihood.columns_at_once)


def derived_derivatives(
    likelihood: ModelOnRows, chunk: Chunk | None, u: Array, directions: Array | None, with_value: bool
) -> Derivatives:
    """The written-out derivatives. Unless `with_value`, the value is NaN wherever it would cost more."""
    found = derived.of_likelihood(likelihood, chunk, u, directions)
    if found.value is not None:
        return found
    value = value_of(likelihood, chunk, likelihood.inner(u)) if with_value else xp.full((), np.nan, u.dtype)
    return Derivatives(value, *found[1:])


def scores_of(likelihood: ModelOnRows, chunk: Chunk, u: Array) -> Array:
    """(n, p): each row's gradient over u; 0 for a row without weight."""
    if not (is_wholly_in_numpy() and likelihood.hooks.row_scores):
        return _automatic_scores(likelihood, chunk, u)
    transform = likelihood.transform
    scores = likelihood.model.row_scores(transform.layout.unravel(likelihood.inner(u)), chunk.data)
    return xp.where(chunk.weights[:, None] != 0, scores @ transform.jacobian(u, likelihood.anchor), 0)


@jax_kernel
def _automatic_scores(likelihood: ModelOnRows, chunk: Chunk, u: Array) -> Array:
    def terms(v: Array) -> Array:
        return _each_row(likelihood, chunk, likelihood.inner(v))

    if likelihood.differentiation.forward:
        scores = each(jax.linearize(terms, u)[1], jnp.eye(len(u), dtype=u.dtype), likelihood.columns_at_once).T
    else:
        pull, rows = jax.vjp(terms, u)[1], jnp.arange(len(chunk.weights))
        scores = each(lambda row: pull((rows == row).astype(u.dtype))[0], rows)
    return jnp.where(chunk.weights[:, None] != 0, scores, 0)


def answer_of(likelihood: ModelOnRows, chunk: Chunk, u: Array, *, hook: str) -> Array:
    layout = likelihood.transform.layout
    return layout.ravel(getattr(likelihood.model, hook)(layout.unravel(likelihood.inner(u)), *chunk[:2]))


def objections_of(likelihood: ModelOnRows, chunk: Chunk, u: Array, *, hook: str) -> Array:
    """1 for each entry that the hook's masks rule out in this chunk, if the chunk has any weight; else 0."""
    return (~answer_of(likelihood, chunk, u, hook=hook) & xp.any(chunk.weights != 0)).astype(np.int32)
