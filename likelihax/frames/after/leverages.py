"""The leverages of a regression's clusters, and Bell and McCaffrey's CR2 correction for them.

In coordinates in which the information is I, cluster c holds P = T'T of it, where the rows of T are orthogonal. Their
squared lengths λ are its leverages. A leverage of 1 marks a function that rests on that cluster alone.
"""

from typing import Any, NamedTuple

import numpy as np

from likelihax.engine.results.freedom import Freedom
from likelihax.frames.after.estimates import times_by_member
from likelihax.frames.after.projection import Projection
from likelihax.frames.after.working import (
    CentredColumns,
    absorbed_factors,
    by_member,
    fixed_parameters,
    grams,
    whitening,
    without_absorbed,
    working_weights,
)
from likelihax.frames.record import FitRecord
from likelihax.linalg.crossed import rank

_WHOLE = 1 - 1e-8  # A leverage above this counts as 1.
# Up to here a fit keeps what gives any function its own degrees of freedom. With more clusters their overlaps change
# those by about 1%, and a function takes the least of its entries'.
_MOST_CLUSTERS_KEPT, _MOST_NUMBERS_KEPT = 100, 2**20


class Leverages(NamedTuple):
    """Every cluster's share of the information, for k coefficients among p flat parameters."""

    axes: np.ndarray  # (r, k): the rows of every cluster's T
    clusters: np.ndarray  # (r,): the cluster of each
    members: np.ndarray  # (clusters,): each cluster's fit, sorted
    moves: np.ndarray  # (fits, k, p): the flat parameters' derivatives in these coordinates
    readings: np.ndarray  # (fits, k, p): these coordinates' derivatives in the flat parameters

    @classmethod
    def of(cls, fitted: FitRecord, clusters: np.ndarray, only_large: bool, absorbs: bool = True) -> "Leverages":
        """The leverages for `clusters`, which numbers each row's cluster through all the fits.

        `only_large` skips the clusters that cannot have a leverage of 1. Unless it `absorbs`, the columns are taken as
        they are, and what absorbed factors explain of them is not removed.
        """
        kept, members = fitted._kept("This"), np.zeros(clusters.max() + 1, int)
        members[clusters] = kept.members
        if fitted._mixed is None:
            columns = CentredColumns.of(fitted, kept.rows.data, kept.members)
            weights = working_weights(fitted, fixed_parameters(fitted))
            rows = (without_absorbed(fitted, columns.x, weights) if absorbs else columns.x) * np.sqrt(weights)
        else:  # X'V⁻¹X = R'WR + U'U
            projection = Projection.of(fitted)
            columns, (modes, remainders), of_effects = (
                projection.columns,
                projection.fitted_columns,
                projection.owners * 0,
            )
            of_effects[projection.effects.index] = clusters
            rows, clusters = (
                np.hstack([remainders * np.sqrt(projection.weights), modes]),
                np.append(clusters, of_effects),
            )
        if not len(rows):
            return cls(np.zeros((0, 0)), clusters[:0], members, columns.moves, columns.readings)
        rows = np.nan_to_num(rows, posinf=0, neginf=0)
        roots = whitening(information := grams(rows, rows, members[clusters]))
        rows = times_by_member(rows.T[:, None], roots, members[clusters])[:, 0]
        wanted = np.bincount(clusters, np.sum(rows**2, axis=1)) > _WHOLE * only_large
        axes, owners = _principal_rows(rows[wanted[clusters]], clusters[wanted[clusters]])
        return cls(axes, owners, members, roots.mT @ columns.moves, roots.mT @ information @ columns.readings)

    @property
    def values(self) -> np.ndarray:
        """The leverage λ of each axis."""
        return np.sum(self.axes**2, axis=1)

    def _in_entries(self, rows: np.ndarray, clusters: np.ndarray) -> np.ndarray:
        """Vectors in these coordinates, each of one of `clusters`, as changes in the flat parameters."""
        if not len(rows):
            return np.zeros((0, self.moves.shape[2]))
        return times_by_member(rows[:, None], self.moves, self.members[clusters])[:, 0]

    def in_one_cluster(self) -> tuple[np.ndarray, np.ndarray]:
        """For each fit: how many axes rest on one cluster, and a mask of the entries that depend on one."""
        is_alone, parts = self.values > _WHOLE, np.zeros(self.moves.shape[::2])
        owners = self.members[self.clusters[is_alone]]
        np.add.at(parts, owners, self._in_entries(self.axes[is_alone], self.clusters[is_alone]) ** 2)
        return np.bincount(owners, minlength=len(parts)), parts > 1e-8 * np.sum(self.moves**2, axis=1)

    def _stretches(self) -> np.ndarray:
        """1/√(1 − λ), or 0 where λ is 1."""
        return np.where(self.values > _WHOLE, 0, (1 - self.values) ** -0.5)

    def _by_cluster(self, values: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(self.members), values.shape[1]))
        np.add.at(sums, self.clusters, values)
        return sums

    def corrected(self, effects: np.ndarray) -> np.ndarray:
        """Each cluster's effect on the flat parameters, (clusters, p), times (I − P)^−½ in these coordinates."""
        if not len(self.axes):
            return effects
        scores, stretches = times_by_member(effects[:, None], self.readings.mT, self.members)[:, 0], self._stretches()
        along = np.sum(self.axes * scores[self.clusters], axis=1) * stretches**2 / (1 + stretches)
        return effects + self._in_entries(self._by_cluster(self.axes * along[:, None]), np.arange(len(effects)))

    def freedom(self) -> Freedom:
        """Bell and McCaffrey's degrees of freedom.

        An entry that is no coefficient of the first predictor has one less than there are clusters.
        """
        (count, width, size), sizes = self.moves.shape, np.bincount(self.members)
        stretched, usual_df = (
            self._in_entries(self.axes, self.clusters) * self._stretches()[:, None],
            sizes[:, None] - 1.0,
        )
        variances, adding = self._by_cluster(stretched**2 * (1 - self.values[:, None])), by_member(self.members)
        df = np.where(
            self.moves.any(axis=1), np.fmin((adding @ variances) ** 2 / (adding @ variances**2), usual_df), usual_df
        )
        if not len(stretched) or sizes.max() > _MOST_CLUSTERS_KEPT or sizes.max() * width * size > _MOST_NUMBERS_KEPT:
            return Freedom(df)
        members = self.members[self.clusters]
        slots = self.clusters - (np.cumsum(sizes) - sizes)[members]
        parts = np.zeros((count, sizes.max(), 2, width, size))
        parts[members, slots, 0, np.arange(len(slots)) - np.searchsorted(self.clusters, self.clusters)] = stretched
        np.add.at(parts[:, :, 1], (members, slots), self.axes[..., None] * stretched[:, None])
        return Freedom(df, clusters=parts)


