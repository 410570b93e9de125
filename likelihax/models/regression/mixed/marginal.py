"""Random effects for any likelihood, integrated out group by group."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.parameters.layout import Layout
from likelihax.engine.status import Status
from likelihax.linalg.band import whitening
from likelihax.linalg.by_row import flipped, summed, times
from likelihax.models import modes
from likelihax.models.regression.mixed.accuracy import AUTO, ChoosesNodes, check_nodes
from likelihax.models.regression.mixed.quadrature import over_nodes, rule
from likelihax.support.execution.control import each, synchronous
from likelihax.support.inputs.arrays import cast_data, working_dtype
from likelihax.support.inputs.grouped import Grouped
from likelihax.support.inputs.settings import whole_number
from likelihax.support.trees import Tree, callable_tree, is_traced, node, split_arrays, static

NO_MODE = (
    "A group's term is NaN wherever the search for its effects finds no strict maximum. Start nearer the data, and "
    "make the likelihood smooth in the effects."
)


def _climbing_step(information: Array, gradient: Array) -> Array:
    """One group's Newton step, which `modes.climbing_step` turns uphill where the information is not definite."""

    def solve(diagonal: Array) -> Array:
        whiten = whitening(off_diagonal + jnp.diag(diagonal))
        return jnp.sum(whiten * jnp.sum(whiten * gradient, axis=1)[:, None], axis=0)

    off_diagonal = jnp.where(np.eye(len(gradient), dtype=bool), 0, information)
    return modes.climbing_step(solve, jnp.diagonal(information), jnp.sum(jnp.abs(off_diagonal), axis=1), gradient)


class Integrand:
    """Each group's likelihood, times the standard normal density of its effects. Those are (n_effects, n_groups)."""

    def __init__(self, rows: Callable[[Array], Array], codes: Array, shape: tuple[int, int], dtype: np.dtype) -> None:
        """`rows` gives each row's weighted log-likelihood, from its group's effects."""

        def joint(effects: Array) -> Array:
            return summed(rows(effects[:, codes]), codes, shape[1]) - jnp.sum(effects**2, axis=0) / 2

        self.codes, self.shape, self.dtype = codes, shape, dtype
        # Each is called several times, and so traced only once.
        self.joint, self.information = jax.jit(joint), jax.jit(self._information)
        self.gradient = jax.jit(jax.grad(lambda effects: jnp.sum(self.joint(effects))))

    def _information(self, effects: Array) -> Array:
        """(k, k, groups). The groups are independent, so one product gives a column for all of them."""
        units = jnp.eye(self.shape[0], dtype=self.dtype)[:, :, None] + jnp.zeros(self.shape, self.dtype)
        return -jax.vmap(lambda unit: jax.jvp(self.gradient, (effects,), (unit,))[1])(units)

    def roots(self, effects: Array) -> Array:
        """Triangular R, with RR' the information's inverse; NaN in a group where that is not definite."""
        return flipped(jax.vmap(whitening, -1, -1)(self.information(effects)))

    def solve(self, effects: Array, target: Array) -> Array:
        """The information's inverse times `target`, in each group."""
        roots = self.roots(effects)
        return times(roots, times(flipped(roots), target))

    def mode(self) -> Array:
        """The effects that maximise each group's integrand. They are differentiated implicitly."""

        def evaluate(effects: Array, _: Array) -> modes.Trial:
            information, gradient = self.information(effects), self.gradient(effects)
            step = jax.vmap(_climbing_step, -1, -1)(information, gradient)
            return modes.Trial(self.joint(effects), step, jnp.sum(step * gradient, axis=0))

        def search() -> Array:
            return modes.search(evaluate, jnp.zeros(self.shape, self.dtype), np.arange(self.shape[1]), self.shape[1])

        return modes.with_derivatives(search, self.gradient, self.solve)

    def log_integral(self, nodes: int) -> Array:
        """(groups,): the log of each integral, by adaptive Gauss–Hermite quadrature. One node is Laplace's."""
        mode = self.mode()
        roots = self.roots(mode)
        height = self.joint(mode) if nodes == 1 else self._log_mean(mode, roots, nodes)
        return height + jnp.sum(jnp.log(jnp.diagonal(roots)), axis=1)

    def gaps(self, nodes: tuple[int, ...], jointly: bool) -> Array:
        """(rules, groups): each rule less Laplace's; over all the effects `jointly`, or along each axis and added."""
        mode = self.mode()
        roots, peak = self.roots(mode), self.joint(mode)

        def along(axes: Array) -> Array:
            return jnp.stack([self._log_mean(mode, axes, count) - peak for count in nodes])

        return along(roots) if jointly else jnp.sum(each(lambda axis: along(axis[:, None]), flipped(roots)), axis=0)

    def _log_mean(self, mode: Array, axes: Array, nodes: int) -> Array:
        """The log of the integral along these `axes`, (effects, k, groups), in units of their volume."""
        points, log_weights = (part.astype(self.dtype) for part in rule(nodes, axes.shape[1]))
        at_points = jax.vmap(lambda point: self.joint(mode + times(axes, point[:, None])))
        (heights,) = over_nodes(lambda some: (at_points(some),), points, len(self.codes))
        return jax.nn.logsumexp(heights + log_weights[:, None], axis=0)


