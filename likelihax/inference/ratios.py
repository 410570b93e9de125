"""A likelihood-ratio test whose distribution comes from simulation, and not from χ²."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.engine.parameters.constraints import Fixed
from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.fit import run_fit
from likelihax.engine.status import FitWarning
from likelihax.inference.hypotheses import refuse_robust
from likelihax.inference.refit import as_fit, refit, require_one
from likelihax.inference.springs import is_usable
from likelihax.inference.toys import Simulate, Toys, start_for
from likelihax.support.display import simulation_plots
from likelihax.support.display.group_labels import batch_summary, batch_table
from likelihax.support.display.tables import Printed, Table
from likelihax.support.inputs.settings import whole_number
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.trees import node, static
from likelihax.support.warning import warn

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

_MOST_RISE = 1e-3  # If holding entries raises the log-likelihood by more, the fit was only a local maximum.


class Held(NamedTuple):
    """The fit to the observed data with some entries held."""

    theta: np.ndarray
    on_bound: np.ndarray
    statistic: float  # twice the fall from the maximum; NaN if the fit failed


class Ratios:
    """Likelihood ratios against values of some entries, for the observed data and for simulated ones."""

    def __init__(self, caller: str, loglik: Loglik, result: Fit, data: Any, paths: list[str], **given: Any) -> None:
        result = require_one(as_fit(result, caller), caller)
        refuse_robust(result, caller, "lhx.bootstrap")
        layout, self.result = result._labels.layout, jax.device_get(result)
        held = dataclasses.replace(layout, constraints=(*layout.constraints, *((path, Fixed()) for path in paths)))
        self.entries = layout.mask(paths, caller)
        self.free = refit(caller, loglik, result, data, layout=layout, stderr=False, **given).problem
        self.held = refit(caller, loglik, result, data, layout=held, stderr=False, **given).problem
        if self.free.transform.fixed[self.entries].any():
            raise ValueError(f"{caller} compares with a fit in which {', '.join(paths)} is free. Fit without fixed().")
        if not is_usable(self.result):
            result.check()
        self.theta = self.result._flat(self.result._params)
        # Counts give ties, and each of the two fits is good to about this.
        self.rounding = epsilon(self.theta) ** 0.5 * (1 + abs(float(self.result.objective)) / 1e4)

    def observed(self, values: Any) -> Held:
        """The fit to the observed data with the entries held at these values."""
        theta = start_for(self.held, self.theta, self.result._on_bound)
        theta[self.entries] = values
        fit = jax.device_get(run_fit(self.held.starting_at(theta)))
        statistic = max(2 * float(self.result.objective - fit.objective), 0) if is_usable(fit) else np.nan
        if is_usable(fit) and fit.objective > self.result.objective + _MOST_RISE:
            raise ValueError(
                "With those values held, the likelihood is higher than the fit's, so that is only a local maximum. "
                "Fit again with starts=10."
            )
        return Held(fit._flat(fit._params), fit._on_bound, statistic)

    def maxima(self, toys: Toys, truth: Held) -> tuple[np.ndarray, np.ndarray]:
        """For each data set simulated at `truth`: its maximum, or NaN; and its estimate of the first entry."""
        start, found = start_for(self.free, truth.theta, truth.on_bound), []
        for block in toys.blocks(truth.theta):
            fits = toys.fit(self.free, start, block)
            found.append([_objectives(fits), fits._flat(fits._params)[:, np.argmax(self.entries)]])
        return tuple(np.concatenate(found, axis=1))

    def held_maxima(self, toys: Toys, truth: Held, null: Held) -> np.ndarray:
        """For each data set simulated at `truth`: its maximum with the entries held as in `null`, or NaN."""
        start = np.where(self.entries, null.theta, start_for(self.held, null.theta, null.on_bound))
        return np.concatenate([_objectives(toys.fit(self.held, start, block)) for block in toys.blocks(truth.theta)])

    def simulated(self, toys: Toys, null: Held) -> np.ndarray:
        """The statistics of data that are simulated under the null; NaN where a fit failed."""
        return np.maximum(2 * (self.maxima(toys, null)[0] - self.held_maxima(toys, null, null)), 0)

    def share_beyond(self, statistics: np.ndarray, observed: float, with_failures: bool = True) -> float:
        """The share of the statistics that are at least as large as the observed one, which counts among them."""
        count = np.sum(statistics >= observed - self.rounding) + with_failures * np.isnan(statistics).sum()
        return (1 + count) / (1 + len(statistics))


def _objectives(fits: Fit) -> np.ndarray:
    """Each fit's maximum, or NaN if it failed."""
    return np.where(is_usable(fits), fits.objective, np.nan).astype(float)


def failure_note(n_failed: int, n: int) -> list[str]:
    """A list with the note on failed fits, or an empty one if none failed."""
    note = f"The fits of {n_failed:,} of {n:,} simulated sets failed. They count in favour of the value that is tested."
    return [note] * bool(n_failed)


