"""What every classifier shares: its labels, and the way from class scores to decisions."""

from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.densities.groups import Groups
from likelihax.engine.protocol import ColumnNames
from likelihax.models.supervised import Supervised, numpy_if_few
from likelihax.support.execution.control import traced_once, xp
from likelihax.support.inputs.arrays import as_array, with_columns
from likelihax.support.inputs.by_name import reads_rows
from likelihax.support.inputs.settings import whole_number
from likelihax.support.inputs.values import Allowed, blocks_of, codes_below, count_codes
from likelihax.support.numerics.linalg import matmul
from likelihax.support.trees import Tree, is_traced
from likelihax.support.warning import shown

RECODE = "Recode the labels with np.unique(y, return_inverse=True)[1]."


def labels_below(n_classes: int) -> Allowed:
    """The allowed labels 0 … n_classes − 1, with their wording for an error."""
    return codes_below(
        n_classes, "the labels 0 and 1" if n_classes == 2 else f"labels from 0 to {n_classes - 1}", RECODE
    )


def at_labels(scores: Array, y: Array) -> Array:
    """Each row's score for its own label, and NaN where that is no label. Indexing alone would clamp it."""
    valid = labels_below(scores.shape[1]).contains(y)
    picked = xp.take_along_axis(scores, xp.where(valid, y, 0).astype(int)[:, None], axis=1)[:, 0]
    return xp.where(valid, picked, np.nan)


def known_groups(y: Any, weights: Array, n_classes: int) -> Groups:
    """The rows by their labels, with a weight of NaN where that is no label."""
    valid = labels_below(n_classes).contains(y * 1)
    return Groups.of(xp.where(valid, y, 0).astype(int), xp.where(valid, weights, np.nan), n_classes)


class ClassifierModel(Supervised):
    """A model of labels 0 … K − 1. A subclass gives `_scores`, and gets the predictions."""

    n_classes: Any

    def _scores(self, params: Tree, x: Any) -> Array:
        """(n, K): log p(y | x), up to a constant in each row."""
        raise NotImplementedError

    def _log_odds(self, params: Tree, x: Any) -> Array:
        """`_scores` for a prediction, where a model may leave out the terms that its classes share."""
        return self._scores(params, x)

    def _check_n_classes(self) -> None:
        if self.n_classes is not None:
            object.__setattr__(self, "n_classes", whole_number("n_classes", self.n_classes, 1))

    def check_data(self, data: Tree, used: Any, columns: ColumnNames) -> None:
        """Raise `ValueError` for a bad value in the rows that are `used`."""
        self._check_inputs(with_columns(data[0]), used, columns)
        labels_below(self.n_classes).require(data[1], "y", used)

    @reads_rows
    def predict_log_proba(self, params: Tree, X: Any, *, prior: Any = None, trained_prior: Any = None) -> Array:
        """(n, K): log p(y = k | x). A row that has no defined posterior is NaN, with a warning.

        Args:
            params: The parameters of one fit.
            X: New rows, with the columns that were fitted.
            prior: The classes' shares among these rows, if they differ from those in training. The posterior is then
                multiplied by prior/trained_prior.
            trained_prior: The classes' shares in training. A generative model knows them, and any other needs them.
        """
        log_proba = self._predicted("_posterior", params, self._checked(params, X))
        return self._under(prior, trained_prior, params, log_proba)

    def _own_prior(self, params: Tree) -> Array | None:
        """The classes' prior probabilities if they are among the parameters, and otherwise None."""
        return None

    def _trained_prior(self, params: Tree, given: Any, n_classes: int) -> Any:
        """The classes' shares in training: a generative model's fitted prior, or else those `given`."""
        if (fitted := self._own_prior(params)) is not None and given is not None:
            raise ValueError("A generative model has its own prior, in params.prior. Leave out trained_prior=.")
        if fitted is None and given is None:
            raise ValueError(
                f"{type(self).__name__} does not know the classes' shares among the rows that it was fitted to. "
                "Pass them as trained_prior=, as in np.bincount(y) / len(y)."
            )
        return as_prior(given, n_classes, "trained_prior", allows_zero=False) if fitted is None else fitted

    def _under(self, prior: Any, trained_prior: Any, params: Tree, log_proba: Array) -> Array:
        """The log posterior under a new `prior`, or unchanged without one."""
        if prior is None and trained_prior is not None:
            raise ValueError("trained_prior= changes nothing by itself. Give the new shares too, as prior=.")
        if prior is None:
            return log_proba
        count = log_proba.shape[1]
        return reweighted(log_proba, as_prior(prior, count, "prior"), self._trained_prior(params, trained_prior, count))

    def _log_densities(self, params: Tree, X: Any, trained_prior: Any) -> Array:
        """(n, K): log p(x | k); for a discriminative model, up to a constant in each row."""
        logs = self.predict_log_proba(params, X) if self._own_prior(params) is None else self._log_joint(params, X)
        trained = self._trained_prior(params, trained_prior, logs.shape[1])
        return numpy_if_few(lambda logs, trained: xp.where(trained > 0, logs - xp.log(trained), -np.inf), logs, trained)

    @reads_rows
    def _log_joint(self, params: Tree, X: Any) -> Array:
        """(n, K): the scores of new rows, which for a generative model are log p(x, k)."""
        return self._evaluated("_scores_of", params, self._checked(params, X))

    def _scores_of(self, params: Tree, x: Any) -> Array:
        return self._scores(params, self._converted(params, x))

    def _posterior(self, params: Tree, x: Any) -> tuple[Array, Array]:
        """(n, K): log p(y = k | x); and a mask of the rows where that is undefined."""
        log_proba = xp.log_softmax(self._log_odds(params, self._converted(params, x)), axis=1)
        return log_proba, xp.isnan(log_proba).any(axis=1)

    @reads_rows
    def predict_proba(self, params: Tree, X: Any, *, prior: Any = None, trained_prior: Any = None) -> Array:
        """(n, K): p(y = k | x). The arguments are those of `predict_log_proba`."""
        log_proba = self.predict_log_proba(params, X, prior=prior, trained_prior=trained_prior)
        return numpy_if_few(lambda logs: xp.exp(logs), log_proba)

    @reads_rows
    def predict(self, params: Tree, X: Any, loss: Any = None, *, prior: Any = None, trained_prior: Any = None) -> Array:
        """The class c with the least expected loss Σₖ p(k | x)·loss[k, c]; by default the most probable one.

        `loss[k, c]` is the cost of choosing c where the truth is k, and the other arguments are those of
        `predict_log_proba`. A row that has no defined posterior gets −1.
        """
        return decide(self.predict_log_proba(params, X, prior=prior, trained_prior=trained_prior), loss)


