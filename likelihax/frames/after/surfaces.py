"""A *surface* is a fit as a function of rows, with gradients in its parameters. This is a regression's."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from likelihax.densities.family import Family
from likelihax.frames import encoding
from likelihax.frames.after.classifier_surface import ClassifierSurface
from likelihax.frames.after.estimates import Estimates, Inputs, Linearised
from likelihax.frames.after.ordinal import OrdinalSurface
from likelihax.frames.design.wide import Wide
from likelihax.frames.encoding import is_regression
from likelihax.frames.record import FitRecord
from likelihax.models.regression.ordinal import Ordinal
from likelihax.models.regression.regression import Regression
from likelihax.models.survival.cox import Cox
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.inputs.sparse import is_scipy_sparse
from likelihax.support.numerics.links import LINKS, Link, Parameter


class ParameterEntries(NamedTuple):
    """A family's parameter, and where its predictor's coefficients lie among the flat ones."""

    link: Link
    coef: np.ndarray
    intercept: np.ndarray  # one position, or none


class Predictors(NamedTuple):
    """Some rows' columns and linear predictor for each of the family's parameters, and the fit that each row is of."""

    x: list[np.ndarray]
    etas: list[np.ndarray]
    members: np.ndarray


@dataclasses.dataclass(frozen=True)
class RegressionSurface:
    """A regression's distribution in each row, on the host.

    Gradients are by central differences in each η, since a quantile or a sum has no derivatives.
    """

    family: Family
    slots: Mapping[str, ParameterEntries]
    estimates: Estimates

    classes = None

    def predictors(self, inputs: Inputs, members: np.ndarray, intercepts: bool = True) -> Predictors:
        """The rows' η = x·coef + intercept + offset for each parameter, at the estimates of each row's own fit."""
        first, theta = next(iter(self.slots)), self.estimates.theta
        matrices, *others = (part if isinstance(part, Mapping) else {first: part} for part in inputs)
        offsets = others[0] if others else {}
        given = (matrices.get(name, np.empty((len(members), 0))) for name in self.slots)
        x = [matrix.values if isinstance(matrix, Wide) else np.asarray(matrix) for matrix in given]
        etas = []
        for matrix, (name, slot) in zip(x, self.slots.items(), strict=True):
            coef = theta[:, slot.coef]
            eta = matrix @ coef[0] if len(theta) == 1 else np.sum(matrix * coef[members], axis=1)
            etas.append(eta + intercepts * theta[:, slot.intercept].sum(axis=1)[members] + offsets.get(name, 0))
        return Predictors(x, etas, members)

    def parameters(self, etas: list[Any]) -> tuple[Parameter, ...]:
        return tuple(Parameter(slot.link, eta) for slot, eta in zip(self.slots.values(), etas, strict=True))

    def distribution(self, inputs: Inputs, members: np.ndarray) -> tuple[Family, tuple[Parameter, ...]]:
        """The family, and its parameters in each row."""
        return self.family, self.parameters(self.predictors(inputs, members).etas)

    def mean(self, inputs: Inputs, members: np.ndarray) -> Linearised:
        """Each row's mean, and its gradient."""
        return self.linearised(self.family.mean, self.predictors(inputs, members))

    def linearised(self, function: Callable[..., Any], rows: Predictors) -> Linearised:
        """The values (n, 1) of an elementwise function of the family's parameters, and their gradients (n, 1, p)."""
        values, slopes = self._differences(function, rows.etas, self._units(rows), rows.members)
        return values[:, None], self.gradient(rows.x, slopes)

    def slope(self, inputs: Inputs, changes: Inputs, members: np.ndarray) -> Linearised:
        """The mean's derivative as the inputs move at the rates `changes`, and the gradient of that."""
        rows, moves = self.predictors(inputs, members), self.predictors(changes, members, intercepts=False)
        units = self._units(rows)
        speed = np.max(np.abs(moves.etas) / units, axis=0)
        step = self._eps**0.25 / np.where(speed > 0, speed, 1)
        behind, slopes, ahead = (
            self._differences(self.family.mean, list(rows.etas + side * step * moves.etas), units, members)[1]
            for side in (-1, 0, 1)
        )
        gradient = self.gradient(rows.x, (ahead - behind) / (2 * step)) + self.gradient(moves.x, slopes, False)
        return np.sum(slopes * moves.etas, axis=0)[:, None], gradient

    def gradient(self, x: list[np.ndarray], slopes: Any, intercepts: bool = True) -> np.ndarray:
        """(n, 1, p): the gradient in the flat parameters, by the chain rule from the slopes in each η."""
        gradient = np.zeros((x[0].shape[0], 1, self.estimates.theta.shape[1]))
        for slot, matrix, slope in zip(self.slots.values(), x, slopes, strict=True):
            gradient[:, 0, slot.coef] = slope[:, None] * _dense(matrix)
            gradient[:, 0, slot.intercept] = intercepts * slope[:, None]
        return gradient

    def gradient_of_eta(self, x: list[np.ndarray], name: str) -> np.ndarray:
        """(n, 1, p): the gradient of one parameter's linear predictor."""
        return self.gradient(x, [np.full(x[0].shape[0], float(other == name)) for other in self.slots])

    @property
    def _eps(self) -> float:
        """The machine epsilon of the family's functions. A user's function computes in JAX's precision."""
        return float(np.finfo(jax.dtypes.canonicalize_dtype(float) if has_user_code(self.family) else float).eps)

    def _units(self, rows: Predictors) -> np.ndarray:
        """How far each η can go before much changes: 1 if it has no units, and else about one row's deviation."""
        variances = np.diagonal(self.estimates.cov, 0, 1, 2) * self.estimates.n_obs[:, None]
        units = np.ones((len(self.slots), len(rows.members)))
        for unit, slot, x, eta in zip(units, self.slots.values(), rows.x, rows.etas, strict=True):
            if slot.link.low < 0:
                variance = variances[:, slot.intercept].sum(axis=1)[rows.members]
                variance = variance + np.sum(_dense(x) ** 2 * variances[:, slot.coef][rows.members], axis=1)
                size = (
                    np.abs(eta) if slot.link is LINKS["inverse"] else np.maximum(np.sqrt(variance), np.abs(eta) / 1e4)
                )
                unit[:] = np.where(size > 0, size, 1)
        return units

    def _differences(
        self, function: Callable[..., Any], etas: list[np.ndarray], units: np.ndarray, members: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The function's values (n,), and its slopes in each η (predictors, n) by central differences."""
        count = len(etas)
        sides = np.hstack([np.zeros((count, 1)), np.eye(count), -np.eye(count)])
        points = np.array(etas)[:, None] + sides[..., None] * (self._eps ** (1 / 3) * units)[:, None]
        values = np.broadcast_to(np.asarray(function(*self.parameters(list(points))), float), points.shape[1:])
        varied = np.arange(count)
        ahead, behind = 1 + varied, 1 + count + varied
        slopes = (values[ahead] - values[behind]) / (points[varied, ahead] - points[varied, behind])
        # On its bound a parameter has made the family a simpler one, and is held there, as for the others' errors.
        on_bound = np.array([self.estimates.on_bound[:, slot.intercept].any(axis=1) for slot in self.slots.values()])
        return values[0], np.where(on_bound[:, members], 0, slopes)


def _dense(x: Any) -> np.ndarray:
    """x as a dense array, which only a block of rows has room for."""
    return x.toarray() if is_scipy_sparse(x) else x


Surface = RegressionSurface | ClassifierSurface


def surface_of(fitted: FitRecord, caller: str, with_errors: bool = True, warns: bool = True) -> Surface:
    """The surface of a regression or a classifier. That of a mixed model leaves out its random effects."""
    model, layout = fitted._design.model, fitted.result._labels.layout
    if not is_regression(model) and not encoding.is_classifier(model):
        raise TypeError(
            f"{caller} needs the distribution of a response, and this model only gives a log-likelihood. Use a "
            "classifier, a GLM, or lhx.Regression(lhx.family(your_log_density, links))."
        )
    if is_regression(model):
        return regression_surface(fitted, caller, with_errors, warns)
    assert fitted.classes is not None
    view = OrdinalSurface if type(model) is Ordinal else ClassifierSurface
    return view(model, layout, fitted.classes, Estimates.of(fitted, caller, with_errors, warns))


def require_distribution(fitted: FitRecord, caller: str) -> None:
    """Raise for Cox's model, which gives the response no distribution."""
    if isinstance(fitted._design.model, Cox):
        raise TypeError(
            f"{caller} needs the response's distribution, which Cox's model leaves open. See proportionality() and "
            'predictions(of="survival", at=...), or fit lhx.Regression("weibull").'
        )


def regression_surface(fitted: FitRecord, caller: str, with_errors: bool, warns: bool) -> RegressionSurface:
    """The surface of a regression, with its flat parameters named as `Regression` would name them."""
    model, layout = fitted._design.model, fitted.result._labels.layout
    estimates = Estimates.of(fitted, caller, with_errors, warns)
    family, links = model._family, model._links
    positions, none = {leaf.path: leaf.positions.ravel() for leaf in layout.leaves}, np.zeros(0, int)
    if not isinstance(model, Regression):
        positions = {f"{next(iter(links))}.{path}": entries for path, entries in positions.items()}
        if "mean.dispersion" in positions:
            entry = positions[f"{list(links)[1]}.intercept"] = positions["mean.dispersion"]
            estimates = _with_log(estimates, entry[0], model._family.dispersion_power)
    slots = {
        name: ParameterEntries(LINKS[link], *(positions.get(f"{name}.{part}", none) for part in ("coef", "intercept")))
        for name, link in links.items()
    }
    return RegressionSurface(family, slots, estimates)


def _with_log(estimates: Estimates, entry: int, power: int) -> Estimates:
    """The estimates with a GLM's dispersion φ as `Regression` holds it, log(φ)/power; and their covariance to match."""
    theta, slopes = estimates.theta.copy(), np.ones_like(estimates.theta)
    with np.errstate(all="ignore"):
        theta[:, entry], slopes[:, entry] = np.log(theta[:, entry]) / power, 1 / (power * theta[:, entry])
        return estimates._replace(theta=theta, cov=np.nan_to_num(estimates.cov * slopes[:, None] * slopes[..., None]))
