"""Cox's proportional hazards model, fitted by partial likelihood."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np
from jax import Array

from likelihax.densities.censoring import Censored
from likelihax.densities.family import Family
from likelihax.engine.protocol import AxisLabels, ColumnNames
from likelihax.engine.status import Status
from likelihax.models.linear import predictor
from likelihax.models.linear.predictor import LinearParams
from likelihax.models.supervised import Reader, aligned_array, numpy_if_few, require_one_per_row, require_single
from likelihax.models.survival.risk_sets import RiskSets, Sweep, are_events
from likelihax.support.execution.control import on_host, xp
from likelihax.support.inputs.alignment import aligned
from likelihax.support.inputs.arrays import as_array, as_matrix, column_names, with_columns
from likelihax.support.inputs.by_name import reads_rows
from likelihax.support.inputs.settings import one_of
from likelihax.support.inputs.values import FINITE, RowError
from likelihax.support.numerics.linalg import matmul
from likelihax.support.numerics.running import running_max
from likelihax.support.trees import Tree, is_traced, node, static

_SWAMPED = "With entry=, rows that enter later may have risks that swamp a risk set. Take any trend in time out of X."


class RelativeHazard(Family):
    """A stand-in family, since the relative hazard is all that Cox's model says of a row's distribution."""

    links = {"relative hazard": "log"}  # noqa: RUF012
    ends = (0.0, np.inf)


@node
class Cox(Reader):
    """Cox's proportional hazards model, h(t | x) = h₀(t)·exp(x·coef + offset), with the baseline h₀ left free.

    It maximises the partial likelihood. For η = x·coef + offset, each event adds η − log Σ exp(η) to its log, where the
    sum is over the rows still at risk.

    The data are `(X, y)` or `(X, y, offset)`. `y` comes from `censored`, whose `entry=` gives late entry and start–stop
    rows. The pair `(y, strata)` gives each stratum a baseline of its own, as does a term `strata(g)` in a formula.

    Args:
        ties: The rule for events at the same time, "efron" or "breslow".
        penalty: A penalty on the coefficients, such as `ridge(1.0)` or `firth()`.

    >>> y = lhx.censored([1, 2, 3, 4], [True, True, True, False])
    >>> print(f"{lhx.fit(lhx.Cox(), None, ([1, 0, 1, 0], y)).params.coef[0]:.4f}")
    0.9406
    """

    ties: str = static(default="efron")
    _: KW_ONLY
    penalty: Any = None

    independent_rows: ClassVar[bool] = False
    in_numpy: ClassVar[bool] = True
    concave: ClassVar[bool] = True
    remedies: ClassVar[Mapping[Status, str]] = {
        Status.UNBOUNDED: "The likelihood is monotone: the flagged columns put the events in order, as where a level "
        "has none. Merge that level, or add penalty=lhx.firth() or lhx.ridge(1.0).",
        Status.SINGULAR: f"{predictor.COLLINEAR} One that is constant within each risk set has no effect either.",
        Status.NONFINITE: _SWAMPED,
        Status.STALLED: _SWAMPED,
    }
    _why_whole = "a risk set of Cox's model spans them all"
    _most_in_turn = 32
    _family = _base_family = RelativeHazard()
    _links = RelativeHazard.links
    _nuisance = ()

    def __post_init__(self) -> None:
        one_of("ties", self.ties, ("efron", "breslow"))

    @reads_rows
    def __call__(self, params: LinearParams, data: Any) -> Array:
        """A term for each row. They add up to the partial log-likelihood, and their gradients are score residuals."""
        ready = data if isinstance(data, RiskSets) else self.convert(data)[0]
        return numpy_if_few(lambda params, data: self._sweep(params, data).terms(), params, ready, most=np.inf)

    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> LinearParams:
        """The start, with every coefficient 0. The likelihood is concave, so `key` is not used."""
        x = data.x.T if isinstance(data, RiskSets) else as_matrix(self.convert(data)[0][0], "X")
        return LinearParams(xp.zeros(x.shape[1], x.dtype), None)

    @reads_rows
    def predict(self, params: LinearParams, X: Any, offset: Any = None) -> Array:
        """Each row's relative hazard, exp(x·coef + offset): its hazard over that of a row of zeros."""
        offset = np.zeros(()) if offset is None else aligned_array(X, offset, "offset")
        return self._evaluated("_relative_hazard", params, self._checked(params, X), offset)

    def convert(self, data: Any) -> tuple[Tree, ColumnNames]:
        """The user's data as arrays, and the names of the columns."""
        if not isinstance(data, tuple | list) or len(data) not in (2, 3):
            raise ValueError("Cox takes its data as (X, lhx.censored(time, event)), and perhaps an offset after those.")
        X, y, *offset = (part for part in data if part is not None)
        y, *strata = y if isinstance(y, tuple) and len(y) == 2 and isinstance(y[0], Censored) else (y,)
        y = aligned(X, y, "y") if isinstance(y, Censored) else Censored(aligned_array(X, y, "y"))
        if y.upper is not None or y.at_most is not None:
            raise ValueError(
                "Cox needs the order of the events, which left- and interval-censored times do not give. "
                'Use lhx.Regression("weibull"), whose hazards are proportional too.'
            )
        response = (y, _as_codes(aligned(X, strata[0], "strata"))) if strata else y
        x, columns = self._read(X)
        return (x, response, *(aligned_array(X, part, "offset") for part in offset)), columns

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        """For each parameter with an entry for each column, the labels of its last axes."""
        return {"coef": (columns,)}

    def n_rows(self, data: Tree) -> int:
        """The number of rows, from the shapes alone. Raises `ValueError` if they do not fit together."""
        x, y, strata, offset = unpacked(data)
        for name, values in {"strata": strata, "offset": offset}.items():
            if values is not None and values.shape:
                require_one_per_row(x, values, name)
        return require_one_per_row(x, y, "y")

    def check_data(self, data: Tree, used: Any, columns: ColumnNames) -> None:
        """Raise `ValueError` for a bad value in the rows that are `used`."""
        x, y, strata, offset = unpacked(data)
        FINITE.require(with_columns(x), "X", used, columns)
        for name, values in dict(y=y.y, observed=y.above, entry=y.entry, strata=strata, offset=offset).items():
            if values is not None:
                FINITE.require(np.broadcast_to(values * 1.0, y.shape), name, used)
        for row in np.flatnonzero((y.y <= y.entry) & used)[:1] if y.entry is not None else ():
            message = f"y at row {row}, {y.y[row]:g}, is not after its entry, so it is never at risk. Drop that row."
            raise RowError(message, int(row))
        with on_host(float):
            if not np.any(are_events(y) & used):
                raise ValueError("There are no events: every row is censored. Check that observed is true for events.")

    def prepare(self, data: Tree, weights: Any) -> RiskSets:
        """The rows sorted into their risk sets."""
        if isinstance(data, RiskSets):
            return data
        x, y, strata, offset = unpacked(data)
        x = as_matrix(x, "X", weights)
        weights = xp.ones(len(x), x.dtype) if weights is None else xp.asarray(weights, x.dtype)
        return RiskSets.of(x, y, strata, offset, weights).centred()

    def derivatives(self, params: LinearParams, data: Tree, weights: Array) -> tuple[Array, Array]:
        """The gradient and the negated Hessian of the summed log-likelihood, over the flat parameters."""
        return self._sweep(params, data, weights).derivatives()

    def expansion(self, params: LinearParams, data: Tree, weights: Array, directions: Array) -> tuple[Any, ...]:
        """None in place of the value; the gradient; and the information times each row of `directions`."""
        sweep = self._sweep(params, data, weights)
        if not len(directions):
            return None, sweep.gradient(), directions
        gradient, information = sweep.derivatives()
        return None, gradient, matmul(directions, information)

    def curvatures(self, params: LinearParams, data: Tree, weights: Array) -> LinearParams:
        """The diagonal of the information, which scales the methods that form no Hessian."""
        return LinearParams(self._sweep(params, data, weights).information(diagonal=True), None)

    def row_scores(self, params: LinearParams, data: Tree) -> Array:
        """(n, p): each row's score residual."""
        return self._sweep(params, data).score_residuals()

    def rays(self, params: LinearParams, data: Tree, weights: Array) -> tuple[Tree, ...]:
        """Masks of the coefficients along which the likelihood rises without end: upwards, and downwards.

        Those are of the columns in which each event has the largest value, or the least, among the rows that last as
        long.
        """
        sets = self.prepare(data, weights)

        def leads(x: Array) -> LinearParams:
            lifted, _ = sets.lifted(x)
            return LinearParams(xp.all((lifted == running_max(lifted)[:, sets.last]) | (sets.is_event == 0), 1), None)

        return leads(sets.x), leads(-sets.x)

    def _sweep(self, params: LinearParams, data: Tree, weights: Any = None) -> Sweep:
        sets = self.prepare(data, weights)
        return Sweep(sets, xp.asarray(params.coef, sets.x.dtype), self.ties == "efron")

    def _read(self, X: Any) -> tuple[Any, ColumnNames]:
        return as_array(X, "X"), column_names(X)

    def _n_columns(self, params: LinearParams) -> int:
        require_single(params.coef, 1)
        return len(params.coef)

    def _relative_hazard(self, params: LinearParams, x: Any, offset: Array) -> Array:
        return xp.exp(predictor.eta(params, self._converted(params, x)) + offset)


def unpacked(data: Tree) -> tuple[Any, Censored, Any, Any]:
    """X, y, the strata and the offset. The last two may be None."""
    x, y, offset = (*data, None)[:3]
    y, strata = y if isinstance(y, tuple) else (y, None)
    return x, y, strata, offset


def _as_codes(strata: Any) -> Any:
    """The strata as numbers. Labels of any other type are numbered in the order of their text."""
    if is_traced(strata) or np.asarray(strata).dtype.kind in "biuf":
        return as_array(strata, "strata")
    labels = np.asarray(strata, object)
    if any(label is None or str(label) in ("nan", "<NA>") for label in labels.flat):
        raise ValueError("Some rows have no stratum. Fill those in, or drop the rows.")
    return np.unique(labels.astype(str), return_inverse=True)[1].reshape(labels.shape)
