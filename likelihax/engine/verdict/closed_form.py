"""The verdict on a closed form whose model says where it is degenerate."""

import numpy as np
from jax import Array

from likelihax.engine.objective.objective import Objective
from likelihax.engine.solvers.closed_form import smoothed
from likelihax.engine.status import Status
from likelihax.engine.verdict.outcome import Outcome
from likelihax.support.execution.control import xp
from likelihax.support.execution.kernels import kernel
from likelihax.support.numerics.linalg import epsilon, invert


@kernel
def find_degenerate(objective: Objective, theta: Array) -> list[Array]:
    """The collapsed entries, and the unidentified ones."""
    likelihood, layout = objective.likelihood, objective.transform.layout
    faults = likelihood.model.degenerate(
        layout.unravel(theta), smoothed(objective, likelihood.prepared.totals.statistics)
    )
    # Many masks are constants, over which XLA would take seconds to fold each reduction.
    return xp.optimization_barrier([layout.ravel(mask) & ~objective.transform.fixed for mask in faults])


def judge_closed_form(objective: Objective, theta: Array, u: Array, hessian: bool) -> Outcome:
    """Where there is a Hessian, the likelihood checks what the model says. `u` is infinite on a bound."""
    transform, eps = objective.transform, epsilon(theta)
    collapsed, unidentified = find_degenerate(objective, theta)
    on_edge = xp.isinf(u) & transform.bounded
    on_bound = transform.entries_of(on_edge, theta)
    at_edge = on_bound | (transform.probabilities & (theta == 1) & xp.any(on_bound))

    cov, off_maximum = None, np.False_
    if hessian:
        u = transform.inside(u)
        inside = objective.holding(on_edge | unidentified[transform.owners(theta)], u)
        _, gradient, information = inside.derivatives(u)
        inverse = invert(information)
        trusted = xp.all(inverse.pivots > 0) & (inverse.inflation < 1e-2 / eps) & ~xp.any(collapsed)
        cov = xp.where(trusted, inside.covariance(u, inverse.matrix), np.nan)
        rounding = eps + eps**2 * (xp.diagonal(information) @ u**2 + len(u) * inverse.inflation**2)
        off_maximum = trusted & (gradient @ inverse.matrix @ gradient / 2 > 100 * rounding)

    broken = xp.any(xp.isnan(theta) | (xp.isinf(theta) & ~collapsed))
    status = xp.select(
        [broken, xp.any(collapsed), xp.any(unidentified), off_maximum, xp.any(at_edge)],
        [Status.NONFINITE, Status.UNBOUNDED, Status.SINGULAR, Status.STALLED, Status.AT_BOUND],
        Status.CONVERGED,
    )
    flagged = xp.where(xp.any(collapsed), collapsed, unidentified | at_edge)
    return Outcome(theta, status, flagged, on_bound, cov, np.int32(0))
