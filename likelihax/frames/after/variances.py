"""A mixed model's variances by the restricted likelihood, and the errors and degrees of freedom that follow."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from likelihax.densities.family import MeanFamily
from likelihax.engine.results import report
from likelihax.engine.results.assembly import merged
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.freedom import Freedom
from likelihax.engine.status import FitWarning, Status
from likelihax.frames.after.parts import parts_of
from likelihax.frames.after.projection import Projection, is_exact, parameters_at_modes
from likelihax.frames.after.random_effects import all_effects, require_mixed
from likelihax.frames.after.surfaces import regression_surface
from likelihax.frames.after.working import fitted_rows, fixed_parameters, whitening, working_weights
from likelihax.frames.record import FitRecord
from likelihax.models.regression.mixed.mixed import RANDOM
from likelihax.support.display.group_labels import called
from likelihax.support.execution.control import on_host
from likelihax.support.numerics.links import Parameter
from likelihax.support.trees import replaced
from likelihax.support.warning import warn

# One Newton step from the estimates takes the place of a second fit if it changes no coefficient's variance by more
# than this share. The errors are then off by about its square, and the degrees of freedom by about that share. Only in
# a linear model is the restricted likelihood exact enough for the difference to matter.
_SMALL_IF_EXACT, _SMALL = 0.005, 0.05
# The second fit takes about 6, and 45 with aliased columns. With no maximum, the usual 1,000 take 15 minutes.
_MOST_STEPS = 70
_STEP = 1e-4  # of the central difference in the dispersion's predictor
# A coefficient has no error if the variances that have none account for more than this share of its own.
_MOST_SHARE_UNKNOWN = 1e-4


class _Expansion(NamedTuple):
    """The fixed effects' covariance C = M⁻¹ around some values of the m variances. Each array has the fits' axis."""

    cov: np.ndarray  # (p, p)
    changes: np.ndarray  # (m, p, p): its derivatives
    slopes: np.ndarray  # (m,): those of −log|M|/2, where the fit's own likelihood leaves them out
    spread: np.ndarray  # (m, m): the variances' covariance, with zeros for those that are on a bound or unknown
    lost: np.ndarray  # (p,): the coefficients that depend on a variance whose own error is unknown

    def stepped(self) -> np.ndarray:
        """C after a Newton step on the restricted likelihood."""
        return self.cov + np.einsum("fjpq,fj->fpq", self.changes, np.einsum("fjl,fl->fj", self.spread, self.slopes))


def at_restricted_variances(fitted: FitRecord) -> tuple[Callable[[np.ndarray], np.ndarray], Freedom]:
    """The function that adjusts each fit's covariance, and the degrees of freedom. The variances' own errors stay."""
    members: Any = report.as_members(fitted.result)
    layout, is_reml = members._labels.layout, require_mixed(fitted, "This").reml
    with on_host(float):
        exact, parameters = is_exact(fitted), parameters_at_modes(fitted)
        weights = working_weights(fitted, parameters)
        first = last = _expand(fitted, parameters, weights, is_reml)
        before, is_usable = np.diagonal(first.cov, 0, 1, 2), members.converged | members._at_supremum
        after = np.diagonal(first.stepped(), 0, 1, 2)
        has_moved = np.abs(after - before) > (_SMALL_IF_EXACT if exact else _SMALL) * before
        is_far = is_usable & np.any(has_moved | members._on_bound | first.lost, axis=1) & before.any(axis=1)

    # Where one Newton step is not enough, the restricted likelihood is maximised.
    if is_far.any() and not is_reml:
        restricted = _restricted_fit(fitted, weights, exact)
        with on_host(float):
            parameters = _at_variances_of(restricted, fitted, parameters)
            found = _expand(restricted, parameters, working_weights(fitted, parameters), True)
        last = jax.tree.map(lambda new, old: np.where(is_far, new.T, old.T).T, found, first)

    with on_host(float):
        # Satterthwaite's changes: those of C as each independent part of the variances moves by its standard error.
        values, axes = np.linalg.eigh(last.spread)
        changes = np.einsum("fjpq,fjl->flpq", last.changes, axes * np.sqrt(np.maximum(values, 0))[:, None])
        cov, is_lost = last.stepped(), last.lost & is_usable[:, None]
        change = np.where(is_lost[:, None] | is_lost[..., None], np.nan, cov - first.cov)
        # The change is added to the fit's own covariance, unless that lacks some coefficient.
        reported = members.cov if fitted._aliases is None else fitted._aliases.cov.reshape(members.cov.shape)
        reported = np.nan_to_num(reported) * (before > 0)[:, None] * (before > 0)[..., None]
        is_complete = np.all((np.diagonal(reported, 0, 1, 2) > 0) == (before > 0), axis=1)
        adjusted = np.where(is_complete, (reported + cov - first.cov).T, cov.T).T
        observed = np.diagonal(adjusted - cov + first.cov, 0, 1, 2)
        inflation = np.where(observed > 0, np.diagonal(adjusted, 0, 1, 2) / observed, 1)
    if is_lost.any():
        member, entry = np.argwhere(is_lost)[0]
        where = "" if fitted._grouping is None else f" in fit {called(fitted._grouping, member)}"
        warn(
            f"{layout.names[entry]}{where} has no error, since too few groups are left to estimate the variances that "
            'it depends on. Add groups, or drop a term; with_errors("observed") takes those variances as known.',
            FitWarning,
        )
    satterthwaite = np.nan_to_num(np.concatenate([adjusted[:, None], changes], axis=1))
    return lambda old: old + change, Freedom(np.full(before.shape, np.inf), inflation, satterthwaite)


def _weight_rates(fitted: FitRecord, parameters: tuple[Parameter, ...]) -> dict[int, np.ndarray]:
    """For each flat entry of the dispersion's predictor, the derivatives in it of the logs of the working weights."""
    model, kept = fitted._design.model, fitted._kept("This")
    if not isinstance(family := model._family, MeanFamily) or not family.has_dispersion:
        return {}
    if fitted_rows(fitted).censored is not None or not (model._nuisance or is_exact(fitted)):
        return {}
    mean, other = parameters
    behind, ahead = (np.log(family.variance(mean, other._replace(eta=other.eta + step))) for step in (-_STEP, _STEP))
    growth = np.nan_to_num((behind - ahead) / (2 * _STEP))
    surface = regression_surface(fitted, "This", False, False)
    name, slot = list(surface.slots.items())[1]
    if fitted._design.predictors[0].parameter is None:  # A GLM holds φ itself.
        dispersion = np.ravel(fitted.result.params.dispersion)[kept.members]
        return {slot.intercept[0]: np.where(dispersion > 0, growth / (family.dispersion_power * dispersion), 0)}
    columns = np.asarray(kept.rows.data[0].get(name, np.empty((len(growth), 0)))).T
    return dict(zip([*slot.coef, *slot.intercept], [*(columns * growth), growth], strict=False))


