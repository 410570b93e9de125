"""Save a fit, an estimator or a fitted formula, and load it again."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from likelihax.engine.parameters.layout import Layout
from likelihax.engine.results.fit import Fit, Pearson
from likelihax.engine.results.freedom import Freedom
from likelihax.engine.results.labels import Choice, Labels
from likelihax.engine.status import Status
from likelihax.frames.after.covariances import aliased_covariance
from likelihax.frames.after.plain_predictions import class_shares
from likelihax.frames.after.survival import baseline_of
from likelihax.frames.design.absorbed import SetAside
from likelihax.frames.design.design import Design, Roles
from likelihax.frames.design.groups import Grouping
from likelihax.frames.design.mixed import mixed_model
from likelihax.frames.design.predictor import Predictor
from likelihax.frames.design.random_terms import RandomTerm
from likelihax.frames.encoding import is_classifier, is_generative
from likelihax.frames.factors.columns import Categories
from likelihax.frames.factors.factor import Factor
from likelihax.frames.formula import Scope, Term
from likelihax.frames.frame_fit import FrameFit
from likelihax.frames.record import Baseline, Modes
from likelihax.inference.covariance import Covariance
from likelihax.interop import archive
from likelihax.interop.codec import Decoder, Encoder, LikeNeeded
from likelihax.interop.migration import design_from_format_1
from likelihax.models.smoothing.search import Smoothness
from likelihax.models.survival.cox import Cox
from likelihax.support.extras import optional
from likelihax.support.trees import Tree, arrays_of, is_traced, map_arrays, replaced

_ESTIMATORS = "likelihax.interop.estimators"
# The names in a file, and the attributes that hold them.
_FIT_ARRAYS = {name: name for name in ("cov", "loglik", "objective", "n_obs", "n_free", "steps", "status")} | {
    name: f"_{name}"
    for name in (
        "stderr",
        "flagged",
        "penalised",
        "on_bound",
        "penalty",
        "at_supremum",
        "group",
        "reachable",
        "pseudo",
        "n_absorbed",
    )
}
_LEARNED = {
    "classes": "classes_",
    "class_prior": "class_prior_",
    "schema": "_schema",
    "n_columns": "n_features_in_",
    "columns": "feature_names_in_",
    "order": "_order",
}
_PLAIN_LABELS = ("method", "errors", "chunk_size", "had_function_penalty", "is_restricted", "caveat")


def save(path: str | os.PathLike[str], fitted: Any) -> None:
    """Write a `Fit`, single or batched, a fitted `Classifier` or `Regressor`, or what `fit_frame` returned.

    The file holds arrays and JSON, and no code. It appears whole or not at all, and every later release opens it.

    Args:
        path: The file to write, in a folder that exists. One that is there is replaced.
        fitted: What to save.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     lhx.save(pathlib.Path(folder, "fit.npz"), lhx.fit(lhx.Gaussian(), None, [0, 2, 4, 6]))
    ...     lhx.load(pathlib.Path(folder, "fit.npz")).params.mean.tolist()
    [3.0]
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"save takes the path first, as in lhx.save(path, result); got {type(path).__name__}.")
    encode, kind = Encoder(), type(fitted).__name__
    if isinstance(fitted, Fit):
        content = _describe_fit(fitted, encode)
    elif isinstance(fitted, FrameFit):
        content = _describe_frame_fit(fitted, encode)
    elif type(fitted).__module__ == _ESTIMATORS:
        content = _describe_estimator(fitted, encode)
    else:
        raise ValueError(f"save takes a Fit, a fitted Classifier or Regressor, or the result of fit_frame; got {kind}.")
    archive.write(path, {"kind": kind, "content": content}, encode.arrays)


