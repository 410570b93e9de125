"""Fit many models in one call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from likelihax.engine.data import members
from likelihax.engine.data.devices import device_of, is_local, is_remote
from likelihax.engine.data.problem import Problem
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.assembly import labelled
from likelihax.engine.results.fit import Fit
from likelihax.engine.run import route
from likelihax.engine.run.batch.blocks import choose_widths, fit_whole
from likelihax.engine.run.batch.each_member import on_members
from likelihax.engine.run.dispatch import compiled, is_eager
from likelihax.engine.run.fit import first_fit, require_options_of_fit, second_fit, warn_unless_converged
from likelihax.engine.run.post_mortem import NEGATED, may_be_negated, post_mortem
from likelihax.engine.setup import validation
from likelihax.engine.setup.arguments import make_problem
from likelihax.engine.setup.user_code import examined
from likelihax.engine.status import PENDING, FitWarning, Status
from likelihax.support.display.group_labels import GroupLabels, called
from likelihax.support.display.progress import progress_bar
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
    options |= {"over": over, "batch_size": batch_size, "progress": progress}
    result, why = fit_members(None, loglik, params, data, **options)
    warn_unless_converged(result, why)
    return result


def fit_members(
    groups: GroupLabels | None, loglik: Loglik, params: Tree, data: Any, /, *, over: Any = "data", **options: Any
) -> tuple[Fit, str]:
    """The result of `fit_batch`, without its warning; and for that, what more is known of its failures."""
    batch_size, progress = options.pop("batch_size", None), options.pop("progress", "auto")
    require_options_of_fit("fit_batch", options)
    problem = make_problem(loglik, params, data, over=over or (), **options)
    if not members.is_batched(problem.start):
        validation.check_start(problem)
    if not members.is_batched((problem.model, problem.start, problem.rows)) and not is_remote(problem.rows):
        validation.check_data(problem)
    run = functools.partial(run_batch, batch_size=batch_size, progress=progress)
    result = problem.model.choose(problem, run) if problem.plan.hooks.choose else run(problem)
    if is_traced(result) or not is_local(members.unmarked(problem)):
        return result, ""
    why = _why_nonfinite(problem, result, groups)
    suspects = np.flatnonzero(may_be_negated(problem, result))
    if 2 * len(suspects) > len(result) and post_mortem(members.take(problem, suspects[0]), result[suspects[0]]):
        if not np.asarray(result.converged).all():
            return result, f"{why}\n{NEGATED}"
        warn(f"The fits end on their bounds. {NEGATED}", FitWarning)
    return result, why


def run_batch(marked: Problem, batch_size: int | None = None, progress: bool | str = "auto", repeats: int = 1) -> Fit:
    """The `Fit` of a marked batch. `repeats` is how many batches of this shape the caller will run."""
    marked = examined(marked, members.member_shapes(marked)) if marked.fingerprint is None else marked
    member, problem, count = members.member_shapes(marked), members.unmarked(marked), members.batch_size_of(marked)
    if not is_eager(problem) or route.choose(marked, count).control is route.Control.PROGRAM:
        widths = choose_widths(member, batch_size, count)
        whole = functools.partial(compiled, fit_whole, problem, axes=members.axes_of(marked), widths=widths)
        result = whole(is_careful=not is_eager(problem))
        return labelled(member, whole() if is_eager(problem) and _pending(result).size else result)
    with progress_bar(count, progress) as advance:
        options: Any = {"repeats": repeats, "pauses": route.pauses(member.plan), "advance": advance}
        result = on_members(first_fit, marked, batch_size=batch_size, **options)
    if (pending := _pending(result)).size:
        judged = on_members(second_fit, marked, result, pending=pending, batch_size=batch_size, pauses=False)
        members.put(result, pending, judged)
    return labelled(member, jax.device_put(result, device_of(problem)))


def _pending(result: Fit) -> np.ndarray:
    return np.flatnonzero(np.asarray(result.status) == PENDING)


def _why_nonfinite(marked: Problem, result: Fit, groups: GroupLabels | None) -> str:
    """What `fit` would have said of the first NONFINITE member."""
    broken = np.flatnonzero(np.asarray(result.status) == Status.NONFINITE)
    if not broken.size:
        return ""
    member = members.take(marked, broken[0])
    try:
        validation.check_weight_values(member.rows.weights)
        validation.check_start(member)
        validation.check_data(member)
    except ValueError as error:
        return f"\nIn fit {called(groups, broken[0])}: {error}"
    why = post_mortem(examined(member), result[broken[0]])
    return why and f"\nIn fit {called(groups, broken[0])}: {why}"
