"""Fit one model on many training sets, and score it on their test rows."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.comparison.metrics import Metric, measure
from likelihax.comparison.splits import Splits
from likelihax.engine.data.problem import Problem
from likelihax.engine.run.batch.fit_batch import run_batch
from likelihax.engine.run.dispatch import compiled, controlled
from likelihax.engine.run.route import MOST_SMALL_FITS, suits_numpy
from likelihax.engine.setup import validation
from likelihax.engine.setup.arguments import take_in
from likelihax.engine.setup.user_code import examined
from likelihax.engine.status import Status
from likelihax.frames import encoding
from likelihax.models.classifier import at_labels, best_labels
from likelihax.support.execution.control import count_up, xp
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.extras import optional
from likelihax.support.inputs.arrays import rows_of
from likelihax.support.inputs.frames import Column
from likelihax.support.inputs.sparse import is_sparse
from likelihax.support.trees import Tree, map_arrays, replaced
from likelihax.support.warning import warnings_of_this_thread

# scikit-learn's `log_loss` has the same cap. Without one, a single overconfident row would decide a whole curve.
LARGEST_LOG_LOSS = -math.log(np.finfo(float).eps)
FAILED, WARNED, UNCHECKED = "FAILED", "WARNED", "UNCHECKED"
_CELLS_AT_ONCE = 2**24


class Scored(NamedTuple):
    """Some of the splits, at one size. The first axis of the losses is error, then log loss."""

    size: int  # its position among the sizes
    splits: slice
    by_split: Any  # (2, splits): the sum over each split's test rows
    by_row: Any  # (2, n): the sum over the splits that test each row
    status: Any
    measured: np.ndarray  # (splits, metrics, 1 + n): the other metrics, as `measure` gives them
    complaint: str = ""


def _row_losses(log_proba: Array, y: Array) -> Array:
    log_loss = xp.fmin(-at_labels(log_proba, y), LARGEST_LOG_LOSS)
    return xp.stack([best_labels(log_proba) != y, log_loss])


def _score(whole: Problem, params: Tree, test: Array) -> tuple[Array, Array]:
    model, data = whole.model, whole.rows.data

    def add_split(number: Any, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        log_proba = encoding.class_log_proba(model, jax.tree.map(lambda leaf: leaf[number], params), data[0])
        losses = xp.where(test[number], _row_losses(log_proba, data[1]), 0)
        return xp.put(sums[0], number, xp.sum(losses, axis=1)), sums[1] + losses

    dtype = jax.tree.leaves(params)[0].dtype
    by_split, by_row = count_up(
        len(test), add_split, (xp.zeros((len(test), 2), dtype), xp.zeros((2, len(data[1])), dtype))
    )
    return by_split.T, by_row


def _log_proba(whole: Problem, params: Tree) -> Array:
    return encoding.class_log_proba(whole.model, params, whole.rows.data[0])


def built_in(model: Any, X: Any, y: np.ndarray, splits: Splits, metrics: Mapping[str, Metric]) -> Iterator[Scored]:
    """Every training set is padded to the largest with rows of weight 0, so one program serves all the sizes."""
    whole = take_in(model, None, (X, y), stderr=False)  # This reads the classes and categories from all rows.
    validation.check_data(whole)
    model, data = whole.model, whole.rows.data
    on_device, shared = jax.device_put(data), is_sparse(data[0])
    whole = examined(replaced(whole, rows=replaced(whole.rows, data=on_device)))
    cells = whole.layout.size + (len(y) if shared else splits.train.shape[1] * math.prod(data[0].shape[1:]))
    cells += len(metrics) * len(y)
    count = len(splits.train)
    width = math.ceil(count / min(count, math.ceil(count * cells / _CELLS_AT_ONCE)))
    in_numpy = map_arrays(np.asarray, data)

    n_fits = count * len(splits.sizes)
    in_turn = suits_numpy(whole) and n_fits <= MOST_SMALL_FITS
    scorer: Any = controlled if in_turn else functools.partial(compiled, n_fits=n_fits)

    def run() -> Iterator[Scored]:
        for start in range(0, count, width):
            # A last, short part repeats a split, and tests it on nothing.
            real, part = min(width, count - start), np.minimum(start + np.arange(width), count - 1)
            train, test = splits.train[part], splits.test[part] & (np.arange(width) < real)[:, None]
            rows = on_device if shared else map_arrays(lambda leaf: leaf[train], in_numpy)
            for position, size in enumerate(splits.sizes):
                weights = np.zeros(test.shape if shared else train.shape, whole.rows.dtype)
                np.put_along_axis(weights, train[:, :size] if shared else np.arange(size)[None], 1, axis=1)
                batch = take_in(model, None, rows, over="weights" if shared else "data", weights=weights, stderr=False)
                if not batch.plan.method.iterative and not has_user_code(model):
                    batch = batch.replanned(hessian=False)  # It knows its degenerate cases, and no errors are needed.
                result = run_batch(batch, progress=False, repeats=len(splits.sizes) * math.ceil(count / width))
                by_split, by_row = jax.device_get(scorer(_score, whole, result.params, test))
                status = [Status(code).name for code in np.asarray(result.status)[:real]]
                measured, params = np.zeros((real, len(metrics), 1 + len(y))), jax.device_get(result.params)
                for number in range(real * bool(metrics)):
                    proba = np.exp(np.asarray(scorer(_log_proba, whole, rows_of(params, number)), float))
                    measured[number] = measure(metrics, y, proba[test[number]], test[number])
                yield Scored(position, slice(start, start + real), by_split[:, :real], by_row, status, measured)

    return run()


def is_sklearn_classifier(estimator: Any) -> bool:
    return hasattr(estimator, "__sklearn_tags__") and optional("sklearn.base").is_classifier(estimator)


def as_rows(X: Any) -> Any:
    """scikit-learn wants an axis for one column of numbers, none for documents, and sparse rows that it can pick."""
    if hasattr(X, "tocsr"):
        return X.tocsr()
    array = np.asarray(X)
    return array[:, None] if array.ndim == 1 and array.dtype.kind in "biuf" else array


def inputs_for(estimator: Any, X: Any, columns: Callable[[], Mapping[str, Column]]) -> Any:
    """A frame as it is, if it is all numbers or the estimator picks its own columns; else as codes or dummies."""
    parts = [part for part in (estimator, *estimator.get_params().values()) if hasattr(part, "__sklearn_tags__")]
    if any(hasattr(part, "transformers") for part in parts) or not any(own.levels for own in columns().values()):
        return X
    if any(optional("sklearn.utils").get_tags(part).input_tags.categorical for part in parts):
        return encoding.as_codes(columns()).values
    return encoding.as_dummies(columns()).values


def from_sklearn(
    estimator: Any, X: Any, y: np.ndarray, classes: np.ndarray, splits: Splits, metrics: Mapping[str, Metric]
) -> Iterator[Scored]:
    clone, take = optional("sklearn.base").clone, optional("sklearn.utils")._safe_indexing
    has_proba = hasattr(estimator, "predict_proba")

    def losses_of(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, Any, Any]:
        fitted, rows = clone(estimator).fit(take(X, train), classes[y[train]]), take(X, test)
        wrong = fitted.predict(rows) != classes[y[test]]
        if not has_proba:
            return wrong, np.nan, None
        proba = fitted.predict_proba(rows) @ (fitted.classes_[:, None] == classes)
        own = proba[np.arange(len(test)), y[test]]
        with np.errstate(divide="ignore"):
            return wrong | np.isnan(own), np.fmin(-np.log(own), LARGEST_LOG_LOSS), proba

    for number, (train, tested) in enumerate(zip(splits.train, splits.test, strict=True)):
        for position, size in enumerate(splits.sizes):
            losses = np.zeros((2, len(y)))
            with warnings_of_this_thread() as caught:
                try:
                    losses[0, tested], losses[1, tested], proba = losses_of(train[:size], np.flatnonzero(tested))
                    status, complaint = (WARNED, caught[0]) if caught else (UNCHECKED, "")
                except (ValueError, IndexError) as error:  # such as too few rows, or an unseen category
                    losses[0, tested], losses[1, tested] = 1, LARGEST_LOG_LOSS if has_proba else np.nan
                    proba = np.full((tested.sum(), len(classes)), np.nan) if has_proba else None
                    status, complaint = FAILED, f"{type(error).__name__}: {error}"
            own, measured = slice(number, number + 1), measure(metrics, y, proba, tested)[None]
            yield Scored(position, own, losses.sum(axis=1)[:, None], losses, [status], measured, complaint)


def majority_class(y: np.ndarray, splits: Splits, metrics: Mapping[str, Metric]) -> Iterator[Scored]:
    """The baseline: it gives every row the training rows' shares of the classes."""
    for number, (train, tested) in enumerate(zip(splits.train, splits.test, strict=True)):
        for position, size in enumerate(splits.sizes):
            shares = np.bincount(y[train[:size]], minlength=y.max() + 1) / size
            with np.errstate(divide="ignore"):
                of_class = np.stack([np.arange(len(shares)) != shares.argmax(), -np.log(shares)])
            losses = np.minimum(of_class, LARGEST_LOG_LOSS)[:, y] * tested
            measured = measure(metrics, y, np.tile(shares, (tested.sum(), 1)) if metrics else None, tested)[None]
            yield Scored(position, slice(number, number + 1), losses.sum(axis=1)[:, None], losses, [""], measured)
