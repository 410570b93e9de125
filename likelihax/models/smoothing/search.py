"""Choose each curve's strength λ by the restricted marginal likelihood, in Laplace's approximation.

That is ℓ(β̂) − β̂'Sβ̂/2 + log|S|₊/2 − log|H + S|/2, for the prior's precision S and the information H. The search needs
only fits and their information, so it serves any regression.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from likelihax.engine.data import members
from likelihax.engine.data.members import Batched
from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.results import report
from likelihax.engine.results.fit import Fit
from likelihax.engine.setup.user_code import examined
from likelihax.inference.refit import Refit
from likelihax.models.regression.mixed.mixed import RANDOM
from likelihax.models.smoothing.prior import Curves, Wiggliness
from likelihax.models.smoothing.working import Quadratic
from likelihax.support.execution.control import each, xp
from likelihax.support.execution.cores import one_blas_thread
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.trees import replaced

STRAIGHT = 1e18  # The first fit is of lines, which needs no idea of the response's units.
_MOST_ROUNDS = 60
_UNDAMPED_ROUNDS, _DAMPED_SHARE = 15, 0.3  # After so many rounds, each takes only this share of its step.
_BENT_ROUNDS = 1  # A line shows nothing of what bending costs, so every curve is first made to bend.
_NEGLIGIBLE_DF = 1e-3
_PRICE_RANGE = 0.2, 5


class Smoothness(NamedTuple):
    """What the search found. Each array has the fit's batch axis first. Its fields are part of the saved format."""

    edf: Any  # (curves,): the trace of F = (H + S)⁻¹H over each one's entries
    reference_df: Any  # (curves,): that of 2F − F², for tests
    are_lines: Any  # (curves,)
    shrinkage: Any  # how many fewer degrees of freedom the fit has than free parameters
    marginal: Any  # the log-likelihood that was maximised
    has_settled: Any


def _expansions(again: Refit, steps: Any, _: None) -> tuple[Any, ...]:
    """The likelihood's gradient and information at each of the `steps` from the fit, without the prior.

    With them come each free coordinate's dθ/du, and the entry of θ that it belongs to.
    """
    problem, result, _matches = again
    objective, u = Objective.at(replaced(problem, penalty=problem.penalty[:-1]), result._flat(result._params))
    objective = objective.holding_entries(result._on_bound, u)
    gradients, informations = each(lambda step: objective.derivatives(u + step, with_value=False)[1:], steps)
    slopes = xp.diagonal(objective.jacobian(u)[objective.owners])
    return gradients * objective.total_weight, informations * objective.total_weight, slopes, objective.owners


