"""The working model of a mixed fit: what its random effects take from each fixed column, and what they leave.

With the working weights W and the loadings A, the effects have the precision H = I + A'WA. The columns X have the
modes U = H⁻¹A'WX and the remainders R = X − AU, and the fixed effects have the information X'V⁻¹X = R'WR + U'U.
"""

import functools
from typing import Any

import numpy as np
import scipy

from likelihax.frames.after.cases import Cases
from likelihax.frames.after.levels import cells_of
from likelihax.frames.after.random_effects import (
    all_effects,
    cholesky_factors,
    columns_at,
    conditional_modes,
    loadings_of,
    require_mixed,
)
from likelihax.frames.after.working import (
    CentredColumns,
    fitted_rows,
    fixed_parameters,
    grams,
    whitening,
    working_weights,
)
from likelihax.frames.design.random_terms import RandomRows, effects_of
from likelihax.frames.record import FitRecord
from likelihax.linalg.by_row import summed, times
from likelihax.linalg.cross_block import cross_block_of
from likelihax.linalg.effects import Effects
from likelihax.linalg.precision import Precision
from likelihax.models.regression.mixed.restricted import fitted_by_effects
from likelihax.support.execution.draws import open_uniforms
from likelihax.support.inputs.arrays import Named
from likelihax.support.numerics.links import Parameter

_NEGLIGIBLE = 1e-8  # as a share of a sum of squares


def is_exact(fitted: FitRecord) -> bool:
    """Whether the working model is the model itself: a linear one, whose weights do not depend on its effects."""
    return require_mixed(fitted, "This").is_linear and fitted_rows(fitted).censored is None


def parameters_at_modes(fitted: FitRecord) -> tuple[Parameter, ...]:
    """The family's parameters at the effects' modes; or without the effects, if the working weights ignore them."""
    return fixed_parameters(fitted) if is_exact(fitted) else conditional_modes(fitted).parameters


class Projection:
    """The fixed columns' regression on the random effects. It runs on the host.

    Effects in other predictors than the first are taken as known.
    """

    def __init__(self, fitted: FitRecord, weights: np.ndarray, effects: Effects, members: np.ndarray) -> None:
        """`effects` and `members` may be of more rows than were fitted. Those come last, and have no weight."""
        self.fitted, self.effects, self.members = fitted, effects, members
        self.weights: Any = np.pad(weights, (0, len(members) - len(weights)))
        self.is_first = np.equal(require_mixed(fitted, "This").targets, 0)[:, None]
        self.factors = np.nan_to_num(cholesky_factors(fitted), posinf=0, neginf=0)
        self.loadings = a = loadings_of(self.factors, np.asarray(effects.z), members) * self.is_first
        self.precision = Precision(effects, self.weights * a * a[:, None], cross_block_of(effects))

    @classmethod
    def of(cls, fitted: FitRecord, beside: Cases | None = None) -> "Projection":
        """The projection for the fitted rows, followed by any rows `beside`, whose levels the fit must have seen."""
        kept, design = fitted._kept("random="), fitted._design
        weights = working_weights(fitted, parameters_at_modes(fitted))
        if beside is None:
            return cls(fitted, weights, all_effects(fitted), kept.members)
        ends, random = np.cumsum([len(term.columns) for term in design.randoms]), []
        columns = np.split(columns_at(fitted, beside), ends[:-1], axis=1)
        for term, rows, z in zip(design.randoms, kept.rows.random, columns, strict=True):
            codes = cells_of(term.keys, beside, design.levels_of(term.keys), "drop it")[:, 1:]
            random.append(
                RandomRows(Named(np.vstack([rows.z.values, z]), term.columns), np.vstack([rows.codes, codes]))
            )
        members, counts = np.append(kept.members, beside.members), np.pad(kept.weights, (0, len(beside.members)))
        return cls(fitted, weights, effects_of(design.randoms, random, counts, members=members), members)

    @functools.cached_property
    def columns(self) -> CentredColumns:
        """The fixed columns X, which are 0 in any rows beyond the fitted ones."""
        kept = self.fitted._kept("This")
        columns = CentredColumns.of(self.fitted, kept.rows.data, kept.members)
        return columns._replace(x=np.pad(columns.x, ((0, 0), (0, len(self.members) - len(kept.members)))))

    @functools.cached_property
    def fitted_columns(self) -> tuple[Any, Any]:
        """The columns' modes U', which are (k, effects), and their remainders R', which are (k, n)."""
        if not len(x := self.columns.x):
            return np.zeros((0, len(self.effects.owners))), x
        return fitted_by_effects(self.precision, self.loadings, self.weights, x)

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """Each effect's fit."""
        owners = np.zeros(len(self.effects.owners), int)
        owners[self.effects.index] = self.members
        return owners

    def information(self) -> np.ndarray:
        """(fits, k, k): the fixed effects' information, X'V⁻¹X."""
        modes, remainders = self.fitted_columns
        return grams(remainders * self.weights, remainders, self.members) + grams(modes, modes, self.owners)

    def change_with_weights(self, growth: np.ndarray) -> np.ndarray:
        """The information's derivative, as the logs of the weights rise at these rates."""
        remainders = self.fitted_columns[1]
        return grams(remainders * self.weights * growth, remainders, self.members)

    def change_with_factor(self, row: int, column: int) -> np.ndarray:
        """The information's derivative in one entry of the effects' Cholesky factor."""
        (modes, remainders), z = self.fitted_columns, self.effects.z[row] * self.is_first[row]
        half = grams(remainders * self.weights * z, modes[:, self.effects.index[column]], self.members)
        return -(half + half.mT)

    def confounded(self) -> np.ndarray:
        """(fits, p): a mask of the fixed effects that are confounded with a random term, which their columns span."""
        (x, moves, _), weights, owners = self.columns, self.weights, self.owners
        roots, found = whitening(grams(x * weights, x, self.members)), np.zeros(moves.shape[::2], bool)
        for z, index in zip(self.effects.z * self.is_first, self.effects.index, strict=True):
            totals = np.array([summed(column * weights * z, index, len(owners)) for column in x])
            explained = roots.mT @ grams(totals, totals, owners) @ roots
            is_spanned = np.trace(explained, 0, 1, 2) > (1 - _NEGLIGIBLE) * np.bincount(self.members, weights * z**2)
            slopes = roots.mT @ moves
            explained_part = np.sum(slopes * (explained @ slopes), axis=1)
            threshold = _NEGLIGIBLE * np.sum(slopes**2, axis=1) * np.trace(explained, 0, 1, 2)[:, None]
            found |= is_spanned[:, None] & (explained_part > threshold)
        return found

    def deviations(self, key: Any) -> np.ndarray:
        """(n, slots): each row's effects less their modes, in one draw of all of them given the responses."""
        size, index = len(self.effects.owners), self.effects.index
        normals = scipy.special.ndtri(open_uniforms(key, size + len(self.members), stream=2))
        pulls = normals[:size] + summed(self.loadings * np.sqrt(self.weights) * normals[size:], index, size)
        drawn = self.precision.solve(pulls)[index] * self.is_first
        return np.asarray(times(np.moveaxis(self.factors[self.members], 0, -1), drawn)).T
