"""A regression with random effects in its predictors, as a formula makes it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from likelihax.engine.parameters.constraints import Constraint, Folded
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.status import Status
from likelihax.linalg.by_row import summed
from likelihax.linalg.cross_block import cross_block_of
from likelihax.linalg.effects import Effects
from likelihax.models.linear.predictor import OR_FIRTH, LinearParams
from likelihax.models.regression.data import RegressionRows
from likelihax.models.regression.mixed.accuracy import ChoosesNodes
from likelihax.models.regression.mixed.conditional import Conditional, Rates
from likelihax.models.regression.mixed.folds import restated
from likelihax.models.regression.mixed.gaps import gaps_of
from likelihax.models.regression.mixed.laplace import Laplace
from likelihax.models.regression.mixed.least_squares import GeneralisedLeastSquares
from likelihax.models.regression.mixed.quadrature import Quadrature
from likelihax.models.regression.mixed.restricted import Restriction, independent_columns
from likelihax.models.regression.mixed.rival import find_rival
from likelihax.models.regression.mixed.start import start
from likelihax.models.regression.mixed.valleys import careful_of_valleys
from likelihax.models.regression.with_effects import WithEffects
from likelihax.support.execution.control import each, is_on_host, synchronous, xp
from likelihax.support.execution.cores import one_blas_thread
from likelihax.support.execution.draws import uniforms
from likelihax.support.numerics.linalg import matmul
from likelihax.support.trees import Tree, node, replaced, static

RANDOM = "random"
# NumPy takes 15 to 30 ms for a small fit, and a batch's program compiles for 7 to 10 s.
MOST_MIXED_IN_TURN = 128
_LARGEST_BIN_IN_A_BATCH = 16
_LARGEST_BIN_WITH_EXACT_STEPS = 300  # Beyond it, Newton's method takes a rough Hessian until its last step.
_NUMBERS_AT_ONCE = 2**18  # rows times directions, in the Hessian's products
_NO_MODE = "A term is NaN wherever the search for its random effects finds no strict maximum. Try other starts=."
_AT_BOUND = (
    "A flagged deviation is 0 at the maximum, and a flagged correlation makes some effects a combination of the "
    "others. That alone does not say whether a term is needed."
)


class MixedParams(NamedTuple):
    """The parameters of a `GLM` or a `Logistic` with random effects."""

    coef: Array
    intercept: Array | None
    dispersion: Array | None
    random: Array  # the lower triangle of each term's Cholesky factor, row by row


class MixedOrdinalParams(NamedTuple):
    """The parameters of an `Ordinal` model with random effects."""

    coef: Array
    thresholds: Array
    random: Array


class MixedRows(NamedTuple):
    """The prepared data of a `Mixed` model."""

    fixed: RegressionRows
    effects: Effects
    shares: Array  # the blocks' weights
    kept: Any  # under REML, the columns that repeat no others
    cross_block: Any  # the `CrossBlock` that the host keeps, or None


@node
class Mixed(WithEffects, ChoosesNodes):
    """The marginal likelihood of the regression `fixed`, with normal random effects in its predictors.

    It has a term for each block of rows that share no effect with the others.
    """

    fixed: Any
    terms: tuple[tuple[int, int], ...] = static()  # for each set of correlated slots: their predictor, and how many
    has_one_factor: bool = static()
    nodes: int | str = static()
    reml: bool = static()
    penalty: Any = None
    bin_size: int = static(default=0)
    is_rough: bool = static(default=False)

    _layout_type = Effects

    @synchronous
    def __call__(self, params: Tree, data: Any) -> Array:
        def terms(model: Mixed, params: Tree, data: Any) -> Array:
            rows = data if isinstance(data, MixedRows) else model._completed(model._rows(data, params))
            return model._value(model._approximations(params, rows), rows)

        return self._in_numpy_if_concrete(terms, params, data)

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> Tree:
        """Starting values, by moments. A key scales each random effect's deviation by up to 5, either way."""
        rows = self._rows(data, weights)
        params, factor = start(self.fixed, rows.fixed, rows.effects, self.targets, self.slices)
        if key is not None:
            factor = factor * 25 ** (uniforms(key, (len(factor), 1), factor.dtype) - 0.5)
        return with_random(params, factor[self.places])

    # Where the effects' covariance lies.

    @property
    def targets(self) -> tuple[int, ...]:
        """Each slot's predictor."""
        return tuple(target for target, size in self.terms for _ in range(size))

    @property
    def slices(self) -> list[slice]:
        """Each term's slots."""
        ends = itertools.accumulate((size for _, size in self.terms), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    @property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and column in the slots' Cholesky factor of each entry of `random`."""
        return _places(tuple(size for _, size in self.terms))

    def factor(self, random: Any) -> Any:
        """(..., slots, slots): the Cholesky factor of the slots' covariance, from its entries `random`."""
        source = np.full((len(self.targets),) * 2, -1)
        source[self.places] = np.arange(random.shape[-1])
        return xp.where(source >= 0, random[..., source], 0)

    # What the engine asks about the data.

    def n_rows(self, data: Tree) -> int:
        return data[-1].sizes.shape[0]

    def n_obs(self, data: Tree, weights: Array) -> Array:
        return weights @ self._rows(data, weights).effects.sizes

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        return replaced(self._with_fixed_bound(data, np.True_), bin_size=data[-1].bin_size)

    def prepare(self, data: Tree, weights: Array) -> MixedRows:
        return self._completed(self._rows(data, weights)._replace(shares=weights))

    def origin(self, data: Tree, weights: Array) -> Array:
        return self.fixed.origin(data[:-1], weights)

    def centre(self, data: Tree, origin: Array) -> MixedRows:
        rows = self._rows(data, origin)
        return self._completed(rows._replace(fixed=self.fixed.centre(rows.fixed, origin)))

    def shift(self, params: Tree, origin: Array) -> Tree:
        return self.fixed.shift(params, origin)

    # What the engine asks about the likelihood.

    @property
    def _most_in_turn(self) -> float:
        """The largest batch that NumPy fits in turn. XLA has no sparse products, and is slow to compile the verdict."""
        return np.inf if self.bin_size > _LARGEST_BIN_IN_A_BATCH else MOST_MIXED_IN_TURN

    @property
    def intercepts(self) -> tuple[str, ...]:
        return self.fixed.intercepts

    @property
    def unpenalised(self) -> tuple[str, ...]:
        return (*self.fixed.unpenalised, RANDOM)

    @property
    def _nuisance(self) -> tuple[str, ...]:
        return (*self.fixed._nuisance, RANDOM)

    @property
    def _errors(self) -> GeneralisedLeastSquares | None:
        return GeneralisedLeastSquares((RANDOM, *(self.fixed._nuisance or ("sd",)))) if self.is_linear else None

    _restated, _careful_test = staticmethod(restated), staticmethod(careful_of_valleys)

    @property
    def _is_restricted(self) -> bool:
        return self.reml

    @property
    def is_linear(self) -> bool:
        return self.fixed.is_linear and not any(self.targets)

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """The fixed part's, and a mark on each diagonal entry of the factor, whose column's sign means nothing."""
        rows, columns = self.places
        folds = {}
        for entry in np.flatnonzero(rows == columns):
            column_offsets = np.flatnonzero(columns == columns[entry]) - entry
            folds[f"{RANDOM}[{entry}]"] = Folded(tuple(column_offsets.tolist()))
        return {**getattr(self.fixed, "constraints", {}), **folds}

    @property
    def remedies(self) -> Mapping[Status, str]:
        of_fixed = self.fixed.remedies
        confounded = "If a random term is flagged, the rows cannot tell it from another, or from the noise: drop it."
        return {
            Status.UNBOUNDED: of_fixed[Status.UNBOUNDED].removesuffix(OR_FIRTH),
            Status.SINGULAR: f"{of_fixed[Status.SINGULAR]} {confounded}",
            Status.AT_BOUND: _AT_BOUND,
            Status.NONFINITE: _NO_MODE,
            Status.STALLED: _NO_MODE,
        }

    def rays(self, params: Tree, data: Tree, weights: Array) -> tuple[Tree, ...]:
        rows = self._rows(data, weights)
        return self.fixed.rays(params, rows.fixed, rows.effects.weights * weights[rows.effects.blocks])

    @property
    def roughly(self) -> Callable[[], Self] | None:
        """For large bins, a function that gives this model with a cheaper, approximate Hessian."""
        return (lambda: replaced(self, is_rough=True)) if self.bin_size > _LARGEST_BIN_WITH_EXACT_STEPS else None

    def expansion(self, params: Tree, data: Tree, weights: Array, directions: Array) -> tuple[Array, Array, Array]:
        # BLAS's threads gain nothing on such bins, and if another process has a core they take 7 times as long.
        is_modest = is_on_host() and _LARGEST_BIN_IN_A_BATCH < self.bin_size <= _LARGEST_BIN_WITH_EXACT_STEPS
        with one_blas_thread() if is_modest else contextlib.nullcontext():
            return self._expansion(params, self._rows(data, weights), weights, directions)

    def _expansion(
        self, params: Tree, rows: MixedRows, weights: Array, directions: Array
    ) -> tuple[Array, Array, Array]:
        """The log-likelihood, its gradient, and the information times each direction."""
        parts, chain = self._approximations(params, rows), _MixedChainRule(self, params, rows, weights)
        scores, changes = zip(*(part.expansion() for part in parts), strict=True)

        def product(direction: Array) -> Array:
            rates = chain.rates(direction)
            return -chain.gradient(_added([change(rates) for change in changes]))

        n_rows = len(rows.effects.weights)
        at_once = None if self.bin_size > _LARGEST_BIN_IN_A_BATCH else max(1, _NUMBERS_AT_ONCE // n_rows)
        gradient = chain.gradient(_added(scores))
        products = chain.bent(each(product, directions, at_once), directions, gradient) if len(directions) else None
        return self._total(parts, rows, weights), gradient, directions if products is None else products

    def row_scores(self, params: Tree, data: Tree) -> Array:
        rows = self._rows(data, params)
        scores = self._approximations(params, rows)[0].expansion()[0]  # REML's part is no measurement, and has none.
        return _MixedChainRule(self, params, rows, rows.shares).by_block(scores)

    def rival(self, params: Tree, data: Tree, weights: Array) -> tuple[Array, Tree, Array]:
        """The log-likelihood at `params`, a second start, and whether that start is worth a try."""
        rows, random = self._rows(data, weights), xp.asarray(random_of(params))
        parts, first = self._approximations(params, rows), self.fixed._coefficients(params)[0]
        value, laplace = self._total(parts, rows, weights), getattr(parts[0], "centre", parts[0])
        if not (len(first.coef) and 0 in self.targets):
            return value, params, xp.zeros((), bool)
        promise, step, slot, variance = find_rival(laplace, self._design(rows), self.factor(random), weights)
        intercept = None
        if len(step) > len(first.coef):
            intercept = (0 if first.intercept is None else first.intercept) + step[0]
        moved = self.fixed._with_first(params, LinearParams(first.coef + step[-len(first.coef) :], intercept))
        is_deviation = (self.places[0] == slot) & (self.places[1] == slot)
        return value, with_random(moved, xp.where(is_deviation, xp.sqrt(variance), random)), promise > 0

    def _simulated(self, params: Tree, data: Tree, key: Array) -> Tree:
        """The data, with a response drawn at new effects for every level."""
        rows, (effects_key, rows_key) = self._rows(data, params), jax.random.split(key)
        effects = jax.random.normal(effects_key, rows.effects.owners.shape, rows.shares.dtype)
        parameters = self._conditional(params, rows).parameters(effects[rows.effects.index])
        return *self.fixed._with_drawn(params, data[:-1], parameters, rows_key), data[-1]

    # How near the approximation is to the integral.

    @property
    def _n_effects(self) -> float:
        return len(self.targets) if self.has_one_factor else np.inf

    _deviations = (RANDOM,)

    @property
    def _is_approximate(self) -> bool:
        return not self.is_linear or self.nodes != 1

    def _count_rows(self, data: Tree) -> int:
        return data[-1].weights.shape[0]

    def _gaps(self, params: Tree, data: Tree, weights: Array, nodes: tuple[int, ...], slope: bool) -> tuple[Any, Any]:
        rows = self.prepare(data, weights)
        gaps, scores = gaps_of(Laplace(self._conditional(params, rows)), nodes, self._takes_quadrature, slope)
        return gaps, _MixedChainRule(self, params, rows, weights).gradient(scores) if slope else None

    def _conditional(self, params: Tree, rows: MixedRows) -> Conditional:
        """The rows' likelihood as a function of the effects, at these parameters."""
        loadings = matmul(self.factor(xp.asarray(random_of(params))).T, rows.effects.z)
        parameters = self.fixed._parameters(params, rows.fixed)
        return Conditional(self.fixed, rows.fixed, parameters, loadings, self.targets, rows.effects, rows.cross_block)

    def _approximations(self, params: Tree, rows: MixedRows) -> list[Any]:
        """The parts of the log-likelihood: a `Laplace` or a `Quadrature`, and then under REML a `Restriction`."""
        laplace = Laplace(self._conditional(params, rows), self.is_rough)
        integral = Quadrature(laplace, self._fixed_nodes) if self._fixed_nodes > 1 else laplace
        if not self.reml or not len(rows.kept):
            return [integral]
        return [integral, Restriction(laplace, self._design(rows), rows.kept, rows.shares)]

    def _value(self, parts: list[Any], rows: MixedRows) -> Array:
        """(blocks,): each block's term, with REML's part shared out evenly."""
        return parts[0].terms() + sum(part.value / xp.sum(rows.shares) for part in parts[1:])

    def _total(self, parts: list[Any], rows: MixedRows, weights: Array) -> Array:
        return weights @ xp.where(weights == 0, 0, self._value(parts, rows))

    def _rows(self, data: Any, alongside: Tree = None) -> MixedRows:
        if isinstance(data, MixedRows):
            return data
        *fixed, effects = self.convert(data)[0]
        rows = self.fixed._rows(tuple(fixed), alongside)
        dtype = rows.response.y.dtype
        effects = jax.tree.map(lambda leaf: xp.asarray(leaf, dtype if leaf.dtype.kind == "f" else None), effects)
        return MixedRows(rows, effects, (effects.sizes > 0).astype(dtype), None, None)

    def _completed(self, rows: MixedRows) -> MixedRows:
        """The rows with their `cross_block` and REML's `kept` columns, which the start does not need."""
        rows = rows._replace(cross_block=rows.cross_block or cross_block_of(rows.effects))
        if not self.reml:
            return rows
        x = self._design(rows)
        return rows._replace(kept=independent_columns(x, rows.effects.weights) if len(x) else xp.zeros(0, bool))

    def _design(self, rows: MixedRows) -> Array:
        """The first predictor's X', with the intercept first."""
        x = rows.fixed.x[0].T
        return xp.vstack([xp.ones_like(rows.effects.weights), x]) if self.fixed._has_intercept(0) else x


class _MixedChainRule:
    """The chain rule between the flat parameters, and each row's fixed predictors and loadings."""

    def __init__(self, model: Mixed, params: Tree, rows: MixedRows, weights: Array) -> None:
        self.model, self.effects = model, rows.effects
        self.shares = weights[rows.effects.blocks]  # the weight of each row's block
        self.fixed = model.fixed._chain_rule(params, rows.fixed)
        self.is_random = Layout.of(params).mask([RANDOM], "")
        self.order = np.argsort(np.argsort(self.is_random, kind="stable"))  # from (fixed, random) to the flat order

    def rates(self, direction: Array) -> Rates:
        """How fast each row's fixed predictors and loadings move along a flat direction."""
        moves = self.fixed.moves(direction[None, ~self.is_random])
        return Rates(xp.concatenate(moves), matmul(self.model.factor(direction[self.is_random]).T, self.effects.z))

    def gradient(self, scores: Rates) -> Array:
        """The flat gradient, from each row's derivatives."""
        of_factor = matmul(self.effects.z * self.shares, scores.loadings.T)[self.model.places]
        return xp.concatenate([self.fixed.gradient(scores.fixed * self.shares), of_factor])[self.order]

    def by_block(self, scores: Rates) -> Array:
        """(blocks, p): the gradient of each term."""
        rows, columns = self.model.places
        of_rows = xp.vstack([self.fixed.row_scores(scores.fixed).T, self.effects.z[rows] * scores.loadings[columns]])
        return summed(of_rows, self.effects.blocks, len(self.effects.sizes))[self.order].T

    def bent(self, products: Array, directions: Array, gradient: Array) -> Array:
        """`ChainRule.bent`, over all the flat parameters. The loadings are linear in theirs."""
        if self.fixed.bends is None:
            return products
        bends = xp.pad(self.fixed.bends, (0, int(self.is_random.sum())))[self.order]
        return self.fixed._replace(bends=bends).bent(products, directions, gradient)


@functools.cache
def _places(sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the lower triangles of diagonal blocks with these sizes."""
    starts = itertools.accumulate(sizes, initial=0)
    rows, columns = np.hstack(
        [np.add(np.tril_indices(size), first) for size, first in zip(sizes, starts, strict=False)]
    )
    return rows, columns


def random_of(params: Tree) -> Any:
    """The entries of the Cholesky factor among a mixed model's parameters."""
    return params[RANDOM] if isinstance(params, Mapping) else params.random


def with_random(params: Tree, random: Array) -> Tree:
    """A mixed model's parameters, from those of its fixed part."""
    if isinstance(params, Mapping):
        return {**params, RANDOM: random}
    if hasattr(params, "thresholds"):
        return MixedOrdinalParams(params.coef, params.thresholds, random)
    return MixedParams(params.coef, params.intercept, getattr(params, "dispersion", None), random)


def _added(rates: Any) -> Rates:
    return functools.reduce(functools.partial(jax.tree.map, xp.add), rates)
