"""Confidence regions for two quantities, from their joint profile likelihood."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from likelihax.engine.parameters.penalties import Lasso
from likelihax.engine.pipeline.passes import solve
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.intervals import normal_quantile
from likelihax.engine.run.dispatch import is_eager
from likelihax.engine.status import FitWarning
from likelihax.inference.hypotheses import refuse_robust
from likelihax.inference.refit import Refit, as_fit, refit, require_one
from likelihax.inference.springs import (
    STIFFNESS,
    Quantity,
    Spring,
    is_usable,
    name_of,
    ready_for_springs,
    single_entry,
    with_springs,
)
from likelihax.support.display import simulation_plots
from likelihax.support.display.tables import Printed, Table
from likelihax.support.extras import optional
from likelihax.support.inputs.settings import whole_number
from likelihax.support.trees import node, static
from likelihax.support.warning import warn

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

_MOST_FITS_ON_A_LINE = 25
# A last Newton step from so near the level leaves about the square of this, in the root of the deviance.
_NEAR = 0.02
_ON_BOUND = 1e-9  # A point that is within this many steps of a bound is put on it.
_POINTS_FOR_AXES = 8  # From so many points on, the search measures in the region's own shape.
_LEAST_DETERMINANT = 1e-12  # of the correlations of those points, if they are to give that shape


@node
class Contour(Printed):
    """Where the profile likelihood of two quantities has fallen by half the χ²₂ quantile of each level."""

    curves: tuple[Any, ...]
    """For each level, an (m, 2) array that runs anticlockwise and ends where it began. NaN marks where it is open."""
    estimate: Any
    names: tuple[str, str] = static()
    levels: tuple[float, ...] = static()

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each point: its `level`, and the two quantities."""
        rows = np.vstack([np.insert(curve, 0, level, 1) for level, curve in zip(self.levels, self.curves, strict=True)])
        return optional("pandas").DataFrame(rows, columns=["level", *self.names])

    def summary(self) -> Table:
        """How far each region reaches: text when printed, a table in a notebook."""
        rows = [
            [
                f"{100 * level:g}%",
                name,
                float(estimate),
                float(np.nanmin(values)),
                float(np.nanmax(values)),
                "open" * bool(np.isnan(values).any()),
            ]
            for level, curve in zip(self.levels, self.curves, strict=True)
            for name, estimate, values in zip(
                self.names, self.estimate, np.vstack([curve, self.estimate]).T, strict=True
            )
        ]
        note = "The regions are for both quantities at once, so they reach beyond the limits of either alone."
        return Table.of(["Profile-likelihood regions"], ["level", "name", "estimate", "low", "high", ""], rows, [note])

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """The regions, and the estimate."""
        return simulation_plots.regions(self.curves, self.levels, self.estimate, self.names, ax)


class _Point(NamedTuple):
    """A point in the plane of the two quantities."""

    place: np.ndarray  # (2,); NaN if the search failed
    start: Any  # parameters for a fit nearby
    is_inside: bool = False  # whether a bound stopped the search short of the level


