"""How far Laplace's approximation of a mixed regression is from the integral, by quadrature around the same mode."""

from typing import Any

import jax
from jax import Array

from likelihax.models.regression.mixed.conditional import Rates
from likelihax.models.regression.mixed.laplace import Laplace
from likelihax.models.regression.mixed.quadrature import Quadrature
from likelihax.support.execution.control import xp
from likelihax.support.trees import replaced


def gaps_of(laplace: Laplace, nodes: tuple[int, ...], jointly: bool, with_scores: bool) -> tuple[Array, Any]:
    """(rules, blocks): each rule's terms less Laplace's; and perhaps the rows' derivatives of the last of those.

    Unless the effects are integrated `jointly`, one slot is at a time, the others at their modes, and the gaps add up.
    That leaves out how the effects move each other, but has what matters most: levels with little information.
    """
    if jointly:
        rules = [Quadrature(laplace, count) for count in nodes]
        scores = jax.tree.map(xp.subtract, rules[-1].expansion()[0], laplace.expansion()[0]) if with_scores else None
        return xp.stack([rule.terms() for rule in rules]) - laplace.terms(), scores
    by_slot = (_of_slot(laplace, slot, nodes, with_scores) for slot in range(len(laplace.at_rows)))
    gaps, scores = zip(*by_slot, strict=True)
    return sum(gaps), jax.tree.map(lambda *parts: sum(parts), *scores)  # type: ignore[return-value]


def _of_slot(laplace: Laplace, slot: int, nodes: tuple[int, ...], with_scores: bool) -> tuple[Array, Any]:
    """`gaps_of` for a model with this slot's effects alone, whose fixed part holds the others at their modes."""
    given, alone = laplace.given, slice(slot, slot + 1)
    effects, others = given.effects, xp.put(laplace.at_rows, slot, 0)
    one_slot = given._replace(
        fixed=given.parameters(others),
        loadings=given.loadings[alone],
        targets=given.targets[alone],
        effects=replaced(
            effects, z=effects.z[alone], index=effects.index[alone], first=(0,), n_levels=len(laplace.mode), bin_size=0
        ),
        cross_block=None,
    )
    gaps, scores = gaps_of(Laplace(one_slot), nodes, True, with_scores)
    return gaps, scores and Rates(scores.fixed, xp.put(given.pulled(others, scores.fixed), slot, scores.loadings[0]))
