"""The recursions of a linear chain, which the HMM and the CRF share. They know nothing of either.

All sequences run as one chain, which starts afresh at each first step. A path's score is the sum of `scores` (T, K) at
its states and of `links` (K, K) at its transitions; −∞ forbids either.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from likelihax.models.classifier import at_labels
from likelihax.support.execution.control import is_on_host, xp
from likelihax.support.execution.kernels import small_program
from likelihax.support.execution.platforms import is_on_cpu
from likelihax.support.inputs.sequences import Sequences
from likelihax.support.numerics.linalg import matmul, max_across, sum_across
from likelihax.support.trees import in_any_member

_FEWEST_STEPS_IN_PARALLEL, _MOST_NUMBERS_IN_PARALLEL = 256, 2**26


class Sweep(NamedTuple):
    terms: Array  # (T,): they sum, over a sequence, to its log Z
    marginals: Array  # (T, K)
    expected: Callable[[Array], Array]  # for a (K, K) table, (T,): its mean over the transitions into each step
    counts: Callable[[Array], Array]  # for a weight at each step, (K, K): the posterior weight of each transition


@small_program
def _propagate(evidence: Array, matrix: Array, resets: Array, *, reverse: bool) -> Array:
    """What the steps before each, or after it, say of its state. The two directions can run side by side."""
    is_long = len(evidence) >= _FEWEST_STEPS_IN_PARALLEL and len(evidence) * matrix.size <= _MOST_NUMBERS_IN_PARALLEL
    in_parallel = is_long and not is_on_cpu()
    return (_by_prefix_products if in_parallel else _step_by_step)(evidence, matrix, resets, reverse)


def _by_prefix_products(evidence: Array, matrix: Array, resets: Array, reverse: bool) -> Array:
    """K times the arithmetic in log T rounds, for a device on which each step of a loop is a launch."""

    def join(before: tuple[Array, Array], after: tuple[Array, Array]) -> tuple[Array, Array]:
        product = xp.where(after[1], after[0], matmul(before[0], after[0]))
        return product / xp.stop_gradient(xp.max(product, axis=(1, 2), keepdims=True)), before[1] | after[1]

    afresh = resets[:, None, None]
    steps = xp.where(afresh, 1, matrix) * evidence[:, None]
    joints = xp.sum(jax.lax.associative_scan(join, (steps, afresh), reverse=reverse)[0], axis=1)
    joints = xp.where(resets[:, None], 1, xp.roll(joints, -1 if reverse else 1, axis=0))
    return xp.where(resets[:, None], 1, matmul(joints, matrix) / sum_across(joints)[:, None])


def _step_by_step(evidence: Array, matrix: Array, resets: Array, reverse: bool) -> Array:
    def advance(joint: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        message = xp.where(step[1], 1, xp.sum(joint[:, None] * matrix, axis=0) / xp.sum(joint))
        return step[0] * message, message

    return jax.lax.scan(advance, xp.ones_like(evidence[0]), (evidence, resets), reverse=reverse)[1]


def _forward_scaled(scores: Array, links: Array, firsts: Array) -> tuple[Array, Callable[[], Sweep]]:
    """In probabilities, normalised at each step: ten times as fast as logs."""
    peaks, top = xp.stop_gradient(max_across(scores)), xp.stop_gradient(xp.max(links))
    evidence = xp.where(peaks[:, None] == -np.inf, 1, xp.exp(scores - xp.maximum(peaks, _never(peaks))[:, None]))
    transition = xp.exp(links - top)
    joints = evidence * _propagate(evidence, transition, firsts, reverse=False)
    totals = sum_across(joints)
    terms = xp.log(totals) + peaks + xp.where(firsts, 0, top)

    def sweep() -> Sweep:
        futures = _propagate(evidence, transition.T, xp.roll(firsts, -1), reverse=True)
        futures = futures / sum_across(joints * futures)[:, None]
        before = xp.where(firsts[:, None], 0, xp.roll(joints / totals[:, None], 1, axis=0))
        after = evidence * futures
        return Sweep(
            terms,
            joints * futures,
            lambda table: sum_across(matmul(before, transition * table) * after),
            lambda weights: transition * matmul(before.T, weights[:, None] * after),
        )

    return terms, sweep


def _never(like: Array) -> float:
    """A score that stands for −∞, with finite derivatives."""
    return -math.sqrt(np.finfo(like.dtype).max)


@small_program
def _filter_in_logs(
    scores: Array, links: Array, firsts: Array, *, combine: Callable[..., Array]
) -> tuple[Array, Array]:
    def advance(belief: Array, step: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        joint = step[0] + xp.where(step[1], 0, combine(belief[:, None] + links, axis=0))
        total = combine(joint, axis=0)
        return joint - total, (joint - total, total)

    return jax.lax.scan(advance, xp.zeros_like(scores[0]), (scores, firsts))[1]


@small_program
def _retreat_in_logs(scores: Array, links: Array, firsts: Array) -> Array:
    def retreat(future: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        return xp.where(step[1], 0, _log_sum_exp(links + (step[0] + future), axis=1)), future

    return jax.lax.scan(retreat, xp.zeros_like(scores[0]), (scores, firsts), reverse=True)[1]


def _log_sum_exp(values: Array, axis: int) -> Array:
    """For finite values, without the cases that make the general one slow in a loop."""
    peak = xp.stop_gradient(xp.max(values, axis=axis, keepdims=True))
    return xp.log(xp.sum(xp.exp(values - peak), axis=axis)) + xp.squeeze(peak, axis)


def _floored(*arrays: Array) -> list[Array]:
    return [xp.where(array < _never(array), _never(array), array) for array in arrays]


def _forward_in_logs(scores: Array, links: Array, firsts: Array) -> tuple[Array, Callable[[], Sweep]]:
    scores, links = _floored(scores, links)
    beliefs, totals = _filter_in_logs(scores, links, firsts, combine=_log_sum_exp)
    impossible = totals < _never(totals) / 2
    terms = xp.where(impossible, -np.inf, totals)

    def sweep() -> Sweep:
        # An impossible sequence has no posterior, but must keep finite numbers in case its weight is 0.
        scaled = xp.where(impossible[:, None], 0, scores - totals[:, None])
        futures = _retreat_in_logs(scaled, links, firsts)
        futures = futures - _log_sum_exp(beliefs + futures, axis=1)[:, None]

        def pairs() -> Array:
            logs = xp.roll(beliefs, 1, 0)[:, :, None] + links + (scaled + futures)[:, None]
            return xp.exp(xp.where(firsts[:, None, None], _never(logs), logs))

        return Sweep(
            terms,
            xp.exp(beliefs + futures),
            # Without the checkpoint, a gradient would keep K² numbers for each step.
            jax.checkpoint(lambda table: xp.sum(pairs() * table, axis=(1, 2))),
            lambda weights: xp.sum(pairs() * weights[:, None, None], axis=0),
        )

    return terms, sweep


def _either_way(use: Callable[..., tuple[Array, ...]], scores: Array, links: Array, firsts: Array) -> tuple[Array, ...]:
    """A state whose probability underflows cannot matter later, unless some transition is nearly as unlikely."""
    floats = np.finfo(scores.dtype)
    # Values would bear twice this range, but derivatives hold higher powers of the smallest transition.
    needs_logs = xp.ptp(xp.stop_gradient(links)) > math.log(floats.eps / floats.tiny) / 4
    in_logs, scaled = (
        lambda forward=forward: use(*forward(scores, links, firsts)) for forward in (_forward_in_logs, _forward_scaled)
    )
    if is_on_host():
        return in_logs() if needs_logs else scaled()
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
        _, marginals, expected, _ = sweep()
        return terms, sum_across(marginals * tangents[0]) + expected(tangents[1])

    terms, changes = _either_way(change, scores, links, data.firsts)
    return data.totals(terms), data.totals(changes)


def log_partition(scores: Array, links: Array, data: Sequences) -> Array:
    """log Σ exp(score) over each sequence's paths."""
    return (_log_partition.fun if is_on_host() else _log_partition)(data.count, scores, links, xp.asarray(data.owners))


