"""Profile-likelihood intervals.

The entry is not fixed, which only some constraints allow. It is pulled to a target by a stiff spring: wherever it comes
to rest, the other parameters are at their best for that value, so the point is exactly on the profile, and the
spring's tension is the profile's slope.
"""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.engine.data.problem import Problem
from likelihax.engine.hooks import Hooks
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.parameters.constraints import Fixed, positive
from likelihax.engine.parameters.penalties import Lasso, Penalty, Point
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.pipeline.implicit import follow, without_derivatives
from likelihax.engine.pipeline.methods import METHODS
from likelihax.engine.pipeline.passes import first_pass, solve
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.intervals import Range, critical_value
from likelihax.engine.run.dispatch import is_eager
from likelihax.engine.status import PENDING, FitWarning, Status
from likelihax.engine.verdict.outcome import Outcome
from likelihax.inference.hypotheses import groups_of, refuse_robust
from likelihax.inference.refit import Over, Refit, as_fit, refit
from likelihax.support import plots
from likelihax.support.arrays import warn
from likelihax.support.control import count_up, each, loop, select, update_if, without_compiling, xp
from likelihax.support.group_labels import GroupLabels, batch_table, called
from likelihax.support.linalg import epsilon
from likelihax.support.trees import is_traced, node, replaced, static

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

_MOST_FITS = 60
_POINTS_A_SIDE = 10
_STIFFNESS = (
    100  # the distance to the target, or the width of the likelihood there, in the spring's standard deviations
)


