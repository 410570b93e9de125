"""Profile-likelihood intervals.

The entry is not fixed, which only some constraints allow. It is pulled to a target by a stiff spring: wherever it comes
to rest, the other parameters are at their best for that value, so the point is exactly on the profile, and the
spring's tension is the profile's slope.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.implicit import follow, without_derivatives
from likelihax.engine.intervals import Range, normal_quantile
from likelihax.engine.objective import Objective
from likelihax.engine.penalties import Lasso, Penalty, Site
from likelihax.engine.pipeline import solve
from likelihax.engine.planning import DEFAULT_MAX_STEPS
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import Loglik
from likelihax.engine.result import Fit
from likelihax.engine.status import FitWarning, Status
from likelihax.inference.refit import refit
from likelihax.support.arrays import warn
from likelihax.support.linalg import epsilon
from likelihax.support.trees import is_traced, loop, node, select, static

_MOST_FITS = 60
_STIFFNESS = 100  # the distance to the target, in the spring's standard deviations


@node
class Profile:
    """A limit that the likelihood never reaches is the constraint's bound, or infinite."""

    low: Array
    high: Array
    estimate: Array
    name: str = static()
    level: float = static()


def profile(
    loglik: Loglik, result: Fit, data: Any, name: str, level: float = 0.95, *, weights: Any = None, penalty: Any = None
) -> Profile:
    """The values c of one entry for which 2·(max ℓ − max ℓ given entry = c) stays under the χ²₁ quantile at `level`.

    ℓ includes the fit's penalty. It works on a bound and under separation, where Wald intervals do not exist. A limit
    that could not be found is NaN, with a warning.

    >>> model, x = lhx.Bernoulli(), [1, 0, 0, 0, 0, 0, 0, 0, 0, 0]
    >>> interval = lhx.profile(model, lhx.fit(model, None, x), x, "prob[0]")
    >>> print(f"{interval.low:.6f} {interval.high:.6f}")
    0.005991 0.371636
    """
    z = normal_quantile(level)
    problem, compiler, matches = refit("profile", loglik, result, data, weights, penalty, stderr=False)
    layout = problem.plan.layout
    entries = np.flatnonzero(layout.mask([name], "profile"))
    if len(entries) != 1:
        example = f", such as {layout.names[entries[0]]!r}" if len(entries) else ""
        raise ValueError(f"profile takes one entry{example}, but {name!r} has {len(entries)}.")
    if problem.chart.fixed[entries[0]]:
        raise ValueError(f"{name} is fixed in this fit, so it has no interval. Fit again without lhx.fixed() on it.")
    if problem.penalties_of(Lasso):
        raise ValueError("A profile under lasso is no confidence interval. Use lhx.bootstrap, or fit with ridge.")
    if not is_traced(result.status) and np.asarray(result.status) >= Status.MAX_STEPS:
        result.check()
    if problem.plan.method in ("closed_form", "em"):
        method = "newton" if problem.plan.hessian else "lbfgs"
        problem = dataclasses.replace(problem, max_steps=np.int32(DEFAULT_MAX_STEPS[method])).replanned(method=method)

    entry = int(entries[0])
    low, high, estimate = compiler.run(
        _limits, problem, result, matches, np.asarray(z, problem.plan.dtype), entry=entry
    )
    if not is_traced(low) and np.isnan([low, high]).any():
        warn(
            f"A profile limit of {layout.names[entry]} could not be found, and is NaN. On the way the fits failed, "
            "jumped, or rose above the estimate's likelihood. "
            "Look for a better maximum with starts=10, or use lhx.bootstrap.",
            FitWarning,
        )
    return Profile(low, high, estimate, layout.names[entry], level)


def _is_usable(result: Any) -> Array:
    """Separated and singular fits are at the top of their likelihood too."""
    return (result.status < Status.MAX_STEPS.value) & jnp.isfinite(result.objective)


@dataclasses.dataclass(frozen=True)
class _Spring(Penalty):
    entry: int
    limits: Range
    target: Array
    spread: Array

    def stretch(self, theta: Array) -> Array:
        return (self.target - self.limits.to_line(theta[self.entry])) / self.spread

    def value(self, site: Site) -> Array:
        return self.stretch(site.theta) ** 2 / 2


