"""Compile once for each computation, rather than once for each function object.

`jax.jit` keys a static function by its identity. It then returns the old answer after a global that the function reads
has been edited, and compiles again for an identical lambda or optax optimiser. Here the user's code is traced on every
call, which takes milliseconds, and the key is what the trace computes.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from likelihax.engine.objective import Objective
from likelihax.engine.placement import on_mesh
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import has
from likelihax.engine.rows import first_theta
from likelihax.engine.solvers.closed_form import closed_form
from likelihax.engine.solvers.em import em_step
from likelihax.engine.solvers.gradient import optax_step
from likelihax.support.tracing import has_user_code
from likelihax.support.trees import Tree, is_array, is_traced, split_leaves, trace

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


class _ClosesOverTracer(Exception):
    pass


class _Fingerprint:
    """The operations and constants of jaxprs, as a hashable list."""

    def __init__(self) -> None:
        self.parts: list[Hashable] = []
        self.has_custom_rule = False

    def add(self, value: Any) -> None:
        if isinstance(value, jax.core.Tracer):
            raise _ClosesOverTracer
        if hasattr(value, "eqns"):
            self._add_jaxpr(value)
        elif isinstance(value, list | tuple):
            self.parts.append(len(value))
            for item in value:
                self.add(item)
        elif isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                self.add(jax.random.key_data(value))
        elif hasattr(value, "__array__") or isinstance(value, float):
            array = np.asarray(value, order="C")
            self.parts.append((array.dtype, array.shape, hashlib.sha1(array.tobytes(), usedforsecurity=False).digest()))
        else:
            # Anything unknown stands for itself: at worst that compiles again, and it is never stale.
            self.parts.append(value if isinstance(value, Hashable) else object())

    def _add_jaxpr(self, closed: Any) -> None:
        self.add(tuple(getattr(closed, "consts", ())))
        jaxpr = getattr(closed, "jaxpr", closed)
        numbers = {variable: number for number, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def add_operands(operands: Any) -> None:
            for operand in operands:
                self.add((operand.val, str(operand.aval)) if isinstance(operand, Literal) else numbers[operand])

        for equation in jaxpr.eqns:
            name = equation.primitive.name
            self.parts.append(name)
            add_operands(equation.invars)
            if name in _CUSTOM_RULES:
                self.has_custom_rule = True
                self.add(equation.params["call_jaxpr"])
            elif name == "custom_vmap_call":  # Its rule is a new object in every trace, and changes no result.
                self.add(equation.params["call"])
            else:
                self.add([value for _, value in sorted(equation.params.items())])
            numbers.update({variable: len(numbers) + offset for offset, variable in enumerate(equation.outvars)})
        add_operands(jaxpr.outvars)


def _user_code(problem: Problem, differentiate: bool) -> Tree:
    """Call everything that a user may have written."""
    objective, u = Objective.at(problem, first_theta(problem))
    model, params = problem.model, problem.plan.layout.unravel(objective.anchor)
    if differentiate:
        return jax.grad(objective.value)(u)
    results: list[Tree] = [objective.terms(u), objective.totals]
    if has(model, "derivatives"):
        results.append(objective.derivatives(u))
    if problem.plan.starts is not None and problem.start is None:
        results.append(first_theta(problem, problem.key))
    if problem.plan.method == "closed_form":
        results.append(closed_form(objective))
        results.append(model.degenerate(params, objective.statistics) if has(model, "degenerate") else None)
    if problem.plan.method == "em":
        results.append(em_step(objective, objective.anchor))
    if problem.optimizer is not None:
        state = problem.optimizer.init(problem.chart.as_tree(u))
        results += [state, optax_step(problem.optimizer, problem.chart.as_tree, jnp.sum, u, state, jnp.sum(u), u)]
    return results


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    call: Callable[[list[Any]], Any] = dataclasses.field(compare=False)


def _call(keyed: _Keyed, arrays: list[Any]) -> Any:
    with jax.default_matmul_precision("highest"):
        return on_mesh(keyed.call, arrays)


_compiled_call = jax.jit(_call, static_argnums=0)
_probe = jax.jit(lambda x: x + 1)  # Its result is traced wherever a `jit` is recording.


@dataclasses.dataclass(frozen=True)
class Compiler:
    """Runs functions of one problem. `fingerprint` is None if its code closes over a tracer, and cannot be cached."""

    fingerprint: Hashable | None

    @classmethod
    def of(cls, problem: Problem) -> "Compiler":
        """`problem` is a single fit; its arrays may be mere shapes."""
        if not has_user_code(problem):
            return cls(())
        fingerprint = _Fingerprint()
        try:
            fingerprint.add(trace(lambda problem: _user_code(problem, False), problem)[0])
            if fingerprint.has_custom_rule:  # A derivative rule shows only in the trace of a derivative.
                fingerprint.add(trace(lambda problem: _user_code(problem, True), problem)[0])
        except _ClosesOverTracer:
            return cls(None)
        return cls(tuple(fingerprint.parts))

    def _keyed(
        self, function: Callable[..., Any], trees: tuple[Tree, ...], options: dict[str, Any]
    ) -> tuple[_Keyed, Any]:
        leaves, structure = jax.tree.flatten(trees)
        arrays, rebuild = split_leaves(leaves, structure)
        key = (function, structure, tuple(map(is_array, leaves)), self.fingerprint, tuple(options.items()))
        return _Keyed(key, lambda arrays: function(*rebuild(arrays), **options)), arrays

    def run(self, function: Callable[..., Any], *trees: Tree, **options: Hashable) -> Any:
        """`function(*trees, **options)`, compiled. `function` must be defined at a module's top level."""
        return (_call if self.fingerprint is None else _compiled_call)(*self._keyed(function, trees, options))

    def executable(self, function: Callable[..., Any], *trees: Tree, **options: Hashable) -> Callable[[list[Any]], Any]:
        """The compiled program, over the trees' arrays. Other threads can run it without this one's JAX settings."""
        return _compiled_call.lower(*self._keyed(function, trees, options)).compile()

    def is_eager(self, *trees: Tree) -> bool:
        """Whether results will be concrete: nothing is traced, and no `jit` is recording."""
        return self.fingerprint is not None and not is_traced((trees, _probe(np.int32(0))))
