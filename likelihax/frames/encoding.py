"""A user's table and labels in the form that a given model takes, and its decisions back in the user's labels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from likelihax.densities.base import Density
from likelihax.densities.binomial import Bernoulli
from likelihax.densities.categorical import Categorical
from likelihax.densities.columns import Columns
from likelihax.engine.hooks import has, is_in_numpy
from likelihax.models.generative.base import Generative
from likelihax.models.generative.semi_supervised import UNKNOWN, SemiSupervised
from likelihax.models.generative.wrapper import Wrapper
from likelihax.models.regression.core import RegressionCore
from likelihax.models.regression.glm import GLM
from likelihax.models.regression.logistic import Logistic
from likelihax.models.regression.ordinal import Ordinal
from likelihax.models.survival.cox import Cox
from likelihax.support.inputs.arrays import Named
from likelihax.support.inputs.frames import (
    Column,
    Levels,
    categorise,
    codes_among,
    recoded,
    require_finite,
    warn_of_spellings,
)
from likelihax.support.inputs.labels import as_labels, with_categories
from likelihax.support.trees import Tree, replaced
from likelihax.support.warning import shown

MOST_CELLS = 2**28


def _unwrapped(model: Any) -> Any:
    return model.model if isinstance(model, Wrapper) else model


def _chosen_density(model: Any) -> Density | None:
    """The density that the user gave, if any. GDA has none in this sense: its own follows from its covariance."""
    return model if isinstance(model, Density) else getattr(_unwrapped(model), "__dict__", {}).get("density")


def takes_codes(model: Any) -> bool:
    """Whether categories reach the model as codes, and not as dummies."""
    return _chosen_density(model) is not None


def takes_missing(model: Any) -> bool:
    return bool(getattr(_unwrapped(model), "missing", False) or getattr(_chosen_density(model), "missing", False))


def takes_fractions(model: Any) -> bool:
    """Whether the model allows values that are not whole in every column that is not categorical."""
    density = _chosen_density(model)
    parts = density.parts if isinstance(density, Columns) else [] if density is None else [density]
    return all(isinstance(part, Categorical) or part.values().contains(np.float64(0.5)) for part in parts)


def takes_sparse(model: Any) -> bool:
    density = getattr(_unwrapped(model), "density", None)
    return has(model, "intercepts") if density is None else density.takes_sparse


def require_room(n_rows: int, n_columns: int, culprit: str) -> None:
    """Raise if a dense table of this shape would be too large, and name the `culprit`."""
    if n_rows * n_columns > MOST_CELLS:
        raise ValueError(
            f"{culprit} would make a table of {n_rows:,} rows by {n_columns:,} columns, and the limit is "
            f"{MOST_CELLS:,} cells. Leave out any identifier, or merge the rare categories."
        )


def as_codes(columns: Mapping[str, Column]) -> Named:
    """The columns side by side, with each category as its code."""
    return Named(np.column_stack([column.values for column in columns.values()]), tuple(columns))


def as_dummies(columns: Mapping[str, Column], intercept: bool = True) -> Named:
    """The columns side by side, with each categorical one as dummies against its first level.

    Without an intercept, the first categorical column has a dummy for every level.
    """
    blocks, names = [], []
    for name, (values, levels) in columns.items():
        if levels is None:
            blocks.append(values)
            names.append(name)
            continue
        require_room(len(values), len(names) + len(levels), f"The dummies of column {name!r}")
        suffixes, dummies = Column(values, levels).dummies(reduced=bool(intercept))
        blocks.append(dummies)
        names += [name + suffix for suffix in suffixes]
        intercept = True
    return Named(np.column_stack(blocks), tuple(names))


def as_inputs(model: Any, columns: Mapping[str, Column]) -> Named:
    """The model's X, with its values checked. Categories reach a density as codes, and other models as dummies."""
    if not columns:
        raise ValueError("X has no columns. Pass at least one.")
    remedy = "Drop or fill those rows, make the gaps a category, or use only generative models, each with missing=True."
    require_finite(columns, None if takes_missing(model) else remedy)
    return as_codes(columns) if takes_codes(model) else as_dummies(columns, getattr(model, "intercept", True))


