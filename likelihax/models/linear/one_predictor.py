"""The derivatives of a likelihood whose rows depend on one linear predictor, and perhaps on a dispersion φ.

A model gives each row's derivatives, and never sees the columns. They come in by the chain rule, as matrix products.
"""

from typing import Any

import jax
from jax import Array

from likelihax.densities.family import RowDerivatives
from likelihax.models.linear import predictor
from likelihax.models.linear.predictor import Linear
from likelihax.support.execution.control import xp
from likelihax.support.inputs.sparse import Matrix, scale_rows, with_column
from likelihax.support.trees import Tree


class OnePredictor(Linear):
    def _row_derivatives(self, params: Tree, data: Tree) -> tuple[Matrix, RowDerivatives]:
        """With X."""
        raise NotImplementedError

    def _weighted(self, params: Tree, data: Tree, weights: Array) -> tuple[Any, RowDerivatives]:
        x, rows = self._row_derivatives(params, data)
        return x, jax.tree.map(lambda part: weights * part, rows)

    def derivatives(self, params: Tree, data: Tree, weights: Array) -> tuple[Array, Array]:
        x, rows = self._weighted(params, data, weights)
        if rows.log_slope is None:
            information, gradient = predictor.chain_rule(params, x, rows.curvature, rows.slope)
            return gradient, information
        information, gradient, cross = predictor.chain_rule(params, x, rows.curvature, rows.slope, rows.cross_curvature)
        per_unit = 1 / params.dispersion
        corner, cross = xp.sum(rows.log_slope + rows.log_curvature) * per_unit * per_unit, cross[None] * per_unit
        return xp.append(gradient, xp.sum(rows.log_slope) * per_unit), xp.block(
            [[information, cross.T], [cross, corner]]
        )

    def curvatures(self, params: Tree, data: Tree, weights: Array) -> Tree:
        x, rows = self._weighted(params, data, weights)
        diagonal = predictor.diagonal(params, x, rows.curvature)
        if rows.log_slope is None:
            return diagonal
        return diagonal._replace(dispersion=xp.sum(rows.log_slope + rows.log_curvature) / params.dispersion**2)

    def products(self, params: Tree, data: Tree, weights: Array, directions: Array) -> tuple[Array, Array]:
        """Each direction goes through the rows, so that one along which η cancels keeps its small curvature."""
        x, rows = self._weighted(params, data, weights)
        moves, gradient = predictor.moves(params, x, directions), predictor.totals(params, x, rows.slope)
        if rows.log_slope is None:
            return gradient, predictor.totals(params, x, moves * rows.curvature)
        growth = directions[:, -1] / params.dispersion
        of_predictor = predictor.totals(params, x, moves * rows.curvature + growth[:, None] * rows.cross_curvature)
        of_log = moves @ rows.cross_curvature + growth * xp.sum(rows.log_slope + rows.log_curvature)
        gradient = xp.append(gradient, xp.sum(rows.log_slope) / params.dispersion)
        return gradient, xp.column_stack([of_predictor, of_log / params.dispersion])

    def row_scores(self, params: Tree, data: Tree) -> Matrix:
        x, rows = self._row_derivatives(params, data)
        scores = scale_rows(predictor.design(params, x), rows.slope)
        return scores if rows.log_slope is None else with_column(scores, rows.log_slope / params.dispersion)

    def wide_entries(self, data: Tree) -> tuple[int, int] | None:
        return getattr(data[0], "_disjoint", None)
