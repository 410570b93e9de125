"""The penalised log-likelihood per unit of weight, as a function F(u) of the free coordinates."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from likelihax.engine.chart import Chart
from likelihax.engine.feed import Totals
from likelihax.engine.penalties import Firth, Lasso, Site
from likelihax.engine.problem import Problem
from likelihax.engine.protocol import has, is_hidden
from likelihax.engine.rows import Part, Rows
from likelihax.support.linalg import invert, total_of
from likelihax.support.sparse import sparse_parts
from likelihax.support.tracing import call
from likelihax.support.trees import Tree

# Hessian columns are computed together until they hold this many numbers for each intermediate of one row.
_ROW_TANGENTS = 2**23


class Derivatives(NamedTuple):
    value: Array
    gradient: Array
    information: Array  # the negated Hessian


@dataclasses.dataclass(frozen=True)
class Objective:
    problem: Problem
    rows: Rows
    totals: Totals
    anchor: Array  # the parameters that go with the centred rows
    held: Array | None = None  # coordinates that stay at `held_at`
    held_at: Any = None
    tilt: Array | None = None  # the slope of a lasso penalty within one orthant

    @classmethod
    def at(cls, problem: Problem, theta: Array, kept: Array | None = None) -> tuple["Objective", Array]:
        """The objective with its chart anchored at the natural point `theta`, and that point's coordinates."""
        rows = Rows.of(problem, kept)
        return cls(problem, rows, rows.totals(), theta).moved_to(theta)

    def moved_to(self, theta: Array) -> tuple["Objective", Array]:
        moved = dataclasses.replace(self, anchor=self._shift(theta, 1))
        return moved, self.chart.inside(moved.free(theta))

    def holding(self, held: Array, u: Array) -> "Objective":
        return dataclasses.replace(self, held=held if self.held is None else held | self.held, held_at=u)

    def holding_entries(self, entries: Array, u: Array) -> "Objective":
        """Hold the coordinates that stand for these entries of θ, which are on their bounds."""
        return self.holding(entries[self.chart.owners(self.anchor)], u) if self.chart.bounded.any() else self

    @property
    def chart(self) -> Chart:
        return self.problem.chart

    @property
    def total_weight(self) -> Array:
        """The unit of F: the sum of the weights, or for sequences their weighted number of steps."""
        return jnp.maximum(self.totals.weight, self.totals.n_obs)

    @property
    def statistics(self) -> Tree:
        return self.totals.statistics

    @property
    def origin(self) -> Array | None:
        return self.rows.origin

    @property
    def moving(self) -> Array:
        return jnp.ones(self.chart.size, bool) if self.held is None else ~self.held

    def _shift(self, theta: Array, sign: int) -> Array:
        if self.origin is None:
            return theta
        layout = self.chart.layout
        return layout.ravel(self.problem.model.shift(layout.unravel(theta), sign * self.origin))

    def _inner(self, u: Array) -> Array:
        """The flat parameters that go with the centred rows."""
        return self.chart.to_natural(u if self.held is None else jnp.where(self.held, self.held_at, u), self.anchor)

    def natural(self, u: Array) -> Array:
        return self._shift(self._inner(u), -1)

    def free(self, theta: Array) -> Array:
        return self.chart.to_free(self._shift(theta, 1), self.anchor)

    def _each_row(self, inner: Array, part: Part) -> Array:
        rows = call(self.problem.model, "__call__", self.chart.layout.unravel(inner), part.data)
        return jnp.atleast_1d(rows).astype(inner.dtype)

    def _weighted(self, inner: Array, part: Part) -> Array:
        rows = self._each_row(inner, part)
        return rows if part.kept is None else part.weights * jnp.where(part.kept, rows, 0)

    def _summed(self, inner: Array, part: Part) -> Array:
        return total_of(self._weighted(inner, part))

    @property
    def is_summarised(self) -> bool:
        """Whether the statistics stand in for the rows. Gradient methods see the rows, so they can check a shortcut."""
        model = self.problem.model
        summarised = has(model, "statistics", "total") and not has(model, "insufficient") and not is_hidden(model)
        return summarised and self.problem.plan.method in ("closed_form", "newton", "proximal")

    def _total(self, inner: Array) -> Array:
        if self.is_summarised:
            return call(self.problem.model, "total", self.chart.layout.unravel(inner), self.statistics)
        return self.rows.total(self._summed, inner)

    def loglik(self, u: Array) -> Array:
        return self._total(self._inner(u))

    def loglik_of(self, u: Array, part: Part) -> Array:
        return self._summed(self._inner(u), part)

    def loglik_at(self, theta: Array) -> Array:
        """The log-likelihood at a natural point, which may lie on a bound."""
        return self._total(self._shift(theta, 1))

    def site(self, theta: Array, u: Array) -> Site:
        return Site(theta, self.chart, self.problem.model, self.statistics, lambda: self.plain_information(u))

    def penalty(self, u: Array, theta: Array | None = None) -> Array:
        """The smooth part of the penalty."""
        site = self.site(self.natural(u) if theta is None else theta, u)
        start = jnp.zeros((), u.dtype) if self.tilt is None else self.total_weight * jnp.sum(self.tilt * u)
        return sum((penalty.value(site) for penalty in self.problem.penalties), start)

    def thresholds(self) -> Array:
        """The lasso strength on each coordinate, per unit of weight."""
        strengths = jnp.zeros_like(self.anchor)
        for lasso in self.problem.penalties_of(Lasso):
            strengths += lasso.strength * lasso.kinked(self.chart, self.problem.model)
        return strengths[self.chart.owners(self.anchor)] / self.total_weight

    def kinks(self, u: Array) -> Array:
        """The part of the penalty that is not smooth."""
        if not self.problem.penalties_of(Lasso):
            return jnp.zeros((), u.dtype)
        return self.total_weight * jnp.sum(self.thresholds() * jnp.abs(u))

    def on_orthant(self, u: Array) -> "Objective":
        """Lasso's smooth problem near `u`: signs frozen, and zeros held where their slope cannot free them."""
        if not self.problem.penalties_of(Lasso):
            return self
        thresholds, slope = self.thresholds(), jax.grad(self.value)(u)
        # A zero on the very point of leaving is set free, so that a tie between columns shows as a flat direction.
        held = (u == 0) & (jnp.abs(slope) < thresholds * (1 - jnp.finfo(u.dtype).eps ** 0.5))
        tilt = jnp.where(held, 0, thresholds * jnp.sign(jnp.where(u == 0, slope, u)))
        return dataclasses.replace(self.holding(held, u), tilt=tilt)

    def terms(self, u: Array) -> Array:
        """Terms that sum to F(u). Subtracting two points' terms before summing loses fewer digits."""
        inner = self._inner(u)
        terms = self._total(inner)[None] if self.is_summarised else self.rows.terms(partial(self._weighted, inner))
        if self.problem.penalties:
            terms = jnp.append(terms, -self.penalty(u))
        return terms / self.total_weight

    def value(self, u: Array) -> Array:
        return (self.loglik(u) - self.penalty(u)) / self.total_weight

    def derivatives(self, u: Array) -> Derivatives:
        """F, its gradient and its information. A held coordinate has a row of the identity."""
        value, gradient, information = self._loglik_derivatives(u)
        if self.problem.penalties:
            penalty, slope, curvature = self._differentiate(self.penalty, u)
            value, gradient, information = value - penalty, gradient - slope, information - curvature
        information = information / self.total_weight
        if self.held is not None:
            information += jnp.diag(self.held.astype(u.dtype))
        return Derivatives(value / self.total_weight, gradient / self.total_weight, information)

    def plain_information(self, u: Array) -> Array:
        """The observed information of the summed log-likelihood, without penalties, with no coordinate held."""
        return dataclasses.replace(self, held=None)._loglik_derivatives(u).information

    def _loglik_derivatives(self, u: Array) -> Derivatives:
        model = self.problem.model
        if self.is_summarised:
            return self._differentiate(self.loglik, u)
        if not has(model, "derivatives") or sparse_parts(self.problem.data):
            return self.rows.reduce(lambda part: self._differentiate(partial(self.loglik_of, part=part), u))
        inner = self._inner(u)
        params = self.chart.layout.unravel(inner)
        value, gradient, information = self.rows.reduce(
            lambda part: (self._summed(inner, part), *call(model, "derivatives", params, part.data, part.weights))
        )
        if not self.chart.is_identity or self.held is not None:
            gradient, information = self._to_coordinates(u, gradient, information)
        return Derivatives(value, gradient, information)

    def _to_coordinates(self, u: Array, gradient: Array, information: Array) -> tuple[Array, Array]:
        """The chain rule, from derivatives over the natural parameters."""
        if self.chart.is_entrywise:
            ones = jnp.ones_like(u)
            slopes, bends = jax.jvp(lambda v: jax.jvp(self._inner, (v,), (ones,))[1], (u,), (ones,))
            return gradient * slopes, information * slopes * slopes[:, None] - jnp.diag(gradient * bends)
        jacobian = jax.jacfwd(self._inner)(u)
        bending = jax.hessian(lambda v: gradient @ self._inner(v))(u)
        return gradient @ jacobian, jacobian.T @ information @ jacobian - bending

    def ask(self, hook: str, u: Array) -> Callable[[Part], Tree]:
        """What a hook of the model says at `u`, of a part of the rows."""
        params = self.chart.layout.unravel(self._inner(u))
        return lambda part: getattr(self.problem.model, hook)(params, part.data, part.weights)

    def strengths(self, kind: type) -> Array:
        """For each entry of θ, the summed strength of the penalties of this kind."""
        penalties, zeros = self.problem.penalties_of(kind), jnp.zeros_like(self.anchor)
        return sum((term.strength * term.mask(self.chart, self.problem.model) for term in penalties), zeros)

    def information_along(self, u: Array, axes: Array) -> Array:
        """axes' · information · axes, by products with each axis: accurate where the matrix itself has cancelled."""
        return self._differentiate(self.value, u, axes).information @ axes

    def _differentiate(self, function: Callable[[Array], Array], u: Array, axes: Array | None = None) -> Derivatives:
        (value, gradient), push = jax.linearize(jax.value_and_grad(function), u)
        directions = jnp.eye(len(u), dtype=u.dtype) if axes is None else axes.T
        return Derivatives(value, gradient, -self._along(push, directions)[1])

    def _along(self, push: Callable[[Array], Any], directions: Array) -> Any:
        at_once = max(1, _ROW_TANGENTS // self.problem.working_length)
        if at_once >= len(directions):
            return jax.vmap(push)(directions)
        return jax.lax.map(push, directions, batch_size=at_once)

    def scores(self, u: Array) -> Array:
        """(n, p): the gradient of each row's log-likelihood; 0 for a removed row."""
        part = self.rows.whole
        assert part is not None
        _, push = jax.linearize(lambda v: self._each_row(self._inner(v), part), u)
        return jnp.where(part.weights[:, None] != 0, self._along(push, jnp.eye(len(u), dtype=u.dtype)).T, 0)

    def error_information(self, u: Array) -> Array:
        """The information per unit of weight that standard errors invert: under Firth's penalty, the plain one."""
        if not self.problem.penalties_of(Firth):
            return self.derivatives(u).information
        both_move = self.moving & self.moving[:, None]
        return jnp.where(both_move, self.plain_information(u) / self.total_weight, jnp.eye(len(u), dtype=u.dtype))

    def covariance(self, u: Array, inverse_information: Array, axes: Array | None = None) -> Array:
        """The covariance of the natural parameters, given the inverse of `derivatives(u).information`.

        That inverse may be given along `axes`. Mapping the axes first keeps a huge variance on one of them from
        drowning the parameters that do not depend on it.
        """
        if self.problem.penalties_of(Firth):
            inverse_information, axes = invert(self.error_information(u)).matrix, None
        covariance = inverse_information / self.total_weight
        if not self.chart.is_identity or self.origin is not None or self.held is not None or axes is not None:
            jacobian = jax.jacfwd(self.natural)(u)
            jacobian = jacobian if axes is None else jacobian @ axes
            covariance = jacobian @ covariance @ jacobian.T
        return (covariance + covariance.T) / 2