def expected_counts(scores: Array, links: Array, data: Sequences, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    """The weighted sum of log Z; and the posterior weight of each state at each step, and of each transition."""
    of_steps = data.per_step(weights)

    def count(terms: Array, sweep: Callable[[], Sweep]) -> tuple[Array, ...]:
        _, marginals, _, counts = sweep()
        total = xp.sum(xp.where(of_steps == 0, 0, of_steps * terms))
        return total, marginals * of_steps[:, None], counts(of_steps)

    total, states, transitions = _either_way(count, scores, links, data.firsts)
    return total, (states, transitions)


def marginals(scores: Array, links: Array, data: Sequences) -> tuple[Array, Array]:
    """(T, K): p(state | its whole sequence), or NaN; and for each sequence, whether it has no possible path."""
    terms, posterior = _either_way(lambda _, sweep: sweep()[:2], scores, links, data.firsts)
    undefined = ~xp.isfinite(data.totals(terms))
    return xp.where(data.per_step(undefined)[:, None], np.nan, posterior), undefined


@small_program
def find_paths(scores: Array, links: Array, data: Sequences, key: Array | None = None) -> tuple[Array, Array]:
    """(T,): the best paths, or with a key drawn ones, or −1; and for each sequence, whether it has no possible path."""
    (scores, links), firsts = _floored(scores, links), data.firsts
    beliefs, totals = _filter_in_logs(scores, links, firsts, combine=xp.max if key is None else _log_sum_exp)
    if key is not None:
        beliefs += jax.random.gumbel(key, beliefs.shape, beliefs.dtype)

    def retreat(onward: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        state = xp.argmax(step[0] + onward)
        return xp.where(step[1], 0, links[:, state]), state

    path = jax.lax.scan(retreat, xp.zeros_like(scores[0]), (beliefs, firsts), reverse=True)[1]
    undefined = ~(data.totals(totals) > _never(totals) / 2)
    return xp.where(data.per_step(undefined), -1, path), undefined


def path_scores(scores: Array, links: Array, data: Sequences) -> Array:
    """The score of each sequence's own labels; NaN if one of them is no label."""
    labels = xp.asarray(data.labels).astype(scores.dtype)
    codes = xp.clip(xp.nan_to_num(labels), 0, len(links) - 1).astype(int)
    return data.totals(at_labels(scores, labels) + xp.where(data.firsts, 0, links[xp.roll(codes, 1), codes]))


def transition_counts(membership: Array, data: Sequences) -> Array:
    """(K, K), from each step's weight in its one state."""
    before = xp.where(data.firsts[:, None], 0, xp.roll(membership != 0, 1, axis=0))
    return matmul(before.T.astype(membership.dtype), membership)
