"""From the shapes of one fit and the caller's options to its `Plan`."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from likelihax.engine.data.problem import Differentiation, Naming, Plan
from likelihax.engine.data.rows import Rows
from likelihax.engine.hooks import Hooks, added_penalties, all_penalties
from likelihax.engine.parameters.constraints import Constraint
from likelihax.engine.parameters.layout import Layout, is_under
from likelihax.engine.parameters.penalties import Lasso, Penalty, Ridge
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.pipeline.methods import ELIMINATION, METHODS, TRUNCATED_NEWTON
from likelihax.engine.protocol import ColumnNames
from likelihax.engine.setup import limits, validation
from likelihax.engine.setup.method import added_constraints, can_eliminate, choose_method
from likelihax.support.execution.control import on_host
from likelihax.support.execution.tracing import Signature, call, has_user_code
from likelihax.support.inputs.sequences import is_packed
from likelihax.support.inputs.sparse import is_sparse, sparse_parts
from likelihax.support.trees import Tree, arrays_of, is_array, map_arrays, replaced, trace

_MAX_EPOCHS = 200
_MOST_ENTRIES_IN_NUMPY = 2**20
_WIDER_IF_HIDDEN = 3  # An E step holds a row once for each hidden class.


class Request(NamedTuple):
    """The caller's options, and what was found out about the arrays."""

    method: Any = "auto"
    stderr: bool | str = "auto"
    starts: int | None = None
    chunk_size: int | None = None
    names: Any = None
    constraints: Any = None
    layout: Layout | None = None  # that of an earlier fit, whose names and constraints are then used as they are
    columns: ColumnNames = None  # given with data that are converted already
    dtype: Any = None
    n_rows: int | None = None  # if the model counts them
    n_fits: int = 1
    n_devices: int = 1
    platform: str = "cpu"


def default_max_steps(plan: Plan, n_rows: int | None) -> int:
    """The method's limit on steps, raised for minibatches so that they can take `_MAX_EPOCHS` epochs."""
    epochs = _MAX_EPOCHS * (n_rows or 0) // plan.batch_size if plan.batch_size else 0
    return min(max(plan.method.max_steps, epochs), 2**30)


def plan_for(member: dict[str, Tree], request: Request) -> tuple[Plan, Naming, Rows]:
    """The plan, the names and the rows, as yet without arrays, for the arguments of one fit.

    A plan without user code, names or constraints is cached, since it costs more than a small fit.
    """
    is_plain = isinstance(request.method, str) and isinstance(request.stderr, bool | str)
    if is_plain and request.names is None and request.constraints is None and not has_user_code(member):
        return _remembered_plan(Signature.of(member), request)
    return _plan(member, request)


@functools.lru_cache(maxsize=256)
def _remembered_plan(signature: Signature, request: Request) -> tuple[Plan, Naming, Rows]:
    return _plan(signature.filled(), request)


def _plan(member: dict[str, Tree], request: Request) -> tuple[Plan, Naming, Rows]:
    """Check the shapes and the options, and choose the layout, the method and the chunks."""
    model, data, n_rows = member["model"], member["data"], request.n_rows
    hooks = Hooks.of(model)
    validation.check_strengths(model, member["penalty"], hooks.inputs.declared)
    template = _template(member, hooks, request.dtype)
    parts, is_mean = None, False
    if not hooks.inputs.n_rows:
        n_rows, parts, is_mean = validation.count_terms(model, template, data)
    if n_rows == 0:
        raise ValueError("The data have no rows, so there is nothing to fit.")
    if parts is None:
        validation.check_weight_shape(member["weights"], n_rows)

    added = added_penalties(model, member["penalty"])
    layout = request.layout or _layout(model, hooks, template, request, added)
    transform, dense = transform_of(layout), not any(map(is_packed, jax.tree.leaves(data, is_leaf=is_packed)))
    for penalty in added:
        penalty.check(transform, hooks.unpenalised)
    method = choose_method(request.method, hooks, added, layout)
    wide = model.wide_entries(data) if hooks.wide_entries else None
    if wide and can_eliminate(request.method, added_constraints(hooks, layout).values(), added):
        method = ELIMINATION
    elif method is METHODS["lbfgs"] and request.method == "auto" and _suits_truncated_newton(hooks, added, data):
        method = TRUNCATED_NEWTON if transform.is_identity and request.platform == "cpu" else method
    hessian, keeps_cov = limits.choose_hessian(layout, method, request.stderr, added, request.n_fits)

    if request.chunk_size is not None:
        validation.require_rows(n_rows, "chunk_size=")
        validation.require_separable(model, "chunk_size=")
    independent = n_rows is not None and (request.chunk_size is not None or hooks.inputs.independent_rows)
    inner_length = model._working_length if hooks.inputs.searches else 0
    rows = Rows(None, None, n_rows, request.dtype, independent, parts=parts, inner_length=inner_length)
    if n_rows and independent and dense and not parts and hooks.inputs.mergeable:
        width = row_width(data, n_rows) * (_WIDER_IF_HIDDEN if hooks.hidden else 1)
        rows = limits.choose_chunks(rows, width, request.chunk_size, request.n_devices, request.platform)
    batch_size = getattr(request.method, "batch_size", None)
    if batch_size is not None:
        validation.require_separable(model, "lhx.minibatch")
    validation.check_slicing(replaced(rows, data=data), draws=batch_size is not None)

    paths = [path for penalty in all_penalties(model, member["penalty"]) for path in getattr(penalty, "on", None) or ()]
    takes_newton_steps = method.eliminates or (dense and method.takes_hessian)
    plan = Plan(
        transform=transform_of(layout.anonymous(paths)),
        hooks=hooks,
        has_user_code=has_user_code(member) or not isinstance(request.method, str),
        differentiation=Differentiation(),
        platform=request.platform,
        method=method,
        batch_size=batch_size,
        centred=dense and _may_centre(hooks, layout, added),
        refined=hooks.refine and takes_newton_steps and not (added_constraints(hooks, layout) or added),
        hessian=hessian,
        stderr=keeps_cov,
        starts=request.starts if method.iterative and transform.size else None,
        wide=wide if method.eliminates else None,
        is_sparse=bool(sparse_parts(data)),
        seeks_rival=hooks.rival and member["params"] is None,
        is_mean=is_mean,
    )
    return plan, Naming(layout, request.columns), rows


