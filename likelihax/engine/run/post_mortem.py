"""Why a concrete fit failed, where a second look can say more than its status does."""

from typing import Any

import numpy as np

from likelihax.engine.data.devices import mesh_of
from likelihax.engine.data.problem import Problem
from likelihax.engine.pipeline.methods import METHODS
from likelihax.engine.pipeline.passes import solve
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.dispatch import controlled
from likelihax.engine.setup.user_code import examined
from likelihax.engine.status import Status
from likelihax.engine.verdict.diagnosis import diagnosis, probe_start
from likelihax.support.trees import Tree, node, replaced

NEGATED = (
    "loglik has a minimum, so it looks like a negative log-likelihood or a loss. A fit maximises: change its sign."
)


def post_mortem(problem: Problem, result: Fit) -> str:
    """A sentence on what is wrong with one fit; empty if nothing more is known."""
    if problem.rows.stream is not None or not problem.plan.method.iterative:
        return ""
    if np.asarray(result.status) == Status.NONFINITE and not mesh_of(problem.rows):
        return diagnosis(problem, *map(np.asarray, controlled(probe_start, problem)))
    return NEGATED if may_be_negated(problem, result) and not mesh_of(problem.rows) and _has_minimum(problem) else ""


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
        return -self.loglik(params, data)


def _has_minimum(problem: Problem) -> bool:
    tol = np.asarray(np.finfo(problem.rows.dtype).eps)
    negated = replaced(problem, model=_Negated(problem.model), penalty=(), optimizer=None, tol=tol)
    negated = negated.by(METHODS["newton"]).replanned(starts=None, stderr=False, batch_size=None)
    return bool(np.asarray(controlled(solve, examined(negated)).status) == Status.CONVERGED)
