"""The covariance of a regression with a wide factor, on the host and without a matrix of rows by levels."""

import numpy as np
import scipy
from jax import Array

from likelihax.engine.curvature.eliminated import Eliminated, covariance, in_natural_units
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.inference.refit import Refit
from likelihax.support.execution.control import xp

_ROWS_AT_ONCE = 256


class WideCurvature:
    """As `Curvature`, with the inverse of the information kept as diag(diagonal) + roots·roots', over θ."""

    def __init__(self, again: Refit) -> None:
        problem, result, matches = again
        objective, u = Objective.at(problem, first_theta(problem))
        wide, self._objective, self._u = problem.plan.wide_coordinates, objective, u
        local = Eliminated.at(objective.holding_entries(result._on_bound, u), u, wide)
        self._diagonal, self._roots = in_natural_units(objective, local)
        flagged, has_axes = result._flat(result._flagged), result._rank < len(u)
        aliased = flagged & objective.entries_of(local.vacant(wide) | local.arbitrary()) & ~result._on_bound & has_axes
        vacant = np.arange(len(u))[:, None] == np.flatnonzero(local.vacant(wide))
        flat = objective.likelihood.moves(u, xp.hstack([local.schur.axes[:, local.schur.flat], vacant]))
        self.null_space = np.where(aliased[:, None], flat, 0)
        self.unknown = ~(matches & (result.converged | result._at_supremum)) | (flagged & ~aliased)

    def observed(self) -> Array:
        """The covariance from the observed information."""
        return covariance(self._diagonal, self._roots)

    def sandwich(self, copies: Array, sizes: Array, ways: list[tuple[Array | None, Array]]) -> np.ndarray:
        """The sandwich covariance, summed over `ways` of clustering the rows: each has codes, or None, and a factor.

        A row stands for `copies` draws, each of which has the weight `sizes`.
        """
        likelihood, size = self._objective.likelihood, len(self._diagonal)
        params = likelihood.transform.layout.unravel(likelihood.inner(self._u))
        scores = likelihood.model.row_scores(params, likelihood.prepared.whole.data).tocsr()  # type: ignore[union-attr]
        scores = (scores * sizes[:, None]).tocsr()
        # A row's effect is its first part plus roots·(its second). The first has one entry, and the second is short.
        effects = scipy.sparse.hstack([scores * self._diagonal, scipy.sparse.csr_array(scores @ self._roots)], "csr")
        effects.eliminate_zeros()
        middle = np.zeros((effects.shape[1],) * 2, copies.dtype)
        for codes, factor in ways:
            sums = effects * copies[:, None]
            if codes is not None:
                sums = scipy.sparse.csr_array((np.ones_like(copies), (codes, np.arange(len(codes))))) @ sums
            left, right = (float(factor) * sums).T.tocsr(), (effects if codes is None else sums).tocsr()
            for start in range(0, len(middle), _ROWS_AT_ONCE):  # The whole product may be dense, and then is large.
                middle[start : start + _ROWS_AT_ONCE] += (left[start : start + _ROWS_AT_ONCE] @ right).toarray()
        half = middle[:size, size:] + self._roots @ middle[size:, size:] / 2
        cov = np.hstack([half, self._roots]) @ np.hstack([self._roots, half]).T
        cov += middle[:size, :size]
        return cov
