"""Where the arrays of a fit live: on which kind of device, and spread over which mesh."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from likelihax.support.execution import platforms
from likelihax.support.trees import Tree, is_traced


def device_of(tree: Tree) -> Any:
    """A device that one of the arrays was put on, or None if JAX may choose."""
    placed = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and not is_traced(x) and x.committed)
    return next((device for leaf in placed for device in leaf.sharding.addressable_devices), None)


def on_device(device: Any) -> AbstractContextManager[Any]:
    """Inside it, whatever is not placed yet goes to this device, unless that is None."""
    return jax.default_device(device or jax.default_device.value)


def platform_of(tree: Tree) -> str:
    """The kind of device, such as "cpu", that a computation on these arrays would run on."""
    return platforms.name_of(device_of(tree) or platforms.current_device())


def mesh_of(tree: Tree) -> AbstractMesh | None:
    """The mesh of the first array that lies on several devices. Inside the caller's `shard_map`, none does."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array):
            mesh = jax.typeof(leaf).sharding.mesh
            if mesh.size > 1 and not mesh.manual_axes:
                return mesh
    return None


def on_mesh(function: Callable[[list[Any]], Tree], arrays: list[Any]) -> Tree:
    """`function(arrays)`, partitioned by the compiler if the arrays are sharded, with its results on every device."""
    mesh = mesh_of(arrays)
    if mesh is None:
        return function(arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            return jax.sharding.auto_axes(function, out_sharding=PartitionSpec())(arrays)
        return jax.lax.with_sharding_constraint(function(arrays), PartitionSpec())


def is_remote(tree: Tree) -> bool:
    """Whether reading a concrete array on the host would move it: from a GPU, or from the shards of several devices."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return not is_traced(arrays) and any(
        not array.is_fully_replicated or {*map(platforms.name_of, array.devices())} != {"cpu"} for array in arrays
    )


def is_local(tree: Tree) -> bool:
    """Whether this process can read every one of these concrete arrays."""
    return all(
        x.is_fully_addressable or x.is_fully_replicated for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)
    )


def by_device(function: Callable[[list[Any]], Tree], arrays: list[Any], split: Sequence[bool]) -> Tree:
    """`function(arrays)`, with each device of the mesh on its own share of the first axis of the `split` arrays."""
    mesh, count = jax.sharding.get_abstract_mesh(), len(arrays[split.index(True)])
    names: tuple[str, ...] = ()
    for name in mesh.auto_axes:
        if count % (share := mesh.shape[name]) == 0:
            names, count = (*names, name), count // share
    if not names:
        return function(arrays)
    specs = [PartitionSpec(names) if is_split else PartitionSpec() for is_split in split]
    # With `check_vma`, the gradient at a start that all devices share would be summed over them.
    return jax.shard_map(function, in_specs=(specs,), out_specs=PartitionSpec(names), check_vma=False)(arrays)
