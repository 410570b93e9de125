"""`nodes="auto"`: Laplace's approximation where it is near the integral, else quadrature; or else a flag."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from likelihax.engine.data import members
from likelihax.engine.data.problem import Problem
from likelihax.engine.data.rows import Rows
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.results import report
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.labels import Choice
from likelihax.engine.run.batch.each_member import run_each
from likelihax.engine.run.dispatch import controlled, is_eager
from likelihax.engine.setup.user_code import examined
from likelihax.engine.status import Status
from likelihax.models.flags import flagged
from likelihax.support.execution.kernels import kernel
from likelihax.support.inputs.settings import whole_number
from likelihax.support.trees import Tree, map_arrays, replaced
from likelihax.support.warning import shown

AUTO = "auto"
MOST_NODES = 10_000  # in the whole grid
_MOST_NODES_PER_EFFECT = 100
# By the number of effects: the nodes for each, where the error cannot be measured, as under `jit`.
_FIXED_NODES = {1: 25, 2: 15}
# The numbers of nodes to try. Each rule's error is estimated by its difference from the next.
_RULES = (5, 9, 15, 25, 41, 67, 99)
# In log-likelihood: the error that is promised, and one so small that the maximum's move need not be measured.
TOLERANCE, _NEGLIGIBLE = 0.1, 0.02
_MOST_NUMBERS = 2**27  # nodes times rows, of which a fit holds several arrays
# A poor approximation can have spikes where a mode's curvature vanishes, and a climb up one takes many seconds.
_STEPS_BEFORE_A_LOOK = 25


def check_nodes(nodes: Any, n_effects: int) -> int | str:
    """ "auto", or the number of nodes for each effect as an int. Raises if it is neither, or the grid is too large."""
    if isinstance(nodes, str) and nodes == AUTO:
        return AUTO
    if isinstance(nodes, str):
        raise ValueError(f'nodes must be "auto" or a whole number; got {nodes!r}.')
    if whole_number("nodes", nodes, 1) > _MOST_NODES_PER_EFFECT or int(nodes) ** n_effects > MOST_NODES:
        raise ValueError(
            f"nodes={nodes} for {n_effects} effects is too many: the limits are {_MOST_NODES_PER_EFFECT} for each, and "
            f"{MOST_NODES:,} in the whole grid. Lower it."
        )
    return int(nodes)


class ChoosesNodes:
    """A base for models that integrate over random effects, which lets a fit choose the number of nodes.

    A *rule* is a number of quadrature nodes, and a *gap* is a term by some rule less that by Laplace's approximation.
    """

    nodes: int | str
    _n_effects: Any  # in each of its integrals
    _is_approximate: Any = True
    _deviations: tuple[str, ...]  # the paths that are flagged if the approximation is poor

    def _gaps(self, params: Tree, data: Tree, weights: Any, nodes: tuple[int, ...], slope: bool) -> tuple[Any, Any]:
        """(rules, terms): the gaps; and if `slope`, the flat gradient of the last rule's weighted sum of them.

        Without `_takes_quadrature` the rules follow one effect at a time.
        """
        raise NotImplementedError

    def _count_rows(self, data: Tree) -> int:
        """The number of rows in the data, which is more than the number of terms."""
        raise NotImplementedError

    @property
    def _takes_quadrature(self) -> bool:
        return self._n_effects in _FIXED_NODES

    @property
    def _fixed_nodes(self) -> int:
        """The nodes for each effect when no fit chooses them."""
        return _FIXED_NODES.get(self._n_effects, 1) if isinstance(self.nodes, str) else self.nodes

    def chosen(self, choice: Choice | None) -> Self:
        """The model with the nodes that a fit chose. A fit that records no choice used Laplace's approximation."""
        return replaced(self, nodes=1 if choice is None else choice.setting) if self.nodes == AUTO else self

    def choose(self, problem: Problem, run: Callable[[Problem], Fit]) -> Fit:
        """The fit, which `run` makes with as many nodes as it needs, and with that choice in its labels."""
        first = _with_nodes(problem, 1)
        adapts = self.nodes == AUTO and is_eager(first := examined(first, members.member_shapes(first)))
        if adapts:
            nodes, result = _fit_accurately(first, run)
        else:
            nodes, result = self._fixed_nodes, run(problem)
        how = "Laplace's approximation" if nodes == 1 else f"quadrature with {nodes} nodes"
        is_accurate = adapts and self._takes_quadrature and not result._labels.caveat
        note = f"The random effects are integrated out by {how}."
        choice = Choice(nodes, self.nodes == AUTO, is_accurate, note) if self._is_approximate else None
        return replaced(result, _labels=replaced(result._labels, choice=choice))


