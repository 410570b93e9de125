"""Why a concrete fit failed, where a second look can say more than its status does."""

import operator
from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.engine.data.devices import mesh_of
from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.pipeline.methods import METHODS
from likelihax.engine.pipeline.passes import solve
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.dispatch import controlled
from likelihax.engine.setup.user_code import examined
from likelihax.engine.status import Status
from likelihax.support.execution.control import xp
from likelihax.support.trees import Tree, node, replaced

# Where there is no minimum, as when a variance collapses, the usual 1,000 steps take seconds to show it.
_MOST_STEPS = 150
_MOST_NAMES_SHOWN = 8
NEGATED = (
    "loglik has a minimum, so it looks like a negative log-likelihood or a loss. A fit maximises: change its sign."
)


def post_mortem(problem: Problem, result: Fit) -> str:
    """A sentence on what is wrong with one fit; empty if nothing more is known."""
    if problem.rows.stream is not None or not problem.plan.method.iterative or mesh_of(problem.rows):
        return ""
    if np.asarray(result.status) == Status.NONFINITE:
        return _why_not_finite(problem, *map(np.asarray, controlled(_probe_start, problem)))
    return NEGATED if may_be_negated(problem, result) and _has_minimum(problem) else ""


def _probe_start(problem: Problem) -> tuple[Array, ...]:
    """Each row's term and the penalty; and the entries whose first derivative, and whose second, is not finite."""
    objective, u = Objective.at(problem.with_whole_rows(), first_theta(problem))
    terms = replaced(objective.likelihood, summarised=False).terms(objective.inner(u))
    slopes = objective.gradient(u)[1]
    bends = xp.diagonal(objective.derivatives(u).information) if problem.plan.hessian else slopes
    return terms, objective.smooth_penalty(u), *(objective.entries_of(~xp.isfinite(part)) for part in (slopes, bends))


def _why_not_finite(problem: Problem, terms: np.ndarray, penalty: np.ndarray, *not_finite: np.ndarray) -> str:
    """A sentence on what `_probe_start` found; empty if the start is sound."""
    if (rows := np.flatnonzero(~np.isfinite(terms))).size:
        others = f" (and in {rows.size - 1:,} more)" * (rows.size > 1)
        where = "The log-likelihood" if problem.rows.count is None else f"The term of row {rows[0]}"
        where = problem.rows.parts.term_at(rows[0]) if problem.rows.parts else where
        return (
            f"{where} is {'NaN' if np.isnan(terms[rows[0]]) else terms[rows[0]]}{others}. Check that row's values, "
            "and start where every row is possible: inside the constraints, and near the scale of the data."
        )
    if not np.isfinite(penalty):
        return f"The log-likelihood is finite, but the penalty is {penalty}. Start where it is finite too."
    for derivative, entries in zip(("gradient", "second derivative"), not_finite, strict=True):
        if entries.any():
            names = [problem.naming.layout.names[entry] for entry in np.flatnonzero(entries)[:_MOST_NAMES_SHOWN]]
            return (
                f"The log-likelihood is finite, but its {derivative} is NaN or infinite for {', '.join(names)}. Start "
                "away from where sqrt, a power or a norm meets 0, and give the branch that jnp.where discards a safe "
                "input too: its derivative counts."
            )
    return ""


def may_be_negated(problem: Problem, result: Fit) -> np.ndarray:
    """For each fit: whether a plain function climbed above 0, and then on for ever or into a corner of its bounds.

    Separated data never reach 0, so they are spared the second fit.
    """
    status, plan = np.asarray(result.status), problem.plan
    if not (status.any() and plan.hessian and plan.hooks.is_plain_function):
        return np.zeros(status.shape, bool)
    is_cornered = np.all(np.asarray(result._flat(result._flagged)) | plan.transform.fixed, axis=-1)
    has_failed = (status >= Status.UNBOUNDED) & (status < Status.NONFINITE)
    return (np.asarray(result.loglik) > 0) & (has_failed | (is_cornered & (status == Status.AT_BOUND)))


@node
class _Negated:
    loglik: Any

    def __call__(self, params: Tree, data: Tree) -> Any:
        return jax.tree.map(operator.neg, self.loglik(params, data))


def _has_minimum(problem: Problem) -> bool:
    """Whether Newton's method converges on the negated function."""
    tol = np.asarray(np.finfo(problem.rows.dtype).eps)
    negated = replaced(problem, model=_Negated(problem.model), penalty=(), optimizer=None, tol=tol)
    negated = negated.with_method(METHODS["newton"]).replanned(starts=None, stderr=False, batch_size=None)
    negated = replaced(negated, max_steps=np.int32(_MOST_STEPS))
    return bool(np.asarray(controlled(solve, examined(negated)).status) == Status.CONVERGED)
