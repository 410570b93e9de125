"""The range of k standard normals over an independent estimate of their deviation: Tukey's distribution.

SciPy's takes milliseconds for each value and has no digits in the far tail, and a batch asks for thousands.
"""

import numpy as np
import scipy

_AT_ONCE = 256  # values of q that are integrated together
_STIRLING_FROM = 1e3  # the df/2 beyond which the terms of the density's constant would cancel
_SECANT_STEPS = 7


def _range_exceeds(q: np.ndarray, k: int) -> np.ndarray:
    """P(range > q) with a known deviation: k ∫ φ(z)·(Φ(z)ᵏ⁻¹ − (Φ(z) − Φ(z − q))ᵏ⁻¹) dz, by the trapezoid rule."""
    step = 0.25
    z = q[..., None] / 2 + np.arange(-7, 8, step)
    below = scipy.special.ndtr(z)
    share = -np.expm1((k - 1) * np.log1p(-np.minimum(scipy.special.ndtr(z - q[..., None]) / below, 1)))
    return k * step / np.sqrt(2 * np.pi) * np.sum(np.exp(-(z**2) / 2) * below ** (k - 1) * share, axis=-1)


def tail(q: np.ndarray, k: int, df: np.ndarray) -> np.ndarray:
    """P(Q > q), to about six digits. `df` is like `q`, and may be infinite."""
    shape, q, df = np.shape(q), np.ravel(q), np.minimum(np.ravel(df), 1e8)
    nodes, tails = np.linspace(-3.4, 2.2, 48), np.empty(len(q))
    with np.errstate(all="ignore"):
        for block in (slice(start, start + _AT_ONCE) for start in range(0, len(q), _AT_ONCE)):
            # Over t, the log of the estimated deviation, around the peak of the integrand.
            half_df, width = df[block, None] / 2, 1.5 / np.sqrt(2 * df[block, None])
            t = width * np.sinh(nodes) - np.log1p(q[block, None] ** 2 / (4 * half_df)) / 2
            constant = np.where(
                half_df > _STIRLING_FROM,
                np.log(half_df / (2 * np.pi)) / 2 - 1 / (12 * half_df),
                half_df * np.log(half_df) - half_df - scipy.special.gammaln(half_df),
            )
            weights = (
                2
                * np.exp(constant + half_df * (2 * t - np.expm1(2 * t)))
                * width
                * np.cosh(nodes)
                * (nodes[1] - nodes[0])
            )
            tails[block] = np.sum(weights * _range_exceeds(q[block, None] * np.exp(t), k), axis=1)
    return np.minimum(tails, 1).reshape(shape)


def quantile(level: float, k: int, df: np.ndarray) -> np.ndarray:
    """The q with P(Q ≤ q) = level. The degrees of freedom are rounded to three digits, so that few are distinct."""
    distinct, places = np.unique([float(f"{value:.3g}") for value in np.ravel(df)], return_inverse=True)
    # Secants from the cutoffs of one comparison and of Bonferroni's rule. Between them the tail's log is nearly linear.
    ends = [np.log(-np.sqrt(2) * scipy.special.stdtrit(distinct, (1 - level) / count)) for count in (2, k * (k - 1))]
    misses = [np.log(tail(np.exp(end), k, distinct) / (1 - level)) for end in ends]
    for _ in range(_SECANT_STEPS):
        with np.errstate(all="ignore"):
            step = np.nan_to_num(misses[1] * (ends[1] - ends[0]) / (misses[1] - misses[0]), posinf=0, neginf=0)
        ends = [ends[1], ends[1] - step]
        misses = [misses[1], np.log(tail(np.exp(ends[1]), k, distinct) / (1 - level))]
    return np.exp(ends[1])[places].reshape(np.shape(df))
