"""The optional hooks of a model. A log-likelihood needs none; the engine uses those that it finds.

`weights` is always an array with one entry a row, except in `init`, which users call too.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

from jax import Array

from likelihax.engine.parameters.constraints import Constraint
from likelihax.engine.status import Pseudo, Status
from likelihax.support.trees import Tree

Loglik: TypeAlias = Callable[[Tree, Tree], Array]
ColumnNames: TypeAlias = tuple[str, ...] | None
AxisLabels: TypeAlias = tuple[ColumnNames, ...]


class Model(Protocol):
    """Every hook that the engine looks for."""

    constraints: Mapping[str, Constraint]
    """The constraint on each path. They are applied first, so the caller's override them."""

    penalty: Any
    """A penalty, or a list of them, that is added to the caller's."""

    own_penalties: tuple[Any, ...]
    """Penalties that are part of the model, and that its closed form honours."""

    unpenalised: tuple[str, ...]
    """Paths that a penalty leaves alone unless its `on=` names them."""

    independent_rows: bool
    """Each term depends on its own row alone, so the engine may slice and replace rows."""

    intercepts: tuple[str, ...]
    """The paths that `shift` changes."""

    freed_by_lasso: tuple[str, ...]
    """Paths whose constraint only makes the model identifiable, and is dropped where lasso does that instead."""

    insufficient: str | None
    """Why `closed_form` and `total` do not hold for these data, if they do not."""

    hidden: bool
    """Some variables are not observed, so the closed form is only the M step that follows `expect`."""

    concave: bool
    """The log-likelihood is concave, and its `unpenalised` entries have a finite optimum unless `rays` marks them."""

    remedies: Mapping[Status, str]
    """Advice in place of the general one. `{classes}` stands for the first indices of the flagged entries."""

    def __call__(self, params: Tree, data: Tree) -> Array:
        """The log-likelihood of each row."""

    def init(self, data: Tree, weights: Array | None = None, key: Array | None = None) -> Tree:
        """A start strictly inside the constraints; a random one if there is a key."""

    def n_obs(self, data: Tree, weights: Array) -> Array:
        """The number of observations, where it is not the sum of the weights."""

    def convert(self, data: Any) -> tuple[Tree, ColumnNames]:
        """The user's data as arrays, and the names of the columns. Leaves may have a batch axis."""

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        """For each leaf that has an entry for each column, the labels of its last axes."""

    def n_rows(self, data: Tree) -> int:
        """The number of rows, from the shapes alone. Raises `ValueError` if they make no sense."""

    def bind(self, data: Tree, used: Any, params: Tree) -> "Model":
        """The model with its open sizes filled in. Each leaf, and the row mask `used`, has a leading batch axis.

        Streamed and sharded rows come as a few rows that keep only the distinct values of a vector, the largest
        value of each column of a matrix, and whether rows are wholly or partly NaN.
        """

    def check_data(self, data: Tree, used: Any, columns: ColumnNames) -> None:
        """Raise `ValueError` for a bad value in the used rows of concrete data."""

    def prepare(self, data: Tree, weights: Array) -> Tree:
        """The data with whatever depends on them alone worked out, once. The other hooks must take either form."""

    def refine(self, params: Tree, data: Tree, weights: Array) -> Tree:
        """A better start than `init` for Newton's method, where the caller adds no constraint and no penalty."""

    def statistics(self, data: Tree, weights: Array) -> Tree:
        """Weighted sufficient statistics."""

    def merge(self, one: Tree, other: Tree) -> Tree:
        """The statistics of two sets of rows together; all zeros stand for no rows. Chunks and streams need it."""

    def closed_form(self, statistics: Tree) -> Tree:
        """The parameters that maximise the likelihood under `own_penalties`."""

    def expect(self, params: Tree, data: Tree, weights: Array, statistics: Tree) -> tuple[Array, Tree]:
        """EM's E step: the summed log-likelihood, and what `closed_form` takes, as expected under `params`.

        `statistics` is what that hook returns, or None. Here it need only hold what the model's own penalties read.
        """

    def redundant(self, params: Tree, data: Tree, weights: Array) -> Tree:
        """A mask of the entries that stand for a hidden class that has no weight, or that repeats another."""

    def add_counts(self, statistics: Tree, counts: Tree) -> Tree:
        """The statistics with pseudocounts added; `counts` has the shape of the parameters."""

    def total(self, params: Tree, statistics: Tree) -> Array:
        """The summed log-likelihood, from the statistics alone."""

    def degenerate(self, params: Tree, statistics: Tree) -> tuple[Tree, Tree]:
        """Masks of a closed form's collapsed and unidentified entries. With none, it is a strict maximum."""

    def derivatives(self, params: Tree, data: Tree, weights: Array) -> tuple[Array, Array]:
        """The gradient and the negated Hessian of the summed log-likelihood, over the flat natural parameters."""

    def curvatures(self, params: Tree, data: Tree, weights: Array) -> Tree:
        """The diagonal of that negated Hessian, or an estimate of it, which scales the methods that form none."""

    def rays(self, params: Tree, data: Tree, weights: Array) -> tuple[Tree, Tree]:
        """Masks of the entries that can go alone to +∞, and to −∞, without lowering any row's likelihood."""

    def first_stride(self, gain: Array) -> Array:
        """The multiple of the Newton step to take from `init`, given the gain that it predicts per unit of weight.

        A model with this hook also promises that full steps nearly always work from there, so that the first pass
        need not evaluate the likelihood.
        """

    def origin(self, data: Tree, weights: Array) -> Array:
        """A point to measure the columns from, so that they are better conditioned."""

    def centre(self, data: Tree, origin: Array) -> Tree:
        """The data with `origin` subtracted."""

    def shift(self, params: Tree, origin: Array) -> Tree:
        """The parameters that give the same likelihood once `origin` is subtracted."""


