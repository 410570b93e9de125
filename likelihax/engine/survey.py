"""The first pass over a stream: check it, count it, sum its statistics, and keep a sample to start from."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from likelihax.engine import checks, limits
from likelihax.engine.compiler import Compiler
from likelihax.engine.feed import Chunk, Totals
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import has
from likelihax.engine.reading import Block, Reader, Room, naming_chunk
from likelihax.engine.rows import Rows
from likelihax.engine.sketch import widened
from likelihax.support.arrays import cast_data
from likelihax.support.tracing import Form
from likelihax.support.trees import Tree, is_array


@dataclasses.dataclass
class Reservoir:
    """A uniform sample of a bounded number of rows, in their order."""

    size: int
    blocks: list[Block] = dataclasses.field(default_factory=list)
    draws: list[np.ndarray] = dataclasses.field(default_factory=list)
    threshold: float = 1
    random: np.random.Generator = dataclasses.field(default_factory=lambda: np.random.default_rng(0))

    def offer(self, block: Block) -> None:
        draws = self.random.random(len(block.weights))
        keep = draws <= min(self.threshold, self._cut(draws))
        # Joining copies the rows, which a generator may be about to overwrite. It also widens the dtypes.
        self.blocks.append(block.keeping(keep).joined())
        self.draws.append(draws[keep])
        if len(self.blocks) > 256 or sum(map(len, self.draws)) > 1.5 * self.size:
            self.sample()

    def sample(self) -> Block:
        draws = np.concatenate(self.draws)
        self.threshold = self._cut(draws)
        keep = draws <= self.threshold
        self.blocks, self.draws = [self.blocks[0].joined(*self.blocks[1:]).keeping(keep)], [draws[keep]]
        return self.blocks[0]

    def _cut(self, draws: np.ndarray) -> float:
        return np.partition(draws, self.size - 1)[self.size - 1] if len(draws) >= self.size else 1


@dataclasses.dataclass
class Survey:
    """`pose(block, sketch)` is the problem on those rows, with the model's open sizes read from the sketch."""

    reader: Reader
    pose: Callable[[Block, Tree], Problem]
    independent: bool
    chunk_size: int | None

    def run(self, known: Tree = None) -> "Survey":
        """Sizes, such as the number of classes, are read from the first chunk. If later ones differ, it starts over."""
        self.room, self.totals, self.n_rows, self.n_pieces = Room(), Totals(0.0, 0.0, None), 0, 0
        self.forms: dict[Form, None] = {}
        first, reservoir, early, sketch, outgrown = None, None, None, None, False
        for number, block in self.reader.blocks():
            counted = block.keeping(block.weights != 0) if self.independent else block
            if first is None:
                first, reservoir = counted, Reservoir(limits.sample_size(counted.width))
            assert reservoir is not None
            with naming_chunk(number):
                if self.independent:
                    _require_same_constants(first, counted)
                    reservoir.offer(counted)
                if has(self.reader.model, "bind"):
                    sketch = widened(sketch, counted.data)
            try:
                if early is None and not outgrown:
                    early = self._begin(block, sketch if known is None else known)
                if early is not None and not outgrown:
                    with naming_chunk(number):
                        checks.check_data(self._on(early, block), self.reader.columns)
                    self._add(early, counted)
            except ValueError:
                if known is not None or sketch is None:
                    raise
                outgrown = True
        if first is None or reservoir is None:
            raise ValueError("The stream has no rows with a weight above 0, so there is nothing to fit.")
        self.sample = reservoir.sample() if self.independent else first
        self.problem = self.pose(self.sample, sketch)
        if outgrown or (known is None and sketch is not None and _sizes(self.problem) != _sizes(early)):
            return self.run(sketch)
        return self

    def chunks(self) -> Iterator[Chunk]:
        """A later pass."""
        for _, block in self.reader.blocks():
            for piece in self._split(block.keeping(block.weights != 0) if self.independent else block):
                yield self.chunk_of(piece)

    def chunk_of(self, piece: Block) -> Chunk:
        """In the dtypes of the sample, which are the widest of any chunk's."""
        dtype = self.problem.plan.dtype
        if self.independent:
            piece = self.room.fill(piece)
            pairs = zip(jax.tree.leaves(piece.data), jax.tree.leaves(self.sample.data), strict=True)
            leaves = [np.asarray(leaf, like.dtype) if is_array(leaf) else leaf for leaf, like in pairs]
            piece = piece._replace(data=jax.tree.unflatten(jax.tree.structure(piece.data), leaves))
        return Chunk(cast_data(piece.data, dtype), piece.weights.astype(dtype))

    def _begin(self, block: Block, sketch: Tree) -> Problem:
        problem = self.pose(block, sketch)
        self.compiler = Compiler.of(problem)
        self.piece_rows = self.chunk_size or limits.rows_at_once(block.width, problem.plan.platform)
        return problem

    def _split(self, block: Block) -> Iterator[Block]:
        return block.split(self.piece_rows) if self.independent else iter([block])

    def _on(self, problem: Problem, block: Block) -> Problem:
        data, weights = cast_data(block.data, problem.plan.dtype), block.weights.astype(problem.plan.dtype)
        return problem.on_rows(data, *((None, None) if block.scalar else (weights, len(weights))))

    def _add(self, problem: Problem, block: Block) -> None:
        for piece in self._split(block):
            self.n_rows, self.n_pieces, self.last = self.n_rows + len(piece.weights), self.n_pieces + 1, piece
            weight = n_obs = piece.weights.sum()
            if self.independent:
                self.room.make_for(piece)
            else:
                self.forms[
                    Form.of((cast_data(piece.data, problem.plan.dtype), piece.weights.astype(problem.plan.dtype)))
                ] = None
            statistics = self.totals.statistics
            if has(problem.model, "statistics") or has(problem.model, "n_obs"):
                rows = self._on(problem, self.room.fill(piece) if self.independent else piece)
                if statistics is None and has(problem.model, "statistics"):
                    shapes = jax.eval_shape(lambda: _merged(rows, None)[1])
                    statistics = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
                counted, statistics = self.compiler.run(_merged, rows, statistics)
                n_obs = np.float64(counted)
            self.totals = Totals(self.totals.weight + weight, self.totals.n_obs + n_obs, statistics)


def _merged(rows: Problem, statistics: Tree) -> tuple[Any, Tree]:
    _, n_obs, own = Rows.of(rows).totals()
    return n_obs, own if statistics is None else rows.model.merge(statistics, own)


def _sizes(problem: Problem | None) -> Any:
    return problem and (jax.tree.structure(problem.model), problem.plan.dtype)


def _require_same_constants(first: Block, block: Block) -> None:
    constants = zip(first.has_rows, block.has_rows, first.leaves, block.leaves, strict=True)
    if any(not (was and now) and not np.array_equal(one, other) for was, now, one, other in constants):
        raise ValueError("an entry that has no rows differs from the first chunk's. Repeat its value for each row.")
