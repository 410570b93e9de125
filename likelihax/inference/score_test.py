"""Rao's score test, which needs only the smaller fit."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from likelihax.engine.hooks import Hooks
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.parameters.constraints import Constraint, Fixed, Interval
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.status import is_likelihood
from likelihax.inference.hypotheses import refuse_robust
from likelihax.inference.influence import information_rows
from likelihax.inference.outcomes import ChiSquaredTest, figures, named
from likelihax.inference.refit import Over, Refit, as_fit, groups_of, refit
from likelihax.support.execution.control import update_if, xp
from likelihax.support.numerics.linalg import epsilon, invert
from likelihax.support.trees import is_traced, replaced


def score_test(loglik: Loglik, result: Fit, data: Any, *, weights: Any = None, over: Over = "data") -> ChiSquaredTest:
    """Rao's score test of the values that the fit held with `fixed()`: s' I⁻¹ s against χ².

    s is the score with those entries set free. I is the expected information for the coefficients of a GLM, as in R.
    Otherwise it is the observed one; or where that is not positive definite, as it may not be far from the maximum,
    the sum of the rows' squared scores.

    Args:
        loglik: The log-likelihood or model that was fitted.
        result: Its fit under the null; or a batch of them, whose failed members give NaN.
        data: The data that were fitted.
        weights: The fit's weights, if it had any.
        over: For a batch, the `over` that fitted it.

    >>> data = [0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]
    >>> null = lhx.fit(lhx.Logistic(), None, data, constraints={"coef": lhx.fixed()})
    >>> test = lhx.score_test(lhx.Logistic(), null, data)
    >>> print(f"{test.statistic:.3f} {test.df} {test.pvalue:.3f}")
    2.000 1 0.157
    """
    fit = as_fit(result, "score_test")
    refuse_robust(fit, "score_test", "lhx.wald_test on the larger fit")
    fit = fit if fit._labels.errors == "pearson" else replaced(fit, _pearson=None)
    held, freed = fit._labels.layout, _set_free(fit._labels.layout, Hooks.of(loglik))
    if (df := transform_of(freed).size - transform_of(held).size) <= 0:
        raise ValueError('This fit held nothing to test. Fit with constraints such as {"coef[x]": lhx.fixed()}.')
    if len(transform_of(freed).folds[0]) > len(transform_of(held).folds[0]):
        raise ValueError(
            "At a deviation of 0 the score is 0, whatever the data. Test a random effect with lhx.lr_test."
        )
    if not is_traced(fit):
        if np.asarray(fit._penalised).any() or fit._labels.had_function_penalty:
            raise ValueError("A penalised fit's score is not χ². Fit without a penalty.")
        if not fit.status.ndim:
            fit.check()
    again = refit("score_test", loglik, fit, data, weights, None, over, freed, method="newton", stderr=True)
    found = again.run(_score_test, shared=(transform_of(held).fixed & ~transform_of(freed).fixed, np.int32(df)))
    if not again.is_batch and not is_traced(found) and np.isnan(found[0]):
        raise ValueError(
            "With the held values set free, the information is singular there, so the score has no variance. "
            "Look for a column that repeats others, or use lhx.lr_test."
        )
    return named(found, "score", fit._pearson and fit._pearson.df, groups_of(result))


def _set_free(layout: Layout, hooks: Hooks) -> Layout:
    """The layout without the user's `fixed()`. Freed entries lose their intervals, whose logs bend the information."""
    kept = tuple(pair for pair in layout.constraints if not isinstance(pair[1], Fixed) or pair in hooks.constraints)
    bounded = transform_of(dataclasses.replace(layout, constraints=kept)).where(
        lambda constraint: isinstance(constraint, Interval)
    )
    plain = [(layout.names[entry], Constraint()) for entry in np.flatnonzero(bounded & transform_of(layout).fixed)]
    return dataclasses.replace(layout, constraints=(*kept, *plain))


def _score_test(again: Refit, _: None, shared: tuple[Array, Array]) -> tuple[Array, Array, Array]:
    """The statistic, degrees of freedom and p-value of one fit."""
    (problem, result, matches), (freed, df) = again, shared
    objective, u = Objective.at(problem.with_whole_rows(), first_theta(problem))
    objective, weights = objective.holding_entries(result._on_bound, u), problem.rows.row_weights()
    gradient, information = objective.derivatives(u)[1:]

    def outer_products(rows: Array) -> Array:
        """The information from these rows. A nuisance entry that they lack gets 1: its score is 0 in any case."""
        squares = (rows.T * weights) @ rows / objective.total_weight
        return squares + xp.diag(xp.where((xp.diagonal(squares) == 0) & ~freed[objective.owners], 1, 0))

    def is_definite(matrix: Array) -> Array:
        inverse = invert(matrix)
        return xp.all(inverse.pivots > 0) & (inverse.inflation < epsilon(u) ** -0.75)

    if (hook := information_rows(objective, u)) is not None:
        rows, are_expected = hook
        covers = xp.all(xp.any(rows != 0, axis=0) | ~freed[objective.owners])
        information = xp.where(are_expected & covers, outer_products(rows), information)
    if problem.rows.count is not None:
        information = update_if(
            ~is_definite(information),
            lambda _: outer_products(objective.likelihood.scores(u) * objective.moving),
            information,
        )
    statistic = objective.total_weight * gradient @ invert(information).matrix @ gradient
    is_valid = matches & result.converged & ~result._penalised & is_likelihood(result._pseudo)
    statistic = xp.where(is_valid & is_definite(information), statistic, np.nan)
    return figures(
        statistic if result._pearson is None else statistic / result._pearson.scale,
        df,
        result._pearson and result._pearson.df,
    )
