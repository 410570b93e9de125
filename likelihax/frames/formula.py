"""Parse a formula's text into terms.

formulaic does the algebra of terms. Each column's name is first replaced by a stand-in, `_column3_`, so that any name
works. Here `text` is what the user wrote, `code` has the stand-ins, and an `outline` is code with its Python masked.
"""

import copy
import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from likelihax.densities.censoring import between, censored
from likelihax.support.extras import optional
from likelihax.support.inputs.arrays import is_frame
from likelihax.support.inputs.frames import unknown_column
from likelihax.support.warning import warn

STAND_IN = re.compile(r"_column(\d+)_")
_QUOTED = r"""`(?P<ticked>[^`]*)`|\bQ\((?P<quote>['"])(?P<called>.*?)(?P=quote)\)|'[^']*'|"[^"]*\""""
# formulaic reads a chain such as x.rolling(3).mean() only inside braces.
_DOT_OR_CHAIN = re.compile(r"(?<![\w.)\]])(\.(?![\w.])|[^\W\d][\w.]*([(\[]#*[)\]])+(\.\w+([(\[]#*[)\]])*)+)")
# These patterns find the groupings beside a bar, and powers that are written as if the formula were Python.
_KEY = re.compile(r"_column\d+_|C\(_column\d+_\)")
_ATOM = r"[^\W\d][\w.]*(?:\(#*\))?|\{#*\}"
_POWER = re.compile(rf"(?<![\w.])(?:({_ATOM})|\(\s*({_ATOM})\s*\))\s*(?:\*\*|\^)\s*(\d+)")
_XOR = re.compile(r"\^\s*(-?[\d.]+)")
_SQUARE = re.compile(r"(?<![\w.])(_column\d+_)\s*[*:]\s*\1(?![\w.])")


class Term(NamedTuple):
    """A product of factors, each a Python expression over stand-ins. The intercept has none."""

    factors: tuple[str, ...]
    scale: float = 1.0


class Scope(NamedTuple):
    """What the names in a formula mean."""

    columns: tuple[str, ...]
    variables: Mapping[str, Any]  # the caller's functions and settings

    def stand_in(self, column: str) -> str:
        if column not in self.columns:
            raise unknown_column(column, self.columns)
        return f"_column{self.columns.index(column)}_"

    def restore(self, code: str) -> str:
        """The code with the columns' names in place of their stand-ins."""
        return STAND_IN.sub(lambda match: self.columns[int(match[1])], code)

    def columns_in(self, *codes: str) -> list[str]:
        """The names of the columns that these codes read, each once, in order of appearance."""
        return list(dict.fromkeys(self.columns[int(number)] for code in codes for number in STAND_IN.findall(code)))


class Bar(NamedTuple):
    """A random term, (terms | keys). With ||, the effects of its columns are independent."""

    terms: tuple[Term, ...]
    keys: tuple[str, ...]  # columns
    independent: bool


class Formula(NamedTuple):
    """A parsed formula. Its response, factors and offsets are Python expressions over stand-ins."""

    response: str | None
    terms: tuple[Term, ...]
    offsets: tuple[str, ...]
    scope: Scope
    bars: tuple[Bar, ...] = ()
    absorbed: tuple[tuple[str, ...], ...] = ()  # the factors after a bar, each as its columns
    strata: tuple[str, ...] = ()  # columns


def parse_all(
    texts: str | Sequence[str], names: tuple[str, ...], reserved: Collection[str], variables: Mapping[str, Any]
) -> tuple[Formula, dict[str, Formula]]:
    """The first formula, and the later ones by the name of the parameter left of their tilde.

    The first formula's scope gets the variables of all.
    """
    first, *later_texts = texts if isinstance(texts, list | tuple) and texts else [texts]
    main, others = parse(first, names, reserved, variables), {}
    reserved = [*reserved, *main.scope.columns_in(main.response or "")]
    for text in later_texts:
        parameter, tilde, right = (part.strip() for part in str(text).partition("~"))
        if not (tilde and parameter.isidentifier()) or parameter in others:
            raise ValueError(f'Each later formula names another parameter, as "sd ~ x" does; got {text!r}.')
        others[parameter] = parse(f"~ {right}", names, reserved, variables)
        if others[parameter].absorbed:
            raise ValueError(f"Only the first formula can absorb factors. In {text!r}, write each as a term C(name).")
    used = {name: value for formula in (main, *others.values()) for name, value in formula.scope.variables.items()}
    return main._replace(scope=Scope(names, used)), others


