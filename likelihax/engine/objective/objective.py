"""The penalised log-likelihood per unit of weight, as a function F(u) of the free coordinates."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from likelihax.engine.data.problem import Problem
from likelihax.engine.hooks import Hooks, all_penalties
from likelihax.engine.objective import derived, differentiation
from likelihax.engine.objective.differentiation import Derivatives, by_differences, second_derivatives
from likelihax.engine.objective.likelihood import Likelihood
from likelihax.engine.parameters.penalties import Firth, Lasso, Penalty, Point, Pseudocounts, Ridge
from likelihax.engine.parameters.transform import Transform
from likelihax.support.execution.control import each, is_on_host, is_wholly_in_numpy, on_host, xp
from likelihax.support.execution.kernels import kernel
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.numerics.linalg import epsilon, invert
from likelihax.support.trees import Tree, node, replaced, static


@node
class Objective:
    """F(u) and its derivatives, perhaps with some coordinates held."""

    likelihood: Likelihood
    penalty: tuple[Penalty, ...]  # the caller's
    has_penalties: bool = static()  # of the caller's or the model's
    held: Array | None = None  # coordinates that stay at `held_at`
    held_at: Any = None
    linear: Array | None = None  # F gains linear·u, such as the slope of a lasso penalty within one orthant

    @classmethod
    def of(cls, problem: Problem, kept: Array | None = None) -> "Objective":
        """The objective without an anchor."""
        return cls(Likelihood.of(problem, kept), problem.penalty, bool(_active(problem.model, problem.penalty)))

    @classmethod
    def at(cls, problem: Problem, theta: Array, kept: Array | None = None) -> tuple["Objective", Array]:
        """The objective with its transform anchored at the natural point `theta`, and that point's coordinates."""
        return cls.of(problem, kept).moved_to(theta)

    def moved_to(self, theta: Array) -> tuple["Objective", Array]:
        """The objective anchored at the natural point `theta`, and that point's coordinates."""
        inner = self.likelihood.shift(theta, 1)
        return self.anchored(inner), self.transform.inside(self.transform.to_free(inner, inner))

    def anchored(self, anchor: Array) -> "Objective":
        return replaced(self, likelihood=replaced(self.likelihood, anchor=anchor))

    def by_differences(self) -> "Objective":
        """The objective with its information taken from differences of the gradient."""
        modes = self.likelihood.differentiation._replace(twice=False)
        return replaced(self, likelihood=replaced(self.likelihood, differentiation=modes))

    def searched(self, u: Array, start: Array | None) -> tuple["Objective", Array | None]:
        """The objective at `u` alone, with any latent variables at the mode found from `start`; and that mode."""
        if start is None:
            return self, None
        likelihood = self.likelihood.searched(self.inner(u), start)
        return replaced(self, likelihood=likelihood), likelihood.model._mode

    def holding(self, held: Any, u: Array) -> "Objective":
        return replaced(self, held=held if self.held is None else held | self.held, held_at=u)

    def holding_entries(self, entries: Array, u: Array) -> "Objective":
        """The objective with the coordinates held that stand for these entries of θ, which are on their bounds."""
        return self.holding(entries[self.owners], u) if self.transform.bounded.any() else self

    @property
    def transform(self) -> Transform:
        return self.likelihood.transform

    @property
    def hooks(self) -> Hooks:
        return self.likelihood.hooks

    @property
    def anchor(self) -> Array:
        return self.likelihood.anchor

    @property
    def owners(self) -> Array:
        return self.transform.owners(self.anchor)

    def entries_of(self, coordinates: Array) -> Array:
        return self.transform.entries_of(coordinates, self.anchor)

    @property
    def total_weight(self) -> Array:
        """The unit of F: the sum of the weights, or for sequences their weighted number of steps."""
        return xp.maximum(*self.likelihood.prepared.totals[:2])

    @property
    def compilable(self) -> bool:
        """Whether a kernel can hold a pass over the rows. It cannot for a stream, which the host reads."""
        return self.likelihood.rows.stream is None

    @property
    def moving(self) -> Array:
        return xp.ones(self.transform.size, bool) if self.held is None else ~self.held

    def _pinned(self, u: Array) -> Array:
        return u if self.held is None else xp.where(self.held, self.held_at, u)

    def _along_moving(self, vectors: Array) -> Array:
        return vectors if self.held is None else xp.where(self.held, 0, vectors)

    def inner(self, u: Array) -> Array:
        return self.likelihood.inner(self._pinned(u))

    def natural(self, u: Array) -> Array:
        return self.likelihood.natural(self._pinned(u))

    def free(self, theta: Array) -> Array:
        return self.likelihood.free(theta)

    def jacobian(self, u: Array) -> Array:
        return self._along_moving(self.likelihood.jacobian(self._pinned(u)))

    # Penalties

    @property
    def penalties(self) -> tuple[Penalty, ...]:
        """The active penalties. The model's may close over its numbers, so each trace reads them anew."""
        return _active(self.likelihood.model, self.penalty) if self.has_penalties else ()

    def penalties_of(self, kind: type) -> list[Any]:
        return [penalty for penalty in self.penalties if isinstance(penalty, kind)]

    @property
    def has_plain_penalties(self) -> bool:
        return all(isinstance(penalty, Ridge | Lasso) for penalty in self.penalties)

    def smooth_penalty(self, u: Array, theta: Array | None = None) -> Array:
        """The smooth part of the penalty. Give the natural point `theta` if it may lie on a bound."""
        return self._of_penalty(_penalty, self._pinned(u), theta) if self.penalties else xp.zeros((), u.dtype)

    def _of_penalty(self, function: Callable[..., Tree], *arguments: Any, **options: Any) -> Tree:
        """`function(likelihood, penalty, ...)`; in NumPy if the penalties have formulas and read no model."""
        prepared = self.likelihood.prepared
        needs_no_model = prepared.origin is None and prepared.totals.statistics is None
        has_formulas = is_on_host() and needs_no_model and all(penalty.has_products for penalty in self.penalties)
        is_small = self.transform.size <= derived.MOST_PARAMETERS_IN_NUMPY
        runs_in_numpy = has_formulas and is_small and not has_user_code(self.penalties)
        with on_host(self.likelihood.rows.dtype) if runs_in_numpy else contextlib.nullcontext():
            return function(self.likelihood, self.penalty, *arguments, **options)

    def is_penalised(self, u: Array, theta: Array, kind: type = Penalty) -> Array:
        """Whether a penalty of this kind has an effect there."""
        if not self.penalties_of(kind):
            return xp.zeros((), bool)
        return self._of_penalty(_has_effect, u, theta, kind=kind)

    def strengths(self, kind: type) -> Array:
        """For each entry of θ, the summed strength of the penalties of this kind."""
        terms = (term.strength * term.mask(self.transform, self.hooks.unpenalised) for term in self.penalties_of(kind))
        return sum(terms, xp.zeros_like(self.anchor))

    def smoothed(self, statistics: Tree) -> Tree:
        """The model's statistics with the pseudocounts added, as its closed form takes them."""
        if not self.penalties_of(Pseudocounts):
            return statistics
        return self.likelihood.model.add_counts(statistics, self.transform.layout.unravel(self.strengths(Pseudocounts)))

    def thresholds(self) -> Array:
        """The lasso strength on each coordinate, per unit of weight."""
        return xp.where(self.transform.unconstrained, self.strengths(Lasso), 0)[self.owners] / self.total_weight

    def kinks(self, u: Array) -> Array:
        """The part of the penalty that is not smooth, per unit of weight."""
        return xp.sum(self.thresholds() * xp.abs(u)) if self.penalties_of(Lasso) else xp.zeros((), u.dtype)

    def on_orthant(self, u: Array) -> "Objective":
        """Lasso's smooth problem near `u`: signs frozen, and zeros held where their slope cannot free them."""
        if not self.penalties_of(Lasso):
            return self
        thresholds, slope = self.thresholds(), self.gradient(u)[1]
        # A zero on the very point of leaving is set free, so that a tie between columns shows as a flat direction.
        held = (u == 0) & (xp.abs(slope) < thresholds * (1 - epsilon(u) ** 0.5))
        signs = xp.sign(xp.where(u == 0, slope, u))
        return replaced(self.holding(held, u), linear=xp.where(held, 0, -thresholds * signs))

    # F and its derivatives

    def _less_penalty(self, u: Array) -> Array:
        smooth = -self.smooth_penalty(u) / self.total_weight
        return smooth if self.linear is None else smooth + self.linear @ u

    def value(self, u: Array) -> Array:
        return self.likelihood.value(self.inner(u)) / self.total_weight + self._less_penalty(u)

    def terms(self, u: Array) -> Array:
        """Terms that sum to F(u). Subtracting two points' terms before summing loses fewer digits."""
        terms = self.likelihood.terms(self.inner(u)) / self.total_weight
        return xp.append(terms, self._less_penalty(u)) if self.penalties else terms

    @property
    def n_terms(self) -> int:
        return self.likelihood.n_terms + bool(self.penalties)

    def _combined(self, u: Array, of_likelihood: Any, of_penalty: Any, *arguments: Any) -> list[Array]:
        """The value, the gradient and perhaps the information, from those of the two parts."""
        parts = of_likelihood(self._pinned(u), *arguments)
        if self.penalties:
            parts = map(xp.subtract, parts, self._of_penalty(of_penalty, self._pinned(u), *arguments))
        weight = self.total_weight
        value, *slopes = [part / weight for part in parts]
        if self.linear is not None:
            value, slopes[0] = value + self.linear @ u, slopes[0] + self.linear
        return [value, *map(self._along_moving, slopes)]

    def gradient(self, u: Array) -> tuple[Array, Array]:
        """F(u) and its gradient."""
        value, gradient = self._combined(u, self.likelihood.gradient, _penalty_gradient)
        return value, gradient

    def slope(self, u: Array) -> Array:
        """The gradient alone."""
        return self._combined(u, functools.partial(self.likelihood.gradient, with_value=False), _penalty_gradient)[1]

    def differentiable(self) -> Callable[[Array], Array]:
        return differentiation.with_gradient(self.value, self.gradient)

    def products(self, u: Array, directions: Array) -> Array:
        """The information times each row of `directions`: accurate even where the matrix itself has cancelled."""
        if self.likelihood.differentiation.twice:
            return self.along(u, directions).information
        differences = functools.partial(by_differences, self.gradient, u, bounded=self.transform.bounded)
        return each(differences, self._along_moving(directions))

    def along(self, u: Array, directions: Array) -> Derivatives:
        """F, its gradient, and the information times each row of `directions`. It needs second derivatives."""
        moving = self._along_moving(directions)
        return Derivatives(*self._combined(u, self.likelihood.derivatives, _penalty_derivatives, moving))

    def linearised(self, u: Array) -> Callable[[Array], Array]:
        """The product of the information with a vector, for a method that takes many at one point."""
        whole, is_plain = self.likelihood.prepared.whole, self.transform.is_identity and self.held is None
        is_plain = is_plain and self.likelihood.prepared.origin is None
        if is_wholly_in_numpy() and self.hooks.linearised and whole and is_plain and self.has_plain_penalties:
            product = self.likelihood.model.linearised(self.transform.layout.unravel(u), *whole[:2])
            ridge, weight = self.strengths(Ridge), self.total_weight
            return lambda direction: (product(direction) + ridge * direction) / weight
        if is_on_host() or self.likelihood.prepared.whole is None or not self.likelihood.differentiation.twice:
            return lambda direction: self.products(u, direction[None])[0]
        return jax.linearize(lambda v: -self.gradient(v)[1], u)[1]

    def derivatives(self, u: Array, with_value: bool = True) -> Derivatives:
        """F, its gradient and its information. A held coordinate has a row of the identity."""
        if self.likelihood.differentiation.twice:
            of_likelihood = functools.partial(self.likelihood.derivatives, with_value=with_value)
            value, gradient, information = self._combined(u, of_likelihood, _penalty_derivatives, None)
        else:
            (value, gradient), columns = self.gradient(u), self.products(u, xp.eye(len(u), dtype=u.dtype))
            information = (columns + columns.T) / 2
        return Derivatives(value, gradient, self._identity_where_held(information))

    def _identity_where_held(self, matrix: Array) -> Array:
        if self.held is None:
            return matrix
        return xp.where(self.held | self.held[:, None], xp.eye(len(matrix), dtype=matrix.dtype), matrix)

    # Standard errors

    def error_information(self, u: Array) -> Array:
        """The information per unit of weight that standard errors invert: under Firth's penalty, the plain one."""
        if not self.penalties_of(Firth):
            information = self.derivatives(u).information
            return self.hooks.errors.bread(self, information) if self.hooks.errors else information
        return self._identity_where_held(self.likelihood.derivatives(self._pinned(u)).information / self.total_weight)

    def covariance(self, u: Array, inverse_information: Array, axes: Array | None = None) -> Array:
        """The covariance of the natural parameters, given the inverse of `derivatives(u).information`.

        That inverse may be given along `axes`. Mapping the axes first keeps a huge variance on one of them from
        drowning the parameters that do not depend on it.
        """
        if self.penalties_of(Firth):
            inverse_information, axes = invert(self.error_information(u)).matrix, None
        covariance = inverse_information / self.total_weight
        if self.likelihood.is_curved or self.held is not None or axes is not None:
            jacobian = self.jacobian(u) if axes is None else self.jacobian(u) @ axes
            covariance = jacobian @ covariance @ jacobian.T
        if self.hooks.errors:
            covariance = self.hooks.errors.covariance(self, covariance)
        return (covariance + covariance.T) / 2


