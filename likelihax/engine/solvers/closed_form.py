"""A model's closed form."""

from jax import Array

from likelihax.engine.objective.objective import Objective
from likelihax.engine.parameters.penalties import Pseudocounts
from likelihax.support.execution.kernels import kernel
from likelihax.support.trees import Tree


def smoothed(objective: Objective, statistics: Tree) -> Tree:
    if not objective.penalties_of(Pseudocounts):
        return statistics
    counts = objective.transform.layout.unravel(objective.strengths(Pseudocounts))
    return objective.likelihood.model.add_counts(statistics, counts)


@kernel
def closed_form(objective: Objective) -> Array:
    params = objective.likelihood.model.closed_form(
        smoothed(objective, objective.likelihood.prepared.totals.statistics)
    )
    return objective.transform.layout.ravel(params).astype(objective.anchor.dtype)
