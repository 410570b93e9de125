"""How far Laplace's approximation of a mixed regression is from the integral, by quadrature around the same mode."""

from typing import Any

import jax
from jax import Array

from likelihax.models.regression.mixed.conditional import Rates
from likelihax.models.regression.mixed.laplace import Laplace
from likelihax.models.regression.mixed.quadrature import Quadrature
from likelihax.support.execution.control import xp
from likelihax.support.trees import replaced


def gaps_of(at: Laplace, nodes: tuple[int, ...], jointly: bool, with_scores: bool) -> tuple[Array, Any]:
    """(rules, blocks): each rule's terms less Laplace's; and perhaps the rows' derivatives of the last of those.

    Unless the effects are integrated `jointly`, each slot is, with the others at their modes, and the gaps are added.
    That leaves out how the effects move each other, but has what matters most: levels with little information.
    """
    if jointly:
        rules = [Quadrature(at, count) for count in nodes]
        scores = jax.tree.map(xp.subtract, rules[-1].expansion()[0], at.expansion()[0]) if with_scores else None
        return xp.stack([rule.terms() for rule in rules]) - at.terms(), scores
    gaps, scores = zip(*(_of_slot(at, slot, nodes, with_scores) for slot in range(len(at.at_rows))), strict=True)
    return sum(gaps), jax.tree.map(lambda *parts: sum(parts), *scores)  # type: ignore[return-value]


def _of_slot(at: Laplace, slot: int, nodes: tuple[int, ...], with_scores: bool) -> tuple[Array, Any]:
    given, alone = at.given, slice(slot, slot + 1)
    effects, others = given.effects, xp.put(at.at_rows, slot, 0)
    effects = replaced(effects, z=effects.z[alone], index=effects.index[alone], first=(0,), bin_size=0)
    changes: Any = {"loadings": given.loadings[alone], "targets": given.targets[alone], "ties": None}
    one = given._replace(fixed=given.parameters(others), effects=replaced(effects, n_levels=len(at.mode)), **changes)
    gaps, scores = gaps_of(Laplace(one), nodes, True, with_scores)
    return gaps, scores and Rates(scores.fixed, xp.put(given.pulled(others, scores.fixed), slot, scores.loadings[0]))
