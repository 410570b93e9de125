"""The first pass over a stream: check it, count it, sum its statistics, and keep a sample to start from."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from likelihax.engine import checks, limits
from likelihax.engine.compiler import Compiler
from likelihax.engine.feed import Chunk, Totals
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import ColumnNames, has
from likelihax.engine.reading import ChunkReader, HostRows, Room, naming_chunk
from likelihax.engine.rows import Rows
from likelihax.engine.sketch import widened
from likelihax.support.arrays import cast_data
from likelihax.support.tracing import Form
from likelihax.support.trees import Tree, blank, is_array

MOST_CHUNK_SHAPES = 8


@dataclasses.dataclass
class Reservoir:
    """A uniform sample of a bounded number of rows, in their order, and in the widest dtypes of any chunk."""

    size: int
    parts: list[HostRows] = dataclasses.field(default_factory=list)
    draws: list[np.ndarray] = dataclasses.field(default_factory=list)
    threshold: float = 1
    random: np.random.Generator = dataclasses.field(default_factory=lambda: np.random.default_rng(0))

    def offer(self, rows: HostRows) -> None:
        draws = self.random.random(len(rows.weights))
        keep = draws <= min(self.threshold, self._cut(draws))
        self.parts.append(rows.keeping(keep).joined())  # A copy, since a generator may reuse its buffer.
        self.draws.append(draws[keep])
        if len(self.parts) > 256 or sum(map(len, self.draws)) > 1.5 * self.size:
            self.sample()

    def sample(self) -> HostRows:
        draws = np.concatenate(self.draws)
        self.threshold = self._cut(draws)
        keep = draws <= self.threshold
        self.parts, self.draws = [HostRows.joined(*self.parts).keeping(keep)], [draws[keep]]
        return self.parts[0]

    def _cut(self, draws: np.ndarray) -> float:
        return np.partition(draws, self.size - 1)[self.size - 1] if len(draws) >= self.size else 1


class Tally:
    """The totals of the pieces so far, and their shapes. Independent rows are cut and padded to one shape."""

    def __init__(self, problem: Problem, piece_rows: int) -> None:
        self.problem, self.piece_rows, self.compiler = problem, piece_rows, Compiler.of(problem)
        self.room = Room() if problem.plan.independent_rows else None
        self.totals = Totals(0.0, 0.0, blank(lambda: Rows.of(problem).totals().statistics))
        self.n_rows = self.n_pieces = 0
        self.examples: dict[Form | None, HostRows] = {}

    def pieces(self, rows: HostRows) -> Iterator[HostRows]:
        return iter([rows]) if self.room is None else rows.counted().split(self.piece_rows)

    def add(self, rows: HostRows, columns: ColumnNames) -> None:
        checks.check_data(self._on(rows), columns)
        for piece in self.pieces(rows):
            self.n_rows, self.n_pieces = self.n_rows + len(piece.weights), self.n_pieces + 1
            if self.room is None:
                self.examples[Form.of(self._on(piece).data)] = piece
                if len(self.examples) > MOST_CHUNK_SHAPES:
                    raise ValueError(
                        f"there are now over {MOST_CHUNK_SHAPES} shapes of chunks, each of which compiles. Make them "
                        "equally long, or pass chunk_size=4096 to declare that the rows are independent."
                    )
            else:
                self.room.make_for(piece)
                self.examples[None] = piece
            weight = n_obs = piece.weights.sum()
            statistics = self.totals.statistics
            if statistics is not None or has(self.problem.model, "n_obs"):
                filled = piece if self.room is None else self.room.fill(piece)
                counted, statistics = self.compiler.run(_merged, self._on(filled), statistics)
                n_obs = np.float64(counted)
            self.totals = Totals(self.totals.weight + weight, self.totals.n_obs + n_obs, statistics)

    def _on(self, rows: HostRows) -> Problem:
        data, weights = cast_data(rows.data, self.problem.plan.dtype), rows.weights.astype(self.problem.plan.dtype)
        return (
            self.problem.on_rows(data, None, None) if rows.scalar else self.problem.on_rows(data, weights, len(weights))
        )


def _merged(rows: Problem, statistics: Tree) -> tuple[Any, Tree]:
    _, n_obs, own = Rows.of(rows).totals()
    return n_obs, None if statistics is None else rows.model.merge(statistics, own)


class Survey(NamedTuple):
    reader: ChunkReader
    problem: Problem  # on the sample
    sample: HostRows
    tally: Tally

    @property
    def forms(self) -> tuple[Form, ...]:
        return tuple(Form.of(self._chunk(piece)[:2]) for piece in self.tally.examples.values())

    def chunks(self) -> Iterator[Chunk]:
        """A later pass."""
        return (self._chunk(piece) for _, rows in self.reader.read() for piece in self.tally.pieces(rows))

    def _chunk(self, piece: HostRows) -> Chunk:
        data, weights = piece[:2]
        if self.tally.room is not None:
            data, weights = self.tally.room.fill(piece)[:2]
            pairs = zip(jax.tree.leaves(data), jax.tree.leaves(self.sample.data), strict=True)
            leaves = [np.asarray(leaf, like.dtype) if is_array(leaf) else leaf for leaf, like in pairs]
            data = jax.tree.unflatten(jax.tree.structure(data), leaves)
        return Chunk(cast_data(data, self.problem.plan.dtype), weights.astype(self.problem.plan.dtype))


def survey(
    reader: ChunkReader, pose: Callable[[HostRows, Tree], Problem], chunk_size: int | None, known: Tree = None
) -> Survey:
    """`pose(rows, sketch)` is the problem on those rows, with the model's open sizes read from the sketch.

    Sizes, such as the number of classes, are first read from one chunk. If later ones differ, the pass starts over.
    """
    independent = chunk_size is not None or getattr(reader.model, "independent_rows", False)
    first, reservoir, tally, sketch, outgrown = None, None, None, None, False
    for number, rows in reader.read():
        first = first or rows
        if independent:
            with naming_chunk(number):
                rows.require_constants_of(first)
            reservoir = reservoir or Reservoir(limits.sample_size(rows.width))
            reservoir.offer(rows.counted())
        if has(reader.model, "bind"):
            sketch = widened(sketch, rows.counted().data if independent else rows.data)
        try:
            if not outgrown:
                if tally is None:
                    problem = pose(rows, sketch if known is None else known)
                    tally = Tally(problem, chunk_size or limits.rows_at_once(rows.width, problem.plan.platform))
                with naming_chunk(number):
                    tally.add(rows, reader.columns)
        except ValueError:
            if known is not None or sketch is None:
                raise
            outgrown = True
    if first is None:
        raise ValueError("The stream has no rows with a weight above 0, so there is nothing to fit.")
    sample = first if reservoir is None else reservoir.sample()
    problem = pose(sample, sketch)
    if tally is None or outgrown or Form.of(problem.model).structure != Form.of(tally.problem.model).structure:
        return survey(reader, pose, chunk_size, sketch)
    if problem.plan.dtype != tally.problem.plan.dtype:
        raise ValueError("Some chunks are in float32 and others in float64. Give all the same dtype.")
    return Survey(reader, problem, sample, tally)
