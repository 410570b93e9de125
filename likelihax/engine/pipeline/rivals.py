"""A second climb, for a model that knows where another maximum of its likelihood may lie."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.status import Status
from likelihax.engine.verdict.outcome import Outcome
from likelihax.support.execution.control import loop, select, xp
from likelihax.support.numerics.linalg import epsilon


def beside_rival(
    problem: Problem, judge: Callable[..., Outcome], objective: Objective, start: Array, max_steps: Array
) -> Outcome:
    """The better of two outcomes of `judge`: from `start`, and from the model's rival start if that is promising.

    The two are turns of one loop, so that `judge` compiles only once.
    """

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        best, best_value, u, is_first, _ = state
        outcome = judge(objective, u, max_steps - best.steps)
        end = objective.transform.inside(objective.free(outcome.theta))
        loglik, rival, is_promising = objective.likelihood.with_rival(objective.inner(end))
        value = (loglik - objective.smooth_penalty(end)) / objective.total_weight
        rival = objective.transform.inside(objective.transform.to_free(rival, objective.anchor))
        is_better = is_first | ((value > best_value + epsilon(u) ** 0.5) & (outcome.status < Status.NONFINITE))
        best = select(is_better, outcome, best)._replace(steps=best.steps + outcome.steps)
        return best, value, rival, np.False_, is_first & is_promising & (best.steps < max_steps) & (problem.tol > 0)

    theta, zero = objective.anchor, np.int32(0)
    unjudged = Outcome.plain(theta, zero, zero, xp.outer(theta, theta))
    return loop(lambda state: state[-1], advance, (unjudged, xp.zeros_like(problem.tol), start, np.True_, np.True_))[0]
