"""Penalties, which are subtracted from the summed log-likelihood."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array

from likelihax.engine.parameters.layout import Layout, is_under
from likelihax.engine.parameters.transform import Transform
from likelihax.support.execution.control import xp
from likelihax.support.inputs.settings import setting
from likelihax.support.numerics.linalg import cholesky
from likelihax.support.trees import Tree, node, static

Paths: TypeAlias = str | Sequence[str] | None

# The fields of penalties and models that `over="penalty"` maps over.
STRENGTHS = ("strength", "smoothing", "shrinkage", "alpha")


class Point(NamedTuple):
    """Where a penalty is evaluated, with everything that it may depend on there."""

    theta: Array
    transform: Transform
    unpenalised: tuple[str, ...]  # the paths that the model's hook names
    model: Any
    statistics: Tree
    information: Callable[[], Array]  # of the summed log-likelihood, over the free coordinates

    @property
    def params(self) -> Tree:
        return self.transform.layout.unravel(self.theta)


class Penalty:
    """Several penalties add up: pass a list, or write `ridge(1.0) + lasso(0.5)`."""

    is_kept: ClassVar[bool] = True  # in the `Fit`, which holds no code

    def value(self, point: Point) -> Array:
        """The amount that is subtracted from the summed log-likelihood."""
        raise NotImplementedError

    def products(self, point: Point, directions: Array) -> tuple[Array, Array]:
        """The gradient over θ, and the negated Hessian times each row of `directions`. Only NumPy needs it."""
        raise NotImplementedError

    @property
    def is_zero(self) -> Any:
        """Whether its strength is 0, so that it vanishes at every point."""
        return False

    @property
    def has_products(self) -> bool:
        return type(self).products is not Penalty.products

    def has_effect(self, point: Point) -> Any:
        """Whether it changes the fit at this point. The AIC and BIC are then withheld."""
        return True

    def check(self, transform: Transform, unpenalised: tuple[str, ...]) -> None:
        """Raise `ValueError` if the penalty makes no sense for these parameters."""

    def __add__(self, other: Any) -> tuple["Penalty", ...]:
        return as_penalties([self, other])

    def __radd__(self, other: Any) -> tuple["Penalty", ...]:
        return as_penalties([other, self])


@node
class Function(Penalty):
    """A penalty that the user wrote, as a function of the parameters."""

    function: Callable[[Tree], Array]

    is_kept: ClassVar[bool] = False

    def value(self, point: Point) -> Array:
        value = xp.asarray(self.function(point.params), point.theta.dtype)
        if value.ndim:
            raise ValueError(f"The penalty must return one number, but returned shape {value.shape}. Sum it.")
        return value

    def has_effect(self, point: Point) -> Array:
        value, slope = jax.value_and_grad(lambda theta: self.value(point._replace(theta=theta)))(point.theta)
        return (value != 0) | xp.any(slope != 0)


@functools.lru_cache(maxsize=16)
def _entries_on(layout: Layout, paths: tuple[str, ...] | None, unpenalised: tuple[str, ...]) -> np.ndarray:
    """A mask of the entries under these paths; for None, of all but the unpenalised ones. Callers share it."""
    if paths is None:
        paths = tuple(leaf.path for leaf in layout.leaves if not any(is_under(leaf.path, path) for path in unpenalised))
    return layout.mask(paths, "on=")


@node
class OnEntries(Penalty):
    """A penalty with a strength, on the entries that `on` names, or else on all but the model's `unpenalised`."""

    strength: Any
    on: tuple[str, ...] | None = static(default=None)

    def mask(self, transform: Transform, unpenalised: tuple[str, ...]) -> np.ndarray:
        """The entries of θ that it acts on."""
        return _entries_on(transform.layout, self.on, unpenalised)

    @property
    def is_zero(self) -> Any:
        return self.strength == 0

    def has_effect(self, point: Point) -> Any:
        return (self.strength != 0) & (self.mask(point.transform, point.unpenalised) & ~point.transform.fixed).any()

    def check(self, transform: Transform, unpenalised: tuple[str, ...]) -> None:
        self.mask(transform, unpenalised)


@node
class Ridge(OnEntries):
    """strength/2 · Σ w²."""

    def value(self, point: Point) -> Array:
        return self.strength / 2 * xp.sum(xp.where(self.mask(point.transform, point.unpenalised), point.theta, 0) ** 2)

    def products(self, point: Point, directions: Array) -> tuple[Array, Array]:
        strengths = xp.where(self.mask(point.transform, point.unpenalised), self.strength, 0)
        return strengths * point.theta, -strengths * directions