def _expand(
    fitted: FitRecord, parameters: tuple[Parameter, ...], weights: np.ndarray, is_restricted: bool
) -> _Expansion:
    """The `_Expansion` around this fit's variances. `is_restricted` says that its likelihood has REML's term."""
    members: Any = report.as_members(fitted.result)
    projection = Projection(fitted, weights, all_effects(fitted), fitted._kept("This").members)
    random, rates = np.flatnonzero(members._labels.layout.mask([RANDOM], "")), _weight_rates(fitted, parameters)
    entries, (count, size) = np.array([*random, *rates]), members._on_bound.shape
    spread = np.asarray(members.cov[:, entries[:, None], entries], float)
    if len(projection.columns.x):
        changes = [projection.change_with_factor(*at) for at in zip(*require_mixed(fitted, "").places, strict=True)]
        changes += map(projection.change_with_weights, rates.values())
        roots = whitening(projection.information())[:, None]
        whitened = roots.mT @ np.stack(changes, axis=1) @ roots  # dM in the basis where M is I
        roots = projection.columns.moves.mT[:, None] @ roots  # C = roots·roots', over the flat parameters
    else:
        whitened, roots = np.zeros((count, len(entries), 0, 0)), np.zeros((count, 1, size, 0))
    cov, of_cov = (roots @ roots.mT)[:, 0], np.nan_to_num(-roots @ whitened @ roots.mT)
    # Beyond the linear model the restricted fit holds the working weights, and so misses their slope.
    is_left_out = (not is_restricted) | (~np.isin(entries, random) & (not is_exact(fitted)))
    slopes = np.nan_to_num(-np.trace(whitened, 0, 2, 3) / 2) * is_left_out
    is_unknown = np.isnan(np.diagonal(spread, 0, 1, 2)) & ~members._on_bound[:, entries]
    unknown_sizes = is_unknown * np.abs(members._flat(members._params)[:, entries])
    dependence = np.einsum("fjpp,fj->fp", np.abs(of_cov), unknown_sizes)
    lost = ~(dependence <= _MOST_SHARE_UNKNOWN * np.diagonal(cov, 0, 1, 2))
    if is_restricted and not members.converged.all() and len(projection.columns.x):
        lost |= projection.confounded()
    return _Expansion(cov, of_cov, slopes, np.nan_to_num(spread), lost & np.any(projection.columns.moves != 0, axis=1))


