"""The discriminative model that has a generative classifier's posterior."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.comparison.blend import generative_part
from likelihax.densities.base import Density
from likelihax.engine.protocol import ColumnNames
from likelihax.models.classifier import Classifier
from likelihax.models.linear import LinearParams
from likelihax.models.logistic import Logistic
from likelihax.models.maxent import MaxEnt, MaxEntParams
from likelihax.models.softmax import Softmax
from likelihax.support.trees import Tree, is_traced, node, static


@node
class SufficientFeatures:
    """(T(x), 1) in the block of class y, and zeros in the others. Class 0 has no block."""

    density: Density
    params: Tree
    n_classes: int = static()

    def __call__(self, x: Array, y: Array) -> Array:
        row = jnp.ravel(x)[None].astype(jnp.result_type(x, *jax.tree.leaves(self.params)))
        statistics = jnp.append(self.density.class_sufficient(self.params, row), 1)
        return jnp.outer(y == jnp.arange(1, self.n_classes), statistics).ravel()


@node
class SufficientMaxEnt(MaxEnt):
    """A `MaxEnt` that reads and checks X as its density does."""

    features: SufficientFeatures

    def _read(self, X: Any) -> tuple[Any, ColumnNames]:
        return self.features.density.read(X, "X")

    def _check_inputs(self, x: Any, used: Any, columns: ColumnNames, params: Tree = None) -> None:
        super()._check_inputs(x, used, columns)
        if not is_traced(self.features):
            self.features.density.check_values(x, "X", used, columns, jax.device_get(self.features.params))

    def _n_columns(self, params: Tree) -> int:
        super()._n_columns(params)
        return self.features.density.n_columns(self.features.params)


def twin(model: Any, params: Tree) -> tuple[Classifier, Tree]:
    """A discriminative model and its parameters, with exactly the posterior of a generative one on complete rows.

    Each class has log p(x | k) = coef[k]·T(x) + intercept[k] + h(x), and h cancels from the posterior. Where T(x) is x
    the twin is `Logistic` or `Softmax`; otherwise it is a `MaxEnt` on T(x). Fit it to get the discriminative estimate.

    >>> model = lhx.NaiveBayes(lhx.Poisson())
    >>> logistic, params = lhx.twin(model, lhx.fit(model, None, ([1, 3, 5, 7], [0, 0, 1, 1])).params)
    >>> type(logistic).__name__, params.coef.tolist(), float(params.intercept)
    ('Logistic', [1.098612], -4.000)
    """
    model = generative_part(model, "twin")
    params = jax.tree.map(lambda leaf: 1.0 * jnp.asarray(leaf), params)
    n_classes, of_density = len(params.prior), model._of_density(params)
    no_rows = jnp.zeros((1, 0, model._n_columns(params))) * params.prior[0]  # traced if the parameters are
    density = model.density.sized(no_rows, np.zeros((1, 0), bool), of_density)

    coef, intercept = density.natural(of_density)
    intercept += jnp.log(params.prior)
    finite = jnp.isfinite(coef).all(axis=1) & jnp.isfinite(intercept)
    if not is_traced(finite) and not finite.all():
        remedies = " ".join(remedy for remedy in (density.zero_remedy, density.collapse_remedy) if remedy)
        raise ValueError(
            f"Class {np.argmin(finite)} has a probability, rate or variance of 0, so the twin's coefficients would be "
            f"infinite. {remedies if params.prior.all() else 'Leave out the class that has no rows.'}"
        )
    coef, intercept = (jnp.where(finite.all(), part, jnp.nan) for part in (coef, intercept))

    # A linear model takes columns by position, and a density that knows them by name may have reordered them.
    if not density.is_linear or getattr(density, "names", None):
        blocks = jnp.column_stack([coef, intercept])
        features = SufficientFeatures(density, of_density, n_classes)
        return SufficientMaxEnt(features, n_classes), MaxEntParams((blocks[1:] - blocks[0]).ravel())
    if n_classes == 2:
        return Logistic(), LinearParams(coef[1] - coef[0], intercept[1] - intercept[0])
    return Softmax(n_classes=n_classes), LinearParams(coef - jnp.mean(coef, axis=0), intercept - jnp.mean(intercept))
