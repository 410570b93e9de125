"""What a trace computes, as a key: its operations and its constants."""

import functools
import hashlib
import os
import types
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

import likelihax

_OURS, _JAX = (os.path.dirname(package.__file__ or "") + os.sep for package in (likelihax, jax))
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_LAPACK = {
    "cholesky",
    "eig",
    "eigh",
    "geqrf",
    "hessenberg",
    "lu",
    "qr",
    "schur",
    "svd",
    "triangular_solve",
    "tridiagonal",
}


class ClosesOverTracer(Exception):
    """The code captures a traced value, whose content cannot be part of a key."""


def _digest(value: Any) -> Hashable:
    """A hashable summary of an array's content, or of a callback with all that it closes over."""
    if not isinstance(value, np.ndarray):
        fingerprint = Fingerprint()
        fingerprint.add(value)
        return fingerprint.key
    content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    return value.dtype, value.shape, hashlib.sha1(content.data, usedforsecurity=False).digest()


def _file_of(function: Any) -> str:
    """The source file of the function that was traced."""
    return getattr(function, "jaxpr", function).debug_info.func_filename or ""


class Fingerprint:
    """Equal for two functions that compute the same, and different once a global that one reads has been edited."""

    def __init__(self, context: Hashable = None) -> None:
        self.context = context  # in which JAX's own caches hold no outdated trace of this code
        self.has_inner_function = False  # such as the body of a scan, whose trace JAX may have remembered
        self.has_custom_rule = False  # one that can be edited, and that shows only in the trace of a derivative
        self.calls_lapack = False  # other than through `support/numerics/linalg.py`, which takes one matrix at a time
        self.calls_python = False  # through a callback
        self.n_bytes = 0
        self._parts: list[Hashable] = []
        self._shared: list[tuple[Any, Hashable]] = []  # what a program reads where it lies, and its digest
        self._functions: list[Any] = []
        self._intact = weakref.ref(self)  # the last equal fingerprint that `vouches_for` found intact

    @functools.cached_property
    def key(self) -> tuple[int, tuple[Hashable, ...]]:
        """The hash of the parts, which spares most comparisons, and the parts themselves."""
        return hash(parts := tuple(self._parts)), parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self.key == other.key

    def __hash__(self) -> int:
        return self.key[0]

    def vouches_for(self, twin: "Fingerprint") -> bool:
        """Whether an equal fingerprint's NumPy constants and callbacks, which its program uses in place, are intact."""
        if twin is self or not twin._shared or self._intact() is twin:
            return True
        if intact := all(_digest(value) == digest for value, digest in twin._shared):
            self._intact = weakref.ref(twin)
        return intact

    def add(self, value: Any) -> None:
        """Add a jaxpr, an array, a function or a container of those to the key."""
        if isinstance(value, jax.core.Tracer):
            raise ClosesOverTracer
        if hasattr(value, "eqns"):
            self._add_jaxpr(value)
        elif type(value) in (list, tuple):
            self._parts.append(len(value))
            for item in value:
                self.add(item)
        elif isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                self.add(jax.random.key_data(value))
        elif isinstance(value, float | np.generic):
            self._parts.append(np.asarray(value).tobytes())
        elif (
            hasattr(value, "__array__") and not isinstance(value, type) and (array := np.asarray(value)).dtype != object
        ):
            self._parts.append(digest := _digest(array))
            self._shared += [] if isinstance(value, jax.Array) else [(array, digest)]
            self.n_bytes += array.nbytes
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, list(value.keywords.items())))
        elif isinstance(value, types.FunctionType) and value not in self._functions:
            # A callback is often a new closure in each trace. It reads its globals as it runs, so they cannot go stale.
            self._functions.append(value)
            self._parts += [value.__code__, id(value.__globals__)]
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            self.add((cells, value.__defaults__, list((value.__kwdefaults__ or {}).items())))
        elif isinstance(value, types.FunctionType):
            self._parts.append(self._functions.index(value))
        else:
            # Anything unknown stands for itself: at worst that compiles again, and it is never stale.
            self._parts.append(value if isinstance(value, Hashable) else object())

    def _add_jaxpr(self, closed: Any) -> None:
        """Add its constants and its operations, with the variables numbered in their order."""
        self.add(tuple(getattr(closed, "consts", ())))
        jaxpr = getattr(closed, "jaxpr", closed)
        numbers = {variable: number for number, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def add_operands(operands: Any) -> None:
            for operand in operands:
                if isinstance(operand, Literal):
                    self.add((operand.val, operand.aval))
                else:
                    self._parts.append(numbers[operand])

        for equation in jaxpr.eqns:
            self._parts.append(equation.primitive.name)
            add_operands(equation.invars)
            called_lapack = self.calls_lapack
            self._add_parameters(equation.primitive.name, equation.params)
            # Our own factorisations branch by platform, and are safe under `vmap`.
            by_platform = equation.params.get("branches_platforms")
            is_ours = by_platform and _file_of(equation.params["branches"][-1]).startswith(_OURS)
            self.calls_lapack = called_lapack if is_ours else self.calls_lapack or equation.primitive.name in _LAPACK
            numbers.update({variable: len(numbers) + offset for offset, variable in enumerate(equation.outvars)})
        add_operands(jaxpr.outvars)

    def _add_parameters(self, primitive: str, parameters: dict[str, Any]) -> None:
        """Add one operation's parameters, and note any custom rule, inner function or callback among them."""
        if primitive in _CUSTOM_RULES:
            rule = _file_of(parameters.get("jvp_jaxpr_fun") or parameters["fwd_jaxpr_thunk"])
            is_jaxs = rule.startswith(_JAX) and not rule.endswith("custom_derivatives.py")  # That one wraps a user's.
            self.has_custom_rule |= not (is_jaxs or _file_of(parameters["call_jaxpr"]).startswith(_OURS))
            return self.add(parameters["call_jaxpr"])
        if primitive == "custom_vmap_call":  # Its rule is a new object in every trace, and changes no result.
            return self.add(parameters["call"])
        for _, value in sorted(parameters.items()):
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    trusted = (_OURS, _JAX) if primitive.startswith(("jit", "scatter")) else _OURS
                    self.has_inner_function |= not _file_of(inner).startswith(trusted)
                inner = getattr(inner, "callback_func", inner)
                self.add(inner)
                if primitive.endswith("callback") and callable(inner):
                    self._shared.append((inner, _digest(inner)))
                    self.calls_python = True
            self._parts.append(None)
