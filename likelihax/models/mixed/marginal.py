"""Random effects for any likelihood, integrated out group by group."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.pipeline.implicit import without_derivatives
from likelihax.engine.status import Status
from likelihax.models.mixed import modes
from likelihax.models.mixed.by_row import flipped, inverse_roots, summed, times
from likelihax.support.execution.control import each, synchronous
from likelihax.support.inputs.arrays import cast_data, working_dtype
from likelihax.support.inputs.grouped import Grouped
from likelihax.support.inputs.settings import whole_number
from likelihax.support.trees import Tree, callable_tree, is_traced, node, split_arrays, static

MOST_NODES, _MOST_IN_A_ROW = 10_000, 100
_NUMBERS_AT_ONCE = 2**18
NO_MODE = (
    "A group's term is NaN wherever the search for its effects finds no strict maximum. Start nearer the data, and "
    "make the likelihood smooth in the effects."
)


class Integrand:
    """Each group's likelihood, times the standard normal density of its effects. Those are (n_effects, n_groups)."""

    def __init__(self, rows: Callable[[Array], Array], codes: Array, shape: tuple[int, int], dtype: np.dtype) -> None:
        """`rows` gives each row's weighted log-likelihood, from its group's effects."""

        def joint(effects: Array) -> Array:
            return summed(rows(effects[:, codes]), codes, shape[1]) - jnp.sum(effects**2, axis=0) / 2

        self.codes, self.shape, self.dtype = codes, shape, dtype
        # Each is called several times, and so traced only once.
        self.joint, self.roots = jax.jit(joint), jax.jit(self._roots)
        self.gradient = jax.jit(jax.grad(lambda effects: jnp.sum(self.joint(effects))))

    def _roots(self, effects: Array) -> tuple[Array, Array]:
        """Of the negated Hessian. The groups are independent, so one pass gives a column for all of them."""
        units = jnp.eye(self.shape[0], dtype=self.dtype)[:, :, None] + jnp.zeros(self.shape, self.dtype)
        return inverse_roots(-jax.vmap(lambda unit: jax.jvp(self.gradient, (effects,), (unit,))[1])(units))

    def solve(self, effects: Array, target: Array) -> Array:
        roots = self.roots(effects)[0]
        return times(roots, times(flipped(roots), target))

    def mode(self) -> Array:
        def evaluate(effects: Array, _: Array) -> modes.Trial:
            step = self.solve(effects, gradient := self.gradient(effects))
            return modes.Trial(self.joint(effects), step, jnp.sum(step * gradient, axis=0))

        def search(start: Array) -> Array:
            return modes.search(evaluate, start, np.arange(self.shape[1]), self.shape[1])

        found = without_derivatives(search, jnp.zeros(self.shape, self.dtype))
        return modes.with_derivatives(found, self.gradient, lambda target: self.solve(found, target))

    def log_integral(self, nodes: int) -> Array:
        """Gauss–Hermite quadrature around the mode, in the scale of the curvature there. One node is Laplace's."""
        mode = self.mode()
        roots, pivots = self.roots(mode)
        volume = -jnp.sum(jnp.log(pivots), axis=0) / 2
        if nodes == 1:
            return self.joint(mode) + volume
        line, shares = np.polynomial.hermite_e.hermegauss(nodes)
        grid = np.array(list(itertools.product(range(nodes), repeat=self.shape[0])))
        logs = np.sum(np.log(shares / shares.sum())[grid] + line[grid] ** 2 / 2, axis=1).astype(self.dtype)
        at_once = max(own for own in range(1, len(grid) + 1) if len(grid) % own == 0 and self._fits(own))
        heights = each(lambda x: self.joint(mode + times(roots, x[:, None])), line[grid].astype(self.dtype), at_once)
        return jax.nn.logsumexp(heights + logs[:, None], axis=0) + volume

    def _fits(self, n_nodes: int) -> bool:
        return n_nodes == 1 or n_nodes * len(self.codes) <= _NUMBERS_AT_ONCE


def check_nodes(nodes: Any, n_effects: int) -> int:
    if whole_number("nodes", nodes, 1) > _MOST_IN_A_ROW or int(nodes) ** n_effects > MOST_NODES:
        raise ValueError(
            f"nodes={nodes} for {n_effects} effects is too many: the limits are {_MOST_IN_A_ROW} for each, and "
            f"{MOST_NODES:,} in the whole grid. Lower it."
        )
    return int(nodes)


@node
class Marginal:
    """What `marginal` returns."""

    _function: Callable[..., Array]
    n_effects: int = static()
    nodes: int = static()

    remedies: ClassVar[Mapping[Status, str]] = {Status.NONFINITE: NO_MODE, Status.STALLED: NO_MODE}

    @synchronous
    def __call__(self, params: Tree, data: Grouped) -> Array:
        return self._as_one_program(lambda integrand: integrand.log_integral(self.nodes), params, data)

    @synchronous
    def modes(self, params: Tree, data: Grouped) -> Array:
        """(n_groups, n_effects): the likeliest effects, in the labels' sorted order; NaN where there are none."""

        def strict(integrand: Integrand) -> Array:
            mode = integrand.mode()
            return jnp.where(jnp.all(integrand.roots(mode)[1] > 0, axis=0), mode, np.nan).T

        return self._as_one_program(strict, params, data)

    def n_obs(self, data: Grouped, weights: Array) -> Array:
        return weights[data._codes] @ data._counts.astype(weights.dtype)

    def _as_one_program(self, function: Callable[[Integrand], Array], params: Tree, data: Grouped) -> Array:
        """Outside a trace, each of its hundreds of operations would otherwise be compiled apart."""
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


def marginal(loglik: Callable[[Tree, Array, Tree], Array], n_effects: int = 1, nodes: int = 1) -> Marginal:
    """A likelihood with a term for each group: log ∫ exp(Σ loglik(params, u, data)) · N(u; 0, I) du, over its rows.

    Its data come from `grouped`. The effects are standard normal, and your own parameters scale them. Weights are
    those of whole groups, and `n_obs` counts the rows.

    Args:
        loglik: `loglik(params, u, data)` has a term for each row. u is (n, n_effects): the effects of each row's group.
        n_effects: How many each group has.
        nodes: 1 is Laplace's approximation. More is adaptive Gauss–Hermite quadrature, with so many for each effect.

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
