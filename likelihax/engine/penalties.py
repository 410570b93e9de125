"""Penalties, which are subtracted from the summed log-likelihood."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlog1py, xlogy

from likelihax.engine.chart import Chart
from likelihax.engine.constraints import Constraint
from likelihax.engine.layout import is_under
from likelihax.support.arrays import setting
from likelihax.support.linalg import cholesky
from likelihax.support.trees import Tree, node, static

Paths: TypeAlias = str | Sequence[str] | None

# The fields of penalties and models that `over="penalty"` maps over.
STRENGTHS = ("strength", "smoothing", "shrinkage", "alpha")


class Site(NamedTuple):
    """Everything that a penalty may depend on."""

    theta: Array
    chart: Chart
    model: Any
    statistics: Tree
    information: Callable[[], Array]  # of the summed log-likelihood, over the free coordinates

    @property
    def params(self) -> Tree:
        return self.chart.layout.unravel(self.theta)


class Penalty:
    """Several penalties add up: pass a list, or write `ridge(1.0) + lasso(0.5)`."""

    def value(self, site: Site) -> Array:
        raise NotImplementedError

    def has_effect(self, site: Site) -> Any:
        return True

    def check(self, chart: Chart, model: Any) -> None:
        """Raise `ValueError` if the penalty makes no sense for these parameters."""

    def __add__(self, other: Any) -> tuple["Penalty", ...]:
        return as_penalties([self, other])

    def __radd__(self, other: Any) -> tuple["Penalty", ...]:
        return as_penalties([other, self])


@node
class Function(Penalty):
    function: Callable[[Tree], Array]

    def value(self, site: Site) -> Array:
        value = jnp.asarray(self.function(site.params), site.theta.dtype)
        if value.ndim:
            raise ValueError(f"The penalty must return one number, but returned shape {value.shape}. Sum it.")
        return value

    def has_effect(self, site: Site) -> Array:
        value, slope = jax.value_and_grad(lambda theta: self.value(site._replace(theta=theta)))(site.theta)
        return (value != 0) | jnp.any(slope != 0)


@node
class OnEntries(Penalty):
    """A penalty with a strength, on the entries that `on` names, or else on all but the model's `unpenalised`."""

    strength: Any
    on: tuple[str, ...] | None = static(default=None)

    def mask(self, chart: Chart, model: Any) -> np.ndarray:
        paths = self.on
        if paths is None:
            spared = getattr(model, "unpenalised", ())
            leaves = chart.layout.leaves
            paths = tuple(leaf.path for leaf in leaves if not any(is_under(leaf.path, path) for path in spared))
        return chart.layout.mask(paths, "on=")

    def has_effect(self, site: Site) -> Any:
        return (self.strength != 0) & (self.mask(site.chart, site.model) & ~site.chart.fixed).any()

    def check(self, chart: Chart, model: Any) -> None:
        self.mask(chart, model)


@node
class Ridge(OnEntries):
    def value(self, site: Site) -> Array:
        return self.strength / 2 * jnp.sum(jnp.where(self.mask(site.chart, site.model), site.theta, 0) ** 2)


@node
class Lasso(OnEntries):
    """`value` leaves out the entries that can cross zero, because proximal steps handle those."""

    def kinked(self, chart: Chart, model: Any) -> np.ndarray:
        return self.mask(chart, model) & chart.where(lambda constraint: type(constraint) is Constraint)

    def value(self, site: Site) -> Array:
        smooth = self.mask(site.chart, site.model) & ~self.kinked(site.chart, site.model)
        return self.strength * jnp.sum(jnp.where(smooth, jnp.abs(site.theta), 0))

    def check(self, chart: Chart, model: Any) -> None:
        low, high = chart.limits
        impossible = self.mask(chart, model) & ~self.kinked(chart, model) & ~chart.fixed & (low < 0) & (high > 0)
        if impossible.any():
            raise ValueError(
                f"lasso cannot give {chart.layout.names[np.argmax(impossible)]} an exact zero while it is constrained. "
                "Drop the constraint, or leave the parameter out with lasso(strength, on=...)."
            )


