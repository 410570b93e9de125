"""Find which latent variables meet in the user's function, without being told.

A product with the Hessian is linear in its vector, and NaN spreads along every path of that linear program, whatever
the numbers are. So no entry is lost because a parameter starts at 0, or a curvature underflows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from likelihax.engine.data import members
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.run.programs import Call, executable
from likelihax.engine.setup.fingerprint import Fingerprint
from likelihax.linalg.band import Band
from likelihax.linalg.ordering import MOST_NUMBERS, band_of, colouring, graph_of
from likelihax.linalg.pattern import BUCKETS_AT_ONCE, find_pattern
from likelihax.support.execution.control import off_host
from likelihax.support.execution.platforms import is_on_cpu
from likelihax.support.trees import Tree, is_array, is_key, is_traced, node, static, trace

# How far from the start the points lie at which branches are tried.
_SCALES = (0, 0.01, 1, 100)
# For fewer variables, XLA's optimisations take longer than all the products.
_MOST_COMPILED_CHEAPLY = 2**10


@node
class Structure:
    """The sparsity of the Hessian in the latent variables, and how to compute its entries."""

    band: Band
    colours: Any
    sources: Any  # each entry's place in the products with the colours
    blocks: Any  # for each variable, the number of the independent block that it is in
    witness: Any  # a random vector, to test the pattern with
    n_colours: int = static()
    n_blocks: int = static()


def find_structure(joint: Callable[[Tree, Array], Array], inputs: Tree, start: Any, layout: Layout) -> Structure:
    """The structure of the Hessian of `joint(inputs, u)` in the flat u. The inputs may be traced, or `Batched`."""
    closed = trace(lambda given: joint(*given), (members.member_shapes(inputs), start))[0]
    arrays = [leaf for leaf in jax.tree.leaves(inputs) if is_array(members.unmarked(leaf))]
    random, size, fingerprint = np.random.default_rng(0), layout.size, Fingerprint()
    fingerprint.add(closed.jaxpr)
    with off_host(), jax.core.eval_context():
        points = [_points(leaf, random) for leaf in (*closed.consts, *arrays)]
        near = np.array([scale * random.standard_normal(size) for scale in _SCALES], start.dtype)
        points.append(near if is_traced(start) else near + np.asarray(start))
        rows, columns, indices_vary = _pattern_at(closed.jaxpr, fingerprint, points, 0)
        if indices_vary and not all(
            map(np.array_equal, (rows, columns), _pattern_at(closed.jaxpr, fingerprint, points, -1))
        ):
            rows, columns = _every_pair(size)
    band = band_of(size, rows, columns, [leaf.positions.ravel() for leaf in layout.leaves])
    colours, sources = colouring(band)
    n_blocks, blocks = scipy.sparse.csgraph.connected_components(graph_of(size, rows, columns))
    witness = (random.choice([-1, 1], size) * random.uniform(1, 2, size)).astype(start.dtype)
    return Structure(band, colours, sources, blocks, witness, int(colours.max()) + 1, int(n_blocks))


def _every_pair(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of a dense pattern, for when the true one cannot be known."""
    if 2 * size**2 > MOST_NUMBERS:
        raise ValueError(
            f"Which of these {size:,} latent variables meet depends on indices that are traced, or that differ between "
            "the fits of a batch, and they are too many to take every pair. Let the likelihood close over those "
            "indices as NumPy arrays, or share them between the fits."
        )
    return np.tril_indices(size, -1)


def _points(leaf: Any, random: np.random.Generator) -> Any:
    """An input's value at each trial point, or once for all: some members of a batch, or made up for a tracer."""
    array, count = members.unmarked(leaf), len(_SCALES)
    is_batched = isinstance(leaf, members.Batched)
    if not is_traced(array):
        array = array if isinstance(array, jax.Array) else np.asarray(array)
        return array[np.linspace(0, len(array) - 1, count).astype(int)] if is_batched else array[None]
    shape = count, *array.shape[is_batched:]
    if is_key(array):
        return jax.random.split(jax.random.key(0), shape)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return (2 * random.standard_normal(shape)).astype(array.dtype)
    return np.broadcast_to((np.arange(count) > 1).reshape(-1, *[1] * len(shape[1:])), shape).astype(array.dtype)


def _pattern_at(program: Any, fingerprint: Fingerprint, points: list[Any], chosen: int) -> tuple[Any, Any, bool]:
    """The rows and columns, with the indices of the `chosen` point; and whether another point has other indices."""
    size, points = points[-1].shape[1], jax.device_put(points)
    call_with = functools.partial(Call, _reach, fingerprint, program, points, np.int32(chosen))
    nowhere = call_with(np.full(size, -1, np.int32))
    run = executable(nowhere, is_on_cpu() and size <= _MOST_COMPILED_CHEAPLY, is_kernel=True)
    return *find_pattern(lambda buckets: np.asarray(run(call_with(buckets))[0]), size), bool(run(nowhere)[1])


def _reach(program: Any, points: list[Array], chosen: Array, buckets: Array) -> tuple[Array, Array]:
    """For each variable, a bit for each bucket whose NaN reaches it; and whether the points' indices differ."""

    def linearised(number: Array) -> Any:
        *others, u = (point[number if len(point) > 1 else 0] for point in points)
        constants, arguments = others[: len(program.constvars)], others[len(program.constvars) :]
        return jax.linearize(jax.grad(lambda u: jax.core.eval_jaxpr(program, constants, *arguments, u)[0]), u)[1]

    at_points, dtype = jax.lax.map(linearised, jnp.arange(len(_SCALES))), points[-1].dtype
    kinds = {leaf.dtype.kind for leaf in jax.tree.leaves(at_points)}

    def structural(branch: Array, values: Array) -> Array:
        """Ones for the numbers. A condition that changes from point to point takes one side, and then the other."""
        if values.dtype == bool:
            return jnp.where(jnp.any(values != values[0]), branch, values[0])
        return values[chosen] if values.dtype.kind in "iu" else jnp.ones_like(values[0])

    def add_bucket(turn: Array, bits: Array) -> Array:
        branch, bucket = jnp.divmod(turn, BUCKETS_AT_ONCE)
        product = jax.tree.map(functools.partial(structural, branch > 0), at_points)
        reached = jnp.isnan(product(jnp.where(buckets == bucket, np.nan, 0).astype(dtype)))
        return bits | reached.astype(np.uint32) << bucket.astype(np.uint32)

    changes = [jnp.any(leaf != leaf[0]) for leaf in jax.tree.leaves(at_points) if leaf.dtype.kind in "iu"]
    bits = jax.lax.fori_loop(0, BUCKETS_AT_ONCE * (1 + ("b" in kinds)), add_bucket, jnp.zeros(len(buckets), np.uint32))
    return bits, jnp.any(jnp.array(changes, bool))
