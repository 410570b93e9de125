"""The parameter tree as one flat vector: its names, and the entries that a path such as "coef[age]" selects."""

import dataclasses
import difflib
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.engine.parameters.constraints import Constraint
from likelihax.support.execution.control import xp
from likelihax.support.trees import Tree, arrays_of, is_array

ROOT = "params"


class Leaf(NamedTuple):
    """One array of the parameters, and where it starts in the flat vector."""

    path: str
    shape: tuple[int, ...]
    offset: int
    labels: tuple[tuple[str, ...] | None, ...]  # for each axis

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def positions(self) -> np.ndarray:
        return self.offset + np.arange(self.size).reshape(self.shape)


def path_of(keys: Sequence[Any], root: str = ROOT) -> str:
    """The path of a pytree's keys, as in 'mix.mean' or 'layers[0]'. One that starts with no name begins with `root`."""
    names = [getattr(key, "name", getattr(key, "key", getattr(key, "idx", None))) for key in keys]
    path = "".join(f".{name}" if isinstance(name, str) else f"[{name}]" for name in names)
    return path[1:] if path.startswith(".") else root + path


def join_path(parent: str, child: str) -> str:
    return parent + child if child.startswith("[") else f"{parent}.{child}"


def is_under(path: str, prefix: str) -> bool:
    """Whether `path` is `prefix` itself, or a field or an entry of it."""
    return path == prefix or path.startswith((prefix + ".", prefix + "["))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Everything about the parameters but their values."""

    structure: Any
    statics: tuple[Any, ...] = dataclasses.field(hash=False)  # the leaves that are not numbers; None for the others
    leaves: tuple[Leaf, ...]
    constraints: tuple[tuple[str, Constraint], ...] = ()  # a later one overrides an earlier one

    @classmethod
    def of(cls, params: Tree) -> "Layout":
        keyed, structure = jax.tree.flatten_with_path(params)
        leaves, statics, offset = [], [], 0
        for keys, value in keyed:
            statics.append(None if is_array(value) else value)
            if is_array(value):
                leaves.append(Leaf(path_of(keys), tuple(value.shape), offset, (None,) * value.ndim))
                offset += leaves[-1].size
        return cls(structure, tuple(statics), tuple(leaves))

    @functools.cached_property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    def ravel(self, params: Tree) -> Array:
        return xp.concatenate([xp.ravel(leaf) for leaf in arrays_of(params)])

    def ravel_each(self, stacked: Tree) -> Array:
        """(batch, p): the flat vector of each member, from leaves with a leading batch axis."""
        return xp.concatenate([leaf.reshape(len(leaf), -1) for leaf in arrays_of(stacked)], axis=1)

    def products_of(
        self, change: Callable[[Tree], tuple[Tree, Tree]], theta: Array
    ) -> Callable[[Array], tuple[Array, Array]]:
        """A function from rows of directions to the flat gradient, and the negated Hessian times each row.

        `change(direction)` returns the gradient and its derivative along that direction, as trees.
        """

        def products(directions: Array) -> tuple[Array, Array]:
            rows = directions if len(directions) else [xp.zeros_like(theta)]  # The gradient is needed even with none.
            gradients, changes = zip(*(change(self.unravel(row)) for row in rows), strict=True)
            return self.ravel(gradients[0]), -xp.stack(list(map(self.ravel, changes)))[: len(directions)]

        return products

    def split(self, flat: Any) -> tuple[Any, ...]:
        """The arrays of the leaves. Leading axes of `flat` are kept."""
        batch = flat.shape[:-1]
        return tuple([flat[..., span].reshape(batch + shape) for span, shape in self._spans])

    @functools.cached_property
    def _spans(self) -> list[tuple[slice, tuple[int, ...]]]:
        return [(slice(leaf.offset, leaf.offset + leaf.size), leaf.shape) for leaf in self.leaves]

    def assemble(self, arrays: Sequence[Any]) -> Tree:
        """The parameter tree with these arrays as its leaves."""
        supply = iter(arrays)
        return self.structure.unflatten([next(supply) if leaf is None else leaf for leaf in self.statics])

    def unravel(self, flat: Any) -> Tree:
        return self.assemble(self.split(flat))

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each flat entry, such as "coef[age]"."""
        names = []
        for leaf in self.leaves:
            axes = [labels or map(str, range(size)) for labels, size in zip(leaf.labels, leaf.shape, strict=True)]
            names += [f"{leaf.path}[{','.join(entry)}]" if entry else leaf.path for entry in itertools.product(*axes)]
        return tuple(names)

    def labelled(self, names: Mapping[str, Any]) -> "Layout":
        """The layout with labelled entries. Each path gets a list for its last axis, or a list or None for each."""
        leaves = {leaf.path: leaf for leaf in self.leaves}
        for path, given in names.items():
            leaf = leaves.get(path) or leaves.get(ROOT + path)
            if leaf is None:
                raise self._unknown(path, "names")
            labels = [] if isinstance(given, str) else list(given)
            per_axis = bool(labels) and all(axis is None or np.ndim(axis) == 1 for axis in labels)
            axes = labels if per_axis else [None] * (len(leaf.shape) - 1) + [labels]
            texts = tuple(None if axis is None else tuple(map(str, axis)) for axis in axes)
            if len(texts) != len(leaf.shape) or any(
                axis is not None and not len(axis) == len(set(axis)) == size
                for axis, size in zip(texts, leaf.shape, strict=True)
            ):
                raise ValueError(
                    f"names[{path!r}] does not match {leaf.path}, whose shape is {leaf.shape}. "
                    "Give a list with one distinct label for each entry of the last axis, or such a list for each axis."
                )
            leaves[leaf.path] = leaf._replace(labels=texts)
        return dataclasses.replace(self, leaves=tuple(leaves[leaf.path] for leaf in self.leaves))

    def anonymous(self, paths: Sequence[str]) -> "Layout":
        """The layout with only the labels that these paths or the constraints use, so that a new name won't compile."""
        all_paths = " ".join([*paths, *dict(self.constraints)])

        def mentioned(labels: tuple[str, ...] | None) -> tuple[str, ...] | None:
            kept = tuple(label if label in all_paths else "" for label in labels or ())
            return kept if any(kept) else None

        leaves = tuple(leaf._replace(labels=tuple(map(mentioned, leaf.labels))) for leaf in self.leaves)
        return dataclasses.replace(self, leaves=leaves)

    def select(self, path: str, argument: str) -> list[np.ndarray]:
        """The flat positions that `path` names, as one array for each leaf, in the shape of the selection."""
        if not isinstance(path, str):
            raise ValueError(f'{argument} takes paths such as "scale" or "coef[2]", but was given {path!r}.')
        for candidate in (path, ROOT + path):
            if whole := [leaf.positions for leaf in self.leaves if is_under(leaf.path, candidate)]:
                return whole
            for leaf in self.leaves:
                if candidate.startswith(leaf.path + "[") and candidate.endswith("]"):
                    index = _parse_index(leaf, candidate[len(leaf.path) + 1 : -1], f"{argument} names {path!r}")
                    return [np.asarray(leaf.positions[index])]
        if path in ("", ROOT):
            return [leaf.positions for leaf in self.leaves]
        return self._select_by_label(path, argument)

    def _select_by_label(self, label: str, argument: str) -> list[np.ndarray]:
        """The positions that a formula's name selects: "Days" for "coef[Days]", and "Intercept" for "intercept"."""
        found = [leaf for leaf in self.leaves if leaf.labels and label in (leaf.labels[-1] or ())]
        if label == "Intercept" and not found:
            found = [leaf for leaf in self.leaves if leaf.path in ("intercept", "mean.intercept")]
            if found:
                return [found[0].positions]
        if len(found) > 1:
            paths = " or ".join(f'"{leaf.path}[{label}]"' for leaf in found)
            raise ValueError(f"{argument} names {label!r}, which several parameters have. Say which: {paths}.")
        if not found:
            raise self._unknown(label, argument)
        return [np.asarray(found[0].positions[..., (found[0].labels[-1] or ()).index(label)])]

    def mask(self, paths: Sequence[str], argument: str) -> np.ndarray:
        """A mask of the flat entries that these paths select. An error blames the user's `argument`."""
        mask = np.zeros(self.size, bool)
        for path in paths:
            for positions in self.select(path, argument):
                mask[positions] = True
        return mask

    def _unknown(self, path: str, argument: str) -> ValueError:
        """The error for a path that selects nothing, with the nearest name that exists."""
        paths = [leaf.path for leaf in self.leaves]
        known = [*paths, *(label for leaf in self.leaves if leaf.labels for label in leaf.labels[-1] or ())]
        guess = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(str(path), known, 1))
        return ValueError(f"{argument} names {path!r}, but the parameters are {', '.join(paths)}.{guess}")


def _parse_index(leaf: Leaf, text: str, context: str) -> tuple[int | slice, ...]:
    """The index that the text between a path's brackets stands for: labels, integers and slices."""
    is_one_label = bool(leaf.shape) and text in (leaf.labels[0] or ())
    tokens = [text] if is_one_label else [token.strip() for token in text.replace("][", ",").split(",")]
    if len(tokens) > len(leaf.shape):
        raise ValueError(f"{context}, but {leaf.path} has shape {leaf.shape}.")
    index: list[int | slice] = []
    for token, labels, size in zip(tokens, leaf.labels, leaf.shape, strict=False):
        if labels and token in labels:
            index.append(labels.index(token))
        elif re.fullmatch(r"-?\d+", token) and -size <= int(token) < size:
            index.append(int(token))
        elif re.fullmatch(r"(-?\d+)?:(-?\d+)?", token):
            index.append(slice(*(int(end) if end else None for end in token.split(":"))))
        else:
            known = f"the labels {', '.join(labels)}" if labels else "no labels (give them with names=)"
            raise ValueError(
                f"{context}, but {leaf.path} has no entry {token!r}: that axis has length {size} and {known}."
            )
    return tuple(index)