def suited(model: Any, schema: Mapping[str, Levels]) -> Any:
    """The model with a categorical density on each categorical column, and its own on the others."""
    if isinstance(model, Wrapper):
        return replaced(model, model=suited(model.model, schema))
    if (density := _chosen_density(model)) is None:
        return model
    if density is model:
        penalty = getattr(model, "penalty", None)
        return replaced(_suited_density(replaced(density, penalty=None), schema), penalty=penalty)
    return replaced(model, density=_suited_density(density, schema))


def _suited_density(density: Density, schema: Mapping[str, Levels]) -> Density:
    """The density for the numeric columns, beside a `Categorical` for the others."""
    names, levels = list(schema), list(schema.values())
    coded = [position for position, categories in enumerate(levels) if categories is not None]
    if isinstance(density, Columns):
        return _by_position(density, names, levels)
    if not coded or isinstance(density, Categorical):
        return density
    categorical = Categorical(missing=density.missing)
    numeric = [position for position, categories in enumerate(levels) if categories is None]
    return Columns([(numeric, density), (coded, categorical)], missing=density.missing) if numeric else categorical


def _by_position(density: Columns, names: list[str], levels: list[Levels]) -> Columns:
    """`Columns` with positions in place of names. A categorical column must have a density for categories."""
    if density.names is not None:
        if unmatched := sorted(set(density.names) ^ set(names)):
            raise ValueError(f"Column {unmatched[0]!r} is in only one of the data and Columns. Give each a density.")
        positions = tuple(
            tuple(names.index(density.names[j]) for j in positions_of_part) for positions_of_part in density.positions
        )
        density = replaced(density, names=None, positions=positions)
    for part, positions_of_part in zip(density.parts, density.positions, strict=True):
        for name, categories in ((names[j], levels[j]) for j in positions_of_part if j < len(names)):
            if categories and not isinstance(part, Categorical | Bernoulli):
                raise ValueError(
                    f"Column {name!r} holds categories, but Columns gives it {type(part).__name__}. Use Categorical."
                )
    return density


def is_regression(model: Any) -> bool:
    """Whether it has a predictor for each parameter of `model._family`, with the links `model._links`."""
    return isinstance(model, RegressionCore | Cox) and not isinstance(model, Ordinal)


def takes_wide_factor(model: Any) -> bool:
    """Whether the model can take a factor of many levels as codes, without its dummies."""
    return is_regression(model) and isinstance(model, RegressionCore) and is_in_numpy(model)


def is_generative(model: Any) -> bool:
    """Whether it was fitted as a model of X too, and its `prior` is the classes' shares. A blend's is not."""
    return isinstance(model, Generative | SemiSupervised)


def is_binomial(model: Any) -> bool:
    return isinstance(model, GLM) and model.family == "binomial"


def is_binary(model: Any) -> bool:
    return isinstance(model, Logistic) or is_binomial(model)


def is_classifier(model: Any) -> bool:
    return not isinstance(model, type) and callable(model) and (has(model, "predict_log_proba") or is_binomial(model))


def in_order(labels: Column, name: str, is_categorical: bool, is_ordered: bool) -> Column:
    """The labels of an ordinal response, with their levels from the lowest up.

    Text that is merely in alphabetical order is sorted as numbers, or else refused, unless its type means that order.
    """
    levels = labels.levels or ()
    if is_ordered or not all(isinstance(level, str) for level in levels) or list(levels) != sorted(levels):
        return labels
    if is_categorical and len({level[:-1] for level in levels}) == 1:  # They are counted off, as in A, B, C.
        return labels
    try:
        ordered = tuple(sorted(levels, key=lambda level: float(level.replace("−", "-"))))
    except ValueError:
        if len(levels) <= 2:  # Their order is only the sign of the coefficients, as for any two classes.
            return labels
        raise ValueError(
            f"{name} holds the text {shown(levels)}, and the alphabet is no order for Ordinal. List its levels from "
            f"the lowest up, as in pd.Categorical(frame[{name!r}], [...], ordered=True) or polars' Enum([...])."
        ) from None
    return Column(codes_among(labels, ordered, name), ordered) if levels else labels