def _active(model: Any, given: tuple[Penalty, ...]) -> tuple[Penalty, ...]:
    """The model's penalties and the caller's. NumPy can see those of strength 0, and leaves them out."""
    return tuple(term for term in all_penalties(model, given) if not (is_wholly_in_numpy() and term.is_zero))


def _point(likelihood: Likelihood, u: Array, theta: Array | None) -> Point:
    return Point(
        likelihood.natural(u) if theta is None else theta,
        likelihood.transform,
        likelihood.hooks.unpenalised,
        likelihood.model,
        likelihood.prepared.totals.statistics,
        lambda: likelihood.derivatives(u).information,
    )


@kernel
def _penalty(likelihood: Likelihood, given: tuple[Penalty, ...], u: Array, theta: Array | None = None) -> Array:
    point = _point(likelihood, u, theta)
    return sum((penalty.value(point) for penalty in all_penalties(likelihood.model, given)), xp.zeros((), u.dtype))


@kernel
def _penalty_gradient(likelihood: Likelihood, given: tuple[Penalty, ...], u: Array) -> tuple[Array, Array]:
    if is_on_host():
        return _penalty_derivatives(likelihood, given, u, xp.zeros((0, len(u)), u.dtype))[:2]
    of_point = functools.partial(_penalty, likelihood, given)
    return differentiation.value_and_gradient(of_point, likelihood.differentiation)(u)


@kernel
def _penalty_derivatives(likelihood: Likelihood, given: tuple[Penalty, ...], u: Array, directions: Any) -> Derivatives:
    if is_on_host():
        penalties, point = all_penalties(likelihood.model, given), _point(likelihood, u, None)
        found = derived.pulled_back(likelihood, u, directions, derived.of_penalties(likelihood, penalties, point))
        return Derivatives(_penalty(likelihood, given, u), *found[1:])
    both = functools.partial(_penalty_gradient, likelihood, given)
    return second_derivatives(both, u, directions, likelihood.columns_at_once)


@kernel
def _has_effect(likelihood: Likelihood, given: tuple[Penalty, ...], u: Array, theta: Array, *, kind: type) -> Array:
    point, penalties = _point(likelihood, u, theta), all_penalties(likelihood.model, given)
    return xp.any(xp.array([penalty.has_effect(point) for penalty in penalties if isinstance(penalty, kind)]))
