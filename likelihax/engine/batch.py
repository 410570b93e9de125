"""Fit many models in one call."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from likelihax.engine import checks, members
from likelihax.engine.blocks import choose_widths, fit_differentiably, take_pass
from likelihax.engine.compiler import Compiler
from likelihax.engine.fit import require_options_of_fit, warn_unless_converged
from likelihax.engine.intake import take_in
from likelihax.engine.placement import is_local, mesh_of
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import ColumnNames, Loglik
from likelihax.engine.result import Fit, assemble
from likelihax.engine.slabs import any_pending, run_in_slabs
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
    problem, columns = take_in(loglik, params, data, over=over or (), **options)
    if not members.is_batched(problem.start):
        checks.check_start(problem)
    if not members.is_batched((problem.model, problem.start, problem.data, problem.weights)):
        checks.check_data(problem, columns)
    result = run_batch(problem, batch_size, progress)
    if not is_traced(result):
        warn_unless_converged(result, _why_nonfinite(problem, result, columns))
    return result


def run_batch(marked: Problem, batch_size: int | None = None, progress: bool | str = "auto") -> Fit:
    member, problem = members.member_shapes(marked), members.unmarked(marked)
    leaves = jax.tree.leaves(marked)
    axes = tuple(isinstance(leaf, members.Batched) for leaf in leaves if is_array(members.unmarked(leaf)))
    widths = choose_widths(member, batch_size, members.batch_size_of(marked))
    compiler = Compiler.of(member)
    if not compiler.is_eager(problem):
        return assemble(member, compiler.run(fit_differentiably, problem, axes=axes, widths=widths))
    if mesh_of(problem) is None:
        return assemble(member, run_in_slabs(compiler, problem, axes, widths, progress))
    outcome, fields = compiler.run(take_pass, problem, None, axes=axes, widths=widths)
    if any_pending(outcome):
        _, fields = compiler.run(take_pass, problem, outcome, axes=axes, widths=widths)
    return assemble(member, fields)


def _why_nonfinite(marked: Problem, result: Fit, columns: ColumnNames) -> str:
    """What `fit` would have raised for the first NONFINITE member."""
    broken = np.flatnonzero(np.asarray(result.status) == Status.NONFINITE)
    if not broken.size or not is_local(members.unmarked(marked)):
        return ""
    member = jax.tree.map(
        lambda leaf: np.asarray(leaf.array)[broken[0]] if isinstance(leaf, members.Batched) else leaf, marked
    )
    try:
        checks.check_weight_values(member.weights)
        checks.check_start(member)
        checks.check_data(member, columns)
    except ValueError as error:
        return f"\nIn fit {broken[0]}: {error}"
    return ""