def parse(text: Any, names: tuple[str, ...], reserved: Collection[str], variables: Mapping[str, Any]) -> Formula:
    """Parse one formula over the columns `names`.

    A dot stands for every column that is not `reserved` and has no other use in the formula. `variables` is the
    caller's namespace, of which the functions and settings that the formula names are kept.
    """
    if not isinstance(text, str):
        raise ValueError(f'formula must be text such as "y ~ x + C(g)"; got {type(text).__name__}.')
    formulaic, code = optional("formulaic"), _with_stand_ins(text, Scope(names, {}))
    used = {name: variables[name] for name in re.findall(r"\w+", code) if name in variables}
    scope = Scope(
        names, {name: _copy_if_mutable(value) for name, value in used.items() if _is_usable_variable(name, value)}
    )
    code, bars = _without_bars(code, scope, variables)
    code, absorbed = _without_absorbed(code, scope, variables)
    code, strata = _without_strata(code, scope)
    outline, has_offsets = _outline(code), not callable(scope.variables.get("offset"))
    offsets = [code[slice(*found.span())] for found in re.finditer(r"\boffset\(#*\)", outline) if has_offsets]
    taken = {
        *reserved,
        *itertools.chain(*(bar.keys for bar in bars), *absorbed, strata),
        *scope.columns_in(code[: max(outline.find("~"), 0)], *offsets),
    }
    unused = " + ".join(f"_column{position}_" for position, name in enumerate(names) if name not in taken) or "1 - 1"
    expanded = code
    for found in reversed(list(_DOT_OR_CHAIN.finditer(outline))):
        part = f"({unused})" if found[0] == "." else f"{{{code[slice(*found.span())]}}}"
        expanded = f"{expanded[: found.start()]} {part} {expanded[found.end() :]}"
    try:
        parsed = formulaic.Formula(expanded)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        reason = scope.restore(str(error).partition("\n")[0])
        raise ValueError(
            f"The formula {scope.restore(text)!r} cannot be read: {reason} "
            "Put backticks around a column name that has signs in it."
        ) from None
    _check_outline(code, outline, scope)

    left = _terms(parsed.lhs) if hasattr(parsed, "lhs") else None
    if left is not None and (len(left) != 1 or not left[0].factors):
        raise ValueError('The response must be one term. For successes out of trials, add trials="column".')
    terms = _terms(getattr(parsed, "rhs", parsed))
    in_offset = [term for term in terms if has_offsets and any(factor.startswith("offset(") for factor in term.factors)]
    if any(term != Term(term.factors[:1]) for term in in_offset):
        raise ValueError("offset(...) is a term of its own. Multiply inside its brackets.")
    return Formula(
        response=None if left is None else product(left[0]),
        terms=tuple(term for term in terms if term not in in_offset),
        offsets=tuple(term.factors[0] for term in in_offset),
        scope=scope,
        bars=bars,
        absorbed=absorbed,
        strata=strata,
    )


def _is_added(outline: str, start: int, end: int) -> bool:
    """Whether this span is a term of its own, and no part of a product."""
    return outline[:start].rstrip()[-1:] in ("+", "~") and outline[end:].lstrip()[:1] in ("+", "-", "|", "")


def _without_bars(code: str, scope: Scope, variables: Mapping[str, Any]) -> tuple[str, tuple[Bar, ...]]:
    """The code without its random terms, and those terms. The grouping a/b gives two, for a and for a:b."""
    outline, bars = _outline(code), list[Bar]()
    open_brackets: list[int] = []
    for end, sign in enumerate(outline):
        open_brackets += [end] * (sign == "(")
        if sign != ")" or not open_brackets:
            continue
        start = open_brackets.pop()
        bar = re.fullmatch(r"\(([^|]*)(\|\|?)([^|]*)", outline[start:end])
        if open_brackets or not bar or not _is_added(outline, start, end + 1) or "~" not in outline[:start]:
            continue
        sides = (code[start + bar.start(side) : start + bar.end(side)] for side in (1, 3))
        left, right = (parse(f"~ {side}", scope.columns, (), variables) for side in sides)
        if left.offsets or not (groups := _groupings(right)):
            raise ValueError(
                f"{scope.restore(code[start : end + 1])} needs terms left of its bar, and columns right of it, as in "
                "(x | g), (1 | a/b) or (1 | a:b). Add any other grouping to the frame as a column."
            )
        bars += [Bar(left.terms, keys, bar[2] == "||") for keys in groups]
        code = code[:start] + "(1-1)".ljust(end + 1 - start) + code[end + 1 :]  # The same length keeps the spans.
    return code, tuple(bars)


def _without_absorbed(code: str, scope: Scope, variables: Mapping[str, Any]) -> tuple[str, tuple[tuple[str, ...], ...]]:
    """What stands before the bar, and the factors after it. As in fixest, a^b is a:b there."""
    before, bar, after = _outline(code).partition("|")
    if not bar:
        return code, ()
    is_plain = "~" in before and before.count("(") == before.count(")") and not set("|~") & set(after)
    right = code[len(before) + 1 :].replace("^", ":")
    if not is_plain or not (factors := _groupings(parse(f"~ {right}", scope.columns, (), variables))):
        raise ValueError(
            f"The formula {scope.restore(code)!r} cannot be read. One bar may be followed by columns to absorb, as in "
            '"y ~ x | firm + year:region", and a random term is added in brackets, as in "y ~ x + (1 | g)".'
        )
    return code[: len(before)], factors


