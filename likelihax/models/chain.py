"""The recursions of a linear chain, which the HMM and the CRF share. They know nothing of either.

All sequences run as one chain, which starts afresh at each first step. A path's score is the sum of `scores` (T, K) at
its states and of `links` (K, K) at its transitions; −∞ forbids either.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from likelihax.models.classifier import at_labels
from likelihax.support.linalg import across, matmul
from likelihax.support.sequences import Sequences
from likelihax.support.trees import in_any_member


class Sweep(NamedTuple):
    terms: Array  # (T,): they sum, over a sequence, to its log Z
    marginals: Array  # (T, K)
    expected: Callable[[Array], Array]  # for a (K, K) table, (T,): its mean over the transitions into each step


def _forward_scaled(scores: Array, links: Array, firsts: Array) -> tuple[Array, Callable[[], Sweep]]:
    """In probabilities, normalised at each step: ten times as fast as logs."""
    peaks, top = stop_gradient(across(jnp.maximum, scores)), stop_gradient(jnp.max(links))
    evidence = jnp.where(peaks[:, None] == -jnp.inf, 1, jnp.exp(scores - jnp.maximum(peaks, _never(peaks))[:, None]))
    transition, ones = jnp.exp(links - top), jnp.ones_like(scores[0])

    def propagate(matrix: Array, resets: Array, reverse: bool) -> Array:
        """What the steps before each, or after it, say of its state. The two directions can run side by side."""

        def advance(joint: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            message = jnp.where(step[1], 1, jnp.sum(joint[:, None] * matrix, axis=0) / jnp.sum(joint))
            return step[0] * message, message

        return jax.lax.scan(advance, ones, (evidence, resets), reverse=reverse)[1]

    joints = evidence * propagate(transition, firsts, reverse=False)
    totals = across(jnp.add, joints)
    terms = jnp.log(totals) + peaks + jnp.where(firsts, 0, top)

    def sweep() -> Sweep:
        futures = propagate(transition.T, jnp.roll(firsts, -1), reverse=True)
        futures /= across(jnp.add, joints * futures)[:, None]
        before = jnp.where(firsts[:, None], 0, jnp.roll(joints / totals[:, None], 1, axis=0))
        after = evidence * futures
        return Sweep(terms, joints * futures, lambda table: across(jnp.add, matmul(before, transition * table) * after))

    return terms, sweep


def _never(like: Array) -> float:
    """A score that stands for −∞, with finite derivatives."""
    return -math.sqrt(jnp.finfo(like.dtype).max)


def _filter_in_logs(scores: Array, links: Array, firsts: Array, combine: Callable[..., Array]) -> tuple[Array, Array]:
    def advance(belief: Array, step: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        joint = step[0] + jnp.where(step[1], 0, combine(belief[:, None] + links, axis=0))
        total = combine(joint, axis=0)
        return joint - total, (joint - total, total)

    return jax.lax.scan(advance, jnp.zeros_like(scores[0]), (scores, firsts))[1]


def _log_sum_exp(values: Array, axis: int) -> Array:
    """For finite values, without the cases that make the general one slow in a loop."""
    peak = stop_gradient(jnp.max(values, axis=axis, keepdims=True))
    return jnp.log(jnp.sum(jnp.exp(values - peak), axis=axis)) + jnp.squeeze(peak, axis)


def _floored(*arrays: Array) -> list[Array]:
    return [jnp.where(array < _never(array), _never(array), array) for array in arrays]


def _forward_in_logs(scores: Array, links: Array, firsts: Array) -> tuple[Array, Callable[[], Sweep]]:
    scores, links = _floored(scores, links)
    beliefs, totals = _filter_in_logs(scores, links, firsts, _log_sum_exp)
    impossible = totals < _never(totals) / 2
    terms = jnp.where(impossible, -jnp.inf, totals)

    def sweep() -> Sweep:
        def retreat(future: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            return jnp.where(step[1], 0, _log_sum_exp(links + (step[0] + future), axis=1)), future

        # An impossible sequence has no posterior, but must keep finite numbers in case its weight is 0.
        scaled = jnp.where(impossible[:, None], 0, scores - totals[:, None])
        futures = jax.lax.scan(retreat, jnp.zeros_like(scores[0]), (scaled, firsts), reverse=True)[1]
        futures -= _log_sum_exp(beliefs + futures, axis=1)[:, None]

        @jax.checkpoint  # A gradient would otherwise keep K² numbers for each step.
        def expected(table: Array) -> Array:
            pairs = jnp.roll(beliefs, 1, 0)[:, :, None] + links + (scaled + futures)[:, None]
            return jnp.sum(jnp.exp(jnp.where(firsts[:, None, None], _never(pairs), pairs)) * table, axis=(1, 2))

        return Sweep(terms, jnp.exp(beliefs + futures), expected)

    return terms, sweep


def _either_way(use: Callable[..., tuple[Array, ...]], scores: Array, links: Array, firsts: Array) -> tuple[Array, ...]:
    """A state whose probability underflows cannot matter later, unless some transition is nearly as unlikely."""
    floats = jnp.finfo(scores.dtype)
    # Values would bear twice this range, but derivatives hold higher powers of the smallest transition.
    needs_logs = jnp.ptp(stop_gradient(links)) > math.log(floats.eps / floats.tiny) / 4
    in_logs, scaled = (
        lambda forward=forward: use(*forward(scores, links, firsts)) for forward in (_forward_in_logs, _forward_scaled)
    )
    return jax.lax.cond(in_any_member(needs_logs), in_logs, scaled)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_partition(count: int, scores: Array, links: Array, owners: Array) -> Array:
    data = Sequences(None, None, owners, count)
    return data.totals(*_either_way(lambda terms, _: (terms,), scores, links, data.firsts))


@_log_partition.defjvp
def _log_partition_jvp(count: int, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """The derivative of log Z is the posterior mean of the derivative of a path's score."""
    scores, links, owners = primals
    data = Sequences(None, None, owners, count)

    def change(terms: Array, sweep: Callable[[], Sweep]) -> tuple[Array, Array]:
        _, marginals, expected = sweep()
        return terms, across(jnp.add, marginals * tangents[0]) + expected(tangents[1])

    terms, changes = _either_way(change, scores, links, data.firsts)
    return data.totals(terms), data.totals(changes)


