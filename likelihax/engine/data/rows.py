"""The data and the weights of one fit, and how they are divided into rows."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.engine.data.parts import Parts
from likelihax.support.execution.borrowed import is_borrowed
from likelihax.support.execution.control import xp
from likelihax.support.inputs.sequences import Sequences, is_packed
from likelihax.support.inputs.sparse import rows_kept
from likelihax.support.trees import Tree, is_array, node, replaced, static


class Chunk(NamedTuple):
    """Rows that are evaluated together."""

    data: Tree
    weights: Any
    kept: Any = None  # the rows whose terms count; None if all do
    number: Any = 0


class Totals(NamedTuple):
    """What is summed over the rows once, since it does not depend on the parameters."""

    weight: Any
    n_obs: Any
    statistics: Tree


class Stream:
    """Chunks that the host reads anew for each pass. To a kernel it is a static leaf."""

    def __init__(self, read: Callable[[], Iterator[Chunk]], totals: Totals, n_rows: int) -> None:
        self.read, self.totals, self.n_rows = read, totals, n_rows


@node
class Rows:
    """The data and the weights of one fit, with their division into chunks and shards."""

    data: Tree
    weights: Any
    count: int | None = static()  # None for a scalar log-likelihood
    dtype: np.dtype = static()
    independent: bool = static()
    chunk_size: int | None = static(default=None)  # None if the rows are evaluated whole
    n_chunks: int = static(default=1)  # in each shard
    n_shards: int = static(default=1)
    sample_size: int = static(default=0)  # how many chunked rows the start is taken from
    parts: Parts | None = static(default=None)  # if the terms come in several
    inner_length: int = static(default=0)  # the numbers that a model's search for latent variables holds
    stream: Stream | None = None  # With one, `data` and `weights` are a sample of it.

    def has_rows(self, leaf: Any) -> bool:
        """Whether this leaf has one entry for each row."""
        return (is_array(leaf) or _is_compound(leaf)) and leaf.shape[:1] == (self.count,)

    def map(self, function: Callable[[Any], Any], data: Tree) -> Tree:
        """Apply `function` to the leaves that have one entry a row."""
        return jax.tree.map(lambda leaf: function(leaf) if self.has_rows(leaf) else leaf, data, is_leaf=_is_compound)

    @property
    def working_length(self) -> int:
        """How many rows, steps or sparse entries one evaluation of the log-likelihood holds at once."""
        packed = [leaf for leaf in jax.tree.leaves(self.data, is_leaf=is_packed) if is_packed(leaf)]
        packed_lengths = [leaf.shape[0] for leaf in jax.tree.leaves(packed)]
        return max(self.chunk_size or self.count or 1, self.inner_length, *packed_lengths)

    def row_weights(self) -> Array:
        """The weights, with NaN for any that is negative or infinite."""
        if self.weights is None:
            return xp.ones(self.count or 1, self.dtype)
        return xp.where((self.weights >= 0) & xp.isfinite(self.weights), self.weights, np.nan)

    def as_chunk(self, kept: Array | None = None) -> Chunk:
        """All the rows as one chunk. Independent ones of weight 0 are replaced by another, unless `kept` names them."""
        weights, data = self.row_weights(), self.data
        if self.weights is None:
            return Chunk(data, weights)
        kept = weights != 0 if kept is None else kept
        if self.independent:
            data = self.map(lambda x: x.keeping(kept) if isinstance(x, Sequences) else rows_kept(x, kept), data)
        return Chunk(data, weights, kept)

    def with_data(self, data: Tree, weights: Any, count: int | None) -> "Rows":
        """`Rows` of other data with the same settings, which are evaluated whole."""
        return Rows(
            data, weights, count, self.dtype, self.independent, parts=self.parts, inner_length=self.inner_length
        )

    def whole(self) -> "Rows":
        """The same rows without chunks, shards or a stream."""
        return self.with_data(self.data, self.weights, self.count)

    def in_chunks(self, size: int, n_shards: int, sample_size: int = 0) -> "Rows":
        """The same rows, to be evaluated `size` at a time in each of `n_shards` shards."""
        assert self.count
        size = min(size, length := self.count // n_shards)
        return replaced(self, chunk_size=size, n_chunks=-(-length // size), n_shards=n_shards, sample_size=sample_size)


def _is_compound(value: Any) -> bool:
    """Whether this is a node that stands for one array of rows."""
    return is_packed(value) or is_borrowed(value)
