"""Likelihood-ratio and Wald tests."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.freedom import Freedom
from likelihax.engine.results.intervals import above_zero
from likelihax.engine.status import WHY_PSEUDO, Pseudo, Status, is_likelihood
from likelihax.inference.covariance import Covariance
from likelihax.inference.delta import linearised, with_gaps
from likelihax.inference.outcomes import ChiSquaredTest, figures, named
from likelihax.inference.refit import HoldsFit, as_fit, groups_of
from likelihax.support.display.group_labels import GroupLabels, called
from likelihax.support.execution.control import without_compiling, xp
from likelihax.support.numerics.linalg import eigh, epsilon, matmul
from likelihax.support.trees import Tree, is_traced, replaced
from likelihax.support.warning import warn

# Each of two automatic quadrature rules is within 0.1 of the exact log-likelihood, and the statistic doubles both.
_QUADRATURE_SLACK = 0.4


def refuse_pseudo(result: Fit, caller: str) -> None:
    """Raise if the fit, or every fit of a batch, is of something that is no likelihood."""
    if not is_traced(result._pseudo) and (codes := np.ravel(np.asarray(result._pseudo))).all():
        raise ValueError(f"{caller} needs a likelihood. {WHY_PSEUDO[Pseudo(codes[0])]}")


def refuse_robust(result: Fit, caller: str, instead: str) -> None:
    """Raise unless the fit's errors trust its likelihood."""
    if result._labels.is_robust:
        raise ValueError(
            f"{caller} trusts the likelihood, and this fit's errors, {result._labels.errors}, do not. "
            f"Use {instead}, or pass the fit with its own errors."
        )
    refuse_pseudo(result, caller)


def lr_test(null: Fit, full: Fit) -> ChiSquaredTest:
    """The likelihood-ratio test: 2·(full.loglik − null.loglik) against χ² with the difference in `n_free`.

    It refuses failed fits, penalised fits and fits of different numbers of rows; in a batch, those members are NaN.
    A built-in regression with aliased columns counts by its rank, and one with an infinite estimate by the limit of
    its likelihood, with a warning. One more random effect has its variance on a bound in `null`, so it is tested
    against ½χ²(df − 1) + ½χ²(df).

    Formulas' fits must be of the same responses, and those of `fit_frame(..., by=)` are matched by their labels, in
    `full`'s order. Where they differ only in fixed effects and have adjusted errors, the p-value allows for the small
    sample. After `with_errors("pearson")` it is the F test of the fall in deviance.

    Args:
        null: The fit of the smaller model, which must be nested in the other.
        full: The fit of the larger model, to the same rows.

    >>> data = [0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]
    >>> null = lhx.fit(lhx.Logistic(), None, data, constraints={"coef": lhx.fixed()})
    >>> test = lhx.lr_test(null, lhx.fit(lhx.Logistic(), None, data))
    >>> print(f"{test.statistic:.3f} {test.df} {test.pvalue:.3f}")
    2.093 1 0.148
    """
    fits = [as_fit(fitted, "lr_test") for fitted in (null, full)]
    for fit in fits:
        refuse_robust(fit, "lr_test", "lhx.wald_test or drop1()")
    if any(fit._labels.errors == "pearson" for fit in fits):
        null, full = (
            fitted.with_errors("pearson") if isinstance(fitted, HoldsFit) else fitted for fitted in (null, full)
        )
        fits = [as_fit(fitted, "lr_test") for fitted in (null, full)]
    if isinstance(null, HoldsFit) and isinstance(full, HoldsFit):
        fits = list(null._beside(full))
    if (fits[0]._labels.errors == "pearson") != (fits[1]._labels.errors == "pearson"):
        raise ValueError('Only one of the fits has with_errors("pearson"). Pass both as fit_frame returned them.')
    test = ratio_test(fits[0], fits[1], groups_of(full), by_deviance=fits[1]._labels.errors == "pearson")
    if not fits[1]._is_adjusted or np.sum(~_are_fixed_effects(fits[0])) != np.sum(~_are_fixed_effects(fits[1])):
        return test
    known = set(map(_canonical_name, fits[0].names))
    added = np.array([_canonical_name(name) not in known for name in fits[1].names])
    pvalue = calibrated(test, fits[1], added if added.any() else _are_fixed_effects(fits[1]))[0][2]
    return named((*test[:2], pvalue), "small-sample likelihood-ratio", None, groups_of(full))


