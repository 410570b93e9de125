"""Fit many models in one call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from likelihax.engine.data import members
from likelihax.engine.data.devices import is_local, mesh_of
from likelihax.engine.data.problem import Problem
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.assembly import labelled
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.batch.blocks import (
    choose_widths,
    fit_differentiably,
    fit_in_turn,
    is_quicker_in_turn,
    map_members,
    take_pass,
)
from likelihax.engine.run.batch.threads import any_pending, run_in_portions
from likelihax.engine.run.dispatch import Effort, compiled, hosted, is_eager, stays_in_numpy
from likelihax.engine.run.fit import require_options_of_fit, warn_unless_converged
from likelihax.engine.run.post_mortem import NEGATED, may_be_negated, post_mortem
from likelihax.engine.run.programs import Call
from likelihax.engine.setup import validation
from likelihax.engine.setup.arguments import take_in
from likelihax.engine.setup.user_code import examined
from likelihax.engine.status import FitWarning, Status
from likelihax.support.display.group_labels import GroupLabels, called
from likelihax.support.trees import Tree, is_traced
from likelihax.support.warning import warn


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
    result, why = fit_members(
        None, loglik, params, data, over=over, batch_size=batch_size, progress=progress, **options
    )
    warn_unless_converged(result, why)
    return result


def fit_members(
    groups: GroupLabels | None,
    /,
    loglik: Loglik,
    params: Tree,
    data: Any,
    *,
    over: str | Sequence[str] = "data",
    batch_size: int | None = None,
    progress: bool | str = "auto",
    **options: Any,
) -> tuple[Fit, str]:
    """`fit_batch` without its warning; and for that, what more is known of its failures."""
    require_options_of_fit("fit_batch", options)
    problem = take_in(loglik, params, data, over=over or (), **options)
    if not members.is_batched(problem.start):
        validation.check_start(problem)
    if not members.is_batched((problem.model, problem.start, problem.rows)):
        validation.check_data(problem)
    result = run_batch(problem, batch_size, progress)
    if is_traced(result) or not is_local(members.unmarked(problem)):
        return result, ""
    why = _why_nonfinite(problem, result, groups)
    suspects = np.flatnonzero(may_be_negated(problem, result))
    if 2 * len(suspects) > len(result) and post_mortem(_member(problem, suspects[0]), result[suspects[0]]):
        if not np.asarray(result.converged).all():
            return result, f"{why}\n{NEGATED}"
        warn(f"The fits end on their bounds. {NEGATED}", FitWarning)
    return result, why


def run_batch(marked: Problem, batch_size: int | None = None, progress: bool | str = "auto", repeats: int = 1) -> Fit:
    """`repeats` is how many batches of this shape the caller will run."""
    marked = examined(marked, members.member_shapes(marked))
    member, problem, axes = members.member_shapes(marked), members.unmarked(marked), members.axes_of(marked)
    widths = choose_widths(member, batch_size, members.batch_size_of(marked))
    if not is_eager(problem):
        return labelled(member, compiled(fit_differentiably, problem, axes=axes, widths=widths))
    if batch_size is None and (result := _in_turn(fit_in_turn, marked, repeats, axes=axes)) is not None:
        return labelled(member, result)
    if mesh_of(problem) is None:
        return labelled(member, run_in_portions(problem, axes, widths, progress))
    outcome, result = compiled(take_pass, problem, None, axes=axes, widths=widths)
    if any_pending(outcome):
        _, result = compiled(take_pass, problem, outcome, axes=axes, widths=widths)
    return labelled(member, result)


def run_each(function: Callable[..., Tree], marked: Problem, own: Tree, shared: Tree) -> Tree:
    """`function(problem, own, shared)` for each member of an examined batch. `own` has a batch axis."""
    member, problem, count = members.member_shapes(marked), members.unmarked(marked), members.batch_size_of(marked)
    options: Any = {"of": function, "axes": members.axes_of(marked), "width": choose_widths(member, None, count).first}
    result = _in_turn(map_members, marked, 1, own, shared, **options) if is_eager(problem) else None
    return compiled(map_members, problem, own, shared, **options) if result is None else result


def _in_turn(function: Callable[..., Tree], marked: Problem, repeats: int, *trees: Tree, **options: Any) -> Tree:
    """`function` of a concrete batch in NumPy, or None where its program would be done sooner."""
    member, problem = members.member_shapes(marked), members.unmarked(marked)
    if mesh_of(problem) is None and is_quicker_in_turn(member, members.batch_size_of(marked), repeats):
        with Effort(Call(function, problem.fingerprint, problem, *trees, **options)) as effort:
            if effort.is_new or stays_in_numpy(member):
                return hosted(functools.partial(function, **options), effort, True, problem, *trees)
    return None


def _member(marked: Problem, index: int) -> Problem:
    return jax.tree.map(
        lambda leaf: np.asarray(leaf.array)[index] if isinstance(leaf, members.Batched) else leaf, marked
    )


def _why_nonfinite(marked: Problem, result: Fit, groups: GroupLabels | None) -> str:
    """What `fit` would have said of the first NONFINITE member."""
    broken = np.flatnonzero(np.asarray(result.status) == Status.NONFINITE)
    if not broken.size:
        return ""
    member = _member(marked, broken[0])
    try:
        validation.check_weight_values(member.rows.weights)
        validation.check_start(member)
        validation.check_data(member)
    except ValueError as error:
        return f"\nIn fit {called(groups, broken[0])}: {error}"
    why = post_mortem(examined(member), result[broken[0]])
    return why and f"\nIn fit {called(groups, broken[0])}: {why}"
