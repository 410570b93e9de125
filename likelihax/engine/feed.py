"""Chunks that a compiled program asks the host for, so that every method and verdict works on a stream."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.support.tracing import Form, arrays_of
from likelihax.support.trees import Tree, blank, loop, node, static


class Chunk(NamedTuple):
    data: Tree
    weights: Any
    number: Any = 0


class Totals(NamedTuple):
    weight: Any
    n_obs: Any
    statistics: Tree


@dataclasses.dataclass
class _Source:
    read: Callable[[], Iterator[Chunk]]
    forms: tuple[Form, ...]
    passes: dict[int, tuple[Iterator[Chunk], Chunk | None]] = dataclasses.field(default_factory=dict)
    error: BaseException | None = None


_SOURCES: dict[int, _Source] = {}
_TICKETS = itertools.count(1)
_NEW_PASS, _ENDED, _FAILED = 0, -1, -2


def _advance(source_ticket: Any, pass_ticket: Any, _: Any) -> tuple[np.int32, np.int32]:
    """Read a pass's next chunk. XLA may run several passes at once, so each has a ticket."""
    source, ticket = _SOURCES[int(source_ticket)], int(pass_ticket) or next(_TICKETS)
    if source.error is None:
        try:
            chunks = source.passes.pop(ticket)[0] if ticket in source.passes else source.read()
            if (chunk := next(chunks, None)) is None:
                return np.int32(ticket), np.int32(_ENDED)
            source.passes[ticket] = chunks, chunk
            return np.int32(ticket), np.int32(source.forms.index(Form.of(chunk[:2])))
        except BaseException as error:  # XLA would turn it into one of its own, so `feeding` raises it afterwards.
            source.error = error
    return np.int32(ticket), np.int32(_FAILED)


def _hand_over(source_ticket: Any, pass_ticket: Any, _: Any) -> list[Any]:
    chunk = _SOURCES[int(source_ticket)].passes[int(pass_ticket)][1]
    assert chunk is not None
    return arrays_of(chunk[:2])


@node
class Stream:
    ticket: Any
    totals: Totals
    forms: tuple[Form, ...] = static()
    n_chunks: int = static()  # rounded down to a power of 2, so that most other streams compile nothing

    def fold(self, visit: Callable[[Tree, Chunk], Tree], state: Tree) -> Tree:
        """`state = visit(state, chunk)` for each chunk of a new pass. It ends as NaN if the stream fails."""
        code = jax.ShapeDtypeStruct((), np.int32)

        def read(ticket: Array, number: Array) -> tuple[Array, Array]:
            return jax.pure_callback(_advance, (code, code), self.ticket, ticket, number)

        def visit_form(form: Form, state: Tree, ticket: Array, number: Array) -> Tree:
            data, weights = form.filled(jax.pure_callback(_hand_over, form.shapes, self.ticket, ticket, number))
            return visit(state, Chunk(data, weights, number))

        def advance(carry: tuple[Tree, Array, Array, Array]) -> tuple[Tree, Array, Array, Array]:
            state, ticket, number, _ = carry
            # Opening the pass inside the loop keeps XLA from sharing one between two loops.
            ticket, kind = read(ticket, number)
            branches: list[Any] = [
                lambda state, *_: state,
                *(functools.partial(visit_form, form) for form in self.forms),
            ]
            return jax.lax.switch(kind + 1, branches, state, ticket, number), ticket, number + 1, kind

        zero = jnp.int32(0)
        state, _, _, ending = loop(lambda carry: carry[3] >= 0, advance, (state, zero + _NEW_PASS, zero, zero))
        spoiler = jnp.where(ending == _FAILED, jnp.nan, 1)
        return jax.tree.map(
            lambda x: x * spoiler.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, state
        )

    def reduce(self, function: Callable[[Chunk], Tree], merge: Callable[[Tree, Tree], Tree]) -> Tree:
        form = self.forms[0]
        zeros = blank(lambda: function(Chunk(*form.filled([jnp.zeros(x.shape, x.dtype) for x in form.shapes]))))
        return self.fold(lambda total, chunk: merge(total, function(chunk)), zeros)


@contextlib.contextmanager
def feeding(
    read: Callable[[], Iterator[Chunk]], forms: tuple[Form, ...], totals: Totals, count: int
) -> Iterator[Stream]:
    """A `Stream` of the chunks that `read` gives. Every computation on it must have finished by the end."""
    ticket, source = next(_TICKETS), _Source(read, forms)
    _SOURCES[ticket] = source
    try:
        yield Stream(np.int32(ticket), totals, forms, 2 ** (count.bit_length() - 1))
    finally:
        del _SOURCES[ticket]
    if source.error is not None:
        raise source.error