def load(path: str | os.PathLike[str], like: Any = None, *, frame: Any = None, weights: Any = None) -> Any:
    """Read what `save` wrote. Loading runs no code from the file; but a formula is code once you predict with it.

    Args:
        path: The file to read.
        like: What the file could not hold, because it is your own code. For a `Fit`, parameters of your own classes,
            such as the start; named tuples load without it too. For an estimator or a fitted formula, your model, or a
            dict with any of "model", "params" and the names of your functions in the formula.
        frame: The frame that a formula was fitted to, since a file holds no rows. It must reproduce the fit's
            log-likelihood.
        weights: The fit's weights, if they were not a column of that frame.

    >>> import collections, tempfile
    >>> start = collections.namedtuple("Line", "slope")(0.0)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     lhx.save(f"{folder}/fit.npz", lhx.fit(lambda p, y: -((y - p.slope) ** 2), start, [1.0, 3.0]))
    ...     type(lhx.load(f"{folder}/fit.npz", like=start).params) is type(start)
    True
    """
    loaded = _load(path, like)
    if frame is None and weights is None:
        return loaded
    if not isinstance(loaded, FrameFit):
        raise ValueError(f"frame= is for the fit of a formula, and this file holds a {type(loaded).__name__}.")
    return loaded._with_rows(frame, weights)


def _load(path: str | os.PathLike[str], like: Any) -> Any:
    document, arrays = archive.read(path)
    decode = Decoder(arrays)
    try:
        kind, content = document["kind"], document["content"]
        if kind == "Fit":
            return _rebuild_fit(content, decode, like.params if isinstance(like, Fit) else like)
        if kind == "FrameFit":
            return _rebuild_frame_fit(content, decode, _users_parts(like), document["format_version"])
        return _rebuild_estimator(kind, content, decode, _users_parts(like))
    except LikeNeeded:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise archive.damaged(path, error) from error


def _users_parts(like: Any) -> Mapping[str, Any]:
    """`like` as a dict of the user's "model", "params" and functions, from any form that `load` takes."""
    if isinstance(like, Mapping):
        return like
    if like is None or callable(like):
        return {"model": like}
    if not hasattr(like, "model"):
        return {"params": like}
    result = getattr(like, "result_", getattr(like, "result", None))
    scope = like._design.scope.variables if isinstance(like, FrameFit) else {}
    return {**scope, "model": like.model, "params": None if result is None else result.params}


def _describe_fit(result: Fit, encode: Encoder) -> dict[str, Any]:
    """The JSON of a `Fit`, whose arrays go to the encoder."""
    if is_traced(result):
        raise ValueError("save needs concrete values. Return the Fit from jit or vmap, and save it there.")
    labels = result._labels
    return {
        "params": encode(result.params),
        **{name: encode(getattr(result, attribute)) for name, attribute in _FIT_ARRAYS.items()},
        "pearson": encode(result._pearson and tuple(result._pearson)),
        "freedom": encode(result._freedom and tuple(result._freedom)),
        **{name: getattr(labels, name) for name in _PLAIN_LABELS},
        "labels": encode({leaf.path: leaf.labels for leaf in labels.layout.leaves}),
        "columns": encode(labels.columns),
        "choice": labels.choice,
        "constraints": encode(labels.layout.constraints),
        "remedies": {status.name: remedy for status, remedy in labels.remedies},
    }


