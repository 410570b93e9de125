"""The discriminative model that has a generative classifier's posterior."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.densities.base import Density
from likelihax.engine.protocol import ColumnNames
from likelihax.models.classifier import ClassifierModel
from likelihax.models.generative.base import Generative
from likelihax.models.generative.wrapper import generative_part
from likelihax.models.latent.hmm import HMM, in_order_of
from likelihax.models.linear.crf import CRF, CRFParams
from likelihax.models.linear.maxent import MaxEnt, MaxEntParams
from likelihax.models.linear.predictor import LinearParams
from likelihax.models.linear.softmax import Softmax
from likelihax.models.per_class import PerClass
from likelihax.models.regression.logistic import Logistic
from likelihax.support.execution.control import synchronous
from likelihax.support.inputs.by_name import columns_of, remembering
from likelihax.support.inputs.sequences import Sequences
from likelihax.support.inputs.values import FINITE
from likelihax.support.trees import Tree, is_traced, node, static


@node
class StepFeatures:
    """A function from one row, or one step of a sequence, to a density's sufficient statistic T(x)."""

    density: Density
    params: Tree

    def __call__(self, x: Array) -> Array:
        row = jnp.ravel(x)[None].astype(jnp.result_type(x, *jax.tree.leaves(self.params)))
        return self.density.class_sufficient(self.params, row)[0]

    def check(self, x: Any, used: Any, columns: ColumnNames) -> None:
        FINITE.require(x, "X", used, columns)
        if not is_traced(self):
            self.density.check_values(x, "X", used, columns, jax.device_get(self.params))


@node
class SufficientFeatures:
    """(T(x), 1) in the block of class y, and zeros in the others. Class 0 has no block."""

    statistics: StepFeatures
    n_classes: int = static()

    def __call__(self, x: Array, y: Array) -> Array:
        return jnp.outer(y == jnp.arange(1, self.n_classes), jnp.append(self.statistics(x), 1)).ravel()


@node
class SufficientMaxEnt(MaxEnt):
    """A `MaxEnt` that reads and checks X as its density does."""

    features: SufficientFeatures

    def _read(self, X: Any) -> tuple[Any, ColumnNames]:
        return self.features.statistics.density.read(X, "X")

    def _check_inputs(self, x: Any, used: Any, columns: ColumnNames, params: Tree = None) -> None:
        self.features.statistics.check(x, used, columns)

    def _n_columns(self, params: Tree) -> int:
        super()._n_columns(params)
        return self.features.statistics.density.n_columns(self.features.statistics.params)


@node
class SufficientCRF(CRF):
    """A `CRF` that reads and checks its steps as its density does."""

    features: StepFeatures

    def convert(self, data: Any) -> tuple[Sequences, ColumnNames]:
        data = in_order_of(self.features.density, super().convert(data)[0])
        return data, data.columns

    def _check_inputs(self, x: Any, used: Any, columns: ColumnNames, params: Tree = None) -> None:
        self.features.check(x, used, columns)

    def _n_columns(self, params: Tree) -> int:
        return self.features.density.n_columns(self.features.params)


@synchronous
def twin(model: Any, params: Tree) -> tuple[ClassifierModel | CRF, Tree]:
    """A discriminative model and its parameters, with exactly the posterior of a generative one on complete rows.

    Each class has log p(x | k) = coef[k]·T(x) + intercept[k] + h(x), and h cancels from the posterior. Where T(x) is x
    the twin is `Logistic` or `Softmax`; otherwise it is a `MaxEnt` on T(x). Fit it to get the discriminative estimate.
    An HMM's twin is a `CRF` on T(x), which forbids the transitions that are 0.

    Args:
        model: A generative classifier such as `GDA` or `NaiveBayes`, or an `HMM`.
        params: Its parameters, in which no probability, rate or variance of a density may be 0.

    >>> model = lhx.NaiveBayes(lhx.Poisson())
    >>> logistic, params = lhx.twin(model, lhx.fit(model, None, ([1, 3, 5, 7], [0, 0, 1, 1])).params)
    >>> type(logistic).__name__, params.coef.tolist(), float(params.intercept)
    ('Logistic', [1.098612], -4.000)
    """
    floats = jax.tree.map(lambda leaf: 1.0 * jnp.asarray(leaf), params)
    if isinstance(model, HMM):
        crf, crf_params = _crf_twin(model, floats)
        return crf, remembering(crf_params, columns_of(params))
    classifier, classifier_params = _classifier_twin(generative_part(model, "twin"), floats)
    return classifier, remembering(classifier_params, columns_of(params))


def _classifier_twin(model: Generative, params: Tree) -> tuple[ClassifierModel, Tree]:
    n_classes, density_params = len(params.prior), model._of_density(params)
    density, coef, intercept = _natural(model, params)
    intercept += jnp.log(params.prior)

    # A linear model takes columns by position, and a density that knows them by name may have reordered them.
    if not density.is_linear or getattr(density, "names", None):
        blocks = jnp.column_stack([coef, intercept])
        features = SufficientFeatures(StepFeatures(density, density_params), n_classes)
        return SufficientMaxEnt(features, n_classes), MaxEntParams((blocks[1:] - blocks[0]).ravel())
    if n_classes == 2:
        return Logistic(), LinearParams(coef[1] - coef[0], intercept[1] - intercept[0])
    return Softmax(n_classes=n_classes), LinearParams(coef - jnp.mean(coef, axis=0), intercept - jnp.mean(intercept))


def _crf_twin(model: HMM, params: Tree) -> tuple[CRF, CRFParams]:
    density, coef, intercept = _natural(model, params)
    transition = params.transition
    allowed = model._allowed if is_traced(transition) else np.asarray(transition) != 0
    pair_scores = jnp.where(allowed, jnp.log(jnp.where(allowed, transition, 1)) + intercept, 0)
    start = jnp.log(params.start) + intercept
    centred = CRFParams(
        coef - jnp.mean(coef, axis=0),
        pair_scores - allowed * jnp.sum(pair_scores) / allowed.sum(),
        start - jnp.mean(start),
    )
    mask = None if allowed.all() else allowed
    if density.is_linear and not getattr(density, "names", None):
        return CRF(model.n_states, allowed=mask), centred
    return SufficientCRF(model.n_states, StepFeatures(density, params.density), mask), centred


def _natural(model: PerClass, params: Tree) -> tuple[Density, Array, Array]:
    """The density with its sizes filled in, and its natural parameters: NaN if traced and any is infinite."""
    density_params, shares = model._of_density(params), params[0]
    no_rows = jnp.zeros((1, 0, model._n_columns(params))) * shares[0]  # traced if the parameters are
    density = model.density.sized(no_rows, np.zeros((1, 0), bool), density_params)
    coef, intercept = density.natural(density_params)
    finite = jnp.isfinite(coef).all(axis=1) & jnp.isfinite(intercept + jnp.log(shares))
    if not is_traced(finite) and not finite.all():
        remedies = " ".join(remedy for remedy in (density.zero_remedy, density.collapse_remedy) if remedy)
        empty = "Fit with smoothing above 0." if isinstance(model, HMM) else "Leave out the class that has no rows."
        raise ValueError(
            f"Class {np.argmin(finite)} has a probability, rate or variance of 0, so the twin's coefficients would be "
            f"infinite. {remedies if shares.all() else empty}"
        )
    return density, jnp.where(finite.all(), coef, jnp.nan), jnp.where(finite.all(), intercept, jnp.nan)
