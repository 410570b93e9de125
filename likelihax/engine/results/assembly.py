"""Make a `Fit` of an outcome, and one batch of several."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from likelihax.engine.data.problem import Problem
from likelihax.engine.parameters.penalties import Firth, Function, Lasso, Penalty
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.intervals import standard_errors
from likelihax.engine.results.labels import Labels
from likelihax.engine.verdict.outcome import Outcome
from likelihax.support.execution.control import xp
from likelihax.support.trees import Tree, replaced


def merged(parts: Sequence[tuple[np.ndarray, Tree]]) -> Tree:
    """One batch from its parts, each with its members' positions. What is static comes from the first."""
    if len(parts) == 1:
        return parts[0][1]
    order = np.argsort(np.concatenate([positions for positions, _ in parts]))

    def join(*leaves: Any) -> Any:
        if isinstance(leaves[0], Fit):
            template = next((part for part in leaves if part.cov is None), leaves[0])
            alike = (
                replaced(part, cov=None if template.cov is None else part.cov, _labels=template._labels)
                for part in leaves
            )
            return jax.tree.map(join, *alike)
        whole = np.concatenate(leaves)[order]
        return jax.device_put(whole) if isinstance(leaves[0], jax.Array) else whole

    return jax.tree.map(join, *(tree for _, tree in parts), is_leaf=lambda node: isinstance(node, Fit))


def unlabelled_fit(problem: Problem, outcome: Outcome) -> Fit:
    """The `Fit` of an outcome with only its arrays, so that no program depends on a name."""
    split = problem.layout.split
    stderr = xp.full_like(outcome.theta, np.nan) if outcome.cov is None else standard_errors(xp.diagonal(outcome.cov))
    n_free, n_absorbed = problem.transform.size - xp.maximum(outcome.n_aliased, 0), problem.n_absorbed
    return Fit(
        _params=split(outcome.theta),
        _stderr=split(stderr),
        _flagged=split(outcome.flagged),
        cov=outcome.cov,
        loglik=outcome.loglik,
        objective=outcome.objective,
        n_obs=outcome.n_obs,
        n_free=xp.asarray(n_free if n_absorbed is None else n_free + n_absorbed, np.int32),
        steps=outcome.steps,
        status=outcome.status,
        _penalised=outcome.penalised,
        _on_bound=outcome.on_bound,
        _penalty=tuple(penalty for penalty in problem.penalty if penalty.is_kept),
        _at_supremum=xp.asarray(outcome.n_aliased >= 0),
        _reachable=outcome.reachable,
        _pseudo=outcome.pseudo,
        _n_absorbed=n_absorbed,
        _group=None,
        _pearson=None,
        _freedom=None,
        _labels=None,  # type: ignore[arg-type]
    )


def labelled(problem: Problem, result: Fit) -> Fit:
    """The `Fit` with its `Labels`: the names, the method and the kind of standard error."""
    plan, rows = problem.plan, problem.rows
    kinds = set(map(type, problem.penalties_of(Penalty)))
    errors = (
        "lasso" if Lasso in kinds else "firth" if Firth in kinds else getattr(plan.hooks.errors, "name", "observed")
    )
    declared_independent = rows.independent and not plan.hooks.inputs.independent_rows
    labels = Labels(
        layout=problem.naming.layout,
        method=plan.method.name,
        errors=errors if plan.stderr else "none",
        chunk_size=(rows.chunk_size or rows.count) if declared_independent else None,
        had_function_penalty=any(isinstance(penalty, Function) for penalty in problem.penalty),
        remedies=plan.hooks.remedies,
        is_restricted=bool(plan.hooks.is_restricted),
        columns=problem.naming.columns,
    )
    return replaced(result, _labels=labels)
