"""One fit, checked and ready to compile: its arrays, and the static plan for them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.chart import Chart, chart_of
from likelihax.engine.feed import Stream
from likelihax.engine.layout import Layout
from likelihax.engine.penalties import Penalty, as_penalties
from likelihax.support.borrowed import is_borrowed
from likelihax.support.sequences import Sequences, is_packed
from likelihax.support.sparse import rows_kept
from likelihax.support.trees import Tree, is_array, node, static


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that shape the compiled program."""

    layout: Layout
    dtype: np.dtype
    platform: str
    method: str  # "closed_form", "em", "newton", "proximal", "lbfgs", "bfgs", "optax" or "minibatch"
    batch_size: int | None  # the rows in a minibatch
    n_rows: int | None  # None for a scalar log-likelihood
    independent_rows: bool
    chunk_size: int | None  # None if the rows are evaluated whole
    lanes: int  # how many equal parts the chunked rows are sharded into
    sample_size: int  # how many chunked rows the start is taken from
    centred: bool
    refined: bool  # whether the model's `refine` improves the start
    hessian: bool  # whether the verdict may form one
    stderr: bool
    starts: int | None

    def has_rows(self, leaf: Any) -> bool:
        return (is_array(leaf) or is_compound(leaf)) and leaf.shape[:1] == (self.n_rows,)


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
    stream: Stream | None = None  # With one, `data` and `weights` are a sample of it.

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

    def map_rows(self, function: Any, data: Tree) -> Tree:
        """Apply `function` to the leaves that have one entry a row."""
        return jax.tree.map(
            lambda leaf: function(leaf) if self.plan.has_rows(leaf) else leaf, data, is_leaf=is_compound
        )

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

    def on_rows(self, data: Tree, weights: Any, n_rows: int | None) -> "Problem":
        """The same problem on other rows, which are evaluated whole."""
        return dataclasses.replace(self, data=data, weights=weights, stream=None).whole().replanned(n_rows=n_rows)

    def whole(self) -> "Problem":
        """Without chunks, for work whose result has an entry for each row anyway."""
        return self.replanned(chunk_size=None, lanes=1)

    def starting_at(self, theta: Array) -> "Problem":
        return dataclasses.replace(self, start=self.plan.layout.unravel(theta))

    def replanned(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, **changes))


def is_compound(value: Any) -> bool:
    """Whether this is a node that stands for one array of rows."""
    return is_packed(value) or is_borrowed(value)