class _Gaps(NamedTuple):
    """Measures the gaps at each fit's estimate. Where nothing can be measured, as after a failure, they are 0."""

    problem: Problem
    result: Fit

    def measured(self, *nodes: int, slope: bool = False) -> tuple[np.ndarray, Any]:
        """The weighted gaps (fits, rules, terms); and if `slope`, the last rule's gradients (fits, p)."""
        theta, function = self.result._flat(self.result._params), _Measure(nodes, slope)
        if self.result.status.ndim:
            found = run_each(function, self.problem, theta, None)
        else:
            found = jax.tree.map(lambda part: np.asarray(part)[None], controlled(function, self.problem, theta, None))
        return jax.tree.map(lambda part: np.nan_to_num(np.asarray(part, float), posinf=0, neginf=0), found)

    def least_rule(self, at_least: int, rules: list[int]) -> tuple[int | None, np.ndarray]:
        """The least rule from `at_least` on that is as good as exact in every fit, or None; and the best gaps found.

        Those gaps, (fits, terms), are by the finest rule that was measured. `rules` are those that memory allows.
        """
        is_judged = np.atleast_1d(np.asarray(self.result.status) != Status.UNBOUNDED)
        for rule, finer in itertools.pairwise(_RULES):
            if rule >= at_least:
                gaps = self.measured(rule, finer)[0]
                errors = np.abs(gaps[:, 1] - gaps[:, 0]).sum(axis=1)
                if (is_exact := np.all(errors[is_judged] <= _NEGLIGIBLE)) or finer not in rules:
                    return rule if is_exact else None, gaps[:, 1]
        return None, gaps[:, 1]

    def moves(self, nodes: int) -> tuple[np.ndarray, np.ndarray]:
        """A Newton step towards the integral's maximum, in standard errors; and what it would gain."""
        fits: Any = report.as_members(self.result)
        slopes, cov = self.measured(nodes, slope=True)[1], np.nan_to_num(fits.cov)
        steps = np.sum(cov * slopes[:, None], axis=-1)
        errors = np.sqrt(np.abs(np.diagonal(cov, 0, 1, 2)))
        return np.abs(steps) / np.where(errors > 0, errors, np.inf), np.sum(steps * slopes, axis=1) / 2


@dataclasses.dataclass(frozen=True)
class _Measure:
    """`_measure` with its settings. Unlike a closure it is equal for equal rules, so its programs are found again."""

    nodes: tuple[int, ...]
    slope: bool

    def __call__(self, problem: Problem, theta: Any, _: None) -> tuple[Any, Any]:
        return _measure(problem.model, problem.rows, theta, layout=problem.layout, nodes=self.nodes, slope=self.slope)


@kernel
def _measure(model: Any, rows: Rows, theta: Any, *, layout: Layout, nodes: Any, slope: bool) -> tuple[Any, Any]:
    data, weights, *_ = rows.as_chunk()
    terms, gradient = model._gaps(layout.unravel(theta), data, weights, nodes, slope)
    return terms * weights, gradient


def _with_nodes(problem: Problem, nodes: int) -> Problem:
    return replaced(problem, model=replaced(problem.model, nodes=nodes))