class InNumpy(Protocol):
    """What lets a small fit compile nothing. These are internal, and only those of a built-in model are read."""

    in_numpy: bool
    """All of its code is written against `xp`."""

    def expansion(self, params: Tree, data: Tree, weights: Array, directions: Array) -> tuple[Any, Array, Array]:
        """The summed log-likelihood, its gradient, and its negated Hessian times each row of `directions`.

        The first may be None, where it would take extra work.
        """

    def linearised(self, params: Tree, data: Tree, weights: Array) -> Callable[[Array], Array]:
        """The negated Hessian's product with one direction, for a method that takes many at one point."""

    def row_scores(self, params: Tree, data: Tree) -> Array:
        """(n, p): each row's gradient over the flat natural parameters."""

    def total_change(self, params: Tree, statistics: Tree, direction: Tree) -> tuple[Tree, Tree]:
        """The gradient of `total`, and its derivative along `direction`."""

    def is_near_zero(self, data: Tree, origin: Array) -> Array:
        """Whether these rows need no centring. A model that can tell is fitted in NumPy on tall data too."""

    def wide_entries(self, data: Tree) -> tuple[int, int] | None:
        """A range of the flat parameters in which no two share a row, so that their Hessian is diagonal."""


class OfRegressions(Protocol):
    """What makes the errors and tests of a built-in regression the textbook ones. These are internal too."""

    _nuisance: tuple[str, ...]
    """The paths of a constant dispersion or shape, which do not count in n − k."""

    _dispersions: tuple[str, ...]
    """Among those, the one that only scales the variance, so that the estimates do not depend on it."""

    def information_rows(self, params: Tree, data: Tree) -> tuple[Array, bool]:
        """(n, p): rows whose outer products are each row's information about the first predictor's entries.

        With them comes whether that is the expected information, and orthogonal to the other entries.
        """


class OfApproximations(Protocol):
    """For sums that are not the exact log-likelihood. These are internal too."""

    _why_whole: str
    """Why the rows cannot be taken in chunks or streams, whatever the caller declares."""

    _pseudo: Pseudo
    """Why the sum is no likelihood, wherever `_is_pseudo` says so. Its errors are then the sandwich's."""

    def _is_pseudo(self, data: Tree, weights: Array) -> Array:
        """Whether the sum over these rows is no likelihood."""

    def choose(self, problem: Any, run: Callable[[Any], Any]) -> Any:
        """The `Fit`, by whichever of the model's settings is accurate enough. Its labels record that `Choice`."""

    def chosen(self, choice: Any) -> Model:
        """The model as it was in a fit with this choice."""


class OfEffects(Protocol):
    """For models that integrate or maximise over many effects. Also internal."""

    _has_inner_search: bool
    """Automatic derivatives would be slow to compile, so `expansion` serves in every program."""

    _most_in_turn: float
    """A single fit stays in NumPy at any size, as does a batch of up to so many."""

    _errors: Any
    """Errors other than the information's inverse: their `name`, their `covariance` and a sandwich's `bread`."""

    _restated: Callable[..., Any]
    """Takes the objective, a point and its verdict, and returns the last two in the form that is reported."""

    _careful_test: Callable[..., Any]
    """A test to run in place of the engine's `careful`."""

    _is_restricted: bool
    """The likelihood is REML's, which compares only between fits with the same fixed effects."""

    def n_absorbed(self, data: Tree) -> Array:
        """How many parameters it maximises out, which count in `n_free`."""

    def rival(self, params: Tree, data: Tree, weights: Array) -> tuple[Array, Tree, Array]:
        """The summed log-likelihood at a maximum, a start that may lead to a higher one, and whether to try it."""

    def roughly(self) -> "OfEffects":
        """The same likelihood and gradient, with a much cheaper Hessian that is only about right."""


class OfLatentVariables(Protocol):
    """For a model whose every evaluation begins with one search, which the engine runs and remembers. Also internal."""

    _start: Array
    """Where the search begins. The likelihood is defined by that, and a start at a nearby mode is only a shortcut."""

    _mode: Array | None
    """If set, `__call__` takes it in place of a search."""

    _outline: Loglik
    """A function that runs all of the user's code and no search, and is traced in the model's place."""

    _working_length: int
    """How many numbers one evaluation holds."""

    def _analysed(self, params: Tree, data: Tree) -> "OfLatentVariables":
        """The model with what it must know before it is traced. A batch's arrays are marked."""

    def _search(self, params: Tree, data: Tree, start: Array) -> Array:
        """The mode, without derivatives."""


class OfSimulations(Protocol):
    """What `simulate=True` calls. Also internal."""

    def _simulated(self, params: Tree, data: Tree, key: Array) -> Tree:
        """The converted data, with all that the model describes drawn anew. The rest must be the same arrays."""
