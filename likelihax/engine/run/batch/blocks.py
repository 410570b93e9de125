"""The compiled program of a batch: the first pass on blocks of members, then the second on the pending ones alone."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.data.devices import by_device
from likelihax.engine.data.problem import Problem
from likelihax.engine.pipeline.implicit import with_derivatives, without_derivatives
from likelihax.engine.pipeline.passes import first_pass, may_need_second_pass, second_pass, solve
from likelihax.engine.results.assembly import unlabelled_fit
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.dispatch import suits_numpy
from likelihax.engine.setup.limits import FEW_NUMBERS, memory_of, require_memory
from likelihax.engine.status import PENDING
from likelihax.engine.verdict.outcome import Outcome
from likelihax.support.execution.control import each, xp
from likelihax.support.inputs.settings import whole_number
from likelihax.support.trees import Tree, arrays_of, is_array, split_arrays


class Widths(NamedTuple):
    """How many members advance together under `vmap`, in each pass."""

    first: int
    second: int


def choose_widths(member: Problem, asked: int | None, n_fits: int) -> Widths:
    """A CPU wants a block that stays in its cache, and a few members to fill the vector lanes. A GPU wants them all."""
    plan, size = member.plan, member.layout.size
    data = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(member.rows.data) if is_array(leaf))
    hessian = size * (member.rows.working_length + 2 * size) if plan.hessian else 0
    working_bytes = 4 * member.rows.dtype.itemsize * (data + hessian + 8 * size)
    result_bytes = member.rows.dtype.itemsize * (3 * size + plan.stderr * size**2 + 8)
    require_memory(3 * n_fits * result_bytes, f"The results of {n_fits:,} fits", "Fit the batch in parts.")
    if plan.platform == "cpu":
        widths = Widths(int(np.clip(2**23 // working_bytes, 1, 32)), 1)
    else:  # Two portions are on the device at once, and the estimate is rough.
        widest = max(1, memory_of() // 4 // working_bytes)
        widths = Widths(widest, min(max(1, widest // 8), 1024))
    if not plan.differentiation.takes_batches:
        widths = Widths(1, 1)
    if asked is None:
        return widths
    asked = min(whole_number("batch_size", asked, 1), n_fits)
    if asked > widths.first:
        require_memory(asked * working_bytes / 4, f"batch_size={asked:,}", "Lower it, or leave it out.")
    return Widths(asked, min(widths.second, asked))


def _members(problem: Problem, axes: tuple[bool, ...]) -> tuple[list[Array], Callable[[list[Array]], Problem]]:
    """The arrays with a batch axis, and a function from one member's slices of them to its problem."""
    arrays, rebuild = split_arrays(problem)

    def member(slices: list[Array]) -> Problem:
        supply = iter(slices)
        return rebuild([next(supply) if batched else array for array, batched in zip(arrays, axes, strict=True)])

    return [array for array, batched in zip(arrays, axes, strict=True) if batched], member


def _across(function: Callable[..., Tree], width: int) -> Callable[..., Tree]:
    """`vmap`, except that a lone member keeps its loops and branches real."""
    if width > 1:
        return jax.vmap(function)
    return lambda *trees: jax.tree.map(lambda leaf: leaf[None], function(*jax.tree.map(lambda leaf: leaf[0], trees)))


def _first_passes(problem: Problem, axes: tuple[bool, ...], widths: Widths) -> Outcome:
    stacked, member = _members(problem, axes)
    count = len(stacked[0])
    n_blocks = math.ceil(count / widths.first)
    width = math.ceil(count / n_blocks)

    def run_block(start: Array) -> Outcome:
        slices = [jax.lax.dynamic_slice_in_dim(array, start, width) for array in stacked]
        return _across(lambda slices: first_pass(member(slices)), width)(slices)

    # The last block overlaps the one before it, so that all have one shape and nothing is padded or copied.
    blocks = jax.lax.map(run_block, np.minimum(width * np.arange(n_blocks), count - width))
    if not (overlap := n_blocks * width - count):
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), blocks)
    return jax.tree.map(lambda leaf: jnp.concatenate([jax.lax.collapse(leaf[:-1], 0, 2), leaf[-1, overlap:]]), blocks)


