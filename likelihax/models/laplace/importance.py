"""How far Laplace's approximation is from the integral, by importance sampling from its own Gaussian."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.models.laplace.joint import Joint
from likelihax.models.laplace.structure import Structure
from likelihax.support.execution.control import loop

ROUNDS = 16  # of draws, from whose differences comes the Monte Carlo error
_PAIRS_AT_ONCE = 4  # Each draw is mirrored in the mode, which cancels the density's skew.
DRAWS_A_TURN = 2 * _PAIRS_AT_ONCE
# The weights have degenerated if their effective number is below this, or below this share of the draws.
_FEWEST_EFFECTIVE, _LEAST_SHARE = 10, 0.02
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(8)


class Sample(NamedTuple):
    """What importance sampling found, for each fit."""

    gaps: Any  # (..., ROUNDS + 1): log mean weight, added over the blocks; of all the rounds, and then without each
    effective: Any  # the number of draws that the weights are worth; of many blocks, the harmonic mean
    draws: Any

    @property
    def is_degenerate(self) -> Any:
        return ~((self.effective >= _FEWEST_EFFECTIVE) & (self.effective >= _LEAST_SHARE * self.draws))


def jackknife(values: Any) -> tuple[Any, Any]:
    """The bias-corrected estimate and its standard error. The last axis has it from all rounds, then without each."""
    whole, left_out = values[..., 0], values[..., 1:]
    with np.errstate(invalid="ignore"):
        return whole + (ROUNDS - 1) * (whole - left_out.mean(axis=-1)), left_out.std(axis=-1) * (ROUNDS - 1) ** 0.5


def _rise(joint: Joint, mode: Array, step: Array) -> Array:
    """f(û + step) − f(û) in each independent block, so that each has weights of its own, which degenerate later.

    The user's terms may be summed already, so the blocks' shares are integrals of the gradient along the step.
    """
    structure = joint.structure
    if structure.n_blocks == 1:
        return (joint.value(mode + step) - joint.value(mode))[None]

    def add_node(total: Array, node: tuple[Any, Any]) -> tuple[Array, None]:
        fraction, weight = node
        return total + weight * joint.gradient(mode + fraction * step), None

    nodes = ((_NODES + 1) / 2).astype(mode.dtype), (_NODE_WEIGHTS / 2).astype(mode.dtype)
    return _by_block(structure, jax.lax.scan(add_node, 0 * step, nodes)[0] * step)


def _by_block(structure: Structure, values: Array) -> Array:
    """The sum of the values in each independent block, along the first axis."""
    if structure.n_blocks == 1:
        return jnp.sum(values, axis=0, keepdims=True)
    return jax.ops.segment_sum(values, structure.blocks, structure.n_blocks)


def sample_weights(joint: Joint, mode: Array, key: Array, turns: Any) -> Sample:
    """Importance sampling with `turns` times `DRAWS_A_TURN` draws, where `turns` is a multiple of `ROUNDS`."""
    factor, structure = joint.factor(mode), joint.structure

    def add_turn(state: tuple[Any, ...]) -> tuple[Any, ...]:
        turn, log_sums, log_squares = state
        normals = jax.random.normal(jax.random.fold_in(key, turn), (len(mode), _PAIRS_AT_ONCE), mode.dtype)
        steps = factor.correlated(normals).T
        rises = jax.vmap(lambda step: _rise(joint, mode, step))(jnp.concatenate([steps, -steps]))
        log_weights = rises + jnp.tile(_by_block(structure, normals[structure.band.ranks] ** 2).T / 2, (2, 1))
        log_weights = jnp.where(
            jnp.isnan(log_weights), -np.inf, log_weights
        )  # A draw outside the support has no density.
        round_sum = jnp.logaddexp(log_sums[turn % ROUNDS], jax.nn.logsumexp(log_weights, axis=0))
        log_squares = jnp.logaddexp(log_squares, jax.nn.logsumexp(2 * log_weights, axis=0))
        return turn + 1, log_sums.at[turn % ROUNDS].set(round_sum), log_squares

    def effective(log_sums: Array, log_squares: Array) -> Array:
        return 1 / jnp.mean(jnp.exp(log_squares - 2 * jax.nn.logsumexp(log_sums, axis=0)))

    def is_unfinished(state: tuple[Any, ...]) -> Array:
        """Weights that are hopeless a quarter of the way stop there, which saves a fifth of a long chain's fit."""
        return (state[0] < turns) & ((4 * state[0] != turns) | (4 * effective(*state[1:]) >= _FEWEST_EFFECTIVE))

    nothing = jnp.full((ROUNDS, structure.n_blocks), -np.inf, mode.dtype)
    turn, log_sums, log_squares = loop(is_unfinished, add_turn, (np.int32(0), nothing, nothing[0]))
    total, draws = jax.nn.logsumexp(log_sums, axis=0), (turn * DRAWS_A_TURN).astype(mode.dtype)
    whole = jnp.sum(total - jnp.log(draws))
    left_out = jnp.sum(jnp.log1p(-jnp.exp(log_sums - total)) - np.log1p(-1 / ROUNDS), axis=1)
    return Sample(jnp.append(whole, whole + left_out), effective(log_sums, log_squares), draws)
