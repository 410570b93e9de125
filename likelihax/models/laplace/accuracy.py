"""The check of Laplace's approximation that follows a concrete fit, by importance sampling.

The *gap* is the exact log-likelihood less the approximate one.
"""

from typing import Any

import jax
import numpy as np

from likelihax.engine.data import members
from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.results import report
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.labels import Choice
from likelihax.engine.run.batch.each_member import run_each
from likelihax.engine.run.dispatch import controlled
from likelihax.engine.status import Status, is_converged
from likelihax.models.flags import flagged
from likelihax.models.laplace.importance import ROUNDS, Sample, jackknife, sample_weights
from likelihax.support.execution.kernels import kernel
from likelihax.support.trees import Tree, replaced
from likelihax.support.warning import shown

_METHOD = "The latent variables are integrated out by Laplace's approximation"
UNCHECKED = Choice(1, False, False, f"{_METHOD}, which is unchecked under jit, vmap and grad.")
# A gap grows with about the square of a variance, so a smaller one cannot rise by 1 within a standard error.
_NEGLIGIBLE = 0.25
_STEP = 0.01  # in standard errors, for the gap's slope
_MARGIN = 2  # how many Monte Carlo errors are taken off an estimate's move


def checked(problem: Problem, result: Fit) -> Fit:
    """The fit with a note on its approximation, and with flags where the integral's maximum is over an error away."""
    fits: Any = report.as_members(result)
    theta, converged = fits._flat(fits._params), is_converged(fits.status)
    if not converged.any():
        return _with_note(_diagnosed(problem, result), f"{_METHOD}.")
    sample = _sample_at(problem, theta, np.arange(len(theta)))
    gap, error = jackknife(sample.gaps)
    is_checked = converged & ~sample.is_degenerate & np.isfinite(error)
    result = _with_note(result, _note(is_checked, converged, gap, error, bool(result.status.ndim)))
    suspects = np.flatnonzero(is_checked & (np.abs(gap) > _NEGLIGIBLE))
    if result.cov is None or not suspects.size:
        return result
    is_moved = np.zeros(theta.shape, bool)
    is_moved[suspects] = _moves(problem, theta, np.nan_to_num(fits.cov), sample.gaps, suspects) > 1
    if not is_moved.any():
        return result
    names = shown([result.names[entry] for entry in np.flatnonzero(is_moved.any(axis=0))], form=str)
    reason = (
        f"Laplace's approximation is poor for these data: the exact likelihood would move {names} by more than a "
        "standard error. The data say too little about each latent variable, as a few binary rows do. For independent "
        "groups with one or two effects each, lhx.marginal integrates exactly."
    )
    return flagged(result, is_moved, reason)


def _with_note(result: Fit, note: str) -> Fit:
    return replaced(result, _labels=replaced(result._labels, choice=Choice(1, False, False, note)))


def _note(is_checked: np.ndarray, converged: np.ndarray, gap: np.ndarray, error: np.ndarray, is_batch: bool) -> str:
    """The summary's sentence on the size of the gap, or on why it is unknown."""
    unchecked = f"{_METHOD}, which is unchecked{{}}: the weights of importance sampling degenerate."
    if (converged & ~is_checked).any():
        return unchecked.format(f" in {np.sum(converged & ~is_checked):,} of the fits" * is_batch)
    if is_batch:
        return f"{_METHOD}. By importance sampling, it is off by {np.abs(gap[converged]).max():.2f} at most."
    return (
        f"{_METHOD}. By importance sampling, the exact log-likelihood less this one is {gap[0]:.2f} ± {error[0]:.2f}."
    )


def _moves(problem: Problem, theta: np.ndarray, cov: np.ndarray, gaps: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """(chosen, p): Newton's step to the integral's maximum, in standard errors, less a Monte Carlo margin.

    Along column j of the covariance over that entry's error, the gap's slope is just entry j's move. Every point
    takes the same random numbers, so the differences are smooth.
    """
    errors, moves = np.sqrt(np.diagonal(cov, 0, 1, 2)), np.zeros(theta[chosen].shape)
    for entry in np.flatnonzero((errors[chosen] > 0).any(axis=0)):
        axis = cov[:, entry] / np.where(errors[:, entry] > 0, errors[:, entry], np.inf)[:, None]
        slope, slope_error = jackknife((_sample_at(problem, theta + _STEP * axis, chosen).gaps - gaps[chosen]) / _STEP)
        moves[:, entry] = np.abs(slope) - _MARGIN * slope_error
    return moves


def _sample_at(problem: Problem, theta: np.ndarray, chosen: np.ndarray) -> Sample:
    """The importance sample of each `chosen` fit at its row of `theta`, in NumPy."""
    if not members.is_batched(problem):
        return jax.tree.map(lambda part: np.asarray(part)[None], controlled(_sample_of, problem, theta[0], None))
    return jax.tree.map(np.asarray, run_each(_sample_of, problem, theta, None, chosen, is_careful=False))


def searched(problem: Problem, theta: Any) -> Any:
    """The model with its mode at these parameters, by the kernel that the fit has compiled."""
    return Objective.at(problem, theta)[0].likelihood.searched(theta).model


def _sample_of(problem: Problem, theta: Any, _: None) -> Sample:
    """One fit's importance sample, with the same random numbers at every call."""
    key = np.zeros(2, np.uint32)
    return sampled(searched(problem, theta), problem.rows.data, theta, key, np.int32(ROUNDS), layout=problem.layout)


@kernel
def sampled(model: Any, data: Tree, theta: Any, key: Any, turns: Any, *, layout: Layout) -> Sample:
    """The importance sample at θ, for a model that holds its mode there."""
    return sample_weights(model._joint(layout.unravel(theta), data), model._mode, key, turns)


def _diagnosed(problem: Problem, result: Fit) -> Fit:
    """The fit, with a diagnosis added if it is a single one and `NONFINITE`."""
    if result.status.ndim or np.asarray(result.status) != Status.NONFINITE:
        return result
    faults = controlled(_faults_of, problem, result._flat(result._params))
    reasons = (
        "The joint density is not finite at the start of the parameters and of the latent variables. Start both where "
        "every term is possible.",
        "The search for the latent variables found no maximum. Each needs a density or data that bound it.",
        "The Hessian has entries that were not seen when its pattern was found, because a branch or an index depends "
        "on the latent variables. Multiply by a condition in place of nested jnp.where.",
        "The density is flat in some direction of the latent variables, or has no maximum there. Each needs a density "
        "or data that bound it, and a start away from a saddle.",
    )
    diagnosis = next((reason for reason, applies in zip(reasons, faults, strict=True) if applies), "")
    return replaced(result, _labels=replaced(result._labels, diagnosis=diagnosis or result._labels.diagnosis))


def _faults_of(problem: Problem, theta: Any) -> tuple[Any, ...]:
    return _faults(searched(problem, theta), problem.rows.data, theta, layout=problem.layout)


@kernel
def _faults(model: Any, data: Tree, theta: Any, *, layout: Layout) -> tuple[Any, ...]:
    """Whether each of the reasons in `_diagnosed` applies, in their order."""
    joint, mode, isfinite = model._joint(layout.unravel(theta), data), model._mode, jax.numpy.isfinite
    entries = joint.entries(mode)
    is_flat = ~isfinite(joint.band.factor(entries).log_determinant)
    return ~isfinite(joint.value(model._start)), ~isfinite(mode).all(), joint.misses_an_entry(mode, entries), is_flat