@node
class BootstrapTest(Printed):
    """A likelihood ratio, and how often simulated data give one as large."""

    statistic: Array
    pvalue: Array
    stderr: Array
    """The Monte Carlo error of the p-value."""
    simulated: Array
    """The statistic of each simulated set; NaN where a fit failed."""
    _null: str = static()

    @property
    def n_failed(self) -> int:
        """How many simulated sets gave no statistic."""
        return int(np.isnan(self.simulated).sum())

    @property
    def _columns(self) -> dict[str, Any]:
        figures = {name: getattr(self, name) for name in ("statistic", "pvalue", "stderr")}
        return figures | {"n": len(self.simulated), "failed": self.n_failed}

    def to_frame(self) -> "pandas.DataFrame":
        """One row: `statistic, pvalue, stderr, n, failed`."""
        return batch_table(self._columns, None)

    def summary(self) -> Table:
        """The figures: text when printed, a table in a notebook."""
        notes = ["stderr is the p-value's Monte Carlo error.", *failure_note(self.n_failed, len(self.simulated))]
        return batch_summary(f"Likelihood-ratio test of {self._null}, by simulation", self._columns, None, notes)

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """The share of the simulated statistics beyond each value, and the observed one."""
        return simulation_plots.tail(
            np.asarray(self.simulated), float(self.statistic), float(self.pvalue), self._null, ax
        )


def bootstrap_test(
    loglik: Loglik,
    result: Fit,
    data: Any,
    null: Mapping[str, Any],
    key: Array,
    *,
    simulate: Simulate | bool,
    n: int = 2000,
    weights: Any = None,
    penalty: Any = None,
    progress: bool | str = "auto",
) -> BootstrapTest:
    """A likelihood-ratio test whose p-value comes from data sets simulated at the null's own fit.

    The statistic is q = 2·(max ℓ − max ℓ given the null), and the p-value is (1 + the number of sets whose q is as
    large)/(1 + n). Unlike χ², it holds on a bound and in a small sample.

    Args:
        loglik: The log-likelihood or model that was fitted.
        result: Its fit, which must be a single one.
        data: The data that were fitted.
        null: Paths such as `"s"` or `"coef[2]"`, each with its value, which may lie on a bound.
        key: A JAX random key, or a seed.
        simulate: `simulate(params, key)` returns one data set, in JAX. True takes a built-in model's own sampler.
        n: How many data sets to simulate.
        weights: The fit's weights, if it had any. They must be 0 or 1.
        penalty: The fit's penalty, if that was a function.
        progress: As for `fit_batch`.

    >>> model, x = lhx.Bernoulli(), [1, 1, 1, 1, 1, 1, 1, 1, 1, 0]
    >>> test = lhx.bootstrap_test(model, lhx.fit(model, None, x), x, {"prob": 0.5}, jax.random.key(0), simulate=True)
    >>> print(f"{test.statistic:.3f}", abs(test.pvalue - 22 / 1024) < 3 * test.stderr)
    7.361 True
    """
    if not isinstance(null, Mapping) or not null:
        raise ValueError(f'null must map names to the values to test, as in {{"s": 0.0}}; got {null!r}.')
    ratios = Ratios("bootstrap_test", loglik, result, data, list(null), weights=weights, penalty=penalty)
    layout, theta, (low, high) = ratios.result._labels.layout, ratios.theta.copy(), ratios.free.transform.limits
    for path, value in null.items():
        for positions in layout.select(path, "null"):
            theta[positions] = value
    for entry in np.flatnonzero(ratios.entries & ~((theta >= low) & (theta <= high)))[:1]:
        raise ValueError(
            f"null holds {layout.names[entry]} at {theta[entry]:g}, but its range is {low[entry]:g} to {high[entry]:g}."
        )
    held, n = ratios.observed(theta[ratios.entries]), whole_number("n", n, 1)
    described = ", ".join(f"{path} = {np.asarray(value).tolist()}" for path, value in null.items())
    if np.isnan(held.statistic):
        raise ValueError(f"The fit with {described} failed. The data may be impossible there; test another value.")
    toys = Toys(ratios.free, simulate, key, n, 2)
    with toys.counting(2 * n, progress):
        statistics = ratios.simulated(toys, held)
    for note in failure_note(int(np.isnan(statistics).sum()), n):
        warn(note, FitWarning)
    pvalue = ratios.share_beyond(statistics, held.statistic)
    figures = {
        "statistic": held.statistic,
        "pvalue": pvalue,
        "stderr": np.sqrt(pvalue * (1 - pvalue) / n),
        "simulated": statistics,
    }
    arrays = jax.device_put({name: np.asarray(figure, theta.dtype) for name, figure in figures.items()})
    return BootstrapTest(**arrays, _null=described)
