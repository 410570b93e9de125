"""Rebuild the problem behind a `Fit`, and make sure that it is the same one."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.compiler import Compiler
from likelihax.engine.intake import take_in
from likelihax.engine.objective import Objective
from likelihax.engine.penalties import as_penalties
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import Loglik
from likelihax.engine.result import Fit
from likelihax.engine.rows import first_theta
from likelihax.engine.verdict.local import SIGNIFICANT, level_at
from likelihax.support.linalg import epsilon
from likelihax.support.trees import is_traced


class Refit(NamedTuple):
    problem: Problem  # which starts at the estimate
    compiler: Compiler
    matches: Array  # can be False only when traced


def require_fit(result: Any, caller: str) -> None:
    if not isinstance(result, Fit):
        raise ValueError(f"{caller} takes the Fit that lhx.fit returned, but was given {type(result).__name__}.")


def refit(caller: str, loglik: Loglik, result: Fit, data: Any, weights: Any, penalty: Any, **options: Any) -> Refit:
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
    problem, _ = take_in(
        loglik,
        result.params,
        data,
        weights=weights,
        penalty=as_penalties([result._penalty, penalty]),
        chunk_size=labels.chunk_size,
        layout=labels.layout,
        **options,
    )
    compiler = Compiler.of(problem)
    agrees, found = compiler.run(_reproduces, problem, jnp.stack([result.loglik, result.objective]))
    if not is_traced(agrees) and not np.all(agrees):
        if agrees[0]:
            raise ValueError(f"The penalty differs from the fit's. Give {caller} only the function that the fit had.")
        raise ValueError(
            f"loglik, data and weights give a log-likelihood of {found:.10g} at the estimate, but the fit has "
            f"{result.loglik:.10g}. Pass {caller} the same ones as the fit, weights= included."
        )
    return Refit(problem, compiler, jnp.all(agrees))


def _reproduces(problem: Problem, reported: Array) -> tuple[Array, Array]:
    objective, u = Objective.at(problem, first_theta(problem))
    loglik = objective.loglik(u)
    found = jnp.stack([loglik, loglik - objective.penalty(u) - objective.kinks(u)])
    rounding = SIGNIFICANT * level_at(objective, u).noise + 1e3 * epsilon(u)
    close = jnp.abs(found - reported) <= objective.total_weight * rounding + 1e3 * epsilon(u) * jnp.abs(reported)
    # A fit without a finite log-likelihood has nothing to reproduce, and its status already says so.
    return close | ~jnp.isfinite(reported), loglik