class _Neighbourhood:
    """The likelihood near one round's fits, over the free coordinates. Arrays have a first axis for the fits.

    "Effects" are the regression's coefficients. The "tilted" coordinates are the dispersions and shapes, to which
    `Wiggliness` gives a slope or a power.
    """

    def __init__(self, problem: Problem, result: Fit, curves: Curves, strengths: np.ndarray) -> None:
        self.again, self.fits, layout = Refit(problem, result, None), report.as_members(result), problem.layout
        self.theta, self.strengths = self.fits._flat(self.fits._params), strengths
        no_step = np.zeros((len(strengths), 1, problem.transform.size))
        gradient, information, self.slopes, owners = self._expanded(no_step)
        self.information, self.owners = information[:, 0], owners[0].astype(int)

        nuisance = problem.plan.hooks.nuisance
        self.is_effect = is_effect = ~layout.mask(nuisance, "")[self.owners]
        self.tilted = np.flatnonzero(layout.mask([path for path in nuisance if path != RANDOM], "")[self.owners])
        effects = self.owners[is_effect]
        self.masks, roughness = curves.entries[:, effects], (curves.entries * curves.roughness)[:, effects]
        self.wiggles = np.nan_to_num(np.where(roughness.any(axis=0), self.theta[:, effects], 0))

        information = self.information[:, is_effect][..., is_effect]
        target = gradient[:, 0, is_effect] + np.vecdot(information, self.wiggles[:, None])
        self.quadratic = Quadratic(information, target, roughness, epsilon(result.loglik))
        self.cov, self.log_det = self.quadratic.inverse_of(self.quadratic.penalised(strengths))
        self.influence = self.cov @ information  # F = (H + S)⁻¹H

    def _expanded(self, steps: np.ndarray) -> list[np.ndarray]:
        """The results of `_expansions` as finite float64 arrays, for `steps` that are (fits, steps, coordinates)."""
        shape, dtype = self.again.result.status.shape, self.again.result.loglik.dtype
        found = self.again.run(_expansions, steps.reshape(*shape, *steps.shape[1:]).astype(dtype))
        parts = (np.asarray(part, float).reshape(len(steps), *part.shape[len(shape) :]) for part in found)
        return [np.nan_to_num(part, posinf=0, neginf=0) for part in parts]

    def changes(self) -> np.ndarray:
        """tr((H + S)⁻¹dH), as the coefficients follow each log λ, and then each dispersion, in turn.

        dH is a finite difference, so no family needs third derivatives.
        """
        is_effect, count = self.is_effect, len(self.masks)
        pulls = self.strengths[..., None] * self.quadratic.roughness * self.wiggles[:, None]
        pulls = np.concatenate([pulls, self.information[:, self.tilted][..., is_effect]], axis=1)
        moves = np.zeros((*pulls.shape[:2], len(is_effect)))
        moves[..., is_effect], moves[:, count + np.arange(len(self.tilted)), self.tilted] = -pulls @ self.cov, 1
        lengths = np.sqrt(np.abs(np.sum(moves @ self.information * moves, axis=2)))  # in standard errors
        steps = 10 * self.quadratic.eps**0.25 / np.where(lengths > 0, lengths, np.inf)
        steps[:, count:] = np.minimum(steps[:, count:], 0.01)
        ahead = self._expanded(moves * steps[..., None])[1][:, :, is_effect][..., is_effect]
        traces = np.sum((ahead - self.quadratic.information[:, None]) * self.cov[:, None], axis=(2, 3))
        return traces / np.where(steps > 0, steps, 1)

    def tilts(self, changes: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
        """(fits, 2, p): the slopes and powers of `Wiggliness`, from those changes for the dispersions."""
        tilts, entries = np.zeros((len(changes), 2, len(is_positive))), self.owners[self.tilted]
        per_unit = np.where(is_positive[entries], self.theta[:, entries], 1) / self.slopes[:, self.tilted]
        # A tilt would keep an entry off its bound.
        matters = (np.abs(changes) > _NEGLIGIBLE_DF) & ~self.fits._on_bound[:, entries]
        tilts[:, is_positive[entries].astype(int), entries] = np.where(matters, -changes / 2 * per_unit, 0)
        return tilts

    def smoothness(self, are_lines: np.ndarray, has_settled: np.ndarray) -> Smoothness:
        """The degrees of freedom and the marginal likelihood at this round's strengths."""
        edf, roughness = np.diagonal(self.influence, 0, 1, 2), self.quadratic.roughness
        precisions, is_wiggle = self.strengths @ roughness, roughness.any(axis=0)
        marginal = self.fits.loglik - np.sum(precisions * self.wiggles**2, axis=1) / 2
        marginal += (np.log(precisions[:, is_wiggle]).sum(axis=1) - self.log_det) / 2
        marginal += np.sum(~is_wiggle) * np.log(2 * np.pi) / 2
        reference = 2 * edf - np.sum(self.influence * self.influence.mT, axis=2)
        shrinkage = np.sum(1 - edf[:, is_wiggle], axis=1)
        return Smoothness(edf @ self.masks.T, reference @ self.masks.T, are_lines, shrinkage, marginal, has_settled)


def with_smoothness(problem: Problem, curves: Curves, run: Callable[[Problem], Fit]) -> tuple[Fit, Smoothness]:
    """The fit, or batch, at the best strengths, and what is known of those.

    Each round fits at the current strengths with `run`, and then chooses new ones on the quadratic working model. The
    problem's last penalty must be a `Wiggliness`, which each round replaces.
    """
    is_batch = members.is_batched(problem)
    problem = examined(problem, members.member_shapes(problem))
    count, dtype = members.batch_size_of(problem) if is_batch else 1, problem.rows.dtype
    strengths = np.full((count, len(curves.entries)), STRAIGHT) / curves.roughness.max() ** 0.5
    prices, tilts = np.ones(strengths.shape), np.zeros((count, 2, len(curves.roughness)))
    is_searching, are_lines, start = np.ones(count, bool), np.ones(strengths.shape, bool), problem.start
    tolerance = max(_NEGLIGIBLE_DF, 50 * np.finfo(dtype).eps ** 0.5)  # in degrees of freedom

    def marked(array: Any) -> Any:
        return Batched(array) if is_batch else array

    for round_number in range(_MOST_ROUNDS):
        numbers = np.concatenate([(strengths @ (curves.entries * curves.roughness))[:, None], tilts], axis=1)
        prior = Wiggliness(marked(numbers.astype(dtype) if is_batch else numbers[0].astype(dtype)))
        current = replaced(problem, start=start, penalty=(*problem.penalty[:-1], prior))
        result = run(current)
        with np.errstate(all="ignore"), one_blas_thread():
            near = _Neighbourhood(current, result, curves, strengths)
            changes = near.changes()
            # H moves with the coefficients, which makes each degree of freedom dearer or cheaper.
            wiggle_df = np.diagonal(near.influence, 0, 1, 2) @ (near.quadratic.roughness > 0).T
            new_prices = np.clip(1 - changes[:, : prices.shape[1]] / wiggle_df, *_PRICE_RANGE)
            prices = np.where(wiggle_df > _NEGLIGIBLE_DF, new_prices, prices)
            proposed, lines, moved = near.quadratic.best(strengths, prices, round_number < _BENT_ROUNDS)
            new_tilts = near.tilts(changes[:, prices.shape[1] :], problem.transform.limits[0] == 0)
        moved += np.abs(new_tilts - tilts).sum(axis=(1, 2))
        are_lines = np.where(is_searching[:, None], lines, are_lines)
        is_moving = (moved > tolerance) | (round_number < _BENT_ROUNDS)
        is_searching &= is_moving & (near.fits.converged | near.fits._at_supremum)
        if not is_searching.any() or round_number == _MOST_ROUNDS - 1:
            break
        share = 1 if round_number < _UNDAMPED_ROUNDS else _DAMPED_SHARE
        strengths = np.where(is_searching[:, None], strengths ** (1 - share) * proposed**share, strengths)
        tilts = np.where(is_searching[:, None, None], tilts + share * (new_tilts - tilts), tilts)
        # The next round starts from this fit, unless that is on a bound, from which no gradient leads away.
        is_inside = not near.fits._on_bound.any() and np.all(near.fits.converged)
        start = jax.tree.map(marked, problem.layout.assemble(result._params)) if is_inside else problem.start
    if problem.plan.hooks.choose:
        result = current.model.choose(current, run)
    with np.errstate(all="ignore"):
        smoothness = near.smoothness(are_lines, ~is_searching)
    return result, smoothness if is_batch else jax.tree.map(lambda array: array[0], smoothness)
