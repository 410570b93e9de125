"""Trace the library's own functions once, however often they are called."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from likelihax.support.execution.control import is_on_host
from likelihax.support.trees import Tree, arrays_of, is_array, trace


def _is_foreign(value: Any) -> bool:
    plain = value is None or type(value) in (tuple, list, dict) or is_array(value)
    return not plain and not type(value).__module__.startswith("likelihax.")


def has_user_code(tree: Tree) -> bool:
    return any(map(_is_foreign, jax.tree.leaves(tree, is_leaf=_is_foreign)))


class Signature(NamedTuple):
    """A tree with the shapes and dtypes of its arrays in their place, as a key."""

    structure: Any
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, tree: Tree) -> "Signature":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) if is_array(x) else x for x in leaves))

    @property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return list(filter(is_array, self.leaves))

    def filled(self, arrays: list[Any]) -> Tree:
        supply = iter(arrays)
        return jax.tree.unflatten(self.structure, [next(supply) if is_array(leaf) else leaf for leaf in self.leaves])


def _method(name: str) -> Callable[[tuple[Any, ...]], Any]:
    return lambda given: getattr(given[0], name)(*given[1:])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _remembered_call(method: str, signature: Signature, arrays: list[Any]) -> Any:
    return _method(method)(signature.filled(arrays))


def call(owner: Any, method: str, *arguments: Tree) -> Any:
    """`owner.method(*arguments)`. A user's code is traced anew, since it may read a global that has changed."""
    given = owner, *arguments
    if is_on_host() or has_user_code(owner):
        return _method(method)(given)
    return _remembered_call(method, Signature.of(given), arrays_of(given))


@functools.lru_cache(maxsize=256)
def _remembered_shapes(method: str, signature: Signature, x64: bool) -> Tree:
    """`x64` is part of the key, since the dtypes depend on it."""
    return trace(_method(method), signature.filled(signature.shapes))[1]


def shapes_of_call(owner: Any, method: str, *arguments: Tree) -> Tree:
    """The shapes of what `call` returns."""
    given = owner, *arguments
    if has_user_code(given):
        return trace(_method(method), given)[1]
    return _remembered_shapes(method, Signature.of(given), jax.enable_x64.value)
