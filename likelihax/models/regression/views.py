"""What the regressions on a single matrix X share: `GLM`, and the classifiers `Logistic` and `Ordinal`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from likelihax.densities.censoring import Censored
from likelihax.densities.family import Response
from likelihax.engine.protocol import ColumnNames
from likelihax.models.classifier import ClassifierModel, decide, draw_labels, labels_below
from likelihax.models.linear import predictor
from likelihax.models.linear.predictor import Linear
from likelihax.models.regression.core import RegressionCore
from likelihax.models.regression.data import RegressionRows, read_inputs, read_response
from likelihax.models.supervised import aligned_array, numpy_if_few, require_one_per_row
from likelihax.support.execution.control import xp
from likelihax.support.inputs.arrays import as_floats, working_dtype
from likelihax.support.inputs.by_name import reads_rows
from likelihax.support.inputs.sparse import entrywise
from likelihax.support.inputs.values import FINITE, Allowed
from likelihax.support.trees import Tree, is_traced


class OneMatrix(RegressionCore, Linear):
    """A regression in which only the first predictor has columns. Its parameters start with their `coef`."""

    def convert(self, data: Any) -> tuple[Tree, ColumnNames]:
        """The user's data as arrays, and the names of the columns."""
        name = type(self).__name__
        if not isinstance(data, tuple | list) or len(data) not in (2, 3):
            raise ValueError(
                f"{name} takes its data as the pair (X, y), as in lhx.fit(model, None, (X, y)), or as (X, y, offset)."
            )
        X, y, *given_offsets = data
        if isinstance(y, Censored):
            raise ValueError(f'A censored response needs lhx.Regression, as in lhx.Regression("weibull"), not {name}.')
        matrix, columns = self._read(X)
        offsets = [
            read_inputs(self._base_family, None, part)[1]
            if isinstance(part, Mapping)
            else aligned_array(X, part, "offset")
            for part in given_offsets
            if part is not None
        ]
        return (matrix, read_response(self._base_family, X, y), *offsets), columns

    def centre(self, data: Tree, origin: Array) -> RegressionRows:
        """The data with `origin` subtracted from the columns of X."""
        rows = self._rows(data, origin)
        return rows._replace(x=(entrywise(lambda cells: cells - origin, rows.x[0]), *rows.x[1:]))

    def _has_intercept(self, position: int) -> bool:
        return self.intercept or position > 0

    def _new_rows(self, params: Tree, X: Any, offset: Any) -> tuple[Any, Any]:
        """X and the offset of rows to predict, checked."""
        x = self._checked(params, X)
        if offset is not None:
            offset = aligned_array(X, offset, "offset")
            if offset.ndim:
                require_one_per_row(x, offset, "offset")
            if not is_traced(offset):
                FINITE.require(np.atleast_1d(offset), "offset")
            offset = as_floats(offset, working_dtype(x, params))
        return x, offset

    def _new_eta(self, params: Tree, x: Any, offset: Array | None) -> Array:
        """The linear predictor of rows to predict."""
        eta = predictor.eta(self._coefficients(params)[0], self._converted(params, x))
        return eta if offset is None else eta + offset


class LinearClassifier(OneMatrix, ClassifierModel):
    """A classifier whose probabilities depend on one linear predictor η, which may include an offset."""

    def _log_probabilities(self, params: Tree, eta: Array) -> Array:
        """(n, K): each class's log-probability, given η."""
        raise NotImplementedError

    @reads_rows
    def predict_log_proba(
        self, params: Tree, X: Any, offset: Any = None, *, prior: Any = None, trained_prior: Any = None
    ) -> Array:
        """(n, K): log p(y = k | x). A row that has no defined posterior is NaN, with a warning.

        Args:
            params: The fitted parameters.
            X: (n, d): the rows to predict.
            offset: Added to each row's linear predictor.
            prior: The classes' shares among these rows. The probabilities are multiplied by prior/trained_prior, and
                normalised again.
            trained_prior: The classes' shares among the fitted rows.
        """
        logs = self._predicted("_posterior", params, *self._new_rows(params, X, offset))
        return self._under(prior, trained_prior, params, logs)

    @reads_rows
    def predict_proba(
        self, params: Tree, X: Any, offset: Any = None, *, prior: Any = None, trained_prior: Any = None
    ) -> Array:
        """(n, K): p(y = k | x). The arguments are those of `predict_log_proba`."""
        return numpy_if_few(
            lambda logs: xp.exp(logs),
            self.predict_log_proba(params, X, offset, prior=prior, trained_prior=trained_prior),
        )

    @reads_rows
    def predict(
        self,
        params: Tree,
        X: Any,
        loss: Any = None,
        offset: Any = None,
        *,
        prior: Any = None,
        trained_prior: Any = None,
    ) -> Array:
        """The class c with the least expected loss, Σₖ p(k | x)·`loss[k, c]`; by default the most probable one.

        A row that has no defined posterior gets −1.
        """
        return decide(self.predict_log_proba(params, X, offset, prior=prior, trained_prior=trained_prior), loss)

    @reads_rows
    def sample(self, params: Tree, key: Array, X: Any, offset: Any = None) -> Array:
        """A label drawn for each row of X; −1 where the probabilities are NaN."""
        return draw_labels(self.predict_log_proba(params, X, offset), key)

    def _posterior(self, params: Tree, x: Any, offset: Array | None = None) -> tuple[Array, Array]:
        """The log-probabilities, and a mask of the rows where they are undefined."""
        logs = self._log_probabilities(params, self._new_eta(params, x, offset))
        return logs, xp.isnan(logs).any(axis=1)

    @property
    def refine(self) -> None:  # type: ignore[override]
        """No least-squares start: a label says little about its own η."""
        return None

    @property
    def _allowed(self) -> Allowed:
        return labels_below(self.n_classes)

    def _response(self, y: Array, trials: Any) -> Response:
        if not isinstance(trials, int):
            raise ValueError(f'{type(self).__name__} takes labels. For successes and trials, use lhx.GLM("binomial").')
        y = self._allowed.or_nan(y)
        return Response(y, 1, y, 0)
