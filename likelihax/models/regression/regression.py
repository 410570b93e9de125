"""Regression on any family, with a linear predictor for each of its parameters."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from jax import Array

from likelihax.densities.families import as_family
from likelihax.densities.family import Family
from likelihax.engine.parameters.constraints import Constraint, Linked
from likelihax.engine.protocol import AxisLabels, ColumnNames
from likelihax.engine.status import Status
from likelihax.linalg.blocks import middle_row
from likelihax.models.linear import predictor
from likelihax.models.linear.predictor import LinearParams
from likelihax.models.regression import start
from likelihax.models.regression.chain_rule import ChainRule
from likelihax.models.regression.core import Coefficients, RegressionCore, found_by_bind
from likelihax.models.regression.data import RegressionRows, may_be_fractional, new_rows, read_inputs, read_response
from likelihax.models.supervised import numpy_if_few, require_single
from likelihax.support.execution.control import synchronous, xp
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.inputs.arrays import matrix_shape, working_dtype
from likelihax.support.inputs.by_name import columns_by_parameter, reads_rows
from likelihax.support.inputs.settings import one_of
from likelihax.support.inputs.sparse import sparse_parts
from likelihax.support.inputs.values import FINITE
from likelihax.support.numerics.links import LINKS, Parameter
from likelihax.support.trees import Tree, node, replaced, static

Params = dict[str, LinearParams]


def _if_built_in(hook: Callable[..., Any]) -> Any:
    """The hook as a property that is None for a user's family.

    A user's function may lack the derivatives that the hook takes, or misbehave outside its start's range.
    """
    return property(lambda self: None if has_user_code(self.family) else hook.__get__(self))


@node
class Regression(RegressionCore):
    """Distributional regression: each parameter of y's `family` has link(parameter) = x·coef + intercept + offset.

    The data are (X, y) or (X, y, offset). X and the offset are those of the first parameter, and the others are
    constant; or they are dicts by parameter. y may come from `censored` or `between`, and a binomial's may be the pair
    (successes, trials). `params` maps each parameter to its `coef` and `intercept`, on the scale of its link.

    Args:
        family: A name such as "weibull", or the result of `family`, `zero_inflated`, `hurdle` or `truncated`.
        links: The links that differ from the family's own, as in `{"mean": "probit"}`.
        intercept: Whether the parameters that have columns get an intercept.
        penalty: A penalty on the coefficients, such as `lhx.ridge(1.0)`.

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
    quasi: bool = found_by_bind(False)

    def __post_init__(self) -> None:
        family = as_family(self.family)
        if not isinstance(self.links, Mapping | tuple | None):
            raise ValueError(f'links must map parameters to links, as in {{"{next(iter(family.links))}": "identity"}}.')
        given = dict(self.links or {})
        for name, link in given.items():
            one_of(f"The link of {one_of('A parameter in links', name, family.links)!r}", link, LINKS)
        vars(self).update(family=family, links=tuple(given.items()) or None, varying=(), bare=(), quasi=False)

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> Params:
        """Starting values: the model without slopes. `key` changes nothing."""
        model = self._for_any(data)
        if not isinstance(data, RegressionRows):
            model = replaced(model, bare=self._bare(self.convert(data)[0][0]))
        return start.without_slopes(model, model._rows(data), weights)

    @reads_rows
    def predict(self, params: Params, X: Any, offset: Any = None) -> Array:
        """The mean of each row's whole distribution, extra zeros included; for a binomial, of one trial.

        X and the offset take the form that they had in the fit: arrays, or dicts by parameter.

        >>> model = lhx.Regression("poisson")
        >>> model.predict(lhx.fit(model, None, ([0, 1], [2, 5])).params, [0, 2]).tolist()
        [2.000, 12.500]
        """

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
        """The user's data as arrays, and the names of the columns."""
        if not isinstance(data, tuple | list) or len(data) not in (2, 3):
            raise ValueError(
                'Regression takes its data as (X, y) or (X, y, offset). X may be a dict, as in {"mean": X, "sd": Z}.'
            )
        X, y, offset = (*data, None)[:3]
        matrices, offsets, columns = read_inputs(self.family, X, offset)
        return (matrices, read_response(self.family, X, y), offsets), columns

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        """For each parameter with an entry for each column, the labels of its last axes."""
        return {f"{name}.coef": (names,) for name, names in columns_by_parameter(columns).items()}

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        """The model, knowing which parameters have columns or lack an intercept, and whether y may be fractional."""
        varying = tuple(name for name, x in data[0].items() if len(x.shape) < 3 or x.shape[-1])
        quasi = may_be_fractional(self.family, data[1], used)
        return replaced(self, varying=varying, bare=self._bare(data[0]), quasi=quasi)

    def origin(self, data: Tree, weights: Array) -> Array:
        """A central value of each column, from which to measure it for better conditioning."""
        matrices = self._rows(data, weights).x
        return xp.concatenate([middle_row(x) * self._has_intercept(position) for position, x in enumerate(matrices)])

    def centre(self, data: Tree, origin: Array) -> RegressionRows:
        """The data with `origin` subtracted from the columns of X."""
        rows = self._rows(data, origin)
        origins = _split(origin, [x.shape[1] for x in rows.x])
        return rows._replace(x=tuple(x - middle for x, middle in zip(rows.x, origins, strict=False)))

    def shift(self, params: Params, origin: Array) -> Params:
        """The parameters that give the same likelihood once `origin` is subtracted from the columns."""
        origins = _split(origin, [part.coef.shape[-1] for part in self._coefficients(params)])
        return params | {
            name: params[name]._replace(intercept=params[name].intercept + xp.sum(params[name].coef * middle, -1))
            for name, middle in zip(self._links, origins, strict=False)
            if name not in self.bare
        }

    # What the engine asks about the likelihood.

    @property
    def intercepts(self) -> tuple[str, ...]:
        """The paths of the intercepts that centring moves: those of the parameters that have columns."""
        return tuple(f"{name}.intercept" for name in self.varying if name not in self.bare)

    @property
    def unpenalised(self) -> tuple[str, ...]:
        """The paths that a penalty leaves alone unless its `on=` names them."""
        return tuple(f"{name}.intercept" for name in self._links if name not in self.bare)

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """Marks each constant parameter's intercept as linked, so that a fit can report that parameter on a bound.

        Unless it is the first, such an intercept is the log or logit of a distance to that bound.
        """
        linked = {}
        for position, (name, link) in enumerate(self._links.items()):
            side, meaning = self.family.limits.get(name, (-1, ""))
            if name not in self.varying + self.bare:
                linked[f"{name}.intercept"] = Linked(link, side * (position > 0 and link in ("log", "logit")), meaning)
        return linked

    @property
    def remedies(self) -> Mapping[Status, str]:
        """This model's advice for each `Status`, in place of the general one."""
        limits = [
            f"If {name} is flagged, perhaps: {limit.meaning}"
            for name, limit in self.family.limits.items()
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

    refine, derivatives, expansion, row_scores, curvatures = (  # type: ignore[assignment]
        _if_built_in(getattr(RegressionCore, hook))
        for hook in ("refine", "derivatives", "expansion", "row_scores", "curvatures")
    )

    def wide_entries(self, data: Tree) -> tuple[int, int] | None:
        """The range of flat parameters that belong to a wide factor's levels; None if there is none."""
        first = next(iter(self._links))
        if (disjoint := getattr(data[0].get(first), "_disjoint", None)) is None or has_user_code(self.family):
            return None
        # The flat parameters are sorted by name, so other parameters' entries may come before the first one's.
        earlier = [name for name in self._links if name < first]
        skipped = sum(matrix_shape(data[0][name], "X")[1] for name in earlier if name in data[0])
        skipped += sum(name not in self.bare for name in earlier)
        return disjoint[0] + skipped, disjoint[1] + skipped

    @property
    def _nuisance(self) -> tuple[str, ...]:
        return tuple(f"{name}.intercept" for name in list(self._links)[1:] if name not in self.varying + self.bare)

    @property
    def _base_family(self) -> Family:
        return self.family

    @property
    def _links(self) -> dict[str, str]:
        return {**self.family.links, **dict(self.links or ())}

    def _coefficients(self, params: Params) -> Coefficients:
        return [params[name] for name in self._links]

    def _params(self, coefficients: Coefficients) -> Params:
        return dict(zip(self._links, coefficients, strict=True))

    def _with_first(self, params: Params, first: LinearParams) -> Params:
        return params | {next(iter(self._links)): first}

    def _has_intercept(self, position: int) -> bool:
        return list(self._links)[position] not in self.bare

    def _chain_rule(self, params: Params, rows: RegressionRows) -> ChainRule:
        """The flat parameters are in the order of their names."""
        order = [(int(position),) for position in np.argsort(list(self._links))]
        return super()._chain_rule(params, rows)._replace(order=order)

    def _bare(self, given: Any) -> tuple[str, ...]:
        """The parameters that have no intercept, if those `given` have columns."""
        return self.bare or (() if self.intercept else tuple(given))

    def _new_parameters(self, params: Params, matrices: Tree, offsets: Tree) -> tuple[Parameter, ...]:
        """The family's parameters in each row to predict."""
        n_rows = next(iter(matrices.values())).shape[0]
        x, offsets = self._inputs_as(working_dtype(params, matrices), n_rows, matrices, offsets)
        parameters = self._parameters(params, (tuple(map(FINITE.or_nan, x)), offsets))
        return tuple(parameter._replace(eta=xp.broadcast_to(parameter.eta, (n_rows,))) for parameter in parameters)

    def _checked(self, params: Params, X: Any, offset: Any = None) -> tuple[Tree, Tree]:
        for part in params.values():
            require_single(part.coef, 1)
        return new_rows(self.family, {name: len(part.coef) for name, part in params.items()}, X, offset)


def _split(origin: Array, widths: list[int]) -> list[Array]:
    """The origin of each predictor's columns, and an empty array after them."""
    return xp.split(origin, list(itertools.accumulate(widths)))
