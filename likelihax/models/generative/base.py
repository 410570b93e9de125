"""A classifier made of a prior over the classes and a density for each: log p(x, y) = log prior[y] + log p(x | y)."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
from jax import Array

from likelihax.densities.base import used_rows
from likelihax.densities.counts import total_logs, total_logs_change
from likelihax.engine.data.members import with_batch_axis
from likelihax.engine.parameters.constraints import Constraint, simplex
from likelihax.engine.status import Status
from likelihax.models.classifier import ClassifierModel, at_labels, count_classes, known_groups
from likelihax.models.per_class import PerClass
from likelihax.models.supervised import require_single
from likelihax.support.execution.control import synchronous, xp
from likelihax.support.inputs.arrays import row_weights, with_columns
from likelihax.support.inputs.by_name import reads_rows
from likelihax.support.numerics.special import safe_log
from likelihax.support.trees import Tree, replaced


class ClassStatistics(NamedTuple):
    """Each class's total weight, and its density's sufficient statistics."""

    weight: Array
    density: Tree
    reference: Tree = None  # where rows are shared between classes, the statistics that shrinkage reads


class Generative(PerClass, ClassifierModel):
    """A subclass has the fields `density` and `n_classes`, and says how its parameters hold the density's."""

    n_classes: int | None
    unpenalised: ClassVar[tuple[str, ...]] = ("prior",)

    def _join(self, prior: Array, of_density: Tree) -> Tree:
        """The model's parameters, from the prior and the density's."""
        raise NotImplementedError

    @reads_rows
    def __call__(self, params: Tree, data: Any) -> Array:
        """log p(x, y) for each row."""
        x, y = self._split(data, params)
        return at_labels(self._scores(params, x), y)

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> Tree:
        """A start for the iterative methods. The likelihood has one maximum, so `key` changes nothing."""
        x, y = self._split(data)
        model = self.bind(with_batch_axis(self.convert(data)[0]), used_rows(weights, len(x)), None)
        count, of_density, _ = model.statistics((x, y), row_weights(weights, x))
        return self._join((count / xp.sum(count) + 1 / len(count)) / 2, model.density.start(of_density))

    @synchronous
    def sample(self, params: Tree, key: Array, n: int, **options: Any) -> tuple[Array, Array]:
        """`n` rows (X, y) from the joint distribution. Options go to the density, as `trials` does to Multinomial."""
        require_single(params.prior, 1)
        params = jax.tree.map(xp.asarray, params)
        label_key, row_key = jax.random.split(key)
        y = jax.random.categorical(label_key, xp.log(params.prior), shape=(n,))
        return self.density.draw(self._of_density(params), row_key, y, **options), y

    def _simulated(self, params: Tree, data: Tree, key: Array) -> tuple[Array, Array]:
        label_key, row_key = jax.random.split(key)
        y = jax.random.categorical(label_key, xp.log(params.prior), shape=data[1].shape)
        return self.density._drawn_like(self._of_density(params), row_key, y, data[0]), y

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """The constraint on each parameter, by its path."""
        return {"prior": simplex(), **self._density_constraints}

    @property
    def remedies(self) -> Mapping[Status, str]:
        """This model's advice for each `Status`, in place of the general one."""
        where = "Within the classes" if getattr(self.density, "tied", False) else "In class {classes}"
        return {
            Status.UNBOUNDED: (
                f"{where} a column is constant or a combination of others, or there are too few rows. "
                + self.density.collapse_remedy
            ),
            Status.SINGULAR: "No data bear on class {classes}. Give it rows, or leave it out and recode the labels.",
        }

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        """The model with any sizes that were left open filled in from the data or the start."""
        X, y = data
        given = self._of_density(params) if hasattr(params, "prior") else None
        density = self.density.sized(with_columns(X, batched=True), used, given)
        has_prior = given and params.prior.ndim == 1
        n_classes = self.n_classes or (len(params.prior) if has_prior else count_classes(y, used))
        return replaced(self._with_density(density), n_classes=n_classes)

    def statistics(self, data: Tree, weights: Array) -> ClassStatistics:
        """The weighted sufficient statistics of the rows."""
        assert self.n_classes is not None
        x, y = self._split(data, weights)
        groups = known_groups(y, weights, self.n_classes)
        return ClassStatistics(groups.counts, self.density.class_statistics(x, groups))

    def add_counts(self, statistics: ClassStatistics, counts: Tree) -> ClassStatistics:
        """The statistics with pseudocounts added. `counts` has the shape of the parameters."""
        of_density = self.density.add_counts(statistics.density, self._of_density(counts))
        return statistics._replace(weight=statistics.weight + counts.prior, density=of_density)

    def closed_form(self, statistics: ClassStatistics) -> Tree:
        """The parameters that maximise the likelihood, given its sufficient statistics."""
        return self._join(statistics.weight / xp.sum(statistics.weight), self.density.estimate(statistics.density))

    def total(self, params: Tree, statistics: ClassStatistics) -> Array:
        """The summed log-likelihood, from the sufficient statistics alone."""
        of_prior = total_logs(statistics.weight, params.prior)
        return of_prior + self.density.log_total(*self.class_view(params, statistics))

    def total_change(self, params: Tree, statistics: ClassStatistics, direction: Tree) -> tuple[Tree, Tree]:
        """The gradient of `total`, and that gradient's derivative along `direction`."""
        of_prior = total_logs_change(statistics.weight, params.prior, direction.prior)
        of_density = self.density.log_total_change(*self.class_view(params, statistics), self._of_density(direction))
        return self._join(of_prior[0], of_density[0]), self._join(of_prior[1], of_density[1])

    def degenerate(self, params: Tree, statistics: ClassStatistics) -> tuple[Tree, Tree]:
        """Masks of the entries that have collapsed, and of those that the data do not identify."""
        collapsed, unidentified = self.density.faults(*self.class_view(params, statistics))
        none_flagged = xp.zeros(params.prior.shape, bool)
        return self._join(none_flagged, collapsed), self._join(none_flagged, unidentified)

    def class_view(self, params: Tree, statistics: ClassStatistics) -> tuple[Tree, Tree]:
        """The density's part of the parameters, and of the statistics."""
        return self._of_density(params), statistics.density

    def _own_prior(self, params: Tree) -> Array:
        return params.prior

    def _allowing_missing(self) -> Self:
        return self._with_density(self.density.allowing_missing())

    def _scores(self, params: Tree, x: Any) -> Array:
        params = jax.tree.map(xp.asarray, params)
        return safe_log(params.prior) + self.density.class_log_prob(self._of_density(params), x)

    def _log_odds(self, params: Tree, x: Any) -> Array:
        params = jax.tree.map(xp.asarray, params)
        return safe_log(params.prior) + self.density.class_log_odds(self._of_density(params), x)
