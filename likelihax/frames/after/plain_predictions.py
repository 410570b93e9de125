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
from likelihax.models.classifier import decide
from likelihax.models.latent.mixture import Mixture
from likelihax.models.supervised import warn_where_undefined
from likelihax.support.execution.control import on_host

_ROWS_AT_ONCE = 1024


def predict(fitted: FitRecord, frame: Any, loss: Any, random: bool) -> np.ndarray:
    model = fitted._design.model
    if has(model, "predict_log_proba") or isinstance(model, Mixture):
        codes = decide(log_proba(fitted, frame, random, needs_all=True), loss)
        return np.asarray(codes) if fitted.classes is None else encoding.to_labels(codes, fitted.classes)
    if not has(model, "predict") or loss is not None:
        raise TypeError(f"This model has no predict({'loss=' * (loss is not None)}). Its estimates are in .result.")
    cases = _cases(fitted, frame, random)
    if not fitted._design.groupings:
        return _applied(fitted, model.predict, cases)
    return _of_distribution(fitted, lambda family, parameters: family.mean(*parameters), cases)


def log_proba(fitted: FitRecord, frame: Any, random: bool, needs_all: bool = False) -> Any:
    model = fitted._design.model
    if not isinstance(model, Mixture) and not encoding.is_classifier(model):
        raise TypeError("predict_proba needs a classifier or a mixture. For a GLM's mean, call predict.")
    cases = _cases(fitted, frame, random, needs_all)
    if fitted._design.groupings and encoding.is_regression(model):
        return _of_distribution(fitted, lambda _, own: np.column_stack([own[0].log_complement, own[0].log]), cases)
    if isinstance(model, Mixture):
        return _applied(fitted, lambda *inputs: jnp.log(model.posterior(*inputs)), cases)
    return _applied(fitted, lambda *inputs: encoding.class_log_proba(model, *inputs), cases)


def _cases(fitted: FitRecord, frame: Any, random: bool, needs_all: bool = False) -> Cases:
    cases = Cases.new(fitted, frame, needs_all)
    warn_if_arbitrary(fitted, cases)
    return at_modes(fitted, cases, random)


def _of_distribution(fitted: FitRecord, function: Callable[..., Any], cases: Cases) -> np.ndarray:
    surface = surface_of(fitted, "predict", with_errors=False, warns=False)
    with on_host(float):
        return cases.filled(np.array(function(*surface.distribution(cases.inputs, cases.members))))


def _applied(fitted: FitRecord, function: Callable[..., Any], cases: Cases) -> np.ndarray:
    params = fitted.result.params
    if fitted._grouping is None:
        return cases.filled(np.array(function(params, *cases.inputs)))
    if has(fitted._design.model, "_checked"):
        fitted._design.model._checked(fitted.result[0].params, cases.inputs[0])

    def of_row(row: tuple[Any, ...]) -> Any:
        own = jax.tree.map(lambda leaf: jnp.asarray(leaf)[row[0]], params)
        return function(own, *jax.tree.map(lambda part: part[None], row[1:]))[0]

    values = jax.lax.map(of_row, (cases.members, *jax.tree.map(np.asarray, cases.inputs)), batch_size=_ROWS_AT_ONCE)
    if values.ndim == 2:
        warn_where_undefined(np.isnan(values).any(axis=1), "rows", "Give the model smoothing or shrinkage.")
    return cases.filled(np.array(values))
