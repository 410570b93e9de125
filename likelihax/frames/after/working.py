"""A regression near its estimates, as weighted least squares on its first predictor's columns.

The groups of `by` lie side by side, as one set of rows. Everything here runs on the host, in float64.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from likelihax.densities.family import MeanFamily
from likelihax.engine.parameters.transform import transform_of
from likelihax.frames.after.cases import Cases
from likelihax.frames.after.levels import each_fit
from likelihax.frames.after.surfaces import regression_surface
from likelihax.frames.encoding import is_regression
from likelihax.frames.record import FitRecord
from likelihax.linalg.blocks import Codes
from likelihax.linalg.crossed import Crossed
from likelihax.models.regression.data import RegressionRows, parts
from likelihax.support.execution.control import off_host
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.inputs.frames import numbered
from likelihax.support.numerics.links import LINKS, Parameter

_ALIASED = 1e-12  # An eigenvalue of the information, scaled to a unit diagonal, counts as 0 up to here.
_SPANNED = 1e-18  # Absorbed factors span a column if they leave at most this share of its sum of squares.


def fitted_rows(fitted: FitRecord) -> RegressionRows:
    """The fitted rows, in the form in which the regression computes with them."""
    return fitted._design.model._rows(fitted._kept("This").rows.data, np.zeros(0))


def fixed_parameters(fitted: FitRecord) -> tuple[Parameter, ...]:
    """The family's parameters in each fitted row: with any absorbed effects, and without the random ones."""
    kept, model = fitted._kept("This"), fitted._design.model
    if is_regression(model):
        cases = Cases.fitted(kept, fitted._design)._with_absorbed(fitted)
        return regression_surface(fitted, "This", False, False).distribution(cases.inputs, cases.members)[1]
    etas: Any = np.empty((len(model._links), len(kept.members)))
    for positions, params, rows in each_fit(fitted, "This"):
        for eta, parameter in zip(etas, model._parameters(params, model._rows(rows.data, etas)), strict=True):
            eta[positions] = parameter.eta
    return tuple(map(Parameter, map(LINKS.__getitem__, model._links.values()), etas))


def working_weights(fitted: FitRecord, parameters: tuple[Parameter, ...]) -> np.ndarray:
    """Each row's weight times its information about its first predictor: Fisher's, where the family has that."""
    model, rows, weights = fitted._design.model, fitted_rows(fitted), fitted._kept("This").weights
    if isinstance(model._family, MeanFamily) and rows.censored is None:
        found = weights * model._family.information(*parameters, trials=rows.response.trials)
    else:
        links, etas = zip(*parameters, strict=True)

        def curvatures(etas: Any, rows: RegressionRows, weights: Any) -> Any:
            return model._jet(rows, tuple(map(Parameter, links, etas)), weights).curvatures[0][0]

        with off_host() if has_user_code(model) else contextlib.nullcontext():
            found = np.asarray((jax.jit(curvatures) if has_user_code(model) else curvatures)(etas, rows, weights))
    return np.where((found > 0) & (found < np.inf), found, 0)


def by_member(members: np.ndarray) -> Any:
    """A sparse matrix, (members, n), whose product with a table sums each member's rows."""
    return scipy.sparse.csr_array((np.ones(len(members)), (members, np.arange(len(members)))))


def grams(left: np.ndarray, right: np.ndarray, members: np.ndarray) -> np.ndarray:
    """(members, k, k): for columns that are (k, n), the sum of leftᵢ·rightᵢ' over each member's rows."""
    if not members.any():
        return (left @ right.T)[None]
    adding = by_member(members)
    return np.stack([adding @ (column * right).T for column in left], axis=1)


def whitening(information: np.ndarray) -> np.ndarray:
    """For each matrix, a W whose WW' is a generalised inverse. Its columns for the aliased axes are 0."""
    sizes = np.diagonal(information, 0, 1, 2)
    scale = np.where(sizes > 0, sizes**-0.5, 0)
    values, axes = np.linalg.eigh(np.nan_to_num(information * scale[:, None] * scale[..., None], posinf=0, neginf=0))
    return scale[..., None] * axes * np.where(values > _ALIASED, values**-0.5, 0)[:, None]


def first_coefficients(fitted: FitRecord) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the first predictor's `coef`, and how the flat parameters move as its intercept rises by 1."""
    layout, name = fitted.result._labels.layout, fitted._design.predictors[0].parameter
    positions = {leaf.path.removeprefix(f"{name}."): leaf.positions.ravel() for leaf in layout.leaves}
    rise = np.zeros(layout.size)
    rise[positions.get("intercept", [])], rise[positions.get("thresholds", [])] = 1, -1
    return positions.get("coef", np.zeros(0, int)), rise


def first_matrix(fitted: FitRecord, inputs: tuple[Any, ...]) -> Any:
    """The design matrix of the first predictor."""
    model = fitted._design.model
    return parts(model._base_family, (inputs[0], None))[0][next(iter(model._links))]


def absorbed_factors(fitted: FitRecord) -> Iterator[Codes]:
    """Each absorbed factor's levels in the fitted rows, numbered through all fits. The largest factor is first."""
    kept = fitted._kept("This")
    levels = [numbered(np.column_stack([kept.members, codes])) for codes in kept.rows.absorbed]
    return (Codes(codes, int(codes.max()) + 1) for codes in sorted(levels, key=lambda codes: -codes.max()))


def without_absorbed(fitted: FitRecord, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The residuals of the columns x, which are (k, n), on the absorbed factors. One that they span becomes 0."""
    if not fitted._design.absorbed:
        return x
    factors = Crossed(list(absorbed_factors(fitted)), weights)
    residuals = np.reshape([column - factors.fitted(weights * column) for column in x], x.shape)
    return residuals * (np.sum(residuals**2, axis=1) > _SPANNED * np.sum(x**2, axis=1))[:, None]


class CentredColumns(NamedTuple):
    """The first predictor's columns, centred in each fit, with the intercept first. A held coefficient's is 0."""

    x: Any  # (k, n)
    moves: np.ndarray  # (fits, k, p): the flat parameters' derivatives in their coefficients
    readings: np.ndarray  # (fits, k, p): those coefficients' derivatives in the flat parameters

    @classmethod
    def of(cls, fitted: FitRecord, inputs: tuple[Any, ...], members: np.ndarray) -> "CentredColumns":
        x, (coef, rise) = np.asarray(first_matrix(fitted, inputs), float).T, first_coefficients(fitted)
        is_held, count = transform_of(fitted.result._labels.layout).fixed, fitted.result.status.size
        units = np.broadcast_to(coef[:, None] == np.arange(len(rise)), (count, len(coef), len(rise))) * 1.0
        x = x * ~is_held[coef, None]
        if not rise.any() or rise[is_held].any():
            return cls(x, units, units)
        centres = by_member(members) @ x.T / np.bincount(members)[:, None]
        moves = np.concatenate([np.tile(rise, (count, 1, 1)), units - centres[..., None] * rise], axis=1)
        readings = np.concatenate([rise / np.sum(rise**2) + centres[:, None] @ units, units], axis=1)
        return cls(np.vstack([np.ones(len(members)), x - centres[members].T]), moves, readings)
