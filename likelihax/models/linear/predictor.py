"""The linear predictor η = X·coef + intercept, and what follows for any likelihood that depends on it alone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.protocol import AxisLabels
from likelihax.models.supervised import Supervised, require_single
from likelihax.support.execution.control import is_on_host, xp
from likelihax.support.inputs.arrays import as_matrix
from likelihax.support.inputs.by_name import remembers_columns
from likelihax.support.inputs.sparse import Matrix, column_sums, entrywise, is_sparse, product, with_column
from likelihax.support.inputs.values import FINITE
from likelihax.support.numerics.arrow import Arrow, in_blocks, probes
from likelihax.support.numerics.linalg import epsilon, invert, matmul
from likelihax.support.trees import Tree

# Up to here a call costs more than its arithmetic, so one product gives everything. Beyond, its transpose costs more.
_FEW_ROWS = 1000

SEPARATED = (
    "The classes are separated, or one is absent, so the flagged estimates are infinite. "
    "Add penalty=lhx.ridge(1.0) if every class is present."
)
# Not for an ordinal model, whose estimates Firth's penalty does not bound, nor for one with random effects.
SEPARATED_OR_FIRTH = f"{SEPARATED} With few columns, and rows that are in memory, penalty=lhx.firth() works too."
COLLINEAR = "The flagged columns are collinear or constant. Drop one, or add penalty=lhx.ridge(1.0)."


@remembers_columns
class LinearParams(NamedTuple):
    coef: Array
    intercept: Array | None  # None in a model without one


class Linear(Supervised):
    """The parameters start with `coef` and `intercept`, which may have a leading axis over classes."""

    intercept: bool
    in_numpy = True

    @property
    def intercepts(self) -> tuple[str, ...]:
        return ("intercept",) if self.intercept else ()

    @property
    def unpenalised(self) -> tuple[str, ...]:
        return self.intercepts

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        return {"coef": (columns,)}

    def origin(self, data: Tree, weights: Array) -> Array:
        return middle_row(as_matrix(data[0], "X", weights))

    def is_near_zero(self, data: Tree, origin: Array) -> Array:
        """Whether 0 is about as good an origin for these rows."""
        x: Any = as_matrix(data[0], "X", origin)
        return xp.all(xp.abs(origin) <= 16 * xp.mean(xp.abs(x[:: 1 + len(x) // _FEW_ROWS] - origin), axis=0))

    def centre(self, data: Tree, origin: Array) -> Tree:
        x, y = self._split(data, origin)
        return entrywise(lambda cells: cells - origin, x), y

    def shift(self, params: Tree, origin: Array) -> Tree:
        return params._replace(intercept=params.intercept + xp.sum(params.coef * origin, axis=-1))

    def _converted(self, params: Tree, x: Any) -> Matrix:
        return FINITE.or_nan(super()._converted(params, x))

    def _n_columns(self, params: Tree) -> int:
        require_single(params.coef, 1)
        return len(params.coef)


def eta(params: Tree, x: Matrix) -> Array:
    eta = product(x, xp.asarray(params.coef, x.dtype).T)
    return eta if params.intercept is None else eta + params.intercept


def design(params: Tree, x: Any) -> Any:
    """Z: X, with a last column of ones if there is an intercept."""
    return x if params.intercept is None else with_column(x, xp.ones(len(x), x.dtype))


def moves(params: Tree, x: Matrix, directions: Array) -> Array:
    """directions·Z', without forming Z."""
    if not len(directions):
        return xp.zeros((0, len(x)), x.dtype)
    changes = product(x, directions[:, : x.shape[1]].T).T
    return changes if params.intercept is None else changes + directions[:, x.shape[1], None]


def totals(params: Tree, x: Matrix, values: Array) -> Array:
    """values·Z, in the same way."""
    sums = column_sums(values, x)
    return sums if params.intercept is None else xp.concatenate([sums, xp.sum(values, axis=-1, keepdims=True)], axis=-1)