def _principal_rows(rows: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At most k orthogonal rows for each cluster, with the same cross-products as its own; and the cluster of each."""
    sizes, width = np.bincount(clusters), rows.shape[1]
    order, starts, found = np.argsort(clusters, kind="stable"), np.cumsum(sizes) - sizes, [(rows[:0], clusters[:0])]
    classes: Any = np.ceil(np.log2(sizes))  # Clusters of like sizes are filled up with zeros, and taken together.
    for chosen in (np.flatnonzero(classes == size) for size in np.unique(classes[sizes > 0])):
        steps = np.arange(sizes[chosen].max())
        places = starts[chosen, None] + np.minimum(steps, sizes[chosen, None] - 1)
        blocks = rows[order[places]] * (steps < sizes[chosen, None])[..., None]
        if len(steps) <= width:
            axes = np.linalg.eigh(blocks @ blocks.mT)[1].mT @ blocks
        else:
            values, vectors = np.linalg.eigh(blocks.mT @ blocks)
            axes = np.sqrt(np.maximum(values, 0))[..., None] * vectors.mT
        found.append((axes.reshape(-1, width), np.repeat(chosen, axes.shape[1])))
    axes, owners = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(owners, kind="stable")
    return axes[order], owners[order]


def absorbed_within(fitted: FitRecord, clusters: np.ndarray) -> np.ndarray:
    """For each fit, the rank of the absorbed factors each of whose levels lies in one cluster."""
    members, nested = fitted._kept("This").members, []
    for factor in absorbed_factors(fitted):
        homes = np.zeros(factor.width, int)
        homes[factor.levels] = clusters
        nested.append((factor.levels, np.bincount(members, homes[factor.levels] != clusters) == 0))
    ranks = np.zeros(members.max() + 1, int)
    for member, rows in enumerate(np.split(np.argsort(members, kind="stable"), np.cumsum(np.bincount(members))[:-1])):
        codes = [levels[rows] - levels[rows].min() for levels, is_nested in nested if is_nested[member]]
        ranks[member] = rank(codes) if codes else 0
    return ranks