class _Surface:
    """The profile over the two quantities, on the host."""

    def __init__(self, again: Refit, quantities: tuple[Quantity, Quantity], box: np.ndarray) -> None:
        """`box` is (2, 2): the lower bounds of the quantities, and then the upper ones."""
        self.problem, self.result, self.quantities, self.box = again.problem, again.result, quantities, box
        layout, theta = self.problem.layout, self.problem.layout.ravel(again.result._params)
        place = np.clip([quantity.at(theta, layout) for quantity in quantities], *box)
        self.centre = _Point(place, self.problem.transform.backed_off(theta, again.result._on_bound))
        slopes = np.array([quantity.slopes(theta, layout) for quantity in quantities])
        cov = np.zeros((2, 2)) if again.result.cov is None else slopes @ np.nan_to_num(again.result.cov) @ slopes.T
        # The search measures in these axes, in which the region is about round.
        self.axes = np.linalg.cholesky(
            cov * (1 + 1e-9 * np.eye(2)) + np.diag((np.diag(cov) <= 0) * np.maximum(np.abs(place) / 2, 1) ** 2)
        )

    def at(self, target: np.ndarray, start: Any) -> tuple[_Point, float, np.ndarray]:
        """The target with a start for fits near it, the root of the deviance there, and that root's gradient.

        Springs pull the fit close to the target, and their tension gives the gradient that covers what is left.
        """
        dtype, widths = start.dtype, np.abs(np.linalg.det(self.axes)) / np.linalg.norm(self.axes, axis=1)[::-1]
        springs = list(map(Spring, self.quantities, target.astype(dtype), (widths / STIFFNESS).astype(dtype)))
        outcome = solve(with_springs(self.problem.starting_at(start), *springs))
        if not is_usable(outcome):
            return _Point(target, start), np.inf, np.zeros(2)
        place = np.array([quantity.at(outcome.theta, self.problem.layout) for quantity in self.quantities], float)
        stretches = (target - place) * STIFFNESS / widths
        root = np.sqrt(2 * max(self.result.objective - outcome.objective - stretches @ stretches / 2, 1e-12))
        gradient = stretches * STIFFNESS / widths / root
        start = self.problem.transform.backed_off(outcome.theta, outcome.on_bound)
        return _Point(target, start), root + gradient @ (target - place), gradient

    def room(self, place: np.ndarray, direction: np.ndarray) -> float:
        """How many times the direction fits between the place and the bounds."""
        ends = np.where(direction > 0, self.box[1], self.box[0])
        return np.min(np.where(direction != 0, (ends - place) / direction, np.inf))

    def crossing(self, origin: _Point, direction: np.ndarray, z: float, first: float) -> _Point:
        """Where a line through the origin leaves the region, by Newton's method within a bracket."""
        inside, outside, distance, start = -np.inf, np.inf, first, origin.start
        behind, ahead = -self.room(origin.place, -direction), self.room(origin.place, direction)

        def place_at(distance: float) -> np.ndarray:
            place = np.clip(origin.place + distance * direction, *self.box)
            is_on_bound = np.abs(place - self.box) < _ON_BOUND * np.abs(direction)
            return np.where(is_on_bound[0], self.box[0], np.where(is_on_bound[1], self.box[1], place))

        for _ in range(_MOST_FITS_ON_A_LINE):
            distance = np.clip(distance, behind, ahead)
            point, root, gradient = self.at(place_at(distance), start)
            newton = distance + (z - root) / (gradient @ direction)
            is_short_step = abs(newton - distance) < 1.5 * _NEAR * max(1, abs(distance))
            if abs(root - z) < _NEAR and is_short_step and newton <= ahead:
                return point._replace(place=place_at(newton))
            if root < z and distance == ahead:
                return point._replace(is_inside=True)
            inside, outside, start = (distance, outside, point.start) if root < z else (inside, distance, start)
            stride = 2 * max(abs(distance), 0.25)
            low, high = max(inside, distance - stride), min(outside, distance + stride)
            middle = (inside + outside) / 2 if np.isfinite(inside + outside) else high if root < z else low
            distance = newton if low < newton < high else middle
        return _Point(np.full(2, np.nan), origin.start)

    def along_bound(self, point: _Point, sense: int, z: float) -> _Point | None:
        """From a point that a bound stopped, anticlockwise (1) or clockwise (−1) to where the curve meets it."""
        for side, axis in zip(*np.nonzero(point.place == self.box), strict=True):
            direction = np.eye(2)[1 - axis] * sense * (1 if side != axis else -1)
            if self.room(point.place, direction) > 0:
                return self.crossing(point, direction / np.linalg.norm(np.linalg.solve(self.axes, direction)), z, z / 2)
        return None

    def _next_gap(self, points: list[_Point]) -> tuple[int, np.ndarray] | None:
        """Which point to add one after, and the chord from it in the `axes`. Gaps beside a bound come first."""
        places = np.array([point.place for point in points])
        chords = np.linalg.solve(self.axes, np.nan_to_num(np.roll(places, -1, 0) - places).T).T @ [1, 1j]
        is_on_bound, are_stopped = places[:, None] == self.box, np.array([point.is_inside for point in points])
        lies_on_bound = np.any(is_on_bound & np.roll(is_on_bound, -1, 0), axis=(1, 2))
        turns = np.where(is_on_bound.any(axis=(1, 2)), 0, np.abs(np.angle(chords * np.roll(chords, 1).conj())))
        # A chord misses the curve by about its length times the angle through which the curve turns along it.
        needs = np.abs(chords) * (turns + np.roll(turns, -1) + 0.1) * ~lies_on_bound
        gap = int(np.argmax(np.where(are_stopped | np.roll(are_stopped, -1), 1e9, 1) * needs))
        return (gap, np.array([chords[gap].real, chords[gap].imag])) if needs[gap] else None

    def curve(self, z: float, count: int) -> np.ndarray:
        """The closed curve on which the root of the deviance is z.

        It starts with four points, and adds one across the middle of the worst chord until there are `count`.
        """
        points = [self.crossing(self.centre, axis, z, z) for axis in (*self.axes.T, *-self.axes.T)]
        while len(points) < count and (chosen := self._next_gap(points)):
            (gap, chord), length = chosen, np.linalg.norm(chosen[1])
            before, after = points[gap], points[(gap + 1) % len(points)]
            found = self.along_bound(before, 1, z) if before.is_inside else None
            found = self.along_bound(after, -1, z) if found is None and after.is_inside else found
            middle = _Point((before.place + after.place) / 2, before.start)
            normal = self.axes @ (chord[::-1] * [1, -1] / length)
            points.insert(gap + 1, found or self.crossing(middle, normal, z, float(length**2 / 8 / z)))
            if len(points) == _POINTS_FOR_AXES:
                self._fit_axes_to(np.array([point.place for point in points]), z)
        return np.array([point.place for point in (*points, points[0])])

    def _fit_axes_to(self, places: np.ndarray, z: float) -> None:
        """Take the axes from the region's own shape, in place of the covariance, which a bound may leave undefined."""
        cov = np.cov(places.T, bias=True) * 2 / z**2
        if np.all(np.isfinite(cov)) and np.linalg.det(cov) > _LEAST_DETERMINANT * np.prod(np.diag(cov)):
            self.axes = np.linalg.cholesky(cov)


