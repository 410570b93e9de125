"""One fit, checked and ready to run: its arrays, and the static plan for them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.data.rows import Rows
from likelihax.engine.hooks import Hooks, all_penalties
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.parameters.penalties import Penalty
from likelihax.engine.parameters.transform import Transform
from likelihax.engine.protocol import ColumnNames
from likelihax.support.execution.control import xp
from likelihax.support.trees import Tree, node, replaced, static


class Method(NamedTuple):
    """A row of the table in `pipeline/methods.py`."""

    name: str
    max_steps: int  # by default
    first_pass: Callable[..., Any]  # (problem) -> outcome
    second_pass: Callable[..., Any]  # (problem, the first's outcome) -> outcome
    on_statistics: bool = False  # It may use sufficient statistics. The others see the rows, and so check those.
    dense: bool = False  # It holds some other matrix as large as the Hessian.
    takes_hessian: bool = False  # Its steps form the Hessian, so the verdict has one at any size.
    by_closed_form: bool = False  # Its steps are the model's M step.
    iterative: bool = True
    in_numpy: bool = False  # Its steps need nothing of JAX.
    eliminates: bool = False  # It eliminates a wide factor, so its errors and verdict need no dense Hessian.


class Differentiation(NamedTuple):
    """What JAX can do with the user's code. At least one of the modes works."""

    reverse: bool = True
    forward: bool = True
    twice: bool = True
    calls_lapack: bool = False
    calls_python: bool = False

    @property
    def takes_batches(self) -> bool:
        """Whether it is safe under `vmap`: a callback may have no batching rule, and batched LAPACK can deadlock."""
        return self.twice and not self.calls_lapack


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that shape the programs."""

    transform: Transform  # whose layout has only the labels that some path needs
    hooks: Hooks
    has_user_code: bool
    differentiation: Differentiation
    platform: str
    method: Method
    batch_size: int | None  # the rows in a minibatch
    centred: bool
    refined: bool  # whether the model's `refine` improves the start
    hessian: bool  # whether the verdict may form one
    stderr: bool
    starts: int | None
    wide: tuple[int, int] | None = None  # the range of θ that the method eliminates
    is_sparse: bool = False  # whether the data hold a sparse matrix
    seeks_rival: bool = False  # whether Newton's method tries the model's second start
    is_mean: bool = False  # whether the log-likelihood is divided by its number of rows

    @property
    def wide_coordinates(self) -> np.ndarray:
        """A mask over u of the coordinates that the method eliminates."""
        entries = np.concatenate([block.entries.ravel() for block in self.transform.blocks])
        return np.isin(entries, np.arange(*self.wide or (0, 0)))


@dataclasses.dataclass(frozen=True)
class Naming:
    """What the user calls things. It is a static leaf, so no program depends on it."""

    layout: Layout
    columns: ColumnNames


@node
class Problem:
    """All that one fit needs. Leaves that are not arrays are static; in a batch, some arrays have a leading axis."""

    model: Any
    start: Tree  # None: the model's `init`
    rows: Rows
    penalty: tuple[Penalty, ...]  # the caller's
    optimizer: Any
    key: Any
    tol: Any
    max_steps: Any
    naming: Naming
    plan: Plan = static()
    fingerprint: Any = None  # of the user's code, once it has been examined and unless it closes over a tracer

    @property
    def transform(self) -> Transform:
        return self.plan.transform

    @property
    def layout(self) -> Layout:
        return self.plan.transform.layout

    @property
    def n_absorbed(self) -> Any:
        """How many parameters the model maximises out; None if it is not of that kind."""
        return xp.asarray(self.model.n_absorbed(self.rows.data), np.int32) if self.plan.hooks.n_absorbed else None

    def penalties_of(self, kind: type) -> list[Any]:
        return [penalty for penalty in all_penalties(self.model, self.penalty) if isinstance(penalty, kind)]

    def starting_at(self, theta: Array) -> "Problem":
        return replaced(self, start=self.layout.unravel(theta))

    def with_whole_rows(self) -> "Problem":
        """The problem unchunked, for work whose result has an entry for each row anyway. A stream leaves its sample."""
        return replaced(self, rows=self.rows.whole())

    def on_rows_in_memory(self) -> "Problem":
        """The problem itself, or for a stream the problem on its sample."""
        return self if self.rows.stream is None else self.with_whole_rows()

    def with_method(self, method: Method) -> "Problem":
        """The problem with another method, and that method's default `max_steps`."""
        return replaced(self, max_steps=np.int32(method.max_steps)).replanned(method=method)

    def replanned(self, **changes: Any) -> "Problem":
        """The problem with these fields of its plan changed."""
        return replaced(self, plan=dataclasses.replace(self.plan, **changes))
