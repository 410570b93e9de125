"""From the arguments of `fit` and `fit_batch` to a checked `Problem`."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from likelihax.engine.data import members
from likelihax.engine.data.devices import is_remote, mesh_of, platform_of
from likelihax.engine.data.padding import require_weights
from likelihax.engine.data.problem import Problem
from likelihax.engine.hooks import Inputs
from likelihax.engine.parameters.penalties import as_penalties
from likelihax.engine.protocol import ColumnNames
from likelihax.engine.setup import validation
from likelihax.engine.setup.extremes import extremes_of_shards
from likelihax.engine.setup.plan import Request, default_max_steps, plan_for
from likelihax.engine.status import WHY_PSEUDO, FitWarning, Pseudo
from likelihax.support.inputs.alignment import aligned, require_one_order
from likelihax.support.inputs.arrays import as_array, as_data, as_floats, cast_data, working_dtype
from likelihax.support.inputs.settings import as_key, setting, whole_number
from likelihax.support.trees import Tree, is_array, is_traced, replaced
from likelihax.support.warning import warn


def convert_data(model: Any, inputs: Inputs, data: Any) -> tuple[Tree, ColumnNames]:
    """The user's data as arrays, and the names of their columns if the model reads any."""
    if inputs.declared:
        return model.convert(data)
    require_one_order(data)
    return as_data(data), None


def make_problem(
    loglik: Any,
    params: Tree,
    data: Any,
    *,
    over: str | Sequence[str] | None = None,
    weights: Any = None,
    penalty: Any = None,
    key: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    extremes: Tree = None,
    **options: Any,
) -> Problem:
    """The arguments of a fit as a checked `Problem`. `options` are fields of a `Request`.

    Where `data` are only a sample of a stream, `extremes` stand for all of its rows when the model reads its sizes.
    """
    model, request = loglik, Request(**options)
    if isinstance(model, type) or not callable(model):
        raise ValueError(f"loglik must be a function loglik(params, data) or a model such as lhx.GDA(); got {model!r}.")
    inputs = Inputs.of(model)
    if params is None and not inputs.init:
        raise ValueError("params is None, but this log-likelihood has no init(). Pass starting values.")
    raw_data, columns, starts = data, request.columns, request.starts
    if columns is None:
        require_weights(data, weights)
        weights = weights if isinstance(weights, tuple | Mapping) else aligned(data, weights, "weights")
        data, columns = convert_data(model, inputs, data)
    if callable(params) and jax.tree_util.all_leaves([params]):
        params, over = _start_from_data(params, model, data, over)
    if params is not None:
        validation.warn_of_plain_numbers(params, request.constraints)
    arguments, dtype = _as_numbers(model, inputs.declared, params, data, weights, as_penalties(penalty))
    member, n_fits, platform = arguments, 1, platform_of(arguments)
    if over is not None:
        arguments = members.mark(arguments, over)
        member, n_fits = members.member_shapes(arguments), members.batch_size_of(arguments)
    if dtype == np.float32:
        validation.check_rounding(raw_data, data, arguments["data"], columns, inputs.declared)

    with validation.explaining_batch_axes(arguments):
        n_rows = model.n_rows(member["data"]) if inputs.n_rows else None
    if inputs.bind:
        validation.check_weight_shape(member["weights"], n_rows)
        arguments["model"] = _bind(arguments, member["params"], n_rows, extremes)
        member["model"] = members.member_shapes(arguments["model"])
    if inputs.searches:
        member["model"] = arguments["model"] = arguments["model"]._analysed(arguments["params"], arguments["data"])
    several_starts = starts is not None and whole_number("starts", starts, 1) > 1
    mesh = mesh_of(arguments["data"]) if over is None else None
    request = request._replace(
        starts=starts if several_starts else None,
        chunk_size=None if request.chunk_size is None else whole_number("chunk_size", request.chunk_size, 1),
        columns=columns,
        dtype=dtype,
        n_rows=n_rows,
        n_fits=n_fits,
        n_devices=mesh.size if mesh else 1,
        platform=platform,
    )
    with validation.explaining_batch_axes(arguments):
        plan, naming, rows = plan_for(member, request)
    if plan.is_mean and plan.stderr and request.layout is None:
        warn(WHY_PSEUDO[Pseudo.MEAN], FitWarning)
    if rows.parts and weights is not None:
        arguments["weights"] = rows.parts.weights(arguments["weights"], dtype)
    if not members.is_batched(arguments["weights"]):
        validation.check_weight_values(arguments["weights"])
    if max_steps is None:
        max_steps = default_max_steps(plan, rows.count)
    return Problem(
        model=arguments["model"],
        start=arguments["params"],
        rows=replaced(rows, data=arguments["data"], weights=arguments["weights"]),
        penalty=arguments["penalty"],
        optimizer=None if isinstance(request.method, str) else getattr(request.method, "optimizer", request.method),
        key=as_key(0 if key is None else key) if plan.starts or plan.batch_size else None,
        tol=as_floats(np.finfo(dtype).eps if tol is None else setting("tol", tol), dtype),
        max_steps=max_steps if is_traced(max_steps) else np.int32(min(whole_number("max_steps", max_steps, 0), 2**30)),
        naming=naming,
        plan=plan,
    )


