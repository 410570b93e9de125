"""Refuse input that is plainly wrong, before anything compiles. Traced values cannot be seen, and become NONFINITE."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from likelihax.engine.data.devices import is_local
from likelihax.engine.data.members import Batched, member_shapes
from likelihax.engine.data.parts import Parts, joined
from likelihax.engine.data.problem import Problem
from likelihax.engine.data.rows import Rows
from likelihax.engine.hooks import Inputs, has
from likelihax.engine.objective.start import first_theta
from likelihax.engine.parameters.layout import is_under, path_of
from likelihax.engine.parameters.penalties import STRENGTHS, Function
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.protocol import ColumnNames, Loglik
from likelihax.engine.setup.averaging import is_mean, trace_terms
from likelihax.support.inputs.arrays import column_names, is_array_like, position
from likelihax.support.inputs.precision import require_spread
from likelihax.support.inputs.sequences import is_packed
from likelihax.support.inputs.sparse import is_sparse, sparse_parts
from likelihax.support.inputs.values import FINITE
from likelihax.support.trees import Tree, callable_tree, is_array, is_traced, map_arrays
from likelihax.support.warning import warn

_ADVICE = {
    jax.errors.TracerArrayConversionError: "calls NumPy or SciPy on a JAX array: use jax.numpy and jax.scipy instead",
    jax.errors.TracerBoolConversionError: "tests an array with if, while, and, or, min or max: use jnp.where instead",
    jax.errors.TracerIntegerConversionError: "takes an array as a Python index or a range: index a jnp.array instead",
    jax.errors.NonConcreteBooleanIndexError: "picks rows by a mask: keep them all, and choose terms with jnp.where",
    jax.errors.ConcretizationTypeError: "turns an array into a Python number (math, float, .item): use jax.numpy",
}


@contextlib.contextmanager
def explaining_trace_errors() -> Iterator[None]:
    """JAX's own error, with a first line that says what to change."""
    try:
        yield
    except tuple(_ADVICE) as error:
        advice = next(advice for kind, advice in _ADVICE.items() if isinstance(error, kind))
        error.args = (f"Your log-likelihood or penalty {advice}.\n{error}",)
        raise
    except (TypeError, AttributeError) as error:
        error.add_note(
            "likelihax calls loglik(params, data) with JAX arrays, so it has to use jax.numpy in place of numpy and "
            "math. A list in params stays a list: write jnp.array([...]) for a vector."
        )
        raise


def warn_of_plain_numbers(params: Tree, constraints: Any) -> None:
    """In a module of the user's own class, a plain number beside the arrays is more often a setting than a start."""

    def is_module(value: Any) -> bool:
        return not isinstance(value, dict | list | tuple)

    named = constraints if isinstance(constraints, Mapping) else ()
    paths = [
        path_of(outer + keys)
        for outer, module in jax.tree.leaves_with_path(params, is_leaf=is_module)
        if not is_array(module) and any(map(is_array, jax.tree.leaves(module)))
        for keys, leaf in jax.tree.leaves_with_path(module)
        if type(leaf) in (int, float)
    ]
    if paths := [path for path in paths if not any(is_under(path, str(prefix)) for prefix in named)]:
        warn(
            f"params holds plain numbers that will be fitted beside its arrays: {', '.join(paths)}. To hold one, make "
            f"it a static field or pass constraints={{{paths[0]!r}: lhx.fixed()}}; to fit it, make it a jnp.array.",
            UserWarning,
        )


def check_rounding(given: Any, converted: Tree, marked: Tree, columns: ColumnNames, is_built_in: bool) -> None:
    """Raise if float32 would ruin a column. The data come as `given`, `converted` to arrays, and `marked` by batch."""
    headers = {keys: column_names(leaf) for keys, leaf in jax.tree.leaves_with_path(given, is_leaf=is_array_like)}
    leaves = jax.tree.leaves_with_path(converted, is_leaf=is_sparse)
    for (keys, leaf), mark in zip(leaves, jax.tree.leaves(marked, is_leaf=is_sparse), strict=True):
        name, header, batched = "data" + jax.tree_util.keystr(keys), headers.get(keys), isinstance(mark, Batched)
        if is_built_in:
            name = name.replace("data[0]", "X").replace("data[1]", "y")
        if columns and is_array(leaf) and leaf.shape[1 + batched :] == (len(columns),):
            header = columns
        require_spread(leaf, name, header, batched)


