"""Stop a batch's search once few members are left in it, so that the host can gather those and resume them together.

Under `vmap` a loop runs until its slowest member is done. The function is otherwise traced as it always is.
"""

import contextvars
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from likelihax.support.trees import Tree, is_key, shapes_of


class Bookmark(NamedTuple):
    """Where one member's search stands."""

    is_paused: Any
    state: Tree


class FoundSearch(Exception):
    """Ends a trace that was made only to learn the shapes of a `Bookmark`. They are its argument."""


@jax.custom_batching.custom_vmap
def _count_members(flags: Any) -> Any:
    return jnp.sum(flags, dtype=jnp.int32)


@_count_members.def_vmap
def _over_the_batch(size: int, batched: Any, flags: Any) -> tuple[Any, bool]:
    return _count_members(flags), False


class Pause:
    """Takes over the loops of one trace, but not those inside them."""

    def __init__(self, trace: Any, given: Bookmark | None, fewest: Any) -> None:
        """The search resumes from `given` if that is paused, and goes on while more than `fewest` members are in it."""
        self.trace, self._given, self._fewest = trace, given, fewest
        self.reached: Bookmark | None = None

    def loop(self, unfinished: Callable[[Any], Any], advance: Callable[[Any], Any], state: Any, is_search: bool) -> Any:
        """The loop's last state. A search stops early, and records in `reached` where it stands."""
        if (reached := self.reached) is not None:  # What follows the search is thrown away for a paused member.
            return jax.lax.while_loop(lambda current: unfinished(current) & ~reached.is_paused, advance, state)
        if not is_search or any(map(is_key, jax.tree.leaves(state))):  # NumPy cannot hold a key.
            return jax.lax.while_loop(unfinished, advance, state)
        if (given := self._given) is None:
            raise FoundSearch(shapes_of(Bookmark(jnp.zeros((), bool), state)))

        def goes_on(current: Any) -> Any:
            return (flag := unfinished(current)) & (_count_members(flag) > self._fewest)

        state = jax.tree.map(lambda saved, fresh: jnp.where(given.is_paused, saved, fresh), given.state, state)
        state = jax.lax.while_loop(goes_on, advance, state)
        self.reached = Bookmark(unfinished(state), state)
        return state


PAUSE: contextvars.ContextVar[Pause | None] = contextvars.ContextVar("pause", default=None)
