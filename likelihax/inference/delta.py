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
from likelihax.inference.refit import require_fit
from likelihax.support.linalg import matmul
from likelihax.support.trees import Tree, node, static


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


def over_batch(function: Callable[[Fit], Any], result: Fit) -> Any:
    for _ in range(result.status.ndim):
        function = jax.vmap(function)
    return function(result)


def linearise(caller: str, result: Fit, function: Callable[[Tree], Any]) -> tuple[Array, Array, Array]:
    """For one fit: the value, its Jacobian over the flat entries, and the covariance with flagged entries zeroed.

    An entry of the value that depends on a parameter without an error has NaN in its row of the Jacobian.
    """
    if result.cov is None:
        raise ValueError(f"{caller} needs the fit's covariance, which was not computed. Fit with stderr=True.")
    theta = result._flat(result._params)

    def flat_function(theta: Array) -> Array:
        return jnp.asarray(function(result._labels.layout.unravel(theta)), theta.dtype)

    jacobian = jax.jacfwd(flat_function)(theta).reshape(-1, len(theta))
    variances = jnp.diagonal(result.cov)
    jacobian = jnp.where(jnp.isnan(variances) & (jacobian != 0), jnp.nan, jnp.where(variances == 0, 0, jacobian))
    return flat_function(theta), jacobian, jnp.nan_to_num(result.cov)


def delta(result: Fit, function: Callable[[Tree], Any], constraint: Constraint | None = None) -> Derived:
    """g(estimate), of any shape, with the standard error √(∇g' · cov · ∇g). It takes a batch too.

    The error is NaN where g depends on a flagged parameter. `constraint` is the range of g, and keeps `conf_int` in it.

    >>> result = lhx.fit(lhx.Logistic(), None, ([0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]))
    >>> odds_ratio = lhx.delta(result, lambda p: jnp.exp(p.coef[0]), lhx.positive())
    >>> print(f"{odds_ratio.value:.2f}", *(f"{limit:.2f}" for limit in odds_ratio.conf_int()))
    9.00 0.37 220.93
    """
    require_fit(result, "delta")
    if not isinstance(constraint, Constraint | None):
        raise ValueError(f"constraint must be a call such as lhx.positive(); got {constraint!r}.")

    def derive(result: Fit) -> Derived:
        value, jacobian, cov = linearise("delta", result, function)
        variances = jnp.maximum(jnp.sum(matmul(jacobian, cov) * jacobian, axis=1), 0)
        return Derived(value, standard_errors(variances).reshape(value.shape), value.shape, constraint or Constraint())

    return over_batch(derive, result)
