"""Rows that are made up to show a fit: with each column at a typical value, or at each of its levels."""

from typing import Any

import numpy as np

from likelihax.frames.after.cases import Cases
from likelihax.frames.after.variations import Variations
from likelihax.frames.factors.reach import OWN_ROW
from likelihax.frames.record import FitRecord
from likelihax.support.extras import optional


def as_names(given: Any, argument: str) -> list[str]:
    """None, a column's name or a list of names, as a list without repeats."""
    names = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{argument} must be the name of a column, or a list of names; got {given!r}.")
    return list(dict.fromkeys(names))


def fitted_variations(fitted: FitRecord, caller: str, with_random: bool = False) -> Variations:
    """The `Variations` of the fitted rows. It raises if a term reads other rows, since made-up ones have none."""
    design = fitted._design
    variations = Variations(design, Cases.fitted(fitted._kept(caller), design), with_random)
    if lags := [design.factors[code].name for code in variations.codes if design.factors[code].reach != OWN_ROW]:
        raise ValueError(f"The term {lags[0]} reads other rows, which {caller} lacks. Add it to the frame as a column.")
    return variations


def typical(fitted: FitRecord, variations: Variations, column: str, is_number: bool) -> Any:
    """A column's weighted median over the fitted rows, or its commonest category."""
    kept = fitted._kept("This")
    codes, values = optional("pandas").factorize(variations.series(column).iloc[kept.rows.positions], sort=True)
    totals = np.bincount(codes[codes >= 0], kept.weights[codes >= 0])
    return values.tolist()[np.searchsorted(np.cumsum(totals), totals.sum() / 2) if is_number else np.argmax(totals)]
