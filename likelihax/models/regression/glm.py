"""Generalised linear models."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, NamedTuple, Self, cast

import numpy as np
from jax import Array

from likelihax.densities.families import GLM_FAMILIES
from likelihax.densities.family import MeanFamily
from likelihax.engine.parameters.constraints import Constraint, positive
from likelihax.engine.status import Status
from likelihax.models.linear import predictor
from likelihax.models.linear.predictor import LinearParams
from likelihax.models.regression import start
from likelihax.models.regression.chain_rule import ChainRule
from likelihax.models.regression.core import Coefficients, found_by_bind
from likelihax.models.regression.data import RegressionRows, may_be_fractional
from likelihax.models.regression.views import OneMatrix
from likelihax.support.execution.control import synchronous, xp
from likelihax.support.inputs.alignment import aligned
from likelihax.support.inputs.arrays import row_weights
from likelihax.support.inputs.by_name import reads_rows, remembers_columns
from likelihax.support.inputs.settings import one_of
from likelihax.support.numerics.links import LINKS, Link
from likelihax.support.trees import Tree, is_traced, node, replaced, static

_ONLY_ZEROS = (
    "A group of rows has only zero counts, so the flagged estimates are infinite. "
    "Merge it with another, or add penalty=lhx.ridge(1.0) if any count is above 0."
)
_EXACT_FIT = (
    "If the dispersion is flagged, the model fits every row exactly: use fewer columns, or hold it with "
    'constraints={"dispersion": lhx.fixed()}. Otherwise the link cannot reach some means: use the default link.'
)
_WHY_UNBOUNDED = {"binomial": predictor.SEPARATED_OR_FIRTH, "poisson": _ONLY_ZEROS, "negative_binomial": _ONLY_ZEROS}


@remembers_columns
class GLMParams(NamedTuple):
    """The parameters of a `GLM`."""

    coef: Array
    intercept: Array | None  # None in a model without one
    dispersion: Array | None  # None for the binomial and the Poisson


@node
class GLM(OneMatrix):
    """A generalised linear model: y follows `family`, with link(μ) = x·coef + intercept + offset for its mean μ.

    The data are (X, y) or (X, y, offset). A binomial y is 0 or 1, or the tuple (successes, trials). A Poisson or
    binomial y that is not whole makes a quasi-likelihood. `params.dispersion` is the maximum-likelihood φ.

    | family              | variance  | default link |
    | ------------------- | --------- | ------------ |
    | "gaussian"          | φ         | "identity"   |
    | "binomial"          | μ(1 − μ)  | "logit"      |
    | "poisson"           | μ         | "log"        |
    | "negative_binomial" | μ + φμ²   | "log"        |
    | "gamma"             | φμ²       | "log"        |
    | "inverse_gaussian"  | φμ³       | "log"        |

    Args:
        family: A name from the table.
        link: A link from the table, or "probit", "cloglog" or "inverse". None takes the family's default.
        intercept: Whether to fit an intercept.
        penalty: A penalty on the coefficients, such as `lhx.ridge(1.0)`.

    >>> model = lhx.GLM("poisson")
    >>> result = lhx.fit(model, None, ([0, 1], [2, 5]))
    >>> result.params.coef.tolist(), model.predict(result.params, [0, 2]).tolist()
    ([0.916291], [2.000, 12.500])
    """

    family: str = static()
    link: str | None = static(default=None)
    _: KW_ONLY
    intercept: bool = static(default=True)
    penalty: Any = None
    quasi: bool = found_by_bind(False)

    def __post_init__(self) -> None:
        one_of("family", self.family, GLM_FAMILIES)
        vars(self).update(link=one_of("link", self.link or self._base_family.links["mean"], LINKS), quasi=False)

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> GLMParams:
        """Starting values: the model without slopes. `key` changes nothing."""
        model = self._for_any(data)
        return start.without_slopes(model, model._rows(data), weights)

    @reads_rows
    def predict(self, params: GLMParams, X: Any, offset: Any = None) -> Array:
        """Each row's mean, μ = link⁻¹(x·coef + intercept + offset); for a binomial, the probability of a success."""
        return self._evaluated("_mean", params, *self._new_rows(params, X, offset))

    @reads_rows
    def deviance(self, params: GLMParams, data: Any, weights: Any = None) -> Array:
        """2φ·(the saturated log-likelihood − the log-likelihood). A negative binomial's has no factor φ.

        For a Gaussian it is the residual sum of squares.

        >>> model, data = lhx.GLM("gaussian"), ([0, 0, 1, 1], [1, 3, 4, 8])
        >>> print(f"{model.deviance(lhx.fit(model, None, data).params, data):.3f}")
        10.000
        """
        model: Any = self._for_any(data)
        rows = model._rows(data, params)
        parameters, weights = self._parameters(params, rows), row_weights(aligned(data, weights, "weights"), rows.x[0])
        unit_deviances = self._nan_outside(parameters, model._family.deviance(rows.response, *parameters))
        return weights @ xp.where(weights == 0, 0, unit_deviances)

    @reads_rows
    def sample(self, params: GLMParams, key: Array, X: Any, offset: Any = None, trials: Any = 1) -> Array:
        """A response drawn for each row of X; for a binomial, the successes out of `trials`."""
        mean, family = self.predict(params, X, offset), self._base_family
        if not is_traced(mean):
            family.means.require(np.asarray(mean), "The mean")
        others = [xp.exp(part.intercept) for part in self._coefficients(params)[1:]]
        return family.sample(key, mean, *others, trials=trials)

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        """The model, marked as a quasi-likelihood if a response of counts may not be whole."""
        return replaced(self, quasi=may_be_fractional(self._base_family, data[1], used))

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """The constraint on each parameter, by its path."""
        return {"dispersion": positive()} if self._base_family.has_dispersion else {}

    @property
    def unpenalised(self) -> tuple[str, ...]:
        """The paths that a penalty leaves alone unless its `on=` names them."""
        return (*self.intercepts, *self.constraints)

    @property
    def concave(self) -> bool:
        """Whether the log-likelihood is known to be concave for this family and link."""
        return (self.family, self.link) == ("poisson", "log") or (self.family == "binomial" and self._link.high == 1)

    @property
    def remedies(self) -> Mapping[Status, str]:
        """This model's advice for each `Status`, in place of the general one."""
        edge = f'The best mean may lie on the edge of its range. link="{self._base_family.links["mean"]}" has no edge.'
        remedies = {Status.UNBOUNDED: _WHY_UNBOUNDED.get(self.family, _EXACT_FIT), Status.SINGULAR: predictor.COLLINEAR}
        return remedies | ({Status.STALLED: edge, Status.MAX_STEPS: edge} if self._may_leave_range(0) else {})

    @property
    def _nuisance(self) -> tuple[str, ...]:
        return tuple(self.constraints)

    @property
    def _base_family(self) -> MeanFamily:
        return GLM_FAMILIES[self.family]

    @property
    def _links(self) -> Mapping[str, str]:
        return {**self._base_family.links, "mean": str(self.link)}

    @property
    def _link(self) -> Link:
        return LINKS[str(self.link)]

    # The family's second predictor is the log of a root of the dispersion.

    def _coefficients(self, params: GLMParams) -> Coefficients:
        mean = LinearParams(params.coef, params.intercept)
        if params.dispersion is None:
            return [mean]
        return [mean, LinearParams(params.coef[:0], xp.log(params.dispersion) / self._base_family.dispersion_power)]

    def _params(self, coefficients: Coefficients) -> GLMParams:
        mean, *others = cast(Any, coefficients)
        dispersion = xp.exp(self._base_family.dispersion_power * others[0].intercept) if others else None
        return GLMParams(mean.coef, mean.intercept, dispersion)

    def _chain_rule(self, params: GLMParams, rows: RegressionRows) -> ChainRule:
        chain = super()._chain_rule(params, rows)
        if params.dispersion is None:
            return chain
        # The last flat parameter is φ, and its coefficient is log(φ)/power.
        n_coefficients = chain.blocks[0].width
        is_dispersion, per_unit = np.arange(n_coefficients + 1) == n_coefficients, 1 / params.dispersion
        scales = xp.where(is_dispersion, per_unit / self._base_family.dispersion_power, 1)
        return chain._replace(scales=scales, bends=xp.where(is_dispersion, per_unit, 0))

    def _mean(self, params: GLMParams, x: Any, offset: Array | None) -> Array:
        return self._link.value(self._new_eta(params, x, offset))

    def _log_proba(self, params: GLMParams, X: Any, offset: Any = None) -> Array:
        """(n, 2): the log-probabilities of a binomial's failure and success, each accurate even where it is tiny."""
        return self._evaluated("_log_outcomes", params, *self._new_rows(params, X, offset))

    def _log_outcomes(self, params: GLMParams, x: Any, offset: Array | None) -> Array:
        eta = self._new_eta(params, x, offset)
        return xp.stack([self._link.log_complement(eta), self._link.log(eta)], axis=1)
