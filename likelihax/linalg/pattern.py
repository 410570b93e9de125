"""Find where a symmetric matrix has entries, by asking only which rows a set of columns reaches.

The columns are dealt at random into a few buckets, and each bucket is one question. A row that no column of a bucket
reaches has no entry in any of them. A row's candidates start as whole classes of columns, those with one remainder,
and each round splits the classes that survive. So the questions grow only with the log of the size.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from likelihax.linalg.ordering import MOST_NUMBERS, TooDense

BUCKETS_AT_ONCE = 32
# From each column's bucket: for each row, a bit for each of the buckets 0 to 31 that reaches it.
Reach: TypeAlias = Callable[[np.ndarray], np.ndarray]

_SPLIT = 4  # into how many each surviving class is split in a round
# With so many buckets for each entry of a row, a false candidate survives one round in eight, and they do not pile up.
_BUCKETS_FOR_AN_ENTRY = 8
_QUIET_ROUNDS = 2  # The search ends after so many rounds running in which every candidate survives.


def find_pattern(reach: Reach, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the entries below the diagonal."""
    random, n_buckets = np.random.default_rng(0), size
    if size > 4 * BUCKETS_AT_ONCE:  # A sample of the columns shows how many buckets are needed.
        degrees = np.bincount(_of_columns(reach, size, random.choice(size, BUCKETS_AT_ONCE, replace=False))[1])
        degrees = np.sort(np.append(degrees[degrees > 0], 1))
        if (numbers := size * np.median(degrees)) > MOST_NUMBERS:
            raise TooDense(size, numbers)
        upper_quartile = int(degrees[3 * len(degrees) // 4])
        n_buckets = BUCKETS_AT_ONCE * -(-_BUCKETS_FOR_AN_ENTRY * upper_quartile // BUCKETS_AT_ONCE)
    while (found := _by_buckets(reach, size, n_buckets, random)) is None:
        n_buckets *= 4
    rows, columns = found
    return np.divmod(np.unique((np.maximum(rows, columns) * size + np.minimum(rows, columns))[rows != columns]), size)


def _ask(reach: Reach, buckets: np.ndarray, count: int) -> np.ndarray:
    """(words, size): for each row, a bit for each of the `count` buckets that reaches it."""
    return np.stack([reach((buckets - first).astype(np.int32)) for first in range(0, count, BUCKETS_AT_ONCE)])


def _bits_of(words: np.ndarray) -> np.ndarray:
    """The 32 bits of each word along a new last axis, lowest first."""
    return np.unpackbits(words.astype("<u4").view(np.uint8).reshape(*words.shape, 4), axis=-1, bitorder="little")


def _set_bits(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row and the bucket of each bit that is set."""
    word, rows = np.nonzero(words)
    which, bit = np.nonzero(_bits_of(words[word, rows]))
    return rows[which], word[which] * BUCKETS_AT_ONCE + bit


def _is_set(words: np.ndarray, rows: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    """Whether each of these buckets reaches its row."""
    return (words[buckets >> 5, rows] >> (buckets & 31).astype(np.uint32) & 1).astype(bool)


def _of_columns(reach: Reach, size: int, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the entries in the `chosen` columns, each of which gets a bucket to itself."""
    buckets = np.full(size, -1)
    buckets[chosen] = np.arange(len(chosen))
    rows, places = _set_bits(_ask(reach, buckets, max(1, len(chosen))))
    return rows, chosen[places]


def _by_buckets(reach: Reach, size: int, count: int, random: np.random.Generator) -> tuple[np.ndarray, ...] | None:
    """The entries, or None if `count` buckets are too few. Rows that fill them are asked for singly, as columns."""
    everything, modulus = np.arange(size), count
    if size <= 4 * count:
        return _of_columns(reach, size, everything)
    rows, classes = _set_bits(_ask(reach, everything % count, count))
    is_crowded, quiet_rounds = np.zeros(size, bool), 0
    while quiet_rounds < _QUIET_ROUNDS:
        if modulus < size:
            is_crowded |= np.bincount(rows, minlength=size) > count / 3
            if is_crowded.sum() > 8 * count:
                return None
            rows, classes = (part[~is_crowded[rows]] for part in (rows, classes))
            if len(rows) > MOST_NUMBERS:
                raise TooDense(size, len(rows))
            rows, classes = np.repeat(rows, _SPLIT), (classes[:, None] + modulus * np.arange(_SPLIT)).ravel()
            modulus *= _SPLIT
            if modulus >= size:  # Each class is now one column, and a pair need be kept only once.
                rows, classes = (part[classes < rows] for part in (rows, classes))
        buckets = random.integers(0, count, min(modulus, size), np.int32)
        words = _ask(reach, buckets[everything % modulus], count)
        survives = _is_set(words, rows, buckets[classes])
        if modulus >= size:
            survives &= _is_set(words, classes, buckets[rows]) & ~is_crowded[classes]
            quiet_rounds = quiet_rounds + 1 if survives.all() else 0
        rows, classes = rows[survives], classes[survives]
    return tuple(map(np.append, (rows, classes), _of_columns(reach, size, np.flatnonzero(is_crowded))))
