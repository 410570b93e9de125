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
    effects: Array  # u, (effects,)
    covariances: Array  # −2 times the integral's slope in H, at each row's slots. For one node it is H⁻¹.


class Motion(NamedTuple):
    """Derivatives along one direction: of the rows' fixed predictors and loadings, and of what follows at the mode."""

    rates: Rates
    d_mode: Array  # of û, (effects,)
    du: Array  # of û in each row's slots, (slots, n)
    ds: Array  # of the slopes, (predictors, n)
    dh: Array  # of each row's part of H


def _mode(given: Conditional) -> Array:
    """û: the effects that maximise the joint log-density, by Newton's method in each block."""
    effects = given.effects

    def evaluate(u: Array, cautious: Array) -> modes.Trial:
        parameters = given.parameters(u[effects.index])
        slopes, curvatures = given.jet(parameters)
        if effects.bin_size:  # Only a bin's factorisation can fail.
            positive_diagonal = xp.abs(curvatures) * xp.eye(len(slopes), dtype=u.dtype)[:, :, None]
            curvatures = xp.where(cautious[effects.blocks], positive_diagonal, curvatures)
        gradient = given.gradient(u, slopes)
        step = given.precision(curvatures).solve(gradient)
        value = given.by_block(given.logs(parameters), -(u**2) / 2)
        return modes.Trial(value, step, summed(step * gradient, effects.owners, len(value)))

    start = xp.zeros(len(effects.owners), given.loadings.dtype)
    return modes.search(evaluate, start, effects.owners, len(effects.sizes))


