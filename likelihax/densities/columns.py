"""A table whose columns are of different kinds."""

import functools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from likelihax.densities.base import Density, Natural
from likelihax.densities.families import as_density
from likelihax.densities.groups import Groups
from likelihax.densities.multinomial import Multinomial
from likelihax.engine.parameters.constraints import Constraint
from likelihax.engine.parameters.layout import join_path
from likelihax.engine.protocol import AxisLabels, ColumnNames
from likelihax.support.execution.control import is_on_host, xp
from likelihax.support.inputs.arrays import is_frame
from likelihax.support.trees import Tree, node, replaced, static


@node
class Columns(Density):
    """Independent parts, each a density over some of the columns: log p(x) = Σ log densityₚ(x[columnsₚ]).

    The parameters are a tuple with those of each part, so a path looks like `"density[0].mean"`.

    Args:
        parts: A list of pairs `(columns, density)`. Columns are positions, or the names in a data frame, and each
            belongs to exactly one part.
        missing: Whether NaN marks a missing value, in every part.

    >>> density = lhx.Columns([([0], lhx.Gaussian()), ([1], lhx.Bernoulli())])
    >>> real, binary = lhx.fit(density, None, [[0, 1], [2, 1], [4, 0], [6, 1]]).params
    >>> real.mean.tolist(), binary.prob.tolist()
    ([3.0], [0.75])
    """

    parts: Any
    positions: tuple[tuple[int, ...], ...] = static(default=(), init=False)
    names: tuple[str, ...] | None = static(default=None, init=False)

    def __post_init__(self) -> None:
        if not self.parts or not all(isinstance(part, tuple | list) and len(part) == 2 for part in self.parts):
            raise ValueError("Columns takes a list of pairs, as in [([0, 1], lhx.Gaussian()), ([2], lhx.Bernoulli())].")
        listed = [_as_list(columns) for columns, _ in self.parts]
        all_columns = [column for columns in listed for column in columns]
        if repeated := [column for column in all_columns if all_columns.count(column) > 1]:
            raise ValueError(f"Column {repeated[0]!r} is in two parts of Columns. Give each column one density.")
        named = all(isinstance(column, str) for column in all_columns)
        if not named and (absent := set(range(len(all_columns))) - set(all_columns)):
            raise ValueError(
                f"No part of Columns has column {min(absent)}. List every position from 0, or use names alone; "
                "to leave a column out, drop it from the data."
            )
        densities = [as_density(density, "Columns") for _, density in self.parts]
        vars(self).update(
            parts=tuple(density.allowing_missing() if self.missing else density for density in densities),
            positions=tuple(tuple(all_columns.index(c) if named else int(c) for c in columns) for columns in listed),
            names=tuple(all_columns) if named else None,
        )

    def _each(self, *per_part: Any) -> Iterator[tuple[Any, ...]]:
        """Each part, beside its entry in each of the arguments."""
        return zip(self.parts, *per_part, strict=True)

    def _split(self, x: Any) -> list[Any]:
        """The columns of x that belong to each part."""
        if x.shape[-1] != self.n_columns(None):
            raise ValueError(
                f"The data have {x.shape[-1]} columns, but Columns lists {self.n_columns(None)}. Give each a density."
            )
        return [x[..., np.array(columns)] for columns in self.positions]

    def _join(self, blocks: list[Array]) -> Array:
        """The parts' columns side by side, in the order of the data."""
        return xp.hstack(blocks)[:, np.argsort(np.concatenate(self.positions))]

    def n_columns(self, params: Tree) -> int:
        """The number of columns that these parameters describe."""
        return sum(map(len, self.positions))

    def read(self, X: Any, name: str) -> tuple[Any, ColumnNames]:
        """A frame's columns are put in the order of the parts. What the engine passes is in that order already."""
        if self.names is None or isinstance(X, jax.Array) or is_on_host():
            return super().read(X, name)
        if not is_frame(X):
            raise ValueError(f"Columns was given names, so {name} must be a data frame. For an array, give positions.")
        if unmatched := sorted(set(X.columns) ^ set(self.names), key=str):
            raise ValueError(
                f"Column {unmatched[0]!r} is in only one of {name} and Columns. Give each column of {name} a density."
            )
        return super().read(X[list(self.names)], name)

    def allowing_missing(self) -> Self:
        """The same density, with NaN read as a missing value."""
        return replaced(self, missing=True, parts=tuple(part.allowing_missing() for part in self.parts))

    def sized(self, x: Any, used: Any, params: Tree) -> Self:
        given = params if isinstance(params, tuple) and len(params) == len(self.parts) else [None] * len(self.parts)
        parts = (part.sized(cells, used, part_params) for part, cells, part_params in self._each(self._split(x), given))
        return replaced(self, parts=tuple(parts))

    def check_values(self, x: Any, name: str, used: Any, columns: tuple[Any, ...] | None, params: Tree = None) -> None:
        given = [None] * len(self.parts) if params is None else params
        for part, cells, positions, part_params in self._each(self._split(x), self.positions, given):
            part.check_values(cells, name, used, tuple(columns[j] if columns else j for j in positions), part_params)

    def class_log_prob(self, params: Tree, x: Any) -> Array:
        return _sum(
            part.class_log_prob(part_params, cells) for part, part_params, cells in self._each(params, self._split(x))
        )

    def class_log_odds(self, params: Tree, x: Any) -> Array:
        return _sum(
            part.class_log_odds(part_params, cells) for part, part_params, cells in self._each(params, self._split(x))
        )

    def class_statistics(self, x: Any, groups: Groups) -> Tree:
        return tuple(part.class_statistics(cells, groups) for part, cells in self._each(self._split(x)))

    def class_sufficient(self, params: Tree, x: Array) -> Array:
        """The sufficient statistics of each row, with NaN for a value that is not allowed."""
        blocks = [
            part.class_sufficient(part_params, cells) for part, part_params, cells in self._each(params, self._split(x))
        ]
        return self._join(blocks) if self.is_linear else xp.hstack(blocks)

    def natural(self, params: Tree) -> Natural:
        coefs, intercepts = zip(*(part.natural(part_params) for part, part_params in self._each(params)), strict=True)
        return Natural(self._join(list(coefs)) if self.is_linear else xp.hstack(coefs), _sum(intercepts))

    def estimate(self, statistics: Tree) -> Tree:
        return tuple(part.estimate(part_statistics) for part, part_statistics in self._each(statistics))

    def start(self, statistics: Tree) -> Tree:
        return tuple(part.start(part_statistics) for part, part_statistics in self._each(statistics))

    def estimate_beside(self, statistics: Tree, reference: Tree) -> Tree:
        return tuple(part.estimate_beside(*args) for part, *args in self._each(statistics, reference))

    def start_apart(self, statistics: Tree) -> Tree:
        return tuple(part.start_apart(part_statistics) for part, part_statistics in self._each(statistics))

    def add_counts(self, statistics: Tree, counts: Tree) -> Tree:
        return tuple(part.add_counts(*args) for part, *args in self._each(statistics, counts))

    def log_total(self, params: Tree, statistics: Tree) -> Array:
        return _sum(part.log_total(*args) for part, *args in self._each(params, statistics))

    def shrinkage_penalty(self, params: Tree, statistics: Tree) -> Array:
        return _sum(part.shrinkage_penalty(*args) for part, *args in self._each(params, statistics))

    def faults(self, params: Tree, statistics: Tree) -> tuple[Tree, Tree]:
        return _unzipped(part.faults(*args) for part, *args in self._each(params, statistics))

    def log_total_change(self, params: Tree, statistics: Tree, direction: Tree) -> tuple[Tree, Tree]:
        return _unzipped(part.log_total_change(*args) for part, *args in self._each(params, statistics, direction))

    def shrinkage_change(self, params: Tree, statistics: Tree, direction: Tree) -> tuple[Tree, Tree]:
        return _unzipped(part.shrinkage_change(*args) for part, *args in self._each(params, statistics, direction))

    def draw(self, params: Tree, key: Array, labels: Array, **for_multinomial: Any) -> Array:
        return self._join(
            [
                part.draw(
                    part_params, key, labels, **(for_multinomial if isinstance(part, Multinomial | Columns) else {})
                )
                for part, part_params, key in self._each(params, jax.random.split(key, len(self.parts)))
            ]
        )

    def _draw_given(self, params: Tree, key: Array, labels: Array, x: Array) -> Array:
        per_part = self._each(params, jax.random.split(key, len(self.parts)), self._split(x))
        return self._join(
            [part._draw_given(part_params, key, labels, columns) for part, part_params, key, columns in per_part]
        )

    def add_class_axis(self, params: Tree) -> Tree:
        """One density's parameters with a leading axis for a single class."""
        return tuple(part.add_class_axis(part_params) for part, part_params in self._each(params))

    def drop_class_axis(self, params: Tree) -> Tree:
        """The parameters of a single class, without their leading axis."""
        return tuple(part.drop_class_axis(part_params) for part, part_params in self._each(params))

    def class_constraints(self, class_index: str) -> Mapping[str, Constraint]:
        return _by_path([part.class_constraints(class_index) for part in self.parts])

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        """For each parameter with an entry for each column, the labels of its last axes."""
        return _by_path(
            [part.column_labels(tuple(columns[j] for j in positions)) for part, positions in self._each(self.positions)]
        )

    @property
    def in_numpy(self) -> bool:  # type: ignore[override]
        """Whether a small fit can run in NumPy, without compiling."""
        return all(part.in_numpy for part in self.parts)

    @property
    def is_linear(self) -> bool:
        return all(part.is_linear for part in self.parts)

    @property
    def insufficient(self) -> str | None:
        return next((part.insufficient for part in self.parts if part.insufficient), None)

    @property
    def shrinkages(self) -> tuple[Any, ...]:
        return tuple(shrinkage for part in self.parts for shrinkage in part.shrinkages)

    @property
    def collapse_remedy(self) -> str:  # type: ignore[override]
        """The parts' advice for a fit whose spread has collapsed."""
        return " ".join(dict.fromkeys(part.collapse_remedy for part in self.parts if part.collapse_remedy))

    @property
    def zero_remedy(self) -> str:  # type: ignore[override]
        """The parts' advice for a probability or rate that is estimated as 0."""
        return " ".join(dict.fromkeys(part.zero_remedy for part in self.parts if part.zero_remedy))


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(xp.add, terms)


def _unzipped(pairs: Iterable[tuple[Tree, Tree]]) -> tuple[Tree, Tree]:
    firsts, seconds = zip(*pairs, strict=True)
    return firsts, seconds


def _as_list(columns: Any) -> list[Any]:
    """The columns of one part as a list, from one position or name, a slice, or an iterable."""
    if isinstance(columns, slice) and columns.stop is not None:
        columns = range(columns.start or 0, columns.stop, columns.step or 1)
    listed = [columns] if isinstance(columns, str | numbers.Number | slice) else list(columns)
    if not listed or not all(isinstance(c, str | numbers.Integral) and not isinstance(c, bool) for c in listed):
        raise ValueError(f"The columns of a part must be positions or names, such as [0, 2]; got {columns!r}.")
    return listed


def _by_path(per_part: list[Mapping[str, Any]]) -> dict[str, Any]:
    """The parts' mappings as one, with each part's number in front of its paths."""
    return {
        join_path(f"[{number}]", path): value
        for number, entries in enumerate(per_part)
        for path, value in entries.items()
    }