def _without_strata(code: str, scope: Scope) -> tuple[str, tuple[str, ...]]:
    """The code without its terms strata(...), and the columns that they name."""
    outline, columns = _outline(code), list[str]()
    for found in re.finditer(r"(?<![\w.])strata\(#*\)", outline) if "strata" not in scope.variables else ():
        start, end = found.span()
        keys = [key.strip() for key in code[start + len("strata(") : end - 1].split(",")]
        for name in (key for key in keys if key.isidentifier() and not STAND_IN.match(key)):
            raise unknown_column(name, scope.columns)
        if not _is_added(outline, start, end) or not all(map(_KEY.fullmatch, keys)):
            raise ValueError(
                f"{scope.restore(code[start:end])} must be a term of its own that names columns, as in "
                '"+ strata(sex, centre)". For a slope in each stratum, add x:sex.'
            )
        columns += scope.columns_in(*keys)
        code = code[:start] + "(1-1)".ljust(end - start) + code[end:]
    return code, tuple(dict.fromkeys(columns))


def _groupings(side: Formula) -> tuple[tuple[str, ...], ...]:
    """The columns of each term right of a bar; empty if there is anything but columns and their products."""
    products = [term.factors for term in side.terms if term.factors]
    is_plain = not (side.offsets or side.bars) and all(map(_KEY.fullmatch, itertools.chain(*products)))
    return tuple(tuple(side.scope.columns_in(*factors)) for factors in products) * is_plain


def product(term: Term) -> str:
    """A term as one expression, for a response."""
    if term == Term(term.factors[:1]):
        return term.factors[0]
    return f"_product_({term.scale!r}, {', '.join(term.factors)})"


def _with_stand_ins(text: str, scope: Scope) -> str:
    """The text with a stand-in for each column, whether it is named bare, in backticks or by Q("name")."""
    bare = sorted((name for name in scope.columns if re.fullmatch(r"[^\W\d]([\w. ]*\w)?", name)), key=len, reverse=True)
    word = rf"(?<![\w.])(?P<bare>{'|'.join(map(re.escape, bare)) or '(?!)'})(?!\w|\s*\(|\s*=[^=])"

    def stand_in(match: re.Match[str]) -> str:
        name = next((name for name in match.group("ticked", "called", "bare") if name is not None), None)
        return match[0] if name is None else scope.stand_in(name)

    return re.sub(f"{_QUOTED}|{word}", stand_in, text)


def _outline(code: str) -> str:
    """The code with # for each character of its strings and of the Python inside calls, indices and braces.

    What is left is the formula's own language, at the same positions, where regular expressions can search it.
    """
    characters, depth = list(re.sub(r"""'[^']*'|"[^"]*\"""", lambda text: "#" * len(text[0]), code)), 0
    for position, character in enumerate(characters):
        depth -= depth > 0 and character in ")]}"
        if depth:
            characters[position] = "#"
        follows_a_name = position > 0 and re.match(r"[\w)\]]", code[position - 1]) is not None
        depth += character == "{" or (character in "([" and (depth > 0 or follows_a_name))
    return "".join(characters)


def _check_outline(code: str, outline: str, scope: Scope) -> None:
    """Report mistakes that formulaic passes over: removing an unknown name, ^ as a power, and x**2 for I(x**2)."""
    for name in re.findall(r"(?<![\w.])[^\W\d][\w.]*+(?![(\[])", outline.replace("%in%", ":")):
        if not STAND_IN.match(name):
            raise unknown_column(name, scope.columns)
    python = "".join(character if sign == "#" else " " for character, sign in zip(code, outline, strict=True))
    if found := _XOR.search(re.sub(_QUOTED, "", python)):
        raise ValueError(f"Inside a term, ^ is Python's exclusive or. For a power, write **{found[1]}, as in I(x**2).")
    powers = [(code[slice(*found.span(1 if found[1] else 2))], found[3]) for found in _POWER.finditer(outline)]
    for base, power in dict.fromkeys([*powers, *((name, "2") for name in _SQUARE.findall(outline))]):
        if power != "1":
            name = scope.restore(base)
            warn(f"In a formula, {name} crossed with itself is just {name}. For its power, write I({name}**{power}).")


def _terms(side: Any) -> list[Term]:
    """One side of formulaic's parsed formula as our terms, with the literal numbers multiplied into their scales."""

    def is_number(factor: Any) -> bool:
        return factor.eval_method.value == "literal"

    return [
        Term(
            tuple(factor.expr for factor in term.factors if not is_number(factor)),
            math.prod(float(factor.expr) for factor in term.factors if is_number(factor)),
        )
        for term in side
    ]


def _is_usable_variable(name: str, value: Any) -> bool:
    """Whether a formula may use this variable of the caller's.

    Functions and settings may come from there, unless they are the formula's own. Data may not: they would hide a
    misspelt column.
    """
    transforms = {**optional("formulaic.transforms").TRANSFORMS, "censored": censored, "between": between}
    transforms |= {"strata": None}
    is_data = is_frame(value) or (hasattr(value, "__array__") and np.ndim(value) == 1)
    return value is not transforms.get(name) if callable(value) else not (name in transforms or is_data)


def _copy_if_mutable(value: Any) -> Any:
    """A copy of a mutable setting, so that a later edit by the caller changes no prediction."""
    return copy.copy(value) if isinstance(value, list | dict | set | np.ndarray) else value
