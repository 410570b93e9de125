"""The degrees of freedom of Student's t for any function of a fit's parameters, from its gradient g."""

from typing import Any, NamedTuple

import numpy as np

from likelihax.support.execution.control import xp


class Freedom(NamedTuple):
    """What the degrees of freedom are computed from, with the batch axis first. Its fields are in saved files."""

    df: Any  # (p,): of each entry, or infinite. A function has the least of those that it depends on.
    # (p,): by how much each entry's variance exceeds the likelihood's own; None unless the errors are the adjusted ones
    inflation: Any = None
    # (1 + m, p, p): a covariance C, and then its changes Dⱼ as each of m independent parts of the estimated variances
    # moves by its standard error. Satterthwaite's df are 2(g'Cg)²/Σ(g'Dⱼg)².
    satterthwaite: Any = None
    # (clusters, 2, k, p): Aᵢ and Bᵢ, which give the covariance of the clusters' adjusted scores along g as
    # Sᵢⱼ = δᵢⱼ|Aᵢg|² − (Bᵢg)'(Bⱼg). Bell and McCaffrey's df are tr(S)²/tr(S²).
    clusters: Any = None

    @property
    def is_plain(self) -> bool:
        """Whether `df` alone decides a function's degrees of freedom."""
        return self.satterthwaite is None and self.clusters is None

    def of(self, gradients: Any) -> Any:
        """(..., m): the degrees of freedom of m functions, from their gradients (..., m, p)."""
        least = xp.min(xp.where(gradients != 0, self.df[..., None, :], np.inf), axis=-1, initial=np.inf)
        if self.satterthwaite is not None:
            forms = xp.sum((gradients[..., None, :, :] @ self.satterthwaite) * gradients[..., None, :, :], axis=-1)
            variance = forms[..., 0, :]
            df = 2 / xp.sum((forms[..., 1:, :] / variance[..., None, :]) ** 2, axis=-2)
        elif self.clusters is not None:
            *batch, n_clusters, _, width, size = self.clusters.shape
            parts = gradients @ self.clusters.reshape(*batch, -1, size).mT
            a, b = xp.moveaxis(parts.reshape(*parts.shape[:-1], n_clusters, 2, width), -2, 0)  # Aᵢg and Bᵢg
            a_squares, b_squares = xp.sum(a**2, axis=-1), xp.sum(b**2, axis=-1)
            variance, overlaps = xp.sum(a_squares - b_squares, axis=-1), b.mT @ b
            from_diagonal = xp.sum(a_squares * (a_squares - 2 * b_squares), axis=-1)
            df = variance**2 / (from_diagonal + xp.sum(overlaps**2, axis=(-2, -1)))
        else:
            return least
        return xp.where(variance > 0, df, least)

    def of_entries(self) -> Any:
        """(..., p): the degrees of freedom of each parameter."""
        return self.df if self.is_plain else self.of(xp.eye(self.df.shape[-1], dtype=self.df.dtype))

    def of_test(self, axes: Any, counts: Any) -> Any:
        """The denominator's degrees of freedom in an F test of uncorrelated functions, whose gradients are `axes`.

        Only those in the mask `counts` are tested. As in Fai and Cornelius's rule, F gets the mean of the sum of their
        squared t statistics.
        """
        dfs = self.of(axes)
        least, count = xp.min(xp.where(counts, dfs, np.inf), axis=-1), xp.sum(counts, axis=-1)
        excess = xp.sum(xp.where(counts, 2 / (dfs - 2), 0), axis=-1)
        is_shared = xp.all(~counts | (dfs == least[..., None]), axis=-1)
        return xp.where(is_shared | (least <= 2), least, 2 + 2 * count / excess).astype(dfs.dtype)
