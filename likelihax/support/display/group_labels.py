"""The labels of a batch's members, for its tables and messages."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from likelihax.support.display.tables import Table
from likelihax.support.extras import optional

if TYPE_CHECKING:
    import pandas

_MOST_ROWS_PRINTED = 30


@dataclasses.dataclass(frozen=True, eq=False)
class GroupLabels:
    """The values of the `by=` columns that name each member of a batch."""

    names: tuple[str, ...]  # of the columns of `by`
    keys: list[tuple[Any, ...]]  # their values, for each member

    @property
    def labels(self) -> list[Any]:
        return [key if len(key) > 1 else key[0] for key in self.keys]

    @property
    def columns(self) -> dict[str, Any]:
        return dict(zip(self.names, zip(*self.keys, strict=True), strict=True))

    def position(self, member: Any) -> int:
        """The member's position in the batch that the user has."""
        return int(member)

    def described(self, key: tuple[Any, ...]) -> str:
        return ", ".join(f"{name} = {value!r}" for name, value in zip(self.names, key, strict=True))


def called(groups: GroupLabels | None, member: Any) -> str:
    """How a message names a member after the word "fit": its position, and its labels if it has any."""
    return str(member) if groups is None else f"{groups.position(member)} ({groups.described(groups.keys[member])})"


def with_groups(table: "pandas.DataFrame", groups: GroupLabels | None, members: Any) -> "pandas.DataFrame":
    """The table, with the columns of `by` inserted first. One whose name is taken gets a final underscore."""
    for position, (name, values) in enumerate({} if groups is None else groups.columns.items()):
        column = optional("pandas").Series(list(values)).array[np.asarray(members)]
        table.insert(position, name + "_" * (name in table), column)
    return table


def batch_table(columns: dict[str, Any], groups: GroupLabels | None) -> "pandas.DataFrame":
    """A row for each member, which is named by its labels or else by its position; or one row, for a single fit."""
    arrays = np.broadcast_arrays(*map(np.asarray, columns.values()))
    members = np.arange(arrays[0].size)
    position = {"fit": members} if groups is None and arrays[0].ndim else {}
    table = optional("pandas").DataFrame(position | dict(zip(columns, map(np.ravel, arrays), strict=True)))
    return with_groups(table, groups, members)


def batch_summary(
    title: str,
    columns: dict[str, Any],
    groups: GroupLabels | None,
    notes: Sequence[str] = (),
    forms: Mapping[str, Callable[[Any], str]] | None = None,
    counter: str = "fit",
) -> Table:
    """The first rows of `batch_table`, to print. `forms` write some columns, and `counter` names the positions."""
    arrays = dict(zip(columns, np.broadcast_arrays(*map(np.asarray, columns.values())), strict=True))
    first = next(iter(arrays.values()))
    positions = [",".join(map(str, index)) for index in itertools.islice(np.ndindex(first.shape), _MOST_ROWS_PRINTED)]
    labels = groups.columns if groups else {counter: positions} if first.ndim else {}
    formatters = {name: (forms or {}).get(name, lambda cell: cell.item()) for name in arrays}
    rows = [
        [
            *(str(values[row]) for values in labels.values()),
            *(formatters[name](array.flat[row]) for name, array in arrays.items()),
        ]
        for row in range(len(positions))
    ]
    cut = [f"The first {len(rows)} of {first.size:,} rows are shown."] * (len(rows) < first.size)
    return Table.of([title], [*labels, *columns], rows, [*cut, *notes])
