"""Derivatives that are written out: a model's formulas over θ, and the chain rule to the free coordinates.

They spare a small fit the compilation of automatic ones. The tests hold each to those.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from likelihax.engine.objective.differentiation import Derivatives
from likelihax.engine.objective.model_on_rows import ModelOnRows
from likelihax.engine.parameters.penalties import Penalty, Point
from likelihax.support.execution.control import is_on_host, is_wholly_in_numpy, xp
from likelihax.support.execution.tracing import call

# The chain rule here forms dense matrices, and a closed form's information takes a call for each direction.
MOST_PARAMETERS_IN_NUMPY = 300

# From rows of directions in θ: the value or None, the gradient, and the information times each direction.
Expansion = Callable[[Array], tuple[Any, Array, Array]]


def pulled_back(likelihood: ModelOnRows, u: Array, directions: Array | None, over_theta: Expansion) -> Derivatives:
    """The derivatives over u, from those over the inner parameters. `directions=None` asks for the whole matrix."""
    transform, anchor = likelihood.transform, likelihood.anchor
    directions = xp.eye(len(u), dtype=u.dtype) if directions is None else directions
    if transform.is_identity:
        return Derivatives(*over_theta(directions))
    jacobian = inner_jacobian(likelihood, u)
    value, gradient, products = over_theta(directions @ jacobian.T)
    if not len(directions):
        return Derivatives(value, gradient @ jacobian, directions)
    if is_on_host():
        bending = transform.bending(u, anchor, gradient, len(u) > MOST_PARAMETERS_IN_NUMPY)
    else:
        bending = jax.hessian(lambda v: gradient @ likelihood.inner(v))(u)
    return Derivatives(value, gradient @ jacobian, products @ jacobian - directions @ bending)


def _matrix_pulled_back(likelihood: ModelOnRows, u: Array, gradient: Array, information: Array) -> Derivatives:
    """As `pulled_back`, of a whole matrix. In a batch, scaling it is much cheaper than a product with the Jacobian."""
    if likelihood.transform.is_identity:
        return Derivatives(None, gradient, information)  # type: ignore[arg-type]
    if is_on_host() or not likelihood.transform.is_entrywise:
        return pulled_back(likelihood, u, None, lambda along: (None, gradient, along @ information))
    ones = xp.ones_like(u)
    slopes, bends = jax.jvp(lambda v: jax.jvp(likelihood.inner, (v,), (ones,))[1], (u,), (ones,))
    information = information * slopes * slopes[:, None] - xp.diag(gradient * bends)
    return Derivatives(None, gradient * slopes, information)  # type: ignore[arg-type]


def inner_jacobian(likelihood: ModelOnRows, u: Array) -> Array:
    """The Jacobian of the inner parameters in u."""
    if not is_on_host():
        return jax.jacfwd(likelihood.inner)(u)
    return likelihood.transform.jacobian(u, likelihood.anchor, len(u) > MOST_PARAMETERS_IN_NUMPY)


def shift_matrix(likelihood: ModelOnRows, sign: int) -> Array:
    """The matrix of the linear map `shift`: row i is its image of the i-th unit vector."""
    layout, origin = likelihood.transform.layout, likelihood.prepared.origin
    units = xp.eye(layout.size, dtype=likelihood.rows.dtype)
    return units if origin is None else layout.ravel_each(likelihood.model.shift(layout.unravel(units), sign * origin))


def are_written_out(likelihood: ModelOnRows, directions: Array | None) -> bool:
    """Whether `of_likelihood` serves, in place of automatic differentiation."""
    hooks = likelihood.hooks
    if hooks.inputs.searches:
        return directions is None
    if hooks.has_inner_search or not is_wholly_in_numpy():
        return hooks.has_inner_search or _is_matrix(likelihood, directions)
    # With hidden variables, the E step gives the gradient and no more.
    wants_gradient = directions is not None and not len(directions)
    is_few = likelihood.summarised and likelihood.transform.size <= MOST_PARAMETERS_IN_NUMPY
    return hooks.expansion or (hooks.total_change and (is_few or (hooks.hidden and wants_gradient)))


def _is_matrix(likelihood: ModelOnRows, directions: Array | None) -> bool:
    """Whether the whole information is wanted, and the model's `derivatives` hook can give it."""
    is_asked = directions is None and likelihood.hooks.derivatives and not likelihood.summarised
    return is_asked and not likelihood.is_sparse


def of_likelihood(likelihood: ModelOnRows, chunk: Any, u: Array, directions: Array | None) -> Derivatives:
    """A chunk's derivatives over u, from whichever hook the model has. The value is None if it would cost more."""
    model, layout, inner = likelihood.model, likelihood.transform.layout, likelihood.inner(u)
    params, statistics, value = layout.unravel(inner), likelihood.prepared.totals.statistics, None
    if _is_matrix(likelihood, directions):
        return _matrix_pulled_back(likelihood, u, *call(model, "derivatives", params, *chunk[:2]))
    if likelihood.hooks.expansion:
        found = pulled_back(likelihood, u, directions, lambda along: model.expansion(params, *chunk[:2], along))
        if directions is not None:
            return found
        return found._replace(information=(found.information + found.information.T) / 2)
    if chunk is not None:  # Fisher's identity: the score is that of the expected statistics.
        value, statistics = model.expect(params, *chunk[:2], statistics)
    products = layout.products_of(lambda direction: model.total_change(params, statistics, direction), inner)
    return pulled_back(likelihood, u, directions, lambda along: (value, *products(along)))


def of_penalties(likelihood: ModelOnRows, penalties: tuple[Penalty, ...], point: Point) -> Expansion:
    """The penalties' derivatives over the inner parameters, from their formulas over the natural ones."""

    def natural(directions: Array) -> tuple[None, Any, Any]:
        gradients, changes = zip(*(penalty.products(point, directions) for penalty in penalties), strict=True)
        return None, sum(gradients), sum(changes)

    def shifted(directions: Array) -> tuple[None, Array, Array]:
        _, gradient, changes = natural(directions @ (shift := shift_matrix(likelihood, -1)))
        return None, shift @ gradient, changes @ shift.T

    return natural if likelihood.prepared.origin is None else shifted
