"""Newton's step for a log or logit coordinate that is near its bound.

Such a coordinate is the log of a slack s. Where F falls as s or as s² does, each plain step takes 1 or 1/2 from it, for
ever. So after two such steps it takes Newton's step in s itself, and where that would cross the bound, s shrinks up to
a hundredfold. Once the slope at the bound is known to point outward, the coordinate goes there and is held.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.curvature.newton_test import is_faint
from likelihax.engine.parameters.transform import Transform
from likelihax.support.execution.control import on_the_host, xp
from likelihax.support.numerics.linalg import Inverse, epsilon, invert


class Approach(NamedTuple):
    """For each coordinate."""

    heading: Array  # for the bound, by the step from here
    near: Array  # so that it takes its steps in s, from now on
    held: Array  # from the next point on
    slope: Array  # of F, away from the bound
    bend: Array  # the curvature in s, times s²


class Step(NamedTuple):
    move: Array
    decrement: Array
    inverse: Inverse  # of the information, in which a held coordinate has a row of the identity
    approach: Approach | None  # None if no coordinate is bounded


def before_any_step(transform: Transform, zeros: Array) -> Approach | None:
    none = zeros > 0
    return Approach(none, none, none, zeros, zeros + np.inf) if transform.bounded.any() else None


@on_the_host(np.dot)
def _times(rows: Array, vector: Array) -> Array:
    """`rows @ vector`, written so that XLA fuses it with its neighbours."""
    return xp.sum(rows * vector, axis=-1)


def _plain_step(gradient: Array, information: Array) -> Step:
    inverse = invert(information)
    move = _times(inverse.matrix, gradient)
    return Step(move, _times(move, gradient) / 2, inverse, None)


def newton_step(transform: Transform, u: Array, gradient: Array, information: Array, last: Approach | None) -> Step:
    """The step from `u`, given how the last one approached the bounds."""
    if last is None:
        return _plain_step(gradient, information)
    eps, inward, bounded = epsilon(u), transform.inward(u), transform.bounded
    raw_slope, gradient = gradient * inward, xp.where(last.held, 0, gradient)
    information = xp.where(last.held | last.held[:, None], xp.eye(len(u), dtype=u.dtype), information)
    slope, diagonal = gradient * inward, xp.diagonal(information)
    faint = is_faint(xp.abs(diagonal) + xp.abs(slope), bounded)
    # Well below a maximum in s, F is convex in log s. So s's own curvature is taken, or a floor where that has drowned.
    leaves = bounded & (slope > 0) & (last.near | faint | (diagonal < 0))
    in_slack = xp.maximum(diagonal + slope, slope * xp.minimum(30 * xp.sqrt(xp.abs(slope)), 1 / 4))
    move, decrement, inverse, _ = _plain_step(gradient, xp.where(xp.diag(leaves), in_slack, information))

    outward, variances = -move * inward, xp.diagonal(inverse.matrix)
    gain = outward**2 / variances / 2
    # Far from the top, such steps are chance, and steps in s would lead other fits astray.
    heading = bounded & (slope < 0) & (outward > 0.4) & (outward < 1.5) & xp.all(inverse.pivots > 0) & (decrement < 0.1)
    near = last.near | faint | (heading & last.heading)
    softening = xp.where(outward > 0, xp.maximum(1 + xp.minimum(slope, 0) * variances, eps), 1)
    change = -outward / softening  # Newton's step in s, over s

    # The slope, or where there is none the curvature, must be more than rounding in s itself, or F is merely flat.
    is_sloped = outward > 3 / 4
    presses = xp.log(gain) - xp.where(is_sloped, inward, 2 * inward) * u > 0.75 * np.log(eps)
    is_last_to_gain = is_sloped & (decrement <= 2 * xp.sum(xp.where(heading & faint, gain, 0)))
    lands = last.heading & heading & faint & presses & (change < -0.9) & (is_last_to_gain | (decrement <= 100 * eps))
    least = xp.where(lands, xp.minimum(4 * eps / gain, 0.1), xp.clip(decrement, 0.01, 0.1))
    waits = heading & faint & is_sloped  # for the others to converge, where its slope still shows above rounding
    kept = xp.where(lands, least, xp.where(waits, 1, xp.maximum(1 + change, least)))  # the share of s

    in_s = near | leaves
    # The other coordinates follow to their best, given these.
    move = move + _times(inverse.matrix, xp.where(in_s, (inward * (kept - 1) - move) / variances, 0))
    move = xp.where(in_s, inward * xp.log(kept), move)
    return Step(move, decrement, inverse, Approach(heading, near, last.held | lands, raw_slope, diagonal + slope))


def raises_doubt(old: Step, new: Step, moved: Array, change: Array, may_cancel: bool) -> Array:
    """Whether the step `old` showed what only the careful test can judge.

    It `moved` the coordinates that far from their bounds, and F by `change` beyond its rounding.
    """
    assert old.approach is not None and new.approach is not None
    held, near, slope = old.approach.held, new.approach.near, new.approach.slope
    # On its bound a coordinate has no slope left. One rare event would keep a rate of 0 from that.
    rounding = epsilon(slope) ** 0.75
    doubt = xp.any(held & ~((slope > -rounding) & (slope < min(rounding, 1e-11))))
    # Parameters that only the slack identifies, such as an empty component's mean, lose their curvature with it.
    doubt |= xp.any(held & old.approach.heading) & xp.any(~near & (new.inverse.pivots < old.inverse.pivots / 3))
    if may_cancel:  # Such a formula's noise grows towards the bound, and has false maxima. Its curvature in s shows it.
        expected = xp.abs(old.approach.bend) * xp.exp(2 * moved)
        is_noise = xp.abs(new.approach.bend) > 4 * expected + xp.abs(slope) / 4
        doubt |= xp.any(near & ~held & (moved < 0) & is_noise) | (xp.any(held) & (change > 8 * old.decrement))
    return doubt
