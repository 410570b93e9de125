"""Derivatives of a fit, by the implicit function theorem: the search itself is never differentiated.

At a maximum g(u*, a) = 0 for data, weights and strengths a, so du*/da = −(∂g/∂u)⁻¹ ∂g/∂a.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from likelihax.engine.curvature.matrix_free import equilibrate
from likelihax.engine.data.parts import joined
from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.pipeline.closed_form import closed_form
from likelihax.engine.status import is_converged
from likelihax.engine.verdict.errors import robust_if_pseudo
from likelihax.engine.verdict.outcome import Outcome, count_observations
from likelihax.support.numerics.linalg import epsilon, invert
from likelihax.support.trees import Tree, is_traced, split_arrays

T = TypeVar("T")


def without_derivatives(function: Callable[[Any], T], inputs: Tree, refuses: bool = False) -> T:
    """`function(inputs)` as a constant, even with respect to values that the user's code closes over.

    If it `refuses`, asking for a derivative raises, where otherwise that is 0.
    """
    arrays, rebuild = split_arrays(inputs)
    # `jax.closure_convert` would do this too, but its cache keeps the function, and all that it refers to, alive.
    closed, shapes = jax.make_jaxpr(lambda arrays: function(rebuild(arrays)), return_shape=True)(arrays)
    stop = _refuse_derivatives if refuses else stop_gradient
    constants, arrays = ([stop(x) if is_traced(x) else x for x in part] for part in (closed.consts, arrays))
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(closed.jaxpr, constants, *arrays))


@jax.custom_jvp
def _refuse_derivatives(array: Array) -> Array:
    return array


@_refuse_derivatives.defjvp
def _refusal(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "The derivative of a fit needs second derivatives of loglik, and JAX can differentiate this one only once. "
        "Write it without custom_vjp, odeint or an incomplete gamma function, or take differences of two fits."
    )


def with_derivatives(problem: Problem, outcome: Outcome) -> Outcome:
    """The same numbers, now differentiable. Unless a derivative is taken, the compiler removes all of this."""
    if not problem.plan.differentiation.twice:
        return outcome
    problem, transform = problem.with_whole_rows(), problem.transform
    theta = jnp.where(transform.fixed, first_theta(problem), outcome.theta) if transform.fixed.any() else outcome.theta
    objective, u = Objective.at(problem, theta, _rows_with_derivatives(problem, outcome.theta))
    u = stop_gradient(u)
    objective = objective.holding_entries(outcome.on_bound, u).on_orthant(u)

    if not problem.plan.method.iterative:
        theta = closed_form(objective)
        u = objective.free(jnp.where(outcome.on_bound, stop_gradient(objective.natural(u)), theta))
        u = transform.inside(u)
    elif transform.size:
        u = _root(objective, u, problem.plan.hessian)
        theta = objective.natural(u)

    one_or_nan = jnp.where(is_converged(outcome.status), 1, jnp.nan).astype(u.dtype)
    loglik = objective.likelihood.value(objective.inner(u))
    outcome = outcome._replace(
        theta=follow(outcome.theta, theta, one_or_nan),
        loglik=follow(outcome.loglik, loglik, one_or_nan),
        objective=follow(outcome.objective, objective.value(u) * objective.total_weight, one_or_nan),
        n_obs=follow(outcome.n_obs, count_observations(objective), jnp.ones_like(one_or_nan)),
    )
    if outcome.cov is None or not transform.size:
        return outcome
    cov = objective.covariance(u, invert(objective.error_information(u)).matrix)
    return outcome._replace(
        cov=follow(outcome.cov, robust_if_pseudo(problem, objective, u, cov, outcome.pseudo), one_or_nan)
    )


def _rows_with_derivatives(problem: Problem, theta: Array) -> Array | None:
    """The rows to evaluate. One of weight 0 stays in if its term is finite, for the derivative in that weight."""
    if problem.rows.weights is None:
        return None
    terms = joined(problem.model(problem.layout.unravel(theta), problem.rows.data))
    return (problem.rows.weights != 0) | jnp.isfinite(terms)


def follow(value: Array, recomputed: Array, factor: Array) -> Array:
    """`value`, with the derivatives of `recomputed` times `factor`, which is NaN for a fit that did not converge."""
    return jax.lax.custom_root(lambda x: x - recomputed, value, lambda _, x: x, lambda _, tangent: tangent * factor)


def _root(objective: Objective, u: Array, hessian: bool) -> Array:
    """`u`, with the derivatives of a root of the gradient: by a dense `hessian`, or else by conjugate gradients."""

    def residual(point: Array) -> Array:
        return jnp.where(objective.moving, -objective.gradient(point)[1], point - u)

    def solve_densely(product: Callable[[Array], Array], target: Array) -> Array:
        return invert(jax.jacfwd(product)(u)).matrix @ target

    def solve_by_products(product: Callable[[Array], Array], target: Array) -> Array:
        def conjugate_gradients(product: Callable[[Array], Array], target: Array) -> Array:
            scale = equilibrate(objective, u)
            x, _ = jax.scipy.sparse.linalg.cg(
                lambda v: scale * product(scale * v), scale * target, tol=epsilon(u) ** 0.75
            )
            error = jnp.linalg.norm(scale * (product(scale * x) - target))
            return jnp.where(error <= epsilon(u) ** 0.4 * jnp.linalg.norm(scale * target), scale * x, jnp.nan)

        return jax.lax.custom_linear_solve(product, target, conjugate_gradients, symmetric=True)

    solve = solve_densely if hessian else solve_by_products
    return jax.lax.custom_root(residual, u, lambda _, point: point, solve)
