"""What the HMM and the CRF share: their data, their forbidden transitions, and their predictions."""

from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.engine.parameters.constraints import Constraint, fixed
from likelihax.engine.protocol import ColumnNames
from likelihax.models import chain
from likelihax.models.classifier import labels_below
from likelihax.models.supervised import Reader, require_single
from likelihax.support.execution.control import xp
from likelihax.support.inputs.arrays import matrix_shape, with_columns
from likelihax.support.inputs.by_name import reads_rows
from likelihax.support.inputs.sequences import Sequences
from likelihax.support.inputs.values import RowError
from likelihax.support.trees import Tree, is_traced, map_arrays


class Sequential(Reader):
    """A chain of states over the steps of sequences. A subclass gives `_step_scores`, and gets the predictions."""

    allowed: Any

    @property
    def _n_classes(self) -> int:
        raise NotImplementedError

    def _step_scores(self, params: Tree, data: Sequences) -> tuple[Array, Array, Array]:
        """The scores of each state at each step (T, K), of starting in it (K,), and of each transition (K, K)."""
        raise NotImplementedError

    @reads_rows
    def posterior(self, params: Tree, data: Sequences) -> Sequences:
        """p(state | its whole sequence): `result[i]` is (length, K), and `result.steps` holds all end to end.

        Labels in `data` are not used. A sequence that has no possible path is NaN, with a warning.
        """
        return self._for_each_step("_marginals", params, data)

    @reads_rows
    def decode(self, params: Tree, data: Sequences) -> Sequences:
        """The most probable path of each sequence, by Viterbi's recursion, in the form that `posterior` has.

        A sequence that has no possible path is −1 throughout, with a warning.
        """
        return self._for_each_step("_paths", params, data)

    def convert(self, data: Any) -> tuple[Sequences, ColumnNames]:
        """The user's data as arrays, and the names of the columns."""
        if not isinstance(data, Sequences):
            raise ValueError(
                f"{type(self).__name__} takes lhx.sequences(list_of_arrays) or lhx.sequences(list_of_arrays, "
                "list_of_labels) as its data. For a single sequence x, pass lhx.sequences([x])."
            )
        return data, data.columns

    def n_rows(self, data: Sequences) -> int:
        """The number of sequences, each of which is one row to the engine."""
        if len(data.owners.shape) != 1:
            raise ValueError("These sequences are a batch. Use lhx.fit_batch, or jax.vmap.")
        matrix_shape(data.steps, "The array of steps")
        return data.count

    def n_obs(self, data: Sequences, weights: Array) -> Array:
        """The weighted number of steps in all the sequences."""
        return xp.sum(weights * data.lengths)

    def check_data(self, data: Sequences, used: Any, columns: ColumnNames, params: Tree = None) -> None:
        """Raise `ValueError` for a bad value in the rows that are `used`."""
        used_steps = np.broadcast_to(used, len(data))[data.owners]
        try:
            self._check_inputs(with_columns(data.steps), used_steps, columns, params)
            if data.labels is not None:
                labels_below(self._n_classes).require(data.labels, "labels", used_steps)
        except RowError as error:
            raise ValueError(
                str(error).replace(f"row {error.row}", _locate(data, error.row), 1).replace("that row", "that sequence")
            ) from None
        if data.labels is not None:
            codes = np.where(used_steps, data.labels, 0).astype(int)
            used_transitions = used_steps[1:] & (np.diff(data.owners) == 0)
            if (bad := np.flatnonzero(used_transitions & ~self._allowed[codes[:-1], codes[1:]])).size:
                raise ValueError(
                    f"labels goes from {codes[bad[0]]} to {codes[bad[0] + 1]} at {_locate(data, bad[0] + 1)}, which "
                    "`allowed` forbids. Correct the labels, or allow that transition."
                )

    def _take_allowed(self) -> None:
        """Check the `allowed` field, and store it as tuples so that it can be hashed."""
        if self.allowed is None:
            return
        mask, size = np.asarray(self.allowed), self._n_classes
        if mask.shape != (size, size) or not np.isin(mask, (0, 1)).all():
            raise ValueError(f"allowed[from, to] must be True or False, with shape {(size, size)}; got {mask!r:.200}.")
        object.__setattr__(self, "allowed", as_static(mask))

    @property
    def _allowed(self) -> np.ndarray:
        return np.ones((self._n_classes,) * 2, bool) if self.allowed is None else np.array(self.allowed)

    def _potentials(self, params: Tree, data: Sequences) -> tuple[Array, Array]:
        """The (T, K) scores of the steps, with the start's added to each first one, and the (K, K) of transitions."""
        scores, start, transitions = self._step_scores(jax.tree.map(xp.asarray, params), data)
        return scores + xp.where(data.firsts[:, None], start, 0), transitions.astype(scores.dtype)

    def _marginals(self, params: Tree, data: Sequences) -> tuple[Array, Array]:
        return chain.marginals(*self._potentials(params, data), data.holding(None))

    def _paths(self, params: Tree, data: Sequences, key: Array | None = None) -> tuple[Array, Array]:
        return chain.find_paths(*self._potentials(params, data), data.holding(None), key)

    def _for_each_step(self, recursion: str, params: Tree, data: Any, *options: Any) -> Sequences:
        """The result of the method named `recursion` on checked sequences, as sequences of the same lengths."""
        require_single(params.start, 1)
        data, columns = self.convert(data)
        self.n_rows(data)
        given, n_columns = matrix_shape(data.steps, "The array of steps")[1], self._n_columns(params)
        if n_columns not in (None, given):
            raise ValueError(f"These steps have {given} columns, but the model was fitted on {n_columns}. Pass those.")
        unlabelled = data.holding(data.steps)
        if not is_traced((unlabelled, params)):
            self.check_data(map_arrays(np.asarray, unlabelled), True, columns, map_arrays(np.asarray, params))
        return data.holding(self._predicted(recursion, params, unlabelled, *options, rows="sequences"))


def as_static(mask: np.ndarray) -> Any:
    """A boolean array as nested tuples."""
    return tuple(map(as_static, mask)) if mask.ndim else bool(mask)


def held_where(path: str, mask: np.ndarray) -> dict[str, Constraint]:
    """Constraints that fix the entries of `path` in the mask."""
    return {f"{path}[{','.join(map(str, index))}]": fixed() for index in np.argwhere(mask)}


def _locate(data: Sequences, position: int) -> str:
    """The step at this position among all the steps, in words for an error message."""
    sequence = data.owners[position]
    return f"sequence {sequence}, step {position - np.searchsorted(data.owners, sequence)}"
