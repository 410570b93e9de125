"""Recognise a log-likelihood that is a mean over its rows, as a loss in deep learning is.

Its estimates are right, and its standard errors √n times too large. The trace shows it, so nothing is evaluated.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from likelihax.engine.protocol import Loglik
from likelihax.support.trees import Tree, arrays_of, is_key, map_arrays, trace

# With fewer terms than this, a constant such as the 2 of a Gaussian too often equals their number.
_FEWEST_UNCONFIRMED = 5
_MOST_ROWS_OF_A_MEAN = 1.001  # A mean weighs as much as one row, but for rounding.
_COMPARISONS = ("eq", "ne", "is_finite")
_KEEP_THEIR_VALUE = ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "copy")


class _Total(NamedTuple):
    """`factor` times a sum of `length` terms that read the data."""

    length: int
    factor: float

    @property
    def rows(self) -> float:
        """How many rows it weighs as much as: `length` for a plain sum, and 1 for a mean."""
        return abs(self.factor) * self.length


class _Value(NamedTuple):
    """What is known of one variable of the trace."""

    reads_params: bool = False
    reads_data: bool = False
    constant: float | None = None
    factor: float = 1  # by which an array of terms was scaled
    total: _Total | None = None  # the heaviest of those that a scalar is a linear function of
    is_only_total: bool = False  # whether it is nothing else

    def times(self, factor: float) -> "_Value":
        return self._replace(
            constant=None if self.constant is None else self.constant * factor,
            factor=self.factor * factor,
            total=self.total and self.total._replace(factor=self.total.factor * factor),
        )


def is_mean(loglik: Loglik, params: Tree, data: Tree, traced: Any) -> bool:
    """Whether the log-likelihood is divided by its number of rows. `traced` is its jaxpr, over `(params, data)`."""
    found = _read(traced, loglik, params)
    if (total := found.total) is None or not 0 < total.rows < _MOST_ROWS_OF_A_MEAN:
        return False
    # A divisor may equal the number of rows by chance, and then stays the same when there are twice as many.
    n_rows = max((leaf.shape[0] for leaf in arrays_of(data) if leaf.shape), default=0)

    def doubled(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct((2 * n_rows, *leaf.shape[1:]), leaf.dtype) if leaf.shape[:1] == (n_rows,) else leaf

    try:
        doubled_total = _read(trace_terms(loglik, params, map_arrays(doubled, data))[0], loglik, params).total
    except (TypeError, ValueError, IndexError, AssertionError):  # Its shapes tie it to these rows.
        doubled_total = total
    if doubled_total != total:
        return doubled_total is not None and math.isclose(doubled_total.rows, total.rows, rel_tol=1e-4)
    # The function closes over its rows, so only the plainest case counts: a scalar that is a mean, or half of one.
    is_exact = any(math.isclose(total.rows, share, rel_tol=1e-4) for share in (1, 0.5))
    return is_exact and found.is_only_total and total.length >= _FEWEST_UNCONFIRMED and not traced.out_avals[0].shape


def trace_terms(loglik: Loglik, params: Tree, data: Tree) -> tuple[Any, Any]:
    """The jaxpr of `loglik(params, data)`, and the shapes of what it returns."""
    return trace(lambda given: given[0](*given[1:]), (loglik, params, data))


def _read(traced: Any, loglik: Loglik, params: Tree) -> _Value:
    """What the trace shows of the sum of the terms that it returns."""
    of_model, n_params = [_Value(reads_data=True)] * len(arrays_of(loglik)), len(arrays_of(params))
    inputs = of_model + [_Value(reads_params=True)] * n_params
    inputs += [_Value(reads_data=True)] * (len(traced.in_avals) - len(inputs))
    (result,), shape = _follow(traced, inputs), traced.out_avals[0].shape
    return _summed(result, shape[0]) if shape else result


def _summed(terms: _Value, length: int) -> _Value:
    """What is known of the sum of `length` such terms."""
    total = _Total(length, terms.factor) if terms.reads_data and length > 1 else None
    return _Value(terms.reads_params, terms.reads_data, total=total, is_only_total=True)


def _of_constant(value: Any) -> _Value:
    """What is known of a constant of the trace. Any but a single number counts as data."""
    if isinstance(value, jax.core.Tracer) or np.size(value) != 1 or is_key(value):
        return _Value(reads_data=True)
    return _Value(constant=float(np.asarray(value).real.item()))


def _follow(closed: Any, inputs: Sequence[_Value]) -> list[_Value]:
    """What is known of a jaxpr's outputs, given what is known of its inputs."""
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_of_constant, closed.consts), *inputs], strict=True))

    def values_of(variables: Any) -> list[_Value]:
        return [_of_constant(var.val) if isinstance(var, Literal) else known[var] for var in variables]

    for equation in jaxpr.eqns:
        operands = values_of(equation.invars)
        if equation.primitive.name == "jit":
            results = _follow(equation.params["jaxpr"], operands)
        else:
            results = [_apply(equation, operands) for _ in equation.outvars]
        known.update(zip(equation.outvars, results, strict=True))
    return values_of(jaxpr.outvars)


def _apply(equation: Any, operands: list[_Value]) -> _Value:
    """What is known of the result of one operation."""
    name = equation.primitive.name
    unknown = _Value(any(value.reads_params for value in operands), any(value.reads_data for value in operands))
    if name in _COMPARISONS:  # A count of rows, as `nanmean` takes it, does not move with the parameters.
        return unknown._replace(reads_params=False)
    if name in _KEEP_THEIR_VALUE:
        return operands[0]
    if name == "neg":
        return operands[0].times(-1)
    if name in ("reduce_sum", "dot_general") and not equation.outvars[0].aval.shape:
        length = math.prod(equation.invars[0].aval.shape)
        terms = unknown._replace(factor=math.prod(value.factor for value in operands))
        return _summed(terms, length) if length > 1 or name == "dot_general" else operands[0]
    if name in ("add", "sub"):
        if any(value.reads_data and not value.total for value in operands):  # It may hold all of the information.
            return unknown
        totals = [value.total for value in operands if value.total]
        return unknown._replace(total=max(totals, key=lambda total: total.rows, default=None))
    if name == "mul":
        return _product(operands[0], operands[1], unknown)
    return _quotient(operands[0], operands[1], unknown) if name == "div" else unknown


def _product(one: _Value, other: _Value, unknown: _Value) -> _Value:
    for value, factor in ((one, other), (other, one)):
        if factor.constant is not None:
            return value.times(factor.constant)
        if value.total and _is_parameter(factor):
            return unknown._replace(total=value.total)
    return unknown._replace(factor=one.factor * other.factor)


def _quotient(value: _Value, divisor: _Value, unknown: _Value) -> _Value:
    if divisor.constant:
        return value.times(1 / divisor.constant)
    if divisor.is_only_total and divisor.total and divisor.total.rows and not divisor.reads_params:
        return value.times(1 / divisor.total.rows)._replace(reads_data=True, constant=None)  # by a sum of weights
    return unknown._replace(total=value.total) if _is_parameter(divisor) else unknown


def _is_parameter(factor: _Value) -> bool:
    """Whether it reads the parameters alone. One that reads the data may be the number of rows."""
    return factor.reads_params and not factor.reads_data
