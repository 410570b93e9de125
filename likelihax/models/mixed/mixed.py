"""A regression with random effects in its predictors, as a formula makes it."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from likelihax.engine.parameters.constraints import Constraint, Folded, positive
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.protocol import AxisLabels, ColumnNames
from likelihax.engine.status import Status
from likelihax.models.linear import predictor
from likelihax.models.linear.predictor import LinearParams
from likelihax.models.linear.regression import Params, Regression, RegressionRows
from likelihax.models.mixed.by_row import summed
from likelihax.models.mixed.effects import Effects
from likelihax.models.mixed.laplace import Conditional, Laplace, Rates
from likelihax.models.mixed.marginal import Integrand
from likelihax.models.mixed.restricted import Restriction, independent_columns
from likelihax.models.mixed.start import start
from likelihax.models.mixed.ties import ties_of
from likelihax.models.supervised import numpy_if_few
from likelihax.support.execution.control import each, synchronous, xp
from likelihax.support.execution.draws import uniforms
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.numerics.linalg import matmul
from likelihax.support.trees import Tree, node, replaced, static

RANDOM = "random"
_LARGEST_BIN_IN_A_BATCH, _LARGEST_BIN_WITH_EXACT_STEPS = 16, 300
_NO_MODE = "A term is NaN wherever the search for its random effects finds no strict maximum. Try other starts=."
_AT_BOUND = "A variance of 0, or a correlation of ±1, means that the data show no sign of that random effect."


class MixedParams(NamedTuple):
    coef: Array
    intercept: Array | None
    dispersion: Array | None
    random: Array  # the lower triangle of each term's Cholesky factor, row by row


class _Rows(NamedTuple):
    fixed: RegressionRows
    effects: Effects
    shares: Array  # the blocks' weights
    kept: Any  # under REML, the columns that repeat no others
    ties: Any


def _if_laplace(hook: Callable[..., Any]) -> Any:
    """Quadrature has automatic derivatives."""
    return property(lambda self: hook.__get__(self) if self.nodes == 1 else None)


@node
class Mixed:
    """Its data are those of the regression, and then their `Effects`. It has a term for each of their blocks."""

    regression: Regression
    as_glm: bool = static()  # whether its parameters have a GLM's form, or a `Regression`'s
    terms: tuple[tuple[str, int], ...] = static()  # for each set of correlated slots: their parameter, and how many
    nodes: int = static()
    reml: bool = static()
    penalty: Any = None
    bin_size: int = static(default=0)
    is_rough: bool = static(default=False)

    @synchronous
    def __call__(self, params: Tree, data: Any) -> Array:
        def terms(model: Mixed, params: Tree, data: Any) -> Array:
            rows = data if isinstance(data, _Rows) else model._ready(model._rows(data, params))
            return model._value(model._approximations(params, rows), rows)

        if self.nodes > 1:
            return self._by_quadrature(self.conditional(params, data))
        return (
            terms(self, params, data) if has_user_code(self) else numpy_if_few(terms, self, params, data, most=np.inf)
        )

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> Tree:
        """By moments. A key scales each random effect's deviation by up to 5, either way."""
        rows = self._rows(data, weights)
        linear, factor = start(self.regression, rows.fixed, rows.effects, self._targets, self.slices)
        if key is not None:
            factor = factor * 25 ** (uniforms(key, (len(factor), 1), factor.dtype) - 0.5)
        return self._from_linear(linear, factor[self.places])

    @property
    def slices(self) -> list[slice]:
        """Each term's slots."""
        return list(
            itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *(size for _, size in self.terms)]).tolist()))
        )

    @property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and column in the slots' Cholesky factor of each entry of `random`."""
        rows, columns = np.hstack([np.array(np.tril_indices(own.stop - own.start)) + own.start for own in self.slices])
        return rows, columns

    def factor(self, random: Any) -> Any:
        """(..., slots, slots)"""
        source = np.full((len(self._targets),) * 2, -1)
        source[self.places] = np.arange(random.shape[-1])
        return xp.where(source >= 0, random[..., source], 0)

    def conditional(self, params: Tree, data: Any) -> Conditional:
        fixed, effects, *_, ties = self._rows(data, params)
        parameters = self.regression._parameters(self._linear(params), fixed.x, fixed.offsets)
        loadings = matmul(self.factor(xp.asarray(random_of(params))).T, effects.z)
        return Conditional(self.regression, fixed, parameters, loadings, self._targets, effects, ties)

    # What the engine asks about the data.

    def convert(self, data: Any) -> tuple[Tree, ColumnNames]:
        if not isinstance(data, tuple) or not data or not isinstance(data[-1], Effects):
            raise ValueError("A mixed model's data come from its formula. Get them with fitted.data(frame).")
        fixed, columns = self.regression.convert(data[:-1])
        return (*fixed, data[-1]), columns

    def n_rows(self, data: Tree) -> int:
        return data[-1].sizes.shape[0]

    def n_obs(self, data: Tree, weights: Array) -> Array:
        return weights @ self._rows(data, weights).effects.sizes

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        return {self._path(path): labels for path, labels in self.regression.column_labels(columns).items()}

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        return replaced(self, regression=self.regression.bind(data, used, None), bin_size=data[-1].bin_size)

    def prepare(self, data: Tree, weights: Array) -> _Rows:
        rows = self._rows(data, weights)
        return self._ready(rows._replace(shares=weights))

    def origin(self, data: Tree, weights: Array) -> Array:
        return self.regression.origin(self._rows(data, weights).fixed, weights)

    def centre(self, data: Tree, origin: Array) -> _Rows:
        rows = self._rows(data, origin)
        return self._ready(rows._replace(fixed=self.regression.centre(rows.fixed, origin)))

    def shift(self, params: Tree, origin: Array) -> Tree:
        if not self.as_glm:
            return {**self.regression.shift(self._linear(params), origin), RANDOM: params[RANDOM]}
        return params._replace(intercept=params.intercept + xp.sum(params.coef * origin, axis=-1))

    # What the engine asks about the likelihood.

    @property
    def in_numpy(self) -> bool:
        return self.nodes == 1

    @property
    def _most_in_turn(self) -> float:
        """XLA has no sparse products, and is slow to compile what the verdict may need."""
        return np.inf if self.bin_size > _LARGEST_BIN_IN_A_BATCH else 32

    @property
    def intercepts(self) -> tuple[str, ...]:
        return tuple(map(self._path, self.regression.intercepts))

    @property
    def unpenalised(self) -> tuple[str, ...]:
        return (*map(self._path, self.regression.unpenalised), RANDOM)

    @property
    def _nuisance(self) -> tuple[str, ...]:
        return (*map(self._path, self.regression._nuisance), RANDOM)

    @property
    def _apart(self) -> tuple[str, ...]:
        """A linear mixed model's errors are those of generalised least squares."""
        return (RANDOM, "dispersion" if self.as_glm else "sd") if self.is_linear else ()

    @property
    def _is_restricted(self) -> bool:
        return self.reml

    @property
    def is_linear(self) -> bool:
        return self.regression.is_linear and not any(self._targets)

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        own = {"dispersion": positive()} if self._power else {} if self.as_glm else self.regression.constraints
        rows, columns = self.places
        below = {entry: np.flatnonzero(columns == columns[entry]) - entry for entry in np.flatnonzero(rows == columns)}
        return {**own, **{f"{RANDOM}[{entry}]": Folded(tuple(column.tolist())) for entry, column in below.items()}}

    @property
    def remedies(self) -> Mapping[Status, str]:
        own = self.regression.remedies
        confounded = "If a random term is flagged, the rows cannot tell it from another, or from the noise: drop it."
        return {
            Status.UNBOUNDED: own[Status.UNBOUNDED],
            Status.SINGULAR: f"{own[Status.SINGULAR]} {confounded}",
            Status.AT_BOUND: _AT_BOUND,
            Status.NONFINITE: _NO_MODE,
            Status.STALLED: _NO_MODE,
        }

    def rays(self, params: Tree, data: Tree, weights: Array) -> tuple[Tree, ...]:
        rows = self._rows(data, weights)
        ways = self.regression.rays(
            self._linear(params), rows.fixed, rows.effects.weights * weights[rows.effects.blocks]
        )
        return tuple(self._assembled(way, xp.zeros(random_of(params).shape, bool)) for way in ways)

    @property
    def roughly(self) -> Callable[[], Self] | None:
        return (lambda: replaced(self, is_rough=True)) if self.bin_size > _LARGEST_BIN_WITH_EXACT_STEPS else None

    @_if_laplace
    def expansion(self, params: Tree, data: Tree, weights: Array, directions: Array) -> tuple[Array, Array, Array]:
        rows, layout = self._rows(data, weights), Layout.of(params)
        parts, shares = self._approximations(params, rows), weights[rows.effects.blocks]
        scores, changes = zip(*(part.expansion() for part in parts), strict=True)

        def total(rates: Any) -> Array:
            return layout.ravel(self._pulled_back(params, rows, _added(rates), lambda x, own: matmul(own * shares, x)))

        def product(direction: Array) -> Array:
            rates = self._rates(params, layout.unravel(direction), rows)
            return -total([change(rates) for change in changes])

        gradient, at_once = (
            total(scores),
            None if self.bin_size > _LARGEST_BIN_IN_A_BATCH else max(1, 2**18 // len(shares)),
        )
        products = each(product, directions, at_once) if len(directions) else directions
        if self._power:  # The dispersion is not on its link's scale.
            products = products + directions * xp.where(
                layout.mask(["dispersion"], ""), gradient / params.dispersion, 0
            )
        return weights @ xp.where(weights == 0, 0, self._value(parts, rows)), gradient, products

    @_if_laplace
    def row_scores(self, params: Tree, data: Tree) -> Array:
        rows = self._rows(data, params)
        scores = _added([part.expansion()[0] for part in self._approximations(params, rows)])
        blocks, count = rows.effects.blocks, len(rows.effects.sizes)
        tree = self._pulled_back(params, rows, scores, lambda x, own: summed(x.T * own, blocks, count))
        return xp.concatenate([leaf.reshape(-1, count) for leaf in jax.tree.leaves(tree)]).T

    def _approximations(self, params: Tree, rows: _Rows) -> list[Any]:
        at = Laplace(self.conditional(params, rows), self.is_rough)
        if not self.reml or not len(rows.kept):
            return [at]
        return [at, Restriction(at, self._design(rows), rows.kept, rows.shares)]

    def _value(self, parts: list[Any], rows: _Rows) -> Array:
        """REML's part is shared out evenly."""
        return parts[0].terms() + sum(part.value / xp.sum(rows.shares) for part in parts[1:])

    def _by_quadrature(self, given: Conditional) -> Array:
        effects = given.effects
        shape = len(effects.first), effects.n_levels
        integrand = Integrand(lambda own: given.logs(given.parameters(own)), effects.index[0], shape, effects.z.dtype)
        return integrand.log_integral(self.nodes)

    def _rates(self, params: Tree, direction: Tree, rows: _Rows) -> Rates:
        linear = self._linear(direction, lambda change: change / (self._power * params.dispersion))
        fixed = [predictor.eta(linear[name], rows.fixed.x[name]) for name in self.regression._links]
        return Rates(xp.stack(fixed), matmul(self.factor(random_of(direction)).T, rows.effects.z))

    def _pulled_back(self, params: Tree, rows: _Rows, rates: Rates, total: Callable[[Array, Array], Array]) -> Tree:
        """To the parameters. `total(x, own)` adds up x[i]·own[i] over the rows."""
        ones, linear = xp.ones((rates.fixed.shape[1], 1), rates.fixed.dtype), {}
        for name, own in zip(self.regression._links, rates.fixed, strict=True):
            linear[name] = LinearParams(
                total(rows.fixed.x[name], own), None if name in self.regression.bare else total(ones, own)[0]
            )
        of_factor = xp.stack([total(rows.effects.z.T, own) for own in rates.loadings], axis=1)
        return self._assembled(linear, of_factor[self.places], lambda slope: slope / (self._power * params.dispersion))

    def _rows(self, data: Any, alongside: Tree = None) -> _Rows:
        if isinstance(data, _Rows):
            return data
        *fixed, effects = self.convert(data)[0]
        rows = self.regression._rows(tuple(fixed), alongside)
        dtype = rows.response.y.dtype
        effects = jax.tree.map(lambda leaf: xp.asarray(leaf, dtype if leaf.dtype.kind == "f" else None), effects)
        return _Rows(rows, effects, (effects.sizes > 0).astype(dtype), None, None)

    def _ready(self, rows: _Rows) -> _Rows:
        """With what the start does not need."""
        rows = rows._replace(ties=rows.ties or ties_of(rows.effects))
        if not self.reml:
            return rows
        x = self._design(rows)
        return rows._replace(kept=independent_columns(x, rows.effects.weights) if len(x) else xp.zeros(0, bool))

    def _design(self, rows: _Rows) -> Array:
        """X', with the intercept first."""
        x = rows.fixed.x["mean"].T
        return x if "mean" in self.regression.bare else xp.vstack([xp.ones_like(rows.effects.weights), x])

    @property
    def _targets(self) -> tuple[int, ...]:
        names = list(self.regression._links)
        return tuple(names.index(name) for name, size in self.terms for _ in range(size))

    # A GLM's parameters as a `Regression`'s, and back.

    @property
    def _power(self) -> int:
        """The dispersion is this power of the family's second parameter; 0 if there is none."""
        family = self.regression.family
        return family.dispersion_power * family.has_dispersion if self.as_glm else 0

    def _path(self, path: str) -> str:
        return path if not self.as_glm else path.removeprefix("mean.") if path.startswith("mean.") else "dispersion"

    def _linear(self, params: Tree, on_link: Callable[[Array], Array] | None = None) -> Params:
        if not self.as_glm:
            return {name: params[name] for name in self.regression._links}
        linear = {"mean": LinearParams(params.coef, params.intercept)}
        if self._power:
            level = on_link(params.dispersion) if on_link else xp.log(params.dispersion) / self._power
            linear[list(self.regression._links)[1]] = LinearParams(params.coef[:0], level)
        return linear

    def _assembled(self, linear: Params, random: Array, natural: Callable[[Any], Array] = lambda own: own) -> Tree:
        if not self.as_glm:
            return {**linear, RANDOM: random}
        mean, *rest = (linear[name] for name in self.regression._links)
        return MixedParams(*mean, natural(rest[0].intercept) if rest else None, random)

    def _from_linear(self, linear: Params, random: Array) -> Tree:
        return self._assembled(linear, random, lambda level: xp.exp(self._power * level))


def random_of(params: Tree) -> Any:
    return params[RANDOM] if isinstance(params, Mapping) else params.random


def _added(rates: Any) -> Rates:
    return functools.reduce(functools.partial(jax.tree.map, xp.add), rates)