def _fit_accurately(first: Problem, run: Callable[[Problem], Fit]) -> tuple[int, Fit]:
    """The number of nodes, which a batch shares, and the fit with those. `first` is examined, and has one node."""
    model = first.model
    n_rows = model._count_rows(members.member_shapes(first.rows.data))
    rules = [rule for rule in _RULES if model._takes_quadrature and n_rows * rule**model._n_effects <= _MOST_NUMBERS]
    pauses = bool(rules) and first.plan.method.takes_hessian and first.max_steps > _STEPS_BEFORE_A_LOOK
    laplace = run(replaced(first, max_steps=np.int32(_STEPS_BEFORE_A_LOOK)) if pauses else first)
    gaps = _Gaps(first, laplace)
    if not rules:
        return 1, _flagged_if_poor(gaps)
    nodes, exact_gaps = gaps.least_rule(0, rules)
    # The pause found the approximation good, but the climb unfinished.
    if pauses and np.any(np.asarray(laplace.steps) >= _STEPS_BEFORE_A_LOOK) and _largest(exact_gaps) <= TOLERANCE:
        gaps = gaps._replace(result=run(first))
        nodes, exact_gaps = gaps.least_rule(0, rules)
    has_stalled = np.any(np.asarray(gaps.result.status) == Status.STALLED)
    if not has_stalled and _is_near(gaps, exact_gaps, nodes or rules[-1]):
        return 1, gaps.result
    # Where each term is nearly right so is the maximum, and a start there halves the steps. But a start on a bound
    # would never leave it, so every fit must have plainly converged.
    if np.abs(exact_gaps).max() <= _NEGLIGIBLE and not np.asarray(gaps.result.status).any():
        params = first.layout.assemble(gaps.result._params)
        first = replaced(first, start=map_arrays(members.Batched, params) if gaps.result.status.ndim else params)
    # Far from the maximum, a rule may need more nodes than any that can be had, and few enough at it.
    nodes = min(nodes or _FIXED_NODES[model._n_effects], rules[-1])
    while True:
        result = run(_with_nodes(first, nodes))
        needed = gaps._replace(result=result).least_rule(nodes, rules)[0] if nodes < _RULES[-1] else None
        if needed == nodes or nodes == rules[-1]:
            return nodes, result if needed else _flagged_if_inexact(gaps._replace(result=result), nodes)
        nodes = needed or rules[-1]


def _largest(gaps: np.ndarray) -> float:
    """The largest error in any fit's log-likelihood, from the gaps (fits, terms)."""
    return np.abs(gaps.sum(axis=1)).max()


def _is_near(gaps: _Gaps, exact_gaps: np.ndarray, nodes: int) -> bool:
    """Whether the integral is within the tolerance of Laplace's maximum, both there and at its own."""
    largest = _largest(exact_gaps)
    if not _NEGLIGIBLE < largest <= TOLERANCE or gaps.result.cov is None:
        return largest <= _NEGLIGIBLE
    gains = gaps.moves(nodes)[1]
    return bool(np.all((gains <= TOLERANCE / 2) & (exact_gaps.sum(axis=1) + gains <= TOLERANCE)))


def _flagged_if_poor(gaps: _Gaps) -> Fit:
    """Laplace's fit, with its deviations flagged if the integral's maximum is over a standard error away."""
    result = gaps.result
    moves = np.zeros((1, 1)) if result.cov is None else gaps.moves(_RULES[1])[0]
    if not (moves > 1).any():
        return result
    are_deviations = gaps.problem.layout.mask(gaps.problem.model._deviations, "")
    of_deviations = np.where(are_deviations, moves, -1)
    is_worst = of_deviations == of_deviations.max(axis=1, keepdims=True)
    entries = (of_deviations > 1) | (is_worst & (moves > 1).any(axis=1, keepdims=True))
    moved = shown([result.names[entry] for entry in np.flatnonzero((moves > 1).any(axis=0))], form=str)
    return flagged(
        result,
        entries,
        f"Laplace's approximation is poor for these data: the exact likelihood would move {moved} by more than a "
        "standard error. Its levels say too little each, as binary rows in small groups do. With one grouping "
        "factor, use quadrature, as with nodes=9; or keep fewer random effects.",
    )


def _flagged_if_inexact(gaps: _Gaps, nodes: int) -> Fit:
    """The fit by the largest rule that memory allows, flagged if one more node would change its log-likelihood."""
    terms = gaps.measured(nodes, nodes + 1)[0].sum(axis=2)
    is_inexact = (np.abs(terms[:, 1] - terms[:, 0]) > TOLERANCE) & np.atleast_1d(gaps.result.converged)
    if not is_inexact.any():
        return gaps.result
    entries = is_inexact[:, None] & gaps.problem.layout.mask(gaps.problem.model._deviations, "")
    reason = f"Even {nodes} nodes do not give the integral over the random effects. The data hardly bound their spread."
    return flagged(gaps.result, entries, reason)