def _start_from_data(start: Callable[[Tree], Tree], model: Any, data: Tree, over: Any) -> tuple[Tree, Any]:
    """`start(data)`, for each member if the data are a batch's; and `over`, which then names "params" too."""
    paths = [over] if isinstance(over, str) else list(over or ())
    data, data_paths = cast_data(data, working_dtype(data)), [path for path in paths if str(path).startswith("data")]
    if not data_paths:
        return start(data), over
    marked = members.mark({"model": model, "data": data}, data_paths)["data"]
    stacked, member = members.split(members.unmarked(marked), members.axes_of(marked))
    with validation.explaining_trace_errors():
        return jax.vmap(lambda slices: start(member(slices)))(stacked), [*paths, "params"]


def _as_numbers(
    model: Any, declared: bool, params: Tree, data: Tree, weights: Any, penalty: Tree
) -> tuple[dict[str, Tree], np.dtype]:
    """The arguments by name, with their numbers cast to one working dtype; and that dtype."""

    def is_vector(value: Any) -> bool:
        return isinstance(value, list) and declared

    def as_parameter(leaf: Any) -> Any:
        if is_vector(leaf):
            return as_array(leaf, "params").astype(float).tolist()
        return as_array(leaf, "params") if hasattr(leaf, "__array__") else leaf

    def is_number(leaf: Any) -> bool:
        return is_array(leaf) or is_vector(leaf) or (isinstance(leaf, numbers.Real) and not isinstance(leaf, bool))

    params = jax.tree.map(as_parameter, params, is_leaf=is_vector)
    dtype = working_dtype(params, data)

    def is_weights(value: Any) -> bool:
        """Whether this is the weights of one part, and not a container of several parts'."""
        return value is not None and not isinstance(value, tuple | Mapping)

    weights = list(weights) if isinstance(weights, tuple) and all(map(np.isscalar, weights)) else weights

    def cast_setting(leaf: Any) -> Any:
        is_float = isinstance(leaf, float) or (is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating))
        return as_floats(leaf, dtype) if is_float else leaf

    arguments = {
        "model": jax.tree.map(cast_setting, model),
        "params": jax.tree.map(lambda x: as_floats(x, dtype) if is_number(x) else x, params, is_leaf=is_vector),
        "data": cast_data(data, dtype),
        "weights": jax.tree.map(lambda part: as_floats(as_array(part, "weights"), dtype), weights, is_leaf=is_weights),
        "penalty": jax.tree.map(cast_setting, penalty),
    }
    return arguments, dtype


def _bind(arguments: dict[str, Tree], params: Tree, n_rows: int | None, extremes: Tree) -> Any:
    """The model with its open sizes, such as the number of classes, read from the data."""
    model, given = arguments["model"], (arguments["data"], arguments["weights"])
    if extremes is None and is_remote(members.unmarked(given)):
        extremes = extremes_of_shards(*given, n_rows)
    if extremes is not None:
        return model.bind(members.with_batch_axis(extremes), np.ones((1, 1), bool), params)
    data, weights = members.with_batch_axis(given)
    used = np.broadcast_to(True, (1, n_rows or 1)) if weights is None or is_traced(weights) else weights != 0
    return model.bind(data, used, params)
