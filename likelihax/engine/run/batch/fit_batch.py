"""Fit many models in one call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from likelihax.engine.data import members
from likelihax.engine.data.devices import is_local, mesh_of
from likelihax.engine.data.problem import Problem
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit, labelled
from likelihax.engine.run.batch.blocks import (
    choose_widths,
    fit_differentiably,
    fit_in_turn,
    is_quicker_in_turn,
    take_pass,
)
from likelihax.engine.run.batch.threads import any_pending, run_in_portions
from likelihax.engine.run.dispatch import Effort, compiled, hosted, is_eager
from likelihax.engine.run.fit import require_options_of_fit, warn_unless_converged, why_nonfinite
from likelihax.engine.run.programs import Call
from likelihax.engine.setup import validation
from likelihax.engine.setup.arguments import take_in
from likelihax.engine.setup.user_code import examined
from likelihax.engine.status import Status
from likelihax.support.trees import Tree, is_array, is_traced


def fit_batch(
    loglik: Loglik,
    params: Tree,
    data: Any,
    *,
    over: str | Sequence[str] = "data",
    batch_size: int | None = None,
    progress: bool | str = "auto",
    **options: Any,
) -> Fit:
    """`fit` for each entry along the first axis of the arrays that `over` names. The others are shared, not copied.

    Each member has its own verdict, and bad values in one make that member NONFINITE. One warning covers the batch.

    Args:
        over: "data" (every leaf, and `weights` if given), a path such as "data[1]", "params", "weights", "penalty"
            (an array of strengths), or a tuple of these, zipped.
        batch_size: How many fits advance together. The default suits the device; lower it to save memory.
        progress: Whether to show a progress bar; "auto" does on long work in a terminal or a notebook.
        **options: As for `fit`.

    >>> x, responses = [0, 0, 0, 0, 1, 1, 1, 1], [[0, 0, 0, 1, 0, 1, 1, 1], [0, 0, 1, 1, 0, 1, 1, 1]]
    >>> result = lhx.fit_batch(lhx.Logistic(), None, (x, responses), over="data[1]")
    >>> result.params.coef.tolist(), result.converged.tolist()
    ([[2.1972], [1.0986]], [True, True])
    """
    require_options_of_fit("fit_batch", options)
    problem = take_in(loglik, params, data, over=over or (), **options)
    if not members.is_batched(problem.start):
        validation.check_start(problem)
    if not members.is_batched((problem.model, problem.start, problem.rows)):
        validation.check_data(problem)
    result = run_batch(problem, batch_size, progress)
    if not is_traced(result):
        warn_unless_converged(result, _why_nonfinite(problem, result))
    return result


def run_batch(marked: Problem, batch_size: int | None = None, progress: bool | str = "auto", repeats: int = 1) -> Fit:
    """`repeats` is how many batches of this shape the caller will run."""
    marked = examined(marked, members.member_shapes(marked))
    member, problem = members.member_shapes(marked), members.unmarked(marked)
    leaves = jax.tree.leaves(marked)
    axes = tuple(isinstance(leaf, members.Batched) for leaf in leaves if is_array(members.unmarked(leaf)))
    widths = choose_widths(member, batch_size, members.batch_size_of(marked))
    if not is_eager(problem):
        return labelled(member, compiled(fit_differentiably, problem, axes=axes, widths=widths))
    if (
        mesh_of(problem) is None
        and batch_size is None
        and is_quicker_in_turn(member, members.batch_size_of(marked), repeats)
    ):
        with Effort(Call(fit_in_turn, problem.fingerprint, problem)) as effort:
            if effort.is_new:
                return labelled(member, hosted(functools.partial(fit_in_turn, axes=axes), effort, True, problem))
    if mesh_of(problem) is None:
        return labelled(member, run_in_portions(problem, axes, widths, progress))
    outcome, result = compiled(take_pass, problem, None, axes=axes, widths=widths)
    if any_pending(outcome):
        _, result = compiled(take_pass, problem, outcome, axes=axes, widths=widths)
    return labelled(member, result)


def _why_nonfinite(marked: Problem, result: Fit) -> str:
    """What `fit` would have said of the first NONFINITE member."""
    broken = np.flatnonzero(np.asarray(result.status) == Status.NONFINITE)
    if not broken.size or not is_local(members.unmarked(marked)):
        return ""
    member = jax.tree.map(
        lambda leaf: np.asarray(leaf.array)[broken[0]] if isinstance(leaf, members.Batched) else leaf, marked
    )
    try:
        validation.check_weight_values(member.rows.weights)
        validation.check_start(member)
        validation.check_data(member)
    except ValueError as error:
        return f"\nIn fit {broken[0]}: {error}"
    why = why_nonfinite(examined(member))
    return why and f"\nIn fit {broken[0]}: {why}"
