"""A family as a density, with parameters of its own for each class and column."""

from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.densities.base import Density
from likelihax.densities.family import Family
from likelihax.densities.groups import observed
from likelihax.support.execution.control import xp
from likelihax.support.execution.runs import map_over_runs
from likelihax.support.numerics.linalg import LONGEST_WRITTEN_OUT, matmul, sum_across
from likelihax.support.numerics.links import Parameter
from likelihax.support.trees import Tree


class Elementwise(Density):
    """Independent columns of one family. A subclass maps its parameters to the family's, and may add a closed form."""

    family: Family

    def parameters(self, params: Tree) -> tuple[Parameter, ...]:
        """The family's parameters, each of which broadcasts to (K, d)."""
        raise NotImplementedError

    def log_prob(self, params: Tree, x: Any, absent: Any) -> Array:
        def cells(x: Array, absent: Array | None) -> Array:
            return observed(self.family.log_density(x[:, None], *self.parameters(params)), absent)

        if x.shape[1] <= LONGEST_WRITTEN_OUT:
            return sum_across(cells(x, absent))
        ones, width = xp.ones(x.shape[1], x.dtype), max(map(np.size, jax.tree.leaves(params)))
        return map_over_runs(lambda *rows: matmul(cells(*rows), ones), (x, absent), width)

    def draw(self, params: Tree, key: Array, labels: Array) -> Array:
        values = xp.broadcast_arrays(*(parameter.value for parameter in self.parameters(params)))
        return self.family.sample(key, *(value[labels] for value in values))
