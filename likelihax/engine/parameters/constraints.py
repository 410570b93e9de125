"""Constraints, each a bijection between free coordinates and the values that it allows.

A constraint acts on groups of entries, held as the rows of a matrix: a simplex on each probability vector, an interval
on each entry alone. Every bound is reached by sending one coordinate to infinity, which is how the verdict finds it.
"""

import dataclasses
import math
from typing import ClassVar

import numpy as np
from jax import Array

from likelihax.support.execution.control import xp
from likelihax.support.numerics.linalg import cholesky, epsilon

_START_TOLERANCE = 1e-4  # by how much a start may miss its sum, or symmetry


@dataclasses.dataclass(frozen=True)
class Constraint:
    """The interface of a constraint, and itself the absence of one: the identity map.

    The natural values `x` are (groups, entries), and the free coordinates `u` are (groups, coordinates). `anchor` is
    `x` at a nearby point, and `fixed_sum` is the sum of each group's fixed entries, which `x` leaves out.
    """

    requirement: ClassVar[str] = "be finite"
    allows_fixed_entries: ClassVar[bool] = True

    def group(self, index: np.ndarray) -> np.ndarray:
        """Arrange the positions of the entries as (groups, entries)."""
        return index.reshape(-1, 1)

    def bounded(self, entries: int) -> np.ndarray:
        """For each coordinate of a group, whether it is the log or logit of a distance to a bound."""
        return np.zeros(entries, bool)

    def to_natural(self, u: Array, anchor: Array, fixed_sum: Array) -> Array:
        """The natural values `x` at the free coordinates `u`."""
        return u

    def to_free(self, x: Array, anchor: Array, fixed_sum: Array) -> Array:
        """The inverse of `to_natural`: infinite on a bound, and NaN beyond it."""
        return x

    def jacobian(self, u: Array, anchor: Array, fixed_sum: Array) -> Array:
        """(groups, entries, coordinates): the derivatives of `to_natural`."""
        return xp.ones_like(u)[:, None]

    def bending(self, u: Array, anchor: Array, fixed_sum: Array, gradient: Array) -> Array:
        """(groups, coordinates, coordinates): the Hessian of gradient·to_natural(u)."""
        return xp.zeros_like(u)[:, None]

    def owners(self, anchor: Array) -> Array:
        """For each coordinate, the entry of its group that it stands for."""
        return xp.arange(len(self.bounded(anchor.shape[1])))[None]

    def inward(self, u: Array) -> Array:
        """The sign of a move away from the nearest bound."""
        return xp.ones_like(u)

    def farthest(self, u: Array) -> float:
        """The size of a coordinate that stands in for infinity: on the bound to rounding, with finite derivatives."""
        return -2 * math.log(epsilon(u))

    def touching(self, on_bound: Array) -> Array:
        """The mask `on_bound`, widened to all the entries that those bounds involve, such as both sides of a gap."""
        return on_bound

    def limits(self, entries: int) -> tuple[np.ndarray | float, np.ndarray | float]:
        """The lower and upper limit of each entry taken alone."""
        return -np.inf, np.inf

    def holds(self, x: np.ndarray, fixed_sum: np.ndarray) -> np.ndarray:
        """Whether each group lies strictly inside the constraint."""
        low, high = self.limits(x.shape[1])
        return np.all((x > low) & (x < high), axis=1)


class Fixed(Constraint):
    """Entries that keep their starting values, and have no coordinates."""


