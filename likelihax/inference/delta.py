"""The delta method."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.parameters.constraints import Constraint
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.intervals import Range, standard_errors
from likelihax.inference.refit import require_fit
from likelihax.support.control import without_compiling, xp
from likelihax.support.linalg import matmul
from likelihax.support.trees import Tree, node, static

T = TypeVar("T")


@node
class Derived:
    """A function of the parameters, with its error."""

    value: Array
    stderr: Array
    _shape: tuple[int, ...] = static()
    _constraint: Constraint = static()

    def conf_int(self, level: float = 0.95) -> tuple[Array, Array]:
        """Wald limits (low, high), on the scale that keeps them inside the constraint."""
        positions = np.arange(np.prod(self._shape, dtype=int)).reshape(self._shape)
        groups = self._constraint.group(positions)
        low, high = np.empty((2, positions.size))
        low[groups], high[groups] = self._constraint.limits(groups.shape[1])
        return Range(low[positions], high[positions]).wald(self.value, self.stderr, level)


def linearised(caller: str, result: Fit, function: Callable[[Tree], Any], finish: Callable[..., T]) -> T:
    """`finish(value, jacobian, cov)` for each fit, over the flat entries and with the flagged ones zeroed in `cov`.

    An entry of the value that depends on a parameter without an error has NaN in its row of the Jacobian.
    """
    require_fit(result, caller)
    if result.cov is None:
        raise ValueError(f"{caller} needs the fit's covariance, which was not computed. Fit with stderr=True.")
    if result.status.ndim:
        return jax.vmap(lambda member: linearised(caller, member, function, finish))(result)
    layout, dtype = result._labels.layout, result.cov.dtype

    def push(tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        arrays = jax.device_put(result._params)
        return jax.jvp(lambda arrays: jnp.asarray(function(layout.assemble(arrays)), dtype), (arrays,), (tangents,))

    def with_errors(value: Array, slopes: Array, cov: Array) -> T:
        jacobian, variances = slopes.reshape(layout.size, -1).T, xp.diagonal(cov)
        jacobian = xp.where(xp.isnan(variances) & (jacobian != 0), np.nan, xp.where(variances == 0, 0, jacobian))
        return finish(value, jacobian, xp.nan_to_num(cov))

    value, slopes = jax.vmap(push, out_axes=(None, 0))(jax.device_put(layout.split(np.eye(layout.size, dtype=dtype))))
    return without_compiling(with_errors, value, slopes, result.cov)


def delta(result: Fit, function: Callable[[Tree], Any], constraint: Constraint | None = None) -> Derived:
    """g(estimate), of any shape, with the standard error √(∇g' · cov · ∇g). It takes a batch too.

    The error is NaN where g depends on a flagged parameter. `constraint` is the range of g, and keeps `conf_int` in it.

    >>> result = lhx.fit(lhx.Logistic(), None, ([0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]))
    >>> odds_ratio = lhx.delta(result, lambda p: jnp.exp(p.coef[0]), lhx.positive())
    >>> print(f"{odds_ratio.value:.2f}", *(f"{limit:.2f}" for limit in odds_ratio.conf_int()))
    9.00 0.37 220.93
    """
    if not isinstance(constraint, Constraint | None):
        raise ValueError(f"constraint must be a call such as lhx.positive(); got {constraint!r}.")

    def derive(value: Array, jacobian: Array, cov: Array) -> Derived:
        variances = xp.maximum(xp.sum(matmul(jacobian, cov) * jacobian, axis=1), 0)
        return Derived(value, standard_errors(variances).reshape(value.shape), value.shape, constraint or Constraint())

    return linearised("delta", result, function, derive)
