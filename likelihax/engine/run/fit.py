"""Fit one model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from likelihax.engine.data.chunks import borrowing
from likelihax.engine.data.devices import is_remote
from likelihax.engine.data.problem import Problem
from likelihax.engine.parameters.constraints import Constraint
from likelihax.engine.pipeline.implicit import with_derivatives, without_derivatives
from likelihax.engine.pipeline.passes import first_pass, second_pass, solve
from likelihax.engine.protocol import Loglik
from likelihax.engine.results import report
from likelihax.engine.results.assembly import labelled, unlabelled_fit
from likelihax.engine.results.fit import Fit
from likelihax.engine.run import route
from likelihax.engine.run.dispatch import compiled, controlled, is_eager
from likelihax.engine.run.post_mortem import post_mortem
from likelihax.engine.setup import validation
from likelihax.engine.setup.arguments import make_problem
from likelihax.engine.setup.user_code import examined
from likelihax.engine.status import PENDING, FitWarning, Status, is_converged
from likelihax.engine.verdict.outcome import Outcome
from likelihax.support.display.group_labels import GroupLabels
from likelihax.support.trees import Tree, is_traced, replaced
from likelihax.support.warning import warn


def fit(
    loglik: Loglik,
    params: Tree,
    data: Any,
    *,
    method: Any = "auto",
    weights: Any = None,
    penalty: Any = None,
    constraints: Mapping[str, Constraint] | Constraint | None = None,
    names: Mapping[str, Any] | None = None,
    stderr: bool | str = "auto",
    starts: int | None = None,
    key: Array | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    chunk_size: int | None = None,
) -> Fit:
    """Maximise Σᵢ weightsᵢ · loglik(params, data)ᵢ − penalty(params), and say whether the answer can be trusted.

    It works under `jit`, `vmap` and `grad`. On concrete values, a fit that did not converge issues a `FitWarning`.

    Args:
        loglik: A function that returns one term for each row, a scalar total, or a dict or tuple of such parts; or a
            model such as `GDA()`.
        params: The start, as any pytree in natural units, or a function of the data. None takes the model's `init`.
        data: Any pytree. Lists of numbers and data frames become arrays; leaves that are not numbers are static.
        method: "auto", "newton", "lbfgs", "bfgs", "closed_form", "em", an optax optimiser, or `minibatch` of one.
        weights: Frequency weights: weight 2 is the row twice. For parts, they go by part in the same structure.
        penalty: `ridge`, `lasso`, `firth`, `pseudocounts`, a function of the parameters, or a list of these.
        constraints: Paths such as "scale", "mix.mean" or "coef[2]", each mapped to a constraint.
        names: Labels for the entries of a leaf, as in `{"coef": ["age", "sex"]}`.
        stderr: Whether to compute standard errors; "auto" does where the Hessian is affordable.
        starts: Try this many starts, the given one first, and keep the best converged fit.
        key: The random key for `starts` and `minibatch`; by default `jax.random.key(0)`.
        tol: The gain that may be left, per unit of weight; by default the rounding level. 0 runs exactly `max_steps`.
        max_steps: The most steps to take.
        chunk_size: Declares that the rows are independent, and evaluates this many at a time.

    >>> def normal(p, x):
    ...     return jax.scipy.stats.norm.logpdf(x, p["mean"], jnp.sqrt(p["var"]))
    >>> result = lhx.fit(normal, {"mean": 0, "var": 1}, [0, 2, 4, 6], constraints={"var": lhx.positive()})
    >>> print(f"{result.params['mean']:.3f} {result.params['var']:.3f} {result.stderr['mean']:.3f}")
    3.000 5.000 1.118
    """
    problem = make_problem(**locals())  # which are just the arguments, as long as this line comes first
    validation.check_start(problem)
    remote = is_remote(problem.rows)
    if not remote:
        validation.check_data(problem)
    result = problem.model.choose(problem, run_fit) if problem.plan.hooks.choose else run_fit(problem)
    if remote and not is_traced(result) and np.asarray(result.status) == Status.NONFINITE:
        # This moves the data to the host, so it waits until something is known to be wrong.
        validation.check_data(problem)
    warn_unless_converged(result)
    return result


def require_options_of_fit(caller: str, options: Mapping[str, Any]) -> None:
    known = fit.__kwdefaults__ or {}
    if unknown := sorted(options.keys() - known.keys()):
        raise TypeError(f"{caller} has no argument {unknown[0]!r}. From fit it takes {', '.join(known)}.")


def run_fit(problem: Problem) -> Fit:
    """The `Fit` of one checked problem, with a diagnosis if it is concrete and failed."""
    problem = examined(problem) if problem.fingerprint is None else problem
    if not is_eager(problem):
        return labelled(problem, compiled(_differentiable, problem))
    borrows = problem.plan.platform == "cpu" and problem.rows.chunk_size and not route.choose(problem).in_numpy
    ready = replaced(problem, rows=borrowing(problem.rows)) if borrows else problem
    # The second pass takes several times as long to compile as the first, and most fits never need it.
    result = controlled(first_fit, ready)
    if (status := np.asarray(result.status).item()) == PENDING:
        result = controlled(second_fit, ready, result)
        status = np.asarray(result.status).item()
    result = labelled(problem, result)
    if status == Status.CONVERGED:
        return result
    return replaced(result, _labels=replaced(result._labels, diagnosis=post_mortem(problem, result)))


def warn_unless_converged(result: Fit, detail: str = "", groups: GroupLabels | None = None) -> None:
    fails = not is_traced(result.status) and not is_converged(np.asarray(result.status)[()]).all()
    if (fails or result._labels.diagnosis) and not is_traced(result):
        warn(report.failure(result, groups) + detail, FitWarning)


def first_fit(problem: Problem, *_: None) -> Fit:
    """The `Fit` after the first pass, whose status may be pending."""
    return unlabelled_fit(problem, first_pass(problem))


def second_fit(problem: Problem, first: Fit, *_: None) -> Fit:
    """The `Fit` after the second pass, which goes on from where the first ended."""
    theta = problem.layout.ravel(first._params)
    outcome = Outcome.plain(theta, first.status, first.steps, None)._replace(objective=first.objective)
    return unlabelled_fit(problem, second_pass(problem, outcome))


def _differentiable(problem: Problem) -> Fit:
    """The `Fit` after both passes, with its implicit derivatives attached."""
    outcome = without_derivatives(solve, problem, refuses=not problem.plan.differentiation.twice)
    return unlabelled_fit(problem, with_derivatives(problem, outcome))
