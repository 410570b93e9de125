"""What exactly is not finite at the start of a NONFINITE fit."""

import numpy as np
from jax import Array

from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.support.execution.control import xp
from likelihax.support.trees import replaced


def probe_start(problem: Problem) -> tuple[Array, ...]:
    """Each row's term and the penalty; and the entries whose first derivative, and whose second, is not finite."""
    objective, u = Objective.at(problem.with_whole_rows(), first_theta(problem))
    terms = replaced(objective.likelihood, summarised=False).terms(objective.inner(u))
    slopes = objective.gradient(u)[1]
    bends = xp.diagonal(objective.derivatives(u).information) if problem.plan.hessian else slopes
    return terms, objective.smooth_penalty(u), *(objective.entries_of(~xp.isfinite(part)) for part in (slopes, bends))


def diagnosis(problem: Problem, terms: np.ndarray, penalty: np.ndarray, *steep: np.ndarray) -> str:
    """Empty if the start is sound."""
    if (rows := np.flatnonzero(~np.isfinite(terms))).size:
        others = f" (and in {rows.size - 1:,} more)" * (rows.size > 1)
        where = "The log-likelihood" if problem.rows.count is None else f"The term of row {rows[0]}"
        return (
            f"{where} is {'NaN' if np.isnan(terms[rows[0]]) else terms[rows[0]]}{others}. Check that row's values, "
            "and start where every row is possible: inside the constraints, and near the scale of the data."
        )
    if not np.isfinite(penalty):
        return f"The log-likelihood is finite, but the penalty is {penalty}. Start where it is finite too."
    for derivative, entries in zip(("gradient", "second derivative"), steep, strict=True):
        if entries.any():
            names = [problem.naming.layout.names[entry] for entry in np.flatnonzero(entries)[:8]]
            return (
                f"The log-likelihood is finite, but its {derivative} is NaN or infinite for {', '.join(names)}. Start "
                "away from where sqrt, a power or a norm meets 0, and give the branch that jnp.where discards a safe "
                "input too: its derivative counts."
            )
    return ""
