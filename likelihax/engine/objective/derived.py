"""Derivatives in NumPy: a model's formulas over θ, and the chain rule to the free coordinates.

They spare a small fit the compilation of automatic ones. The tests hold each to those.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from likelihax.engine.data.rows import Chunk
from likelihax.engine.parameters.penalties import Penalty, Point
from likelihax.support.execution.control import is_on_host, xp

if TYPE_CHECKING:
    from likelihax.engine.objective.likelihood import Likelihood

# The chain rule here forms dense matrices, and a closed form's information takes a call for each direction.
MOST_PARAMETERS_IN_NUMPY = 300

# From rows of directions in θ: the gradient, and the information times each direction.
Products = Callable[[Array], tuple[Array, Array]]


def pulled_back(
    likelihood: "Likelihood", u: Array, directions: Array | None, over_theta: Products
) -> tuple[Array, Array]:
    """The same over u, from those over the inner parameters. None stands for every direction."""
    transform, anchor = likelihood.transform, likelihood.anchor
    directions = xp.eye(len(u), dtype=u.dtype) if directions is None else directions
    if transform.is_identity:
        return over_theta(directions)
    jacobian = inner_jacobian(likelihood, u)
    gradient, products = over_theta(directions @ jacobian.T)
    if not len(directions):
        return gradient @ jacobian, directions
    if is_on_host():
        bending = transform.bending(u, anchor, gradient, len(u) > MOST_PARAMETERS_IN_NUMPY)
    else:
        bending = jax.hessian(lambda v: gradient @ likelihood.inner(v))(u)
    return gradient @ jacobian, products @ jacobian - directions @ bending


def inner_jacobian(likelihood: "Likelihood", u: Array) -> Array:
    if not is_on_host():
        return jax.jacfwd(likelihood.inner)(u)
    return likelihood.transform.jacobian(u, likelihood.anchor, len(u) > MOST_PARAMETERS_IN_NUMPY)


def shift_matrix(likelihood: "Likelihood", sign: int) -> Array:
    """`shift` is linear. Row i is its image of the i-th unit vector."""
    layout, origin = likelihood.transform.layout, likelihood.prepared.origin
    units = xp.eye(layout.size, dtype=likelihood.rows.dtype)
    return units if origin is None else layout.ravel_each(likelihood.model.shift(layout.unravel(units), sign * origin))


def has_products(likelihood: "Likelihood", directions: Array | None) -> bool:
    """With hidden variables, the E step gives the gradient and no more."""
    hooks = likelihood.hooks
    wants_gradient = directions is not None and not len(directions)
    is_few = likelihood.summarised and likelihood.transform.size <= MOST_PARAMETERS_IN_NUMPY
    return hooks.products or (hooks.total_change and (is_few or (hooks.hidden and wants_gradient)))


def of_likelihood(
    likelihood: "Likelihood", chunk: Chunk | None, inner: Array, directions: Array | None
) -> tuple[Array | None, Products]:
    """The chunk's log-likelihood, or None unless that comes for nothing; and its `Products`."""
    model, layout = likelihood.model, likelihood.transform.layout
    params, statistics, value = layout.unravel(inner), likelihood.prepared.totals.statistics, None
    if likelihood.hooks.products:
        assert chunk is not None
        if directions is not None:
            return None, lambda along: model.products(params, *chunk[:2], along)
        gradient, information = model.derivatives(params, *chunk[:2])
        return None, lambda along: (gradient, along @ information)
    if chunk is not None:  # Fisher's identity: the score is that of the expected statistics.
        value, statistics = model.expect(params, *chunk[:2], statistics)
    return value, layout.products_of(lambda direction: model.total_change(params, statistics, direction), inner)


def of_penalties(likelihood: "Likelihood", penalties: tuple[Penalty, ...], point: Point) -> Products:
    """They are functions of the natural parameters, and this is over the inner ones."""

    def natural(directions: Array) -> tuple[Any, Any]:
        gradients, changes = zip(*(penalty.products(point, directions) for penalty in penalties), strict=True)
        return sum(gradients), sum(changes)

    def shifted(directions: Array) -> tuple[Array, Array]:
        gradient, changes = natural(directions @ (shift := shift_matrix(likelihood, -1)))
        return shift @ gradient, changes @ shift.T

    return natural if likelihood.prepared.origin is None else shifted
