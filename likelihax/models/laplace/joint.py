"""The joint log-density f(u) at fixed parameters and data: its mode, and the Gaussian that matches it there."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.pipeline.implicit import without_derivatives
from likelihax.linalg.band import Factor, log_determinant
from likelihax.models import modes
from likelihax.models.laplace.structure import Structure
from likelihax.support.execution.control import each
from likelihax.support.numerics.linalg import epsilon, matmul

Density: TypeAlias = Callable[[Array, Array], Array]  # of the flat parameters and the flat u

# The products with the colours are taken together until they hold this many numbers.
_NUMBERS_AT_ONCE = 2**23


def with_constants_computed(function: Callable[[Array], Array], like: Array) -> Callable[[Array], Array]:
    """The same function, with all that does not depend on its argument worked out now, such as a determinant."""
    closed = jax.make_jaxpr(function)(like)
    program, varying = closed.jaxpr, set(closed.jaxpr.invars)
    constant_equations: list[Any] = []
    varying_equations: list[Any] = []
    for equation in program.eqns:
        varies = any(not hasattr(operand, "val") and operand in varying for operand in equation.invars)
        (varying_equations if varies else constant_equations).append(equation)
        varying.update(equation.outvars if varies else ())
    operands = [operand for equation in varying_equations for operand in equation.invars] + program.outvars
    shared = list(dict.fromkeys(x for x in operands if not hasattr(x, "val") and x not in varying))
    nameless = program.debug_info._replace(arg_names=None, result_paths=None)
    constant_program = program.replace(invars=[], outvars=shared, eqns=constant_equations, debug_info=nameless)
    constants = jax.core.eval_jaxpr(constant_program, closed.consts)
    varying_program = program.replace(constvars=shared, eqns=varying_equations)
    return lambda u: jax.core.eval_jaxpr(varying_program, constants, u)[0]


def _entries(gradient: Callable[[Array], Array], structure: Structure, u: Array) -> Array:
    """The entries of the information −f″(u), as a `Band` takes them, from one product for each colour."""

    def product(colour: Array) -> Array:
        return -jax.jvp(gradient, (u,), ((structure.colours == colour).astype(u.dtype),))[1]

    products = each(product, jnp.arange(structure.n_colours), max(1, _NUMBERS_AT_ONCE // len(u)))
    return products.ravel()[structure.sources]


class Joint:
    """f(u), with its gradient and the entries of its sparse information."""

    def __init__(self, density: Callable[[Array], Array], structure: Structure) -> None:
        self.structure, self.band = structure, structure.band
        # Each is called several times, and so traced only once.
        self.value = jax.jit(with_constants_computed(density, structure.witness))
        self.gradient = jax.jit(jax.grad(self.value))
        self.entries = jax.jit(functools.partial(_entries, self.gradient, structure))

    def factor(self, u: Array) -> Factor:
        """The factorisation of the information at `u`."""
        return self.band.factor(self.entries(u))

    def search(self, start: Array) -> Array:
        """The mode, by Newton's method; NaN if there is none to be found. It has no derivatives."""

        def evaluate(u: Array, _: Array) -> modes.Trial:
            gradient, entries = self.gradient(u), self.entries(u)
            diagonal, others = jnp.split(entries, [len(u)])
            step = modes.climbing_step(
                lambda raised: self.band.factor(jnp.append(raised, others)).solve(gradient),
                diagonal,
                self.band.off_diagonal_sums(entries),
                gradient,
            )
            return modes.Trial(self.value(u)[None], step, jnp.sum(step * gradient)[None])

        return without_derivatives(lambda start: modes.search(evaluate, start, np.zeros(1, int), 1), start)

    def following(self, mode: Array) -> Array:
        """The mode, with its derivatives in the parameters and the data."""
        factor = without_derivatives(self.factor, mode)
        return modes.with_derivatives(lambda: mode, self.gradient, lambda _, target: factor.solve(target))

    def misses_an_entry(self, u: Array, entries: Array) -> Array:
        """Whether the entries give another curvature along a random direction than the function does."""
        direction = self.structure.witness * jax.lax.rsqrt(jnp.abs(entries[: len(u)]))
        product = jax.jvp(self.gradient, (u,), (direction,))[1]
        error = jnp.sum(direction * product) + self.band.quadratic(entries, direction)
        return jnp.abs(error) > epsilon(u) ** (2 / 3) * len(entries) ** 0.5 + 10 * epsilon(u) * len(entries)

    def normalised(self, peak: Array, u: Array, entries: Array, log_determinant: Array) -> Array:
        """f(û) − log det(−f″(û))/2 + n·log(2π)/2. It is NaN unless û is a strict maximum, and the pattern holds."""
        value = peak + (len(u) * math.log(2 * math.pi) - log_determinant) / 2
        is_wrong = without_derivatives(lambda both: self.misses_an_entry(*both), (u, entries))
        return value * jnp.where(is_wrong, np.nan, 1).astype(value.dtype)


