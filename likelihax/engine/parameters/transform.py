"""The map between natural parameters θ and free coordinates u, assembled from the constraints."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy
from jax import Array

from likelihax.engine.parameters.constraints import Constraint, Fixed, Folded, Interval, Linked, Simplex
from likelihax.engine.parameters.layout import Layout
from likelihax.support.execution.control import may_hold, traced_once, xp
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.trees import Tree


class Block(NamedTuple):
    """Groups of entries that have one size, lie in one leaf, and share one constraint."""

    path: str
    constraint: Constraint
    entries: np.ndarray  # (groups, size): positions in θ
    fixed: np.ndarray  # (groups, any): the positions of the same groups' fixed entries

    @property
    def bounded(self) -> np.ndarray:
        """(groups, coordinates): whether each is the log or logit of a distance to a bound."""
        return np.tile(self.constraint.bounded(self.entries.shape[1]), (len(self.entries), 1))

    def context(self, theta: Any) -> tuple[Any, Any]:
        """The block's values, and the sum of each group's fixed entries."""
        return _take(theta, self.entries), _take(theta, self.fixed).sum(axis=1, keepdims=True)


class Transform:
    """The bijection between θ and u for one layout.

    Its methods take an `anchor`: a θ nearby, which supplies the fixed values and each simplex's reference entry.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.fixed, self.blocks = _resolve(layout)
        bounded = [block.bounded for block in self.blocks]
        self.bounded = np.concatenate([np.zeros(0, bool), *(part.ravel() for part in bounded)])
        self.size = len(self.bounded)
        ends = np.cumsum([part.size for part in bounded], dtype=int)
        self._spans = [(slice(end - part.size, end), part.shape) for part, end in zip(bounded, ends, strict=True)]
        entries = np.concatenate([*(block.entries.ravel() for block in self.blocks), np.flatnonzero(self.fixed)])
        self._order = np.argsort(entries)
        self.unconstrained = self.where(lambda constraint: type(constraint) is Constraint)
        self.is_identity = bool(self.unconstrained.all())
        uncoupled = self.where(lambda constraint: type(constraint) in (Constraint, Folded, Interval, Linked))
        # Whether coordinate i stands for entry i, and for no other
        self.is_entrywise = uncoupled.all() and np.array_equal(entries, np.arange(layout.size))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Transform) and self.layout == other.layout

    def __hash__(self) -> int:
        return hash(self.layout)

    def _by_entry(self, of_block: Callable[[Block], Any], of_fixed: Any) -> np.ndarray:
        """For each entry of θ, the value of its block, or that of the fixed entries."""
        values = np.full(self.layout.size, of_fixed)
        for block in self.blocks:
            values[block.entries] = of_block(block)
        return values

    def where(self, test: Callable[[Constraint], bool]) -> np.ndarray:
        """The entries of θ that are not fixed and whose constraint passes the test."""
        return self._by_entry(lambda block: test(block.constraint), False)

    @functools.cached_property
    def immobile(self) -> np.ndarray:
        """The fixed entries, and those that they leave no choice, such as the only free one of a simplex."""
        return self._by_entry(lambda block: not block.bounded.size, True)

    @functools.cached_property
    def folds(self) -> tuple[np.ndarray, np.ndarray]:
        """The `Folded` entries, and for each a mask of its column's free entries."""
        folded = [(b.entries[0, 0], b.constraint.column) for b in self.blocks if isinstance(b.constraint, Folded)]
        columns = [np.isin(np.arange(self.layout.size) - entry, column) & ~self.fixed for entry, column in folded]
        entries = np.array([entry for entry, _ in folded], int)
        return entries, np.array(columns, bool).reshape(len(folded), self.layout.size)

    @functools.cached_property
    def binary_probabilities(self) -> np.ndarray:
        return self.where(lambda constraint: constraint == Interval(0.0, 1.0))

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        return self.binary_probabilities | self.where(lambda constraint: isinstance(constraint, Simplex))

    @functools.cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper limit of each entry of θ."""
        low, high = np.full(self.layout.size, -np.inf), np.full(self.layout.size, np.inf)
        for block in self.blocks:
            low[block.entries], high[block.entries] = block.constraint.limits(block.entries.shape[1])
        return low, high

    @functools.cached_property
    def infinite_bounds(self) -> np.ndarray:
        """For each entry, −1 or 1 if that end of its line is a bound at which a maximum may lie, and otherwise 0."""
        return self._by_entry(lambda block: getattr(block.constraint, "side", 0), np.int32(0))

    def _parts(self, u: Any) -> Iterator[tuple[Block, Any]]:
        """Each block, with its coordinates as (groups, coordinates)."""
        return ((block, u[span].reshape(shape)) for block, (span, shape) in zip(self.blocks, self._spans, strict=True))

    def _gather(self, parts: list[Array], whole: Array) -> Array:
        """One value for each entry of θ: the blocks' from `parts`, the fixed ones from `whole`."""
        return _take(_join([*parts, _take(whole, np.flatnonzero(self.fixed))]), self._order)

    def to_natural(self, u: Array, anchor: Array) -> Array:
        return u if self.is_identity else self._to_natural(u, anchor)

    @functools.partial(traced_once, static_argnums=(0,))
    def _to_natural(self, u: Array, anchor: Array) -> Array:
        return self._gather([b.constraint.to_natural(part, *b.context(anchor)) for b, part in self._parts(u)], anchor)

    def to_free(self, theta: Array, anchor: Array) -> Array:
        """The coordinates u of θ: infinite on a bound, and NaN beyond it."""
        return theta if self.is_identity else self._to_free(theta, anchor)

    @functools.partial(traced_once, static_argnums=(0,))
    def _to_free(self, theta: Array, anchor: Array) -> Array:
        return _join([b.constraint.to_free(_take(theta, b.entries), *b.context(anchor)) for b in self.blocks])

    def jacobian(self, u: Array, anchor: Array, is_sparse: bool = False) -> Array:
        """∂θ/∂u. This and `bending` are for the host, where automatic derivatives would have to compile."""
        if self.is_identity and not is_sparse:
            return xp.eye(self.size, dtype=u.dtype)
        pieces = [
            (block.entries, coordinates, block.constraint.jacobian(part, *block.context(anchor)))
            for (block, part), (_, coordinates) in zip(self._parts(u), self._parts(np.arange(self.size)), strict=True)
        ]
        return _assembled(pieces, (self.layout.size, self.size), u.dtype, is_sparse)

    def bending(self, u: Array, anchor: Array, gradient: Array, is_sparse: bool = False) -> Array:
        """The Hessian of gradient·to_natural(u)."""
        pieces = [
            (coordinates, coordinates, block.constraint.bending(part, *block.context(anchor), gradient[block.entries]))
            for (block, part), (_, coordinates) in zip(self._parts(u), self._parts(np.arange(self.size)), strict=True)
        ]
        return _assembled(pieces, (self.size, self.size), u.dtype, is_sparse)

    def inside(self, u: Array) -> Array:
        """`u`, with the infinite coordinates of entries on their bounds replaced by large finite values."""
        if not (self.bounded.any() and may_hold(xp.isinf(u))):
            return u
        farthest = _join([xp.full_like(part, block.constraint.farthest(part)) for block, part in self._parts(u)])
        return xp.where(self.bounded & xp.isinf(u), xp.sign(u) * farthest, u)

    def backed_off(self, theta: Array, on_bound: Array) -> Array:
        """A start near θ, whose entries `on_bound` are far enough inside for their slopes to show above rounding."""
        if not self.bounded.any():
            return theta
        u = self.inside(self.to_free(theta, theta))
        away = xp.where(on_bound[self.owners(theta)] & self.bounded, self.inward(u), 0)
        return xp.where(xp.any(away != 0), self.to_natural(u - 0.45 * math.log(epsilon(u)) * away, theta), theta)

    def inward(self, u: Array) -> Array:
        """For each coordinate, the sign of a move away from its nearest bound."""
        return _join([block.constraint.inward(part) for block, part in self._parts(u)])

    def owners(self, anchor: Array) -> Array:
        """For each coordinate, the entry of θ that it stands for."""
        in_groups = [(block.entries, block.constraint.owners(_take(anchor, block.entries))) for block in self.blocks]
        return _join([xp.take_along_axis(xp.asarray(entries), owners, axis=1) for entries, owners in in_groups])

    def entries_of(self, coordinates: Array, anchor: Array) -> Array:
        """A mask over u, as a mask over θ."""
        if self.is_identity:
            return coordinates
        if not may_hold(coordinates):
            return xp.zeros(self.layout.size, bool)
        return xp.put(xp.zeros(self.layout.size, bool), self.owners(anchor), coordinates)

    def touching(self, on_bound: Array) -> Array:
        """A mask over θ of the entries on their bounds, widened to all that those bounds involve."""
        return self._gather([b.constraint.touching(_take(on_bound, b.entries)) for b in self.blocks], on_bound)

    def as_tree(self, u: Array) -> Tree:
        """The coordinates in the structure of the parameters, for optimisers that treat leaves differently."""
        arrays = []
        for leaf in self.layout.leaves:
            part = _join([u[:0], *(part for block, part in self._parts(u) if block.path == leaf.path)])
            arrays.append(part.reshape(leaf.shape) if part.size == leaf.size else part)
        return arrays if any(leaf is not None for leaf in self.layout.statics) else self.layout.assemble(arrays)

    def check(self, theta: np.ndarray) -> None:
        """Refuse a start that is not strictly inside the constraints."""
        for block in self.blocks:
            values, fixed_sum = block.context(theta)
            holds = block.constraint.holds(values, fixed_sum)
            if not holds.all():
                group = np.argmin(holds)
                name = self.layout.names[block.entries[group, 0]] if values.shape[1] == 1 else block.path
                raise ValueError(
                    f"params starts {name} at {np.array2string(values[group].squeeze(), threshold=12)}, but it must "
                    f"{block.constraint.requirement}. Change the start; to hold a value on a bound, use lhx.fixed()."
                )


