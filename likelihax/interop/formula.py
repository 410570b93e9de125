"""A formula, and the tables that it makes of a frame's columns.

formulaic never sees a user's column. It gets clean ones under stand-in names, so that any name works anywhere in a
formula, and no row is dropped or recoded without a word.
"""

import copy
import math
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from likelihax.comparison.encoding import require_room
from likelihax.support.arrays import Named, is_frame, warn
from likelihax.support.extras import optional
from likelihax.support.frames import Column, categorise, codes_among, require_finite, shown, unknown_column

_STAND_IN = re.compile(r"_column(\d+)_")
_QUOTED = r"""`(?P<ticked>[^`]*)`|\bQ\((?P<quote>['"])(?P<called>.*?)(?P=quote)\)|'[^']*'|"[^"]*\""""
_INTERCEPT = "1"


class Side:
    """The terms on one side of the tilde. The first table that it makes fixes its categories, centres and knots."""

    def __init__(self, terms: Any, names: tuple[str, ...], scope: Mapping[str, Any]) -> None:
        self.terms, self._names, self.scope = list(terms), names, scope
        self._spec: Any = None
        self._column_names: tuple[str, ...] | None = None
        for factor in self._factors():
            if factor.eval_method.value == "lookup" and not _STAND_IN.fullmatch(factor.expr):
                raise unknown_column(self._restore(factor.expr), names)

    def learned(self) -> dict[str, Any]:
        """The terms, and what the first table fixed, as plain data."""
        spec = self._spec
        return {
            "terms": [[(factor.expr, factor.eval_method.value) for factor in term.factors] for term in self.terms],
            "names": self._names,
            "evaluated": spec
            and {
                "full_rank": spec.ensure_full_rank,
                "transforms": spec.transform_state,
                "factors": {
                    expr: (kind.value, own.get("categories")) for expr, (kind, own) in spec.encoder_state.items()
                },
                "columns": self._column_names,
            },
        }

    @classmethod
    def having_learned(cls, learned: Mapping[str, Any], scope: Mapping[str, Any]) -> "Side":
        """The reverse of `learned`. It evaluates nothing."""
        types = optional("formulaic.parser.types")
        terms = [types.Term([types.Factor(expr, eval_method=how) for expr, how in term]) for term in learned["terms"]]
        side = cls(terms, learned["names"], scope)
        if evaluated := learned["evaluated"]:
            encoders = {
                expr: (types.Factor.Kind(kind), {} if categories is None else {"categories": categories})
                for expr, (kind, categories) in evaluated["factors"].items()
            }
            state = {"transform_state": evaluated["transforms"], "encoder_state": encoders}
            side._spec, side._column_names = side._new_spec(evaluated["full_rank"], **state), evaluated["columns"]
        return side

    def _new_spec(self, full_rank: bool, **state: Any) -> Any:
        formulaic = optional("formulaic")
        terms = formulaic.SimpleFormula(self.terms, _ordering="none")
        return formulaic.ModelSpec(terms, output="numpy", na_action="ignore", ensure_full_rank=full_rank, **state)

    def _factors(self) -> list[Any]:
        return [factor for term in self.terms for factor in term.factors]

    def _restore(self, text: str) -> str:
        text = re.sub(r"(\[(?:[A-Z]\.)?-?\d+)\.0\]", r"\1]", text)  # Whole numbers went in as floats.
        return _STAND_IN.sub(lambda match: self._names[int(match[1])], text)

    def _columns_of(self, *parts: Any) -> list[str]:
        return list(dict.fromkeys(self._names[int(n)] for part in parts for n in _STAND_IN.findall(str(part))))

    @property
    def columns(self) -> list[str]:
        return self._columns_of(*self.terms)

    @property
    def declared(self) -> list[str]:
        """The columns that stand in a C()."""
        return self._columns_of(*(factor for factor in self._factors() if factor.expr.startswith("C(")))

    @property
    def has_intercept(self) -> bool:
        return _INTERCEPT in self.terms

    @property
    def plain_column(self) -> str | None:
        """The column, if this side is nothing else."""
        is_plain = len(self.terms) == 1 and re.fullmatch(rf"(C\()?{_STAND_IN.pattern}\)?", str(self.terms[0]))
        return self.columns[0] if is_plain else None

    def without_intercept(self) -> "Side":
        return Side([term for term in self.terms if term != _INTERCEPT], self._names, self.scope)

    def dummies(self, columns: Mapping[str, Column], rows: np.ndarray, *, keep_intercept: bool = False) -> Named:
        blocks = [block for block in self._blocks(columns, rows, True) if keep_intercept or block[0] != _INTERCEPT]
        values = np.hstack([np.empty((len(rows), 0)), *(block.values for _, block in blocks)])
        return Named(values, tuple(name for _, block in blocks for name in block.columns))

    def codes(self, columns: Mapping[str, Column], rows: np.ndarray) -> dict[str, Column]:
        """One column of codes for each categorical term, in place of its dummies."""
        coded: dict[str, Column] = {}
        for term, block in self._blocks(columns, rows, False):
            assert self._spec is not None
            kinds = {self._spec.encoder_state[factor.expr][0].value for factor in term.factors}
            name = self._restore(re.sub(rf"^C\(({_STAND_IN.pattern})(,.*)?\)$", r"\1", str(term)))
            if "categorical" not in kinds:
                coded |= {own: Column(values, None) for own, values in zip(block.columns, block.values.T, strict=True)}
            elif np.any(np.nan_to_num(np.sum(block.values == 1, axis=1) + 0 * block.values[:, 0], nan=1) != 1):
                raise ValueError(f"{name} is neither a number nor a category, and this model takes those. Split it up.")
            else:
                coded[name] = Column(block.values @ np.arange(len(block.columns)), block.columns)
        return coded

    def _blocks(self, columns: Mapping[str, Column], rows: np.ndarray, full_rank: bool) -> list[tuple[Any, Named]]:
        """Each term's columns, with NaN in the rows that miss one of its inputs."""
        matrix = self._evaluate({name: columns[name] for name in self.columns}, len(rows), full_rank)
        names, values, blocks = matrix.model_spec.column_names, np.asarray(matrix, float), []
        for term, span in matrix.model_spec.term_slices.items():
            block = Named(values[:, span].copy(), tuple(map(self._restore, names[span])))
            made = {name: Column(own, None) for name, own in zip(block.columns, block.values.T, strict=True)}
            require_finite(made, "The formula is undefined there: drop those rows, or change the term.", rows)
            for name in self._columns_of(term):
                block.values[np.isnan(columns[name].values)] = np.nan
            blocks.append((term, block))
        return blocks

    def _evaluate(self, columns: Mapping[str, Column], n_rows: int, full_rank: bool) -> Any:
        formulaic, pandas = optional("formulaic"), optional("pandas")
        clean = pandas.DataFrame(
            {f"_column{self._names.index(name)}_": _filled(pandas, column) for name, column in columns.items()},
            index=range(n_rows),
        )
        spec = self._spec
        if spec is None:
            self._require_room(columns, n_rows)
            spec = self._new_spec(full_rank)
        else:
            self._require_seen(columns)
        unseen = formulaic.errors.DataMismatchWarning
        try:
            with warnings.catch_warnings(action="error", category=unseen), np.errstate(all="ignore"):
                matrix = copy.deepcopy(spec).get_model_matrix(clean, context=self.scope)
        except unseen as error:
            raise ValueError(
                f"A term of {shown(self.declared or self.columns)} has a category outside its levels. "
                f"Drop or recode those rows. ({str(error).partition('. They')[0]})"
            ) from None
        except formulaic.errors.FormulaicError as error:
            raise ValueError(f"{self._restore(str(error))} The columns are {shown(self._names)}.") from None
        if self._spec is None and (empty := [term for term, at in matrix.model_spec.term_indices.items() if not at]):
            warn(f"{self._restore(str(empty[0]))} has only one category, so it adds nothing to the fit.", UserWarning)
        made = tuple(matrix.model_spec.column_names)
        if self._column_names not in (None, made):
            raise ValueError(
                f"The formula now makes the columns {shown(list(map(self._restore, made)))}, which are not those that "
                "were fitted. Load the fit with its own functions, or fit again."
            )
        self._spec, self._column_names = matrix.model_spec, made
        return matrix

    def _require_room(self, columns: Mapping[str, Column], n_rows: int) -> None:
        categorical = {name for name, column in columns.items() if column.levels} | set(self.declared)
        for term in self.terms:
            plain = [factor for factor in term.factors if re.match(rf"(C\()?{_STAND_IN.pattern}([,)]|$)", factor.expr)]
            sizes = [len(np.unique(columns[name].values)) for name in self._columns_of(*plain) if name in categorical]
            require_room(n_rows, math.prod(sizes), f"The dummies of {self._restore(str(term))}")

    def _require_seen(self, columns: Mapping[str, Column]) -> None:
        """Columns of numbers that C() made categories. The others were checked as they were read."""
        assert self._spec is not None
        for expr, (_, state) in self._spec.encoder_state.items():
            if (
                re.match(rf"C\({_STAND_IN.pattern}[,)]", expr)
                and columns[name := self._columns_of(expr)[0]].levels is None
            ):
                codes_among(
                    categorise(columns[name].values.tolist(), name), tuple(state["categories"]), f"Column {name!r}"
                )


