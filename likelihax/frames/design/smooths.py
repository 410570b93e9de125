"""The smooth terms of a design, and where their coefficients lie."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from likelihax.engine.parameters.layout import Layout
from likelihax.frames.design.predictor import Predictor
from likelihax.frames.factors.factor import Factor
from likelihax.frames.formula import Term
from likelihax.models.smoothing.prior import Curves


class Smooth(NamedTuple):
    """One curve. A term has one for each level of its `by`."""

    name: str
    predictor: Predictor
    term: Term
    columns: tuple[str, ...]
    roughness: np.ndarray  # of each column


def smooths_of(factors: Mapping[str, Factor], predictors: Sequence[Predictor]) -> Iterator[Smooth]:
    """Each curve of each smooth term, in the order of the predictors and their terms."""
    for predictor in predictors:
        for term, columns in zip(predictor.terms, predictor.columns_of_terms.values(), strict=True):
            for code in (code for code in term.factors if has_smooth(factors[code])):
                name, state = predictor.name_of(term), factors[code].memory.get(ast.unparse(ast.parse(code)), {})
                if term != Term((code,)) or "roughness" not in state:
                    raise ValueError(f"A smooth is a term of its own, unlike in {name}. Write s(x), or s(x, by=g).")
                # The line, and the constant that a numeric `by` adds, have no roughness.
                roughness = np.pad(state["roughness"], (1 + state["is_scaled"], 0))
                names = [name] if state["levels"] is None else [f"{name}[{level}]" for level in state["levels"]]
                for curve, curve_columns in zip(names, np.reshape(columns, (len(names), -1)).tolist(), strict=True):
                    yield Smooth(curve, predictor, term, tuple(curve_columns), roughness)


def has_smooth(factor: Factor) -> bool:
    return any("roughness" in state for state in factor.memory.values())


def curves_in(layout: Layout, smooths: Sequence[Smooth]) -> Curves:
    """Where each curve's coefficients lie among the flat parameters, and the roughness of each."""
    leaves = {leaf.path: leaf for leaf in layout.leaves}
    curves = Curves(np.zeros((len(smooths), layout.size), bool), np.zeros(layout.size))
    for mask, smooth in zip(curves.entries, smooths, strict=True):
        leaf = leaves[f"{smooth.predictor.parameter}.coef" if smooth.predictor.parameter else "coef"]
        entries = leaf.positions[np.isin(leaf.labels[-1] or (), smooth.columns)]
        mask[entries], curves.roughness[entries] = True, smooth.roughness
    return curves
