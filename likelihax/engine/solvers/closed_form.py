"""A model's closed form, and the verdict on it."""

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.penalties import Pseudocounts
from likelihax.engine.status import Status
from likelihax.engine.verdict.careful import Verdict
from likelihax.support.linalg import epsilon, invert
from likelihax.support.trees import Tree


def smoothed(objective: Objective, statistics: Tree) -> Tree:
    model, chart = objective.problem.model, objective.chart
    if objective.problem.penalties_of(Pseudocounts):
        statistics = model.add_counts(statistics, chart.layout.unravel(objective.strengths(Pseudocounts)))
    return statistics


def closed_form(objective: Objective) -> Array:
    params = objective.problem.model.closed_form(smoothed(objective, objective.statistics))
    return objective.chart.layout.ravel(params).astype(objective.anchor.dtype)


def judge_closed_form(objective: Objective, theta: Array) -> Verdict:
    """The model says where its closed form is degenerate. Where there is a Hessian, the likelihood checks the rest."""
    chart, layout, eps = objective.chart, objective.chart.layout, epsilon(theta)
    faults = objective.problem.model.degenerate(layout.unravel(theta), smoothed(objective, objective.statistics))
    # Many masks are constants, over which XLA would take seconds to fold each reduction.
    collapsed, unidentified = jax.lax.optimization_barrier([layout.ravel(mask) & ~chart.fixed for mask in faults])
    on_edge = jnp.isinf(objective.free(theta)) & chart.bounded
    on_bound = chart.entries_of(on_edge, theta)
    at_edge = on_bound | (chart.probabilities & (theta == 1) & jnp.any(on_bound))

    cov, off_maximum = None, jnp.bool_(False)
    if objective.problem.plan.hessian:
        u = chart.inside(objective.free(theta))
        inside = objective.holding(on_edge | unidentified[chart.owners(theta)], u)
        _, gradient, information = inside.derivatives(u)
        inverse = invert(information)
        trusted = jnp.all(inverse.pivots > 0) & (inverse.inflation < 1e-2 / eps) & ~jnp.any(collapsed)
        cov = jnp.where(trusted, inside.covariance(u, inverse.matrix), jnp.nan)
        rounding = eps + eps**2 * (jnp.diagonal(information) @ u**2 + len(u) * inverse.inflation**2)
        off_maximum = trusted & (gradient @ inverse.matrix @ gradient / 2 > 100 * rounding)

    broken = jnp.any(jnp.isnan(theta) | (jnp.isinf(theta) & ~collapsed))
    status = jnp.select(
        [broken, jnp.any(collapsed), jnp.any(unidentified), off_maximum, jnp.any(at_edge)],
        [Status.NONFINITE, Status.UNBOUNDED, Status.SINGULAR, Status.STALLED, Status.AT_BOUND],
        Status.CONVERGED,
    )
    flagged = jnp.where(jnp.any(collapsed), collapsed, unidentified | at_edge)
    return Verdict(theta, status, flagged, on_bound, cov, jnp.int32(0))