@node
class Pseudocounts(OnEntries):
    def mask(self, chart: Chart, model: Any) -> np.ndarray:
        return super().mask(chart, model) & chart.probabilities

    def value(self, site: Site) -> Array:
        mask = self.mask(site.chart, site.model)
        binary = mask & site.chart.binary_probabilities
        logs = xlogy(self.strength, jnp.where(mask, site.theta, 1))
        if binary.any():
            logs += xlog1py(self.strength, -jnp.where(binary, site.theta, 0))
        return -jnp.sum(logs)

    def check(self, chart: Chart, model: Any) -> None:
        if not self.mask(chart, model).any():
            raise ValueError(
                "pseudocounts found no probabilities to act on. They need the constraint lhx.simplex() or "
                'lhx.interval(0, 1), and a class prior has to be named: pseudocounts(1, on="prior").'
            )


@node
class Firth(Penalty):
    def value(self, site: Site) -> Array:
        return -jnp.sum(jnp.log(jnp.diagonal(cholesky(site.information())[0])))


def as_penalties(penalty: Any) -> tuple[Penalty, ...]:
    if penalty is None:
        return ()
    if isinstance(penalty, Penalty):
        return (penalty,)
    if isinstance(penalty, list | tuple):
        return tuple(term for part in penalty for term in as_penalties(part))
    if callable(penalty) and penalty not in (ridge, lasso, firth, pseudocounts):
        return (Function(penalty),)
    raise ValueError(
        f"penalty must be a call such as lhx.ridge(1.0), a function of the parameters, "
        f"or a list of these; got {penalty!r}."
    )


def _paths(on: Paths) -> tuple[str, ...] | None:
    return None if on is None else (on,) if isinstance(on, str) else tuple(on)


def ridge(strength: Any, on: Paths = None) -> Penalty:
    """strength/2 · Σ w², over the paths in `on`; by default over every parameter but a built-in intercept or prior.

    >>> result = lhx.fit(lambda mean, y: -((y - mean) ** 2) / 2, 0.0, [2.0, 4.0], penalty=lhx.ridge(1.0))
    >>> print(f"{result.params:.3f}")
    2.000
    """
    return Ridge(setting("strength", strength), _paths(on))


def lasso(strength: Any, on: Paths = None) -> Penalty:
    """strength · Σ |w|, over the same entries as `ridge`. Estimates can be exactly zero, and have no standard errors.

    >>> result = lhx.fit(lambda mean, y: -((y - mean) ** 2) / 2, jnp.ones(2), [0.5, 4.0], penalty=lhx.lasso(1.0))
    >>> result.params.tolist()
    [0.0, 3.0]
    """
    return Lasso(setting("strength", strength), _paths(on))


def pseudocounts(count: Any, on: Paths = None) -> Penalty:
    """−count · Σ log p over probabilities: as if every outcome had been seen `count` more times.

    It acts on entries under `simplex()`, and under `interval(0, 1)`, where 1 − p counts too.

    >>> result = lhx.fit(lhx.Bernoulli(), None, [0, 0, 0], penalty=lhx.pseudocounts(1))
    >>> result.params.prob.tolist()
    [0.2]
    """
    return Pseudocounts(setting("count", count), _paths(on))


def firth() -> Penalty:
    """−½ log det I, with I the observed information: Firth's bias reduction, which keeps separated fits finite.

    It is Firth's exactly where the observed information is the expected one, as in logistic and Poisson regression.

    >>> x, y = [0, 0, 0, 0, 1, 1, 1], [0, 1, 0, 1, 1, 1, 1]
    >>> print(f"{lhx.fit(lhx.Logistic(), None, (x, y), penalty=lhx.firth()).params.coef[0]:.4f}")
    1.9459
    """
    return Firth()
