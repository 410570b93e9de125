"""The search for a profile's limits, and the points of its curve. `springs` holds the quantity at each value."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.pipeline.implicit import follow, without_derivatives
from likelihax.engine.pipeline.passes import first_pass, solve
from likelihax.engine.results.fit import Fit
from likelihax.engine.status import PENDING, is_likelihood
from likelihax.engine.verdict.outcome import Outcome
from likelihax.inference.refit import Refit
from likelihax.inference.springs import STIFFNESS, Quantity, Spring, is_usable, with_springs
from likelihax.support.execution.control import count_up, each, loop, select, update_if, xp
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.trees import replaced

_ENOUGH_FITS, _MOST_FITS = 10, 60
POINTS_A_SIDE = 10
# So far stretched, in its standard deviations, a spring has met the end of a function's range.
_PINNED = 10


class _Question(NamedTuple):
    quantity: Quantity
    result: Fit
    is_quick: bool = False  # whether it gives up where a fit needs the second pass

    def estimate(self, problem: Problem) -> Array:
        return self.quantity.at(problem.layout.ravel(self.result._params), problem.layout)


def _pull(
    problem: Problem, question: _Question, start: Array, centre: Array, move: Array, width: Any = np.inf
) -> tuple[Outcome, Array, Array, Array]:
    """The fit with the quantity pulled that far along its line; its value; how much ℓ has dropped, and how fast."""
    spring = Spring(question.quantity, centre + move, xp.minimum(xp.abs(move), width) / STIFFNESS)
    pulled = with_springs(problem.starting_at(start), spring)
    outcome = first_pass(pulled) if question.is_quick else solve(pulled)
    stretch = spring.stretch(value := question.quantity.at(outcome.theta, problem.layout))
    drop = question.result.objective - outcome.objective - stretch**2 / 2
    return outcome, value, drop, xp.sign(move) * stretch / spring.spread


def _origin(problem: Problem, quantity: Quantity) -> tuple[Array, Array, Array]:
    """The estimate, just inside any bound; the quantity there; and that on the scale where it has no bounds."""
    objective, u = Objective.at(problem, first_theta(problem))
    value = quantity.at(theta := objective.natural(u), problem.layout)
    return theta, value, quantity.limits.to_line(value)


class _Search(NamedTuple):
    distance: Array  # of the next target from the estimate
    inside: Array  # the farthest distance known to be within the interval
    outside: Array  # the nearest known to be beyond it
    start: Array  # the parameters at `inside`
    width: Array  # at most that of the interval, if ℓ were the parabola that it is like at `outside`
    limit: Array
    fits: Any
    done: Array


def _towards(again: Refit, z: Array, asked: Quantity, side: Array, is_quick: bool = False) -> tuple[Array, Array]:
    """The limit on that side, −1 or 1, and how far along its line a curve to it should go; NaN for no curve."""
    (problem, result, matches), limits, is_entry = again, asked.limits, asked.function is None
    question, (theta, estimate, centre) = _Question(asked, result, is_quick), _origin(problem, asked)
    backed_off = problem.transform.backed_off
    eps, error = epsilon(theta), limits.slope(estimate) * asked.error(result, problem.layout)
    has_low, has_high = xp.isfinite(limits.low), xp.isfinite(limits.high)
    guess = xp.where(has_low | has_high | (centre == 0), xp.maximum(xp.abs(centre) / 2, 1), xp.abs(centre) / 2)
    first = xp.where(error > 0, z * error, guess)
    tolerance = eps**0.5 + 100 * eps * xp.abs(result.objective)

    infinite_bound = xp.asarray(problem.transform.infinite_bounds)[asked.entry] * is_entry
    # On a log scale, the distance from a bound says nothing of the likelihood's width.
    widest = xp.where(has_low | has_high | (infinite_bound != 0), xp.ones_like(first), np.inf)
    # Beyond this distance the entry is on its bound to rounding, or as good as infinite.
    farthest = xp.select(
        [(has_low & has_high) | (side == infinite_bound), has_low | has_high],
        [-0.8 * math.log(eps) - side * centre, xp.abs(centre) - math.log(eps)],
        first * eps ** (-1 / 3),
    )
    to_a_bound = xp.where(infinite_bound != 0, side == infinite_bound, (has_low != has_high) & ((side < 0) == has_low))
    at_the_end = (farthest <= 0) | (result._on_bound[asked.entry] & to_a_bound & is_entry)

    def narrow(state: _Search) -> _Search:
        outcome, value, drop, slope = _pull(problem, question, state.start, centre, side * state.distance, state.width)
        usable = is_usable(outcome)
        # The signed root of the deviance is nearly linear, so Newton's method on it needs about three fits.
        root = xp.sqrt(2 * xp.maximum(drop, 0))
        correction = (z - root) * root / slope
        # A formula that cancels on a bound has more noise than its rounding, which further fits cannot lessen.
        found = usable & (xp.abs(root - z) < xp.maximum(tolerance, (state.fits >= _ENOUGH_FITS) * 1e-4))
        within = usable & (root < z)
        rested = xp.where(usable, side * (limits.to_line(value) - centre), state.distance)
        inside, outside = select(within, (rested, state.outside), (state.inside, rested))
        # From a bound at the far end of a log scale, four times as far would be the other end.
        farther = xp.minimum(4 * inside, xp.where(has_low != has_high, xp.maximum(inside + 8, -side * centre), np.inf))
        cautious = xp.where(xp.isinf(outside), farther, (inside + outside) / 2)
        newton = rested + correction
        trusted = usable & (newton > inside) & (newton < xp.where(xp.isinf(outside), farther, outside))
        if not is_entry:  # Nothing says where a function's range ends, but that it stops following the spring.
            spread = xp.minimum(state.distance, state.width) / STIFFNESS
            found |= within & (state.distance - rested > _PINNED * spread)
            is_stuck = within & (rested - state.inside < correction / 100) & (state.fits > 0)
            trusted &= ~is_stuck & (state.distance - rested <= _PINNED * spread)
            cautious = xp.where(is_stuck & xp.isinf(outside), 2 * state.distance, cautious)
        endless = within & (state.distance >= farthest)
        rose = usable & (drop < -1e-3 - tolerance)
        reached = limits.to_line(value) + side * xp.where(trusted, correction, 0)
        width = xp.where(usable & ~within, xp.fmax(z * root / slope, rested * eps ** (1 / 3)), state.width)
        width = xp.minimum(xp.where(trusted, xp.minimum(newton, width), width), widest)
        stretch = slope * (width / STIFFNESS) ** 2  # by which the spring will fall short
        return _Search(
            distance=xp.minimum(xp.where(trusted, newton + stretch, cautious), farthest),
            inside=inside,
            outside=outside,
            start=xp.where(within, backed_off(outcome.theta, outcome.on_bound), state.start),
            width=width,
            limit=xp.select([rose, found, endless], [np.nan, reached, side * np.inf], np.nan),
            fits=state.fits + 1,
            done=found | endless | rose | (state.fits >= _MOST_FITS) | (outcome.status == PENDING),
        )

    usable, zero = matches & is_usable(result) & is_likelihood(result._pseudo), 0 * side
    limit, done = xp.where(usable & at_the_end, side * np.inf, np.nan), at_the_end | ~usable
    theta = backed_off(theta, result._on_bound)
    start = _Search(xp.minimum(first, farthest), zero, zero + np.inf, theta, widest, limit, np.int32(0), done)
    limit = loop(lambda state: ~state.done, narrow, start, is_search=True).limit
    reach = xp.abs(limit - centre)
    reach = xp.where(
        xp.isfinite(reach), reach + xp.minimum(reach / 5, xp.where(has_low | has_high, 0.3, np.inf)), first
    )
    return limits.from_line(limit), xp.where(done, np.nan, side * reach)


def search(again: Refit, z: Array, asked: Quantity) -> tuple[Array, Array]:
    """`_towards` both sides, stacked."""
    return each(functools.partial(_towards, again, z, asked), xp.asarray([-1, 1], z.dtype))


def with_curve(again: Refit, found: tuple[Array, Array], asked: Quantity) -> tuple[Array, ...]:
    problem, (ends, reaches), limits, question = again.problem, found, asked.limits, _Question(asked, again.result)
    theta, origin, centre = _origin(problem, asked)
    if problem.plan.method.takes_hessian:  # Newton's last step squares this error, and it spares a Hessian in four.
        problem = replaced(problem, tol=xp.maximum(problem.tol, epsilon(theta) ** 0.5))

    def draw(reach: Array) -> Array:
        """Values, evenly spaced in natural units, and their deviances."""
        span = limits.from_line(centre + reach) - origin
        width = xp.where(xp.isfinite(limits.low) | xp.isfinite(limits.high), xp.ones_like(span), np.inf)

        def add_point(number: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
            move = limits.to_line(origin + span * (number + 1) / POINTS_A_SIDE) - centre
            outcome, value, drop, _ = _pull(problem, question, state[0], centre, move, width)
            start = problem.transform.backed_off(outcome.theta, outcome.on_bound)
            drawn = start, xp.put(state[1], number, xp.stack([value, 2 * drop]))
            return select(is_usable(outcome), drawn, state)

        undrawn = (
            problem.transform.backed_off(theta, again.result._on_bound),
            xp.full((POINTS_A_SIDE, 2), np.nan, theta.dtype),
        )
        return update_if(~xp.isnan(reach), lambda state: count_up(POINTS_A_SIDE, add_point, state), undrawn)[1]

    points, estimate = each(draw, reaches), question.estimate(problem)
    curve = xp.vstack([points[0, ::-1], xp.stack([estimate, 0 * estimate]), points[1]])
    return ends[0], ends[1], estimate, curve[:, 0], curve[:, 1]


def find_limit(again: Refit, z: Array, shared: tuple[Any, Array], is_quick: bool = False) -> Array:
    """One limit. `shared` is what is asked, and the side."""
    return _towards(again, z, *shared, is_quick)[0]


quick_limit = functools.partial(find_limit, is_quick=True)


def traced_limits(again: Refit, z: Array, asked: Quantity) -> tuple[Array, ...]:
    low, high = without_derivatives(lambda inputs: search(*inputs)[0], (again, z, asked))
    estimate = _Question(asked, again.result).estimate(again.problem)
    # The search has no derivatives, and NaN says so where a zero would mislead.
    low, high = follow(xp.stack([low, high]), xp.stack([estimate, estimate]), xp.full_like(estimate, np.nan))
    return low, high, estimate, estimate[None], 0 * estimate[None]


def estimate_of(again: Refit, _: None, asked: Quantity) -> Array:
    return _Question(asked, again.result).estimate(again.problem)
