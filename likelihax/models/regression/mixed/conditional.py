"""A regression's rows, given its random effects.

Row i has the predictors η = fixed + Σ aₖuₖ, for standard normal effects u. The sum is over the *slots*, which are the
columns of the random terms. The *loadings* a = L'z are the row's values z in those columns, times the Cholesky factor L
of the effects' covariance. Rows are on the last axis of every array.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.linalg.by_row import flipped, summed, times
from likelihax.linalg.effects import Effects
from likelihax.linalg.precision import Precision
from likelihax.models.regression.core import RegressionCore
from likelihax.models.regression.data import RegressionRows
from likelihax.support.execution.control import xp
from likelihax.support.numerics.links import Parameter


class Rates(NamedTuple):
    """Derivatives in each row's predictors and loadings, or the rates at which those move."""

    fixed: Array  # (predictors, n)
    loadings: Array  # (slots, n)


class Conditional(NamedTuple):
    """The likelihood of the rows, as a function of the effects."""

    model: RegressionCore
    rows: RegressionRows
    fixed: tuple[Parameter, ...]  # the family's parameters, with all effects at 0
    loadings: Array  # (slots, n)
    targets: tuple[int, ...]  # each slot's predictor
    effects: Effects
    cross_block: Any  # the `CrossBlock` that the host keeps, or None

    @property
    def varying(self) -> list[int]:
        """The predictors that have effects."""
        return sorted(set(self.targets))

    @property
    def is_quadratic(self) -> bool:
        """Whether the rows are Gaussian in the effects: one Newton step finds the mode, and Laplace is exact."""
        return self.model.is_linear and not any(self.targets) and self.rows.censored is None

    def collected(self, slots: Array) -> Array:
        """From (slots, ...) to (varying, ...): the sum over each predictor's slots."""
        if len(self.varying) == 1:
            return slots if len(slots) == 1 else xp.sum(slots, axis=0, keepdims=True)
        return xp.stack([xp.sum(slots[np.equal(self.targets, target)], axis=0) for target in self.varying])

    def into_all(self, varying: Array) -> Array:
        """From (varying, ...) to (predictors, ...), with zeros for the predictors that have no effects."""
        if len(varying) == len(self.fixed):
            return varying
        parts = dict(zip(self.varying, varying, strict=True))
        return xp.stack([parts.get(j, xp.zeros_like(varying[0])) for j in range(len(self.fixed))])

    def of_varying(self, predictors: Array) -> Array:
        """From (predictors, ...) to (varying, ...)."""
        return predictors[self.targets[0]][None] if len(self.varying) == 1 else predictors[np.array(self.varying)]

    def at_slots(self, varying: Array) -> Array:
        """From (varying, ...) to (slots, ...): each slot gets its predictor's. A lone one is left to broadcast."""
        return varying if len(varying) == 1 else varying[np.searchsorted(self.varying, self.targets)]

    def pulled(self, slots: Array, predictors: Array) -> Array:
        """(slots, n): each slot's values times those of its predictor."""
        return slots * self.at_slots(self.of_varying(predictors))

    def of_pairs(self, varying: Array) -> Array:
        """From (varying, predictors, n) to (varying, varying, n)."""
        return flipped(self.of_varying(flipped(varying)))

    def between_slots(self, pairs: Array) -> Array:
        """From (varying, varying, n) to (slots, slots, n). A lone pair is left to broadcast."""
        return flipped(self.at_slots(flipped(self.at_slots(pairs))))

    def times_each(self, matrices: Array, slots: Array) -> Array:
        """(slots, varying, n): each row's matrix times its numbers in the slots of one varying predictor at a time."""
        if len(self.varying) == 1:
            return times(matrices, slots)[:, None]
        parts = (slots * np.equal(self.targets, target)[:, None] for target in self.varying)
        return xp.stack([times(matrices, part) for part in parts], axis=1)

    def scattered(self, slots: Array) -> Array:
        """From (slots, n) to (effects,): the sum over the rows that have each effect."""
        return summed(slots, self.effects.index, len(self.effects.owners))

    def by_block(self, of_rows: Array, of_effects: Array) -> Array:
        """(blocks,): each block's sum over its rows, plus that over its effects."""
        count = len(self.effects.sizes)
        return summed(of_rows, self.effects.blocks, count) + summed(of_effects, self.effects.owners, count)

    def moved(self, parameters: tuple[Parameter, ...], moves: Array) -> tuple[Parameter, ...]:
        """The parameters, with `moves` added to the `varying` predictors."""
        changes = dict(zip(self.varying, moves, strict=True))
        return tuple(
            parameter._replace(eta=parameter.eta + changes[j]) if j in changes else parameter
            for j, parameter in enumerate(parameters)
        )

    def parameters(self, at_rows: Array) -> tuple[Parameter, ...]:
        """The family's parameters in each row, given the effects (slots, n) in its slots."""
        return self.moved(self.fixed, self.collected(self.loadings * at_rows))

    def logs(self, parameters: tuple[Parameter, ...]) -> Array:
        """Each row's log-likelihood, weighted."""
        return self.effects.weights * self.model._logs(self.rows, parameters)

    def jet(self, parameters: tuple[Parameter, ...]) -> tuple[Array, Array]:
        """The slopes s (predictors, n) and the negated second derivatives W (predictors, predictors, n) of `logs`."""
        shape = np.broadcast_shapes(*(np.shape(parameter.eta) for parameter in parameters))
        slopes, curvatures = self.model._jet(self.rows, parameters, xp.broadcast_to(self.effects.weights, shape))
        return xp.stack(slopes), xp.stack([xp.stack(row) for row in curvatures])

    def gradient(self, effects: Array, slopes: Array) -> Array:
        """The gradient of the joint log-density in the effects: Σ a·s − u."""
        return self.scattered(self.pulled(self.loadings, slopes)) - effects

    def precision(self, curvatures: Array) -> Precision:
        """The negated Hessian of the joint log-density in the effects: H = I + Σ a'Wa."""
        between = self.between_slots(self.of_pairs(self.of_varying(curvatures)))
        return Precision(self.effects, between * self.loadings * self.loadings[:, None], self.cross_block)
