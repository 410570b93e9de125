"""Confidence limits by inverting simulated tests: Feldman and Cousins' unified interval, and CLs."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import scipy
from jax import Array

from likelihax.engine.protocol import Loglik
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.intervals import normal_quantile
from likelihax.engine.status import FitWarning
from likelihax.inference.ratios import Held, Ratios, failure_note
from likelihax.inference.refit import as_fit
from likelihax.inference.springs import single_entry
from likelihax.inference.toys import Simulate, Toys
from likelihax.support.display import simulation_plots
from likelihax.support.display.group_labels import batch_summary, batch_table
from likelihax.support.display.tables import Printed, Table
from likelihax.support.inputs.settings import one_of, whole_number
from likelihax.support.trees import node, static
from likelihax.support.warning import warn

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

_TITLES = {"unified": "unified (Feldman–Cousins) interval", "cls": "upper limit by CLs"}
# The first values that are tested, as shares of the way to the limit that χ² would give.
_FIRST_SHARES = (0.6, 0.8, 1.0, 1.2, 1.4)
_BISECTIONS, _MOST_DOUBLINGS = 3, 40
_FEWEST_IN_THE_TAIL = 5  # simulated sets that are expected beyond the level
_USUAL_FITS = 30  # of each simulated set, in a scan


class _Tested(NamedTuple):
    """The simulated test of one value: its p-value, the Monte Carlo error of that, and how many fits failed."""

    pvalue: float
    stderr: float
    n_failed: int


@node
class NeymanInterval(Printed):
    """The values that a simulated test accepts. A limit that none reaches is the constraint's bound, or infinite."""

    low: Array
    high: Array
    low_stderr: Array
    high_stderr: Array
    """The limits' Monte Carlo errors."""
    estimate: Array
    values: Array
    """The values that were tested."""
    pvalues: Array
    """The p-value of each, or its CLs."""
    n_failed: int = static()
    name: str = static()
    level: float = static()
    kind: str = static()
    _n: int = static()

    @property
    def _columns(self) -> dict[str, Any]:
        names = "name", "estimate", "low", "high", "low_stderr", "high_stderr"
        return {name: getattr(self, name) for name in names} | {"failed": self.n_failed}

    def to_frame(self) -> "pandas.DataFrame":
        """One row: `name, estimate, low, high, low_stderr, high_stderr, failed`."""
        return batch_table(self._columns, None)

    def summary(self) -> Table:
        """The limits and their Monte Carlo errors: text when printed, a table in a notebook."""
        notes = [f"The errors are the limits' Monte Carlo ones, from {self._n:,} simulated sets at each value."]
        notes += failure_note(self.n_failed, self._n * len(self.values))
        return batch_summary(f"{100 * self.level:g}% {_TITLES[self.kind]}", self._columns, None, notes)

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """The p-value of each tested value, and the limits at which it falls to 1 − level."""
        scan, limits = np.array([self.values, self.pvalues]), np.array([self.low, self.high])
        # Neither test can reject the value from which it starts.
        start = self.low if self.kind == "cls" else self.estimate
        values, pvalues = np.insert(scan, np.searchsorted(scan[0], start), [float(start), 1], axis=1)
        return simulation_plots.scan(values, pvalues, limits, self.level, self.name, self.kind == "cls", ax)


def _unified(ratios: Ratios, toys: Toys, null: Held) -> _Tested:
    """Feldman and Cousins' test: the share of the simulated likelihood ratios that are as large as the observed."""
    statistics = ratios.simulated(toys, null)
    pvalue = ratios.share_beyond(statistics, null.statistic)
    return _Tested(pvalue, np.sqrt(pvalue * (1 - pvalue) / toys.n), int(np.isnan(statistics).sum()))


class _Cls:
    """P(q ≥ observed | value)/P(q ≥ observed | background), where q is 0 if the estimate is above the value."""

    def __init__(self, ratios: Ratios, toys: Toys, background: Held) -> None:
        self.ratios, self.toys, self.background = ratios, toys, background
        self.of_background = ratios.maxima(toys, background)

    def __call__(self, null: Held) -> _Tested:
        ratios, toys, (value,) = self.ratios, self.toys, null.theta[self.ratios.entries]

        def one_sided(truth: Held, maxima: np.ndarray, estimates: np.ndarray) -> np.ndarray:
            return np.maximum(2 * (maxima - ratios.held_maxima(toys, truth, null)), 0) * ~(estimates > value)

        statistics = one_sided(null, *ratios.maxima(toys, null)), one_sided(self.background, *self.of_background)
        signal, background = map(ratios.share_beyond, statistics, [null.statistic] * 2, (True, False))
        variance = ((1 - signal) / signal + (1 - background) / background) / toys.n
        return _Tested(
            min(signal / background, 1), signal / background * variance**0.5, int(np.isnan(statistics).sum())
        )


