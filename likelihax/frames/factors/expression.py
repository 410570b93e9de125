"""Evaluate a factor's Python on columns, with what its functions have learned."""

import ast
import contextlib
import copy
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from likelihax.frames.factors import transforms
from likelihax.frames.factors.columns import Categories, as_categorical, as_exact, as_floats, is_whole
from likelihax.frames.factors.lesson import Lesson
from likelihax.frames.factors.values import Values, as_values
from likelihax.frames.formula import Scope
from likelihax.support.extras import optional
from likelihax.support.warning import warn

Memory = dict[str, dict[str, Any]]  # for each call that learns, by its text

_MOST_REPEATED_ROWS = 10**7
_UNDEFINED = "The formula is undefined there: drop those rows, or change the term."
_OF_GAPS = {"fillna", "ffill", "bfill", "interpolate", "combine_first", "nan_to_num", "fmax", "fmin"}
_OF_GAPS |= {"isna", "isnull", "notna", "notnull", "isnan", "isfinite"}


class _ThroughMemory(ast.NodeTransformer):
    """f(x) becomes _call_("f(x)", f, x). A call that may run many times, on parts of a column, remembers nothing.

    a < b becomes _ordered_(a) < _ordered_(b), which notes the gaps that the comparison would hide.
    """

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Lambda | ast.ListComp | ast.DictComp | ast.SetComp | ast.GeneratorExp):
            return node
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            left, *right = (
                ast.Call(ast.Name("_ordered_", ast.Load()), [self.visit(own)], [])
                for own in (node.left, *node.comparators)
            )
            return ast.Compare(left, node.ops, [*right])
        if not isinstance(node, ast.Call):
            return self.generic_visit(node)
        text = ast.unparse(node)
        self.generic_visit(node)
        return ast.Call(ast.Name("_call_", ast.Load()), [ast.Constant(text), node.func, *node.args], node.keywords)


@functools.lru_cache(maxsize=1024)
def _compiled(code: str) -> types.CodeType:
    return compile(ast.fix_missing_locations(_ThroughMemory().visit(ast.parse(code, mode="eval"))), "<formula>", "eval")