@node
class Profile:
    """A limit that the likelihood never reaches is the constraint's bound, or infinite."""

    low: Array
    high: Array
    estimate: Array
    values: Array
    """Points along the curve, from a little below `low` to a little above `high`. Under `jit`, or in a batch, the
    estimate alone."""
    deviances: Array
    """2·(max ℓ − max ℓ given each of `values`); NaN where that fit failed."""
    _cutoff: Any  # the deviance at the limits
    name: str = static()
    level: float = static()
    _groups: GroupLabels | None = static(default=None)

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each fit, after the columns of `by`: `name, estimate, low, high`."""
        return batch_table({name: getattr(self, name) for name in ("name", "estimate", "low", "high")}, self._groups)

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """The curve, the χ²₁ quantile, and the limits at which they meet."""
        if self.values.shape != (2 * _POINTS_A_SIDE + 1,):
            raise ValueError("A profile of a batch, or under jit or vmap, has no curve. Profile one fit outside them.")
        curve, limits = np.array([self.values, self.deviances]), np.array([self.low, self.high])
        return plots.profile(curve[0], curve[1], limits, float(self._cutoff), self.name, self.level, ax)


def profile(
    loglik: Loglik,
    result: Fit,
    data: Any,
    name: str,
    level: float = 0.95,
    *,
    weights: Any = None,
    penalty: Any = None,
    over: Over = "data",
) -> Profile:
    """The values c of one entry for which 2·(max ℓ − max ℓ given entry = c) stays under the χ²₁ quantile at `level`.

    ℓ includes the fit's penalty. It works on a bound and under separation, where Wald intervals do not exist. A limit
    that could not be found is NaN, with a warning. A batch needs the `over` that fitted it. After
    `with_errors("pearson")` it is the deviance over that dispersion that stays under the square of a t quantile.

    >>> model, x = lhx.Bernoulli(), [1, 0, 0, 0, 0, 0, 0, 0, 0, 0]
    >>> interval = lhx.profile(model, lhx.fit(model, None, x), x, "prob[0]")
    >>> print(f"{interval.low:.6f} {interval.high:.6f}")
    0.005991 0.371636
    """
    groups, result = groups_of(result), as_fit(result, "profile")
    refuse_robust(result, "profile", "its Wald limits or a bootstrap")
    layout, cutoff = result._labels.layout, critical_value(level, result._df)
    entries = np.flatnonzero(layout.mask([name], "profile"))
    if len(entries) != 1:
        example = f", such as {layout.names[entries[0]]!r}" if len(entries) else ""
        raise ValueError(f"profile takes one entry{example}, but {name!r} has {len(entries)}.")
    entry, scale = entries[0], 1.0 if result._pearson is None else np.asarray(result._pearson.scale)
    if result._pearson is not None:
        held = [(path, Fixed()) for path in Hooks.of(loglik).dispersions if path != layout.names[entry]]
        layout = dataclasses.replace(layout, constraints=(*layout.constraints, *held))
    if entry in transform_of(layout).folds[0]:  # The spring pulls on its log, which must then be its coordinate.
        layout = dataclasses.replace(layout, constraints=(*layout.constraints, (layout.names[entry], positive())))
    again = refit("profile", loglik, result, data, weights, penalty, over, layout, stderr=False)
    problem = again.problem
    if problem.transform.fixed[entry]:
        raise ValueError(f"{name} is fixed in this fit, so it has no interval. Fit again without lhx.fixed() on it.")
    if problem.penalties_of(Lasso):
        raise ValueError("A profile under lasso is no confidence interval. Use lhx.bootstrap, or fit with ridge.")
    if not again.is_batch and not is_traced(result.status) and np.asarray(result.status) >= Status.MAX_STEPS:
        result.check()
    if problem.plan.method.by_closed_form or not problem.plan.method.iterative:  # Neither can take the spring.
        problem = problem.by(METHODS["newton" if problem.plan.hessian else "lbfgs"])

    again, dtype = again._replace(problem=problem), problem.rows.dtype
    asked = np.int32(entry), Range(*(np.asarray(limit[entry], dtype) for limit in problem.transform.limits))
    z = np.broadcast_to(cutoff * np.sqrt(scale), result.status.shape).astype(dtype)
    if is_eager(problem) and not again.is_batch:
        low, high, estimate, values, deviances = again.run(_with_curve, again.run(_search, z, asked), asked)
        deviances = without_compiling(lambda own: (own / scale).astype(dtype), deviances)
    elif is_eager(problem):
        low, high, estimate, values, deviances = _of_batch(again, z, asked)
    else:
        low, high, estimate, values, deviances = again.run(_traced_limits, z, asked)
    if not is_traced(low) and (lost := np.flatnonzero(np.isnan(low) | np.isnan(high))).size:
        where = f" in {lost.size:,} of the fits, first in fit {called(groups, lost[0])}" * again.is_batch
        warn(
            f"A profile limit of {layout.names[entry]} could not be found{where}, and is NaN. On the way the fits "
            "failed, jumped, or rose above the estimate's likelihood. "
            "Look for a better maximum with starts=10, or use lhx.bootstrap.",
            FitWarning,
        )
    cutoffs = np.broadcast_to(cutoff**2, z.shape).astype(dtype)
    return Profile(low, high, estimate, values, deviances, cutoffs, layout.names[entry], level, groups)


def _of_batch(again: Refit, z: np.ndarray, asked: tuple[Any, Range]) -> tuple[Array, ...]:
    """The second pass takes several times as long to compile as the first, and few members need it."""
    found = list(map(np.array, again.run(_quick_limits, z, asked)))
    is_open = np.isnan(found[:2]).any(axis=0) & np.asarray(without_compiling(_is_usable, again.result))
    if (pending := np.flatnonzero(is_open)).size:
        for whole, part in zip(found, again.take(pending).run(_limits, z[pending], asked), strict=True):
            whole[pending] = part
    return jax.device_put(tuple(found))


def _is_usable(result: Any) -> Array:
    """Separated and singular fits are at the top of their likelihood too."""
    return (result.status < Status.MAX_STEPS.value) & (result.status != PENDING) & xp.isfinite(result.objective)


class _Question(NamedTuple):
    entry: Any
    limits: Range
    result: Fit
    is_quick: bool = False  # whether it gives up where a fit needs the second pass

    def of_entry(self, leaves: tuple[Array, ...]) -> Array:
        return xp.concatenate([xp.ravel(leaf) for leaf in leaves])[self.entry]


@node
class _Spring(Penalty):
    entry: Array
    limits: Range
    target: Array
    spread: Array

    def stretch(self, theta: Array) -> Array:
        return (self.target - self.limits.to_line(theta[self.entry])) / self.spread

    def value(self, point: Point) -> Array:
        return self.stretch(point.theta) ** 2 / 2

    def products(self, point: Point, directions: Array) -> tuple[Array, Array]:
        x, own = point.theta[self.entry], xp.arange(len(point.theta)) == self.entry
        stretch, slope = self.stretch(point.theta), self.limits.slope(x) / self.spread
        curvature = slope * (slope - stretch * self.limits.log_slope_change(x))
        return xp.where(own, -stretch * slope, 0), xp.where(own, -curvature * directions, 0)


def _pull(
    problem: Problem, question: _Question, start: Array, centre: Array, move: Array, width: Any = np.inf
) -> tuple[Outcome, Array, Array]:
    """The fit with the entry pulled that far along its line, how much ℓ has dropped there, and how fast it drops."""
    spring = _Spring(question.entry, question.limits, centre + move, xp.minimum(xp.abs(move), width) / _STIFFNESS)
    pulled = replaced(problem.starting_at(start), penalty=(*problem.penalty, spring))
    outcome = first_pass(pulled) if question.is_quick else solve(pulled)
    stretch = spring.stretch(outcome.theta)
    drop = question.result.objective - outcome.objective - stretch**2 / 2
    return outcome, drop, xp.sign(move) * stretch / spring.spread


def _origin(problem: Problem, question: _Question) -> tuple[Array, Array]:
    """The estimate, just inside any bound; and its entry, on the scale where that has no bounds."""
    objective, u = Objective.at(problem, first_theta(problem))
    theta = objective.natural(u)
    return theta, question.limits.to_line(theta[question.entry])


class _Search(NamedTuple):
    distance: Array  # of the next target from the estimate
    inside: Array  # the farthest distance known to be within the interval
    outside: Array  # the nearest known to be beyond it
    start: Array  # the parameters at `inside`
    width: Array  # at most that of the interval, if ℓ were the parabola that it is like at `outside`
    limit: Array
    fits: Any
    done: Array


def _search(again: Refit, z: Array, asked: tuple[Any, Range], is_quick: bool = False) -> tuple[Array, Array]:
    """The two limits, and how far along the entry's line a curve to each should go; NaN if there is none to draw."""
    (problem, result, matches), (entry, limits) = again, asked
    question = _Question(entry, limits, result, is_quick)
    theta, centre = _origin(problem, question)
    eps, error = epsilon(theta), limits.slope(theta[entry]) * question.of_entry(result._stderr)
    has_low, has_high = xp.isfinite(limits.low), xp.isfinite(limits.high)
    guess = xp.where(has_low | has_high | (centre == 0), xp.maximum(xp.abs(centre) / 2, 1), xp.abs(centre) / 2)
    first = xp.where(error > 0, z * error, guess)
    tolerance = eps**0.5 + 100 * eps * xp.abs(result.objective)

    def towards(side: Array) -> tuple[Array, Array]:
        # Beyond this distance the entry is on its bound to rounding, or as good as infinite.
        farthest = xp.select(
            [has_low & has_high, has_low | has_high],
            [-0.8 * math.log(eps) - side * centre, xp.abs(centre) - math.log(eps)],
            first * eps ** (-1 / 3),
        )
        at_the_end = (farthest <= 0) | (result._on_bound[entry] & (has_low != has_high) & ((side < 0) == has_low))

        def narrow(state: _Search) -> _Search:
            outcome, drop, slope = _pull(problem, question, state.start, centre, side * state.distance, state.width)
            usable = _is_usable(outcome)
            # The signed root of the deviance is nearly linear, so Newton's method on it needs about three fits.
            root = xp.sqrt(2 * xp.maximum(drop, 0))
            correction = (z - root) * root / slope
            found = usable & (xp.abs(root - z) < tolerance)
            within = usable & (root < z)
            rested = xp.where(usable, side * (limits.to_line(outcome.theta[entry]) - centre), state.distance)
            inside, outside = select(within, (rested, state.outside), (state.inside, rested))
            # From a bound at the far end of a log scale, four times as far would be the other end.
            farther = xp.minimum(
                4 * inside, xp.where(has_low != has_high, xp.maximum(inside + 8, -side * centre), np.inf)
            )
            cautious = xp.where(xp.isinf(outside), farther, (inside + outside) / 2)
            newton = rested + correction
            trusted = usable & (newton > inside) & (newton < xp.where(xp.isinf(outside), farther, outside))
            endless = within & (state.distance >= farthest)
            rose = usable & (drop < -1e-3 - tolerance)
            reached = limits.to_line(outcome.theta[entry]) + side * xp.where(trusted, correction, 0)
            width = xp.where(usable & ~within, xp.fmax(z * root / slope, rested * eps ** (1 / 3)), state.width)
            width = xp.where(trusted, xp.minimum(newton, width), width)
            stretch = slope * (width / _STIFFNESS) ** 2  # by which the spring will fall short
            return _Search(
                distance=xp.minimum(xp.where(trusted, newton + stretch, cautious), farthest),
                inside=inside,
                outside=outside,
                start=xp.where(within, outcome.theta, state.start),
                width=width,
                limit=xp.select([rose, found, endless], [np.nan, reached, side * np.inf], np.nan),
                fits=state.fits + 1,
                done=found | endless | rose | (state.fits >= _MOST_FITS) | (outcome.status == PENDING),
            )

        usable, zero = matches & _is_usable(result), 0 * side
        limit, done = xp.where(usable & at_the_end, side * np.inf, np.nan), at_the_end | ~usable
        start = _Search(
            xp.minimum(first, farthest), zero, zero + np.inf, theta, zero + np.inf, limit, np.int32(0), done
        )
        limit = loop(lambda state: ~state.done, narrow, start).limit
        reach = xp.abs(limit - centre)
        reach = xp.where(
            xp.isfinite(reach), reach + xp.minimum(reach / 5, xp.where(has_low | has_high, 0.3, np.inf)), first
        )
        return limits.from_line(limit), xp.where(done, np.nan, side * reach)

    return each(towards, xp.asarray([-1, 1], theta.dtype))


