"""A regression whose first predictor has a free effect α for each level of some factors, which it maximises out.

Its likelihood is the profile ℓ(θ, α̂(θ)). The gradient is that with α held, and the information is that of the columns
less what the factors explain of them, so the other estimates and their errors are those of a fit with dummies.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from jax import Array

from likelihax.densities.family import Jet
from likelihax.engine.parameters.constraints import Constraint
from likelihax.engine.status import Pseudo, Status
from likelihax.linalg import crossed
from likelihax.linalg.blocks import Codes, middle_row
from likelihax.models import modes
from likelihax.models.linear.predictor import OR_FIRTH
from likelihax.models.regression import start
from likelihax.models.regression.chain_rule import ChainRule, Moves, pull
from likelihax.models.regression.data import RegressionRows
from likelihax.models.regression.with_effects import WithEffects
from likelihax.support.execution.control import each, is_on_host, synchronous, xp
from likelihax.support.numerics.linalg import epsilon, matmul
from likelihax.support.numerics.links import Parameter
from likelihax.support.trees import Tree, node

# The share of its squared residual that a Newton step for α may leave unsolved: the next step corrects it.
_SLACK_OF_A_STEP = 1e-6
_NO_EFFECTS = "The log-likelihood is NaN wherever no maximum over the absorbed levels is found. Absorb fewer factors."


@node
class AbsorbedFactors:
    """The last entry of an `Absorbed` model's data. With `by=`, each array has the batch axis first."""

    factors: tuple[Codes, ...]  # the largest first
    weights: Array  # of the rows, for a call that is given none
    rank: Any  # of the factors' dummies: how many parameters are absorbed


@dataclasses.dataclass(eq=False)
class _WarmStart:
    """The effects that the host found last in this fit, from which its next search starts."""

    effects: Any = None


class AbsorbedRows(NamedTuple):
    """The prepared data of an `Absorbed` model."""

    fixed: RegressionRows  # with what the factors explain taken out of X, and a start for α in the offset
    given: RegressionRows  # as the user gave them
    factors: tuple[Codes, ...]
    weights: Array
    latest: _WarmStart | None


