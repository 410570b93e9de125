"""Run the members of a concrete batch from the host, in portions of one shape, so that only the results grow.

A block that `pauses` stops once most of its members are done. The slow ones are gathered, and resume together.
"""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from likelihax.engine.data import members
from likelihax.engine.data.devices import device_of
from likelihax.engine.data.problem import Problem
from likelihax.engine.run.batch.blocks import in_blocks
from likelihax.engine.run.programs import Call, executable, remembered
from likelihax.support.execution.buffers import aligned_empty
from likelihax.support.execution.control import current_trace, holding
from likelihax.support.execution.cores import count_cores, workers
from likelihax.support.execution.pausing import PAUSE, Bookmark, FoundSearch, Pause
from likelihax.support.numerics.linalg import LONGEST_SHORT_SUM
from likelihax.support.trees import Tree, split_arrays, trace

# Blocks handed to a thread at a time: enough to hide the cost of a call, few enough to keep the threads level.
_BLOCKS_PER_PORTION = 16
# A block stops when this share of its members is left, so each round has at most that share of the last one's.
_SHARE_LEFT = 1 / 4


def run_in_portions(
    function: Callable[..., Tree],
    inputs: tuple[Problem, Tree, Tree],
    chosen: np.ndarray,
    width: int,
    cheaply: bool,
    pauses: bool,
    advance: Callable[[int], Any],
) -> Tree:
    """`function(*inputs)` of the `chosen` members, stacked in NumPy. They advance in blocks of `width`.

    XLA runs a loop of small operations on one core, so each core gets a thread. On a GPU, one uploads as another waits.
    """
    problem, axes, device = inputs[0], members.axes_of(inputs), device_of(members.unmarked(inputs))
    on_cpu, fingerprint = problem.plan.platform == "cpu", problem.fingerprint
    inputs = jax.tree.map(functools.partial(_ready, device=device), inputs)
    n_threads, n_members = count_cores() if on_cpu else 2, members.batch_size_of(inputs)
    # The shape follows from the whole batch, so that another number of pending members compiles nothing.
    most_blocks = n_members if cheaply else _BLOCKS_PER_PORTION if on_cpu else 1
    width = min(width, n_members)
    size = width * min(most_blocks, math.ceil(n_members / (n_threads * width)))
    unstarted = None  # the bookmarks with which a portion begins, if it can pause
    if pauses and width > 1 and len(chosen) > size:
        probe = Call(_blank_bookmark, fingerprint, members.member_shapes(inputs), of=function, size=size)
        unstarted = remembered(probe, lambda: probe.on(probe.arrays))

    def call_for(places: np.ndarray, bookmarks: Bookmark | None, fewest: int) -> Call:
        padding = np.resize(np.arange(len(places)), size)
        portion = members.unmarked(members.take(inputs, chosen[places][padding]))
        arrays, rebuild = split_arrays((portion, bookmarks, np.int32(len(places)), np.int32(fewest)))
        placed = rebuild(arrays if device is None else jax.device_put(arrays, device))
        return Call(_run_portion, fingerprint, *placed, of=function, axes=axes, width=width)

    has_short_sums = on_cpu and (problem.rows.count or 1) <= LONGEST_SHORT_SUM
    leading = np.arange(min(size, len(chosen)))  # A whole portion is a view, where a padded one is a copy.
    program = executable(call_for(leading, unstarted, 0), cheaply, has_short_sums=has_short_sums)

    def run(places: np.ndarray, part: np.ndarray, paused: Bookmark | None, fewest: int) -> Tree:
        bookmarks = unstarted if paused is None else jax.tree.map(lambda leaf: leaf[np.resize(part, size)], paused)
        outputs = program(call_for(places, bookmarks, fewest))
        return places, *jax.tree.map(lambda leaf: np.asarray(leaf)[: len(places)], outputs)

    results, waiting, paused = None, np.arange(len(chosen)), None
    with workers(n_threads) as pool:
        while count := len(waiting):
            fewest = int(width * _SHARE_LEFT) if count > size else 0
            step = min(size, width * math.ceil(count / (n_threads * width)))
            parts = np.split(np.arange(count), range(step, count, step))
            running = collections.deque(pool.submit(run, waiting[part], part, paused, fewest) for part in parts)
            slow = []
            while running:
                places, found, bookmarks = running.popleft().result()
                if results is None:
                    results = jax.tree.map(lambda x: aligned_empty((len(chosen), *x.shape[1:]), x.dtype), found)
                members.put(results, places, found)
                stays = np.zeros(len(places), bool) if bookmarks is None else bookmarks.is_paused
                slow.append(jax.tree.map(lambda leaf: leaf[stays], (places, bookmarks)))
                advance(int(np.sum(~stays)))
            waiting, paused = jax.tree.map(lambda *leaves: np.concatenate(leaves), *slow)
    return results


def _ready(leaf: Any, device: Any) -> Any:
    """The leaf, put on the device once if the members share it."""
    return jax.device_put(leaf, device) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _blank_bookmark(inputs: tuple[Tree, ...], *, of: Callable[..., Tree], size: int) -> Bookmark | None:
    """The bookmarks of a portion that has not begun; None if the function has no search that can pause."""

    def until_the_search(inputs: tuple[Tree, ...]) -> Tree:
        with holding(PAUSE, Pause(current_trace(), None, 0)):
            return of(*inputs)

    try:
        trace(until_the_search, inputs)
    except FoundSearch as found:
        return jax.tree.map(lambda leaf: np.zeros((size, *leaf.shape), leaf.dtype), found.args[0])
    return None


def _run_portion(
    inputs: tuple[Tree, ...],
    bookmarks: Bookmark | None,
    count: Any,
    fewest: Any,
    *,
    of: Callable[..., Tree],
    axes: tuple[bool, ...],
    width: int,
) -> tuple[Tree, Bookmark | None]:
    """The results of the first `count` members, which mean nothing where the new bookmark is paused."""
    stacked, member = members.split(inputs, axes)

    def of_member(slices: list[Any], bookmark: Bookmark | None) -> tuple[Tree, Bookmark | None]:
        if bookmark is None:
            return of(*member(slices)), None
        with holding(PAUSE, Pause(current_trace(), bookmark, fewest)) as pause:
            return of(*member(slices)), pause.reached

    return in_blocks(of_member, (stacked, bookmarks), width, count)
