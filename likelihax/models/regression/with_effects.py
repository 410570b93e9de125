"""What a regression with effects for the levels of factors, random or absorbed, hands on to its fixed part."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax

from likelihax.engine.protocol import AxisLabels, ColumnNames
from likelihax.models.supervised import numpy_if_few
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.trees import Tree, is_traced, replaced, split_arrays


class WithEffects:
    """A model that wraps the regression `fixed`. Its data are that regression's, and then a `_layout_type`."""

    fixed: Any
    in_numpy: ClassVar[bool] = True
    _has_inner_search: ClassVar[bool] = True
    _layout_type: ClassVar[type]

    def convert(self, data: Any) -> tuple[Tree, ColumnNames]:
        if not isinstance(data, tuple) or not data or not isinstance(data[-1], self._layout_type):
            raise ValueError("This model's data come from its formula. Get them with fitted.data(frame).")
        fixed, columns = self.fixed.convert(data[:-1])
        return (*fixed, data[-1]), columns

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        return self.fixed.column_labels(columns)

    def _with_fixed_bound(self, data: Tree, used: Any) -> Self:
        """This model, with its fixed part bound to the data."""
        return replaced(self, fixed=self.fixed.bind(data[:-1], used, None)) if hasattr(self.fixed, "bind") else self

    def _in_numpy_if_concrete(self, function: Callable[..., Any], *arguments: Tree) -> Any:
        """`function(self, *arguments)`, in NumPy if it can be. A user's family needs JAX, and runs as one program."""
        if not has_user_code(self):
            return numpy_if_few(function, self, *arguments, most=float("inf"))
        arrays, rebuild = split_arrays((self, *arguments))
        if is_traced(arrays):
            return function(self, *arguments)
        return jax.jit(lambda leaves: function(*rebuild(leaves)))(arrays)