def chain_rule(params: Tree, x: Any, curvature: Array, *slopes: Array) -> tuple[Array, ...]:
    """Z'·diag(curvature)·Z, and then Z'·slope for each slope, for the Z of `design`."""
    if is_on_host() and len(x) <= _FEW_ROWS:  # NumPy's calls cost more than a copy of so few rows.
        z = design(params, x)
        return (z.T * curvature) @ z, *(slope @ z for slope in slopes)
    if len(x) <= _FEW_ROWS:
        products = matmul(xp.vstack([x.T * curvature, curvature, *slopes]), x)
        square, cross, sums = xp.split(products, [x.shape[1], x.shape[1] + 1])
    else:
        square, cross = _gram(x, curvature), matmul(curvature, x)[None]
        sums = xp.stack([matmul(slope, x) for slope in slopes])
    if params.intercept is None:
        return square, *sums
    information = xp.block([[square, cross.T], [cross, xp.sum(curvature)]])
    return information, *(xp.append(total, xp.sum(slope)) for total, slope in zip(sums, slopes, strict=True))


def _gram(x: Array, weights: Array) -> Array:
    if is_on_host() and weights.min() >= 0:  # BLAS then computes only one triangle.
        return (rooted := x * xp.sqrt(weights)[:, None]).T @ rooted
    return matmul(x.T, x * weights[:, None])


def least_squares(params: Tree, x: Any, target: Array, weights: Array) -> Tree:
    """The parameters whose η is nearest the target. This is a start, so a trace of ridge makes it always exist."""
    if params.intercept is None and not x.shape[1]:
        return params
    if is_sparse(x):
        return _wide_least_squares(params, x, target, weights)
    origin = None if params.intercept is None else middle_row(x)
    gram, moments = chain_rule(params, x if origin is None else x - origin, weights, weights * target)
    solution = _with_a_trace_of_ridge(gram, xp.diagonal(gram), moments)
    if origin is None:
        return params._replace(coef=solution)
    return params._replace(coef=solution[:-1], intercept=solution[-1] - xp.sum(solution[:-1] * origin))


def _with_a_trace_of_ridge(gram: Array, squares: Array, moments: Array) -> Array:
    return matmul(invert(gram + xp.diag(xp.where(squares == 0, 1, epsilon(gram) ** 0.6 * squares))).matrix, moments)


def _wide_least_squares(params: Tree, x: Any, target: Array, weights: Array) -> Tree:
    moments = totals(params, x, weights * target)
    wide = np.isin(np.arange(len(moments)), np.arange(*x._disjoint))
    products = in_blocks(
        lambda rows: totals(params, x, moves(params, x, rows) * weights), probes(wide, x.dtype), 1 + 2**22 // len(x)
    )
    squares, own, through, schur = Arrow.of(xp.vstack(products), wide)
    solution = own * moments
    if len(schur):
        solution += matmul(through, _with_a_trace_of_ridge(schur, squares[~wide], matmul(moments, through)))
    return params._replace(coef=solution[: x.shape[1]], intercept=None if params.intercept is None else solution[-1])


def diagonal(params: Tree, x: Matrix, curvature: Array) -> Tree:
    """The diagonal of Z'·diag(curvature)·Z, in the form of the parameters."""
    intercept = None if params.intercept is None else xp.sum(curvature, axis=0)
    return params._replace(coef=column_sums(curvature.T, entrywise(xp.square, x)), intercept=intercept)


def one_sided(params: Tree, x: Matrix, weights: Array, fears_up: Array, fears_down: Array) -> tuple[Tree, Tree]:
    """The entries that can run alone to +∞ and to −∞, given the rows that lose in the end as η goes up, or down."""
    counted = xp.expand_dims(weights > 0, range(1, fears_up.ndim))
    up, down = ((fears & counted).astype(x.dtype).T for fears in (fears_up, fears_down))
    above, below = (entrywise(lambda cells: (sign * cells > 0).astype(x.dtype), x) for sign in (1, -1))

    def unopposed(opposing: Array, others: Array) -> Tree:
        intercept = None if params.intercept is None else ~xp.any(opposing, axis=-1)
        return params._replace(coef=column_sums(opposing, above) + column_sums(others, below) == 0, intercept=intercept)

    return unopposed(up, down), unopposed(down, up)


def middle_row(x: Any) -> Array:
    """A column such as the calendar year is nearly the intercept again until it is centred.

    The origin is the median of three rows. It needs no pass over the data, ignores an outlier, keeps a dummy a dummy,
    and makes a constant column exactly 0.
    """
    three = xp.stack([x[0], x[len(x) // 2], x[-1]])
    # As a reduction it is formed once. XLA would repeat a clip for every row that is centred.
    return xp.stop_gradient(xp.max(xp.minimum(three, xp.roll(three, 1, axis=0)), axis=0))
