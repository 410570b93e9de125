"""How much each row can move the fit: its influence on the estimates, and its leverage."""

from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.engine.data.rows import Chunk
from likelihax.engine.objective.derived import inner_jacobian
from likelihax.engine.objective.likelihood import Likelihood
from likelihax.engine.objective.objective import Objective
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.setup import validation
from likelihax.inference.covariance import Curvature, any_aliased
from likelihax.inference.refit import Refit, as_fit, refit, require_one
from likelihax.support.execution.control import each, xp
from likelihax.support.execution.kernels import jax_kernel
from likelihax.support.inputs.sparse import sparse_parts
from likelihax.support.numerics.linalg import inverse_root
from likelihax.support.trees import Tree, is_traced, replaced


def influence(loglik: Loglik, result: Fit, data: Any, *, weights: Any = None, penalty: Any = None) -> Tree:
    """Each row's effect on the estimates, H⁻¹sᵢ ≈ estimate − estimate without that row, as params with a row axis.

    A row of weight above 1 stands for several, and the effect is that of one of them. Flagged entries are NaN.

    Args:
        loglik: The log-likelihood or model that was fitted.
        result: Its fit, which must be a single one.
        data: The data that were fitted.
        weights: The fit's weights, if it had any.
        penalty: The fit's penalty, if that was a function.

    >>> model, x = lhx.Gaussian(), [0.0, 2.0, 4.0, 6.0]
    >>> lhx.influence(model, lhx.fit(model, None, x), x).mean.tolist()
    [[-0.75], [-0.25], [0.25], [0.75]]
    """
    result = require_one(as_fit(result, "influence"), "influence")
    again = refit_by_rows("influence", loglik, result, data, weights, penalty)
    return again.problem.layout.assemble(again.run(_influence))


def refit_by_rows(
    caller: str, loglik: Loglik, result: Fit, data: Any, weights: Any, penalty: Any, **options: Any
) -> Refit:
    """`refit` for a caller that needs each row's term at a maximum. A single fit that failed is an error."""
    again = refit(caller, loglik, result, data, weights, penalty, stderr=True, **options)
    validation.require_rows(again.problem.rows.count, caller)
    if not (again.is_batch or is_traced(result.status) or is_at_a_maximum(result, bool(again.problem.plan.wide))):
        result.check()
    return again


def is_at_a_maximum(result: Fit, is_wide: bool) -> bool:
    """Whether one concrete fit is at the top of its likelihood, even with aliased columns.

    A wide factor may have infinite estimates too: levels without events are common, and leave the others sound.
    """
    return bool(np.asarray(result.converged) or any_aliased(result) or (is_wide and np.asarray(result._at_supremum)))


def _influence(again: Refit, *_: None) -> tuple[Array, ...]:
    curvature, shares = Curvature.of(again), xp.minimum(again.problem.rows.row_weights(), 1)
    is_unknown = curvature.unknown | again.result._flat(again.result._flagged)
    return again.problem.layout.split(xp.where(is_unknown, np.nan, shares[:, None] * curvature.effects()))


def leverages(again: Refit, *_: None) -> Array:
    """The leverage of each row, or of one of its copies if its weight is above 1."""
    weights = again.problem.rows.row_weights()
    return leverage_at(Curvature.of(again), weights, xp.minimum(weights, 1))


def leverage_at(curvature: Curvature, weights: Array, shares: Array) -> Array:
    """tr(H⁻¹Hᵢ), for that share of each row's weight. In a regression H is over the first predictor: the hat matrix."""
    objective, u = curvature[:2]
    if (rows := information_rows(objective, u)) is None:
        axes = inverse_root(curvature.inverse).T @ curvature.inverse * objective.moving
        traces = _row_curvatures(replaced(objective.likelihood, summarised=False), u, axes)
        traces = traces / xp.where(weights > 0, weights, 1)
    else:
        traces = xp.sum((rows[0] @ inverse_root(information_of(objective, u, rows[0], weights))) ** 2, axis=1)
    return xp.where(xp.all(curvature.unknown), np.nan, shares * traces)


def information_rows(objective: Objective, u: Array) -> tuple[Array, Array] | None:
    """Rows R with information R'WR, over the free coordinates, and whether that is the expected information.

    They come from the model's hook. It is None without one, or for sparse data.
    """
    likelihood = objective.likelihood
    if not objective.hooks.information_rows or sparse_parts(likelihood.prepared.whole):
        return None
    rows, are_expected = likelihood.reduce(_information_rows, u)
    return rows * objective.moving, are_expected


def information_of(objective: Objective, u: Array, rows: Array, weights: Array) -> Array:
    """The information of the rows, and that of the penalty in the coordinates that the rows inform."""
    information = (rows.T * weights) @ rows
    if not objective.penalties:
        return information
    is_informed = xp.diagonal(information) > 0
    of_penalty = (
        objective.error_information(u) * objective.total_weight - objective.likelihood.derivatives(u).information
    )
    return information + xp.where(is_informed & is_informed[:, None], of_penalty, 0)


def _information_rows(likelihood: Likelihood, chunk: Chunk, u: Array) -> tuple[Array, Array]:
    transform = likelihood.transform
    rows, are_expected = likelihood.model.information_rows(transform.layout.unravel(likelihood.inner(u)), chunk.data)
    return xp.where(chunk.weights[:, None] != 0, rows @ inner_jacobian(likelihood, u), 0), xp.asarray(are_expected)


@jax_kernel
def _row_curvatures(likelihood: Likelihood, u: Array, axes: Array) -> Array:
    """Each weighted term's negated second derivatives along the axes, added."""
    if not all(likelihood.differentiation[:3]):
        raise ValueError('Leverage needs second derivatives of each term, and JAX has none of these. Use "HC1".')

    def along(axis: Array) -> Array:
        def slopes(point: Array) -> Array:
            return jax.jvp(lambda v: likelihood.terms(likelihood.inner(v)), (point,), (axis,))[1]

        return -jax.jvp(slopes, (u,), (axis,))[1]

    return xp.sum(each(along, axes, likelihood.columns_at_once), axis=0)
