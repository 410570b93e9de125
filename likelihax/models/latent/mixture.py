"""Finite mixtures."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from likelihax.densities.base import Density, used_rows
from likelihax.engine.data.members import with_batch_axis
from likelihax.engine.parameters.constraints import Constraint, simplex
from likelihax.engine.protocol import ColumnNames
from likelihax.models.classifier import best_labels
from likelihax.models.latent.base import Latent, LatentStatistics, e_step
from likelihax.models.supervised import numpy_if_few, require_single
from likelihax.support.execution.control import synchronous, xp
from likelihax.support.inputs.arrays import as_matrix, matrix_shape, row_weights, with_columns
from likelihax.support.inputs.by_name import reads_rows, remembers_columns
from likelihax.support.inputs.settings import whole_number
from likelihax.support.inputs.sparse import Matrix
from likelihax.support.numerics.special import safe_log
from likelihax.support.trees import Tree, node, static


@remembers_columns
class MixtureParams(NamedTuple):
    """The parameters of a `Mixture`: the components' proportions (K,), and the density's for each component."""

    proportion: Array
    density: Tree


@node
class Mixture(Latent):
    """A finite mixture: p(x) = Σₖ proportionₖ·density(x; k), for data X.

    It is fitted by EM from a k-means++ start. The likelihood has several maxima, so pass `starts=10` to `fit`.

    Args:
        density: The distribution of a row given its component, such as `lhx.Gaussian()`.
        n_components: The number of components, K.
        missing: Whether a NaN is a missing value, which is integrated out, and not an error.
        penalty: A penalty on the density's parameters.

    >>> model, x = lhx.Mixture(lhx.Gaussian(), 2), [0, 2, 20, 21, 25]
    >>> params = lhx.fit(model, None, x).params
    >>> params.proportion.tolist(), params.density.mean.tolist(), model.decode(params, [3, 19]).tolist()
    ([0.400, 0.600], [[1.000], [22.000]], [0, 1])
    """

    density: Density
    n_components: int = static()
    _: KW_ONLY
    missing: bool = static(default=False)
    penalty: Any = None

    Params: ClassVar[Any] = MixtureParams
    noun: ClassVar[str] = "component"
    hidden: ClassVar[bool] = True
    unpenalised: ClassVar[tuple[str, ...]] = ("proportion",)

    def __post_init__(self) -> None:
        self._take_density()
        object.__setattr__(self, "n_components", whole_number("n_components", self.n_components, 1))

    @reads_rows
    def __call__(self, params: MixtureParams, data: Any) -> Array:
        return xp.logsumexp(self._scores(params, as_matrix(self._read(data)[0], "X", params)), axis=1)

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> MixtureParams:
        """Starting values from k-means++, seeded by `key`."""
        data = self._read(data)[0]
        x = as_matrix(data, "X")
        model = self.bind(with_batch_axis(data), used_rows(weights, len(x)), None)
        groups = model._clusters(x, row_weights(weights, x), key)
        return model._start_from(x, groups, (groups.counts,))

    @reads_rows
    def posterior(self, params: MixtureParams, data: Any) -> Array:
        """(n, K): p(k | x), which is proportional to proportionₖ·density(x; k).

        A row that every component finds impossible is NaN, with a warning.

        >>> model = lhx.Mixture(lhx.Gaussian(), 2)
        >>> model.posterior(lhx.fit(model, None, [0, 2, 20, 22]).params, [11]).tolist()
        [[0.500, 0.500]]
        """
        return self._predicted("_posterior", params, self._checked(params, data))

    @reads_rows
    def decode(self, params: MixtureParams, data: Any) -> Array:
        """The most probable component of each row; −1 where the posterior is undefined."""
        return numpy_if_few(best_labels, self.posterior(params, data))

    @synchronous
    def sample(self, params: MixtureParams, key: Array, n: int, *, labels: bool = False, **options: Any) -> Any:
        """Draw `n` rows X from the mixture, or with `labels` the pair (X, components). Options go to the density."""
        require_single(params.proportion, 1)
        params = jax.tree.map(xp.asarray, params)
        component_key, row_key = jax.random.split(key)
        components = jax.random.categorical(component_key, xp.log(params.proportion), shape=(n,))
        X = self.density.draw(params.density, row_key, components, **options)
        return (X, components) if labels else X

    def _simulated(self, params: MixtureParams, data: Tree, key: Array) -> Array:
        component_key, row_key = jax.random.split(key)
        components = jax.random.categorical(component_key, xp.log(params.proportion), shape=data.shape[:1])
        return self.density._drawn_like(params.density, row_key, components, data)

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """The constraint on each parameter, by its path."""
        return {"proportion": simplex(), **self._density_constraints}

    def convert(self, data: Any) -> tuple[Tree, ColumnNames]:
        """The user's data as arrays, and the names of the columns."""
        if isinstance(data, tuple) and len(data) == 2 and np.ndim(data[0]):
            raise ValueError("Mixture takes X alone. With some labels, use lhx.semi_supervised on GDA or NaiveBayes.")
        return self._read(data)

    def n_rows(self, data: Tree) -> int:
        """The number of rows, from the shapes alone. Raises `ValueError` if they do not fit together."""
        return matrix_shape(data, "X")[0]

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        """The model with any sizes that were left open filled in from the data or the start."""
        given = getattr(params, "density", None)
        return self._with_density(self.density.sized(with_columns(data, batched=True), used, given))

    def check_data(self, data: Tree, used: Any, columns: ColumnNames) -> None:
        """Raise `ValueError` for a bad value in the rows that are `used`."""
        self._check_inputs(with_columns(data), used, columns)

    def statistics(self, data: Tree, weights: Array) -> LatentStatistics:
        """The part of the statistics that needs no E step: the reference for the density's penalties."""
        return LatentStatistics((), None, self._reference(as_matrix(data, "X", weights), weights))

    def expect(
        self, params: MixtureParams, data: Tree, weights: Array, statistics: LatentStatistics
    ) -> tuple[Array, LatentStatistics]:
        """EM's E step: the summed log-likelihood, and the expected statistics under `params`."""
        x = as_matrix(data, "X", params)
        loglik, groups = e_step(self._scores(params, x), weights)
        return loglik, statistics._replace(tables=(groups.counts,), density=self.density.class_statistics(x, groups))

    def redundant(self, params: MixtureParams, data: Tree, weights: Array) -> MixtureParams:
        """A mask of the entries that stand for a hidden class that has no weight, or that repeats another."""
        log_densities = self.density.class_log_prob(params.density, as_matrix(data, "X", params))
        no_entries = jax.tree.map(lambda leaf: xp.zeros(leaf.shape, bool), params)
        return no_entries._replace(proportion=self._redundant(log_densities, weights, params.proportion))

    @property
    def _n_classes(self) -> int:
        return self.n_components

    @property
    def _possible(self) -> tuple[Any, ...]:
        return (np.ones(self.n_components, bool),)

    def _posterior(self, params: MixtureParams, x: Any) -> tuple[Array, Array]:
        """p(component | x), and a mask of the rows where it is undefined."""
        params = jax.tree.map(xp.asarray, params)
        odds = self.density.class_log_odds(params.density, self._converted(params, x))
        posterior = xp.softmax(safe_log(params.proportion) + odds, axis=1)
        return posterior, xp.isnan(posterior).any(axis=1)

    def _scores(self, params: MixtureParams, x: Matrix) -> Array:
        """(n, K): log p(x, component)."""
        params = jax.tree.map(xp.asarray, params)
        return safe_log(params.proportion) + self.density.class_log_prob(params.density, x)
