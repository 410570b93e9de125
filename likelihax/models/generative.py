"""A classifier made of a prior over the classes and a density for each: log p(x, y) = log prior[y] + log p(x | y)."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.densities.base import Density, Groups, row_weights, used_rows
from likelihax.densities.counts import total_logs
from likelihax.engine.constraints import Constraint, simplex
from likelihax.engine.members import with_batch_axis
from likelihax.engine.penalties import Penalty
from likelihax.engine.protocol import Columns
from likelihax.engine.status import Status
from likelihax.models.classifier import RECODE, Classifier, labels_below, require_single
from likelihax.support.arrays import whole_number
from likelihax.support.trees import Tree, is_traced
from likelihax.support.values import Allowed, count_codes


class ClassStatistics(NamedTuple):
    weight: Array
    density: Tree


class Generative(Classifier):
    """A subclass has the fields `density` and `n_classes`, and says how its parameters hold the density's."""

    density: Density
    n_classes: int | None
    unpenalised: ClassVar[tuple[str, ...]] = ("prior",)

    def _path(self, density_path: str) -> str:
        raise NotImplementedError

    def _of_density(self, params: Tree) -> Tree:
        raise NotImplementedError

    def _join(self, prior: Array, of_density: Tree) -> Tree:
        raise NotImplementedError

    def _check_n_classes(self) -> None:
        if self.n_classes is not None:
            object.__setattr__(self, "n_classes", whole_number("n_classes", self.n_classes, 1))

    def __call__(self, params: Tree, data: Any) -> Array:
        x, y = self._split(data, params)
        y = labels_below(len(params.prior)).or_nan(y)
        scores = self._scores(params, self._values(params).or_nan(x))
        own = jnp.take_along_axis(scores, jnp.nan_to_num(y).astype(int)[:, None], axis=1)[:, 0]
        return jnp.where(jnp.isnan(y), jnp.nan, own)

    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> Tree:
        """A start for the iterative methods. The likelihood has one maximum, so `key` changes nothing."""
        x, y = self._split(data)
        model = self.bind(with_batch_axis(self.convert(data)[0]), used_rows(weights, len(x)), None)
        count, of_density = model.statistics((x, y), row_weights(weights, x))
        return self._join((count / jnp.sum(count) + 1 / len(count)) / 2, model.density.start(of_density))

    def sample(self, params: Tree, key: Array, n: int, **options: Any) -> tuple[Array, Array]:
        """`n` rows (X, y) from the joint distribution. Options go to the density, as `trials` does to Multinomial."""
        require_single(params.prior, 1)
        params = jax.tree.map(jnp.asarray, params)
        label_key, row_key = jax.random.split(key)
        y = jax.random.categorical(label_key, jnp.log(params.prior), shape=(n,))
        return self.density.draw(self._of_density(params), row_key, y, **options), y

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        of_density = self.density.class_constraints(":,")
        return {"prior": simplex(), **{self._path(path): constraint for path, constraint in of_density.items()}}

    @property
    def column_axes(self) -> Mapping[str, tuple[int, ...]]:
        return {self._path(path): axes for path, axes in self.density.class_column_axes().items()}

    @property
    def own_penalties(self) -> tuple[Penalty, ...]:
        return self.density.class_penalties()

    @property
    def remedies(self) -> Mapping[Status, str]:
        where = "Within the classes" if getattr(self.density, "tied", False) else "In class {classes}"
        return {
            Status.UNBOUNDED: (
                f"{where} a column is constant or a combination of others, or there are too few rows. "
                + self.density.collapse_remedy
            ),
            Status.SINGULAR: "No data bear on class {classes}. Give it rows, or leave it out and recode the labels.",
        }

    def bind(self, data: Tree, used: Any, params: Tree) -> Self:
        X, y = data
        given = self._of_density(params) if hasattr(params, "prior") else None
        density = self.density.sized(X if X.ndim == 3 else X[..., None], used, given)
        n_classes = self.n_classes or (
            len(params.prior) if given and params.prior.ndim == 1 else _count_classes(y, used)
        )
        # Copied, because in a batch the settings are placeholders that the constructor would refuse.
        bound = copy.copy(self)
        vars(bound).update(
            {name: value for name, value in [("n_classes", n_classes), ("density", density)] if name in vars(self)}
        )
        return bound

    def check_data(self, data: Tree, used: Any, columns: Columns) -> None:
        X, y = data
        assert self.n_classes is not None
        self._values().require(X if X.ndim == 2 else X[:, None], "X", used, columns)
        labels_below(self.n_classes).require(y, "y", used)

    def statistics(self, data: Tree, weights: Array) -> ClassStatistics:
        assert self.n_classes is not None
        x, y = self._split(data, weights)
        valid = labels_below(self.n_classes).contains(y)
        groups = Groups.of(jnp.where(valid, y, 0).astype(int), jnp.where(valid, weights, jnp.nan), self.n_classes)
        return ClassStatistics(groups.counts, self.density.summarise(self._values().or_nan(x), groups))

    def add_counts(self, statistics: ClassStatistics, counts: Tree) -> ClassStatistics:
        of_density = self.density.add_counts(statistics.density, self._of_density(counts))
        return ClassStatistics(statistics.weight + counts.prior, of_density)

    def closed_form(self, statistics: ClassStatistics) -> Tree:
        return self._join(statistics.weight / jnp.sum(statistics.weight), self.density.estimate(statistics.density))

    def total(self, params: Tree, statistics: ClassStatistics) -> Array:
        return total_logs(statistics.weight, params.prior) + self.density.log_total(
            *self.class_view(params, statistics)
        )

    def degenerate(self, params: Tree, statistics: ClassStatistics) -> tuple[Tree, Tree]:
        collapsed, unidentified = self.density.faults(*self.class_view(params, statistics))
        sound = jnp.zeros(params.prior.shape, bool)
        return self._join(sound, collapsed), self._join(sound, unidentified)

    def class_view(self, params: Tree, statistics: ClassStatistics) -> tuple[Tree, Tree]:
        return self._of_density(params), statistics.density

    def _scores(self, params: Tree, x: Array) -> Array:
        params = jax.tree.map(jnp.asarray, params)
        log_prior = jnp.where(params.prior == 0, -jnp.inf, jnp.log(jnp.where(params.prior == 0, 1, params.prior)))
        return log_prior + self.density.log_prob(self._of_density(params), x)

    def _values(self, params: Tree = None) -> Allowed:
        return self.density.values(None if params is None else self._of_density(params))

    def _n_columns(self, params: Tree) -> int:
        require_single(params.prior, 1)
        name, axes = next(iter(self.density.class_column_axes().items()))
        return getattr(self._of_density(params), name).shape[axes[-1]]

    def _why_undefined(self) -> str:
        if self.density.collapse_remedy:
            return f"A class has collapsed, as the fit's status says. {self.density.collapse_remedy}"
        return "Every class gives such a row probability 0. Fit with smoothing above 0, such as smoothing=1."


def _count_classes(y: Any, used: np.ndarray) -> int:
    if is_traced(y):
        raise ValueError("The number of classes cannot be read from traced labels. Give the model n_classes=.")
    n_classes = int(count_codes(y, used, "label"))
    present = np.unique(np.broadcast_to(y, np.broadcast_shapes(y.shape, used.shape))[np.broadcast_arrays(y, used)[1]])
    absent = np.setdiff1d(np.arange(n_classes), present)
    # Labels that are not codes at all get their own error, which names the row.
    if absent.size and labels_below(n_classes).contains(present).all():
        raise ValueError(
            f"y holds labels up to {n_classes - 1} but no row of class {absent[0]}, and labels must run from 0. "
            f"{RECODE} If the class is really empty, give the model n_classes={n_classes}."
        )
    return n_classes
