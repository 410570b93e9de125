"""The members of a batch: which arrays carry its axis, as `over` says, and how to take some members out."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from likelihax.engine.data.devices import is_remote
from likelihax.engine.hooks import Inputs
from likelihax.engine.parameters.layout import path_of
from likelihax.engine.parameters.penalties import STRENGTHS
from likelihax.support.inputs import grouped
from likelihax.support.inputs.sparse import is_sparse
from likelihax.support.trees import Tree, is_array, split_arrays

_ARGUMENTS = ("data", "params", "weights", "penalty")


@dataclasses.dataclass(frozen=True, eq=False)
class Batched:
    """Marks a leaf whose first axis runs over the members."""

    array: Any


def member_shapes(tree: Tree) -> Tree:
    """One member of the batch, with shapes in place of the batched arrays."""

    def shape(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct(leaf.array.shape[1:], leaf.array.dtype) if isinstance(leaf, Batched) else leaf

    return jax.tree.map(shape, tree)


def unmarked(tree: Tree) -> Tree:
    """The tree with plain arrays in place of its `Batched` marks."""
    return jax.tree.map(lambda leaf: leaf.array if isinstance(leaf, Batched) else leaf, tree)


def with_batch_axis(tree: Tree) -> Tree:
    """Every array with a leading axis, of length 1 where it is shared. Concrete ones come back as NumPy."""

    def lift(leaf: Any) -> Any:
        array = leaf.array if isinstance(leaf, Batched) else leaf
        if not is_array(array):
            return array
        array = array if isinstance(array, jax.core.Tracer) else np.asarray(array)
        return array if isinstance(leaf, Batched) else array[None]

    return jax.tree.map(lift, tree)


def is_batched(tree: Tree) -> bool:
    return any(isinstance(leaf, Batched) for leaf in jax.tree.leaves(tree))


def axes_of(tree: Tree) -> tuple[bool, ...]:
    """For each array, whether it has the batch axis."""
    return tuple(isinstance(leaf, Batched) for leaf in jax.tree.leaves(tree) if is_array(unmarked(leaf)))


def batch_size_of(tree: Tree) -> int:
    return next((len(leaf.array) for leaf in jax.tree.leaves(tree) if isinstance(leaf, Batched)), 1)


def take(tree: Tree, positions: Any) -> Tree:
    """One member of a concrete batch, or a batch of those at an array of positions. A GPU's arrays stay there."""
    if np.ndim(positions) and np.all(np.diff(positions) == 1):
        positions = slice(positions[0], positions[-1] + 1)  # which copies nothing

    def taken(leaf: Batched) -> Any:
        part = (leaf.array if is_remote(leaf.array) else np.asarray(leaf.array))[positions]
        return Batched(part) if part.ndim == leaf.array.ndim else part

    return jax.tree.map(lambda leaf: taken(leaf) if isinstance(leaf, Batched) else leaf, tree)


def put(whole: Tree, positions: np.ndarray, part: Tree) -> None:
    """Overwrite these members of a batch in NumPy."""
    for leaf, new in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
        leaf[positions] = new


def split(tree: Tree, axes: tuple[bool, ...]) -> tuple[list[Any], Callable[[list[Any]], Tree]]:
    """The arrays with a batch axis, and a function from one member's slices of them to its tree."""
    arrays, rebuild = split_arrays(tree)

    def member(slices: list[Any]) -> Tree:
        supply = iter(slices)
        return rebuild([next(supply) if batched else array for array, batched in zip(arrays, axes, strict=True)])

    return [array for array, batched in zip(arrays, axes, strict=True) if batched], member


def _words(path: str) -> list[str]:
    """The fields and indices in a path: ["data", "1"] for "data[1]"."""
    return re.findall(r"[^.\[\]'\"]+", path)


def mark(arguments: dict[str, Tree], over: str | Sequence[str]) -> dict[str, Tree]:
    """The arguments, with each leaf that `over` names wrapped in `Batched`. The model counts as part of the penalty."""
    paths = [over] if isinstance(over, str) else list(over) if isinstance(over, list | tuple) else []
    if not paths or any(not isinstance(path, str) or (_words(path) or [""])[0] not in _ARGUMENTS for path in paths):
        raise ValueError(
            f'over must be "data", a path such as "data[1]", "params", "weights", "penalty", '
            f"or a tuple of these; got {over!r}."
        )
    lengths: dict[str, int] = {}
    matched: set[str] = set()

    def covers(path: str, words: list[str], leaf: Any) -> bool:
        if words[0] in ("penalty", "model"):
            has_strengths = words[0] == "penalty" or Inputs.of(arguments["model"]).declared
            return path == "penalty" and has_strengths and words[-1] in (*STRENGTHS, "strengths") and leaf.ndim > 0
        return words[: len(_words(path))] == _words(path) or (path, words[0]) == ("data", "weights")

    def visit(keys: Any, leaf: Any) -> Any:
        name = path_of(keys)
        words = [word for word in _words(name) if word != grouped.ROWS]
        covering = [path for path in paths if (is_array(leaf) or is_sparse(leaf)) and covers(path, words, leaf)]
        if not covering or (words[-1] in grouped.OF_GROUPS and leaf.ndim == 1):
            return leaf
        if is_sparse(leaf):
            raise ValueError(
                f"{name} is a sparse matrix, which has no batch axis. "
                'Share it between the fits, with over="data[1]", "weights" or "penalty".'
            )
        if leaf.ndim < (2 if name == "weights" else 1):
            raise ValueError(
                f"over={over!r} needs a batch axis on {name}, whose shape is {leaf.shape}. "
                'Give it one, or name only the leaves that have one, as in over="data[1]".'
            )
        matched.update(covering)
        lengths[name] = len(leaf)
        return Batched(leaf)

    marked = jax.tree.map_with_path(visit, arguments, is_leaf=is_sparse)
    if missed := [path for path in paths if path not in matched]:
        hint = " Give an array of strengths, as in lhx.ridge(jnp.array([0.1, 1.0]))." if "penalty" in missed else ""
        raise ValueError(f"over names {missed[0]!r}, but no array was given there.{hint}")
    if len(set(lengths.values())) > 1:
        sizes = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(
            f"The arrays under over={over!r} must have one entry for each fit along their first axis, but {sizes}. "
            'To share an array, name only the others, as in over="data[1]"; for a list of data sets, use lhx.pad.'
        )
    if 0 in lengths.values():
        raise ValueError("The batch is empty. Pass at least one fit.")
    return marked
