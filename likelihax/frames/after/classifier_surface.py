"""A classifier's fit as a function of rows, with gradients in its parameters by automatic differentiation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from likelihax.densities.binomial import BINOMIAL
from likelihax.densities.family import Family
from likelihax.densities.labels import LabelFamily
from likelihax.engine.parameters.layout import Layout
from likelihax.frames import encoding
from likelihax.frames.after.estimates import Estimates, Inputs, Linearised
from likelihax.support.execution.control import off_host
from likelihax.support.execution.platforms import cheap_options
from likelihax.support.inputs.arrays import rows_of
from likelihax.support.numerics.links import LOG, LOGIT, Parameter


@dataclasses.dataclass(frozen=True)
class ClassifierSurface:
    """A classifier's probabilities in each row. Its methods mirror those of `RegressionSurface`."""

    model: Any
    layout: Layout
    classes: np.ndarray
    estimates: Estimates

    def log_proba(self, inputs: Inputs, members: np.ndarray) -> Linearised:
        """Each row's log-probabilities (n, K), and their gradients (n, K, p)."""
        return self._run(lambda logs, theta, x, _: logs(theta, x), inputs, inputs, members)

    def mean(self, inputs: Inputs, members: np.ndarray) -> Linearised:
        """Each row's probabilities, and their gradients."""
        logs, gradient = self.log_proba(inputs, members)
        return np.exp(logs), np.where(logs[..., None] == -np.inf, 0, np.exp(logs)[..., None] * gradient)

    def slope(self, inputs: Inputs, changes: Inputs, members: np.ndarray) -> Linearised:
        """The probabilities' derivatives as the inputs move at the rates `changes`, and the gradients of those."""
        return self._run(_probability_slopes, inputs, changes, members)

    def distribution(self, inputs: Inputs, members: np.ndarray) -> tuple[Family, tuple[Parameter, ...]]:
        """The family of the labels, and its parameters in each row."""
        blocks = self.estimates.blocks(len(members), len(self.classes))
        logs = np.concatenate([self.log_proba(rows_of(inputs, block), members[block])[0] for block in blocks]).T
        if len(logs) == 2:
            return BINOMIAL, (Parameter(LOGIT, logs[1] - logs[0]),)
        return LabelFamily(len(logs)), tuple(Parameter(LOG, of_class) for of_class in logs)

    def _run(self, function: Callable[..., Any], inputs: Inputs, changes: Inputs, members: np.ndarray) -> Linearised:
        """The values and gradients of `function(log_proba, θ, inputs, changes)`, which is compiled once."""
        theta = self.estimates.theta[0 if len(self.estimates.theta) == 1 else members]
        if (key := function.__code__) not in self._programs:
            self._programs[key] = jax.jit(
                functools.partial(self._linearised, function), compiler_options=cheap_options()
            )
        with off_host():
            gradient, values = self._programs[key](theta, *jax.tree.map(np.asarray, (inputs, changes)))
        return np.asarray(values, float), np.asarray(gradient, float)

    @functools.cached_property
    def _programs(self) -> dict[Any, Any]:
        return {}

    def _linearised(self, function: Callable[..., Any], theta: Any, x: Any, change: Any) -> Any:
        """The function's Jacobian in θ, and then its values. A θ with two axes has a row for each row of x."""
        if theta.ndim == 2:
            found = jax.vmap(functools.partial(self._linearised, function))(
                theta, *rows_of((x, change), np.s_[:, None])
            )
            return found[0][:, 0], found[1][:, 0]

        def logs(theta: Any, x: Any) -> Any:
            return encoding.class_log_proba(self.model, self.layout.unravel(theta), *x)

        return jax.jacfwd(lambda theta: (function(logs, theta, x, change),) * 2, has_aux=True)(theta)


def _probability_slopes(logs: Callable[..., Any], theta: Any, x: Any, change: Any) -> Any:
    return jax.jvp(lambda x: jnp.exp(logs(theta, x)), (x,), (change,))[1]