def _rebuild_fit(saved: dict[str, Any], decode: Decoder, like: Tree) -> Fit:
    """The `Fit` from its JSON, with defaults for the fields that older formats lack."""
    fields = {attribute: decode(saved[name]) for name, attribute in _FIT_ARRAYS.items() if name in saved}
    batch = fields["status"].shape
    before_format_2 = {"_at_supremum": np.zeros(batch, bool), "_group": None}
    before_format_3 = {"_reachable": None, "_n_absorbed": None, "_pseudo": np.zeros(batch, np.int32)}
    fields = before_format_2 | before_format_3 | fields
    fields["_pearson"] = saved.get("pearson") and Pearson(*decode(saved["pearson"]))
    params, n_batch_axes = decode(saved["params"], like), fields["status"].ndim
    layout = Layout.of(map_arrays(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[n_batch_axes:], leaf.dtype), params))
    fields["_freedom"] = saved.get("freedom") and Freedom(*decode(saved["freedom"]))
    if fields["_pearson"] and not fields["_freedom"]:  # before format 3
        fields["_freedom"] = Freedom(np.repeat(np.asarray(fields["_pearson"].df)[..., None], layout.size, axis=-1))
    axis_labels = decode(saved["labels"])
    layout = dataclasses.replace(
        layout,
        leaves=tuple(leaf._replace(labels=axis_labels[leaf.path]) for leaf in layout.leaves),
        constraints=decode(saved["constraints"]),
    )
    remedies = tuple((Status[name], remedy) for name, remedy in saved["remedies"].items())
    plain = {name: saved[name] for name in _PLAIN_LABELS if name in saved}
    choice = saved.get("choice") and Choice(*saved["choice"])
    labels = Labels(layout=layout, remedies=remedies, columns=decode(saved.get("columns")), choice=choice, **plain)
    result = Fit(_params=tuple(arrays_of(params)), **fields, _labels=labels)
    # With x64 off, JAX would round float64 arrays, so they stay NumPy's.
    keeps_digits = jax.dtypes.canonicalize_dtype(result.loglik.dtype) == result.loglik.dtype
    return jax.device_put(result) if keeps_digits else result


def _describe_estimator(estimator: Any, encode: Encoder) -> dict[str, Any]:
    if not hasattr(estimator, "result_"):
        raise ValueError(f"This {type(estimator).__name__} is not fitted. Call its fit(X, y) first.")
    learned = {name: getattr(estimator, key) for name, key in _LEARNED.items() if key in vars(estimator)}
    return {
        "model": encode(estimator.model),
        "fitted_model": encode(estimator.model_),
        "loss": encode.data(_plain_loss(getattr(estimator, "loss", None))),
        "learned": encode.data(learned),
        "result": _describe_fit(estimator.result_, encode),
    }


def _plain_loss(loss: Any) -> Any:
    return np.asarray(loss) if hasattr(loss, "__array__") else loss


def _rebuild_estimator(kind: str, saved: dict[str, Any], decode: Decoder, like: Mapping[str, Any]) -> Any:
    optional("sklearn")
    from likelihax.interop.estimators import Classifier, Regressor

    model = decode(saved["model"], like.get("model"))
    estimator = {"Classifier": Classifier(model, decode(saved["loss"])), "Regressor": Regressor(model)}[kind]
    estimator.model_ = decode(saved["fitted_model"], like.get("model"))
    estimator.result_ = _rebuild_fit(saved["result"], decode, like.get("params"))
    for name, value in decode(saved["learned"]).items():
        setattr(estimator, _LEARNED[name], value)
    return estimator


def _fields(part: Any) -> dict[str, Any]:
    """The attributes of a factor or a predictor, less the scope, which is saved once for all."""
    return {name: value for name, value in vars(part).items() if name != "scope"}


def _describe_predictor(predictor: Predictor) -> dict[str, Any]:
    return _fields(predictor) | {"terms": tuple(map(tuple, predictor.terms))}


