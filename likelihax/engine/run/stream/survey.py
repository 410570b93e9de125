"""The first pass over a stream: check it, count it, sum its statistics, and keep a sample to start from."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from likelihax.engine.data.problem import Problem
from likelihax.engine.data.rows import Chunk, Totals
from likelihax.engine.hooks import Inputs
from likelihax.engine.objective.likelihood import Likelihood
from likelihax.engine.run.dispatch import compiled
from likelihax.engine.run.stream.reading import ChunkReader, HostRows, Room, naming_chunk
from likelihax.engine.setup import limits, validation
from likelihax.engine.setup.extremes import widened
from likelihax.engine.setup.user_code import examined
from likelihax.support.execution.control import off_host
from likelihax.support.execution.tracing import Signature
from likelihax.support.inputs.arrays import cast_data
from likelihax.support.trees import Tree, is_array, replaced

MOST_CHUNK_SHAPES = 8
# The reservoir is cut back to its size once it has this many parts, or is this many times too large.
_MOST_PARTS, _MOST_OVERFILL = 256, 1.5


@dataclasses.dataclass
class Reservoir:
    """A uniform sample of a bounded number of rows, in their order, and in the widest dtypes of any chunk."""

    size: int
    parts: list[HostRows] = dataclasses.field(default_factory=list)
    draws: list[np.ndarray] = dataclasses.field(default_factory=list)
    threshold: float = 1
    random: np.random.Generator = dataclasses.field(default_factory=lambda: np.random.default_rng(0))

    def offer(self, rows: HostRows) -> None:
        """Give each row a uniform draw, and keep those whose draws may be among the `size` smallest."""
        draws = self.random.random(len(rows.weights))
        keep = draws <= min(self.threshold, self._cut(draws))
        self.parts.append(rows.keeping(keep).joined())  # A copy, since a generator may reuse its buffer.
        self.draws.append(draws[keep])
        if len(self.parts) > _MOST_PARTS or sum(map(len, self.draws)) > _MOST_OVERFILL * self.size:
            self.sample()

    def sample(self) -> HostRows:
        """The rows with the `size` smallest draws so far. The others are dropped."""
        draws = np.concatenate(self.draws)
        self.threshold = self._cut(draws)
        keep = draws <= self.threshold
        self.parts, self.draws = [HostRows.joined(*self.parts).keeping(keep)], [draws[keep]]
        return self.parts[0]

    def _cut(self, draws: np.ndarray) -> float:
        """The largest draw that is among the `size` smallest."""
        return np.partition(draws, self.size - 1)[self.size - 1] if len(draws) >= self.size else 1


class Tally:
    """The totals of the pieces so far, and their shapes. Independent rows are cut and padded to one shape."""

    def __init__(self, problem: Problem, piece_rows: int) -> None:
        self.problem, self.piece_rows = examined(problem), piece_rows
        self.room = Room() if problem.rows.independent else None
        self.totals = Totals(0.0, 0.0, None)
        self.n_rows = self.n_pieces = self.longest = 0
        self.shapes: set[Signature] = set()

    def pieces(self, rows: HostRows) -> Iterator[HostRows]:
        """A chunk as it is evaluated: whole, or for independent rows in pieces without those of weight 0."""
        return iter([rows]) if self.room is None else rows.counted().split(self.piece_rows)

    def add(self, rows: HostRows) -> None:
        """Check a chunk, and add its pieces to the totals."""
        validation.check_data(self._on(rows))
        for piece in self.pieces(rows):
            self.n_rows, self.n_pieces = self.n_rows + len(piece.weights), self.n_pieces + 1
            if self.room is None:
                self.shapes.add(Signature.of(self._on(piece).rows.data))
                self.longest = max(self.longest, len(piece.weights))
                if len(self.shapes) > MOST_CHUNK_SHAPES:
                    raise ValueError(
                        f"there are now over {MOST_CHUNK_SHAPES} shapes of chunks, each of which compiles. Make them "
                        "equally long, or pass chunk_size=4096 to declare that the rows are independent."
                    )
            else:
                self.room.make_for(piece)
                self.longest = self.room.count
            weight = n_obs = piece.weights.sum()
            statistics = self.totals.statistics
            if self.problem.plan.hooks.statistics or self.problem.plan.hooks.n_obs:
                filled = piece if self.room is None else self.room.fill(piece)
                counted, statistics = compiled(_merged, self._on(filled), statistics)
                n_obs = np.float64(counted)
            self.totals = Totals(self.totals.weight + weight, self.totals.n_obs + n_obs, statistics)

    def _on(self, rows: HostRows) -> Problem:
        """The problem on these rows alone."""
        data, weights = cast_data(rows.data, self.problem.rows.dtype), rows.weights.astype(self.problem.rows.dtype)
        given = (data, None, None) if rows.scalar else (data, weights, len(weights))
        return replaced(self.problem, rows=self.problem.rows.with_data(*given))


def _merged(piece: Problem, statistics: Tree) -> tuple[Any, Tree]:
    """A piece's number of observations, and the statistics so far merged with its own."""
    _, n_obs, added = Likelihood.of(piece).prepared.totals
    return n_obs, added if statistics is None else piece.model.merge(statistics, added)


