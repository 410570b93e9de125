"""Gaussian discriminant analysis."""

from typing import Any, NamedTuple

import jax
from jax import Array

from likelihax.densities.base import Density
from likelihax.densities.gaussian import Gaussian, MultivariateGaussian
from likelihax.models.generative import Generative
from likelihax.support.arrays import setting
from likelihax.support.trees import Tree, node, static

_COVARIANCES = ("full", "tied", "diag", "tied_diag")


class GDAParams(NamedTuple):
    prior: Array
    mean: Array
    cov: Array


@node
class GDA(Generative):
    """log p(x, y) = log prior[y] + log N(x; mean[y], cov[y]), for data (X, y) with labels 0 … K − 1.

    `cov` has shape (K, d, d) for `covariance="full"` (QDA), (d, d) for "tied" (LDA), (K, d) for "diag" and (d,) for
    "tied_diag". `shrinkage` s gives (1 − s)·S + s·T, where T is the diagonal of the variances over all rows.

    >>> model = lhx.GDA()
    >>> result = lhx.fit(model, None, ([0, 2, 4, 6], [0, 0, 1, 1]))
    >>> result.params.mean.tolist(), model.predict_proba(result.params, [4]).tolist()
    ([[1.0], [5.0]], [[0.018, 0.982]])
    """

    covariance: str = static(default="full")
    shrinkage: Any = 0.0
    n_classes: int | None = static(default=None)
    penalty: Any = None

    def __post_init__(self) -> None:
        if self.covariance not in _COVARIANCES:
            raise ValueError(
                f"covariance must be one of {', '.join(map(repr, _COVARIANCES))}; got {self.covariance!r}."
            )
        object.__setattr__(self, "shrinkage", setting("shrinkage", self.shrinkage, below=1))
        self._check_n_classes()

    @property
    def density(self) -> Density:  # type: ignore[override]
        family = Gaussian if self.covariance.endswith("diag") else MultivariateGaussian
        return jax.tree.map(lambda _: self.shrinkage, family(tied=self.covariance.startswith("tied")))

    def _path(self, density_path: str) -> str:
        return "cov" if density_path == "var" else density_path

    def _of_density(self, params: Tree) -> Tree:
        return self.density.Params(params.mean, params.cov)  # type: ignore[attr-defined]

    def _join(self, prior: Array, of_density: Tree) -> GDAParams:
        return GDAParams(prior, *of_density)
