"""Profile-likelihood intervals."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from likelihax.engine.hooks import Hooks
from likelihax.engine.parameters.constraints import Fixed, positive
from likelihax.engine.parameters.penalties import Lasso
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.intervals import critical_value, normal_quantile
from likelihax.engine.run.dispatch import is_eager
from likelihax.engine.status import FitWarning, Status
from likelihax.inference.delta import linearised
from likelihax.inference.hypotheses import refuse_robust
from likelihax.inference.profile_search import (
    POINTS_A_SIDE,
    estimate_of,
    find_limit,
    quick_limit,
    search,
    traced_limits,
    with_curve,
)
from likelihax.inference.refit import Over, Refit, as_fit, groups_of, refit
from likelihax.inference.springs import Quantity, is_usable, name_of, ready_for_springs, single_entry
from likelihax.support.display import plots
from likelihax.support.display.group_labels import GroupLabels, batch_summary, batch_table, called
from likelihax.support.display.tables import Printed, Table
from likelihax.support.execution.control import without_compiling
from likelihax.support.trees import Tree, is_traced, node, static
from likelihax.support.warning import warn

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes


@node
class Profile(Printed):
    """A profile-likelihood interval from `low` to `high`, as `profile` returns it.

    A limit that the likelihood never reaches is the constraint's bound, or infinite.
    """

    low: Array
    high: Array
    estimate: Array
    values: Array
    """Points along the curve, from a little below `low` to a little above `high`. Under `jit`, or in a batch, the
    estimate alone."""
    deviances: Array
    """2·(max ℓ − max ℓ given each of `values`); NaN where that fit failed."""
    _cutoff: Any  # the deviance at the limits
    name: str = static()
    level: float = static()
    _groups: GroupLabels | None = static(default=None)

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each fit, after the columns of `by`: `name, estimate, low, high`."""
        return batch_table(self._columns, self._groups)

    def summary(self) -> Table:
        """The estimate and its limits: text when printed, a table in a notebook."""
        return batch_summary(f"{100 * self.level:g}% profile-likelihood limits", self._columns, self._groups)

    @property
    def _columns(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("name", "estimate", "low", "high")}

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Draw the deviance curve, the χ²₁ quantile, and the limits at which they meet. Returns the axes."""
        if self.values.shape != (2 * POINTS_A_SIDE + 1,):
            raise ValueError("A profile of a batch, or under jit or vmap, has no curve. Profile one fit outside them.")
        curve, limits = np.array([self.values, self.deviances]), np.array([self.low, self.high])
        return plots.profile(curve[0], curve[1], limits, float(self._cutoff), self.name, self.level, ax)


def profile(
    loglik: Loglik,
    result: Fit,
    data: Any,
    name: str | Callable[[Tree], Any],
    level: float = 0.95,
    *,
    weights: Any = None,
    penalty: Any = None,
    over: Over = "data",
) -> Profile:
    """A profile-likelihood confidence interval for one parameter, or for a function of the parameters.

    It holds the values c for which 2·(max ℓ − max ℓ given that quantity = c) stays under the χ²₁ quantile at `level`.
    ℓ includes the fit's penalty. It works on a bound and under separation, where Wald intervals do not exist. A limit
    that could not be found is NaN, with a warning.

    After `with_errors("pearson")` it is the deviance over that dispersion that stays under the square of a t quantile.
    With a formula's adjusted errors, a fixed effect's cutoff is raised to match them.

    Args:
        loglik: The model or log-likelihood that was fitted.
        result: Its fit, or a batch of fits.
        data: The data that it was fitted to.
        name: The name of one entry, such as `"coef[0]"`, or a function of the parameters that returns one number.
        level: The confidence level.
        weights: The weights that it was fitted with, if any.
        penalty: Needed only if the fit had a function as its penalty.
        over: For a batch, the `over` that fitted it.

    >>> model, x = lhx.Bernoulli(), [1, 0, 0, 0, 0, 0, 0, 0, 0, 0]
    >>> interval = lhx.profile(model, lhx.fit(model, None, x), x, "prob[0]")
    >>> print(f"{interval.low:.6f} {interval.high:.6f}")
    0.005991 0.371636
    """
    groups, result = groups_of(result), as_fit(result, "profile")
    refuse_robust(result, "profile", "its Wald limits or a bootstrap")
    layout = result._labels.layout
    if callable(name):  # It counts as every entry that it depends on.
        slopes = np.asarray(linearised(result, name)[1]) if result._freedom or result._labels.caveat else np.zeros(1)
        entries, label = np.flatnonzero((slopes != 0).reshape(-1, slopes.shape[-1]).any(axis=0)), name_of(name)
    else:
        entries = np.array([single_entry(layout, name, "profile")])
        label = layout.names[entries[0]]
    is_quasi = result._labels.errors == "pearson"
    cutoff = np.max([_cutoff(result, entry, level) for entry in entries.tolist() or [0]], axis=0)
    scale = np.asarray(result._pearson.scale) if is_quasi else 1.0  # type: ignore[union-attr]
    if result._labels.caveat and np.asarray(result._flat(result._flagged))[..., entries].any():
        raise ValueError(f"{label} has no profile. {result._labels.caveat}")
    if is_quasi:
        held = [(path, Fixed()) for path in Hooks.of(loglik).dispersions if not layout.mask([path], "")[entries].any()]
        layout = dataclasses.replace(layout, constraints=(*layout.constraints, *held))
    # In a Cholesky factor, a spring pulls on a diagonal entry's log, or on an entry below it whose sign depends on
    # that entry's. Either way the diagonal entry must stay positive.
    for diagonal, column in zip(*transform_of(layout).folds, strict=True):
        if not callable(name) and column[entries[0]]:
            layout = dataclasses.replace(
                layout, constraints=(*layout.constraints, (layout.names[diagonal], positive()))
            )
    again = refit("profile", loglik, result, data, weights, penalty, over, layout, stderr=False)
    problem = again.problem
    if not callable(name) and problem.transform.fixed[entries[0]]:
        raise ValueError(f"{name} is fixed in this fit, so it has no interval. Fit again without lhx.fixed() on it.")
    if problem.penalties_of(Lasso):
        raise ValueError("A profile under lasso is no confidence interval. Use lhx.bootstrap, or fit with ridge.")
    if not again.is_batch and not is_traced(result.status) and np.asarray(result.status) >= Status.MAX_STEPS:
        result.check()

    quantity = Quantity.unlimited(problem, name) if callable(name) else Quantity.of_entry(problem, entries[0])
    problem = ready_for_springs(problem, quantity)
    again, dtype = again._replace(problem=problem), problem.rows.dtype
    z = np.broadcast_to(cutoff * np.sqrt(scale), result.status.shape).astype(dtype)
    if is_eager(problem) and not again.is_batch:
        low, high, estimate, values, deviances = again.run(with_curve, again.run(search, z, quantity), quantity)
        deviances = without_compiling(lambda unscaled: (unscaled / scale).astype(dtype), deviances)
    elif is_eager(problem):
        low, high, estimate, values, deviances = _of_batch(again, z, quantity)
    else:
        low, high, estimate, values, deviances = again.run(traced_limits, z, quantity)
    if not is_traced(low) and (lost := np.flatnonzero(np.isnan(low) | np.isnan(high))).size:
        where = f" in {lost.size:,} of the fits, first in fit {called(groups, lost[0])}" * again.is_batch
        warn(
            f"A profile limit of {label} could not be found{where}, and is NaN. On the way the fits "
            "failed, jumped, or rose above the estimate's likelihood. "
            "Look for a better maximum with starts=10, or use lhx.bootstrap.",
            FitWarning,
        )
    cutoffs = np.broadcast_to(cutoff**2, z.shape).astype(dtype)
    return Profile(low, high, estimate, values, deviances, cutoffs, label, level, groups)


def _cutoff(result: Fit, entry: int, level: float) -> Any:
    """The root of the deviance at the limits. With adjusted errors it is that at which `lr_test` would reject."""
    df: Any = None if result._freedom is None else np.asarray(result._df, float)[..., entry]
    cutoff = critical_value(level, df)
    if not result._is_adjusted:
        return cutoff
    inflation = np.asarray(result._freedom.inflation)[..., entry]  # type: ignore[union-attr]
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(df), np.sqrt(df * inflation * np.log1p(cutoff**2 / df)), normal_quantile(level))


def _of_batch(again: Refit, z: np.ndarray, quantity: Quantity) -> tuple[Array, ...]:
    """The limits, estimate and one-point curve of each fit in a batch.

    It takes a side at a time. The second pass is slow to compile, and is kept for the few members that need it.
    """
    ends, is_wanted = [], np.asarray(without_compiling(is_usable, again.result))
    for side in np.array([-1, 1], z.dtype):
        ends.append(np.array(again.run(quick_limit, z, (quantity, side))))
        if (pending := np.flatnonzero(np.isnan(ends[-1]) & is_wanted)).size:
            ends[-1][pending] = again.run(find_limit, z, (quantity, side), pending)
    if quantity.function is None:
        estimate = np.asarray(again.result._flat(again.result._params))[:, quantity.entry]
    else:
        estimate = np.asarray(again.run(estimate_of, None, quantity))
    return jax.device_put((*ends, estimate, estimate[:, None], 0 * estimate[:, None]))
