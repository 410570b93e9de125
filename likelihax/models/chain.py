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
    """What the forward and the backward pass give together."""

    terms: Array  # (T,): they sum, over a sequence, to its log Z
    marginals: Array  # (T, K): each state's posterior probability
    expected: Callable[[Array], Array]  # for a (K, K) table, (T,): its mean over the transitions into each step
    counts: Callable[[Array], Array]  # for a weight at each step, (K, K): the posterior weight of each transition


@small_program
def _propagate(evidence: Array, matrix: Array, resets: Array, *, reverse: bool) -> Array:
    """(T, K): the forward messages, or with `reverse` the backward ones, each up to a factor.

    A message is what the steps before one, or after it, say of its state. It is 1 where `resets` holds.
    """
    is_long = len(evidence) >= _FEWEST_STEPS_IN_PARALLEL and len(evidence) * matrix.size <= _MOST_NUMBERS_IN_PARALLEL
    in_parallel = is_long and not is_on_cpu()
    return (_by_prefix_products if in_parallel else _step_by_step)(evidence, matrix, resets, reverse)


def _by_prefix_products(evidence: Array, matrix: Array, resets: Array, reverse: bool) -> Array:
    """The messages by an associative scan: K times the arithmetic in log T rounds, for a GPU's costly loops."""

    def join(before: tuple[Array, Array], after: tuple[Array, Array]) -> tuple[Array, Array]:
        (earlier, has_reset), (later, resets_later) = before, after
        product = xp.where(resets_later, later, matmul(earlier, later))
        return product / xp.stop_gradient(xp.max(product, axis=(1, 2), keepdims=True)), has_reset | resets_later

    afresh = resets[:, None, None]
    steps = xp.where(afresh, 1, matrix) * evidence[:, None]
    joints = xp.sum(jax.lax.associative_scan(join, (steps, afresh), reverse=reverse)[0], axis=1)
    joints = xp.where(resets[:, None], 1, xp.roll(joints, -1 if reverse else 1, axis=0))
    return xp.where(resets[:, None], 1, matmul(joints, matrix) / sum_across(joints)[:, None])