def as_prior(given: Any, n_classes: int, name: str, classes: Any = None, allows_zero: bool = True) -> Any:
    """The classes' shares as a checked vector. Where the `classes` are known, a dict or a series may give them."""
    if classes is not None and hasattr(given, "keys"):
        if set(given.keys()) != set(labels := np.asarray(classes).tolist()):
            raise ValueError(f"{name} must have a share for each of the classes {shown(labels)}, and for no other.")
        given = [given[label] for label in labels]
    elif hasattr(given, "keys") and set(given.keys()) == set(range(n_classes)):
        given = [given[code] for code in range(n_classes)]
    if (shares := as_array(given, name)).shape != (n_classes,):
        raise ValueError(f"{name} must have a share for each of the {n_classes} classes, but has shape {shares.shape}.")
    if is_traced(shares):
        return shares
    shares = np.asarray(shares, float)
    if not (np.all(shares >= 0 if allows_zero else shares > 0) and abs(shares.sum() - 1) < 1e-3):
        least = "at least 0" if allows_zero else "above 0"
        raise ValueError(f"{name} must hold shares that are {least} and sum to 1, but it is {shares.tolist()}.")
    return shares / shares.sum()


def reweighted(log_proba: Any, prior: Any, trained: Any) -> Array:
    """The posterior, with `prior` in the place of `trained`. A class that was never seen keeps its probability of 0."""

    def of(logs: Array, prior: Array, trained: Array) -> Array:
        change = xp.where(trained > 0, xp.log(prior) - xp.log(trained), 0)
        return xp.log_softmax(logs + change.astype(logs.dtype), axis=-1)

    dtype = log_proba.dtype
    return numpy_if_few(
        of, log_proba, *(part if is_traced(part) else np.asarray(part, dtype) for part in (prior, trained))
    )


def decide(log_proba: Array, loss: Any) -> Array:
    """Each row's class of least expected `loss`, or its most probable one if that is None."""
    if loss is None:
        return numpy_if_few(best_labels, log_proba)
    loss, n_classes = as_array(loss, "loss"), log_proba.shape[1]
    if loss.shape != (n_classes, n_classes):
        raise ValueError(f"loss[true, chosen] must have shape {(n_classes, n_classes)}, but has {loss.shape}.")
    if not is_traced(loss) and not np.isfinite(loss).all():
        raise ValueError("loss must be finite. To forbid a decision, give it a very large loss.")
    return numpy_if_few(
        lambda logs, loss: best_labels(-matmul(xp.exp(logs), xp.asarray(loss, logs.dtype))), log_proba, loss
    )


@traced_once
def best_labels(merit: Array) -> Array:
    """Each row's class of the highest merit, or −1 if any merit is NaN."""
    return xp.where(xp.isnan(merit).any(axis=1), -1, xp.argmax(merit, axis=1))


def draw_labels(log_proba: Array, key: Array) -> Array:
    """A random label for each row, or −1 if its probabilities are NaN."""
    return xp.where(xp.isnan(log_proba).any(axis=1), -1, jax.random.categorical(key, log_proba))


def count_classes(y: Any, used: np.ndarray) -> int:
    """The number of classes among the used labels. It raises if one below the largest has no row."""
    if is_traced(y):
        raise ValueError("The number of classes cannot be read from traced labels. Give the model n_classes=.")
    y, used = (array.T for array in np.broadcast_arrays(y, used))
    # With counts NumPy sorts, which for a few labels is far quicker than its hash table.
    present = np.unique(np.concatenate([np.unique_counts(y[block][used[block]]).values for block in blocks_of(y)]))
    n_classes = int(count_codes(present, np.array(True), "label"))
    absent = np.setdiff1d(np.arange(n_classes), present)
    # Labels that are not codes at all get their own error, which names the row.
    if absent.size and labels_below(n_classes).contains(present).all():
        raise ValueError(
            f"y holds labels up to {n_classes - 1} but no row of class {absent[0]}, and labels must run from 0. "
            f"{RECODE} If the class is really empty, give the model n_classes={n_classes}."
        )
    return n_classes
