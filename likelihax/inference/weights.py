"""What a weight stands for: so many copies of its row, or one row that counts for more."""

from typing import Any

import numpy as np

from likelihax.engine.data import members
from likelihax.engine.data.problem import Problem
from likelihax.engine.results.fit import Fit
from likelihax.engine.status import Pseudo, is_likelihood
from likelihax.support.execution.control import without_compiling, xp
from likelihax.support.inputs.settings import one_of
from likelihax.support.trees import is_traced, replaced

WEIGHT_KINDS = ("auto", "frequency", "sampling", "precision")


def are_whole(weights: Any) -> Any:
    """Whether all weights are whole numbers, and so can count rows. NaN, which fails its own fit, is ignored."""
    library = xp if is_traced(weights) else np
    weights = library.asarray(weights)
    return ~library.any(library.floor(weights) < weights)


def rows_are_draws(problem: Problem, weight_kind: str) -> Any:
    """Whether each row is one draw whatever its weight. "auto" decides once for a whole batch; it may be traced."""
    if one_of("weight_kind", weight_kind, WEIGHT_KINDS) == "precision" and not problem.plan.hooks.dispersions:
        raise ValueError(
            'weight_kind="precision" divides a dispersion, so it needs a Gaussian, gamma or inverse Gaussian '
            'regression whose dispersion is constant. Use "sampling", which also takes each row as one draw.'
        )
    weights = members.unmarked(problem.rows.weights)
    if weights is None:
        return np.False_
    return ~are_whole(weights) if weight_kind == "auto" else np.bool_(weight_kind != "frequency")


def copies_and_sizes(weights: Any, are_draws: Any) -> tuple[Any, Any]:
    """How many draws each row stands for, and the weight of each of them."""
    return xp.where(are_draws, xp.sign(weights), weights), xp.where(are_draws, weights, 1)


def marked_as_draws(result: Fit, are_draws: Any) -> Fit:
    """The fit, marked as having sampling weights where `are_draws`. It then has no AIC or ratio test."""

    def code(old: Any, are_draws: Any) -> Any:
        new = xp.where(are_draws, Pseudo.SAMPLING_WEIGHTS.value, Pseudo.NO.value).astype(old.dtype)
        return xp.where(is_likelihood(old) | (old == Pseudo.SAMPLING_WEIGHTS.value), new, old)

    return replaced(result, _pseudo=without_compiling(code, result._pseudo, are_draws))


def marked_as_quasi(result: Fit) -> Fit:
    """The fit, marked as a quasi-likelihood: every member of a batch, even one whose response is whole."""
    return replaced(
        result, _pseudo=without_compiling(lambda old: xp.full_like(old, Pseudo.QUASI.value), result._pseudo)
    )
