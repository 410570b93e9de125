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
from likelihax.frames.factors.values import ROUNDING, Values, as_values
from likelihax.frames.formula import Scope
from likelihax.support.extras import optional
from likelihax.support.warning import warn

Memory = dict[str, dict[str, Any]]  # the state of each call that learns, such as scale(x), by the call's text

_MOST_REPEATED_ROWS = 10**7
_UNDEFINED = "The formula is undefined there: drop those rows, or change the term."
# An expression that calls one of these deals with missing values itself.
_GAP_HANDLERS = {"fillna", "ffill", "bfill", "interpolate", "combine_first", "nan_to_num", "fmax", "fmin"}
_GAP_HANDLERS |= {"isna", "isnull", "notna", "notnull", "isnan", "isfinite"}


class _Instrumenter(ast.NodeTransformer):
    """Rewrites an expression so that its calls and comparisons go through the hooks in `Expression._run`.

    f(x) becomes _call_("f(x)", f, x), which gives f what it has learned. A call in a lambda or a comprehension may run
    many times, on parts of a column, so it is left alone and remembers nothing.

    a < b becomes _ordered_(a) < _ordered_(b), which notes the missing values that the comparison would turn into False.
    """

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Lambda | ast.ListComp | ast.DictComp | ast.SetComp | ast.GeneratorExp):
            return node
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            left, *right = (
                ast.Call(ast.Name("_ordered_", ast.Load()), [self.visit(operand)], [])
                for operand in (node.left, *node.comparators)
            )
            return ast.Compare(left, node.ops, [*right])
        if not isinstance(node, ast.Call):
            return self.generic_visit(node)
        text = ast.unparse(node)
        self.generic_visit(node)
        return ast.Call(ast.Name("_call_", ast.Load()), [ast.Constant(text), node.func, *node.args], node.keywords)


@functools.lru_cache(maxsize=1024)
def _compiled(code: str) -> types.CodeType:
    return compile(ast.fix_missing_locations(_Instrumenter().visit(ast.parse(code, mode="eval"))), "<formula>", "eval")


class Expression(NamedTuple):
    """A factor's Python code, with what is needed to evaluate it on any rows."""

    code: str
    scope: Scope
    categories: Mapping[str, Categories | None]
    in_floats: bool = False  # whether it gets numbers as floats, and text as categories
    is_migrated: bool = False  # whether it comes from a file of format 1

    def evaluate(
        self, columns: Mapping[str, Any], n_rows: int, memory: Memory, weights: np.ndarray | None = None
    ) -> tuple[Values, Memory]:
        """The values in each row, and a copy of `memory` with anything that was newly learned.

        The columns keep their own types, unless the code fails on those or its integers overflow.
        """

        def run(convert: Callable[[str, Any], Any]) -> tuple[Values, Memory]:
            given = {self.scope.stand_in(name): convert(name, series).copy() for name, series in columns.items()}
            return self._run(given, n_rows, copy.deepcopy(memory), weights)

        def converted(name: str, series: Any) -> Any:
            categories = self.categories[name]
            return (
                as_categorical(name, series, categories.levels)
                if categories and categories.kind == "text"
                else as_floats(series)
            )

        if self.in_floats:
            return run(converted)
        try:
            result = run(lambda _, series: series)
        except Exception:  # The expression is the user's, and may raise anything.
            with contextlib.suppress(Exception):
                return run(converted)
            raise
        if not any(map(is_whole, columns.values())):
            return result

        def tried(convert: Callable[[Any], Any]) -> tuple[Values, Memory] | None:
            with contextlib.suppress(Exception):
                return run(lambda _, series: convert(series))
            return None

        # Where floats disagree, Python's integers say whether the floats were rounded or the column overflowed.
        if (in_floats := tried(as_floats)) is None or in_floats[0].equals(result[0], ROUNDING).all():
            return result
        exact = tried(as_exact)
        return result if exact is not None and exact[0].equals(result[0], ROUNDING).all() else in_floats

    def _run(
        self, columns: dict[str, Any], n_rows: int, memory: Memory, weights: np.ndarray | None
    ) -> tuple[Values, Memory]:
        """Evaluate the code once, on columns that are keyed by their stand-ins. It learns into `memory`."""
        faults: list[str] = []
        hidden_gaps = np.zeros(n_rows, bool)

        def ordered(operand: Any) -> Any:
            if np.shape(operand) == (n_rows,) and not any(operand is column for column in columns.values()):
                hidden_gaps[np.asarray(optional("pandas").isna(operand))] = True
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
        if hidden_gaps.any() and not self.gap_handled_columns():
            values = values.without(hidden_gaps)
        return values._replace(fault=faults[0] if faults else ""), memory

    def gap_handled_columns(self) -> list[str]:
        """The columns whose missing values the code deals with, as by `fillna`.

        A row that misses any other column misses the factor too, although `x > 0` or `g == "a"` would hide that.
        """

        def names_in(node: ast.AST) -> set[str]:
            if isinstance(node, ast.Lambda):
                return {name for inner in ast.walk(node.body) for name in names_in(inner)}
            name = getattr(node, "attr", getattr(node, "id", ""))
            return {name, *getattr(getattr(self.scope.variables.get(name), "__code__", None), "co_names", ())}

        calls = [node for node in ast.walk(ast.parse(self.code)) if isinstance(node, ast.Call)]
        handlers = [call for call in calls if any(names_in(part) & _GAP_HANDLERS for part in (call.func, *call.args))]
        handlers += [
            call for call in calls if ast.unparse(call.func) in ("between", "lhx.between")
        ]  # A gap is an open end.
        return self.scope.columns_in(*map(ast.unparse, handlers))

    def matched_columns(self) -> list[str]:
        """The columns that the code tests for equality, where an unknown spelling would silently fail to match."""
        operands: list[ast.AST] = []
        for node in ast.walk(ast.parse(self.code)):
            if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
                operands += [node.left, *node.comparators]
            elif isinstance(node, ast.Attribute) and node.attr in ("isin", "eq", "ne"):
                operands.append(node.value)
        return self.scope.columns_in(*(operand.id for operand in operands if isinstance(operand, ast.Name)))


def _teach(transform: Callable[..., Any], arguments: Any, options: Any, weights: np.ndarray | None) -> None:
    """Let a user's stateful transform learn. It takes no weights, so each observed row is repeated by its weight."""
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
