"""Pytree helpers: frozen dataclasses as nodes, and trees that mix arrays with other leaves."""

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

Tree: TypeAlias = Any
T = TypeVar("T")
_ARRAYS = (np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Array)


def static(*, default: Any = dataclasses.MISSING, init: bool = True) -> Any:
    """A field of a `node` that is part of its structure, so that a new value compiles anew."""
    return dataclasses.field(default=default, init=init, metadata={"static": True})


def _getter(names: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    """A function from an object to the tuple of these attributes. `attrgetter` is quickest, but needs two or more."""
    return operator.attrgetter(*names) if len(names) > 1 else lambda owner: tuple([getattr(owner, x) for x in names])


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def node(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree node.

    JAX rebuilds nodes around tracers, cotangents and placeholders, so rebuilding skips `__post_init__`.
    """
    cls = dataclasses.dataclass(frozen=True, repr=not hasattr(cls, "_repr_html_"))(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    static_names = [field.name for field in fields if field.metadata.get("static")]
    child_names = [field.name for field in fields if field.name not in static_names]

    names, children_of, structure_of = static_names + child_names, _getter(child_names), _getter(static_names)

    def flatten(self: T) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return children_of(self), structure_of(self)

    def flatten_with_keys(self: T) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, structure = flatten(self)
        return list(zip(map(jax.tree_util.GetAttrKey, child_names), children, strict=True)), structure

    def unflatten(structure: Any, children: Iterable[Any]) -> T:
        self = object.__new__(cls)
        vars(self).update(zip(names, (*structure, *children), strict=True))
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def replaced(instance: T, **changes: Any) -> T:
    """A copy with these changes. Unlike `dataclasses.replace` it skips `__post_init__`, which refuses placeholders."""
    changed = object.__new__(type(instance))
    vars(changed).update(vars(instance), **changes)
    return changed


def callable_tree(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function as a pytree with no leaf of its own, so that a model that holds it can pass through `jit`."""
    return jax.tree_util.Partial(function) if jax.tree_util.all_leaves([function]) else function


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def map_arrays(function: Callable[[Any], Any], tree: T) -> T:
    """`jax.tree.map` that leaves static leaves as they are."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [function(leaf) if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves])


def arrays_of(tree: Tree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, _ARRAYS)]


def split_arrays(tree: T) -> tuple[list[Any], Callable[[list[Any]], T]]:
    """The arrays of a tree, and a function that rebuilds it around others. That function keeps no array alive."""
    leaves, structure = jax.tree.flatten(tree)
    statics = [None if is_array(leaf) else leaf for leaf in leaves]

    def rebuild(arrays: list[Any]) -> T:
        supply = iter(arrays)
        return jax.tree.unflatten(structure, [next(supply) if leaf is None else leaf for leaf in statics])

    return [leaf for leaf in leaves if is_array(leaf)], rebuild


def shapes_of(tree: T) -> T:
    """The tree with shapes and dtypes in place of its arrays, and nothing of how they are sharded."""
    return map_arrays(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def trace(function: Callable[[T], Any], tree: T) -> tuple[Any, Any]:
    """The jaxpr and output shapes of `function(tree)`, traced afresh so that edited globals are seen."""
    arrays, rebuild = split_arrays(shapes_of(tree))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(lambda arrays: function(rebuild(arrays)), return_shape=True)(arrays)


@jax.custom_batching.custom_vmap
def in_any_member(flag: Any) -> Any:
    """The flag; under `vmap`, whether any member has it. A `lax.cond` on that stays a real branch."""
    return flag


@in_any_member.def_vmap
def _over_the_batch(size: int, batched: Any, flags: Any) -> tuple[Any, bool]:
    return in_any_member(jnp.any(flags)), False


def blank(function: Callable[[], T]) -> T:
    """Zeros in the shape of what `function` returns: the first state of a loop that computes it."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(function))