def read_labels(y: Any, models: Iterable[Any] = ()) -> Column:
    """y as a column of codes, whose levels are sorted; or if one of the models is ordinal, are in their own order."""
    y, is_ordinal = with_categories(y), any(isinstance(model, Ordinal) for model in models)
    kind: Any = getattr(y, "dtype", None)
    declared = list(kind.categories) if is_ordinal and type(kind).__name__ in ("CategoricalDtype", "Enum") else ()
    cells = as_labels(y)
    if len(cells.shape) != 1:
        raise ValueError(f"y must have shape (n,), with one label for each row, but has shape {cells.shape}.")
    labels = categorise(cells.tolist(), "y", declared)
    warn_of_spellings("y", labels.levels)
    if not is_ordinal:
        return labels
    return in_order(labels, "y", bool(declared), bool(declared) and getattr(kind, "ordered", True))


def as_classes(
    model: Any, labels: Column, name: str, partly_known: bool | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and each row's code. If they are `partly_known`, as for a semi-supervised model, that may be −1."""
    if labels.levels is None:
        labels = categorise(labels.values.tolist(), name)
    assert labels.levels is not None
    partly_known = isinstance(model, SemiSupervised) if partly_known is None else partly_known
    classes = [level for level in labels.levels if not (partly_known and level == UNKNOWN)]
    if numbers := [level for level in classes if isinstance(level, float)]:
        if fractional := [number for number in numbers if not number.is_integer()]:
            raise ValueError(f"{name} holds continuous values such as {fractional[0]}, but a classifier needs labels.")
        classes = list(map(int, classes))
    expected = 2 if is_binary(model) else getattr(model, "n_classes", None)
    if len(classes) < 2:
        raise ValueError(f"{name} has {len(classes)} class, and a classifier needs at least two. Add rows of another.")
    if expected not in (None, len(classes)):
        remedy = "Change n_classes"
        if is_binary(model):
            counts = 'For counts of successes, give fit_frame trials="column". ' * is_binomial(model)
            remedy = f"Only binary classification is supported. {counts}Use lhx.Softmax()"
        raise ValueError(
            f"{name} has {len(classes):,} classes ({shown(classes)}), but this model takes {expected}. "
            f"{remedy}, or correct the labels."
        )
    codes = {level: code for code, level in enumerate(classes)}
    values = recoded(labels, (codes.get(level, np.nan) for level in labels.levels))
    require_finite({name: Column(values, None)}, None if partly_known else "Drop those rows.")
    return np.array(classes), np.nan_to_num(values, nan=UNKNOWN).astype(int)


def class_log_proba(model: Any, params: Tree, X: Any, *offset: Any) -> Array:
    """(n, K): the log-probability of each class, from a classifier or a binomial GLM."""
    return model._log_proba(params, X, *offset) if is_binomial(model) else model.predict_log_proba(params, X, *offset)


def to_labels(codes: Any, classes: Sequence[Any] | np.ndarray) -> np.ndarray:
    """The label for each code. The code −1 is an error: it has no label, and indexing would give it the last."""
    if (undefined := np.flatnonzero(np.asarray(codes) < 0)).size:
        raise ValueError(
            f"{undefined.size:,} rows, first at row {undefined[0]}, have no defined posterior and so no label. "
            "Give the model smoothing or shrinkage, or call predict_proba, which is NaN there."
        )
    return np.asarray(classes)[np.asarray(codes)]
