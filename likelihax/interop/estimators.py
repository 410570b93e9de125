"""The built-in models as scikit-learn estimators."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from likelihax.densities.censoring import Censored
from likelihax.densities.columns import Columns
from likelihax.densities.families import as_family
from likelihax.engine.hooks import has
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.fit import run_fit, warn_unless_converged
from likelihax.engine.setup import validation
from likelihax.engine.setup.arguments import make_problem
from likelihax.frames import encoding
from likelihax.frames.naming import with_class_names
from likelihax.models.classifier import as_prior, decide, reweighted
from likelihax.models.regression.glm import GLM
from likelihax.models.regression.regression import Regression
from likelihax.support.inputs.alignment import aligned
from likelihax.support.inputs.arrays import Named, as_array, is_frame, rows_of
from likelihax.support.inputs.frames import Frame, Levels

_LEAST_PADDING_STEP = 256  # Dense rows are padded to a multiple of at least this.


def _settings(node: Any, prefix: str) -> dict[str, Any]:
    """The arguments of a model, and of its density and penalty, under scikit-learn's names for nested ones."""
    if not dataclasses.is_dataclass(node) or isinstance(node, type | Columns):
        return {}
    direct = {f"{prefix}__{field.name}": getattr(node, field.name) for field in dataclasses.fields(node) if field.init}
    return direct | {key: value for name, child in direct.items() for key, value in _settings(child, name).items()}


def _with_setting(node: Any, path: list[str], value: Any) -> Any:
    """A copy of the model, with this value in the nested field that the path names."""
    if not path:
        return value
    return dataclasses.replace(node, **{path[0]: _with_setting(getattr(node, path[0]), path[1:], value)})


def _weights(given: Any, n_rows: int) -> np.ndarray:
    """`sample_weight` as a checked array with an entry for each row."""
    if given is None or np.isscalar(given):
        given = np.full(n_rows, 1 if given is None else given)
    weights = check_array(
        given, dtype=np.float64, ensure_2d=False, ensure_non_negative=True, input_name="sample_weight"
    )
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but there are {n_rows} rows. Give one weight each.")
    if not weights.any():
        raise ValueError("Every sample weight is zero. Give some rows weight.")
    return weights


