"""A table with a title and notes, shown as text in a terminal and as HTML in a notebook."""

import html
import itertools
import unicodedata
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from likelihax.support.trees import is_traced


class Table(str):
    """The text of the table, which also knows how to show itself in a notebook."""

    _html: str

    @classmethod
    def of(
        cls,
        heading: Sequence[str],
        columns: Sequence[str],
        rows: Sequence[Sequence[Any]],
        notes: Sequence[str] = (),
        sections: Sequence[str] = (),
    ) -> "Table":
        """The table with these cells. `sections` has a title for each row, which is shown wherever it changes."""
        cells = [list(columns), *([_format(value) for value in row] for row in rows)]
        (header, *lines), body = _align(cells), [_html_row(row, "td") for row in cells[1:]]
        for number, (before, title) in enumerate(itertools.pairwise(["", *map(_format, sections)])):
            if title != before:
                lines[number] = "\n" * bool(number) + f"{title}:\n{lines[number]}"
                cell = f'<th colspan="{len(columns)}" style="text-align:left">{_escape(title)}</th>'
                body[number] = f"<tr>{cell}</tr>{body[number]}"
        table = cls("\n".join([*heading, "", header, *lines, *([""] if notes else []), *notes]))
        table._html = "".join(
            [
                "<div>",
                f"<p><strong>{_escape(heading[0])}</strong>",
                *(f"<br>{_escape(line)}" for line in heading[1:]),
                "</p><table>",
                f"<thead>{_html_row(cells[0], 'th')}</thead>",
                f"<tbody>{''.join(body)}</tbody></table>",
                *(f"<p>{_escape(note)}</p>" for note in notes),
                "</div>",
            ]
        )
        return table

    @classmethod
    def joined(cls, *tables: "Table") -> "Table":
        table = cls("\n\n".join(tables))
        table._html = "".join(part._html for part in tables)
        return table

    def under(self, lines: Sequence[str]) -> "Table":
        """The same table, with these lines above it."""
        table = Table("\n".join([*map(_format, lines), self]))
        table._html = f"<p>{'<br>'.join(_escape(_format(line)) for line in lines)}</p>{self._html}"
        return table

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


class Printed:
    """A pytree of results that prints as its `summary()`, in a terminal and in a notebook."""

    def summary(self) -> Table:
        raise NotImplementedError

    def _is_concrete(self) -> bool:
        """Whether the leaves are real numbers. JAX also builds these around tracers, shapes and placeholders."""
        numbers = (np.ndarray, np.generic, jax.Array, float, int)
        return not is_traced(self) and all(isinstance(leaf, numbers) for leaf in jax.tree.leaves(self))

    def __repr__(self) -> str:
        return self.summary() if self._is_concrete() else f"{type(self).__name__}(...)"

    def _repr_html_(self) -> str | None:
        return self.summary()._repr_html_() if self._is_concrete() else None


def captioned(table: Any, caption: str) -> Any:
    """A pandas frame that prints under this line."""
    from likelihax.support.display.captions import Captioned  # It imports pandas, which is optional.

    shown = Captioned(table)
    shown.attrs = {**table.attrs, "caption": caption}
    return shown


def _format(value: Any) -> str:
    """A cell's text: six digits of a float, and escapes for characters that do not print."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def _width(text: str) -> int:
    """The columns that the text takes in a terminal: two for a wide character, and none for a combining one."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else not unicodedata.combining(char) for char in text)


def _align(cells: list[list[str]]) -> list[str]:
    """The rows as lines, with the first column aligned left and the others right."""
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [row[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))]
        lines.append("  ".join(padded).rstrip())
    return lines


def _escape(text: str) -> str:
    # A notebook typesets what stands between two dollar signs, unless they are in different elements.
    return html.escape(text).replace("$", "<span>$</span>")


def _html_row(cells: list[str], tag: str) -> str:
    first = f'<{tag} style="text-align:left">{_escape(cells[0])}</{tag}>'
    return f"<tr>{first}{''.join(f'<{tag}>{_escape(cell)}</{tag}>' for cell in cells[1:])}</tr>"
