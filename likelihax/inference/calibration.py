"""A simulation study of a fit: its bias, and how often its intervals cover."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from likelihax.engine.data.problem import Problem
from likelihax.engine.protocol import Loglik
from likelihax.engine.results import report
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.intervals import normal_quantile
from likelihax.engine.run.fit import require_options_of_fit, warn_unless_converged
from likelihax.engine.setup import limits
from likelihax.engine.setup.arguments import make_problem
from likelihax.engine.setup.user_code import examined
from likelihax.inference.delta import delta
from likelihax.inference.springs import STIFFNESS, Quantity, Spring, is_usable, name_of, ready_for_springs, with_springs
from likelihax.inference.toys import Simulate, Toys, joined_fits, start_for
from likelihax.support.display import simulation_plots
from likelihax.support.display.tables import Printed, Table
from likelihax.support.extras import optional
from likelihax.support.inputs.settings import as_key, whole_number
from likelihax.support.trees import Tree, node, static

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes


@node
class Calibration(Printed):
    """The result of `calibrate`: `fits` to simulated data, and how their estimates compare with the truth."""

    fits: Fit
    _truths: Any  # (m,)
    _estimates: Any  # (n, m), as are the next three
    _errors: Any
    _covers: Any
    _deviances: Any  # at the truth; NaN where either fit failed
    _names: tuple[str, ...] = static()
    level: float = static()

    @property
    def _columns(self) -> dict[str, Any]:
        is_counted = np.asarray(self.fits.converged)[:, None] & ~np.isnan(self._deviances)

        def mean(values: Any, counts: Any = is_counted) -> np.ndarray:
            return np.sum(values, axis=0, where=counts) / np.where(counts.any(axis=0), counts.sum(axis=0), np.nan)

        centre, count = mean(self._estimates), is_counted.sum(axis=0)
        return {
            "name": list(self._names),
            "truth": self._truths,
            "bias": centre - self._truths,
            "spread": np.sqrt(mean((self._estimates - centre) ** 2) * count / np.where(count > 1, count - 1, np.nan)),
            "stderr": mean(self._errors, is_counted & ~np.isnan(self._errors)),
            "coverage": mean(self._covers),
            "profile_coverage": mean(self._deviances <= normal_quantile(self.level) ** 2),
            "failed": 1 - count / len(is_counted),
        }

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each quantity: `name, truth, bias, spread, stderr, coverage, profile_coverage, failed`."""
        return optional("pandas").DataFrame(self._columns)

    def summary(self) -> Table:
        """The table of `to_frame`, with notes: text when printed, a table in a notebook."""
        columns, n, level = self._columns, len(self.fits), self.level
        rows = [[name, *map(float, figures)] for name, *figures in zip(*columns.values(), strict=True)]
        coverage_stderr = (level * (1 - level) / n) ** 0.5
        notes = [
            "spread is the estimates' standard deviation, and stderr their mean error. Failed fits are left out.",
            f"The coverages are of {100 * level:g}% Wald and profile limits, to ± {coverage_stderr:.3f}.",
            "A fit without Wald limits, as on a bound, counts as a miss in coverage.",
        ]
        if len(rows) > report.MOST_ROWS:
            notes.insert(0, f"The first {report.MOST_ROWS} of {len(rows):,} entries are shown; to_frame() has all.")
        return Table.of([f"Calibration, by {n:,} simulated sets"], list(columns), rows[: report.MOST_ROWS], notes)

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """The pulls, (estimate − truth)/stderr, beside the standard normal density that they should have."""
        with np.errstate(all="ignore"):
            pulls = (np.asarray(self._estimates) - self._truths) / self._errors
        return simulation_plots.pulls(
            np.where(np.asarray(self.fits.converged)[:, None], pulls, np.nan), self._names, ax
        )


