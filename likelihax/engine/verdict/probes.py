"""Experiments on the likelihood around the end of a climb. Each may also find a better point to resume from."""

from typing import NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.curvature.quadratic import Quadratic, level_at
from likelihax.engine.objective.objective import Objective
from likelihax.support.execution.control import each, loop, xp
from likelihax.support.numerics.linalg import svd

_ABOVE_NOISE = 30  # A change far from the estimate is real only if it is this many times the noise there.
_LONGEST_WALK = 40  # in a log coordinate, beyond its own size
_COSTLY = 1e3  # A loss of this many times δ is a large one.


class Better(NamedTuple):
    """The best point that a probe saw."""

    increase: Array
    u: Array


def _best_of(increases: Array, points: Array) -> Better:
    increases = xp.where(xp.isfinite(increases), increases, -np.inf)
    return Better(xp.max(increases), points[xp.argmax(increases)])


def _changes(objective: Objective, local: Quadratic, points: Array) -> Array:
    """The change in F from `local` to each of the points."""
    return each(lambda u: xp.sum(objective.terms(u) - local.level.terms), points)


class Edges(NamedTuple):
    """What `walk_edges` found."""

    on_bound: Array  # over u
    escaped: Array  # gone to the infinite end of a half-line
    better: Better


def walk_edges(objective: Objective, local: Quadratic) -> Edges:
    """Walk each log coordinate that has no slope or curvature left, both ways, until F really changes.

    A loss inward and nothing outward is a maximum on the bound. A gain means that the fit merely started near it.
    """
    u, size = local.u, len(local.u)
    idle = objective.transform.bounded & objective.moving
    idle &= (xp.abs(local.gradient) < 10 * local.delta) & (xp.abs(local.diagonal) < 10 * local.delta)
    if not objective.transform.bounded.any():
        return Edges(idle, idle, Better(xp.zeros_like(local.delta), u))

    def moved(coordinate: Array, distance: Array) -> Array:
        return xp.put(u, coordinate, u[coordinate] + distance)

    def walk(path: tuple[Array, Array]) -> tuple[Array, Array]:
        """How far one coordinate went in such strides, and the real change in F there, or 0 if there was none."""
        coordinate, stride = path

        def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            distance = state[0] + stride
            level = level_at(objective, moved(coordinate, distance), local.diagonal)
            change = xp.sum(level.terms - local.level.terms)
            # A formula that cancels towards a limit gets noisier on the way, and then says nothing more.
            real = xp.abs(change) > local.delta + _ABOVE_NOISE * level.noise
            lost = ~xp.isfinite(change) | (level.noise > local.delta)
            lost |= xp.abs(distance) > xp.abs(u[coordinate]) + _LONGEST_WALK
            return distance, xp.where(real & xp.isfinite(change), change, 0), ~real & ~lost

        return loop(lambda state: state[2], advance, (0 * stride, 0 * stride, idle[coordinate]))[:2]

    inward = 2 * objective.transform.inward(u)
    coordinates = xp.tile(xp.arange(size), 2)
    distances, changes = each(walk, (coordinates, xp.concatenate([inward, -inward])))
    going_in, going_out = changes[:size], changes[size:]
    best = xp.argmax(changes)
    better = Better(changes[best], moved(coordinates[best], distances[best]))
    return Edges((going_in < 0) & (going_out == 0), (going_in == 0) & (going_out < 0), better)


class Errors(NamedTuple):
    """What `try_errors` found."""

    flagged: Array  # over θ
    concave: Array
    whitened_axes: Array  # columns along which the information is the identity; flat axes are left out
    better: Better