@node
class Absorbed(WithEffects):
    """The profile likelihood of the regression `fixed`: a term for each row, at the α̂ that maximises their sum."""

    fixed: Any  # without an intercept in its first predictor

    _layout_type = AbsorbedFactors
    _most_in_turn = np.inf  # XLA is slow to compile loops within loops, and slower than NumPy to scatter.

    @synchronous
    def __call__(self, params: Tree, data: Any) -> Array:
        def terms(model: Absorbed, params: Tree, data: Any) -> Array:
            rows = model._rows(data, None, params)
            return model.fixed._logs(rows.fixed, model._profiled_parameters(params, rows))

        return self._in_numpy_if_concrete(terms, params, data)

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> Tree:
        """Starting values, from a step of weighted least squares within the levels. `key` changes nothing."""
        rows = self._rows(data, weights, weights)
        params = start.without_slopes(self.fixed, rows.fixed, rows.weights)
        return start.refined(self.fixed, params, rows.fixed, rows.weights)

    # What the engine asks about the data.

    def n_rows(self, data: Tree) -> int:
        return self.fixed.n_rows(data[:-1])

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        return self._with_fixed_bound(data, used)

    def prepare(self, data: Tree, weights: Array) -> AbsorbedRows:
        return self._rows(data, weights, weights)

    def n_absorbed(self, data: Tree) -> Array:
        return data[-1].rank

    # What the engine asks about the likelihood.

    @property
    def penalty(self) -> Any:
        return self.fixed.penalty

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return getattr(self.fixed, "constraints", {})

    @property
    def unpenalised(self) -> tuple[str, ...]:
        return self.fixed.unpenalised

    @property
    def _nuisance(self) -> tuple[str, ...]:
        return self.fixed._nuisance

    @property
    def _dispersions(self) -> tuple[str, ...]:
        return self.fixed._dispersions

    @property
    def _pseudo(self) -> Pseudo:
        return self.fixed._pseudo

    def _is_pseudo(self, data: AbsorbedRows, weights: Array) -> Array:
        return self.fixed._is_pseudo(data.given, weights)

    @property
    def remedies(self) -> Mapping[Status, str]:
        of_fixed = self.fixed.remedies
        return {
            Status.UNBOUNDED: of_fixed[Status.UNBOUNDED].removesuffix(OR_FIRTH),
            Status.SINGULAR: f"{of_fixed[Status.SINGULAR]} One that varies only between levels is absorbed with them.",
            Status.NONFINITE: _NO_EFFECTS,
            Status.STALLED: _NO_EFFECTS,
        }

    def rays(self, params: Tree, data: Tree, weights: Array) -> tuple[Tree, ...]:
        return self.fixed.rays(params, self._rows(data, weights, weights).given, weights)

    def expansion(self, params: Tree, data: Tree, weights: Array, directions: Array) -> tuple[Array, Array, Array]:
        rows = self._rows(data, weights, weights)
        parameters, chain = self._profiled_parameters(params, rows), self.fixed._chain_rule(params, rows.fixed)
        jet = self.fixed._jet(rows.fixed, parameters, weights)
        value = matmul(weights, xp.where(weights == 0, 0, self.fixed._logs(rows.fixed, parameters)))
        gradient, products = chain.products(jet, directions, _profiled_moves(chain, jet, rows.factors, directions))
        return value, gradient, products

    def row_scores(self, params: Tree, data: Tree) -> Array:
        """(n, p): each row's efficient score, in which α̂ moves with the other parameters."""
        rows = self._rows(data, None, params)
        parameters, chain = self._profiled_parameters(params, rows), self.fixed._chain_rule(params, rows.fixed)
        slopes, curvatures = self.fixed._jet(rows.fixed, parameters, xp.ones_like(rows.weights))
        weighted = Jet(slopes, [[rows.weights * entry for entry in curvatures[0]]])
        units = xp.eye(sum(block.width for block in chain.blocks), dtype=rows.weights.dtype)
        return pull(slopes, _profiled_moves(chain, weighted, rows.factors, units)).T

    def information_rows(self, params: Tree, data: Tree) -> NoReturn:
        raise ValueError(
            "Leverage, HC2, HC3 and the score test need each absorbed level's own column. "
            'Use "HC1" or drop1(); or write the factors as terms, as in "y ~ x + C(firm)".'
        )

    def added(self, params: Tree, data: Tree) -> Array:
        """Dα̂: what the factors add to each row's first predictor."""

        def difference(model: Absorbed, params: Tree, data: Any) -> Array:
            rows = model._rows(data, None, params)
            return model._profiled_parameters(params, rows)[0].eta - model.fixed._parameters(params, rows.given)[0].eta

        return self._in_numpy_if_concrete(difference, params, data)

    def _simulated(self, params: Tree, data: Tree, key: Array) -> Tree:
        """The data, with a response drawn at the levels' fitted effects."""
        parameters = self._profiled_parameters(params, self._rows(data, None, params))
        return *self.fixed._with_drawn(params, data[:-1], parameters, key), data[-1]

    def _rows(self, data: Any, weights: Any, alongside: Tree) -> AbsorbedRows:
        """The prepared rows: the working response and each column of X are regressed on the factors, once."""
        if isinstance(data, AbsorbedRows):
            return data
        *fixed, absorbed = self.convert(data)[0]
        model, factors = self.fixed, tuple(Codes(xp.asarray(part.levels), part.width) for part in absorbed.factors)
        given = model._rows(tuple(fixed), alongside)
        weights = xp.asarray(absorbed.weights if weights is None else weights, given.response.y.dtype)
        # The working response and its weights, at a model with intercepts alone.
        params = start.without_slopes(model, given._replace(x=(given.x[0][:, :0], *given.x[1:])), weights)
        params = model._with_first(params, model._coefficients(params)[0]._replace(coef=0 * given.x[0][0]))
        target, precisions = start.working_response(model, params, given, weights / xp.sum(weights))
        columns = xp.vstack([target, (given.x[0] - middle_row(given.x[0])).T])
        # Any α that is taken out here leaves the profile as it is, so it needs no derivatives.
        constants, information = xp.stop_gradient(columns), crossed.Crossed(factors, xp.stop_gradient(precisions))
        explained = each(lambda column: information.fitted(information.weights * column), constants)
        x = columns[1:] - explained[1:]
        # A column that the factors explain down to rounding is set to exactly 0.
        is_absorbed = matmul(x**2, precisions) <= epsilon(x) ** 0.9 * matmul(columns[1:] ** 2, precisions)
        rows = given._replace(x=(xp.where(is_absorbed[:, None], 0, x).T, *given.x[1:])).with_first_offset(explained[0])
        return AbsorbedRows(rows, given, factors, weights, _WarmStart() if is_on_host() else None)

    def _profiled_parameters(self, params: Tree, rows: AbsorbedRows) -> tuple[Parameter, ...]:
        """The family's parameters in each row, at α̂."""
        model, factors = self.fixed, rows.factors
        first, *others = model._parameters(params, rows.fixed)

        def parameters_at(effects: Array) -> tuple[Parameter, ...]:
            return first._replace(eta=first.eta + crossed.times(factors, effects)), *others

        def loglik(parameters: tuple[Parameter, ...]) -> Array:
            return matmul(rows.weights, xp.where(rows.weights == 0, 0, model._logs(rows.fixed, parameters)))

        def derivatives(parameters: tuple[Parameter, ...]) -> tuple[Array, Array]:
            """Each row's slope and curvature in the first predictor."""
            slopes, curvatures = model._jet(rows.fixed, parameters, rows.weights)
            return xp.where(rows.weights == 0, 0, slopes[0]), xp.where(rows.weights == 0, 0, curvatures[0][0])

        def evaluate(effects: Array, cautious: Array) -> modes.Trial:
            slopes, curvatures = derivatives(parameters := parameters_at(effects))
            information = crossed.Crossed(factors, xp.where(cautious[0], xp.abs(curvatures), curvatures))
            step = information.effects_of(slopes, _SLACK_OF_A_STEP)
            gain = matmul(slopes, crossed.times(factors, step))
            is_concave = xp.all(information.per_first >= 0)
            return modes.Trial(loglik(parameters)[None], step, xp.where(is_concave, xp.abs(gain), np.nan)[None])

        def search() -> Array:
            effects = xp.zeros(sum(factor.width for factor in factors), first.eta.dtype)
            latest = rows.latest if is_on_host() and rows.latest else _WarmStart()
            if latest.effects is not None and loglik(parameters_at(latest.effects)) > loglik(parameters_at(effects)):
                effects = latest.effects
            latest.effects = modes.search(evaluate, effects, np.zeros(1, int), 1)
            return latest.effects

        def solve(effects: Array, target: Array) -> Array:
            return crossed.Crossed(factors, derivatives(parameters_at(effects))[1]).solve(target)

        def gradient(effects: Array) -> Array:
            return crossed.totals(factors, derivatives(parameters_at(effects))[0])

        return parameters_at(modes.with_derivatives(search, gradient, solve))


def _profiled_moves(chain: ChainRule, jet: Jet, factors: tuple[Codes, ...], directions: Array) -> Moves:
    """How fast each predictor moves along each direction, when α̂ follows the other parameters."""
    first, *others = moves = chain.moves(directions)
    if not len(directions):
        return moves
    information = crossed.Crossed(factors, jet.curvatures[0][0])
    return [first - each(information.fitted, pull(jet.curvatures[0], moves)), *others]