class _Search(NamedTuple):
    distance: Array  # of the next target from the estimate, on the entry's unconstrained scale
    inside: Array  # the farthest distance known to be within the interval
    outside: Array  # the nearest known to be beyond it
    start: Array  # the parameters at `inside`
    limit: Array
    fits: Array
    done: Array


def _limits(problem: Problem, result: Fit, matches: Array, z: Array, *, entry: int) -> tuple[Array, Array, Array]:
    limits = without_derivatives(lambda inputs: _search_both_ways(*inputs, entry=entry), (problem, result, matches, z))
    estimate = result._flat(result._params)[entry]
    # The search has no derivatives, and NaN says so where a zero would mislead.
    low, high = follow(limits, jnp.stack([estimate, estimate]), jnp.full_like(estimate, jnp.nan))
    return low, high, estimate


def _search_both_ways(problem: Problem, result: Fit, matches: Array, z: Array, *, entry: int) -> Array:
    limits = Range(*(np.asarray(limit[entry]) for limit in problem.chart.limits))
    objective, u = Objective.at(problem, problem.first_theta())
    theta, eps = objective.natural(u), epsilon(u)
    centre, error = jax.jvp(limits.to_line, (theta[entry],), (result._flat(result._stderr)[entry],))
    n_limits = int(np.isfinite(limits).sum())
    guess = jnp.maximum(jnp.abs(centre) / 2, 1) if n_limits else jnp.where(centre == 0, 1, jnp.abs(centre) / 2)
    first = jnp.where(error > 0, z * error, guess)
    tolerance = eps**0.5 + 100 * eps * jnp.abs(result.objective)

    def search(side: Array) -> Array:
        # Beyond this distance the entry is on its bound to rounding, or as good as infinite.
        farthest = [first * eps ** (-1 / 3), jnp.abs(centre) - math.log(eps), -0.8 * math.log(eps) - side * centre][
            n_limits
        ]
        at_the_end = (farthest <= 0) | (result._on_bound[entry] & (n_limits == 1) & (side == _side_of_bound(limits)))

        def advance(state: _Search) -> _Search:
            spring = _Spring(entry, limits, centre + side * state.distance, state.distance / _STIFFNESS)
            outcome = solve(dataclasses.replace(problem.starting_at(state.start), penalty=(*problem.penalty, spring)))
            stretch = spring.stretch(outcome.theta)
            drop = result.objective - outcome.objective - stretch**2 / 2
            usable = _is_usable(outcome)
            # The signed root of the deviance is nearly linear, so Newton's method on it needs about three fits.
            root = jnp.sqrt(2 * jnp.maximum(drop, 0))
            correction = (z - root) * root * spring.spread / (side * stretch)
            found = usable & (jnp.abs(root - z) < tolerance)
            within = usable & (root < z)
            inside, outside = select(within, (state.distance, state.outside), (state.inside, state.distance))
            cautious = jnp.where(jnp.isinf(outside), 4 * inside, (inside + outside) / 2)
            newton = state.distance + correction
            trusted = usable & (newton > inside) & (newton < jnp.where(jnp.isinf(outside), 4 * inside, outside))
            endless = within & (state.distance >= farthest)
            rose = usable & (drop < -1e-3 - tolerance)
            reached = limits.to_line(outcome.theta[entry]) + side * jnp.where(trusted, correction, 0)
            return _Search(
                distance=jnp.minimum(jnp.where(trusted, newton, cautious), farthest),
                inside=inside,
                outside=outside,
                start=jnp.where(within, outcome.theta, state.start),
                limit=jnp.select([rose, found, endless], [jnp.nan, reached, side * jnp.inf], jnp.nan),
                fits=state.fits + 1,
                done=found | endless | rose | (state.fits >= _MOST_FITS),
            )

        usable, zero = matches & _is_usable(result), 0 * side
        limit = jnp.where(usable & at_the_end, side * jnp.inf, jnp.nan)
        start = _Search(
            jnp.minimum(first, farthest), zero, zero + jnp.inf, theta, limit, jnp.int32(0), at_the_end | ~usable
        )
        return limits.from_line(loop(lambda state: ~state.done, advance, start).limit)

    return jax.lax.map(search, jnp.array([-1, 1], u.dtype))


def _side_of_bound(limits: Range) -> int:
    return -1 if np.isfinite(limits.low) else 1