def _filled(pandas: Any, column: Column) -> Any:
    """With an observed value in each gap, so that a centre or a knot stays finite."""
    gaps = np.isnan(column.values)
    values = np.where(gaps, 0 if gaps.all() else column.values[np.argmin(gaps)], column.values)
    return values if column.levels is None else pandas.Categorical.from_codes(values.astype(int), list(column.levels))


def parse(
    text: str, names: tuple[str, ...], reserved: Collection[str], scope: Mapping[str, Any]
) -> tuple[Side | None, Side]:
    """The response, if there is one, and the predictors. A dot stands for every column that has no other use."""
    if not isinstance(text, str):
        raise ValueError(f'formula must be text such as "y ~ x + C(g)"; got {type(text).__name__}.')
    formulaic = optional("formulaic")
    bare = sorted((name for name in names if re.fullmatch(r"[^\W\d]([\w. ]*\w)?", name)), key=len, reverse=True)
    word = rf"(?<![\w.])(?P<bare>{'|'.join(map(re.escape, bare)) or '(?!)'})(?!\w|\s*\(|\s*=[^=])"

    def stand_in(match: re.Match[str]) -> str:
        name = next((name for name in match.group("ticked", "called", "bare") if name is not None), None)
        if name is not None and name not in names:
            raise unknown_column(name, names)
        return match[0] if name is None else f"_column{names.index(name)}_"

    plain = re.sub(f"{_QUOTED}|{word}", stand_in, text)
    available = [f"_column{position}_" for position, name in enumerate(names) if name not in reserved]
    try:
        parsed = formulaic.Formula(plain, _context={"__formulaic_variables_available__": available}, _ordering="degree")
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        reason = _STAND_IN.sub(lambda match: names[int(match[1])], str(error).partition("\n")[0])
        raise ValueError(
            f"The formula {text!r} cannot be read: {reason} Put backticks around a column name that has signs in it."
        ) from None
    sides = [getattr(parsed, "lhs", None), getattr(parsed, "rhs", parsed)]
    if not all(side is None or isinstance(side, formulaic.SimpleFormula) for side in sides):
        raise ValueError(f"The formula {text!r} has parts separated by |. For a fit in each group, use by=.")
    used = {name: scope[name] for name in re.findall(r"\w+", plain) if name in scope and _may_serve(name, scope[name])}
    return None if sides[0] is None else Side(sides[0], names, used), Side(sides[1], names, used)


def _may_serve(name: str, value: Any) -> bool:
    """Functions and settings may come from the caller's scope. Data may not: they would hide a misspelt column."""
    is_transform = name in optional("formulaic.transforms").TRANSFORMS
    is_data = is_frame(value) or (hasattr(value, "__array__") and np.ndim(value) == 1)
    return callable(value) or not (is_transform or is_data)
