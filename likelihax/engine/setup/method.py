"""Choose the method."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from likelihax.engine.data.problem import Method
from likelihax.engine.hooks import Hooks
from likelihax.engine.parameters.constraints import Constraint, Fixed
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.parameters.penalties import Lasso, Penalty, Pseudocounts, Ridge
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.pipeline.methods import METHODS
from likelihax.engine.setup.limits import MOST_FOR_NEWTON
from likelihax.engine.solvers.first_order import is_optimizer
from likelihax.engine.solvers.minibatch import Minibatch


def added_constraints(hooks: Hooks, layout: Layout) -> dict[str, Constraint]:
    """The caller's constraints, as against the model's."""
    of_model = dict(hooks.constraints)
    return {path: constraint for path, constraint in layout.constraints if of_model.get(path) != constraint}


def _only_fixes_probabilities(hooks: Hooks, layout: Layout) -> bool:
    """Whether the caller's constraints only fix probabilities. EM honours that: the others share what is left."""
    added = added_constraints(hooks, layout)
    of_model = transform_of(dataclasses.replace(layout, constraints=hooks.constraints))
    on_probabilities = (of_model.probabilities | of_model.fixed)[layout.mask(list(added), "constraints")].all()
    return on_probabilities and all(isinstance(constraint, Fixed) for constraint in added.values())


def _obstacle(method: str, hooks: Hooks, penalties: tuple[Penalty, ...], layout: Layout) -> str | None:
    """Why the closed form, or EM, cannot be used; None if it can."""
    if method == "em" and not (hooks.hidden and hooks.expect and hooks.closed_form):
        return "this model has no hidden variables, or no E step"
    if method == "closed_form" and (hooks.hidden or not (hooks.statistics and hooks.closed_form)):
        return "this model has none"
    if hooks.insufficient is not None:
        return hooks.insufficient
    if added_constraints(hooks, layout) and not (method == "em" and _only_fixes_probabilities(hooks, layout)):
        return "it does not honour added constraints"
    if not all(isinstance(penalty, Pseudocounts) and hooks.add_counts for penalty in penalties):
        return "it does not honour this penalty"
    return None


def can_eliminate(method: Any, constraints: Iterable[Constraint], penalties: tuple[Penalty, ...]) -> bool:
    """Whether what the caller asks for leaves a wide factor's block of the Hessian diagonal."""
    is_plain = isinstance(method, str) and method in ("auto", "newton")
    return is_plain and all(isinstance(given, Fixed | Ridge) for given in (*constraints, *penalties))


def choose_method(method: Any, hooks: Hooks, penalties: tuple[Penalty, ...], layout: Layout) -> Method:
    """The `Method` that the user's `method` stands for. `penalties` are those beyond the model's own."""
    has_lasso, n_free = any(isinstance(penalty, Lasso) for penalty in penalties), transform_of(layout).size
    if isinstance(method, Minibatch) or is_optimizer(method):
        method = "minibatch" if isinstance(method, Minibatch) else "optax"
    elif not isinstance(method, str) or method not in ("auto", "newton", "lbfgs", "bfgs", "closed_form", "em"):
        raise ValueError(
            'method must be "auto", "newton", "lbfgs", "bfgs", "closed_form", "em", an optax optimiser such as '
            f"optax.adam(0.1), or lhx.minibatch(optimiser, batch_size); got {method!r}."
        )
    for exact, name in (("closed_form", "The closed form"), ("em", "EM")):
        obstacle = _obstacle(exact, hooks, penalties, layout)
        if method == exact and obstacle:
            raise ValueError(f'{name} cannot be used: {obstacle}. Use method="auto".')
        if method == "auto" and not obstacle:
            return METHODS[exact]
    if has_lasso and method not in ("auto", "newton"):
        raise ValueError(
            'lasso needs proximal steps for its exact zeros, and this method takes none. Use method="auto".'
        )
    if has_lasso:
        return METHODS["proximal"]
    return METHODS[method if method != "auto" else "newton" if n_free <= MOST_FOR_NEWTON else "lbfgs"]
