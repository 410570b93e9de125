"""The one regression: a family, each of whose parameters has a linear predictor.

A model is a view of it. It says what its family is, and how its own parameters give each predictor's coefficients.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import Array

from likelihax.densities import jets
from likelihax.densities.binomial import BINOMIAL
from likelihax.densities.censoring import Censored
from likelihax.densities.family import Family, Jet, MeanFamily, Response
from likelihax.densities.gaussian import GAUSSIAN
from likelihax.engine.protocol import ColumnNames
from likelihax.engine.status import Pseudo, Status
from likelihax.models.linear import predictor
from likelihax.models.linear.predictor import LinearParams
from likelihax.models.regression import data as inputs
from likelihax.models.regression import start
from likelihax.models.regression.chain_rule import ChainRule
from likelihax.models.regression.data import RegressionRows
from likelihax.support.execution.control import xp
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.inputs.arrays import as_matrix, working_dtype
from likelihax.support.inputs.by_name import reads_rows
from likelihax.support.inputs.sparse import in_scipy, is_sparse
from likelihax.support.inputs.values import FINITE, Allowed
from likelihax.support.numerics.links import LINKS, Parameter
from likelihax.support.trees import Tree, map_arrays, replaced

Coefficients = list[LinearParams]  # for each predictor


def found_by_bind(default: Any) -> Any:
    """A static field of a model that its data decide. It is no part of how the model prints or compares."""
    return dataclasses.field(default=default, init=False, repr=False, compare=False, metadata={"static": True})


class RegressionCore:
    """The base of every regression: its likelihood, and the engine's hooks.

    The data are (X, y) or (X, y, offset). X and the offset belong to the first predictor, or are dicts by parameter.
    """

    independent_rows: ClassVar[bool] = True
    in_numpy: ClassVar[bool] = True

    penalty: Any
    quasi = False  # whether `bind` found that y may be other than whole

    # What a subclass defines.

    @property
    def _base_family(self) -> Family:
        raise NotImplementedError

    @property
    def _links(self) -> Mapping[str, str]:
        """The name of each predictor's link, by the name of its parameter."""
        return self._base_family.links

    def _coefficients(self, params: Tree) -> Coefficients:
        """Each predictor's `coef` and `intercept`, from the model's own parameters."""
        raise NotImplementedError

    def _params(self, coefficients: Coefficients) -> Tree:
        """The inverse of `_coefficients`."""
        raise NotImplementedError

    def _with_first(self, params: Tree, first: LinearParams) -> Tree:
        """`params` with other coefficients for the first predictor."""
        return params._replace(coef=first.coef, intercept=first.intercept)

    def _has_intercept(self, position: int) -> bool:
        raise NotImplementedError

    def _chain_rule(self, params: Tree, rows: RegressionRows) -> ChainRule:
        blocks = list(map(predictor.block_of, self._coefficients(params), rows.x))
        return ChainRule(blocks, [(position,) for position in range(len(blocks))])

    # The likelihood

    @reads_rows
    def __call__(self, params: Tree, data: Any) -> Array:
        model = self._for_any(data)
        rows = model._rows(data, params)
        return model._logs(rows, model._parameters(params, rows))

    @property
    def _family(self) -> Family:
        """The family that is fitted: its quasi-likelihood, if y is not whole."""
        return (self.quasi and self._base_family.quasi) or self._base_family

    @property
    def is_linear(self) -> bool:
        """Whether this is a Gaussian model with the identity link for its mean."""
        return self._base_family == GAUSSIAN and self._links["mean"] == "identity"

    def _for_any(self, data: Any) -> Self:
        """The model for data that the engine has not prepared, and that `bind` may never have seen."""
        if isinstance(data, RegressionRows) or not hasattr(self, "bind"):
            return self
        return replaced(self, quasi=inputs.may_be_fractional(self._base_family, self.convert(data)[0][1], True))

    def _parameters(self, params: Tree, rows: Any) -> tuple[Parameter, ...]:
        """The family's parameters in each row. A constant one after the first stays a single number, to save work."""
        parameters: list[Parameter] = []
        for link, part, x, offset in zip(self._links.values(), self._coefficients(params), *rows[:2], strict=False):
            is_constant = bool(parameters) and not x.shape[1] and part.intercept is not None
            eta = xp.asarray(part.intercept) if is_constant else predictor.eta(part, x)
            parameters.append(Parameter(LINKS[link], eta if offset is None else eta + offset))
        return tuple(parameters)

    def _logs(self, rows: RegressionRows, parameters: Sequence[Parameter]) -> Array:
        """Each row's log-likelihood, unweighted."""
        logs = jets.log_likelihood(self._family, rows.response, rows.censored, *parameters)
        return self._nan_outside(parameters, logs)

    def _jet(self, rows: RegressionRows, parameters: Sequence[Parameter], weights: Array) -> Jet:
        """Each row's derivatives in its predictors, times its weight."""
        slopes, curvatures = jets.of_rows(self._family, rows.response, rows.censored, *parameters)
        return Jet([weights * slope for slope in slopes], [[weights * entry for entry in row] for row in curvatures])

    def _may_leave_range(self, position: int) -> bool:
        """Whether this predictor's link can give a value that its parameter cannot take."""
        link, natural = (LINKS[list(links.values())[position]] for links in (self._links, self._base_family.links))
        return link.low < natural.low or link.high > natural.high

    def _nan_outside(self, parameters: Sequence[Parameter], values: Array) -> Array:
        """`values`, with NaN in the rows where a link has taken a parameter out of its range.

        The density may not notice: a count of 0 takes no log of its mean.
        """
        for position, natural in enumerate(map(LINKS.__getitem__, self._base_family.links.values())):
            if self._may_leave_range(position):
                value = parameters[position].value
                values = xp.where((value >= natural.low) & (value <= natural.high), values, np.nan)
        return values

    def _simulated(self, params: Tree, data: Tree, key: Array) -> Tree:
        return self._with_drawn(params, data, self._parameters(params, self._rows(data, params)), key)

    def _with_drawn(self, params: Tree, data: Tree, parameters: Sequence[Parameter], key: Array) -> Tree:
        """The data, with a response that is drawn at these parameters."""
        if isinstance(data[1], Censored):
            raise ValueError(
                "The model does not say how rows come to be censored, so it cannot simulate them. "
                "Pass a function as simulate=, or resample the rows."
            )
        _, *trials = data[1] if isinstance(data[1], tuple) else (data[1],)
        values = xp.broadcast_arrays(*(parameter.value for parameter in parameters))
        y = self._base_family.sample(key, *values, trials=trials[0] if trials else 1)
        return data[0], (y, *trials) if trials else y, *data[2:]

    # What the engine asks about the data.

    def convert(self, data: Any) -> tuple[Tree, ColumnNames]:
        raise NotImplementedError

    def n_rows(self, data: Tree) -> int:
        """The number of rows, from the shapes alone. Raises `ValueError` if they do not fit together."""
        return inputs.count_rows(self._base_family, data)

    def check_data(self, data: Tree, used: Any, columns: ColumnNames) -> None:
        """Raise `ValueError` for a bad value in the rows that are `used`."""
        inputs.check(self._family, self._allowed, data, used, columns)

    def prepare(self, data: Tree, weights: Array) -> RegressionRows:
        """The data with whatever depends on them alone worked out, once."""
        return self._rows(data, weights)

    @property
    def _allowed(self) -> Allowed:
        """The values that y may take."""
        return self._family.support

    def _rows(self, data: Any, alongside: Tree = None) -> RegressionRows:
        """The prepared rows, in the widest floats of the data and of the arrays `alongside`. A bad response is NaN."""
        if isinstance(data, RegressionRows):
            return data
        data, _ = self.convert(data)
        self.n_rows(data)  # Raises if the lengths differ.
        matrices, y, offsets = inputs.parts(self._base_family, data)
        dtype = working_dtype(alongside, data)
        y = map_arrays(lambda leaf: xp.asarray(leaf).astype(dtype), y)
        y, trials = y if isinstance(y, tuple) else (y, 1)
        censored, y = (y, y.typical(self._family)) if isinstance(y, Censored) else (None, y)
        return RegressionRows(*self._inputs_as(dtype, len(y), matrices, offsets), self._response(y, trials), censored)

    def _inputs_as(self, dtype: np.dtype, n_rows: int, matrices: Tree, offsets: Tree) -> tuple[Any, Any]:
        """Each predictor's X and offset, from those that are given by name."""
        empty = xp.zeros((n_rows, 0), dtype)
        offsets = {name: FINITE.or_nan(xp.asarray(offset).astype(dtype)) for name, offset in offsets.items()}
        x = tuple(as_matrix(matrices[name], "X", empty) if name in matrices else empty for name in self._links)
        return x, tuple(map(offsets.get, self._links))

    def _response(self, y: Array, trials: Any) -> Response:
        """The response as the family reads it, with NaN for a value outside its support."""
        family, y = self._family, self._allowed.or_nan(y)
        if family.has_trials:
            trials = (
                trials if isinstance(trials, int) else (family if family.quasi else BINOMIAL).support.or_nan(trials)
            )
            y = xp.where(y <= trials, y, np.nan)
        response = family.response(y, trials)
        return response._replace(constant=response.constant + 0 * y)  # A NaN in y then reaches the log-likelihood.

    # What the engine asks about the likelihood.

    def refine(self, params: Tree, data: Tree, weights: Array) -> Tree:
        """A better start than `params` for Newton's method, from a step of weighted least squares."""
        return start.refined(self, params, self._rows(data, weights), weights)

    def _roughly_refined(self, params: Tree, rows: RegressionRows, weights: Array) -> Tree:
        """`refine` for rows that lack their random effects.

        It takes no step of Fisher's scoring, which would cost a Poisson mixed model a step or two more.
        """
        return params if has_user_code(self._family) else start.refined(self, params, rows, weights, scores=False)

    def _rough_residuals(self, rows: RegressionRows, parameters: Sequence[Parameter]) -> Array:
        """How far each row alone would move the first predictor."""
        return parameters[0].link.of(self._family.rough_first(rows.response)) - parameters[0].eta

    def derivatives(self, params: Tree, data: Tree, weights: Array) -> tuple[Array, Array]:
        """The gradient and the negated Hessian of the summed log-likelihood, over the flat parameters."""
        rows = self._rows(data, params)
        return self._chain_rule(params, rows).information(self._jet(rows, self._parameters(params, rows), weights))

    def expansion(self, params: Tree, data: Tree, weights: Array, directions: Array) -> tuple[Any, Array, Array]:
        """None in place of the value; the gradient; and the information times each row of `directions`."""
        rows = self._rows(data, params)
        chain, jet = self._chain_rule(params, rows), self._jet(rows, self._parameters(params, rows), weights)
        return None, *chain.products(jet, directions, chain.moves(directions))

    def linearised(self, params: Tree, data: Tree, weights: Array) -> Callable[[Array], Array]:
        """A function that multiplies a direction by the information at `params`."""
        rows = self._rows(data, params)
        chain, jet = self._chain_rule(params, rows), self._jet(rows, self._parameters(params, rows), weights)
        if len(chain.blocks) == 1 and is_sparse(chain.blocks[0].x):
            z, curvatures = in_scipy(chain.blocks[0].whole()).tocsr(), jet.curvatures[0][0]
            transposed = z.T
            return lambda direction: transposed @ (curvatures * (z @ direction))
        return lambda direction: chain.products(jet, direction[None], chain.moves(direction[None]))[1][0]

    def curvatures(self, params: Tree, data: Tree, weights: Array) -> Array:
        """The diagonal of the information, which scales the methods that form no Hessian."""
        rows = self._rows(data, params)
        return self._chain_rule(params, rows).diagonal(self._jet(rows, self._parameters(params, rows), weights))

    def row_scores(self, params: Tree, data: Tree) -> Any:
        """(n, p): each row's gradient over the flat parameters."""
        rows = self._rows(data, params)
        jet = self._jet(rows, self._parameters(params, rows), xp.ones_like(rows.response.y))
        return self._chain_rule(params, rows).row_scores(jet.slopes)

    def information_rows(self, params: Tree, data: Tree) -> tuple[Array, bool]:
        """Each row's columns times the root of its information in the first predictor; and whether that is expected.

        Where the family has no expected information, the row's observed one is used, or 0 where that is negative.
        """
        rows, family = self._rows(data, params), self._family
        parameters, zeros = self._parameters(params, rows), xp.zeros_like(rows.response.y)
        if is_expected := isinstance(family, MeanFamily) and rows.censored is None:
            information = family.information(*parameters, trials=rows.response.trials)
        else:
            information = xp.maximum(self._jet(rows, parameters, zeros + 1).curvatures[0][0], 0)
        roots = [xp.sqrt(information), *[zeros] * (len(parameters) - 1)]
        return self._chain_rule(params, rows).row_scores(roots), is_expected

    def rays(self, params: Tree, data: Tree, weights: Array) -> tuple[Tree, ...]:
        """Masks of the coefficients that can grow without end, either way. Only the first predictor's are known."""
        rows, no_entries = self._rows(data, weights), jax.tree.map(lambda leaf: xp.zeros(leaf.shape, bool), params)
        masks = predictor.one_sided(self._coefficients(params)[0], rows.x[0], weights, *self._losing_rows(rows))
        return tuple(self._with_first(no_entries, mask) for mask in masks)

    def _losing_rows(self, rows: RegressionRows) -> tuple[Array, Array]:
        """Masks of the rows that lose in the end as the first predictor goes up, and as it goes down."""
        family, (y, trials, *_) = self._family, rows.response
        name, link = next(iter(self._links.items()))
        low, high = family.ends
        is_default = link == family.links[name]
        up, down = y < trials * LINKS[link].high, y > trials * LINKS[link].low
        if family.discrete and is_default:
            down &= y > low
        if rows.censored is None:
            return up | (not family.rises), down | (not family.rises)
        exact, lower, upper = rows.censored.range(family.discrete)
        is_open_below = lower < low if family.discrete else lower <= low
        is_known = family.rises and is_default
        up, down = xp.where(exact, up, upper < high), xp.where(exact, down, ~is_open_below)
        return up | (not is_known), down | (not is_known) | (rows.censored.entry is not None)

    @property
    def _pseudo(self) -> Pseudo:
        return Pseudo.QUASI if self.quasi else Pseudo.NO

    def _is_pseudo(self, data: RegressionRows, weights: Array) -> Array:
        """Whether a row that has weight holds a fractional count, which makes this a quasi-likelihood."""
        y, trials = data.response[:2]
        return xp.any((weights != 0) & ((xp.floor(y) < y) | (xp.floor(trials) < trials)))

    def wide_entries(self, data: Tree) -> tuple[int, int] | None:
        """The range of flat parameters that belong to a wide factor's levels; None if there is none."""
        return getattr(data[0], "_disjoint", None)

    @property
    def _nuisance(self) -> tuple[str, ...]:
        """The paths of the constant parameters after the first, such as a dispersion."""
        return ()

    @property
    def _dispersions(self) -> tuple[str, ...]:
        """Those paths, if they only scale the variance."""
        return self._nuisance * (isinstance(family := self._base_family, MeanFamily) and family.is_scaled)

    @property
    def remedies(self) -> Mapping[Status, str]:
        """This model's advice for each `Status`, in place of the general one."""
        return {Status.UNBOUNDED: predictor.SEPARATED_OR_FIRTH, Status.SINGULAR: predictor.COLLINEAR}
