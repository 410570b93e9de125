"""Convert a fitted formula that was saved in format 1, whose state was formulaic's, to a `Design`."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from likelihax.frames import encoding
from likelihax.frames.design.design import Design, Roles
from likelihax.frames.factors.columns import Categories
from likelihax.frames.factors.transforms import LEARNERS
from likelihax.frames.formula import Formula, Scope, Term, product
from likelihax.support.inputs.frames import Column


def design_from_format_1(saved: Mapping[str, Any]) -> Design:
    """The design of a decoded file. Its factors keep getting floats and categoricals, as when they were fitted."""
    left, right, schema = saved["response"], saved["predictors"], saved["schema"]
    scope = Scope(right["names"], saved["scope"])
    formula = Formula(left and product(_terms(left)[0]), _terms(right), (), scope)
    design = Design.of(saved["model"], formula, Roles(**saved["roles"]), saved["drops"])
    design.model, design.schema, design.classes = saved["model"], schema, saved["classes"]

    sides = [side["evaluated"] for side in (left, right) if side and side["evaluated"]]
    levels = {code: found for side in sides for code, (_, found) in side["factors"].items() if found is not None}
    states = {text: state for side in sides for text, state in side["transforms"].items()}
    keys = dict(zip(design.keys.values(), zip(*saved["groups"] or (), strict=True), strict=True))
    for code, factor in design.factors.items():
        factor.categories = {name: _categories(schema.get(name)) for name in factor.columns}
        factor.memory = {text: _learned(text, state, scope) for text, state in states.items() if text in code}
        factor.in_floats = factor.is_migrated = True
        known = keys.get(code) or levels.get(code) or (schema[factor.subject] if factor.is_column else None)
        factor.levels = known and tuple(dict.fromkeys(known))

    if design.response and design.response in levels and design.classes is not None:
        # Format 1 held the names of the response's dummies as its classes.
        labels = Column(np.zeros(0), design.factors[design.response].levels)
        design.classes = encoding.as_classes(design.model, labels, "y")[0]
    if right["evaluated"]["full_rank"]:
        names = (re.sub(r"(\[(?:[A-Z]\.)?-?\d+)\.0\]", r"\1]", name) for name in right["evaluated"]["columns"])
        design.predictors[0].columns = tuple(map(scope.restore, names))
    return design


def _terms(side: Mapping[str, Any]) -> tuple[Term, ...]:
    """The terms of one side of the formula. A term's literal factors multiply to its scale."""
    return tuple(
        Term(
            tuple(code for code, how in term if how != "literal"),
            float(np.prod([float(code) for code, how in term if how == "literal"])),
        )
        for term in side["terms"]
    )


def _categories(levels: tuple[Any, ...] | None) -> Categories | None:
    return None if levels is None else Categories(levels, "unordered")


def _learned(text: str, state: dict[Any, Any], scope: Scope) -> dict[str, Any]:
    """What the transform called in `text` learned, converted from formulaic's state to ours."""
    function = ast.unparse(ast.parse(text, mode="eval").body.func)  # type: ignore[attr-defined]
    if function not in LEARNERS or function in scope.variables or not state:
        return state
    if "alpha" in state:
        alpha, norms = ([values[k] for k in sorted(values)] for values in (state["alpha"], state["norms2"]))
        return {"alpha": np.array(alpha), "norms": np.array(norms)}
    if "knots" in state:
        return {"knots": np.array(state["knots"], float), "constraints": state.get("constraints")}
    if "center" not in state:  # The columns of a spline were scaled one by one.
        parts = [_learned(text, column_state, scope) for column_state in state.values()]
        return {key: np.array([part[key] for part in parts]) for key in parts[0]}
    return {
        key: np.asarray(default if state[key] is None else state[key]) for key, default in (("center", 0), ("scale", 1))
    }
