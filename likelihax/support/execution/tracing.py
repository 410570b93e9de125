"""Trace the library's own functions once, however often they are called."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from likelihax.support.execution.control import is_on_host
from likelihax.support.trees import Tree, arrays_of, is_array


def _is_foreign(value: Any) -> bool:
    plain = value is None or type(value) in (tuple, list, dict) or is_array(value)
    return not plain and not type(value).__module__.startswith("likelihax.")


def has_user_code(tree: Tree) -> bool:
    """Whether the tree holds anything but arrays, plain containers and likelihax's own objects."""
    return any(map(_is_foreign, jax.tree.leaves(tree, is_leaf=_is_foreign)))


class _Shape(NamedTuple):
    """A shape and a dtype, made and compared ten times as fast as a `jax.ShapeDtypeStruct`."""

    shape: tuple[int, ...]
    dtype: Any


class Signature(NamedTuple):
    """A tree with the shapes and dtypes of its arrays in their place, as a key."""

    structure: Any
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, tree: Tree) -> "Signature":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple([_Shape(x.shape, x.dtype) if is_array(x) else x for x in leaves]))

    def filled(self, array_for: Callable[..., Any] = jax.ShapeDtypeStruct) -> Tree:
        """The tree, with `array_for(shape, dtype)` in the place of each array."""
        return self.structure.unflatten([array_for(*x) if type(x) is _Shape else x for x in self.leaves])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _remembered_call(method: str, signature: Signature, arrays: list[Any]) -> Any:
    supply = iter(arrays)
    owner, *arguments = signature.filled(lambda *_: next(supply))
    return getattr(owner, method)(*arguments)


def call(owner: Any, method: str, *arguments: Tree) -> Any:
    """`owner.method(*arguments)`. A user's code is traced anew, since it may read a global that has changed."""
    if is_on_host() or has_user_code(owner):
        return getattr(owner, method)(*arguments)
    return _remembered_call(method, Signature.of((owner, *arguments)), arrays_of((owner, *arguments)))
