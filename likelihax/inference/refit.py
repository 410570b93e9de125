"""Rebuild the problem behind a `Fit`, single or batched, and make sure that it is the same one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.curvature.quadratic import SIGNIFICANT, level_at
from likelihax.engine.data import members
from likelihax.engine.data.problem import Problem
from likelihax.engine.hooks import has
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.parameters.penalties import as_penalties
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.batch.each_member import run_each
from likelihax.engine.run.dispatch import controlled
from likelihax.engine.setup.arguments import make_problem
from likelihax.engine.setup.user_code import examined
from likelihax.support.display.group_labels import GroupLabels
from likelihax.support.execution.control import xp
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.trees import Tree, arrays_of, is_traced, replaced

Over = str | Sequence[str]
_ROUNDING_UNITS = 1e3  # by which two evaluations of one log-likelihood may differ, beyond its measured noise


class OtherRows(ValueError):
    """Data that do not give a fit's log-likelihood."""

    def __init__(self, figures: str, remedy: str) -> None:
        super().__init__(f"loglik, data and weights give {figures}. {remedy}")
        self.figures = figures


class HoldsFit:
    """A `Fit` with more that is known of it, as `fit_frame` returns."""

    result: Fit
    _grouping: GroupLabels | None
    with_errors: Callable[..., Any]

    def _covariance(self, caller: str) -> Any:
        """Its `Covariance`, which knows which functions aliased columns leave estimable."""
        raise NotImplementedError

    def _beside(self, full: Any) -> tuple[Fit, Fit]:
        """Its fit and the larger one's, in forms whose likelihoods compare; or an error."""
        raise NotImplementedError


def groups_of(fitted: Any) -> GroupLabels | None:
    return fitted._grouping if isinstance(fitted, HoldsFit) else None


def as_fit(result: Any, caller: str) -> Fit:
    """The `Fit` itself, or the one that a formula's fit holds. Anything else is an error."""
    result = result.result if isinstance(result, HoldsFit) else result
    if not isinstance(result, Fit):
        raise ValueError(f"{caller} takes the Fit that lhx.fit returned, but was given {type(result).__name__}.")
    return result


def require_one(result: Fit, caller: str) -> Fit:
    if result.status.ndim:
        raise ValueError(
            f"{caller} takes one fit. Pick one with result[i], or map over the batch: "
            f"jax.vmap(lambda result, data: lhx.{caller}(loglik, result, data, ...))(batch, datasets)."
        )
    return result


class Refit(NamedTuple):
    """A fit with the problem that gave it."""

    problem: Problem  # It starts at the estimate. In a batch, the members' own arrays are marked.
    result: Fit
    matches: Any  # whether it reproduces the fit's objective, which can be False only when traced

    @property
    def is_batch(self) -> bool:
        return bool(self.result.status.ndim)

    def run(
        self,
        function: Callable[..., Tree],
        batched: Tree = None,
        shared: Tree = None,
        pending: np.ndarray | None = None,
    ) -> Tree:
        """`function(refit, batched, shared)` of the fit, or of each member, or of the `pending` ones.

        In a batch, `batched` has the batch axis.
        """
        per_member = replaced(self.result, _labels=None), self.matches, batched
        if self.is_batch:
            return run_each(_Answer(function), self.problem, per_member, shared, pending)
        return controlled(_Answer(function), self.problem, per_member, shared)


@dataclasses.dataclass(frozen=True)
class _Answer:
    """A function of a `Refit` as one of a problem. Equal functions give equal ones, and so share programs."""

    function: Callable[..., Tree]

    def __call__(self, problem: Problem, per_member: Tree, shared: Tree) -> Tree:
        result, matches, batched = per_member
        return self.function(Refit(problem, result, matches), batched, shared)


def refit(
    caller: str,
    loglik: Loglik,
    result: Fit,
    data: Any,
    weights: Any,
    penalty: Any,
    over: Over = "data",
    layout: Layout | None = None,
    are_fitted_rows: bool = False,
    **options: Any,
) -> Refit:
    """The problem that gave `result`, starting at its estimates. It is an error if that has another likelihood there.

    `over` is the one that fitted a batch, and `layout` may have other constraints than the fit's. If the data
    `are_fitted_rows` that no user has held since, only a user's own code can have changed, so only that is checked.
    """
    labels = result._labels
    if result.status.ndim > 1:
        raise ValueError(f"{caller} takes one batch axis, and this has {result.status.ndim}. Pick with result[i].")
    if labels.had_function_penalty and penalty is None:
        raise ValueError(
            f"This fit had a function as a penalty, which a Fit does not keep. Give it to {caller} as penalty=."
        )
    if result.status.ndim:
        given = list(over) if isinstance(over, list | tuple) else [over]
        options["over"] = [*given, "params", *["penalty"] * bool(arrays_of(result._penalty))]
    problem = make_problem(
        loglik.chosen(labels.choice) if has(loglik, "choose", "chosen") else loglik,  # type: ignore[attr-defined]
        result.params,
        data,
        weights=weights,
        penalty=as_penalties([result._penalty, penalty]),
        chunk_size=labels.chunk_size,
        layout=layout or labels.layout,
        **options,
    )
    again = Refit(examined(problem, members.member_shapes(problem)), result, None)
    if are_fitted_rows and not problem.plan.has_user_code:
        return again._replace(matches=np.ones(result.status.shape, bool))
    matches, same_loglik, found = again.run(_reproduces)
    if not is_traced(matches) and not np.asarray(matches).all():
        member = np.argmin(matches)
        if np.ravel(same_loglik)[member]:
            raise ValueError(f"The penalty differs from the fit's. Give {caller} only the function that the fit had.")
        raise OtherRows(
            f"a log-likelihood of {np.ravel(found)[member]:.10g} at the estimate, but "
            f"{f'fit {member}' if again.is_batch else 'the fit'} has {np.ravel(result.loglik)[member]:.10g}",
            f"Pass {caller} the same ones as the fit, weights={' and over=' * again.is_batch} included.",
        )
    return again._replace(matches=matches)


def _reproduces(again: Refit, *_: None) -> tuple[Array, Array, Array]:
    """Whether the objective and the log-likelihood are the fit's; whether the latter alone is; and its value."""
    objective, u = Objective.at(again.problem, first_theta(again.problem))
    loglik = objective.likelihood.value(objective.inner(u))
    reported = xp.stack([again.result.loglik, again.result.objective])
    found = xp.stack([loglik, loglik - objective.smooth_penalty(u) - objective.kinks(u) * objective.total_weight])
    rounding = SIGNIFICANT * level_at(objective, u).noise + _ROUNDING_UNITS * epsilon(u)
    close = xp.abs(found - reported) <= objective.total_weight * rounding + _ROUNDING_UNITS * epsilon(u) * xp.abs(
        reported
    )
    # A fit without a finite log-likelihood has nothing to reproduce, and its status already says so.
    agrees = close | ~xp.isfinite(reported)
    return xp.all(agrees), agrees[0], loglik
