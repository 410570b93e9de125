"""Where a regression starts: without slopes, and then a step of least squares on the first link's scale."""

from collections.abc import Mapping
from typing import Any, Protocol

from jax import Array

from likelihax.densities.family import Family, MeanFamily
from likelihax.engine.setup.limits import MOST_FOR_NEWTON
from likelihax.models.linear import predictor
from likelihax.models.linear.predictor import LinearParams
from likelihax.models.regression.data import RegressionRows
from likelihax.support.execution.control import select, xp
from likelihax.support.inputs.arrays import row_weights
from likelihax.support.inputs.sparse import is_sparse
from likelihax.support.numerics.links import LINKS, Link, Parameter
from likelihax.support.trees import Tree


class Startable(Protocol):
    """What a start needs of a `RegressionCore`, which describes each of these."""

    @property
    def _family(self) -> Family: ...
    @property
    def _links(self) -> Mapping[str, str]: ...
    def __call__(self, params: Tree, data: Any) -> Array: ...
    def _coefficients(self, params: Tree) -> list[LinearParams]: ...
    def _params(self, coefficients: list[LinearParams]) -> Tree: ...
    def _parameters(self, params: Tree, rows: Any) -> tuple[Parameter, ...]: ...
    def _has_intercept(self, position: int) -> bool: ...
    def _may_leave_range(self, position: int) -> bool: ...


def without_slopes(model: Startable, rows: RegressionRows, weights: Any) -> Tree:
    """Parameters whose intercepts give typical values, if the links can reach them."""
    family = model._family
    y, shares = _response_and_shares(model, rows, weights)
    if family.has_trials:
        first = shares @ xp.nan_to_num(family.rough_first(rows.response), nan=0.5)
        values = [first, *family.rough_others(y, first + 0 * y, shares)]
    else:
        values = family.start(y, shares)
    intercepts = _intercepts_for(model, values, rows, shares)
    coefficients = [
        LinearParams(xp.zeros(x.shape[1], y.dtype), intercept if model._has_intercept(position) else None)
        for position, (x, intercept) in enumerate(zip(rows.x, intercepts, strict=True))
    ]
    # Without an intercept, slopes of 0 may give an invalid mean. Least squares then imitates the intercept.
    x = rows.x[0]
    is_zero_valid = _first_link(model) is not LINKS["inverse"] and not model._may_leave_range(0)
    if not (model._has_intercept(0) or is_zero_valid or is_sparse(x) or x.shape[1] > MOST_FOR_NEWTON):
        coefficients[0] = _least_squares(coefficients[0], x, intercepts[0] + 0 * shares, shares)
    has_constant_mean = model._has_intercept(0) and rows.offsets[0] is None
    return model._params(coefficients) if has_constant_mean else _with_moments(model, coefficients, rows, y, shares)


def refined(model: Startable, params: Tree, rows: RegressionRows, weights: Array, scores: bool = True) -> Tree:
    """Least squares for the first predictor and moments for the others; or `params`, if that is no better.

    `scores` allows a step of Fisher's scoring, which suits rows that the predictors nearly fit.
    """
    y, shares = _response_and_shares(model, rows, weights)
    first, *others = model._coefficients(params)
    first = _least_squares(first, rows.x[0], *working_response(model, params, rows, shares, scores))
    candidate, family = _with_moments(model, [first, *others], rows, y, shares), model._family
    if scores and isinstance(family, MeanFamily) and rows.censored is None:  # That step needs only to be valid.
        means = model._parameters(candidate, rows)[0].value
        return select(xp.all(family.means.contains(means) & (family.variance_at(means, 1) > 0)), candidate, params)
    before, after = (shares @ xp.where(shares > 0, model(point, rows), 0) for point in (params, candidate))
    return select(xp.isfinite(after) & ~(before > after), candidate, params)


def working_response(
    model: Startable, params: Tree, rows: RegressionRows, shares: Array, scores: bool = True
) -> tuple[Any, Any]:
    """The target and the weights of a step of least squares for the first predictor.

    The target is link(a rough mean for each row) − offset. With `scores`, Fisher's scoring adds (y − μ)·dη/dμ to it.
    """
    family, link, offset = model._family, _first_link(model), 0 if rows.offsets[0] is None else rows.offsets[0]
    rough = family.rough_first(rows.response)
    eta = link.of(rough)
    if not (scores and isinstance(family, MeanFamily)) or rows.censored is not None:
        return xp.where(xp.isfinite(eta), eta - offset, 0), shares * xp.isfinite(eta)
    (first, *others), (y, trials, *_) = model._parameters(params, rows), rows.response
    first = first._replace(eta=xp.where(xp.isfinite(eta), eta, link.start_for(shares @ rough)))
    target = first.eta - offset + (y / xp.maximum(trials, 1) - first.value) / link.slope(first.eta)
    return target, shares * family.information(first, *others, trials=trials)


def _first_link(model: Startable) -> Link:
    return LINKS[next(iter(model._links.values()))]


def _response_and_shares(model: Startable, rows: RegressionRows, weights: Any) -> tuple[Array, Array]:
    """y, and the rows' shares of the weight. A row without weight may hold anything, so it gets a valid y."""
    weights = row_weights(weights, rows.response.y)
    return xp.where(weights > 0, rows.response.y, model._family.inner_value()), weights / xp.sum(weights)


def _least_squares(like: LinearParams, x: Any, target: Array, weights: Array) -> LinearParams:
    """The weighted least-squares coefficients, with an intercept if `like` has one."""
    solution = predictor.block_of(like, x).least_squares(target, weights)
    return LinearParams(solution[: x.shape[1]], None if like.intercept is None else solution[-1])


def _intercepts_for(model: Startable, values: list[Array], rows: RegressionRows, shares: Array) -> list[Array]:
    """The intercepts that give these values at the typical offset, or at the one that would first leave the range."""
    intercepts = []
    for position, (link, value, offset) in enumerate(zip(model._links.values(), values, rows.offsets, strict=True)):
        if offset is not None:
            typical = shares @ xp.where(shares > 0, offset, 0)
            offset = xp.where(shares > 0, offset, typical)
            offset = (xp.max if link == "log" else xp.min)(offset) if model._may_leave_range(position) else typical
        intercepts.append(LINKS[link].start_for(value) - (0 if offset is None else offset))
    return intercepts


def _with_moments(
    model: Startable, coefficients: list[LinearParams], rows: RegressionRows, y: Array, shares: Array
) -> Tree:
    """The parameters, with the later predictors' intercepts from the residuals of the first."""
    params, (first, *others) = model._params(coefficients), coefficients
    if not others:
        return params
    fitted = model._parameters(params, rows)[0].value
    fitted = xp.where(shares > 0, fitted, y)
    values = [shares @ fitted, *model._family.rough_others(y, fitted, shares)]
    intercepts = _intercepts_for(model, values, rows, shares)[1:]
    moved = (
        part if part.intercept is None else part._replace(intercept=intercept)
        for part, intercept in zip(others, intercepts, strict=True)
    )
    return model._params([first, *moved])