def log_partition(scores: Array, links: Array, data: Sequences) -> Array:
    """log Σ exp(score) over each sequence's paths."""
    return _log_partition(data.count, scores, links, jnp.asarray(data.owners))


def expected_counts(scores: Array, links: Array, data: Sequences, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    """The weighted sum of log Z; and the posterior weight of each state at each step, and of each transition."""
    of_steps = data.per_step(weights)

    def count(terms: Array, sweep: Callable[[], Sweep]) -> tuple[Array, ...]:
        _, marginals, expected = sweep()
        total = jnp.sum(jnp.where(of_steps == 0, 0, of_steps * terms))
        return total, marginals * of_steps[:, None], *jax.vjp(expected, jnp.zeros_like(links))[1](of_steps)

    total, states, transitions = _either_way(count, scores, links, data.firsts)
    return total, (states, transitions)


def marginals(scores: Array, links: Array, data: Sequences) -> tuple[Array, Array]:
    """(T, K): p(state | its whole sequence), or NaN; and for each sequence, whether it has no possible path."""
    terms, posterior = _either_way(lambda _, sweep: sweep()[:2], scores, links, data.firsts)
    undefined = ~jnp.isfinite(data.totals(terms))
    return jnp.where(data.per_step(undefined)[:, None], jnp.nan, posterior), undefined


def find_paths(scores: Array, links: Array, data: Sequences, key: Array | None = None) -> tuple[Array, Array]:
    """(T,): the best paths, or with a key drawn ones, or −1; and for each sequence, whether it has no possible path."""
    (scores, links), firsts = _floored(scores, links), data.firsts
    beliefs, totals = _filter_in_logs(scores, links, firsts, jnp.max if key is None else _log_sum_exp)
    if key is not None:
        beliefs += jax.random.gumbel(key, beliefs.shape, beliefs.dtype)

    def retreat(onward: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        state = jnp.argmax(step[0] + onward)
        return jnp.where(step[1], 0, links[:, state]), state

    path = jax.lax.scan(retreat, jnp.zeros_like(scores[0]), (beliefs, firsts), reverse=True)[1]
    undefined = ~(data.totals(totals) > _never(totals) / 2)
    return jnp.where(data.per_step(undefined), -1, path), undefined


def path_scores(scores: Array, links: Array, data: Sequences) -> Array:
    """The score of each sequence's own labels; NaN if one of them is no label."""
    labels = jnp.asarray(data.labels).astype(scores.dtype)
    codes = jnp.nan_to_num(labels).astype(int)
    return data.totals(at_labels(scores, labels) + jnp.where(data.firsts, 0, links[jnp.roll(codes, 1), codes]))


def transition_counts(membership: Array, data: Sequences) -> Array:
    """(K, K), from each step's weight in its one state."""
    before = jnp.where(data.firsts[:, None], 0, jnp.roll(membership != 0, 1, axis=0))
    return matmul(before.T.astype(membership.dtype), membership)
