"""`predict` and `predict_proba`: the model's own, on a frame's rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from likelihax.engine.hooks import has
from likelihax.frames import encoding
from likelihax.frames.after.cases import Cases
from likelihax.frames.after.predictions import warn_if_arbitrary
from likelihax.frames.after.random_effects import at_modes
from likelihax.frames.after.surfaces import surface_of
from likelihax.frames.record import FitRecord
from likelihax.models.classifier import as_prior, decide, reweighted
from likelihax.models.latent.mixture import Mixture
from likelihax.models.supervised import warn_where_undefined
from likelihax.support.execution.control import on_host

_ROWS_AT_ONCE = 1024


def predict(fitted: FitRecord, frame: Any, loss: Any, random: bool, prior: Any) -> np.ndarray:
    """Each row's label for a classifier, its component for a mixture, and its mean for a regression."""
    model = fitted._design.model
    if has(model, "predict_log_proba") or isinstance(model, Mixture):
        codes = decide(log_proba(fitted, frame, random, needs_all=True, prior=prior), loss)
        return np.asarray(codes) if fitted.classes is None else encoding.to_labels(codes, fitted.classes)
    if not has(model, "predict") or loss is not None or prior is not None:
        option = "loss=" if loss is not None else "prior=" * (prior is not None)
        raise TypeError(f"This model has no predict({option}). Its estimates are in .result.")
    cases = _cases(fitted, frame, random)
    if not fitted._design.groupings:
        return _applied(fitted, model.predict, cases)
    return _of_distribution(fitted, lambda family, parameters: family.mean(*parameters), cases)


def log_proba(fitted: FitRecord, frame: Any, random: bool, needs_all: bool = False, prior: Any = None) -> Any:
    """(n, K): each row's log-probabilities, reweighted if the classes' shares are given as `prior`."""
    model = fitted._design.model
    if not isinstance(model, Mixture) and not encoding.is_classifier(model):
        raise TypeError("predict_proba needs a classifier or a mixture. For a GLM's mean, call predict.")
    logs = _log_proba_as_fitted(fitted, cases := _cases(fitted, frame, random, needs_all))
    if prior is None:
        return logs
    shares = as_prior(prior, logs.shape[1], "prior", fitted.classes)
    members = np.nan_to_num(cases.filled(cases.members * 1.0)).astype(int)
    return np.asarray(reweighted(logs, shares, _trained_priors(fitted, logs.shape[1])[members]))


def _trained_priors(fitted: FitRecord, n_classes: int) -> np.ndarray:
    """(fits, K): the classes' shares in training. They are a generative model's own, or else those of the rows."""
    model, params = fitted._design.model, fitted.result.params
    if encoding.is_generative(model) or isinstance(model, Mixture):
        return np.reshape(params[0], (-1, n_classes))
    return class_shares(fitted)


def class_shares(fitted: FitRecord) -> np.ndarray:
    """(fits, K): each class's share of the fitted rows, by their weights and trials."""
    if fitted._class_shares is not None:
        return fitted._class_shares
    kept, n_classes = fitted._kept("prior="), 2 if fitted.classes is None else len(fitted.classes)
    y, trials = kept.rows.data[1] if isinstance(kept.rows.data[1], tuple) else (kept.rows.data[1], 1)
    counts = (trials - y, y) if n_classes == 2 else (np.equal(y, code) for code in range(n_classes))
    totals = np.column_stack([np.bincount(kept.members, kept.weights * count) for count in counts])
    return totals / totals.sum(axis=1, keepdims=True)


def _log_proba_as_fitted(fitted: FitRecord, cases: Cases) -> Any:
    """(n, K): the log-probabilities under the classes' shares in training."""
    model = fitted._design.model
    if fitted._design.groupings and encoding.is_regression(model):

        def both_outcomes(_: Any, parameters: Any) -> np.ndarray:
            return np.column_stack([parameters[0].log_complement, parameters[0].log])

        return _of_distribution(fitted, both_outcomes, cases)
    if isinstance(model, Mixture):
        return _applied(fitted, lambda *inputs: jnp.log(model.posterior(*inputs)), cases)
    return _applied(fitted, lambda *inputs: encoding.class_log_proba(model, *inputs), cases)


def _cases(fitted: FitRecord, frame: Any, random: bool, needs_all: bool = False) -> Cases:
    """The frame's rows to predict, with their predicted random effects if `random`."""
    cases = Cases.new(fitted, frame, needs_all)
    warn_if_arbitrary(fitted, cases)
    return at_modes(fitted, cases, random)


def _of_distribution(fitted: FitRecord, function: Callable[..., Any], cases: Cases) -> np.ndarray:
    """`function(family, parameters)` of each row's distribution."""
    surface = surface_of(fitted, "predict", with_errors=False, warns=False)
    with on_host(float):
        return cases.filled(np.array(function(*surface.distribution(cases.inputs, cases.members))))


def _applied(fitted: FitRecord, function: Callable[..., Any], cases: Cases) -> np.ndarray:
    """`function(params, *inputs)` of the rows. With `by=`, each row takes its own group's parameters."""
    params = fitted.result.params
    if fitted._grouping is None:
        return cases.filled(np.array(function(params, *cases.inputs)))
    if has(fitted._design.model, "_checked"):
        fitted._design.model._checked(fitted.result[0].params, cases.inputs[0])

    def of_row(row: tuple[Any, ...]) -> Any:
        member, inputs = row[0], row[1:]
        of_member = jax.tree.map(lambda leaf: jnp.asarray(leaf)[member], params)
        return function(of_member, *jax.tree.map(lambda part: part[None], inputs))[0]

    values = jax.lax.map(of_row, (cases.members, *jax.tree.map(np.asarray, cases.inputs)), batch_size=_ROWS_AT_ONCE)
    if values.ndim == 2:
        warn_where_undefined(np.isnan(values).any(axis=1), "rows", "Give the model smoothing or shrinkage.")
    return cases.filled(np.array(values))