def _second_passes(problem: Problem, outcome: Outcome, axes: tuple[bool, ...], widths: Widths) -> Outcome:
    stacked, member = _members(problem, axes)
    pending, count = outcome.status == PENDING, len(outcome.status)
    queue, n_pending, group = jnp.flatnonzero(pending, size=count), jnp.sum(pending), min(widths.second, count)

    def run_group(number: Array, outcome: Outcome) -> Outcome:
        chosen = queue[jnp.minimum(number * group + jnp.arange(group), n_pending - 1)]
        taken = jax.tree.map(lambda leaf: leaf[chosen], (stacked, outcome))
        judged = _across(lambda slices, first: second_pass(member(slices), first), group)(*taken)
        return jax.tree.map(lambda leaf, new: leaf.at[chosen].set(new), outcome, judged)

    return jax.lax.fori_loop(0, -(-n_pending // group), run_group, outcome)


def _fits(problem: Problem, outcome: Outcome, axes: tuple[bool, ...]) -> Fit:
    stacked, member = _members(problem, axes)
    return jax.vmap(lambda slices, outcome: unlabelled_fit(member(slices), outcome))(stacked, outcome)


def take_pass(
    problem: Problem, first: Outcome | None, *, axes: tuple[bool, ...], widths: Widths
) -> tuple[Outcome, Fit]:
    """The first pass, or given its outcome the second, with the batched `Fit`.

    `axes` says which of the problem's arrays have a batch axis.
    """

    def run(problem: Problem, first: Outcome | None) -> tuple[Outcome, Fit]:
        outcome = (
            _first_passes(problem, axes, widths) if first is None else _second_passes(problem, first, axes, widths)
        )
        return outcome, _fits(problem, outcome, axes)

    return _shared_out(run, problem, first, axes)


def is_quicker_in_turn(member: Problem, n_fits: int, repeats: int) -> bool:
    """Whether NumPy is through with so few small fits before their program would have compiled."""
    if member.plan.wide or member.rows.chunk_size:
        return suits_numpy(member)
    if member.plan.hooks.most_in_turn:
        return suits_numpy(member) and n_fits * repeats <= member.plan.hooks.most_in_turn
    n_numbers = n_fits * repeats * sum(array.size for array in arrays_of(member.rows.data))
    n_fits *= (member.plan.starts or 1) * (8 if member.plan.hooks.hidden else 1)
    return suits_numpy(member) and n_fits <= 32 and n_fits * repeats <= 200 and n_numbers <= 4 * FEW_NUMBERS


def fit_in_turn(problem: Problem, *, axes: tuple[bool, ...]) -> Fit:
    """For the host."""
    stacked, member = _members(problem, axes)
    return each(lambda slices: unlabelled_fit(member(slices), solve(member(slices))), stacked)


def finish_in_turn(problem: Problem, first: Outcome, result: Fit, *, axes: tuple[bool, ...]) -> Fit:
    """The second pass on the host."""
    (stacked, member), pending = _members(problem, axes), np.flatnonzero(first.status == PENDING)
    taken = jax.tree.map(lambda leaf: leaf[pending], (stacked, first))
    judged = each(lambda own: unlabelled_fit(member(own[0]), second_pass(member(own[0]), own[1])), taken)
    return jax.tree.map(lambda leaf, new: xp.put(leaf, pending, new), result, judged)


def map_members(
    problem: Problem, own: Tree, shared: Tree, *, of: Callable[..., Tree], axes: tuple[bool, ...], width: int
) -> Tree:
    """A function `of` each member's problem, its part of `own`, and `shared`."""
    stacked, member = _members(problem, axes)
    count = len(stacked[0])
    # A width that left a remainder would have the function compiled twice.
    width = next(size for size in range(min(width, count), 0, -1) if count % size == 0)
    return each(lambda pair: of(member(pair[0]), pair[1], shared), (stacked, own), width if width > 1 else None)


def fit_differentiably(problem: Problem, *, axes: tuple[bool, ...], widths: Widths) -> Fit:
    """Both passes in one program, for a batch that is traced."""

    def both_passes(problem: Problem) -> Outcome:
        outcome = _first_passes(problem, axes, widths)
        return _second_passes(problem, outcome, axes, widths) if may_need_second_pass(problem) else outcome

    def run(problem: Problem, _: None) -> Fit:
        stacked, member = _members(problem, axes)
        solved = stacked, without_derivatives(both_passes, problem, refuses=not problem.plan.differentiation.twice)
        outcome = jax.lax.map(lambda pair: with_derivatives(member(pair[0]), pair[1]), solved, batch_size=widths.first)
        return _fits(problem, outcome, axes)

    return _shared_out(run, problem, None, axes)


def _shared_out(run: Callable[..., Tree], problem: Problem, first: Outcome | None, axes: tuple[bool, ...]) -> Tree:
    """`run(problem, first)`. On a mesh, each device takes its own members, and waits for no other."""
    arrays, rebuild = split_arrays((problem, first))
    return by_device(lambda arrays: run(*rebuild(arrays)), arrays, axes + (True,) * (len(arrays) - len(axes)))