def calibrated(test: Any, full: Fit, tested: np.ndarray) -> tuple[tuple[Array, Array, Array], Array]:
    """A likelihood ratio of these entries as an F test on the fit's adjusted errors, and its ν degrees of freedom.

    In least squares the ratio is exactly m·log(1 + qF/ν), where m = n is ν times the inflation of the variances.
    """

    def as_f(statistic: Array, df: Array, freedom: Freedom) -> Any:
        entry_df = xp.where(tested, freedom.of_entries(), np.inf)
        residual_df = np.sum(tested) / xp.sum(1 / entry_df, axis=-1)
        inflation = xp.sum(xp.where(tested, freedom.inflation, 0), axis=-1) / np.sum(tested)
        wald = xp.where(xp.isinf(residual_df), statistic, residual_df * xp.expm1(statistic / (residual_df * inflation)))
        return figures(wald, df, residual_df), residual_df

    return without_compiling(as_f, *test[:2], full._freedom)


def ratio_test(
    null: Fit, full: Fit, groups: GroupLabels | None, raises: bool = True, by_deviance: bool = False
) -> ChiSquaredTest:
    """The likelihood-ratio test against χ²; or `by_deviance`, the F test of fits with Pearson dispersions.

    Fits that cannot be compared are an error if `raises` and they are single, and otherwise give NaN.
    """
    _require_comparable(null, full)
    null, full = (fit if by_deviance else replaced(fit, _pearson=None) for fit in (null, full))
    found = without_compiling(lambda null, full: _ratio_test(null, full, groups, raises), null, full)
    name = "likelihood-ratio" + " boundary" * _adds_one_random_effect(null, full)
    return named(found, name, full._pearson and full._pearson.df, groups)


def _canonical_name(name: str) -> str:
    """An entry's name in a form that is the same for `GLM` and `Regression`, and for a:b and b:a."""
    path, _, label = name.removeprefix("mean.").partition("[")
    return f"{path}[{':'.join(sorted(label[:-1].split(':')))}]" if label else path


def _are_fixed_effects(fit: Fit) -> np.ndarray:
    """A mask of a formula's coefficients and intercepts, of any predictor."""
    return np.array([re.match(r"(\w+\.)?coef|(mean\.)?intercept|thresholds", name) is not None for name in fit.names])


def have_other_residuals(one: Fit, other: Fit) -> bool:
    """Whether REML keeps the likelihoods from comparing: only one fit used it, or both with other fixed effects."""
    if one._labels.is_restricted != other._labels.is_restricted:
        return True
    canonical = (map(_canonical_name, fit.names) for fit in (one, other))
    effects = ({name for name in names if name.startswith(("coef", "intercept"))} for names in canonical)
    return one._labels.is_restricted and operator.ne(*effects)


def _require_comparable(null: Fit, full: Fit) -> None:
    """Raise if the two likelihoods differ by REML or by their quadrature rules."""
    if null._labels.is_restricted != full._labels.is_restricted:
        raise ValueError("lr_test cannot compare a REML fit with a maximum-likelihood one. Fit both without reml=.")
    if have_other_residuals(null, full):
        raise ValueError(
            "lr_test cannot compare REML fits whose fixed effects differ, since their likelihoods are of different "
            "residuals. Fit both without reml=, or use drop1(), which does."
        )
    one, other = choices = null._labels.choice, full._labels.choice
    are_accurate = all(choice.is_automatic and choice.is_accurate for choice in choices if choice)
    if one and other and one.setting != other.setting and not are_accurate:
        raise ValueError(
            f"lr_test cannot compare fits with nodes={one.setting} and nodes={other.setting}, since the ratio would "
            "hold the difference of their approximations. Fit both with the same nodes=, or pass both default fits as "
            "fit_frame returned them."
        )


def _adds_one_random_effect(null: Fit, full: Fit) -> bool:
    counts = [len(transform_of(fit._labels.layout).folds[0]) for fit in (null, full)]
    return counts[1] == counts[0] + 1


def _matched(null: Fit, full: Fit) -> tuple[Fit, Any]:
    """`null` in the order of `full`'s groups, and where the two are of different ones."""
    if null._group is None or full._group is None or null._group.ndim != full._group.ndim:
        return null, np.False_
    are_same_size = null._group.shape == full._group.shape
    if are_same_size and null.status.ndim == 1:
        null_order, full_order = (xp.lexsort(fit._group.T) for fit in (null, full))
        null = jax.tree.map(lambda leaf: xp.asarray(leaf)[null_order[xp.argsort(full_order)]], null)
    differs = xp.any(null._group != full._group, axis=-1) if are_same_size else np.True_
    if not is_traced(differs) and xp.any(differs):
        raise ValueError("lr_test cannot compare these fits: they are of different groups. Fit both to the same rows.")
    return null, differs