class Laplace:
    """Laplace's approximation: the effects' mode û, the rows' derivatives there, and the factorised H.

    With `is_rough`, second derivatives neglect how rows share their effects. The value and the gradient stay exact.
    """

    def __init__(self, given: Conditional, is_rough: bool = False) -> None:
        self.given, self.is_rough, index = given, is_rough, given.effects.index
        if given.is_quadratic:
            slopes, curvatures = given.jet(given.fixed)
            self.precision = given.precision(curvatures)
            mode = self.precision.solve(given.gradient(xp.zeros((), slopes.dtype), slopes))
        else:
            mode = modes.with_derivatives(
                lambda: _mode(given),
                lambda u: given.gradient(u, given.jet(given.parameters(u[index]))[0]),
                lambda u, target: given.precision(given.jet(given.parameters(u[index]))[1]).solve(target),
            )
        self.mode, self.at_rows = mode, mode[index]
        self.parameters = given.parameters(self.at_rows)
        self.slopes, self.curvatures = given.jet(self.parameters)
        if not given.is_quadratic:
            self.precision = given.precision(self.curvatures)

    def terms(self) -> Array:
        """(blocks,): ℓ(û) − |û|²/2 − log|H|/2 for each block; NaN where there is no strict mode."""
        return self.given.by_block(
            self.given.logs(self.parameters), -(self.mode**2 + xp.log(self.precision.pivots)) / 2
        )

    def _curvature_along(self, steps: Array) -> tuple[Array, Array]:
        """The first and second differences of W, over these steps in the varying predictors."""
        behind, ahead = (self.given.jet(self.given.moved(self.parameters, side * steps))[1] for side in (-1, 1))
        return (ahead - behind) / 2, ahead + behind - 2 * self.curvatures

    def _higher_derivatives(self) -> tuple[Array, Callable[[Array], Array]]:
        """T = ∂W/∂η for each varying predictor; and the function from weights V to Σⱼₖ Vⱼₖ·∂²W/∂ηⱼ∂ηₖ.

        Differences of the curvatures keep nine digits, and serve any family.
        """
        given, weights, steps = self.given, self.given.effects.weights, []
        for j in given.varying:
            link, eta = self.parameters[j]
            # A predictor with units steps in proportion to one row's deviation, or under an inverse link to itself.
            unit = xp.rsqrt(xp.sum(xp.abs(self.curvatures[j, j])) / xp.sum(weights)) if link.low < 0 else 1
            scale = unit if link is IDENTITY or link.low >= 0 else xp.abs(eta)
            step = xp.stop_gradient(epsilon(eta) ** 0.25 * scale)
            steps.append(xp.stop_gradient((eta + step) - eta))  # The step as it is after rounding.
        sizes, units = xp.stack(steps), np.eye(len(steps), dtype=bool)[:, :, None]
        firsts, seconds = zip(*(self._curvature_along(sizes * unit) for unit in units), strict=True)

        def contracted_fourth(V: Array) -> Array:
            total = sum(V[j, j] / steps[j] ** 2 * second for j, second in enumerate(seconds))
            for j, k in itertools.combinations(range(len(steps)), 2):
                crossed = self._curvature_along(sizes * (units[j] | units[k]))[1] - seconds[j] - seconds[k]
                total = total + V[j, k] / (steps[j] * steps[k]) * crossed
            return total  # type: ignore[return-value]

        return xp.stack([first / step for first, step in zip(firsts, steps, strict=True)]), contracted_fourth

    def _averages(self) -> tuple[Averages, Callable[[Motion], Averages]]:
        """The `Averages` of one node at the mode, and the function that gives their derivatives."""
        pulled, precision = self.given.pulled, self.precision
        u, s = self.at_rows, self.slopes

        def change(motion: Motion) -> Averages:
            is_constant = is_on_host() and not motion.dh.any()
            dC = xp.zeros_like(motion.dh) if is_constant else precision.change_of_covariances(motion.dh, self.is_rough)
            return Averages(motion.ds, pulled(motion.du, s) + pulled(u, motion.ds), motion.d_mode, dC)

        return Averages(s, pulled(u, s), self.mode, precision.covariances), change

    def expansion(self, *of_rule: Any) -> tuple[Rates, Callable[[Rates], Rates]]:
        """Each row's part of the gradient, and its derivative as the rows move at some rates.

        `of_rule` are the `Averages` of another rule around this mode, and the function that gives their derivatives.
        """
        mean, change_of_averages = of_rule or self._averages()
        given, solve, index = self.given, self.precision.solve, self.given.effects.index
        collected, pulled = given.collected, given.pulled
        a, u, s, C = given.loadings, self.at_rows, self.slopes, mean.covariances
        T, fourth = self._higher_derivatives()
        W_varying = given.of_varying(self.curvatures)
        W_pairs, T_pairs = given.of_pairs(W_varying), given.of_varying(flipped(T))

        def weighted(pairs: Array, by_predictor: Array) -> Array:
            """(slots, n): Σⱼ pairs[the slot's predictor, j]·by_predictor[slot, j], over the varying predictors j."""
            return sum_across((given.at_slots(pairs) * by_predictor).swapaxes(1, 2))

        def of_volume(variances: Array) -> Array:
            """−Σⱼₖ Vⱼₖ·∂Wⱼₖ/∂η/2: the integral's slope in each predictor, through W and so through H."""
            return -xp.sum(variances[:, :, None] * T_pairs, axis=(0, 1)) / 2

        # At a fixed mode: t is the slope of the volume term −log|H|/2 in η.
        Ca = given.times_each(C, a)
        V = collected(a[:, None] * Ca)  # a'Ca: the covariances of the varying predictors
        t = of_volume(V)

        # The mode moves with the parameters, and the volume with the mode. The adjoint of that is v = H⁻¹(Σ a·t + g).
        # g = Σ a·s − û is 0 but for rounding, which left out would drown the slopes where the rows pin the effects.
        v = solve(given.scattered(pulled(a, mean.slopes + t)) - mean.effects)[index]
        delta = collected(a * v)  # a'v
        e = t - times(flipped(W_varying), delta)  # t − W·a'v: all that the volume adds to the slope in η

        # The gradient is s + e in the fixed predictors, and u·s + u·e + v·s − W·Ca in the loadings.
        scores = Rates(mean.slopes + e, mean.moments + pulled(u, e) + pulled(v, s) - weighted(W_pairs, Ca))
        Q = functools.cache(lambda: -fourth(V) / 2)  # ∂t/∂η at a fixed V, which only second derivatives need

        # From here on, a name that starts with d is the derivative of the one without.
        def change(rates: Rates) -> Rates:
            # The mode keeps g = 0, so dû = H⁻¹ Σ (da·s − a·W·direct), where `direct` is dη at a fixed mode.
            da = rates.loadings
            direct = rates.fixed + given.into_all(collected(da * u))
            d_mode = solve(given.scattered(pulled(da, s) - a * given.at_slots(times(W_varying, direct))))
            du = d_mode[index]

            # The rows follow: ds = −W·dη and dW = T·dη. Each adds h = a'Wa to H.
            d_eta = direct + given.into_all(collected(a * du))
            ds, dW = -times(self.curvatures, d_eta), times(T, d_eta)
            dW_pairs = given.of_pairs(dW)
            half_dh = (given.between_slots(dW_pairs) * (a / 2) + given.between_slots(W_pairs) * da) * a[:, None]
            dh = half_dh + flipped(half_dh)
            d_mean = change_of_averages(Motion(rates, d_mode, du, ds, dh))

            # The product rule, on each line of the gradient in turn.
            dCa = given.times_each(d_mean.covariances, a) + given.times_each(C, da)
            dt = of_volume(collected(a[:, None] * dCa + da[:, None] * Ca)) + times(Q(), d_eta)
            dv_target = pulled(da, mean.slopes + t) + pulled(a, d_mean.slopes + dt) - times(dh, v)
            dv = solve(given.scattered(dv_target) - d_mean.effects)[index]
            de = dt - times(flipped(dW), delta) - times(flipped(W_varying), collected(da * v + a * dv))
            of_loadings = d_mean.moments + pulled(u, de) + pulled(du, e) + pulled(dv, s) + pulled(v, ds)
            of_loadings = of_loadings - weighted(W_pairs, dCa) - weighted(dW_pairs, Ca)
            return Rates(d_mean.slopes + de, of_loadings)

        if not is_on_host():
            Q()  # Cached inside a traced loop over directions, its tracer would leak.
        return scores, change
