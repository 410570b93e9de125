"""Values as JSON and arrays, and back. Nothing in a file is imported or run: a name only picks from the tables here.

The names of these classes and of their fields are part of the format. A field that a file lacks takes its default.
"""

import collections
import dataclasses
import datetime
import decimal
import functools
import itertools
import math
import types
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np

from likelihax.comparison import blend, twin
from likelihax.densities import (
    binomial,
    categorical,
    columns,
    counts,
    exponential,
    gamma,
    gaussian,
    multinomial,
    multivariate,
    poisson,
    rates,
)
from likelihax.densities.custom import CustomFamily
from likelihax.densities.families import FAMILIES
from likelihax.densities.family_density import FamilyDensity
from likelihax.densities.truncated import Truncated
from likelihax.densities.zeros import WithoutZero, ZeroInflated
from likelihax.engine.parameters import constraints, penalties
from likelihax.models.generative import gda, naive_bayes, semi_supervised
from likelihax.models.latent import hmm, mixture
from likelihax.models.linear import crf, maxent, predictor, softmax
from likelihax.models.regression import glm, logistic, ordinal, regression
from likelihax.models.regression.mixed.mixed import MixedOrdinalParams, MixedParams
from likelihax.models.smoothing.prior import Wiggliness
from likelihax.models.survival.cox import Cox
from likelihax.support.extras import optional

_BUILT_IN = (
    *(constraints.Constraint, constraints.Fixed, constraints.Interval, constraints.Simplex),
    *(constraints.SumToZero, constraints.Ordered, constraints.PositiveDefinite),
    *(penalties.Ridge, penalties.Lasso, penalties.Pseudocounts, penalties.Firth, penalties.Function),
    *(binomial.Bernoulli, categorical.Categorical, multinomial.Multinomial, counts.TableParams, columns.Columns),
    *(gaussian.Gaussian, gaussian.GaussianParams, gamma.Gamma, gamma.GammaParams),
    *(multivariate.MultivariateGaussian, multivariate.MultivariateGaussianParams),
    *(poisson.Poisson, exponential.Exponential, rates.RateParams),
    *(
        logistic.Logistic,
        softmax.Softmax,
        predictor.LinearParams,
        glm.GLM,
        glm.GLMParams,
        maxent.MaxEnt,
        maxent.MaxEntParams,
    ),
    *(gda.GDA, gda.GDAParams, naive_bayes.NaiveBayes, naive_bayes.NaiveBayesParams, semi_supervised.SemiSupervised),
    *(mixture.Mixture, mixture.MixtureParams, hmm.HMM, hmm.HMMParams, crf.CRF, crf.CRFParams),
    *(constraints.UpToInfinity, constraints.Linked, regression.Regression, ordinal.Ordinal, ordinal.OrdinalParams),
    *(*map(type, FAMILIES.values()), FamilyDensity, CustomFamily, ZeroInflated, WithoutZero, Truncated),
    *(constraints.Folded, MixedParams, MixedOrdinalParams, Cox, Wiggliness),
    *(blend.Blend, twin.StepFeatures, twin.SufficientFeatures, twin.SufficientMaxEnt, twin.SufficientCRF),
)
_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in _BUILT_IN}


def _from_pandas(name: str) -> Callable[..., Any]:
    return lambda *parts: getattr(optional("pandas"), name)(*parts)


def _timestamp(text: str, zone: str | None) -> Any:
    moment = optional("pandas").Timestamp(text)
    return moment if zone is None else moment.tz_convert(zone)


# For containers, and for what a category or a group's key can be: the parts of a value, and the value from its parts.
_COMPOSITES: dict[str, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    "builtins.tuple": (tuple, lambda *items: items),
    "builtins.list": (tuple, lambda *items: list(items)),
    "builtins.float": (lambda number: [repr(number)], float),
    "builtins.bytes": (lambda data: [data.hex()], bytes.fromhex),
    "builtins.range": (lambda span: [span.start, span.stop, span.step], range),
    "decimal.Decimal": (lambda number: [str(number)], decimal.Decimal),
    "datetime.date": (lambda day: [day.isoformat()], datetime.date.fromisoformat),
    "datetime.time": (lambda time: [time.isoformat()], datetime.time.fromisoformat),
    "datetime.datetime": (lambda moment: [moment.isoformat()], datetime.datetime.fromisoformat),
    "datetime.timedelta": (lambda span: [span.days, span.seconds, span.microseconds], datetime.timedelta),
    "pandas.Timestamp": (lambda moment: [moment.isoformat(), getattr(moment.tz, "key", None)], _timestamp),
    "pandas.Timedelta": (lambda span: [span.value], _from_pandas("Timedelta")),
    "pandas.Period": (lambda period: [str(period), period.freqstr], _from_pandas("Period")),
    "pandas.Interval": (lambda span: [span.left, span.right, span.closed], _from_pandas("Interval")),
}
_MAPPINGS: dict[str, Any] = {"builtins.dict": dict, "collections.OrderedDict": collections.OrderedDict}


class LikeNeeded(ValueError):
    """The file is sound, but holds something of the user's own."""


@dataclasses.dataclass(frozen=True)
class NotSaved:
    """A stand-in for a user's function. It raises when called, so that everything else still works."""

    name: str

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise LikeNeeded(
            f"This needs your own {self.name}, and a file holds no code. Load it with like=, as help(lhx.load) shows."
        )


class _NotSavedModule(types.ModuleType):
    """A stand-in for a module that a formula used, each of whose attributes is a `NotSaved`."""

    def __getattr__(self, name: str) -> NotSaved:
        if name.startswith("_"):
            raise AttributeError(name)
        return NotSaved(self.__name__)


