"""What the densities share whose one parameter is a rate, and whose statistics are a weight and a sum."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from likelihax.densities.counts import total_logs, total_logs_change
from likelihax.densities.elementwise import Elementwise
from likelihax.densities.groups import ratio
from likelihax.engine.parameters.constraints import Constraint, positive
from likelihax.support.execution.control import xp
from likelihax.support.inputs.by_name import remembers_columns
from likelihax.support.trees import Tree


@remembers_columns
class RateParams(NamedTuple):
    rate: Array


class Exposure(NamedTuple):
    """The sufficient statistics of a rate, whose log-likelihood is Σ (events·log rate − time·rate) + constant."""

    events: Array
    time: Array
    constant: Array


class Rate(Elementwise):
    """The closed form of `Poisson` and `Exponential`: the rate is events over time."""

    Params: ClassVar[Any] = RateParams
    ranges: ClassVar[Mapping[str, Constraint]] = {"rate": positive()}
    takes_sparse: ClassVar[bool] = True
    in_numpy = True

    def estimate(self, statistics: Exposure) -> RateParams:
        events, time, _ = statistics
        return RateParams(ratio(events, time, xp.where(events > 0, np.inf, xp.ones_like(events))))

    def start(self, statistics: Exposure) -> RateParams:
        """Each class's rate, pooled with that of an average class so that it is positive and finite."""
        events, time = (part + xp.mean(part, axis=0) for part in statistics[:2])
        return RateParams(xp.where(events == 0, 1, ratio(events, time, 1)))

    def log_total(self, params: Tree, statistics: Exposure) -> Array:
        events, time, constant = statistics
        return total_logs(events, params.rate) - xp.sum(time * params.rate) + constant

    def log_total_change(self, params: Tree, statistics: Exposure, direction: Tree) -> tuple[Tree, Tree]:
        slope, change = total_logs_change(statistics.events, params.rate, direction.rate)
        return RateParams(slope - statistics.time), RateParams(change)

    def faults(self, params: Tree, statistics: Exposure) -> tuple[RateParams, RateParams]:
        events, time, _ = statistics
        return RateParams((time == 0) & (events > 0)), RateParams((time == 0) & (events == 0))
