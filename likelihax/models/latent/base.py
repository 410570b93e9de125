"""What mixtures and hidden Markov models share: tables of probabilities over hidden classes, and a density for each."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from likelihax.densities.counts import total_logs, total_logs_change
from likelihax.densities.groups import Groups, ratio
from likelihax.engine.status import Status
from likelihax.models.latent.kmeans import cluster
from likelihax.models.per_class import PerClass
from likelihax.support.execution.control import xp
from likelihax.support.inputs.sparse import Matrix
from likelihax.support.numerics.linalg import epsilon, matmul, max_across, sum_across
from likelihax.support.numerics.special import scrambled
from likelihax.support.trees import Tree


class LatentStatistics(NamedTuple):
    """The sufficient statistics of a model with hidden classes, which an E-step fills in."""

    tables: tuple[Array, ...]  # the counts behind each table of probabilities
    density: Tree
    reference: Tree  # the density's, if each class had an equal share of every row: what shrinkage reads


def e_step(scores: Array, weights: Array) -> tuple[Array, Groups]:
    """The E-step, from log p(x, class): the summed log-likelihood, and each row's weight split by its posterior."""
    peaks = max_across(scores)
    odds = xp.exp(scores - peaks[:, None])
    totals = sum_across(odds)
    loglik = xp.sum(xp.where(weights == 0, 0, weights * (peaks + xp.log(totals))))
    return loglik, Groups(odds * (weights / totals)[:, None])


