"""Each row's log-likelihood under a family, and its derivatives in the parameters: written out, or automatic."""

import itertools
from typing import Any

import jax
from jax import Array

from likelihax.densities.censoring import Censored
from likelihax.densities.family import Family, Jet, Response
from likelihax.support.execution.control import xp
from likelihax.support.execution.kernels import elementwise
from likelihax.support.numerics.links import Link, Parameter


def log_likelihood(family: Family, response: Response, censored: Censored | None, *parameters: Parameter) -> Array:
    """Each row's log-likelihood, with its censoring if there is any."""
    if censored is None:
        return family.kernel(response, *parameters) + response.constant
    return censored.log_likelihood(family, response, *parameters)


def of_rows(family: Family, response: Response, censored: Censored | None, *parameters: Parameter) -> Jet:
    """Each row's first two derivatives in the linear predictors: the family's own if it has them, else automatic."""
    written = family.jet(response, *parameters) if censored is None else None
    links, etas = zip(*parameters, strict=True)
    return written or _automatic(response, censored, etas, family=family, links=links)


@elementwise
def _automatic(
    response: Response, censored: Censored | None, etas: tuple[Array, ...], *, family: Family, links: tuple[Link, ...]
) -> Jet:
    """The derivatives by nested forward mode. Every pair of directions goes through one trace of the family."""
    count, dtype = len(etas), etas[0].dtype
    pairs = list(itertools.combinations_with_replacement(range(count), 2))

    def along(direction: Array, function: Any, point: tuple[Array, ...]) -> Any:
        return jax.jvp(function, point, tuple(direction[i] + xp.zeros_like(eta) for i, eta in enumerate(point)))

    def rows(*point: Array) -> Array:
        return log_likelihood(family, response, censored, *map(Parameter, links, point))

    def first_and_second(directions: Array) -> Any:
        return along(directions[1], lambda *point: along(directions[0], rows, point)[1], etas)

    slopes, seconds = jax.vmap(first_and_second)(xp.eye(count, dtype=dtype)[xp.array(pairs)])
    positions = [[pairs.index((min(i, j), max(i, j))) for j in range(count)] for i in range(count)]
    return Jet(
        [slopes[positions[i][i]] for i in range(count)], [[-seconds[position] for position in row] for row in positions]
    )
