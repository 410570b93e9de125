"""The linear predictor η = X·coef + intercept, and what follows for any likelihood that depends on it alone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jax import Array

from likelihax.engine.protocol import AxisLabels
from likelihax.linalg.blocks import FEW_ROWS, Block, middle_row, product
from likelihax.models.supervised import Supervised, require_single
from likelihax.support.execution.control import xp
from likelihax.support.inputs.arrays import as_matrix
from likelihax.support.inputs.by_name import remembers_columns
from likelihax.support.inputs.sparse import Matrix, column_sums, entrywise
from likelihax.support.inputs.values import FINITE
from likelihax.support.trees import Tree

SEPARATED = (
    "The classes are separated, or one is absent, so the flagged estimates are infinite. "
    "Add penalty=lhx.ridge(1.0) if every class is present."
)
# Not for an ordinal model, whose estimates Firth's penalty does not bound, nor for one with random effects.
OR_FIRTH = " With few columns, and rows that are in memory, penalty=lhx.firth() works too."
SEPARATED_OR_FIRTH = SEPARATED + OR_FIRTH
COLLINEAR = "The flagged columns are collinear or constant. Drop one, or add penalty=lhx.ridge(1.0)."


@remembers_columns
class LinearParams(NamedTuple):
    """The coefficients of the columns, and the intercept."""

    coef: Array
    intercept: Array | None  # None in a model without one


class Linear(Supervised):
    """A model whose parameters start with `coef` and `intercept`, which may have a leading axis over classes."""

    intercept: bool
    in_numpy = True

    @property
    def intercepts(self) -> tuple[str, ...]:
        """The paths of the intercepts, which `shift` changes."""
        return ("intercept",) if self.intercept else ()

    @property
    def unpenalised(self) -> tuple[str, ...]:
        """The paths that a penalty leaves alone unless its `on=` names them."""
        return self.intercepts

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        """For each parameter with an entry for each column, the labels of its last axes."""
        return {"coef": (columns,)}

    def origin(self, data: Tree, weights: Array) -> Array:
        """A central value of each column, from which to measure it for better conditioning."""
        return middle_row(as_matrix(data[0], "X", weights))

    def is_near_zero(self, data: Tree, origin: Array) -> Array:
        """Whether 0 is about as good an origin for these rows."""
        x: Any = as_matrix(data[0], "X", origin)
        return xp.all(xp.abs(origin) <= 16 * xp.mean(xp.abs(x[:: 1 + len(x) // FEW_ROWS] - origin), axis=0))

    def centre(self, data: Tree, origin: Array) -> Tree:
        """The data with `origin` subtracted from the columns of X."""
        x, y = self._split(data, origin)
        return entrywise(lambda cells: cells - origin, x), y

    def shift(self, params: Tree, origin: Array) -> Tree:
        """The parameters that give the same likelihood once `origin` is subtracted from the columns."""
        return params._replace(intercept=params.intercept + xp.sum(params.coef * origin, axis=-1))

    def _converted(self, params: Tree, x: Any) -> Matrix:
        return FINITE.or_nan(super()._converted(params, x))

    def _n_columns(self, params: Tree) -> int:
        require_single(params.coef, 1)
        return len(params.coef)


def eta(params: Tree, x: Any) -> Array:
    """The linear predictor X·coef' + intercept."""
    eta = product(x, xp.asarray(params.coef, getattr(x, "dtype", None)).T)
    return eta if params.intercept is None else eta + params.intercept


def block_of(params: Tree, x: Any) -> Block:
    """The design matrix: X, with a column of ones if the model has an intercept."""
    return Block(x, params.intercept is not None)


def diagonal(params: Tree, x: Matrix, curvature: Array) -> Tree:
    """The diagonal of Z'·diag(curvature)·Z, in the form of the parameters."""
    intercept = None if params.intercept is None else xp.sum(curvature, axis=0)
    return params._replace(coef=column_sums(curvature.T, entrywise(xp.square, x)), intercept=intercept)


def one_sided(params: Tree, x: Matrix, weights: Array, loses_up: Array, loses_down: Array) -> tuple[Tree, Tree]:
    """Masks of the entries that can run alone to +∞, and to −∞, without lowering any row's likelihood.

    `loses_up` marks the rows whose likelihood falls in the end as η goes up, and `loses_down` as it goes down.
    """
    counted = xp.expand_dims(weights > 0, range(1, loses_up.ndim))
    up, down = ((loses & counted).astype(x.dtype).T for loses in (loses_up, loses_down))
    above, below = (entrywise(lambda cells: (sign * cells > 0).astype(x.dtype), x) for sign in (1, -1))

    def unopposed(opposing: Array, others: Array) -> Tree:
        intercept = None if params.intercept is None else ~xp.any(opposing, axis=-1)
        return params._replace(coef=column_sums(opposing, above) + column_sums(others, below) == 0, intercept=intercept)

    return unopposed(up, down), unopposed(down, up)
