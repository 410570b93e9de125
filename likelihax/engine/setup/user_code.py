"""Trace everything that a user may have written, on every call: to key its programs, and to learn its derivatives.

`jax.jit` keys a function by its identity. It then returns the old answer after a global that the function reads has
been edited, and compiles again for an identical lambda or optax optimiser. Tracing takes milliseconds.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax import Array

from likelihax.engine.data.problem import Differentiation, Problem
from likelihax.engine.hooks import Hooks
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.parameters.penalties import Firth, Penalty
from likelihax.engine.pipeline.closed_form import closed_form, find_degenerate
from likelihax.engine.setup.fingerprint import ClosesOverTracer, Fingerprint
from likelihax.engine.setup.validation import explaining_trace_errors
from likelihax.engine.solvers.em import em_step
from likelihax.engine.solvers.first_order import first_state, optax_step
from likelihax.support.trees import Tree, replaced, trace

# JAX remembers the trace of a scan's body or of an inner jit, but only within one value of this context.
trace_context = jax.make_user_context(None)
_CONTEXTS = itertools.count()
_NO_CODE = Fingerprint()
_NO_RULE = (NotImplementedError, TypeError, ValueError)  # what JAX raises where a derivative is missing


def examined(problem: Problem, member: Problem | None = None) -> Problem:
    """The problem with its fingerprint, and with the derivatives that JAX can take of its code.

    For a batch, `member` is one of its fits, perhaps as shapes.
    """
    member = member or problem
    if not problem.plan.has_user_code:
        return replaced(problem, fingerprint=_NO_CODE)
    if problem.plan.hooks.inputs.searches:
        member = replaced(member, model=member.model._outline).replanned(hooks=Hooks.of(member.model._outline))
    # A fresh context is always right, and slow. Code that needed one last time is not tried without it first.
    fingerprint, modes, needs_context = Fingerprint(), None, _cell("context", id(member.model))
    try:
        if not needs_context:
            fingerprint.add(_trace_everything(member))
        if needs_context or fingerprint.has_inner_function or fingerprint.has_custom_rule:
            fingerprint = Fingerprint(next(_CONTEXTS))
            with trace_context(fingerprint.context):
                fingerprint.add(_trace_everything(member))
                if fingerprint.has_custom_rule:
                    modes, traces = _try_derivatives(member)
                    fingerprint.add(traces)
            needs_context[:] = [True] * (fingerprint.has_inner_function or fingerprint.has_custom_rule)
        fingerprint.add(jax.tree.structure(member.penalties_of(object)))
    except ClosesOverTracer:
        return problem.replanned(differentiation=_checked(member, _try_derivatives(member)[0]))
    if modes is None:
        known = _cell("modes", hash(fingerprint), member.rows.dtype)
        modes = known[0] if known else _try_derivatives(member)[0]
        known[:] = [modes]
    modes = modes._replace(
        calls_lapack=fingerprint.calls_lapack and problem.plan.platform == "cpu", calls_python=fingerprint.calls_python
    )
    return replaced(problem, fingerprint=fingerprint).replanned(differentiation=_checked(member, modes))


@functools.lru_cache(maxsize=256)
def _cell(*key: Any) -> list[Any]:
    """A mutable list that is cached under this key. The key holds only numbers, which keep nothing alive."""
    return []


def _checked(problem: Problem, modes: Differentiation) -> Differentiation:
    """`modes`, unless the problem needs a derivative that they lack."""
    if not modes.twice and problem.penalties_of(Firth):
        raise ValueError("firth() needs higher derivatives than JAX can take of this log-likelihood. Use ridge.")
    return modes


def _trace(function: Callable[[Problem, Objective, Array], Tree], problem: Problem) -> Any:
    """The jaxpr of `function` at a symbolic point, so that a fit and a refit from its estimate share a fingerprint."""

    def at(given: tuple[Any, ...]) -> Tree:
        problem, theta, u = given
        return function(problem, Objective.of(problem).anchored(theta), u)

    sizes = problem.layout.size, problem.transform.size
    points = (jax.ShapeDtypeStruct((size,), problem.rows.dtype) for size in sizes)
    return trace(at, (replaced(problem.on_rows_in_memory(), start=None if problem.start is None else ()), *points))[0]


def _all_but_firth(problem: Problem) -> tuple[Penalty, ...]:
    """The caller's penalties without Firth's, which holds no user code and needs derivatives that may not exist."""
    return tuple(penalty for penalty in problem.penalty if not isinstance(penalty, Firth))


@explaining_trace_errors()
def _trace_everything(problem: Problem) -> Any:
    return _trace(_call_everything, problem)


def _call_everything(problem: Problem, objective: Objective, u: Array) -> Tree:
    """The result of every hook, penalty and optimiser that the fit may call, so that one trace holds them all."""
    plan, likelihood, hooks, theta = problem.plan, objective.likelihood, objective.hooks, objective.anchor
    totals = likelihood.prepared.totals
    results: list[Tree] = [totals, likelihood.shift(theta, 1), likelihood.terms(theta)]
    if likelihood.summarised:
        results.append(replaced(likelihood, summarised=False).terms(theta))
    if hooks.statistics and hooks.inputs.mergeable and not hooks.hidden:
        results.append(problem.model.merge(totals.statistics, totals.statistics))
    if objective.penalties:
        plain = replaced(objective, penalty=_all_but_firth(problem))
        results += [plain.smooth_penalty(u), objective.kinks(u)]
    if problem.start is None:
        results += [first_theta(problem), plan.starts and first_theta(problem, problem.key)]
    results += [
        hooks.derivatives and likelihood.derivatives(u),
        hooks.first_stride and likelihood.first_stride(theta[0]),
        hooks.curvatures and likelihood.ask("curvatures", u),
        [likelihood.everywhere(hook, u) for hook in ("rays", "redundant") if getattr(hooks, hook)],
        plan.method.by_closed_form and em_step(objective, theta),
    ]
    if not plan.method.iterative:
        results += [closed_form(objective), hooks.degenerate and find_degenerate(objective, theta)]
    if problem.optimizer is not None:
        state = first_state(problem.optimizer, u, on=problem.transform)
        results += [state, optax_step(problem.optimizer, problem.transform, jnp.sum, u, state, jnp.sum(u), u)]
    return results


def _try_derivatives(problem: Problem) -> tuple[Differentiation, list[Any]]:
    """Which derivatives exist, and their traces. With none, the fit goes ahead, and JAX says what is missing."""
    traces: list[Any] = []
    plain = replaced(problem, penalty=_all_but_firth(problem))

    def exists(function: Callable[[Objective, Array], Tree], problem: Problem) -> bool:
        with contextlib.suppress(*_NO_RULE):
            traced = _trace(lambda _, objective, u: function(objective, u), problem)
            if "custom_lin" not in _primitives_of(traced):  # A custom_vjp in forward mode fails only when it compiles.
                traces.append(traced)
                return True
        return False

    forward = exists(lambda objective, u: jax.jvp(objective.value, (u,), (u,)), plain)
    for reverse in (True, False):
        modes = Differentiation(reverse, forward, True)
        if not (reverse or forward):
            break
        if exists(Objective.derivatives, problem.replanned(differentiation=modes)):
            return modes, traces
        if not reverse or exists(Objective.gradient, plain):
            return modes._replace(twice=False), traces
    return Differentiation(), traces


def _primitives_of(jaxpr: Any) -> set[str]:
    """The names of the operations in a jaxpr, and in those nested in it."""
    equations = getattr(jaxpr, "jaxpr", jaxpr).eqns
    inner = (part for equation in equations for part in jax.extend.core.jaxprs_in_params(equation.params))
    return {equation.primitive.name for equation in equations}.union(*map(_primitives_of, inner))