def approximation(joint: Joint, mode: Array) -> Array:
    """Laplace's approximation to log ∫ exp f(u) du, with derivatives of every order."""
    entries = joint.entries(u := joint.following(mode))
    return joint.normalised(joint.value(u), u, entries, log_determinant(joint.band, entries))


def expansion(density: Density, structure: Structure, theta: Array, mode: Array) -> tuple[Array, Array, Array]:
    """The approximation, its gradient and its negated Hessian in the flat parameters, from one factorisation.

    With H = −f″ and Z = H⁻¹ held fixed, the approximation has the gradient of f + t along the mode, for t = −tr(ZH)/2.
    To second order the mode may be taken to move in a line, if λ'f′ is added, where λ = Z·∂t/∂u. What is left of the
    Hessian is the change in Z. Automatic differentiation of `approximation` takes several times as long.
    """
    joint = Joint(functools.partial(density, theta), structure)
    band, u = joint.band, joint.following(mode)
    df_du = jax.jit(jax.grad(density, 1))
    entries_at = jax.jit(lambda theta, u: _entries(functools.partial(df_du, theta), structure, u))

    def inverted(entries: Array) -> tuple[Array, Factor]:
        """The derivatives of t in the entries of H, and the factor."""
        factor = band.factor(entries)
        return -band.copies * factor.inverse_entries() / 2, factor

    (peak, (df_dtheta, _)), change_of_f = jax.linearize(jax.value_and_grad(density, (0, 1)), theta, u)
    entries, entries_vjp = jax.vjp(entries_at, theta, u)
    weights, change_of_weights, factor = jax.linearize(inverted, entries, has_aux=True)
    dt_dtheta, dt_du = entries_vjp(weights)
    multiplier = factor.solve(dt_du)

    def added(theta: Array, u: Array) -> tuple[Array, Array]:
        """λ'f′ + t, and the entries."""
        entries = entries_at(theta, u)
        return jnp.sum(multiplier * df_du(theta, u)) + jnp.sum(weights * entries), entries

    def along(axis: Array) -> tuple[Array, ...]:
        """The mode's move along one parameter, and the parts of that row of the Hessian."""
        move = factor.solve(jax.jvp(lambda theta: df_du(theta, u), (theta,), (axis,))[1])
        (in_theta, in_u), change = jax.jvp(jax.grad(added, (0, 1), has_aux=True), (theta, u), (axis, move))[1]
        return move, in_theta + change_of_f(axis, move)[1][0], in_u, change, change_of_weights(change)

    moves, in_theta, in_u, changes, reweighed = jax.lax.map(along, jnp.eye(len(theta), dtype=theta.dtype))
    hessian = in_theta + matmul(in_u, moves.T) + matmul(changes, reweighed.T)
    value = joint.normalised(peak, u, entries, factor.log_determinant)
    return value, df_dtheta + dt_dtheta + matmul(moves, dt_du), -hessian