def _type_name(value: Any) -> str:
    """The top-level package and the name of the value's type, such as "pandas.Timestamp"."""
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"


def _one_level(node: Any) -> tuple[list[Any], list[str], Any]:
    """A pytree node's children, their keys, and its structure."""
    keyed, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return [child for _, child in keyed], [jax.tree_util.keystr(keys) for keys, _ in keyed], structure


@dataclasses.dataclass
class Encoder:
    """Called on a value, it returns JSON. Arrays are collected in `arrays`, and the JSON holds their numbers."""

    arrays: list[np.ndarray] = dataclasses.field(default_factory=list)

    def data(self, value: Any) -> Any:
        """The JSON of a value that must be saved in full, since `like` could not give it back, such as a category."""
        return self(value, may_be_users=False)

    def __call__(self, value: Any, may_be_users: bool = True) -> Any:
        def each(items: Any) -> list[Any]:
            return [self(item, may_be_users) for item in items]

        kind = _type_name(value)
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
            return {"type": "objects", "shape": value.shape, "items": each(value.ravel().tolist())}
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            self.arrays.append(np.asarray(value))
            return {"type": "scalar" if isinstance(value, np.generic) else "array", "number": len(self.arrays) - 1}
        if kind in _COMPOSITES:
            return {"type": kind, "items": each(_COMPOSITES[kind][0](value))}
        if kind in _MAPPINGS:
            return {"type": kind, "keys": list(map(self.data, value)), "items": each(value.values())}
        name, is_record = type(value).__name__, isinstance(value, tuple) and hasattr(value, "_fields")
        if type(value) in _BUILT_IN or is_record:
            fields = value._fields if is_record else [field.name for field in dataclasses.fields(value)]
            items = each(getattr(value, field) for field in fields)
            return {
                "type": "built-in" if type(value) in _BUILT_IN else "record",
                "name": name,
                "keys": fields,
                "items": items,
            }
        if not may_be_users:
            raise ValueError(
                f"{value!r} is a {name}, which cannot be saved. Use text, numbers or dates, and fit again."
            )
        if isinstance(value, types.ModuleType):
            return {"type": "module", "name": value.__name__}
        if isinstance(value, NotSaved):
            return {"type": "function", "name": value.name}
        function = value.func if isinstance(value, jax.tree_util.Partial) else value
        if hasattr(function, "__name__") or isinstance(function, functools.partial):
            return {"type": "function", "name": getattr(function, "__name__", name)}
        children, keys, _ = ([], [], None) if jax.tree_util.all_leaves([value]) else _one_level(value)
        return {"type": "own", "name": name, "keys": keys, "items": each(children)}


@dataclasses.dataclass
class Decoder:
    """Called on an `Encoder`'s JSON, it returns the value."""

    arrays: list[np.ndarray]

    def __call__(self, saved: Any, like: Any = None) -> Any:
        """The value that was saved. `like` is the user's value in the same place, if there is one."""
        if not isinstance(saved, dict):
            return saved
        kind = saved["type"]
        if kind in ("array", "scalar"):
            return self.arrays[saved["number"]][() if kind == "scalar" else ...]
        if kind == "module":
            return _NotSavedModule(saved["name"]) if like is None else like
        if kind == "function":
            return NotSaved(saved["name"]) if like is None else like
        if kind == "own":
            return self._users_object(saved, like)
        if kind in _COMPOSITES:
            likes = like if isinstance(like, tuple | list) and len(like) == len(saved["items"]) else ()
            return _COMPOSITES[kind][1](*itertools.starmap(self, itertools.zip_longest(saved["items"], likes)))
        if kind == "objects":
            return np.fromiter(map(self, saved["items"]), object).reshape(saved["shape"])
        keys = list(map(self, saved["keys"]))
        likes = [like.get(key) if isinstance(like, dict) else getattr(like, str(key), None) for key in keys]
        fields = dict(zip(keys, map(self, saved["items"], likes), strict=True))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](fields)
        if kind == "record":
            if like is not None and getattr(like, "_fields", None) != tuple(keys):
                raise _mismatch(saved, like)
            record: Any = collections.namedtuple(saved["name"], keys) if like is None else type(like)
            return record._make(fields.values())
        return _built(_CLASSES[saved["name"]], fields)

    def _users_object(self, saved: dict[str, Any], like: Any) -> Any:
        """An object of the user's own class: `like`, with the saved children in place of its own."""
        if like is None:
            raise LikeNeeded(
                f"The file holds your own {saved['name']}, and no code. Pass one as like=, as help(lhx.load) shows."
            )
        is_leaf = jax.tree_util.all_leaves([like])
        children, keys, structure = ([], [], None) if is_leaf else _one_level(like)
        if keys != saved["keys"] or (is_leaf and type(like).__name__ != saved["name"]):
            raise _mismatch(saved, like)
        return like if is_leaf else jax.tree.unflatten(structure, map(self, saved["items"], children))


def _mismatch(saved: dict[str, Any], like: Any) -> LikeNeeded:
    return LikeNeeded(
        f"like has a {type(like).__name__} where the file has a {saved['name']} with the fields {saved['keys']}. "
        "Pass the structure that was fitted."
    )


def _built(kind: Any, fields: dict[str, Any]) -> Any:
    """An instance of a built-in class. It skips `__post_init__`, since the fields are as that and `bind` left them."""
    if not dataclasses.is_dataclass(kind):
        return kind(**fields)
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    fields = defaults | fields
    if fields.keys() != defaults.keys() or any(value is dataclasses.MISSING for value in fields.values()):
        raise KeyError(f"the fields of {kind}")
    built: Any = object.__new__(kind)  # type: ignore[arg-type]
    vars(built).update(fields)
    return built
