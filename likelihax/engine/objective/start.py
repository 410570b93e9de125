"""Where a fit starts."""

from typing import Any

import jax
from jax import Array

from likelihax.engine.data.chunks import subsample
from likelihax.engine.data.problem import Problem
from likelihax.engine.data.rows import Rows
from likelihax.support.execution.control import xp
from likelihax.support.execution.kernels import kernel


def first_theta(problem: Problem, key: Any = None) -> Array:
    """The flat natural start. Of tall data, `init` sees a subsample."""
    if problem.start is not None:
        return problem.layout.ravel(problem.start)
    # On a subsample, `refine` could make a row that it never saw impossible.
    return _init(problem.model, problem.rows, key, refined=problem.plan.refined and problem.rows.chunk_size is None)


@kernel
def _init(model: Any, rows: Rows, key: Any, *, refined: bool) -> Array:
    data, weights, *_ = subsample(rows).as_chunk()
    params = model.init(data, weights, key)
    params = model.refine(params, data, weights) if refined else params
    return xp.concatenate([xp.ravel(leaf) for leaf in jax.tree.leaves(params)]).astype(rows.dtype)
