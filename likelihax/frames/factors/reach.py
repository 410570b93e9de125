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
    """OWN_ROW, NEIGHBOURS or ALL_ROWS, for a term whose values on all the rows are `whole`.

    A term reads its OWN_ROW if any part of the frame gives the same values. A lag or a moving window reads NEIGHBOURS:
    it depends on the rows' order, but on no row that is far away. Anything else, such as a rank, reads ALL_ROWS.
    """
    n_rows = len(whole.table)
    all_rows = np.arange(n_rows)

    def try_on(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate these rows by themselves: masks of those that keep their values, and of those that have none."""
        try:
            part = evaluate(rows_of(columns, rows), len(rows))
        except Exception:  # Code may fail on one row for reasons of shape alone.
            return np.full(len(rows), len(rows) == 1), np.zeros(len(rows), bool)
        return whole.take(rows).equals(part, _TOLERANCE), part.gaps

    halves = [order[: min(n_rows // 2, _MOST_ROWS)] for order in (all_rows, all_rows[::-1]) if n_rows > 3]
    alone = [np.array([row]) for row in sorted({0, n_rows - 1, *_revealing_rows(columns)})]
    if all(try_on(rows)[0].all() for rows in (*alone, *halves)) and _ignores_added_row(evaluate, columns, whole):
        return OWN_ROW
    if try_on(np.random.default_rng(0).permutation(n_rows))[0].all() and try_on(all_rows[::-1])[0].all():
        return ALL_ROWS
    for cut in {cut for cut in (1, 2, n_rows // 3, n_rows // 2) if 0 < cut < n_rows - 1}:
        # With one end cut off, a lag leaves the half that is far from the cut unchanged or missing.
        for rows, inward in ((all_rows[cut:], 1), (all_rows[:-cut], -1)):
            if not np.logical_or(*try_on(rows))[::inward][len(rows) // 2 :].all():
                return ALL_ROWS
    return NEIGHBOURS


def reads_beyond(evaluate: Evaluate, columns: Mapping[str, Any], whole: Values, rows: np.ndarray) -> bool:
    """Whether these rows, by themselves, get other values."""
    with contextlib.suppress(Exception):
        return not whole.take(rows).equals(evaluate(rows_of(columns, rows), len(rows)), _TOLERANCE).all()
    return True


def _revealing_rows(columns: Mapping[str, Any]) -> Iterator[int]:
    """The rows where a clip, a rank or a filled gap would show: each column's first gap and its extremes."""
    for series in columns.values():
        gaps = series.isna().to_numpy()
        yield int(np.argmax(gaps))
        if series.dtype.kind in "biufmM" and not gaps.all():
            yield from (int(series.argmin()), int(series.argmax()))


def _ignores_added_row(evaluate: Evaluate, columns: Mapping[str, Any], whole: Values) -> bool:
    """Whether the first row keeps its value when a made-up, different row is put beside it.

    One row, or rows that are all alike, cannot show what they read. If the rows vary, this test is not needed.
    """
    if any(
        series.count() > 1 and series.min() < series.max() for series in columns.values() if series.dtype.kind in "iuf"
    ):
        return True
    pair = rows_of(columns, [0, 0])
    for name, series in pair.items():
        if series.dtype.kind in "iuf":
            pair[name] = series + optional("pandas").Series([0, 1], dtype=series.dtype)
    with contextlib.suppress(Exception):  # The code may not allow the made-up value.
        return bool(whole.take([0]).equals(evaluate(pair, 2).take([0]), _TOLERANCE)[0])
    return True
