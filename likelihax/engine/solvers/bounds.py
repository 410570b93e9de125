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
from likelihax.support.execution.control import with_numpy_body, xp
from likelihax.support.numerics.linalg import Inverse, epsilon, invert

# A plain step towards a bound is 1 where F falls as s does, and 1/2 where it falls as s². These lie around and between.
_SHORTEST_HEADING, _SHORTEST_SLOPED, _LONGEST_HEADING = 0.4, 3 / 4, 1.5
_NEAR_THE_TOP = 0.1  # the decrement below which such a step is no accident


class Approach(NamedTuple):
    """How each coordinate is approaching its bound."""

    heading: Array  # whether the plain step from here heads for the bound
    near: Array  # whether it takes its steps in s from now on
    held: Array  # whether it is held on the bound from the next point on
    slope: Array  # of F, away from the bound
    bend: Array  # the curvature in s, times s²


class Step(NamedTuple):
    """A Newton step, with what was computed on the way."""

    move: Array
    decrement: Array
    inverse: Inverse  # of the information, in which a held coordinate has a row of the identity
    approach: Approach | None  # None if no coordinate is bounded


def before_any_step(transform: Transform, zeros: Array) -> Approach | None:
    """The `Approach` at the start, or None if no coordinate is bounded."""
    none = zeros > 0
    return Approach(none, none, none, zeros, zeros + np.inf) if transform.bounded.any() else None


@with_numpy_body(np.dot)
def _times(rows: Array, vector: Array) -> Array:
    """`rows @ vector`, written so that XLA fuses it with its neighbours."""
    return xp.sum(rows * vector, axis=-1)


def _plain_step(gradient: Array, information: Array) -> Step:
    """The step H⁻¹g and its decrement, with no regard to bounds."""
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
    is_leaving = bounded & (slope > 0) & (last.near | faint | (diagonal < 0))
    curvature_in_s = xp.maximum(diagonal + slope, slope * xp.minimum(30 * xp.sqrt(xp.abs(slope)), 1 / 4))
    move, decrement, inverse, _ = _plain_step(gradient, xp.where(xp.diag(is_leaving), curvature_in_s, information))

    outward, variances = -move * inward, xp.diagonal(inverse.matrix)
    gain = outward**2 / variances / 2
    heading = bounded & (slope < 0) & (outward > _SHORTEST_HEADING) & (outward < _LONGEST_HEADING)
    # Far from the top such steps happen by chance, and steps in s would mislead a fit whose maximum is inside.
    heading = heading & xp.all(inverse.pivots > 0) & (decrement < _NEAR_THE_TOP)
    near = last.near | faint | (heading & last.heading)
    softening = xp.where(outward > 0, xp.maximum(1 + xp.minimum(slope, 0) * variances, eps), 1)
    change = -outward / softening  # Newton's step in s, over s

    # The slope, or where there is none the curvature, must be more than rounding in s itself, or F is merely flat.
    is_sloped = outward > _SHORTEST_SLOPED
    presses = xp.log(gain) - xp.where(is_sloped, inward, 2 * inward) * u > 0.75 * np.log(eps)
    is_last_to_gain = is_sloped & (decrement <= 2 * xp.sum(xp.where(heading & faint, gain, 0)))
    lands = last.heading & heading & faint & presses & (change < -0.9) & (is_last_to_gain | (decrement <= 100 * eps))
    least_kept = xp.where(lands, xp.minimum(4 * eps / gain, 0.1), xp.clip(decrement, 0.01, 0.1))
    waits = heading & faint & is_sloped  # for the others to converge, where its slope still shows above rounding
    kept = xp.where(lands, least_kept, xp.where(waits, 1, xp.maximum(1 + change, least_kept)))  # the share of s

    steps_in_s = near | is_leaving
    # The other coordinates follow to their best, given these.
    move = move + _times(inverse.matrix, xp.where(steps_in_s, (inward * (kept - 1) - move) / variances, 0))
    move = xp.where(steps_in_s, inward * xp.log(kept), move)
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
        expected_bend = xp.abs(old.approach.bend) * xp.exp(2 * moved)
        is_noise = xp.abs(new.approach.bend) > 4 * expected_bend + xp.abs(slope) / 4
        doubt |= xp.any(near & ~held & (moved < 0) & is_noise) | (xp.any(held) & (change > 8 * old.decrement))
    return doubt