def _restricted_fit(fitted: FitRecord, weights: np.ndarray, exact: bool) -> FitRecord:
    """The record with the restricted likelihood's maximum as its result, at these working weights."""
    members = fitted._kept("This").members
    parts = [
        (chosen, _restricted_result(part, weights[np.isin(members, chosen)], exact))
        for chosen, part in parts_of(fitted, "This")
    ]
    restricted = dataclasses.replace(fitted, result=merged(parts), _aliases=None, _saved_modes=None)
    vars(restricted).update(_all_effects=all_effects(fitted), _aliased_covariance=None)
    return restricted


def _restricted_result(fitted: FitRecord, weights: np.ndarray, exact: bool) -> Fit:
    """The REML fit of one set of groups.

    It starts from the estimates, but with no deviation at 0, which is a saddle if the maximum has left the bound.
    """
    model, kept, result = require_mixed(fitted, "This"), fitted._kept("This"), fitted.result
    (*data, effects), shares = fitted._data("This")
    taken, real = (np.s_[:], True) if fitted._grouping is None else fitted._grouping.padded_rows(kept.members)
    layout, theta = result._labels.layout, np.array(result._flat(result._params))
    rows, columns = model.places
    diagonal = np.flatnonzero(layout.mask([RANDOM], ""))[rows == columns]
    working = weights[taken] * real
    with np.errstate(all="ignore"):  # the error of one level's effect, from its own rows
        errors = np.sqrt(effects.n_levels / np.sum(working[..., None, :] * effects.z**2, axis=-1))
    is_zero = result._on_bound[..., diagonal] & (theta[..., diagonal] == 0) & np.isfinite(errors)
    theta[..., diagonal] = np.where(is_zero, errors / 3, theta[..., diagonal])
    start = jax.tree.map(np.asarray, layout.assemble(layout.split(theta)))
    changes = {"params": start, "starts": None, "stderr": True, "max_steps": _MOST_STEPS}
    changes |= {} if fitted._grouping is None else {"over": ("data", "params"), "progress": False}
    data.append(effects if exact else replaced(effects, working=working))
    found = fitted._fitted_again(replaced(model, reml=True), tuple(data), shares, changes)
    # Where one variance dwarfs another, rounding stalls the last steps. The point is then as good as the digits allow.
    found = jax.device_get(found)
    return replaced(found, cov=np.where((found.status == Status.STALLED)[..., None, None], result.cov, found.cov))


def _at_variances_of(restricted: FitRecord, fitted: FitRecord, parameters: tuple[Parameter, ...]) -> Any:
    """The fit's own means, with the restricted fit's dispersion."""
    if not _weight_rates(fitted, parameters):
        return parameters
    return parameters[0], fixed_parameters(restricted)[1]
