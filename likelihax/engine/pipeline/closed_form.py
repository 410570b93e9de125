"""A model's closed form, and the verdict on it."""

import numpy as np
from jax import Array

from likelihax.engine.curvature.matrix_free import equilibrate
from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.pipeline.judging import judge_quickly
from likelihax.engine.solvers.driver import measure
from likelihax.engine.solvers.newton import Solution
from likelihax.engine.status import Status
from likelihax.engine.verdict.outcome import Outcome, conclude
from likelihax.support.execution.control import xp
from likelihax.support.execution.kernels import kernel
from likelihax.support.numerics.linalg import epsilon, invert


@kernel
def closed_form(objective: Objective) -> Array:
    """The flat estimates."""
    params = objective.likelihood.model.closed_form(objective.smoothed(objective.likelihood.prepared.totals.statistics))
    return objective.transform.layout.ravel(params).astype(objective.anchor.dtype)


def solve_in_closed_form(problem: Problem) -> Outcome:
    """The closed form's outcome, judged by the model's `degenerate` if it has one, or else by the quick test."""
    objective = Objective.of(problem).anchored(xp.zeros(problem.layout.size, problem.rows.dtype))
    theta = closed_form(objective)
    objective = objective.anchored(objective.likelihood.shift(theta, 1))
    u = objective.transform.inside(u_exact := objective.free(theta))
    if objective.hooks.degenerate:
        return conclude(problem, objective, u, _judge(objective, theta, u_exact, problem.plan.hessian))
    decrement = None if problem.plan.hessian else measure(objective, u, equilibrate(objective, u), problem.tol)[2]
    return judge_quickly(problem, objective, Solution(u, xp.zeros((), np.int32), decrement))._replace(theta=theta)


@kernel
def find_degenerate(objective: Objective, theta: Array) -> list[Array]:
    """Masks of the collapsed entries, and of the unidentified ones."""
    likelihood, layout = objective.likelihood, objective.transform.layout
    faults = likelihood.model.degenerate(
        layout.unravel(theta), objective.smoothed(likelihood.prepared.totals.statistics)
    )
    # Many masks are constants, over which XLA would take seconds to fold each reduction.
    return xp.optimization_barrier([layout.ravel(mask) & ~objective.transform.fixed for mask in faults])


def _judge(objective: Objective, theta: Array, u: Array, has_hessian: bool) -> Outcome:
    """The verdict of a model that says where it is degenerate, checked by any Hessian. `u` is infinite on a bound."""
    transform, eps = objective.transform, epsilon(theta)
    collapsed, unidentified = find_degenerate(objective, theta)
    on_edge = xp.isinf(u) & transform.bounded
    on_bound = transform.entries_of(on_edge, theta)
    at_edge = on_bound | (transform.probabilities & (theta == 1) & xp.any(on_bound))

    cov, off_maximum = None, np.False_
    if has_hessian:
        u = transform.inside(u)
        inside = objective.holding(on_edge | unidentified[transform.owners(theta)], u)
        _, gradient, information = inside.derivatives(u)
        inverse = invert(information)
        trusted = xp.all(inverse.pivots > 0) & (inverse.inflation < 1e-2 / eps) & ~xp.any(collapsed)
        cov = xp.where(trusted, inside.covariance(u, inverse.matrix), np.nan)
        rounding = eps + eps**2 * (xp.diagonal(information) @ u**2 + len(u) * inverse.inflation**2)
        decrement = gradient @ inverse.matrix @ gradient / 2
        off_maximum = trusted & (decrement > 100 * rounding)

    broken = xp.any(xp.isnan(theta) | (xp.isinf(theta) & ~collapsed))
    status = xp.select(
        [broken, xp.any(collapsed), xp.any(unidentified), off_maximum, xp.any(at_edge)],
        [Status.NONFINITE, Status.UNBOUNDED, Status.SINGULAR, Status.STALLED, Status.AT_BOUND],
        Status.CONVERGED,
    )
    flagged = xp.where(xp.any(collapsed), collapsed, unidentified | at_edge)
    return Outcome(theta, status, flagged, on_bound, cov, np.int32(0))