def calibrate(
    loglik: Loglik,
    truth: Tree,
    simulate: Simulate,
    key: Array,
    n: int = 1000,
    of: Callable[[Tree], Any] | None = None,
    *,
    level: float = 0.95,
    progress: bool | str = "auto",
    **options: Any,
) -> Calibration:
    """Fit n data sets that are simulated at `truth`, to see each estimate's bias and how often its intervals cover.

    Args:
        loglik: The log-likelihood or model, as for `fit`.
        truth: The parameters, which may lie on a bound. The fits start there.
        simulate: `simulate(params, key)` returns one data set, in JAX.
        key: A JAX random key, or a seed.
        n: How many data sets to simulate.
        of: A function of the parameters that returns one number, to study in place of their entries.
        level: The confidence level of the intervals.
        progress: As for `fit_batch`.
        **options: As for `fit`.

    >>> def normal(p, x):
    ...     return jax.scipy.stats.norm.logpdf(x, p["mean"], p["sd"])
    >>> def simulate(p, key):
    ...     return p["mean"] + p["sd"] * jax.random.normal(key, (5,))
    >>> study = lhx.calibrate(normal, {"mean": 0, "sd": 1}, simulate, 0, constraints={"sd": lhx.positive()})
    >>> (study.to_frame().coverage < 0.9).tolist()  # Five rows are too few for Wald's limits.
    [True, True]
    """
    require_options_of_fit("calibrate", options)
    if not callable(simulate) or not (of is None or callable(of)):
        raise ValueError(
            "calibrate has no data to go by, so simulate must be a function (params, key); and so must of."
        )
    n = whole_number("n", n, 1)
    normal_quantile(level)  # It refuses a level outside (0, 1).
    as_floats = jax.tree.map(lambda leaf: leaf * 1.0 if isinstance(leaf, int) else leaf, truth)
    problem = examined(make_problem(loglik, truth, simulate(as_floats, as_key(key)), **options))
    keeps_cov = limits.choose_hessian(problem.layout, problem.plan.method, "auto", problem.penalty, n)[1]
    problem, theta = problem.replanned(stderr=problem.plan.stderr and keeps_cov), _flat_truth(problem)
    entries = np.flatnonzero(~problem.transform.immobile)
    quantities = [Quantity.unlimited(problem, what) for what in ([of] if of else entries)]
    toys, start = Toys(problem, simulate, key, n), start_for(problem, theta)
    with toys.counting(n * (1 + len(quantities)), progress):
        fits = joined_fits([toys.fit(problem, start, block) for block in toys.blocks(theta)])
        warn_unless_converged(fits)
        if of is None:
            names, truths = [fits.names[entry] for entry in entries], theta[entries]
            figures = [fits._flat(fits._params), fits._flat(fits._stderr), *fits._flat_interval(level)]
            estimates, errors, low, high = np.array(figures)[..., entries]
        else:
            derived, names = delta(fits, of), [name_of(of)]
            truths = np.ravel(quantities[0].at(theta, problem.layout))
            estimates, errors, low, high = np.reshape(
                [derived.value, derived.stderr, *derived.conf_int(level)], (4, n, 1)
            )
        maxima = np.where(is_usable(jax.device_get(fits)), fits.objective, np.nan)
        springs = map(Spring, quantities, truths, _widths(estimates, errors, truths) / STIFFNESS)
        held = [
            _held_at_truth(ready_for_springs(problem, *quantities), toys, theta, start, spring) for spring in springs
        ]
    covers = (low <= truths) & (truths <= high)
    return Calibration(fits, truths, estimates, errors, covers, 2 * (maxima - held).T, tuple(names), level)


def _flat_truth(problem: Problem) -> Any:
    """The true parameters as a flat vector, checked to lie within their constraints."""
    theta, (low, high) = np.asarray(problem.layout.ravel(problem.start)), problem.transform.limits
    for entry in np.flatnonzero(~((theta >= low) & (theta <= high)))[:1]:
        raise ValueError(
            f"truth has {problem.naming.layout.names[entry]} at {theta[entry]:g}, but its range is {low[entry]:g} to "
            f"{high[entry]:g}."
        )
    return theta


def _widths(estimates: np.ndarray, errors: np.ndarray, truths: np.ndarray) -> np.ndarray:
    """A typical error of each quantity, which outliers and fits on a bound do not spoil."""
    sizes = np.ma.masked_invalid(np.fmax(errors, np.abs(estimates - truths)))
    return np.ma.median(np.ma.masked_equal(sizes, 0), axis=0).filled(1).astype(truths.dtype)


def _held_at_truth(problem: Problem, toys: Toys, theta: np.ndarray, start: Any, spring: Spring) -> np.ndarray:
    """Each set's maximum with the quantity at its true value, or NaN. One program serves every entry."""
    pulled, maxima = with_springs(problem, spring).replanned(stderr=False), []
    for block in toys.blocks(theta):
        fits = toys.fit(pulled, start, block)
        # The spring's energy is part of the objective. Over what is left of the way, ℓ would fall by twice that.
        values = jax.vmap(lambda theta: spring.quantity.at(theta, problem.layout))(fits._flat(fits._params))
        energy = ((spring.target - np.asarray(values)) / spring.spread) ** 2 / 2
        maxima.append(np.where(is_usable(fits), fits.objective - energy, np.nan))
    return np.concatenate(maxima)
