"""From the shapes of one fit and the caller's options to its `Plan`."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from likelihax.engine import checks, limits
from likelihax.engine.chart import chart_of
from likelihax.engine.constraints import Constraint
from likelihax.engine.layout import Layout, is_under
from likelihax.engine.methods import added_constraints, choose_method
from likelihax.engine.penalties import Lasso, Penalty, as_penalties
from likelihax.engine.problem import Plan
from likelihax.engine.protocol import ColumnNames, can_merge, has
from likelihax.support.sequences import is_packed
from likelihax.support.tracing import Form, has_user_code, shapes_of_call
from likelihax.support.trees import Tree, is_array, map_arrays

DEFAULT_MAX_STEPS = {
    "closed_form": 1,
    "em": 5000,
    "newton": 1000,
    "proximal": 5000,
    "lbfgs": 5000,
    "bfgs": 5000,
    "optax": 20000,
    "minibatch": 20000,
}
_MAX_EPOCHS = 200


class Request(NamedTuple):
    """The caller's options, and what was found out about the arrays."""

    method: Any
    stderr: bool | str
    starts: int | None
    chunk_size: int | None
    names: Any
    constraints: Any
    layout: Layout | None
    columns: ColumnNames
    dtype: np.dtype
    n_rows: int | None  # if the model counts them
    n_fits: int
    n_devices: int
    platform: str


def default_max_steps(plan: Plan, n_rows: int | None = None) -> int:
    epochs = _MAX_EPOCHS * (n_rows or plan.n_rows or 0) // plan.batch_size if plan.batch_size else 0
    return min(max(DEFAULT_MAX_STEPS[plan.method], epochs), 2**30)


def plan_for(one: dict[str, Tree], request: Request) -> Plan:
    """`one` holds the arguments of one fit. Planning takes longer than a small fit, so a plain one is remembered."""
    is_plain = isinstance(request.method, str) and isinstance(request.stderr, bool | str)
    if is_plain and request.names is None and request.constraints is None and not has_user_code(one):
        return _remembered_plan(Form.of(one), request)
    return _plan(one, request)


@functools.lru_cache(maxsize=256)
def _remembered_plan(form: Form, request: Request) -> Plan:
    return _plan(form.filled(form.shapes), request)


def _plan(one: dict[str, Tree], request: Request) -> Plan:
    model, data, n_rows = one["model"], one["data"], request.n_rows
    checks.check_strengths(model, one["penalty"])
    template = _template(one, conform=has(model, "convert"))
    if not has(model, "n_rows"):
        n_rows = checks.count_terms(lambda params, both: both[0](params, both[1]), template, (model, data))
    if n_rows == 0:
        raise ValueError("The data have no rows, so there is nothing to fit.")
    checks.check_weight_shape(one["weights"], n_rows)

    added = as_penalties([getattr(model, "penalty", None), one["penalty"]])
    layout = request.layout or _layout(model, template, request.columns, request.names, request.constraints, added)
    chart, dense = chart_of(layout), not any(map(is_packed, jax.tree.leaves(data, is_leaf=is_packed)))
    for term in added:
        term.check(chart, model)
    method = choose_method(request.method, model, added, layout)
    hessian, keeps_cov = limits.choose_hessian(layout, method, request.stderr, added, request.n_fits)

    independent = n_rows is not None and (request.chunk_size is not None or getattr(model, "independent_rows", False))
    if request.chunk_size is not None:
        checks.require_rows(n_rows, "chunk_size=")
    chunking = limits.Chunking(None, 1, n_rows or 1)
    if n_rows and independent and dense and can_merge(model):
        width = row_width(data, n_rows)
        chunking = limits.choose_chunks(n_rows, width, request.chunk_size, request.n_devices, request.platform)
    plan = Plan(
        layout=layout,
        dtype=request.dtype,
        platform=request.platform,
        method=method,
        batch_size=request.method.batch_size if method == "minibatch" else None,
        n_rows=n_rows,
        independent_rows=independent,
        chunk_size=chunking.size,
        lanes=chunking.lanes,
        sample_size=chunking.sample_size,
        centred=dense and _may_centre(model, layout, added),
        refined=dense
        and has(model, "refine")
        and method == "newton"
        and not (added_constraints(model, layout) or added),
        hessian=hessian,
        stderr=keeps_cov,
        starts=request.starts if method != "closed_form" and chart.size else None,
    )
    checks.check_slicing(plan, data)
    return plan


def row_width(data: Tree, n_rows: int) -> int:
    """How many numbers a row holds."""
    arrays = [leaf for leaf in jax.tree.leaves(data) if is_array(leaf) and leaf.shape[:1] == (n_rows,)]
    return sum(math.prod(leaf.shape[1:]) for leaf in arrays)


def _may_centre(model: Any, layout: Layout, penalties: tuple[Penalty, ...]) -> bool:
    """Centring moves the intercepts, so they must be free of the caller's constraints and of lasso's kink."""
    if not has(model, "centre", "shift"):
        return False
    chart, intercepts = chart_of(layout), layout.mask(model.intercepts, "intercepts")
    taken = layout.mask(list(added_constraints(model, layout)), "constraints")
    for penalty in penalties:
        if isinstance(penalty, Lasso):
            taken |= penalty.mask(chart, model)
    return bool(intercepts.any()) and not (taken & intercepts).any()


def _template(one: dict[str, Tree], conform: bool) -> Tree:
    """The parameters of one fit, or their shapes."""
    given = one["params"]
    if given is not None and not conform:
        return given
    expected = shapes_of_call(one["model"], "init", one["data"])
    if given is None:
        return expected
    shapes = map_arrays(lambda leaf: list(leaf.shape), expected)
    if map_arrays(lambda leaf: list(leaf.shape), given) != shapes:
        raise ValueError(
            f"params does not match this model and data, which need the shapes {shapes}. "
            "Pass None for the default start, or change model.init(data) with ._replace()."
        )
    return given


def _layout(
    model: Any, template: Tree, columns: ColumnNames, names: Mapping[str, Any] | None, constraints: Any, penalties: Tree
) -> Layout:
    layout = Layout.of(template)
    if not layout.size:
        raise ValueError(
            "params holds no numbers, so there is nothing to fit. Pass starting values such as {'mean': 0.0}."
        )
    if columns is not None and has(model, "column_labels"):
        lent = {
            path: [None] * (layout.select(path, "names")[0].ndim - len(labels)) + list(labels)
            for path, labels in model.column_labels(columns).items()
        }
        layout = layout.labelled(lent)
    if names is not None and not isinstance(names, Mapping):
        raise ValueError('names must map a path to its labels, as in {"coef": ["age", "sex"]}.')
    layout = layout.labelled(names or {})

    given = {"": constraints} if isinstance(constraints, Constraint) else constraints or {}
    if not isinstance(given, Mapping) or not all(isinstance(constraint, Constraint) for constraint in given.values()):
        raise ValueError(
            f'constraints must map paths to calls, as in {{"mix.scale": lhx.positive()}}; got {constraints!r}.'
        )
    # The narrower path comes later, and so wins.
    breadth = {path: sum(positions.size for positions in layout.select(path, "constraints")) for path in given}
    ordered = sorted(given.items(), key=lambda item: -breadth[item[0]])
    freed = [
        (path, Constraint())
        for lasso in penalties
        if isinstance(lasso, Lasso)
        for leaf in getattr(model, "freed_by_lasso", ())
        for path in lasso.on or (leaf,)
        if is_under(path, leaf)
    ]
    return dataclasses.replace(layout, constraints=(*getattr(model, "constraints", {}).items(), *freed, *ordered))
