"""A fit's estimates in float64 NumPy, and the standard errors of functions of them by the delta method."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy

from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.results import report
from likelihax.engine.results.freedom import Freedom
from likelihax.engine.results.intervals import critical_value, two_sided
from likelihax.engine.setup.limits import MOST_FOR_NEWTON
from likelihax.engine.status import FitWarning, Status
from likelihax.frames.after.covariances import covariance_of
from likelihax.frames.record import FitRecord
from likelihax.inference.covariance import has_aliases, is_arbitrary
from likelihax.support.inputs.arrays import rows_of
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.warning import warn

_NUMBERS_AT_ONCE = 2**20

Inputs = tuple[Any, ...]  # X, and the offset if there is one
Linearised = tuple[np.ndarray, np.ndarray]  # values (n, K), and their gradients (n, K, p)


class Uncertainty(NamedTuple):
    """The standard errors and degrees of freedom of some functions of a fit."""

    stderr: np.ndarray
    df: np.ndarray  # of Student's t; infinite for the normal

    def cutoffs(self, level: float) -> np.ndarray:
        """How many errors the limits lie from the estimate."""
        return critical_value(level, self.df)

    def margins(self, level: float) -> np.ndarray:
        """The half-widths of the confidence intervals."""
        return self.cutoffs(level) * self.stderr

    def pvalues(self, estimate: np.ndarray) -> np.ndarray:
        """The two-sided p-values against 0."""
        return two_sided(estimate / self.stderr, self.df)


def limits_through(link: Any, eta: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """The low and the high limits of link⁻¹(η), on a first axis."""
    estimate, ends = link.value(eta), np.array([link.value(eta - margins), link.value(eta + margins)])
    # An inverse link's η may pass through 0, where the value is infinite.
    return np.sort(np.where((link.slope(eta) < 0) & (ends * estimate < 0), np.sign(estimate) * np.inf, ends), axis=0)


class Estimates(NamedTuple):
    """A fit's estimates and covariance. Each array has an axis for the groups, even without `by=`."""

    theta: np.ndarray  # (groups, p)
    cov: np.ndarray  # (groups, p, p)
    unknown: np.ndarray  # (groups, p): the entries that have no standard error
    null_space: np.ndarray | None  # (groups, p, k): the null space, along whose columns the estimate is arbitrary
    on_bound: np.ndarray  # (groups, p)
    n_obs: np.ndarray
    freedom: Freedom | None
    eps: float  # the machine epsilon of the fit

    @classmethod
    def of(cls, fitted: FitRecord, caller: str, with_errors: bool, warns: bool) -> "Estimates":
        """Those of a formula's fit. Without `with_errors` it needs no covariance. `warns` is for a fit that failed."""
        result: Any = report.as_members(fitted.result)
        if warns and not fitted.result.status.ndim and not (result.converged | has_aliases(result)).all():
            warn(report.failure(fitted.result), FitWarning)
        theta, flagged = result._flat(result._params).astype(float), result._flat(result._flagged)
        count, size = theta.shape
        covariance: Any = np.broadcast_to(0.0, (count, size, size)), np.ones(theta.shape, bool), None
        if with_errors or (result.cov is not None and has_aliases(result).any()):
            covariance = (
                None if part is None else np.array(part).reshape(count, *np.shape(part)[fitted.result.status.ndim :])
                for part in covariance_of(fitted, caller)
            )
        cov, unknown, null_space = covariance
        lacks_rank = result._rank < transform_of(result._labels.layout).size
        # Where the flat axes are not known, whatever depends on a flagged entry may be arbitrary.
        lacks_axes = (result.status == Status.SINGULAR) | (result._at_supremum & lacks_rank)
        lacks_axes &= True if null_space is None else ~null_space.any(axis=(1, 2))
        if lacks_axes.any():
            suspect = flagged & ~result._on_bound & lacks_axes[:, None]
            unit_axes = suspect[:, :, None] & (np.arange(size)[:, None] == np.flatnonzero(suspect.any(axis=0)))
            null_space = np.concatenate([unit_axes * 1.0, *([] if null_space is None else [null_space])], axis=-1)
        on_bound, n_obs = result._on_bound, result.n_obs.astype(float)
        return cls(
            theta, np.asarray(cov, float), unknown, null_space, on_bound, n_obs, result._freedom, epsilon(result.loglik)
        )

    def df(self, gradient: np.ndarray, members: np.ndarray) -> np.ndarray:
        """(n, K): the degrees of freedom of functions of each row's fit, from their gradients; infinite for z."""
        if self.freedom is None:
            return np.full(gradient.shape[:-1], np.inf)
        size = sum(part[0].size for part in self.freedom if part is not None)
        step, df = max(1, 4 * _NUMBERS_AT_ONCE // (size * gradient.shape[1])), np.empty(gradient.shape[:-1])
        for block in (slice(start, start + step) for start in range(0, len(members), step)):
            slopes = np.nan_to_num(gradient[block])
            if len(self.theta) == 1:
                flat = slopes.reshape(-1, slopes.shape[-1])
                df[block] = rows_of(self.freedom, 0).of(flat).reshape(len(slopes), -1)
            else:
                df[block] = rows_of(self.freedom, members[block]).of(slopes)
        return df

    def uncertainty(self, gradient: np.ndarray, members: np.ndarray, added: Any = None) -> "Uncertainty":
        """The `Uncertainty` of functions with these gradients. `added` is any variance given the parameters."""
        stderr, df = self.errors(gradient, members), self.df(gradient, members)
        if added is None:
            return Uncertainty(stderr, df)
        # Satterthwaite's rule, as if what is added were known. It rests on all the rows, so n − 1 caps the result.
        total = stderr**2 + added
        most = np.where(np.isfinite(df), self.n_obs[members, None] - 1, np.inf)
        return Uncertainty(np.sqrt(total), np.fmin(df * (total / stderr**2) ** 2, np.maximum(most, df)))

    def errors(self, gradient: np.ndarray, members: np.ndarray) -> np.ndarray:
        """(n, K): the standard errors √(g'·cov·g), from the gradients g (n, K, p); NaN where the data give none."""
        variances = np.maximum(np.sum(times_by_member(gradient, self.cov, members) * gradient, axis=-1), 0)
        is_unknown = np.any(self.unknown[members, None] & (gradient != 0), axis=-1) if self.unknown.any() else False
        return np.where(is_unknown | self.is_arbitrary(gradient, members), np.nan, np.sqrt(variances))

    def is_arbitrary(self, gradient: np.ndarray, members: np.ndarray, sizes: np.ndarray | None = None) -> np.ndarray:
        """(n, K): whether each function moves along the null space, so that the data do not determine it.

        `sizes` are those of the terms that the gradients were added up from, which set the level of rounding.
        """
        if self.null_space is None:
            return np.zeros(gradient.shape[:-1], bool)
        sizes = times_by_member(np.abs(gradient) if sizes is None else sizes, np.abs(self.null_space), members)
        return is_arbitrary(times_by_member(gradient, self.null_space, members), sizes, self.eps)

    def blocks(self, n_rows: int, n_outputs: int, width: int | None = None) -> Iterator[slice]:
        """The slices of rows to work on at once, if each output takes `width` numbers: by default, a gradient."""
        size = max(1, _NUMBERS_AT_ONCE // (n_outputs * (width or self.theta.shape[1])))
        return (slice(start, start + size) for start in range(0, max(n_rows, 1), size))


def times_by_member(vectors: np.ndarray, matrices: np.ndarray, members: np.ndarray) -> Any:
    """Each row's vectors times its own fit's matrix, without a matrix for each row."""
    if len(matrices) == 1 and vectors.shape[-1] > MOST_FOR_NEWTON:  # Such vectors are mostly the zeros of dummies.
        flat = scipy.sparse.csr_array(vectors.reshape(-1, vectors.shape[-1]))
        return (flat @ matrices[0]).reshape(*vectors.shape[:-1], matrices.shape[-1])
    if len(matrices) == 1:
        return np.tensordot(vectors, matrices[0], 1)
    if len(matrices) == len(members):
        return vectors @ matrices[members]
    return sum(vectors[..., entry, None] * matrices[members, None, entry] for entry in range(vectors.shape[-1]))


def warn_of_arbitrary(are_arbitrary: np.ndarray, what: str, where: str) -> None:
    if are_arbitrary.any():
        warn(
            f"The data do not determine {np.sum(are_arbitrary):,} of the {what}, first {where}. They depend on a "
            "flagged estimate, as in a cell that no fitted row is in. Drop that term, or merge the levels.",
            FitWarning,
        )
