"""Measures of held-out probabilities, beside the error and the log loss."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from likelihax.support.inputs.settings import one_of

ALWAYS = ("error", "log_loss")
_TAKEN = ("model", "train_size", "split", "status", *ALWAYS)


class Metric(NamedTuple):
    function: Callable[[np.ndarray, np.ndarray], Any]  # of the codes and (n, K) probabilities: a number, or one a row
    better: int  # the sign of a difference that is good; 0 if that is not known


def _auc(y: np.ndarray, proba: np.ndarray) -> float:
    """The mean over the classes, each against the rest. A tie counts half."""
    areas = []
    for code in range(proba.shape[1] == 2, proba.shape[1]):
        own, rest = proba[y == code, code], np.sort(proba[y != code, code])
        if len(own) and len(rest):
            areas.append(np.mean([np.searchsorted(rest, own, side) for side in ("left", "right")]) / len(rest))  # type: ignore[call-overload]
    return float(np.mean(areas)) if areas else np.nan


def _brier(y: np.ndarray, proba: np.ndarray) -> np.ndarray:
    """Σₖ (pₖ − [y = k])². For two classes it is halved, so that it is (p − y)²."""
    return np.sum((proba - np.eye(proba.shape[1])[y]) ** 2, axis=1) / (1 + (proba.shape[1] == 2))


_NAMED = {"auc": Metric(_auc, 1), "brier": Metric(_brier, -1)}


def as_metrics(given: Any) -> dict[str, Metric]:
    several = [] if given is None else given if isinstance(given, list | tuple) else [given]
    pairs = given.items() if isinstance(given, Mapping) else [(getattr(own, "__name__", own), own) for own in several]
    metrics: dict[str, Metric] = {}
    for name, own in pairs:
        if isinstance(own, str) and own == name and own in ALWAYS:
            continue
        metric = Metric(own, 0) if callable(own) else _NAMED[one_of("A metric", str(own).lower(), _NAMED)]
        name = "metric" if name == "<lambda>" or not isinstance(name, str) else name
        if name in (*_TAKEN, *metrics):
            raise ValueError(f"The name {name!r} is taken. Name the metrics in a dict, as in {{'recall': function}}.")
        metrics[name] = metric
    return metrics


def measure(metrics: Mapping[str, Metric], y: np.ndarray, proba: Any, tested: np.ndarray) -> np.ndarray:
    """(metrics, 1 + n): each one's value on the tested rows, and then each row's own; NaN where there is none.

    `proba` is of the tested rows, or None. A row that has no posterior counts as having equal probabilities.
    """
    found = np.zeros((len(metrics), 1 + len(y)))
    if proba is None:
        return found + np.nan
    proba = np.where(np.isnan(proba).any(axis=1, keepdims=True), 1 / proba.shape[1], proba)
    for row, (name, metric) in zip(found, metrics.items(), strict=True):
        try:
            values = np.asarray(metric.function(y[tested], proba.copy()), float)
            row[1:][tested] = values if values.ndim else np.nan
        except (TypeError, ValueError, IndexError) as error:
            raise RuntimeError(
                f"The metric {name!r} failed: {error}. It gets the classes as codes from 0, and (n, K) probabilities, "
                "and returns a number or one for each row. For a score of one class, use proba[:, 1]."
            ) from error
        row[0] = np.mean(values)
    return found
