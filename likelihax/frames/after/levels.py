"""The fitted effects of the levels of random terms and absorbed factors, and how a frame's rows find theirs."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from likelihax.frames.design.absorbed import INFINITE, factors_of
from likelihax.frames.design.design import Design
from likelihax.frames.record import FitRecord, Modes, once_for_each
from likelihax.linalg import crossed
from likelihax.linalg.blocks import Codes
from likelihax.models.regression.data import parts
from likelihax.support.execution.control import on_host
from likelihax.support.inputs.arrays import rows_of
from likelihax.support.inputs.frames import Frame, numbered, recoded, require_finite

_NO_DRIFT = 1e-6  # A row's effect is determined if a null vector of the levels moves it by less.


class FrameRows(Protocol):
    """Rows of a frame whose levels are to be found, as `Cases` holds them."""

    @property
    def frame(self) -> Frame: ...
    @property
    def positions(self) -> np.ndarray: ...
    @property
    def members(self) -> np.ndarray: ...
    @property
    def are_new(self) -> bool: ...


def of_member(modes: list[Modes], member: int) -> list[Modes]:
    """One group's part of each table, as that of a single fit."""
    tables = [rows_of(table, table.cells[:, 0] == member) for table in modes]
    return [table._replace(cells=table.cells * (np.arange(table.cells.shape[1]) > 0)) for table in tables]


def each_fit(fitted: FitRecord, caller: str) -> Iterator[tuple[np.ndarray, Any, Any]]:
    """For each group of `by`, or for the one fit: the positions of its rows, its estimates and those rows."""
    kept, layout = fitted._kept(caller), fitted.result._labels.layout
    thetas = np.asarray(fitted.result._flat(fitted.result._params), float).reshape(fitted.result.status.size, -1)
    order = np.split(np.argsort(kept.members, kind="stable"), np.cumsum(np.bincount(kept.members)))
    for theta, positions in zip(thetas, order, strict=False):
        yield positions, layout.unravel(theta), kept.rows if len(thetas) == 1 else kept.rows.take(positions)


@once_for_each
def absorbed_modes(fitted: FitRecord) -> list[Modes]:
    """The effects of each absorbed factor's levels: one of the many sets that give the fitted predictors."""
    if fitted._saved_modes:
        return fitted._saved_modes
    kept, model, aside = fitted._kept("This"), fitted.model, fitted._aside
    added, cells = np.empty(len(kept.members)), [np.column_stack([kept.members, codes]) for codes in kept.rows.absorbed]
    for positions, params, rows in each_fit(fitted, "This"):
        data, _ = model.convert((*rows.data, factors_of(rows, np.zeros_like(positions), ranks=0)))
        added[positions] = model.added(params, data)
    cells = cells if aside is None else list(map(np.vstack, zip(cells, aside.cells, strict=True)))
    levels = list(map(numbered, cells))
    order = np.argsort([-level.max() for level in levels], kind="stable")
    factors = [Codes(levels[number][: len(added)], int(levels[number].max()) + 1) for number in order]
    with on_host(float):  # A group that failed must not spoil the others.
        effects = crossed.Crossed(factors, np.ones_like(added)).effects_of(np.where(np.isfinite(added), added, 0))
    ends, tables = np.cumsum([factor.width for factor in factors]), {}
    by_factor = np.split(np.vstack([effects, crossed.null_vectors(factors, 1)]), ends, axis=1)
    for number, (estimate, null) in zip(order, by_factor, strict=False):
        of_fitted, of_aside = np.split(levels[number], [len(added)])
        estimate[of_fitted[~np.isfinite(added)]] = np.nan
        estimate[of_aside] += 0 if aside is None else aside.limits[number]
        firsts = np.unique(levels[number], return_index=True)[1]
        tables[number] = Modes(cells[number][firsts], estimate[:, None], None, null)
    return [tables[number] for number in range(len(cells))]


def cells_of(keys: tuple[str, ...], cases: FrameRows, levels: list[tuple[Any, ...]] | None, remedy: str) -> np.ndarray:
    """(n, 1 + keys): each row's fit, and its codes in the columns `keys`.

    The codes are by the fit's `levels`, with −1 for a new one; or if those are None, by the frame's own.
    """
    columns = {name: cases.frame.categories(name) for name in keys}
    if cases.are_new:
        require_finite(columns, f"Give each row its level, or {remedy}.")
    codes = [column.values for column in columns.values()]
    for number, (column, known) in enumerate(zip(columns.values(), levels or (), strict=False)):
        places = {level: code for code, level in enumerate(known)}
        codes[number] = recoded(column, (places.get(level, -1) for level in column.levels or ()))
    return np.column_stack([cases.members, *(part[cases.positions] for part in codes)]).astype(np.int64)


def modes_at(fitted: FitRecord, tables: list[Modes], cases: FrameRows, remedy: str) -> Iterator[Modes]:
    """For each term or factor, the table's entry for each row. A level that the fit lacks is an error."""
    for (name, keys), modes in zip(fitted._design.groupings, tables, strict=True):
        cells = cells_of(keys, cases, fitted._design.levels_of(keys), remedy)
        known, wanted = np.split(numbered(np.vstack([modes.cells, cells]) + 1), [len(modes.cells)])
        places = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
        if (unseen := cases.positions[known[places] != wanted]).size:
            level = ":".join(str(cases.frame.series(key)[int(unseen[0])]) for key in keys)
            raise ValueError(
                f"The fit never saw the level {level!r} of {name}, at row {unseen[0]}, so it has no effect for it. "
                f"Drop those rows, or {remedy}."
            )
        yield rows_of(modes, places)


def absorbed_at(fitted: FitRecord, cases: FrameRows) -> tuple[np.ndarray, np.ndarray]:
    """The sum of each row's absorbed effects, and a mask of those that the fitted rows do not determine."""
    tables = list(modes_at(fitted, absorbed_modes(fitted), cases, "fit again with them"))
    total, drift = sum(table.estimate[:, 0] for table in tables), sum(table.null for table in tables)
    return total, (np.abs(drift) > _NO_DRIFT) & (np.abs(total) < INFINITE)  # type: ignore[return-value]


def with_offsets(design: Design, inputs: tuple[Any, ...], added: Mapping[str | None, Any]) -> tuple[Any, ...]:
    """The inputs with `added` in their offsets. Its keys are the `parameter` of each predictor."""
    x, *given = inputs
    if design.predictors[0].parameter is None and not (given and isinstance(given[0], Mapping)):
        return x, sum(given, added[None])
    offsets, first = parts(design.model._base_family, (x, None, *given))[2], next(iter(design.model._links))
    return x, offsets | {name or first: offsets.get(name or first, 0) + values for name, values in added.items()}