def _with_curve(again: Refit, found: tuple[Array, Array], asked: tuple[Any, Range]) -> tuple[Array, ...]:
    problem, (ends, reaches), (entry, limits), question = again.problem, found, asked, _Question(*asked, again.result)
    theta, centre = _origin(problem, question)

    def draw(reach: Array) -> Array:
        """Values, evenly spaced in natural units, and their deviances."""
        span = limits.from_line(centre + reach) - theta[entry]
        width = xp.where(xp.isfinite(limits.low) | xp.isfinite(limits.high), xp.ones_like(span), np.inf)

        def add_point(number: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
            move = limits.to_line(theta[entry] + span * (number + 1) / _POINTS_A_SIDE) - centre
            outcome, drop, _ = _pull(problem, question, state[0], centre, move, width)
            drawn = outcome.theta, xp.put(state[1], number, xp.stack([outcome.theta[entry], 2 * drop]))
            return select(_is_usable(outcome), drawn, state)

        undrawn = theta, xp.full((_POINTS_A_SIDE, 2), np.nan, theta.dtype)
        return update_if(~xp.isnan(reach), lambda state: count_up(_POINTS_A_SIDE, add_point, state), undrawn)[1]

    points, estimate = each(draw, reaches), question.of_entry(question.result._params)
    curve = xp.vstack([points[0, ::-1], xp.stack([estimate, 0 * estimate]), points[1]])
    return ends[0], ends[1], estimate, curve[:, 0], curve[:, 1]


def _limits(again: Refit, z: Array, asked: tuple[Any, Range], is_quick: bool = False) -> tuple[Array, ...]:
    ends = _search(again, z, asked, is_quick)[0]
    estimate = _Question(*asked, again.result).of_entry(again.result._params)
    return ends[0], ends[1], estimate, estimate[None], 0 * estimate[None]


_quick_limits = functools.partial(_limits, is_quick=True)


def _traced_limits(again: Refit, z: Array, asked: tuple[Any, Range]) -> tuple[Array, ...]:
    low, high, *_ = without_derivatives(lambda inputs: _limits(*inputs), (again, z, asked))
    estimate = _Question(*asked, again.result).of_entry(again.result._params)
    # The search has no derivatives, and NaN says so where a zero would mislead.
    low, high = follow(xp.stack([low, high]), xp.stack([estimate, estimate]), xp.full_like(estimate, np.nan))
    return low, high, estimate, estimate[None], 0 * estimate[None]