def _distinct_rows(X: Any, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the distinct rows that have weight, ordered by their values alone; and their summed weights."""
    if scipy.sparse.issparse(X):
        cells = [X.indices[a:b].tobytes() + X.data[a:b].tobytes() for a, b in zip(X.indptr, X.indptr[1:], strict=False)]
    else:
        cells = [row.tobytes() for row in np.asarray(X)]
    counted = np.flatnonzero(weights)
    keys = np.array([cells[row] + np.array(jax.tree.leaves(y[row])).tobytes() for row in counted], object)
    _, firsts, owners = np.unique(keys, return_index=True, return_inverse=True)
    return counted[firsts], np.bincount(owners, weights[counted])


def _fit_rows(model: Any, X: Any, y: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> Fit:
    """The fit to these rows. Dense ones are padded to one of a few lengths, so that folds share a compiled program."""
    step = max(_LEAST_PADDING_STEP, 2 ** (len(y).bit_length() - 4))
    extra = 0 if scipy.sparse.issparse(X) else step * -(-len(y) // step) - len(rows)
    rows, weights = np.pad(rows, (0, extra), "edge"), np.pad(weights, (0, extra))
    taken = rows_of(X, rows)
    problem = make_problem(model, None, (taken, y[rows]), weights=weights)
    validation.check_data(problem)
    return run_fit(problem)


class _Estimator(BaseEstimator):
    """What `Classifier` and `Regressor` share: scikit-learn's parameters and tags, the inputs, and the fit."""

    model: Any
    result_: Fit
    _schema: dict[str, Levels] | None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings, as scikit-learn asks. With `deep`, the model's are among them as `model__name`."""
        return super().get_params(deep) | (_settings(self.model, "model") if deep else {})

    def set_params(self, **params: Any) -> Self:
        """Change settings, the model's as `model__name`, and return the estimator."""
        super().set_params(**{key: value for key, value in params.items() if not key.startswith("model__")})
        for key in sorted((key for key in params if key.startswith("model__")), key=len):
            if key not in (known := _settings(self.model, "model")):
                raise ValueError(f"Invalid parameter {key!r}. This model has {', '.join(known) or 'none'}.")
            self.model = _with_setting(self.model, key.split("__")[1:], params[key])
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = encoding.takes_sparse(self.model)
        tags.input_tags.allow_nan = encoding.takes_missing(self.model)
        return tags

    def _inputs(self, X: Any, reset: bool) -> Any:
        """X as the model takes it. `reset` is true in training, when a frame's columns and levels are remembered."""
        if not reset:
            check_is_fitted(self)
        if (is_frame(X) or hasattr(X, "column_names")) and (reset or self._schema is not None):
            validate_data(self, X, reset=reset, skip_check_array=True)
            frame = Frame(X)
            columns = frame.columns() if reset else frame.like(self._schema or {})
            self._schema = {name: column.levels for name, column in columns.items()}
            return encoding.as_inputs(self.model, columns)
        if reset:
            self._schema = None
        elif any((self._schema or {}).values()):
            raise ValueError(
                "This estimator was fitted on a frame with categorical columns, so X must be such a frame."
            )
        finite = "allow-nan" if encoding.takes_missing(self.model) else True
        sparse = "csr" if encoding.takes_sparse(self.model) else False
        dtype = jax.dtypes.canonicalize_dtype(np.float64) if getattr(X, "dtype", None) == np.float32 else np.float64
        return validate_data(self, X, reset=reset, dtype=dtype, accept_sparse=sparse, ensure_all_finite=finite)

    def _training_set(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, np.ndarray]:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        y, sample_weight = aligned(X, y, "y"), aligned((X, y), sample_weight, "sample_weight")
        X = self._inputs(X, reset=True)
        y = y if hasattr(y, "to_list") or isinstance(y, Censored) else column_or_1d(y, warn=True)
        table = X.values if isinstance(X, Named) else X
        check_consistent_length(table, y)
        return X, y, _weights(sample_weight, len(y))

    def _fit(self, X: Any, y: Any, weights: np.ndarray) -> None:
        model = self.model if self._schema is None else encoding.suited(self.model, self._schema)
        result = _fit_rows(model, X, y, np.arange(len(y)), weights)
        if not np.asarray(result.converged) and result._labels.method != "closed_form":
            # With no one maximum, where the climb stops depends on rounding: on the order of the rows, and on how
            # repeats are given.
            result = _fit_rows(model, X, y, *_distinct_rows(X, y, weights))
        warn_unless_converged(result)
        self.model_, self.result_ = model, result


class Classifier(ClassifierMixin, _Estimator):
    """A scikit-learn classifier that predicts argminᶜ Σₖ p(k | x)·loss[k, c], with k and c in the order of `classes_`.

    After `fit`, `result_` is the `Fit`. A search can name the model's settings, as in `"model__shrinkage"` or
    `"model__penalty__strength"`.

    Args:
        model: A classifier such as `lhx.Softmax()` or `lhx.GDA()`.
        loss: A (K, K) matrix with the cost of predicting class c when the truth is k. None picks the likeliest class.

    >>> estimator = lhx.Classifier(lhx.GDA("tied")).fit([[0], [2], [4], [6]], ["low", "low", "high", "high"])
    >>> estimator.predict([[1], [7]]).tolist(), bool(estimator.result_.converged)
    (['low', 'high'], True)
    """

    _order: Any = slice(None)  # of the model's classes in `classes_`

    def __init__(self, model: Any, loss: Any = None) -> None:
        self.model = model
        self.loss = loss

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = not encoding.is_binary(self.model)
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model by maximum likelihood, and return the estimator. It warns if the fit does not converge.

        Args:
            X: An array, a frame, which may have categorical columns, or a sparse matrix if the model takes one.
            y: A label for each row.
            sample_weight: A weight of at least 0 for each row.
        """
        if not encoding.is_classifier(self.model):
            raise ValueError(f"Classifier takes a model such as lhx.Softmax() or lhx.GDA(); got {self.model!r}.")
        X, y, weights = self._training_set(X, y, sample_weight)
        labels, counted = encoding.read_labels(y, [self.model]), np.flatnonzero(weights)
        # A row of weight 0 stands in for a counted one, so that a class that only such rows have is no class.
        rows = np.where(weights == 0, counted[0], np.arange(len(weights)))
        classes, codes = encoding.as_classes(self.model, labels.take(rows), "y")
        self._fit(X, codes, weights)
        self.result_, self._order = with_class_names(self.result_, self.model_, classes), np.argsort(classes)
        self.classes_ = classes[self._order]  # scikit-learn's scores take them to be sorted, and an ordinal's are not.
        totals = np.bincount(codes[codes >= 0], weights[codes >= 0], len(classes))
        self.class_prior_ = totals[self._order] / totals.sum()
        return self

    def predict_log_proba(self, X: Any, prior: Any = None) -> np.ndarray:
        """(n, K): log p(k | x), in the order of `classes_`.

        Args:
            X: Rows like those of `fit`.
            prior: The classes' shares among these rows, if they differ from those in training: in the order of
                `classes_`, or a dict by label.
        """
        inputs = self._inputs(X, reset=False)
        logs = np.array(encoding.class_log_proba(self.model_, self.result_.params, inputs))[:, self._order]
        if prior is None:
            return logs
        is_generative = encoding.is_generative(self.model_)
        if not is_generative and not hasattr(self, "class_prior_"):
            raise ValueError("This estimator was saved without its classes' shares, which prior= needs. Fit it again.")
        trained = np.asarray(self.result_.params.prior)[self._order] if is_generative else self.class_prior_
        return np.array(reweighted(logs, as_prior(prior, logs.shape[1], "prior", self.classes_), trained))

    def predict_proba(self, X: Any, prior: Any = None) -> np.ndarray:
        """(n, K): p(k | x), in the order of `classes_`. `prior` is as for `predict_log_proba`."""
        return np.exp(self.predict_log_proba(X, prior))

    def predict(self, X: Any, prior: Any = None) -> np.ndarray:
        """The label with the least expected loss for each row. `prior` is as for `predict_log_proba`."""
        return encoding.to_labels(decide(self.predict_log_proba(X, prior), self.loss), self.classes_)  # type: ignore[arg-type]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy: the weighted share of the rows whose label is predicted."""
        return super().score(X, aligned(X, y, "y"), aligned((X, y), sample_weight, "sample_weight"))


class Regressor(RegressorMixin, _Estimator):
    """A scikit-learn regressor that predicts a model's mean, which for a GLM is link⁻¹(x·coef + intercept).

    After `fit`, `result_` is the `Fit`.

    Args:
        model: A regression such as `lhx.GLM("poisson")` or `lhx.Regression("weibull")`.

    >>> lhx.Regressor(lhx.GLM("poisson")).fit([[0], [1]], [2, 5]).predict([[2]]).tolist()
    [12.500]
    """

    def __init__(self, model: Any) -> None:
        self.model = model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = (
            isinstance(self.model, GLM | Regression) and as_family(self.model.family).ends[0] >= 0
        )
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model by maximum likelihood, and return the estimator. It warns if the fit does not converge.

        Args:
            X: An array, a frame, which may have categorical columns, or a sparse matrix if the model takes one.
            y: The response; for a `Regression` it may come from `lhx.censored` or `lhx.between`.
            sample_weight: A weight of at least 0 for each row.
        """
        if isinstance(self.model, type) or not has(self.model, "predict") or has(self.model, "predict_log_proba"):
            raise ValueError(f'Regressor takes a model such as lhx.GLM("gaussian"); got {self.model!r}.')
        X, y, weights = self._training_set(X, y, sample_weight)
        self._fit(X, y if isinstance(y, Censored) else as_array(y, "y").astype(float), weights)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The predicted mean of each row."""
        inputs = self._inputs(X, reset=False)
        return np.array(self.model_.predict(self.result_.params, inputs))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, R²."""
        return super().score(X, aligned(X, y, "y"), aligned((X, y), sample_weight, "sample_weight"))
