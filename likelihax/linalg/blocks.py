"""Design blocks: the columns Z of a linear predictor, dense, sparse or coded, with Zv, Z'v and Z'WZ."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from likelihax.linalg.arrow import Arrow, in_blocks, probes
from likelihax.linalg.by_row import summed
from likelihax.support.execution.control import is_on_host, xp
from likelihax.support.inputs.sparse import entrywise, is_sparse, with_column
from likelihax.support.numerics.linalg import epsilon, invert, matmul
from likelihax.support.trees import is_array, node, static

# Up to here a call costs more than its arithmetic, so one product gives everything. Beyond, its transpose costs more.
FEW_ROWS = 1000
_NUMBERS_AT_ONCE = 2**22  # rows times directions, in products with a sparse block


@node
class Codes:
    """A factor's matrix of dummies D, held as each row's level. `codes @ v` is Dv, and `v @ codes` is v'D."""

    levels: Any
    width: int = static()

    __array_ufunc__: ClassVar[None] = None  # NumPy then leaves `array @ codes` to `__rmatmul__`.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.levels), self.width

    def __matmul__(self, by_level: Any) -> Array:
        return xp.asarray(by_level)[self.levels]

    def __rmatmul__(self, by_row: Array) -> Array:
        return summed(by_row, self.levels, self.width)


def product(left: Any, right: Any) -> Array:
    """left @ right, where one of them may be sparse or coded."""
    return matmul(left, right) if is_array(left) and is_array(right) else left @ right


class Block(NamedTuple):
    """One predictor's design matrix: Z = [X, 1], or X alone without an intercept. Only `whole` forms Z."""

    x: Any  # an array, a `Sparse` or `Codes`
    has_intercept: bool

    @property
    def width(self) -> int:
        return self.x.shape[1] + self.has_intercept

    @property
    def is_constant(self) -> bool:
        return self.has_intercept and not self.x.shape[1]

    def whole(self) -> Any:
        """Z as a matrix, which is sparse if X is."""
        if isinstance(self.x, Codes):
            return self.x.levels[:, None] == xp.arange(self.width)
        return with_column(self.x, xp.ones(len(self.x), self.x.dtype)) if self.has_intercept else self.x

    def times(self, directions: Array) -> Array:
        """(k, n): Zv for each row v of `directions`."""
        n_rows, n_columns = self.x.shape
        if not (len(directions) and n_columns):
            changes = xp.zeros((len(directions), n_rows), directions.dtype)
        else:
            changes = product(self.x, directions[:, :n_columns].T).T
        return changes + directions[:, n_columns, None] if self.has_intercept else changes

    def totals(self, values: Array) -> Array:
        """Z'v, for the last axis of `values`."""
        sums = product(values, self.x)
        return xp.concatenate([sums, xp.sum(values, axis=-1, keepdims=True)], axis=-1) if self.has_intercept else sums

    def squares(self, weights: Array) -> Array:
        """The diagonal of Z'WZ."""
        return self._replace(x=self.x if isinstance(self.x, Codes) else entrywise(xp.square, self.x)).totals(weights)

    def gram(self, weights: Array, values: Array) -> tuple[Array, Array]:
        """Z'WZ and Z'v. X is not sparse."""
        x = self.x
        if isinstance(x, Codes) or not x.shape[1]:
            return xp.diag(self.totals(weights)), self.totals(values)
        if is_on_host() and len(x) <= FEW_ROWS:  # NumPy's calls cost more than a copy of so few rows.
            z = self.whole()
            return (z.T * weights) @ z, values @ z
        if len(x) <= FEW_ROWS:
            products = matmul(xp.vstack([x.T * weights, weights, values]), x)
            square, cross, sums = products[:-2], products[-2:-1], products[-1]
        else:
            square, cross, sums = _weighted_square(x, weights), matmul(weights, x)[None], matmul(values, x)
        if not self.has_intercept:
            return square, sums
        return xp.block([[square, cross.T], [cross, xp.sum(weights)]]), xp.append(sums, xp.sum(values))

    def cross(self, weights: Array, other: "Block") -> Array:
        """Z'W times the other's Z. Neither is sparse."""
        if self.is_constant:
            return other.totals(weights)[None]
        return self.totals(weights)[:, None] if other.is_constant else other.totals(self.whole().T * weights)

    def least_squares(self, target: Array, weights: Array) -> Array:
        """The v whose Zv is nearest the target. This is a start, so a trace of ridge makes it always exist."""
        if not self.width:
            return target[:0]
        if is_sparse(self.x):
            return self._least_squares_by_elimination(target, weights)
        origin = middle_row(self.x) * self.has_intercept
        gram, moments = self._replace(x=self.x - origin).gram(weights, weights * target)
        solution = solve_with_a_trace_of_ridge(gram, xp.diagonal(gram), moments)
        return xp.put(solution, -1, solution[-1] - xp.sum(solution[: len(origin)] * origin))

    def _least_squares_by_elimination(self, target: Array, weights: Array) -> Array:
        """`least_squares` for a sparse X. A wide factor's dummies have a diagonal block, which is eliminated."""
        moments = self.totals(weights * target)
        wide = np.isin(np.arange(self.width), np.arange(*self.x._disjoint))
        at_once = 1 + _NUMBERS_AT_ONCE // len(target)
        products = in_blocks(lambda rows: self.totals(self.times(rows) * weights), probes(wide, target.dtype), at_once)
        squares, reciprocals, through, schur = Arrow.of(xp.vstack(products), wide)
        if not len(schur):
            return reciprocals * moments
        narrow = solve_with_a_trace_of_ridge(schur, squares[~wide], matmul(moments, through))
        return reciprocals * moments + matmul(through, narrow)


def _weighted_square(x: Array, weights: Array) -> Array:
    """X'WX."""
    if is_on_host() and weights.min() >= 0:  # BLAS then computes only one triangle.
        return (rooted := x * xp.sqrt(weights)[:, None]).T @ rooted
    return matmul(x.T, x * weights[:, None])


def solve_with_a_trace_of_ridge(gram: Array, squares: Array, moments: Array) -> Array:
    """gram⁻¹·moments, with a tiny share of each column's sum of `squares` added to the diagonal."""
    return matmul(invert(gram + xp.diag(xp.where(squares == 0, 1, epsilon(gram) ** 0.6 * squares))).matrix, moments)


def middle_row(x: Any) -> Array:
    """An origin for the columns. One such as the calendar year is nearly the intercept again until it is centred.

    It is the median of three rows. That needs no pass over the data, ignores an outlier, keeps a dummy a dummy, and
    makes a constant column exactly 0.
    """
    three = xp.stack([x[0], x[len(x) // 2], x[-1]])
    # As a reduction it is formed once. XLA would repeat a clip for every row that is centred.
    return xp.stop_gradient(xp.max(xp.minimum(three, xp.roll(three, 1, axis=0)), axis=0))
