"""Which rows a term reads, found by trying it on parts of the frame."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from likelihax.frames.factors.columns import rows_of
from likelihax.frames.factors.values import Values
from likelihax.support.extras import optional

OWN_ROW, NEIGHBOURS, ALL_ROWS = "own row", "neighbours", "all rows"
_MOST_ROWS = 2000  # in a part that need only show that the other rows matter
_TOLERANCE = 1e-6  # A user's function may work in float32.

Evaluate = Callable[[Mapping[str, Any], int], Values]


def find_reach(evaluate: Evaluate, columns: Mapping[str, Any], whole: Values) -> str:
    """A lag or a moving window reads NEIGHBOURS: it depends on the order, and on no row that is far away."""
    n_rows = len(whole.table)
    every = np.arange(n_rows)

    def on(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have their values still, and those that have none."""
        try:
            part = evaluate(rows_of(columns, rows), len(rows))
        except Exception:  # Code may fail on one row for reasons of shape alone.
            return np.full(len(rows), len(rows) == 1), np.zeros(len(rows), bool)
        return whole.take(rows).equals(part, _TOLERANCE), part.gaps

    halves = [order[: min(n_rows // 2, _MOST_ROWS)] for order in (every, every[::-1]) if n_rows > 3]
    alone = [np.array([row]) for row in sorted({0, n_rows - 1, *_telling_rows(columns)})]
    if all(on(rows)[0].all() for rows in (*alone, *halves)) and _ignores_a_stranger(evaluate, columns, whole):
        return OWN_ROW
    if on(np.random.default_rng(0).permutation(n_rows))[0].all() and on(every[::-1])[0].all():
        return ALL_ROWS
    for cut in {cut for cut in (1, 2, n_rows // 3, n_rows // 2) if 0 < cut < n_rows - 1}:
        for rows, inward in ((every[cut:], 1), (every[:-cut], -1)):
            if not np.logical_or(*on(rows))[::inward][len(rows) // 2 :].all():
                return ALL_ROWS
    return NEIGHBOURS


def reads_beyond(evaluate: Evaluate, columns: Mapping[str, Any], whole: Values, rows: np.ndarray) -> bool:
    """Whether these rows, by themselves, get other values."""
    with contextlib.suppress(Exception):
        return not whole.take(rows).equals(evaluate(rows_of(columns, rows), len(rows)), _TOLERANCE).all()
    return True


def _telling_rows(columns: Mapping[str, Any]) -> Iterator[int]:
    """Where a clip, a rank or a filled gap would show."""
    for series in columns.values():
        gaps = series.isna().to_numpy()
        yield int(np.argmax(gaps))
        if series.dtype.kind in "biufmM" and not gaps.all():
            yield from (int(series.argmin()), int(series.argmax()))


def _ignores_a_stranger(evaluate: Evaluate, columns: Mapping[str, Any], whole: Values) -> bool:
    """One row, or rows that are all alike, cannot show what they read. So a different one joins the first."""
    if any(own.count() > 1 and own.min() < own.max() for own in columns.values() if own.dtype.kind in "iuf"):
        return True
    pair = rows_of(columns, [0, 0])
    for name, series in pair.items():
        if series.dtype.kind in "iuf":
            pair[name] = series + optional("pandas").Series([0, 1], dtype=series.dtype)
    with contextlib.suppress(Exception):  # The stranger may be no value that the code allows.
        return bool(whole.take([0]).equals(evaluate(pair, 2).take([0]), _TOLERANCE)[0])
    return True