def try_errors(objective: Objective, local: Quadratic, edges: Edges) -> Errors:
    """Test each standard error against the likelihood, and flag the entries that fail.

    It steps both ways along each entry's column of the covariance, far enough to lose δ if F is the parabola that the
    error assumes. An entry fails if either loss is off by a factor of 2, or if flat axes carry its variance.
    """
    held = edges.on_bound | edges.escaped  # A step along either is huge, and may end where the formula is all noise.
    inside = local._replace(scale=xp.where(held, 0, local.scale))
    loadings = (objective.jacobian(local.u) * inside.scale) @ local.axes
    # Only ratios within a row matter, and squares of a saturated coordinate's scale would overflow.
    largest = xp.max(xp.abs(loadings), axis=1, keepdims=True)
    loadings = loadings / xp.where(largest > 0, largest, 1)
    shares = loadings**2 / local.stiffness
    unidentified = xp.sum(xp.where(local.flat, shares, 0), axis=1) > xp.sum(shares, axis=1) / 2

    columns = xp.where(local.flat, 0, loadings / local.stiffness)
    # One more row leads off a saddle, along the most convex axis that is not a coordinate on its bound.
    free_part = xp.sum(xp.where(held[:, None], 0, local.axes**2), axis=0)
    convex = (local.curvatures < -local.flat_below) & (free_part > 0.5)
    off_saddle = (convex & (xp.cumsum(convex) == 1)).astype(columns.dtype)
    steps = inside.direction(xp.vstack([columns, 4 * off_saddle]))
    along = (steps / xp.where(local.scale > 0, local.scale, 1)) @ local.axes
    predicted_loss = xp.sum(along**2 * local.stiffness, axis=1) / 2
    length = xp.sqrt(local.delta / xp.where(predicted_loss > 0, predicted_loss, 1))
    length = xp.put(length, -1, 2 * length[-1])
    # Nearer to the bounds, an entry that only their slack identifies, such as an empty component's mean, loses less.
    base = local.u - xp.where(edges.on_bound, objective.transform.inward(local.u), 0)
    points = base + xp.vstack([0 * base, steps * length[:, None], -steps * length[:, None]])
    changes = _changes(objective, local, points)
    losses = (changes[0] - changes[1:]).reshape(2, -1)[:, :-1] / local.delta
    misfit = (predicted_loss[:-1] != 0) & ~xp.all((losses > 0.5) & (losses < 2), axis=0)

    root = inside.direction(xp.diag(xp.where(local.flat, 0, local.stiffness**-0.5)))
    return Errors(misfit | unidentified, ~xp.any(convex), root.T, _best_of(changes, points))


def runs_away(objective: Objective, local: Quadratic, flagged: Array) -> tuple[Array, Better]:
    """Whether the flagged part of the estimate is a direction of recession: free to grow, but costly to pull back."""
    theta = objective.natural(local.u)
    part = xp.where(flagged, theta, 0)
    to_coordinates = xp.nan_to_num(objective.likelihood.inverse_jacobian(theta), posinf=0, neginf=0)
    # The singular vectors are the ways to rescale the flagged entries, from the costliest to the cheapest.
    scaled = to_coordinates * part / xp.where(local.scale > 0, local.scale, np.inf)[:, None]
    cost = xp.where(local.flat, 0, xp.sqrt(local.stiffness))[:, None] * (local.axes.T @ scaled)
    _, sizes, rescalings = svd(xp.nan_to_num(cost, posinf=0, neginf=0))
    cheap_below = xp.stack([_COSTLY * local.delta, xp.sqrt(local.delta), np.inf])
    costly_parts = xp.where(sizes**2 > cheap_below[:, None], xp.sum(rescalings * flagged, axis=1), 0)
    directions = part * (1 - costly_parts @ rescalings)

    factors = xp.array([0.25, -0.5, -0.9, -0.99, -0.9999], theta.dtype)
    moves = (directions[:, None] * factors[:, None]).reshape(-1, len(theta))
    if objective.transform.bounded.any():
        points = each(objective.free, theta + moves, len(moves))
    else:
        points = local.u + moves @ to_coordinates.T
    levels = each(lambda u: _change_and_noise(objective, local, u), points)
    changes, noises = (values.reshape(len(directions), -1) for values in levels)
    grows_freely = changes[:, 0] > -local.delta - 4 * noises[:, 0]
    resists = xp.any(changes[:, 1:] < -_COSTLY * local.delta, axis=1)
    # Growth that gains is the recession itself. Only pulling back, off a plateau, is worth resuming from.
    increases = xp.where((factors < 0) & (changes > _ABOVE_NOISE * noises), changes, 0)
    return xp.any(grows_freely & resists), _best_of(increases.ravel(), points)


def _change_and_noise(objective: Objective, local: Quadratic, u: Array) -> tuple[Array, Array]:
    """The change in F from `local` to `u`, and the noise at `u`."""
    level = level_at(objective, u)
    return xp.sum(level.terms - local.level.terms), level.noise
