"""Laplace's approximation for a regression whose predictors hold random effects, with its derivatives written out.

Row i has the predictors η = fixed + Σ aₖuₖ, with a loading aₖ for each slot. With s and W its slopes and curvatures in
η, H = I + Σ a'Wa, and the approximation is ℓ(û) − |û|²/2 − log|H|/2. Nothing here knows the parameters: derivatives
are in each row's `fixed` and `loadings`. Automatic ones would take many seconds to compile for each new formula.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.pipeline.implicit import without_derivatives
from likelihax.models.linear import jets
from likelihax.models.linear.regression import Regression, RegressionRows
from likelihax.models.mixed import modes
from likelihax.models.mixed.by_row import flipped, summed, times
from likelihax.models.mixed.effects import Effects
from likelihax.models.mixed.precision import Precision
from likelihax.support.execution.control import is_on_host, xp
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.numerics.links import IDENTITY, Parameter


class Rates(NamedTuple):
    """Derivatives in each row's predictors and loadings, or the rates at which those move."""

    fixed: Array  # (predictors, n)
    loadings: Array  # (slots, n)


class Conditional(NamedTuple):
    """The rows' likelihood, given the effects."""

    regression: Regression
    rows: RegressionRows
    fixed: tuple[Parameter, ...]
    loadings: Array
    targets: tuple[int, ...]  # each slot's predictor
    effects: Effects
    ties: Any

    @property
    def varying(self) -> np.ndarray:
        """The predictors that have effects."""
        return np.unique(self.targets)

    @property
    def is_quadratic(self) -> bool:
        """Then one Newton step finds the mode, and the approximation is exact."""
        return self.regression.is_linear and not any(self.targets) and self.rows.censored is None

    def collected(self, slots: Array) -> Array:
        """The first axis, added up from the slots to the `varying` predictors."""
        if len(self.varying) == 1:
            return slots if len(slots) == 1 else xp.sum(slots, axis=0, keepdims=True)
        return xp.stack([xp.sum(slots[np.equal(self.targets, own)], axis=0) for own in self.varying])

    def at_slots(self, varying: Array) -> Array:
        """The first axis, from those predictors to the slots. A lone one is left to broadcast."""
        return varying if len(varying) == 1 else varying[np.searchsorted(self.varying, self.targets)]

    def of_varying(self, predictors: Array) -> Array:
        return predictors[self.targets[0]][None] if len(self.varying) == 1 else predictors[self.varying]

    def between_slots(self, varying: Array) -> Array:
        """From (varying, predictors, n) to (slots, slots, n)."""
        return self.at_slots(flipped(self.at_slots(self.of_varying(flipped(varying)))))

    def scattered(self, slots: Array) -> Array:
        return summed(slots, self.effects.index, len(self.effects.owners))

    def by_block(self, of_rows: Array, of_effects: Array) -> Array:
        count = len(self.effects.sizes)
        return summed(of_rows, self.effects.blocks, count) + summed(of_effects, self.effects.owners, count)

    def moved(self, parameters: tuple[Parameter, ...], moves: Array) -> tuple[Parameter, ...]:
        changes = dict(zip(self.varying.tolist(), moves, strict=True))
        return tuple(
            own._replace(eta=own.eta + changes[j]) if j in changes else own for j, own in enumerate(parameters)
        )

    def parameters(self, at_rows: Array) -> tuple[Parameter, ...]:
        """From the effects in each row's slots."""
        return self.moved(self.fixed, self.collected(self.loadings * at_rows))

    def logs(self, parameters: tuple[Parameter, ...]) -> Array:
        logs = jets.log_likelihood(self.regression.family, *self.rows[2:], *parameters)
        return self.effects.weights * self.regression._nan_outside(parameters, logs)

    def jet(self, parameters: tuple[Parameter, ...]) -> tuple[Array, Array]:
        """s and W, weighted."""
        (slopes, bends), weights = (
            jets.of_rows(self.regression.family, *self.rows[2:], *parameters),
            self.effects.weights,
        )
        return xp.stack([weights * own for own in slopes]), xp.stack(
            [xp.stack([weights * own for own in row]) for row in bends]
        )

    def gradient(self, effects: Array, slopes: Array) -> Array:
        return self.scattered(self.loadings * self.at_slots(self.of_varying(slopes))) - effects

    def precision(self, curvatures: Array) -> Precision:
        between = self.between_slots(self.of_varying(curvatures))
        return Precision(self.effects, between * self.loadings * self.loadings[:, None], self.ties)


