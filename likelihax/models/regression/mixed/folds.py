"""Report a Cholesky factor that was fitted without bounds.

The signs of its columns mean nothing, so the likelihood is symmetric about 0, and a variance of 0 is an ordinary
maximum. After the fit the diagonal is made positive, and such a maximum is reported as a bound.
"""

import numpy as np
from jax import Array

from likelihax.engine.objective.objective import Objective
from likelihax.engine.parameters.transform import Transform
from likelihax.engine.status import Status
from likelihax.engine.verdict.outcome import Outcome
from likelihax.support.execution.control import each, update_if, xp
from likelihax.support.numerics.linalg import epsilon


def restated(objective: Objective, u: Array, verdict: Outcome) -> tuple[Array, Outcome]:
    """u and the verdict, with each column's diagonal entry positive, and entries as good as 0 put on their bound."""
    theta, cov, vanished = _unfolded(objective.transform, verdict.theta, verdict.cov, verdict.status)
    # Along a flat axis the errors are so large that any estimate is within them of 0, so the likelihood must say.
    is_doubtful = (verdict.status == Status.SINGULAR) & xp.any(vanished)
    vanished = update_if(is_doubtful, lambda entries: entries & _costs_nothing(objective, u, entries), vanished)
    theta = xp.where(vanished, np.zeros((), theta.dtype), theta)
    status = xp.where((verdict.status == Status.CONVERGED) & xp.any(vanished), Status.AT_BOUND, verdict.status)
    verdict = Outcome(theta, status, verdict.flagged | vanished, verdict.on_bound | vanished, cov, *verdict[5:])
    return xp.where(vanished[objective.owners], 0, u), verdict


def _costs_nothing(objective: Objective, u: Array, entries: Array) -> Array:
    """Whether the objective stays as it is with these entries at 0."""
    before, after = each(objective.value, xp.stack([u, xp.where(entries[objective.owners], 0, u)]))
    return before - after <= 10 * epsilon(u) ** 0.5


def _unfolded(
    transform: Transform, theta: Array, cov: Array | None, status: Array
) -> tuple[Array, Array | None, Array]:
    """θ and its covariance with each column's diagonal entry positive; and the entries that are as good as 0."""
    diagonal, columns = transform.folds
    flips = xp.any(columns & (theta[diagonal] < 0)[:, None], axis=0)
    signs = xp.where(flips, -1, xp.ones_like(theta))
    if cov is None:
        return signs * theta, None, xp.zeros(len(theta), bool)
    # At 0 such an entry would lose less than √ε of log-likelihood.
    is_negligible = theta**2 <= epsilon(theta) ** 0.5 * xp.diagonal(cov)
    is_at_maximum = (status >= Status.CONVERGED.value) & (status <= Status.SINGULAR.value)
    in_zero_column = xp.any(columns & xp.all(is_negligible | ~columns, axis=1)[:, None], axis=0)
    vanished = is_at_maximum & (in_zero_column | (is_negligible & np.isin(np.arange(len(theta)), diagonal)))
    return signs * theta, cov * signs * signs[:, None], vanished
