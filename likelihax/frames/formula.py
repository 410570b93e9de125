"""A formula's text as terms. formulaic does the algebra, on stand-ins for the columns, so that any name works."""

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
_ATOM = r"[^\W\d][\w.]*(?:\(#*\))?|\{#*\}"
_POWER = re.compile(rf"(?<![\w.])(?:({_ATOM})|\(\s*({_ATOM})\s*\))\s*(?:\*\*|\^)\s*(\d+)")
_KEY = re.compile(r"_column\d+_|C\(_column\d+_\)")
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
        return STAND_IN.sub(lambda match: self.columns[int(match[1])], code)

    def columns_in(self, *codes: str) -> list[str]:
        return list(dict.fromkeys(self.columns[int(number)] for code in codes for number in STAND_IN.findall(code)))


class Bar(NamedTuple):
    """A random term: (terms | keys), or with || their columns are independent."""

    terms: tuple[Term, ...]
    keys: tuple[str, ...]  # columns
    independent: bool


class Formula(NamedTuple):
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
    """The first formula, and the others by the parameter that stands on their left. They share one scope."""
    first, *rest = texts if isinstance(texts, list | tuple) and texts else [texts]
    main, others = parse(first, names, reserved, variables), {}
    reserved = [*reserved, *main.scope.columns_in(main.response or "")]
    for text in rest:
        parameter, tilde, right = (part.strip() for part in str(text).partition("~"))
        if not (tilde and parameter.isidentifier()) or parameter in others:
            raise ValueError(f'Each later formula names another parameter, as "sd ~ x" does; got {text!r}.')
        others[parameter] = parse(f"~ {right}", names, reserved, variables)
        if others[parameter].absorbed:
            raise ValueError(f"Only the first formula can absorb factors. In {text!r}, write each as a term C(name).")
    used = {name: value for own in (main, *others.values()) for name, value in own.scope.variables.items()}
    return main._replace(scope=Scope(names, used)), others


def parse(text: Any, names: tuple[str, ...], reserved: Collection[str], variables: Mapping[str, Any]) -> Formula:
    """A dot stands for every column that has no other use."""
    if not isinstance(text, str):
        raise ValueError(f'formula must be text such as "y ~ x + C(g)"; got {type(text).__name__}.')
    formulaic, code = optional("formulaic"), _with_stand_ins(text, Scope(names, {}))
    used = {name: variables[name] for name in re.findall(r"\w+", code) if name in variables}
    scope = Scope(names, {name: _snapshot(value) for name, value in used.items() if _may_serve(name, value)})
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
    rest = " + ".join(f"_column{position}_" for position, name in enumerate(names) if name not in taken) or "1 - 1"
    expanded = code
    for found in reversed(list(_DOT_OR_CHAIN.finditer(outline))):
        part = f"({rest})" if found[0] == "." else f"{{{code[slice(*found.span())]}}}"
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
    in_offset = [term for term in terms if has_offsets and any(own.startswith("offset(") for own in term.factors)]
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
    """And the random terms that were taken out. a/b stands for a and a:b."""
    outline, bars = _outline(code), list[Bar]()
    opened: list[int] = []
    for end, sign in enumerate(outline):
        opened += [end] * (sign == "(")
        if sign != ")" or not opened:
            continue
        start = opened.pop()
        bar = re.fullmatch(r"\(([^|]*)(\|\|?)([^|]*)", outline[start:end])
        if opened or not bar or not _is_added(outline, start, end + 1) or "~" not in outline[:start]:
            continue
        sides = (code[start + bar.start(side) : start + bar.end(side)] for side in (1, 3))
        left, right = (parse(f"~ {own}", scope.columns, (), variables) for own in sides)
        if left.offsets or not (groups := _groupings(right)):
            raise ValueError(
                f"{scope.restore(code[start : end + 1])} needs terms left of its bar, and columns right of it, as in "
                "(x | g), (1 | a/b) or (1 | a:b). Add any other grouping to the frame as a column."
            )
        bars += [Bar(left.terms, keys, bar[2] == "||") for keys in groups]
        code = code[:start] + "(1-1)".ljust(end + 1 - start) + code[end + 1 :]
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
    """And the columns that its terms strata(...) named."""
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
    """The columns of each term right of a bar; none if it has anything but columns and their products."""
    products = [term.factors for term in side.terms if term.factors]
    is_plain = not (side.offsets or side.bars) and all(map(_KEY.fullmatch, itertools.chain(*products)))
    return tuple(tuple(side.scope.columns_in(*factors)) for factors in products) * is_plain