class Survey(NamedTuple):
    """What the first pass found."""

    reader: ChunkReader
    problem: Problem  # on the sample
    sample: HostRows
    tally: Tally

    def chunks(self) -> Iterator[Chunk]:
        """The chunks of a later pass, ready to be evaluated."""
        pieces = (piece for _, rows in self.reader.read() for piece in self.tally.pieces(rows))
        chunks = map(self._chunk, pieces, itertools.count())
        while True:
            with off_host():  # The caller's generator may use JAX, or fit something itself.
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    def _chunk(self, piece: HostRows, number: int) -> Chunk:
        """A piece, padded to the common shape and cast to the sample's dtypes."""
        data, weights = piece[:2]
        if self.tally.room is not None:
            data, weights = self.tally.room.fill(piece)[:2]
            pairs = zip(jax.tree.leaves(data), jax.tree.leaves(self.sample.data), strict=True)
            leaves = [np.asarray(leaf, like.dtype) if is_array(leaf) else leaf for leaf, like in pairs]
            data = jax.tree.unflatten(jax.tree.structure(data), leaves)
        dtype = self.problem.rows.dtype
        return Chunk(cast_data(data, dtype), weights.astype(dtype), weights != 0, np.int32(number))


def survey(
    reader: ChunkReader,
    problem_on: Callable[[HostRows, Tree], Problem],
    chunk_size: int | None,
    known_extremes: Tree = None,
) -> Survey:
    """Read the stream once. `problem_on(rows, extremes)` makes a problem, with the model's sizes from the extremes.

    Sizes, such as the number of classes, are first read from one chunk. If later ones differ, the pass starts over
    with the `known_extremes` of all.
    """
    inputs = Inputs.of(reader.model)
    independent = chunk_size is not None or inputs.independent_rows
    first, reservoir, tally, extremes, outgrown = None, None, None, None, False
    for number, rows in reader.read():
        first = first or rows
        if independent:
            with naming_chunk(number):
                rows.require_constants_of(first)
            reservoir = reservoir or Reservoir(limits.sample_size(rows.width))
            reservoir.offer(rows.counted())
        if inputs.bind:
            extremes = widened(extremes, rows.counted().data if independent else rows.data)
        try:
            if not outgrown:
                if tally is None:
                    problem = problem_on(rows, extremes if known_extremes is None else known_extremes)
                    tally = Tally(problem, chunk_size or limits.rows_at_once(rows.width, problem.plan.platform))
                with naming_chunk(number):
                    tally.add(rows)
        except ValueError:
            if known_extremes is not None or extremes is None:
                raise
            outgrown = True
    if first is None:
        raise ValueError("The stream has no rows with a weight above 0, so there is nothing to fit.")
    sample = first if reservoir is None else reservoir.sample()
    problem = problem_on(sample, extremes)
    sizes = Signature.of(problem.model).structure
    if tally is None or outgrown or sizes != Signature.of(tally.problem.model).structure:
        return survey(reader, problem_on, chunk_size, extremes)
    if problem.rows.dtype != tally.problem.rows.dtype:
        raise ValueError("Some chunks are in float32 and others in float64. Give all the same dtype.")
    return Survey(reader, problem, sample, tally)
