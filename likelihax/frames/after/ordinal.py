"""An ordinal fit's class probabilities and their gradients, written out.

P(y = k) = F(cₖ) − F(cₖ₋₁) at the cuts cₖ = thresholdₖ − x·coef − offset. Each class depends on two thresholds, so K
classes take K numbers a row, where a table of their gradients takes K².
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from likelihax.densities.cumulative import LOG_DENSITY_SLOPES
from likelihax.frames.after.classifier_surface import ClassifierSurface
from likelihax.frames.after.estimates import Inputs, Linearised, Uncertainty
from likelihax.support.numerics.links import LINKS

_NUMBERS_IN_A_CELL = 16


def _between_cuts(at_cuts: np.ndarray) -> np.ndarray:
    """For each class, a value at its upper cut less that at its lower. An end that is open counts as 0."""
    changes = np.empty((len(at_cuts), at_cuts.shape[1] + 1))
    changes[:, 0], changes[:, -1] = at_cuts[:, 0], -at_cuts[:, -1]
    np.subtract(at_cuts[:, 1:], at_cuts[:, :-1], out=changes[:, 1:-1])
    return changes


class OfClasses(NamedTuple):
    """A quantity of each row and class, with the factors of its gradient."""

    values: np.ndarray  # (n, K)
    of_cuts: np.ndarray  # (n, K − 1): the slope, in a threshold, of the class below it; the class above loses as much
    of_coef: list[tuple[np.ndarray, np.ndarray]]  # pairs (n, K) and (n, d), whose outer products add up to the slopes


@dataclasses.dataclass(frozen=True)
class OrdinalSurface(ClassifierSurface):
    """Its methods run on the host."""

    def mean(self, inputs: Inputs, members: np.ndarray) -> Linearised:
        return self._linearised_from(self.probabilities(inputs, members))

    def slope(self, inputs: Inputs, changes: Inputs, members: np.ndarray) -> Linearised:
        return self._linearised_from(self.slopes(inputs, changes, members))

    def probabilities(self, inputs: Inputs, members: np.ndarray) -> OfClasses:
        link, cuts = LINKS[self.model.link], self._cuts(inputs, members)
        below, above = np.zeros((2, len(cuts), cuts.shape[1] + 2))
        below[:, 1:-1], is_symmetric = link.value(cuts), self.model.link != "cloglog"
        above[:, 1:-1] = link.value(-cuts) if is_symmetric else np.exp(link.log_complement(cuts))
        below[:, -1] = above[:, 0] = 1
        # Each difference is taken in the tail that keeps its digits.
        values = np.where(below[:, 1:] < above[:, :-1], np.diff(below), -np.diff(above))
        densities = np.asarray(link.slope(cuts))
        return OfClasses(values, densities, [(-_between_cuts(densities), np.asarray(inputs[0], float))])

    def slopes(self, inputs: Inputs, changes: Inputs, members: np.ndarray) -> OfClasses:
        """The rates at which the probabilities change, as the inputs move at the rates `changes`."""
        cuts, speeds = self._cuts(inputs, members), self._eta(changes, members)[:, None]
        densities = np.asarray(LINKS[self.model.link].slope(cuts))
        of_cuts = -speeds * densities * LOG_DENSITY_SLOPES[self.model.link](cuts)
        per_speed, (x, dx) = -_between_cuts(densities), (np.asarray(given[0], float) for given in (inputs, changes))
        return OfClasses(per_speed * speeds, of_cuts, [(-_between_cuts(of_cuts), x), (per_speed, dx)])

    def summed(self, found: OfClasses, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sums over the rows, with these weights, of the values (K,) and of their gradients (K, p)."""
        of_coef = sum(slopes.T @ (shares[:, None] * x) for slopes, x in found.of_coef)
        return shares @ found.values, self._gradient(of_coef, shares @ found.of_cuts)

    @property
    def has_plain_errors(self) -> bool:
        """Whether it is one fit, whose parameters all have errors, on the same degrees of freedom."""
        estimates, freedom = self.estimates, self.estimates.freedom
        is_shared = freedom is None or (freedom.is_plain and not np.ptp(freedom.df))
        return len(estimates.theta) == 1 and estimates.null_space is None and not estimates.unknown.any() and is_shared

    @property
    def numbers_in_a_cell(self) -> int | None:
        """About how many numbers a row and class takes in all, if it needs no table of gradients."""
        return _NUMBERS_IN_A_CELL if self.has_plain_errors else None

    def uncertainty(self, found: OfClasses) -> Uncertainty:
        """That of `probabilities`, if it `has_plain_errors`: g'Cg, by its terms in x·coef and in the thresholds."""
        (coef, thresholds), cov, freedom = self._positions, self.estimates.cov[0], self.estimates.freedom
        ((of_eta, x),), densities = found.of_coef, found.of_cuts
        of_eta_alone = np.sum((x @ cov[np.ix_(coef, coef)]) * x, axis=1, keepdims=True)
        with_cuts = _between_cuts(densities * (x @ (2 * cov[np.ix_(coef, thresholds)])))
        variances, of_cut_alone = (
            of_eta * (of_eta * of_eta_alone + with_cuts),
            densities**2 * cov[thresholds, thresholds],
        )
        variances[:, 1:] += of_cut_alone
        variances[:, :-1] += of_cut_alone
        variances[:, 1:-1] -= densities[:, 1:] * densities[:, :-1] * (2 * cov[thresholds[1:], thresholds[:-1]])
        return Uncertainty(
            np.sqrt(np.maximum(variances, 0)), np.asarray(np.inf if freedom is None else freedom.df.min())
        )

    @functools.cached_property
    def _positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Those of the coefficients and of the thresholds, among the flat parameters."""
        (coef,), (thresholds,) = (self.layout.select(path, "") for path in ("coef", "thresholds"))
        return coef, thresholds

    def _of_rows(self, positions: np.ndarray, members: np.ndarray) -> np.ndarray:
        """These parameters of each row's fit; if there is one fit, a single row."""
        theta = self.estimates.theta[:, positions]
        return theta if len(theta) == 1 else theta[members]

    def _eta(self, inputs: Inputs, members: np.ndarray) -> np.ndarray:
        x, *offset = (np.asarray(part, float) for part in inputs)
        return np.sum(x * self._of_rows(self._positions[0], members), axis=1) + sum(offset)

    def _cuts(self, inputs: Inputs, members: np.ndarray) -> Any:
        return self._of_rows(self._positions[1], members) - self._eta(inputs, members)[:, None]

    def _gradient(self, of_coef: Any, of_cuts: np.ndarray) -> np.ndarray:
        """(..., K, p), from the slopes in the coefficients, (..., K, d), and in the cuts, (..., K − 1)."""
        (coef, thresholds), gradient = self._positions, np.zeros((*of_coef.shape[:-1], self.layout.size))
        below = np.arange(len(thresholds))
        gradient[..., coef] = of_coef
        gradient[..., below, thresholds], gradient[..., below + 1, thresholds] = of_cuts, -of_cuts
        return gradient

    def _linearised_from(self, found: OfClasses) -> Linearised:
        of_coef = sum(slopes[..., None] * x[:, None] for slopes, x in found.of_coef)
        return found.values, self._gradient(of_coef, found.of_cuts)