def count_terms(loglik: Loglik, params: Tree, data: Tree) -> tuple[int | None, Parts | None, bool]:
    """How many terms the log-likelihood returns, or None for a scalar total; their parts; and whether it is a mean."""
    with explaining_trace_errors():
        traced, terms = trace_terms(loglik, params, data)
    if not (leaves := jax.tree.leaves(terms)) or isinstance(terms, list):
        raise ValueError(
            "loglik must return an array with a term for each row, or a dict or tuple of such parts, but returned "
            f"{type(terms).__name__}."
        )
    for leaf in (leaf for leaf in leaves if leaf.ndim > 1):
        raise ValueError(
            f"loglik must return shape (n,) or a scalar, but returned {leaf.shape}. If a column (n, 1) met a "
            "vector (n,), flatten it with .ravel(); if each row has several terms, sum them with .sum(axis=-1)."
        )
    if is_array(terms):
        return terms.shape[0] if terms.ndim else None, None, is_mean(loglik, params, data, traced)

    def part(number: int) -> Loglik:
        return jax.tree_util.Partial(
            lambda whole, *given: jax.tree.leaves(whole(*given))[number], callable_tree(loglik)
        )

    parts = Parts.of(terms)
    has_mean = any(
        is_mean(single_part, params, data, trace_terms(single_part, params, data)[0])
        for single_part in map(part, range(len(leaves)))
    )
    return sum(parts.sizes), parts, has_mean


@contextlib.contextmanager
def explaining_batch_axes(arguments: dict[str, Tree]) -> Iterator[None]:
    """An error of shapes, with advice to reshape if the data would have had the right ones without a second axis."""
    try:
        yield
    except (TypeError, ValueError) as error:
        shapes = [leaf.array.shape for leaf in jax.tree.leaves(arguments["data"]) if isinstance(leaf, Batched)]
        if not shapes or min(map(len, shapes)) < 3 or len({shape[:2] for shape in shapes}) > 1:
            raise
        if _has_valid_shapes(arguments, n_axes=1) or not _has_valid_shapes(arguments, n_axes=2):
            raise
        outer, inner = shapes[0][:2]
        raise ValueError(
            f"A batch has one leading axis, and these data seem to have two, {outer} × {inner}. Reshape each array to "
            f"x.reshape({outer * inner}, *x.shape[2:]), and the results back. If the second axis is the rows: {error}"
        ) from error


