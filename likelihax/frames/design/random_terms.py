"""A formula's random terms, and the data that they make."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from likelihax.frames.design.predictor import Predictor
from likelihax.linalg.effects import Effects, arrange
from likelihax.models.regression.core import RegressionCore
from likelihax.models.regression.mixed.mixed import RANDOM
from likelihax.support.inputs.arrays import Named
from likelihax.support.inputs.frames import numbered


@dataclasses.dataclass
class RandomTerm:
    """One random term, (predictor | keys). Its fields are part of the saved format."""

    predictor: Predictor
    keys: tuple[str, ...]  # the columns whose combinations are its levels
    independent: bool  # whether it has ||, so that its columns' effects are uncorrelated
    group: str  # its name: "g", or in a later formula "sd: g"

    @property
    def columns(self) -> tuple[str, ...]:
        return self.predictor.columns or ()


class RandomRows(NamedTuple):
    """A random term's data in each row: its columns, and the codes of its grouping columns."""

    z: Named
    codes: np.ndarray  # (n, keys)


def check_model(model: Any) -> None:
    if not isinstance(model, RegressionCore):
        raise ValueError(
            "Random terms such as (1 | g) need GLM, Logistic, Ordinal or Regression. For a likelihood of your own, use "
            "lhx.marginal; and for a fit in each group, by=."
        )
    if RANDOM in model._links:
        raise ValueError(f"The random terms' parameters are called {RANDOM!r}. Rename that of the family.")


def correlated(terms: Sequence[RandomTerm]) -> Iterator[tuple[RandomTerm, tuple[str, ...]]]:
    """Each set of columns that share a covariance matrix, with its term, in the order of the model's effects."""
    for term in terms:
        yield from (
            (term, columns) for columns in (zip(term.columns, strict=True) if term.independent else [term.columns])
        )


def entry_names(terms: Sequence[RandomTerm], as_factor: bool) -> list[str]:
    """The name of each entry of `random`: as part of a Cholesky factor, or as the standard deviation or correlation."""
    names = []
    for term, columns in correlated(terms):
        for row, column in zip(*np.tril_indices(len(columns)), strict=True):
            kind = "root" if as_factor and row else "sd" if row == column else "cor"
            names.append(f"{kind}({f'{columns[column]}, ' * (kind != 'sd')}{columns[row]} | {term.group})")
    return names


def check_columns(terms: Sequence[RandomTerm]) -> None:
    """Raise if a random term has no column, or two give a grouping factor the same effect."""
    seen = set()
    for term in terms:
        if not term.columns:
            raise ValueError(f"The random term of {term.group} has no column. For an intercept, write (1 | g).")
        for column in term.columns:
            if (key := (term.predictor.parameter, frozenset(term.keys), column)) in seen:
                raise ValueError(
                    f"Two random terms give {term.group} an effect of {column}. (x | g) has an intercept of its own, "
                    "so keep one; or for a slope alone, write (0 + x | g)."
                )
            seen.add(key)


def effects_of(
    terms: Sequence[RandomTerm], rows: Sequence[RandomRows], weights: np.ndarray, slots: Any = None, members: Any = 0
) -> Effects:
    """The random terms' columns and levels, laid out for the mixed model.

    With `slots` it is a batch. With `members` instead, the groups of `by` lie side by side in one problem.
    """
    names: dict[frozenset[str], str] = {}
    codes, factors = {}, []
    for term, term_rows in zip(terms, rows, strict=True):
        name = names.setdefault(frozenset(term.keys), ":".join(term.keys))
        if name not in codes:
            codes[name] = numbered(np.column_stack([np.broadcast_to(members, len(weights)), term_rows.codes]))
        factors += [list(codes).index(name)] * len(term.columns)
    return arrange(np.vstack([term_rows.z.values.T for term_rows in rows]), factors, codes, weights, slots)