@dataclasses.dataclass(frozen=True)
class Interval(Constraint):
    """Entries between two bounds, of which one may be infinite."""

    low: float
    high: float

    @property
    def requirement(self) -> str:  # type: ignore[override]
        return f"lie strictly between {self.low:g} and {self.high:g}"

    @property
    def _two_sided(self) -> bool:
        return math.isfinite(self.high - self.low)

    def bounded(self, entries: int) -> np.ndarray:
        return np.ones(entries, bool)

    def to_natural(self, u: Array, anchor: Array, fixed_sum: Array) -> Array:
        if not self._two_sided:
            return self.low + xp.exp(u) if math.isfinite(self.low) else self.high - xp.exp(u)
        # Measured from the nearer bound, so that a wide interval costs no digits near either end.
        slack = (self.high - self.low) * xp.sigmoid(xp.where(u < 0, u, -u))
        return xp.where(u < 0, self.low + slack, self.high - slack)

    def to_free(self, x: Array, anchor: Array, fixed_sum: Array) -> Array:
        if self._two_sided:
            return xp.log(x - self.low) - xp.log(self.high - x)
        return xp.log(x - self.low if math.isfinite(self.low) else self.high - x)

    def jacobian(self, u: Array, anchor: Array, fixed_sum: Array) -> Array:
        if self._two_sided:
            return ((self.high - self.low) * xp.sigmoid(u) * xp.sigmoid(-u))[:, None]
        return (xp.exp(u) if math.isfinite(self.low) else -xp.exp(u))[:, None]

    def bending(self, u: Array, anchor: Array, fixed_sum: Array, gradient: Array) -> Array:
        return self.jacobian(u, anchor, fixed_sum) * (gradient * (-xp.tanh(u / 2) if self._two_sided else 1))[:, None]

    def inward(self, u: Array) -> Array:
        return xp.where(u > 0, -1, xp.ones_like(u)) if self._two_sided else xp.ones_like(u)

    def farthest(self, u: Array) -> float:
        return super().farthest(u) / (2 if self._two_sided else 1)

    def limits(self, entries: int) -> tuple[float, float]:
        return self.low, self.high


class UpToInfinity(Interval):
    """A half-line whose bound is its infinite end, as for the degrees of freedom of Student's t."""

    side = 1  # the bound is at +∞, as for a `Linked` with this side

    def inward(self, u: Array) -> Array:
        return -xp.ones_like(u)


@dataclasses.dataclass(frozen=True)
class Linked(Constraint):
    """A free entry that holds a constant parameter on the scale of its link. A bound is then an end of the line."""

    link: str
    side: int  # where the bound is: −1, 1, or 0 if there is none
    meaning: str  # what an estimate on that bound means, for the summary

    def bounded(self, entries: int) -> np.ndarray:
        return np.full(entries, self.side != 0)

    def inward(self, u: Array) -> Array:
        return xp.full_like(u, -self.side or 1)


@dataclasses.dataclass(frozen=True)
class Folded(Constraint):
    """A diagonal entry of a Cholesky factor. It is fitted freely, since its column's sign changes nothing.

    So a variance of 0 is reached in a few steps, where its log would have to run to −∞.
    """

    column: tuple[int, ...]  # the offsets in θ, from this entry, of the entries of its column

    requirement = "be above 0"

    def limits(self, entries: int) -> tuple[float, float]:
        return 0.0, np.inf


@dataclasses.dataclass(frozen=True)
class _AlongAxis(Constraint):
    """A constraint whose groups run along one axis, or over the whole array if that is None."""

    axis: int | None

    def group(self, index: np.ndarray) -> np.ndarray:
        if self.axis is None:
            return index.reshape(1, -1)
        if not -index.ndim <= self.axis < index.ndim:
            raise ValueError(f"it acts along axis {self.axis}, which an array of shape {index.shape} lacks")
        return np.moveaxis(index, self.axis, -1).reshape(-1, index.shape[self.axis])


