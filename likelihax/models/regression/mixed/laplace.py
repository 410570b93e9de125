"""Laplace's approximation for a regression whose predictors hold random effects, with its derivatives written out.

With s and W a row's slopes and curvatures in η, H = I + Σ a'Wa, and the approximation is ℓ(û) − |û|²/2 − log|H|/2.
Nothing here knows the parameters: derivatives are in each row's fixed predictors and loadings a. Automatic ones would
take many seconds to compile for each new formula.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.linalg.by_row import flipped, summed, times
from likelihax.models import modes
from likelihax.models.regression.mixed.conditional import Conditional, Rates
from likelihax.support.execution.control import is_on_host, xp
from likelihax.support.numerics.linalg import epsilon, sum_across
from likelihax.support.numerics.links import IDENTITY


class Averages(NamedTuple):
    """What an integral's gradient needs, averaged over its nodes. Laplace's approximation has one node: the mode."""

    slopes: Array  # s, (predictors, n)
    moments: Array  # each slot's effect times its predictor's slope, (slots, n)
    effects: Array
    covariances: Array  # −2 times the integral's slope in H, at each row's slots. For one node it is H⁻¹.


class Motion(NamedTuple):
    """Some rates of the rows, and the rates that follow at the mode."""

    rates: Rates
    d_mode: Array
    du: Array  # that in each row's slots
    ds: Array
    dh: Array  # of each row's part of H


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
        else:
            mode = modes.with_derivatives(
                lambda: _mode(given),
                lambda at: given.gradient(at, given.jet(given.parameters(at[index]))[0]),
                lambda at, target: given.precision(given.jet(given.parameters(at[index]))[1]).solve(target),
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
        for j in given.varying:
            link, eta = self.parameters[j]
            unit = xp.rsqrt(xp.sum(xp.abs(self.curvatures[j, j])) / xp.sum(weights)) if link.low < 0 else 1
            step = xp.stop_gradient(epsilon(eta) ** 0.25 * (unit if link is IDENTITY or link.low >= 0 else xp.abs(eta)))
            steps.append(xp.stop_gradient((eta + step) - eta))
        sizes, units = xp.stack(steps), np.eye(len(steps), dtype=bool)[:, :, None]
        firsts, seconds = zip(*(self._curvature_along(sizes * unit) for unit in units), strict=True)

        def added(shares: Array) -> Array:
            total = sum(shares[j, j] / steps[j] ** 2 * second for j, second in enumerate(seconds))
            for j, k in itertools.combinations(range(len(steps)), 2):
                crossed = self._curvature_along(sizes * (units[j] | units[k]))[1] - seconds[j] - seconds[k]
                total = total + shares[j, k] / (steps[j] * steps[k]) * crossed
            return total  # type: ignore[return-value]

        return xp.stack([first / step for first, step in zip(firsts, steps, strict=True)]), added

    def _averages(self) -> tuple[Averages, Callable[[Motion], Averages]]:
        pulled, u, s, precision = self.given.pulled, self.at_rows, self.slopes, self.precision

        def change(motion: Motion) -> Averages:
            is_still = is_on_host() and not motion.dh.any()
            dC = xp.zeros_like(motion.dh) if is_still else precision.change_of_covariances(motion.dh, self.is_rough)
            return Averages(motion.ds, pulled(motion.du, s) + pulled(u, motion.ds), motion.d_mode, dC)

        return Averages(s, pulled(u, s), self.mode, precision.covariances), change

    def expansion(self, *of_rule: Any) -> tuple[Rates, Callable[[Rates], Rates]]:
        """Each row's part of the gradient, and its derivative as the rows move at some rates.

        `of_rule` are the `Averages` of another rule around this mode, and the function that gives their derivatives.
        """
        mean, change_of_averages = of_rule or self._averages()
        given, solve = self.given, self.precision.solve
        a, u, s, C = given.loadings, self.at_rows, self.slopes, mean.covariances
        index, collected, pulled = given.effects.index, given.collected, given.pulled
        (T, fourth), W_varying = self._higher_derivatives(), given.of_varying(self.curvatures)
        W_pairs, T_pairs = given.of_pairs(W_varying), given.of_varying(flipped(T))

        def weighted(pairs: Array, by_predictor: Array) -> Array:
            """(slots, n), from numbers for each pair of varying predictors, and for each slot and such a predictor."""
            return sum_across((given.at_slots(pairs) * by_predictor).swapaxes(1, 2))

        def of_volume(variances: Array) -> Array:
            """The integral's slope in each predictor, through W and so through H."""
            return -xp.sum(variances[:, :, None] * T_pairs, axis=(0, 1)) / 2

        # The mode moves with the parameters, and the volume with the mode: v is the adjoint of that.
        # The gradient in the effects is 0 but for rounding, which would drown the slopes where the rows pin them down.
        Ca = given.times_each(C, a)
        V = collected(a[:, None] * Ca)  # the covariances of the varying predictors
        t = of_volume(V)
        v = solve(given.scattered(pulled(a, mean.slopes + t)) - mean.effects)[index]
        delta = collected(a * v)
        e = t - times(flipped(W_varying), delta)
        scores = Rates(mean.slopes + e, mean.moments + pulled(u, e) + pulled(v, s) - weighted(W_pairs, Ca))
        Q = functools.cache(lambda: -fourth(V) / 2)

        # From here on, a name that starts with d is the derivative of the one without.
        def change(rates: Rates) -> Rates:
            da = rates.loadings
            direct = rates.fixed + given.into_all(collected(da * u))
            d_mode = solve(given.scattered(pulled(da, s) - a * given.at_slots(times(W_varying, direct))))
            du = d_mode[index]
            d_eta = direct + given.into_all(collected(a * du))
            ds, dW = -times(self.curvatures, d_eta), times(T, d_eta)
            dW_pairs = given.of_pairs(dW)
            half = (given.between_slots(dW_pairs) * (a / 2) + given.between_slots(W_pairs) * da) * a[:, None]
            dh = half + flipped(half)
            d_mean = change_of_averages(Motion(rates, d_mode, du, ds, dh))
            dCa = given.times_each(d_mean.covariances, a) + given.times_each(C, da)
            dt = of_volume(collected(a[:, None] * dCa + da[:, None] * Ca)) + times(Q(), d_eta)
            d_pulls = pulled(da, mean.slopes + t) + pulled(a, d_mean.slopes + dt) - times(dh, v)
            dv = solve(given.scattered(d_pulls) - d_mean.effects)[index]
            de = dt - times(flipped(dW), delta) - times(flipped(W_varying), collected(da * v + a * dv))
            of_loadings = d_mean.moments + pulled(u, de) + pulled(du, e) + pulled(dv, s) + pulled(v, ds)
            of_loadings = of_loadings - weighted(W_pairs, dCa) - weighted(dW_pairs, Ca)
            return Rates(d_mean.slopes + de, of_loadings)

        if not is_on_host():
            Q()  # It must not first be made inside a loop over directions.
        return scores, change