class _Scan:
    """The tests on one side of the estimate, by their distance from it."""

    def __init__(self, ratios: Ratios, test: Callable[[Held], _Tested], side: int) -> None:
        (entry,) = np.flatnonzero(ratios.entries)
        self.ratios, self.test, self.side, self.estimate = ratios, test, side, float(ratios.theta[entry])
        self.bound = float(ratios.free.transform.limits[side > 0][entry])
        self.room = abs(self.bound - self.estimate)
        self.error = float(ratios.result._flat(ratios.result._stderr)[entry])
        self.tested: dict[float, _Tested] = {}
        self.held = functools.cache(lambda distance: ratios.observed(self.value(distance)))

    def value(self, distance: float) -> float:
        return self.bound if distance >= self.room else self.estimate + self.side * distance

    def pvalue(self, distance: float) -> float:
        """The p-value at this distance, kept in `tested`. If the observed fit fails it is 0 at the bound, else NaN."""
        if (distance := min(distance, self.room)) not in self.tested:
            null, impossible = self.held(distance), _Tested(0.0 if distance == self.room else np.nan, 0, 0)
            self.tested[distance] = impossible if np.isnan(null.statistic) else self.test(null)
        return self.tested[distance].pvalue

    def asymptotic_distance(self, z: float) -> float:
        """Roughly where the observed statistic reaches z², which is the limit that χ² would give."""
        distance = z * self.error if self.error > 0 else max(abs(self.estimate) / 2, 1)
        for _ in range(_MOST_DOUBLINGS):
            distance = min(distance, self.room)
            root = np.nan_to_num(self.held(distance).statistic, nan=np.inf) ** 0.5
            if abs(root - z) < z / 10 or (root < z and distance == self.room):
                break
            distance *= np.clip(z / max(root, 1e-9), 1 / 4, 4) ** 0.8
        return distance

    def limit(self, level: float) -> tuple[float, float]:
        """The farthest value that is accepted, and its Monte Carlo error."""
        if not self.room:
            return self.bound, 0.0
        asymptotic = self.asymptotic_distance(normal_quantile(level))
        alpha, step = 1 - level, asymptotic / 5
        for share in _FIRST_SHARES:
            self.pvalue(share * asymptotic)
        # Step outwards until a value is rejected, and then bisect.
        for _ in range(_MOST_DOUBLINGS // 3):
            farthest = max(self.tested)
            if not self.pvalue(farthest) > alpha or farthest == self.room:
                break
            step = 2 * step
            self.pvalue(farthest + step)
        if self.pvalue(max(self.tested)) > alpha:
            return self.bound, 0.0
        near, far = self._bracket(alpha)
        while far - near > asymptotic / 5 / 2**_BISECTIONS * 1.01:
            self.pvalue((near + far) / 2)
            near, far = self._bracket(alpha)
        accepted = self.pvalue(near) if near else 1
        distance = near + (far - near) * (accepted - alpha) / (accepted - self.pvalue(far))
        return self.estimate + self.side * distance, self._error_at(distance, asymptotic, alpha, far)

    def _bracket(self, alpha: float) -> tuple[float, float]:
        """The farthest distance that is accepted, and the next one that was tested."""
        near = max((distance for distance, found in self.tested.items() if found.pvalue > alpha), default=0.0)
        return near, min(distance for distance in self.tested if distance > near)

    def _error_at(self, distance: float, asymptotic: float, alpha: float, far: float) -> float:
        """A limit's Monte Carlo error: the p-value's over its slope, from the tests nearby as normal scores."""
        points = np.array(
            [(0, 0.5), *((at, found.pvalue / 2) for at, found in self.tested.items() if found.pvalue > 0)]
        )
        if len(points) < 2 or not self.pvalue(far) > 0:
            return np.nan
        weights = np.exp(-np.minimum(((points[:, 0] - distance) / (asymptotic / 3)) ** 2, 20) / 2)
        slope = np.polyfit(points[:, 0], scipy.special.ndtri(points[:, 1]), 1, w=weights)[0]
        error = self.tested[far].stderr * (alpha / self.pvalue(far)) ** 0.5
        return error / abs(2 * scipy.stats.norm.pdf(scipy.special.ndtri(alpha / 2)) * slope)


def neyman_interval(
    loglik: Loglik,
    result: Fit,
    data: Any,
    name: str,
    key: Array,
    *,
    simulate: Simulate | bool,
    level: float = 0.9,
    kind: str = "unified",
    n: int = 2000,
    weights: Any = None,
    penalty: Any = None,
    progress: bool | str = "auto",
) -> NeymanInterval:
    """A confidence interval by simulation: the values of one entry that `bootstrap_test` accepts at 1 − level.

    That is Feldman and Cousins' interval, which covers near a bound and for small counts. The other parameters are at
    their profiled values, and every value that is tested takes the same random numbers.

    Args:
        loglik: The log-likelihood or model that was fitted.
        result: Its fit, which must be a single one.
        data: The data that were fitted.
        name: The entry, such as `"s"` or `"coef[2]"`.
        key: A JAX random key, or a seed.
        simulate: `simulate(params, key)` returns one data set, in JAX. True takes a built-in model's own sampler.
        level: The confidence level.
        kind: "unified"; or "cls", the upper limit at which the one-sided p-value, over that of the background alone,
            falls to 1 − level. The background is the entry's lower bound.
        n: How many sets are simulated at each value.
        weights: The fit's weights, if it had any. They must be 0 or 1.
        penalty: The fit's penalty, if that was a function.
        progress: As for `fit_batch`.

    >>> def normal(mean, x):
    ...     return -((x - mean) ** 2) / 2
    >>> result, simulate = lhx.fit(normal, 1.0, -1.0, constraints=lhx.positive()), lambda p, k: p + jax.random.normal(k)
    >>> interval = lhx.neyman_interval(normal, result, -1.0, "params", jax.random.key(0), simulate=simulate)
    >>> print(interval.low, abs(interval.high - 0.81) < 3 * interval.high_stderr)
    0.0 True
    """
    layout, kind = as_fit(result, "neyman_interval")._labels.layout, one_of("kind", kind, _TITLES)
    entry, n = single_entry(layout, name, "neyman_interval"), whole_number("n", n, 1)
    if normal_quantile(level) and (n + 1) * (1 - level) < _FEWEST_IN_THE_TAIL:
        raise ValueError(
            f"{n:,} simulated sets are too few for a level of {level:g}. Raise n to {20 / (1 - level):,.0f}."
        )
    ratios = Ratios("neyman_interval", loglik, result, data, [layout.names[entry]], weights=weights, penalty=penalty)
    toys, floor = Toys(ratios.free, simulate, key, n, _USUAL_FITS), float(ratios.free.transform.limits[0][entry])
    with toys.counting(None, progress):
        if kind == "unified":
            scans = [_Scan(ratios, functools.partial(_unified, ratios, toys), side) for side in (-1, 1)]
        else:
            scans = [_Scan(ratios, _Cls(ratios, toys, _background(ratios, floor, layout.names[entry])), 1)]
        limits = [scan.limit(level) for scan in scans]
    (low, low_stderr), (high, high_stderr) = limits if kind == "unified" else [(floor, 0.0), *limits]
    tested = sorted((scan.value(at), *found) for scan in scans for at, found in scan.tested.items())
    values, pvalues, _, failed = np.reshape(tested, (-1, 4)).T
    for note in failure_note(int(failed.sum()), n * len(values)):
        warn(note, FitWarning)
    if np.isnan([low, high]).any():
        warn(f"A limit of {name} is NaN, since the fit to the observed data failed with it held there.", FitWarning)
    figures = {"low": low, "high": high, "low_stderr": low_stderr, "high_stderr": high_stderr}
    figures |= {"estimate": ratios.theta[entry], "values": values, "pvalues": pvalues}
    arrays = jax.device_put({field: np.asarray(figure, ratios.theta.dtype) for field, figure in figures.items()})
    return NeymanInterval(**arrays, n_failed=int(failed.sum()), name=layout.names[entry], level=level, kind=kind, _n=n)


def _background(ratios: Ratios, floor: float, name: str) -> Held:
    """The fit to the observed data with the entry at its lower bound, which CLs takes as the background alone."""
    if np.isinf(floor):
        raise ValueError(f"CLs takes the lower bound of {name} as the background. Fit with lhx.positive() on it.")
    if np.isnan((background := ratios.observed(floor)).statistic):
        raise ValueError(f'CLs needs a fit with {name} at its bound of {floor:g}, and that failed. Use kind="unified".')
    return background
