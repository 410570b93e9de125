"""Gaussian discriminant analysis."""

from dataclasses import KW_ONLY
from typing import Any, NamedTuple, Self

from jax import Array

from likelihax.densities.base import Density
from likelihax.densities.gaussian import Gaussian
from likelihax.densities.multivariate import MultivariateGaussian
from likelihax.models.generative.base import Generative
from likelihax.support.inputs.by_name import remembers_columns
from likelihax.support.inputs.settings import one_of, setting
from likelihax.support.trees import Tree, node, replaced, static

_COVARIANCES = ("full", "tied", "diag", "tied_diag")


@remembers_columns
class GDAParams(NamedTuple):
    """The classes' probabilities (K,), their means (K, d), and the covariance in the shape that `GDA` gives."""

    prior: Array
    mean: Array
    cov: Array


@node
class GDA(Generative):
    """log p(x, y) = log prior[y] + log N(x; mean[y], cov[y]), for data (X, y) with labels 0 … K − 1.

    This is Gaussian discriminant analysis.

    Args:
        covariance: "full" (QDA) gives `cov` the shape (K, d, d), "tied" (LDA) (d, d), "diag" (K, d), and
            "tied_diag" (d,).
        shrinkage: s, from 0 to below 1. A covariance S becomes (1 − s)·S + s·T, where T is the diagonal of the
            variances over all rows.
        n_classes: K; by default it is read from the labels.
        missing: Whether a NaN in X is a missing value, which is then integrated out.
        penalty: Added to any that `fit` is given.

    >>> model = lhx.GDA()
    >>> result = lhx.fit(model, None, ([0, 2, 4, 6], [0, 0, 1, 1]))
    >>> result.params.mean.tolist(), model.predict_proba(result.params, [4]).tolist()
    ([[1.0], [5.0]], [[0.018, 0.982]])
    """

    covariance: str = static(default="full")
    shrinkage: Any = 0.0
    _: KW_ONLY
    n_classes: int | None = static(default=None)
    missing: bool = static(default=False)
    penalty: Any = None

    def __post_init__(self) -> None:
        one_of("covariance", self.covariance, _COVARIANCES)
        object.__setattr__(self, "shrinkage", setting("shrinkage", self.shrinkage, below=1))
        self._check_n_classes()

    @property
    def density(self) -> Density:  # type: ignore[override]
        """The Gaussian density of a class, in the form that `covariance` names."""
        family = Gaussian if self.covariance.endswith("diag") else MultivariateGaussian
        return replaced(family(missing=self.missing, tied=self.covariance.startswith("tied")), shrinkage=self.shrinkage)

    def _with_density(self, density: Density) -> Self:
        return replaced(self, missing=density.missing)

    def _path(self, density_path: str) -> str:
        return "cov" if density_path == "var" else density_path

    def _of_density(self, params: Tree) -> Tree:
        return self.density.Params(params.mean, params.cov)  # type: ignore[attr-defined]

    def _join(self, prior: Array, of_density: Tree) -> GDAParams:
        return GDAParams(prior, *of_density)