class Simplex(_AlongAxis):
    """Probabilities, as log-ratios to the anchor's largest entry, which is the one that cannot be on its bound."""

    requirement = "be positive and sum to 1"

    def bounded(self, entries: int) -> np.ndarray:
        return np.ones(entries - 1, bool)

    def owners(self, anchor: Array) -> Array:
        positions = xp.arange(anchor.shape[1] - 1)
        return positions + (positions >= xp.argmax(anchor, axis=1, keepdims=True))

    def to_natural(self, u: Array, anchor: Array, fixed_sum: Array) -> Array:
        zero = xp.zeros((len(u), 1), u.dtype)
        side = xp.arange(anchor.shape[1]) - xp.argmax(anchor, axis=1, keepdims=True)
        before, after = xp.concatenate([u, zero], axis=1), xp.concatenate([zero, u], axis=1)
        return (1 - fixed_sum) * xp.softmax(xp.where(side < 0, before, xp.where(side > 0, after, 0)), axis=1)

    def to_free(self, x: Array, anchor: Array, fixed_sum: Array) -> Array:
        largest = xp.argmax(anchor, axis=1, keepdims=True)
        others = xp.where(xp.arange(x.shape[1] - 1) < largest, x[:, :-1], x[:, 1:])
        return xp.log(others / xp.take_along_axis(x, largest, axis=1))

    def jacobian(self, u: Array, anchor: Array, fixed_sum: Array) -> Array:
        x, owners = self.to_natural(u, anchor, fixed_sum), self.owners(anchor)
        is_owner = xp.arange(x.shape[1])[:, None] == owners[:, None]
        return x[:, :, None] * (is_owner - xp.take_along_axis(x / (1 - fixed_sum), owners, axis=1)[:, None])

    def bending(self, u: Array, anchor: Array, fixed_sum: Array, gradient: Array) -> Array:
        shares = xp.take_along_axis(self.to_natural(u, anchor, 0 * fixed_sum), self.owners(anchor), axis=1)
        slopes = gradient[:, None] @ self.jacobian(u, anchor, fixed_sum)
        crossed = shares[:, :, None] * slopes
        return slopes * xp.eye(u.shape[1]) - crossed - crossed.mT

    def limits(self, entries: int) -> tuple[float, float]:
        return 0.0, 1.0

    def holds(self, x: np.ndarray, fixed_sum: np.ndarray) -> np.ndarray:
        return np.all(x > 0, axis=1) & (np.abs(x.sum(axis=1) + fixed_sum[:, 0] - 1) < _START_TOLERANCE)


class SumToZero(_AlongAxis):
    """Entries that sum to 0, in an orthonormal basis with one axis near each entry's. A skewed one would be slow."""

    requirement = "sum to 0"

    def bounded(self, entries: int) -> np.ndarray:
        return np.zeros(entries - 1, bool)

    def to_natural(self, u: Array, anchor: Array, fixed_sum: Array) -> Array:
        size, total = anchor.shape[1], u.sum(axis=1, keepdims=True)
        return xp.concatenate([u - total / (size + size**0.5), -total / size**0.5], axis=1) - fixed_sum / size

    def to_free(self, x: Array, anchor: Array, fixed_sum: Array) -> Array:
        size = x.shape[1]
        return x[:, :-1] - x[:, :-1].sum(axis=1, keepdims=True) / (size + size**0.5) - x[:, -1:] / size**0.5

    def jacobian(self, u: Array, anchor: Array, fixed_sum: Array) -> Array:
        return self.to_natural(xp.eye(u.shape[1]), anchor, 0 * fixed_sum[:1]).T

    def holds(self, x: np.ndarray, fixed_sum: np.ndarray) -> np.ndarray:
        return np.abs(x.sum(axis=1) + fixed_sum[:, 0]) <= _START_TOLERANCE * np.abs(x).sum(axis=1)


class Ordered(_AlongAxis):
    """Increasing entries, as the first and then the logs of the gaps."""

    requirement = "increase strictly"
    allows_fixed_entries = False

    def bounded(self, entries: int) -> np.ndarray:
        return np.arange(entries) > 0

    def to_natural(self, u: Array, anchor: Array, fixed_sum: Array) -> Array:
        return xp.cumsum(xp.concatenate([u[:, :1], xp.exp(u[:, 1:])], axis=1), axis=1)

    def to_free(self, x: Array, anchor: Array, fixed_sum: Array) -> Array:
        return xp.concatenate([x[:, :1], xp.log(xp.diff(x, axis=1))], axis=1)

    def jacobian(self, u: Array, anchor: Array, fixed_sum: Array) -> Array:
        return xp.tri(u.shape[1]) * xp.where(self.bounded(u.shape[1]), xp.exp(u), 1)[:, None]

    def bending(self, u: Array, anchor: Array, fixed_sum: Array, gradient: Array) -> Array:
        return gradient[:, None] @ self.jacobian(u, anchor, fixed_sum) * xp.diag(self.bounded(u.shape[1]))

    def touching(self, on_bound: Array) -> Array:
        return on_bound | xp.roll(on_bound, -1, axis=1)

    def holds(self, x: np.ndarray, fixed_sum: np.ndarray) -> np.ndarray:
        return np.all(np.diff(x, axis=1) > 0, axis=1)


