"""A second climb, for a model that knows where another maximum of its likelihood may lie."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from likelihax.engine.data.problem import Problem
from likelihax.engine.data.rows import Chunk
from likelihax.engine.objective.likelihood import Likelihood
from likelihax.engine.objective.objective import Objective
from likelihax.engine.status import Status
from likelihax.engine.verdict.outcome import Outcome
from likelihax.support.execution.control import loop, select, xp
from likelihax.support.numerics.linalg import epsilon


def rival_of(problem: Problem, objective: Objective, u: Array) -> tuple[Array, Array]:
    """The coordinates of the model's other start, and whether it is worth a try. With `tol=0` none is."""
    inner, is_promising = objective.likelihood.reduce(_rival, u)
    rival = objective.transform.inside(objective.transform.to_free(inner, objective.anchor))
    return rival, is_promising & (problem.tol > 0) & xp.all(xp.isfinite(rival))


def _rival(likelihood: Likelihood, chunk: Chunk, u: Array) -> tuple[Array, Array]:
    layout = likelihood.transform.layout
    params, is_promising = likelihood.model.rival(layout.unravel(likelihood.inner(u)), *chunk[:2])
    return layout.ravel(params), is_promising


def beside_rival(
    problem: Problem, judge: Callable[..., Outcome], objective: Objective, start: Array, max_steps: Array
) -> Outcome:
    """`judge` from the start, and then from its end's rival; the higher of the two. A loop compiles it only once."""

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        best, height, u, is_first, _ = state
        found = judge(objective, u, max_steps - best.steps)
        value = objective.value(end := objective.transform.inside(objective.free(found.theta)))
        is_better = is_first | ((value > height + epsilon(u) ** 0.5) & (found.status < Status.NONFINITE))
        best = select(is_better, found, best)._replace(steps=best.steps + found.steps)
        rival, is_promising = rival_of(problem, objective, end)
        return best, value, rival, np.False_, is_first & is_promising & (best.steps < max_steps)

    theta, zero = objective.anchor, np.int32(0)
    unjudged = Outcome.plain(theta, zero, zero, xp.outer(theta, theta))
    return loop(lambda state: state[-1], advance, (unjudged, xp.zeros_like(problem.tol), start, np.True_, np.True_))[0]