def _slack(null: Fit, full: Fit) -> float:
    """How far below 0 the statistic may be because the fits chose different quadrature rules."""
    rules = {1 if fit._labels.choice is None else fit._labels.choice.setting for fit in (null, full)}
    return _QUADRATURE_SLACK * (len(rules) > 1)


def _ratio_test(null: Fit, full: Fit, groups: GroupLabels | None, raises: bool) -> tuple[Array, Array, Array]:
    """The statistic, its degrees of freedom and its p-value."""
    null, differs = _matched(null, full)
    statistic, df = xp.where(differs, np.nan, 2 * (full.loglik - null.loglik)), full.n_free - null.n_free
    statistic = xp.where(is_likelihood(null._pseudo) & is_likelihood(full._pseudo), statistic, np.nan)
    rounding = 1e3 * max(epsilon(null.loglik), epsilon(full.loglik))
    are_maxima = (null.converged | null._at_supremum) & (full.converged | full._at_supremum)
    least_statistic = -rounding * (1 + xp.abs(null.loglik)) - _slack(null, full)
    obstacles = {
        "one of the fits did not converge. Mend it first: its check() says how": ~are_maxima,
        "a penalised fit's ratio is not χ². Fit both without a penalty (and with smoothing=0, shrinkage=0)": (
            null._penalised | full._penalised
        ),
        "the fits are of different rows (n_obs differs). Fit both to the same rows and weights": (
            ~xp.isclose(null.n_obs, full.n_obs, rtol=rounding / 100, atol=0, equal_nan=True)
        ),
        "full has no more free parameters than null. Pass the smaller model first": df <= 0,
        "null fits better than full, so they are not nested, not of the same rows, or full is at a poor local "
        "maximum. Check the models, or start full from null's estimate": statistic < least_statistic,
    }
    for reason, applies in obstacles.items():
        if raises and not statistic.ndim and not is_traced(applies) and applies:
            raise ValueError(f"lr_test cannot compare these fits: {reason}.")
        statistic = xp.where(applies, np.nan, statistic)
    infinite = ((null.status == Status.UNBOUNDED) | (full.status == Status.UNBOUNDED)) & ~xp.isnan(statistic)
    if not is_traced(infinite) and infinite.any():
        first = called(groups, np.argmax(infinite))
        where = f" in {infinite.sum():,} of the fits, first in fit {first}" if infinite.ndim else ""
        warn(
            f"An estimate is infinite{where}, but the likelihood has reached its limit, so the ratio is right. "
            "Its χ² p-value is rough if a group has so few events."
        )
    if full._pearson is not None and null._pearson is not None:
        # A likelihood that estimates its dispersion has a different one in each fit, and a deviance has none.
        fall = (null._pearson.deviance - full._pearson.deviance) / full._pearson.dispersion
        statistic = xp.where(xp.isnan(fall + statistic), statistic / full._pearson.scale, fall)
    statistic = xp.maximum(statistic, 0)
    if not _adds_one_random_effect(null, full):
        return figures(statistic, df, full._pearson and full._pearson.df)
    pvalue_with_one_less = xp.where(df > 1, figures(statistic, xp.maximum(df - 1, 1))[2], 0)
    return statistic, df, above_zero((pvalue_with_one_less + figures(statistic, df)[2]) / 2)


