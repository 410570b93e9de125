"""The residuals of a fit. They need only the family, so they serve every model that has one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from likelihax.densities import jets
from likelihax.densities.censoring import Censored
from likelihax.densities.family import Family, MeanFamily
from likelihax.densities.labels import LabelFamily
from likelihax.engine.hooks import Hooks
from likelihax.frames.after.cases import Cases
from likelihax.frames.after.projection import Projection
from likelihax.frames.after.random_effects import at_modes, shifted
from likelihax.frames.after.surfaces import require_distribution, surface_of
from likelihax.frames.record import FitRecord
from likelihax.models.regression.data import parts
from likelihax.models.regression.ordinal import Ordinal
from likelihax.support.execution.control import on_host
from likelihax.support.execution.draws import open_uniforms
from likelihax.support.inputs.settings import as_key, one_of
from likelihax.support.numerics.incomplete import log_between, normal_score
from likelihax.support.numerics.links import Parameter

if TYPE_CHECKING:
    import pandas

_MOST_SEARCH_STEPS = 80


class Observed(NamedTuple):
    """The fitted rows' responses and distributions. Its methods run on the host."""

    family: Family
    parameters: tuple[Parameter, ...]
    y: Any  # of a censored row, a typical value
    trials: Any
    censored: Censored | None
    cases: Cases

    @classmethod
    def of(cls, fitted: FitRecord, caller: str, warns: bool = True, key: Any = None) -> "Observed":
        """A fit's rows. Random effects are at their modes; or with a key, at one draw given the responses."""
        require_distribution(fitted, caller)
        surface = surface_of(fitted, caller, with_errors=False, warns=warns)
        cases = at_modes(fitted, Cases.of(fitted, None, caller))
        if key is not None and fitted._mixed is not None:
            with on_host(float):
                cases = shifted(fitted, cases, Projection.of(fitted).deviations(key))
        y = fitted._kept(caller).rows.data[1]
        y, trials = y if isinstance(y, tuple) else (y, 1)
        with on_host(float):
            family, parameters = surface.distribution(cases.inputs, cases.members)
            censored, y = (y, y.typical(family)) if isinstance(y, Censored) else (None, y)
        if fitted.classes is not None and np.any(y < 0):
            raise ValueError(f"{caller} needs a label in every row, and some are unknown.")
        return cls(family, parameters, np.asarray(y, float), trials, censored, cases)

    def without_dispersion(self) -> "Observed":
        """The same rows with a dispersion of 1, apart from any offset on it."""
        inputs = self.cases.inputs
        offset = parts(self.family, (inputs[0], None, *inputs[1:]))[2].get(list(self.family.links)[1], 0)
        return self._replace(parameters=(self.parameters[0], self.parameters[1]._replace(eta=offset + 0 * self.y)))

    def _raw(self, kind: str) -> np.ndarray:
        """y − mean. `kind` names the residual in the error for a censored row."""
        if self.censored is not None and not self.censored.range(self.family.discrete)[0].all():
            raise ValueError(f'A censored row has no value, so no {kind} residual. Use residuals("quantile").')
        return self.y - np.asarray(self.family.mean(*self.parameters, trials=self.trials))

    def response(self) -> np.ndarray:
        return self._raw("response") / np.maximum(self.trials, 1)

    def pearson(self) -> np.ndarray:
        raw = self._raw("Pearson")
        return np.where(raw == 0, 0, raw / np.sqrt(self.family.variance(*self.parameters, trials=self.trials)))

    def deviance(self) -> np.ndarray:
        family, (first, *others) = self.family, self.parameters
        response = family.response(self.y, self.trials)
        if isinstance(family, MeanFamily) and self.censored is None:
            squares = family.scaled_deviance(response, *self.parameters)
            return np.sign(self._raw("deviance")) * np.sqrt(np.maximum(squares, 0))

        def loglik(eta: Any) -> np.ndarray:
            return np.asarray(jets.log_likelihood(family, response, self.censored, first._replace(eta=eta), *others))

        best = _best_eta(loglik, np.asarray(first.eta), np.std(self.y) if first.link.low < 0 else 1)
        gain = np.maximum(loglik(best) - loglik(np.asarray(first.eta)), 0)
        return np.sign(best - first.eta) * self._direction() * np.sqrt(2 * gain)

    def _direction(self) -> Any:
        """1 where the distribution moves up with the first η, and −1 where it moves down, as with a rate."""
        first, *others = self.parameters
        if self.family.rises or not self.family.offers("mean"):
            return np.sign(first.link.slope(first.eta))
        low, high = (self.family.mean(first._replace(eta=first.eta + step), *others) for step in (0, 1e-3))
        return np.where(np.asarray(high) < low, -1, 1)

    def quantile(self, key: Any) -> np.ndarray:
        """The normal score of a probability drawn evenly from those that the row's value or range spans."""
        family, y = self.family, self.y

        def tails(at: Any) -> Any:
            return tuple(map(np.asarray, family.tails(at, *self.parameters, trials=self.trials)))

        lower, upper = y - 1 if family.discrete else np.where(y == 0, -np.finfo(float).tiny, y), y
        if self.censored is not None:
            exact, *ends = self.censored.range(family.discrete)
            lower, upper = np.where(exact, lower, ends[0]), np.where(exact, upper, ends[1])
        shares = open_uniforms(key, len(self.cases.frame))[self.cases.positions]
        below, above = np.logaddexp(np.log1p(-shares) + tails(lower), np.log(shares) + tails(upper))
        if self.censored is not None and self.censored.entry is not None:
            entry = tails(np.asarray(self.censored.entry))
            below, above = log_between(entry, (below, above)) - entry[1], above - entry[1]
        return np.asarray(normal_score((below, above)))


def _best_eta(loglik: Callable[[np.ndarray], np.ndarray], eta: np.ndarray, unit: Any) -> np.ndarray:
    """The η at which each row's own likelihood peaks, or levels off. A step doubles while it gains, then halves."""
    step, best, grows = np.full_like(eta, unit or 1), loglik(eta), np.ones(eta.shape, bool)
    for _ in range(_MOST_SEARCH_STEPS):
        moved = np.zeros(eta.shape, bool)
        for trial in (eta + step, eta - step):
            gains = (found := loglik(trial)) > best + 1e-15
            eta, best, moved = np.where(gains, trial, eta), np.where(gains, found, best), moved | gains
        grows &= moved
        if np.all((step := np.where(grows, 2 * step, step / 2)) < 1e-8 * (unit or 1)):
            break
    return eta


def residuals(fitted: FitRecord, kind: str, key: Any) -> "pandas.Series":
    one_of("kind", kind, ("quantile", "response", "pearson", "deviance"))
    key = as_key(0 if key is None else key) if kind == "quantile" else None
    rows = Observed.of(fitted, "residuals", key=key)
    if isinstance(rows.family, LabelFamily) and not isinstance(fitted._design.model, Ordinal):
        raise ValueError(
            "These classes have no order, so a residual has no sign. "
            "For how unlikely each label was, use distribution().logpdf(labels)."
        )
    if isinstance(rows.family, LabelFamily) and kind != "quantile":
        raise ValueError(f'Ordered classes have no mean, so no {kind} residual. Use residuals("quantile").')
    if kind in ("pearson", "deviance") and Hooks.of(fitted._design.model).dispersions and rows.censored is None:
        rows = rows.without_dispersion()
    with on_host(float):
        return rows.cases.series(rows.quantile(key) if kind == "quantile" else getattr(rows, kind)(), kind)
