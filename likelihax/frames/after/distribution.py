"""The distribution of the response in each row."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from likelihax.densities.family import Family
from likelihax.densities.labels import LabelFamily
from likelihax.frames import encoding
from likelihax.frames.after.cases import Cases
from likelihax.frames.after.predictions import arbitrary_rows, trials_of
from likelihax.frames.after.random_effects import at_modes, drawn_anew
from likelihax.frames.after.surfaces import require_distribution, surface_of
from likelihax.frames.record import FitRecord
from likelihax.support.execution.control import on_host
from likelihax.support.execution.draws import open_uniforms
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.inputs.alignment import aligned
from likelihax.support.inputs.arrays import as_array
from likelihax.support.inputs.frames import categorise, codes_among
from likelihax.support.inputs.settings import as_key
from likelihax.support.numerics.links import Parameter

if TYPE_CHECKING:
    import pandas


# Up to here, a search for the quantiles is over before a sampler would have compiled.
_MOST_INVERTED = 4096


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Distribution:
    """The fitted distribution of the response in each row, as `FrameFit.distribution` returns it.

    The parameters are taken as known. Arguments broadcast against the rows, which are the last axis.

    Attributes:
        index: The rows' labels.
    """

    index: "pandas.Index"
    _family: Family
    _parameters: tuple[Parameter, ...]
    _trials: Any
    _classes: np.ndarray | None

    def logpdf(self, y: Any) -> np.ndarray:
        """The log-density at y; for counts and labels, the log-probability."""
        return self._at(self._family.log_probability, self._codes(y))

    def cdf(self, y: Any) -> np.ndarray:
        """The distribution function, P(Y ≤ y)."""
        return np.exp(self._at(lambda *given, trials: self._family.tails(*given, trials=trials)[0], self._codes(y)))

    def quantile(self, q: Any) -> np.ndarray:
        """The quantile: the least y with P(Y ≤ y) ≥ q."""
        q = self._numbers(q, "q")
        if not np.all((q >= 0) & (q <= 1)):
            raise ValueError("q must hold probabilities from 0 to 1, such as 0.9.")
        return self._labels(self._at(self._family.quantile, q))

    def sample(self, key: Any) -> np.ndarray:
        """One random response for each row. `key` is a JAX key or an integer seed."""
        key, family, count = as_key(key), self._family, len(self.index)
        if isinstance(family, LabelFamily) or (count <= _MOST_INVERTED and not has_user_code(family)):
            return self.quantile(open_uniforms(key, count))
        with on_host(float):
            values = np.array([parameter.value for parameter in self._parameters])
        known = ~np.isnan(values).any(axis=0)
        drawn = family.sample(key, *jax.numpy.asarray(np.where(known, values, 0.5)), trials=np.nan_to_num(self._trials))
        return self._labels(np.where(known, drawn, np.nan))

    def _numbers(self, values: Any, name: str) -> np.ndarray:
        """An argument as floats that broadcast against the rows."""
        array = np.asarray(as_array(aligned(self.index.to_series(), values, name), name), float)
        if array.shape[-1:] not in ((), (1,), (len(self.index),)) and len(self.index) != 1:
            raise ValueError(
                f"{name} has shape {array.shape}, but there are {len(self.index)} rows. Pass one value, one for each "
                f"row, or a column such as np.array({name})[:, None] to have each in every row."
            )
        return array

    def _codes(self, y: Any) -> np.ndarray:
        """y as numbers, with labels as their codes. Numbers count as codes, unless the classes are other numbers."""
        classes, cells = self._classes, np.asarray(aligned(self.index.to_series(), y, "y"))
        if classes is None or (cells.dtype.kind in "biuf" and not _are_other_numbers(classes)):
            return self._numbers(y, "y")
        codes = codes_among(categorise(cells.ravel().tolist(), "y"), tuple(classes.tolist()), "y")
        return self._numbers(codes.reshape(cells.shape), "y")

    def _labels(self, values: np.ndarray) -> np.ndarray:
        if self._classes is None:
            return values
        return encoding.to_labels(np.nan_to_num(values, nan=-1).astype(int), self._classes)

    def _at(self, function: Callable[..., Any], values: np.ndarray) -> np.ndarray:
        """A function of the family at these values, for each row; NaN where a value or a parameter is."""
        values, *etas = np.broadcast_arrays(values, *(parameter.eta for parameter in self._parameters))
        parameters = map(Parameter._make, zip((parameter.link for parameter in self._parameters), etas, strict=True))
        with on_host(float):
            return np.where(np.isnan(values + sum(etas)), np.nan, function(values, *parameters, trials=self._trials))

    def __repr__(self) -> str:
        return f"The distributions of {len(self.index):,} rows, with logpdf(y), cdf(y), quantile(q) and sample(key)"


def _are_other_numbers(classes: np.ndarray) -> bool:
    return classes.dtype.kind in "iuf" and not np.array_equal(classes, np.arange(len(classes)))


def distribution(fitted: FitRecord, frame: Any, random: bool) -> Distribution:
    return _of_cases(fitted, at_modes(fitted, Cases.of(fitted, frame, "distribution"), random))


def simulate(fitted: FitRecord, key: Any, frame: Any) -> np.ndarray:
    cases = Cases.of(fitted, frame, "simulate")
    return _of_cases(fitted, cases if fitted._mixed is None else drawn_anew(fitted, cases, key)).sample(key)


def _of_cases(fitted: FitRecord, cases: Cases) -> Distribution:
    require_distribution(fitted, "This")
    surface = surface_of(fitted, "distribution", with_errors=False)
    with on_host(float):
        family, parameters = surface.distribution(cases.inputs, cases.members)
        arbitrary = arbitrary_rows(surface, cases)
    parameters = tuple(
        parameter._replace(eta=cases.filled(np.where(arbitrary, np.nan, parameter.eta))) for parameter in parameters
    )
    trials = cases.filled(trials_of(fitted, cases)) if fitted._design.roles.trials else 1
    return Distribution(cases.index, family, parameters, trials, fitted.classes)
