"""Choose the method, and decide what is affordable."""

import dataclasses
from typing import Any

import numpy as np
import optax

from likelihax.engine.chart import chart_of
from likelihax.engine.constraints import Constraint, Fixed
from likelihax.engine.layout import Layout
from likelihax.engine.penalties import Firth, Lasso, Penalty, Pseudocounts
from likelihax.engine.protocol import has, is_hidden

MOST_FOR_NEWTON = 300
MOST_FOR_CLOSED_FORM_ERRORS = 1000
MOST_FOR_ANY_HESSIAN = 5000
MOST_COVARIANCE_ENTRIES = 2**28

DEFAULT_MAX_STEPS = {
    "closed_form": 1,
    "em": 5000,
    "newton": 1000,
    "proximal": 5000,
    "lbfgs": 5000,
    "bfgs": 5000,
    "optax": 20000,
}


def added_constraints(model: Any, layout: Layout) -> dict[str, Constraint]:
    own = getattr(model, "constraints", {})
    return {path: constraint for path, constraint in layout.constraints if own.get(path) != constraint}


def _only_fixes_probabilities(model: Any, layout: Layout) -> bool:
    """The others of their table then share what is left, in the proportions that the M step gives them."""
    added = added_constraints(model, layout)
    own = chart_of(dataclasses.replace(layout, constraints=tuple(getattr(model, "constraints", {}).items())))
    on_probabilities = (own.probabilities | own.fixed)[layout.mask(list(added), "constraints")].all()
    return on_probabilities and all(isinstance(constraint, Fixed) for constraint in added.values())


def _obstacle(method: str, model: Any, penalties: tuple[Penalty, ...], layout: Layout) -> str | None:
    """Why the closed form, or EM, cannot be used."""
    if method == "em" and not (is_hidden(model) and has(model, "expect", "closed_form")):
        return "this model has no hidden variables, or no E step"
    if method == "closed_form" and (is_hidden(model) or not has(model, "statistics", "closed_form")):
        return "this model has none"
    if has(model, "insufficient"):
        return model.insufficient
    if added_constraints(model, layout) and not (method == "em" and _only_fixes_probabilities(model, layout)):
        return "it does not honour added constraints"
    if not all(isinstance(penalty, Pseudocounts) and has(model, "add_counts") for penalty in penalties):
        return "it does not honour this penalty"
    return None


def choose_method(method: Any, model: Any, penalties: tuple[Penalty, ...], layout: Layout) -> str:
    """`penalties` are those beyond the model's own."""
    lasso, n_free = any(isinstance(penalty, Lasso) for penalty in penalties), chart_of(layout).size
    if isinstance(method, optax.GradientTransformation):
        method = "optax"
    elif not isinstance(method, str) or method not in ("auto", "newton", "lbfgs", "bfgs", "closed_form", "em"):
        raise ValueError(
            'method must be "auto", "newton", "lbfgs", "bfgs", "closed_form", "em" or an optax optimiser such as '
            f"optax.adam(0.1); got {method!r}."
        )
    for exact, name in (("closed_form", "The closed form"), ("em", "EM")):
        obstacle = _obstacle(exact, model, penalties, layout)
        if method == exact and obstacle:
            raise ValueError(f'{name} cannot be used: {obstacle}. Use method="auto".')
        if method == "auto" and not obstacle:
            return exact
    if lasso and method not in ("auto", "newton"):
        raise ValueError(
            'lasso needs proximal steps for its exact zeros, and this method takes none. Use method="auto".'
        )
    if lasso:
        return "proximal"
    return method if method != "auto" else "newton" if n_free <= MOST_FOR_NEWTON else "lbfgs"


def choose_hessian(
    layout: Layout, method: str, stderr: Any, penalties: tuple[Penalty, ...], n_fits: int
) -> tuple[bool, bool]:
    """Whether the verdict forms a Hessian, and whether the result keeps the covariance."""
    if not (isinstance(stderr, bool | np.bool_) or stderr == "auto"):
        raise ValueError(f'stderr must be True, False or "auto"; got {stderr!r}.')
    demanded, n_free = stderr != "auto" and bool(stderr), chart_of(layout).size
    storable = n_fits * layout.size**2 <= MOST_COVARIANCE_ENTRIES
    dense = method in ("newton", "bfgs") or demanded or any(isinstance(penalty, Firth) for penalty in penalties)
    if dense and n_free > MOST_FOR_ANY_HESSIAN:
        raise ValueError(
            f"With {n_free:,} free parameters a dense Hessian is too large (the limit is {MOST_FOR_ANY_HESSIAN:,}). "
            'Use method="auto" and stderr="auto", and a penalty other than firth().'
        )
    if demanded and not storable:
        raise ValueError(
            f"{n_fits:,} covariance matrices of {layout.size:,} parameters are too large to hold (the limit is "
            f"{MOST_COVARIANCE_ENTRIES:,} entries). Pass stderr=False, or fit the batch in parts."
        )
    wanted = demanded or (stderr == "auto" and storable)
    affordable = n_free <= (MOST_FOR_CLOSED_FORM_ERRORS if method == "closed_form" and wanted else MOST_FOR_NEWTON)
    hessian = affordable or demanded or method == "newton"
    return hessian, hessian and wanted


def may_centre(model: Any, layout: Layout, penalties: tuple[Penalty, ...]) -> bool:
    """Centring moves the intercepts, so they must be free of the caller's constraints and of lasso's kink."""
    if not has(model, "centre", "shift"):
        return False
    chart, intercepts = chart_of(layout), layout.mask(model.intercepts, "intercepts")
    taken = layout.mask(list(added_constraints(model, layout)), "constraints")
    for penalty in penalties:
        if isinstance(penalty, Lasso):
            taken |= penalty.mask(chart, model)
    return bool(intercepts.any()) and not (taken & intercepts).any()
