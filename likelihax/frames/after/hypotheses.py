"""What it means that a term has no effect, beside the interactions that contain it: SAS's types II and III.

One term contains another if it has the same numeric factors, and its categorical ones and more. Each function returns
the conditions, (..., the term's columns, the predictor's columns), whose products with the coefficients are tested.
"""

import itertools
from typing import Any

import numpy as np
import scipy

from likelihax.frames.after.working import grams, without_absorbed
from likelihax.frames.design.predictor import Predictor
from likelihax.frames.design.wide import Wide
from likelihax.frames.encoding import require_room
from likelihax.frames.factors.factor import Factor
from likelihax.frames.formula import Term
from likelihax.frames.record import FitRecord
from likelihax.support.extras import optional

_LEAST_PIVOT = 1e-10  # A column is aliased if the earlier ones leave at most this share of its sum of squares.
_LEAST_ENTRY = 1e-12  # A smaller entry of a condition is rounding.


def _numeric(fitted: FitRecord, term: Term) -> set[str]:
    """The codes of a term's factors that are neither categories nor columns of booleans."""
    factors = (fitted._design.factors[code] for code in term.factors)
    return {factor.code for factor in factors if not factor.levels and not _is_boolean(fitted, factor)}


def _is_boolean(fitted: FitRecord, factor: Factor) -> bool:
    return (
        factor.is_column and fitted._kept("anova").frame.series(factor.columns[0]).dtype == optional("narwhals").Boolean
    )


def _containing(fitted: FitRecord, predictor: Predictor, term: Term) -> list[Term]:
    higher = (other for other in predictor.terms if {*term.factors} < {*other.factors})
    return [other for other in higher if _numeric(fitted, other) == _numeric(fitted, term)]


def _columns_of(predictor: Predictor, terms: list[Term]) -> np.ndarray:
    """A mask over the predictor's columns, with its intercept."""
    return np.isin(predictor.owners or (), [predictor.terms.index(term) for term in terms])


def _conditions(gram: Any, predictor: Predictor, term: Term, higher: list[Term], labels: tuple[str, ...]) -> np.ndarray:
    """The term's conditions, over the columns `labels`. Without `higher` terms, they pick its own coefficients.

    Otherwise they are its rows of U in X'X = U'DU, with the unrelated columns before it and the higher ones after.
    """
    in_term, is_higher = _columns_of(predictor, [term]), _columns_of(predictor, higher)
    places = [(predictor.columns or ()).index(label) for label in labels]
    if not higher:
        return (np.flatnonzero(in_term)[:, None] == places) * 1.0
    gram, floors, rows = np.array(gram), _LEAST_PIVOT * np.diagonal(gram, 0, -2, -1), []
    for column in (*np.flatnonzero(~in_term & ~is_higher), *np.flatnonzero(in_term)):
        pivots = gram[..., column, column, None]
        row = gram[..., column, :] / np.where(pivots > floors[..., column, None], pivots, np.inf)
        gram -= gram[..., :, column, None] * row[..., None, :]
        rows += [np.where((in_term | is_higher) & (np.abs(row) > _LEAST_ENTRY), row, 0)] * bool(in_term[column])
    return np.stack(rows, axis=-2)[..., places]


def type_2(fitted: FitRecord, predictor: Predictor, term: Term, labels: tuple[str, ...]) -> np.ndarray:
    """The conditions of type II, in which the levels of the higher terms count as the fitted rows weigh them."""
    if not (higher := _containing(fitted, predictor, term)):
        return _conditions(None, predictor, term, [], labels)
    kept, columns = fitted._kept("anova"), predictor.columns or ()
    x = kept.rows.data[0] if predictor.parameter is None else kept.rows.data[0][predictor.parameter]
    require_room(fitted.result.status.size * len(columns), len(columns), "A test of type II")
    places = [x.columns.index(name) + 1 if name in x.columns else 0 for name in columns]  # 0 is the intercept
    if isinstance(x, Wide):
        table = scipy.sparse.hstack([np.ones((len(kept.weights), 1)), x.values], "csc")[:, places]
        gram = (table.T @ (table * kept.weights[:, None])).toarray()
    else:
        table = np.vstack([np.ones(len(kept.weights)), np.asarray(x).T])[places]
        if 0 in places:  # Centred columns keep their digits.
            table -= table.mean(axis=1, keepdims=True) * np.not_equal(places, 0)[:, None]
        table = without_absorbed(fitted, table, kept.weights) if predictor is fitted._design.predictors[0] else table
        gram = grams(table * kept.weights, table, kept.members).reshape(*fitted.result.status.shape, len(places), -1)
    return _conditions(gram, predictor, term, higher, labels)


def type_3(fitted: FitRecord, predictor: Predictor, term: Term, labels: tuple[str, ...]) -> np.ndarray:
    """The conditions of type III, in which those levels count equally: type II on a design with each cell once."""
    if not (higher := _containing(fitted, predictor, term)):
        return _conditions(None, predictor, term, [], labels)
    frame, factors, numeric = fitted._kept("anova").frame, fitted._design.factors, _numeric(fitted, term)
    first_row = fitted._kept("anova").rows.positions[:1]
    values = {code: factors[code].recoded(factors[code].values(frame).take(first_row)) for code in predictor.factors}
    crossed = {
        code: max(values[code].width(False), 2 * (code not in numeric)) for other in higher for code in other.factors
    }
    require_room(int(np.prod(list(crossed.values()), dtype=float)), len(predictor.columns or ()), "A test of type III")
    cells = dict(zip(crossed, np.array(list(itertools.product(*map(range, crossed.values())))).T, strict=True))
    n_rows = len(cells[term.factors[0]])
    for code, value in values.items():  # Each column of a numeric factor takes the place of a level.
        codes = cells.get(code, np.zeros(n_rows, int))
        is_coded = value.levels or _is_boolean(fitted, factors[code])
        values[code] = value._replace(table=codes[:, None] * 1.0 if is_coded else np.eye(value.width(False))[codes])
    alike = [
        other for other in predictor.terms if _numeric(fitted, other) == numeric and {*other.factors} <= {*crossed}
    ]
    table = predictor.matrix(values, n_rows, keep_intercept=True).values * _columns_of(predictor, alike)
    return _conditions(table.T @ table, predictor, term, higher, labels)
