"""Learning curves of several classifiers on the same splits."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from likelihax.comparison import contestants
from likelihax.comparison.contestants import FAILED, WARNED, Scored
from likelihax.comparison.curves import Comparison, Curve
from likelihax.comparison.metrics import ALWAYS, as_metrics
from likelihax.comparison.splits import Splits, make_splits
from likelihax.engine.status import FitWarning
from likelihax.frames import encoding
from likelihax.support.display.progress import progress_bar
from likelihax.support.inputs.alignment import aligned
from likelihax.support.inputs.arrays import is_frame
from likelihax.support.inputs.frames import Frame
from likelihax.support.warning import warn


def compare(
    X: Any,
    y: Any,
    models: Mapping[str, Any],
    *,
    train_sizes: Any = None,
    splits: Any = 100,
    seed: int = 0,
    progress: bool | str = "auto",
    metrics: Any = None,
) -> Comparison:
    """Held-out error and log loss, −mean log p(y | x), against the number of training rows.

    Every model gets the same splits. A split's training sets are nested, and it tests on the rows outside the largest.
    Every fit is scored, whatever its verdict.

    Args:
        X: An array, a sparse matrix, or a pandas or polars frame, which may have text and categorical columns.
        y: A label for each row, as numbers, booleans or text.
        models: Names for built-in classifiers, and for scikit-learn classifiers or pipelines.
        train_sizes: Numbers of rows, or fractions of all rows; by default ten, up to four fifths.
        splits: How many stratified splits to draw; or a scikit-learn splitter, or pairs of (train, test) positions.
        seed: For the splits.
        progress: As for `fit_batch`.
        metrics: More of them: "auc", "brier", a function, or a list or dict of these. A function gets a split's test
            labels as codes from 0 and their (n, K) probabilities, and returns a number, or one for each row.

    >>> x, y = [0, 1, 2, 3, 4, 20, 21, 22, 23, 24], ["no"] * 5 + ["yes"] * 5
    >>> curves = lhx.compare(x, y, {"LDA": lhx.GDA("tied")}, train_sizes=[4, 8], splits=3)
    >>> curves.to_frame().groupby("train_size").error.mean().tolist()
    [0.0, 0.0]
    """
    if not isinstance(models, Mapping) or not models or not all(isinstance(name, str) for name in models):
        raise ValueError('models must map names to classifiers, as in {"LDA": lhx.GDA("tied")}.')
    labels = encoding.read_labels(aligned(X, y, "y"), models.values())
    classes, codes = encoding.as_classes(None, labels, "y")
    n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
    if n_rows != len(codes):
        raise ValueError(f"X has {n_rows} rows but y has {len(codes)}. Give one label for each row of X.")
    drawn, metrics = make_splits(codes, train_sizes, splits, seed), as_metrics(metrics)
    columns = functools.cache(lambda: Frame(X).columns())

    def enter(name: str, model: Any) -> Iterator[Scored]:
        if encoding.is_classifier(model):
            if len(encoding.as_classes(model, labels, "y")[0]) < len(classes):
                raise ValueError("compare needs a label for every row. Leave out those that are -1.")
            if not is_frame(X):
                return contestants.built_in(model, X, codes, drawn, metrics)
            model = encoding.suited(model, {name: column.levels for name, column in columns().items()})
            return contestants.built_in(model, encoding.as_inputs(model, columns()), codes, drawn, metrics)
        if isinstance(model, type) or not hasattr(model, "fit") or not contestants.is_sklearn_classifier(model):
            raise ValueError(
                f"models[{name!r}] must be a classifier such as lhx.GDA(), or one of scikit-learn's; got {model!r}."
            )
        inputs = contestants.inputs_for(model, X, columns) if is_frame(X) else contestants.as_rows(X)
        return contestants.from_sklearn(model, inputs, codes, classes, drawn, metrics)

    entered = {name: enter(name, model) for name, model in models.items()}  # Each checks its input before any runs.
    with progress_bar(len(models) * len(drawn.sizes) * len(drawn.train), progress) as advance:
        curves = {name: _collect(name, scores, drawn, len(metrics), advance) for name, scores in entered.items()}
    baseline = _collect("", contestants.majority_class(codes, drawn, metrics), drawn, len(metrics), lambda _: None)
    better = dict.fromkeys(ALWAYS, -1) | {name: own.better for name, own in metrics.items()}
    return Comparison(classes, drawn, curves, baseline, better)


def _collect(
    name: str, scores: Iterator[Scored], splits: Splits, n_metrics: int, advance: Callable[[int], Any]
) -> Curve:
    shape = len(splits.sizes), len(splits.train)
    by_split, by_row = np.zeros((2 + n_metrics, *shape)), np.zeros((2 + n_metrics, shape[0], splits.test.shape[1]))
    status = np.empty(shape, object)
    complaints: dict[str, str] = {}
    for scored in scores:
        means = scored.by_split / splits.test[scored.splits].sum(axis=1)
        by_split[:, scored.size, scored.splits] = np.vstack([means, scored.measured[..., 0].T])
        by_row[:, scored.size] += np.vstack([scored.by_row, scored.measured[..., 1:].sum(axis=0)])
        status[scored.size, scored.splits] = scored.status
        complaints.setdefault(scored.status[0], scored.complaint)
        advance(len(scored.status))
    if np.all(status == FAILED):
        raise ValueError(f"{name} failed on every split, first with {complaints[FAILED]}")
    for kind, what in ((FAILED, "failed, and their test rows count as errors"), (WARNED, "issued warnings")):
        if count := np.sum(status == kind):
            warn(f"{count:,} of {status.size:,} fits of {name} {what}. The first: {complaints[kind]}", FitWarning)
    tested = splits.test.sum(axis=0)
    return Curve(by_split, by_row[..., tested > 0] / tested[tested > 0], status)