class Expression(NamedTuple):
    code: str
    scope: Scope
    categories: Mapping[str, Categories | None]
    in_floats: bool = False  # whether it gets numbers as floats, and text as categories
    is_migrated: bool = False

    def evaluate(
        self, columns: Mapping[str, Any], n_rows: int, memory: Memory, weights: np.ndarray | None = None
    ) -> tuple[Values, Memory]:
        """On the columns' own types, unless those fail or overflow. What is not in `memory` is learned and added."""

        def run(convert: Callable[[str, Any], Any]) -> tuple[Values, Memory]:
            given = {self.scope.stand_in(name): convert(name, series).copy() for name, series in columns.items()}
            return self._run(given, n_rows, copy.deepcopy(memory), weights)

        def converted(name: str, series: Any) -> Any:
            own = self.categories[name]
            return as_categorical(name, series, own.levels) if own and own.kind == "text" else as_floats(series)

        if self.in_floats:
            return run(converted)
        try:
            own = run(lambda _, series: series)
        except Exception:  # The expression is the user's, and may raise anything.
            with contextlib.suppress(Exception):
                return run(converted)
            raise
        if not any(map(is_whole, columns.values())):
            return own

        def tried(convert: Callable[[Any], Any]) -> tuple[Values, Memory] | None:
            with contextlib.suppress(Exception):
                return run(lambda _, series: convert(series))
            return None

        # Where floats disagree, Python's integers say whether the floats were rounded or the column overflowed.
        if (floats := tried(as_floats)) is None or floats[0].equals(own[0], 1e-12).all():
            return own
        exact = tried(as_exact)
        return own if exact is not None and exact[0].equals(own[0], 1e-12).all() else floats

    def _run(
        self, columns: dict[str, Any], n_rows: int, memory: Memory, weights: np.ndarray | None
    ) -> tuple[Values, Memory]:
        faults: list[str] = []
        hidden = np.zeros(n_rows, bool)

        def ordered(operand: Any) -> Any:
            if np.shape(operand) == (n_rows,) and not any(operand is own for own in columns.values()):
                hidden[np.asarray(optional("pandas").isna(operand))] = True
            return operand

        def call(text: str, function: Any, /, *arguments: Any, **options: Any) -> Any:
            if any(function is learner for learner in transforms.LEARNERS.values()):
                return function(*arguments, **options, _lesson=Lesson(memory.setdefault(text, {}), weights, faults))
            if not getattr(function, "__is_stateful_transform__", False):
                return function(*arguments, **options)
            if text not in memory:
                _teach(functools.partial(function, _state=memory.setdefault(text, {})), arguments, options, weights)
            return function(*arguments, **options, _state=copy.deepcopy(memory[text]))

        names = {
            **transforms.functions(self.is_migrated),
            **self.scope.variables,
            **columns,
            "_call_": call,
            "_ordered_": ordered,
        }
        with np.errstate(all="ignore", invalid="call", call=lambda *_: faults.append(_UNDEFINED)):
            result = eval(_compiled(self.code), names)
        values = as_values(result, n_rows, self.scope.restore(self.code))
        if hidden.any() and not self.minded_columns():
            values = values.without(hidden)
        return values._replace(fault=faults[0] if faults else ""), memory

    def minded_columns(self) -> list[str]:
        """Those whose gaps it deals with. Any other gap stays one, although `x > 0` or `g == "a"` would hide it."""

        def names_in(node: ast.AST) -> set[str]:
            if isinstance(node, ast.Lambda):
                return {name for inner in ast.walk(node.body) for name in names_in(inner)}
            name = getattr(node, "attr", getattr(node, "id", ""))
            return {name, *getattr(getattr(self.scope.variables.get(name), "__code__", None), "co_names", ())}

        calls = [node for node in ast.walk(ast.parse(self.code)) if isinstance(node, ast.Call)]
        minding = [call for call in calls if any(names_in(part) & _OF_GAPS for part in (call.func, *call.args))]
        minding += [call for call in calls if ast.unparse(call.func) in ("between", "lhx.between")]  # Its open ends.
        return self.scope.columns_in(*map(ast.unparse, minding))

    def matched_columns(self) -> list[str]:
        """Those that it tests for equality, so that an unknown spelling would just fail to match."""
        operands: list[ast.AST] = []
        for node in ast.walk(ast.parse(self.code)):
            if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
                operands += [node.left, *node.comparators]
            elif isinstance(node, ast.Attribute) and node.attr in ("isin", "eq", "ne"):
                operands.append(node.value)
        return self.scope.columns_in(*(own.id for own in operands if isinstance(own, ast.Name)))


def _teach(transform: Callable[..., Any], arguments: Any, options: Any, weights: np.ndarray | None) -> None:
    """A user's stateful transform knows no weights, so it learns from the observed rows, repeated."""
    if weights is None or np.shape(arguments[0])[:1] != weights.shape:
        transform(*arguments, **options)
        return
    counts = weights * (arguments[0].notna().to_numpy() if hasattr(arguments[0], "hasnans") else 1)
    if np.any(counts % 1) or counts.sum() > max(_MOST_REPEATED_ROWS, len(counts)):
        warn("A stateful transform of your own learns without the weights, which are too large or not whole.")
        counts = counts > 0
    rows = np.repeat(np.arange(len(counts)), counts.astype(int))

    def taken(value: Any) -> Any:
        if not hasattr(value, "shape") or value.shape[:1] != weights.shape:
            return value
        return value.iloc[rows].reset_index(drop=True) if hasattr(value, "iloc") else value[rows]

    transform(*map(taken, arguments), **{name: taken(value) for name, value in options.items()})
