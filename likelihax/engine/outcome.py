"""What a pass knows of one fit, over the flat parameters."""

from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.penalties import Lasso
from likelihax.engine.protocol import has
from likelihax.engine.status import PENDING, Status
from likelihax.engine.verdict.careful import Verdict


class Outcome(NamedTuple):
    theta: Array
    status: Array
    flagged: Array
    on_bound: Array
    cov: Array | None
    steps: Array
    loglik: Array
    objective: Array  # the log-likelihood less the penalties
    n_obs: Array
    penalised: Array


def plain_verdict(theta: Array, status: Array | int, steps: Array | int, cov: Array | None) -> Verdict:
    nowhere = jnp.zeros(theta.shape, bool)
    return Verdict(theta, jnp.asarray(status), nowhere, nowhere, cov, jnp.asarray(steps))


def conclude(objective: Objective, u: Array, verdict: Verdict) -> Outcome:
    """Measure the point, and blank every standard error that would mislead."""
    problem, theta, status = objective.problem, verdict.theta, verdict.status
    if problem.plan.method == "closed_form":
        loglik, penalty = objective.loglik_at(theta), objective.penalty(u, theta)
        collapsed = status == Status.UNBOUNDED
        loglik, penalty = jnp.where(collapsed, jnp.inf, loglik), jnp.where(collapsed, 0, penalty)
    else:
        loglik, penalty = objective.loglik(u), objective.penalty(u)
    site = objective.site(theta, u)
    penalty += objective.kinks(u)

    broken = ~jnp.isfinite(loglik - penalty) & (status != Status.UNBOUNDED) | ~(objective.total_weight > 0)
    status = jnp.where(broken & (status != PENDING), Status.NONFINITE, status)
    flagged = jnp.where(status == Status.NONFINITE, True, verdict.flagged) & ~problem.chart.fixed

    cov = None
    if problem.plan.stderr:
        assert verdict.cov is not None
        misleads = (
            flagged
            | (status >= Status.MAX_STEPS)
            | _any(lasso.has_effect(site) for lasso in problem.penalties_of(Lasso))
        )
        variances = jnp.diagonal(verdict.cov)
        misleads |= ~problem.chart.immobile & (
            (variances == 0) | jnp.isinf(variances)
        )  # beyond the range of the floats
        cov = jnp.where(misleads | misleads[:, None], jnp.nan, verdict.cov)
    return Outcome(
        theta=theta,
        status=status.astype(jnp.int32),
        flagged=flagged,
        on_bound=verdict.on_bound,
        cov=cov,
        steps=verdict.steps.astype(jnp.int32),
        loglik=loglik,
        objective=loglik - penalty,
        n_obs=count_observations(objective),
        penalised=_any(penalty.has_effect(site) for penalty in problem.penalties),
    )


def _any(flags: Iterable[Array]) -> Array:
    return jnp.any(jnp.array([False, *flags]))


def count_observations(objective: Objective) -> Array:
    problem, n_obs = objective.problem, objective.totals.n_obs
    return n_obs if problem.plan.n_rows is not None or has(problem.model, "n_obs") else jnp.full_like(n_obs, jnp.nan)