def _curves(again: Refit, _: None, asked: tuple[Any, ...]) -> tuple[list[np.ndarray], np.ndarray]:
    """The curve of each level, and the estimate."""
    quantities, box, roots, count = asked
    surface = _Surface(again, quantities, box)
    return [surface.curve(float(z), count) for z in roots], surface.centre.place


def contour(
    loglik: Loglik,
    result: Fit,
    data: Any,
    names: Sequence[Any],
    levels: float | Sequence[float] = (0.68, 0.95),
    *,
    points: int = 40,
    weights: Any = None,
    penalty: Any = None,
) -> Contour:
    """Joint confidence regions for two quantities, from their profile likelihood.

    A region's boundary holds the pairs (a, b) for which 2·(max ℓ − max ℓ given both) is the χ²₂ quantile of its level,
    −2·log(1 − level). A region that reaches a bound runs along it. Only the part around the estimate is found.

    Args:
        loglik: The log-likelihood or model that was fitted.
        result: Its fit, which must be a single one.
        data: The data that were fitted.
        names: Two entries, such as `("s", "coef[0]")`. Either may be a function of the parameters instead.
        levels: The confidence level of each region.
        points: How many points each curve has, at least 8.
        weights: The fit's weights, if it had any.
        penalty: The fit's penalty, if that was a function.

    >>> def normal(p, x):
    ...     return -((x - p) ** 2) / 2
    >>> result = lhx.fit(normal, jnp.zeros(2), [1.0, 2.0])
    >>> (circle,) = lhx.contour(normal, result, [1.0, 2.0], ("params[0]", "params[1]"), 0.95).curves
    >>> print(f"{jnp.hypot(*(circle - result.params).T).mean():.3f}")
    2.448
    """
    result, levels = require_one(as_fit(result, "contour"), "contour"), tuple(np.atleast_1d(levels).tolist())
    refuse_robust(result, "contour", "a bootstrap")
    if isinstance(names, str) or len(names) != 2 or names[0] == names[1]:
        raise ValueError(f'contour takes two different names, as in ("s", "b"); got {names!r}.')
    layout = result._labels.layout
    roots = [np.sqrt(-2 * np.log1p(-level)) for level in levels if normal_quantile(level)]  # It refuses a bad level.
    wanted = [name if callable(name) else single_entry(layout, name, "contour") for name in names]
    again = refit("contour", loglik, result, data, weights, penalty, stderr=False)
    problem, box = again.problem, np.array([[-np.inf] * 2, [np.inf] * 2])
    if not is_eager(problem):
        raise TypeError("contour needs concrete values. Call it outside jit and vmap.")
    if not is_usable(jax.device_get(result)):
        result.check()
    if problem.penalties_of(Lasso):
        raise ValueError("A profile under lasso is no confidence region. Use lhx.bootstrap, or fit with ridge.")
    for axis, entry in ((axis, entry) for axis, entry in enumerate(wanted) if not callable(entry)):
        if problem.transform.immobile[entry]:
            raise ValueError(f"{layout.names[entry]} is fixed in this fit. Fit again without lhx.fixed() on it.")
        box[:, axis] = np.array(problem.transform.limits)[:, entry]
    quantities = tuple(Quantity.unlimited(problem, what) for what in wanted)
    again = again._replace(problem=ready_for_springs(problem, *quantities))
    curves, estimate = again.run(_curves, None, (quantities, box, np.array(roots), whole_number("points", points, 8)))
    if any(np.isnan(curve).any() for curve in map(np.asarray, curves)):
        warn("A curve is open where it is NaN: the data set no limit there, or the fits on the way failed.", FitWarning)
    labels = [name_of(what) if callable(what) else layout.names[what] for what in wanted]
    return Contour(tuple(map(np.asarray, curves)), np.asarray(estimate), (labels[0], labels[1]), levels)