def _has_valid_shapes(arguments: dict[str, Tree], n_axes: int) -> bool:
    """Whether the model takes one member's data, if the batch has that many leading axes."""

    def of_member(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct(leaf.array.shape[n_axes:], leaf.array.dtype) if isinstance(leaf, Batched) else leaf

    model, params = member_shapes((arguments["model"], arguments["params"]))
    data = jax.tree.map(of_member, arguments["data"])
    try:
        _ = model.n_rows(data) if Inputs.of(model).n_rows else count_terms(model, params, data)
    except (TypeError, ValueError, IndexError):
        return False
    return True


def require_rows(n_rows: int | None, what: str) -> int:
    """`n_rows`. It raises if the log-likelihood is a scalar, and names `what` needs rows."""
    if n_rows is None:
        raise ValueError(
            f"{what} needs one term for each row, but loglik returns a scalar. Leave out its final sum. If it has "
            "latent variables, its rows cannot be weighted or resampled: use lhx.bootstrap with simulate=."
        )
    return n_rows


def check_weight_shape(weights: Any, n_rows: int | None) -> None:
    """Raise unless the weights are None, or one array with an entry for each row."""
    if weights is not None and not is_array(weights):
        raise ValueError("weights go by part, but loglik returns a single array. Give one array of weights.")
    if weights is not None and weights.shape != (require_rows(n_rows, "weights="),):
        raise ValueError(
            f"weights has shape {weights.shape} for one fit, but there are {n_rows} rows. Give one weight each; "
            'for different weights in each fit of a batch, add "weights" to over=.'
        )


def check_weight_values(weights: Any) -> None:
    """Raise unless concrete weights are finite, at least 0, and not all 0."""
    if weights is None or is_traced(weights) or not is_local(weights):
        return
    weights = np.asarray(weights)
    if (bad := np.flatnonzero(~((weights >= 0) & np.isfinite(weights)))).size:
        raise ValueError(f"weights holds {weights[bad[0]]:g} at row {bad[0]}. Weights must be finite and at least 0.")
    if not weights.any():
        raise ValueError("Every weight is 0, so there is nothing to fit. Give at least one row a positive weight.")


def check_strengths(model: Any, penalty: Tree, declared: bool) -> None:
    """Raise unless each strength of one fit, in its model or its penalties, is a single number."""
    for keys, leaf in jax.tree.leaves_with_path((model, [term for term in penalty if not isinstance(term, Function)])):
        name = path_of(keys).rpartition(".")[2]
        if name in STRENGTHS and is_array(leaf) and leaf.ndim and (keys[0].idx == 1 or declared):
            raise ValueError(
                f"{name} must be one number for each fit, but has shape {leaf.shape}. "
                'For a path of values, use lhx.fit_batch(..., over="penalty").'
            )


def require_separable(model: Any, cause: str) -> None:
    """Raise if the model's rows cannot be taken apart, as `cause` would take them."""
    if has(model, "_why_whole"):
        raise ValueError(f"{cause} takes the rows apart, but {model._why_whole}. Fit them all at once, with lhx.fit.")


def check_slicing(rows: Rows, draws: bool) -> None:
    """Raise if one fit's rows cannot be cut into chunks or, where a minibatch `draws` from them, be sampled."""
    if not (draws or rows.independent):
        return
    cause = "lhx.minibatch" if draws else "chunk_size"
    if rows.parts:
        raise ValueError(f"{cause} needs one set of rows, but loglik returns parts. Leave it out, or return one array.")
    n_rows, leaves = require_rows(rows.count, cause), jax.tree.leaves(rows.data, is_leaf=is_packed)
    if not any(map(rows.has_rows, leaves)):
        raise ValueError(f"loglik returns {n_rows} terms, but no array in data has that many rows. Leave out {cause}.")
    if draws and any(map(is_packed, leaves)):
        raise ValueError('lhx.minibatch draws dense rows, and these are sparse or sequences. Use method="auto".')


def check_start(problem: Problem) -> None:
    """Raise if a concrete start for an iterative method is not strictly inside the constraints."""
    if problem.start is not None and problem.plan.method.iterative and not is_traced(problem.start):
        leaves = [np.ravel(np.asarray(leaf)) for leaf in jax.tree.leaves(problem.start) if is_array(leaf)]
        transform_of(problem.naming.layout).check(np.concatenate(leaves))


def check_data(problem: Problem) -> None:
    """Raise for a bad value in a row that counts."""
    if is_traced(problem.rows) or not is_local(problem.rows):
        return
    data, weights = map_arrays(np.asarray, (problem.rows.data, problem.rows.weights))
    used = np.ones(problem.rows.count or 1, bool) if weights is None else weights != 0
    if problem.plan.hooks.inputs.check_data:
        problem.model.check_data(data, used, problem.naming.columns)
        return
    for matrix in sparse_parts(data):
        FINITE.require(matrix, "The sparse matrix in data", used if problem.rows.independent else True)
    floats = [
        (keys, leaf) for keys, leaf in jax.tree.leaves_with_path(data) if is_array(leaf) and leaf.dtype.kind == "f"
    ]
    suspects = [(keys, leaf) for keys, leaf in floats if not FINITE.holds_for(leaf)]
    if not suspects:
        return
    # A hand-written likelihood may expect them, as with an open-ended interval: they are wrong only if a term is.
    terms = problem.model(problem.layout.unravel(first_theta(problem)), map_arrays(jax.device_put, data))
    if is_traced(terms):
        return
    broken = ~np.isfinite(joined(terms))
    has_plain_rows = problem.rows.count is not None and not problem.rows.parts
    removable = " If rows are independent, chunk_size= lets weight 0 remove a row." if has_plain_rows else ""
    remedy = "Drop that row or fill it in."
    if problem.plan.hooks.inputs.searches:
        remedy = (
            "To leave a missing value out, mask both it and its term, as in "
            "jnp.where(jnp.isnan(y), 0, logpdf(jnp.nan_to_num(y), ...))."
        )
    _raise_for_first(problem, suspects, broken & used, remedy)
    if not problem.rows.independent:
        _raise_for_first(
            problem, suspects, broken, f"Its weight is 0, but other rows might depend on it.{removable} {remedy}"
        )


def _raise_for_first(problem: Problem, suspects: list[tuple[Any, np.ndarray]], rows: np.ndarray, remedy: str) -> None:
    """Raise for the first value of the `suspects` that is not finite and lies in the mask `rows`."""
    for keys, leaf in suspects:
        goes_by_row = problem.rows.has_rows(leaf) and not problem.rows.parts
        in_rows = np.expand_dims(rows, tuple(range(1, leaf.ndim))) if goes_by_row else rows.any()
        if len(found := np.argwhere(~np.isfinite(leaf) & in_rows)):
            index = tuple(found[0])
            value = "NaN" if np.isnan(leaf[index]) else leaf[index]
            raise ValueError(
                f"data{jax.tree_util.keystr(keys)} holds {value}{position(index)}, "
                f"and the log-likelihood is not finite. {remedy}"
            )
