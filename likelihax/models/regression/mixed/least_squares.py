"""The errors of a linear mixed model: its fixed effects' are those of generalised least squares, as in lme4."""

from typing import NamedTuple

from jax import Array

from likelihax.engine.objective.objective import Objective
from likelihax.support.execution.control import xp
from likelihax.support.numerics.linalg import inverse_root


class GeneralisedLeastSquares(NamedTuple):
    """Errors for which the fixed effects and the variances are taken to be uncorrelated."""

    variances: tuple[str, ...]  # the paths that the other entries' errors take as known

    @property
    def name(self) -> str:
        return "gls"

    def bread(self, objective: Objective, information: Array) -> Array:
        """The information over the free coordinates, with zeros between the variances and the other entries."""
        is_variance = xp.asarray(objective.transform.layout.mask(self.variances, ""))[objective.owners]
        return xp.where(is_variance == is_variance[:, None], information, 0)

    def covariance(self, objective: Objective, cov: Array) -> Array:
        """The variances' own block of the covariance, and that of the other entries given the variances."""
        is_variance = objective.transform.layout.mask(self.variances, "")
        explained_root = cov[:, is_variance] @ inverse_root(cov[is_variance][:, is_variance])
        return xp.where(
            is_variance == is_variance[:, None], cov - xp.where(is_variance, 0, explained_root @ explained_root.T), 0
        )
