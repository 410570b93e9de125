"""Regression on any family, with a linear predictor for each of its parameters."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from likelihax.densities.censoring import Censored
from likelihax.densities.families import as_family
from likelihax.densities.family import Jet, MeanFamily, Response
from likelihax.densities.gaussian import GAUSSIAN
from likelihax.engine.parameters.constraints import Constraint, Linked
from likelihax.engine.protocol import AxisLabels, ColumnNames
from likelihax.engine.setup.limits import MOST_FOR_NEWTON
from likelihax.engine.status import Status
from likelihax.models.linear import jets, predictor, regression_data
from likelihax.models.linear.predictor import LinearParams
from likelihax.models.supervised import numpy_if_few, require_single
from likelihax.support.execution.control import select, synchronous, xp
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.inputs.arrays import as_matrix, row_weights, working_dtype
from likelihax.support.inputs.by_name import columns_by_parameter, reads_rows
from likelihax.support.inputs.settings import one_of
from likelihax.support.inputs.sparse import sparse_parts
from likelihax.support.inputs.values import FINITE
from likelihax.support.numerics.links import LINKS, Parameter
from likelihax.support.trees import Tree, map_arrays, node, replaced, static

Params = dict[str, LinearParams]


class RegressionRows(NamedTuple):
    x: dict[str, Any]  # for every parameter; a constant one's has no columns
    offsets: dict[str, Array]
    response: Response  # of a censored row, that of a typical value
    censored: Censored | None


def _if_built_in(hook: Callable[..., Any]) -> Any:
    """A user's function may lack the derivatives that the hook takes, or do anything outside its start's range."""
    return property(lambda self: None if has_user_code(self.family) else hook.__get__(self))


@node
class Regression:
    """y follows `family`, and each of its parameters has link(parameter) = x·coef + intercept + offset.

    The data are (X, y) or (X, y, offset). X and the offset are those of the first parameter, and the others are
    constant; or they are dicts by parameter. y may come from `censored` or `between`, and a binomial's may be the pair
    (successes, trials). `params` maps each parameter to its `coef` and `intercept`, on the scale of its link.

    Args:
        family: A name such as "weibull", or the result of `family`, `zero_inflated`, `hurdle` or `truncated`.
        links: Those that differ from the family's own, as in {"mean": "probit"}.
        intercept: Whether the parameters that have columns get one.

    >>> x, y = [0, 0, 1, 1], [1, 3, 4, 12]
    >>> params = lhx.fit(lhx.Regression("gaussian"), None, ({"mean": x, "sd": x}, y)).params
    >>> params["mean"].coef.tolist(), jnp.exp(params["sd"].coef).tolist()
    ([6.000], [4.000])
    """

    family: Any
    links: Any = static(default=None)
    _: KW_ONLY
    intercept: bool = static(default=True)
    penalty: Any = None
    # What `bind` finds: the parameters that have columns, and those that have no intercept.
    varying: tuple[str, ...] = static(default=(), init=False)
    bare: tuple[str, ...] = static(default=(), init=False)

    independent_rows: ClassVar[bool] = True
    in_numpy: ClassVar[bool] = True

    def __post_init__(self) -> None:
        family = as_family(self.family)
        if not isinstance(self.links, Mapping | tuple | None):
            raise ValueError(f'links must map parameters to links, as in {{"{next(iter(family.links))}": "identity"}}.')
        given = dict(self.links or {})
        for name, link in given.items():
            one_of(f"The link of {one_of('A parameter in links', name, family.links)!r}", link, LINKS)
        vars(self).update(family=family, links=tuple(given.items()) or None, varying=(), bare=())

    @reads_rows
    def __call__(self, params: Params, data: Any) -> Array:
        rows = self._rows(data, params)
        parameters = self._parameters(params, rows.x, rows.offsets)
        return self._nan_outside(parameters, jets.log_likelihood(self.family, *rows[2:], *parameters))

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> Params:
        """The model without slopes. `key` changes nothing."""
        rows, bare = (
            self._rows(data),
            self._bare(self.convert(data)[0][0] if not isinstance(data, RegressionRows) else ()),
        )
        y, shares = self._counted(rows, weights)
        if self.family.has_trials:
            first = shares @ xp.nan_to_num(self.family.rough_first(rows.response), nan=0.5)
            values = [first, *self.family.rough_others(y, first + 0 * y, shares)]
        else:
            values = self.family.start(y, shares)
        return {
            name: LinearParams(xp.zeros(rows.x[name].shape[1], y.dtype), None if name in bare else level)
            for name, level in self._levels(values, rows, shares).items()
        }

    @reads_rows
    def predict(self, params: Params, X: Any, offset: Any = None) -> Array:
        """The mean of each row's whole distribution, extra zeros included; for a binomial, of one trial."""

        def mean(model: Regression, params: Params, x: Tree, offsets: Tree) -> Array:
            parameters = model._new_parameters(params, x, offsets)
            return model._nan_outside(parameters, model.family.mean(*parameters))

        given = self, params, *self._checked(params, X, offset)
        return mean(*given) if has_user_code(self.family) or sparse_parts(given) else numpy_if_few(mean, *given)

    @reads_rows
    def sample(self, params: Params, key: Array, X: Any, offset: Any = None, trials: Any = 1) -> Array:
        """A response drawn for each row of X; for a binomial, the successes out of `trials`."""
        parameters = self._new_parameters(params, *self._checked(params, X, offset))
        return self.family.sample(key, *(parameter.value for parameter in parameters), trials=trials)

    # What the engine asks about the data.

    def convert(self, data: Any) -> tuple[Tree, ColumnNames]:
        return regression_data.convert(self.family, data)

    def n_rows(self, data: Tree) -> int:
        return regression_data.count_rows(data)

    def check_data(self, data: Tree, used: Any, columns: ColumnNames) -> None:
        regression_data.check(self.family, data, used, columns)

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        return {f"{name}.coef": (own,) for name, own in columns_by_parameter(columns).items()}

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        varying = tuple(name for name, x in data[0].items() if len(x.shape) < 3 or x.shape[-1])
        return replaced(self, varying=varying, bare=self._bare(data[0]))

    def prepare(self, data: Tree, weights: Array) -> RegressionRows:
        return self._rows(data, weights)

    def origin(self, data: Tree, weights: Array) -> Array:
        x = self._rows(data, weights).x
        return xp.concatenate([predictor.middle_row(x[name]) * (name not in self.bare) for name in sorted(x)])

    def centre(self, data: Tree, origin: Array) -> RegressionRows:
        rows = self._rows(data, origin)
        origins = _split(origin, {name: x.shape[1] for name, x in rows.x.items()})
        return rows._replace(x={name: x - origins[name] for name, x in rows.x.items()})

    def shift(self, params: Params, origin: Array) -> Params:
        origins = _split(origin, {name: own.coef.shape[-1] for name, own in params.items()})
        return {
            name: own
            if name in self.bare
            else own._replace(intercept=own.intercept + xp.sum(own.coef * origins[name], -1))
            for name, own in params.items()
        }

    # What the engine asks about the likelihood.

    @property
    def intercepts(self) -> tuple[str, ...]:
        """Of the parameters that have columns, which alone can move."""
        return tuple(f"{name}.intercept" for name in self.varying if name not in self.bare)

    @property
    def unpenalised(self) -> tuple[str, ...]:
        return tuple(f"{name}.intercept" for name in self._links if name not in self.bare)

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """A constant parameter is the log or logit of a distance to a bound, unless it is the first."""
        linked = {}
        for position, (name, link) in enumerate(self._links.items()):
            side, meaning = self.family.limits.get(name, (-1, ""))
            if name not in self.varying + self.bare:
                linked[f"{name}.intercept"] = Linked(link, side * (position > 0 and link in ("log", "logit")), meaning)
        return linked

    @property
    def remedies(self) -> Mapping[Status, str]:
        limits = [
            f"If {name} is flagged, perhaps: {own.meaning}"
            for name, own in self.family.limits.items()
            if name in self.varying
        ]
        unbounded = (
            "Some rows may be all censored, all zeros, or fitted exactly, so that the flagged estimates are infinite. "
            "Merge that group with another, drop the term, or add penalty=lhx.ridge(1.0)."
        )
        return {
            Status.UNBOUNDED: " ".join([predictor.SEPARATED if self.family.has_trials else unbounded, *limits]),
            Status.SINGULAR: " ".join([predictor.COLLINEAR, *limits]),
        }

    @_if_built_in
    def refine(self, params: Params, data: Tree, weights: Array) -> Params:
        """Least squares for the first parameter, on its link's scale, and moments for the others; if that helps."""
        rows, (name, link) = self._rows(data, weights), next(iter(self._links.items()))
        if sum(x.shape[1] for x in rows.x.values()) > MOST_FOR_NEWTON:
            return params
        y, shares = self._counted(rows, weights)
        target = LINKS[link].of(self.family.rough_first(rows.response)) - rows.offsets.get(name, 0)
        known = xp.isfinite(target)
        first = predictor.least_squares(params[name], rows.x[name], xp.where(known, target, 0), shares * known)
        fitted = self._parameters({**params, name: first}, rows.x, rows.offsets)[0].value
        levels = self._levels([shares @ fitted, *self.family.rough_others(y, fitted, shares)], rows, shares)
        refined = {own: params[own]._replace(intercept=None if own in self.bare else levels[own]) for own in params}
        refined[name] = first
        before, after = (shares @ xp.where(shares > 0, self(own, rows), 0) for own in (params, refined))
        return select(xp.isfinite(after) & ~(before > after), refined, params)

    def rays(self, params: Params, data: Tree, weights: Array) -> tuple[Params, Params]:
        """Only the first parameter's are known: rows that are censored above do not fear a rise, and so on."""
        rows, (name, link) = self._rows(data, weights), next(iter(self._links.items()))
        never = jax.tree.map(lambda leaf: xp.zeros(leaf.shape, bool), params)
        if not self.family.rises or link != self.family.links[name]:
            return never, never
        y, (low, high) = rows.response.y, self.family.ends
        at_top = (y >= rows.response.trials) & self.family.has_trials
        at_bottom = (y <= low) & self.family.discrete
        if rows.censored is not None:
            exact, lower, upper = rows.censored.range(self.family.discrete)
            at_top = xp.where(exact, at_top, upper >= high)
            at_bottom = xp.where(exact, at_bottom, lower < low if self.family.discrete else lower <= low)
            at_bottom &= rows.censored.entry is None
        rise, fall = predictor.one_sided(params[name], rows.x[name], weights, ~at_top, ~at_bottom)
        return {**never, name: rise}, {**never, name: fall}

    @_if_built_in
    def derivatives(self, params: Params, data: Tree, weights: Array) -> tuple[Array, Array]:
        return jets.derivatives(*self._jet(params, data, weights))

    @_if_built_in
    def products(self, params: Params, data: Tree, weights: Array, directions: Array) -> tuple[Array, Array]:
        return jets.products(*self._jet(params, data, weights), directions)

    @_if_built_in
    def row_scores(self, params: Params, data: Tree) -> Array:
        return jets.row_scores(*self._jet(params, data, 1))

    @_if_built_in
    def curvatures(self, params: Params, data: Tree, weights: Array) -> Params:
        own, x, jet = self._jet(params, data, weights)
        return {name: predictor.diagonal(own[i], x[i], jet.curvatures[i][i]) for i, name in enumerate(sorted(params))}

    def information_rows(self, params: Params, data: Tree) -> tuple[Array, bool]:
        """Without an expectation, a row's own curvature stands for it; or 0, where that is negative."""
        rows, first = self._rows(data, params), next(iter(self._links))
        parameters = self._parameters(params, rows.x, rows.offsets)
        if is_expected := isinstance(self.family, MeanFamily) and rows.censored is None:
            own = self.family.information(*parameters, trials=rows.response.trials)
        else:
            own = xp.maximum(jets.of_rows(self.family, *rows[2:], *parameters).curvatures[0][0], 0)
        blocks = [predictor.design(params[name], rows.x[name]) * (name == first) for name in sorted(params)]
        return xp.sqrt(own)[:, None] * xp.hstack(blocks), is_expected

    @property
    def is_linear(self) -> bool:
        return self.family == GAUSSIAN and self._links["mean"] == "identity"

    @property
    def _nuisance(self) -> tuple[str, ...]:
        return tuple(f"{name}.intercept" for name in list(self._links)[1:] if name not in self.varying + self.bare)

    @property
    def _dispersions(self) -> tuple[str, ...]:
        return self._nuisance * (isinstance(self.family, MeanFamily) and self.family.is_scaled)

    @property
    def _links(self) -> dict[str, str]:
        return {**self.family.links, **dict(self.links or ())}

    def _bare(self, given: Any) -> tuple[str, ...]:
        return self.bare or (() if self.intercept else tuple(given))

    def _rows(self, data: Any, alongside: Tree = None) -> RegressionRows:
        if isinstance(data, RegressionRows):
            return data
        data, _ = self.convert(data)
        n_rows, dtype, family = self.n_rows(data), working_dtype(alongside, data), self.family
        x, (y, offsets) = (
            self._matrices(data[0], n_rows, dtype),
            map_arrays(lambda own: xp.asarray(own).astype(dtype), data[1:]),
        )
        y, trials = y if isinstance(y, tuple) else (y, 1)
        censored, y = (y, y.typical(family)) if isinstance(y, Censored) else (None, y)
        y = family.support.or_nan(y)
        response = family.response(xp.where(y <= trials, y, np.nan) if family.has_trials else y, trials)
        offsets = {name: FINITE.or_nan(own) for name, own in offsets.items()}
        return RegressionRows(x, offsets, response._replace(constant=response.constant + 0 * response.y), censored)

    def _matrices(self, given: Mapping[str, Any], n_rows: int, dtype: np.dtype) -> dict[str, Any]:
        like = xp.zeros((n_rows, 0), dtype)
        return {
            name: FINITE.or_nan(as_matrix(given[name], "X", like)) if name in given else like for name in self._links
        }

    def _parameters(self, params: Params, x: Mapping[str, Any], offsets: Mapping[str, Array]) -> tuple[Parameter, ...]:
        """A constant one stays a single number, so that what depends on it alone is worked out once."""

        def eta(name: str) -> Array:
            own = params[name]
            is_constant = not x[name].shape[1] and own.intercept is not None
            return (xp.asarray(own.intercept) if is_constant else predictor.eta(own, x[name])) + offsets.get(name, 0)

        first, *others = (Parameter(LINKS[link], eta(name)) for name, link in self._links.items())
        return first._replace(eta=xp.broadcast_to(first.eta, (len(next(iter(x.values()))),))), *others

    def _new_parameters(self, params: Params, x: Tree, offsets: Tree) -> tuple[Parameter, ...]:
        dtype, n_rows = working_dtype(params, x), next(iter(x.values())).shape[0]
        offsets = {name: xp.asarray(own).astype(dtype) for name, own in offsets.items()}
        parameters = self._parameters(params, self._matrices(x, n_rows, dtype), offsets)
        return tuple(own._replace(eta=xp.broadcast_to(own.eta, (n_rows,))) for own in parameters)

    def _checked(self, params: Params, X: Any, offset: Any = None) -> tuple[Tree, Tree]:
        for own in params.values():
            require_single(own.coef, 1)
        return regression_data.new_rows(self.family, {name: len(own.coef) for name, own in params.items()}, X, offset)

    def _nan_outside(self, parameters: tuple[Parameter, ...], values: Array) -> Array:
        """A count of 0 takes no log of the mean, and would not notice that another link has made it negative."""
        for parameter, natural in zip(parameters, (LINKS[link] for link in self.family.links.values()), strict=True):
            if parameter.link.low < natural.low or parameter.link.high > natural.high:
                values = xp.where((parameter.value >= natural.low) & (parameter.value <= natural.high), values, np.nan)
        return values

    def _counted(self, rows: RegressionRows, weights: Any) -> tuple[Array, Array]:
        """y and the shares of the weight. A row that has none may hold anything."""
        weights = row_weights(weights, rows.response.y)
        return xp.where(weights > 0, rows.response.y, self.family.inner_value()), weights / xp.sum(weights)

    def _levels(self, values: list[Array], rows: RegressionRows, shares: Array) -> dict[str, Array]:
        """The intercepts that give these typical values, if the links can reach them."""
        return {
            name: LINKS[link].start_for(value) - shares @ xp.where(shares > 0, rows.offsets.get(name, 0 * shares), 0)
            for (name, link), value in zip(self._links.items(), values, strict=True)
        }

    def _jet(self, params: Params, data: Tree, weights: Any) -> tuple[list[LinearParams], list[Any], Jet]:
        """In the order of the flat parameters, which is that of their names."""
        rows, names = self._rows(data, params), list(self._links)
        jet = jets.of_rows(self.family, *rows[2:], *self._parameters(params, rows.x, rows.offsets))
        order = [names.index(name) for name in sorted(names)]
        jet = Jet([jet.slopes[i] for i in order], [[jet.curvatures[i][j] for j in order] for i in order])
        weighted = jax.tree.map(lambda part: xp.broadcast_to(weights * part, rows.response.y.shape), jet)
        return [params[names[i]] for i in order], [rows.x[names[i]] for i in order], weighted


def _split(origin: Array, widths: Mapping[str, int]) -> dict[str, Array]:
    names = sorted(widths)
    return dict(zip(names, xp.split(origin, list(itertools.accumulate(widths[name] for name in names))), strict=False))
