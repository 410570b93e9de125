"""A mixed model's functions of rows: averaged over the population of groups, or for known groups.

Both wrap a function of a regression's inputs, which returns values (n, K) and their gradients (n, K, p).
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from likelihax.densities.family import MeanFamily
from likelihax.frames.after.cases import Cases
from likelihax.frames.after.estimates import Inputs, Linearised
from likelihax.frames.after.levels import with_offsets
from likelihax.frames.after.projection import Projection
from likelihax.frames.after.random_effects import (
    cholesky_factors,
    columns_at,
    loadings_of,
    modes_of_rows,
    require_mixed,
    with_effects,
)
from likelihax.frames.after.surfaces import Surface
from likelihax.frames.after.working import by_member
from likelihax.frames.record import FitRecord
from likelihax.models.regression.mixed.mixed import RANDOM
from likelihax.support.execution.control import on_host

OfRows = Callable[[Inputs, np.ndarray], Linearised]
_NO_VARIANCE = 1e-16


class MixedInputs(NamedTuple):
    fixed: Inputs
    z: np.ndarray  # (n, slots): the columns of the random terms


def _quadrature_rule(n_dimensions: int, largest_sd: float) -> tuple[np.ndarray, np.ndarray]:
    """Nodes (q, dimensions) and weights for a standard normal, which keep six digits of a mean probability or rate.

    Once the deviation passes 1, a link's poles near the real line make the trapezoid the better rule.
    """
    if n_dimensions == 1 and largest_sd > 1:
        nodes = np.linspace(-1, 1, 2 * int(8 + 6 * min(largest_sd, 10)) + 1) * (6.5 + min(largest_sd, 3))
        weights = np.exp(-(nodes**2) / 2)
    else:
        nodes, weights = np.polynomial.hermite_e.hermegauss(15 if n_dimensions < 3 else 7)
    grid = np.array(list(itertools.product(range(len(nodes)), repeat=n_dimensions)))
    return nodes[grid], np.prod(weights[grid] / weights.sum(), axis=1)


class Population:
    """Functions of rows, averaged over the population's random effects by quadrature.

    The mean is E f(η + √v·u) over standard normal u, where v = |Λ'z|² is the variance that the effects give a row's
    predictor. Its derivatives in v need none of f: ∂ʳ/∂vʳ of the mean is E f·He₂ᵣ(u)/(2v)ʳ, for Hermite's polynomials.
    """

    def __init__(self, fitted: FitRecord, surface: Surface) -> None:
        model, design = require_mixed(fitted, "random="), fitted._design
        self.design, self.surface, self.classes, self.estimates = design, surface, surface.classes, surface.estimates
        self.factors, self.places, names = cholesky_factors(fitted), model.places, list(design.model._links)
        self.entries = np.flatnonzero(fitted.result._labels.layout.mask([RANDOM], ""))
        targets = sorted(set(model.targets))
        self.names = [design.predictors[0].parameter and names[target] for target in targets]
        self.slots = np.equal.outer(targets, model.targets) * 1.0  # (predictors that vary, slots)
        links = [design.model._links[names[target]] for target in targets]
        if "inverse" in links:
            raise ValueError('Under the inverse link, normal effects give no mean. Pass random="zero" or "modes".')
        # Effects that only add to the mean average to 0, so they need no quadrature.
        self.is_additive = isinstance(design.model._family, MeanFamily) and (targets, links) == ([0], ["identity"])

    def variances(self, z: np.ndarray, other: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """z'ΛΛ'·other for each predictor that varies, (predictors, n); and its gradients in `random`."""
        (rows, columns), (a, b) = self.places, (loadings_of(self.factors, part.T, members) for part in (z, other))
        gradients = z[:, rows] * b[columns].T + other[:, rows] * a[columns].T
        return self.slots @ (a * b), self.slots[:, None, rows] * gradients

    def averaged(self, function: OfRows, inputs: MixedInputs, members: np.ndarray, rates: Any = None) -> Linearised:
        """The function's mean over the effects, and its gradient.

        Given the `rates` of change of the columns z, it is instead that mean's rate of change through them.
        """
        (variances, of_variances), centre = self.variances(inputs.z, inputs.z, members), function(inputs.fixed, members)
        has_spread = variances > _NO_VARIANCE
        per_variance = np.where(has_spread, 0.5 / variances, 0)
        speeds, of_speeds = (0, 0) if rates is None else self.variances(inputs.z, 2 * rates, members)
        values, gradient = (part * (rates is None) for part in centre)
        for node, weight in zip(
            *_quadrature_rule(len(variances), np.sqrt(np.nanmax(variances, initial=0))), strict=True
        ):
            shifts = dict(zip(self.names, np.sqrt(variances) * node[:, None], strict=True))
            there, slopes = function(with_offsets(self.design, inputs.fixed, shifts), members)
            first = (node**2 - 1)[:, None] * per_variance
            share, of_share = 1.0, np.einsum("jn,jnm->nm", first, of_variances)
            if rates is not None:
                share = np.sum(first * speeds, axis=0)[:, None]
                second = (2 - 4 * node**2)[:, None] * per_variance**2 * speeds  # He₄ − He₂²
                of_share = (
                    of_share * share
                    + np.einsum("jn,jnm->nm", second, of_variances)
                    + np.einsum("jn,jnm->nm", first, of_speeds)
                )
            values += weight * share * (there - centre[0])
            gradient += weight * np.expand_dims(share, -1) * (slopes - centre[1])
            gradient[..., self.entries] += weight * (there - centre[0])[..., None] * of_share[:, None]
        gradient[..., self.entries] *= ~self.estimates.on_bound[:, self.entries][members, None]
        return values, gradient

    def mean(self, inputs: MixedInputs, members: np.ndarray) -> Linearised:
        if self.is_additive:
            return self.surface.mean(inputs.fixed, members)
        return self.averaged(self.surface.mean, inputs, members)

    def slope(self, inputs: MixedInputs, changes: MixedInputs, members: np.ndarray) -> Linearised:
        """The population mean's rate of change as the inputs change at the rates `changes`, and its gradient."""

        def of_fixed(fixed: Inputs, members: np.ndarray) -> Linearised:
            along = changes.fixed
            if len(fixed) > len(along):  # A node has come as an offset, which does not change.
                along = with_offsets(self.design, along, dict.fromkeys(self.names, np.zeros(len(members))))
            return self.surface.slope(fixed, along, members)

        if self.is_additive:
            return of_fixed(inputs.fixed, members)
        values, gradient = self.averaged(of_fixed, inputs, members)
        if not changes.z.any():
            return values, gradient
        widening = self.averaged(self.surface.mean, inputs, members, changes.z)
        return values + widening[0], gradient + widening[1]