def _suits_truncated_newton(hooks: Hooks, penalties: tuple[Penalty, ...], data: Tree) -> bool:
    """Whether this is a sparse ridge regression that NumPy finishes before L-BFGS would have compiled."""
    is_ridge = bool(penalties) and all(isinstance(penalty, Ridge) for penalty in penalties)
    n_entries = sum(matrix.values.size for matrix in sparse_parts(data))
    return (
        is_ridge and hooks.concave and hooks.linearised and hooks.in_numpy and 0 < n_entries <= _MOST_ENTRIES_IN_NUMPY
    )


def row_width(data: Tree, n_rows: int) -> int:
    """How many numbers a row holds."""
    arrays = [leaf for leaf in jax.tree.leaves(data) if is_array(leaf) and leaf.shape[:1] == (n_rows,)]
    return sum(math.prod(leaf.shape[1:]) for leaf in arrays)


def _may_centre(hooks: Hooks, layout: Layout, penalties: tuple[Penalty, ...]) -> bool:
    """Whether the columns may be centred. That moves the intercepts, so no added constraint or lasso may touch them."""
    intercepts = layout.mask(hooks.intercepts, "intercepts")
    touched = layout.mask(list(added_constraints(hooks, layout)), "constraints")
    for penalty in penalties:
        if isinstance(penalty, Lasso):
            touched |= penalty.mask(transform_of(layout), hooks.unpenalised)
    return bool(intercepts.any()) and not (touched & intercepts).any()


def _shapes_of_init(model: Any, data: Tree, hooks: Hooks, dtype: np.dtype) -> Tree:
    """The shapes of `model.init(data)`. For small data, running it on zeros in NumPy is quicker than tracing it."""

    def emptied(leaf: Any) -> Any:  # A sparse matrix's entries change no shape.
        return map_arrays(lambda entries: np.zeros(0, entries.dtype), leaf) if is_sparse(leaf) else leaf

    data = jax.tree.map(emptied, data, is_leaf=is_sparse) if hooks.in_numpy else data
    if not hooks.in_numpy or sum(array.size for array in arrays_of(data)) > limits.FEW_NUMBERS:
        return trace(lambda given: call(given[0], "init", given[1]), (model, data))[1]
    model, data = map_arrays(lambda leaf: np.zeros(leaf.shape, leaf.dtype), (model, data))
    with on_host(dtype):
        return map_arrays(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), model.init(data))


def _template(member: dict[str, Tree], hooks: Hooks, dtype: np.dtype) -> Tree:
    """The parameters of one fit, or their shapes."""
    given = member["params"]
    if given is not None and not hooks.inputs.declared:
        return given
    expected = _shapes_of_init(member["model"], member["data"], hooks, dtype)
    if given is None:
        return expected
    shapes = map_arrays(lambda leaf: list(leaf.shape), expected)
    if map_arrays(lambda leaf: list(leaf.shape), given) != shapes:
        raise ValueError(
            f"params does not match this model and data, which need the shapes {shapes}. "
            "Pass None for the default start, or change model.init(data) with ._replace()."
        )
    return given


def _layout(model: Any, hooks: Hooks, template: Tree, request: Request, penalties: Tree) -> Layout:
    """The layout of the parameters, with labels from the columns and `names`, and with all the constraints."""
    layout, columns, names, constraints = Layout.of(template), request.columns, request.names, request.constraints
    if not (layout.size or hooks.inputs.declared):
        raise ValueError(
            "params holds no numbers, so there is nothing to fit. Pass starting values such as {'mean': 0.0}."
        )
    if columns is not None and hooks.column_labels:
        from_columns = {
            path: [None] * (layout.select(path, "names")[0].ndim - len(labels)) + list(labels)
            for path, labels in model.column_labels(columns).items()
        }
        layout = layout.labelled(from_columns)
    if names is not None and not isinstance(names, Mapping):
        raise ValueError('names must map a path to its labels, as in {"coef": ["age", "sex"]}.')
    layout = layout.labelled(names or {})

    given = {"": constraints} if isinstance(constraints, Constraint) else constraints or {}
    if not isinstance(given, Mapping) or not all(isinstance(constraint, Constraint) for constraint in given.values()):
        raise ValueError(
            f'constraints must map paths to calls, as in {{"mix.scale": lhx.positive(), "share": lhx.interval(0, 1)}}; '
            f"got {constraints!r}."
        )
    # The narrower path comes later, and so wins.
    breadth = {path: sum(positions.size for positions in layout.select(path, "constraints")) for path in given}
    ordered = sorted(given.items(), key=lambda item: -breadth[item[0]])
    # Lasso identifies these paths itself, so the model's constraint on them is lifted.
    lassos = [penalty for penalty in penalties if isinstance(penalty, Lasso)]
    reached = [(path, leaf) for lasso in lassos for leaf in hooks.freed_by_lasso for path in lasso.on or (leaf,)]
    freed = [(path, Constraint()) for path, leaf in reached if is_under(path, leaf)]
    return dataclasses.replace(layout, constraints=(*hooks.constraints, *freed, *ordered))