@functools.lru_cache(maxsize=64)
def transform_of(layout: Layout) -> Transform:
    return Transform(layout)


def _assembled(pieces: list[tuple[Any, Any, Any]], shape: tuple[int, int], dtype: Any, is_sparse: bool) -> Any:
    """A block matrix, dense or sparse, from the rows, the columns and the values of each block's groups."""
    cells = [(rows[:, :, None], columns[:, None], values) for rows, columns, values in pieces]
    if is_sparse:
        flat = ([part.ravel() for part in np.broadcast_arrays(*piece)] for piece in cells)
        rows, columns, values = map(np.concatenate, zip(*flat, strict=True))
        return scipy.sparse.csr_array((values.astype(dtype), (rows, columns)), shape)
    matrix = np.zeros(shape, dtype)
    for rows, columns, values in cells:
        matrix[rows, columns] = values
    return xp.asarray(matrix)


def _join(parts: list[Array]) -> Array:
    return xp.concatenate([part.ravel() for part in parts]) if parts else xp.zeros(0, np.float32)


def _take(vector: Any, positions: np.ndarray) -> Any:
    """`vector[positions]`, as a slice where possible: XLA removes slices, and keeps gathers."""
    first = int(positions.flat[0]) if positions.size else 0
    if np.array_equal(positions.ravel(), np.arange(first, first + positions.size)):
        return vector[first : first + positions.size].reshape(positions.shape)
    return vector[positions]