@node
class Marginal(ChoosesNodes):
    """The marginal likelihood that `marginal` returns. Called with (params, data), it gives a term for each group."""

    _function: Callable[..., Array]
    n_effects: int = static()
    nodes: int | str = static()

    remedies: ClassVar[Mapping[Status, str]] = {Status.NONFINITE: NO_MODE, Status.STALLED: NO_MODE}

    @synchronous
    def __call__(self, params: Tree, data: Grouped) -> Array:
        return self._as_one_program(lambda integrand: integrand.log_integral(self._fixed_nodes), params, data)

    @synchronous
    def modes(self, params: Tree, data: Grouped) -> Array:
        """(n_groups, n_effects): the likeliest effects, in the labels' sorted order; NaN where there are none."""

        def strict(integrand: Integrand) -> Array:
            mode = integrand.mode()
            return jnp.where(jnp.all(jnp.isfinite(integrand.roots(mode)), axis=(0, 1)), mode, np.nan).T

        return self._as_one_program(strict, params, data)

    def n_obs(self, data: Grouped, weights: Array) -> Array:
        """The weighted number of rows, and not of groups."""
        return weights[data._codes] @ data._counts.astype(weights.dtype)

    @property
    def _n_effects(self) -> int:
        return self.n_effects

    _deviations = ("",)  # Nothing says which of the parameters scale the effects.

    def _count_rows(self, data: Grouped) -> int:
        return data._codes.shape[0]

    def _gaps(self, params: Tree, data: Grouped, weights: Any, nodes: tuple[int, ...], slope: bool) -> tuple[Any, Any]:
        layout = Layout.of(params)

        def gaps(theta: Array) -> tuple[Array, Array]:
            terms = self._integrand(layout.unravel(theta), data, theta.dtype).gaps(nodes, self._takes_quadrature)
            return weights @ terms[-1], terms

        theta = layout.ravel(params)
        return jax.jacfwd(gaps, has_aux=True)(theta)[::-1] if slope else (gaps(theta)[1], None)

    def _as_one_program(self, function: Callable[[Integrand], Array], params: Tree, data: Grouped) -> Array:
        """`function` of the integrand, under one `jit`. Otherwise each of hundreds of operations is compiled apart."""
        if not isinstance(data, Grouped):
            raise ValueError("A marginal likelihood needs to know each row's group. Pass lhx.grouped(data, labels).")
        dtype = working_dtype(params, data._rows)
        arrays, rebuild = split_arrays((params, cast_data(data, dtype)))

        def run(arrays: list[Array]) -> Array:
            return function(self._integrand(*rebuild(arrays), dtype))

        return run(list(map(jnp.asarray, arrays))) if is_traced(arrays) else jax.jit(run)(arrays)

    def _integrand(self, params: Tree, data: Grouped, dtype: np.dtype) -> Integrand:
        def rows(effects: Array) -> Array:
            terms = self._function(params, effects.T, data._rows)
            if np.shape(terms) != data._codes.shape:
                raise ValueError(
                    f"The function must return a term for each of the {len(data._codes)} rows, but returned shape "
                    f"{np.shape(terms)}. Do not sum them; and u has a column for each effect, so take u[:, 0]."
                )
            return (data._counts * terms).astype(dtype)

        return Integrand(rows, data._codes, (self.n_effects, data.n_groups), dtype)


def marginal(loglik: Callable[[Tree, Array, Tree], Array], n_effects: int = 1, nodes: int | str = AUTO) -> Marginal:
    """Add random effects to any likelihood, and integrate them out.

    The result has a term for each group: log ∫ exp(Σ loglik(params, u, data)) · N(u; 0, I) du, summed over its rows.

    Its data come from `grouped`. The effects are standard normal, and your own parameters scale them. Weights are
    those of whole groups, and `n_obs` counts the rows.

    Args:
        loglik: `loglik(params, u, data)` has a term for each row. u is (n, n_effects): the effects of each row's group.
        n_effects: How many random effects each group has.
        nodes: 1 is Laplace's approximation. More is adaptive Gauss–Hermite quadrature, with so many for each effect.
            "auto" lets a concrete fit choose. Traced or called directly, it is 25 for one effect, 15 for two,
            and else 1.

    >>> def normal(p, u, y):
    ...     return jax.scipy.stats.norm.logpdf(y, p["mean"] + p["spread"] * u[:, 0])
    >>> model, data = lhx.marginal(normal), lhx.grouped([0, 2, 4, 6], ["a", "a", "b", "b"])
    >>> result = lhx.fit(model, {"mean": 0.0, "spread": 1.0}, data, constraints={"spread": lhx.positive()})
    >>> print(f"{result.params['mean']:.3f} {result.params['spread'] ** 2:.3f}")
    3.000 3.500
    """
    if isinstance(loglik, type) or not callable(loglik):
        raise ValueError(f"marginal takes a function loglik(params, u, data); got {loglik!r}.")
    n_effects = whole_number("n_effects", n_effects, 1)
    return Marginal(callable_tree(loglik), n_effects, check_nodes(nodes, n_effects))
