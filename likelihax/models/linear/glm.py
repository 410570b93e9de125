"""Generalised linear models."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.densities.families import GLM_FAMILIES
from likelihax.densities.family import MeanFamily, Response, RowDerivatives
from likelihax.engine.parameters.constraints import Constraint, positive
from likelihax.engine.protocol import ColumnNames
from likelihax.engine.setup.limits import MOST_FOR_NEWTON
from likelihax.engine.status import Status
from likelihax.models.linear import jets, predictor
from likelihax.models.linear.one_predictor import OnePredictor
from likelihax.models.supervised import beside, require_one_per_row
from likelihax.support.execution.control import select, synchronous, xp
from likelihax.support.inputs.alignment import aligned
from likelihax.support.inputs.arrays import as_floats, as_matrix, row_weights, with_columns, working_dtype
from likelihax.support.inputs.by_name import reads_rows, remembers_columns
from likelihax.support.inputs.settings import one_of
from likelihax.support.inputs.sparse import Matrix, entrywise, is_sparse
from likelihax.support.inputs.values import FINITE, codes_below
from likelihax.support.numerics.links import LINKS, Link, Parameter
from likelihax.support.trees import Tree, is_traced, node, static

_PAIR = "For successes out of trials, pass y as the tuple (successes, trials)."
_BINARY = codes_below(2, "only 0 and 1", _PAIR)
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
    coef: Array
    intercept: Array | None  # None in a model without one
    dispersion: Array | None  # None for the binomial and the Poisson


class _Rows(NamedTuple):
    x: Matrix
    offset: Any
    response: Response


@node
class GLM(OnePredictor):
    """y follows `family`, with link(mean) = x·coef + intercept + offset, for data (X, y) or (X, y, offset).

    | family              | variance       | default link |
    | "gaussian"          | φ              | "identity"   |
    | "binomial"          | μ(1 − μ)       | "logit"      |
    | "poisson"           | μ              | "log"        |
    | "negative_binomial" | μ + φμ²        | "log"        |
    | "gamma"             | φμ²            | "log"        |
    | "inverse_gaussian"  | φμ³            | "log"        |

    The other links are "probit", "cloglog" and "inverse". `dispersion` is the maximum-likelihood φ. A binomial y is
    0 or 1, or the tuple (successes, trials).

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

    def __post_init__(self) -> None:
        one_of("family", self.family, GLM_FAMILIES)
        object.__setattr__(self, "link", one_of("link", self.link or self._family.links["mean"], LINKS))

    @reads_rows
    def __call__(self, params: GLMParams, data: Any) -> Array:
        rows = self._rows(data, params)
        eta = _eta(params, rows)
        kernel = self._family.kernel(rows.response, *self._parameters(params, eta))
        return self._nan_outside(eta, kernel + rows.response.constant)

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> GLMParams:
        """The model without slopes. `key` changes nothing."""
        rows = self._rows(data)
        shares = _shares(row_weights(weights, rows.x))
        level = self._level(rows, shares) - self._offset_to_cancel(rows, shares)
        params = GLMParams(xp.zeros(rows.x.shape[1], rows.x.dtype), level if self.intercept else None, None)
        zero_is_a_mean = self.link != "inverse" and not self._can_leave_range
        if not (self.intercept or zero_is_a_mean or is_sparse(rows.x) or len(params.coef) > MOST_FOR_NEWTON):
            params = predictor.least_squares(params, rows.x, level + 0 * shares, shares)
        return self._with_dispersion(params, rows, shares)

    @reads_rows
    def predict(self, params: GLMParams, X: Any, offset: Any = None) -> Array:
        """The mean of each row; for a binomial, the probability of a success."""
        return self._evaluated("_mean", params, *self._new_rows(params, X, offset))

    def _log_proba(self, params: GLMParams, X: Any, offset: Any = None) -> Array:
        """Of a binomial's failure and success, each with its digits however near the other is to certain."""
        return self._evaluated("_logs", params, *self._new_rows(params, X, offset))

    def _new_rows(self, params: GLMParams, X: Any, offset: Any) -> tuple[Any, Any]:
        x = self._checked(params, X)
        if offset is not None:
            offset = beside(X, offset, "offset")
            if offset.ndim:
                require_one_per_row(x, offset, "offset")
            if not is_traced(offset):
                FINITE.require(np.atleast_1d(offset), "offset")
            offset = as_floats(offset, working_dtype(x, params))
        return x, offset

    @reads_rows
    def deviance(self, params: GLMParams, data: Any, weights: Any = None) -> Array:
        """2φ·(the saturated log-likelihood − the log-likelihood). A negative binomial's has no factor φ."""
        rows = self._rows(data, params)
        eta, weights = _eta(params, rows), row_weights(aligned(data, weights, "weights"), rows.x)
        units = self._family.deviance(rows.response, *self._parameters(params, eta))
        return weights @ xp.where(weights == 0, 0, self._nan_outside(eta, units))

    @reads_rows
    def sample(self, params: GLMParams, key: Array, X: Any, offset: Any = None, trials: Any = 1) -> Array:
        """A response drawn for each row of X; for a binomial, the successes out of `trials`."""
        mean = self.predict(params, X, offset)
        if not is_traced(mean):
            self._family.means.require(np.asarray(mean), "The mean")
        others = [parameter.value for parameter in self._parameters(params, mean)[1:]]
        return self._family.sample(key, mean, *others, trials=trials)

    # What the engine asks about the data.

    def convert(self, data: Any) -> tuple[Tree, ColumnNames]:
        if not isinstance(data, tuple | list) or len(data) not in (2, 3):
            raise ValueError("GLM takes its data as (X, y) or (X, y, offset).")
        X, y, *rest = data
        if self.family == "binomial" and isinstance(y, tuple) and len(y) == 2 and np.ndim(y[0]):
            successes, trials = beside(X, y[0], "successes"), beside(X, y[1], "trials")
            y = successes, trials if trials.ndim else trials + np.zeros(successes.shape, trials.dtype)
        else:
            y = beside(X, y, "y")
        matrix, columns = self._read(X)
        return (matrix, y, *(beside(X, offset, "offset") for offset in rest if offset is not None)), columns

    def n_rows(self, data: Tree) -> int:
        X, y, *rest = data
        if self.family == "binomial" and not isinstance(y, tuple) and len(y.shape) == 2 and 2 in y.shape:
            raise ValueError(f"y has shape {y.shape}. {_PAIR}")
        named = dict(zip(("successes", "trials"), y, strict=True)) if isinstance(y, tuple) else {"y": y}
        if rest and rest[0].shape:
            named["offset"] = rest[0]
        return max(require_one_per_row(X, values, name) for name, values in named.items())

    def check_data(self, data: Tree, used: Any, columns: ColumnNames) -> None:
        X, y, *rest = data
        self._check_inputs(with_columns(X), used, columns)
        for offset in rest:
            FINITE.require(np.broadcast_to(offset, len(X)), "offset", used)
        if not isinstance(y, tuple):
            (_BINARY if self.family == "binomial" else self._family.support).require(y * 1, "y", used)
            return
        successes, trials = (counts.astype(float) for counts in y)
        self._family.support.require(successes, "successes", used)
        self._family.support.require(trials, "trials", used)
        if (rows := np.flatnonzero((successes > trials) & used)).size:
            raise ValueError(
                f"Row {rows[0]} has {successes[rows[0]]:g} successes out of {trials[rows[0]]:g} trials. "
                "The second of the pair is the number of trials, not of failures."
            )

    def prepare(self, data: Tree, weights: Array) -> _Rows:
        return self._rows(data, weights)

    def centre(self, data: Tree, origin: Array) -> _Rows:
        rows = self._rows(data, origin)
        return rows._replace(x=entrywise(lambda cells: cells - origin, rows.x))

    # What the engine asks about the likelihood.

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"dispersion": positive()} if self._family.has_dispersion else {}

    @property
    def unpenalised(self) -> tuple[str, ...]:
        return (*self.intercepts, *self.constraints)

    @property
    def concave(self) -> bool:
        return (self.family, self.link) == ("poisson", "log") or (self.family == "binomial" and self._link.high == 1)

    @property
    def remedies(self) -> Mapping[Status, str]:
        edge = f'The best mean may lie on the edge of its range. link="{self._family.links["mean"]}" has no edge.'
        remedies = {Status.UNBOUNDED: _WHY_UNBOUNDED.get(self.family, _EXACT_FIT), Status.SINGULAR: predictor.COLLINEAR}
        return remedies | ({Status.STALLED: edge, Status.MAX_STEPS: edge} if self._can_leave_range else {})

    def refine(self, params: GLMParams, data: Tree, weights: Array) -> GLMParams:
        """One step of iteratively reweighted least squares from each row's own mean, unless it leaves the range."""
        rows, shares = self._rows(data, weights), _shares(weights)
        own = self._link.of(self._family.rough_first(rows.response))
        eta = xp.where(xp.isfinite(own), own, self._level(rows, shares))
        mean, slope = self._link.value(eta), self._link.slope(eta)
        y, trials = rows.response[:2]
        target = eta - rows.offset + (y / xp.maximum(trials, 1) - mean) / slope
        precision = shares * trials * slope * (slope / self._family.variance_at(mean, params.dispersion))
        refined = self._with_dispersion(predictor.least_squares(params, rows.x, target, precision), rows, shares)
        fitted = self._link.value(_eta(refined, rows))
        sound = xp.isfinite(_log_dispersion(refined, eta)) & xp.all(self._family.means.contains(fitted))
        return select(sound & xp.all(self._family.variance_at(fitted, 1) > 0), refined, params)

    def rays(self, params: GLMParams, data: Tree, weights: Array) -> tuple[Tree, ...]:
        x, _, (y, trials, *_) = self._rows(data, params)
        rays = predictor.one_sided(params, x, weights, y < trials * self._link.high, y > trials * self._link.low)
        return tuple(way._replace(dispersion=None if params.dispersion is None else np.False_) for way in rays)

    def information_rows(self, params: GLMParams, data: Tree) -> tuple[Array, bool]:
        rows = self._rows(data, params)
        own = self._family.information(*self._parameters(params, _eta(params, rows)), trials=rows.response.trials)
        roots = xp.sqrt(own)[:, None] * predictor.design(params, rows.x)
        return xp.pad(roots, ((0, 0), (0, len(self._nuisance)))), True

    @property
    def _nuisance(self) -> tuple[str, ...]:
        return tuple(self.constraints)

    @property
    def _dispersions(self) -> tuple[str, ...]:
        return self._nuisance * self._family.is_scaled

    @property
    def _family(self) -> MeanFamily:
        return GLM_FAMILIES[self.family]

    @property
    def _link(self) -> Link:
        return LINKS[str(self.link)]

    @property
    def _can_leave_range(self) -> bool:
        return self._link.low < self._family.low or self._link.high > self._family.high

    def _nan_outside(self, eta: Array, values: Array) -> Array:
        """A count of 0 takes no log of the mean, and would not notice that it is negative."""
        if not self._can_leave_range:
            return values
        return xp.where(self._family.means.contains(self._link.value(eta)), values, np.nan)

    def _rows(self, data: Any, alongside: Tree = None) -> _Rows:
        if isinstance(data, _Rows):
            return data
        data, _ = self.convert(data)
        self.n_rows(data)
        x = as_matrix(data[0], "X", (alongside, data[1:]))
        y, *rest = jax.tree.map(lambda leaf: xp.asarray(leaf).astype(x.dtype), data[1:])
        allowed = self._family.support
        y, trials = map(allowed.or_nan, y) if isinstance(y, tuple) else (allowed.or_nan(y), 1)
        y = xp.where(y <= trials, y, np.nan) if self.family == "binomial" else y
        response = self._family.response(y, trials)
        return _Rows(x, FINITE.or_nan(rest[0]) if rest else 0, response._replace(constant=response.constant + 0 * y))

    def _parameters(self, params: GLMParams, eta: Array) -> tuple[Parameter, ...]:
        return self._family.parameters(self._link, eta, _log_dispersion(params, eta))

    def _new_eta(self, params: GLMParams, x: Any, offset: Array | None) -> Array:
        eta = predictor.eta(params, self._converted(params, x))
        return eta if offset is None else eta + offset

    def _mean(self, params: GLMParams, x: Any, offset: Array | None) -> Array:
        return self._link.value(self._new_eta(params, x, offset))

    def _logs(self, params: GLMParams, x: Any, offset: Array | None) -> Array:
        eta = self._new_eta(params, x, offset)
        return xp.stack([self._link.log_complement(eta), self._link.log(eta)], axis=1)

    def _row_derivatives(self, params: GLMParams, data: Tree) -> tuple[Matrix, RowDerivatives]:
        rows = self._rows(data, params)
        parameters, power = self._parameters(params, _eta(params, rows)), self._family.dispersion_power
        slopes, bends = jets.of_rows(self._family, rows.response, None, *parameters)
        in_log_dispersion = (slopes[1] / power, bends[1][1] / power**2, bends[0][1] / power) if len(slopes) > 1 else ()
        return rows.x, RowDerivatives(slopes[0], bends[0][0], *in_log_dispersion)

    def _level(self, rows: _Rows, shares: Array) -> Array:
        """An η whose mean is typical of the data, if the link can reach one."""
        return self._link.start_for(shares @ self._family.rough_first(rows.response))

    def _offset_to_cancel(self, rows: _Rows, shares: Array) -> Array:
        """The typical offset, or the one that would take the mean out of its range first."""
        offset = rows.offset + 0 * shares
        if not self._can_leave_range:
            return shares @ offset
        return xp.max(offset) if self.link == "log" else xp.min(offset)

    def _with_dispersion(self, params: GLMParams, rows: _Rows, shares: Array) -> GLMParams:
        if not self._family.has_dispersion:
            return params
        mean = self._link.value(_eta(params, rows))
        return params._replace(dispersion=self._family.rough_dispersion(rows.response.y, mean, shares))


def _eta(params: GLMParams, rows: _Rows) -> Array:
    return predictor.eta(params, rows.x) + rows.offset


def _log_dispersion(params: GLMParams, like: Array) -> Array:
    return xp.log(xp.asarray(1 if params.dispersion is None else params.dispersion, like.dtype))


def _shares(weights: Array) -> Array:
    return weights / xp.sum(weights)