def _step_by_step(evidence: Array, matrix: Array, resets: Array, reverse: bool) -> Array:
    def advance(joint: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        likelihoods, is_reset = step
        message = xp.where(is_reset, 1, xp.sum(joint[:, None] * matrix, axis=0) / xp.sum(joint))
        return likelihoods * message, message

    return jax.lax.scan(advance, xp.ones_like(evidence[0]), (evidence, resets), reverse=reverse)[1]


def _forward_scaled(scores: Array, links: Array, firsts: Array) -> tuple[Array, Callable[[], Sweep]]:
    """Each step's term of log Z, and a function that runs the backward pass.

    It works in probabilities, normalised at each step, which is ten times as fast as logs.
    """
    peaks, top = xp.stop_gradient(max_across(scores)), xp.stop_gradient(xp.max(links))
    evidence = xp.where(peaks[:, None] == -np.inf, 1, xp.exp(scores - xp.maximum(peaks, _log_zero(peaks))[:, None]))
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


def _log_zero(like: Array) -> float:
    """A score that stands for −∞, with finite derivatives."""
    return -math.sqrt(np.finfo(like.dtype).max)


@small_program
def _filter_in_logs(
    scores: Array, links: Array, firsts: Array, *, combine: Callable[..., Array]
) -> tuple[Array, Array]:
    """Each step's filtered log-probabilities (T, K), and its normaliser (T,). With `combine=max` it is Viterbi's."""

    def advance(belief: Array, step: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        step_scores, is_first = step
        joint = step_scores + xp.where(is_first, 0, combine(belief[:, None] + links, axis=0))
        total = combine(joint, axis=0)
        return joint - total, (joint - total, total)

    return jax.lax.scan(advance, xp.zeros_like(scores[0]), (scores, firsts))[1]


@small_program
def _backward_in_logs(scores: Array, links: Array, firsts: Array) -> Array:
    """(T, K): the logs of the backward messages."""

    def retreat(future: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        step_scores, is_first = step
        return xp.where(is_first, 0, _log_sum_exp(links + (step_scores + future), axis=1)), future

    return jax.lax.scan(retreat, xp.zeros_like(scores[0]), (scores, firsts), reverse=True)[1]


def _log_sum_exp(values: Array, axis: int) -> Array:
    """logsumexp of finite values, without the special cases that make the general one slow in a loop."""
    peak = xp.stop_gradient(xp.max(values, axis=axis, keepdims=True))
    return xp.log(xp.sum(xp.exp(values - peak), axis=axis)) + xp.squeeze(peak, axis)


def _floored(*arrays: Array) -> list[Array]:
    """The arrays, with −∞ raised to the finite score that stands for it."""
    return [xp.where(array < _log_zero(array), _log_zero(array), array) for array in arrays]


def _forward_in_logs(scores: Array, links: Array, firsts: Array) -> tuple[Array, Callable[[], Sweep]]:
    """As `_forward_scaled`, but in logs, which cannot underflow."""
    scores, links = _floored(scores, links)
    beliefs, totals = _filter_in_logs(scores, links, firsts, combine=_log_sum_exp)
    impossible = totals < _log_zero(totals) / 2
    terms = xp.where(impossible, -np.inf, totals)

    def sweep() -> Sweep:
        # An impossible sequence has no posterior, but must keep finite numbers in case its weight is 0.
        scaled = xp.where(impossible[:, None], 0, scores - totals[:, None])
        futures = _backward_in_logs(scaled, links, firsts)
        futures = futures - _log_sum_exp(beliefs + futures, axis=1)[:, None]

        def pairs() -> Array:
            """(T, K, K): the posterior probability of each transition into each step."""
            logs = xp.roll(beliefs, 1, 0)[:, :, None] + links + (scaled + futures)[:, None]
            return xp.exp(xp.where(firsts[:, None, None], _log_zero(logs), logs))

        return Sweep(
            terms,
            xp.exp(beliefs + futures),
            # Without the checkpoint, a gradient would keep K² numbers for each step.
            jax.checkpoint(lambda table: xp.sum(pairs() * table, axis=(1, 2))),
            lambda weights: xp.sum(pairs() * weights[:, None, None], axis=0),
        )

    return terms, sweep


def _with_forward(
    use: Callable[..., tuple[Array, ...]], scores: Array, links: Array, firsts: Array
) -> tuple[Array, ...]:
    """`use(terms, sweep)` of the forward pass, which is scaled where that is safe and otherwise in logs.

    A state whose probability underflows cannot matter later, unless some transition is nearly as unlikely.
    """
    floats = np.finfo(scores.dtype)
    # Values would bear twice this range, but derivatives hold higher powers of the smallest transition.
    needs_logs = xp.ptp(xp.stop_gradient(links)) > math.log(floats.eps / floats.tiny) / 4

    def in_logs() -> tuple[Array, ...]:
        return use(*_forward_in_logs(scores, links, firsts))

    def scaled() -> tuple[Array, ...]:
        return use(*_forward_scaled(scores, links, firsts))

    if is_on_host():
        return in_logs() if needs_logs else scaled()
    return jax.lax.cond(in_any_member(needs_logs), in_logs, scaled)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_partition(count: int, scores: Array, links: Array, owners: Array) -> Array:
    data = Sequences(None, None, owners, count)
    return data.totals(*_with_forward(lambda terms, _: (terms,), scores, links, data.firsts))


@_log_partition.defjvp
def _log_partition_jvp(count: int, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """The derivative of log Z is the posterior mean of the derivative of a path's score."""
    scores, links, owners = primals
    data = Sequences(None, None, owners, count)

    def change(terms: Array, sweep: Callable[[], Sweep]) -> tuple[Array, Array]:
        _, marginals, expected, _ = sweep()
        return terms, sum_across(marginals * tangents[0]) + expected(tangents[1])

    terms, changes = _with_forward(change, scores, links, data.firsts)
    return data.totals(terms), data.totals(changes)


def log_partition(scores: Array, links: Array, data: Sequences) -> Array:
    """log Σ exp(score) over each sequence's paths."""
    return (_log_partition.fun if is_on_host() else _log_partition)(data.count, scores, links, xp.asarray(data.owners))


def expected_counts(scores: Array, links: Array, data: Sequences, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    """The weighted sum of log Z; and the posterior weight of each state at each step, and of each transition."""
    step_weights = data.per_step(weights)

    def count(terms: Array, sweep: Callable[[], Sweep]) -> tuple[Array, ...]:
        _, marginals, _, counts = sweep()
        total = xp.sum(xp.where(step_weights == 0, 0, step_weights * terms))
        return total, marginals * step_weights[:, None], counts(step_weights)

    total, states, transitions = _with_forward(count, scores, links, data.firsts)
    return total, (states, transitions)


def marginals(scores: Array, links: Array, data: Sequences) -> tuple[Array, Array]:
    """(T, K): p(state | its whole sequence), or NaN; and for each sequence, whether it has no possible path."""
    terms, posterior = _with_forward(lambda _, sweep: sweep()[:2], scores, links, data.firsts)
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
        belief, is_first = step
        state = xp.argmax(belief + onward)
        return xp.where(is_first, 0, links[:, state]), state

    path = jax.lax.scan(retreat, xp.zeros_like(scores[0]), (beliefs, firsts), reverse=True)[1]
    undefined = ~(data.totals(totals) > _log_zero(totals) / 2)
    return xp.where(data.per_step(undefined), -1, path), undefined


def path_scores(scores: Array, links: Array, data: Sequences) -> Array:
    """The score of each sequence's own labels; NaN if one of them is no label."""
    labels = xp.asarray(data.labels).astype(scores.dtype)
    codes = xp.clip(xp.nan_to_num(labels), 0, len(links) - 1).astype(int)
    return data.totals(at_labels(scores, labels) + xp.where(data.firsts, 0, links[xp.roll(codes, 1), codes]))


def transition_counts(membership: Array, data: Sequences) -> Array:
    """(K, K): the weighted count of each transition, from each step's weight in its one state."""
    before = xp.where(data.firsts[:, None], 0, xp.roll(membership != 0, 1, axis=0))
    return matmul(before.T.astype(membership.dtype), membership)
