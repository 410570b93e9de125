"""The weighted sum of the user's terms, and its derivatives over the free coordinates u.

Everything that is learnt from the data is a `reduce` over chunks of rows. For the host each kind of reduction is one
kernel, which knows nothing of penalties or of the method, and so serves a fit, its profile and its robust errors alike.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.engine.data import chunks
from likelihax.engine.data.problem import Problem
from likelihax.engine.data.rows import Chunk, Rows, Totals
from likelihax.engine.objective import derived, per_chunk
from likelihax.engine.objective.differentiation import Derivatives
from likelihax.engine.objective.model_on_rows import ModelOnRows, Prepared
from likelihax.engine.parameters.transform import Transform
from likelihax.support.execution.control import is_on_host, is_wholly_in_numpy, xp
from likelihax.support.execution.kernels import jax_kernel, kernel, on_cores
from likelihax.support.execution.tracing import call
from likelihax.support.numerics.linalg import total_of
from likelihax.support.trees import Tree, node, replaced

# Hessian columns are computed together until they hold this many numbers for each intermediate of one row.
_ROW_TANGENTS = 2**23
# In NumPy, a chunk that stays in the cache is done sooner than Python can hand it over.
_CHUNKS_TOGETHER = 8
# Compiled, they are cut into this many parts whatever the cores, so that rounding does not depend on the machine.
_PARTS_ON_CORES, _FEWEST_ROWS_ON_CORES = 8, 2**16


@node
class Likelihood(ModelOnRows):
    """The summed log-likelihood and its derivatives, as reductions over the chunks."""

    @classmethod
    def of(cls, problem: Problem, kept: Array | None = None) -> "Likelihood":
        """The problem's likelihood, with no anchor yet. `kept` masks rows that stay although their weight is 0."""
        plan, rows = problem.plan, problem.rows
        if is_wholly_in_numpy() and rows.chunk_size:
            sample_size = rows.sample_size if plan.method.iterative else 1
            rows = rows.in_chunks(_CHUNKS_TOGETHER * rows.chunk_size, 1, sample_size)
        raw = cls(
            model=problem.model,
            rows=rows,
            prepared=Prepared(None, None, None, None),
            anchor=None,  # type: ignore[arg-type]
            transform=plan.transform,
            hooks=plan.hooks,
            differentiation=plan.differentiation,
            summarised=plan.hooks.sufficient and plan.method.on_statistics,
            columns_at_once=max(1, _ROW_TANGENTS // rows.working_length),
            platform=plan.platform,
            is_sparse=plan.is_sparse,
        )
        prepared = _prepare(raw, kept, centred=plan.centred)
        weight, n_obs, statistics = prepared.totals if rows.stream is None else rows.stream.totals
        prepared = prepared._replace(totals=Totals(xp.asarray(weight), xp.asarray(n_obs), statistics))
        is_read = rows.chunk_size is not None and rows.stream is None
        return replaced(raw, rows=rows if is_read else replaced(rows, data=None, weights=None), prepared=prepared)

    def sampled(self, total_weight: Array) -> "Likelihood":
        """The likelihood of the subsample, with weights that add up to those of all the rows."""
        sample, rows = self.prepared.sample, self.rows
        assert sample is not None and rows.chunk_size
        weights = _shares(sample) * total_weight
        return replaced(self, rows=replaced(sample, weights=weights).in_chunks(rows.chunk_size, rows.n_shards))

    def on_chunk(self, chunk: Chunk) -> "Likelihood":
        """The likelihood of this chunk alone, which keeps the totals of all the rows."""
        rows = self.rows.with_data(None, None, len(chunk.weights))
        return replaced(self, rows=rows, prepared=self.prepared._replace(whole=self._ready(chunk), sample=None))

    # The parameters

    def shift(self, theta: Array, sign: int) -> Array:
        """The inner parameters from natural ones (sign 1), or the reverse (−1)."""
        origin = self.prepared.origin
        if origin is None:
            return theta
        return _shift(self.model, theta, origin, xp.asarray(sign, theta.dtype), on=self.transform)

    def natural(self, u: Array) -> Array:
        return self.shift(self.inner(u), -1)

    def free(self, theta: Array) -> Array:
        return self.transform.to_free(self.shift(theta, 1), self.anchor)

    def jacobian(self, u: Array) -> Array:
        """dθ/du: the Jacobian of `natural`."""
        if not self.is_curved:
            return xp.eye(len(u), dtype=u.dtype)
        if is_on_host() and (self.prepared.origin is None or is_wholly_in_numpy()):
            jacobian = self.transform.jacobian(u, self.anchor)
            return jacobian if self.prepared.origin is None else derived.shift_matrix(self, -1).T @ jacobian
        return _jacobian(self, u, of=Likelihood.natural)

    def moves(self, u: Array, axes: Array) -> Array:
        """`jacobian(u) @ axes`, without the matrix. The rows must not be centred."""
        if is_on_host():
            return derived.inner_jacobian(self, u) @ axes
        return jax.vmap(lambda axis: jax.jvp(self.inner, (u,), (axis,))[1], 1, 1)(axes)

    def inverse_jacobian(self, theta: Array) -> Array:
        """du/dθ: the Jacobian of `free`."""
        if not self.is_curved:
            return xp.eye(len(theta), dtype=theta.dtype)
        if is_wholly_in_numpy() and self.transform.is_entrywise:
            slopes = xp.diagonal(self.transform.jacobian(self.free(theta), self.anchor))
            return derived.shift_matrix(self, 1).T / slopes[:, None]
        return _jacobian(self, theta, of=Likelihood.free)

    @property
    def is_curved(self) -> bool:
        """Whether the coordinates differ from the natural parameters."""
        return not self.transform.is_identity or self.prepared.origin is not None

    # The sum and its derivatives

    def searched(self, inner: Array, start: Array | None = None) -> "Likelihood":
        """With the latent variables at their mode for this point, and so good for this point alone.

        On the host the search is thus one kernel, which the value and every derivative share.
        """
        if not self.hooks.inputs.searches or self.model._mode is not None:
            return self
        mode = self.reduce(per_chunk.mode_of, inner, self.model._start if start is None else start)
        return replaced(self, model=replaced(self.model, _mode=mode))

    def _searched_at(self, u: Array) -> "Likelihood":
        return self.searched(self.inner(u)) if self.hooks.inputs.searches else self

    def value(self, inner: Array) -> Array:
        """The summed log-likelihood at these inner parameters, which may lie on a bound."""
        return self._sum(per_chunk.value_of, inner) if self.prepared.whole is None else total_of(self.terms(inner))

    def with_rival(self, inner: Array) -> tuple[Array, Array, Array]:
        """`value`, and what the hook `rival` says of this point. The rows must be whole."""
        return self.reduce(per_chunk.rival_of, inner)

    def terms(self, inner: Array) -> Array:
        """`n_terms` numbers that add up to `value`: of chunks, partial sums, so that their number does not grow."""
        return self.searched(inner)._sum(per_chunk.terms_of, inner)

    def gradient(self, u: Array, with_value: bool = True) -> tuple[Array, Array]:
        """The sum and its gradient. Unless `with_value`, the sum is NaN wherever it would cost anything."""
        if derived.are_written_out(self, no_directions := xp.zeros((0, len(u)), u.dtype)):
            return self._sum(per_chunk.derived_derivatives, u, no_directions, with_value)[:2]
        return self._searched_at(u)._sum(per_chunk.gradient_of, u)

    def derivatives(self, u: Array, directions: Array | None = None, with_value: bool = True) -> Derivatives:
        """The sum, its gradient, and the information or its product with each row of `directions`."""
        if is_wholly_in_numpy() and self.hooks.sufficient and not self.summarised:
            # A method that checks the statistics takes its gradient from the rows. Their curvature only steers it.
            return Derivatives(
                *self.gradient(u), replaced(self, summarised=True).derivatives(u, directions).information
            )
        here = self._searched_at(u)
        if derived.are_written_out(self, directions):  # Compiled, one kernel serves with the value and without.
            return here._sum(per_chunk.derived_derivatives, u, directions, with_value or not is_wholly_in_numpy())
        return here._sum(per_chunk.derivatives_of, u, directions)

    def scores(self, u: Array) -> Array:
        """(n, p): the gradient of each row's log-likelihood; 0 for a removed row. The rows must be whole."""
        return self.reduce(per_chunk.scores_of, u)

    def ask(self, hook: str, u: Array) -> Array:
        """The answer of a hook that returns a tree like the parameters, flat and added over the chunks."""
        return self.reduce(per_chunk.answer_of, u, hook=hook)

    def everywhere(self, hook: str, u: Array) -> Array:
        """The masks that a hook returns, flat: True where they hold in every chunk that has any weight."""
        return (self.reduce(per_chunk.objections_of, u, hook=hook) == 0).reshape(-1, self.transform.layout.size)

    def first_stride(self, decrement: Array) -> Array:
        return _first_stride(self.model, decrement)

    def _sum(self, function: Callable[..., Tree], *arguments: Tree) -> Tree:
        if self.summarised:
            return _of_chunk(self, None, arguments, function=function)
        return self.reduce(function, *arguments)

    def reduce(self, function: Callable[..., Tree], *arguments: Tree, merge: Any = None, **options: Any) -> Tree:
        """`function(self, chunk, *arguments, **options)` for each chunk, added or merged by `merge(model, a, b)`."""
        results: Iterable[Tree]
        if (stream := self.rows.stream) is not None:
            results = (_of_chunk(self, rows, arguments, function=function, **options) for rows in stream.read())
        elif self.shares_cores:
            spans = itertools.pairwise(np.linspace(0, self.rows.n_chunks, _PARTS_ON_CORES + 1).astype(np.int32))
            results = on_cores(_over_rows, spans, self, arguments, function=function, merge=merge, **options)
        else:
            return _over_rows(None, self, arguments, function=function, merge=merge, **options)
        combine = functools.partial(kernel(merge), self.model) if merge else functools.partial(jax.tree.map, xp.add)
        return functools.reduce(combine, results)

    @property
    def shares_cores(self) -> bool:
        """Whether the host hands parts of the chunks to a thread each, compiled."""
        rows = self.rows
        is_tall = rows.n_shards == 1 and rows.n_chunks >= _PARTS_ON_CORES and (rows.count or 0) >= _FEWEST_ROWS_ON_CORES
        return self.platform == "cpu" and is_tall and is_on_host() and not is_wholly_in_numpy()

    def _ready(self, chunk: Chunk) -> Chunk:
        data = self.model.prepare(chunk.data, chunk.weights) if self.hooks.prepare else chunk.data
        origin = self.prepared.origin
        return chunk._replace(data=data if origin is None else self.model.centre(data, origin))


@functools.partial(kernel, stays_on_device=True)
def _prepare(raw: Likelihood, kept: Array | None, *, centred: bool) -> Prepared:
    """The subsample, the origin, the totals and, unless they come in chunks, the rows in the model's form."""
    sample = chunks.subsample(raw.rows)
    chunk = sample.as_chunk(kept)
    prepared = Prepared(None, sample, raw.model.origin(chunk.data, chunk.weights) if centred else None, None)
    if is_on_host() and centred and raw.rows.chunk_size and raw.model.is_near_zero(chunk.data, prepared.origin):
        prepared = prepared._replace(origin=None)  # Centring would copy every chunk in every pass, to no purpose.
    if raw.rows.chunk_size is None:
        prepared = prepared._replace(whole=replaced(raw, prepared=prepared)._ready(chunk), sample=None)
    if raw.rows.stream is not None:
        return prepared
    reduce, hooks = replaced(raw, prepared=prepared).reduce, raw.hooks
    n_obs = weight = xp.sum(raw.rows.row_weights()) if is_on_host() else reduce(lambda _, chunk: xp.sum(chunk.weights))
    if hooks.n_obs:
        n_obs = reduce(lambda _, chunk: xp.asarray(raw.model.n_obs(*chunk[:2]), weight.dtype))
    if (parts := raw.rows.parts) is not None:
        n_obs = reduce(lambda _, chunk: xp.sum(chunk.weights * parts.are_rows))
    statistics = None
    if hooks.statistics:
        statistics = reduce(
            lambda _, chunk: call(raw.model, "statistics", *chunk[:2]), merge=lambda model, *both: model.merge(*both)
        )
    return prepared._replace(totals=Totals(weight, n_obs, statistics))


@kernel
def _over_rows(
    span: Any, likelihood: Likelihood, arguments: tuple[Tree, ...], *, function: Any, merge: Any, **options: Any
) -> Tree:
    whole, sample = likelihood.prepared[:2]
    if sample is None:
        return function(likelihood, whole, *arguments, **options)
    of_chunk = functools.partial(_of_chunk, likelihood, arguments=arguments, function=function, **options)
    merged = merge and functools.partial(merge, likelihood.model)
    return chunks.reduce_chunks(likelihood.rows, of_chunk, merged, sample.data, span)


@kernel
def _of_chunk(
    likelihood: Likelihood, chunk: Any, arguments: tuple[Tree, ...], *, function: Any, **options: Any
) -> Tree:
    return function(likelihood, chunk and likelihood._ready(chunk), *arguments, **options)


@kernel
def _shares(rows: Rows) -> Array:
    return rows.row_weights() / xp.sum(rows.row_weights())


@kernel
def _shift(model: Any, theta: Array, origin: Array, sign: Array, *, on: Transform) -> Array:
    return on.layout.ravel(model.shift(on.layout.unravel(theta), sign * origin))


@kernel
def _first_stride(model: Any, decrement: Array) -> Array:
    return xp.asarray(model.first_stride(decrement), decrement.dtype)


@jax_kernel
def _jacobian(likelihood: Likelihood, at: Array, *, of: Callable[[Likelihood, Array], Array]) -> Array:
    return jax.jacfwd(of, 1)(likelihood, at)
