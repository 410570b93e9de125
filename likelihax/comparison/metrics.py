"""Measures of held-out probabilities, beside the error and the log loss."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from likelihax.support.inputs.settings import one_of

ALWAYS = ("error", "log_loss")  # the metrics that every comparison has, and that come first
_RESERVED_NAMES = ("model", "train_size", "split", "status", "test", *ALWAYS)
N_BINS = 10


class Metric(NamedTuple):
    function: Callable[..., Any]  # of the codes, (n, K) probabilities and the rows' weights: a number, or one a row
    better: int  # the sign of a difference that is good; 0 if that is not known


def _auc(y: np.ndarray, proba: np.ndarray, weights: np.ndarray) -> float:
    """The area under the ROC curve, in the mean over the classes, each against the others. A tie counts half."""
    areas = []
    for code in range(proba.shape[1] == 2, proba.shape[1]):
        ranks = np.unique(proba[:, code], return_inverse=True)[1]
        positives, negatives = (np.bincount(ranks, weights * side) for side in (y == code, y != code))
        if positives.any() and negatives.any():
            areas.append(positives @ (np.cumsum(negatives) - negatives / 2) / positives.sum() / negatives.sum())
    return float(np.mean(areas)) if areas else np.nan


def _brier(y: np.ndarray, proba: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Σₖ (pₖ − [y = k])². For two classes it is halved, so that it is (p − y)²."""
    return np.sum((proba - np.eye(proba.shape[1])[y]) ** 2, axis=1) / (1 + (proba.shape[1] == 2))


def confidence_bins(y: np.ndarray, proba: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(4, bins): by the top label's probability, the sums of w, of w times that, of w where it is right, and of w²."""
    top = np.argmax(proba, axis=1)
    confidence = proba[np.arange(len(y)), top]
    bins = np.clip(np.ceil(confidence * N_BINS - 1e-9).astype(int) - 1, 0, N_BINS - 1)
    return np.array([np.bincount(bins, weights * part, N_BINS) for part in (1, confidence, top == y, weights)])


def _ece(y: np.ndarray, proba: np.ndarray, weights: np.ndarray) -> float:
    """The expected calibration error: the mean over the rows of |accuracy − confidence| in their bin."""
    totals, confidence, right, _ = confidence_bins(y, proba, weights)
    return np.abs(right - confidence).sum() / totals.sum()


def _user_metric(name: str, function: Callable[..., Any], y: np.ndarray, proba: np.ndarray, weights: np.ndarray) -> Any:
    """A user's metric, which takes no weights. If it returns one number, its rows are repeated by their weights."""
    try:
        values = np.asarray(function(y, proba.copy()), float)
        if values.ndim or np.all(weights == 1):
            return np.broadcast_to(values, y.shape) if values.ndim else values
        # Rounding the running total of a class's weights keeps its share, which rounding each would not.
        order = np.argsort(y, kind="stable")
        rows = np.repeat(order, np.diff(np.round(np.cumsum(np.nan_to_num(weights[order]))), prepend=0).astype(int))
        return float(function(y[rows], proba[rows]))
    except (TypeError, ValueError, IndexError) as error:
        raise RuntimeError(
            f"The metric {name!r} failed: {error}. It gets the classes as codes from 0, and (n, K) probabilities, "
            "and returns a number or one for each row. For a score of one class, use proba[:, 1]."
        ) from error


_NAMED = {"auc": Metric(_auc, 1), "brier": Metric(_brier, -1), "ece": Metric(_ece, -1)}


def as_metrics(given: Any) -> dict[str, Metric]:
    """The extra metrics by name, from any form that `compare` takes."""
    several = [] if given is None else given if isinstance(given, list | tuple) else [given]
    pairs = (
        given.items()
        if isinstance(given, Mapping)
        else [(getattr(choice, "__name__", choice), choice) for choice in several]
    )
    metrics: dict[str, Metric] = {}
    for name, choice in pairs:
        if isinstance(choice, str) and choice == name and choice in ALWAYS:
            continue
        name = "metric" if name == "<lambda>" or not isinstance(name, str) else name
        of_user = Metric(functools.partial(_user_metric, name, choice), 0)
        metric = of_user if callable(choice) else _NAMED[one_of("A metric", str(choice).lower(), _NAMED)]
        if name in (*_RESERVED_NAMES, *metrics):
            raise ValueError(f"The name {name!r} is taken. Name the metrics in a dict, as in {{'recall': function}}.")
        metrics[name] = metric
    return metrics


def measure(
    metrics: Mapping[str, Metric], y: np.ndarray, proba: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each metric's value on one split's test rows; and (metrics, n), the rows' weighted terms of it, or NaN.

    A row that has no posterior counts as having equal probabilities.
    """
    proba = np.where(np.isnan(proba).any(axis=1, keepdims=True), 1 / proba.shape[1], proba)
    found = [np.asarray(metric.function(y, proba, weights)) for metric in metrics.values()]
    by_row = np.array([weights * (values if values.ndim else np.nan) for values in found])
    means = [rows.mean() if values.ndim else values for values, rows in zip(found, by_row, strict=True)]
    return np.array(means), by_row
