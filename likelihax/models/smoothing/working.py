"""The likelihood near a fit as a quadratic, on which strengths are cheap to choose.

Arrays have a first axis for the fits.
"""

from typing import NamedTuple

import numpy as np

# The logs of the strengths that are tried, over a curve's largest information. At the last it is a straight line.
_WEAKEST, _STRONGEST = -40.0, 18.0
_POINTS, _ZOOMS = 61, 4  # of each grid of those logs, and how many ever finer grids there are
_SWEEPS = 3  # through the curves, if there are several
_LEAST_GAIN = 1e-6  # A curve that gains less than this by bending is a straight line.


class Quadratic(NamedTuple):
    """The log-likelihood target·β − β'·information·β/2 of the coefficients β, with any dispersion held."""

    information: np.ndarray  # of the likelihood alone
    target: np.ndarray  # its gradient where the wiggles are 0
    roughness: np.ndarray  # (curves, coefficients): 0 outside each curve's wiggles
    eps: float  # of the fit

    def penalised(self, strengths: np.ndarray) -> np.ndarray:
        """H + S: the information plus the prior's precision at these strengths."""
        return self.information + (strengths @ self.roughness)[:, None] * np.eye(self.roughness.shape[1])

    def inverse_of(self, matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each matrix's generalised inverse and log-determinant, leaving out the null space of aliased columns."""
        diagonal = np.abs(np.diagonal(matrices, 0, -2, -1))
        scale = np.where(diagonal > 0, diagonal, 1) ** -0.5
        sizes, axes = np.linalg.eigh(matrices * scale[:, None] * scale[..., None])
        axes = axes * scale[..., None] * (is_kept := sizes > self.eps**0.75)[:, None]
        sizes = np.where(is_kept, sizes, 1)
        return axes / sizes[:, None] @ axes.mT, np.sum(np.log(sizes / scale**2), axis=1)

    def best(self, strengths: np.ndarray, prices: np.ndarray, must_bend: bool) -> tuple[np.ndarray, ...]:
        """The strengths that maximise the marginal likelihood, a curve at a time, each over its whole range.

        `prices` multiply each curve's log-determinant. With the strengths come whether each curve is then a straight
        line, and for each fit how many degrees of freedom have moved.
        """
        strengths, are_lines, moved = strengths.copy(), np.zeros(strengths.shape, bool), np.zeros(len(strengths))
        for curve in [*range(len(self.roughness))] * (_SWEEPS if len(self.roughness) > 1 else 1):
            sizes, signals = self._of_curve(curve, strengths)
            found, are_lines[:, curve] = _maximum(sizes, signals, prices[:, curve])
            if must_bend:  # by about two degrees of freedom
                second = sizes[:, -2:].min(axis=1)
                found = np.where(second > 0, np.minimum(found, second), found)
            before, after = (sizes / (sizes + strength[:, None]) for strength in (strengths[:, curve], found))
            moved += np.abs(after - before).sum(axis=1)
            strengths[:, curve] = found
        return strengths, are_lines, moved

    def _of_curve(self, curve: int, strengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One curve's information and target, with all else integrated out, along axes that make it diagonal.

        Those are its `sizes` and `signals`. The prior's precision along each axis is the curve's strength.
        """
        in_curve = self.roughness[curve] > 0
        across, scale = self.information[:, in_curve][..., ~in_curve], self.roughness[curve, in_curve] ** -0.5
        explained = across @ self.inverse_of(self.penalised(strengths)[:, ~in_curve][..., ~in_curve])[0]
        information = (self.information[:, in_curve][..., in_curve] - explained @ across.mT) * scale * scale[:, None]
        sizes, axes = np.linalg.eigh(information)
        target = self.target[:, in_curve] - np.vecdot(explained, self.target[:, None, ~in_curve])
        signals = np.vecdot(axes.mT, (target * scale)[:, None])
        is_seen = sizes > 1e-15 * np.abs(sizes[:, -1:])
        return sizes * is_seen, signals * is_seen


def _maximum(sizes: np.ndarray, signals: np.ndarray, prices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The λ that maximises Σ signal²/(size + λ) − price·log(1 + size/λ), and whether it is infinite: a line."""
    unit, fits = np.where(sizes[:, -1:] > 0, sizes[:, -1:], 1), np.arange(len(sizes))
    sizes, squares = (sizes / unit)[:, None], (signals**2 / unit)[:, None]
    low, high = np.full(len(fits), _WEAKEST), np.full(len(fits), _STRONGEST)
    for _ in range(_ZOOMS):
        logs = np.linspace(low, high, _POINTS, axis=1)
        tried = np.exp(logs)[..., None]
        gains = np.sum(squares / (sizes + tried) - prices[:, None, None] * np.log1p(sizes / tried), axis=2)
        best = np.argmax(gains, axis=1)
        low, high = (logs[fits, np.clip(best + side, 0, _POINTS - 1)] for side in (-1, 1))
    is_line = gains[fits, best] < _LEAST_GAIN
    return unit[:, 0] * np.exp(np.where(is_line, _STRONGEST, logs[fits, best])), is_line
