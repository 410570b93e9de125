"""What a formula's fit keeps, so that nothing is passed twice."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from likelihax.engine.hooks import Inputs
from likelihax.engine.parameters.penalties import Function, as_penalties
from likelihax.frames.design.assembly import members_of
from likelihax.frames.design.design import Design, Rows
from likelihax.frames.design.groups import Grouping, size_classes
from likelihax.inference.weights import are_whole
from likelihax.models.regression.mixed.mixed import MOST_MIXED_IN_TURN
from likelihax.support.inputs.arrays import owned
from likelihax.support.inputs.frames import Frame


class Snapshot(NamedTuple):
    native: Any  # a copy of the frame
    rows: Rows  # those that have any weight
    members: np.ndarray  # each row's group; 0 without `by`
    options: Mapping[str, Any]  # of the fit, with its start as "params"

    @classmethod
    def of(cls, frame: Frame, rows: Rows, grouping: Grouping | None, options: Mapping[str, Any]) -> "Snapshot":
        rows = rows.with_weight()
        return cls(
            frame.copied(), rows, members_of(rows, grouping), {**options, "params": owned(options.get("params"))}
        )

    @property
    def frame(self) -> Frame:
        return Frame(self.native)

    @property
    def weights(self) -> np.ndarray:
        return self.rows.counts

    def weight_kind(self, design: Design) -> str:
        """The design's; or if an old file has none, what "auto" means for all of these rows."""
        are_draws = not are_whole(self.weights) if design.weight_kind is None else design.weight_kind == "sampling"
        return "sampling" if are_draws else "frequency"

    @property
    def function_penalty(self) -> Any:
        """A `Fit` keeps the other kinds."""
        return [own for own in as_penalties(self.options.get("penalty")) if isinstance(own, Function)] or None

    def size_classes(self, design: Design, grouping: Grouping) -> list[np.ndarray]:
        """The groups stay together if anything but their rows has their axis, or depends on them all."""
        inputs, counts = Inputs.of(design.model), np.bincount(self.members, minlength=len(grouping.keys))
        if self.options.get("over", "data") != "data" or inputs.bind > inputs.check_data:
            return [np.arange(len(counts))]
        return size_classes(counts * (self.rows.width + 1), MOST_MIXED_IN_TURN if design.groupings else 0)

    def of_members(self, chosen: np.ndarray) -> "Snapshot":
        """They are in order."""
        own = np.flatnonzero(np.isin(self.members, chosen))
        return self._replace(rows=self.rows.take(own), members=np.searchsorted(chosen, self.members[own]))

    def of_member(self, member: int) -> "Snapshot":
        options = {name: value for name, value in self.options.items() if name not in ("batch_size", "progress")}
        return self.of_members(np.array([member]))._replace(options=options)