def wald_test(result: Fit, function: Callable[[Tree], Any] | str | Sequence[str]) -> ChiSquaredTest:
    """Wald's test of g(params) = 0: g' (∇g · cov · ∇g')⁺ g against χ².

    `df` is the rank of that covariance, so a redundant condition counts once. The result is NaN where g depends on a
    flagged parameter, or asks for something that the constraints rule out. Where a formula's fit has t tests, it is an
    F test.

    Args:
        result: A fit, a batch of fits, or a formula's fit.
        function: g, a JAX function of the parameters; or names such as `["coef[a]", "coef[b]"]`, to test that those
            entries are 0.

    >>> result = lhx.fit(lhx.Logistic(), None, ([0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]))
    >>> print(f"{lhx.wald_test(result, lambda p: p.coef).pvalue:.3f} {lhx.wald_test(result, ['coef[0]']).pvalue:.3f}")
    0.178 0.178
    """
    fit = as_fit(result, "wald_test")
    covariance = Covariance.of(result, "wald_test")
    if callable(function):
        value, jacobian = linearised(fit, function)
    else:
        if not isinstance(function, str | list | tuple) or not function:
            raise ValueError(
                f'wald_test takes a function of the parameters, or names as in ["coef[a]"]; got {function!r}.'
            )
        chosen = fit._labels.layout.mask([function] if isinstance(function, str) else function, "wald_test")
        value, jacobian = _entries_against_zero(fit, chosen)
    return linear_test(value, jacobian, covariance, fit, groups_of(result))


def _entries_against_zero(result: Fit, chosen: np.ndarray) -> tuple[Array, Array]:
    """The chosen entries' distances from 0, on the scale of their Wald limits, and the Jacobian of those."""
    distance, slope = result._wald_scale.from_zero(theta := result._flat(result._params))
    if not is_traced(distance):
        lacks_test = np.isnan(np.asarray(distance)) & ~np.isnan(np.asarray(theta))
        for entry in np.flatnonzero(chosen & lacks_test.reshape(-1, len(chosen)).all(axis=0))[:1]:
            raise ValueError(
                f"{result.names[entry]} has no Wald test against 0, since it is a spread or 0 is not inside its range. "
                "Use its limits or lhx.lr_test; or to test another value, pass a function of the parameters."
            )
    rows = np.eye(len(chosen), dtype=theta.dtype)[chosen]
    return without_compiling(lambda far, slope: (far[..., chosen], rows * slope[..., chosen, None]), distance, slope)


def linear_test(
    value: Any, jacobian: Any, covariance: Covariance, result: Fit, groups: GroupLabels | None
) -> ChiSquaredTest:
    """Wald's test that conditions with this value and Jacobian are all 0."""
    found, residual_df = without_compiling(_wald_test, value, jacobian, covariance, result._freedom)
    return named(found, "Wald", residual_df, groups)


def _wald_test(value: Array, jacobian: Array, covariance: Covariance, freedom: Freedom | None) -> tuple[Any, Any]:
    """The statistic, degrees of freedom and p-value; and the residual degrees of freedom, or None for χ²."""
    eps, value = epsilon(value), value.reshape(*covariance.cov.shape[:-2], -1)
    jacobian = with_gaps(jacobian, covariance)
    cov = matmul(matmul(jacobian, covariance.cov), jacobian.mT)
    variances, errors = xp.diagonal(cov, 0, -2, -1), xp.sqrt(xp.diagonal(covariance.cov, 0, -2, -1))
    # A variance that is only the rounding of its terms, as for the sum of a simplex, is really 0.
    varies = variances > 16 * eps * xp.sum(xp.abs(jacobian) * errors[..., None, :], axis=-1) ** 2
    scale = xp.where(varies, xp.rsqrt(variances), 0)
    # The pseudo-inverse, by the principal axes of the conditions' correlations.
    eigenvalues, axes = eigh(xp.nan_to_num(cov * scale[..., None] * scale[..., None, :]))
    in_rank = eigenvalues > 100 * value.shape[-1] * eps
    z = xp.sum((value * scale)[..., None] * axes, axis=-2)
    statistic = xp.sum(xp.where(in_rank, z**2 / eigenvalues, 0), axis=-1)
    # A condition that cannot vary must hold already.
    impossible = ~in_rank & (xp.abs(z) > eps**0.25 * (1 + xp.max(xp.abs(z), axis=-1, keepdims=True)))
    fails = xp.any(impossible | (~varies & (xp.abs(value) > eps**0.5)) | xp.isnan(variances + value), axis=-1)
    df = xp.sum(in_rank, axis=-1)
    residual_df = None
    if freedom is not None:  # The rule is for the principal axes of the conditions as they stand, as in lmerTest.
        raw_eigenvalues, raw_axes = eigh(xp.nan_to_num(cov))
        is_large = xp.arange(raw_eigenvalues.shape[-1]) >= raw_eigenvalues.shape[-1] - df[..., None]
        residual_df = freedom.of_test(matmul(raw_axes.mT, xp.nan_to_num(jacobian)), is_large)
    return figures(xp.where(fails | (df == 0), np.nan, statistic), df, residual_df), residual_df
