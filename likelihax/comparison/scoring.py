"""From a model's predictions on many splits to its learning curves, under each test."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from likelihax.comparison.metrics import N_BINS, Metric, confidence_bins, measure
from likelihax.comparison.shifts import Test, adapted
from likelihax.comparison.splits import Splits
from likelihax.engine.status import FitWarning
from likelihax.support.warning import warn

# scikit-learn's `log_loss` has the same cap. Without one, a single overconfident row would decide a whole curve.
LARGEST_LOG_LOSS = -math.log(np.finfo(float).eps)
FAILED, WARNED, UNCHECKED = "FAILED", "WARNED", "UNCHECKED"


class Predicted(NamedTuple):
    """The predictions of several fits. They have room for all n rows, but only those of the test rows are read."""

    log_proba: np.ndarray | None  # (splits, n, K); NaN where a row has no posterior
    decisions: np.ndarray | None = None  # (splits, n), if they need not be the most probable classes; −1 for none


class Fitted(NamedTuple):
    """One model's fits to some of the splits at one size, with their predictions."""

    size: int  # its position among the sizes
    splits: slice
    status: list[str]
    trained: np.ndarray  # (splits, K): the prior that each fit's probabilities hold
    predicted: dict[str, Predicted]  # by test
    complaint: str = ""


class Curve(NamedTuple):
    """The learning curves of one model under one test. The first two metrics are the error and the log loss."""

    by_split: np.ndarray  # (metric, size, split): the mean over the split's test rows
    by_row: np.ndarray  # (metric, size, row): the mean over the splits that test the row; NaN for such as AUC
    status: np.ndarray  # (size, split)
    has_failed: np.ndarray  # (size, split): whether the fit could predict no test row
    bins: np.ndarray  # (size, 4, bins): as `confidence_bins` gives them, in the mean over the splits


def _losses(predicted: Predicted, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(2, splits, n): each row's error and log loss; and whether it has a decision."""
    logs, decisions = predicted
    if logs is None:
        assert decisions is not None
        return np.array([decisions != y, np.full(decisions.shape, np.nan)]), decisions >= 0
    log_true = logs[:, np.arange(len(y)), y]
    decisions = np.where(np.isnan(log_true), -1, np.argmax(logs, axis=2) if decisions is None else decisions)
    return np.array([decisions != y, np.fmin(-log_true, LARGEST_LOG_LOSS)]), decisions >= 0


def collect(
    name: str,
    fits: Iterator[Fitted],
    y: np.ndarray,
    splits: Splits,
    tests: Mapping[str, Test],
    metrics: Mapping[str, Metric],
    advance: Callable[[int], Any],
) -> dict[str, Curve]:
    """One model's curves, by test."""
    shape, count = (len(splits.sizes), len(splits.train)), 2 + len(metrics)
    status, complaints = np.empty(shape, object), dict[str, str]()
    curves = {
        test: Curve(
            np.zeros((count, *shape)),
            np.zeros((count, shape[0], len(y))),
            status,
            np.zeros(shape, bool),
            np.zeros((shape[0], 4, N_BINS)),
        )
        for test in tests
    }
    for fitted in fits:
        for test, curve in curves.items():
            _score(curve, fitted, fitted.predicted[test], tests[test], y, splits, metrics)
        status[fitted.size, fitted.splits] = fitted.status
        complaints.setdefault(fitted.status[0], fitted.complaint)
        advance(len(fitted.status))
    if np.all(status == FAILED):
        raise ValueError(f"{name} failed on every split, first with {complaints[FAILED]}")
    for kind, what in ((FAILED, "failed, and their test rows count as errors"), (WARNED, "issued warnings")):
        if n_fits := np.sum(status == kind):
            warn(f"{n_fits:,} of {status.size:,} fits of {name} {what}. The first: {complaints[kind]}", FitWarning)
    tested = splits.test.sum(axis=0)
    return {
        test: curve._replace(by_row=curve.by_row[..., tested > 0] / tested[tested > 0])
        for test, curve in curves.items()
    }


def _score(
    curve: Curve,
    fitted: Fitted,
    predicted: Predicted,
    test: Test,
    y: np.ndarray,
    splits: Splits,
    metrics: Mapping[str, Metric],
) -> None:
    """Add these fits to the curve's sums."""
    tested, size = splits.test[fitted.splits], fitted.size
    weights = test.weights(y, tested)
    if test.adapt and predicted.log_proba is not None:
        predicted = Predicted(adapted(predicted.log_proba, fitted.trained, weights, curve.status.size // len(tested)))
    losses, decides = _losses(predicted, y)
    losses = np.where(tested, losses * weights, 0)
    curve.by_split[:2, size, fitted.splits] = losses.sum(axis=2) / tested.sum(axis=1)
    curve.by_row[:2, size] += losses.sum(axis=1)
    curve.has_failed[size, fitted.splits] = ~np.any(decides & tested, axis=1)
    if predicted.log_proba is None:
        curve.by_split[2:, size, fitted.splits], curve.by_row[2:, size], curve.bins[size] = np.nan, np.nan, np.nan
        return
    proba = np.exp(predicted.log_proba)
    counted = tested & decides
    bins = confidence_bins(np.broadcast_to(y, counted.shape)[counted], proba[counted], weights[counted])
    curve.bins[size] += bins / len(splits.train)
    for number, split in enumerate(range(len(splits.train))[fitted.splits] if metrics else ()):
        rows = tested[number]
        values, by_row = measure(metrics, y[rows], proba[number, rows], weights[number, rows])
        curve.by_split[2:, size, split] = values
        curve.by_row[2:, size, rows] += by_row
