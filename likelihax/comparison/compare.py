"""Learning curves of several classifiers on the same splits."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from likelihax.comparison import from_sklearn
from likelihax.comparison.contestants import BuiltIn, majority_class
from likelihax.comparison.curves import Comparison
from likelihax.comparison.from_formula import FromFormula
from likelihax.comparison.from_sklearn import FromSklearn
from likelihax.comparison.imputation import Table
from likelihax.comparison.in_turn import InTurn
from likelihax.comparison.metrics import ALWAYS, as_metrics
from likelihax.comparison.scoring import collect
from likelihax.comparison.shifts import Shift, as_tests
from likelihax.comparison.splits import make_splits
from likelihax.frames import encoding
from likelihax.models.generative.semi_supervised import SemiSupervised
from likelihax.support.display.progress import progress_bar
from likelihax.support.inputs.alignment import aligned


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
    tests: Mapping[str, Shift] | None = None,
    unlabelled: bool = False,
) -> Comparison:
    """Held-out error and log loss, −mean log p(y | x), against the number of training rows.

    Every model gets the same splits. A split's training sets are nested, and it tests on the rows outside the largest.
    Every fit is scored, whatever its verdict.

    Args:
        X: An array, a sparse matrix, or a pandas or polars frame, which may have text and categorical columns.
        y: A label for each row, as numbers, booleans or text.
        models: Names for built-in classifiers, for scikit-learn classifiers or pipelines, and for pairs such as
            `(lhx.Logistic(), "y ~ s(x)")`, whose response is y whatever the formula calls it.
        train_sizes: Numbers of rows, or fractions of all rows; by default ten, up to four fifths.
        splits: How many stratified splits to draw; or a scikit-learn splitter, or pairs of (train, test) positions.
        seed: For the splits.
        progress: As for `fit_batch`.
        metrics: More of them: "auc", "brier", "ece", a function, or a list or dict of these. A function gets a split's
            test labels as codes from 0 and their (n, K) probabilities, and returns a number, or one for each row.
        tests: Names for `Shift`s. Each fit is scored under all of them, and on the unchanged rows, called "plain".
        unlabelled: Whether a `semi_supervised` model also gets the training rows beyond each size, without their
            labels. Only then is a row whose label is −1, or missing, an unlabelled one.

    >>> x, y = [0, 1, 2, 3, 4, 20, 21, 22, 23, 24], ["no"] * 5 + ["yes"] * 5
    >>> curves = lhx.compare(x, y, {"LDA": lhx.GDA("tied")}, train_sizes=[4, 8], splits=3)
    >>> curves.to_frame().groupby("train_size").error.mean().tolist()
    [0.0, 0.0]
    """
    if not isinstance(models, Mapping) or not models or not all(isinstance(name, str) for name in models):
        raise ValueError('models must map names to classifiers, as in {"LDA": lhx.GDA("tied")}.')
    labels = encoding.read_labels(aligned(X, y, "y"), models.values())
    classes, codes = encoding.as_classes(None, labels, "y", partly_known=bool(unlabelled))
    n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
    if n_rows != len(codes):
        raise ValueError(f"X has {n_rows} rows but y has {len(codes)}. Give one label for each row of X.")
    drawn, metrics, table = make_splits(codes, train_sizes, splits, seed), as_metrics(metrics), Table(X)
    all_tests = as_tests(tests, classes, X, seed)
    semi_supervised = [name for name, model in models.items() if isinstance(model, SemiSupervised)]
    if unlabelled and semi_supervised and drawn.pool.sum(axis=1).max() == drawn.sizes[0]:
        raise ValueError(
            f"unlabelled=True gives {semi_supervised[0]} the training rows beyond each size, and there are none beyond "
            f"{drawn.sizes[0]:,}. Add a larger size to train_sizes, or rows whose label is -1."
        )

    def contestant_for(name: str, model: Any) -> BuiltIn | InTurn:
        if isinstance(model, tuple | list):
            return FromFormula(name, model, table, codes, drawn)
        if encoding.is_classifier(model):
            if len(encoding.as_classes(model, labels, "y", partly_known=bool(unlabelled) or None)[0]) < len(classes):
                raise ValueError("Some labels are -1. Pass unlabelled=True to take those rows as unlabelled ones.")
            return BuiltIn(table.suited(model), table, codes, drawn, bool(unlabelled))
        if not from_sklearn.is_classifier(model):
            raise ValueError(
                f"models[{name!r}] must be a classifier such as lhx.GDA(), or one of scikit-learn's; got {model!r}."
            )
        return FromSklearn(model, table, codes, classes, drawn)

    # Each checks its input before any runs.
    contestants = {name: contestant_for(name, model) for name, model in models.items()}
    score = functools.partial(collect, y=codes, splits=drawn, tests=all_tests, metrics=metrics)
    with progress_bar(len(models) * len(drawn.sizes) * len(drawn.train), progress) as advance:
        curves = {
            name: score(name, contestant.fits(all_tests), advance=advance) for name, contestant in contestants.items()
        }
    # The baseline gives every row the same probabilities, from which no shares can be estimated.
    unadapted = {name: test._replace(adapt=False) for name, test in all_tests.items()}
    baseline = score("", majority_class(codes, drawn, all_tests), tests=unadapted, advance=lambda _: None)
    better = dict.fromkeys(ALWAYS, -1) | {name: metric.better for name, metric in metrics.items()}
    notes = [
        f"{name} got no unlabelled rows. Pass unlabelled=True for those." for name in semi_supervised if not unlabelled
    ]
    if unlabelled and (count := np.sum(codes < 0)):
        notes.append(
            f"{count:,} rows have no label. They are never tested, and only a semi-supervised model gets them."
        )
    return Comparison(classes, drawn, curves, baseline, better, tuple(notes))