def product(term: Term) -> str:
    """A term as one expression, for a response."""
    if term == Term(term.factors[:1]):
        return term.factors[0]
    return f"_product_({term.scale!r}, {', '.join(term.factors)})"


def _with_stand_ins(text: str, scope: Scope) -> str:
    bare = sorted((name for name in scope.columns if re.fullmatch(r"[^\W\d]([\w. ]*\w)?", name)), key=len, reverse=True)
    word = rf"(?<![\w.])(?P<bare>{'|'.join(map(re.escape, bare)) or '(?!)'})(?!\w|\s*\(|\s*=[^=])"

    def stand_in(match: re.Match[str]) -> str:
        name = next((name for name in match.group("ticked", "called", "bare") if name is not None), None)
        return match[0] if name is None else scope.stand_in(name)

    return re.sub(f"{_QUOTED}|{word}", stand_in, text)


def _outline(code: str) -> str:
    """The formula's own language, with a # for each character of the Python inside it."""
    characters, depth = list(re.sub(r"""'[^']*'|"[^"]*\"""", lambda text: "#" * len(text[0]), code)), 0
    for position, character in enumerate(characters):
        depth -= depth > 0 and character in ")]}"
        if depth:
            characters[position] = "#"
        follows_a_name = position > 0 and re.match(r"[\w)\]]", code[position - 1]) is not None
        depth += character == "{" or (character in "([" and (depth > 0 or follows_a_name))
    return "".join(characters)


def _check_outline(code: str, outline: str, scope: Scope) -> None:
    """What formulaic would pass over: the removal of an unknown name, and powers that are none."""
    for name in re.findall(r"(?<![\w.])[^\W\d][\w.]*+(?![(\[])", outline.replace("%in%", ":")):
        if not STAND_IN.match(name):
            raise unknown_column(name, scope.columns)
    python = "".join(own if sign == "#" else " " for own, sign in zip(code, outline, strict=True))
    if found := _XOR.search(re.sub(_QUOTED, "", python)):
        raise ValueError(f"Inside a term, ^ is Python's exclusive or. For a power, write **{found[1]}, as in I(x**2).")
    powers = [(code[slice(*found.span(1 if found[1] else 2))], found[3]) for found in _POWER.finditer(outline)]
    for base, power in dict.fromkeys([*powers, *((name, "2") for name in _SQUARE.findall(outline))]):
        if power != "1":
            name = scope.restore(base)
            warn(f"In a formula, {name} crossed with itself is just {name}. For its power, write I({name}**{power}).")


def _terms(side: Any) -> list[Term]:
    def is_number(factor: Any) -> bool:
        return factor.eval_method.value == "literal"

    return [
        Term(
            tuple(factor.expr for factor in term.factors if not is_number(factor)),
            math.prod(float(factor.expr) for factor in term.factors if is_number(factor)),
        )
        for term in side
    ]


def _may_serve(name: str, value: Any) -> bool:
    """Functions and settings may come from the caller's scope. Data may not: they would hide a misspelt column."""
    transforms = {**optional("formulaic.transforms").TRANSFORMS, "censored": censored, "between": between}
    transforms |= {"strata": None}
    is_data = is_frame(value) or (hasattr(value, "__array__") and np.ndim(value) == 1)
    return value is not transforms.get(name) if callable(value) else not (name in transforms or is_data)


def _snapshot(value: Any) -> Any:
    """So that a later edit of the caller's list changes no prediction."""
    return copy.copy(value) if isinstance(value, list | dict | set | np.ndarray) else value
