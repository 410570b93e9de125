"""The search for a profile's limits, and the points of its curve. `springs` holds the quantity at each value.

The search runs on the quantity's *line*: the log or logit scale on which it has no bounds. A limit is where the root of
the deviance, √(2·drop in ℓ), reaches the cutoff z.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.pipeline.implicit import follow, without_derivatives
from likelihax.engine.pipeline.passes import first_pass, solve
from likelihax.engine.results.fit import Fit
from likelihax.engine.status import PENDING, is_converged, is_likelihood
from likelihax.inference.refit import Refit
from likelihax.inference.springs import STIFFNESS, Quantity, Spring, is_usable, with_springs
from likelihax.support.execution.control import count_up, each, loop, may_hold, select, update_if, xp
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.trees import replaced

# For each limit. After enough fits, a root of the deviance within `_LOOSE_TOLERANCE` of the cutoff will do.
_ENOUGH_FITS, _MOST_FITS = 10, 60
_LOOSE_TOLERANCE = 1e-4
_MOST_RISE = 1e-3  # of ℓ above the estimate's, beyond which that was no maximum
POINTS_A_SIDE = 10
_STEPS_OF_A_RESTART = np.int32(40)  # One that finds a strict maximum takes about 10, and a crawl back to a plateau 200.
# So far stretched, in its standard deviations, a spring has met the end of a function's range.
_PINNED = 10
# A likelihood that falls as the log of the distance to a bound crosses its 95% cutoff within 3.
_FAR_ON_A_LOG_SCALE = 8


class _Question(NamedTuple):
    """The quantity to profile, and the fit whose maximum the profile drops from."""

    quantity: Quantity
    result: Fit
    is_quick: bool = False  # whether it gives up where a fit needs the second pass

    def estimate(self, problem: Problem) -> Array:
        return self.quantity.at(problem.layout.ravel(self.result._params), problem.layout)


class _Rest(NamedTuple):
    """Where a fit under the spring ended."""

    theta: Array
    on_bound: Array
    status: Any
    objective: Array


def _pull(
    problem: Problem, question: _Question, start: Array, centre: Array, move: Array, width: Any = np.inf
) -> tuple[_Rest, Array, Array, Array]:
    """A fit with the quantity pulled to `centre + move` on its line.

    It returns the fit's end, the value where the quantity came to rest, the drop in ℓ there, and that drop's slope away
    from the centre. The spring is stiff beside both the move and `width`.
    """
    spring = Spring(question.quantity, centre + move, xp.minimum(xp.abs(move), width) / STIFFNESS)

    def fit_from(theta: Array, max_steps: Any = problem.max_steps) -> _Rest:
        pulled = with_springs(replaced(problem.starting_at(theta), max_steps=max_steps), spring)
        outcome = first_pass(pulled) if question.is_quick else solve(pulled)
        return _Rest(outcome.theta, outcome.on_bound, outcome.status, outcome.objective)

    outcome = fit_from(start) if problem.plan.hooks.rays else _best_off_a_plateau(problem, question, start, fit_from)
    value = question.quantity.at(outcome.theta, problem.layout)
    stretch = spring.stretch(value)
    drop = question.result.objective - outcome.objective - stretch**2 / 2
    return outcome, value, drop, xp.sign(move) * stretch / spring.spread


def _best_off_a_plateau(problem: Problem, question: _Question, start: Array, fit_from: Callable[..., _Rest]) -> _Rest:
    """The fit from `start`; or if neither that nor the estimate is a strict maximum, the best from three starts.

    The flagged entries may then lie on a plateau, as a sigmoid's slope does once it is a step. No gradient leads back
    from there, though the profile is higher elsewhere. So their coordinates also start at half their size, and at 0.
    """
    result, transform = question.result, problem.transform
    n_starts = xp.where(is_converged(result.status), 1, 0 if question.is_quick else 3)  # 0 leaves it pending.
    is_flagged = problem.layout.ravel(result._flagged)

    def drawn_in(number: Any) -> Array:
        """The start, with the flagged coordinates halved for the number 1, and at 0 for 2."""
        u = transform.inside(transform.to_free(start, start))
        share = (1 - number / 2).astype(u.dtype)
        return transform.to_natural(xp.where(is_flagged[transform.owners(start)], share * u, u), start)

    def try_next(state: tuple[Any, _Rest]) -> tuple[Any, _Rest]:
        number, best = state
        restart = drawn_in(number) if may_hold(number > 0) else start
        found = fit_from(*select(number > 0, (restart, _STEPS_OF_A_RESTART), (start, problem.max_steps)))
        is_higher = is_usable(found) & ~(is_usable(best) & (found.objective < best.objective + _LOOSE_TOLERANCE))
        return number + 1, select((number == 0) | is_higher, found, best)

    def unfinished(state: tuple[Any, _Rest]) -> Array:
        number, best = state
        return (number < n_starts) & ~is_converged(best.status)

    untried = _Rest(start, xp.zeros(start.shape, bool), np.int32(PENDING), xp.zeros((), start.dtype))
    return loop(unfinished, try_next, (np.int32(0), untried))[1]


def _origin(problem: Problem, quantity: Quantity) -> tuple[Array, Array, Array]:
    """The estimate, just inside any bound; the quantity there; and that on the scale where it has no bounds."""
    objective, u = Objective.at(problem, first_theta(problem))
    theta = objective.natural(u)
    value = quantity.at(theta, problem.layout)
    return theta, value, quantity.limits.to_line(value)


class _Search(NamedTuple):
    """The state of the search for one limit. Distances are from the estimate, along the line."""

    distance: Array  # of the next target from the estimate
    inside: Array  # the farthest distance known to be within the interval
    outside: Array  # the nearest known to be beyond it
    start: Array  # the parameters at `inside`
    width: Array  # at most that of the interval, if ℓ were the parabola that it is like at `outside`
    limit: Array  # on the line; NaN until it is found
    fits: Any  # made so far
    done: Array


def _limit_on_side(
    again: Refit, z: Array, quantity: Quantity, side: Array, is_quick: bool = False
) -> tuple[Array, Array]:
    """The limit on that side, −1 or 1, and how far along its line a curve to it should go; NaN for no curve."""
    problem, result, matches = again
    limits, is_entry = quantity.limits, quantity.function is None
    question, backed_off = _Question(quantity, result, is_quick), problem.transform.backed_off
    theta, estimate, centre = _origin(problem, quantity)
    eps = epsilon(theta)
    tolerance = eps**0.5 + 100 * eps * xp.abs(result.objective)

    # The first target is the Wald limit, or a guess from the estimate's size if it has no standard error.
    error = limits.slope(estimate) * quantity.error(result, problem.layout)
    has_low, has_high = xp.isfinite(limits.low), xp.isfinite(limits.high)
    guess = xp.where(has_low | has_high | (centre == 0), xp.maximum(xp.abs(centre) / 2, 1), xp.abs(centre) / 2)
    wald_distance = xp.where(error > 0, z * error, guess)

    infinite_bound = xp.asarray(problem.transform.infinite_bounds)[quantity.entry] * is_entry
    # On a log scale, the distance from a bound says nothing of the likelihood's width.
    widest = xp.where(has_low | has_high | (infinite_bound != 0), xp.ones_like(wald_distance), np.inf)
    # Beyond this distance the entry is on its bound to rounding, or as good as infinite.
    farthest = xp.select(
        [(has_low & has_high) | (side == infinite_bound), has_low | has_high],
        [-0.8 * math.log(eps) - side * centre, xp.abs(centre) - math.log(eps)],
        wald_distance * eps ** (-1 / 3),
    )
    to_a_bound = xp.where(infinite_bound != 0, side == infinite_bound, (has_low != has_high) & ((side < 0) == has_low))
    bound = xp.where(side < 0, limits.low, limits.high)
    at_the_end = (farthest <= 0) | (result._on_bound[quantity.entry] & to_a_bound & is_entry)

    def narrow(state: _Search) -> _Search:
        """One fit at the current target, which narrows the bracket and chooses the next target."""
        outcome, value, drop, slope = _pull(problem, question, state.start, centre, side * state.distance, state.width)
        usable = is_usable(outcome)
        # The signed root of the deviance is nearly linear, so Newton's method on it needs about three fits.
        root = xp.sqrt(2 * xp.maximum(drop, 0))
        correction = (z - root) * root / slope
        # A formula that cancels on a bound has more noise than its rounding, which further fits cannot lessen.
        found = usable & (xp.abs(root - z) < xp.maximum(tolerance, (state.fits >= _ENOUGH_FITS) * _LOOSE_TOLERANCE))

        # The point where the quantity came to rest is one end of the new bracket.
        within = usable & (root < z)
        rested_at = xp.where(usable, side * (limits.to_line(value) - centre), state.distance)
        inside, outside = select(within, (rested_at, state.outside), (state.inside, rested_at))

        # Newton's target is taken if it lies in the bracket. Otherwise that is halved, or widened while it is open.
        # From a bound at the far end of a log scale, four times as far would be the other end.
        farther = xp.minimum(4 * inside, xp.where(has_low != has_high, xp.maximum(inside + 8, -side * centre), np.inf))
        fallback = xp.where(xp.isinf(outside), farther, (inside + outside) / 2)
        newton = rested_at + correction
        trusts_newton = usable & (newton > inside) & (newton < xp.where(xp.isinf(outside), farther, outside))
        if not is_entry:  # Nothing says where a function's range ends, but that it stops following the spring.
            spread = xp.minimum(state.distance, state.width) / STIFFNESS
            found |= within & (state.distance - rested_at > _PINNED * spread)
            is_stuck = within & (rested_at - state.inside < correction / 100) & (state.fits > 0)
            trusts_newton &= ~is_stuck & (state.distance - rested_at <= _PINNED * spread)
            fallback = xp.where(is_stuck & xp.isinf(outside), 2 * state.distance, fallback)

        # Beside a bound other than 0 the spring runs out of digits. The limit is that bound if the interval gets there.
        slack = xp.abs(limits.from_line(centre + side * inside) - bound)
        is_at_bound = ~usable & (inside > _FAR_ON_A_LOG_SCALE) & (slack < eps ** (1 / 3) * xp.abs(bound))
        is_unbounded = (within & (state.distance >= farthest)) | is_at_bound
        has_risen = usable & (drop < -_MOST_RISE - tolerance)
        reached = limits.to_line(value) + side * xp.where(trusts_newton, correction, 0)

        # The next spring's stiffness follows the interval's width, as far as that is known.
        width = xp.where(usable & ~within, xp.fmax(z * root / slope, rested_at * eps ** (1 / 3)), state.width)
        width = xp.minimum(xp.where(trusts_newton, xp.minimum(newton, width), width), widest)
        stretch = slope * (width / STIFFNESS) ** 2  # by which the spring will fall short
        return _Search(
            distance=xp.minimum(xp.where(trusts_newton, newton + stretch, fallback), farthest),
            inside=inside,
            outside=outside,
            start=xp.where(within, backed_off(outcome.theta, outcome.on_bound), state.start),
            width=width,
            limit=xp.select([has_risen, found, is_unbounded], [np.nan, reached, side * np.inf], np.nan),
            fits=state.fits + 1,
            done=found | is_unbounded | has_risen | (state.fits >= _MOST_FITS) | (outcome.status == PENDING),
        )

    usable, zero = matches & is_usable(result) & is_likelihood(result._pseudo), 0 * side
    limit, done = xp.where(usable & at_the_end, side * np.inf, np.nan), at_the_end | ~usable
    theta = backed_off(theta, result._on_bound)
    start = _Search(
        distance=xp.minimum(wald_distance, farthest),
        inside=zero,
        outside=zero + np.inf,
        start=theta,
        width=widest,
        limit=limit,
        fits=np.int32(0),
        done=done,
    )
    limit = loop(lambda state: ~state.done, narrow, start, is_search=True).limit

    # The curve goes a fifth beyond the limit, but not far on a log or logit scale.
    distance = xp.abs(limit - centre)
    beyond = xp.minimum(distance / 5, xp.where(has_low | has_high, 0.3, np.inf))
    # Where the limit is a bound, the curve ends a thousandth of the way from that.
    to_the_bound = math.log(1000) + xp.where(has_low & has_high, xp.maximum(-side * centre, 0), 0)
    endless = xp.where(xp.isinf(limit) & xp.isfinite(limits.from_line(limit)), to_the_bound, wald_distance)
    reach = xp.where(xp.isfinite(distance), distance + beyond, endless)
    return limits.from_line(limit), xp.where(done, np.nan, side * reach)


def search(again: Refit, z: Array, quantity: Quantity) -> tuple[Array, Array]:
    """The low and the high limit, and how far the curve should reach on each side."""
    return each(functools.partial(_limit_on_side, again, z, quantity), xp.asarray([-1, 1], z.dtype))


def with_curve(again: Refit, found: tuple[Array, Array], quantity: Quantity) -> tuple[Array, ...]:
    """The two limits, the estimate, and the curve's values and deviances. `found` is what `search` returned."""
    ends, reaches = found
    problem, limits, question = again.problem, quantity.limits, _Question(quantity, again.result)
    theta, origin, centre = _origin(problem, quantity)
    if problem.plan.method.takes_hessian:  # Newton's last step squares this error, and it spares a Hessian in four.
        problem = replaced(problem, tol=xp.maximum(problem.tol, epsilon(theta) ** 0.5))

    def draw(reach: Array) -> Array:
        """(POINTS_A_SIDE, 2): one side's values, evenly spaced in natural units, and their deviances."""
        span = limits.from_line(centre + reach) - origin
        width = xp.where(xp.isfinite(limits.low) | xp.isfinite(limits.high), xp.ones_like(span), np.inf)

        def add_point(number: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
            start, points = state
            move = limits.to_line(origin + span * (number + 1) / POINTS_A_SIDE) - centre
            outcome, value, drop, _ = _pull(problem, question, start, centre, move, width)
            next_start = problem.transform.backed_off(outcome.theta, outcome.on_bound)
            drawn = next_start, xp.put(points, number, xp.stack([value, 2 * drop]))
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
    """One limit. `shared` is the quantity and the side, which all the members of a batch share."""
    return _limit_on_side(again, z, *shared, is_quick)[0]


quick_limit = functools.partial(find_limit, is_quick=True)


def traced_limits(again: Refit, z: Array, quantity: Quantity) -> tuple[Array, ...]:
    """As `with_curve`, under a trace: the curve is the estimate alone, and the limits' derivatives are NaN."""
    low, high = without_derivatives(lambda inputs: search(*inputs)[0], (again, z, quantity))
    estimate = _Question(quantity, again.result).estimate(again.problem)
    # The search has no derivatives, and NaN says so where a zero would mislead.
    low, high = follow(xp.stack([low, high]), xp.stack([estimate, estimate]), xp.full_like(estimate, np.nan))
    return low, high, estimate, estimate[None], 0 * estimate[None]


def estimate_of(again: Refit, _: None, quantity: Quantity) -> Array:
    """The quantity at the estimate, with the signature that `Refit.run` calls."""
    return _Question(quantity, again.result).estimate(again.problem)
