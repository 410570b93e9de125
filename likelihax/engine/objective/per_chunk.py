"""What `Likelihood` adds up over its chunks. The chunk is None where the statistics stand in for the rows."""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.data.rows import Chunk
from likelihax.engine.objective import derived
from likelihax.engine.objective.differentiation import Derivatives, second_derivatives, value_and_gradient
from likelihax.support.execution.control import each, xp
from likelihax.support.execution.kernels import jax_kernel
from likelihax.support.execution.tracing import call
from likelihax.support.inputs.sparse import sparse_parts
from likelihax.support.numerics.linalg import total_of

if TYPE_CHECKING:
    from likelihax.engine.objective.likelihood import Likelihood


def _each_row(likelihood: "Likelihood", chunk: Chunk, inner: Array) -> Array:
    terms = call(likelihood.model, "__call__", likelihood.transform.layout.unravel(inner), chunk.data)
    return xp.atleast_1d(terms).astype(inner.dtype)


def _weighted(likelihood: "Likelihood", chunk: Chunk | None, inner: Array) -> Array:
    if chunk is None:
        params, statistics = likelihood.transform.layout.unravel(inner), likelihood.prepared.totals.statistics
        return call(likelihood.model, "total", params, statistics)[None]
    terms = _each_row(likelihood, chunk, inner)
    return terms if chunk.kept is None else chunk.weights * xp.where(chunk.kept, terms, 0)


def value_of(likelihood: "Likelihood", chunk: Chunk | None, inner: Array) -> Array:
    return total_of(_weighted(likelihood, chunk, inner))


def terms_of(likelihood: "Likelihood", chunk: Chunk | None, inner: Array) -> Array:
    terms, size = _weighted(likelihood, chunk, inner), likelihood.rows.chunk_size
    if chunk is None or size is None:
        return terms
    depth = likelihood.n_terms // size
    own = xp.arange(depth)[:, None] == chunk.number % depth
    return xp.where(own, xp.pad(terms, (0, size - len(terms))), 0).ravel()


@jax_kernel
def gradient_of(likelihood: "Likelihood", chunk: Chunk | None, u: Array) -> tuple[Array, Array]:
    return value_and_gradient(lambda v: value_of(likelihood, chunk, likelihood.inner(v)), likelihood.differentiation)(u)


@jax_kernel
def derivatives_of(likelihood: "Likelihood", chunk: Chunk | None, u: Array, directions: Array | None) -> Derivatives:
    if not likelihood.hooks.derivatives or directions is not None or chunk is None or sparse_parts(chunk.data):
        return second_derivatives(
            functools.partial(gradient_of, likelihood, chunk), u, directions, likelihood.columns_at_once
        )
    inner, transform = likelihood.inner(u), likelihood.transform
    gradient, information = call(likelihood.model, "derivatives", transform.layout.unravel(inner), *chunk[:2])
    # The hook's are over the parameters, so the chain rule is left to apply.
    if transform.is_entrywise and not transform.is_identity:
        ones = jnp.ones_like(u)
        slopes, bends = jax.jvp(lambda v: jax.jvp(likelihood.inner, (v,), (ones,))[1], (u,), (ones,))
        gradient, information = gradient * slopes, information * slopes * slopes[:, None] - jnp.diag(gradient * bends)
    elif not transform.is_identity:
        jacobian, bending = jax.jacfwd(likelihood.inner)(u), jax.hessian(lambda v: gradient @ likelihood.inner(v))(u)
        gradient, information = gradient @ jacobian, jacobian.T @ information @ jacobian - bending
    return Derivatives(value_of(likelihood, chunk, inner), gradient, information)


def derived_derivatives(
    likelihood: "Likelihood", chunk: Chunk | None, u: Array, directions: Array | None, with_value: bool = True
) -> Derivatives:
    inner = likelihood.inner(u)
    value, over_theta = derived.of_likelihood(likelihood, chunk, inner, directions)
    if value is None:
        value = value_of(likelihood, chunk, inner) if with_value else xp.full((), np.nan, u.dtype)
    return Derivatives(value, *derived.pulled_back(likelihood, u, directions, over_theta))


def expansion_of(likelihood: "Likelihood", chunk: Chunk, u: Array, directions: Array | None) -> Derivatives:
    params, values = likelihood.transform.layout.unravel(likelihood.inner(u)), []

    def over_theta(along: Array) -> tuple[Array, Array]:
        value, gradient, products = likelihood.model.expansion(params, *chunk[:2], along)
        values.append(value)
        return gradient, products

    gradient, products = derived.pulled_back(likelihood, u, directions, over_theta)
    return Derivatives(values[0], gradient, products if directions is not None else (products + products.T) / 2)


def derived_scores(likelihood: "Likelihood", chunk: Chunk, u: Array) -> Array:
    transform = likelihood.transform
    scores = likelihood.model.row_scores(transform.layout.unravel(likelihood.inner(u)), chunk.data)
    return xp.where(chunk.weights[:, None] != 0, scores @ transform.jacobian(u, likelihood.anchor), 0)


@jax_kernel
def scores_of(likelihood: "Likelihood", chunk: Chunk, u: Array) -> Array:
    def terms(v: Array) -> Array:
        return _each_row(likelihood, chunk, likelihood.inner(v))

    if likelihood.differentiation.forward:
        scores = each(jax.linearize(terms, u)[1], jnp.eye(len(u), dtype=u.dtype), likelihood.columns_at_once).T
    else:
        pull, rows = jax.vjp(terms, u)[1], jnp.arange(len(chunk.weights))
        scores = each(lambda row: pull((rows == row).astype(u.dtype))[0], rows)
    return jnp.where(chunk.weights[:, None] != 0, scores, 0)


def answer_of(likelihood: "Likelihood", chunk: Chunk, u: Array, *, hook: str) -> Array:
    layout = likelihood.transform.layout
    return layout.ravel(getattr(likelihood.model, hook)(layout.unravel(likelihood.inner(u)), *chunk[:2]))


def objections_of(likelihood: "Likelihood", chunk: Chunk, u: Array, *, hook: str) -> Array:
    return (~answer_of(likelihood, chunk, u, hook=hook) & xp.any(chunk.weights != 0)).astype(np.int32)
