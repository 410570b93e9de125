"""The Poisson distribution."""

from types import MappingProxyType
from typing import Any, ClassVar

import jax
from jax import Array

from likelihax.densities.base import Natural
from likelihax.densities.counts import count_logs, product_outside
from likelihax.densities.family import Jet, MeanFamily, Response
from likelihax.densities.groups import Groups
from likelihax.densities.quasi import AMOUNTS, Quasi, log_peak_of_amount
from likelihax.densities.rates import Exposure, Rate
from likelihax.support.execution.control import xp
from likelihax.support.inputs.sparse import Matrix, row_sums, weighted_total
from likelihax.support.inputs.values import Allowed, whole_counts
from likelihax.support.numerics.incomplete import Tails, gamma_tails
from likelihax.support.numerics.links import UP_TO_THE_EDGE, Parameter
from likelihax.support.numerics.special import excess, log_factorial, log_poisson_peak
from likelihax.support.trees import Tree, node


@node
class PoissonFamily(MeanFamily):
    links = MappingProxyType({"mean": "log"})
    discrete = True
    support = whole_counts(
        "whole counts of at least 0", "For rates, pass the counts, with log(exposure) as the offset."
    )

    def constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return log_poisson_peak(y)

    def kernel(self, response: Response, mean: Parameter) -> Array:
        """log p(y) less its peak, at μ = y, so that no large terms cancel."""
        y = response.y
        return -xp.where(y == 0, mean.value, y * excess(mean.where_counted(y).log - response.log_y))

    def written_jet(self, response: Response, mean: Parameter) -> Jet:
        expected = mean.value
        return Jet([response.y - expected], [[expected]])

    @property
    def quasi(self) -> MeanFamily:
        return QuasiPoisson()

    def inner_tails(self, response: Response, mean: Parameter) -> Tails:
        return gamma_tails(xp.log1p(response.y), mean.log)[::-1]

    def variance_at(self, mean: Array, dispersion: Any) -> Array:
        return mean

    def sample(self, key: Array, mean: Array, *, trials: Any = 1) -> Array:  # type: ignore[override]
        return jax.random.poisson(key, mean)

    def rough_first(self, response: Response) -> Array:
        return response.y + 0.5


@node
class QuasiPoisson(Quasi, PoissonFamily):
    """The Poisson kernel for responses that are not whole."""

    support = AMOUNTS

    def constant(self, y: Array, trials: Any, log_y: Array) -> Any:
        return log_peak_of_amount(y)


POISSON = PoissonFamily()


@node
class Poisson(Rate):
    """Independent columns of counts: log p(x) = Σⱼ xⱼ log rateⱼ − rateⱼ − log xⱼ!.

    The data may be a sparse matrix. With `missing=True`, NaN marks a missing value.

    >>> lhx.fit(lhx.Poisson(), None, [1, 0, 4, 3]).params.rate.tolist()
    [2.0]
    """

    family = POISSON
    allowed: ClassVar[Allowed] = whole_counts(
        "whole counts of at least 0 for Poisson", "For real values, use Gamma or Gaussian."
    )
    zero_remedy: ClassVar[str] = (
        'Give the rates a floor, as in constraints={"density.rate": lhx.interval(0.01, math.inf)}, or use Multinomial.'
    )

    def parameters(self, params: Tree) -> tuple[Parameter, ...]:
        return (Parameter(UP_TO_THE_EDGE, params.rate),)

    def log_prob(self, params: Tree, x: Matrix, absent: Matrix | None) -> Array:
        """(n, K) log-densities, summed over the columns by matrix products, which keep sparse data sparse."""
        (mean,) = self.parameters(params)
        return count_logs(x, mean.log) - product_outside(absent, mean.value.T) - row_sums(x, log_factorial)[:, None]

    def summarise(self, x: Matrix, absent: Matrix | None, groups: Groups) -> Exposure:
        events, time = xp.broadcast_arrays(groups.sums(x), groups.sums_outside(absent))
        return Exposure(events, time, -weighted_total(groups.weights, x, log_factorial))

    def natural(self, params: Tree) -> Natural:
        return Natural(xp.log(params.rate), -xp.sum(params.rate, axis=1))