@node
class Lasso(OnEntries):
    """strength · Σ |w|. `value` leaves out the entries that can cross zero, because proximal steps handle those."""

    def value(self, point: Point) -> Array:
        smooth = self.mask(point.transform, point.unpenalised) & ~point.transform.unconstrained
        return self.strength * xp.sum(xp.where(smooth, xp.abs(point.theta), 0))

    def check(self, transform: Transform, unpenalised: tuple[str, ...]) -> None:
        low, high = transform.limits
        constrained = ~transform.unconstrained & ~transform.fixed
        impossible = self.mask(transform, unpenalised) & constrained & (low < 0) & (high > 0)
        if impossible.any():
            raise ValueError(
                f"lasso cannot give {transform.layout.names[np.argmax(impossible)]} an exact zero while it is "
                "constrained. Drop the constraint, or leave the parameter out with lasso(strength, on=...)."
            )


@node
class Pseudocounts(OnEntries):
    """−strength · Σ log p, where a binary probability adds log(1 − p) too."""

    def mask(self, transform: Transform, unpenalised: tuple[str, ...]) -> np.ndarray:
        return super().mask(transform, unpenalised) & transform.probabilities

    def value(self, point: Point) -> Array:
        mask = self.mask(point.transform, point.unpenalised)
        binary = mask & point.transform.binary_probabilities
        logs = xp.xlogy(self.strength, xp.where(mask, point.theta, 1))
        if binary.any():
            logs = logs + xp.xlog1py(self.strength, -xp.where(binary, point.theta, 0))
        return -xp.sum(logs)

    def products(self, point: Point, directions: Array) -> tuple[Array, Array]:
        mask = self.mask(point.transform, point.unpenalised) & (self.strength != 0)
        over_p = xp.where(mask, 1 / point.theta, 0)
        over_q = xp.where(mask & point.transform.binary_probabilities, 1 / (1 - point.theta), 0)  # q = 1 − p
        curvatures = directions * over_p * over_p + directions * over_q * over_q
        return self.strength * (over_q - over_p), -self.strength * curvatures

    def check(self, transform: Transform, unpenalised: tuple[str, ...]) -> None:
        if not self.mask(transform, unpenalised).any():
            raise ValueError(
                "pseudocounts found no probabilities to act on. They need the constraint lhx.simplex() or "
                'lhx.interval(0, 1), and a class prior has to be named: pseudocounts(1, on="prior").'
            )


@node
class Firth(Penalty):
    """−½ log det I, with I the observed information."""

    def value(self, point: Point) -> Array:
        return -xp.sum(xp.log(xp.diagonal(cholesky(point.information())[0])))


def as_penalties(penalty: Any) -> tuple[Penalty, ...]:
    """A flat tuple of penalties, from None, a penalty, a function, or nested lists of those."""
    if penalty is None:
        return ()
    if isinstance(penalty, Penalty):
        return (penalty,)
    if isinstance(penalty, list | tuple):
        return sum(map(as_penalties, penalty), ())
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

    It is subtracted from the summed log-likelihood, so it acts as a normal prior with variance 1/strength.

    Args:
        strength: A number that is at least 0; or an array of them, for `fit_batch(..., over="penalty")`.
        on: A path such as "coef" or "coef[1:]", or a list of paths.

    >>> result = lhx.fit(lambda mean, y: -((y - mean) ** 2) / 2, 0.0, [2.0, 4.0], penalty=lhx.ridge(1.0))
    >>> print(f"{result.params:.3f}")
    2.000
    """
    return Ridge(setting("strength", strength), _paths(on))


def lasso(strength: Any, on: Paths = None) -> Penalty:
    """strength · Σ |w|, over the same entries as `ridge`. Estimates can be exactly zero, and have no standard errors.

    Args:
        strength: A number that is at least 0; or an array of them, for `fit_batch(..., over="penalty")`.
        on: A path such as "coef" or "coef[1:]", or a list of paths.

    >>> result = lhx.fit(lambda mean, y: -((y - mean) ** 2) / 2, jnp.ones(2), [0.5, 4.0], penalty=lhx.lasso(1.0))
    >>> result.params.tolist()
    [0.0, 3.0]
    """
    return Lasso(setting("strength", strength), _paths(on))


def pseudocounts(count: Any, on: Paths = None) -> Penalty:
    """−count · Σ log p over probabilities: as if every outcome had been seen `count` more times.

    It acts on entries under `simplex()`, and under `interval(0, 1)`, where 1 − p counts too.

    Args:
        count: What is added to each outcome's count. 1 is Laplace smoothing.
        on: A path, or a list of paths. By default it takes every probability but a built-in model's class prior.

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
