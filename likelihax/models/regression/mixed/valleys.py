"""The careful test for a Cholesky factor whose early variance is all but 0.

The rows below can then turn between its column and theirs at almost no cost, and Newton's steps crawl round that
circle. So they are turned into the earlier columns, and their diagonal entries are held at 0.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array

from likelihax.engine.objective.objective import Objective
from likelihax.engine.parameters.transform import Transform
from likelihax.engine.status import Status
from likelihax.engine.verdict.careful import careful
from likelihax.engine.verdict.outcome import Outcome
from likelihax.support.execution.control import loop, xp
from likelihax.support.numerics.linalg import cholesky, epsilon

_STEPS_BETWEEN_LOOKS = 30


def triangles(transform: Transform) -> Iterator[np.ndarray]:
    """For each Cholesky factor of several rows, its flat positions as a matrix with −1 above the diagonal.

    There are none if an entry between the first and the last free diagonal ones is fixed.
    """
    diagonal, columns = transform.folds
    if transform.fixed[diagonal.min(initial=len(transform.fixed)) : diagonal.max(initial=0)].any():
        return
    first = 0
    while first < len(diagonal):
        size = int(columns[first].sum())
        if first + size > len(diagonal):  # The factor's last diagonal entry is fixed.
            return
        entries = np.full((size, size), -1)
        for column, mask in enumerate(columns[first : first + size]):
            entries[column:, column] = np.flatnonzero(mask)
        if size > 1:
            yield entries
        first += size


def _turned(objective: Objective, theta: Array) -> tuple[Array, Array]:
    """θ with the rows below each negligible pivot rotated into the earlier columns; and a mask of entries to hold."""
    information = objective.derivatives(objective.free(theta)).information
    curvatures = xp.put(xp.zeros_like(theta), objective.owners, xp.abs(xp.diagonal(information)))
    is_negligible = theta**2 * curvatures * objective.total_weight < epsilon(theta) ** 0.35
    held = xp.zeros(len(theta), bool)
    for entries in triangles(objective.transform):
        for pivot in range(len(entries) - 1):
            below, diagonal = entries[pivot + 1 :, pivot:], np.diagonal(entries)[pivot + 1 :]
            rows = xp.where(below >= 0, theta[below], 0)
            # The same covariance of those rows, with a last column of zeros.
            factor = xp.pad(xp.nan_to_num(cholesky(rows @ rows.T)[0]), ((0, 0), (0, 1)))
            turns = (
                is_negligible[entries[pivot, pivot]]
                & ~xp.all(is_negligible[below[below >= 0]])
                & ~held[diagonal[0]]
                & xp.any(factor != 0)
            )
            theta = xp.where(turns, xp.put(theta, below[below >= 0], factor[below >= 0]), theta)
            held = xp.where(turns, xp.put(held, diagonal, True), held)
    return theta, held


def careful_of_valleys(objective: Objective, start: Array, max_steps: Array) -> Outcome:
    """The careful test, in short runs. Between them, a fit that crawls is rotated and has entries held at 0."""
    if not list(triangles(objective.transform)):
        return careful(objective, start, max_steps)

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        last, u, held, _ = state
        verdict = careful(objective.holding(held, u), u, xp.minimum(max_steps - last.steps, _STEPS_BETWEEN_LOOKS))
        verdict = verdict._replace(steps=last.steps + verdict.steps)
        theta, to_hold = _turned(objective, verdict.theta)
        fails = (verdict.status >= Status.SINGULAR) & (verdict.status <= Status.STALLED)
        turns = fails & xp.any(to_hold[objective.owners] & ~held)
        goes_on = (turns | (verdict.status == Status.MAX_STEPS)) & (verdict.steps < max_steps)
        return verdict, objective.free(theta), held | to_hold[objective.owners], goes_on

    theta, zero = objective.anchor, np.int32(0)
    unjudged = Outcome.plain(theta, zero, zero, xp.outer(theta, theta))
    return loop(lambda state: state[3], advance, (unjudged, start, ~objective.moving, np.True_))[0]
