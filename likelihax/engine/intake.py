"""From the arguments of `fit` and `fit_batch` to a checked `Problem`."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from likelihax.engine import checks, members, planning
from likelihax.engine.chart import chart_of
from likelihax.engine.constraints import Constraint
from likelihax.engine.layout import Layout, is_under
from likelihax.engine.penalties import Lasso, as_penalties
from likelihax.engine.problem import Plan, Problem
from likelihax.engine.protocol import ColumnNames, has
from likelihax.support.arrays import (
    as_array,
    as_data,
    as_floats,
    as_key,
    cast_data,
    setting,
    whole_number,
    working_dtype,
)
from likelihax.support.sequences import is_packed
from likelihax.support.tracing import has_user_code
from likelihax.support.trees import Tree, is_array, is_traced, map_arrays, trace


class Intake(NamedTuple):
    problem: Problem  # in a batch, with `Batched` leaves
    columns: ColumnNames


def convert_data(model: Any, data: Any) -> tuple[Tree, ColumnNames]:
    return model.convert(data) if has(model, "convert") else (as_data(data), None)


def take_in(
    model: Any,
    params: Tree,
    data: Any,
    *,
    over: str | Sequence[str] | None = None,
    method: Any = "auto",
    weights: Any = None,
    penalty: Any = None,
    constraints: Any = None,
    names: Mapping[str, Any] | None = None,
    stderr: bool | str = "auto",
    starts: int | None = None,
    key: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    chunk_size: int | None = None,
    layout: Layout | None = None,
) -> Intake:
    """`layout` is that of an earlier fit, whose names and constraints are then used as they are."""
    if isinstance(model, type) or not callable(model):
        raise ValueError(f"loglik must be a function loglik(params, data) or a model such as lhx.GDA(); got {model!r}.")
    if params is None and not has(model, "init"):
        raise ValueError("params is None, but this log-likelihood has no init(). Pass starting values.")
    data, columns = convert_data(model, data)
    arguments, dtype = _as_numbers(model, params, data, weights, as_penalties(penalty))
    if over is not None:
        arguments = members.mark(arguments, over)
    one = members.member_shapes(arguments)
    checks.check_strengths(one["model"], one["penalty"])

    n_rows = model.n_rows(one["data"]) if has(model, "n_rows") else None
    if has(model, "bind"):
        checks.check_weight_shape(one["weights"], n_rows)
        arguments["model"] = _bind(arguments, one["params"], n_rows)
        one["model"] = members.member_shapes(arguments["model"])
    model = arguments["model"]
    template = _template(one, conform=has(model, "convert"))
    if not has(model, "n_rows"):
        n_rows = checks.count_terms(
            lambda params, both: both[0](params, both[1]), template, (one["model"], one["data"])
        )
    if n_rows == 0:
        raise ValueError("The data have no rows, so there is nothing to fit.")
    checks.check_weight_shape(one["weights"], n_rows)
    if not members.is_batched(arguments["weights"]):
        checks.check_weight_values(one["weights"])

    added = as_penalties([getattr(one["model"], "penalty", None), one["penalty"]])
    if layout is None:
        layout = _layout(model, template, columns, names, constraints, added)
    chart, dense = chart_of(layout), not any(map(is_packed, jax.tree.leaves(data, is_leaf=is_packed)))
    for term in added:
        term.check(chart, model)
    constrained = bool(planning.added_constraints(model, layout))
    chosen = planning.choose_method(method, model, added, layout)
    hessian, keeps_cov = planning.choose_hessian(layout, chosen, stderr, added, members.batch_size_of(arguments))
    if chunk_size is not None:
        chunk_size = whole_number("chunk_size", chunk_size, 1)
        checks.require_rows(n_rows, "chunk_size=")
    starts = None if starts is None else whole_number("starts", starts, 1)
    several_starts = starts is not None and starts > 1 and chosen != "closed_form" and chart.size > 0
    plan = Plan(
        layout=layout,
        dtype=dtype,
        method=chosen,
        n_rows=n_rows,
        independent_rows=n_rows is not None and (chunk_size is not None or getattr(model, "independent_rows", False)),
        chunk_size=chunk_size if dense and chunk_size and n_rows and chunk_size < n_rows else None,
        centred=dense and planning.may_centre(model, layout, added),
        refined=dense and has(model, "refine") and chosen == "newton" and not constrained and not added,
        hessian=hessian,
        stderr=keeps_cov,
        starts=starts if several_starts else None,
    )
    if max_steps is None:
        max_steps = planning.DEFAULT_MAX_STEPS[chosen]
    problem = Problem(
        model=model,
        start=arguments["params"],
        data=arguments["data"],
        weights=arguments["weights"],
        penalty=arguments["penalty"],
        optimizer=method if chosen == "optax" else None,
        key=as_key(0 if key is None else key) if several_starts else None,
        tol=as_floats(np.finfo(dtype).eps if tol is None else setting("tol", tol), dtype),
        max_steps=max_steps if is_traced(max_steps) else np.int32(min(whole_number("max_steps", max_steps, 0), 2**30)),
        plan=plan,
    )
    if plan.independent_rows and not any(map(problem.has_rows, jax.tree.leaves(one["data"], is_leaf=is_packed))):
        raise ValueError(
            f"loglik returns {n_rows} terms, but no array in data has that many rows. Leave out chunk_size."
        )
    return Intake(problem, columns)


def _as_numbers(model: Any, params: Tree, data: Tree, weights: Any, penalty: Tree) -> tuple[dict[str, Tree], np.dtype]:
    """Every argument in one working dtype."""

    def is_vector(value: Any) -> bool:
        return isinstance(value, list) and has(model, "convert")

    def as_parameter(leaf: Any) -> Any:
        if is_vector(leaf):
            return as_array(leaf, "params").astype(float).tolist()
        return as_array(leaf, "params") if hasattr(leaf, "__array__") else leaf

    def is_number(leaf: Any) -> bool:
        return is_array(leaf) or is_vector(leaf) or (isinstance(leaf, numbers.Real) and not isinstance(leaf, bool))

    params = jax.tree.map(as_parameter, params, is_leaf=is_vector)
    dtype = working_dtype(params, data)

    def cast_setting(leaf: Any) -> Any:
        is_float = isinstance(leaf, float) or (is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating))
        return as_floats(leaf, dtype) if is_float else leaf

    arguments = {
        "model": jax.tree.map(cast_setting, model),
        "params": jax.tree.map(
            lambda leaf: as_floats(leaf, dtype) if is_number(leaf) else leaf, params, is_leaf=is_vector
        ),
        "data": cast_data(data, dtype),
        "weights": None if weights is None else as_floats(as_array(weights, "weights"), dtype),
        "penalty": jax.tree.map(cast_setting, penalty),
    }
    return arguments, dtype


def _bind(arguments: dict[str, Tree], params: Tree, n_rows: int | None) -> Any:
    weights = members.with_batch_axis(arguments["weights"])
    used = np.ones((1, n_rows or 1), bool) if weights is None or is_traced(weights) else weights != 0
    return arguments["model"].bind(members.with_batch_axis(arguments["data"]), used, params)


def _init(model_and_data: tuple[Any, Tree]) -> Tree:
    return model_and_data[0].init(model_and_data[1])


_remembered_init = jax.jit(_init)


def _template(one: dict[str, Tree], conform: bool) -> Tree:
    """The parameters of one fit, or their shapes."""
    given = one["params"]
    if given is not None and not conform:
        return given
    both = one["model"], one["data"]
    expected = trace(_init, both)[1] if has_user_code(both) else _remembered_init.eval_shape(both)
    shapes = map_arrays(lambda leaf: list(leaf.shape), expected)
    if given is not None and map_arrays(lambda leaf: list(leaf.shape), given) != shapes:
        raise ValueError(
            f"params does not match this model and data, which need the shapes {shapes}. "
            "Pass None for the default start, or change model.init(data) with ._replace()."
        )
    return expected if given is None else given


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