class KnownGroups:
    """Functions of rows, at the conditional modes of the rows' own levels.

    Gradients have p + slots entries, of which the last are in each row's effects. Given the responses, the effects have
    the covariance H⁻¹, and their modes fall by U as the fixed effects rise. `projection` defines both.
    """

    def __init__(self, fitted: FitRecord, surface: Surface, cases: Cases) -> None:
        self.design, self.surface = fitted._design, surface
        self.classes, self.estimates = surface.classes, surface.estimates
        self.modes = modes_of_rows(fitted, cases, 'pass random="average" for a new group')
        with on_host(float):
            self.projection = Projection.of(fitted, cases if cases.are_new else None)
        fitted_rows = fitted._kept("").rows.positions
        self.rows = (
            len(fitted_rows) + np.arange(len(cases.members))
            if cases.are_new
            else np.searchsorted(fitted_rows, cases.positions)
        )

    def inputs(self, inputs: MixedInputs) -> tuple[MixedInputs, np.ndarray]:
        """The inputs with each row's number, by which a block of them finds its levels."""
        return inputs, np.arange(len(self.rows))

    def _with_slopes(
        self, function: Callable[[np.ndarray], Linearised], rows: np.ndarray, members: np.ndarray
    ) -> Linearised:
        """The function at the modes, with its gradient extended by central differences in the standardised effects."""
        modes, step = self.modes[rows], 1e-4
        values, gradient = function(modes)
        moves = step * self.projection.factors[members].transpose(2, 0, 1) * self.projection.is_first[..., None]
        slopes = [(function(modes + move)[0] - function(modes - move)[0]) / (2 * step) for move in moves]
        return values, np.concatenate([gradient, np.stack(slopes, axis=-1)], axis=-1)

    def at(self, function: OfRows, numbered: tuple[MixedInputs, np.ndarray], members: np.ndarray) -> Linearised:
        (fixed, z), rows = numbered
        return self._with_slopes(
            lambda modes: function(with_effects(self.design, fixed, z * modes), members), rows, members
        )

    def mean(self, numbered: tuple[MixedInputs, np.ndarray], members: np.ndarray) -> Linearised:
        return self.at(self.surface.mean, numbered, members)

    def slope(self, numbered: Any, changes: Any, members: np.ndarray) -> Linearised:
        def of_modes(modes: np.ndarray) -> Linearised:
            moved = (with_effects(self.design, part.fixed, part.z * modes) for part, _ in (numbered, changes))
            return self.surface.slope(next(moved), next(moved), members)

        return self._with_slopes(of_modes, numbered[1], members)

    @functools.cached_property
    def _falls(self) -> np.ndarray:
        """(effects, p): U, by the flat parameters."""
        readings = self.projection.columns.readings[self.projection.owners]
        return np.einsum("ke,ekp->ep", self.projection.fitted_columns[0], readings)

    def of_each(self, gradient: np.ndarray, block: slice) -> tuple[np.ndarray, np.ndarray]:
        """For a function of each row: its whole gradient in the parameters, and its variance given them."""
        rows, (direct, slopes) = self.rows[block], np.split(gradient, [self.estimates.theta.shape[1]], axis=-1)
        falls = self._falls[self.projection.effects.index[:, rows]]
        cov = self.projection.precision.covariances[..., rows]
        return direct - np.einsum("nks,snp->nkp", slopes, falls), np.einsum("nks,stn,nkt->nk", slopes, cov, slopes)

    def pulls(self, slopes: np.ndarray, block: slice) -> np.ndarray:
        """(K, effects): slopes (n, K, slots), added up by effect."""
        index, size = self.projection.effects.index[:, self.rows[block]].T.ravel(), len(self.projection.owners)
        return np.array([np.bincount(index, part.ravel(), size) for part in slopes.swapaxes(0, 1)])

    def of_sums(self, pulls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For sums over each fit's rows: what the effects add to their gradients, and their variances given θ."""
        owners, solve = self.projection.owners, self.projection.precision.solve
        adding = by_member(owners)
        falls = np.stack([adding @ (pull[:, None] * self._falls) for pull in pulls], axis=1)
        return -falls, adding @ np.transpose([pull * solve(pull) for pull in pulls])


def mixed_inputs(fitted: FitRecord, cases: Cases) -> MixedInputs:
    return MixedInputs(cases.inputs, columns_at(fitted, cases))
