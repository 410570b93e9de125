"""Fit a built-in model, or the baseline, on many training sets, and predict the rows of every test."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.comparison.imputation import Table
from likelihax.comparison.scoring import Fitted, Predicted
from likelihax.comparison.shifts import Test
from likelihax.comparison.splits import Splits
from likelihax.engine.data.problem import Problem
from likelihax.engine.hooks import is_in_numpy
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.batch.fit_batch import run_batch
from likelihax.engine.run.dispatch import compiled, controlled
from likelihax.engine.run.fit import run_fit
from likelihax.engine.run.route import MOST_SMALL_FITS, suits_numpy
from likelihax.engine.setup import validation
from likelihax.engine.setup.arguments import make_problem
from likelihax.engine.setup.user_code import examined
from likelihax.engine.status import Status
from likelihax.frames import encoding
from likelihax.models.generative.semi_supervised import UNKNOWN, SemiSupervised
from likelihax.support.execution.control import each, xp
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.inputs.sparse import in_scipy, is_sparse
from likelihax.support.trees import Tree, map_arrays, replaced

_CELLS_AT_ONCE = 2**24  # about how many numbers the splits that are fitted together may take


def _log_proba(whole: Problem, params: Tree, hidden: Array | None, fills: Array | None) -> Array:
    """(fits, n, K): each fit's log posterior. Hidden cells take that fit's `fills`, or else are integrated out."""
    model, x = whole.model, whole.rows.data[0]
    model = model._allowing_missing() if hidden is not None and fills is None else model

    def of_fit(given: tuple[Tree, Array | None]) -> Array:
        params, fill = given
        rows = x if hidden is None else xp.where(hidden, np.nan if fill is None else fill, x.reshape(hidden.shape))
        return encoding.class_log_proba(model, params, rows)

    return each(of_fit, (params, fills))


class BuiltIn:
    """A built-in classifier in a comparison, fitted to many splits in one batch.

    Every training set is padded to the largest with rows of weight 0, so one program serves all the sizes. Sparse rows
    that NumPy can fit are taken as they are instead, one set at a time.
    """

    def __init__(self, model: Any, table: Table, y: np.ndarray, splits: Splits, takes_unlabelled: bool) -> None:
        self.table, self.y, self.splits = table, y, splits
        self.takes_unlabelled = takes_unlabelled and isinstance(model, SemiSupervised)
        # This reads the classes and the categories from all rows.
        whole = make_problem(model, None, (table.inputs(model), np.maximum(y, 0)), stderr=False)
        validation.check_data(whole)
        self.model, self.x = whole.model, map_arrays(np.asarray, whole.rows.data[0])
        self.whole = examined(replaced(whole, rows=replaced(whole.rows, data=jax.device_put(whole.rows.data))))
        n_fits = len(splits.train) * len(splits.sizes)
        is_unpadded = is_sparse(self.x) and suits_numpy(self._skipping_hessian(whole))
        self.sparse_rows = in_scipy(self.x).tocsr() if is_unpadded else None
        in_turn = is_unpadded or (suits_numpy(self.whole) and n_fits <= MOST_SMALL_FITS)
        self.compiled = functools.partial(compiled, n_fits=n_fits)
        self.run: Any = controlled if in_turn else self.compiled
        self.whole = self._skipping_hessian(self.whole)

    def _skipping_hessian(self, problem: Problem) -> Problem:
        """The problem without a Hessian if it has a built-in closed form, which knows its own degenerate cases."""
        is_closed = not problem.plan.method.iterative and not has_user_code(self.model)
        return problem.replanned(hessian=False) if is_closed else problem

    def _training(self, part: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """(splits, n): which rows these splits are fitted to at this size, and their labels."""
        is_labelled = np.zeros((len(part), len(self.y)), bool)
        np.put_along_axis(is_labelled, self.splits.train[part, :size], True, axis=1)
        if not self.takes_unlabelled:
            return is_labelled, np.broadcast_to(np.maximum(self.y, 0), is_labelled.shape)
        return self.splits.pool[part], np.where(is_labelled, self.y, UNKNOWN)

    def _fit(self, part: np.ndarray, size: int, repeats: int) -> Fit:
        """The batch of fits to these splits at this size. `repeats` is how many such batches there will be."""
        is_used, labels = self._training(part, size)
        if self.sparse_rows is not None:
            sets = ((self.sparse_rows[used], known[used]) for used, known in zip(is_used, labels, strict=True))
            fits = [
                run_fit(self._skipping_hessian(make_problem(self.model, None, rows, stderr=False))) for rows in sets
            ]
            return jax.tree.map(lambda *leaves: np.stack(leaves), *fits)
        data, over = (self.x, labels), ("data[1]", "weights")
        if not is_sparse(self.x):
            order = self.splits.pooled(part) if self.takes_unlabelled else self.splits.train[part]
            is_used, labels = (np.take_along_axis(values, order, axis=1) for values in (is_used, labels))
            data, over = (self.x[order], labels), ("data",)  # type: ignore[assignment]
        weights = is_used.astype(self.whole.rows.dtype)
        batch = make_problem(self.model, None, data, over=over, weights=weights, stderr=False)
        return run_batch(self._skipping_hessian(batch), progress=False, repeats=repeats)

    def _predict(self, params: Tree, train: np.ndarray, hidden: np.ndarray | None) -> Predicted:
        fills, run = None, self.run
        if hidden is not None:
            hidden = self.table.hidden_inputs(self.model, hidden)
            if not encoding.is_generative(self.model):
                fills = self.table.filling_inputs(self.model, train).astype(self.whole.rows.dtype)
            elif not is_in_numpy(self.model._allowing_missing()):
                run = self.compiled
        return Predicted(np.asarray(run(_log_proba, self.whole, params, hidden, fills), float))

    def fits(self, tests: Mapping[str, Test]) -> Iterator[Fitted]:
        """The fits and their predictions, for as many splits at a time as memory allows and for each size."""
        splits, count, n_classes = self.splits, len(self.splits.train), self.y.max() + 1
        n_rows = splits.pool.sum(axis=1).max() if self.takes_unlabelled else splits.train.shape[1]
        cells = self.whole.layout.size + (len(self.y) if is_sparse(self.x) else n_rows * math.prod(self.x.shape[1:]))
        cells += len(self.y) * n_classes * (1 + len(tests))
        width = math.ceil(count / min(count, math.ceil(count * cells / _CELLS_AT_ONCE)))
        for start in range(0, count, width):
            # A last, short part repeats a split.
            n_distinct, part = min(width, count - start), np.minimum(start + np.arange(width), count - 1)
            for position, size in enumerate(splits.sizes):
                result = self._fit(part, size, len(splits.sizes) * math.ceil(count / width))
                params, train = result.params, splits.train[part, :size]
                plain = self._predict(params, train, None)
                predicted = {
                    name: plain if test.hidden is None else self._predict(params, train, test.hidden)
                    for name, test in tests.items()
                }
                trained = np.asarray(params.prior) if encoding.is_generative(self.model) else shares_of(self.y, train)
                status = [Status(code).name for code in np.asarray(result.status)[:n_distinct]]
                kept = jax.tree.map(lambda logs: logs[:n_distinct], predicted)
                yield Fitted(position, slice(start, start + n_distinct), status, trained[:n_distinct], kept)


def shares_of(y: np.ndarray, train: np.ndarray) -> np.ndarray:
    """(splits, K): the share of each class among each split's training rows."""
    return np.array([np.bincount(labels, minlength=y.max() + 1) for labels in y[train]]) / train.shape[1]


def majority_class(y: np.ndarray, splits: Splits, tests: Mapping[str, Test]) -> Iterator[Fitted]:
    """The baseline: it gives every row the training rows' shares of the classes."""
    width = max(1, _CELLS_AT_ONCE // (len(y) * (y.max() + 1) * 4))
    for part in (slice(start, start + width) for start in range(0, len(splits.train), width)):
        for position, size in enumerate(splits.sizes):
            shares = shares_of(y, splits.train[part, :size])
            with np.errstate(divide="ignore"):
                logs = np.broadcast_to(np.log(shares)[:, None], (len(shares), len(y), shares.shape[1]))
            yield Fitted(position, part, [""] * len(shares), shares, dict.fromkeys(tests, Predicted(logs)))
