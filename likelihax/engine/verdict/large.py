"""What can be said without a Hessian: a few proofs that there is no maximum, and one that there is."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.constraints import Constraint, SumToZero
from likelihax.engine.objective import Objective
from likelihax.engine.penalties import Lasso, Ridge
from likelihax.engine.protocol import has


class Evidence(NamedTuple):
    runaway: Array  # over θ: entries that have no finite optimum
    redundant: Array  # over θ: entries that stand for an empty or a repeated hidden class
    strict: Array  # whether a point without gain is the one maximum


def weigh(objective: Objective, u: Array, tolerance: Array) -> Evidence:
    problem, chart, model = objective.problem, objective.chart, objective.problem.model
    runaway = _whole_estimate_runs_away(objective, u, tolerance)
    redundant = find_redundant(objective, u)
    if not all(isinstance(penalty, Ridge | Lasso) for penalty in problem.penalties):
        return Evidence(runaway, redundant, jnp.bool_(False))
    ridged = objective.strengths(Ridge) > 0
    if has(model, "rays"):
        unlimited = chart.where(lambda constraint: type(constraint) in (Constraint, SumToZero))
        may_rise, may_fall = map(chart.layout.ravel, objective.rows.all(objective.ask("rays", u)))
        # An empty column may go either way, which is flat and no ray.
        alone = (may_rise != may_fall) & unlimited & ~ridged & ~(objective.strengths(Lasso) > 0)
        runaway = jnp.where(jnp.any(alone), alone, runaway)
    spared = chart.layout.mask(getattr(model, "unpenalised", ()), "unpenalised")
    provable = getattr(model, "concave", False) and not chart.bounded.any()
    return Evidence(runaway, redundant, provable & jnp.all(ridged | spared | chart.fixed))


def find_redundant(objective: Objective, u: Array) -> Array:
    if has(objective.problem.model, "redundant"):
        chart = objective.chart
        return chart.layout.ravel(objective.rows.all(objective.ask("redundant", u))) & ~chart.fixed
    return jnp.zeros(objective.anchor.shape, bool)


def _whole_estimate_runs_away(objective: Objective, u: Array, tolerance: Array) -> Array:
    """Complete separation: doubling the unbounded entries loses nothing, although taking them back loses much."""
    if objective.problem.penalties_of(Lasso):
        return jnp.zeros(objective.anchor.shape, bool)
    ray = jnp.where(objective.chart.bounded, 0, u)
    here = objective.terms(u)
    grown, removed = (jnp.sum(objective.terms(u + factor * ray) - here) for factor in (1, -1))
    runs = (grown >= -tolerance) & (removed < -(np.finfo(u.dtype).eps ** 0.25))
    # A climb that merely stopped early also gains by doubling. At the end of a ray there is next to nothing to gain.
    return runs & (grown <= jnp.sqrt(tolerance)) & objective.chart.entries_of(ray != 0, objective.anchor)
