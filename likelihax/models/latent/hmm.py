"""Hidden Markov models."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from likelihax.densities.base import Density, used_rows
from likelihax.densities.groups import Groups
from likelihax.engine.data.members import with_batch_axis
from likelihax.engine.parameters.constraints import Constraint, simplex
from likelihax.engine.parameters.penalties import Penalty, Pseudocounts
from likelihax.engine.protocol import ColumnNames
from likelihax.engine.status import Status
from likelihax.models import chain
from likelihax.models.classifier import known_groups
from likelihax.models.latent.base import Latent, LatentStatistics
from likelihax.models.sequential import Sequential, as_static, held_where
from likelihax.models.supervised import require_single
from likelihax.support.execution.control import synchronous, xp
from likelihax.support.inputs.arrays import as_matrix, row_weights, with_columns
from likelihax.support.inputs.by_name import reads_rows, remembers_columns
from likelihax.support.inputs.sequences import Sequences, as_lengths, sequences
from likelihax.support.inputs.settings import setting, whole_number
from likelihax.support.numerics.special import safe_log
from likelihax.support.trees import Tree, is_traced, node, replaced, static


@remembers_columns
class HMMParams(NamedTuple):
    """The parameters of an `HMM`: the first state's probabilities (K,), `transition[from, to]`, and the density's."""

    start: Array
    transition: Array
    density: Tree


@node
class HMM(Sequential, Latent):
    """A hidden Markov model: p(x) = Σ over paths s of start(s₀)·Π transition(sₜ₋₁, sₜ)·Π density(xₜ; sₜ).

    A row of the data is a whole sequence. On `sequences(observations)` it is fitted by Baum-Welch. On
    `sequences(observations, states)` the likelihood is p(x, s), whose maximum has a closed form.

    Args:
        density: The distribution of a step given its state, such as `lhx.Gaussian()`.
        n_states: The number of states, K.
        smoothing: A pseudocount that is added to every table of probabilities.
        allowed: (K, K) booleans. A transition stays 0 if `allowed[from, to]` is False. Where the states are hidden,
            so does one that is exactly 0 in the starting values.
        missing: Whether a NaN is a missing value, and not an error.
        penalty: A penalty on the parameters.

    >>> model = lhx.HMM(lhx.Poisson(), 2)
    >>> data = lhx.sequences([[1, 3, 2, 20, 30], [25, 2]], [[0, 0, 0, 1, 1], [1, 0]])
    >>> params = lhx.fit(model, None, data).params
    >>> params.transition.tolist(), model.decode(params, lhx.sequences([[0, 19, 4]])).tolist()
    ([[0.667, 0.333], [0.5, 0.5]], [[0, 1, 0]])
    """

    density: Density
    n_states: int = static()
    _: KW_ONLY
    smoothing: Any = 0.0
    allowed: Any = static(default=None)
    missing: bool = static(default=False)
    penalty: Any = None
    hidden: bool = static(default=True, init=False)
    _allowed_starts: Any = static(default=None, init=False)

    Params: ClassVar[Any] = HMMParams
    noun: ClassVar[str] = "state"

    def __post_init__(self) -> None:
        self._take_density()
        object.__setattr__(self, "n_states", whole_number("n_states", self.n_states, 1))
        object.__setattr__(self, "smoothing", setting("smoothing", self.smoothing))
        self._take_allowed()
        if (stuck := np.flatnonzero(~self._allowed.any(axis=1))).size:
            raise ValueError(f"allowed lets state {stuck[0]} go nowhere. Allow it at least to stay where it is.")

    @reads_rows
    def __call__(self, params: HMMParams, data: Any) -> Array:
        data = self.convert(data)[0]
        recursion = chain.log_partition if data.labels is None else chain.path_scores
        return recursion(*self._potentials(params, data), data)

    @synchronous
    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> HMMParams:
        """Starting values: from the states if they are given, and else from k-means++ on the steps, seeded by `key`."""
        data = self.convert(data)[0]
        model = self.bind(with_batch_axis(data), used_rows(weights, len(data)), None)
        x = as_matrix(data.steps, "X")
        weights = data.per_step(row_weights(weights, xp.zeros(len(data), x.dtype)))
        if data.labels is None:
            groups = model._clusters(x, weights, key)
        else:
            groups = known_groups(data.labels, weights, self.n_states)
        return model._start_from(x, groups, (groups.counts, chain.transition_counts(groups.membership, data)))

    @synchronous
    def sample(self, params: HMMParams, key: Array, lengths: Any, *, labels: bool = False, **options: Any) -> Sequences:
        """Draw one sequence for each length, with its states if `labels` is set. Options go to the density."""
        require_single(params.start, 1)
        params, lengths = jax.tree.map(xp.asarray, params), as_lengths(lengths)
        blank = sequences(np.zeros(lengths.sum()), lengths=lengths)
        path_key, step_key = jax.random.split(key)
        states = _drawn_states(params, blank, path_key)
        return blank.holding(self.density.draw(params.density, step_key, states, **options), states if labels else None)

    def _simulated(self, params: HMMParams, data: Sequences, key: Array) -> Sequences:
        """Sequences of the same lengths, drawn from the model. A step that had no label gets none."""
        path_key, step_key = jax.random.split(key)
        states = _drawn_states(params, data, path_key)
        labels = None if data.labels is None else xp.where(data.labels < 0, data.labels, states)
        return data.holding(self.density._drawn_like(params.density, step_key, states, data.steps), labels)

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """Probabilities that sum to 1, with impossible starts and transitions held; and the density's constraints."""
        starts, transitions = self._possible
        zeros = held_where("start", ~starts) | held_where("transition", ~transitions)
        return {"start": simplex(), "transition": simplex(), **zeros, **self._density_constraints}

    @property
    def own_penalties(self) -> tuple[Penalty, ...]:
        """The density's penalties, and the pseudocounts of `smoothing`."""
        return (*super().own_penalties, Pseudocounts(self.smoothing))

    @property
    def remedies(self) -> Mapping[Status, str]:
        """This model's advice for each `Status`, in place of the general one."""
        if self.hidden:
            return super().remedies
        return {
            Status.UNBOUNDED: f"In state {{classes}} the steps have no spread. {self.density.collapse_remedy}",
            Status.SINGULAR: "State {classes} is never seen, or never left. Give the model smoothing=1, or more data.",
        }

    def convert(self, data: Any) -> tuple[Sequences, ColumnNames]:
        """The sequences with their columns in the density's order, and the names of those columns."""
        data = in_order_of(self.density, super().convert(data)[0])
        return data, data.columns

    def bind(self, data: Sequences, used: Any, params: Tree) -> Self:
        """The model with its density sized to the data. With hidden states, zeros in the start's tables stay 0."""
        if not is_traced(data.owners):
            used = np.take_along_axis(used, data.owners, axis=1)
        elif not is_traced(data.steps):
            used = np.ones((1, 1), bool)
        density = self.density.sized(with_columns(data.steps, batched=True), used, getattr(params, "density", None))
        model = replaced(self, density=density, hidden=data.labels is None)
        tables = [getattr(params, name, None) for name in ("start", "transition")]
        if not all(isinstance(table, np.ndarray | jax.Array) for table in tables) or is_traced(tables):
            return model
        start, transition = map(np.asarray, tables)
        if (start.shape, transition.shape) != (self._allowed.shape[:1], self._allowed.shape):
            return model
        if transition[~self._allowed].any():
            raise ValueError("params gives a probability to a transition that `allowed` forbids. Set it to 0.")
        if not model.hidden:
            return model
        return replaced(model, allowed=as_static(transition != 0), _allowed_starts=as_static(start != 0))

    def statistics(self, data: Sequences, weights: Array) -> LatentStatistics:
        """The statistics that need no E step: all if the states are labelled, or else only the density's reference."""
        x, weights = as_matrix(data.steps, "X", weights), data.per_step(weights)
        reference = self._reference(x, weights)
        if data.labels is None:
            return LatentStatistics((), None, reference)
        groups = known_groups(data.labels, weights, self.n_states)
        return self._counted(x, data, groups, chain.transition_counts(groups.membership, data), reference)

    def expect(
        self, params: HMMParams, data: Sequences, weights: Array, statistics: LatentStatistics
    ) -> tuple[Array, LatentStatistics]:
        """EM's E step: the summed log-likelihood, and the expected statistics under `params`."""
        loglik, (membership, transitions) = chain.expected_counts(*self._potentials(params, data), data, weights)
        x = as_matrix(data.steps, "X", params)
        return loglik, self._counted(x, data, Groups(membership), transitions, statistics.reference)

    def redundant(self, params: HMMParams, data: Sequences, weights: Array) -> HMMParams:
        """A mask of the entries that stand for a hidden class that has no weight, or that repeats another."""
        entering = xp.max(xp.where(xp.eye(self.n_states, dtype=bool), params.start, params.transition), axis=0)
        states = self.hidden & self._redundant(self._step_scores(params, data)[0], data.per_step(weights), entering)
        no_entries = jax.tree.map(lambda leaf: xp.zeros(leaf.shape, bool), params)
        return no_entries._replace(transition=no_entries.transition | states[:, None])

    @property
    def _n_classes(self) -> int:
        return self.n_states

    @property
    def _possible(self) -> tuple[Any, ...]:
        return np.array(self._allowed_starts or (True,) * self.n_states), self._allowed

    def _counted(
        self, x: Any, data: Sequences, groups: Groups, transitions: Array, reference: Tree
    ) -> LatentStatistics:
        """The statistics, from each step's weight in each state and the counts of the transitions."""
        starts = data.firsts.astype(transitions.dtype) @ groups.membership
        return LatentStatistics((starts, transitions), self.density.class_statistics(x, groups), reference)

    def _step_scores(self, params: HMMParams, data: Sequences) -> tuple[Array, Array, Array]:
        """The logs of each step's density in each state (T, K), of the start, and of the transitions."""
        scores = self.density.class_log_prob(params.density, as_matrix(data.steps, "X", params))
        return scores, safe_log(params.start), safe_log(params.transition)


def in_order_of(density: Density, data: Sequences) -> Sequences:
    """The steps as the density reads them: dense if it must have that, and in its order if it knows columns by name."""
    names = getattr(density, "names", None)
    if names is None:
        density.read(data.steps, "X")
    elif data.columns != names:
        if set(data.columns or ()) != set(names):
            raise ValueError(f"Columns names {list(names)}, so each sequence must be a data frame with just those.")
        return data.select(names)
    return data


def _drawn_states(params: HMMParams, data: Sequences, key: Array) -> Array:
    """(T,): a path of the Markov chain for each sequence, drawn without regard to its observations."""
    scores = xp.where(data.firsts[:, None], safe_log(params.start), 0)
    return chain.find_paths(scores, safe_log(params.transition), data, key)[0]
