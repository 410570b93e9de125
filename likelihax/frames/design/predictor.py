"""The terms of one linear predictor, and the matrix that they make of their factors' values."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from likelihax.engine.setup.limits import MOST_FOR_NEWTON
from likelihax.frames.design.wide import Entries, Wide, require_few_levels, widest_of
from likelihax.frames.encoding import require_room
from likelihax.frames.factors.values import Values
from likelihax.frames.formula import Scope, Term
from likelihax.support.inputs.arrays import Named
from likelihax.support.inputs.frames import Column
from likelihax.support.warning import shown, warn

INTERCEPT = Term(())

Piece = dict[str, bool]  # a product of factors, each with whether it leaves out its reference level


@dataclasses.dataclass
class Predictor:
    """One formula's right-hand side, and the columns that it made. Its fields after `scope` are in the saved format."""

    scope: Scope
    terms: tuple[Term, ...]
    offsets: tuple[str, ...] = ()  # factors that are added as they are
    columns: tuple[str, ...] | None = None  # of the first matrix that it made, with the intercept
    owners: tuple[int, ...] | None = None  # each column's term
    parameter: str | None = None  # of a `Regression`

    @property
    def factors(self) -> list[str]:
        """The codes of its terms' factors, each once."""
        return list(dict.fromkeys(code for term in self.terms for code in term.factors))

    def name_of(self, term: Term) -> str:
        return ":".join(map(self.scope.restore, term.factors)) or "Intercept"

    @property
    def columns_of_terms(self) -> dict[str, tuple[str, ...]]:
        """For each term's name, the names of its columns in the matrix."""
        owned = list(zip(self.columns or (), self.owners or (), strict=True))
        return {
            self.name_of(term): tuple(name for name, owner in owned if owner == number)
            for number, term in enumerate(self.terms)
        }

    @property
    def terms_of_inputs(self) -> dict[str, tuple[str, ...]]:
        """For each column of the frame, the terms that read it."""
        return {
            name: tuple(self.name_of(term) for term in self.terms if name in self.scope.columns_in(*term.factors))
            for name in self.scope.columns_in(*self.factors)
        }

    def matrix(self, values: Mapping[str, Values], n_rows: int, keep_intercept: bool, as_codes: bool = False) -> Named:
        """The design matrix, with no column that the earlier terms span by their form alone.

        With `as_codes`, a factor of very many levels makes the matrix a sparse `Wide`.
        """
        plan = list(zip(self.terms, _pieces(self.terms, values), strict=True))
        wanted = [(term, piece) for term, pieces in plan if keep_intercept or term.factors for piece in pieces]
        sizes = [math.prod(values[code].width(piece[code]) for code in piece) for _, piece in wanted]
        widest = None
        if as_codes and sum(sizes) >= MOST_FOR_NEWTON:
            per_row = [math.prod(values[code].per_row(piece[code]) for code in piece) for _, piece in wanted]
            if (widest := widest_of(sizes, per_row)) is not None:
                require_few_levels(sizes[widest], self.name_of(wanted[widest][0]))
                sizes = per_row
        for (term, _), width in zip(wanted, itertools.accumulate(sizes), strict=True):
            require_room(n_rows, width, f"The dummies of {self.name_of(term)}")
        blocks = [[self._product(piece, term.scale, values, n_rows) for piece in pieces] for term, pieces in plan]
        self._record([[name for block in of_term for name in block.columns] for of_term in blocks])
        kept = [
            block
            for term, of_term in zip(self.terms, blocks, strict=True)
            if keep_intercept or term.factors
            for block in of_term
        ]
        if widest is not None:
            return Wide.of(kept, widest)
        table = np.hstack([np.empty((n_rows, 0)), *(block.dense() for block in kept)])
        return Named(table, tuple(name for block in kept for name in block.columns))

    def codes(self, values: Mapping[str, Values], n_rows: int, names: Mapping[str, str]) -> dict[str, Column]:
        """The columns by name, with one of codes for each categorical term. `names` has each factor's, by its code."""
        coded: list[dict[str, Column]] = []
        for term in self.terms:
            levels = [values[code].levels for code in term.factors]
            if not any(levels):
                block = self._product(dict.fromkeys(term.factors, False), term.scale, values, n_rows)
                coded.append(
                    {name: Column(column, None) for name, column in zip(block.columns, block.values.T, strict=True)}
                )
                continue
            name = names[term.factors[0]] if len(levels) == 1 else self.name_of(term)
            if not all(levels) or term.scale != 1:
                raise ValueError(f"{name} is neither a number nor a category, and this model takes those. Split it up.")
            strides = np.cumprod([1, *(len(of_factor or ()) for of_factor in levels)], dtype=float)
            require_room(n_rows, int(strides[-1]), f"The categories of {name}")
            codes = np.hstack([values[code].table for code in term.factors]) @ strides[:-1]
            coded.append({name: Column(codes, tuple(range(int(strides[-1]))))})
        self._record(list(map(list, coded)))
        return {name: column for of_term in coded for name, column in of_term.items()}

    def _product(self, piece: Piece, scale: float, values: Mapping[str, Values], n_rows: int) -> Entries:
        """The columns of one product of factors, times `scale`."""

        def of_factor(code: str) -> Entries:
            places, table, suffixes = values[code].entries(piece[code])
            return Entries(places, table, tuple(self.scope.restore(code) + suffix for suffix in suffixes))

        ones = Entries(np.zeros((1, 1), int), np.ones((n_rows, 1)), ("Intercept",))
        block = functools.reduce(Entries.times, map(of_factor, piece)) if piece else ones
        return block if scale == 1 else block._replace(values=scale * block.values)

    def _record(self, names: list[list[str]]) -> None:
        """Keep the names of each term's columns. A later matrix must have the same."""
        made = tuple(itertools.chain(*names))
        if self.columns is None and [] in names:
            warn(f"{self.name_of(self.terms[names.index([])])} has only one category, so it adds nothing to the fit.")
        if self.columns not in (None, made):
            raise ValueError(
                f"The formula now makes the columns {shown(made)}, which are not those that were fitted. "
                "Load the fit with its own functions, or fit again."
            )
        self.columns, self.owners = made, tuple(number for number, of_term in enumerate(names) for _ in of_term)


def _pieces(terms: tuple[Term, ...], values: Mapping[str, Values]) -> Iterator[list[Piece]]:
    """For each term, the products of factors that make its columns.

    With all its levels, a factor is an intercept plus its contrasts, so a term is a sum of products of contrasts. Each
    term gets those that no earlier term had.
    """
    seen: set[frozenset[str]] = set()
    for term in terms:
        options = [(code, None) if values[code].spans_intercept else (code,) for code in term.factors]
        subsets = [[code for code in choice if code] for choice in itertools.product(*options)]
        new = [subset for subset in subsets if frozenset(subset) not in seen]
        seen.update(map(frozenset, new))
        yield _merged([{code: values[code].spans_intercept for code in subset} for subset in new])


def _merged(pieces: list[Piece]) -> list[Piece]:
    """Join the pieces where possible: P, and P times a factor's contrasts, span the same as P times all its levels."""
    merged: list[Piece] = []
    for piece in sorted(pieces, key=len):
        for other in merged:
            extra = [code for code in piece if code not in other]
            if len(extra) == 1 and piece == other | {extra[0]: True}:
                merged = _merged([*(kept for kept in merged if kept is not other), piece | {extra[0]: False}])
                break
        else:
            merged.append(piece)
    return merged
