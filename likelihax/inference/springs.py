"""Hold a quantity at a value by a stiff spring, which works under any constraint and for any function.

Wherever the quantity comes to rest, the parameters are at their best for that value. So the point is exactly on the
profile, and the spring's tension is the profile's slope.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.data import members
from likelihax.engine.data.problem import Problem
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.parameters.penalties import Penalty, Point
from likelihax.engine.pipeline.methods import METHODS
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.intervals import Range
from likelihax.engine.setup.user_code import examined
from likelihax.engine.status import PENDING, Status
from likelihax.support.execution.control import xp
from likelihax.support.execution.kernels import jax_kernel
from likelihax.support.trees import Tree, node, replaced

# The distance to the target, or the width of the likelihood there, in the spring's standard deviations.
STIFFNESS = 100


def is_usable(result: Any) -> Array:
    """Whether a fit reached the top of its likelihood, as separated and singular fits do too."""
    return (result.status < Status.MAX_STEPS.value) & (result.status != PENDING) & xp.isfinite(result.objective)


def single_entry(layout: Layout, name: str, caller: str) -> int:
    """The flat position of the one entry that `name` matches. Raises if it matches several, or none."""
    entries = np.flatnonzero(layout.mask([name], caller))
    if len(entries) != 1:
        example = f", such as {layout.names[entries[0]]!r}" if len(entries) else ""
        raise ValueError(f"{caller} takes one entry{example}, but {name!r} has {len(entries)}.")
    return int(entries[0])


def name_of(function: Callable[..., Any]) -> str:
    """What tables call a function of the parameters: its name, or "function" for a lambda."""
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "function"


@node
class Quantity:
    """An entry of θ, or a function of the parameters. A spring acts on the scale that frees it of its `limits`."""

    entry: Any
    limits: Range
    function: Any = None

    @classmethod
    def of_entry(cls, problem: Problem, entry: int) -> "Quantity":
        """An entry, with the limits that its constraint gives it."""
        limits = Range(*(np.asarray(limit[entry], problem.rows.dtype) for limit in problem.transform.limits))
        return cls(np.int32(entry), limits)

    @classmethod
    def unlimited(cls, problem: Problem, what: Any) -> "Quantity":
        """An entry or a function without limits, so that a spring acts in its natural units."""
        limits = Range(*np.array([-np.inf, np.inf], problem.rows.dtype))
        return cls(np.int32(0), limits, what) if callable(what) else cls(np.int32(what), limits)

    def at(self, theta: Array, layout: Layout) -> Array:
        """The quantity's value at the flat parameters θ."""
        return theta[self.entry] if self.function is None else _evaluated(self.function, theta, layout=layout)

    def slopes(self, theta: Array, layout: Layout) -> Array:
        """The quantity's gradient in θ."""
        if self.function is None:
            return (xp.arange(len(theta)) == self.entry).astype(theta.dtype)
        return _slopes(self.function, theta, layout=layout)

    def error(self, result: Fit, layout: Layout) -> Array:
        """Its standard error in one fit; for a function, without the share of the entries that have none."""
        if self.function is None:
            return xp.concatenate(list(map(xp.ravel, result._stderr)))[self.entry]
        slopes = self.slopes(xp.concatenate(list(map(xp.ravel, result._params))), layout)
        return 0 * slopes[0] if result.cov is None else xp.sqrt(slopes @ xp.nan_to_num(result.cov) @ slopes)


@jax_kernel
def _evaluated(function: Callable[[Tree], Any], theta: Array, *, layout: Layout) -> Array:
    value = jnp.asarray(function(layout.unravel(theta)), theta.dtype)
    if value.size != 1:
        raise ValueError(f"The function must return one number, but returned shape {value.shape}. Take them in turn.")
    return value.reshape(())


@jax_kernel
def _slopes(function: Callable[[Tree], Any], theta: Array, *, layout: Layout) -> Array:
    return jax.grad(lambda theta: _evaluated(function, theta, layout=layout))(theta)


@node
class Spring(Penalty):
    """The penalty ((target − quantity)/spread)²/2, on the scale where the quantity has no bounds."""

    quantity: Quantity
    target: Any  # on that scale
    spread: Any  # the spring's standard deviation

    is_kept: ClassVar[bool] = False

    def stretch(self, value: Array) -> Array:
        """How far the quantity falls short of the target, in the spring's standard deviations."""
        return (self.target - self.quantity.limits.to_line(value)) / self.spread

    def value(self, point: Point) -> Array:
        return self.stretch(self.quantity.at(point.theta, point.transform.layout)) ** 2 / 2

    @property
    def has_products(self) -> bool:
        return self.quantity.function is None

    def products(self, point: Point, directions: Array) -> tuple[Array, Array]:
        """For a spring on one entry: the penalty's gradient, and its negated Hessian times each direction."""
        entry, limits = self.quantity.entry, self.quantity.limits
        x, is_pulled = point.theta[entry], xp.arange(len(point.theta)) == entry
        stretch, slope = self.stretch(x), limits.slope(x) / self.spread
        curvature = slope * (slope - stretch * limits.log_slope_change(x))
        return xp.where(is_pulled, -stretch * slope, 0), xp.where(is_pulled, -curvature * directions, 0)


def with_springs(problem: Problem, *springs: Spring) -> Problem:
    return replaced(problem, penalty=(*problem.penalty, *springs))


def ready_for_springs(problem: Problem, *quantities: Quantity) -> Problem:
    """The examined problem, with a method that takes penalties, and programs that depend on the quantities' code."""
    if problem.plan.method.by_closed_form or not problem.plan.method.iterative:
        problem = problem.with_method(METHODS["newton" if problem.plan.hessian else "lbfgs"])
    if all(quantity.function is None for quantity in quantities):
        return problem
    one = np.ones((), problem.rows.dtype)
    pulled = with_springs(problem, *(Spring(quantity, one, one) for quantity in quantities))
    pulled = pulled.replanned(has_user_code=True)
    return replaced(examined(pulled, members.member_shapes(pulled)), penalty=problem.penalty)
