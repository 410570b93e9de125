"""Choose the method, and decide what is affordable."""

from typing import Any

import numpy as np
import optax

from likelihax.engine.chart import chart_of
from likelihax.engine.layout import Layout
from likelihax.engine.penalties import Firth, Lasso, Penalty, Pseudocounts
from likelihax.engine.protocol import has

MOST_FOR_NEWTON = 300
MOST_FOR_CLOSED_FORM_ERRORS = 1000
MOST_FOR_ANY_HESSIAN = 5000
MOST_COVARIANCE_ENTRIES = 2**28

DEFAULT_MAX_STEPS = {"closed_form": 1, "newton": 1000, "proximal": 5000, "lbfgs": 5000, "bfgs": 5000, "optax": 20000}


def choose_method(method: Any, model: Any, penalties: tuple[Penalty, ...], constrained: bool, n_free: int) -> str:
    """`penalties` are those beyond the model's own, and `constrained` says whether the caller added constraints."""
    lasso = any(isinstance(penalty, Lasso) for penalty in penalties)
    if isinstance(method, optax.GradientTransformation):
        method = "optax"
    elif not isinstance(method, str) or method not in ("auto", "newton", "lbfgs", "bfgs", "closed_form"):
        raise ValueError(
            'method must be "auto", "newton", "lbfgs", "bfgs", "closed_form" or an optax optimiser such as '
            f"optax.adam(0.1); got {method!r}."
        )
    obstacle = None
    if not has(model, "statistics", "closed_form"):
        obstacle = "this model has none"
    elif has(model, "insufficient"):
        obstacle = model.insufficient
    elif constrained:
        obstacle = "it does not honour added constraints"
    elif not all(isinstance(penalty, Pseudocounts) and has(model, "add_counts") for penalty in penalties):
        obstacle = "it does not honour this penalty"

    if method == "closed_form" and obstacle:
        raise ValueError(f'The closed form cannot be used: {obstacle}. Use method="auto".')
    if method == "auto" and not obstacle:
        return "closed_form"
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
    added = [
        path for path, constraint in layout.constraints if getattr(model, "constraints", {}).get(path) != constraint
    ]
    taken = layout.mask(added, "constraints")
    for penalty in penalties:
        if isinstance(penalty, Lasso):
            taken |= penalty.mask(chart, model)
    return bool(intercepts.any()) and not (taken & intercepts).any()
