"""Likelihood-ratio and Wald tests."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.engine.results.fit import Fit
from likelihax.engine.status import Status
from likelihax.inference.delta import linearised
from likelihax.inference.refit import require_fit
from likelihax.support.arrays import warn
from likelihax.support.control import without_compiling, xp
from likelihax.support.linalg import eigh, epsilon, matmul
from likelihax.support.trees import Tree, is_traced


class ChiSquaredTest(NamedTuple):
    statistic: Array
    df: Array
    pvalue: Array


def _test(statistic: Array, df: Array) -> ChiSquaredTest:
    pvalue = xp.gammaincc(df.astype(statistic.dtype) / 2, statistic / 2)
    return ChiSquaredTest(statistic, df, xp.where(xp.isnan(statistic), np.nan, pvalue))


def lr_test(null: Fit, full: Fit) -> ChiSquaredTest:
    """2·(full.loglik − null.loglik) against χ² with the difference in `n_free`. `null` must be nested in `full`.

    It refuses failed fits, penalised fits and fits of different numbers of rows; in a batch, those members are NaN.
    A built-in regression with aliased columns counts by its rank, and one with an infinite estimate by the limit of
    its likelihood, with a warning. The fits of `fit_frame(..., by=)` are matched by their labels, in `full`'s order.

    >>> data = [0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]
    >>> null = lhx.fit(lhx.Logistic(), None, data, constraints={"coef": lhx.fixed()})
    >>> test = lhx.lr_test(null, lhx.fit(lhx.Logistic(), None, data))
    >>> print(f"{test.statistic:.3f} {test.df} {test.pvalue:.3f}")
    2.093 1 0.148
    """
    null, full = (getattr(own, "result", own) for own in (null, full))
    require_fit(null, "lr_test")
    require_fit(full, "lr_test")
    return without_compiling(_ratio_test, null, full)


def _matched(null: Fit, full: Fit) -> tuple[Fit, Any]:
    """`null` in the order of `full`'s groups, and where the two are of different ones."""
    if null._group is None or full._group is None or null._group.ndim != full._group.ndim:
        return null, np.False_
    fits_in_both = null._group.shape == full._group.shape
    if fits_in_both and null.status.ndim == 1:
        own, wanted = (xp.lexsort(fit._group.T) for fit in (null, full))
        null = jax.tree.map(lambda leaf: xp.asarray(leaf)[own[xp.argsort(wanted)]], null)
    differs = xp.any(null._group != full._group, axis=-1) if fits_in_both else np.True_
    if not is_traced(differs) and xp.any(differs):
        raise ValueError("lr_test cannot compare these fits: they are of different groups. Fit both to the same rows.")
    return null, differs


def _ratio_test(null: Fit, full: Fit) -> ChiSquaredTest:
    null, differs = _matched(null, full)
    statistic, df = xp.where(differs, np.nan, 2 * (full.loglik - null.loglik)), full.n_free - null.n_free
    rounding = 1e3 * max(epsilon(null.loglik), epsilon(full.loglik))
    obstacles = {
        "one of the fits did not converge. Mend it first: its check() says how": ~(
            (null.converged | null._at_supremum) & (full.converged | full._at_supremum)
        ),
        "a penalised fit's ratio is not χ². Fit both without a penalty (and with smoothing=0, shrinkage=0)": (
            null._penalised | full._penalised
        ),
        "the fits are of different rows (n_obs differs). Fit both to the same rows and weights": (
            ~xp.isclose(null.n_obs, full.n_obs, rtol=rounding / 100, atol=0, equal_nan=True)
        ),
        "full has no more free parameters than null. Pass the smaller model first": df <= 0,
        "null fits better than full, so they are not nested, not of the same rows, or full is at a poor local "
        "maximum. Check the models, or start full from null's estimate": statistic
        < -rounding * (1 + xp.abs(null.loglik)),
    }
    for reason, applies in obstacles.items():
        if not statistic.ndim and not is_traced(applies) and applies:
            raise ValueError(f"lr_test cannot compare these fits: {reason}.")
        statistic = xp.where(applies, np.nan, statistic)
    infinite = ((null.status == Status.UNBOUNDED) | (full.status == Status.UNBOUNDED)) & ~xp.isnan(statistic)
    if not is_traced(infinite) and infinite.any():
        where = f" in {infinite.sum():,} of the fits, first in fit {np.argmax(infinite)}" if infinite.ndim else ""
        warn(
            f"An estimate is infinite{where}, but the likelihood has reached its limit, so the ratio is right. "
            "Its χ² p-value is rough if a group has so few events."
        )
    return _test(xp.maximum(statistic, 0), df)


def wald_test(result: Fit, function: Callable[[Tree], Any]) -> ChiSquaredTest:
    """Tests g(params) = 0 by g' (∇g · cov · ∇g')⁺ g against χ². It takes a batch too.

    `df` is the rank of that covariance, so a redundant condition counts once. The result is NaN where g depends on a
    flagged parameter, or asks for something that the constraints rule out.

    >>> result = lhx.fit(lhx.Logistic(), None, ([0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]))
    >>> print(f"{lhx.wald_test(result, lambda p: p.coef).pvalue:.3f}")
    0.178
    """

    def test(value: Array, jacobian: Array, cov: Array) -> ChiSquaredTest:
        eps, value = epsilon(value), value.ravel()
        spread = matmul(matmul(jacobian, cov), jacobian.T)
        # A variance that is only the rounding of its terms, as for the sum of a simplex, is really 0.
        varies = xp.diagonal(spread) > 16 * eps * matmul(xp.abs(jacobian), xp.sqrt(xp.diagonal(cov))) ** 2
        scale = xp.where(varies, xp.rsqrt(xp.diagonal(spread)), 0)
        variances, axes = eigh(xp.nan_to_num(spread * scale * scale[:, None]))
        counts, z = variances > 100 * len(value) * eps, matmul(value * scale, axes)
        statistic = xp.sum(xp.where(counts, z**2 / variances, 0))
        impossible = xp.any(~counts & (xp.abs(z) > eps**0.25 * (1 + xp.max(xp.abs(z)))))
        impossible |= xp.any(~varies & (xp.abs(value) > eps**0.5))
        return _test(xp.where(impossible | ~xp.any(counts) | xp.isnan(spread).any(), np.nan, statistic), xp.sum(counts))

    return linearised("wald_test", result, function, test)
