"""Profile-likelihood intervals.

The entry is not fixed, which only some constraints allow. It is pulled to a target by a stiff spring: wherever it comes
to rest, the other parameters are at their best for that value, so the point is exactly on the profile, and the
spring's tension is the profile's slope.
"""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.implicit import follow, without_derivatives
from likelihax.engine.intervals import Range, normal_quantile
from likelihax.engine.objective import Objective
from likelihax.engine.outcome import Outcome
from likelihax.engine.penalties import Lasso, Penalty, Site
from likelihax.engine.pipeline import solve
from likelihax.engine.planning import DEFAULT_MAX_STEPS
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import Loglik
from likelihax.engine.result import Fit
from likelihax.engine.rows import first_theta
from likelihax.engine.status import FitWarning, Status
from likelihax.inference.refit import refit
from likelihax.support import plots
from likelihax.support.arrays import warn
from likelihax.support.linalg import epsilon
from likelihax.support.trees import is_traced, loop, node, select, static

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_FITS = 60
_POINTS_A_SIDE = 10
_STIFFNESS = 100  # the distance to the target, in the spring's standard deviations


@node
class Profile:
    """A limit that the likelihood never reaches is the constraint's bound, or infinite."""

    low: Array
    high: Array
    estimate: Array
    values: Array
    """Points along the curve, from a little below `low` to a little above `high`. Under `jit`, the estimate alone."""
    deviances: Array
    """2·(max ℓ − max ℓ given each of `values`); NaN where that fit failed."""
    name: str = static()
    level: float = static()

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """The curve, the χ²₁ quantile, and the limits at which they meet."""
        if self.values.shape != (2 * _POINTS_A_SIDE + 1,):
            raise ValueError("A profile that was made under jit or vmap has no curve. Profile one fit outside them.")
        curve, limits = np.array([self.values, self.deviances]), np.array([self.low, self.high])
        return plots.profile(curve[0], curve[1], limits, normal_quantile(self.level) ** 2, self.name, self.level, ax)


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

    entry, n_points = int(entries[0]), _POINTS_A_SIDE if compiler.is_eager(problem, result) else 0
    low, high, estimate, values, deviances = compiler.run(
        _limits, problem, result, matches, np.asarray(z, problem.plan.dtype), entry=entry, n_points=n_points
    )
    if not is_traced(low) and np.isnan([low, high]).any():
        warn(
            f"A profile limit of {layout.names[entry]} could not be found, and is NaN. On the way the fits failed, "
            "jumped, or rose above the estimate's likelihood. "
            "Look for a better maximum with starts=10, or use lhx.bootstrap.",
            FitWarning,
        )
    return Profile(low, high, estimate, values, deviances, layout.names[entry], level)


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


class _Drawing(NamedTuple):
    """Once the search is done, the same loop walks out again, so that the solver is compiled only once."""

    search: _Search
    points: Array  # (n, 2): values and deviances
    drawn: Array
    start: Array


def _limits(problem: Problem, result: Fit, matches: Array, z: Array, *, entry: int, n_points: int) -> tuple[Array, ...]:
    limits, points = without_derivatives(
        lambda inputs: _search_both_ways(*inputs, entry=entry, n_points=n_points), (problem, result, matches, z)
    )
    estimate = result._flat(result._params)[entry]
    # The search has no derivatives, and NaN says so where a zero would mislead.
    low, high = follow(limits, jnp.stack([estimate, estimate]), jnp.full_like(estimate, jnp.nan))
    curve = jnp.vstack([points[0, ::-1], jnp.stack([estimate, 0 * estimate]), points[1]])
    return low, high, estimate, curve[:, 0], curve[:, 1]


def _search_both_ways(
    problem: Problem, result: Fit, matches: Array, z: Array, *, entry: int, n_points: int
) -> tuple[Array, Array]:
    limits = Range(*(np.asarray(limit[entry]) for limit in problem.chart.limits))
    objective, u = Objective.at(problem, first_theta(problem))
    theta, eps = objective.natural(u), epsilon(u)
    centre, error = jax.jvp(limits.to_line, (theta[entry],), (result._flat(result._stderr)[entry],))
    n_limits = int(np.isfinite(limits).sum())
    guess = jnp.maximum(jnp.abs(centre) / 2, 1) if n_limits else jnp.where(centre == 0, 1, jnp.abs(centre) / 2)
    first = jnp.where(error > 0, z * error, guess)
    tolerance = eps**0.5 + 100 * eps * jnp.abs(result.objective)

    def search(side: Array) -> tuple[Array, Array]:
        # Beyond this distance the entry is on its bound to rounding, or as good as infinite.
        farthest = [first * eps ** (-1 / 3), jnp.abs(centre) - math.log(eps), -0.8 * math.log(eps) - side * centre][
            n_limits
        ]
        at_the_end = (farthest <= 0) | (result._on_bound[entry] & (n_limits == 1) & (side == _side_of_bound(limits)))

        def advance(state: _Drawing) -> _Drawing:
            drawing = state.search.done
            distance, start = state.search.distance, state.search.start
            if n_points:
                distance, start = select(drawing, (along_the_curve(state), state.start), (distance, start))
            spring = _Spring(entry, limits, centre + side * distance, distance / _STIFFNESS)
            outcome = solve(dataclasses.replace(problem.starting_at(start), penalty=(*problem.penalty, spring)))
            drop = result.objective - outcome.objective - spring.stretch(outcome.theta) ** 2 / 2
            searched = state._replace(search=narrow(state.search, spring, outcome, drop))
            if not n_points:
                return searched
            point = jnp.where(_is_usable(outcome), jnp.stack([outcome.theta[entry], 2 * drop]), jnp.nan)
            start = jnp.where(_is_usable(outcome), outcome.theta, start)
            drawn = _Drawing(state.search, state.points.at[state.drawn].set(point), state.drawn + 1, start)
            return select(drawing, drawn, searched)

        def along_the_curve(state: _Drawing) -> Array:
            """Evenly spaced in natural units."""
            reach = jnp.abs(state.search.limit - centre)
            reach = jnp.where(jnp.isfinite(reach), reach + jnp.minimum(reach / 5, 0.3 if n_limits else jnp.inf), first)
            span = limits.from_line(centre + side * reach) - theta[entry]
            return jnp.abs(limits.to_line(theta[entry] + span * (state.drawn + 1) / n_points) - centre)

        def narrow(state: _Search, spring: _Spring, outcome: Outcome, drop: Array) -> _Search:
            stretch, usable = spring.stretch(outcome.theta), _is_usable(outcome)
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
        blank = jnp.full((n_points, 2), jnp.nan, theta.dtype)
        undrawn = _Drawing(start, blank, jnp.where(start.done, n_points, 0), theta)
        end = loop(lambda state: ~state.search.done | (state.drawn < n_points), advance, undrawn)
        return limits.from_line(end.search.limit), end.points

    return jax.lax.map(search, jnp.array([-1, 1], u.dtype))


def _side_of_bound(limits: Range) -> int:
    return -1 if np.isfinite(limits.low) else 1
