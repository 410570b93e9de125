"""A batch in traced code: blocks of members that advance together, and both passes as one program."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.data import members
from likelihax.engine.data.devices import by_device
from likelihax.engine.data.problem import Problem
from likelihax.engine.pipeline.implicit import with_derivatives, without_derivatives
from likelihax.engine.pipeline.passes import first_pass, may_need_second_pass, second_pass
from likelihax.engine.results.assembly import unlabelled_fit
from likelihax.engine.results.fit import Fit
from likelihax.engine.setup.limits import device_memory, require_memory
from likelihax.engine.status import PENDING
from likelihax.engine.verdict.outcome import Outcome
from likelihax.support.execution.control import each
from likelihax.support.inputs.settings import whole_number
from likelihax.support.trees import Tree, is_array, split_arrays

# Every thread of a large GPU has a member at this width, and a wider block would only wait longer for its slowest.
_WIDEST_ON_A_GPU, _WIDEST_CAREFUL_ON_A_GPU = 2**16, 1024
# A CPU's block should stay in its cache, and a few members fill the vector lanes.
_BYTES_IN_CACHE, _WIDEST_ON_A_CPU = 2**23, 32


class Widths(NamedTuple):
    """How many members advance together under `vmap`, in each pass."""

    first: int
    second: int


def choose_widths(member: Problem, asked: int | None, n_fits: int) -> Widths:
    """The widths of the blocks. A CPU wants one that stays in its cache, and a GPU wants all the members."""
    plan, size = member.plan, member.layout.size
    n_in_data = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(member.rows.data) if is_array(leaf))
    n_for_hessian = size * (member.rows.working_length + 2 * size) if plan.hessian else 0
    working_bytes = 4 * member.rows.dtype.itemsize * (n_in_data + n_for_hessian + 8 * size)
    result_bytes = member.rows.dtype.itemsize * (3 * size + plan.stderr * size**2 + 8)
    require_memory(3 * n_fits * result_bytes, f"The results of {n_fits:,} fits", "Fit the batch in parts.")
    if plan.platform == "cpu":
        widths = Widths(int(np.clip(_BYTES_IN_CACHE // working_bytes, 1, _WIDEST_ON_A_CPU)), 1)
    else:  # Two portions are on the device at once, and the estimate is rough.
        widest = int(np.clip(device_memory() // 4 // working_bytes, 1, _WIDEST_ON_A_GPU))
        widths = Widths(widest, min(max(1, widest // 8), _WIDEST_CAREFUL_ON_A_GPU))
    if not plan.differentiation.takes_batches:
        widths = Widths(1, 1)
    if asked is None:
        return widths
    asked = min(whole_number("batch_size", asked, 1), n_fits)
    if asked > widths.first:
        require_memory(asked * working_bytes / 4, f"batch_size={asked:,}", "Lower it, or leave it out.")
    return Widths(asked, min(widths.second, asked))


def in_blocks(function: Callable[..., Tree], stacked: tuple[Tree, ...], width: int, count: Any = None) -> Tree:
    """`function(*member)` for each member along the first axis, or for the first `count`, up to `width` at a time."""
    total = len(jax.tree.leaves(stacked)[0])
    width = math.ceil(total / math.ceil(total / width))

    @jax.jit  # It is traced once, for its shapes and for the loop.
    def run_block(start: Array) -> Tree:
        block = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, width), stacked)
        if width > 1:
            return jax.vmap(function)(*block)
        # Outside `vmap`, a lone member keeps its loops and branches real.
        return jax.tree.map(lambda leaf: leaf[None], function(*jax.tree.map(lambda leaf: leaf[0], block)))

    def add_block(number: Array, results: Tree) -> Tree:
        # The last block overlaps the one before it, so that all have one shape and nothing is padded.
        start = jnp.minimum(number * width, total - width).astype(np.int32)
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(put, results, run_block(start))

    shapes = run_block.eval_shape(np.int32(0))
    empty = jax.tree.map(lambda leaf: jnp.zeros((total, *leaf.shape[1:]), leaf.dtype), shapes)
    return jax.lax.fori_loop(0, -(-(total if count is None else count) // width), add_block, empty)


def _second_passes(problem: Problem, outcome: Outcome, axes: tuple[bool, ...], width: int) -> Outcome:
    """The batch's outcome, after a second pass for each pending member."""
    stacked, member = members.split(problem, axes)
    pending, count = outcome.status == PENDING, len(outcome.status)
    queue = jnp.flatnonzero(pending, size=count, fill_value=count)

    def judge(position: Array) -> Outcome:
        chosen = jnp.where(position < count, position, queue[0])  # A block is filled up with the first of them.
        slices, first = jax.tree.map(lambda leaf: leaf[chosen], (stacked, outcome))
        return second_pass(member(slices), first)

    judged = in_blocks(judge, (queue,), width, jnp.sum(pending))
    return jax.tree.map(lambda leaf, new: leaf.at[queue].set(new, mode="drop"), outcome, judged)


def map_members(
    problem: Problem, batched: Tree, shared: Tree, *, of: Callable[..., Tree], axes: tuple[bool, ...], width: int
) -> Tree:
    """`of(member, its part of batched, shared)` for each member, stacked. This loop has derivatives."""
    stacked, member = members.split(problem, axes)
    count = len(stacked[0])
    # A width that left a remainder would have the function compiled twice.
    width = next(size for size in range(min(width, count), 0, -1) if count % size == 0)
    return each(lambda pair: of(member(pair[0]), pair[1], shared), (stacked, batched), width if width > 1 else None)


def fit_whole(problem: Problem, *, axes: tuple[bool, ...], widths: Widths, is_careful: bool = True) -> Fit:
    """The `Fit` of a traced or sharded batch. `axes` says which of the problem's arrays have the batch axis.

    Unless it `is_careful`, members that need the second pass are left pending.
    """

    def both_passes(problem: Problem) -> Outcome:
        stacked, member = members.split(problem, axes)
        outcome = in_blocks(lambda slices: first_pass(member(slices)), (stacked,), widths.first)
        needs_second = is_careful and may_need_second_pass(problem)
        return _second_passes(problem, outcome, axes, widths.second) if needs_second else outcome

    def run(arrays: list[Array]) -> Fit:
        problem = rebuild(arrays)
        stacked, member = members.split(problem, axes)
        solved = stacked, without_derivatives(both_passes, problem, refuses=not problem.plan.differentiation.twice)
        outcome = jax.lax.map(lambda pair: with_derivatives(member(pair[0]), pair[1]), solved, batch_size=widths.first)
        return jax.vmap(lambda slices, outcome: unlabelled_fit(member(slices), outcome))(stacked, outcome)

    arrays, rebuild = split_arrays(problem)
    return by_device(run, arrays, axes)