class PositiveDefinite(Constraint):
    """A matrix LL', as the lower triangle of its Cholesky factor L, with the log of the squared diagonal."""

    requirement = "be symmetric and positive definite"
    allows_fixed_entries = False

    def group(self, index: np.ndarray) -> np.ndarray:
        if index.ndim < 2 or index.shape[-1] != index.shape[-2]:
            raise ValueError(f"it needs square matrices in the last two axes, and the shape is {index.shape}")
        return index.reshape(-1, index.shape[-1] ** 2)

    def bounded(self, entries: int) -> np.ndarray:
        return np.equal(*np.tril_indices(math.isqrt(entries)))

    def owners(self, anchor: Array) -> Array:
        return xp.asarray(_lower_triangle(anchor.shape[1]))[None]

    def _factor(self, u: Array, entries: int) -> tuple[Array, Array]:
        """L, and the slope of each of its packed entries in its coordinate."""
        size, on_diagonal = math.isqrt(entries), self.bounded(entries)
        packed = xp.where(on_diagonal, xp.exp(xp.where(on_diagonal, u, 0) / 2), u)
        source = np.zeros((size, size), int)
        source[np.tril_indices(size)] = np.arange(u.shape[1])
        return xp.tril(packed[:, source]), xp.where(on_diagonal, packed / 2, 1)

    def to_natural(self, u: Array, anchor: Array, fixed_sum: Array) -> Array:
        factor, _ = self._factor(u, anchor.shape[1])
        return (factor @ factor.mT).reshape(anchor.shape)

    def jacobian(self, u: Array, anchor: Array, fixed_sum: Array) -> Array:
        factor, slopes = self._factor(u, anchor.shape[1])
        rows, columns = np.tril_indices(factor.shape[1])
        half = (np.arange(factor.shape[1])[:, None, None] == rows) * (factor[:, :, columns] * slopes[:, None])[:, None]
        return (half + half.swapaxes(1, 2)).reshape(*anchor.shape, -1)

    def bending(self, u: Array, anchor: Array, fixed_sum: Array, gradient: Array) -> Array:
        factor, slopes = self._factor(u, anchor.shape[1])
        rows, columns = np.tril_indices(factor.shape[1])
        square = gradient.reshape(factor.shape)
        symmetrised = square + square.mT
        between = (
            symmetrised[:, rows[:, None], rows] * (columns[:, None] == columns) * slopes[:, None] * slopes[:, :, None]
        )
        return between + ((symmetrised @ factor)[:, rows, columns] * slopes / 2)[:, None] * np.diag(rows == columns)

    def to_free(self, x: Array, anchor: Array, fixed_sum: Array) -> Array:
        size, on_diagonal = math.isqrt(x.shape[1]), self.bounded(x.shape[1])
        packed = _jittered_cholesky(x.reshape(-1, size, size)).reshape(x.shape)[:, _lower_triangle(x.shape[1])]
        return xp.where(on_diagonal, 2 * xp.log(xp.where(on_diagonal, packed, 1)), packed)

    def touching(self, on_bound: Array) -> Array:
        size = math.isqrt(on_bound.shape[1])
        rows = on_bound[:, :: size + 1]
        return (rows[:, :, None] | rows[:, None, :]).reshape(on_bound.shape)

    def limits(self, entries: int) -> tuple[np.ndarray, float]:
        return np.where(np.eye(math.isqrt(entries), dtype=bool).ravel(), 0, -np.inf), np.inf

    def holds(self, x: np.ndarray, fixed_sum: np.ndarray) -> np.ndarray:
        size = math.isqrt(x.shape[1])
        with np.errstate(all="ignore"):
            sd = np.sqrt(x[:, :: size + 1])
            correlation = np.nan_to_num(x.reshape(-1, size, size) / sd[:, None] / sd[:, :, None])
        symmetric = np.abs(correlation - correlation.mT).max(axis=(1, 2)) < _START_TOLERANCE
        return symmetric & (np.linalg.eigvalsh(correlation)[:, 0] > 0)


def _lower_triangle(entries: int) -> np.ndarray:
    """The flat positions on and below the diagonal of a square matrix with this many entries."""
    return np.flatnonzero(np.tri(math.isqrt(entries)))


