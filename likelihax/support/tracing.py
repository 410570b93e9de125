"""Trace the library's own functions once, however often one program calls them."""

import functools
from typing import Any

import jax

from likelihax.support.trees import Tree, is_array


def _is_foreign(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    plain = value is None or type(value) in (tuple, list, dict) or is_array(value)
    return not plain and package != "likelihax"


def has_user_code(tree: Tree) -> bool:
    return any(map(_is_foreign, jax.tree.leaves(tree, is_leaf=_is_foreign)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _remembered(method: str, structure: Any, statics: tuple[Any, ...], arrays: list[Any]) -> Any:
    supply = iter(arrays)
    owner, *arguments = jax.tree.unflatten(structure, [next(supply) if leaf is None else leaf for leaf in statics])
    return getattr(owner, method)(*arguments)


def call(owner: Any, method: str, *arguments: Tree) -> Any:
    """`owner.method(*arguments)`. A user's code is traced anew, since it may read a global that has changed."""
    if has_user_code(owner):
        return getattr(owner, method)(*arguments)
    leaves, structure = jax.tree.flatten((owner, *arguments))
    statics = tuple(None if is_array(leaf) else leaf for leaf in leaves)
    return _remembered(method, structure, statics, [leaf for leaf in leaves if is_array(leaf)])