def _mode(given: Conditional) -> Array:
    effects = given.effects

    def evaluate(at: Array, cautious: Array) -> modes.Trial:
        parameters = given.parameters(at[effects.index])
        slopes, curvatures = given.jet(parameters)
        if effects.bin_size:  # Only a bin's factorisation can fail.
            apart = xp.abs(curvatures) * xp.eye(len(slopes), dtype=at.dtype)[:, :, None]
            curvatures = xp.where(cautious[effects.blocks], apart, curvatures)
        step = given.precision(curvatures).solve(gradient := given.gradient(at, slopes))
        value = given.by_block(given.logs(parameters), -(at**2) / 2)
        return modes.Trial(value, step, summed(step * gradient, effects.owners, len(value)))

    start = xp.zeros(len(effects.owners), given.loadings.dtype)
    return modes.search(evaluate, start, effects.owners, len(effects.sizes))


class Laplace:
    """At the effects' mode."""

    def __init__(self, given: Conditional, is_rough: bool = False) -> None:
        self.given, self.is_rough, index = given, is_rough, given.effects.index
        if given.is_quadratic:
            slopes, curvatures = given.jet(given.fixed)
            self.precision = given.precision(curvatures)
            mode = self.precision.solve(given.gradient(xp.zeros((), slopes.dtype), slopes))
        elif is_on_host():
            mode = _mode(given)
        else:
            found = without_derivatives(lambda _: _mode(given), ())
            mode = modes.with_derivatives(
                found,
                lambda at: given.gradient(at, given.jet(given.parameters(at[index]))[0]),
                lambda target: given.precision(given.jet(given.parameters(found[index]))[1]).solve(target),
            )
        self.mode, self.at_rows = mode, mode[index]
        self.parameters = given.parameters(self.at_rows)
        self.slopes, self.curvatures = given.jet(self.parameters)
        if not given.is_quadratic:
            self.precision = given.precision(self.curvatures)

    def terms(self) -> Array:
        """One for each block; NaN where there is no strict mode."""
        return self.given.by_block(
            self.given.logs(self.parameters), -(self.mode**2 + xp.log(self.precision.pivots)) / 2
        )

    def _curvature_along(self, steps: Array) -> tuple[Array, Array]:
        """The first and second differences of W, over these steps in the varying predictors."""
        behind, ahead = (self.given.jet(self.given.moved(self.parameters, side * steps))[1] for side in (-1, 1))
        return (ahead - behind) / 2, ahead + behind - 2 * self.curvatures

    def _higher_derivatives(self) -> tuple[Array, Callable[[Array], Array]]:
        """∂W/∂η for each varying predictor, and a function that adds ∂²W/∂η∂η over pairs of them, with weights.

        Differences of the curvatures keep nine digits, and serve any family.
        """
        given, weights, steps = self.given, self.given.effects.weights, []
        for own in given.varying:
            link, eta = self.parameters[own]
            unit = xp.rsqrt(xp.sum(xp.abs(self.curvatures[own, own])) / xp.sum(weights)) if link.low < 0 else 1
            step = xp.stop_gradient(epsilon(eta) ** 0.25 * (unit if link is IDENTITY or link.low >= 0 else xp.abs(eta)))
            steps.append(xp.stop_gradient((eta + step) - eta))
        sizes, units = xp.stack(steps), np.eye(len(steps), dtype=bool)[:, :, None]
        firsts, seconds = zip(*(self._curvature_along(sizes * unit) for unit in units), strict=True)

        def added(shares: Array) -> Array:
            total = sum(shares[j, j] / steps[j] ** 2 * own for j, own in enumerate(seconds))
            for j, k in itertools.combinations(range(len(steps)), 2):
                crossed = self._curvature_along(sizes * (units[j] | units[k]))[1] - seconds[j] - seconds[k]
                total = total + shares[j, k] / (steps[j] * steps[k]) * crossed
            return total  # type: ignore[return-value]

        return xp.stack([own / step for own, step in zip(firsts, steps, strict=True)]), added

    def expansion(self) -> tuple[Rates, Callable[[Rates], Rates]]:
        """Each row's part of the gradient, and its derivative as the rows move at some rates."""
        given, precision, a, u, s, W = (
            self.given,
            self.precision,
            self.given.loadings,
            self.at_rows,
            self.slopes,
            self.curvatures,
        )
        index, collected, at_slots, of_varying = given.effects.index, given.collected, given.at_slots, given.of_varying
        (T, fourth), C, W_varying = self._higher_derivatives(), precision.covariances, of_varying(W)
        W_slots, T_pairs = given.between_slots(W_varying), of_varying(flipped(T))

        def pulled(loadings: Array, predictors: Array) -> Array:
            return loadings * at_slots(of_varying(predictors))

        def spread(between: Array) -> Array:
            """To pairs of varying predictors."""
            return collected(flipped(collected(between)))

        def of_volume(variances: Array) -> Array:
            """The slope of −log|H|/2 in each predictor, through W."""
            return -xp.sum(variances[:, :, None] * T_pairs, axis=(0, 1)) / 2

        def into_all(moves: Array) -> Array:
            rows = dict(zip(given.varying.tolist(), moves, strict=True))
            return xp.stack([rows.get(j, xp.zeros_like(moves[0])) for j in range(len(s))])

        # The mode moves with the parameters, and the volume with the mode: v is the adjoint of that.
        # The gradient in the effects is 0 but for rounding, which would drown the slopes where the rows pin them down.
        outer = a * a[:, None]
        V = spread(C * outer)
        t = of_volume(V)
        v = precision.solve(given.scattered(pulled(a, s + t)) - self.mode)[index]
        delta = collected(a * v)
        e = s + t - times(flipped(W_varying), delta)
        scores = Rates(e, pulled(u, e) + pulled(v, s) - times(C * W_slots, a))
        Q = functools.cache(lambda: -fourth(V) / 2)

        # From here on, a name that starts with d is the derivative of the one without.
        def change(rates: Rates) -> Rates:
            da = rates.loadings
            direct = rates.fixed + into_all(collected(da * u))
            d_mode = precision.solve(given.scattered(pulled(da, s) - a * at_slots(times(W_varying, direct))))
            du = d_mode[index]
            d_eta = direct + into_all(collected(a * du))
            ds, dW = -times(W, d_eta), times(T, d_eta)
            dW_slots, d_outer = given.between_slots(dW), da * a[:, None] + a * da[:, None]
            dh = dW_slots * outer + W_slots * d_outer
            dC = (
                xp.zeros_like(C)
                if is_on_host() and not dh.any()
                else precision.change_of_covariances(dh, self.is_rough)
            )
            dt = of_volume(spread(dC * outer + C * d_outer)) + times(Q(), d_eta)
            dv = precision.solve(given.scattered(pulled(da, s + t) + pulled(a, ds + dt) - times(dh, v)) - d_mode)[index]
            de = ds + dt - times(flipped(dW), delta) - times(flipped(W_varying), collected(da * v + a * dv))
            of_loadings = pulled(u, de) + pulled(du, e) + pulled(dv, s) + pulled(v, ds)
            return Rates(de, of_loadings - times(dC * W_slots + C * dW_slots, a) - times(C * W_slots, da))

        if not is_on_host():
            Q()  # It must not first be made inside a loop over directions.
        return scores, change
