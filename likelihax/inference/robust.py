"""Standard errors that hold when the likelihood is wrong."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.data import members
from likelihax.engine.hooks import Hooks
from likelihax.engine.objective.likelihood import Likelihood
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.parameters.penalties import Lasso
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.status import FitWarning
from likelihax.inference.clusters import cluster_codes
from likelihax.inference.covariance import Covariance, Curvature, covariance_of, with_covariance
from likelihax.inference.influence import leverage_at, refit_by_rows
from likelihax.inference.refit import Over, Refit, as_fit
from likelihax.inference.weights import copies_and_sizes, marked_as_draws, rows_are_draws
from likelihax.inference.wide import WideCurvature
from likelihax.support.execution.control import count_up, xp
from likelihax.support.inputs.settings import one_of, whole_number
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.trees import is_traced, replaced
from likelihax.support.warning import warn

KINDS = ("HC0", "HC1", "HC2", "HC3")


class Recipe(NamedTuple):
    """Which sandwich estimator is asked for: its small-sample correction, and its Newey–West lags."""

    kind: str | None  # None has no small-sample factor at all
    lags: int | None

    @classmethod
    def of(cls, kind: Any, clusters: Any, lags: Any) -> "Recipe":
        if clusters is not None and lags is not None:
            raise ValueError("Give clusters or lags, not both. Clusters already allow for any order within them.")
        if clusters is not None and kind in ("HC2", "HC3"):
            raise ValueError(f'{kind} corrects single rows. With clusters use "HC1", or bootstrap them.')
        lags = None if lags is None else whole_number("lags", lags, 0)
        return cls(None if kind is None else one_of("kind", kind, KINDS), lags)

    def name(self, clusters: str | None) -> str:
        """What a summary calls these errors. `clusters` is the name of the clusters, if there are any."""
        if self.kind is None and self.lags is None:
            return "clustered" if clusters else "sandwich"
        how = f", by {clusters}" if clusters else "" if self.lags is None else f", Newey–West with {self.lags} lags"
        return f"{self.kind or 'HC0'} (robust){how}"


def sandwich(
    loglik: Loglik,
    result: Fit,
    data: Any,
    clusters: Any = None,
    *,
    weights: Any = None,
    penalty: Any = None,
    kind: str | None = None,
    lags: int | None = None,
    over: Over = "data",
    weight_kind: str = "auto",
) -> Fit:
    """The fit with errors that hold when the likelihood is wrong: cov = H⁻¹ (Σᵢ wᵢ sᵢsᵢ') H⁻¹, for scores sᵢ.

    The terms, or the clusters, must be independent, so for a partial likelihood use `Cox`. A scalar part is a
    measurement, and adds its curvature to the middle.

    Args:
        loglik: The log-likelihood or model that was fitted.
        result: Its fit, or a batch of fits.
        data: The data that were fitted.
        clusters: A label for each row, or two columns of them. The middle becomes Σ_c S_c S_c', with S_c = Σ wᵢsᵢ over
            cluster c. With the data of a formula's fit, they may be of the whole frame, although rows were dropped.
        weights: The fit's weights, if it had any.
        penalty: The fit's penalty, if that was a function.
        kind: None has no small-sample factor. "HC1" has n/(n − k), and "HC2" and "HC3" divide sᵢsᵢ' by 1 − leverage
            and by its square. With G clusters, "HC0" has G/(G − 1), and "HC1" that times (n − 1)/(n − k).
        lags: For rows in order, Newey and West's: the products of scores j rows apart count 1 − j/(lags + 1).
        over: For a batch, the one that fitted it. `clusters` may then have a batch axis.
        weight_kind: "frequency" takes weight k as the row k times. "sampling" takes each row as one draw, so the middle
            is Σᵢ wᵢ² sᵢsᵢ', n is the number of rows, and a common factor on the weights changes nothing. "precision",
            for a regression with a dispersion, gives the same. "auto" is "frequency" if all weights are whole.

    >>> def poisson(p, data):
    ...     x, y = data
    ...     return jax.scipy.stats.poisson.logpmf(y, xp.exp(p[0] + p[1] * x))
    >>> data = jnp.arange(6.0), [1, 0, 4, 3, 9, 4]
    >>> lhx.sandwich(poisson, lhx.fit(poisson, jnp.zeros(2), data), data).stderr.tolist()
    [0.4951, 0.1467]
    """
    recipe = Recipe.of(kind, clusters, lags)
    again = refit_by_rows("sandwich", loglik, as_fit(result, "sandwich"), data, weights, penalty, over=over)
    codes = None if clusters is None else cluster_codes(clusters, data, again)
    return with_robust_errors(again, recipe, codes, None if clusters is None else "cluster", weight_kind)[0]


def with_robust_errors(
    again: Refit, recipe: Recipe, codes: Any, clusters: str | None, weight_kind: str
) -> tuple[Fit, Covariance]:
    """The fit with sandwich errors, and their `Covariance`.

    `codes` are those of `cluster_codes`, and `clusters` is what to call them.
    """
    weights, are_draws = members.unmarked(again.problem.rows.weights), rows_are_draws(again.problem, weight_kind)
    has_copies = not (weights is None or is_traced((weights, are_draws)) or are_draws or np.isin(weights, (0, 1)).all())
    if recipe.lags is not None and again.problem.rows.parts:
        raise ValueError("lags needs one series of rows, but loglik returns parts. Return one array.")
    if recipe.lags is not None and has_copies:
        raise ValueError(
            "lags needs one row for each time, and these weights count rows. Repeat the rows instead; "
            'or if each is one draw, call lhx.sandwich with weight_kind="sampling".'
        )
    covariance, has_leverage_1, is_negative = again.run(_sandwich, codes, (recipe, are_draws))
    if not is_traced(covariance) and np.asarray(has_leverage_1).any():
        warn(
            f'A row has leverage 1, so {recipe.kind} would divide by 0, and the errors are NaN. Use "HC1".', FitWarning
        )
    if not is_traced(covariance) and np.asarray(is_negative).any():
        warn("Two-way clustering gave a negative variance, whose error is NaN. Use the coarser alone.", FitWarning)
    errors = "lasso" if again.problem.penalties_of(Lasso) else recipe.name(clusters)
    return marked_as_draws(with_covariance(again.result, covariance, errors), are_draws), covariance


def count_coefficients(hooks: Hooks, layout: Layout, n_free: Any) -> Any:
    """k: the free parameters, less a regression's constant dispersion or shape."""
    return n_free - int(np.sum(layout.mask(hooks.nuisance, "") & ~transform_of(layout).fixed))


def _sandwich(again: Refit, codes: Array | None, asked: tuple[Recipe, Any]) -> tuple[Covariance, Array, Array]:
    """The sandwich covariance of one fit; whether a row has leverage 1; and whether a variance is negative."""
    recipe, are_draws = asked
    weights, parts = again.problem.rows.row_weights(), again.problem.rows.parts
    has_leverage_1, scale = np.False_, xp.ones((), again.problem.rows.dtype)
    weights = weights if parts is None else weights * parts.are_rows
    copies, sizes = copies_and_sizes(weights, are_draws)
    if recipe.kind == "HC1":
        k = count_coefficients(again.problem.plan.hooks, again.problem.layout, again.result.n_free).astype(scale.dtype)
        n = _count_observations(again, copies)
        scale = xp.where(n > k, (n - (codes is not None)) / (n - k), np.nan)
    ways: list[tuple[Any, Array]] = [(None, scale)]
    if codes is not None:  # Each of two ways counts the cells where they cross, which are the third row of codes.
        signed = zip(codes, (1, 1, -1), strict=False)
        ways = [
            (way, sign * scale * _cluster_correction(weights, way, recipe.kind is not None)) for way, sign in signed
        ]
    curvature: Curvature | WideCurvature
    if again.problem.plan.wide:
        curvature = WideCurvature(again)
        cov: Any = curvature.sandwich(copies, sizes, ways)
    else:
        curvature = Curvature.of(again)
        effects = sizes[:, None] * curvature.effects()
        if recipe.kind in ("HC2", "HC3"):
            complement = 1 - leverage_at(curvature, weights, xp.where(are_draws, weights, xp.minimum(weights, 1)))
            has_leverage_1 = xp.any(complement < epsilon(complement) ** 0.5)
            divisor = complement if recipe.kind == "HC3" else xp.sqrt(complement)
            effects = xp.where(has_leverage_1, np.nan, effects / divisor[:, None])
        cov = sum(factor * _summed_products(effects, copies, way, recipe.lags) for way, factor in ways)
        if parts is not None and not parts.are_rows.all():
            cov = _scalar_parts_cov(curvature, ~parts.are_rows) + (cov if parts.are_rows.any() else 0)
    is_negative = xp.any((xp.diagonal(cov) < 0) & ~curvature.unknown)
    return covariance_of(curvature, cov), has_leverage_1 & ~xp.all(curvature.unknown), is_negative


def _scalar_parts_cov(curvature: Curvature, are_scalars: np.ndarray) -> Array:
    """H⁻¹CH⁻¹, for the curvature C of the scalar parts. One measurement's score cannot show its own spread."""
    objective, u = curvature[:2]
    likelihood, jacobian = objective.likelihood, objective.jacobian(u)
    whole: Any = likelihood.prepared.whole
    prepared = likelihood.prepared._replace(whole=whole._replace(kept=are_scalars & (whole.weights != 0)))
    # In natural units, since a part's slope is not 0 at the maximum, and a constraint's log would bend it.
    natural = transform_of(dataclasses.replace(objective.transform.layout, constraints=()))
    middle = replaced(likelihood, prepared=prepared, transform=natural).derivatives(objective.inner(u)).information
    bread = jacobian @ curvature.inverse @ jacobian.T
    return bread @ xp.where((moves := xp.diagonal(bread) > 0) & moves[:, None], middle, 0) @ bread


def _count_observations(again: Refit, copies: Array) -> Array:
    """`n_obs` with these in place of the weights. A sequence or a group holds several observations."""
    problem = again.problem
    if not problem.plan.hooks.n_obs:
        return xp.sum(copies)
    if problem.rows.weights is None:
        return again.result.n_obs
    return Likelihood.of(replaced(problem, rows=replaced(problem.rows, weights=copies))).prepared.totals.n_obs


def _cluster_correction(weights: Array, codes: Array, corrects: bool) -> Array:
    """G/(G − 1) for G clusters if it `corrects`, and else 1. It is NaN for a single cluster."""
    count = xp.sum(xp.segment_sum(weights, codes, len(codes)) > 0).astype(weights.dtype)
    return xp.where(count < 2, np.nan, count / (count - 1) if corrects else xp.ones_like(count))


def _summed_products(effects: Array, weights: Array, codes: Array | None, lags: int | None) -> Array:
    """The sum of the outer products of the rows' effects: row by row, by cluster, or with Newey and West's lags."""
    if lags is not None:
        return _newey_west(effects, weights, lags)
    weighted = weights[:, None] * effects
    if codes is None:
        return weighted.T @ effects
    sums = xp.segment_sum(weighted, codes, len(codes))
    return sums.T @ sums


def _newey_west(effects: Array, weights: Array, lags: int) -> Array:
    """Σᵢⱼ (1 − |i − j|/(lags + 1))₊·eᵢeⱼ', for the effects e. Rows of weight 0 are skipped, so the others close up."""
    effects = xp.where((weights == 0) | (weights == 1), weights, np.nan)[:, None] * effects
    effects, steps = effects[xp.argsort(weights == 0, stable=True)], xp.arange(len(weights))[:, None]

    def add(before: Any, total: Array) -> Array:
        share = xp.asarray((lags - before) / (lags + 1), total.dtype)
        return total + share * xp.where(steps > before, xp.roll(effects, before + 1, axis=0), 0)

    half = effects.T @ count_up(min(lags, len(weights)), add, effects / 2)
    return half + half.T
