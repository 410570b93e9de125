"""The delta method."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.parameters.constraints import Constraint
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.intervals import Range, standard_errors
from likelihax.inference.covariance import Covariance
from likelihax.inference.refit import as_fit
from likelihax.support.display.group_labels import batch_summary
from likelihax.support.display.tables import Printed, Table
from likelihax.support.execution.control import synchronous, without_compiling, xp
from likelihax.support.numerics.linalg import matmul
from likelihax.support.trees import Tree, node, static


@node
class Derived(Printed):
    """The `value` of a function of the parameters and its `stderr`, as `delta` returns them."""

    value: Array
    stderr: Array
    _df: Any  # of Student's t, where that takes the normal's place
    _shape: tuple[int, ...] = static()
    _constraint: Constraint = static()

    def conf_int(self, level: float = 0.95) -> tuple[Array, Array]:
        """Wald limits (low, high), on the scale that keeps them inside the constraint."""
        positions = np.arange(np.prod(self._shape, dtype=int)).reshape(self._shape)
        groups = self._constraint.group(positions)
        low, high = np.empty((2, positions.size))
        low[groups], high[groups] = self._constraint.limits(groups.shape[1])
        return Range(low[positions], high[positions]).wald(self.value, self.stderr, level, self._df)

    def summary(self, level: float = 0.95) -> Table:
        """Each value with its error and limits: text when printed, a table in a notebook."""
        low, high = self.conf_int(level)
        counter = ",".join(["fit"] * (self.value.ndim > len(self._shape)) + ["entry"] * bool(self._shape))
        columns = {"value": self.value, "stderr": self.stderr, "low": low, "high": high}
        notes = [f"low and high are {100 * level:g}% Wald limits."]
        return batch_summary("Delta method", columns, None, notes, counter=counter)


def linearised(result: Fit, function: Callable[[Tree], Any]) -> tuple[Array, Array]:
    """The function's value at each fit's estimate, and its Jacobian in the flat parameters: (..., entries, p)."""
    layout, dtype = result._labels.layout, result.loglik.dtype
    units = jax.device_put(layout.split(np.eye(layout.size, dtype=dtype)))

    def of_fit(arrays: tuple[Array, ...]) -> tuple[Array, Array]:
        def push(tangents: tuple[Array, ...]) -> tuple[Array, Array]:
            return jax.jvp(lambda leaves: jnp.asarray(function(layout.assemble(leaves)), dtype), (arrays,), (tangents,))

        return jax.vmap(push, out_axes=(None, 0))(units)

    mapped: Any = of_fit
    for _ in result.status.shape:
        mapped = jax.vmap(mapped)
    value, slopes = mapped(jax.device_put(result._params))
    return value, without_compiling(lambda slopes: slopes.reshape(*result.status.shape, layout.size, -1).mT, slopes)


def with_gaps(jacobian: Array, covariance: Covariance) -> Array:
    """The Jacobian, with NaN for a function that has no standard error, and 0 for an entry that cannot move."""
    is_fixed = (xp.diagonal(covariance.cov, 0, -2, -1) == 0) & ~covariance.unknown
    return xp.where(covariance.misses(jacobian)[..., None], np.nan, xp.where(is_fixed[..., None, :], 0, jacobian))


def range_of(constraint: Constraint | None) -> Constraint:
    """The user's constraint on a derived quantity, checked; for None, one that allows every value."""
    if not isinstance(constraint, Constraint | None):
        raise ValueError(f"constraint must be a call such as lhx.positive(); got {constraint!r}.")
    return constraint or Constraint()


@synchronous
def delta(result: Fit, function: Callable[[Tree], Any], constraint: Constraint | None = None) -> Derived:
    """A function g of the estimate, with the delta method's standard error √(∇g' · cov · ∇g).

    The error is NaN where g depends on a flagged parameter, unless a formula's aliased columns leave g estimable.

    Args:
        result: A fit, a batch of fits, or a formula's fit.
        function: g, a JAX function of the parameters that returns an array of any shape.
        constraint: The range of g, such as `lhx.positive()`, which `conf_int` then stays in.

    >>> result = lhx.fit(lhx.Logistic(), None, ([0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]))
    >>> odds_ratio = lhx.delta(result, lambda p: jnp.exp(p.coef[0]), lhx.positive())
    >>> print(f"{odds_ratio.value:.2f}", *(f"{limit:.2f}" for limit in odds_ratio.conf_int()))
    9.00 0.37 220.93
    """
    fit, constraint = as_fit(result, "delta"), range_of(constraint)

    def errors(value: Array, jacobian: Array, covariance: Covariance) -> Array:
        jacobian = with_gaps(jacobian, covariance)
        variances = xp.maximum(xp.sum(matmul(jacobian, covariance.cov) * jacobian, axis=-1), 0)
        return standard_errors(variances).reshape(value.shape)

    covariance = Covariance.of(result, "delta")
    value, jacobian = linearised(fit, function)
    stderr = without_compiling(errors, value, jacobian, covariance)
    df = fit._freedom and without_compiling(
        lambda freedom, slopes: freedom.of(slopes).reshape(value.shape), fit._freedom, jacobian
    )
    return Derived(value, stderr, df, value.shape[fit.status.ndim :], constraint)
