"""What is known of one fit, over the flat parameters."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.parameters.penalties import Lasso
from likelihax.engine.status import PENDING, Status
from likelihax.engine.verdict.errors import reachable_bounds, robust_if_pseudo, why_pseudo
from likelihax.support.execution.control import may_hold, xp

UNKNOWN = np.int32(-1)


class Outcome(NamedTuple):
    """A fit's estimate and verdict. A test gives the first six fields, and `conclude` adds the next six."""

    theta: Array
    status: Any
    flagged: Array
    on_bound: Array  # the entries whose own coordinate is on its bound
    cov: Any
    steps: Any
    loglik: Any = None
    objective: Any = None  # the log-likelihood less the penalties
    n_obs: Any = None
    penalised: Any = None
    pseudo: Any = None
    reachable: Any = None  # as `reachable_bounds` gives it
    # A regression without a strict maximum: how many columns repeat others, if its log-likelihood can rise no more.
    n_aliased: Any = UNKNOWN

    @classmethod
    def plain(cls, theta: Array, status: Any, steps: Any, cov: Array | None) -> "Outcome":
        """An outcome with no entry flagged or on a bound."""
        nowhere = xp.zeros(theta.shape, bool)
        return cls(theta, xp.asarray(status), nowhere, nowhere, cov, xp.asarray(steps))


def conclude(problem: Problem, objective: Objective, u: Array, verdict: Outcome, seeks_rival: bool = False) -> Outcome:
    """The verdict with the log-likelihood and the other figures of a `Fit`, and NaN for any error that would mislead.

    With `seeks_rival`, the fit is left pending if the model has a promising second start.
    """
    if objective.hooks.restated:
        u, verdict = objective.hooks.restated(objective, u, verdict)
    likelihood, theta, status = objective.likelihood, verdict.theta, verdict.status
    if seeks_rival:
        (loglik, _, is_promising), penalty = likelihood.with_rival(objective.inner(u)), objective.smooth_penalty(u)
        status = xp.where(is_promising & (problem.tol > 0), PENDING, status)
    elif problem.plan.method.iterative:
        loglik, penalty = likelihood.value(objective.inner(u)), objective.smooth_penalty(u)
    else:  # A closed form may lie on a bound, which has no coordinates.
        loglik, penalty = likelihood.value(likelihood.shift(theta, 1)), objective.smooth_penalty(u, theta)
        collapsed = status == Status.UNBOUNDED
        loglik, penalty = xp.where(collapsed, np.inf, loglik), xp.where(collapsed, 0, penalty)
    penalty = penalty + objective.kinks(u) * objective.total_weight

    # NumPy takes five times as long to compare an array with a member of an enum as with its value.
    broken = ~xp.isfinite(loglik - penalty) & (status != Status.UNBOUNDED.value) | ~(objective.total_weight > 0)
    status = xp.where(broken & (status != PENDING), Status.NONFINITE.value, status)
    lacks_maximum = (status == Status.SINGULAR.value) | (status == Status.UNBOUNDED.value)
    flagged = ((status == Status.NONFINITE.value) | verdict.flagged) & ~problem.transform.fixed

    cov = verdict.cov if problem.plan.stderr else None
    pseudo = why_pseudo(problem, objective)
    if cov is not None:
        cov = robust_if_pseudo(problem, objective, u, cov, pseudo)
        variances = xp.diagonal(cov)
        misleads = flagged | (status >= Status.MAX_STEPS.value) | objective.is_penalised(u, theta, Lasso)
        misleads |= ~problem.transform.immobile & ((variances == 0) | xp.isinf(variances))  # beyond the floats' range
        misleads |= problem.plan.is_mean
        if may_hold(misleads):
            cov = xp.where(misleads | misleads[:, None], np.nan, cov)
    return verdict._replace(
        status=xp.asarray(status, np.int32),
        flagged=flagged,
        cov=cov,
        steps=xp.asarray(verdict.steps, np.int32),
        loglik=loglik,
        objective=loglik - penalty,
        n_obs=count_observations(objective),
        penalised=objective.is_penalised(u, theta),
        pseudo=pseudo,
        reachable=reachable_bounds(problem, objective, u, theta),
        n_aliased=xp.where(lacks_maximum, verdict.n_aliased, UNKNOWN),
    )


def count_observations(objective: Objective) -> Array:
    """The model's `n_obs`, or else the sum of the weights; NaN if the log-likelihood has no rows."""
    n_obs, rows = objective.likelihood.prepared.totals.n_obs, objective.likelihood.rows
    is_scalar = rows.count is None or (rows.parts is not None and not rows.parts.are_rows.any())
    return xp.full_like(n_obs, np.nan) if is_scalar and not objective.hooks.n_obs else n_obs
