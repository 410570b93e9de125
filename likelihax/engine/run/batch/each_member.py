"""A function of each member of a batch, by the batch's route."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from likelihax.engine.data import members
from likelihax.engine.data.devices import device_of, on_device
from likelihax.engine.data.problem import Problem
from likelihax.engine.run import route
from likelihax.engine.run.batch.blocks import choose_widths, map_members
from likelihax.engine.run.batch.portions import run_in_portions
from likelihax.engine.run.dispatch import compiled, hosted, is_eager
from likelihax.support.trees import Tree, map_arrays


def run_each(
    function: Callable[..., Tree],
    marked: Problem,
    batched: Tree,
    shared: Tree,
    pending: np.ndarray | None = None,
    is_careful: bool = True,
) -> Tree:
    """`function(problem, batched, shared)` for each member of an examined batch, stacked. `batched` has its axis.

    Of a concrete batch, `pending` chooses the members. If `is_careful`, the function takes their second pass.
    """
    problem, count = members.unmarked(marked), members.batch_size_of(marked)
    if is_eager(problem) and route.choose(marked, count).control is not route.Control.PROGRAM:
        return jax.device_put(
            on_members(function, marked, batched, shared, pending, is_careful=is_careful), device_of(problem)
        )
    width = choose_widths(members.member_shapes(marked), None, count).first
    found = compiled(map_members, problem, batched, shared, of=function, axes=members.axes_of(marked), width=width)
    return found if pending is None else jax.tree.map(lambda leaf: np.asarray(leaf)[pending], found)


def on_members(
    function: Callable[..., Tree],
    marked: Problem,
    batched: Tree = None,
    shared: Tree = None,
    pending: np.ndarray | None = None,
    batch_size: int | None = None,
    repeats: int = 1,
    pauses: bool = True,
    advance: Callable[[int], Any] = lambda _: None,
    is_careful: bool = True,
) -> Tree:
    """`run_each` of a concrete batch on one device, with results in NumPy. `advance` hears of the members done."""
    count, is_careful = members.batch_size_of(marked), is_careful and pending is not None
    with on_device(device := device_of(members.unmarked(marked))):
        widths = choose_widths(members.member_shapes(marked), batch_size, count)
        chosen = np.arange(count) if pending is None else pending
        inputs = marked, map_arrays(members.Batched, batched), shared
        its_route = route.choose(marked, len(chosen), repeats, is_careful, batch_size is not None)
        if its_route.control is route.Control.PORTIONS:
            # Tracing under `vmap` would cost a cheap program more than it saves.
            width = 1 if its_route.cheaply else widths.second if is_careful else widths.first
            return run_in_portions(function, inputs, chosen, width, its_route.cheaply, pauses, advance)
        results = []
        for position in chosen:
            results.append(hosted(function, its_route, device, *members.take(inputs, position)))
            advance(1)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)
