"""Experiments on the likelihood around the end of a climb. Each may also find a better point to resume from."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.objective import Objective
from likelihax.engine.verdict.local import Local, level_at
from likelihax.support.linalg import svd
from likelihax.support.trees import loop


class Better(NamedTuple):
    """The best point that a probe saw."""

    gain: Array
    u: Array


def _best_of(gains: Array, points: Array) -> Better:
    gains = jnp.where(jnp.isfinite(gains), gains, -jnp.inf)
    return Better(jnp.max(gains), points[jnp.argmax(gains)])


def _changes(objective: Objective, local: Local, points: Array) -> Array:
    return jax.lax.map(lambda u: jnp.sum(objective.terms(u) - local.level.terms), points)


class Edges(NamedTuple):
    on_bound: Array  # over u
    escaped: Array  # gone to the infinite end of a half-line
    better: Better


def walk_edges(objective: Objective, local: Local) -> Edges:
    """Walk each log coordinate that has no slope or curvature left, both ways, until F really changes.

    A loss inward and nothing outward is a maximum on the bound. A gain means that the fit merely started near it.
    """
    u, size = local.u, len(local.u)
    idle = objective.chart.bounded & objective.moving
    idle &= (jnp.abs(local.gradient) < 10 * local.delta) & (jnp.abs(local.diagonal) < 10 * local.delta)
    if not objective.chart.bounded.any():
        return Edges(idle, idle, Better(jnp.zeros_like(local.delta), u))

    def walk(route: tuple[Array, Array]) -> tuple[Array, Array]:
        coordinate, stride = route

        def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            distance = state[0] + stride
            level = level_at(objective, u.at[coordinate].add(distance), local.diagonal)
            change = jnp.sum(level.terms - local.level.terms)
            # A formula that cancels towards a limit gets noisier on the way, and then says nothing more.
            real = jnp.abs(change) > local.delta + 30 * level.noise
            lost = (
                ~jnp.isfinite(change) | (level.noise > local.delta) | (jnp.abs(distance) > jnp.abs(u[coordinate]) + 40)
            )
            return distance, jnp.where(real & jnp.isfinite(change), change, 0), ~real & ~lost

        return loop(lambda state: state[2], advance, (0 * stride, 0 * stride, idle[coordinate]))[:2]

    inward = 2 * objective.chart.inward(u)
    coordinates = jnp.tile(jnp.arange(size), 2)
    distances, changes = jax.lax.map(walk, (coordinates, jnp.concatenate([inward, -inward])))
    going_in, going_out = changes[:size], changes[size:]
    best = jnp.argmax(changes)
    better = Better(changes[best], u.at[coordinates[best]].add(distances[best]))
    return Edges((going_in < 0) & (going_out == 0), (going_in == 0) & (going_out < 0), better)


class Errors(NamedTuple):
    flagged: Array  # over θ
    concave: Array
    whitened_axes: Array  # columns along which the information is the identity; flat axes are left out
    better: Better


def try_errors(objective: Objective, local: Local, edges: Edges) -> Errors:
    """Step both ways along each parameter's column of the covariance, far enough to lose δ if F is the parabola that
    its standard error assumes. Flag it if either loss is off by a factor of 2, or if flat axes carry its variance."""
    held = edges.on_bound | edges.escaped  # A step along either is huge, and may end where the formula is all noise.
    inside = local._replace(scale=jnp.where(held, 0, local.scale))
    loadings = (jax.jacfwd(objective.natural)(local.u) * inside.scale) @ local.axes
    # Only ratios within a row matter, and squares of a saturated coordinate's scale would overflow.
    largest = jnp.max(jnp.abs(loadings), axis=1, keepdims=True)
    loadings = loadings / jnp.where(largest > 0, largest, 1)
    shares = loadings**2 / local.stiffness
    unidentified = jnp.sum(jnp.where(local.flat, shares, 0), axis=1) > jnp.sum(shares, axis=1) / 2

    columns = jnp.where(local.flat, 0, loadings / local.stiffness)
    # One more row leads off a saddle, along the most convex axis that is not a coordinate on its bound.
    free_part = jnp.sum(jnp.where(held[:, None], 0, local.axes**2), axis=0)
    convex = (local.curvatures < -local.flat_below) & (free_part > 0.5)
    escape = (convex & (jnp.cumsum(convex) == 1)).astype(columns.dtype)
    steps = inside.direction(jnp.vstack([columns, 4 * escape]))
    along = (steps / jnp.where(local.scale > 0, local.scale, 1)) @ local.axes
    loss = jnp.sum(along**2 * local.stiffness, axis=1) / 2
    length = jnp.sqrt(local.delta / jnp.where(loss > 0, loss, 1)).at[-1].multiply(2)
    # Nearer to the bounds, an entry that only their slack identifies, such as an empty component's mean, loses less.
    base = local.u - jnp.where(edges.on_bound, objective.chart.inward(local.u), 0)
    points = base + jnp.vstack([0 * base, steps * length[:, None], -steps * length[:, None]])
    changes = _changes(objective, local, points)
    losses = (changes[0] - changes[1:]).reshape(2, -1)[:, :-1] / local.delta
    misfit = (loss[:-1] != 0) & ~jnp.all((losses > 0.5) & (losses < 2), axis=0)

    root = inside.direction(jnp.diag(jnp.where(local.flat, 0, local.stiffness**-0.5)))
    return Errors(misfit | unidentified, ~jnp.any(convex), root.T, _best_of(changes, points))


def runs_away(objective: Objective, local: Local, flagged: Array) -> tuple[Array, Better]:
    """Whether the flagged part of the estimate lies on a ray to infinity: free to grow, but costly to pull back."""
    theta = objective.natural(local.u)
    part = jnp.where(flagged, theta, 0)
    to_coordinates = jnp.nan_to_num(jax.jacfwd(objective.free)(theta), posinf=0, neginf=0)
    # The singular vectors are the ways to rescale the flagged entries, from the dearest to the cheapest.
    scaled = to_coordinates * part / jnp.where(local.scale > 0, local.scale, jnp.inf)[:, None]
    cost = jnp.where(local.flat, 0, jnp.sqrt(local.stiffness))[:, None] * (local.axes.T @ scaled)
    _, sizes, ways = svd(jnp.nan_to_num(cost, posinf=0, neginf=0))
    cheap_below = jnp.stack([1e3 * local.delta, jnp.sqrt(local.delta), jnp.inf])
    dear = jnp.where(sizes**2 > cheap_below[:, None], jnp.sum(ways * flagged, axis=1), 0)
    rays = part * (1 - dear @ ways)

    factors = jnp.array([0.25, -0.5, -0.9, -0.99, -0.9999], theta.dtype)
    moves = (rays[:, None] * factors[:, None]).reshape(-1, len(theta))
    if objective.chart.bounded.any():
        points = jax.vmap(objective.free)(theta + moves)
    else:
        points = local.u + moves @ to_coordinates.T
    levels = jax.lax.map(lambda u: _change_and_noise(objective, local, u), points)
    changes, noises = (values.reshape(len(rays), -1) for values in levels)
    grows_freely = changes[:, 0] > -local.delta - 4 * noises[:, 0]
    resists = jnp.any(changes[:, 1:] < -1e3 * local.delta, axis=1)
    # Growth that gains is the ray itself. Only pulling back, off a plateau, is worth resuming from.
    gains = jnp.where((factors < 0) & (changes > 30 * noises), changes, 0)
    return jnp.any(grows_freely & resists), _best_of(gains.ravel(), points)


def _change_and_noise(objective: Objective, local: Local, u: Array) -> tuple[Array, Array]:
    level = level_at(objective, u)
    return jnp.sum(level.terms - local.level.terms), level.noise
