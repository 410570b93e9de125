"""The linear-chain conditional random field."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.densities.groups import ratio
from likelihax.engine.parameters.constraints import Constraint, sum_to_zero
from likelihax.engine.protocol import AxisLabels
from likelihax.engine.status import Status
from likelihax.models import chain
from likelihax.models.classifier import known_groups
from likelihax.models.linear import predictor
from likelihax.models.linear.maxent import feature_vector
from likelihax.models.linear.predictor import LinearParams
from likelihax.models.sequential import Sequential, held_where
from likelihax.support.inputs.arrays import as_matrix, cast_data, working_dtype
from likelihax.support.inputs.by_name import reads_rows, remembers_columns
from likelihax.support.inputs.sequences import Sequences
from likelihax.support.inputs.settings import whole_number
from likelihax.support.inputs.sparse import is_sparse
from likelihax.support.inputs.values import FINITE
from likelihax.support.trees import Tree, callable_tree, node, static


@remembers_columns
class CRFParams(NamedTuple):
    """A CRF's scores: `coef` is (labels, features), `transition` is (from, to), and `start` is (labels,)."""

    coef: Array
    transition: Array
    start: Array


@node
class _Featured(Sequences):
    """Sequences whose steps are already the matrix of features."""


@node
class CRF(Sequential):
    """p(y | x) ∝ exp(start[y₀] + Σ transition[yₜ₋₁, yₜ] + Σ coef[yₜ]·features(xₜ)), for `sequences(inputs, labels)`.

    The inputs are dense or sparse features, or `features` maps one step's input to its vector, in `jax.numpy`. There is
    no intercept, since `start` and `transition` hold one. A transition is impossible where `allowed[from, to]` is
    False. `coef` sums to zero over the labels, and the other two over their allowed entries.

    Args:
        n_labels: The number of labels, which run from 0.
        features: A function from one step's input to its vector of features; None if the inputs are the features.
        allowed: A square boolean matrix of the transitions that may occur; None allows all.
        penalty: Added to any that `fit` is given.

    >>> model = lhx.CRF(2, allowed=[[True, True], [False, True]], penalty=lhx.ridge(1.0))
    >>> params = lhx.fit(model, None, lhx.sequences([[-2, -1, 3], [-1, 2]], [[0, 0, 1], [0, 1]])).params
    >>> model.decode(params, lhx.sequences([[-3, 3, -1, 3]])).tolist()
    [[0, 1, 1, 1]]
    """

    n_labels: int = static()
    features: Callable[[Array], Any] | None = None
    allowed: Any = static(default=None)
    _: KW_ONLY
    penalty: Any = None

    concave: ClassVar[bool] = True
    freed_by_lasso: ClassVar[tuple[str, ...]] = CRFParams._fields
    remedies: ClassVar[Mapping[Status, str]] = {
        Status.UNBOUNDED: (
            "A flagged feature separates the labels, or a flagged transition or start is never seen. "
            "Add penalty=lhx.ridge(1.0)."
        ),
        Status.SINGULAR: (
            "The flagged features are collinear, or add up to a constant, which the transitions already hold. "
            "Drop one, or add penalty=lhx.ridge(1.0)."
        ),
    }

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_labels", whole_number("n_labels", self.n_labels, 1))
        if self.features is not None:
            if not callable(self.features):
                raise ValueError(f"features must be a function from a step's input to a vector; got {self.features!r}.")
            object.__setattr__(self, "features", callable_tree(self.features))
        self._take_allowed()

    @reads_rows
    def __call__(self, params: CRFParams, data: Any) -> Array:
        """log p(y | x) for each sequence."""
        data = self.prepare(data, params)
        self._require_labels(data)
        potentials = self._potentials(params, data)
        return chain.path_scores(*potentials, data) - chain.log_partition(*potentials, data)

    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> CRFParams:
        """Zeros. The likelihood is concave, so `key` changes nothing."""
        x, size = jax.eval_shape(lambda: self.prepare(data, None).steps), self.n_labels
        return CRFParams(*(jnp.zeros(shape, x.dtype) for shape in ((size, x.shape[1]), (size, size), size)))

    @reads_rows
    def sample(self, params: CRFParams, key: Array, data: Sequences) -> Sequences:
        """The inputs, with labels drawn from p(y | x)."""
        return data.holding(data.steps, self._for_each_step("_paths", params, data, key).steps)

    def _simulated(self, params: CRFParams, data: Sequences, key: Array) -> Sequences:
        return self.sample(params, key, data)

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """Sums of zero that identify the scores, and the forbidden transitions held fixed."""
        sums = {"coef": sum_to_zero(0), "transition": sum_to_zero(None), "start": sum_to_zero(0)}
        return sums | held_where("transition", ~self._allowed)

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        """For each parameter with an entry for each column, the labels of its last axes."""
        return {"coef": (columns,)} if self.features is None else {}

    def bind(self, data: Sequences, used: Any, params: Tree) -> "CRF":
        """The model itself, after a check that the sequences have labels."""
        self._require_labels(data)
        return self

    def prepare(self, data: Any, alongside: Tree) -> Sequences:
        """The data with whatever depends on them alone worked out, once."""
        if isinstance(data, _Featured):
            return data
        data = self.convert(data)[0]
        steps = data.steps if self.features is None else self._apply_features(data.steps, alongside)
        return _Featured(FINITE.or_nan(as_matrix(steps, "X", alongside)), data.labels, data.owners, data.count)

    def curvatures(self, params: CRFParams, data: Sequences, weights: Array) -> CRFParams:
        """The information's diagonal, estimated as if the steps were independent."""
        data = self.prepare(data, params)
        _, (membership, transitions) = chain.expected_counts(*self._potentials(params, data), data, weights)
        variances = membership * (1 - ratio(membership, jnp.sum(membership, axis=1, keepdims=True), 1))
        uncertainty = jnp.sum(variances, axis=0) / jnp.sum(membership, axis=0)
        coef = predictor.diagonal(LinearParams(params.coef, None), data.steps, variances).coef
        starts = data.firsts.astype(variances.dtype) @ variances
        return CRFParams(coef, transitions * jnp.maximum(uncertainty, uncertainty[:, None]), starts)

    def rays(self, params: CRFParams, data: Sequences, weights: Array) -> tuple[Tree, Tree]:
        """Masks of the entries that can go alone to +∞, and to −∞, without lowering any row's likelihood."""
        data = self.prepare(data, params)
        weights = data.per_step(weights)
        membership = known_groups(data.labels, weights, self.n_labels).membership
        up, down = predictor.one_sided(
            LinearParams(params.coef, None), data.steps, weights, membership == 0, membership > 0
        )
        unseen, unstarted = chain.transition_counts(membership, data) == 0, data.firsts @ membership == 0
        may_rise = CRFParams(up.coef, unseen & jnp.all(unseen), jnp.zeros_like(unstarted))
        return may_rise, CRFParams(down.coef, unseen, unstarted)

    @property
    def _n_classes(self) -> int:
        return self.n_labels

    def _n_columns(self, params: Tree) -> int | None:
        return params.coef.shape[1] if self.features is None else None

    def _why_undefined(self) -> str:
        return "`allowed` leaves no path of that length, or the features or the parameters are not finite."

    def _require_labels(self, data: Sequences) -> None:
        if data.labels is None:
            raise ValueError("A CRF's likelihood is of the labels. Pass lhx.sequences(list_of_inputs, list_of_labels).")

    def _apply_features(self, steps: Any, alongside: Tree) -> Array:
        """The features of each step. Integer inputs stay integers, since `features` may index with them."""
        if is_sparse(steps):
            raise ValueError("features takes dense inputs. Sparse inputs are the features themselves: leave it out.")
        dtype = working_dtype(steps, alongside)

        def vector(step: Array) -> Array:
            assert self.features is not None
            return feature_vector(self.features(step), step, dtype)

        return jax.vmap(vector)(jnp.asarray(cast_data(steps, dtype)))

    def _step_scores(self, params: CRFParams, data: Sequences) -> tuple[Array, Array, Array]:
        x = self.prepare(data, params).steps
        if x.shape[1] != params.coef.shape[1]:
            raise ValueError(
                f"There are {x.shape[1]} features, but coef has shape {params.coef.shape}. They must agree."
            )
        scores = predictor.eta(LinearParams(params.coef, None), x)
        return scores, params.start, jnp.where(self._allowed, params.transition, -jnp.inf)