def _describe_frame_fit(fitted: FrameFit, encode: Encoder) -> dict[str, Any]:
    design, grouping, aliases = fitted._design, fitted._grouping, aliased_covariance(fitted)
    has_shares = fitted._snapshot is not None and is_classifier(design.model) and not is_generative(design.model)
    plain = {
        "columns": design.scope.columns,
        "factors": [
            _fields(factor) | {"categories": {name: kind and tuple(kind) for name, kind in factor.categories.items()}}
            for factor in design.factors.values()
        ],
        "response": design.response,
        "predictors": list(map(_describe_predictor, design.predictors)),
        "randoms": [vars(term) | {"predictor": _describe_predictor(term.predictor)} for term in design.randoms],
        "mixed": fitted._mixed and {"nodes": fitted._mixed.nodes, "reml": fitted._mixed.reml},
        "modes": list(map(tuple, fitted._modes())) if design.groupings else None,
        "absorbed": design.absorbed,
        "n_aside": fitted._aside and fitted._aside.n_rows,
        "roles": design.roles._asdict(),
        "drops": design.drops,
        "schema": design.schema,
        "classes": design.classes,
        "groups": None if grouping is None else grouping.keys,
        "member": None if fitted._member is None else fitted._member.keys,
        "aliases": aliases and tuple(aliases),
        "weight_kind": design.weight_kind,
        "strata": design.strata,
        "origin": design.origin,
        "baseline": tuple(baseline_of(fitted)) if isinstance(design.model, Cox) else None,
        "class_shares": class_shares(fitted) if has_shares else fitted._class_shares,
        "smoothness": fitted._smoothness and tuple(fitted._smoothness),
    }
    return {
        "formula": fitted.formula,
        "n_dropped": fitted.n_dropped,
        "model": encode(design.model),
        "scope": encode(dict(design.scope.variables)),
        **{name: encode.data(value) for name, value in plain.items()},
        "result": _describe_fit(fitted.result, encode),
        "observed": None if fitted._observed is None else _describe_fit(fitted._observed, encode),
    }


def _rebuild_frame_fit(content: dict[str, Any], decode: Decoder, like: Mapping[str, Any], version: int) -> FrameFit:
    likes = {"scope": dict(like), "model": like.get("model")}
    saved = {
        name: decode(value, likes.get(name)) for name, value in content.items() if name not in ("result", "observed")
    }
    design = design_from_format_1(saved) if version == 1 else _rebuild_design(saved)
    grouping = saved["groups"] and Grouping(design.roles.by, saved["groups"])

    def fit(name: str) -> Fit:
        result = _rebuild_fit(content[name], decode, like.get("params"))
        return grouping.marked(result) if grouping else result

    return FrameFit(
        fit("result"),
        saved["formula"],
        saved["n_dropped"],
        design,
        grouping,
        _aliases=Covariance(*saved["aliases"]) if saved.get("aliases") else None,
        _member=Grouping(design.roles.by, saved["member"]) if saved.get("member") else None,
        _mixed=replaced(mixed_model(design, **saved["mixed"]), **saved["mixed"]) if design.randoms else None,
        _saved_modes=[Modes(*table) for table in saved["modes"]] if design.groupings else None,
        _aside=SetAside(saved["n_aside"], [], []) if design.absorbed else None,
        _observed=fit("observed") if content.get("observed") else None,
        _smoothness=Smoothness(*saved["smoothness"]) if saved.get("smoothness") else None,
        _class_shares=saved.get("class_shares"),
        _baseline=Baseline(*saved["baseline"]) if saved.get("baseline") else None,
    )


def _rebuild_design(saved: dict[str, Any]) -> Design:
    """The `Design` of a decoded file in format 2 or later."""
    scope = Scope(saved["columns"], saved["scope"])
    factors = {fields["code"]: Factor(scope, **fields) for fields in saved["factors"]}
    for factor in factors.values():
        factor.categories = {name: kind and Categories(*kind) for name, kind in factor.categories.items()}

    def predictor(fields: Any) -> Predictor:
        return Predictor(scope, **fields | {"terms": tuple(map(Term._make, fields["terms"]))})

    design = Design(
        saved["model"],
        scope,
        factors,
        saved["response"],
        list(map(predictor, saved["predictors"])),
        Roles(**saved["roles"]),
        **{name: saved[name] for name in ("drops", "schema", "classes")},
        absorbed=saved.get("absorbed", ()),
        weight_kind=saved.get("weight_kind"),
        strata=saved.get("strata", ()),
        origin=saved.get("origin"),
    )
    design.randoms = [
        RandomTerm(**term | {"predictor": predictor(term["predictor"])}) for term in saved.get("randoms", ())
    ]
    return design
