"""Pictures of a fitted classifier."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from likelihax.frames import encoding
from likelihax.models.classifier import decide, labels_below
from likelihax.models.generative.wrapper import generative_part
from likelihax.support.display import plots
from likelihax.support.inputs.arrays import as_array, column_names, with_columns
from likelihax.support.inputs.by_name import as_fitted
from likelihax.support.trees import Tree

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 400  # along each axis of a grid


def _read(X: Any, n_columns: int, caller: str) -> tuple[np.ndarray, Sequence[str]]:
    """X as an (n, n_columns) array, and the names for the plot's axes."""
    x = with_columns(np.asarray(as_array(X, "X"), float))
    if x.shape[1:] != (n_columns,) or not np.isfinite(x).any(axis=0).all():
        raise ValueError(f"{caller} needs X of shape (n, {n_columns}), and a model fitted on that; got {x.shape}.")
    default = [str(getattr(X, "name", None) or "x")] if n_columns == 1 else ["x[0]", "x[1]"]
    return x, column_names(X) or default


def _span(values: np.ndarray) -> np.ndarray:
    """A grid over the range of the finite values, with a margin."""
    low, high = np.min(values[np.isfinite(values)]), np.max(values[np.isfinite(values)])
    margin = (high - low) / 20 or 0.5
    return np.linspace(low - margin, high + margin, _POINTS)


def _class_names(classes: Sequence[Any] | None, n_classes: int) -> list[str]:
    if classes is not None and len(classes) != n_classes:
        raise ValueError(f"classes has {len(classes)} names, but the model has {n_classes} classes. Give one each.")
    return [f"class {code}" for code in range(n_classes)] if classes is None else list(map(str, classes))


def plot_regions(
    model: Any,
    params: Tree,
    X: Any,
    y: Any = None,
    *,
    loss: Any = None,
    classes: Sequence[Any] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the decision regions of a classifier of two columns, argminᶜ Σₖ p(k | x)·loss[k, c], under the rows X.

    Args:
        model: A classifier, such as `lhx.GDA()`.
        params: Its fitted parameters.
        X: The (n, 2) rows to draw, which also set the range of the plot.
        y: Their classes as codes from 0, to colour them.
        loss: A (K, K) matrix with the cost of predicting class c when the truth is k. None picks the likeliest class.
        classes: A name for each class, for the legend.
        ax: The Matplotlib axes to draw on and return; by default new ones.

    >>> X, y = [[0, 0], [1, 2], [2, 1], [4, 4], [5, 3], [6, 6]], [0, 0, 0, 1, 1, 1]
    >>> model = lhx.GDA("tied")
    >>> lhx.plot_regions(model, lhx.fit(model, None, (X, y)).params, X, y).get_xlabel()
    'x[0]'
    """
    if not encoding.is_classifier(model):
        raise ValueError(f"plot_regions takes a classifier such as lhx.GDA(); got {model!r}.")
    x, names = _read(as_fitted(params, X), 2, "plot_regions")
    model, axes = encoding.suited(model, dict.fromkeys(names)), [_span(column) for column in x.T]
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    # Under jit, a point outside a density's support is NaN instead of an error.
    log_proba = jax.jit(lambda grid: encoding.class_log_proba(model, params, grid))(grid)
    if np.isnan(log_proba).all():
        raise ValueError("The posterior is undefined all over the plane. It takes real-valued columns and a sound fit.")
    if y is not None:
        y = np.asarray(as_array(y, "y"))
        if y.shape != x.shape[:1]:
            raise ValueError(f"y has shape {y.shape}, but X has {len(x)} rows. Give one label each.")
        labels_below(log_proba.shape[1]).require(y * 1, "y")
    decisions = np.asarray(decide(log_proba, loss)).reshape(_POINTS, _POINTS)
    return plots.regions(axes, decisions, (x, y), names, _class_names(classes, log_proba.shape[1]), ax)


def plot_densities(
    model: Any, params: Tree, X: Any, *, classes: Sequence[Any] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Plot each class's joint density, prior[k]·p(x | k), under its posterior p(k | x), along one column.

    Args:
        model: A generative classifier, such as `lhx.GDA()`.
        params: Its fitted parameters.
        X: The column, which sets the range of the plot.
        classes: A name for each class, for the legend.
        ax: The Matplotlib axes to draw on and return; by default new ones.

    >>> x, model = [0, 2, 4, 6], lhx.GDA()
    >>> lhx.plot_densities(model, lhx.fit(model, None, (x, [0, 0, 1, 1])).params, x).get_ylabel()
    'posterior probability'
    """
    x, names = _read(as_fitted(params, X), 1, "plot_densities")
    model = encoding.suited(generative_part(model, "plot_densities"), dict.fromkeys(names))
    model._checked(params, x)
    grid = _span(x)
    discrete = bool(np.isnan(model._scores(params, np.array([[0.5]]))).all())
    grid = np.unique(np.round(grid)) if discrete else grid
    scores = np.asarray(model._scores(params, grid[:, None]))
    inside = ~np.isnan(scores).any(axis=1)
    if not inside.any():
        raise ValueError("These parameters give no density to draw. Check the fit's status.")
    joint, posterior = np.exp(scores[inside]), np.asarray(jax.nn.softmax(scores[inside]))
    labels = _class_names(classes, scores.shape[1])
    return plots.densities(grid[inside], joint, posterior, names[0], labels, discrete, ax)
