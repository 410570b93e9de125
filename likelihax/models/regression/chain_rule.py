"""From each row's derivatives in its linear predictors to those of the sum in the flat parameters."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import scipy
from jax import Array

from likelihax.densities.family import Jet
from likelihax.linalg.blocks import Block
from likelihax.support.execution.control import xp
from likelihax.support.inputs.sparse import in_scipy, is_sparse, scale_rows

Moves = list[Array]  # for each predictor, (directions, n): its derivative along each direction, in each row


class ChainRule(NamedTuple):
    """The map from the flat parameters θ to the predictors ηⱼ = Zⱼβⱼ. β is θ itself unless there are `scales`."""

    blocks: Sequence[Block]
    order: Sequence[tuple[int, ...]]  # for each run of the flat parameters, the predictors that it is the β of
    scales: Any = None  # dβ/dθ
    bends: Any = None  # −(d²β/dθ²)/(dβ/dθ)

    def gradient(self, slopes: Any) -> Array:
        """Σⱼ Zⱼ'·slopesⱼ, over the last axis."""
        return self._scaled(self._joined(lambda j: self.blocks[j].totals(slopes[j])))

    def moves(self, directions: Array) -> Moves:
        """How fast each predictor moves along each row of `directions`."""
        ends = itertools.accumulate(self.blocks[sharing[0]].width for sharing in self.order)
        parts = zip(self.order, xp.split(self._scaled(directions), list(ends)[:-1], axis=1), strict=True)
        moves = {j: self.blocks[j].times(part) for sharing, part in parts for j in sharing}
        return [moves[j] for j in range(len(self.blocks))]

    def bent(self, products: Array, directions: Array, gradient: Array) -> Array:
        """The information's products with the directions, with the term added that comes from β's curvature in θ."""
        return products if self.bends is None else products + directions * (gradient * self.bends)

    def products(self, jet: Jet, directions: Array, moves: Moves) -> tuple[Array, Array]:
        """The gradient, and the information times each direction. `moves` are the predictors' along those directions.

        The products go through the rows, so a direction along which a predictor cancels keeps its small curvature.
        """
        gradient = self.gradient(jet.slopes)
        return gradient, self.bent(self.gradient([pull(row, moves) for row in jet.curvatures]), directions, gradient)

    def information(self, jet: Jet) -> tuple[Array, Array]:
        """The gradient, and the information Σᵢⱼ Zᵢ'WᵢⱼZⱼ as a matrix. No block is sparse."""
        grams = [block.gram(jet.curvatures[j][j], jet.slopes[j]) for j, block in enumerate(self.blocks)]
        pairs = {(j, j): gram for j, (gram, _) in enumerate(grams)}
        for i, j in itertools.combinations(range(len(grams)), 2):
            pairs[i, j] = self.blocks[i].cross(jet.curvatures[i][j], self.blocks[j])
            pairs[j, i] = pairs[i, j].T
        information = self._joined(lambda i: self._joined(lambda j: pairs[i, j]), axis=0)
        gradient = self._scaled(self._joined(lambda j: grams[j][1]))
        if self.scales is not None:
            information = information * self.scales * self.scales[:, None] + xp.diag(gradient * self.bends)
        return gradient, information

    def diagonal(self, jet: Jet) -> Array:
        """The information's diagonal. Predictors that share their coefficients never use the same one in a row."""
        squares = self._scaled(self._scaled(self._joined(lambda j: self.blocks[j].squares(jet.curvatures[j][j]))))
        return squares if self.bends is None else squares + self.gradient(jet.slopes) * self.bends

    def row_scores(self, slopes: Any) -> Any:
        """(n, p): each row's gradient. If the first block is sparse, it is a SciPy matrix, for the host."""
        if not is_sparse(self.blocks[0].x):
            return self._scaled(self._joined(lambda j: self.blocks[j].whole() * slopes[j][:, None]))
        runs = [in_scipy(scale_rows(self.blocks[j].whole(), slopes[j])) for (j,) in self.order]
        return self._scaled(scipy.sparse.hstack(runs))

    def _joined(self, of_predictor: Callable[[int], Array], axis: int = -1) -> Array:
        """Each predictor's array, concatenated in the order of θ. Those that share coefficients are added."""
        runs = [sum(map(of_predictor, sharing[1:]), of_predictor(sharing[0])) for sharing in self.order]
        return runs[0] if len(runs) == 1 else xp.concatenate(runs, axis=axis)

    def _scaled(self, values: Array) -> Array:
        return values if self.scales is None else values * self.scales


def pull(curvatures: Sequence[Array], moves: Moves) -> Array:
    """Σⱼ Wᵢⱼ·movesⱼ, given row i of the curvatures W: how fast the slope in predictor i falls."""
    first, *others = (move * curvature for move, curvature in zip(moves, curvatures, strict=True))
    return sum(others, first)