class Latent(PerClass):
    """The base of `Mixture` and `HMM`. Its parameters are the tables of probabilities, and then the density's."""

    Params: ClassVar[Any]
    noun: ClassVar[str]  # what messages call a class

    @property
    def _n_classes(self) -> int:
        raise NotImplementedError

    @property
    def _possible(self) -> tuple[Any, ...]:
        """For each table, the entries that are not held at 0."""
        raise NotImplementedError

    def _normalised(self, tables: tuple[Array, ...]) -> list[Array]:
        """Each table of counts as probabilities over its last axis. A row without counts is uniform."""
        normalised = []
        for counts, possible in zip(tables, self._possible, strict=True):
            uniform = possible / possible.sum(axis=-1, keepdims=True)
            normalised.append(ratio(counts, xp.sum(counts, axis=-1, keepdims=True), uniform).astype(counts.dtype))
        return normalised

    def _clusters(self, x: Matrix, weights: Array, key: Array | None) -> Groups:
        """The rows' clusters by k-means++, in the space that the density embeds them in."""
        points, weights = xp.stop_gradient((self.density.embed(x, weights), weights))
        return Groups.of(cluster(points, weights, self._n_classes, key), weights, self._n_classes)

    def _start_from(self, x: Matrix, groups: Groups, tables: tuple[Array, ...]) -> Tree:
        """Starting values from these clusters and counts, with each table moved halfway to uniform.

        Each cluster gets a tiny pseudo-random share of every row, which keeps empty ones finite and unlike each other.
        """
        shape, dtype = groups.membership.shape, groups.membership.dtype
        numbers = xp.arange(1, 1 + math.prod(shape), dtype=np.uint32).reshape(shape)
        trace = (scrambled(scrambled(numbers)).astype(dtype) / 2.0**32) ** 4
        shared = Groups(groups.membership + 1e-6 * trace * groups.weights[:, None])
        seen = self._normalised(
            tuple(counts * possible for counts, possible in zip(tables, self._possible, strict=True))
        )
        uniform = self._normalised(tuple(0 * counts for counts in tables))
        halfway = ((one + other) / 2 for one, other in zip(seen, uniform, strict=True))
        return self.Params(*halfway, self.density.start_apart(self.density.class_statistics(x, shared)))

    def _reference(self, x: Matrix, weights: Array) -> Tree:
        """The density's statistics if each class had an equal share of every row; None if it has no shrinkage."""
        weights = xp.optimization_barrier(weights)  # XLA takes seconds to fold sums over constant weights.
        shares = xp.broadcast_to(weights[:, None] / self._n_classes, (len(weights), self._n_classes))
        return self.density.class_statistics(x, Groups(shares)) if self.density.shrinkages else None

    def _redundant(self, log_densities: Array, weights: Array, reach: Array) -> Array:
        """A mask of the classes that no row favours, that are never entered, or whose density repeats another's.

        `reach` is the largest probability of entering each class.
        """
        shares, tiny = xp.softmax(log_densities, axis=1), epsilon(weights) ** 0.75
        weighted = shares.T * (weights / xp.sum(weights))
        overlap = matmul(weighted, shares)
        squares = xp.diagonal(overlap) + xp.diagonal(overlap)[:, None]
        # squares − 2·overlap is the mean squared difference between two classes' shares of a row.
        repeated = xp.sum(squares - 2 * overlap <= tiny * squares, axis=1) > 1
        return repeated | (xp.minimum(xp.sum(weighted, axis=1), reach) < tiny)

    @property
    def remedies(self) -> Mapping[Status, str]:
        """This model's advice for each `Status`, in place of the general one."""
        noun = self.noun
        return {
            Status.UNBOUNDED: (
                f"If a spread is flagged, {noun} {{classes}} has collapsed onto a few points. Try starts=10 or fewer "
                f"{noun}s, or give a Gaussian density shrinkage=0.01."
            ),
            Status.SINGULAR: (
                f"A {noun} has no weight or repeats another, or the data cannot tell the {noun}s apart. "
                f"Use fewer {noun}s, or try starts=10."
            ),
        }

    def class_view(self, params: Tree, statistics: LatentStatistics) -> tuple[Tree, Tree]:
        """The density's parameters, and the statistics that its penalties read."""
        return params.density, statistics.reference

    def add_counts(self, statistics: LatentStatistics, counts: Tree) -> LatentStatistics:
        """The statistics with pseudocounts added. `counts` has the shape of the parameters."""
        tables = tuple(table + extra for table, extra in zip(statistics.tables, counts[:-1], strict=True))
        return statistics._replace(tables=tables, density=self.density.add_counts(statistics.density, counts.density))

    def closed_form(self, statistics: LatentStatistics) -> Tree:
        """EM's M step: the parameters that maximise the likelihood of the expected statistics."""
        reference = statistics.density if statistics.reference is None else statistics.reference
        of_density = self.density.estimate_beside(statistics.density, reference)
        return self.Params(*self._normalised(statistics.tables), of_density)

    def total(self, params: Tree, statistics: LatentStatistics) -> Array:
        """The summed log-likelihood, from the sufficient statistics alone."""
        of_tables = sum(total_logs(*pair) for pair in zip(statistics.tables, params[:-1], strict=True))
        return of_tables + self.density.log_total(params.density, statistics.density)

    def total_change(self, params: Tree, statistics: LatentStatistics, direction: Tree) -> tuple[Tree, Tree]:
        """The gradient of `total`, and that gradient's derivative along `direction`."""
        by_table = zip(statistics.tables, params[:-1], direction[:-1], strict=True)
        parts = [total_logs_change(counts, table, move) for counts, table, move in by_table]
        parts.append(self.density.log_total_change(params.density, statistics.density, direction.density))
        return self.Params(*(part[0] for part in parts)), self.Params(*(part[1] for part in parts))

    def degenerate(self, params: Tree, statistics: LatentStatistics) -> tuple[Tree, Tree]:
        """Masks of the entries that have collapsed, and of those that the data do not identify."""
        collapsed, unidentified = self.density.faults(params.density, statistics.density)
        unseen = [
            xp.broadcast_to(
                (xp.sum(counts, axis=-1) == 0)[..., None] & (possible.sum(axis=-1) > 1)[..., None], counts.shape
            )
            for counts, possible in zip(statistics.tables, self._possible, strict=True)
        ]
        return self.Params(*map(xp.zeros_like, unseen), collapsed), self.Params(*unseen, unidentified)
