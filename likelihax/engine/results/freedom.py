"""The degrees of freedom of Student's t for any function of a fit's parameters, from its gradient g."""

from typing import Any, NamedTuple

import numpy as np

from likelihax.support.execution.control import xp


class Freedom(NamedTuple):
    """Each array has the fit's batch axis first. Its fields are part of the saved format."""

    df: Any  # (p,): of each entry, or infinite. A function has the least of those that it depends on.
    # (p,): by how much each entry's variance exceeds the likelihood's own; None unless the errors are the adjusted ones
    inflation: Any = None
    # (1 + m, p, p): a covariance C, and then its changes Dⱼ as each of m independent parts of the estimated variances
    # moves by its standard error. Satterthwaite's df are 2(g'Cg)²/Σ(g'Dⱼg)².
    satterthwaite: Any = None
    # (clusters, 2, k, p): Aᵢ and Bᵢ, which give the covariance of the clusters' adjusted scores along g as
    # Sᵢⱼ = δᵢⱼ|Aᵢg|² − (Bᵢg)'(Bⱼg). Bell and McCaffrey's df are tr(S)²/tr(S²).
    clusters: Any = None

    def of(self, gradients: Any) -> Any:
        """(..., m), for the gradients (..., m, p)."""
        plain = xp.min(xp.where(gradients != 0, self.df[..., None, :], np.inf), axis=-1, initial=np.inf)
        if self.satterthwaite is not None:
            forms = xp.sum((gradients[..., None, :, :] @ self.satterthwaite) * gradients[..., None, :, :], axis=-1)
            variance = forms[..., 0, :]
            found = 2 / xp.sum((forms[..., 1:, :] / variance[..., None, :]) ** 2, axis=-2)
        elif self.clusters is not None:
            *batch, count, _, width, size = self.clusters.shape
            parts = gradients @ self.clusters.reshape(*batch, -1, size).mT
            own, common = xp.moveaxis(parts.reshape(*parts.shape[:-1], count, 2, width), -2, 0)
            alone, shared = xp.sum(own**2, axis=-1), xp.sum(common**2, axis=-1)
            variance, overlaps = xp.sum(alone - shared, axis=-1), common.mT @ common
            found = variance**2 / (xp.sum(alone * (alone - 2 * shared), axis=-1) + xp.sum(overlaps**2, axis=(-2, -1)))
        else:
            return plain
        return xp.where(variance > 0, found, plain)

    def of_entries(self) -> Any:
        """(..., p)"""
        is_plain = self.satterthwaite is None and self.clusters is None
        return self.df if is_plain else self.of(xp.eye(self.df.shape[-1], dtype=self.df.dtype))

    def of_test(self, axes: Any, counts: Any) -> Any:
        """Of F, for the uncorrelated functions with the gradients `axes`, of which a mask `counts`.

        As in Fai and Cornelius's rule, it gives F the mean of the sum of their squared t.
        """
        each = self.of(axes)
        least, count = xp.min(xp.where(counts, each, np.inf), axis=-1), xp.sum(counts, axis=-1)
        excess = xp.sum(xp.where(counts, 2 / (each - 2), 0), axis=-1)
        is_shared = xp.all(~counts | (each == least[..., None]), axis=-1)
        return xp.where(is_shared | (least <= 2), least, 2 + 2 * count / excess).astype(each.dtype)
