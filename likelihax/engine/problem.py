"""One fit, checked and ready to compile: its arrays, and the static plan for them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.chart import Chart, chart_of
from likelihax.engine.layout import Layout
from likelihax.engine.penalties import Penalty, as_penalties
from likelihax.support.sequences import Sequences, is_packed
from likelihax.support.sparse import rows_kept
from likelihax.support.trees import Tree, is_array, node, static


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that shape the compiled program."""

    layout: Layout
    dtype: np.dtype
    method: str  # "closed_form", "em", "newton", "proximal", "lbfgs", "bfgs" or "optax"
    n_rows: int | None  # None for a scalar log-likelihood
    independent_rows: bool
    chunk_size: int | None
    centred: bool
    refined: bool  # whether the model's `refine` improves the start
    hessian: bool  # whether the verdict may form one
    stderr: bool
    starts: int | None


@node
class Problem:
    """Leaves that are not arrays (a function, a string) are static. In a batch, some arrays have a leading axis."""

    model: Any
    start: Tree  # None: the model's `init`
    data: Tree
    weights: Any
    penalty: tuple[Penalty, ...]  # the caller's
    optimizer: Any
    key: Any
    tol: Any
    max_steps: Any
    plan: Plan = static()

    @property
    def chart(self) -> Chart:
        return chart_of(self.plan.layout)

    @property
    def penalties(self) -> tuple[Penalty, ...]:
        return as_penalties(
            [getattr(self.model, "own_penalties", ()), getattr(self.model, "penalty", None), self.penalty]
        )

    def penalties_of(self, kind: type) -> list[Any]:
        return [penalty for penalty in self.penalties if isinstance(penalty, kind)]

    @property
    def working_length(self) -> int:
        """How many rows, steps or sparse entries one evaluation of the log-likelihood holds at once."""
        packed = [leaf for leaf in jax.tree.leaves(self.data, is_leaf=is_packed) if is_packed(leaf)]
        return max(
            [self.plan.chunk_size or self.plan.n_rows or 1, *(leaf.shape[0] for leaf in jax.tree.leaves(packed))]
        )

    def has_rows(self, leaf: Any) -> bool:
        return (is_array(leaf) or is_packed(leaf)) and leaf.shape[:1] == (self.plan.n_rows,)

    def map_rows(self, function: Any, data: Tree) -> Tree:
        """Apply `function` to the leaves that have one entry a row."""
        return jax.tree.map(lambda leaf: function(leaf) if self.has_rows(leaf) else leaf, data, is_leaf=is_packed)

    def row_weights(self) -> Array:
        """The weights, with NaN for any that is negative or infinite."""
        if self.weights is None:
            return jnp.ones(self.plan.n_rows or 1, self.plan.dtype)
        return jnp.where((self.weights >= 0) & jnp.isfinite(self.weights), self.weights, jnp.nan)

    def data_keeping(self, keep: Array) -> Tree:
        """The data with the other rows replaced by a kept one."""
        if self.weights is None or not self.plan.independent_rows:
            return self.data
        return self.map_rows(
            lambda leaf: leaf.keeping(keep) if isinstance(leaf, Sequences) else rows_kept(leaf, keep), self.data
        )

    def first_theta(self, key: Any = None) -> Array:
        """The flat natural start."""
        if self.start is not None:
            return self.plan.layout.ravel(self.start)
        weights = self.row_weights()
        data = self.data_keeping(weights != 0)
        params = self.model.init(data, weights, key)
        if self.plan.refined:
            params = self.model.refine(params, data, weights)
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(params)]).astype(self.plan.dtype)

    def starting_at(self, theta: Array) -> "Problem":
        return dataclasses.replace(self, start=self.plan.layout.unravel(theta))

    def replanned(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, **changes))
