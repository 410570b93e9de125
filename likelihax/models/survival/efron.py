"""Efron's rule for m tied events: the k-th sees the risk set less k/m of theirs.

Whole weights can make m a million, so the means over k take a time that does not depend on it.
"""

import math
from typing import Any

import numpy as np
from jax import Array

from likelihax.support.execution.control import may_hold, xp

# So many last terms, which are near the pole, are summed directly. For the others, Euler and Maclaurin's series is good
# to 1e-9.
_SUMMED = 8
_SERIES = {1: -1 / 24, 3: 7 / 5760, 5: -31 / 967680}  # by the order of the derivative, for midpoints


def efron_means(share: Array, count: Array) -> tuple[Array, Array, Array]:
    """The means of log y, 1/y and 1/y² over y = 1 − share·k/count, for k from 0 to count − 1."""
    step = xp.maximum(share / count, np.finfo(share.dtype).tiny ** 0.25)
    product, first, second = xp.ones_like(step), xp.ones_like(step), xp.ones_like(step)  # with the term k = 0
    # One log of a product serves for the sum of logs. Fourth roots keep that product from underflowing.
    for back in range(1, _SUMMED + 1):
        if may_hold(is_due := count > back):
            y = xp.where(is_due, 1 - step * (count - back), 1)
            inverse = is_due / y
            product, first, second = product * xp.sqrt(xp.sqrt(y)), first + inverse, second + inverse * inverse
    sums: Any = 4 * xp.log(product), first, second
    if may_hold(count > _SUMMED + 1):
        sums = map(xp.add, sums, _early_sums(step, xp.maximum(count - _SUMMED - 1, 0)))
    logs, first, second = (total / count for total in sums)
    return logs, first, second


def _early_sums(step: Array, count: Array) -> tuple[Array, Array, Array]:
    """The sums of log y, 1/y and 1/y² over y = 1 − step·k for k from 1 to count, by Euler and Maclaurin's formula."""
    falls = step / 2, step * (count + 0.5)
    (top, bottom), (log_top, log_bottom) = (1 - fall for fall in falls), (xp.log1p(-fall) for fall in falls)

    def series(inverse: Array, power: int) -> Array:
        """The correction at one end, where 1/y is `inverse`: for y to minus this power, or for −log y if it is 0."""
        first, third, fifth = (factor * math.factorial(order + power - 1) for order, factor in _SERIES.items())
        ratio = step * inverse
        return ratio * (first + ratio**2 * (third + ratio**2 * fifth)) * inverse**power

    logs, first, second = (series(1 / bottom, power) - series(1 / top, power) for power in range(3))
    return (
        (top * log_top - bottom * log_bottom) / step - count - logs,
        (log_top - log_bottom) / step + first,
        count / (top * bottom) + second,
    )
