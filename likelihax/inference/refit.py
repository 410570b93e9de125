"""Rebuild the problem behind a `Fit`, and make sure that it is the same one."""

from typing import Any

from jax import Array

from likelihax.engine.curvature.quadratic import SIGNIFICANT, level_at
from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.parameters.penalties import as_penalties
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.dispatch import controlled
from likelihax.engine.setup.arguments import take_in
from likelihax.engine.setup.user_code import examined
from likelihax.support.control import xp
from likelihax.support.linalg import epsilon
from likelihax.support.trees import is_traced


def require_fit(result: Any, caller: str) -> None:
    if not isinstance(result, Fit):
        raise ValueError(f"{caller} takes the Fit that lhx.fit returned, but was given {type(result).__name__}.")


def refit(
    caller: str, loglik: Loglik, result: Fit, data: Any, weights: Any, penalty: Any, **options: Any
) -> tuple[Problem, Array]:
    """The problem, which starts at the estimate; and whether it matches, which can be False only when traced."""
    require_fit(result, caller)
    if result.status.ndim:
        raise ValueError(
            f"{caller} takes one fit. Pick one with result[i], or map over the batch: "
            f"jax.vmap(lambda result, data: lhx.{caller}(loglik, result, data, ...))(batch, datasets)."
        )
    labels = result._labels
    if labels.had_function_penalty and penalty is None:
        raise ValueError(
            f"This fit had a function as a penalty, which a Fit does not keep. Give it to {caller} as penalty=."
        )
    problem = take_in(
        loglik,
        result.params,
        data,
        weights=weights,
        penalty=as_penalties([result._penalty, penalty]),
        chunk_size=labels.chunk_size,
        layout=labels.layout,
        **options,
    )
    problem = examined(problem)
    matches, same_loglik, found = controlled(_reproduces, problem, result.loglik, result.objective)
    if not is_traced(matches) and not matches:
        if same_loglik:
            raise ValueError(f"The penalty differs from the fit's. Give {caller} only the function that the fit had.")
        raise ValueError(
            f"loglik, data and weights give a log-likelihood of {found:.10g} at the estimate, but the fit has "
            f"{result.loglik:.10g}. Pass {caller} the same ones as the fit, weights= included."
        )
    return problem, matches


def _reproduces(problem: Problem, *figures: Array) -> tuple[Array, Array, Array]:
    objective, u = Objective.at(problem, first_theta(problem))
    loglik, reported = objective.likelihood.value(objective.inner(u)), xp.stack(figures)
    found = xp.stack([loglik, loglik - objective.smooth_penalty(u) - objective.kinks(u) * objective.total_weight])
    rounding = SIGNIFICANT * level_at(objective, u).noise + 1e3 * epsilon(u)
    close = xp.abs(found - reported) <= objective.total_weight * rounding + 1e3 * epsilon(u) * xp.abs(reported)
    # A fit without a finite log-likelihood has nothing to reproduce, and its status already says so.
    agrees = close | ~xp.isfinite(reported)
    return xp.all(agrees), agrees[0], loglik
