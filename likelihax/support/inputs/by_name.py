"""A fit's parameters remember the columns of its frame, and a model then reads any other frame by those names.

The names are an attribute of the named tuple, and no part of the pytree, so no structure or program depends on them.
`jax.tree.map` builds a tuple without them.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, cast

from likelihax.support.execution.control import synchronous
from likelihax.support.inputs.arrays import Named, column_names, is_frame
from likelihax.support.inputs.sequences import Sequences
from likelihax.support.trees import Tree
from likelihax.support.warning import shown

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Names = tuple[str, ...] | None


class _Remembering:
    """A mixin that gives a named tuple the attribute `_columns`, and keeps it through `_replace`."""

    _columns: Names = None

    def _replace(self, **changes: Any) -> Self:
        return remembering(super()._replace(**changes), self._columns)  # type: ignore[misc]


def remembers_columns(params_type: type[T]) -> type[T]:
    """The named tuple of a model's parameters, with room for the names."""
    return type(params_type.__name__, (_Remembering, params_type), {"__module__": params_type.__module__})


def _holders(params: Tree) -> list[_Remembering]:
    """The named tuples that can hold column names. A `Regression` has a dict of them, and `Columns` a tuple."""
    parts = params.values() if type(params) is dict else params if type(params) is tuple else [params]
    return [part for part in parts if isinstance(part, _Remembering)]


def remembering(params: T, columns: Names) -> T:
    """The same parameters, which must be newly made, marked with these columns."""
    for holder in _holders(params) if columns else ():
        holder._columns = columns
    return params


def columns_of(params: Tree) -> Names:
    """The columns of the frame that the parameters were fitted to; None if they are not known."""
    return next((holder._columns for holder in _holders(params) if holder._columns), None)


def columns_by_parameter(columns: Names) -> dict[str, tuple[str, ...]]:
    """The columns of each of a `Regression`'s matrices, from names of the form "parameter:column"."""
    pairs = [column.split(":", 1) for column in columns or ()]
    return {name: tuple(column for owner, column in pairs if owner == name) for name, _ in pairs}


def as_fitted(params: Tree, data: Any) -> Any:
    """X, or data that start with it, with a frame's columns picked by name and in the order of the fit."""
    if (columns := columns_of(params)) is None:
        return data
    if type(data) in (tuple, list) and len(data) in (2, 3):
        return type(data)([as_fitted(params, data[0]), *data[1:]])
    if not isinstance(params, dict):
        return _picked(data, columns)
    by_parameter = columns_by_parameter(columns)
    if isinstance(data, Mapping):
        return {name: _picked(X, by_parameter.get(name)) for name, X in data.items()}
    return _picked(data, next(iter(by_parameter.values())))


def _picked(X: Any, columns: Names) -> Any:
    """These columns of X, in this order. An X whose columns have no names comes back as it is."""
    given = X.columns if isinstance(X, Sequences) else None if isinstance(X, Named) else column_names(X)
    if given is None or columns is None or given == columns:
        return X
    if absent := [name for name in columns if name not in given]:
        raise ValueError(
            f"X has no column {absent[0]!r}. The model was fitted on {shown(columns)}, and X has {shown(given)}. "
            "Rename its columns; or to pair them by position, pass np.asarray(X)."
        )
    return X[[X.columns[given.index(name)] for name in columns]] if is_frame(X) else X.select(columns)


def reads_rows(method: F) -> F:
    """Decorate a model's method of `params` and `X` or `data`, to read them `as_fitted` and be `synchronous`."""
    signature = inspect.signature(method)
    rows = "X" if "X" in signature.parameters else "data"

    @functools.wraps(method)
    def by_name(self: Any, params: Tree, *arguments: Any, **options: Any) -> Any:
        if columns_of(params) is None:
            return method(self, params, *arguments, **options)
        call = signature.bind(self, params, *arguments, **options)
        call.arguments[rows] = as_fitted(params, call.arguments[rows])
        return method(*call.args, **call.kwargs)

    return cast(F, synchronous(by_name))
