"""What a log-likelihood is computed from. `per_chunk` and `derived` read it, and `Likelihood` adds the sums."""

import math
from typing import Any, NamedTuple

from jax import Array

from likelihax.engine.data.problem import Differentiation
from likelihax.engine.data.rows import Chunk, Rows
from likelihax.engine.hooks import Hooks
from likelihax.engine.parameters.transform import Transform
from likelihax.support.trees import node, static

# Chunked terms are added into at least this many partial sums, whose differences show the rounding noise.
_PARTIAL_SUMS = 1024


class Prepared(NamedTuple):
    """What is worked out from the rows once."""

    whole: Chunk | None  # ready for the model; None if the rows come in chunks
    sample: Rows | None  # of chunked rows
    origin: Array | None  # that the columns are measured from
    totals: Any


@node
class ModelOnRows:
    """A model with its prepared rows and its transform.

    With centred rows, the *inner* parameters that go with them differ from the natural ones in the intercepts.
    """

    model: Any
    rows: Rows  # without their data, unless those are in memory and chunked
    prepared: Prepared
    anchor: Array  # inner parameters nearby, for the transform
    transform: Transform = static()
    hooks: Hooks = static()
    differentiation: Differentiation = static()
    summarised: bool = static()  # whether the statistics stand in for the rows
    columns_at_once: int = static()
    platform: str = static()
    is_sparse: bool = static()

    def inner(self, u: Array) -> Array:
        return self.transform.to_natural(u, self.anchor)

    @property
    def n_terms(self) -> int:
        """How many partial sums the log-likelihood is kept in."""
        size = self.rows.chunk_size
        if self.summarised or size is None:
            return 1 if self.summarised else self.rows.count or 1
        return size * min(math.ceil(_PARTIAL_SUMS / size), self.rows.n_chunks)