def _jittered_cholesky(matrices: Array) -> Array:
    """Cholesky factors, with the diagonal raised slightly where an estimate on the bound is singular to rounding."""
    size = matrices.shape[-1]
    plain = cholesky(xp.stop_gradient(matrices))[0]
    jitter = xp.where(xp.isnan(plain).any(axis=(1, 2), keepdims=True), 4 * size * epsilon(matrices), 0)
    return cholesky(matrices * (1 + jitter * xp.eye(size, dtype=matrices.dtype)))[0]


def positive() -> Constraint:
    """x > 0, fitted as x = exp(u).

    >>> def exponential(p, time):
    ...     return jnp.log(p["rate"]) - p["rate"] * time
    >>> result = lhx.fit(exponential, {"rate": 1}, [1.0, 3.0], constraints={"rate": lhx.positive()})
    >>> print(f"{result.params['rate']:.3f}")
    0.500
    """
    return Interval(0.0, math.inf)


def interval(low: float, high: float) -> Constraint:
    """low < x < high, fitted as x = low + (high − low)·sigmoid(u). One bound may be infinite.

    With an infinite bound, the distance to the other is fitted as exp(u).

    Args:
        low: The lower bound: one number for all the entries, or `-math.inf`.
        high: The upper bound, or `math.inf`.

    >>> def coin(p, heads):
    ...     return jnp.where(heads, jnp.log(p), jnp.log1p(-p))
    >>> print(f"{lhx.fit(coin, 0.5, [1, 0, 0, 0], constraints=lhx.interval(0, 1)).params:.3f}")
    0.250
    """
    if np.ndim(low) or np.ndim(high):
        raise ValueError('interval takes two numbers. To bound entries differently, use paths such as "coef[0]".')
    if not low < high:
        raise ValueError(f"interval needs low < high, but they are {low} and {high}. To hold a value, use lhx.fixed().")
    return Interval(float(low), float(high)) if math.isfinite(low) or math.isfinite(high) else Constraint()


def simplex(axis: int | None = -1) -> Constraint:
    """xₖ > 0 and Σₖ xₖ = 1 along `axis`, fitted as K − 1 log-ratios.

    Args:
        axis: The axis of each probability vector, or None if all the entries make one.

    >>> def die(p, face):
    ...     return jnp.log(p[face])
    >>> lhx.fit(die, jnp.ones(3) / 3, [0, 0, 1, 2], constraints=lhx.simplex()).params.tolist()
    [0.5, 0.25, 0.25]
    """
    return Simplex(axis)


def sum_to_zero(axis: int | None = -1) -> Constraint:
    """Σₖ xₖ = 0 along `axis`, or over every entry if it is None.

    >>> lhx.fit(lambda p, y: -((y - p) ** 2), jnp.zeros(2), [1.0, 4.0], constraints=lhx.sum_to_zero(0)).params.tolist()
    [-1.5, 1.5]
    """
    return SumToZero(axis)


def positive_definite() -> Constraint:
    """Symmetric positive definite matrices in the last two axes, fitted as Σ = LL' with a log diagonal.

    >>> def normal(cov, x):
    ...     return jax.scipy.stats.multivariate_normal.logpdf(x, jnp.zeros(2), cov)
    >>> lhx.fit(normal, jnp.eye(2), [[2.0, 1.0], [0.0, 1.0]], constraints=lhx.positive_definite()).params.tolist()
    [[2.0, 1.0], [1.0, 1.0]]
    """
    return PositiveDefinite()


def ordered() -> Constraint:
    """x₀ < x₁ < … along the last axis, fitted as x₀ and the logs of the gaps.

    >>> result = lhx.fit(lambda p, y: -((y - p) ** 2), jnp.arange(3), [1.0, 4.0, 2.0], constraints=lhx.ordered())
    >>> result.params.tolist(), lhx.Status(int(result.status)).name
    ([1.0, 3.0, 3.0], 'AT_BOUND')
    """
    return Ordered(-1)


def fixed() -> Constraint:
    """Hold the starting value. The entry has no coordinate, a standard error of 0, and does not count in `n_free`.

    >>> result = lhx.fit(lambda p, y: -((y - p) ** 2), jnp.zeros(2), [1.0, 4.0], constraints={"[0]": lhx.fixed()})
    >>> result.params.tolist(), int(result.n_free)
    ([0.0, 4.0], 1)
    """
    return Fixed()