def _resolve(layout: Layout) -> tuple[np.ndarray, list[Block]]:
    """The fixed entries, and blocks that cover each of the others once, in the order of the leaves."""
    fixed = np.zeros(layout.size, bool)
    claims = [(leaf.path, Constraint(), leaf.positions) for leaf in layout.leaves]
    for path, constraint in layout.constraints:
        for positions in layout.select(path, "constraints"):
            if isinstance(constraint, Fixed):
                fixed[positions] = True
            else:
                claims.append((path, constraint, positions))
    last_claim = np.empty(layout.size, int)
    for number, (_, _, positions) in enumerate(claims):
        last_claim[positions] = number
    leaf_of = np.repeat(np.arange(len(layout.leaves)), [leaf.size for leaf in layout.leaves])

    blocks = []
    for number, (path, constraint, positions) in enumerate(claims):
        if not positions.size:
            continue
        try:
            for entries, fixed_entries in _split_groups(
                constraint, constraint.group(positions), last_claim == number, fixed
            ):
                blocks.append(Block(layout.leaves[leaf_of[entries[0, 0]]].path, constraint, entries, fixed_entries))
        except ValueError as error:
            raise ValueError(f"The constraint on {path!r} cannot apply: {error}.") from None
    return fixed, sorted(blocks, key=lambda block: block.entries[0, 0])


def _split_groups(
    constraint: Constraint, groups: np.ndarray, owned: np.ndarray, fixed: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The free and the fixed positions of the groups that a constraint owns, for each number of free entries."""
    if (owned[groups].any(axis=1) != owned[groups].all(axis=1)).any():
        raise ValueError(
            "it ties entries together, and some of them have another constraint. Only lhx.fixed() combines"
        )
    groups = groups[owned[groups[:, 0]]]
    n_free = (~fixed[groups]).sum(axis=1)
    for count in np.unique(n_free[n_free > 0]):
        if count < groups.shape[1] and not constraint.allows_fixed_entries:
            raise ValueError(
                "some of its entries are fixed. Fix all of them, or make the fixed ones a leaf of their own"
            )
        alike = groups[n_free == count]
        yield alike[~fixed[alike]].reshape(len(alike), count), alike[fixed[alike]].reshape(len(alike), -1)
